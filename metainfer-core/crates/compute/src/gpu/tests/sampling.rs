//! Sampling on the device, against a direct implementation that sorts the logits.

use fastrand::Rng;

use super::{create_options, models};
use crate::{Decoder, Device, RowSampling, SampledRow, Segment, WeightFormat, pending_token};

const PAGES: [u32; 5] = [0, 1, 2, 3, 4];

fn rank_tokens(logits: &[f32]) -> Vec<usize> {
    let mut ids: Vec<usize> = (0..logits.len()).collect();
    ids.sort_by(|&left, &right| logits[right].total_cmp(&logits[left]));
    ids
}

/// Each token's probability. `tokens` ends with the row's own. `slack` is added to top-p, to allow for rounding.
fn compute_probabilities(logits: &[f32], sampling: &RowSampling<'_>, tokens: &[u32], slack: f64) -> Vec<f64> {
    let mut counts = vec![None; logits.len()];
    sampling.token_counts.iter().for_each(|&[id, count]| counts[id as usize] = Some(count));
    for &id in &tokens[tokens.len() - sampling.uncounted_token_count..] {
        *counts[id as usize].get_or_insert(0) += 1;
    }
    let mut logits = logits.to_vec();
    for (id, logit) in logits.iter_mut().enumerate() {
        if let Some(count) = counts[id] {
            *logit =
                if *logit > 0.0 { *logit / sampling.repetition_penalty } else { *logit * sampling.repetition_penalty };
            *logit -=
                if count > 0 { sampling.presence_penalty + sampling.frequency_penalty * count as f32 } else { 0.0 };
        }
        if sampling.mask.is_some_and(|mask| mask.get(id / 32).is_none_or(|word| word >> (id % 32) & 1 == 0)) {
            *logit = f32::NEG_INFINITY;
        }
    }
    sampling.logit_bias.iter().for_each(|&(id, bias)| logits[id as usize] += bias);
    let mut ids = rank_tokens(&logits);
    let top_k = if sampling.temperature == 0.0 { 1 } else { sampling.top_k };
    ids.truncate(if top_k == 0 { usize::MAX } else { top_k });
    let get_weight =
        |id: usize| (f64::from(logits[id] - logits[ids[0]]) / f64::from(sampling.temperature).max(1e-9)).exp();
    let mut remaining = (f64::from(sampling.top_p) + slack) * ids.iter().map(|&id| get_weight(id)).sum::<f64>();
    let last_in_nucleus = ids.iter().find(|&&id| {
        remaining -= get_weight(id);
        remaining <= 0.0
    });
    let floor = last_in_nucleus.map_or(0.0, |&id| get_weight(id)).max(sampling.min_p.into());
    let mut weights = vec![0.0; logits.len()];
    ids.iter().filter(|&&id| get_weight(id) >= floor).for_each(|&id| weights[id] = get_weight(id));
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

fn sample(decoder: &mut Decoder, segment: Segment<'_>, samplings: &[RowSampling<'_>]) -> Vec<SampledRow> {
    let mut rows = Vec::new();
    decoder.submit(&[segment], samplings).unwrap();
    decoder.collect(&mut |row| rows.push(row)).unwrap();
    rows
}

