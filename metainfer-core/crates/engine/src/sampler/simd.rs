//! Reductions over a row of logits. Each keeps independent lanes, so that the compiler can vectorize what would
//! otherwise be one chain of dependent float operations.

const LANES: usize = 16;
/// A pass reduces this many values at a time, and inspects single values only in the chunks that it selects.
pub(super) const CHUNK_SIZE: usize = 256;

/// The largest of `values`, or NaN if any is NaN.
pub(super) fn find_max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let (groups, tail) = values.as_chunks::<LANES>();
    let (mut largest, mut unordered) = ([f32::NEG_INFINITY; LANES], [0u32; LANES / 2]);
    for group in groups {
        for lane in 0..LANES {
            largest[lane] = larger(largest[lane], group[lane]);
        }
        for lane in 0..LANES / 2 {
            // One comparison tests two values.
            unordered[lane] |= u32::from(group[lane].is_nan() | group[lane + LANES / 2].is_nan()).wrapping_neg();
        }
    }
    if unordered != [0; LANES / 2] || tail.iter().any(|value| value.is_nan()) {
        return f32::NAN;
    }
    largest.iter().chain(tail).copied().fold(f32::NEG_INFINITY, larger)
}

/// The first index of the largest value, and that value. `None` if it is infinite or any is NaN.
pub(super) fn find_argmax(values: &[f32]) -> Option<(usize, f32)> {
    let (mut start, mut max_logit) = (0, f32::NEG_INFINITY);
    for (index, chunk) in values.chunks(4 * CHUNK_SIZE).enumerate() {
        let largest = find_max(chunk);
        if largest.is_nan() {
            return None;
        }
        if largest > max_logit {
            (start, max_logit) = (index * 4 * CHUNK_SIZE, largest);
        }
    }
    let offset = values[start..].iter().position(|&value| value == max_logit)?;
    max_logit.is_finite().then_some((start + offset, max_logit))
}

/// Sets `weights` to `exp((value - max_logit) * scale)` for each of `values`.
pub(super) fn exponentiate(values: &[f32], max_logit: f32, scale: f32, weights: &mut Vec<f32>) {
    weights.clear();
    weights.extend(values.iter().map(|value| exp_of_negative((value - max_logit) * scale)));
}

/// `exp(x)` for `x <= 0`, with a relative error below 4e-7, and 0 from -80 down. `f32::exp` calls the C library, which
/// prevents vectorization.
#[inline(always)]
fn exp_of_negative(x: f32) -> f32 {
    const CUTOFF: f32 = -80.0;
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the sum's low bits.
    const ROUNDING_BIAS: f32 = 12_582_912.0;
    // ln 2 in two parts. The first has so few bits that its products are exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;

    let shifted = x * std::f32::consts::LOG2_E + ROUNDING_BIAS;
    let exponent = shifted - ROUNDING_BIAS;
    let r = x - exponent * LN_2_HIGH - exponent * LN_2_LOW;
    let series =
        1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * (1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0))))));
    let power_of_two = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x > CUTOFF { series * power_of_two } else { 0.0 }
}

/// The sum of one chunk's `weights` that are at least `threshold`.
pub(super) fn sum_chunk_weights(weights: &[f32], threshold: f32) -> f64 {
    let kept = |weight: f32| if weight >= threshold { weight } else { 0.0 };
    let (groups, tail) = weights.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for group in groups {
        for lane in 0..LANES {
            sums[lane] += kept(group[lane]);
        }
    }
    f64::from(sums.iter().sum::<f32>() + tail.iter().copied().map(kept).sum::<f32>())
}

/// The sum of all `weights` that are at least `threshold`.
pub(super) fn sum_weights(weights: &[f32], threshold: f32) -> f64 {
    weights.chunks(CHUNK_SIZE).map(|chunk| sum_chunk_weights(chunk, threshold)).sum()
}
