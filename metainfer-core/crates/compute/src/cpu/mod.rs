//! The SIMD kernels for burn's Flex backend, and runtime dispatch on the instruction set.

// The kernels index several small fixed-size arrays together, which the compiler unrolls into registers.
#![allow(clippy::needless_range_loop)]

mod attention;
mod delta;
mod format;
mod int4_quantizer;
mod kernels;
mod kv_cache;
mod matmul;
mod matrix;
mod memory;
mod moe;
mod pool;
mod prequantized;
mod quantized;
mod rowwise;
mod simd;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;

use kernels::{CpuContext, DynSimd};
#[cfg(feature = "gpu")]
pub(crate) use pool::ThreadPool;
#[cfg(feature = "gpu")]
pub(crate) use quantized::quantize_rows;
use simd::portable::Portable;

use crate::backend::WeightLoader;
use crate::decoder::WeightStore;
use crate::source::MatrixSource;
use crate::weight_cache::PackedWeightCache;
use crate::{ComputeError, InstructionSet, Result, Settings, StoredTensor, WeightFormat};

/// The implementation of `isa`, or `None` if this CPU lacks it.
fn detect_simd(isa: InstructionSet) -> Option<Arc<dyn DynSimd>> {
    #[cfg(target_arch = "x86_64")]
    use simd::avx512::{Avx512, Plain, Vnni, VnniBf16};
    match isa {
        InstructionSet::Portable => Some(Arc::new(Portable)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx2 => Some(Arc::new(simd::avx2::Avx2::detect()?)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512 => Some(Arc::new(Avx512::<Plain>::detect()?)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512Vnni => Some(Arc::new(Avx512::<Vnni>::detect()?)),
        #[cfg(target_arch = "x86_64")]
        InstructionSet::Avx512Bf16 => Some(Arc::new(Avx512::<VnniBf16>::detect()?)),
        #[cfg(target_arch = "aarch64")]
        InstructionSet::Neon => Some(Arc::new(simd::neon::Neon::<false>::detect()?)),
        #[cfg(target_arch = "aarch64")]
        InstructionSet::NeonDot => Some(Arc::new(simd::neon::Neon::<true>::detect()?)),
        _ => None,
    }
}

impl InstructionSet {
    /// The instruction sets that this CPU supports, slowest first.
    pub fn detect_supported() -> Vec<Self> {
        Self::ALL.into_iter().filter(|&isa| isa == Self::Reference || detect_simd(isa).is_some()).collect()
    }

    /// The fastest instruction set that this CPU supports.
    pub fn detect_best() -> Self {
        Self::detect_supported().pop().unwrap_or(Self::Portable)
    }
}

pub(crate) fn create_weight_store(
    settings: Settings,
    tensors: HashMap<String, StoredTensor>,
    weight_cache: Arc<PackedWeightCache>,
) -> Result<WeightStore<CpuContext>> {
    let Settings { format, kernels, threads, tuning, .. } = settings;
    let simd = detect_simd(kernels).ok_or_else(|| {
        let available: Vec<_> = InstructionSet::detect_supported().into_iter().map(InstructionSet::name).collect();
        ComputeError::UnsupportedKernels { requested: kernels.name(), available: available.join(", ") }
    })?;
    let mut context = CpuContext::new(simd, format, threads)?;
    (context.tuning, context.weight_cache) = (tuning, weight_cache);
    Ok(WeightStore::new(context, tensors))
}

/// The maximum magnitude of a weight in `format`.
#[cfg(feature = "gpu")]
pub(crate) fn get_max_weight(format: WeightFormat) -> f32 {
    use format::{Bf16, Encode, Floats};
    match format {
        WeightFormat::F32 => Floats::<f32>::MAX_WEIGHT,
        WeightFormat::Bf16 => Bf16::MAX_WEIGHT,
        WeightFormat::F16 => Floats::<half::f16>::MAX_WEIGHT,
        WeightFormat::Int8 => quantized::Int8::MAX_WEIGHT,
        WeightFormat::Int4 => quantized::Int4::MAX_WEIGHT,
    }
}

/// The row-major weights of `source` after encoding in `format` and decoding.
pub(crate) fn round_to_format(source: &MatrixSource, format: WeightFormat) -> Result<Vec<f32>> {
    let packed = CpuContext::new(Arc::new(Portable), format, 1)?.pack(source)?;
    let mut values = vec![0.0; source.outputs * source.inputs];
    values.chunks_mut(source.inputs).enumerate().for_each(|(row, out)| packed.read_row(row, out));
    Ok(values)
}
