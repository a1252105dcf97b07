//! The product without tensor cores: for f32, for GPUs that lack them, and if the self-check rejects them.

use cubecl::prelude::*;

use super::common::{Reduction, load_octet, reduce_lanes, wait_for_inputs};
use super::linear::{ProductConfig, find_row, find_row_block, locate_output};
use super::weights::{PANEL_ROWS, load_weights};
use super::{U32x4, UNIT_COUNT};

/// Four units share an output.
pub const OUTPUTS_PER_CUBE: usize = UNIT_COUNT / 4;

/// Takes the grid and the scalars of `linear::linear`, and always stores partial sums.
#[cube]
pub fn plain_linear(
    rows: &Array<u32>,
    input: &Array<U32x4>,
    weights: &Array<U32x4>,
    output: &mut Array<f32>,
    rows_offset: usize,
    chunk_count: usize,
    output_count: usize,
    input_divisor: usize,
    output_divisor: usize,
    output_offset: usize,
    output_stride: usize,
    output_pitch: usize,
    #[comptime] config: ProductConfig,
) {
    let platform = comptime![config.platform];
    let block_rows = comptime![config.block_rows];
    let mut scratch = SharedMemory::<f32>::new(UNIT_COUNT);
    wait_for_inputs(platform);
    let row_block = find_row_block(rows, rows_offset, config);
    if row_block.count == 0 {
        terminate!();
    }
    let column = CUBE_POS_X as usize * OUTPUTS_PER_CUBE + UNIT_POS as usize / 4;
    let matrix_rows = (output_count + 7) / PANEL_ROWS * PANEL_ROWS;
    let weight_row = row_block.matrix * matrix_rows + usize::min(column, output_count - 1);
    let mut sources = Array::<usize>::new(block_rows);
    let mut sums = Array::<f32>::new(block_rows);
    #[unroll]
    for offset in 0..block_rows {
        sources[offset] = find_row(rows, &row_block, offset, config) / input_divisor * chunk_count * 16;
        sums[offset] = 0.0;
    }
    let mut factors = Array::<f32>::new(8usize);
    let mut values = Array::<f32>::new(8usize);
    let first_chunk = CUBE_POS_Y as usize * chunk_count / CUBE_COUNT_Y as usize;
    let end_chunk = (CUBE_POS_Y as usize + 1) * chunk_count / CUBE_COUNT_Y as usize;
    for step in 4 * first_chunk..4 * end_chunk {
        let octet = 4 * step + UNIT_POS as usize % 4;
        load_weights(weights, weight_row, octet, chunk_count, &mut factors, comptime![config.encoding], platform);
        #[unroll]
        for offset in 0..block_rows {
            load_octet(input, sources[offset] + octet, &mut values, comptime![platform.activation], platform);
            let mut sum = sums[offset];
            #[unroll]
            for index in 0..8usize {
                sum += factors[index] * values[index];
            }
            sums[offset] = sum;
        }
    }
    #[unroll]
    for offset in 0..block_rows {
        let sum = reduce_lanes(sums[offset], &mut scratch, 4usize, Reduction::Sum, platform);
        if UNIT_POS % 4 == 0 && row_block.count > offset && column < output_count {
            let row = find_row(rows, &row_block, offset, config);
            output[output_offset + locate_output(row, output_divisor, output_stride, output_pitch, config) + column] =
                sum;
        }
    }
}
