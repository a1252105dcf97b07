//! Unit tests of the delta rule and MoE kernels.

use super::*;
use crate::architecture::DeltaShape;
use crate::backend::{DeltaWeights, MoeWeights};
use crate::batch::{Batch, BatchLimits};
use crate::{Activation, KvCacheShape, Segment};

/// Each segment's state slot, start position and length. Some are shorter than the convolution kernel, and one slot is
/// reused from position 0.
const STEPS: [[(u32, usize, usize); 2]; 3] = [[(2, 0, 19), (0, 0, 1)], [(0, 1, 2), (2, 19, 1)], [(2, 0, 3), (0, 3, 9)]];

fn run_delta_rule<K: Operators>(kernels: &K, shape: DeltaShape) -> Vec<f32> {
    let rng = &mut Rng::with_seed(7);
    let (heads, weights) = (shape.value_heads, shape.channels() * shape.conv_kernel_size);
    // From slow decay to immediate decay.
    let decay = (0..heads).map(|head| -0.01 * 30f32.powi(head as i32)).collect();
    let (convolution, dt_bias) = (random_values(rng, weights, 1.0), random_values(rng, heads, 1.0));
    let rule = DeltaWeights { shape, convolution, decay, dt_bias };
    let cache = KvCacheShape { page_count: 1, page_tokens: 32, state_slot_count: 3 };
    let limits = BatchLimits { vocabulary_size: 1, position_count: None, cache };
    let mut state = kernels.allocate_state(shape, 3).unwrap();
    let mut actual = Vec::new();
    for step in STEPS {
        let segments = step
            .map(|(state_slot, start, count)| Segment { state_slot, ..Segment::new(&[0; 32][..count], start, &[0]) });
        let fused = create_random_rows(rng, [step[0].2 + step[1].2, shape.fused_width()], 3.0);
        let batch = Batch::new(&segments, limits).unwrap();
        actual.extend(read_values(kernels, kernels.apply_delta_rule(fused, &rule, &mut state, &batch)));
    }
    actual
}

#[test]
fn delta_rule_matches_reference() {
    for [key_heads, value_heads, key_dim, value_dim, conv_kernel_size] in
        [[2, 6, 128, 128, 4], [3, 3, 10, 37, 2], [1, 2, 33, 5, 1]]
    {
        let shape = DeltaShape { key_heads, value_heads, key_dim, value_dim, conv_kernel_size };
        let expected = run_delta_rule(&Reference(WeightFormat::F32), shape);
        for (isa, context) in create_contexts(WeightFormat::F32) {
            assert_close(&run_delta_rule(&context, shape), &expected, 3e-5, &format!("{isa} {shape:?}"));
        }
    }
}

fn run_moe<K: Operators>(kernels: &K) -> Vec<f32> {
    let (rng, [rows, hidden, inner, count]) = (&mut Rng::with_seed(8), [23, 40, 35, 9]);
    let [gate_up, down] = [[2 * inner, hidden], [hidden, inner]].map(|[outputs, inputs]| {
        let sources: Vec<_> =
            (0..count).map(|_| create_source(&random_values(rng, outputs * inputs, 0.3), outputs, inputs)).collect();
        Arc::new(kernels.pack_experts(&sources).unwrap())
    });
    let input = create_random_rows(rng, [rows, hidden], 2.0);
    // Few distinct scores, so that many are tied.
    let scores = create_tensor((0..rows * count).map(|_| f32::from(rng.u8(..5))).collect(), [rows, count]);
    let results = [(1, false), (3, false), (3, true), (count, true)].map(|(top_k, normalize)| {
        let (gate_up, down) = (gate_up.clone(), down.clone());
        let moe = MoeWeights { gate_up, down, top_k, normalize, activation: Activation::Silu };
        read_values(kernels, kernels.apply_moe(input.clone(), scores.clone(), &moe))
    });
    results.concat()
}

#[test]
fn moe_matches_reference_with_tied_scores() {
    for format in FORMATS {
        let expected = run_moe(&Reference(format));
        for (isa, context) in create_contexts(format) {
            let tolerance = match format {
                WeightFormat::Bf16 if isa.ends_with("bf16") => 0.05,
                WeightFormat::Int8 | WeightFormat::Int4 => 0.1,
                _ => 2e-5,
            };
            assert_close(&run_moe(&context), &expected, tolerance, &format!("{isa} {format:?}"));
        }
    }
}

#[test]
fn sensitive_matrix_keeps_16_bits() {
    let weights = random_values(&mut Rng::with_seed(9), 3 * 64, 1.0);
    let mut source = create_source(&weights, 3, 64);
    source.min_bits = 16;
    assert_close(&crate::cpu::round_to_format(&source, WeightFormat::Int4).unwrap(), &weights, 1e-3, "int4");
}
