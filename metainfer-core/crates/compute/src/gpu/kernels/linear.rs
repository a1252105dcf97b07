//! Products of up to 64 rows per cube with 16-bit, int8 or int4 weights, on tensor cores, reading each weight once.
//!
//! Weights are the `a` operand of `mma`, so that few rows waste little: a tile is two panels. A dot product ignores
//! the order of its terms, so the 8 inputs that a lane holds in a step feed two `mma` instructions without a shuffle.
//! Weights and activations reach shared memory through a pipeline of asynchronous copies, one chunk per stage.
//! Grid: blocks of outputs, by splits of the inputs, by blocks of rows.

use cubecl::prelude::*;

use super::common::{apply_activation, create_words, load_index, pack_pair, wait_for_inputs};
use super::experts::block;
use super::intrinsics::{
    and_xor, commit_copies, copy_async, load_shared, multiply_accumulate, pack_halves, subtract_pairs, unpack_f16,
    wait_for_copies,
};
use super::weights::{Encoding, PANEL_ROWS, locate_qweight};
use super::{Element, F32x4, Platform, U32x4};
use crate::{Activation, Tiling};

/// What the plain and the tensor-core product share.
#[derive(Clone, Copy, Debug)]
pub struct ProductConfig {
    pub platform: Platform,
    pub encoding: Encoding,
    /// The rows that a cube takes.
    pub block_rows: usize,
    /// Blocks of rows come from `experts::group_by_expert`, each with its own matrix of a stack.
    pub is_grouped: bool,
}

/// An activation that is applied to the sums, which are then stored in the activation type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue {
    pub activation: Activation,
    /// The first half of the outputs are gates, whose activations multiply the second half.
    pub is_gated: bool,
    pub has_bias: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct LinearConfig {
    pub product: ProductConfig,
    pub tiling: Tiling,
    /// Without one, each split stores f32 partial sums that the next kernel adds, so results are deterministic.
    pub epilogue: Option<Epilogue>,
}

impl LinearConfig {
    fn count_weight_vectors(&self) -> usize {
        2 * self.tiling.warp_count * self.tiling.tile_count * self.product.encoding.count_block_vectors()
    }

    fn count_stage_vectors(&self) -> usize {
        self.count_weight_vectors() + 16 * self.product.block_rows
    }

    pub fn count_shared_bytes(&self) -> usize {
        16 * self.tiling.stage_count * self.count_stage_vectors()
    }

    fn is_gated(&self) -> bool {
        self.epilogue.is_some_and(|epilogue| epilogue.is_gated)
    }
}

/// The rows of a cube, and the matrix that they use.
#[derive(CubeType, Clone, Copy)]
pub struct RowBlock {
    pub first: usize,
    /// 0 for a cube that has nothing to do.
    pub count: usize,
    pub matrix: usize,
}

/// Without groups, `rows` is the step buffer, and `rows_offset` the field with the row count. With groups, it holds
/// the blocks, and from `rows_offset` on the sorted pairs.
#[cube]
pub fn find_row_block(rows: &Array<u32>, rows_offset: usize, #[comptime] config: ProductConfig) -> RowBlock {
    let index = CUBE_POS_Z as usize;
    if comptime![config.is_grouped] {
        let record = index * block::SIZE;
        RowBlock {
            first: rows_offset + load_index(rows, record + block::FIRST_PAIR),
            count: load_index(rows, record + block::PAIR_COUNT),
            matrix: load_index(rows, record + block::EXPERT),
        }
    } else {
        let first = index * comptime![config.block_rows];
        let remaining = usize::max(load_index(rows, rows_offset), first) - first;
        RowBlock { first, count: usize::min(remaining, comptime![config.block_rows]), matrix: 0usize.runtime() }
    }
}

/// The index of the block's row `offset`, or with groups its (token, expert) pair. Offsets past the end are clamped.
#[cube]
pub fn find_row(rows: &Array<u32>, row_block: &RowBlock, offset: usize, #[comptime] config: ProductConfig) -> usize {
    let index = row_block.first + usize::min(offset, row_block.count - 1);
    if comptime![config.is_grouped] { load_index(rows, index) } else { index }
}

