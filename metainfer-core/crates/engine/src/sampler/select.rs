//! Top-k and top-p selection without sorting the vocabulary, and sampling from the result.

use super::simd::{self, CHUNK_SIZE};

/// Tokens with their logits, in order of id.
#[derive(Default)]
pub(super) struct Candidates {
    pub ids: Vec<u32>,
    pub logits: Vec<f32>,
}

impl Candidates {
    /// Selects the `k` largest of `logits`, which must contain no NaN. A tie goes to the lower id.
    pub fn select_top_k(&mut self, logits: &[f32], k: usize, buffer: &mut Vec<f32>) {
        self.ids.clear();
        self.logits.clear();
        if k == 0 {
            return;
        }
        let mut lower_bound = f32::NEG_INFINITY;
        for (first, chunk) in (0..).step_by(CHUNK_SIZE).zip(logits.chunks(CHUNK_SIZE)) {
            if simd::find_max(chunk) <= lower_bound {
                continue;
            }
            for (id, &logit) in (first..).zip(chunk).filter(|&(_, &logit)| logit > lower_bound) {
                self.ids.push(id);
                self.logits.push(logit);
            }
            if self.ids.len() / 2 >= k {
                lower_bound = self.keep_top_k(k, buffer);
            }
        }
        if self.ids.len() > k {
            self.keep_top_k(k, buffer);
        }
    }

    /// Keeps the `k` largest, and returns the smallest of them.
    fn keep_top_k(&mut self, k: usize, buffer: &mut Vec<f32>) -> f32 {
        buffer.clone_from(&self.logits);
        let (larger, &mut min_logit, _) = buffer.select_nth_unstable_by(k - 1, |a, b| b.total_cmp(a));
        let mut tie_count = k - larger.iter().filter(|&&logit| logit > min_logit).count();
        let mut kept_count = 0;
        for index in 0..self.ids.len() {
            let logit = self.logits[index];
            if logit > min_logit || (logit == min_logit && tie_count > 0) {
                tie_count -= usize::from(logit == min_logit);
                (self.ids[kept_count], self.logits[kept_count]) = (self.ids[index], logit);
                kept_count += 1;
            }
        }
        self.ids.truncate(k);
        self.logits.truncate(k);
        min_logit
    }
}

/// The smallest weight in the top-p set with cumulative `probability`. The largest of `weights` must be 1.
pub(super) fn find_top_p_threshold(weights: &[f32], probability: f32, buffer: &mut Vec<f32>) -> f32 {
    let total = simd::sum_weights(weights, 0.0);
    let mut required_mass = f64::from(probability) * total;
    // Weights below this bound sum to less than the excluded mass, so none of them is in the top-p set.
    let lower_bound = (((total - required_mass) / weights.len() as f64) as f32).min(1.0);
    buffer.clear();
    for chunk in weights.chunks(CHUNK_SIZE).filter(|chunk| simd::find_max(chunk) >= lower_bound) {
        buffer.extend(chunk.iter().filter(|&&weight| weight >= lower_bound));
    }

    let mut candidates = buffer.as_mut_slice();
    while candidates.len() > 1 {
        let half = candidates.len() / 2;
        candidates.select_nth_unstable_by(half, |a, b| b.total_cmp(a));
        let (larger, smaller) = candidates.split_at_mut(half);
        let mass = simd::sum_weights(larger, 0.0);
        if mass >= required_mass {
            candidates = larger;
        } else {
            required_mass -= mass;
            candidates = smaller;
        }
    }
    candidates.first().copied().unwrap_or(1.0)
}

/// The index at which the cumulative sum of the weights above `threshold` reaches `fraction` of their total. They are
/// summed in order of id, so a rounding error in one logit rarely changes the output of a seed.
pub(super) fn sample_index(weights: &[f32], threshold: f32, fraction: f64) -> Option<usize> {
    let threshold = threshold.max(f32::MIN_POSITIVE);
    let masses = weights.chunks(CHUNK_SIZE).map(|chunk| simd::sum_chunk_weights(chunk, threshold));
    let (chunk, rest) = search_cumulative(masses, fraction * simd::sum_weights(weights, threshold))?;
    let inside = weights[chunk * CHUNK_SIZE..].iter().take(CHUNK_SIZE);
    let (offset, _) =
        search_cumulative(inside.map(|&weight| if weight >= threshold { weight.into() } else { 0.0 }), rest)?;
    Some(chunk * CHUNK_SIZE + offset)
}

/// The index of the mass that contains `point`, and the offset within it. If rounding puts `point` past the end,
/// returns the last nonzero mass.
fn search_cumulative(masses: impl Iterator<Item = f64>, mut point: f64) -> Option<(usize, f64)> {
    let mut found = None;
    for (index, mass) in masses.enumerate().filter(|&(_, mass)| mass > 0.0) {
        found = Some((index, point));
        if point < mass {
            break;
        }
        point -= mass;
    }
    found
}
