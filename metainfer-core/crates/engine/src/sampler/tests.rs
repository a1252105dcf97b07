//! Compares the sampler with reference implementations that sort the entire row and compute in f64.

use metainfer_model::SamplingDefaults;

use super::*;
use crate::{RequestError, Sampling};

fn with_temperature(temperature: f32) -> SamplingParams {
    let requested = Sampling { temperature: Some(temperature), ..Sampling::default() };
    SamplingParams::new(&requested, &SamplingDefaults::default()).unwrap()
}

fn create_logits(seed: u64, count: usize, spread: f32) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| spread * (random.f32() + random.f32() + random.f32() - 1.5)).collect()
}

fn sample_many(params: SamplingParams, prompt: &[u32], logits: &[f32], count: usize) -> Vec<u32> {
    let (mut sampler, mut scratch, mut row) = (Sampler::new(params, prompt), Scratch::default(), logits.to_vec());
    let sampled = (0..count).map(|_| sampler.sample_token(&mut row, &mut scratch).unwrap()).collect();
    assert_eq!(row, logits, "sampling must restore the raw logits");
    sampled
}

fn argsort_descending(logits: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..logits.len()).collect();
    order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    order
}

fn compute_distribution(logits: &[f32], params: &SamplingParams) -> Vec<f64> {
    let mut kept = argsort_descending(logits);
    let max_logit = logits[kept[0]];
    let weight = |id: usize| (f64::from(logits[id] - max_logit) / f64::from(params.temperature)).exp();
    if params.top_k > 0 {
        kept.truncate(params.top_k);
    }
    let mut remaining_mass = f64::from(params.top_p) * kept.iter().map(|&id| weight(id)).sum::<f64>();
    kept.retain(|&id| {
        let inside = remaining_mass > 0.0 || params.top_p == 1.0;
        remaining_mass -= weight(id);
        inside && weight(id) >= f64::from(params.min_p)
    });
    let total: f64 = kept.iter().map(|&id| weight(id)).sum();
    (0..logits.len()).map(|id| if kept.contains(&id) { weight(id) / total } else { 0.0 }).collect()
}

#[test]
fn samples_follow_the_expected_distribution() {
    const DRAWS: usize = 6000;
    let logits = create_logits(1, 270, 5.0);
    let cases = [
        with_temperature(1.0),
        with_temperature(0.5),
        with_temperature(2.0),
        SamplingParams { top_k: 7, ..with_temperature(1.0) },
        SamplingParams { top_p: 0.8, ..with_temperature(1.0) },
        SamplingParams { min_p: 0.1, ..with_temperature(1.0) },
        SamplingParams { top_k: 40, top_p: 0.9, min_p: 0.05, ..with_temperature(1.3) },
    ];
    for params in cases {
        let expected = compute_distribution(&logits, &params);
        let mut counts = vec![0.0; logits.len()];
        for id in sample_many(SamplingParams { seed: Some(7), ..params.clone() }, &[], &logits, DRAWS) {
            assert!(expected[id as usize] > 0.0, "{params:?} drew the excluded token {id}");
            counts[id as usize] += 1.0;
        }
        // Pearson's test, with the rare tokens pooled in the first cell.
        let mut cells = vec![(0.0, 1e-9)];
        for (count, mean) in counts.into_iter().zip(expected.iter().map(|probability| probability * DRAWS as f64)) {
            if mean >= 10.0 {
                cells.push((count, mean));
            } else {
                cells[0] = (cells[0].0 + count, cells[0].1 + mean);
            }
        }
        let chi_squared: f64 = cells.iter().map(|(count, mean)| (count - mean).powi(2) / mean).sum();
        let degrees_of_freedom = cells.len() as f64;
        let limit = degrees_of_freedom + 4.0 * (2.0 * degrees_of_freedom).sqrt();
        assert!(chi_squared < limit, "{params:?}: {chi_squared} in {degrees_of_freedom} cells");
    }
}

