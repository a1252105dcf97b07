//! Packing and multiplying matrices.

use super::*;
use crate::ComputeError;
use crate::cpu::format::GROUP_SIZE;

/// `[rows, outputs, inputs]`: every row block height, partial panels and groups, and multiple passes over the inputs.
pub const SHAPES: [[usize; 3]; 12] = [
    [1, 1, 1],
    [1, 200, 96],
    [1, 530, 1100],
    [2, 47, 33],
    [3, 64, 64],
    [4, 17, 31],
    [5, 48, 160],
    [7, 100, 70],
    [12, 80, 128],
    [13, 290, 1100],
    [23, 33, 2200],
    [47, 150, 200],
];

/// Activations that are exact in int8 and bfloat16, so that only the summation order can differ.
pub fn create_exact_activations(rng: &mut Rng, rows: usize, inputs: usize) -> Vec<f32> {
    let mut values = vec![0.0; rows * inputs];
    for group in values.chunks_mut(inputs).flat_map(|row| row.chunks_mut(GROUP_SIZE)) {
        let step = 2f32.powi(rng.i32(-8..-5));
        group.fill_with(|| rng.i32(-127..=127) as f32 * step);
        group[rng.usize(..group.len())] = if rng.bool() { 127.0 } else { -127.0 } * step;
    }
    values
}

pub fn multiply<K: Operators>(kernels: &K, source: &MatrixSource, input: &[f32], bias: Option<&[f32]>) -> Vec<f32> {
    let input = create_tensor(input.to_vec(), [input.len() / source.inputs, source.inputs]);
    read_values(kernels, kernels.linear(input, &kernels.pack(source).unwrap(), bias))
}

#[test]
fn matmul_matches_reference_for_every_shape() {
    let rng = &mut Rng::with_seed(1);
    for format in FORMATS {
        let contexts = create_contexts(format);
        for [rows, outputs, inputs] in SHAPES {
            let source = create_source(&random_values(rng, outputs * inputs, 1.0), outputs, inputs);
            let input = create_exact_activations(rng, rows, inputs);
            for bias in [None, Some(&*random_values(rng, outputs, 5.0))] {
                let expected = multiply(&Reference(format), &source, &input, bias);
                for (isa, context) in &contexts {
                    let case = format!("{isa} {format:?} {rows}x{outputs}x{inputs}");
                    assert_close(&multiply(context, &source, &input, bias), &expected, 2e-5, &case);
                }
            }
        }
    }
}

#[test]
fn integer_accumulators_do_not_overflow() {
    // Rows of -1, of 1, and of a single -1 that gives the other weights the maximum quantized value.
    let weights = [[-1.0; GROUP_SIZE], [1.0; GROUP_SIZE], std::array::from_fn(|i| i.min(1) as f32 * 1.9 - 1.0)];
    let source = create_source(weights.as_flattened(), 3, GROUP_SIZE);
    let input = [[127.0; GROUP_SIZE], [-127.0; GROUP_SIZE]].concat();
    for format in [WeightFormat::Int8, WeightFormat::Int4] {
        let expected = multiply(&Reference(format), &source, &input, None);
        for (isa, context) in create_contexts(format) {
            assert_close(&multiply(&context, &source, &input, None), &expected, 1e-6, isa);
        }
    }
}

#[test]
fn packed_weights_are_within_rounding_error() {
    let (outputs, inputs) = (40, 3 * GROUP_SIZE);
    let mut weights = random_values(&mut Rng::with_seed(2), outputs * inputs, 3.0);
    weights[..GROUP_SIZE].fill(0.0);
    for format in FORMATS {
        for (isa, context) in create_contexts(format) {
            let stored = pack_and_read(&context, &create_source(&weights, outputs, inputs));
            for (stored, weights) in stored.chunks(GROUP_SIZE).zip(weights.chunks(GROUP_SIZE)) {
                let absmax = weights.iter().fold(0f32, |absmax, weight| absmax.max(weight.abs()));
                for (&stored, &weight) in stored.iter().zip(weights) {
                    let (expected, tolerance) = match format {
                        WeightFormat::F32 => (weight, 0.0),
                        WeightFormat::Bf16 => (half::bf16::from_f32(weight).to_f32(), 0.0),
                        WeightFormat::F16 => (half::f16::from_f32(weight).to_f32(), 0.0),
                        WeightFormat::Int8 => (weight, absmax / 127.0 * 0.51),
                        // Clipping the largest weights may be the closer fit.
                        WeightFormat::Int4 if weight.abs() > absmax * 0.75 => (weight, absmax * 0.25),
                        WeightFormat::Int4 => (weight, absmax * 0.1),
                    };
                    assert!((stored - expected).abs() <= tolerance, "{isa} {format:?}: {weight} became {stored}");
                }
            }
        }
    }
}

#[test]
fn nan_activation_propagates_only_to_its_row() {
    let rng = &mut Rng::with_seed(3);
    let source = create_source(&random_values(rng, 20 * 64, 1.0), 20, 64);
    let mut input = random_values(rng, 2 * 64, 1.0);
    input[37] = f32::NAN;
    for format in FORMATS {
        for (isa, context) in create_contexts(format) {
            let nans: Vec<bool> = multiply(&context, &source, &input, None).into_iter().map(f32::is_nan).collect();
            assert_eq!(nans, [[true; 20], [false; 20]].concat(), "{isa} {format:?}");
        }
    }
}

#[test]
fn rejects_weight_outside_format_range() {
    let cases = FORMATS.map(|format| (format, f32::NAN)).into_iter();
    for (format, weight) in cases.chain([(WeightFormat::F16, 7e4), (WeightFormat::Int4, -1e6)]) {
        let packed = create_portable_context(format).pack(&create_source(&[0.5, weight], 2, 1));
        assert!(matches!(packed, Err(ComputeError::NotFinite(name)) if name == "weight"), "{format:?} {weight}");
    }
}
