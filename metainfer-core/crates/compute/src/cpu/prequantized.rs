//! The packed formats of prequantized (GPTQ and AWQ) matrices, which keep their values, scales and zero points.
//! Sums are computed as for int8 and int4, relative to the midpoint, and then corrected for each lane's zero point.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::CpuContext;
use super::format::{Format, GROUP_SIZE, Group, Tile};
use super::matrix::{Matrix, PackedMatrix, SimdMatrix};
use super::quantized::{self, WORDS, quantize_input};
use super::simd::{LANES, Quads, Simd};
use crate::Result;
use crate::source::MatrixSource;
use crate::storage::QuantizationInfo;

/// Packs the prequantized matrix `source`.
pub fn pack<S: Simd>(
    simd: S,
    context: &CpuContext,
    source: &MatrixSource,
    info: QuantizationInfo,
) -> Result<Box<dyn Matrix>> {
    let order = info.column_order;
    Ok(match info.bits {
        4 => Box::new(SimdMatrix { simd, packed: pack_with_bits::<4>(context, source, order)? }),
        _ => Box::new(SimdMatrix { simd, packed: pack_with_bits::<8>(context, source, order)? }),
    })
}

fn pack_with_bits<const BITS: usize>(
    context: &CpuContext,
    source: &MatrixSource,
    column_order: Option<Vec<u32>>,
) -> Result<PackedMatrix<Prequantized<BITS>>> {
    PackedMatrix::pack_with(context, source, column_order, &|rows, blocks| fill_blocks(source, rows, blocks))
}

/// 32 values of `BITS` bits take `BITS` vectors of four bytes per lane.
#[derive(Clone, Copy)]
#[repr(C)]
struct Block<const BITS: usize> {
    /// At 4 bits, low nibbles hold a group's first half and high nibbles its second. At 8 bits, values minus 128.
    quads: [Quads; BITS],
    scales: [f16; LANES],
    /// The midpoint minus the zero point, which is exact in f16.
    shifts: [f16; LANES],
}

// SAFETY: all fields are plain data of an even size, so there is no padding.
unsafe impl<const BITS: usize> Zeroable for Block<BITS> {}
// SAFETY: as above.
unsafe impl<const BITS: usize> Pod for Block<BITS> {}

impl<const BITS: usize> Block<BITS> {
    const MIDPOINT: u8 = 1 << (BITS - 1);

    fn set_lane(&mut self, lane: usize, values: &[u8; GROUP_SIZE], scale: f32, zero_point: u16) {
        for (word, quads) in self.quads.iter_mut().enumerate() {
            quads.as_chunks_mut::<4>().0[lane] = std::array::from_fn(|byte| match (BITS, 4 * word + byte) {
                (4, index) => values[index] | values[index + GROUP_SIZE / 2] << 4,
                (_, index) => values[index].wrapping_sub(Self::MIDPOINT),
            });
        }
        self.scales[lane] = f16::from_f32(scale);
        self.shifts[lane] = f16::from_f32(f32::from(Self::MIDPOINT) - f32::from(zero_point));
    }

    fn get_value(&self, lane: usize, index: usize) -> u8 {
        let byte = self.quads[index / 4 % BITS][4 * lane + index % 4];
        if BITS == 4 { byte >> (index / (GROUP_SIZE / 2) * 4) & 15 } else { byte.wrapping_add(Self::MIDPOINT) }
    }
}

fn fill_blocks<const BITS: usize>(source: &MatrixSource, rows: Range<usize>, blocks: &mut [Block<BITS>]) -> Result<()> {
    let groups = source.inputs / GROUP_SIZE;
    let mut values = vec![[0; GROUP_SIZE]; LANES * groups];
    let (mut scales, mut zero_points) = (vec![0.0; LANES * groups], vec![0; LANES * groups]);
    for (first, panel) in rows.clone().step_by(LANES).zip(blocks.chunks_mut(groups)) {
        let lanes = LANES.min(rows.end - first);
        source.read_quantized(first, values[..lanes * groups].as_flattened_mut(), &mut scales, &mut zero_points);
        for (group, block) in panel.iter_mut().enumerate() {
            for lane in 0..lanes {
                let index = lane * groups + group;
                block.set_lane(lane, &values[index], scales[index], zero_points[index]);
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Input {
    quantized: quantized::Input,
    /// The sum of the quantized activations.
    total: f32,
}

struct Prequantized<const BITS: usize>;

impl<const BITS: usize> Format for Prequantized<BITS> {
    type Block = Block<BITS>;
    type Input = Input;

    const IS_INTEGER: bool = true;

    fn decode(block: &Block<BITS>, lane: usize) -> Group {
        let zero_point = f32::from(Block::<BITS>::MIDPOINT) - block.shifts[lane].to_f32();
        let scale = block.scales[lane].to_f32();
        std::array::from_fn(|index| (f32::from(block.get_value(lane, index)) - zero_point) * scale)
    }

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, activations: &Group) -> Input {
        let midpoint = i32::from(Block::<BITS>::MIDPOINT);
        let quantized = quantize_input(simd, activations, midpoint);
        Input { quantized, total: (quantized.correction / -midpoint) as f32 }
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        tile: &mut Tile<S, ROWS, PANELS>,
        blocks: [&Block<BITS>; PANELS],
        inputs: &[Input; ROWS],
    ) {
        let mut sums = [[simd.start_sums(0); PANELS]; ROWS];
        for row in 0..ROWS {
            sums[row] = [simd.start_sums(inputs[row].quantized.correction); PANELS];
        }
        for word in 0..BITS {
            for panel in 0..PANELS {
                let quads = &blocks[panel].quads[word];
                if const { BITS == 4 } {
                    let (low, high) = (simd.load_nibbles(quads, false), simd.load_nibbles(quads, true));
                    for row in 0..ROWS {
                        let words = &inputs[row].quantized.words;
                        let first = simd.dot_nibbles(sums[row][panel], low, words[word]);
                        sums[row][panel] = simd.dot_nibbles(first, high, words[word + WORDS / 2]);
                    }
                } else {
                    let weights = simd.load_bytes(quads);
                    for row in 0..ROWS {
                        let input = inputs[row].quantized.words[word];
                        sums[row][panel] = simd.dot_any_bytes(sums[row][panel], weights, input);
                    }
                }
            }
        }
        for panel in 0..PANELS {
            let (scales, shifts) = (simd.load_f16(&blocks[panel].scales), simd.load_f16(&blocks[panel].shifts));
            for row in 0..ROWS {
                let Input { quantized, total } = &inputs[row];
                let centered = if const { BITS == 4 } {
                    simd.finish_nibbles(sums[row][panel], quantized.correction)
                } else {
                    simd.finish_bytes(sums[row][panel], quantized.correction)
                };
                // The operands are integers below 2^24, so this is exact.
                let sums = simd.mul_add(shifts, simd.splat(*total), centered);
                tile[row][panel] = simd.mul_add(sums, simd.mul(scales, simd.splat(quantized.scale)), tile[row][panel]);
            }
        }
    }
}