#[test]
fn top_k_and_top_p_match_sorting() {
    let (mut candidates, mut weights, mut buffer) = (Candidates::default(), Vec::new(), Vec::new());
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        let logits = create_logits(seed, random.usize(1..2500), 1.0 + 12.0 * random.f32());
        let params = SamplingParams { top_p: 0.98 * random.f32() + 0.01, ..with_temperature(1.0) };
        simd::exponentiate(&logits, simd::find_argmax(&logits).unwrap().1, 1.0, &mut weights);
        let threshold = select::find_top_p_threshold(&weights, params.top_p, &mut buffer);
        let expected = compute_distribution(&logits, &params);
        for (&weight, probability) in weights.iter().zip(expected) {
            assert_eq!(weight >= threshold, probability > 0.0, "seed {seed}");
        }

        let with_ties: Vec<f32> = logits.iter().map(|logit| logit.round() + 0.5).collect();
        let order = argsort_descending(&with_ties);
        assert_eq!(simd::find_argmax(&with_ties), Some((order[0], with_ties[order[0]])));
        for k in [1, 20, random.usize(1..3000)] {
            let mut expected: Vec<u32> = order.iter().take(k).map(|&id| id as u32).collect();
            expected.sort();
            candidates.select_top_k(&with_ties, k, &mut buffer);
            assert_eq!(candidates.ids, expected, "seed {seed}, k {k}");
        }
    }
}

