//! What both attention kernels share, the one without tensor cores, and the merge of split results.
//!
//! A task attends over one split of its rows' keys. With one split it writes the result. Otherwise it writes f32
//! `[slot, head]` records: the unnormalized sums, then the maximum score in units of `log2`, and the total weight.

use cubecl::prelude::*;

use super::common::{
    Reduction, apply_soft_cap, exp2, load_element, load_index, reduce_cube, store_pair, wait_for_inputs,
};
use super::step_layout::{header, merge, task};
use super::{Element, F32x4, Platform, UNIT_COUNT};

/// The initial maximum. It is finite, and masked scores are twice this.
pub const MIN_SCORE: f32 = -1.0e30;
pub const MAX_SPLITS: usize = 64;
pub const MERGE_UNIT_COUNT: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct AttentionConfig {
    pub platform: Platform,
    pub head_dim: usize,
    /// Query heads per key head.
    pub group_size: usize,
    pub page_size: usize,
    pub cache_element: Element,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub has_alibi: bool,
}

/// The f32 values in a record of partial results.
pub fn count_partial_values(head_dim: usize) -> usize {
    head_dim.next_multiple_of(4) + 4
}

#[derive(CubeType, Clone, Copy)]
pub struct Task {
    pub first_row: usize,
    /// 0 for a cube that has nothing to do.
    pub row_count: usize,
    pub first_position: usize,
    pub page_table: usize,
    pub split_count: usize,
    pub partial_slot: usize,
    /// The split's keys are `first_key..end_key`, in whole tiles.
    pub first_key: usize,
    pub end_key: usize,
}

/// Loads task `CUBE_POS_Y`.
#[cube]
pub fn load_task(step: &Array<u32>, window: usize, #[comptime] key_tile: usize) -> Task {
    let task_count = load_index(step, header::TASK_COUNT);
    let index = CUBE_POS_Y as usize;
    let record = load_index(step, header::TASKS_OFFSET) + usize::min(index, task_count - 1) * task::SIZE;
    let row_count = load_index(step, record + task::ROW_COUNT);
    let first_position = load_index(step, record + task::FIRST_POSITION);
    let split_index = load_index(step, record + task::SPLIT_INDEX);
    let split_count = load_index(step, record + task::SPLIT_COUNT);
    let first_tile = (usize::max(first_position + 1, window) - window) / key_tile;
    let tile_count = (first_position + row_count + key_tile - 1) / key_tile - first_tile;
    Task {
        first_row: load_index(step, record + task::FIRST_ROW),
        row_count: select(index < task_count, row_count, 0),
        first_position,
        page_table: load_index(step, record + task::PAGE_TABLE_OFFSET),
        split_count,
        partial_slot: load_index(step, record + task::PARTIAL_SLOT) + split_index,
        first_key: (first_tile + split_index * tile_count / split_count) * key_tile,
        end_key: (first_tile + (split_index + 1) * tile_count / split_count) * key_tile,
    }
}

/// The scaled, capped and biased score of a key that is `distance` positions before the query.
#[cube]
pub fn compute_score(product: f32, slope: f32, distance: usize, #[comptime] config: AttentionConfig) -> f32 {
    let mut score = product * comptime![config.scale];
    if comptime![config.soft_cap.is_some()] {
        score = apply_soft_cap(score, comptime![config.soft_cap.unwrap()]);
    }
    if comptime![config.has_alibi] {
        score -= slope * distance as f32;
    }
    score
}

