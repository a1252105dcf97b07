//! Helpers that work on every platform: conversions, reductions and activation functions.

use cubecl::prelude::*;

use super::{Element, F32x2, F32x4, Platform, U32x2, U32x4, intrinsics};
use crate::{Activation, NormKind};

/// Below any real value, and still finite, since some drivers assume that infinities never occur.
pub const LOWEST: f32 = -3.0e38;
const F16_MAX: f32 = 65504.0;
const F16_MIN_STEP: f32 = 1.0 / (1 << 24) as f32;
/// The difference between the exponent biases of f32 and f16, as f32 bits.
const F16_EXPONENT_OFFSET: u32 = (127 - 15) << 23;

/// The formula of a norm. Its weights are in the constants buffer.
#[derive(Clone, Copy, Debug)]
pub struct NormConfig {
    pub kind: NormKind,
    pub epsilon: f32,
    pub has_bias: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    Sum,
    Max,
}

/// With programmatic dependent launch a kernel starts before its predecessor ends. Before this call it may read only
/// weights and the step buffer. Every unit must call it, since the next kernel relies on this one's wait.
#[cube]
pub fn wait_for_inputs(#[comptime] platform: Platform) {
    if comptime![platform.is_cuda] {
        intrinsics::wait_for_previous_kernel();
    }
}

#[cube]
pub fn load_index(words: &Array<u32>, index: usize) -> usize {
    words[index] as usize
}

#[cube]
pub fn create_pair(low: f32, high: f32) -> F32x2 {
    let mut pair = F32x2::empty();
    pair[0] = low;
    pair[1] = high;
    pair
}

#[cube]
pub fn create_words(first: u32, second: u32, third: u32, fourth: u32) -> U32x4 {
    let mut words = U32x4::empty();
    words[0] = first;
    words[1] = second;
    words[2] = third;
    words[3] = fourth;
    words
}

/// Clamps to the range of f16, and keeps NaN so that the sampler reports it.
#[cube]
fn saturate(value: f32) -> f32 {
    select(f32::abs(value) > F16_MAX, select(value < 0.0, comptime![-F16_MAX], F16_MAX), value)
}

/// Rounds to the nearest finite f16 with integer operations, since WGSL cannot reinterpret an f16 as bits.
#[cube]
fn encode_f16(value: f32) -> u32 {
    let magnitude = f32::min(f32::abs(value), F16_MAX);
    let bits = u32::reinterpret(magnitude);
    let normal = (bits - F16_EXPONENT_OFFSET + 0xfffu32 + ((bits >> 13) & 1u32)) >> 13;
    let subnormal = (magnitude / F16_MIN_STEP + 0.5) as u32;
    select(bits > F16_EXPONENT_OFFSET + 0x007f_ffffu32, normal, subnormal)
        | ((u32::reinterpret(value) >> 16) & 0x8000u32)
}

/// Converts the low half of `bits`, a finite f16.
#[cube]
fn decode_f16(bits: u32) -> f32 {
    let field = bits & 0x7fffu32;
    let normal = f32::reinterpret((field << 13) + F16_EXPONENT_OFFSET);
    let magnitude = select(field < 0x400u32, field as f32 * F16_MIN_STEP, normal);
    select(bits & 0x8000u32 == 0, magnitude, -magnitude)
}

/// Only CUDA packs bf16.
#[cube]
pub fn pack_pair(low: f32, high: f32, #[comptime] element: Element, #[comptime] platform: Platform) -> u32 {
    if comptime![element == Element::Bf16] {
        intrinsics::pack_halves(low, high, element)
    } else if comptime![platform.is_cuda] {
        intrinsics::pack_halves(saturate(low), saturate(high), element)
    } else {
        encode_f16(low) | (encode_f16(high) << 16)
    }
}

#[cube]
pub fn unpack_pair(word: u32, #[comptime] element: Element, #[comptime] platform: Platform) -> F32x2 {
    if comptime![element == Element::Bf16] {
        create_pair(f32::reinterpret(word << 16), f32::reinterpret(word & 0xffff_0000u32))
    } else if comptime![platform.is_cuda] {
        create_pair(intrinsics::unpack_f16(word), intrinsics::unpack_f16(word >> 16))
    } else {
        create_pair(decode_f16(word), decode_f16(word >> 16))
    }
}

