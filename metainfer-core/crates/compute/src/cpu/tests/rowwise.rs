//! Normalization, rotary embedding and activation functions.

use super::*;
use crate::backend::{HeadLayout, NormWeights, RotaryTables, scale_and_cap};
use crate::{Activation, NormKind, RotaryPairing};

const ROWS: usize = 90;
const HEADS: HeadLayout = HeadLayout { query: 3, kv: 1, dim: 22 };
const WIDTH: usize = 110;

/// The result of each row-wise kernel in each of its modes, with the mode's name.
fn run_row_kernels<K: Operators>(kernels: &K) -> Vec<(String, Vec<f32>)> {
    let rng = &mut Rng::with_seed(4);
    let input = create_random_rows(rng, [ROWS, WIDTH], 6.0);
    let mut results = Vec::new();
    for kind in [NormKind::Rms, NormKind::Layer] {
        for (columns, width) in [(0..WIDTH, WIDTH), (22..88, 22)] {
            let [weight, bias] = [(); 2].map(|()| random_values(rng, columns.len(), 2.0));
            let bias = (kind == NormKind::Layer).then_some(bias);
            let norm = NormWeights { kind, epsilon: 0.5, columns, width, weight, bias };
            results.push((format!("{kind:?} over {width}"), kernels.normalize(input.clone(), &norm)));
        }
    }
    for pairing in [RotaryPairing::Halves, RotaryPairing::Interleaved] {
        for pairs in [4, 11] {
            let [cos, sin] = [(); 2].map(|()| create_random_rows(rng, [ROWS, pairs], 1.0));
            let rotated = kernels.apply_rotary(input.clone(), HEADS, &RotaryTables { pairing, cos, sin });
            results.push((format!("{pairing:?} of {pairs}"), rotated));
        }
    }
    use Activation::*;
    for activation in [Silu, Gelu, GeluTanh, QuickGelu, Relu, ReluSquared, Sigmoid] {
        for (gated, scale) in [(false, 1.0), (true, 1.0), (false, 50.0)] {
            let activated = kernels.activate(input.clone() * scale, activation, gated);
            results.push((format!("{activation:?}, gated {gated}, times {scale}"), activated));
        }
    }
    for (gate_width, activation) in [(WIDTH, Silu), (WIDTH, Sigmoid), (1, Sigmoid)] {
        let gate = create_random_rows(rng, [ROWS, gate_width], 6.0);
        let gated = kernels.apply_gate(input.clone(), gate, activation);
        results.push((format!("{gate_width} gates of {activation:?}"), gated));
    }
    let [narrow, wide] = [7, WIDTH].map(|width| create_random_rows(rng, [ROWS, width], 6.0));
    results.push(("concat_columns".into(), kernels.concat_columns(input.clone(), narrow)));
    results.push(("sum".into(), kernels.add(input.clone(), wide, 0.3)));
    results.push(("capped".into(), scale_and_cap(input, 1.5, Some(4.0))));
    results.into_iter().map(|(name, rows)| (name, read_values(kernels, rows))).collect()
}

#[test]
fn row_kernels_match_reference() {
    let expected = run_row_kernels(&Reference(WeightFormat::F32));
    for (isa, context) in create_contexts(WeightFormat::F32) {
        for ((name, actual), (_, expected)) in run_row_kernels(&context).iter().zip(&expected) {
            assert_close(actual, expected, 1e-5, &format!("{isa} {name}"));
        }
    }
}
