//! Routing for mixtures of experts. A pair is `token * active_count + rank`: one use of an expert by a token.

use cubecl::prelude::*;

use super::common::{LOWEST, Reduction, load_index, reduce_cube, sigmoid, sum_partials, wait_for_inputs};
use super::step_layout::header;
use super::weights::CHUNK_SIZE;
use super::{Platform, UNIT_COUNT};

/// Pairs of one expert that a cube of the product takes.
pub mod block {
    pub const EXPERT: usize = 0;
    pub const FIRST_PAIR: usize = 1;
    /// 0 for an unused block.
    pub const PAIR_COUNT: usize = 2;
    pub const SIZE: usize = 3;
}

pub const GROUP_UNIT_COUNT: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct RouteConfig {
    pub platform: Platform,
    pub expert_count: usize,
    pub active_count: usize,
    pub partial_count: usize,
    pub is_sigmoid: bool,
    /// Experts are ranked by score plus bias, within the best groups. Otherwise they are ranked by logit.
    pub has_selection_bias: bool,
    pub group_count: usize,
    pub active_group_count: usize,
    pub is_normalized: bool,
    pub scale: f32,
    /// A shared expert's weight follows the routed ones. It is 1 without partial sums of a gate.
    pub has_shared_expert: bool,
    pub shared_gate_partial_count: usize,
}

impl RouteConfig {
    pub fn count_weights(&self) -> usize {
        self.active_count + usize::from(self.has_shared_expert)
    }
}

/// How many of the first `count` values precede value `own`. Among equal ones the earlier wins.
#[cube]
fn compute_rank(values: &SharedMemory<f32>, own: usize, #[comptime] count: usize) -> usize {
    let value = values[own];
    let mut rank = 0usize;
    for other in 0..count {
        rank += select(values[other] > value || (values[other] == value && other < own), 1, 0);
    }
    rank
}

/// Replaces NaN and infinities, so that ranks are distinct and every pair gets an expert.
#[cube]
fn make_comparable(value: f32) -> f32 {
    select(u32::reinterpret(value) & 0x7fff_ffffu32 < 0x7e00_0000u32, value, -1.0e38)
}

