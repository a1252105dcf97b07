//! [`Simd`] as arrays, for CPUs with none of the other instruction sets.

use std::array::from_fn;

use half::f16;

use super::{BaseSimd, LANES, Quads, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; LANES];

macro_rules! each_lane {
    ($($method:ident = $operation:expr),+) => {$(
        #[inline(always)]
        fn $method(self, a: Floats, b: Floats) -> Floats {
            let operation: fn(f32, f32) -> f32 = $operation;
            from_fn(|lane| operation(a[lane], b[lane]))
        }
    )+};
}

impl Simd for Portable {
    type Floats = Floats;
    type Sums = [i32; LANES];
    type Bytes = Quads;
    type Nibbles = Quads;

    const HAS_32_REGISTERS: bool = false;

    fn to_base(self) -> BaseSimd {
        BaseSimd::Portable(self)
    }

    #[inline(never)]
    fn vectorize<T>(self, work: impl FnOnce() -> T) -> T {
        work()
    }

    each_lane!(
        add = |a, b| a + b,
        sub = |a, b| a - b,
        mul = |a, b| a * b,
        div = |a, b| a / b,
        max = |a, b| if a > b { a } else { b },
        min = |a, b| if a < b { a } else { b }
    );

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &Floats) -> Floats {
        *values
    }

    #[inline(always)]
    fn to_array(self, vector: Floats) -> Floats {
        vector
    }

    fn load_f16(self, values: &[f16; LANES]) -> Floats {
        values.map(f16::to_f32)
    }

    fn to_f16(self, vector: Floats) -> [f16; LANES] {
        vector.map(f16::from_f32)
    }

    fn load_bf16(self, pairs: &[u32; LANES], high: bool) -> Floats {
        pairs.map(|pair| f32::from_bits(if high { pair & 0xffff_0000 } else { pair << 16 }))
    }

    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        self.add(self.mul(a, b), c)
    }

    fn shift_to_exponent(self, vector: Floats) -> Floats {
        vector.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }

    fn reduce_sum(self, vector: Floats) -> f32 {
        vector.iter().sum()
    }

    fn reduce_max(self, vector: Floats) -> f32 {
        vector.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    fn start_sums(self, _: i32) -> Self::Sums {
        [0; LANES]
    }

    fn load_bytes(self, weights: &Quads) -> Quads {
        *weights
    }

    #[inline(never)]
    fn dot_bytes(self, sums: Self::Sums, weights: Quads, input: u32) -> Self::Sums {
        let input = input.to_le_bytes();
        let product =
            |lane: usize, index: usize| i32::from(weights[4 * lane + index] as i8) * i32::from(input[index] as i8);
        from_fn(|lane| sums[lane] + (0..4).map(|index| product(lane, index)).sum::<i32>())
    }

    fn finish_bytes(self, sums: Self::Sums, _: i32) -> Floats {
        sums.map(|sum| sum as f32)
    }

    fn load_nibbles(self, weights: &Quads, high: bool) -> Quads {
        weights.map(|byte| if high { byte >> 4 } else { byte & 15 })
    }

    fn dot_nibbles(self, sums: Self::Sums, weights: Quads, input: u32) -> Self::Sums {
        self.dot_bytes(sums, weights, input)
    }

    fn finish_nibbles(self, sums: Self::Sums, correction: i32) -> Floats {
        sums.map(|sum| (sum + correction) as f32)
    }
}
