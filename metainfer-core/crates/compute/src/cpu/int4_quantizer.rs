//! Int4 quantization that minimizes the error of a matrix's outputs instead of its weights.
//!
//! Each group tries several scales, and weights their errors by the input magnitudes. Errors on correlated inputs add
//! up, so each weight is first adjusted to compensate for the preceding ones. This is GPTQ (Frantar et al., 2022), made
//! cheap by a low-rank plus diagonal covariance from calibration.

use half::f16;

use super::format::{Element, GROUP_SIZE, Group};
use super::simd::math::ROUNDING_MAGIC;
use super::simd::{LANES, Simd};
use crate::calibration::{Factors, QuantizationPlan, RANK, UNCALIBRATED};

/// The candidate quantized values of a group's absmax weight. -8 has no positive counterpart, and lower candidates clip
/// the weight.
const ABSMAX_CANDIDATES: [f32; 6] = [-8.0, -8.5, -9.0, -7.5, -7.0, 7.0];

/// One value for each of 16 rows.
type Lanes = [f32; LANES];

/// One group of 16 rows.
pub struct QuantizedGroup {
    pub scales: [f16; LANES],
    /// In `[input, row]` order, from 0 to 15. A weight is `(value - 8) * scale`.
    pub qweights: [[u32; LANES]; GROUP_SIZE],
}

/// Quantizes 16 rows in row-major order, and calls `receive` with each group.
/// No fused multiply-add is used, so every instruction set gives identical results.
#[inline(always)]
pub fn quantize_int4_panel<S: Simd>(
    simd: S,
    rows: &[Group],
    plan: Option<&QuantizationPlan>,
    mut receive: impl FnMut(usize, &QuantizedGroup),
) {
    let groups = rows.len() / LANES;
    let mut errors = [simd.splat(0.0); RANK];
    let (mut weights, mut targets) = ([[0.0; LANES]; GROUP_SIZE], [[0.0; LANES]; GROUP_SIZE]);
    let mut quantized = QuantizedGroup { scales: [f16::ZERO; LANES], qweights: [[0; LANES]; GROUP_SIZE] };
    for group in 0..groups {
        let plan = plan.map_or(&UNCALIBRATED, |plan| &plan.0[group]);
        for lane in 0..LANES {
            for (input, &weight) in rows[lane * groups + group].iter().enumerate() {
                weights[input][lane] = weight;
            }
        }
        for input in 0..GROUP_SIZE {
            targets[input] =
                simd.to_array(compensate(simd, simd.load(&weights[input]), &errors, &plan.initial_gain[input]));
        }
        quantized.scales = f16::narrow(simd, search_scales(simd, &targets, &plan.cost));

        let scales = simd.load_f16(&quantized.scales);
        let inverses = simd.div(simd.splat(1.0), add_epsilon(simd, scales));
        for input in 0..GROUP_SIZE {
            let weights = simd.load(&weights[input]);
            let qweights =
                round_to_int4(simd, simd.mul(compensate(simd, weights, &errors, &plan.gain[input]), inverses));
            let error = simd.sub(simd.mul(qweights, scales), weights);
            for factor in 0..RANK {
                errors[factor] = simd.add(errors[factor], simd.mul(error, simd.splat(plan.factors[input][factor])));
            }
            let bits = simd.to_array(simd.add(qweights, simd.splat(ROUNDING_MAGIC + 8.0)));
            for lane in 0..LANES {
                quantized.qweights[input][lane] = bits[lane].to_bits() & 15;
            }
        }
        receive(group, &quantized);
    }
}

#[inline(always)]
fn compensate<S: Simd>(simd: S, weights: S::Floats, errors: &[S::Floats; RANK], gain: &Factors) -> S::Floats {
    // Two accumulators hide latency, since each weight depends on the previous one.
    let mut sums = [weights, simd.splat(0.0)];
    for factor in 0..RANK {
        sums[factor % 2] = simd.sub(sums[factor % 2], simd.mul(errors[factor], simd.splat(gain[factor])));
    }
    simd.add(sums[0], sums[1])
}

/// Adds an epsilon far below the range of f16.
#[inline(always)]
fn add_epsilon<S: Simd>(simd: S, divisors: S::Floats) -> S::Floats {
    simd.add(divisors, simd.splat(1e-20))
}

#[inline(always)]
fn round_to_int4<S: Simd>(simd: S, scaled: S::Floats) -> S::Floats {
    let scaled = simd.min(simd.splat(7.0), simd.max(simd.splat(-8.0), scaled));
    simd.sub(simd.add(scaled, simd.splat(ROUNDING_MAGIC)), simd.splat(ROUNDING_MAGIC))
}

/// Fits a scale by least squares for each of `ABSMAX_CANDIDATES`, and returns the best fit.
#[inline(always)]
fn search_scales<S: Simd>(simd: S, targets: &[Lanes; GROUP_SIZE], costs: &Group) -> S::Floats {
    let (mut minimum, mut maximum) = (simd.splat(0.0), simd.splat(0.0));
    for targets in targets {
        (minimum, maximum) = (simd.min(minimum, simd.load(targets)), simd.max(maximum, simd.load(targets)));
    }
    let (minimum, mut absmax) = (simd.to_array(minimum), simd.to_array(maximum));
    for lane in 0..LANES {
        absmax[lane] = if -minimum[lane] > absmax[lane] { minimum[lane] } else { absmax[lane] };
    }
    let inverses = simd.div(simd.splat(1.0), add_epsilon(simd, simd.load(&absmax)));

    let (mut best_scales, mut best_explained) = ([0.0; LANES], [0.0; LANES]);
    for candidate in ABSMAX_CANDIDATES {
        let inverses = simd.mul(inverses, simd.splat(candidate));
        let (mut products, mut squares) = (simd.splat(0.0), simd.splat(0.0));
        for (targets, &cost) in targets.iter().zip(costs) {
            let qweights = round_to_int4(simd, simd.mul(simd.load(targets), inverses));
            let weighted_values = simd.mul(qweights, simd.splat(cost));
            products = simd.add(products, simd.mul(weighted_values, simd.load(targets)));
            squares = simd.add(squares, simd.mul(weighted_values, qweights));
        }
        let scales = simd.div(products, add_epsilon(simd, squares));
        let (explained, scales) = (simd.to_array(simd.mul(scales, products)), simd.to_array(scales));
        for lane in 0..LANES {
            let is_better = explained[lane] > best_explained[lane];
            best_scales[lane] = if is_better { scales[lane] } else { best_scales[lane] };
            best_explained[lane] = if is_better { explained[lane] } else { best_explained[lane] };
        }
    }
    simd.load(&best_scales)
}
