//! Paged attention with an online softmax, so that only one tile of keys has scores at a time.
//!
//! The query heads of one KV head are rows of one task, which reads each key and value once.
//! Key tiles start at fixed positions, so a row's result does not depend on the other rows.

use std::ops::Range;

use super::format::Element;
use super::kv_cache::{Block, KvCache};
use super::memory::{DisjointSlice, prefetch};
use super::pool::ThreadPool;
use super::simd::math::{exp, soft_cap};
use super::simd::{LANES, Simd};
use crate::Segment;
use crate::backend::AttentionParams;
use crate::batch::Batch;

/// KV cache blocks per key tile: few enough that its keys and values stay in the L1 and L2 caches.
const KEY_TILE_BLOCKS: usize = 8;
const KEY_TILE_SIZE: usize = KEY_TILE_BLOCKS * LANES;
/// The maximum number of rows that reuse a key tile while it is cached.
const TASK_ROWS: usize = 48;
/// The number of rows whose accumulators fit in the registers.
const TILE_ROWS: usize = 6;

type Lanes = [f32; LANES];
type Scores = [Lanes; KEY_TILE_BLOCKS];

/// A row range of one KV head of one segment. Row `token * group_size + member` is one query head of a token.
struct Task<'a> {
    first_token: usize,
    segment: &'a Segment<'a>,
    kv_head: usize,
    rows: Range<usize>,
}

/// The online softmax state of one query.
#[derive(Clone)]
struct Query {
    /// The row index in the batch.
    token: usize,
    head: usize,
    visible: Range<usize>,
    max_score: f32,
    /// The softmax denominator so far, relative to `max_score`, as one partial sum per lane.
    weight_sums: Lanes,
}

pub fn paged_attention<S: Simd, T: Element>(
    simd: S,
    pool: &ThreadPool,
    fused: &[f32],
    params: &AttentionParams,
    cache: &mut KvCache,
    batch: &Batch<'_>,
    out: &mut [f32],
) {
    cache.store::<S, T>(simd, pool, fused, batch);
    let heads = params.heads;
    let row_count = fused.len() / heads.fused_width() * heads.query;
    let task_rows = row_count.div_ceil(pool.threads()).min(TASK_ROWS);
    let mut tasks = Vec::new();
    for (first_token, segment) in batch.segments() {
        let rows = segment.tokens.len() * heads.group_size();
        for kv_head in 0..heads.kv {
            // Later tokens attend to more keys. Long tasks go first, so that short ones balance the threads.
            for start in (0..rows).step_by(task_rows).rev() {
                tasks.push(Task { first_token, segment, kv_head, rows: start..rows.min(start + task_rows) });
            }
        }
    }
    let (cache, out) = (&*cache, DisjointSlice::new(out));
    pool.run(tasks.len(), &|index| {
        let (queries, sums) = run_task::<S, T>(simd, &tasks[index], fused, params, cache);
        for (query, sums) in queries.iter().zip(sums.chunks(heads.dim.div_ceil(LANES))) {
            let start = query.token * heads.query_width() + query.head * heads.dim;
            let inverse_total = 1.0 / query.weight_sums.iter().sum::<f32>();
            // SAFETY: each head of each token is in one task.
            let out = unsafe { out.slice(start..start + heads.dim) };
            out.iter_mut().zip(sums.as_flattened()).for_each(|(out, sum)| *out = sum * inverse_total);
        }
    });
}

