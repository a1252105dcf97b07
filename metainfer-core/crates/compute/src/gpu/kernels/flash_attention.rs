//! Paged flash attention on tensor cores, in f16 with f32 sums, for prefill and decode rows alike.
//!
//! A query row is a (token, head) pair within one key head, so grouped heads share each load of keys. Four warps divide
//! the rows and share tiles of keys and values in shared memory: one is copied while the other is multiplied.

use cubecl::prelude::*;

use super::attention::{AttentionConfig, MIN_SCORE, Task, compute_score, count_partial_values, load_task};
use super::common::{create_pair, create_words, load_index, pack_pair, wait_for_inputs};
use super::intrinsics::{
    commit_copies, copy_async, exp2_approximate, load_matrices, multiply_accumulate, pack_halves, wait_for_copies,
};
use super::{Element, F32x2, F32x4, U32x4, UNIT_COUNT};

/// The heads of one group that share a cube. A larger group takes several cubes.
pub const MAX_HEADS_PER_CUBE: usize = 16;
/// A stale maximum is kept until a score exceeds it by this many powers of two, which skips most rescaling.
const RESCALE_THRESHOLD: f32 = 8.0;

#[derive(Clone, Copy, Debug)]
pub struct FlashConfig {
    pub attention: AttentionConfig,
    /// Tiles of 16 query rows per warp.
    pub tile_count: usize,
    /// 16, 32 or 64.
    pub key_tile: usize,
}

impl FlashConfig {
    pub fn count_heads_per_cube(&self) -> usize {
        self.attention.group_size.min(MAX_HEADS_PER_CUBE)
    }

    pub fn count_query_rows(&self) -> usize {
        UNIT_COUNT / 2 * self.tile_count
    }

    /// One vector of padding puts the 8 rows of an `ldmatrix` in different banks.
    fn get_pitch(&self) -> usize {
        self.attention.head_dim / 8 + 1
    }

    pub fn count_shared_bytes(&self) -> usize {
        16 * (self.count_query_rows() + 2 * self.key_tile) * self.get_pitch()
    }

    /// Whether the softmax can take raw products, with the scale folded into its exponent.
    fn has_plain_scores(&self) -> bool {
        let AttentionConfig { scale, soft_cap, has_alibi, .. } = self.attention;
        scale > 1e-6 && soft_cap.is_none() && !has_alibi
    }

    fn get_exponent_scale(&self) -> f32 {
        std::f32::consts::LOG2_E * if self.has_plain_scores() { self.attention.scale } else { 1.0 }
    }
}

/// The first position of the 16 that this warp copies, of the tile from `first_key` on.
#[cube]
fn find_own_keys(first_key: usize, #[comptime] config: FlashConfig) -> usize {
    first_key + UNIT_POS as usize / 32 % comptime![config.key_tile / 16] * 16
}

#[cube]
fn load_page(step: &Array<u32>, task: &Task, first_key: usize, #[comptime] config: FlashConfig) -> usize {
    let position = usize::min(find_own_keys(first_key, config), task.first_position + task.row_count - 1);
    load_index(step, task.page_table + position / comptime![config.attention.page_size])
}

/// Starts copying a tile of keys or values from cache block `block`. Positions past the task's last repeat that one,
/// since unwritten slots may hold NaN.
#[cube]
fn copy_tile(
    shared: &mut SharedMemory<U32x4>,
    to: usize,
    cache: &Array<U32x4>,
    block: usize,
    task: &Task,
    first_key: usize,
    #[comptime] config: FlashConfig,
) {
    let page_size = comptime![config.attention.page_size];
    let row_vectors = comptime![config.attention.head_dim / 8];
    let pitch = comptime![config.get_pitch()];
    let run_count = comptime![config.key_tile / 16];
    let lane_count = comptime![UNIT_COUNT / run_count];
    let last_position = task.first_position + task.row_count - 1;
    let own_keys = find_own_keys(first_key, config);
    let first_position = usize::min(own_keys, last_position);
    let source = (block * page_size + first_position % page_size) * row_vectors;
    let destination = to + (own_keys - first_key) * pitch;
    let lane = UNIT_POS as usize / 32 / run_count * 32 + UNIT_POS as usize % 32;
    if comptime![lane_count.is_multiple_of(row_vectors) && lane_count <= 16 * row_vectors]
        && own_keys + 15 <= last_position
    {
        let to_index = destination + lane / row_vectors * pitch + lane % row_vectors;
        #[unroll]
        for pass in 0..comptime![16 * row_vectors / lane_count] {
            let to_offset = comptime![pass * lane_count / row_vectors * pitch];
            copy_async(shared, to_index, to_offset, cache, source + lane, comptime![pass * lane_count]);
        }
    } else {
        for index in range_stepped(lane, 16 * row_vectors, lane_count) {
            let (row, column) = (index / row_vectors, index % row_vectors);
            let from = source + usize::min(row, last_position - first_position) * row_vectors + column;
            copy_async(shared, destination + row * pitch + column, 0, cache, from, 0);
        }
    }
    commit_copies();
}

