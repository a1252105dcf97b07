//! Vectorized `exp` and the functions built on it, accurate to about 1e-7.

use super::Simd;
use crate::Activation;

/// Adding this rounds a small float to an integer, which is then in the low mantissa bits.
pub const ROUNDING_MAGIC: f32 = 12_582_912.0;

/// `c[0] * xⁿ + … + c[n]`.
#[inline(always)]
fn polynomial<S: Simd>(simd: S, x: S::Floats, coefficients: &[f32]) -> S::Floats {
    let mut value = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = simd.mul_add(value, x, simd.splat(coefficient));
    }
    value
}

/// `eˣ`, and exactly 0 from -88 down.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // Cody-Waite reduction: ln 2 in two parts, the first with so few bits that its multiples are exact.
    const LN_2_HEAD: f32 = 355.0 / 512.0;
    const LN_2_TAIL: f32 = (std::f64::consts::LN_2 - LN_2_HEAD as f64) as f32;
    let x = simd.min(simd.splat(88.0), simd.max(simd.splat(-88.0), x));
    let biased_rounder = simd.splat(ROUNDING_MAGIC + 127.0);
    let exponent_bits = simd.mul_add(x, simd.splat(std::f32::consts::LOG2_E), biased_rounder);
    let exponent = simd.sub(exponent_bits, biased_rounder);
    let remainder = simd.mul_add(exponent, simd.splat(-LN_2_TAIL), simd.mul_add(exponent, simd.splat(-LN_2_HEAD), x));
    let taylor = polynomial(simd, remainder, &[1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0]);
    simd.mul(taylor, simd.shift_to_exponent(exponent_bits))
}

/// `numerator / (1 + eˣ)`.
#[inline(always)]
fn divide_by_one_plus_exp<S: Simd>(simd: S, numerator: S::Floats, x: S::Floats) -> S::Floats {
    // The bound avoids subnormal quotients, which take 100 cycles on some CPUs.
    simd.div(numerator, simd.add(simd.splat(1.0), exp(simd, simd.min(simd.splat(60.0), x))))
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub fn soft_cap<S: Simd>(simd: S, x: S::Floats, cap: f32) -> S::Floats {
    simd.sub(simd.splat(cap), divide_by_one_plus_exp(simd, simd.splat(2.0 * cap), simd.mul(x, simd.splat(2.0 / cap))))
}

#[inline(always)]
pub fn abs<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    simd.max(simd.sub(simd.splat(0.0), x), x)
}

/// `max(x, 0) - |x| erfc(|x| / √2) / 2`, with formula 7.1.26 of Abramowitz and Stegun for erfc.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    let magnitude = abs(simd, x);
    let one = simd.splat(1.0);
    let t = simd.div(one, simd.mul_add(magnitude, simd.splat(0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2), one));
    let series = polynomial(simd, t, &[1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0]);
    let erfc = simd.mul(series, exp(simd, simd.mul(simd.mul(x, x), simd.splat(-0.5))));
    simd.mul_add(simd.mul(magnitude, erfc), simd.splat(-0.5), simd.max(simd.splat(0.0), x))
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, x: S::Floats, activation: Activation) -> S::Floats {
    match activation {
        Activation::Silu => divide_by_one_plus_exp(simd, x, simd.mul(x, simd.splat(-1.0))),
        Activation::QuickGelu => divide_by_one_plus_exp(simd, x, simd.mul(x, simd.splat(-1.702))),
        Activation::Sigmoid => divide_by_one_plus_exp(simd, simd.splat(1.0), simd.mul(x, simd.splat(-1.0))),
        Activation::Gelu => gelu(simd, x),
        Activation::GeluTanh => {
            // (1 + tanh u) / 2 is the sigmoid of 2u.
            let slope = -2.0 * std::f32::consts::FRAC_2_PI.sqrt();
            divide_by_one_plus_exp(simd, x, simd.mul(x, polynomial(simd, simd.mul(x, x), &[slope * 0.044715, slope])))
        }
        Activation::Relu => simd.max(simd.splat(0.0), x),
        Activation::ReluSquared => simd.mul(simd.max(simd.splat(0.0), x), x),
    }
}
