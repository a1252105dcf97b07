//! A deterministic fake model that runs on the host path or as a device that samples. Its logits depend on the contents
//! of the sequence's blocks, and it checks its recurrent state against them, so any wrong block or state is detected.

use std::collections::{BTreeMap, HashMap, VecDeque};

use metainfer_compute::{ComputeError, Logits, MAX_CHAINED_ROWS, RowSampling, SampledRow, Segment, pending_token};

use super::{END, VOCABULARY};
use crate::model_runner::{DeviceSampler, ModelRunner};
use crate::sampler;
use crate::sampler::Scratch;

pub const BLOCK_SIZE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    Submit,
    Collect,
}

/// An injected failure of one call.
#[derive(Clone, Copy, Debug)]
pub struct InjectedFault {
    pub operation: Operation,
    /// How many calls succeed first.
    pub successful_call_count: usize,
    pub is_panic: bool,
}

#[derive(Default)]
pub struct FakeModel {
    pub samples_on_device: bool,
    pub has_state: bool,
    /// Added to the logit of the token that follows the last one in a short cycle, which makes n-grams repeat.
    pub cycle_logit: f32,
    pub max_step_tokens: usize,
    pub fault: Option<InjectedFault>,
    /// Steps that were submitted while another was uncollected.
    pub overlapped_step_count: usize,
    pub step_count: usize,
    pub uncollected_steps: VecDeque<Vec<SampledRow>>,
    /// By block and offset, the hash of all tokens up to that position.
    pub cache: HashMap<(u32, usize), u64>,
    pub states: HashMap<u32, u64>,
    pub previous_tokens: Vec<u32>,
}

impl FakeModel {
    fn compute_logits(&self, token: u32, context_hash: u64) -> Vec<f32> {
        let mut random = fastrand::Rng::with_seed(context_hash);
        let mut logits: Vec<f32> = (0..VOCABULARY).map(|_| 4.0 * random.f32()).collect();
        logits[70 + (token as usize + 1) % 5] += self.cycle_logit;
        logits[END as usize] += 0.05;
        logits
    }

    fn inject_fault(&mut self, operation: Operation) -> Result<(), ComputeError> {
        let Some(fault) = self.fault.as_mut().filter(|fault| fault.operation == operation) else { return Ok(()) };
        if fault.successful_call_count > 0 {
            fault.successful_call_count -= 1;
            return Ok(());
        }
        assert!(!self.fault.take().unwrap().is_panic, "injected panic");
        Err(ComputeError::Device("injected error".into()))
    }
}

impl ModelRunner for FakeModel {
    fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<(), ComputeError> {
        assert!(segments.iter().map(|segment| segment.tokens.len()).sum::<usize>() <= self.max_step_tokens);
        self.step_count += 1;
        for (segment_index, segment) in segments.iter().enumerate() {
            let locate = |position: usize| (segment.block_table[position / BLOCK_SIZE], position % BLOCK_SIZE);
            let end = segment.start_position + segment.tokens.len();
            let mut hash = segment.start_position.checked_sub(1).map_or(0, |position| self.cache[&locate(position)]);
            if self.has_state && segment.start_position > 0 {
                assert_eq!(self.states[&segment.state_slot], hash, "the state slot does not match the blocks");
            }
            for (position, &token) in (segment.start_position..).zip(segment.tokens) {
                hash = (hash.rotate_left(23) ^ u64::from(token + 1)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                self.cache.insert(locate(position), hash);
                if position >= end - segment.logit_count {
                    let context_hash = (0..=position).fold(0, |sum, earlier| sum ^ self.cache[&locate(earlier)]);
                    let values = &mut self.compute_logits(token, context_hash);
                    receive(Logits { segment: segment_index, position, values });
                }
            }
            self.states.insert(segment.state_slot, hash);
        }
        Ok(())
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), ComputeError> {
        self.states.insert(to, self.states[&from]);
        Ok(())
    }

    fn get_device_sampler(&mut self) -> Option<&mut dyn DeviceSampler> {
        if self.samples_on_device { Some(self) } else { None }
    }
}

impl DeviceSampler for FakeModel {
    fn submit(&mut self, segments: &[Segment<'_>], rows: &[RowSampling<'_>]) -> Result<(), ComputeError> {
        self.inject_fault(Operation::Submit)?;
        assert!(self.uncollected_steps.len() < 2);
        assert_eq!(rows.len(), segments.iter().map(|segment| segment.logit_count).sum::<usize>());
        let resolve_token = |&token: &u32| {
            let Some(row_index) = token.checked_sub(pending_token(0)) else { return token };
            assert!(self.previous_tokens.len() <= MAX_CHAINED_ROWS);
            self.previous_tokens[row_index as usize]
        };
        let tokens: Vec<Vec<u32>> =
            segments.iter().map(|segment| segment.tokens.iter().map(resolve_token).collect()).collect();
        let segments: Vec<_> =
            segments.iter().zip(&tokens).map(|(segment, tokens)| Segment { tokens, ..*segment }).collect();
        let mut results = Vec::new();
        self.run(&segments, &mut |Logits { segment, position, values }| {
            let (row, known_tokens) =
                (&rows[results.len()], &tokens[segment][..=position - segments[segment].start_position]);
            let token = row.forced_token.unwrap_or_else(|| sample_row(values, row, known_tokens));
            let scored = row
                .top_logprob_count
                .map(|count| sampler::compute_logprobs(values, token, count, &mut Scratch::default()));
            let (logprob, top) = scored.map(Result::unwrap).map(|token| (token.logprob, token.top)).unwrap_or_default();
            let top_logprobs = top.iter().map(|alternative| (alternative.id, alternative.logprob)).collect();
            results.push(SampledRow { segment, position, token: Some(token), logprob, top_logprobs });
        })?;
        self.previous_tokens = results.iter().filter_map(|row| row.token).collect();
        self.overlapped_step_count += self.uncollected_steps.len();
        self.uncollected_steps.push_back(results);
        Ok(())
    }

