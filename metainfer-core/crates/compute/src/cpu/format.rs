//! The traits of packed weight formats, and the floating-point formats.
//!
//! A matrix is split into panels of 16 outputs, one per lane, and each panel into blocks of 32 inputs. Inputs are
//! broadcast across the lanes, so there is no horizontal sum, and an output's summation order does not depend on the
//! batch size.

use bytemuck::Pod;
use half::{bf16, f16};

use super::simd::{LANES, Simd};
use crate::calibration::QuantizationPlan;

/// Inputs in a block. Quantized formats have one scale for each such group.
pub const GROUP_SIZE: usize = 32;

/// One group of one row, of weights or of activations.
pub type Group = [f32; GROUP_SIZE];

/// The accumulators of `ROWS` tokens by `PANELS` panels.
pub type Tile<S, const ROWS: usize, const PANELS: usize> = [[<S as Simd>::Floats; PANELS]; ROWS];

pub trait Format: 'static {
    /// 16 outputs by 32 inputs.
    type Block: Pod + Send + Sync;
    /// A group of activations, ready to multiply.
    type Input: Pod + Send + Sync;

    /// Accumulates in integers, which takes twice the registers.
    const IS_INTEGER: bool = false;
    /// Uses dot-product instructions, so that a single accumulator saturates the memory bandwidth.
    const USES_DOT_PRODUCT: bool = Self::IS_INTEGER;
    /// Quantization follows a [`QuantizationPlan`], so the weights alone do not determine the packed bytes.
    const USES_CALIBRATION: bool = false;

    fn decode(block: &Self::Block, lane: usize) -> Group;

    fn prepare<S: Simd>(simd: S, activations: &Group) -> Self::Input;

    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        tile: &mut Tile<S, ROWS, PANELS>,
        blocks: [&Self::Block; PANELS],
        inputs: &[Self::Input; ROWS],
    );
}

/// A format that floating-point weights can be encoded in.
pub trait Encode: Format {
    /// The maximum magnitude of a weight.
    const MAX_WEIGHT: f32;

    /// Fills `panel` from 16 rows in row-major order.
    fn encode<S: Simd>(simd: S, rows: &[Group], plan: Option<&QuantizationPlan>, panel: &mut [Self::Block]);
}

/// For formats that encode each group of each row independently.
#[inline(always)]
pub fn encode_each_group<Block>(rows: &[Group], panel: &mut [Block], encode: impl Fn(&Group, &mut Block, usize)) {
    let groups = panel.len();
    for (group, block) in panel.iter_mut().enumerate() {
        for lane in 0..LANES {
            encode(&rows[lane * groups + group], block, lane);
        }
    }
}

/// Adds one input's contribution: `weights` times element `index` of each row.
#[inline(always)]
fn add_products<S: Simd, const ROWS: usize, const PANELS: usize>(
    simd: S,
    tile: &mut Tile<S, ROWS, PANELS>,
    weights: [S::Floats; PANELS],
    inputs: &[Group; ROWS],
    index: usize,
) {
    for row in 0..ROWS {
        let input = simd.splat(inputs[row][index]);
        for panel in 0..PANELS {
            tile[row][panel] = simd.mul_add(weights[panel], input, tile[row][panel]);
        }
    }
}

/// A floating-point storage type of weights or of the KV cache.
pub trait Element: Pod + Send + Sync {
    const MAX: f32;

    fn load<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Floats;
    /// Rounds, and saturates at [`Self::MAX`].
    fn narrow<S: Simd>(simd: S, vector: S::Floats) -> [Self; LANES];
    fn widen(self) -> f32;
}