/// The task's queries, and their weighted sums of values.
fn run_task<S: Simd, T: Element>(
    simd: S,
    task: &Task<'_>,
    fused: &[f32],
    params: &AttentionParams,
    cache: &KvCache,
) -> (Vec<Query>, Vec<Lanes>) {
    let heads = params.heads;
    let mut queries = Vec::with_capacity(task.rows.len());
    let mut elements = Vec::with_capacity(task.rows.len() * heads.dim);
    for row in task.rows.clone() {
        let (offset, head) = (row / heads.group_size(), task.kv_head * heads.group_size() + row % heads.group_size());
        let (token, visible) =
            (task.first_token + offset, params.get_visible_keys(task.segment.start_position + offset));
        let query = &fused[token * heads.fused_width() + head * heads.dim..][..heads.dim];
        elements.extend(query.iter().map(|element| element * params.scale));
        queries.push(Query { token, head, visible, max_score: f32::MIN, weight_sums: [0.0; LANES] });
    }
    let vectors = heads.dim.div_ceil(LANES);
    let mut sums = vec![[0.0; LANES]; queries.len() * vectors];
    let tile_rows = queries.len().div_ceil(queries.len().div_ceil(TILE_ROWS));
    let mut scores = [[[0.0; LANES]; KEY_TILE_BLOCKS]; TILE_ROWS];

    let visible = get_visible_union(&queries);
    let last_block = (visible.end - 1) / LANES;
    for key_tile in visible.start / KEY_TILE_SIZE..visible.end.div_ceil(KEY_TILE_SIZE) {
        let block = |index| {
            cache.block::<T>(task.kv_head, task.segment.block_table, last_block.min(key_tile * KEY_TILE_BLOCKS + index))
        };
        let blocks: [Block<'_, T>; KEY_TILE_BLOCKS] = std::array::from_fn(block);
        // The first row tile finds the key tile uncached, and prefetches for itself and the others.
        let mut next = Some(std::array::from_fn(|index| block(KEY_TILE_BLOCKS + index)));
        let tiles = queries.chunks_mut(tile_rows).zip(elements.chunks(tile_rows * heads.dim));
        for ((queries, elements), sums) in tiles.zip(sums.chunks_mut(tile_rows * vectors)) {
            let start = key_tile * KEY_TILE_SIZE;
            let keys = clip_to_key_tile(&get_visible_union(queries), start);
            if !keys.is_empty() {
                let (blocks, next, scores) = (&blocks, next.take(), &mut scores);
                TileKernel { params, blocks, next: next.as_ref(), start, keys, queries, elements, sums, scores }
                    .run(simd);
            }
        }
    }
    (queries, sums)
}

fn get_visible_union(queries: &[Query]) -> Range<usize> {
    queries[0].visible.start..queries[queries.len() - 1].visible.end
}

/// The part of `positions` within the key tile at `start`, relative to `start`.
#[inline(always)]
fn clip_to_key_tile(positions: &Range<usize>, start: usize) -> Range<usize> {
    positions.start.saturating_sub(start).min(KEY_TILE_SIZE)..positions.end.saturating_sub(start).min(KEY_TILE_SIZE)
}

/// The attention of one tile of rows over one tile of keys.
struct TileKernel<'a, T> {
    params: &'a AttentionParams,
    blocks: &'a [Block<'a, T>; KEY_TILE_BLOCKS],
    /// The next key tile. If present, values are prefetched during scoring, and its keys during accumulation.
    next: Option<&'a [Block<'a, T>; KEY_TILE_BLOCKS]>,
    /// The key tile's first position.
    start: usize,
    /// The keys in the tile that some row attends to. The others may contain stale data of another sequence.
    keys: Range<usize>,
    queries: &'a mut [Query],
    /// `[row, element]`, already scaled.
    elements: &'a [f32],
    /// `[row, vector]`.
    sums: &'a mut [Lanes],
    scores: &'a mut [Scores; TILE_ROWS],
}

