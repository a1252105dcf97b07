//! The kernels between products, which treat each row alone. Grids have rows along x.
//!
//! A row's pitch is its width rounded up to a chunk. Padding is zero in activations, and undefined in partial sums.

use cubecl::prelude::*;

use super::common::{
    NormConfig, Reduction, apply_activation, apply_soft_cap, compute_moments, load_element, load_index, pack_pair,
    reduce_cube, store_pair, store_quad, sum_partials, unpack_saturated, wait_for_inputs,
};
use super::linear::Epilogue;
use super::step_layout::{header, logit};
use super::weights::CHUNK_SIZE;
use super::{Element, F32x4, Platform, U32x2, U32x4, UNIT_COUNT};
use crate::{Activation, NormKind};

/// `hidden = sum_norm(hidden + output_norm(partial sums + bias) * scale)`, and `output = input_norm(hidden)`.
#[derive(Clone, Copy, Debug)]
pub struct ResidualConfig {
    pub platform: Platform,
    pub width: usize,
    pub unit_count: usize,
    /// 0 if there is no branch to add.
    pub partial_count: usize,
    /// If above 0, each row has this many routing weights. The last one serves all remaining partial sums.
    pub weight_count: usize,
    pub has_bias: bool,
    pub scale: f32,
    pub output_norm: Option<NormConfig>,
    pub post_norm: Option<NormConfig>,
    pub input_norm: Option<NormConfig>,
}

impl ResidualConfig {
    fn count_quads(&self) -> usize {
        self.width.next_multiple_of(CHUNK_SIZE) / 4
    }

    fn count_passes(&self) -> usize {
        self.count_quads().div_ceil(self.unit_count)
    }
}

/// Zeroes the elements of quad `quad` that lie past the row's width.
#[cube]
fn mask_padding(values: F32x4, quad: usize, #[comptime] width: usize) -> F32x4 {
    let mut masked = values;
    #[unroll]
    for index in 0..4usize {
        masked[index] = select(4 * quad + index < width, values[index], 0.0);
    }
    masked
}

/// This unit's share of the row of constants at `offset`.
#[cube]
fn load_norm_weights(constants: &Array<F32x4>, offset: usize, #[comptime] config: ResidualConfig) -> Array<F32x4> {
    let mut weights = Array::<F32x4>::new(comptime![config.count_passes()]);
    #[unroll]
    for pass in 0..comptime![config.count_passes()] {
        let quad = comptime![pass * config.unit_count] + UNIT_POS as usize;
        weights[pass] = constants[offset / 4 + usize::min(quad, comptime![config.count_quads() - 1])];
    }
    weights
}

/// The `weights` at `offset` are padded with zeros to the row's pitch, and the bias follows them.
#[cube]
fn normalize_row(
    values: &mut Array<F32x4>,
    weights: &Array<F32x4>,
    constants: &Array<F32x4>,
    offset: usize,
    scratch: &mut SharedMemory<f32>,
    #[comptime] norm: NormConfig,
    #[comptime] config: ResidualConfig,
) {
    let pass_count = comptime![config.count_passes()];
    let quad_count = comptime![config.count_quads()];
    let inverse_width = comptime![1.0 / config.width as f32];
    if comptime![norm.kind == NormKind::Layer] {
        let mut sums = F32x4::new(0.0);
        #[unroll]
        for pass in 0..pass_count {
            sums += values[pass];
        }
        let total = reduce_cube(sum_quad(sums), scratch, Reduction::Sum, comptime![config.platform]);
        #[unroll]
        for pass in 0..pass_count {
            let quad = comptime![pass * config.unit_count] + UNIT_POS as usize;
            values[pass] =
                mask_padding(values[pass] - F32x4::new(total * inverse_width), quad, comptime![config.width]);
        }
    }
    let mut squares = F32x4::new(0.0);
    #[unroll]
    for pass in 0..pass_count {
        squares += values[pass] * values[pass];
    }
    let total = reduce_cube(sum_quad(squares), scratch, Reduction::Sum, comptime![config.platform]);
    let factor = F32x4::new(f32::inverse_sqrt(total * inverse_width + comptime![norm.epsilon]));
    #[unroll]
    for pass in 0..pass_count {
        let quad = comptime![pass * config.unit_count] + UNIT_POS as usize;
        let mut normalized = values[pass] * factor * weights[pass];
        if comptime![norm.has_bias] {
            normalized += constants[offset / 4 + quad_count + usize::min(quad, quad_count - 1)];
        }
        values[pass] = mask_padding(normalized, quad, comptime![config.width]);
    }
}

