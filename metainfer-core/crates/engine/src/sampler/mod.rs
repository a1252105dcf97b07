//! The host sampler: selects the next token from a row of logits, and computes logprobs.

mod mask;
mod params;
mod select;
mod simd;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

pub(crate) use mask::{apply_mask, create_mask, is_allowed};
use metainfer_compute::RowSampling;
pub(crate) use params::SamplingParams;
use select::Candidates;

use crate::{Alternative, GenerationError, Token};

/// The bias of a stop token before `min_tokens`. It is finite, so that the token is still sampled when a mask allows no
/// other, and it gives a negligible probability at the highest temperature.
const SUPPRESSION_BIAS: f32 = -1e4;

/// Buffers shared by all requests, to avoid a vocabulary-sized allocation per token.
#[derive(Default)]
pub(crate) struct Scratch {
    weights: Vec<f32>,
    buffer: Vec<f32>,
    candidates: Candidates,
    raw_logits: Vec<(u32, f32)>,
    /// A row with the tokens that a mask rules out at minus infinity.
    pub masked: Vec<f32>,
}

/// Samples the tokens of one request. It consumes one random number per token, so neither batching nor preemption
/// changes the output of a seed.
pub(crate) struct Sampler {
    params: SamplingParams,
    random: fastrand::Rng,
    /// The penalized tokens, as `[id, count in the completion]`.
    token_counts: Vec<[u32; 2]>,
    /// The index in `token_counts` of each id.
    count_indices: HashMap<u32, usize>,
    logit_bias: Vec<(u32, f32)>,
    /// Replaces `logit_bias` for the next `suppressed_step_count` tokens.
    suppressing_bias: Vec<(u32, f32)>,
    suppressed_step_count: usize,
}

impl Sampler {
    /// The ids in `prompt` and in the bias must be within the vocabulary.
    pub fn new(params: SamplingParams, prompt: &[u32]) -> Self {
        // `fork` scrambles the seed: consecutive raw seeds would give correlated samples.
        let random = params.seed.map_or_else(fastrand::Rng::new, |seed| fastrand::Rng::with_seed(seed).fork());
        let penalized = if params.repetition_penalty == 1.0 { &[] } else { prompt };
        let logit_bias = params.logit_bias.iter().map(|(&id, &bias)| (id, bias)).collect();
        let (token_counts, count_indices, suppressing_bias) = Default::default();
        let mut sampler = Self {
            params,
            random,
            token_counts,
            count_indices,
            logit_bias,
            suppressing_bias,
            suppressed_step_count: 0,
        };
        for &id in penalized {
            sampler.add_count(id, 0);
        }
        sampler
    }

    /// Keeps `ids`, which must be within the vocabulary, out of the next `token_count` tokens.
    pub fn suppress_tokens(&mut self, ids: impl Iterator<Item = u32>, token_count: usize) {
        let mut bias = self.params.logit_bias.clone();
        bias.extend(ids.map(|id| (id, SUPPRESSION_BIAS)));
        (self.suppressing_bias, self.suppressed_step_count) = (bias.into_iter().collect(), token_count);
    }

    fn get_logit_bias(&self, uncounted_token_count: usize) -> &[(u32, f32)] {
        if uncounted_token_count < self.suppressed_step_count { &self.suppressing_bias } else { &self.logit_bias }
    }

    /// The parameters with which a device samples the token that follows `uncounted_token_count` tokens which are not
    /// [accepted](Self::accept_token) yet.
    pub fn get_row_sampling(&self, uncounted_token_count: usize) -> RowSampling<'_> {
        let SamplingParams { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.params;
        let greedy = RowSampling {
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
            token_counts: &self.token_counts,
            uncounted_token_count: if self.params.has_penalty() { uncounted_token_count } else { 0 },
            logit_bias: self.get_logit_bias(uncounted_token_count),
            ..RowSampling::GREEDY
        };
        if self.params.is_greedy() {
            return greedy;
        }
        let SamplingParams { temperature, top_k, top_p, min_p, .. } = self.params;
        // Rounding to f32 could give 1.
        let uniform = (self.peek_uniform(uncounted_token_count) as f32).min(1f32.next_down());
        // A `top_k` beyond any vocabulary keeps all tokens, and would not fit a kernel's parameter.
        let top_k = if i32::try_from(top_k).is_ok() { top_k } else { 0 };
        RowSampling { temperature, top_k, top_p, min_p, uniform, ..greedy }
    }