/// `scores[tile, keys in eights] += queries * keys`.
#[cube]
fn multiply_keys(shared: &SharedMemory<U32x4>, scores: &mut Array<F32x4>, #[comptime] config: FlashConfig) {
    let tile_count = comptime![config.tile_count];
    let score_count = comptime![config.key_tile / 8];
    let pitch = comptime![config.get_pitch()];
    let lane = UNIT_POS as usize % 32;
    let query_start = (UNIT_POS as usize / 32 * 16 * tile_count + lane % 16) * pitch + lane / 16;
    let key_start = (comptime![config.count_query_rows()] + lane / 16 * 8 + lane % 8) * pitch + lane / 8 % 2;
    let mut fragments = Array::<U32x4>::new(tile_count);
    #[unroll]
    for step in 0..comptime![config.attention.head_dim / 16] {
        #[unroll]
        for tile in 0..tile_count {
            fragments[tile] = load_matrices(shared, query_start + comptime![16 * tile * pitch + 2 * step], false);
        }
        #[unroll]
        for run in 0..comptime![score_count / 2] {
            let keys = load_matrices(shared, key_start + comptime![16 * run * pitch + 2 * step], false);
            #[unroll]
            for part in 0..comptime![2 * tile_count] {
                let index = comptime![part / 2 * score_count + 2 * run + part % 2];
                let (b0, b1) = (keys[comptime![part % 2 * 2]], keys[comptime![part % 2 * 2 + 1]]);
                scores[index] =
                    multiply_accumulate(fragments[comptime![part / 2]], b0, b1, scores[index], Element::F16);
            }
        }
    }
}

/// Turns `scores` into weights, and keeps each row's running maximum and this lane's share of its total.
#[cube]
fn apply_softmax(
    scores: &mut Array<F32x4>,
    maxima: &mut Array<f32>,
    totals: &mut Array<f32>,
    sums: &mut Array<F32x4>,
    #[comptime] config: FlashConfig,
) {
    let score_count = comptime![config.key_tile / 8];
    let sum_count = comptime![config.attention.head_dim / 8];
    let exponent_scale = comptime![config.get_exponent_scale()];
    let mut tile_maxima = Array::<f32>::new(comptime![2 * config.tile_count]);
    let mut is_stale = false;
    #[unroll]
    for row in 0..comptime![2 * config.tile_count] {
        let mut maximum = maxima[row];
        #[unroll]
        for index in 0..score_count {
            let score = scores[comptime![row / 2 * score_count + index]];
            maximum = f32::max(maximum, f32::max(score[comptime![row % 2 * 2]], score[comptime![row % 2 * 2 + 1]]));
        }
        maximum = f32::max(maximum, plane_shuffle_xor(maximum, 1u32));
        maximum = f32::max(maximum, plane_shuffle_xor(maximum, 2u32));
        tile_maxima[row] = maximum;
        is_stale = is_stale || maximum > maxima[row] + comptime![RESCALE_THRESHOLD / exponent_scale];
    }
    if is_stale {
        #[unroll]
        for row in 0..comptime![2 * config.tile_count] {
            let decay = exp2_approximate((maxima[row] - tile_maxima[row]) * exponent_scale);
            maxima[row] = tile_maxima[row];
            totals[row] = totals[row] * decay;
            #[unroll]
            for index in 0..sum_count {
                let mut sum = sums[comptime![row / 2 * sum_count + index]];
                sum[comptime![row % 2 * 2]] *= decay;
                sum[comptime![row % 2 * 2 + 1]] *= decay;
                sums[comptime![row / 2 * sum_count + index]] = sum;
            }
        }
    }
    #[unroll]
    for index in 0..comptime![config.tile_count * score_count] {
        let mut score = scores[index];
        #[unroll]
        for part in 0..4usize {
            let row = comptime![index / score_count * 2 + part / 2];
            score[part] = exp2_approximate(score[part] * exponent_scale - maxima[row] * exponent_scale);
            totals[row] = totals[row] + score[part];
        }
        scores[index] = score;
    }
}

