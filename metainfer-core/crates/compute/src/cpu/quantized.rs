//! The int8 and int4 formats. Activations are quantized to 8 bits with one scale per group, so a group's sum is exact
//! in integers.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::format::{Element, Encode, Format, GROUP_SIZE, Group, Tile, encode_each_group};
use super::int4_quantizer::{QuantizedGroup, quantize_int4_panel};
use super::simd::math::{ROUNDING_MAGIC, abs};
use super::simd::{LANES, Quads, Simd};
use crate::calibration::QuantizationPlan;

/// Words of four 8-bit inputs in a group.
pub const WORDS: usize = GROUP_SIZE / 4;

/// `QUADS` vectors of four bytes per lane, and each lane's scale.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block<const QUADS: usize> {
    quads: [Quads; QUADS],
    scales: [f16; LANES],
}

// SAFETY: both fields are plain data, and the first has an even size, so there is no padding.
unsafe impl<const QUADS: usize> Zeroable for Block<QUADS> {}
// SAFETY: as above.
unsafe impl<const QUADS: usize> Pod for Block<QUADS> {}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Input {
    pub words: [u32; WORDS],
    pub scale: f32,
    /// Cancels what the offset of unsigned weights adds to the sum.
    pub correction: i32,
}

#[inline(always)]
fn load_group<S: Simd>(simd: S, group: &Group) -> [S::Floats; 2] {
    let [first, second]: &[[f32; LANES]; 2] = bytemuck::must_cast_ref(group);
    [simd.load(first), simd.load(second)]
}

#[inline(always)]
fn compute_absmax<S: Simd>(simd: S, [first, second]: [S::Floats; 2]) -> f32 {
    simd.reduce_max(simd.max(abs(simd, first), abs(simd, second)))
}

/// `values / scale` rounded into `-127..=127`, and the sum of the results. A NaN value makes the sum NaN.
#[inline(always)]
fn round_to_int8<S: Simd>(simd: S, values: [S::Floats; 2], scale: f32) -> ([i8; GROUP_SIZE], f32) {
    let inverse = simd.splat(if scale.is_normal() { 1.0 / scale } else { 0.0 });
    let (mut rounded, mut sums) = ([[0.0; LANES]; 2], simd.splat(0.0));
    for (value, rounded) in values.into_iter().zip(&mut rounded) {
        let scaled = simd.min(simd.splat(127.0), simd.max(simd.splat(-127.0), simd.mul(value, inverse)));
        let shifted = simd.add(scaled, simd.splat(ROUNDING_MAGIC));
        *rounded = simd.to_array(shifted);
        sums = simd.add(sums, simd.sub(shifted, simd.splat(ROUNDING_MAGIC)));
    }
    let mut bytes = [0; GROUP_SIZE];
    for (byte, rounded) in bytes.iter_mut().zip(rounded.as_flattened()) {
        *byte = rounded.to_bits() as i8;
    }
    (bytes, simd.reduce_sum(sums))
}

/// Quantizes a group to int8, and returns its scale and values.
#[inline(always)]
fn quantize_weights<S: Simd>(simd: S, weights: &Group) -> (f16, [i8; GROUP_SIZE]) {
    let values = load_group(simd, weights);
    let scale = simd.to_f16(simd.splat(compute_absmax(simd, values) / 127.0));
    (scale[0], round_to_int8(simd, values, simd.to_array(simd.load_f16(&scale))[0]).0)
}

/// The CPU's quantizer for the GPU backend, so that a precision gives the same weights on every device. For each of the
/// `groups` groups of up to 16 `rows`, writes a scale and unsigned quantized values.
#[cfg(feature = "gpu")]
pub fn quantize_rows(
    rows: &[Group],
    groups: usize,
    bits: usize,
    plan: Option<&QuantizationPlan>,
    out: (&mut [f16], &mut [[u8; GROUP_SIZE]]),
) {
    #[inline(always)]
    fn quantize_with<S: Simd>(
        simd: S,
        rows: &[Group],
        groups: usize,
        bits: usize,
        plan: Option<&QuantizationPlan>,
        (scales, qweights): (&mut [f16], &mut [[u8; GROUP_SIZE]]),
    ) {
        if bits == 8 {
            for ((weights, scale), qweights) in rows.iter().zip(scales).zip(qweights) {
                let signed;
                (*scale, signed) = quantize_weights(simd, weights);
                *qweights = signed.map(|value| value as u8 ^ 128);
            }
            return;
        }
        let mut padded = rows.to_vec();
        padded.resize(LANES * groups, [0.0; GROUP_SIZE]);
        quantize_int4_panel(simd, &padded, plan, |group, rounded| {
            for lane in 0..rows.len() / groups {
                scales[lane * groups + group] = rounded.scales[lane];
                qweights[lane * groups + group] = std::array::from_fn(|input| rounded.qweights[input][lane] as u8);
            }
        });
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = super::simd::avx2::Avx2::detect() {
        return simd.vectorize(
            #[inline(always)]
            || quantize_with(simd, rows, groups, bits, plan, out),
        );
    }
    quantize_with(super::Portable, rows, groups, bits, plan, out)
}

/// `offset` is the zero point of the weights when they are read as unsigned.
#[inline(always)]
pub fn quantize_input<S: Simd>(simd: S, activations: &Group, offset: i32) -> Input {
    let values = load_group(simd, activations);
    let scale = compute_absmax(simd, values) / 127.0;
    let (bytes, sum) = round_to_int8(simd, values, scale);
    // A NaN must reach the logits rather than be rounded away.
    Input {
        words: bytemuck::must_cast(bytes),
        scale: scale + sum * 0.0,
        correction: (sum as i32).wrapping_mul(-offset),
    }
}

impl<const QUADS: usize> Block<QUADS> {
    #[inline(always)]
    fn set_bytes(&mut self, lane: usize, bytes: &[u8]) {
        for (quads, quad) in self.quads.iter_mut().zip(bytes.as_chunks::<4>().0) {
            quads.as_chunks_mut().0[lane] = *quad;
        }
    }

    fn byte(&self, lane: usize, index: usize) -> u8 {
        self.quads[index / 4][4 * lane + index % 4]
    }
}

/// Symmetric 8-bit weights.
pub struct Int8;

impl Format for Int8 {
    type Block = Block<WORDS>;
    type Input = Input;

    const IS_INTEGER: bool = true;

    fn decode(block: &Self::Block, lane: usize) -> Group {
        let scale = block.scales[lane].to_f32();
        std::array::from_fn(|index| f32::from(block.byte(lane, index) as i8) * scale)
    }

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, activations: &Group) -> Input {
        quantize_input(simd, activations, 128)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        tile: &mut Tile<S, ROWS, PANELS>,
        blocks: [&Self::Block; PANELS],
        inputs: &[Input; ROWS],
    ) {
        let mut sums = [[simd.start_sums(0); PANELS]; ROWS];
        for row in 0..ROWS {
            sums[row] = [simd.start_sums(inputs[row].correction); PANELS];
        }
        for word in 0..WORDS {
            for panel in 0..PANELS {
                let weights = simd.load_bytes(&blocks[panel].quads[word]);
                for row in 0..ROWS {
                    sums[row][panel] = simd.dot_bytes(sums[row][panel], weights, inputs[row].words[word]);
                }
            }
        }
        for panel in 0..PANELS {
            let scales = simd.load_f16(&blocks[panel].scales);
            for row in 0..ROWS {
                let sums = simd.finish_bytes(sums[row][panel], inputs[row].correction);
                tile[row][panel] =
                    simd.mul_add(sums, simd.mul(scales, simd.splat(inputs[row].scale)), tile[row][panel]);
            }
        }
    }
}