    /// Records `id` as the next token of the completion, which consumes its random number.
    pub fn accept_token(&mut self, id: u32) {
        self.random.f64();
        self.suppressed_step_count = self.suppressed_step_count.saturating_sub(1);
        if self.params.has_penalty() {
            self.add_count(id, 1);
        }
    }

    /// The random number of the token that follows the next `skipped_count`.
    fn peek_uniform(&self, skipped_count: usize) -> f64 {
        let mut random = self.random.clone();
        for _ in 0..skipped_count {
            random.f64();
        }
        random.f64()
    }

    fn add_count(&mut self, id: u32, count: u32) {
        let index = *self.count_indices.entry(id).or_insert_with(|| {
            self.token_counts.push([id, 0]);
            self.token_counts.len() - 1
        });
        self.token_counts[index][1] += count;
    }

    /// Samples the next token, and restores `logits` afterwards.
    pub fn sample_token(&mut self, logits: &mut [f32], scratch: &mut Scratch) -> Result<u32, GenerationError> {
        self.apply_penalties_and_bias(logits, &mut scratch.raw_logits);
        let sampled = self.select_token(logits, scratch);
        // In reverse, since a token with both a penalty and a bias was saved twice.
        for (id, raw) in scratch.raw_logits.drain(..).rev() {
            logits[id as usize] = raw;
        }
        let id = sampled.ok_or(GenerationError::NotFinite)?;
        self.accept_token(id);
        Ok(id)
    }

    fn apply_penalties_and_bias(&self, logits: &mut [f32], raw_logits: &mut Vec<(u32, f32)>) {
        let SamplingParams { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.params;
        raw_logits.clear();
        for &[id, count] in &self.token_counts {
            let logit = &mut logits[id as usize];
            raw_logits.push((id, *logit));
            *logit = if *logit > 0.0 { *logit / repetition_penalty } else { *logit * repetition_penalty };
            if count > 0 {
                *logit -= presence_penalty + frequency_penalty * count as f32;
            }
        }
        for &(id, bias) in self.get_logit_bias(0) {
            raw_logits.push((id, logits[id as usize]));
            logits[id as usize] += bias;
        }
    }

    fn select_token(&self, logits: &[f32], scratch: &mut Scratch) -> Option<u32> {
        let (argmax_id, max_logit) = simd::find_argmax(logits)?;
        if self.params.is_greedy() {
            return Some(argmax_id as u32);
        }
        let SamplingParams { temperature, top_k, top_p, min_p, .. } = self.params;
        let Scratch { weights, buffer, candidates, .. } = scratch;
        let has_top_k = (1..logits.len()).contains(&top_k);
        if has_top_k {
            candidates.select_top_k(logits, top_k, buffer);
        }
        let candidate_logits = if has_top_k { &candidates.logits } else { logits };
        simd::exponentiate(candidate_logits, max_logit, temperature.recip(), weights);
        // The largest weight is 1, so `min_p` is directly a threshold.
        let threshold =
            if top_p < 1.0 { min_p.max(select::find_top_p_threshold(weights, top_p, buffer)) } else { min_p };
        let index = select::sample_index(weights, threshold, self.peek_uniform(0))?;
        Some(if has_top_k { candidates.ids[index] } else { index as u32 })
    }
}

/// The id with the highest logit. `None` if that is infinite or any logit is NaN.
pub(crate) fn argmax(logits: &[f32]) -> Option<u32> {
    simd::find_argmax(logits).map(|(id, _)| id as u32)
}

/// The logprob of token `id` under `logits`, with the `top_logprob_count` highest logprobs.
pub(crate) fn compute_logprobs(
    logits: &[f32],
    id: u32,
    top_logprob_count: usize,
    scratch: &mut Scratch,
) -> Result<Token, GenerationError> {
    let (_, max_logit) = simd::find_argmax(logits).ok_or(GenerationError::NotFinite)?;
    simd::exponentiate(logits, max_logit, 1.0, &mut scratch.weights);
    let log_total = f64::from(max_logit) + simd::sum_weights(&scratch.weights, 0.0).ln();
    // JSON has no minus infinity.
    let logprob = |logit: f32| ((f64::from(logit) - log_total) as f32).max(f32::MIN);

    scratch.candidates.select_top_k(logits, top_logprob_count, &mut scratch.buffer);
    let mut ids = scratch.candidates.ids.clone();
    ids.sort_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]));
    let top = ids.into_iter().map(|id| Alternative { id, logprob: logprob(logits[id as usize]) }).collect();
    Ok(Token { id, logprob: Some(logprob(logits[id as usize])), top })
}