pub fn check_sampling(device: Device, vocabulary_size: usize) {
    let mut decoder = models::create_for_sampling(vocabulary_size).load(device, WeightFormat::F32, create_options());
    let mut rng = Rng::with_seed(4);
    // More rows than one pass of the head takes.
    let tokens: Vec<u32> = (0..70).map(|_| rng.u32(..8)).collect();
    let segment = Segment::new(&tokens, 0, &PAGES);
    let mut logits = Vec::new();
    decoder.run(&[segment], &mut |row| logits.push(row.values.to_vec())).unwrap();

    let token_counts: Vec<[u32; 2]> = (2..vocabulary_size as u32).step_by(3).map(|id| [id, id % 4]).collect();
    let logit_bias: Vec<(u32, f32)> = (0..8).map(|id| (id, if id == 3 { -100.0 } else { 9.0 })).collect();
    let mask: Vec<u32> = (1..vocabulary_size / 32).map(|_| rng.u32(..) & rng.u32(..)).collect();
    let samplings = (0..tokens.len()).map(|index| {
        let mut sampling = RowSampling {
            temperature: rng.choice([0.0, 0.05, 0.7, 1.0, 30.0]).unwrap(),
            top_k: rng.choice([0, 0, 3, 21, vocabulary_size / 2]).unwrap(),
            top_p: rng.choice([1.0, 1.0, 0.0, 0.5, 0.9]).unwrap(),
            min_p: rng.choice([0.0, 0.0, 0.1]).unwrap(),
            uniform: rng.f32(),
            logit_bias: if rng.bool() { &logit_bias } else { &[] },
            mask: (rng.u8(..4) == 0).then_some(&mask),
            forced_token: (index % 10 == 9).then_some(index as u32),
            top_logprob_count: (index % 3 == 0).then_some(index % 4 * 2),
            ..RowSampling::GREEDY
        };
        if rng.bool() {
            (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty) = (1.4, 0.5, 1.1);
            (sampling.token_counts, sampling.uncounted_token_count) = (&token_counts, index.min(5));
        }
        sampling
    });
    let samplings: Vec<_> = samplings.collect();
    let rows = sample(&mut decoder, segment, &samplings);
    assert_eq!(rows.len(), tokens.len());
    for (index, ((row, sampling), logits)) in rows.iter().zip(&samplings).zip(&logits).enumerate() {
        let token = row.token.unwrap() as usize;
        let is_drawn = |slack| {
            let probabilities = compute_probabilities(logits, sampling, &tokens[..=index], slack);
            let offset = f64::from(sampling.uniform) - probabilities[..token].iter().sum::<f64>();
            probabilities[token] > 0.0 && (-1e-4..probabilities[token] + 1e-4).contains(&offset)
        };
        let is_expected = sampling
            .forced_token
            .map_or_else(|| [0.0, -1e-5, 1e-5].into_iter().any(is_drawn), |id| id as usize == token);
        assert!(is_expected, "row {index} gave token {token} for {:?}", RowSampling { token_counts: &[], ..*sampling });

        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
        let is_close = |id: usize, logprob: f32| (logits[id] - log_total - logprob).abs() < 1e-4;
        assert_eq!(row.logprob.map(|logprob| is_close(token, logprob)), sampling.top_logprob_count.map(|_| true));
        let ids: Vec<usize> = row.top_logprobs.iter().map(|&(id, _)| id as usize).collect();
        assert_eq!(ids, rank_tokens(logits)[..sampling.top_logprob_count.unwrap_or(0)]);
        assert!(row.top_logprobs.iter().all(|&(id, logprob)| is_close(id as usize, logprob)));
    }

    let last = Segment { logit_count: 1, ..segment };
    let nothing_allowed = RowSampling { mask: Some(&[]), ..RowSampling::GREEDY };
    let not_a_number = RowSampling { logit_bias: &[(5, f32::NAN)], ..RowSampling::GREEDY };
    for sampling in [nothing_allowed, not_a_number] {
        assert_eq!(sample(&mut decoder, last, &[sampling])[0].token, None);
    }
    let outside = RowSampling { forced_token: Some(vocabulary_size as u32), ..RowSampling::GREEDY };
    assert!(decoder.submit(&[last], &[outside]).unwrap_err().to_string().contains("vocabulary"));
    check_pending_tokens(&mut decoder);
}

/// Steps that are submitted before their input is known give the tokens of steps that wait for it.
fn check_pending_tokens(decoder: &mut Decoder) {
    let sampling = RowSampling { presence_penalty: 50.0, uncounted_token_count: 1, ..RowSampling::GREEDY };
    let submit = |decoder: &mut Decoder, token, start| {
        decoder.submit(&[Segment::new(&[token], start, &PAGES)], &[sampling]).unwrap();
    };
    let (mut expected, mut actual) = (vec![1], vec![1]);
    for start in 0..6 {
        submit(decoder, expected[start], start);
        decoder.collect(&mut |row| expected.extend(row.token)).unwrap();
    }
    submit(decoder, 1, 0);
    for start in 1..=6 {
        submit(decoder, pending_token(0), start);
        decoder.collect(&mut |row| actual.extend(row.token)).unwrap();
    }
    decoder.discard_pending();
    assert_eq!(actual, expected);
}
