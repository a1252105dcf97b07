//! The gated delta rule with its short convolution.
//!
//! Tokens are processed strictly in order, so the result does not depend on prefill chunking. Tasks are split by head,
//! and a head's recurrent state is traversed in strips of 16 columns that stay in the L1 cache.

use std::ops::Range;

use super::CpuContext;
use super::memory::DisjointSlice;
use super::simd::{LANES, Simd, math};
use crate::architecture::DeltaShape;
use crate::backend::DeltaWeights;
use crate::batch::Batch;
use crate::region::Region;
use crate::{Activation, Result};

type Lanes = [f32; LANES];

/// Independent accumulators, which hide the latency of a multiply-add.
const ACCUMULATOR_COUNT: usize = 4;
/// Below this log decay the state is zeroed, to avoid slow subnormal numbers.
const MIN_LOG_DECAY: f32 = -60.0;

/// One layer's state slots. Each stores the convolution state as `[head, previous token, element]`, then the recurrent
/// state as `[value head, strip, key element]`. Heads are zero-padded to whole vectors.
pub struct State {
    region: Region,
    layout: Layout,
}

/// Head indices cover the query heads, then the key heads, then the value heads.
#[derive(Clone, Copy)]
struct Layout(DeltaShape);

impl Layout {
    fn count_heads(self) -> usize {
        2 * self.0.key_heads + self.0.value_heads
    }

    /// The range of `head` in a row, for the given widths of key heads and value heads.
    fn get_head_range(self, head: usize, key_width: usize, value_width: usize) -> Range<usize> {
        let start = |head: usize| {
            let key_heads_before = head.min(2 * self.0.key_heads);
            key_heads_before * key_width + (head - key_heads_before) * value_width
        };
        start(head)..start(head + 1)
    }

    fn get_columns(self, head: usize) -> Range<usize> {
        self.get_head_range(head, self.0.key_dim, self.0.value_dim)
    }

    /// The vector range of `head`, where each head's `rows` rows are contiguous.
    fn get_vectors(self, head: usize, rows: usize) -> Range<usize> {
        self.get_head_range(head, rows * self.0.key_dim.div_ceil(LANES), rows * self.0.value_dim.div_ceil(LANES))
    }

    fn count_vectors(self, rows: usize) -> usize {
        self.get_vectors(self.count_heads(), rows).start
    }

    fn count_strip_vectors(self) -> usize {
        self.0.key_dim.next_multiple_of(LANES)
    }

    fn count_recurrent_vectors(self) -> usize {
        self.0.value_dim.div_ceil(LANES) * self.count_strip_vectors()
    }

    fn count_slot_vectors(self) -> usize {
        self.count_vectors(self.0.conv_kernel_size - 1) + self.0.value_heads * self.count_recurrent_vectors()
    }

    fn get_conv_state_range(self, slot: u32, head: usize) -> Range<usize> {
        let (start, range) =
            (slot as usize * self.count_slot_vectors(), self.get_vectors(head, self.0.conv_kernel_size - 1));
        start + range.start..start + range.end
    }

    fn get_recurrent_state_range(self, slot: u32, value_head: usize) -> Range<usize> {
        let first = slot as usize * self.count_slot_vectors() + self.count_vectors(self.0.conv_kernel_size - 1);
        first + value_head * self.count_recurrent_vectors()..first + (value_head + 1) * self.count_recurrent_vectors()
    }
}

impl State {
    pub fn new(shape: DeltaShape, slots: usize) -> Result<Self> {
        let layout = Layout(shape);
        let bytes = slots.saturating_mul(layout.count_slot_vectors() * size_of::<Lanes>());
        Ok(Self { region: Region::allocate_sparse(bytes)?, layout })
    }

    pub fn copy(&mut self, from: u32, to: u32) {
        let length = self.layout.count_slot_vectors();
        let [from, to] = [from, to].map(|slot| slot as usize * length);
        self.region.as_mut_slice::<Lanes>().copy_within(from..from + length, to);
    }
}

