//! Prequantized (GPTQ) matrices.

use super::linear::{SHAPES, create_exact_activations, multiply};
use super::*;
use crate::cpu::format::GROUP_SIZE;
use crate::synthetic::create_int_tensor;
use crate::{QuantizedLayout, QuantizedTensors};

/// A GPTQ matrix whose values and zero points come from `word`, with the group of each input in `group_indices`.
fn create_gptq_tensor(
    bits: usize,
    outputs: usize,
    group_indices: &[u32],
    rng: &mut Rng,
    mut word: impl FnMut() -> u32,
) -> StoredTensor {
    let (inputs, groups) = (group_indices.len(), *group_indices.iter().max().unwrap() as usize + 1);
    let mut create_filled = |rows, columns| {
        create_int_tensor(&(0..rows * columns).map(|_| word()).collect::<Vec<_>>(), vec![rows, columns])
    };
    let scales: Vec<f32> = (0..groups * outputs).map(|_| half::f16::from_f32(0.01 + rng.f32() / 50.0).into()).collect();
    StoredTensor::from_quantized(QuantizedTensors {
        layout: QuantizedLayout::GptqV2,
        bits,
        group_size: None,
        qweight: create_filled(inputs * bits / 32, outputs),
        qzeros: create_filled(groups, (outputs * bits).div_ceil(32)),
        scales: StoredTensor::from_values(&scales, vec![groups, outputs]).unwrap(),
        g_idx: Some(create_int_tensor(group_indices, vec![inputs])),
    })
    .unwrap()
}

fn create_random_gptq_tensor(bits: usize, outputs: usize, group_indices: &[u32], rng: &mut Rng) -> StoredTensor {
    let mut word_rng = rng.fork();
    create_gptq_tensor(bits, outputs, group_indices, rng, || word_rng.u32(..))
}

fn create_group_indices(inputs: usize, shuffle: Option<&mut Rng>) -> Vec<u32> {
    let mut group_indices: Vec<u32> = (0..inputs as u32).map(|input| input / 64).collect();
    if let Some(rng) = shuffle {
        rng.shuffle(&mut group_indices);
    }
    group_indices
}

fn fuse_tensors(parts: &[StoredTensor]) -> MatrixSource {
    let names: Vec<_> = (0..parts.len()).map(|index| WeightRef::from_name(index.to_string())).collect();
    let tensors = Tensors(names.iter().map(|name| name.tensor.clone()).zip(parts.iter().cloned()).collect());
    let outputs: Vec<_> = names.iter().zip(parts).map(|(name, part)| (name, part.shape()[0])).collect();
    tensors.open_matrix(&outputs, parts[0].shape()[1]).unwrap()
}

/// Activations that are exact in int8 after the act-order permutation.
fn create_activations(rng: &mut Rng, rows: usize, source: &MatrixSource) -> Vec<f32> {
    let packed = create_exact_activations(rng, rows, source.inputs);
    let Some(order) = source.get_quantization_info().unwrap().column_order else { return packed };
    let mut values = packed.clone();
    for (row, packed) in values.chunks_mut(source.inputs).zip(packed.chunks(source.inputs)) {
        order.iter().zip(packed).for_each(|(&input, &value)| row[input as usize] = value);
    }
    values
}

#[test]
fn matmul_matches_reference_for_every_shape() {
    let (rng, contexts) = (&mut Rng::with_seed(1), create_contexts(WeightFormat::Bf16));
    for (bits, act_order) in [(4, false), (4, true), (8, false), (8, true)] {
        for [rows, outputs, inputs] in SHAPES {
            let groups = create_group_indices(inputs.next_multiple_of(GROUP_SIZE), act_order.then_some(&mut *rng));
            let source = fuse_tensors(&[create_random_gptq_tensor(bits, outputs, &groups, rng)]);
            let (input, bias) = (create_activations(rng, rows, &source), random_values(rng, outputs, 5.0));
            let expected = multiply(&Reference(WeightFormat::F32), &source, &input, Some(&bias));
            for (isa, context) in &contexts {
                let case = format!("{isa} {bits} bits, act-order {act_order}, {rows}x{outputs}x{inputs}");
                assert_close(&multiply(context, &source, &input, Some(&bias)), &expected, 2e-5, &case);
            }
        }
    }
}

#[test]
fn integer_accumulators_do_not_overflow_with_extreme_zero_points() {
    let (rng, input) = (&mut Rng::with_seed(2), [[127.0; GROUP_SIZE], [-127.0; GROUP_SIZE]].concat());
    for (bits, fill_word) in [(4, 0), (4, u32::MAX), (8, 0), (8, u32::MAX)] {
        // One output takes `bits` words of values, followed by its zero point.
        let mut words = std::iter::repeat_n(fill_word, bits);
        let tensor = create_gptq_tensor(bits, 1, &[0; GROUP_SIZE], rng, || words.next().unwrap_or(!fill_word));
        let source = fuse_tensors(&[tensor]);
        let expected = multiply(&Reference(WeightFormat::F32), &source, &input, None);
        for (isa, context) in create_contexts(WeightFormat::F16) {
            assert_close(&multiply(&context, &source, &input, None), &expected, 1e-6, isa);
        }
    }
}

#[test]
fn every_format_preserves_weights_and_only_f32_expands_them() {
    let rng = &mut Rng::with_seed(3);
    let group_indices = create_group_indices(1024, Some(rng));
    for (bits, block_bytes) in [([4, 4], 20), ([4, 8], 36)] {
        let source = fuse_tensors(&[
            create_random_gptq_tensor(bits[0], 27, &group_indices, rng),
            create_random_gptq_tensor(bits[1], 37, &group_indices, rng),
        ]);
        for format in FORMATS {
            let packed_bytes = 64 * 32 * block_bytes + size_of_val(&group_indices[..]);
            let context = create_portable_context(format);
            let bytes = context.pack(&source).unwrap().bytes();
            assert!(pack_and_read(&context, &source) == source.read_all().unwrap(), "{bits:?} {format:?}");
            assert_eq!(bytes, if format == WeightFormat::F32 { 64 * 1024 * 4 } else { packed_bytes }, "{format:?}");
        }
    }
}

#[test]
fn parts_with_different_column_orders_use_f16_without_requantization() {
    let rng = &mut Rng::with_seed(4);
    let (first, second) = (create_group_indices(128, Some(rng)), create_group_indices(128, Some(rng)));
    let plain = StoredTensor::from_values(&random_values(rng, 8 * 128, 1.0), vec![8, 128]).unwrap();
    for other in [create_random_gptq_tensor(4, 8, &second, rng), plain] {
        let source = fuse_tensors(&[create_random_gptq_tensor(4, 8, &first, rng), other]);
        let expected: Vec<f32> =
            source.read_all().unwrap().into_iter().map(|weight| half::f16::from_f32(weight).into()).collect();
        assert_eq!(source.get_quantization_info(), None);
        assert!(pack_and_read(&create_portable_context(WeightFormat::Int4), &source) == expected);
    }
}

#[test]
fn partial_read_matches_full_read() {
    let rng = &mut Rng::with_seed(5);
    let tensor = create_random_gptq_tensor(4, 5, &create_group_indices(96, Some(rng)), rng);
    let all_values = fuse_tensors(std::slice::from_ref(&tensor)).read_all().unwrap();
    for range in [0..0, 7..9, 90..300, 479..480, 480..480] {
        let mut values = vec![0.0; range.len()];
        tensor.read(range.start, &mut values);
        assert_eq!(values, all_values[range]);
    }
}