    fn collect(&mut self, receive: &mut dyn FnMut(SampledRow)) -> Result<(), ComputeError> {
        let rows = self.uncollected_steps.pop_front().unwrap();
        self.inject_fault(Operation::Collect)?;
        rows.into_iter().for_each(receive);
        Ok(())
    }

    fn discard_pending(&mut self) {
        self.uncollected_steps.clear();
    }
}

/// Implements the documentation of `RowSampling` independently of the host sampler.
fn sample_row(logits: &[f32], row: &RowSampling<'_>, segment_tokens: &[u32]) -> u32 {
    let mut logits = logits.to_vec();
    let mut counts: BTreeMap<u32, u32> = row.token_counts.iter().map(|&[id, count]| (id, count)).collect();
    assert_eq!(counts.len(), row.token_counts.len());
    for &id in &segment_tokens[segment_tokens.len() - row.uncounted_token_count..] {
        *counts.entry(id).or_default() += 1;
    }
    for (id, count) in counts {
        let logit = &mut logits[id as usize];
        *logit = if *logit > 0.0 { *logit / row.repetition_penalty } else { *logit * row.repetition_penalty };
        *logit -= if count > 0 { row.presence_penalty + row.frequency_penalty * count as f32 } else { 0.0 };
    }
    for &(id, bias) in row.logit_bias {
        logits[id as usize] += bias;
    }
    let is_allowed = |&id: &usize| row.mask.is_none_or(|mask| mask[id / 32] >> (id % 32) & 1 == 1);
    let mut ids: Vec<usize> = (0..logits.len()).filter(is_allowed).collect();
    ids.sort_by(|&left, &right| logits[right].total_cmp(&logits[left]));
    if row.temperature == 0.0 {
        return ids[0] as u32;
    }
    ids.truncate(if row.top_k == 0 { usize::MAX } else { row.top_k });
    let max_logit = logits[ids[0]];
    let get_weight = |id: usize| f64::from((logits[id] - max_logit) / row.temperature).exp();
    let mut remaining_mass = f64::from(row.top_p) * ids.iter().copied().map(get_weight).sum::<f64>();
    ids.retain(|&id| {
        let is_kept = remaining_mass > 0.0 && get_weight(id) >= f64::from(row.min_p);
        remaining_mass -= get_weight(id);
        is_kept
    });
    ids.sort_unstable();
    let mut point = f64::from(row.uniform) * ids.iter().copied().map(get_weight).sum::<f64>();
    let sampled = ids.into_iter().find(|&id| {
        point -= get_weight(id);
        point < 0.0
    });
    sampled.unwrap() as u32
}