/// `[rows, shape.fused_width()]` to `[rows, shape.value_width()]`.
pub fn apply_delta_rule<S: Simd>(
    simd: S,
    context: &CpuContext,
    fused: &[f32],
    rule: &DeltaWeights,
    state: &mut State,
    batch: &Batch<'_>,
    out: &mut [f32],
) {
    let (layout, shape) = (state.layout, state.layout.0);
    let rows = fused.len() / shape.fused_width();
    let (slots, out) = (DisjointSlice::new(state.region.as_mut_slice::<Lanes>()), DisjointSlice::new(out));
    let segments: Vec<_> = batch.segments().collect();

    context.buffers.with_buffer(layout.count_vectors(rows), |convolved: &mut [Lanes]| {
        let parts = DisjointSlice::new(&mut *convolved);
        context.pool.run(layout.count_heads(), &|head| {
            let convolution = Convolution::new(layout, head, &rule.convolution);
            // SAFETY: each task has its own head.
            let convolved = unsafe { parts.slice(layout.get_vectors(head, rows)) };
            for &(first, segment) in &segments {
                // SAFETY: as above.
                let conv_state = unsafe { slots.slice(layout.get_conv_state_range(segment.state_slot, head)) };
                if segment.start_position == 0 {
                    conv_state.fill([0.0; LANES]);
                }
                let fused = &fused[first * shape.fused_width()..][..segment.tokens.len() * shape.fused_width()];
                simd.vectorize(
                    #[inline(always)]
                    || convolution.run(simd, fused, conv_state, &mut convolved[first * convolution.vectors..]),
                );
            }
        });

        context.pool.run(segments.len() * shape.value_heads, &|task| {
            let ((first, segment), head) = (segments[task / shape.value_heads], task % shape.value_heads);
            // SAFETY: each task has its own head of a segment, and no two segments of a batch share a slot.
            let recurrent_state = unsafe { slots.slice(layout.get_recurrent_state_range(segment.state_slot, head)) };
            if segment.start_position == 0 {
                recurrent_state.fill([0.0; LANES]);
            }
            let range = first..first + segment.tokens.len();
            let gates: Vec<_> =
                range.clone().map(|row| Gates::new(shape, rule, &fused[row * shape.fused_width()..], head)).collect();
            let key_head = head / shape.group_size();
            let [queries, keys, values] = [key_head, shape.key_heads + key_head, 2 * shape.key_heads + head]
                .map(|head| &convolved[layout.get_vectors(head, rows)]);
            let (key_vectors, strips) = (keys.len() / rows, values.len() / rows);
            simd.vectorize(
                #[inline(always)]
                || {
                    for (strip, recurrent_state) in recurrent_state.chunks_mut(layout.count_strip_vectors()).enumerate()
                    {
                        let column = head * shape.value_dim + strip * LANES;
                        let width = LANES.min(shape.value_dim - strip * LANES);
                        for (row, &gates) in range.clone().zip(&gates) {
                            let query = queries[row * key_vectors..][..key_vectors].as_flattened();
                            let key = keys[row * key_vectors..][..key_vectors].as_flattened();
                            let output =
                                update_state(simd, recurrent_state, query, key, &values[row * strips + strip], gates);
                            let start = row * shape.value_width() + column;
                            // SAFETY: only this task writes this segment's rows in this head's columns.
                            simd.store_partial(output, unsafe { out.slice(start..start + width) });
                        }
                    }
                },
            );
        });
    });
}

/// One head's convolution, activation and norm.
struct Convolution {
    /// `[tap, element]`, oldest token first.
    weights: Vec<Lanes>,
    columns: Range<usize>,
    vectors: usize,
    stride: usize,
    /// The target L2 norm of queries and keys.
    target_norm: Option<f32>,
}

impl Convolution {
    fn new(layout: Layout, head: usize, all_weights: &[f32]) -> Self {
        let (shape, columns, vectors) = (layout.0, layout.get_columns(head), layout.get_vectors(head, 1).len());
        let mut weights = vec![[0.0; LANES]; shape.conv_kernel_size * vectors];
        for (element, kernel) in
            all_weights.chunks(shape.conv_kernel_size).skip(columns.start).take(columns.len()).enumerate()
        {
            for (tap, &weight) in kernel.iter().enumerate() {
                weights[tap * vectors + element / LANES][element % LANES] = weight;
            }
        }
        let target_norm = [shape.query_scale(), 1.0].get(head / shape.key_heads).copied();
        Self { weights, columns, vectors, stride: shape.fused_width(), target_norm }
    }

