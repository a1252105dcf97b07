//! Row-wise kernels: normalization, rotary embedding and activation functions.

use super::simd::{LANES, Simd, math};
use crate::{Activation, NormKind, RotaryPairing};

/// Normalizes `values` in place, and multiplies them by `weight`.
#[inline(always)]
pub fn normalize<S: Simd>(simd: S, values: &mut [f32], kind: NormKind, epsilon: f32, weight: &[f32]) {
    let count = values.len() as f32;
    if kind == NormKind::Layer {
        let mut sum = simd.splat(0.0);
        for values in values.chunks(LANES) {
            sum = simd.add(sum, simd.load_partial(values));
        }
        let mean = simd.reduce_sum(sum) / count;
        for value in values.iter_mut() {
            *value -= mean;
        }
    }
    let mut squares = simd.splat(0.0);
    for values in values.chunks(LANES) {
        let values = simd.load_partial(values);
        squares = simd.mul_add(values, values, squares);
    }
    let scale = 1.0 / (simd.reduce_sum(squares) / count + epsilon).sqrt();
    for (value, weight) in values.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

/// Applies the rotary embedding in place to the leading pairs of one head.
#[inline(always)]
pub fn apply_rotary(head: &mut [f32], pairing: RotaryPairing, cos: &[f32], sin: &[f32]) {
    let angles = cos.iter().zip(sin);
    match pairing {
        RotaryPairing::Halves => {
            let (first, second) = head.split_at_mut(cos.len());
            for ((x, y), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
        RotaryPairing::Interleaved => {
            for ([x, y], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}

/// If `input` is longer than `out`, it is `[gate, up]`, and the result is `activation(gate) * up`.
#[inline(always)]
pub fn activate<S: Simd>(simd: S, input: &[f32], activation: Activation, out: &mut [f32]) {
    let (input, factors) = input.split_at(out.len());
    let mut factors = factors.chunks(LANES);
    for (input, out) in input.chunks(LANES).zip(out.chunks_mut(LANES)) {
        let mut value = math::activate(simd, simd.load_partial(input), activation);
        if let Some(factors) = factors.next() {
            value = simd.mul(value, simd.load_partial(factors));
        }
        simd.store_partial(value, out);
    }
}

/// `values * activation(gate)`. A gate of length 1 is broadcast.
#[inline(always)]
pub fn apply_gate<S: Simd>(simd: S, values: &[f32], gate: &[f32], activation: Activation, out: &mut [f32]) {
    for (index, (values, out)) in values.chunks(LANES).zip(out.chunks_mut(LANES)).enumerate() {
        let gate = if let &[scalar] = gate { simd.splat(scalar) } else { simd.load_partial(&gate[index * LANES..]) };
        simd.store_partial(simd.mul(simd.load_partial(values), math::activate(simd, gate, activation)), out);
    }
}
