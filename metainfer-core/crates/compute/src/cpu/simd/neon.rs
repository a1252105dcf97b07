//! [`Simd`] on 64-bit Arm: four registers to a vector, with or without the dot-product extension.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytemuck::must_cast as cast;
use half::f16;

use super::{BaseSimd, LANES, Quads, Simd, each_register};

#[derive(Clone, Copy)]
pub struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("neon") && (!DOT || is_aarch64_feature_detected!("dotprod"))).then_some(Self(()))
    }
}

#[target_feature(enable = "dotprod")]
fn with_dot_products<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Assembly, like the two conversions below, because stable Rust has no intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn signed_dot(mut sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only the named registers.
    unsafe {
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sums, in(vreg) a, in(vreg) b, options(pure, nomem, nostack));
    }
    sums
}

#[inline(always)]
fn widen(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: it touches only the named registers.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}

#[inline(always)]
fn narrow(floats: float32x4_t) -> uint16x4_t {
    let halves;
    // SAFETY: it touches only the named registers.
    unsafe { asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) floats, options(pure, nomem, nostack)) };
    halves
}

/// Evaluates `$body` for each quarter of the vector.
macro_rules! quarters {
    (|$part:ident| $body:expr) => {
        quarters!($part, $body, 0 1 2 3)
    };
    ($part:ident, $body:expr, $($index:literal)+) => {
        [$({ let $part = $index; $body }),+]
    };
}

impl<const DOT: bool> Simd for Neon<DOT> {
    type Floats = [float32x4_t; 4];
    type Sums = [int32x4_t; 4];
    type Bytes = [int8x16_t; 4];
    type Nibbles = [int8x16_t; 4];

    const HAS_32_REGISTERS: bool = false;

    fn to_base(self) -> BaseSimd {
        BaseSimd::Neon(Neon(()))
    }

    #[inline(never)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        if DOT {
            // SAFETY: `self` proves that the CPU has the extension.
            unsafe { with_dot_products(work) }
        } else {
            work()
        }
    }

    each_register!([0, 1, 2, 3]: add = vaddq_f32, sub = vsubq_f32, mul = vmulq_f32, div = vdivq_f32);
    each_register!([0, 1, 2, 3]: max = vmaxq_f32, min = vminq_f32);

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        cast([value; LANES])
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::Floats {
        cast(*values)
    }

    #[inline(always)]
    fn to_array(self, vector: Self::Floats) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn start_sums(self, _: i32) -> Self::Sums {
        cast([0i32; LANES])
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        let values: [uint16x4_t; 4] = cast(*values);
        quarters!(|part| widen(values[part]))
    }

    #[inline(always)]
    fn to_f16(self, vector: Self::Floats) -> [f16; LANES] {
        cast(quarters!(|part| narrow(vector[part])))
    }

    #[inline(always)]
    fn load_bf16(self, pairs: &[u32; LANES], high: bool) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let pairs: [uint32x4_t; 4] = cast(*pairs);
            if high {
                cast(quarters!(|part| vandq_u32(pairs[part], vdupq_n_u32(0xffff_0000))))
            } else {
                cast(quarters!(|part| vshlq_n_u32::<16>(pairs[part])))
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { quarters!(|part| vfmaq_f32(c[part], a[part], b[part])) }
    }

    #[inline(always)]
    fn shift_to_exponent(self, vector: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { cast(quarters!(|part| vshlq_n_u32::<23>(vreinterpretq_u32_f32(vector[part])))) }
    }

    #[inline(always)]
    fn reduce_sum(self, vector: Self::Floats) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { vaddvq_f32(vaddq_f32(vaddq_f32(vector[0], vector[1]), vaddq_f32(vector[2], vector[3]))) }
    }

    #[inline(always)]
    fn reduce_max(self, vector: Self::Floats) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { vmaxvq_f32(vmaxq_f32(vmaxq_f32(vector[0], vector[1]), vmaxq_f32(vector[2], vector[3]))) }
    }

    #[inline(always)]
    fn load_bytes(self, weights: &Quads) -> Self::Bytes {
        cast(*weights)
    }

    #[inline(always)]
    fn dot_bytes(self, sums: Self::Sums, weights: Self::Bytes, input: u32) -> Self::Sums {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let input = vreinterpretq_s8_u32(vdupq_n_u32(input));
            if DOT {
                return quarters!(|part| signed_dot(sums[part], weights[part], input));
            }
            let low = quarters!(|part| vmull_s8(vget_low_s8(weights[part]), vget_low_s8(input)));
            let high = quarters!(|part| vmull_high_s8(weights[part], input));
            quarters!(|part| vpadalq_s16(sums[part], vpaddq_s16(low[part], high[part])))
        }
    }

    #[inline(always)]
    fn finish_bytes(self, sums: Self::Sums, _: i32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { quarters!(|part| vcvtq_f32_s32(sums[part])) }
    }

    #[inline(always)]
    fn load_nibbles(self, weights: &Quads, high: bool) -> Self::Nibbles {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let weights: [uint8x16_t; 4] = cast(*weights);
            if high {
                cast(quarters!(|part| vshrq_n_u8::<4>(weights[part])))
            } else {
                cast(quarters!(|part| vandq_u8(weights[part], vdupq_n_u8(15))))
            }
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, sums: Self::Sums, weights: Self::Nibbles, input: u32) -> Self::Sums {
        self.dot_bytes(sums, weights, input)
    }

    #[inline(always)]
    fn finish_nibbles(self, sums: Self::Sums, correction: i32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { quarters!(|part| vcvtq_f32_s32(vaddq_s32(sums[part], vdupq_n_s32(correction)))) }
    }
}