/// A cube for each token. From `biases_offset` on are the router's bias, the selection bias, and the shared gate's.
#[cube]
pub fn route(
    step: &Array<u32>,
    partials: &Array<f32>,
    shared_gate_partials: &Array<f32>,
    constants: &Array<f32>,
    experts: &mut Array<u32>,
    weights: &mut Array<f32>,
    biases_offset: usize,
    #[comptime] config: RouteConfig,
) {
    let platform = comptime![config.platform];
    let expert_count = comptime![config.expert_count];
    let active_count = comptime![config.active_count];
    let group_count = comptime![config.group_count];
    let group_size = comptime![expert_count / group_count];
    let partial_count = comptime![config.partial_count];
    let pitch = comptime![expert_count.next_multiple_of(CHUNK_SIZE)];
    let mut scratch = SharedMemory::<f32>::new(UNIT_COUNT);
    let mut scores = SharedMemory::<f32>::new(expert_count);
    let mut keys = SharedMemory::<f32>::new(expert_count);
    let mut group_keys = SharedMemory::<f32>::new(group_count);
    let mut selected_scores = SharedMemory::<f32>::new(active_count);
    let token = CUBE_POS_X as usize;
    let unit = UNIT_POS as usize;
    let row_count = load_index(step, header::ROW_COUNT);
    wait_for_inputs(platform);
    if token >= row_count {
        terminate!();
    }
    let mut own_maximum = f32::new(LOWEST);
    for expert in range_stepped(unit, expert_count, UNIT_COUNT) {
        let sum = sum_partials(partials, token * partial_count * pitch + expert, pitch, partial_count);
        let logit = make_comparable(sum + constants[biases_offset + expert]);
        keys[expert] = logit;
        own_maximum = f32::max(own_maximum, logit);
    }
    let maximum = reduce_cube(own_maximum, &mut scratch, Reduction::Max, platform);
    let mut own_total = 0.0f32;
    for expert in range_stepped(unit, expert_count, UNIT_COUNT) {
        own_total += f32::exp(keys[expert] - maximum);
    }
    let total = reduce_cube(own_total, &mut scratch, Reduction::Sum, platform);
    for expert in range_stepped(unit, expert_count, UNIT_COUNT) {
        let logit = keys[expert];
        let score = select(comptime![config.is_sigmoid], sigmoid(logit), f32::exp(logit - maximum) / total);
        scores[expert] = score;
        if comptime![config.has_selection_bias] {
            keys[expert] = score + constants[biases_offset + expert_count + expert];
        }
    }
    sync_cube();
    if comptime![config.active_group_count < group_count] {
        for group in range_stepped(unit, group_count, UNIT_COUNT) {
            let mut best = f32::new(LOWEST);
            let mut second_best = f32::new(LOWEST);
            for offset in 0..group_size {
                let key = keys[group * group_size + offset];
                second_best = f32::max(second_best, f32::min(best, key));
                best = f32::max(best, key);
            }
            group_keys[group] = best + select(comptime![group_size > 1], second_best, 0.0);
        }
        sync_cube();
        for expert in range_stepped(unit, expert_count, UNIT_COUNT) {
            if compute_rank(&group_keys, expert / group_size, group_count) >= comptime![config.active_group_count] {
                keys[expert] = LOWEST;
            }
        }
        sync_cube();
    }
    for expert in range_stepped(unit, expert_count, UNIT_COUNT) {
        let rank = compute_rank(&keys, expert, expert_count);
        if rank < active_count {
            experts[token * active_count + rank] = expert as u32;
            selected_scores[rank] = scores[expert];
        }
    }
    sync_cube();
    let weights_start = token * comptime![config.count_weights()];
    for rank in range_stepped(unit, active_count, UNIT_COUNT) {
        let mut selected_total = 0.0f32;
        for other in 0..active_count {
            selected_total += selected_scores[other];
        }
        let divisor = select(comptime![config.is_normalized], f32::max(selected_total, 1.0e-37), 1.0);
        weights[weights_start + rank] = selected_scores[rank] / divisor * comptime![config.scale];
    }
    if comptime![config.has_shared_expert] {
        let gate_count = comptime![config.shared_gate_partial_count];
        let mut weight = 1.0f32;
        if comptime![gate_count > 0] {
            let sum = sum_partials(shared_gate_partials, token * gate_count * CHUNK_SIZE, CHUNK_SIZE, gate_count);
            weight = sigmoid(sum + constants[biases_offset + 2 * expert_count]);
        }
        if unit == 0 {
            weights[weights_start + active_count] = weight;
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct GroupConfig {
    pub platform: Platform,
    pub expert_count: usize,
}

/// One cube sorts the pairs by expert. `groups` gets `block_count` blocks of up to `block_rows` pairs, then the
/// pairs. Their order within an expert varies, and changes no result.
#[cube]
pub fn group_by_expert(
    step: &Array<u32>,
    experts: &Array<u32>,
    groups: &mut Array<u32>,
    active_count: usize,
    block_rows: usize,
    block_count: usize,
    #[comptime] config: GroupConfig,
) {
    let expert_count = comptime![config.expert_count];
    let cursors = SharedMemory::<Atomic<u32>>::new(expert_count);
    // Each expert's count of pairs, then its count of blocks.
    let mut counts = SharedMemory::<u32>::new(comptime![2 * expert_count]);
    let unit = UNIT_POS as usize;
    let pair_count = load_index(step, header::ROW_COUNT) * active_count;
    for expert in range_stepped(unit, expert_count, GROUP_UNIT_COUNT) {
        cursors[expert].store(0u32);
    }
    wait_for_inputs(comptime![config.platform]);
    for index in range_stepped(unit, block_count * block::SIZE, GROUP_UNIT_COUNT) {
        groups[index] = 0u32;
    }
    sync_storage();
    sync_cube();
    for pair in range_stepped(unit, pair_count, GROUP_UNIT_COUNT) {
        cursors[load_index(experts, pair)].fetch_add(1u32);
    }
    sync_cube();
    for expert in range_stepped(unit, expert_count, GROUP_UNIT_COUNT) {
        let count = cursors[expert].load();
        counts[expert] = count;
        counts[expert_count + expert] = (count + block_rows as u32 - 1) / block_rows as u32;
    }
    sync_cube();
    for expert in range_stepped(unit, expert_count, GROUP_UNIT_COUNT) {
        let count = counts[expert];
        if count > 0 {
            let mut first_pair = 0u32;
            let mut first_block = 0u32;
            for other in 0..expert_count {
                first_pair += select(other < expert, counts[other], 0);
                first_block += select(other < expert, counts[expert_count + other], 0);
            }
            cursors[expert].store(first_pair);
            for index in 0..counts[expert_count + expert] {
                let record = (first_block + index) as usize * block::SIZE;
                let offset = index * block_rows as u32;
                groups[record + block::EXPERT] = expert as u32;
                groups[record + block::FIRST_PAIR] = first_pair + offset;
                groups[record + block::PAIR_COUNT] = u32::min(count - offset, block_rows as u32);
            }
        }
    }
    sync_cube();
    for pair in range_stepped(unit, pair_count, GROUP_UNIT_COUNT) {
        let index = cursors[load_index(experts, pair)].fetch_add(1u32);
        groups[block_count * block::SIZE + index as usize] = pair as u32;
    }
}