/// Attention of one query with f32 sums. Grid: heads, by tasks, by the rows of a task.
#[cube]
pub fn plain_attention(
    step: &Array<u32>,
    queries: &Array<f32>,
    cache: &Array<u32>,
    constants: &Array<f32>,
    output: &mut Array<u32>,
    partials: &mut Array<f32>,
    kv_head_count: usize,
    window: usize,
    output_pitch: usize,
    slopes_offset: usize,
    #[comptime] config: AttentionConfig,
) {
    let platform = comptime![config.platform];
    let head_dim = comptime![config.head_dim];
    let page_size = comptime![config.page_size];
    let element = comptime![config.cache_element];
    let pass_count = comptime![head_dim.div_ceil(2 * UNIT_COUNT)];
    let mut scratch = SharedMemory::<f32>::new(UNIT_COUNT);
    let mut weights = SharedMemory::<f32>::new(UNIT_COUNT);
    let mut value_starts = SharedMemory::<u32>::new(UNIT_COUNT);
    let task = load_task(step, window, UNIT_COUNT);
    wait_for_inputs(platform);
    let row_offset = CUBE_POS_Z as usize;
    if row_offset >= task.row_count {
        terminate!();
    }
    let unit = UNIT_POS as usize;
    let head = CUBE_POS_X as usize;
    let head_count = kv_head_count * comptime![config.group_size];
    let row = task.first_row + row_offset;
    let position = task.first_position + row_offset;
    let query_start = (row * head_count + head) * head_dim;
    let slope = constants[slopes_offset + select(comptime![config.has_alibi], head, 0)];
    let mut maximum = f32::new(MIN_SCORE);
    let mut total = 0.0f32;
    let mut sums = Array::<f32>::new(comptime![2 * pass_count]);
    #[unroll]
    for index in 0..comptime![2 * pass_count] {
        sums[index] = 0.0;
    }
    for first_key in range_stepped(task.first_key, usize::min(task.end_key, position + 1), UNIT_COUNT) {
        let key = usize::min(first_key + unit, position);
        let page = load_index(step, task.page_table + key / page_size);
        let block = (page * kv_head_count + head / comptime![config.group_size]) * 2;
        let key_start = (block * page_size + key % page_size) * head_dim;
        let mut product = 0.0f32;
        for index in 0..head_dim {
            product += queries[query_start + index] * load_element(cache, key_start + index, element, platform);
        }
        let visible_score = compute_score(product, slope, position - key, config) * comptime![std::f32::consts::LOG2_E];
        let is_visible = first_key + unit <= position && position - key < window;
        let score = select(is_visible, visible_score, comptime![2.0 * MIN_SCORE]);
        let next_maximum = f32::max(maximum, reduce_cube(score, &mut scratch, Reduction::Max, platform));
        let decay = exp2(maximum - next_maximum, platform);
        maximum = next_maximum;
        weights[unit] = exp2(score - maximum, platform);
        value_starts[unit] = (key_start + page_size * head_dim) as u32;
        sync_cube();
        total *= decay;
        #[unroll]
        for index in 0..comptime![2 * pass_count] {
            sums[index] = sums[index] * decay;
        }
        for offset in 0..usize::min(position + 1 - first_key, UNIT_COUNT) {
            let weight = weights[offset];
            total += weight;
            #[unroll]
            for index in 0..comptime![2 * pass_count] {
                let column = usize::min(comptime![index / 2 * 2 * UNIT_COUNT + index % 2] + 2 * unit, head_dim - 1);
                let value = load_element(cache, value_starts[offset] as usize + column, element, platform);
                sums[index] = sums[index] + weight * value;
            }
        }
        sync_cube();
    }
    let record_size = comptime![count_partial_values(head_dim)];
    let record = ((task.partial_slot + row_offset * task.split_count) * head_count + head) * record_size;
    #[unroll]
    for pass in 0..pass_count {
        let column = 2 * (pass * UNIT_COUNT + unit);
        let (low, high) = (sums[comptime![2 * pass]], sums[comptime![2 * pass + 1]]);
        if column < head_dim {
            if task.split_count == 1 {
                let (index, has_high) = (row * output_pitch + head * head_dim + column, column + 1 < head_dim);
                store_pair(
                    output,
                    index,
                    low / total,
                    high / total,
                    has_high,
                    comptime![platform.activation],
                    platform,
                );
            } else {
                partials[record + column] = low;
                partials[record + column + 1] = high;
            }
        }
    }
    if task.split_count > 1 && unit == 0 {
        partials[record + record_size - 4] = maximum;
        partials[record + record_size - 3] = total;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct MergeConfig {
    pub platform: Platform,
    pub head_dim: usize,
}

/// Each warp combines some splits of 128 columns, and the first combines the warps.
/// Grid: split rows, by heads, by runs of 128 columns.
#[cube]
pub fn merge_splits(
    step: &Array<u32>,
    partials: &Array<F32x4>,
    output: &mut Array<u32>,
    output_pitch: usize,
    #[comptime] config: MergeConfig,
) {
    let platform = comptime![config.platform];
    let head_dim = comptime![config.head_dim];
    let record_size = comptime![count_partial_values(head_dim) / 4];
    let warp_count = comptime![MERGE_UNIT_COUNT / 32];
    let pass_count = comptime![MAX_SPLITS / warp_count];
    let mut warp_sums = SharedMemory::<F32x4>::new(MERGE_UNIT_COUNT);
    let mut warp_statistics = SharedMemory::<f32>::new(comptime![2 * warp_count]);
    let is_active = (CUBE_POS_X as usize) < load_index(step, header::MERGE_COUNT);
    let entry = load_index(step, header::MERGES_OFFSET) + select(is_active, CUBE_POS_X as usize, 0) * merge::SIZE;
    let row = load_index(step, entry + merge::ROW);
    let first_slot = load_index(step, entry + merge::PARTIAL_SLOT);
    let split_count = load_index(step, entry + merge::SPLIT_COUNT);
    wait_for_inputs(platform);
    if !is_active {
        terminate!();
    }
    let unit = UNIT_POS as usize;
    let warp = unit / 32;
    let head = CUBE_POS_Y as usize;
    let quad = CUBE_POS_Z as usize * 32 + unit % 32;
    let mut statistics = Array::<F32x4>::new(pass_count);
    let mut values = Array::<F32x4>::new(pass_count);
    let mut maximum = f32::new(MIN_SCORE);
    #[unroll]
    for pass in 0..pass_count {
        let slot = first_slot + usize::min(pass * warp_count + warp, split_count - 1);
        let record = (slot * CUBE_COUNT_Y as usize + head) * record_size;
        let loaded = partials[record + record_size - 1];
        statistics[pass] = loaded;
        values[pass] = partials[record + usize::min(quad, record_size - 2)];
        maximum = f32::max(maximum, loaded[0]);
    }
    let mut sum = F32x4::new(0.0);
    let mut total = 0.0f32;
    #[unroll]
    for pass in 0..pass_count {
        let loaded = statistics[pass];
        let weight = select(pass * warp_count + warp < split_count, exp2(loaded[0] - maximum, platform), 0.0);
        sum += values[pass] * F32x4::new(weight);
        total += loaded[1] * weight;
    }
    warp_sums[unit] = sum;
    if unit % 32 == 0 {
        warp_statistics[2 * warp] = maximum;
        warp_statistics[2 * warp + 1] = total;
    }
    sync_cube();
    if warp == 0 {
        #[unroll]
        for other in 1..warp_count {
            maximum = f32::max(maximum, warp_statistics[comptime![2 * other]]);
        }
        sum = F32x4::new(0.0);
        total = 0.0;
        #[unroll]
        for other in 0..warp_count {
            let weight = exp2(warp_statistics[comptime![2 * other]] - maximum, platform);
            sum += warp_sums[32 * other + unit] * F32x4::new(weight);
            total += warp_statistics[comptime![2 * other + 1]] * weight;
        }
        #[unroll]
        for pair in 0..2usize {
            let column = 4 * quad + 2 * pair;
            let (low, high) = (sum[comptime![2 * pair]] / total, sum[comptime![2 * pair + 1]] / total);
            if column < head_dim {
                let (index, has_high) = (row * output_pitch + head * head_dim + column, column + 1 < head_dim);
                store_pair(output, index, low, high, has_high, comptime![platform.activation], platform);
            }
        }
    }
}