/// `sums[tile, columns in eights] += weights * values`.
#[cube]
fn multiply_values(
    shared: &SharedMemory<U32x4>,
    weights: &Array<F32x4>,
    sums: &mut Array<F32x4>,
    #[comptime] config: FlashConfig,
) {
    let tile_count = comptime![config.tile_count];
    let score_count = comptime![config.key_tile / 8];
    let sum_count = comptime![config.attention.head_dim / 8];
    let pitch = comptime![config.get_pitch()];
    let lane = UNIT_POS as usize % 32;
    let value_start = (comptime![config.count_query_rows() + config.key_tile] + lane % 16) * pitch + lane / 16;
    let mut fragments = Array::<U32x4>::new(tile_count);
    #[unroll]
    for run in 0..comptime![score_count / 2] {
        #[unroll]
        for tile in 0..tile_count {
            let first = weights[comptime![tile * score_count + 2 * run]];
            let second = weights[comptime![tile * score_count + 2 * run + 1]];
            fragments[tile] = create_words(
                pack_halves(first[0], first[1], Element::F16),
                pack_halves(first[2], first[3], Element::F16),
                pack_halves(second[0], second[1], Element::F16),
                pack_halves(second[2], second[3], Element::F16),
            );
        }
        #[unroll]
        for step in 0..comptime![sum_count / 2] {
            let values = load_matrices(shared, value_start + comptime![16 * run * pitch + 2 * step], true);
            #[unroll]
            for part in 0..comptime![2 * tile_count] {
                let index = comptime![part / 2 * sum_count + 2 * step + part % 2];
                let (b0, b1) = (values[comptime![part % 2 * 2]], values[comptime![part % 2 * 2 + 1]]);
                sums[index] = multiply_accumulate(fragments[comptime![part / 2]], b0, b1, sums[index], Element::F16);
            }
        }
    }
}

