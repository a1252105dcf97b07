//! The engine through its public API, on the tiny models.

mod completions;
mod exports;
mod invariance;
mod lifecycle;
mod measurement;
mod recurrent;
mod rotary;
mod speculation;
mod validation;
mod weight_changes;

use metainfer_core::{Completion, Device, Engine, EngineOptions, Message, Request, RequestError, Token};
use serde_json::json;

use crate::support::*;

/// Maximum log-probability difference at f32, where only the summation order changes.
const TOLERANCE: f32 = 2e-4;

fn random_tokens(seed: u64, count: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..count).map(|_| random.u32(..256)).collect()
}

/// A greedy request for exactly `count` tokens, with the top 2 log probabilities.
fn greedy(prompt: &[u32], count: usize) -> Request {
    let mut request = Request::tokens(prompt);
    request.max_tokens = Some(count);
    request.ignore_eos = true;
    request.logprobs = Some(2);
    request.sampling.temperature = Some(0.0);
    request
}

/// One request at a time, without chunked prefill, prefix caching or speculation.
fn load_baseline(family: &str) -> Engine {
    load_with(fixture(family), |options| {
        (options.max_batch, options.prefill_chunk, options.prefix_reuse) = (Some(1), 1024, false);
        options.speculate = 0;
    })
}

/// Makes `ids` far likelier than all other tokens.
fn restrict_tokens(request: Request, ids: &[u32]) -> Request {
    configure(request, |request| request.sampling.logit_bias = ids.iter().map(|&id| (id, 100.0)).collect())
}

fn set_sampling(mut request: Request, temperature: f32, top_k: Option<usize>, seed: Option<u64>) -> Request {
    (request.sampling.temperature, request.sampling.top_k, request.sampling.seed) = (Some(temperature), top_k, seed);
    request
}

fn configure(mut request: Request, modify: impl FnOnce(&mut Request)) -> Request {
    modify(&mut request);
    request
}

fn generate(engine: &Engine, request: Request) -> Completion {
    engine.generate(request).unwrap().wait().unwrap()
}

fn generate_ids(engine: &Engine, request: Request) -> Vec<u32> {
    token_ids(&generate(engine, request).tokens)
}

/// The requests reach the scheduler in the same step.
fn generate_batch(engine: &Engine, requests: &[Request]) -> Vec<Completion> {
    engine.generate_all(requests.to_vec()).unwrap().into_iter().map(|generation| generation.wait().unwrap()).collect()
}

fn token_ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}

#[track_caller]
fn assert_all_agree(actual: &[Completion], expected: &[Completion], case: &str) {
    assert_eq!(actual.len(), expected.len());
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert_agree(&actual.tokens, &expected.tokens, &format!("{case}, request {index}"));
    }
}

/// Asserts that tokens and log probabilities match, up to the first near tie.
#[track_caller]
fn assert_agree(actual: &[Token], expected: &[Token], case: &str) {
    assert_eq!(actual.len(), expected.len(), "{case}");
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        let difference = (actual.logprob.unwrap() - expected.logprob.unwrap()).abs();
        assert!(difference < TOLERANCE, "{case}, token {index}: {actual:?} is not {expected:?}");
        if actual.id != expected.id {
            assert_eq!(actual.id, expected.top[1].id, "{case}, token {index}: {actual:?} is not {expected:?}");
            return;
        }
    }
}
