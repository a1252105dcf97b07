//! Speculative decoding produces bit-identical output on the CPU.

use metainfer_core::gpu::Gpus;
use metainfer_core::{BenchOptions, Precision};

use super::*;

fn load_cpu(family: &str, modify: impl FnOnce(&mut EngineOptions)) -> Engine {
    load_with(fixture(family), |options| {
        options.device = Device::Cpu;
        modify(options);
    })
}

fn fixture_path(family: &str) -> Option<String> {
    fixture(family).to_str().map(String::from)
}

/// With only two allowed tokens, an n-gram always matches, and its draft is wrong half of the time.
fn repetitive(seed: u64, count: usize) -> Request {
    let prompt: Vec<u32> = random_tokens(seed, 60).iter().map(|token| 70 + token % 2).collect();
    restrict_tokens(greedy(&prompt, count), &[70, 71])
}

fn sampled(request: Request, seed: u64) -> Request {
    set_sampling(request, 5.0, None, Some(seed))
}

fn mixed_requests() -> Vec<Request> {
    vec![
        repetitive(0, 40),
        sampled(repetitive(1, 40), 1),
        configure(sampled(repetitive(2, 30), 2), |request| request.sampling.frequency_penalty = Some(0.5)),
        configure(repetitive(3, 20), |request| (request.logprobs, request.prompt_logprobs) = (None, true)),
        configure(greedy(&random_tokens(4, 9), 30), |request| request.logprobs = None),
        // It runs until the context is full.
        configure(repetitive(5, 0), |request| request.max_tokens = None),
        configure(Request::text("[1,1,1,1,1,2,1,1,1,1]"), |request| {
            request.json_schema = Some(json!({"type": "array", "items": {"enum": [1, 2]}, "minItems": 8}));
            (request.max_tokens, request.sampling.temperature) = (Some(30), Some(0.0));
        }),
    ]
}

/// Each request alone, then all at once on the prefixes that are cached by then.
fn generate_mixed(engine: &Engine) -> Vec<Completion> {
    let sequential: Vec<_> = mixed_requests().into_iter().map(|request| generate(engine, request)).collect();
    [sequential, generate_batch(engine, &mixed_requests())].concat()
}

#[track_caller]
fn assert_partial_acceptance(engine: &Engine) {
    let stats = engine.stats();
    assert!(stats.accepted_tokens > 0 && stats.guessed_tokens > stats.accepted_tokens, "{stats:?}");
    assert_eq!((stats.pages_in_use, stats.states_in_use, stats.preemptions), (0, 0, 0));
}

#[test]
fn ngram_speculation_preserves_output() {
    for (family, precision) in [("llama", Precision::F32), ("qwen3_moe", Precision::Int8), ("qwen3_5", Precision::Bf16)]
    {
        let [baseline, speculative] = [0, 7].map(|speculate| {
            load_cpu(family, |options| {
                (options.speculate, options.precision, options.max_seq) = (speculate, precision, Some(100))
            })
        });
        assert_eq!(generate_mixed(&speculative), generate_mixed(&baseline), "{family}");
        assert_partial_acceptance(&speculative);
        assert_eq!(baseline.stats().guessed_tokens, 0);
    }
}

#[test]
fn draft_model_preserves_output_when_either_model_is_recurrent() {
    for (family, draft) in [("llama", "qwen3_5_text"), ("qwen3_5_text", "qwen2")] {
        let baseline = load_cpu(family, |options| (options.speculate, options.max_seq) = (0, Some(100)));
        let speculative =
            load_cpu(family, |options| (options.draft_model, options.max_seq) = (fixture_path(draft), Some(100)));
        assert_eq!(generate_mixed(&speculative), generate_mixed(&baseline), "{family}");
        assert_partial_acceptance(&speculative);
    }
}