impl<T: Element> TileKernel<'_, T> {
    fn run<S: Simd>(&mut self, simd: S) {
        macro_rules! dispatch_kernel {
            ($($rows:literal rows: $narrow:literal),+) => {
                match self.queries.len() {
                    $($rows => simd.vectorize(
                        #[inline(always)]
                        || if const { S::HAS_32_REGISTERS } {
                            self.run_tile::<S, $rows, 4>(simd)
                        } else {
                            self.run_tile::<S, $rows, $narrow>(simd)
                        },
                    ),)+
                    _ => unreachable!("a tile has at most {TILE_ROWS} rows"),
                }
            };
        }
        dispatch_kernel!(1 rows: 4, 2 rows: 2, 3 rows: 2, 4 rows: 1, 5 rows: 1, 6 rows: 1);
    }

    /// `VECTORS` is the number of accumulator vectors per row.
    #[inline(always)]
    fn run_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, simd: S) {
        for part in self.keys.start / (VECTORS * LANES)..self.keys.end.div_ceil(VECTORS * LANES) {
            self.compute_scores::<S, ROWS, VECTORS>(simd, part * VECTORS);
        }
        let rescale_factors = simd.vectorize(
            #[inline(always)]
            || self.update_softmax(simd),
        );
        for first in (0..self.sums.len() / ROWS).step_by(VECTORS) {
            self.accumulate_values::<S, ROWS, VECTORS>(simd, first, &rescale_factors);
        }
    }

    /// Computes the scores of `VECTORS` blocks from `first`.
    #[inline(always)]
    fn compute_scores<S: Simd, const ROWS: usize, const VECTORS: usize>(&mut self, simd: S, first: usize) {
        let dim = self.params.heads.dim;
        let (mut rows, mut blocks) = ([self.elements; ROWS], [self.blocks[0].keys; VECTORS]);
        for row in 0..ROWS {
            rows[row] = &self.elements[row * dim..][..dim];
        }
        for block in 0..VECTORS {
            blocks[block] = &self.blocks[first + block].keys[..dim];
        }
        let mut tile = [[simd.splat(0.0); VECTORS]; ROWS];
        for element in 0..dim {
            if self.next.is_some() {
                for block in 0..VECTORS {
                    prefetch(self.blocks[first + block].values.as_ptr().wrapping_add(element).cast());
                }
            }
            let mut keys = [simd.splat(0.0); VECTORS];
            for block in 0..VECTORS {
                keys[block] = T::load(simd, &blocks[block][element]);
            }
            for row in 0..ROWS {
                let query = simd.splat(rows[row][element]);
                for block in 0..VECTORS {
                    tile[row][block] = simd.mul_add(keys[block], query, tile[row][block]);
                }
            }
        }
        for row in 0..ROWS {
            for block in 0..VECTORS {
                self.scores[row][first + block] = simd.to_array(tile[row][block]);
            }
        }
    }

    /// Converts the scores to softmax weights, and returns the factor that rescales each row's previous sums.
    #[inline(always)]
    fn update_softmax<S: Simd>(&mut self, simd: S) -> Lanes {
        let blocks = self.keys.start / LANES..self.keys.end.div_ceil(LANES);
        let mut max_deltas = [0.0; LANES];
        for ((query, scores), max_delta) in self.queries.iter_mut().zip(self.scores.iter_mut()).zip(&mut max_deltas) {
            if let Some(cap) = self.params.soft_cap {
                for scores in &mut scores[blocks.clone()] {
                    *scores = simd.to_array(soft_cap(simd, simd.load(scores), cap));
                }
            }
            let (visible_keys, flat) = (clip_to_key_tile(&query.visible, self.start), scores.as_flattened_mut());
            if let Some(slopes) = &self.params.alibi_slopes {
                for key in visible_keys.clone() {
                    flat[key] -= slopes[query.head] * (query.visible.end - 1 - self.start - key) as f32;
                }
            }
            flat[..visible_keys.start].fill(f32::NEG_INFINITY);
            flat[visible_keys.end.min(blocks.end * LANES)..blocks.end * LANES].fill(f32::NEG_INFINITY);
            let mut max_score = simd.splat(query.max_score);
            for scores in &scores[blocks.clone()] {
                max_score = simd.max(simd.load(scores), max_score);
            }
            let max_score = simd.reduce_max(max_score);
            *max_delta = query.max_score - max_score;
            query.max_score = max_score;
        }
        let rescale_factors = simd.to_array(exp(simd, simd.load(&max_deltas)));
        for ((query, scores), &rescale_factor) in
            self.queries.iter_mut().zip(self.scores.iter_mut()).zip(&rescale_factors)
        {
            let mut total = simd.mul(simd.load(&query.weight_sums), simd.splat(rescale_factor));
            for scores in &mut scores[blocks.clone()] {
                let weights = exp(simd, simd.sub(simd.load(scores), simd.splat(query.max_score)));
                total = simd.add(total, weights);
                *scores = simd.to_array(weights);
            }
            query.weight_sums = simd.to_array(total);
        }
        rescale_factors
    }

    /// Adds the weighted values to `VECTORS` vectors of each row's sums, from `first`.
    #[inline(always)]
    fn accumulate_values<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &mut self,
        simd: S,
        first: usize,
        rescale_factors: &Lanes,
    ) {
        let vectors = self.sums.len() / ROWS;
        // Past the end of the head the last vector is repeated, which writes the same values twice.
        let mut columns = [0; VECTORS];
        let mut tile = [[simd.splat(0.0); VECTORS]; ROWS];
        for column in 0..VECTORS {
            columns[column] = (first + column).min(vectors - 1);
            for row in 0..ROWS {
                tile[row][column] =
                    simd.mul(simd.load(&self.sums[row * vectors + columns[column]]), simd.splat(rescale_factors[row]));
            }
        }
        for block in self.keys.start / LANES..self.keys.end.div_ceil(LANES).min(KEY_TILE_BLOCKS) {
            let stored = self.blocks[block].values;
            for slot in self.keys.start.saturating_sub(block * LANES)..(self.keys.end - block * LANES).min(LANES) {
                let stored = &stored[slot * vectors..][..vectors];
                if let Some(next) = self.next {
                    for column in columns {
                        prefetch(next[block].keys.as_ptr().wrapping_add(slot * vectors + column).cast());
                    }
                }
                let mut values = [simd.splat(0.0); VECTORS];
                for column in 0..VECTORS {
                    values[column] = T::load(simd, &stored[columns[column]]);
                }
                for row in 0..ROWS {
                    let weight = simd.splat(self.scores[row][block][slot]);
                    for column in 0..VECTORS {
                        tile[row][column] = simd.mul_add(values[column], weight, tile[row][column]);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for column in 0..VECTORS {
                self.sums[row * vectors + columns[column]] = simd.to_array(tile[row][column]);
            }
        }
    }
}
