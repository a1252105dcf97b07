//! The gated delta rule: a convolution that is parallel over tokens, then a recurrence in which several lanes share
//! each column of a head's state.
//!
//! A slot of state is `[value head, column, padded key]`, then the convolution's last inputs `[token, channel]`.
//! A row of `mixed` is padded queries, padded keys, and for each value head its padded values, decay and beta.

use cubecl::prelude::*;

use super::common::{Reduction, load_index, reduce_lanes, sigmoid, sum_partials, wait_for_inputs};
use super::intrinsics::{commit_copies, copy_async, wait_for_copies};
use super::rowwise::sum_quad;
use super::step_layout::{header, row, segment};
use super::weights::CHUNK_SIZE;
use super::{F32x4, Platform, U32x4, UNIT_COUNT};
use crate::architecture::DeltaShape;

/// Lanes that share a column of the state.
const LANE_COUNT: usize = 8;
/// Columns per lane, which share each load of queries and keys. The recurrence takes them as half a vector.
const COLUMN_COUNT: usize = 2;
/// Tokens whose operands are copied to shared memory together, while the previous ones are used.
const STAGE_TOKENS: usize = 8;
pub const RECURRENCE_UNIT_COUNT: usize = 64;
pub const COLUMNS_PER_CUBE: usize = RECURRENCE_UNIT_COUNT / LANE_COUNT * COLUMN_COUNT;

impl DeltaShape {
    fn get_key_pitch(self) -> usize {
        self.key_dim.next_multiple_of(4 * LANE_COUNT)
    }

    fn get_values_offset(self) -> usize {
        2 * self.key_heads * self.get_key_pitch()
    }

    /// The offset of (decay, beta) from a head's values.
    fn get_gates_offset(self) -> usize {
        self.value_dim.next_multiple_of(COLUMNS_PER_CUBE)
    }

    fn get_value_pitch(self) -> usize {
        self.get_gates_offset() + 8
    }

    pub(crate) fn get_mixed_pitch(self) -> usize {
        (self.get_values_offset() + self.value_heads * self.get_value_pitch()).next_multiple_of(32)
    }

    /// The vectors that a cube of the recurrence reads for a token: query, key, its columns' values, and the gates.
    fn count_token_vectors(self) -> usize {
        self.get_key_pitch() / 2 + COLUMNS_PER_CUBE / 4 + 1
    }

    fn get_history_offset(self) -> usize {
        self.value_width() * self.get_key_pitch()
    }