#[test]
fn self_drafts_are_all_accepted_when_no_ngram_matches() {
    for family in ["llama", "qwen3_5_text"] {
        let drafting = load_cpu(family, |options| options.draft_model = fixture_path(family));
        let ngram = load_cpu(family, |_| {});
        // The longest prefix of the completion without a repeated bigram.
        let prompt = random_tokens(7, 20);
        let text = [prompt.clone(), generate_ids(&load_cpu(family, |_| {}), greedy(&prompt, 20))].concat();
        let is_new = |&end: &usize| !text[..end - 1].windows(2).any(|pair| *pair == text[end - 2..end]);
        let request = greedy(&prompt, (21..=text.len()).take_while(is_new).count());
        assert_eq!(generate(&drafting, request.clone()), generate(&ngram, request));
        let stats = drafting.stats();
        assert!(stats.accepted_tokens >= 2 && stats.accepted_tokens == stats.guessed_tokens, "{family}: {stats:?}");
        assert_eq!(ngram.stats().guessed_tokens, 0);
    }
}

#[test]
fn next_turn_reuses_cache_without_rejected_drafts() {
    for family in ["llama", "qwen3_5_text"] {
        let engines = [0, 7].map(|speculate| load_cpu(family, |options| options.speculate = speculate));
        let [expected, actual] = engines.each_ref().map(|engine| {
            let generation = engine.generate(sampled(repetitive(1, 60), 1)).unwrap();
            let prompt = generation.prompt_tokens().to_vec();
            generate(engine, greedy(&[prompt, token_ids(&generation.wait().unwrap().tokens)].concat(), 4))
        });
        assert_eq!((&actual, actual.finish.usage.cached_tokens), (&expected, 112), "{family}");
        assert_partial_acceptance(&engines[1]);
    }
}

#[test]
fn benchmark_never_speculates() {
    let engine = load_cpu("llama", |options| options.draft_model = fixture_path("llama"));
    let mut options = BenchOptions::default();
    (options.prompt, options.generate) = (8, 30);
    engine.bench(&options).unwrap();
    assert_eq!(engine.stats().guessed_tokens, 0);
}

#[test]
fn rejects_mismatched_or_missing_draft_model_unless_speculation_is_off() {
    let renamed = copy_tiny_with_bytes("tokenizer.json", |bytes| {
        *bytes = String::from_utf8_lossy(bytes).replace("\"A\":", "\"AA\":").into();
    });
    let empty = tempfile::tempdir().unwrap();
    for (directory, cause) in [(&renamed, "is \"AA\" there and \"A\" in the model"), (&empty, "config.json")] {
        let draft = directory.path().to_str().map(String::from);
        let load_with_draft = |speculate| {
            try_load(TINY_MODEL, |options| (options.draft_model, options.speculate) = (draft.clone(), speculate))
        };
        let error = load_with_draft(7).unwrap_err().to_string();
        assert!(error.starts_with("invalid `draft_model`") && error.contains(cause), "{error}");
        load_with_draft(0).unwrap();
    }
}

#[test]
fn memory_plan_includes_draft_model() {
    let plan = |family: &str, draft_model| {
        let mut options = EngineOptions::default();
        options.draft_model = draft_model;
        Engine::plan(&fixture_path(family).unwrap(), &options, &Gpus::supposing(&[24_000])).unwrap()
    };
    let extra_bytes = plan("llama", fixture_path("qwen2")).total_bytes() - plan("llama", None).total_bytes();
    assert!(extra_bytes > plan("qwen2", None).weight_bytes, "{extra_bytes}");
}

#[test]
fn metrics_count_draft_and_accepted_tokens() {
    let engine = load_cpu("llama", |_| {});
    let server = Running::start(&engine, |_| {});
    generate(&engine, sampled(repetitive(1, 40), 1));
    let (stats, metrics) = (engine.stats(), server.client.get("/metrics").body);
    assert_partial_acceptance(&engine);
    for (name, count) in [("guessed", stats.guessed_tokens), ("accepted", stats.accepted_tokens)] {
        let line = metrics.lines().find(|line| line.starts_with(&format!("metainfer_engine_{name}_tokens_total")));
        assert!(line.is_some_and(|line| line.ends_with(&format!(" {count}"))), "{metrics}");
    }
}