/// Like `unpack_pair`, for sums that cuBLAS rounded: those overflow to infinity in f16.
#[cube]
pub fn unpack_saturated(word: u32, #[comptime] platform: Platform) -> F32x2 {
    let pair = unpack_pair(word, comptime![platform.activation], platform);
    if comptime![platform.activation == Element::F16] {
        create_pair(saturate(pair[0]), saturate(pair[1]))
    } else {
        pair
    }
}

#[cube]
pub fn load_element(
    buffer: &Array<u32>,
    index: usize,
    #[comptime] element: Element,
    #[comptime] platform: Platform,
) -> f32 {
    if comptime![element == Element::F32] {
        f32::reinterpret(buffer[index])
    } else {
        let pair = unpack_pair(buffer[index / 2], element, platform);
        select(index % 2 == 0, pair[0], pair[1])
    }
}

/// Stores elements `index` and, if `has_high`, `index + 1`. With a 16-bit type, `index` is even and both are stored.
#[cube]
pub fn store_pair(
    buffer: &mut Array<u32>,
    index: usize,
    low: f32,
    high: f32,
    has_high: bool,
    #[comptime] element: Element,
    #[comptime] platform: Platform,
) {
    if comptime![element == Element::F32] {
        buffer[index] = u32::reinterpret(low);
        if has_high {
            buffer[index + 1] = u32::reinterpret(high);
        }
    } else {
        buffer[index / 2] = pack_pair(low, select(has_high, high, 0.0), element, platform);
    }
}

/// Stores activations `4 * index ..+ 4`.
#[cube]
pub fn store_quad(buffer: &mut Array<U32x2>, index: usize, values: F32x4, #[comptime] platform: Platform) {
    let element = comptime![platform.activation];
    if comptime![element == Element::F32] {
        buffer[2 * index] = U32x2::reinterpret(create_pair(values[0], values[1]));
        buffer[2 * index + 1] = U32x2::reinterpret(create_pair(values[2], values[3]));
    } else {
        let mut words = U32x2::empty();
        words[0] = pack_pair(values[0], values[1], element, platform);
        words[1] = pack_pair(values[2], values[3], element, platform);
        buffer[index] = words;
    }
}

/// Loads elements `8 * index ..+ 8` into `values`.
#[cube]
pub fn load_octet(
    buffer: &Array<U32x4>,
    index: usize,
    values: &mut Array<f32>,
    #[comptime] element: Element,
    #[comptime] platform: Platform,
) {
    if comptime![element == Element::F32] {
        let first = buffer[2 * index];
        let second = buffer[2 * index + 1];
        #[unroll]
        for lane in 0..4usize {
            values[lane] = f32::reinterpret(first[lane]);
            values[comptime![lane + 4]] = f32::reinterpret(second[lane]);
        }
    } else {
        let words = buffer[index];
        #[unroll]
        for lane in 0..4usize {
            let pair = unpack_pair(words[lane], element, platform);
            values[comptime![2 * lane]] = pair[0];
            values[comptime![2 * lane + 1]] = pair[1];
        }
    }
}

/// The sum of the `partial_count` splits of a product, which are `stride` apart.
#[cube]
pub fn sum_partials(partials: &Array<f32>, index: usize, stride: usize, #[comptime] partial_count: usize) -> f32 {
    let mut sum = partials[index];
    #[unroll]
    for split in 1..partial_count {
        sum += partials[index + split * stride];
    }
    sum
}

#[cube]
fn combine(left: f32, right: f32, #[comptime] reduction: Reduction) -> f32 {
    if comptime![reduction == Reduction::Sum] { left + right } else { f32::max(left, right) }
}

