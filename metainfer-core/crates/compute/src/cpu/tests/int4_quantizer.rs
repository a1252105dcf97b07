//! Int4 quantization with calibration.

use super::linear::multiply;
use super::*;
use crate::calibration::{QuantizationPlan, compute_channel_stats};
use crate::cpu::round_to_format;

const INPUTS: usize = 200;
const OUTPUTS: usize = 21;
const TOKENS: usize = 100;

/// As in a trained model: a common offset, two covariance factors, and a few outlier channels.
fn create_activations(seed: u64) -> Vec<f32> {
    let [offset, first, second] = [1, 2, 3].map(|seed| random_values(&mut Rng::with_seed(seed), INPUTS, 1.0));
    let rng = &mut Rng::with_seed(seed);
    let mut values = random_values(rng, TOKENS * INPUTS, 0.5);
    for row in values.chunks_mut(INPUTS) {
        let coefficients = random_values(rng, 2, 1.5);
        for (input, value) in row.iter_mut().enumerate() {
            *value *= if input % 50 == 7 { 10.0 } else { 1.0 };
            *value += offset[input] + coefficients[0] * first[input] + coefficients[1] * second[input];
        }
    }
    values
}

fn create_calibrated_source() -> MatrixSource {
    let mut source = create_source(&random_values(&mut Rng::with_seed(4), OUTPUTS * INPUTS, 1.0), OUTPUTS, INPUTS);
    source.plan = QuantizationPlan::new(&compute_channel_stats(&create_activations(5), TOKENS)).map(Arc::new);
    source
}

#[test]
fn calibration_halves_error_on_held_out_activations() {
    let (mut source, input) = (create_calibrated_source(), create_activations(6));
    let exact = multiply(&Reference(WeightFormat::F32), &source, &input, None);
    let error = |source: &MatrixSource| -> f32 {
        let actual = multiply(&Reference(WeightFormat::Int4), source, &input, None);
        actual.iter().zip(&exact).map(|(actual, exact)| (actual - exact).powi(2)).sum()
    };
    let calibrated_error = error(&source);
    source.plan = None;
    assert!(calibrated_error < 0.5 * error(&source), "{calibrated_error} against {}", error(&source));
}

#[test]
fn all_instruction_sets_quantize_identically() {
    let source = create_calibrated_source();
    let expected = round_to_format(&source, WeightFormat::Int4).unwrap();
    for (isa, context) in create_contexts(WeightFormat::Int4) {
        assert!(pack_and_read(&context, &source) == expected, "{isa}");
    }
}

#[test]
fn degenerate_activations_give_no_plan_or_bounded_error() {
    for value in [0.0, f32::NAN, f32::INFINITY, 1e30] {
        assert!(QuantizationPlan::new(&compute_channel_stats(&[value; 3 * INPUTS], 3)).is_none(), "{value}");
    }
    let weights = random_values(&mut Rng::with_seed(7), OUTPUTS * INPUTS, 1.0);
    let single_outlier = (0..TOKENS * INPUTS).map(|index| if index == 40 { 1e6 } else { 1e-6 }).collect();
    for (values, tokens) in
        [(vec![2.0; TOKENS * INPUTS], TOKENS), (create_activations(8)[..INPUTS].to_vec(), 1), (single_outlier, TOKENS)]
    {
        let mut source = create_source(&weights, OUTPUTS, INPUTS);
        source.plan = Some(Arc::new(QuantizationPlan::new(&compute_channel_stats(&values, tokens)).unwrap()));
        // A weight may be clipped so that another in its group, with a far larger input, is exact.
        let actual = round_to_format(&source, WeightFormat::Int4).unwrap();
        let error: f32 = actual.iter().zip(&weights).map(|(actual, weight)| (actual - weight).powi(2)).sum();
        let squared_norm: f32 = weights.iter().map(|weight| weight * weight).sum();
        assert!(error < 0.04 * squared_norm, "{tokens} tokens: {error} of {squared_norm}");
    }
}
