//! Sampling and log-probabilities, with a cube for each row of logits.
//!
//! Top-k and top-p search for a threshold, so nothing is sorted. The draw inverts the cumulative distribution in order
//! of token id, as the host's sampler does. There are no atomics, so a seed always gives the same token.

use cubecl::prelude::*;

use super::common::{LOWEST, Reduction, create_pair, exp2, load_index, reduce_cube, reduce_lanes, wait_for_inputs};
use super::step_layout::{NO_TOKEN, header, logit};
use super::{F32x2, F32x4, Platform};

const MAX_SEARCH_PASSES: usize = 64;
/// Stands for NaN and positive infinity.
const INVALID: f32 = 3.0e38;

#[derive(Clone, Copy, Debug)]
pub struct SampleConfig {
    pub platform: Platform,
    pub unit_count: usize,
}

// Software Vulkan drivers take minutes to compile the kernel at CUDA's sizes.
impl SampleConfig {
    /// Loads that a unit has in flight.
    fn get_unroll_count(&self) -> usize {
        if self.platform.is_cuda { 8 } else { 1 }
    }

    /// Each pass of the threshold search divides its interval into this many parts.
    fn get_pivot_count(&self) -> usize {
        if self.platform.is_cuda { 8 } else { 2 }
    }
}

/// A row of logits, without the tokens that lose a tie at the top-k threshold.
#[derive(CubeType, Clone, Copy)]
struct Candidates {
    start: usize,
    size: usize,
    tied_value: f32,
    last_tied_id: usize,
}

#[cube]
fn select_all(start: usize, size: usize) -> Candidates {
    Candidates { start, size, tied_value: f32::new(LOWEST), last_tied_id: size }
}

/// `LOWEST` for an excluded token, and for an `id` from `end` on.
#[cube]
fn load_logit(logits: &Array<f32>, candidates: &Candidates, id: usize, end: usize) -> f32 {
    let value = logits[candidates.start + usize::min(id, end - 1)];
    select(id >= end || (value == candidates.tied_value && id > candidates.last_tied_id), LOWEST, value)
}

#[cube]
fn load_float(step: &Array<u32>, index: usize) -> f32 {
    f32::reinterpret(step[index])
}

/// The highest logit and its lowest id, among those that rank after `previous`. Ids are exact in f32.
#[cube]
fn find_best(
    logits: &Array<f32>,
    candidates: &Candidates,
    previous: F32x2,
    scratch: &mut SharedMemory<f32>,
    #[comptime] config: SampleConfig,
) -> F32x2 {
    let unit_count = comptime![config.unit_count];
    let unroll_count = comptime![config.get_unroll_count()];
    let mut best = f32::new(LOWEST);
    let mut best_id = 0usize;
    let first_tied_id = (previous[1] + 1.0) as usize;
    for first in range_stepped(UNIT_POS as usize, candidates.size, unroll_count * unit_count) {
        #[unroll]
        for index in 0..unroll_count {
            let id = first + index * unit_count;
            let loaded = load_logit(logits, candidates, id, candidates.size);
            let is_nan = u32::reinterpret(loaded) & 0x7fff_ffffu32 > 0x7f80_0000u32;
            let value = select(is_nan, INVALID, f32::min(loaded, INVALID));
            let is_better = value > best && (value < previous[0] || (value == previous[0] && id >= first_tied_id));
            best = select(is_better, value, best);
            best_id = select(is_better, id, best_id);
        }
    }
    let maximum = reduce_cube(best, scratch, Reduction::Max, comptime![config.platform]);
    let negated_id = select(best == maximum, -(best_id as f32), LOWEST);
    create_pair(maximum, -reduce_cube(negated_id, scratch, Reduction::Max, comptime![config.platform]))
}

