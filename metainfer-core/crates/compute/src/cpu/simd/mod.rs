//! Vectors of 16 lanes, independent of the register width. Kernels are written once against [`Simd`].

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "x86_64")]
pub mod avx512;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

use half::f16;

pub const LANES: usize = 16;

/// Four bytes for each lane.
pub type Quads = [u8; 4 * LANES];

/// An instruction set. Holding a value proves that the CPU has it, which makes the methods safe.
///
/// The methods are fast only when inlined into [`Simd::vectorize`], so every function between the
/// two is `#[inline(always)]`.
pub trait Simd: Copy + Send + Sync + 'static {
    /// 16 `f32`.
    type Floats: Copy;
    /// The running integer sums of 16 lanes.
    type Sums: Copy;
    /// Four signed 8-bit weights for each lane.
    type Bytes: Copy;
    /// Four 4-bit weights for each lane.
    type Nibbles: Copy;

    /// Whether 32 vectors fit in the registers, instead of 8.
    const HAS_32_REGISTERS: bool;
    /// [`Simd::dot_bf16`] is one instruction, worth rounding the activations for.
    const DOT_BF16: bool = false;

    fn to_base(self) -> BaseSimd;

    /// Runs `work` compiled for this instruction set.
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T;

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn to_array(self, vector: Self::Floats) -> [f32; LANES];
    fn load_f16(self, values: &[f16; LANES]) -> Self::Floats;
    fn to_f16(self, vector: Self::Floats) -> [f16; LANES];
    /// The low or the high bfloat16 of each word.
    fn load_bf16(self, pairs: &[u32; LANES], high: bool) -> Self::Floats;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// Propagates a NaN in `b`.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Propagates a NaN in `b`.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// Moves each lane's lowest bits into the exponent field.
    fn shift_to_exponent(self, vector: Self::Floats) -> Self::Floats;
    fn reduce_sum(self, vector: Self::Floats) -> f32;
    fn reduce_max(self, vector: Self::Floats) -> f32;

    /// Adds the products of each word's two bfloat16 with the two of `input`.
    #[inline(always)]
    fn dot_bf16(self, sums: Self::Floats, pairs: &[u32; LANES], input: u32) -> Self::Floats {
        let low = self.mul_add(self.load_bf16(pairs, false), self.splat(f32::from_bits(input << 16)), sums);
        self.mul_add(self.load_bf16(pairs, true), self.splat(f32::from_bits(input & 0xffff_0000)), low)
    }

    /// `correction` cancels the offset of unsigned weights. It is added either here or in `finish_*`.
    fn start_sums(self, correction: i32) -> Self::Sums;

    /// Weights in -127..=127.
    fn load_bytes(self, weights: &Quads) -> Self::Bytes;
    /// Adds the products of each lane's four weights with the four signed bytes of `input`.
    fn dot_bytes(self, sums: Self::Sums, weights: Self::Bytes, input: u32) -> Self::Sums;
    /// Like [`Simd::dot_bytes`], but weights may also be -128. Inputs never are.
    #[inline(always)]
    fn dot_any_bytes(self, sums: Self::Sums, weights: Self::Bytes, input: u32) -> Self::Sums {
        self.dot_bytes(sums, weights, input)
    }
    /// The sums as floats. Some instructions take the weights as unsigned, with an offset of 128, and need the
    /// `correction`: -128 times the sum of the inputs.
    fn finish_bytes(self, sums: Self::Sums, correction: i32) -> Self::Floats;

    /// The low or the high nibble of each byte: a weight plus 8.
    fn load_nibbles(self, weights: &Quads, high: bool) -> Self::Nibbles;
    /// As [`Simd::dot_bytes`], at most 8 times before the sums are finished: they may be 16 bits wide.
    fn dot_nibbles(self, sums: Self::Sums, weights: Self::Nibbles, input: u32) -> Self::Sums;
    /// The sums as floats, with the `correction`: -8 times the sum of the inputs.
    fn finish_nibbles(self, sums: Self::Sums, correction: i32) -> Self::Floats;

    /// Up to 16 values, with zeros in the other lanes.
    #[inline(always)]
    fn load_partial(self, values: &[f32]) -> Self::Floats {
        match values.first_chunk() {
            Some(chunk) => self.load(chunk),
            None => self.load(&pad_with_zeros(values)),
        }
    }

    /// Stores the first `out.len()` lanes, at most 16.
    #[inline(always)]
    fn store_partial(self, vector: Self::Floats, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(chunk) => *chunk = self.to_array(vector),
            None => store_leading(&self.to_array(vector), out),
        }
    }
}

/// An instruction set without its dot-product extensions. Kernels that use no dot product are compiled only for these.
#[derive(Clone, Copy)]
pub enum BaseSimd {
    Portable(portable::Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<avx512::Plain>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] in the [`BaseSimd`] `$base`.
macro_rules! with_simd {
    ($base:expr, |$simd:ident| $body:expr) => {
        match $base {
            $crate::cpu::simd::BaseSimd::Portable($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::BaseSimd::Avx2($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::BaseSimd::Avx512($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::BaseSimd::Neon($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

#[cold]
fn pad_with_zeros(values: &[f32]) -> [f32; LANES] {
    let mut lanes = [0.0; LANES];
    lanes[..values.len()].copy_from_slice(values);
    lanes
}

#[cold]
fn store_leading(lanes: &[f32; LANES], out: &mut [f32]) {
    out.copy_from_slice(&lanes[..out.len()]);
}

/// Implements two-operand methods of [`Simd`] for a vector of several registers.
macro_rules! each_register {
    ($registers:tt: $($method:ident = $intrinsic:ident),+) => {$(
        $crate::cpu::simd::each_register!(@one $registers $method $intrinsic);
    )+};
    (@one [$($index:literal),+] $method:ident $intrinsic:ident) => {
        #[inline(always)]
        fn $method(self, a: Self::Floats, b: Self::Floats) -> Self::Floats {
            // SAFETY: `self` proves that the CPU has the instruction.
            unsafe { [$($intrinsic(a[$index], b[$index])),+] }
        }
    };
}
pub(crate) use each_register;