    /// The f32 values of a slot on the GPU.
    pub(crate) fn get_slot_pitch(self) -> usize {
        (self.get_history_offset() + (self.conv_kernel_size - 1) * self.channels()).next_multiple_of(4)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaConfig {
    pub platform: Platform,
    pub shape: DeltaShape,
}

#[derive(Clone, Copy, Debug)]
pub struct ConvolutionConfig {
    pub delta: DeltaConfig,
    pub partial_count: usize,
    pub gate_partial_count: usize,
    pub has_bias: bool,
}

/// The convolution's input at `index`, in the segment's saved history followed by its own rows.
#[cube]
fn load_input(
    step: &Array<u32>,
    record: usize,
    partials: &Array<f32>,
    constants: &Array<f32>,
    state: &Array<f32>,
    bias_offset: usize,
    index: usize,
    channel: usize,
    #[comptime] config: ConvolutionConfig,
) -> f32 {
    let shape = comptime![config.delta.shape];
    let history_length = comptime![shape.conv_kernel_size - 1];
    let pitch = comptime![shape.channels().next_multiple_of(CHUNK_SIZE)];
    let partial_count = comptime![config.partial_count];
    let row_index = load_index(step, record + segment::FIRST_ROW) + usize::max(index, history_length) - history_length;
    let mut value = sum_partials(partials, row_index * partial_count * pitch + channel, pitch, partial_count);
    if comptime![config.has_bias] {
        value += constants[bias_offset + channel];
    }
    if comptime![history_length > 0] {
        let slot = load_index(step, record + segment::STATE_SLOT) * comptime![shape.get_slot_pitch()];
        let offset = usize::min(index, history_length - 1) * comptime![shape.channels()] + channel;
        let saved = state[slot + comptime![shape.get_history_offset()] + offset];
        let history = select(step[record + segment::FIRST_POSITION] > 0, saved, 0.0);
        value = select(index < history_length, history, value);
    }
    value
}

/// A warp for each query, key and value head. From `weights_offset` on are the convolution as `[tap, channel]`, the
/// decay rates, and the biases of beta and of the time step. Grid: rows by heads in fours.
#[cube]
pub fn convolve(
    step: &Array<u32>,
    partials: &Array<f32>,
    gate_partials: &Array<f32>,
    constants: &Array<f32>,
    state: &Array<f32>,
    mixed: &mut Array<f32>,
    bias_offset: usize,
    weights_offset: usize,
    #[comptime] config: ConvolutionConfig,
) {
    let platform = comptime![config.delta.platform];
    let shape = comptime![config.delta.shape];
    let key_pitch = comptime![shape.get_key_pitch()];
    let value_heads = comptime![shape.value_heads];
    let normalized_count = comptime![2 * shape.key_heads];
    let pass_count = comptime![key_pitch.max(shape.value_dim).div_ceil(32)];
    let mut scratch = SharedMemory::<f32>::new(UNIT_COUNT);
    let row_index = CUBE_POS_X as usize;
    let row_count = load_index(step, header::ROW_COUNT);
    wait_for_inputs(platform);
    if row_index >= row_count {
        terminate!();
    }
    let segment_index = load_index(step, header::SIZE + row_index * row::SIZE + row::SEGMENT);
    let record = load_index(step, header::SEGMENTS_OFFSET) + segment_index * segment::SIZE;
    let row_offset = row_index - load_index(step, record + segment::FIRST_ROW);
    let lane = UNIT_POS as usize % 32;
    let unclamped_head = CUBE_POS_Y as usize * comptime![UNIT_COUNT / 32] + UNIT_POS as usize / 32;
    let head = usize::min(unclamped_head, comptime![normalized_count + value_heads - 1]);
    let is_value = head >= normalized_count;
    let value_head = usize::max(head, normalized_count) - normalized_count;
    let key_head = usize::min(head, normalized_count);
    let width = select(is_value, comptime![shape.value_dim], comptime![shape.key_dim]);
    let first_channel = key_head * comptime![shape.key_dim] + value_head * comptime![shape.value_dim];

    let mut values = Array::<f32>::new(pass_count);
    let mut square_sum = 0.0f32;
    #[unroll]
    for pass in 0..pass_count {
        let channel = first_channel + usize::min(32 * pass + lane, width - 1);
        let mut sum = 0.0f32;
        #[unroll]
        for tap in 0..comptime![shape.conv_kernel_size] {
            let input =
                load_input(step, record, partials, constants, state, bias_offset, row_offset + tap, channel, config);
            sum += input * constants[weights_offset + comptime![tap * shape.channels()] + channel];
        }
        let value = select(32 * pass + lane < width, sum * sigmoid(sum), 0.0);
        values[pass] = value;
        square_sum += value * value;
    }
    let total = reduce_lanes(square_sum, &mut scratch, 32usize, Reduction::Sum, platform);
    let length = select(head < comptime![shape.key_heads], comptime![shape.query_scale()], 1.0);
    let factor = select(is_value, 1.0, length * f32::inverse_sqrt(total + comptime![DeltaShape::NORM_EPSILON]));
    let row_start = row_index * comptime![shape.get_mixed_pitch()];
    let start = row_start + key_head * key_pitch + value_head * comptime![shape.get_value_pitch()];
    #[unroll]
    for pass in 0..pass_count {
        if unclamped_head == head && 32 * pass + lane < select(is_value, width, key_pitch) {
            mixed[start + 32 * pass + lane] = values[pass] * factor;
        }
    }
    if unclamped_head == head && is_value && lane == 0 {
        let pitch = comptime![(2 * value_heads).next_multiple_of(CHUNK_SIZE)];
        let partial_count = comptime![config.gate_partial_count];
        let index = row_index * partial_count * pitch + value_head;
        let rates = weights_offset + comptime![shape.conv_kernel_size * shape.channels()] + value_head;
        let beta = sum_partials(gate_partials, index, pitch, partial_count) + constants[rates + value_heads];
        let time_step =
            sum_partials(gate_partials, index + value_heads, pitch, partial_count) + constants[rates + 2 * value_heads];
        // The series keeps the relative precision that the logarithm loses near 1.
        let small = f32::exp(-f32::abs(time_step));
        let logarithm = select(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), f32::ln(1.0 + small));
        let gates = start + comptime![shape.get_gates_offset()];
        mixed[gates] = f32::exp((f32::max(time_step, 0.0) + logarithm) * constants[rates]);
        mixed[gates + 1] = sigmoid(beta);
    }
}

/// Saves each segment's last inputs, once `convolve` has read the previous ones. Grid: segments by channels.
#[cube]
pub fn save_history(
    step: &Array<u32>,
    partials: &Array<f32>,
    constants: &Array<f32>,
    state: &mut Array<f32>,
    bias_offset: usize,
    #[comptime] config: ConvolutionConfig,
) {
    let shape = comptime![config.delta.shape];
    let history_length = comptime![shape.conv_kernel_size - 1];
    wait_for_inputs(comptime![config.delta.platform]);
    let channel = CUBE_POS_Y as usize * UNIT_COUNT + UNIT_POS as usize;
    if (CUBE_POS_X as usize) < load_index(step, header::SEGMENT_COUNT) && channel < comptime![shape.channels()] {
        let record = load_index(step, header::SEGMENTS_OFFSET) + CUBE_POS_X as usize * segment::SIZE;
        let row_count = load_index(step, record + segment::ROW_COUNT);
        let mut inputs = Array::<f32>::new(history_length);
        #[unroll]
        for index in 0..history_length {
            inputs[index] =
                load_input(step, record, partials, constants, state, bias_offset, row_count + index, channel, config);
        }
        let slot = load_index(step, record + segment::STATE_SLOT) * comptime![shape.get_slot_pitch()];
        #[unroll]
        for index in 0..history_length {
            state[slot + comptime![shape.get_history_offset() + index * shape.channels()] + channel] = inputs[index];
        }
    }
}

/// Starts copying the operands of up to a stage of the rows `first_row..end_row` to `to`.
#[cube]
fn copy_stage(
    shared: &mut SharedMemory<U32x4>,
    to: usize,
    mixed: &Array<U32x4>,
    first_row: usize,
    end_row: usize,
    #[comptime] config: DeltaConfig,
) {
    let shape = comptime![config.shape];
    let key_vectors = comptime![shape.get_key_pitch() / 4];
    let token_vectors = comptime![shape.count_token_vectors()];
    let query = CUBE_POS_Y as usize / comptime![shape.group_size()] * key_vectors;
    let key = query + comptime![shape.key_heads * key_vectors];
    let head = comptime![shape.get_values_offset() / 4] + CUBE_POS_Y as usize * comptime![shape.get_value_pitch() / 4];
    let values = head + CUBE_POS_X as usize * comptime![COLUMNS_PER_CUBE / 4];
    let row_count = usize::min(usize::max(end_row, first_row) - first_row, STAGE_TOKENS);
    for index in range_stepped(UNIT_POS as usize, row_count * token_vectors, RECURRENCE_UNIT_COUNT) {
        let vector = index % token_vectors;
        let query_or_key = select(vector < key_vectors, query, key) + vector % key_vectors;
        let value_or_gates =
            select(vector == token_vectors - 1, head + comptime![shape.get_gates_offset() / 4], values + vector % 4);
        let row_start = (first_row + index / token_vectors) * comptime![shape.get_mixed_pitch() / 4];
        let from = row_start + select(vector < 2 * key_vectors, query_or_key, value_or_gates);
        if comptime![config.platform.is_cuda] {
            copy_async(shared, to + index, 0, mixed, from, 0);
        } else {
            shared[to + index] = mixed[from];
        }
    }
    if comptime![config.platform.is_cuda] {
        commit_copies();
    }
}

/// Grid: blocks of columns, by value heads, by segments.
#[cube]
pub fn apply_delta_rule(
    step: &Array<u32>,
    mixed: &Array<U32x4>,
    state: &mut Array<F32x4>,
    output: &mut Array<f32>,
    #[comptime] config: DeltaConfig,
) {
    let platform = comptime![config.platform];
    let shape = comptime![config.shape];
    let value_dim = comptime![shape.value_dim];
    let key_vectors = comptime![shape.get_key_pitch() / 4];
    let vector_count = comptime![key_vectors / LANE_COUNT];
    let token_vectors = comptime![shape.count_token_vectors()];
    let stage_vectors = comptime![STAGE_TOKENS * token_vectors];
    let mut shared = SharedMemory::<U32x4>::new(comptime![2 * stage_vectors]);
    let output_pitch = comptime![shape.value_width().next_multiple_of(CHUNK_SIZE)];
    let mut scratch = SharedMemory::<f32>::new(RECURRENCE_UNIT_COUNT);
    if CUBE_POS_Z >= step[header::SEGMENT_COUNT] {
        wait_for_inputs(platform);
        terminate!();
    }
    let record = load_index(step, header::SEGMENTS_OFFSET) + CUBE_POS_Z as usize * segment::SIZE;
    let first_row = load_index(step, record + segment::FIRST_ROW);
    let end_row = first_row + load_index(step, record + segment::ROW_COUNT);
    let has_state = step[record + segment::FIRST_POSITION] > 0;
    let slot = load_index(step, record + segment::STATE_SLOT) * comptime![shape.get_slot_pitch() / 4];
    wait_for_inputs(platform);
    let head = CUBE_POS_Y as usize;
    let lane = UNIT_POS as usize % LANE_COUNT;
    let first_column = CUBE_POS_X as usize * COLUMNS_PER_CUBE + UNIT_POS as usize / LANE_COUNT * COLUMN_COUNT;
    copy_stage(&mut shared, 0, mixed, first_row, end_row, config);

    let mut columns = Array::<usize>::new(COLUMN_COUNT);
    let mut cells = Array::<F32x4>::new(comptime![COLUMN_COUNT * vector_count]);
    #[unroll]
    for column in 0..COLUMN_COUNT {
        columns[column] = head * value_dim + usize::min(first_column + column, value_dim - 1);
        #[unroll]
        for index in 0..vector_count {
            let mut cell = F32x4::new(0.0);
            if has_state {
                cell = state[slot + columns[column] * key_vectors + index * LANE_COUNT + lane];
            }
            cells[comptime![column * vector_count + index]] = cell;
        }
    }
    let mut keys = Array::<F32x4>::new(vector_count);
    let mut sums = Array::<f32>::new(COLUMN_COUNT);
    let mut stage_start = 0usize;
    for stage_row in range_stepped(first_row, end_row, STAGE_TOKENS) {
        if comptime![platform.is_cuda] {
            wait_for_copies(0u32);
        }
        sync_cube();
        copy_stage(&mut shared, stage_vectors - stage_start, mixed, stage_row + STAGE_TOKENS, end_row, config);
        for offset in 0..usize::min(end_row - stage_row, STAGE_TOKENS) {
            let start = stage_start + offset * token_vectors;
            let gates = F32x4::reinterpret(shared[start + token_vectors - 1]);
            let values = F32x4::reinterpret(shared[start + 2 * key_vectors + first_column % COLUMNS_PER_CUBE / 4]);
            #[unroll]
            for index in 0..vector_count {
                keys[index] = F32x4::reinterpret(shared[start + lane + comptime![key_vectors + index * LANE_COUNT]]);
            }
            #[unroll]
            for column in 0..COLUMN_COUNT {
                let mut products = F32x4::new(0.0);
                #[unroll]
                for index in 0..vector_count {
                    products += cells[comptime![column * vector_count + index]] * keys[index];
                }
                sums[column] = reduce_lanes(sum_quad(products), &mut scratch, LANE_COUNT, Reduction::Sum, platform);
            }
            #[unroll]
            for column in 0..COLUMN_COUNT {
                let value = select(first_column % 4 == 0, values[column], values[comptime![column + 2]]);
                let correction = F32x4::new((value - gates[0] * sums[column]) * gates[1]);
                let mut products = F32x4::new(0.0);
                #[unroll]
                for index in 0..vector_count {
                    let cell_index = comptime![column * vector_count + index];
                    let cell = cells[cell_index] * F32x4::new(gates[0]) + keys[index] * correction;
                    cells[cell_index] = cell;
                    products += cell * F32x4::reinterpret(shared[start + lane + comptime![index * LANE_COUNT]]);
                }
                sums[column] = sum_quad(products);
            }
            #[unroll]
            for column in 0..COLUMN_COUNT {
                sums[column] = reduce_lanes(sums[column], &mut scratch, LANE_COUNT, Reduction::Sum, platform);
            }
            if lane < COLUMN_COUNT && first_column + lane < value_dim {
                let column = head * value_dim + first_column + lane;
                output[(stage_row + offset) * output_pitch + column] = select(lane == 0, sums[0], sums[1]);
            }
        }
        stage_start = stage_vectors - stage_start;
    }
    #[unroll]
    for column in 0..COLUMN_COUNT {
        if first_column + column < value_dim {
            #[unroll]
            for index in 0..vector_count {
                state[slot + columns[column] * key_vectors + index * LANE_COUNT + lane] =
                    cells[comptime![column * vector_count + index]];
            }
        }
    }
}