/// The highest logit such that the weight of those from it on reaches `amount + fraction * total`. A token weighs
/// `2 ^ ((logit - peak) * exponent_scale)`, so a scale of 0 counts tokens. Only logits from `floor` on are considered.
///
/// Returns the threshold, the weight above it and the weight at it.
#[cube]
fn find_threshold(
    logits: &Array<f32>,
    candidates: &Candidates,
    floor: f32,
    peak: f32,
    exponent_scale: f32,
    amount: f32,
    fraction: f32,
    scratch: &mut SharedMemory<f32>,
    #[comptime] config: SampleConfig,
) -> F32x4 {
    let platform = comptime![config.platform];
    let unit_count = comptime![config.unit_count];
    let unroll_count = comptime![config.get_unroll_count()];
    let pivot_count = comptime![config.get_pivot_count()];
    // The threshold is in `low..end`, and at most `high`.
    let mut low = floor;
    let mut high = peak;
    let mut end = f32::new(INVALID);
    let mut above = 0.0f32;
    let mut inside = 0.0f32;
    let mut target = amount;
    let mut pivots = Array::<f32>::new(pivot_count);
    let mut masses = Array::<f32>::new(pivot_count);
    for pass in 0..MAX_SEARCH_PASSES {
        #[unroll]
        for index in 0..pivot_count {
            pivots[index] = low + (high - low) * comptime![index as f32 / pivot_count as f32];
            masses[index] = 0.0;
        }
        // Between adjacent floats, every pivot may round to the lower one.
        let last_pivot = pivots[comptime![pivot_count - 1]];
        pivots[comptime![pivot_count - 1]] = select(last_pivot > low, last_pivot, high);
        let mut negated_minimum = f32::new(LOWEST);
        let mut maximum = f32::new(LOWEST);
        let mut values = Array::<f32>::new(unroll_count);
        for first in range_stepped(UNIT_POS as usize, candidates.size, unroll_count * unit_count) {
            #[unroll]
            for index in 0..unroll_count {
                values[index] = load_logit(logits, candidates, first + index * unit_count, candidates.size);
            }
            #[unroll]
            for index in 0..unroll_count {
                let value = values[index];
                if value >= low && value < end {
                    let weight = exp2((value - peak) * exponent_scale, platform);
                    negated_minimum = f32::max(negated_minimum, -value);
                    maximum = f32::max(maximum, value);
                    #[unroll]
                    for pivot in 0..pivot_count {
                        masses[pivot] = masses[pivot] + select(value >= pivots[pivot], weight, 0.0);
                    }
                }
            }
        }
        let minimum = -reduce_cube(negated_minimum, scratch, Reduction::Max, platform);
        maximum = reduce_cube(maximum, scratch, Reduction::Max, platform);
        inside = reduce_cube(masses[0], scratch, Reduction::Sum, platform);
        if pass == 0 {
            target += fraction * inside;
        }
        if minimum >= maximum {
            low = select(minimum == maximum, minimum, low);
            break;
        }
        let mut skipped = 0.0f32;
        #[unroll]
        for offset in 1..pivot_count {
            let index = comptime![pivot_count - offset];
            let mass = reduce_cube(masses[index], scratch, Reduction::Sum, platform);
            // A pivot at or below the minimum must not end the interval, even if the target is out of reach.
            if above + mass >= target && mass > 0.0 || pivots[index] <= minimum {
                low = f32::max(low, pivots[index]);
            } else {
                end = pivots[index];
                skipped = mass;
            }
        }
        above += skipped;
        low = f32::max(low, minimum);
        high = f32::min(end, maximum);
    }
    let mut result = F32x4::new(low);
    result[1] = above;
    result[2] = inside;
    result
}

/// The id at which the weights of the logits in `low..=high`, in order of id, exceed `amount + fraction * total`.
/// Each level divides the range among the warps.
#[cube]
fn find_token(
    logits: &Array<f32>,
    candidates: &Candidates,
    low: f32,
    high: f32,
    exponent_scale: f32,
    amount: f32,
    fraction: f32,
    scratch: &mut SharedMemory<f32>,
    #[comptime] config: SampleConfig,
) -> usize {
    let platform = comptime![config.platform];
    let warp_count = comptime![config.unit_count / 32];
    let unroll_count = comptime![config.get_unroll_count()];
    let warp = UNIT_POS as usize / 32;
    let mut start = 0usize;
    let mut end = candidates.size;
    let mut point = amount;
    let mut remaining_fraction = fraction;
    while end - start > 1 {
        let length = (end - start + warp_count - 1) / warp_count;
        let own_end = usize::min(start + (warp + 1) * length, end);
        let mut own_mass = 0.0f32;
        for first in range_stepped(start + warp * length + UNIT_POS as usize % 32, own_end, unroll_count * 32) {
            #[unroll]
            for index in 0..unroll_count {
                let value = load_logit(logits, candidates, first + index * 32, own_end);
                own_mass += select(value >= low && value <= high, exp2((value - high) * exponent_scale, platform), 0.0);
            }
        }
        let warp_mass = reduce_lanes(own_mass, scratch, 32usize, Reduction::Sum, platform);
        if UNIT_POS % 32 == 0 {
            scratch[warp] = warp_mass;
        }
        sync_cube();
        for other in 0..warp_count {
            point += remaining_fraction * scratch[other];
        }
        remaining_fraction = 0.0;
        // If rounding puts the point past the end, the last part with any weight is taken.
        let mut selected_part = 0usize;
        let mut selected_prefix = 0.0f32;
        let mut prefix = 0.0f32;
        for other in 0..warp_count {
            let is_reached = scratch[other] > 0.0 && prefix <= point;
            selected_part = select(is_reached, other, selected_part);
            selected_prefix = select(is_reached, prefix, selected_prefix);
            prefix += scratch[other];
        }
        sync_cube();
        point -= selected_prefix;
        start += selected_part * length;
        end = usize::min(start + length, end);
    }
    start
}