#[test]
fn fast_exponential_is_accurate() {
    let values: Vec<f32> = (0..79_000).map(|step| step as f32 * -1e-3).collect();
    let mut weights = Vec::new();
    simd::exponentiate(&values, 0.0, 1.0, &mut weights);
    for (&value, &weight) in values.iter().zip(&weights) {
        assert!((f64::from(weight) / f64::from(value).exp() - 1.0).abs() < 4e-7, "{value}");
    }
    simd::exponentiate(&[0.0, -81.0, -1e30, f32::NEG_INFINITY], 0.0, 1.0, &mut weights);
    assert_eq!(weights, [1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn degenerate_parameters_select_the_argmax() {
    let logits = create_logits(2, 1500, 1.0);
    let argmax_id = argsort_descending(&logits)[0] as u32;
    for params in [
        with_temperature(0.0),
        with_temperature(1e-40),
        with_temperature(2e-6),
        SamplingParams { top_k: 1, ..with_temperature(1.0) },
        SamplingParams { top_p: 0.0, ..with_temperature(1.0) },
        SamplingParams { min_p: 1.0, ..with_temperature(1.0) },
    ] {
        assert_eq!(sample_many(params, &[], &logits, 5), [argmax_id; 5]);
    }
}

#[test]
fn extreme_random_numbers_select_tokens_above_the_threshold() {
    let mut weights = vec![0.01; 600];
    (weights[300], weights[310]) = (1.0, 0.5);
    assert_eq!([0.0, 1.0].map(|fraction| select::sample_index(&weights, 0.1, fraction)), [Some(300), Some(310)]);
}

#[test]
fn only_seeded_sampling_is_reproducible() {
    let logits = create_logits(3, 100, 1.0);
    let draws = |seed| sample_many(SamplingParams { seed, ..with_temperature(1.0) }, &[], &logits, 30);
    assert_eq!(draws(Some(5)), draws(Some(5)));
    assert_ne!(draws(Some(5)), draws(Some(6)));
    assert_ne!(draws(None), draws(None));
}

#[test]
fn consecutive_seeds_are_uncorrelated() {
    let sample_once =
        |seed| sample_many(SamplingParams { seed: Some(seed), ..with_temperature(1.0) }, &[], &[0.0, 0.0], 1)[0];
    let samples: Vec<u32> = (0..10_004).map(sample_once).collect();
    for distance in 1..=4 {
        let equal_count = (0..10_000).filter(|&seed| samples[seed] == samples[seed + distance]).count();
        assert!((4800..5200).contains(&equal_count), "{equal_count} of 10,000 are equal at distance {distance}");
    }
}

#[test]
fn only_the_repetition_penalty_counts_prompt_tokens() {
    let repetition = || SamplingParams { repetition_penalty: 2.0, ..with_temperature(0.0) };
    assert_eq!(sample_many(repetition(), &[0], &[3.0, 2.0, 1.25], 3), [1, 0, 0]);
    assert_eq!(sample_many(repetition(), &[0], &[-1.0, -1.5, -2.5], 3), [1, 0, 0]);
    let presence = SamplingParams { presence_penalty: 1.5, ..with_temperature(0.0) };
    assert_eq!(sample_many(presence, &[0], &[3.0, 2.0, 1.0], 4), [0, 1, 0, 0]);
    let frequency = SamplingParams { frequency_penalty: 0.75, ..with_temperature(0.0) };
    assert_eq!(sample_many(frequency, &[0], &[3.0, 2.0, 1.0], 6), [0, 0, 1, 0, 1, 2]);
}

#[test]
fn logit_bias_bans_or_forces_a_token() {
    let biased =
        |id, bias| SamplingParams { logit_bias: [(id, bias)].into(), presence_penalty: 0.1, ..with_temperature(1.0) };
    assert!(!sample_many(biased(0, -100.0), &[], &[9.0, 0.0, 0.0], 50).contains(&0));
    assert_eq!(sample_many(biased(2, 100.0), &[], &[9.0, 0.0, 0.0], 50), [2; 50]);
}

#[test]
fn nan_or_infinity_anywhere_is_an_error() {
    for (position, bad) in (0..40).chain([1030, 1099]).flat_map(|index| [(index, f32::NAN), (index, f32::INFINITY)]) {
        let mut logits = create_logits(4, 1100, 1.0);
        logits[position] = bad;
        let mut scratch = Scratch::default();
        for params in [with_temperature(0.0), with_temperature(1.0)] {
            let result = Sampler::new(params, &[]).sample_token(&mut logits, &mut scratch);
            assert_eq!(result, Err(GenerationError::NotFinite));
        }
        assert_eq!(compute_logprobs(&logits, 0, 1, &mut scratch), Err(GenerationError::NotFinite));
    }
    assert_eq!(simd::find_argmax(&[f32::NEG_INFINITY; 3]), None);
}

#[test]
fn logprobs_are_the_log_softmax_in_descending_order() {
    let logits = create_logits(5, 3000, 20.0);
    let expected = compute_distribution(&logits, &with_temperature(1.0));
    let token = compute_logprobs(&logits, 17, 20, &mut Scratch::default()).unwrap();
    assert!((f64::from(token.logprob.unwrap()) - expected[17].ln()).abs() < 1e-5);
    assert_eq!(token.top.len(), 20);
    for (alternative, id) in token.top.iter().zip(argsort_descending(&logits)) {
        assert_eq!(alternative.id as usize, id);
        assert!((f64::from(alternative.logprob) - expected[id].ln()).abs() < 1e-5);
    }
}

#[test]
fn model_defaults_apply_to_unset_parameters() {
    let model = SamplingDefaults { temperature: Some(0.7), top_k: Some(20), ..SamplingDefaults::default() };
    let resolve = |top_k| SamplingParams::new(&Sampling { top_k, ..Sampling::default() }, &model);
    assert_eq!(resolve(None), Ok(SamplingParams { top_k: 20, ..with_temperature(0.7) }));
    assert_eq!(resolve(Some(0)), Ok(with_temperature(0.7)));
}

#[test]
fn out_of_range_parameter_is_rejected_by_name() {
    let none = Sampling::default;
    for (name, requested) in [
        ("temperature", Sampling { temperature: Some(-0.1), ..none() }),
        ("temperature", Sampling { temperature: Some(f32::NAN), ..none() }),
        ("top_p", Sampling { top_p: Some(1.1), ..none() }),
        ("min_p", Sampling { min_p: Some(-1.0), ..none() }),
        ("repetition_penalty", Sampling { repetition_penalty: Some(0.0), ..none() }),
        ("presence_penalty", Sampling { presence_penalty: Some(2.5), ..none() }),
        ("frequency_penalty", Sampling { frequency_penalty: Some(f32::INFINITY), ..none() }),
        ("logit_bias", Sampling { logit_bias: [(1, 101.0)].into(), ..none() }),
    ] {
        let result = SamplingParams::new(&requested, &SamplingDefaults::default());
        assert!(matches!(result, Err(RequestError::Invalid { field, .. }) if field == name), "{result:?}");
    }
}
