//! Perplexity and the benchmark. Nothing here asserts a speed.

use metainfer_core::{BenchOptions, MeasureError, PerplexityOptions};

use super::*;

const TEXT: &str = "The quick brown fox jumps over the lazy dog, and the dog, being lazy, lets it pass without a word.";

fn perplexity_options(context: usize, chunks: Option<usize>) -> PerplexityOptions {
    let mut options = PerplexityOptions::default();
    (options.context, options.chunks) = (context, chunks);
    options
}

fn bench_options(prompt: usize, generate: usize, concurrency: usize) -> BenchOptions {
    let mut options = BenchOptions::default();
    (options.prompt, options.generate, options.concurrency) = (prompt, generate, concurrency);
    options
}

#[test]
fn perplexity_scores_the_predictions_made_in_the_second_half_of_each_chunk() {
    let engine = load_with(TINY_MODEL, |options| options.prefill_chunk = 12);
    let mut logprobs = Vec::new();
    for chunk in engine.tokenize(TEXT).unwrap().chunks_exact(32) {
        let scored = generate(&engine, configure(greedy(chunk, 0), |request| request.prompt_logprobs = true));
        logprobs.extend(scored.prompt_logprobs[17..].iter().map(|token| f64::from(token.logprob.unwrap())));
    }
    for (limit, chunks) in [(None, 3), (Some(2), 2), (Some(9), 3)] {
        let mut progress = Vec::new();
        let options = perplexity_options(32, limit);
        let report = engine.perplexity(TEXT, &options, |done, total| progress.push((done, total))).unwrap();
        let mean = logprobs[..15 * chunks].iter().sum::<f64>() / (15 * chunks) as f64;
        assert!((report.perplexity.ln() + mean).abs() < f64::from(TOLERANCE), "{report:?} against {mean}");
        assert_eq!((report.chunks, report.tokens), (chunks, 15 * chunks));
        assert_eq!(progress, (1..=chunks).map(|done| (done, chunks)).collect::<Vec<_>>());
    }
}

#[test]
fn benchmark_reports_consistent_metrics_and_leaves_nothing_cached() {
    let engine = load_with(TINY_MODEL, |options| options.prefill_chunk = 32);
    let report = engine.bench(&bench_options(40, 8, 3)).unwrap();
    for metric in [report.prefill_tok_s, report.decode_tok_s, report.ttft_ms, report.tpot_ms] {
        assert!(metric.is_finite() && metric > 0.0, "{report:?}");
    }
    assert!((report.decode_tok_s * report.tpot_ms / 1e3 - 3.0).abs() < 1e-6, "{report:?}");
    assert_eq!(report.kernels, engine.info().kernels);
    assert_eq!((engine.stats().pages_in_use, engine.stats().pages_cached), (0, 0));
}

#[test]
fn invalid_measurement_option_is_rejected_by_name() {
    let engine = load_with(TINY_MODEL, |options| options.max_batch = Some(2));
    let perplexity = |options| engine.perplexity(TEXT, &options, |_, _| {}).unwrap_err();
    let bench = |options| engine.bench(&options).unwrap_err();
    for (name, error) in [
        ("text", perplexity(perplexity_options(512, None))),
        ("context", perplexity(perplexity_options(2, None))),
        ("context", perplexity(perplexity_options(1025, None))),
        ("chunks", perplexity(perplexity_options(32, Some(0)))),
        ("generate", bench(bench_options(8, 0, 1))),
        ("concurrency", bench(bench_options(8, 8, 3))),
    ] {
        let MeasureError::Request(RequestError::Invalid { field, .. }) = error else { panic!("{error}") };
        assert_eq!(field, name);
    }
    let error = bench(bench_options(usize::MAX, usize::MAX, 1));
    assert!(matches!(error, MeasureError::Request(RequestError::ContextLength { .. })), "{error}");
}