/// Writes the row at `source`, with its mask, penalties and bias, at `destination`.
#[cube]
fn adjust_logits(
    step: &Array<u32>,
    record: usize,
    tokens: &Array<u32>,
    logits: &mut Array<f32>,
    source: usize,
    destination: usize,
    size: usize,
    #[comptime] config: SampleConfig,
) {
    let unit_count = comptime![config.unit_count];
    let unroll_count = comptime![config.get_unroll_count()];
    let unit = UNIT_POS as usize;
    // The destination first holds each token's count plus 1, or 0 for a token without a penalty.
    for id in range_stepped(unit, size, unit_count) {
        logits[destination + id] = 0.0;
    }
    sync_storage();
    let counts = load_index(step, record + logit::COUNTS_OFFSET);
    for index in range_stepped(unit, load_index(step, record + logit::COUNTS_LENGTH), unit_count) {
        logits[destination + load_index(step, counts + 2 * index)] = step[counts + 2 * index + 1] as f32 + 1.0;
    }
    sync_storage();
    if unit == 0 {
        for distance in 0..load_index(step, record + logit::UNCOUNTED_LENGTH) {
            let index = destination + load_index(tokens, load_index(step, record + logit::ROW) - distance);
            logits[index] = f32::max(logits[index], 1.0) + 1.0;
        }
    }
    sync_storage();
    let repetition_penalty = load_float(step, record + logit::REPETITION_PENALTY);
    let presence_penalty = load_float(step, record + logit::PRESENCE_PENALTY);
    let frequency_penalty = load_float(step, record + logit::FREQUENCY_PENALTY);
    let mask = load_index(step, record + logit::MASK_OFFSET);
    let mut values = Array::<f32>::new(unroll_count);
    for first in range_stepped(unit, size, unroll_count * unit_count) {
        #[unroll]
        for index in 0..unroll_count {
            let id = select(first + index * unit_count < size, first + index * unit_count, first);
            let (raw, count) = (logits[source + id], logits[destination + id] - 1.0);
            let penalized = select(raw > 0.0, raw / repetition_penalty, raw * repetition_penalty)
                - select(count > 0.0, presence_penalty + frequency_penalty * count, 0.0);
            let mask_word = step[select(mask > 0, mask + id / 32, 0)];
            let is_allowed = mask == 0 || (mask_word >> (id % 32) as u32) & 1u32 == 1u32;
            values[index] = select(is_allowed, select(count < 0.0, raw, penalized), LOWEST);
        }
        #[unroll]
        for index in 0..unroll_count {
            if first + index * unit_count < size {
                logits[destination + first + index * unit_count] = values[index];
            }
        }
    }
    sync_storage();
    let biases = load_index(step, record + logit::BIAS_OFFSET);
    for index in range_stepped(unit, load_index(step, record + logit::BIAS_LENGTH), unit_count) {
        let target = destination + load_index(step, biases + 2 * index);
        logits[target] = logits[target] + load_float(step, biases + 2 * index + 1);
    }
    sync_storage();
}