/// Two weights, without their scale, in the activation type. `0x4300 | n` is `128 + n` in bf16 for `n < 128`, and
/// `0x6400 | n` is `1024 + n` in f16, so no conversion instruction is needed.
#[cube]
fn decode_pair(word: u32, subtrahend: u32, #[comptime] encoding: Encoding, #[comptime] element: Element) -> u32 {
    if comptime![element == Element::Bf16 && encoding.get_bits() == 8] {
        // The top bit chooses between subtracting 128 and 256.
        let low_bits = and_xor(word, 0x007f_007fu32, 0x4300_4300u32);
        let centered = subtract_pairs(low_bits, and_xor(word, 0x0080_0080u32, 0x4380_4380u32), element);
        if comptime![encoding.has_zero_points()] { subtract_pairs(centered, subtrahend, element) } else { centered }
    } else {
        let mask = comptime![0x0001_0001u32 * ((1u32 << encoding.get_bits()) - 1)];
        subtract_pairs(and_xor(word, mask, comptime![get_offset_bits(element)]), subtrahend, element)
    }
}

fn get_offset_bits(element: Element) -> u32 {
    if element == Element::Bf16 { 0x4300_4300 } else { 0x6400_6400 }
}

/// The zero point, as `decode_pair` takes it.
#[cube]
fn create_subtrahend(scale_word: u32, #[comptime] encoding: Encoding, #[comptime] element: Element) -> u32 {
    let middle = comptime![1u32 << (encoding.get_bits() - 1)];
    let zero_point = select(comptime![encoding.has_zero_points()], scale_word >> 16, middle);
    if comptime![element == Element::Bf16 && encoding.get_bits() == 8] {
        pack_halves(zero_point as f32 - 128.0, zero_point as f32 - 128.0, element)
    } else {
        zero_point * 0x0001_0001u32 + comptime![get_offset_bits(element)]
    }
}

/// The index in shared memory of vector `column` of `row`. Odd rows swap their halves of each 128 bytes, so that the
/// two rows that a quarter warp reads lie in different banks.
#[cube]
fn swizzle(row: usize, column: usize) -> usize {
    row * 16 + (column ^ (row % 2 * 4))
}

/// Starts copying one chunk of this warp's panels to `to`. `sources` has each panel's first vector.
#[cube]
fn copy_weights(
    shared: &mut SharedMemory<U32x4>,
    to: usize,
    weights: &Array<U32x4>,
    sources: &Array<usize>,
    chunk: usize,
    chunk_count: usize,
    #[comptime] config: LinearConfig,
) {
    let encoding = comptime![config.product.encoding];
    let block_vectors = comptime![encoding.count_block_vectors()];
    let lane = UNIT_POS as usize % 32;
    #[unroll]
    for panel in 0..comptime![2 * config.tiling.tile_count] {
        #[unroll]
        for part in 0..comptime![block_vectors.div_ceil(32)] {
            let offset = comptime![panel * block_vectors + 32 * part];
            if comptime![encoding.is_quantized()] {
                let from = sources[panel] + chunk * block_vectors + lane;
                if lane < comptime![block_vectors - 32 * part] {
                    copy_async(shared, to + lane, offset, weights, from, comptime![32 * part]);
                }
            } else {
                let from = sources[panel] + ((2 * part + lane / 16) * chunk_count + chunk) * 16 + lane % 16;
                copy_async(shared, to + swizzle(lane / 16, lane % 16), offset, weights, from, 0);
            }
        }
    }
}

/// Starts copying one chunk of the block's activations, and ends the stage's group of copies.
#[cube]
fn copy_activations(
    shared: &mut SharedMemory<U32x4>,
    to: usize,
    input: &Array<U32x4>,
    sources: &Array<usize>,
    chunk: usize,
    row_count: usize,
    #[comptime] config: LinearConfig,
) {
    let rows_per_pass = comptime![2 * config.tiling.warp_count];
    let (row, column) = (UNIT_POS as usize / 16, UNIT_POS as usize % 16);
    #[unroll]
    for pass in 0..comptime![config.product.block_rows.div_ceil(rows_per_pass)] {
        let offset = comptime![16 * pass * rows_per_pass];
        // An absent row leaves stale values, which reach only its own unused sums.
        if pass * rows_per_pass + row < row_count {
            copy_async(shared, to + swizzle(row, column), offset, input, sources[pass] + chunk * 16 + column, 0);
        }
    }
}

