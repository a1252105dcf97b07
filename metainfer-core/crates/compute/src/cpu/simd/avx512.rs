//! [`Simd`] on AVX-512, with or without its dot-product extensions.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use bytemuck::must_cast as cast;
use half::f16;

use super::{BaseSimd, LANES, Quads, Simd};

/// The available dot-product extensions.
pub trait Extensions: Copy + Send + Sync + 'static {
    const VNNI: bool;
    const BF16: bool;

    fn is_supported() -> bool;

    /// # Safety
    /// The CPU has AVX-512 and these extensions.
    unsafe fn vectorize<T>(work: impl FnOnce() -> T) -> T;

    /// # Safety
    /// The CPU has AVX-512 and these extensions, VNNI among them.
    #[inline(always)]
    unsafe fn dot_unsigned_signed(sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
        // SAFETY: guaranteed by the caller.
        unsafe { _mm512_dpbusd_epi32(sums, unsigned, signed) }
    }

    /// # Safety
    /// The CPU has AVX-512 and these extensions, BF16 among them.
    #[inline(always)]
    unsafe fn dot_bf16(sums: __m512, a: __m512i, b: __m512i) -> __m512 {
        use std::mem::transmute;
        // SAFETY: guaranteed by the caller, and any bit pattern is a valid bfloat16.
        unsafe { _mm512_dpbf16_ps(sums, transmute::<__m512i, __m512bh>(a), transmute::<__m512i, __m512bh>(b)) }
    }
}

macro_rules! extensions {
    ($name:ident, vnni: $vnni:literal, bf16: $bf16:literal, [$($feature:tt),*]) => {
        #[derive(Clone, Copy)]
        pub struct $name;

        impl Extensions for $name {
            const VNNI: bool = $vnni;
            const BF16: bool = $bf16;

            fn is_supported() -> bool {
                true $(&& is_x86_feature_detected!($feature))*
            }

            #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl" $(, enable = $feature)*)]
            unsafe fn vectorize<T>(work: impl FnOnce() -> T) -> T {
                work()
            }
        }
    };
}

extensions!(Plain, vnni: false, bf16: false, []);
extensions!(Vnni, vnni: true, bf16: false, ["avx512vnni"]);
extensions!(VnniBf16, vnni: true, bf16: true, ["avx512vnni", "avx512bf16"]);

#[derive(Clone, Copy)]
pub struct Avx512<E>(PhantomData<E>);

impl<E: Extensions> Avx512<E> {
    pub fn detect() -> Option<Self> {
        let base = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl");
        (base && E::is_supported()).then_some(Self(PhantomData))
    }
}

macro_rules! one_register {
    ($($method:ident = $intrinsic:ident),+) => {$(
        #[inline(always)]
        fn $method(self, a: __m512, b: __m512) -> __m512 {
            // SAFETY: `self` proves that the CPU has the instruction.
            unsafe { $intrinsic(a, b) }
        }
    )+};
}

impl<E: Extensions> Simd for Avx512<E> {
    type Floats = __m512;
    type Sums = __m512i;
    /// With VNNI, the weights plus 128. Otherwise their magnitudes and a sign mask.
    type Bytes = (__m512i, __mmask64);
    type Nibbles = __m512i;

    const HAS_32_REGISTERS: bool = true;
    const DOT_BF16: bool = E::BF16;

    fn to_base(self) -> BaseSimd {
        BaseSimd::Avx512(Avx512(PhantomData))
    }

    #[inline(always)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { E::vectorize(work) }
    }

    one_register!(add = _mm512_add_ps, sub = _mm512_sub_ps, mul = _mm512_mul_ps, div = _mm512_div_ps);
    one_register!(max = _mm512_max_ps, min = _mm512_min_ps);

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_set1_ps(value) }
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
    fn start_sums(self, correction: i32) -> Self::Sums {
        cast([if E::VNNI { correction } else { 0 }; LANES])
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_cvtph_ps(cast(*values)) }
    }

    #[inline(always)]
    fn to_f16(self, vector: Self::Floats) -> [f16; LANES] {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector)) }
    }

    #[inline(always)]
    fn load_bf16(self, pairs: &[u32; LANES], high: bool) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let pairs = cast(*pairs);
            _mm512_castsi512_ps(if high {
                _mm512_and_si512(pairs, _mm512_set1_epi32(-0x10000))
            } else {
                _mm512_slli_epi32::<16>(pairs)
            })
        }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn shift_to_exponent(self, vector: Self::Floats) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(vector))) }
    }

    #[inline(always)]
    fn reduce_sum(self, vector: Self::Floats) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_reduce_add_ps(vector) }
    }

    #[inline(always)]
    fn reduce_max(self, vector: Self::Floats) -> f32 {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_reduce_max_ps(vector) }
    }

    #[inline(always)]
    fn dot_bf16(self, sums: Self::Floats, pairs: &[u32; LANES], input: u32) -> Self::Floats {
        assert!(E::BF16);
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { E::dot_bf16(sums, cast(*pairs), _mm512_set1_epi32(input as i32)) }
    }

    #[inline(always)]
    fn load_bytes(self, weights: &Quads) -> Self::Bytes {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let weights = cast(*weights);
            if E::VNNI {
                (_mm512_xor_si512(weights, _mm512_set1_epi8(i8::MIN)), 0)
            } else {
                (_mm512_abs_epi8(weights), _mm512_movepi8_mask(weights))
            }
        }
    }

    #[inline(always)]
    fn dot_bytes(self, sums: Self::Sums, (weights, negative): Self::Bytes, input: u32) -> Self::Sums {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let input = _mm512_set1_epi32(input as i32);
            if E::VNNI {
                return E::dot_unsigned_signed(sums, weights, input);
            }
            // Moving the signs to the input keeps each pair of products within 16 bits.
            let input = _mm512_mask_sub_epi8(input, negative, _mm512_setzero_si512(), input);
            _mm512_add_epi32(sums, _mm512_madd_epi16(_mm512_maddubs_epi16(weights, input), _mm512_set1_epi16(1)))
        }
    }

    #[inline(always)]
    fn finish_bytes(self, sums: Self::Sums, _: i32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { _mm512_cvtepi32_ps(sums) }
    }

    #[inline(always)]
    fn load_nibbles(self, weights: &Quads, high: bool) -> Self::Nibbles {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let weights = cast(*weights);
            _mm512_and_si512(if high { _mm512_srli_epi16::<4>(weights) } else { weights }, _mm512_set1_epi8(15))
        }
    }

    #[inline(always)]
    fn dot_nibbles(self, sums: Self::Sums, weights: Self::Nibbles, input: u32) -> Self::Sums {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            let input = _mm512_set1_epi32(input as i32);
            if E::VNNI {
                E::dot_unsigned_signed(sums, weights, input)
            } else {
                _mm512_add_epi16(sums, _mm512_maddubs_epi16(weights, input))
            }
        }
    }

    #[inline(always)]
    fn finish_nibbles(self, sums: Self::Sums, correction: i32) -> Self::Floats {
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe {
            if E::VNNI {
                return _mm512_cvtepi32_ps(sums);
            }
            let sums = _mm512_madd_epi16(sums, _mm512_set1_epi16(1));
            _mm512_cvtepi32_ps(_mm512_add_epi32(sums, _mm512_set1_epi32(correction)))
        }
    }
}