/// Reduces over each aligned run of `lane_count` units, a power of two up to 32. All units of the cube must call it,
/// and `scratch` has one element for each.
#[cube]
pub fn reduce_lanes(
    value: f32,
    scratch: &mut SharedMemory<f32>,
    #[comptime] lane_count: usize,
    #[comptime] reduction: Reduction,
    #[comptime] platform: Platform,
) -> f32 {
    let mut result = value;
    if comptime![platform.is_cuda] {
        #[unroll]
        for level in 0..comptime![lane_count.ilog2()] {
            result = combine(result, plane_shuffle_xor(result, comptime![1u32 << level]), reduction);
        }
    } else {
        let first = UNIT_POS as usize / lane_count * lane_count;
        scratch[UNIT_POS as usize] = value;
        sync_cube();
        result = scratch[first];
        for lane in 1..lane_count {
            result = combine(result, scratch[first + lane], reduction);
        }
        sync_cube();
    }
    result
}

/// Reduces over the cube, whose size is a multiple of 32.
#[cube]
pub fn reduce_cube(
    value: f32,
    scratch: &mut SharedMemory<f32>,
    #[comptime] reduction: Reduction,
    #[comptime] platform: Platform,
) -> f32 {
    let unit = UNIT_POS as usize;
    if comptime![platform.is_cuda] {
        let warp_result = reduce_lanes(value, scratch, 32usize, reduction, platform);
        if unit % 32 == 0 {
            scratch[unit / 32] = warp_result;
        }
        sync_cube();
        let identity = comptime![if reduction == Reduction::Sum { 0.0f32 } else { f32::MIN }];
        let other = select(unit % 32 < CUBE_DIM as usize / 32, scratch[unit % 32], identity);
        sync_cube();
        reduce_lanes(other, scratch, 32usize, reduction, platform)
    } else {
        // A tree in a loop, since a shader compiler's time grows quickly with the number of barriers.
        scratch[unit] = value;
        let mut count = CUBE_DIM as usize;
        loop {
            sync_cube();
            let half = (count + 1) / 2;
            if unit + half < count {
                scratch[unit] = combine(scratch[unit], scratch[unit + half], reduction);
            }
            if count == 1 {
                break;
            }
            count = half;
        }
        let result = scratch[0];
        sync_cube();
        result
    }
}

/// The mean and the inverse deviation of `count` values, of which each lane of a warp has summed some.
#[cube]
pub fn compute_moments(
    sum: f32,
    square_sum: f32,
    count: usize,
    is_centered: bool,
    epsilon: f32,
    scratch: &mut SharedMemory<f32>,
    #[comptime] platform: Platform,
) -> F32x2 {
    let total = reduce_lanes(sum, scratch, 32usize, Reduction::Sum, platform);
    let mean = select(is_centered, total / count as f32, 0.0);
    let mean_square = reduce_lanes(square_sum, scratch, 32usize, Reduction::Sum, platform) / count as f32;
    create_pair(mean, f32::inverse_sqrt(f32::abs(mean_square - mean * mean) + epsilon))
}

#[cube]
pub fn exp2(exponent: f32, #[comptime] platform: Platform) -> f32 {
    if comptime![platform.is_cuda] {
        intrinsics::exp2_approximate(exponent)
    } else {
        f32::exp(f32::max(exponent, -200.0) * comptime![std::f32::consts::LN_2])
    }
}

#[cube]
pub fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + f32::exp(f32::min(-value, 80.0)))
}

/// `cap * tanh(value / cap)`. Some drivers' own `tanh` overflows, and CUDA's fast one has 11 bits.
#[cube]
pub fn apply_soft_cap(value: f32, cap: f32) -> f32 {
    cap * (2.0 * sigmoid(2.0 * value / cap) - 1.0)
}

#[cube]
pub fn apply_activation(x: f32, #[comptime] activation: Activation) -> f32 {
    match activation {
        Activation::Silu => x * sigmoid(x),
        Activation::Sigmoid => sigmoid(x),
        Activation::QuickGelu => x * sigmoid(1.702 * x),
        Activation::Gelu => 0.5 * x * (1.0 + <f32 as Erf>::erf(x * comptime![std::f32::consts::FRAC_1_SQRT_2])),
        // (1 + tanh u) / 2 is the sigmoid of 2u.
        Activation::GeluTanh => {
            x * sigmoid(comptime![2.0 * std::f32::consts::FRAC_2_PI.sqrt()] * (x + 0.044715 * x * x * x))
        }
        Activation::Relu => f32::max(x, 0.0),
        Activation::ReluSquared => f32::max(x, 0.0) * x,
    }
}