#[cube]
pub fn sum_quad(values: F32x4) -> f32 {
    (values[0] + values[1]) + (values[2] + values[3])
}

#[cube]
pub fn add_and_normalize(
    step: &Array<u32>,
    partials: &Array<F32x4>,
    routing_weights: &Array<f32>,
    constants: &Array<F32x4>,
    hidden: &mut Array<F32x4>,
    output: &mut Array<U32x2>,
    bias_offset: usize,
    output_norm_offset: usize,
    sum_norm_offset: usize,
    input_norm_offset: usize,
    #[comptime] config: ResidualConfig,
) {
    let pass_count = comptime![config.count_passes()];
    let quad_count = comptime![config.count_quads()];
    let partial_count = comptime![config.partial_count];
    let weight_count = comptime![config.weight_count];
    let width = comptime![config.width];
    let row = CUBE_POS_X as usize;
    let mut scratch = SharedMemory::<f32>::new(comptime![config.unit_count]);
    let row_count = load_index(step, header::ROW_COUNT);
    // These come from DRAM, so they are requested before the wait.
    let input_weights = load_norm_weights(constants, input_norm_offset, config);
    wait_for_inputs(comptime![config.platform]);
    if row >= row_count {
        terminate!();
    }
    let mut values = Array::<F32x4>::new(pass_count);
    let mut branch = Array::<F32x4>::new(pass_count);
    #[unroll]
    for pass in 0..pass_count {
        let quad = comptime![pass * config.unit_count] + UNIT_POS as usize;
        let clamped = usize::min(quad, quad_count - 1);
        values[pass] = mask_padding(hidden[row * quad_count + clamped], quad, width);
        let mut sum = F32x4::new(0.0);
        #[unroll]
        for split in 0..partial_count {
            let mut partial = partials[(row * partial_count + split) * quad_count + clamped];
            if comptime![config.has_bias && split + 1 == partial_count] {
                partial += constants[bias_offset / 4 + clamped];
            }
            if comptime![weight_count > 0] {
                partial *= F32x4::new(routing_weights[row * weight_count + comptime![split.min(weight_count - 1)]]);
            }
            sum += partial;
        }
        branch[pass] = mask_padding(sum, quad, width);
    }
    if comptime![config.output_norm.is_some()] {
        let norm = comptime![config.output_norm.unwrap()];
        let weights = load_norm_weights(constants, output_norm_offset, config);
        normalize_row(&mut branch, &weights, constants, output_norm_offset, &mut scratch, norm, config);
    }
    #[unroll]
    for pass in 0..pass_count {
        values[pass] = values[pass] + branch[pass] * F32x4::new(comptime![config.scale]);
    }
    if comptime![config.post_norm.is_some()] {
        let norm = comptime![config.post_norm.unwrap()];
        let weights = load_norm_weights(constants, sum_norm_offset, config);
        normalize_row(&mut values, &weights, constants, sum_norm_offset, &mut scratch, norm, config);
    }
    #[unroll]
    for pass in 0..pass_count {
        let quad = comptime![pass * config.unit_count] + UNIT_POS as usize;
        if quad < quad_count {
            hidden[row * quad_count + quad] = values[pass];
        }
    }
    if comptime![config.input_norm.is_some()] {
        let norm = comptime![config.input_norm.unwrap()];
        normalize_row(&mut values, &input_weights, constants, input_norm_offset, &mut scratch, norm, config);
    }
    #[unroll]
    for pass in 0..pass_count {
        let quad = comptime![pass * config.unit_count] + UNIT_POS as usize;
        if quad < quad_count {
            store_quad(output, row * quad_count + quad, values[pass], comptime![config.platform]);
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct ActivateConfig {
    pub platform: Platform,
    pub epilogue: Epilogue,
}

/// Activates f32 sums, two columns per unit. Each token has `rows_per_token` rows.
#[cube]
pub fn activate(
    step: &Array<u32>,
    sums: &Array<f32>,
    constants: &Array<f32>,
    output: &mut Array<u32>,
    rows_per_token: usize,
    width: usize,
    input_pitch: usize,
    output_pitch: usize,
    bias_offset: usize,
    #[comptime] config: ActivateConfig,
) {
    let platform = comptime![config.platform];
    wait_for_inputs(platform);
    let row = CUBE_POS_X as usize;
    let first_column = 2 * (CUBE_POS_Y as usize * UNIT_COUNT + UNIT_POS as usize);
    if row < load_index(step, header::ROW_COUNT) * rows_per_token && first_column < width {
        let mut values = Array::<f32>::new(4usize);
        #[unroll]
        for index in 0..comptime![if config.epilogue.is_gated { 4usize } else { 2usize }] {
            let column = usize::min(first_column + comptime![index % 2], width - 1) + comptime![index / 2] * width;
            let mut value = sums[row * input_pitch + column];
            if comptime![config.epilogue.has_bias] {
                value += constants[bias_offset + column];
            }
            if comptime![index < 2] {
                values[index] = apply_activation(value, comptime![config.epilogue.activation]);
            } else {
                values[comptime![index - 2]] = values[comptime![index - 2]] * value;
            }
        }
        let (index, has_high) = (row * output_pitch + first_column, first_column + 1 < width);
        store_pair(output, index, values[0], values[1], has_high, comptime![platform.activation], platform);
    }
}

/// Activates the 16-bit sums that cuBLAS wrote, eight columns per unit. Sizes are in vectors of 8.
#[cube]
pub fn activate_packed(
    input: &Array<U32x4>,
    constants: &Array<f32>,
    output: &mut Array<U32x4>,
    width: usize,
    input_pitch: usize,
    output_pitch: usize,
    bias_offset: usize,
    #[comptime] config: ActivateConfig,
) {
    let platform = comptime![config.platform];
    let epilogue = comptime![config.epilogue];
    wait_for_inputs(platform);
    let row = CUBE_POS_Y as usize;
    let column = CUBE_POS_X as usize * UNIT_COUNT + UNIT_POS as usize;
    if column < width {
        let gates = input[row * input_pitch + column];
        let factors = input[row * input_pitch + column + select(comptime![epilogue.is_gated], width, 0)];
        let mut words = U32x4::empty();
        #[unroll]
        for pair in 0..4usize {
            let mut values = unpack_saturated(gates[pair], platform);
            let pair_factors = unpack_saturated(factors[pair], platform);
            #[unroll]
            for half in 0..2usize {
                let mut value = values[half];
                let mut factor = pair_factors[half];
                if comptime![epilogue.has_bias] {
                    let bias_index = bias_offset + 8 * column + comptime![2 * pair + half];
                    value += constants[bias_index];
                    factor += constants[bias_index + select(comptime![epilogue.is_gated], 8 * width, 0)];
                }
                value = apply_activation(value, comptime![epilogue.activation]);
                values[half] = select(comptime![epilogue.is_gated], value * factor, value);
            }
            words[pair] = pack_pair(values[0], values[1], comptime![platform.activation], platform);
        }
        output[row * output_pitch + column] = words;
    }
}

#[derive(Clone, Copy, Debug)]
pub struct GateConfig {
    pub platform: Platform,
    pub input: Element,
    /// Each run of this many columns is normalized by itself.
    pub group_size: usize,
    pub norm: Option<NormConfig>,
    pub gate: Option<Activation>,
    pub gate_partial_count: usize,
    pub has_gate_bias: bool,
}

/// `norm(input) * activation(gate)`, with a warp for each group. Grid: rows by groups in fours.
#[cube]
pub fn normalize_and_gate(
    step: &Array<u32>,
    input: &Array<u32>,
    gates: &Array<f32>,
    constants: &Array<f32>,
    output: &mut Array<u32>,
    group_count: usize,
    pitch: usize,
    norm_offset: usize,
    gate_bias_offset: usize,
    #[comptime] config: GateConfig,
) {
    let platform = comptime![config.platform];
    let group_size = comptime![config.group_size];
    let element = comptime![config.input];
    let row = CUBE_POS_X as usize;
    let mut scratch = SharedMemory::<f32>::new(UNIT_COUNT);
    let row_count = load_index(step, header::ROW_COUNT);
    wait_for_inputs(platform);
    if row >= row_count {
        terminate!();
    }
    let lane = UNIT_POS as usize % 32;
    let group = CUBE_POS_Y as usize * comptime![UNIT_COUNT / 32] + UNIT_POS as usize / 32;
    let first_column = usize::min(group, group_count - 1) * group_size;
    let mut mean = 0.0f32;
    let mut factor = 1.0f32;
    if comptime![config.norm.is_some()] {
        let norm = comptime![config.norm.unwrap()];
        let mut sum = 0.0f32;
        let mut square_sum = 0.0f32;
        for pass in 0..comptime![group_size.div_ceil(32)] {
            let offset = 32 * pass + lane;
            let index = row * pitch + first_column + usize::min(offset, group_size - 1);
            let value = select(offset < group_size, load_element(input, index, element, platform), 0.0);
            sum += value;
            square_sum += value * value;
        }
        let (is_centered, epsilon) = (comptime![norm.kind == NormKind::Layer], comptime![norm.epsilon]);
        let moments = compute_moments(sum, square_sum, group_size, is_centered, epsilon, &mut scratch, platform);
        mean = moments[0];
        factor = moments[1];
    }
    let mut values = Array::<f32>::new(2usize);
    for pass in 0..comptime![group_size.div_ceil(64)] {
        let offset = 64 * pass + 2 * lane;
        #[unroll]
        for half in 0..2usize {
            let column = first_column + usize::min(offset + half, group_size - 1);
            let mut value = load_element(input, row * pitch + column, element, platform);
            if comptime![config.norm.is_some()] {
                value = (value - mean) * factor * constants[norm_offset + column];
                if comptime![config.norm.unwrap().has_bias] {
                    value += constants[norm_offset + pitch + column];
                }
            }
            if comptime![config.gate.is_some()] {
                let partial_count = comptime![config.gate_partial_count];
                let mut gate = sum_partials(gates, row * partial_count * pitch + column, pitch, partial_count);
                if comptime![config.has_gate_bias] {
                    gate += constants[gate_bias_offset + column];
                }
                value *= apply_activation(gate, comptime![config.gate.unwrap()]);
            }
            values[half] = value;
        }
        if group < group_count && offset < group_size {
            let (index, has_high) = (row * pitch + first_column + offset, offset + 1 < group_size);
            store_pair(output, index, values[0], values[1], has_high, comptime![platform.activation], platform);
        }
    }
}

/// Copies the rows that yield logits. `pitch` is in vectors.
#[cube]
pub fn gather_rows(
    step: &Array<u32>,
    input: &Array<U32x4>,
    output: &mut Array<U32x4>,
    pitch: usize,
    #[comptime] platform: Platform,
) {
    let row = CUBE_POS_X as usize;
    let column = CUBE_POS_Y as usize * UNIT_COUNT + UNIT_POS as usize;
    let is_active = row < load_index(step, header::LOGIT_COUNT) && column < pitch;
    let record = load_index(step, header::LOGITS_OFFSET) + select(is_active, row, 0) * logit::SIZE;
    let source_row = load_index(step, record + logit::ROW);
    wait_for_inputs(platform);
    if is_active {
        output[row * pitch + column] = input[source_row * pitch + column];
    }
}

/// Puts activations in the order of a matrix that was quantized with act-order. Its width is even.
#[cube]
pub fn permute_columns(
    input: &Array<u32>,
    order: &Array<u32>,
    output: &mut Array<u32>,
    width: usize,
    pitch: usize,
    #[comptime] platform: Platform,
) {
    let element = comptime![platform.activation];
    wait_for_inputs(platform);
    let start = CUBE_POS_X as usize * pitch;
    let column = 2 * (CUBE_POS_Y as usize * UNIT_COUNT + UNIT_POS as usize);
    if column < width {
        let low = load_element(input, start + load_index(order, column), element, platform);
        let high = load_element(input, start + load_index(order, column + 1), element, platform);
        store_pair(output, start + column, low, high, true, element, platform);
    }
}

#[derive(Clone, Copy, Debug)]
pub struct LogitConfig {
    pub platform: Platform,
    pub has_bias: bool,
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

#[cube]
pub fn scale_logits(
    constants: &Array<f32>,
    logits: &mut Array<f32>,
    width: usize,
    pitch: usize,
    bias_offset: usize,
    #[comptime] config: LogitConfig,
) {
    wait_for_inputs(comptime![config.platform]);
    let column = CUBE_POS_Y as usize * UNIT_COUNT + UNIT_POS as usize;
    if column < width {
        let index = CUBE_POS_X as usize * pitch + column;
        let mut value = logits[index];
        if comptime![config.has_bias] {
            value += constants[bias_offset + column];
        }
        value *= comptime![config.scale];
        if comptime![config.soft_cap.is_some()] {
            // The product with 0 keeps a NaN, which the cap would turn into a number.
            value = apply_soft_cap(value, comptime![config.soft_cap.unwrap()]) + 0.0 * value;
        }
        logits[index] = value;
    }
}

/// Copies `count` vectors within a buffer.
#[cube]
pub fn copy_within(buffer: &mut Array<U32x4>, from: usize, to: usize, count: usize, #[comptime] platform: Platform) {
    wait_for_inputs(platform);
    let index = CUBE_POS_X as usize * UNIT_COUNT + UNIT_POS as usize;
    if index < count {
        buffer[to + index] = buffer[from + index];
    }
}
