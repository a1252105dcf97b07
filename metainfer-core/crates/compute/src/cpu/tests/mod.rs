//! Compares every supported instruction set and weight format with the reference backend.

mod delta_and_moe;
mod int4_quantizer;
mod linear;
mod model;
mod prequantized;
mod rowwise;

use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;

use super::{CpuContext, DynSimd, Portable, detect_simd};
use crate::backend::{Operators, Rows, WeightLoader, create_tensor};
use crate::reference::Reference;
use crate::source::{MatrixSource, Tensors};
use crate::{InstructionSet, StoredTensor, WeightFormat, WeightRef};

const FORMATS: [WeightFormat; 5] =
    [WeightFormat::F32, WeightFormat::Bf16, WeightFormat::F16, WeightFormat::Int8, WeightFormat::Int4];

/// The supported instruction sets, with their names.
fn list_instruction_sets() -> Vec<(&'static str, Arc<dyn DynSimd>)> {
    let supported = InstructionSet::ALL.into_iter().filter_map(|isa| Some((isa.name(), detect_simd(isa)?)));
    #[cfg(target_arch = "x86_64")]
    if detect_simd(InstructionSet::Avx512Bf16).is_none()
        && let Some(simd) = super::simd::avx512::Avx512::<emulated::DotProducts>::detect()
    {
        return supported.chain([("emulated avx512-bf16", Arc::new(simd) as Arc<dyn DynSimd>)]).collect();
    }
    supported.collect()
}

/// The two dot-product instructions in software, so that the kernels around them are tested on any
/// CPU with AVX-512.
#[cfg(target_arch = "x86_64")]
mod emulated {
    use std::arch::x86_64::{__m512, __m512i};

    use bytemuck::must_cast as cast;

    use crate::cpu::simd::avx512::{Extensions, Plain};

    #[derive(Clone, Copy)]
    pub struct DotProducts;

    impl Extensions for DotProducts {
        const VNNI: bool = true;
        const BF16: bool = true;

        fn is_supported() -> bool {
            true
        }

        unsafe fn vectorize<T>(work: impl FnOnce() -> T) -> T {
            // SAFETY: the caller guarantees plain AVX-512.
            unsafe { Plain::vectorize(work) }
        }

        #[inline(never)]
        unsafe fn dot_unsigned_signed(sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            let (mut sums, a, b): ([i32; 16], [u8; 64], [i8; 64]) = (cast(sums), cast(unsigned), cast(signed));
            (0..64).for_each(|index| sums[index / 4] += i32::from(a[index]) * i32::from(b[index]));
            cast(sums)
        }

        #[inline(never)]
        unsafe fn dot_bf16(sums: __m512, a: __m512i, b: __m512i) -> __m512 {
            let (mut sums, a, b): ([f32; 16], [half::bf16; 32], [half::bf16; 32]) = (cast(sums), cast(a), cast(b));
            (0..32).rev().for_each(|index| sums[index / 2] += a[index].to_f32() * b[index].to_f32());
            cast(sums)
        }
    }
}

/// A context for each supported instruction set, with its name.
fn create_contexts(format: WeightFormat) -> Vec<(&'static str, CpuContext)> {
    list_instruction_sets().into_iter().map(|(isa, simd)| (isa, CpuContext::new(simd, format, 3).unwrap())).collect()
}

fn create_portable_context(format: WeightFormat) -> CpuContext {
    CpuContext::new(Arc::new(Portable), format, 3).unwrap()
}

/// Uniform values in `-magnitude..magnitude`.
fn random_values(rng: &mut Rng, count: usize, magnitude: f32) -> Vec<f32> {
    (0..count).map(|_| (2.0 * rng.f32() - 1.0) * magnitude).collect()
}

fn create_random_rows(rng: &mut Rng, [rows, width]: [usize; 2], magnitude: f32) -> Rows {
    create_tensor(random_values(rng, rows * width, magnitude), [rows, width])
}

fn create_source(values: &[f32], outputs: usize, inputs: usize) -> MatrixSource {
    let tensor = StoredTensor::from_values(values, vec![outputs, inputs]).unwrap();
    let tensors = Tensors(HashMap::from([("weight".to_owned(), tensor)]));
    tensors.open_matrix(&[(&WeightRef::from_name("weight"), outputs)], inputs).unwrap()
}

fn read_values<K: Operators>(kernels: &K, rows: Rows) -> Vec<f32> {
    let mut values = Vec::new();
    kernels.read_rows(rows, &mut |row| values.extend_from_slice(row));
    values
}

/// The weights of `source` after `context` has packed them.
fn pack_and_read(context: &CpuContext, source: &MatrixSource) -> Vec<f32> {
    let rows = Vec::from_iter(0..source.outputs as u32);
    read_values(context, context.gather_rows(&context.pack(source).unwrap(), &rows))
}

/// Asserts that each error is at most `tolerance` times the root mean square of `expected`.
#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], tolerance: f32, case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    let rms = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    assert!(rms > 0.0, "{case}: all expected values are 0");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let is_close = (actual - expected).abs() <= tolerance * rms;
        assert!(is_close, "{case}: {actual} at index {index}, expected {expected} (rms {rms})");
    }
}
