//! [`Simd`] on AVX2: two registers to a vector.

use std::arch::x86_64::*;

use bytemuck::must_cast as cast;
use half::f16;

use super::{BaseSimd, LANES, Quads, Simd, each_register};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    work()
}

/// Evaluates `$body` for each half of the vector.
macro_rules! halves {
    (|$half:ident| $body:expr) => {
        halves!($half, $body, 0 1)
    };
    ($half:ident, $body:expr, $($index:literal)+) => {
        [$({ let $half = $index; $body }),+]
    };
}

impl Simd for Avx2 {
    type Floats = [__m256; 2];
    type Sums = [__m256i; 2];
    type Bytes = [__m256i; 2];
    type Nibbles = [__m256i; 2];

    const HAS_32_REGISTERS: bool = false;

    fn to_base(self) -> BaseSimd {
        BaseSimd::Avx2(self)
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { with_avx2(work) }
    }

    each_register!([0, 1]: add = _mm256_add_ps, sub = _mm256_sub_ps, mul = _mm256_mul_ps, div = _mm256_div_ps);
    each_register!([0, 1]: max = _mm256_max_ps, min = _mm256_min_ps);

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { [_mm256_set1_ps(value); 2] }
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
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let values: [__m128i; 2] = cast(*values);
            halves!(|half| _mm256_cvtph_ps(values[half]))
        }
    }

    #[inline(always)]
    fn to_f16(self, vector: Self::Floats) -> [f16; LANES] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { cast(halves!(|half| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector[half]))) }
    }

    #[inline(always)]
    fn load_bf16(self, pairs: &[u32; LANES], high: bool) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let pairs: [__m256i; 2] = cast(*pairs);
            if high {
                cast(halves!(|half| _mm256_and_si256(pairs[half], _mm256_set1_epi32(-0x10000))))
            } else {
                cast(halves!(|half| _mm256_slli_epi32::<16>(pairs[half])))
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { halves!(|half| _mm256_fmadd_ps(a[half], b[half], c[half])) }
    }

    #[inline(always)]
    fn shift_to_exponent(self, vector: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { cast(halves!(|half| _mm256_slli_epi32::<23>(_mm256_castps_si256(vector[half])))) }
    }

    #[inline(always)]
    fn reduce_sum(self, vector: Self::Floats) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let [low, high]: [__m128; 2] = cast(_mm256_add_ps(vector[0], vector[1]));
            let [a, b, c, d]: [f32; 4] = cast(_mm_add_ps(low, high));
            (a + c) + (b + d)
        }
    }

    #[inline(always)]
    fn reduce_max(self, vector: Self::Floats) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let [low, high]: [__m128; 2] = cast(_mm256_max_ps(vector[0], vector[1]));
            let four = _mm_max_ps(low, high);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn load_bytes(self, weights: &Quads) -> Self::Bytes {
        cast(*weights)
    }

    #[inline(always)]
    fn dot_bytes(self, sums: Self::Sums, weights: Self::Bytes, input: u32) -> Self::Sums {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let input = _mm256_set1_epi32(input as i32);
            // Moving the signs to the weights keeps each pair of products within 16 bits.
            let magnitudes = _mm256_abs_epi8(input);
            let pairs = halves!(|half| _mm256_maddubs_epi16(magnitudes, _mm256_sign_epi8(weights[half], input)));
            halves!(|half| _mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs[half], _mm256_set1_epi16(1))))
        }
    }

    #[inline(always)]
    fn dot_any_bytes(self, sums: Self::Sums, weights: Self::Bytes, input: u32) -> Self::Sums {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            // -128 cannot be negated, so here the signs move to the input.
            let input = _mm256_set1_epi32(input as i32);
            let signed = halves!(|half| _mm256_sign_epi8(input, weights[half]));
            let pairs = halves!(|half| _mm256_maddubs_epi16(_mm256_abs_epi8(weights[half]), signed[half]));
            halves!(|half| _mm256_add_epi32(sums[half], _mm256_madd_epi16(pairs[half], _mm256_set1_epi16(1))))
        }
    }

    #[inline(always)]
    fn finish_bytes(self, sums: Self::Sums, _: i32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { halves!(|half| _mm256_cvtepi32_ps(sums[half])) }
    }

    #[inline(always)]
    fn load_nibbles(self, weights: &Quads, high: bool) -> Self::Nibbles {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let mut weights: [__m256i; 2] = cast(*weights);
            if high {
                weights = halves!(|half| _mm256_srli_epi16::<4>(weights[half]));
            }
            halves!(|half| _mm256_and_si256(weights[half], _mm256_set1_epi8(15)))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, sums: Self::Sums, weights: Self::Nibbles, input: u32) -> Self::Sums {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let input = _mm256_set1_epi32(input as i32);
            halves!(|half| _mm256_add_epi16(sums[half], _mm256_maddubs_epi16(weights[half], input)))
        }
    }

    #[inline(always)]
    fn finish_nibbles(self, sums: Self::Sums, correction: i32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let sums = halves!(|half| _mm256_madd_epi16(sums[half], _mm256_set1_epi16(1)));
            halves!(|half| _mm256_cvtepi32_ps(_mm256_add_epi32(sums[half], _mm256_set1_epi32(correction))))
        }
    }
}