/// Grid: key heads times cubes per group, by tasks.
#[cube]
pub fn flash_attention(
    step: &Array<u32>,
    queries: &Array<U32x4>,
    cache: &Array<U32x4>,
    constants: &Array<f32>,
    output: &mut Array<u32>,
    partials: &mut Array<F32x2>,
    kv_head_count: usize,
    window: usize,
    output_pitch: usize,
    slopes_offset: usize,
    #[comptime] config: FlashConfig,
) {
    let attention = comptime![config.attention];
    let platform = comptime![attention.platform];
    let group_size = comptime![attention.group_size];
    let heads_per_cube = comptime![config.count_heads_per_cube()];
    let cubes_per_group = comptime![group_size.div_ceil(heads_per_cube)];
    let key_tile = comptime![config.key_tile];
    let own_row_count = comptime![2 * config.tile_count];
    let score_count = comptime![key_tile / 8];
    let sum_count = comptime![attention.head_dim / 8];
    let pitch = comptime![config.get_pitch()];
    let keys_start = comptime![config.count_query_rows() * pitch];
    let values_start = comptime![keys_start + key_tile * pitch];
    let mut shared = SharedMemory::<U32x4>::new(comptime![config.count_shared_bytes() / 16]);

    let task = load_task(step, window, key_tile);
    if task.row_count == 0 {
        wait_for_inputs(platform);
        terminate!();
    }
    let unit = UNIT_POS as usize;
    let head_count = kv_head_count * group_size;
    let kv_head = CUBE_POS_X as usize / cubes_per_group;
    let first_head = kv_head * group_size + CUBE_POS_X as usize % cubes_per_group * heads_per_cube;
    let last_head = (kv_head + 1) * group_size - 1;
    let query_row_count = task.row_count * heads_per_cube;
    let first_warp_row = unit / 32 * comptime![16 * config.tile_count];
    let first_own_row = first_warp_row + unit % 32 / 4;
    let has_rows = first_warp_row < query_row_count;
    let mut block = (load_page(step, &task, task.first_key, config) * kv_head_count + kv_head) * 2;
    wait_for_inputs(platform);

    let padded_row_count = (query_row_count + 31) / 32 * 32;
    for index in range_stepped(unit, padded_row_count * sum_count, UNIT_COUNT) {
        let row = usize::min(index / sum_count, query_row_count - 1);
        let head = usize::min(first_head + row % heads_per_cube, last_head);
        let from = ((task.first_row + row / heads_per_cube) * head_count + head) * sum_count + index % sum_count;
        copy_async(&mut shared, index / sum_count * pitch + index % sum_count, 0, queries, from, 0);
    }
    copy_tile(&mut shared, keys_start, cache, block, &task, task.first_key, config);

    let mut maxima = Array::<f32>::new(own_row_count);
    let mut totals = Array::<f32>::new(own_row_count);
    let mut sums = Array::<F32x4>::new(comptime![config.tile_count * sum_count]);
    #[unroll]
    for row in 0..own_row_count {
        maxima[row] = MIN_SCORE;
        totals[row] = 0.0;
    }
    #[unroll]
    for index in 0..comptime![config.tile_count * sum_count] {
        sums[index] = F32x4::new(0.0);
    }
    for first_key in range_stepped(task.first_key, task.end_key, key_tile) {
        let next_key = first_key + key_tile;
        let next_page = load_page(step, &task, next_key, config);
        wait_for_copies(0u32);
        sync_cube();
        copy_tile(&mut shared, values_start, cache, block + 1, &task, first_key, config);
        let mut scores = Array::<F32x4>::new(comptime![config.tile_count * score_count]);
        #[unroll]
        for index in 0..comptime![config.tile_count * score_count] {
            scores[index] = F32x4::new(0.0);
        }
        if has_rows {
            multiply_keys(&shared, &mut scores, config);
        }
        wait_for_copies(0u32);
        sync_cube();
        block = (next_page * kv_head_count + kv_head) * 2;
        if next_key < task.end_key {
            copy_tile(&mut shared, keys_start, cache, block, &task, next_key, config);
        }
        if has_rows {
            let is_partly_hidden =
                next_key > task.first_position + 1 || first_key + window < task.first_position + task.row_count;
            if is_partly_hidden || comptime![!config.has_plain_scores()] {
                #[unroll]
                for row in 0..own_row_count {
                    let query_row = usize::min(first_own_row + 8 * row, query_row_count - 1);
                    let position = task.first_position + query_row / heads_per_cube;
                    let head = usize::min(first_head + query_row % heads_per_cube, last_head);
                    let slope = constants[slopes_offset + select(comptime![attention.has_alibi], head, 0)];
                    #[unroll]
                    for column in 0..comptime![2 * score_count] {
                        let index = comptime![row / 2 * score_count + column / 2];
                        let part = comptime![row % 2 * 2 + column % 2];
                        // For a later key this wraps around, and so exceeds any window.
                        let distance = position - (first_key + comptime![column / 2 * 8 + column % 2] + unit % 4 * 2);
                        let mut score = scores[index];
                        if comptime![!config.has_plain_scores()] {
                            score[part] = compute_score(score[part], slope, distance, attention);
                        }
                        score[part] = select(distance < window, score[part], comptime![2.0 * MIN_SCORE]);
                        scores[index] = score;
                    }
                }
            }
            apply_softmax(&mut scores, &mut maxima, &mut totals, &mut sums, config);
            multiply_values(&shared, &scores, &mut sums, config);
        }
    }
    wait_for_copies(0u32);

    let record_size = comptime![count_partial_values(attention.head_dim) / 2];
    #[unroll]
    for row in 0..own_row_count {
        let mut total = totals[row];
        total += plane_shuffle_xor(total, 1u32);
        total += plane_shuffle_xor(total, 2u32);
        let query_row = first_own_row + 8 * row;
        let (row_offset, head) = (query_row / heads_per_cube, first_head + query_row % heads_per_cube);
        if query_row < query_row_count && head <= last_head {
            if task.split_count == 1 {
                let start = (task.first_row + row_offset) * output_pitch / 2 + 4 * head * sum_count + unit % 4;
                let factor = 1.0 / total;
                #[unroll]
                for index in 0..sum_count {
                    let sum = sums[comptime![row / 2 * sum_count + index]];
                    let (low, high) = (sum[comptime![row % 2 * 2]] * factor, sum[comptime![row % 2 * 2 + 1]] * factor);
                    output[start + 4 * index] = pack_pair(low, high, comptime![platform.activation], platform);
                }
            } else {
                let record = ((task.partial_slot + row_offset * task.split_count) * head_count + head) * record_size;
                #[unroll]
                for index in 0..sum_count {
                    let sum = sums[comptime![row / 2 * sum_count + index]];
                    partials[record + 4 * index + unit % 4] =
                        create_pair(sum[comptime![row % 2 * 2]], sum[comptime![row % 2 * 2 + 1]]);
                }
                if unit % 4 == 0 {
                    let maximum = maxima[row] * comptime![config.get_exponent_scale()];
                    partials[record + record_size - 2] = create_pair(maximum, total);
                }
            }
        }
    }
}