/// Samples from the row at `start`, whose highest logit is `peak`.
#[cube]
fn draw_token(
    step: &Array<u32>,
    record: usize,
    logits: &Array<f32>,
    start: usize,
    size: usize,
    peak: f32,
    scratch: &mut SharedMemory<f32>,
    #[comptime] config: SampleConfig,
) -> usize {
    let scale = load_float(step, record + logit::EXPONENT_SCALE);
    let top_k = step[record + logit::TOP_K] as f32;
    let top_p = load_float(step, record + logit::TOP_P);
    let all = select_all(start, size);
    // Weights below this underflow.
    let mut floor = peak - 116.0 / scale;
    let mut last_tied_id = size;
    if top_k > 0.0 {
        let found = find_threshold(logits, &all, floor, peak, 0.0, top_k, 0.0, scratch, config);
        floor = found[0];
        if found[1] + found[2] > top_k {
            last_tied_id = find_token(logits, &all, floor, floor, 0.0, top_k - found[1] - 0.5, 0.0, scratch, config);
        }
    }
    // The addition copies the value, which a mutable variable would alias.
    let candidates = Candidates { start, size, tied_value: floor + 0.0, last_tied_id };
    if top_p < 1.0 {
        let found = find_threshold(logits, &candidates, floor, peak, scale, 0.0, top_p, scratch, config);
        floor = found[0];
    }
    floor = f32::max(floor, peak - load_float(step, record + logit::MAX_DISTANCE));
    let uniform = load_float(step, record + logit::UNIFORM);
    find_token(logits, &candidates, floor, peak, scale, 0.0, uniform, scratch, config)
}

/// `logits` has the rows at `pitch`, and room for their adjusted copies from `adjusted_offset` on.
#[cube]
pub fn sample(
    step: &Array<u32>,
    tokens: &Array<u32>,
    logits: &mut Array<f32>,
    results: &mut Array<u32>,
    size: usize,
    pitch: usize,
    adjusted_offset: usize,
    #[comptime] config: SampleConfig,
) {
    let platform = comptime![config.platform];
    let mut scratch = SharedMemory::<f32>::new(comptime![config.unit_count]);
    let logit_count = step[header::LOGIT_COUNT];
    wait_for_inputs(platform);
    if CUBE_POS_X >= logit_count {
        terminate!();
    }
    let record = load_index(step, header::LOGITS_OFFSET) + CUBE_POS_X as usize * logit::SIZE;
    let raw_start = CUBE_POS_X as usize * pitch;
    let before_all = create_pair(f32::new(INVALID), f32::new(-1.0));
    let mut token = step[record + logit::FORCED_TOKEN];
    if token == NO_TOKEN {
        let is_adjusted = step[record + logit::IS_ADJUSTED] != 0;
        let start = raw_start + select(is_adjusted, adjusted_offset, 0);
        if is_adjusted {
            adjust_logits(step, record, tokens, logits, raw_start, start, size, config);
        }
        let best = find_best(logits, &select_all(start, size), before_all, &mut scratch, config);
        if f32::abs(best[0]) < 1.0e38 {
            token = best[1] as u32;
            if step[record + logit::EXPONENT_SCALE] != 0 {
                token = draw_token(step, record, logits, start, size, best[0], &mut scratch, config) as u32;
            }
        }
    }

    let output = load_index(step, record + logit::LOGPROB_OFFSET);
    if output > 0 && token != NO_TOKEN {
        let raw = select_all(raw_start, size);
        let mut best = find_best(logits, &raw, before_all, &mut scratch, config);
        let peak = best[0];
        let mut own_total = 0.0f32;
        for id in range_stepped(UNIT_POS as usize, size, comptime![config.unit_count]) {
            own_total += exp2((logits[raw_start + id] - peak) * comptime![std::f32::consts::LOG2_E], platform);
        }
        let log_total = f32::ln(reduce_cube(own_total, &mut scratch, Reduction::Sum, platform));
        if UNIT_POS == 0 {
            results[output] = u32::reinterpret(f32::max(logits[raw_start + token as usize] - peak - log_total, LOWEST));
        }
        for rank in 0..load_index(step, record + logit::TOP_LOGPROB_COUNT) {
            if rank > 0 {
                best = find_best(logits, &raw, best, &mut scratch, config);
            }
            if UNIT_POS == 0 {
                results[output + 2 * rank + 1] = select(best[0] > LOWEST, best[1] as u32, NO_TOKEN);
                results[output + 2 * rank + 2] = u32::reinterpret(best[0] - peak - log_total);
            }
        }
        token = select(f32::abs(peak) < 1.0e38, token, NO_TOKEN);
    }
    if UNIT_POS == 0 {
        results[load_index(step, record + logit::RESULT_OFFSET)] = token;
    }
}
