//! Dynamic rotary scaling against what `record_dynamic_rope.py` recorded from transformers.

use serde::Deserialize;
use serde_json::Value;

use super::*;

#[derive(Deserialize)]
struct Reference {
    config: Value,
    tokens: Vec<u32>,
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    prompt_length: usize,
    steps: Vec<(u32, f32)>,
}

#[test]
fn dynamic_scaling_matches_transformers_with_chunked_prefill_batching_and_prefix_reuse() {
    let Reference { config, tokens, cases } =
        serde_json::from_str(include_str!("../../fixtures/dynamic_rope.json")).unwrap();
    let model = copy_tiny_with_config(config);
    let engine = load_with(model.path(), |options| (options.prefill_chunk, options.page_size) = (32, 16));
    assert_eq!(engine.info().max_seq, 4 * 48);
    let requests: Vec<_> = cases.iter().map(|case| greedy(&tokens[..case.prompt_length], case.steps.len())).collect();
    let sequential = requests.iter().map(|request| generate(&engine, request.clone())).collect();
    for completions in [sequential, generate_batch(&engine, &requests)] {
        for (case, completion) in cases.iter().zip(completions) {
            assert_eq!(completion.tokens.len(), case.steps.len());
            for (token, &(id, logprob)) in completion.tokens.iter().zip(&case.steps) {
                let is_close = token.id == id && (token.logprob.unwrap() - logprob).abs() < TOLERANCE;
                assert!(is_close, "prompt of {}: {token:?} is not {id} at {logprob}", case.prompt_length);
            }
        }
    }
}