    /// Writes a row of `out` for each row of `fused`, and stores the last inputs in `conv_state`.
    #[inline(always)]
    fn run<S: Simd>(&self, simd: S, fused: &[f32], conv_state: &mut [Lanes], out: &mut [Lanes]) {
        let vectors = self.vectors;
        for (row, out) in fused.chunks(self.stride).zip(out.chunks_mut(vectors)) {
            let mut squares = simd.splat(0.0);
            for (index, input) in row[self.columns.clone()].chunks(LANES).enumerate() {
                // Iterates from the newest input to the oldest, and shifts the state by one token.
                let mut newer = simd.load_partial(input);
                let mut sum = simd.mul(newer, simd.load(&self.weights[conv_state.len() + index]));
                let mut offset = conv_state.len() + index;
                while offset >= vectors {
                    offset -= vectors;
                    let older = simd.load(&conv_state[offset]);
                    sum = simd.mul_add(older, simd.load(&self.weights[offset]), sum);
                    conv_state[offset] = simd.to_array(newer);
                    newer = older;
                }
                let value = math::activate(simd, sum, Activation::Silu);
                squares = simd.mul_add(value, value, squares);
                out[index] = simd.to_array(value);
            }
            if let Some(target_norm) = self.target_norm {
                let scale = simd.splat(target_norm / (simd.reduce_sum(squares) + DeltaShape::NORM_EPSILON).sqrt());
                for values in out {
                    *values = simd.to_array(simd.mul(simd.load(values), scale));
                }
            }
        }
    }
}

/// The gates of one token and head.
#[derive(Clone, Copy)]
struct Gates {
    /// The factor by which the state decays.
    decay: f32,
    /// The fraction of the error that is corrected.
    beta: f32,
}

impl Gates {
    fn new(shape: DeltaShape, rule: &DeltaWeights, row: &[f32], head: usize) -> Self {
        let beta_logit = row[shape.channels() + head];
        let dt = row[shape.channels() + shape.value_heads + head] + rule.dt_bias[head];
        let log_decay = rule.decay[head] * (dt.max(0.0) + (-dt.abs()).exp().ln_1p());
        Self {
            decay: if log_decay < MIN_LOG_DECAY { 0.0 } else { log_decay.exp() },
            beta: 1.0 / (1.0 + (-beta_logit).exp()),
        }
    }
}

/// Updates a strip of the state so that `key · state` approaches `value`, and returns `query · state`.
#[inline(always)]
fn update_state<S: Simd>(
    simd: S,
    recurrent_state: &mut [Lanes],
    query: &[f32],
    key: &[f32],
    value: &Lanes,
    gates: Gates,
) -> S::Floats {
    let recurrent_state = recurrent_state.as_chunks_mut::<ACCUMULATOR_COUNT>().0;
    let (query, key) = (query.as_chunks::<ACCUMULATOR_COUNT>().0, key.as_chunks::<ACCUMULATOR_COUNT>().0);
    let mut sums = [simd.splat(0.0); ACCUMULATOR_COUNT];
    for (rows, key) in recurrent_state.iter().zip(key) {
        for index in 0..ACCUMULATOR_COUNT {
            sums[index] = simd.mul_add(simd.load(&rows[index]), simd.splat(key[index]), sums[index]);
        }
    }
    let decay = simd.splat(gates.decay);
    let error = simd.sub(simd.load(value), simd.mul(sum_accumulators(simd, sums), decay));
    let correction = simd.mul(error, simd.splat(gates.beta));

    sums = [simd.splat(0.0); ACCUMULATOR_COUNT];
    for (rows, (key, query)) in recurrent_state.iter_mut().zip(key.iter().zip(query)) {
        for index in 0..ACCUMULATOR_COUNT {
            let row = simd.mul_add(correction, simd.splat(key[index]), simd.mul(simd.load(&rows[index]), decay));
            rows[index] = simd.to_array(row);
            sums[index] = simd.mul_add(row, simd.splat(query[index]), sums[index]);
        }
    }
    sum_accumulators(simd, sums)
}

#[inline(always)]
fn sum_accumulators<S: Simd>(simd: S, [a, b, c, d]: [S::Floats; ACCUMULATOR_COUNT]) -> S::Floats {
    simd.add(simd.add(a, b), simd.add(c, d))
}