impl Encode for Int8 {
    const MAX_WEIGHT: f32 = 127.0 * <f16 as Element>::MAX;

    #[inline(always)]
    fn encode<S: Simd>(simd: S, rows: &[Group], _: Option<&QuantizationPlan>, panel: &mut [Self::Block]) {
        encode_each_group(
            rows,
            panel,
            #[inline(always)]
            |weights, block, lane| {
                let (scale, qweights) = quantize_weights(simd, weights);
                block.scales[lane] = scale;
                block.set_bytes(lane, bytemuck::must_cast_slice(&qweights));
            },
        );
    }
}

/// 4-bit weights in -8..=7, stored with an offset of 8. Low nibbles hold a group's first half, and high nibbles its
/// second.
pub struct Int4;

impl Format for Int4 {
    type Block = Block<{ WORDS / 2 }>;
    type Input = Input;

    const IS_INTEGER: bool = true;
    const USES_CALIBRATION: bool = true;

    fn decode(block: &Self::Block, lane: usize) -> Group {
        let scale = block.scales[lane].to_f32();
        let nibble = |index| block.byte(lane, index % (GROUP_SIZE / 2)) >> (index / (GROUP_SIZE / 2) * 4) & 15;
        std::array::from_fn(|index| (f32::from(nibble(index)) - 8.0) * scale)
    }

    #[inline(always)]
    fn prepare<S: Simd>(simd: S, activations: &Group) -> Input {
        quantize_input(simd, activations, 8)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        tile: &mut Tile<S, ROWS, PANELS>,
        blocks: [&Self::Block; PANELS],
        inputs: &[Input; ROWS],
    ) {
        let mut sums = [[simd.start_sums(0); PANELS]; ROWS];
        for row in 0..ROWS {
            sums[row] = [simd.start_sums(inputs[row].correction); PANELS];
        }
        for word in 0..WORDS / 2 {
            for panel in 0..PANELS {
                let low = simd.load_nibbles(&blocks[panel].quads[word], false);
                let high = simd.load_nibbles(&blocks[panel].quads[word], true);
                for row in 0..ROWS {
                    let first = simd.dot_nibbles(sums[row][panel], low, inputs[row].words[word]);
                    sums[row][panel] = simd.dot_nibbles(first, high, inputs[row].words[word + WORDS / 2]);
                }
            }
        }
        for panel in 0..PANELS {
            let scales = simd.load_f16(&blocks[panel].scales);
            for row in 0..ROWS {
                let sums = simd.finish_nibbles(sums[row][panel], inputs[row].correction);
                tile[row][panel] =
                    simd.mul_add(sums, simd.mul(scales, simd.splat(inputs[row].scale)), tile[row][panel]);
            }
        }
    }
}

impl Encode for Int4 {
    const MAX_WEIGHT: f32 = 8.0 * <f16 as Element>::MAX;

    #[inline(always)]
    fn encode<S: Simd>(simd: S, rows: &[Group], plan: Option<&QuantizationPlan>, panel: &mut [Self::Block]) {
        quantize_int4_panel(
            simd,
            rows,
            plan,
            #[inline(always)]
            |group, QuantizedGroup { scales, qweights }| {
                panel[group].scales = *scales;
                for (word, quads) in panel[group].quads.iter_mut().enumerate() {
                    let mut words = [0u32; LANES];
                    for byte in 0..4 {
                        let (low, high) = (&qweights[4 * word + byte], &qweights[4 * word + byte + GROUP_SIZE / 2]);
                        for lane in 0..LANES {
                            words[lane] |= (low[lane] | high[lane] << 4) << (8 * byte);
                        }
                    }
                    *quads = bytemuck::must_cast(words);
                }
            },
        );
    }
}