impl Element for f32 {
    const MAX: f32 = f32::MAX;

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[f32; LANES]) -> S::Floats {
        simd.load(values)
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, vector: S::Floats) -> [f32; LANES] {
        simd.to_array(vector)
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Element for f16 {
    const MAX: f32 = f16::MAX.to_f32_const();

    #[inline(always)]
    fn load<S: Simd>(simd: S, values: &[f16; LANES]) -> S::Floats {
        simd.load_f16(values)
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, vector: S::Floats) -> [f16; LANES] {
        let limit = <Self as Element>::MAX;
        simd.to_f16(simd.min(simd.splat(limit), simd.max(simd.splat(-limit), vector)))
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

/// f32 or f16 weights, in `[input, output]` order within a block.
pub struct Floats<T>(T);

impl<T: Element> Format for Floats<T> {
    type Block = [[T; LANES]; GROUP_SIZE];
    type Input = Group;

    fn decode(block: &Self::Block, lane: usize) -> Group {
        std::array::from_fn(|index| block[index][lane].widen())
    }

    #[inline(always)]
    fn prepare<S: Simd>(_: S, activations: &Group) -> Group {
        *activations
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        tile: &mut Tile<S, ROWS, PANELS>,
        blocks: [&Self::Block; PANELS],
        inputs: &[Group; ROWS],
    ) {
        for index in 0..GROUP_SIZE {
            let mut weights = [simd.splat(0.0); PANELS];
            for panel in 0..PANELS {
                weights[panel] = T::load(simd, &blocks[panel][index]);
            }
            add_products(simd, tile, weights, inputs, index);
        }
    }
}

impl<T: Element> Encode for Floats<T> {
    const MAX_WEIGHT: f32 = T::MAX;

    #[inline(always)]
    fn encode<S: Simd>(simd: S, rows: &[Group], _: Option<&QuantizationPlan>, panel: &mut [Self::Block]) {
        encode_each_group(
            rows,
            panel,
            #[inline(always)]
            |weights, block, lane| {
                for (weights, inputs) in weights.as_chunks().0.iter().zip(block.chunks_mut(LANES)) {
                    for (weight, lanes) in T::narrow(simd, simd.load(weights)).into_iter().zip(inputs) {
                        lanes[lane] = weight;
                    }
                }
            },
        );
    }
}

/// Two adjacent inputs per word, widened by a shift or a mask.
type Bf16Block = [[u32; LANES]; GROUP_SIZE / 2];

#[inline(always)]
fn bf16_pairs(values: &Group) -> [u32; GROUP_SIZE / 2] {
    // Rounds to nearest, ties to even, with no branch to stop it being vectorized.
    let rounded = values.map(|value| (value.to_bits().wrapping_add(0x7fff + (value.to_bits() >> 16 & 1)) >> 16) as u16);
    bytemuck::must_cast(rounded)
}

/// bfloat16 weights times f32 activations.
pub struct Bf16;

impl Format for Bf16 {
    type Block = Bf16Block;
    type Input = Group;

    fn decode(block: &Bf16Block, lane: usize) -> Group {
        std::array::from_fn(|index| f32::from_bits(block[index / 2][lane] >> (index % 2 * 16) << 16))
    }

    #[inline(always)]
    fn prepare<S: Simd>(_: S, activations: &Group) -> Group {
        *activations
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        tile: &mut Tile<S, ROWS, PANELS>,
        blocks: [&Bf16Block; PANELS],
        inputs: &[Group; ROWS],
    ) {
        for pair in 0..GROUP_SIZE / 2 {
            let (mut low, mut high) = ([simd.splat(0.0); PANELS], [simd.splat(0.0); PANELS]);
            for panel in 0..PANELS {
                low[panel] = simd.load_bf16(&blocks[panel][pair], false);
            }
            add_products(simd, tile, low, inputs, 2 * pair);
            for panel in 0..PANELS {
                high[panel] = simd.load_bf16(&blocks[panel][pair], true);
            }
            add_products(simd, tile, high, inputs, 2 * pair + 1);
        }
    }
}

impl Encode for Bf16 {
    const MAX_WEIGHT: f32 = bf16::MAX.to_f32_const();

    #[inline(always)]
    fn encode<S: Simd>(_: S, rows: &[Group], _: Option<&QuantizationPlan>, panel: &mut [Bf16Block]) {
        encode_each_group(
            rows,
            panel,
            #[inline(always)]
            |weights, block, lane| {
                for (pair, lanes) in bf16_pairs(weights).into_iter().zip(block) {
                    lanes[lane] = pair;
                }
            },
        );
    }
}

/// The same weights times activations rounded to bfloat16, for CPUs that multiply those directly.
pub struct Bf16Dot;

impl Format for Bf16Dot {
    type Block = Bf16Block;
    type Input = [u32; GROUP_SIZE / 2];

    const USES_DOT_PRODUCT: bool = true;

    fn decode(block: &Bf16Block, lane: usize) -> Group {
        Bf16::decode(block, lane)
    }

    #[inline(always)]
    fn prepare<S: Simd>(_: S, activations: &Group) -> Self::Input {
        bf16_pairs(activations)
    }

    #[inline(always)]
    fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        simd: S,
        tile: &mut Tile<S, ROWS, PANELS>,
        blocks: [&Bf16Block; PANELS],
        inputs: &[Self::Input; ROWS],
    ) {
        for pair in 0..GROUP_SIZE / 2 {
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    tile[row][panel] = simd.dot_bf16(tile[row][panel], &blocks[panel][pair], inputs[row][pair]);
                }
            }
        }
    }
}

impl Encode for Bf16Dot {
    const MAX_WEIGHT: f32 = Bf16::MAX_WEIGHT;

    #[inline(always)]
    fn encode<S: Simd>(simd: S, rows: &[Group], plan: Option<&QuantizationPlan>, panel: &mut [Bf16Block]) {
        Bf16::encode(simd, rows, plan, panel);
    }
}