/// Adds one stage to `sums`, which is `[tile, row tile]`.
#[cube]
fn multiply_stage(
    shared: &SharedMemory<U32x4>,
    weights_start: usize,
    activations_start: usize,
    sums: &mut Array<F32x4>,
    #[comptime] config: LinearConfig,
) {
    let encoding = comptime![config.product.encoding];
    let element = comptime![config.product.platform.activation];
    let bits = comptime![encoding.get_bits()];
    let panel_count = comptime![2 * config.tiling.tile_count];
    let row_tile_count = comptime![config.product.block_rows / 8];
    let lane = UNIT_POS as usize % 32;
    let group = lane / 4;
    let mut vectors = Array::<U32x4>::new(panel_count);
    let mut scale_words = Array::<U32x4>::new(panel_count);
    let mut scales = Array::<f32>::new(panel_count);
    let mut pairs = Array::<U32x4>::new(panel_count);
    #[unroll]
    for step in 0..4usize {
        let column = swizzle(group, comptime![step % 2 * 4] + lane % 4);
        #[unroll]
        for panel in 0..panel_count {
            let start = comptime![panel * encoding.count_block_vectors()];
            if comptime![encoding.is_quantized()] {
                let rows_per_vector = comptime![if encoding.has_zero_points() { 1usize } else { 2usize }];
                if comptime![step == 0] {
                    let offset = comptime![start + encoding.count_weight_vectors()];
                    scale_words[panel] = load_shared(shared, weights_start + group / rows_per_vector, offset);
                }
                if comptime![locate_qweight(bits, step, 0).0 % 4 == 0] {
                    let offset = comptime![start + locate_qweight(bits, step, 0).0 / 4 * 32];
                    vectors[panel] = load_shared(shared, weights_start + lane, offset);
                }
                let words = scale_words[panel];
                let qweights = vectors[panel];
                scales[panel] = unpack_f16(words[step] >> (group % rows_per_vector * 16) as u32);
                let subtrahend = create_subtrahend(words[step], encoding, element);
                let mut decoded = U32x4::empty();
                #[unroll]
                for pair in 0..4usize {
                    let word = qweights[comptime![locate_qweight(bits, step, pair).0 % 4]];
                    let shift = comptime![locate_qweight(bits, step, pair).1];
                    decoded[pair] = decode_pair(word >> shift, subtrahend, encoding, element);
                }
                pairs[panel] = decoded;
            } else {
                pairs[panel] = load_shared(shared, weights_start + column, comptime![start + step / 2 * 8]);
            }
        }
        #[unroll]
        for row_tile in 0..row_tile_count {
            let values = load_shared(shared, activations_start + column, comptime![row_tile * 128 + step / 2 * 8]);
            #[unroll]
            for tile in 0..comptime![panel_count / 2] {
                let index = comptime![tile * row_tile_count + row_tile];
                let upper = pairs[comptime![2 * tile]];
                let lower = pairs[comptime![2 * tile + 1]];
                let previous = sums[index];
                let mut sum = previous;
                if comptime![encoding.is_quantized()] {
                    sum = F32x4::new(0.0);
                }
                let first = create_words(upper[0], lower[0], upper[1], lower[1]);
                let second = create_words(upper[2], lower[2], upper[3], lower[3]);
                sum = multiply_accumulate(first, values[0], values[1], sum, element);
                sum = multiply_accumulate(second, values[2], values[3], sum, element);
                if comptime![encoding.is_quantized()] {
                    #[unroll]
                    for part in 0..4usize {
                        sum[part] = fma(sum[part], scales[comptime![2 * tile + part / 2]], previous[part]);
                    }
                }
                sums[index] = sum;
            }
        }
    }
}

/// Row `r` reads input row `r / input_divisor`. Its sums go to
/// `output_offset + r / output_divisor * output_stride + (r % output_divisor + split) * output_pitch`.
#[cube]
pub fn linear(
    rows: &Array<u32>,
    input: &Array<U32x4>,
    weights: &Array<U32x4>,
    constants: &Array<f32>,
    output: &mut Array<u32>,
    rows_offset: usize,
    chunk_count: usize,
    output_count: usize,
    input_divisor: usize,
    output_divisor: usize,
    output_offset: usize,
    output_stride: usize,
    output_pitch: usize,
    bias_offset: usize,
    #[comptime] config: LinearConfig,
) {
    let product = comptime![config.product];
    let platform = comptime![product.platform];
    let tile_count = comptime![config.tiling.tile_count];
    let stage_count = comptime![config.tiling.stage_count];
    let stage_vectors = comptime![config.count_stage_vectors()];
    let block_vectors = comptime![product.encoding.count_block_vectors()];
    let row_tile_count = comptime![product.block_rows / 8];
    let rows_per_pass = comptime![2 * config.tiling.warp_count];
    let pass_count = comptime![product.block_rows.div_ceil(rows_per_pass)];
    let warp = UNIT_POS as usize / 32;
    let group = UNIT_POS as usize % 32 / 4;
    let mut shared = SharedMemory::<U32x4>::new(comptime![stage_count * stage_vectors]);

    if comptime![product.is_grouped] {
        wait_for_inputs(platform);
    }
    let row_block = find_row_block(rows, rows_offset, product);
    if row_block.count == 0 {
        wait_for_inputs(platform);
        terminate!();
    }
    // A gated tile is a panel of gates and the panel that they multiply.
    let panel_count = (output_count + 7) / PANEL_ROWS;
    let first_tile = (CUBE_POS_X as usize * comptime![config.tiling.warp_count] + warp) * tile_count;
    let tile_step = comptime![if config.is_gated() { 1usize } else { 2usize }];
    let second_panel = select(comptime![config.is_gated()], panel_count / 2, 1);
    let mut weight_sources = Array::<usize>::new(comptime![2 * tile_count]);
    #[unroll]
    for index in 0..comptime![2 * tile_count] {
        let panel = (first_tile + comptime![index / 2]) * tile_step + comptime![index % 2] * second_panel;
        let clamped = row_block.matrix * panel_count + usize::min(panel, panel_count - 1);
        weight_sources[index] = clamped * chunk_count * block_vectors;
    }
    let first_chunk = CUBE_POS_Y as usize * chunk_count / CUBE_COUNT_Y as usize;
    let end_chunk = (CUBE_POS_Y as usize + 1) * chunk_count / CUBE_COUNT_Y as usize;
    let weights_start = warp * comptime![2 * tile_count * block_vectors];
    let activations_start = comptime![config.count_weight_vectors()];

    #[unroll]
    for stage in 0..stage_count {
        if first_chunk + stage < end_chunk {
            let to = stage * stage_vectors + weights_start;
            copy_weights(&mut shared, to, weights, &weight_sources, first_chunk + stage, chunk_count, config);
        }
    }
    let mut input_sources = Array::<usize>::new(pass_count);
    #[unroll]
    for pass in 0..pass_count {
        let mut row = find_row(rows, &row_block, pass * rows_per_pass + UNIT_POS as usize / 16, product);
        if comptime![product.is_grouped] {
            row /= input_divisor;
        }
        input_sources[pass] = row * chunk_count * 16;
    }
    wait_for_inputs(platform);
    #[unroll]
    for stage in 0..stage_count {
        if first_chunk + stage < end_chunk {
            let to = comptime![stage * stage_vectors + activations_start];
            copy_activations(&mut shared, to, input, &input_sources, first_chunk + stage, row_block.count, config);
        }
        commit_copies();
    }

    let mut sums = Array::<F32x4>::new(comptime![tile_count * row_tile_count]);
    #[unroll]
    for index in 0..comptime![tile_count * row_tile_count] {
        sums[index] = F32x4::new(0.0);
    }
    let mut stage_start = 0usize;
    for chunk in first_chunk..end_chunk {
        wait_for_copies(comptime![stage_count as u32 - 1]);
        sync_cube();
        let (own_weights, activations) = (stage_start + weights_start, stage_start + activations_start);
        multiply_stage(&shared, own_weights, activations, &mut sums, config);
        let next_chunk = chunk + stage_count;
        if next_chunk < end_chunk {
            sync_cube();
            copy_weights(&mut shared, own_weights, weights, &weight_sources, next_chunk, chunk_count, config);
            copy_activations(&mut shared, activations, input, &input_sources, next_chunk, row_block.count, config);
        }
        commit_copies();
        let is_last_stage = stage_start == comptime![(stage_count - 1) * stage_vectors];
        stage_start = select(is_last_stage, 0, stage_start + stage_vectors);
    }

    #[unroll]
    for row_tile in 0..row_tile_count {
        let first_offset = 8 * row_tile + UNIT_POS as usize % 4 * 2;
        if comptime![config.epilogue.is_some()] {
            // A lane has one column of two rows. After an exchange with its neighbour it has two columns of one.
            let offset = first_offset + group % 2;
            let row = find_row(rows, &row_block, offset, product);
            let width = output_count / comptime![3 - tile_step];
            #[unroll]
            for index in 0..comptime![tile_count * tile_step] {
                let column = (first_tile * tile_step + index) * PANEL_ROWS + group;
                let sum = sums[comptime![index / tile_step * row_tile_count + row_tile]];
                let bias_index = bias_offset + usize::min(column, width - 1);
                let part = comptime![index % tile_step * 2];
                let epilogue = comptime![config.epilogue.unwrap()];
                let first = apply_epilogue(sum, constants, bias_index, width, part, epilogue);
                let second = apply_epilogue(sum, constants, bias_index, width, comptime![part + 1], epilogue);
                let is_even = group % 2 == 0;
                let received = plane_shuffle_xor(select(is_even, second, first), 4u32);
                let (low, high) = (select(is_even, first, received), select(is_even, received, second));
                if offset < row_block.count && column < width {
                    output[(row * output_stride + column) / 2] =
                        pack_pair(low, high, comptime![platform.activation], platform);
                }
            }
        } else {
            #[unroll]
            for parity in 0..2usize {
                if first_offset + parity < row_block.count {
                    let row = find_row(rows, &row_block, first_offset + parity, product);
                    let start =
                        output_offset + locate_output(row, output_divisor, output_stride, output_pitch, product);
                    #[unroll]
                    for index in 0..comptime![2 * tile_count] {
                        let column = (2 * first_tile + index) * PANEL_ROWS + group;
                        let sum = sums[comptime![index / 2 * row_tile_count + row_tile]];
                        if column < output_count {
                            output[start + column] = u32::reinterpret(sum[comptime![index % 2 * 2 + parity]]);
                        }
                    }
                }
            }
        }
    }
}

#[cube]
pub fn locate_output(
    row: usize,
    divisor: usize,
    stride: usize,
    pitch: usize,
    #[comptime] config: ProductConfig,
) -> usize {
    if comptime![config.is_grouped] {
        row / divisor * stride + (row % divisor + CUBE_POS_Y as usize) * pitch
    } else {
        row * stride + CUBE_POS_Y as usize * pitch
    }
}

#[cube]
fn apply_epilogue(
    sums: F32x4,
    constants: &Array<f32>,
    bias_index: usize,
    width: usize,
    #[comptime] part: usize,
    #[comptime] epilogue: Epilogue,
) -> f32 {
    let mut value = sums[part];
    if comptime![epilogue.has_bias] {
        value += constants[bias_index];
    }
    value = apply_activation(value, comptime![epilogue.activation]);
    if comptime![epilogue.is_gated] {
        let mut factor = sums[comptime![part + 2]];
        if comptime![epilogue.has_bias] {
            factor += constants[bias_index + width];
        }
        value *= factor;
    }
    value
}
