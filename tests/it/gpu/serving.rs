//! Whole models through the server on the CUDA simulator, compared with the CPU's reference kernels.

use self::Graphs::{Disabled, Enabled};
use super::checkpoints::{EXPERT_COUNT, copy_fixture, create_dense_model, create_expert_model, create_hybrid_model};
use super::simulator::{ScoredTokens, Server, create_prompt, create_request};
use super::*;

const PAGE_SIZE: usize = 16;
const MAX_BATCH: usize = 4;
const F32_TOLERANCE: f64 = 5e-4;
/// Rounding activations to bf16 moves a log-probability by about 0.01, and a broken kernel by about 1.
pub const BF16_TOLERANCE: f64 = 0.05;
/// The fixtures' logits are larger, and so are their rounding errors.
const FIXTURE_BF16_TOLERANCE: f64 = 0.12;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Graphs {
    Enabled,
    Disabled,
}

/// One checkpoint at one precision, on both devices.
struct Comparison {
    simulated: Server,
    reference: Server,
    is_exact: bool,
}

impl Comparison {
    /// At f32 the reference must choose the same tokens. Otherwise it scores the tokens in `actual`.
    #[track_caller]
    fn assert_matches_reference(&self, prompts: &[Vec<u32>], fields: Value, actual: &[ScoredTokens], case: &str) {
        assert_eq!(actual.len(), prompts.len(), "{case}");
        for (prompt, actual) in prompts.iter().zip(actual) {
            if self.is_exact {
                let response = self.reference.post_completion(&create_request(json!(prompt), fields.clone()));
                actual.assert_matches(&ScoredTokens::parse_choices(&response)[0], F32_TOLERANCE, case);
            } else {
                actual.assert_matches(&self.reference.score_tokens(prompt, &actual.ids), BF16_TOLERANCE, case);
            }
        }
    }

    /// Sends `prompts` as one batch, compares the completions, and returns the response.
    #[track_caller]
    fn check_completion(&self, prompts: &[Vec<u32>], fields: Value, case: &str) -> Value {
        let response = self.simulated.post_completion(&create_request(json!(prompts), fields.clone()));
        self.assert_matches_reference(prompts, fields, &ScoredTokens::parse_choices(&response), case);
        response
    }

    fn check_batching(&self) {
        let prompts = [1, 19, 70].map(|length| create_prompt(length as u64, length, 256));
        self.check_completion(&prompts, json!({}), "batched");
    }

    /// A prompt alone, then a longer one that starts with it.
    fn check_prefix_reuse(&self) {
        let prompt = create_prompt(100, 2 * PAGE_SIZE + 9, 256);
        let counts = [2 * PAGE_SIZE + 1, prompt.len()].map(|length| {
            let response = self.check_completion(&[prompt[..length].to_vec()], json!({}), "prefix reuse");
            response["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() as usize
        });
        assert_eq!(counts, [0, 2 * PAGE_SIZE]);
    }

    /// With two tokens to choose from, a text always matches itself, and half of the draft tokens are wrong.
    fn check_speculation(&self) {
        let get_counts = || {
            ["guessed", "accepted"]
                .map(|name| self.simulated.get_metric(&format!("metainfer_engine_{name}_tokens_total")))
        };
        let prompts = [200, 201].map(|seed| create_prompt(seed, 24, 2).iter().map(|id| 70 + id).collect::<Vec<_>>());
        let fields = json!({"max_tokens": 14, "logit_bias": {"70": 100, "71": 100}, "temperature": 5, "seed": 1});
        let before = get_counts();
        self.check_completion(&prompts, fields, "speculation");
        let after = get_counts();
        let (draft_count, accepted_count) = (after[0] - before[0], after[1] - before[1]);
        assert!(0 < accepted_count && accepted_count < draft_count, "{accepted_count} of {draft_count} were accepted");
    }

    /// The prompts fill the cache, and each completion needs one more page. So if all start before any ends,
    /// one of them has been preempted.
    fn check_preemption(&self) {
        let length = self.simulated.get_metric("metainfer_engine_pages") / MAX_BATCH * PAGE_SIZE - 4;
        let prompts: Vec<_> = (300..).take(MAX_BATCH).map(|seed| create_prompt(seed, length, 256)).collect();
        let request = create_request(json!(prompts), json!({"max_tokens": 8, "stream": true}));
        let mut actual: Vec<_> = prompts.iter().map(|_| ScoredTokens::default()).collect();
        for event in self.simulated.client.post(COMPLETIONS, &request).events() {
            let choice = &event["choices"][0];
            actual[choice["index"].as_u64().unwrap() as usize].append_choice(choice);
            let have_all_started = actual.iter().all(|tokens| !tokens.ids.is_empty());
            assert!(choice["finish_reason"].is_null() || have_all_started, "a completion ended before another started");
        }
        assert!(actual.iter().all(|tokens| tokens.ids.len() == 8), "{actual:?}");
        self.assert_matches_reference(&prompts, json!({"max_tokens": 8}), &actual, "preemption");
    }

    /// Requests with different parameters run at once, so that they share steps.
    fn check_sampling(&self) {
        let schema = json!({"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 2, "maxItems": 3});
        let cases = [
            json!({"top_k": 5}),
            json!({"top_p": 0.6, "min_p": 0.1}),
            json!({
                "repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.7,
                "logit_bias": {"40": 7, "41": 7, "42": 7},
            }),
            json!({
                "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}, "ignore_eos": false,
                // Whitespace, which the schema allows without end.
                "logit_bias": {"197": -100, "198": -100, "201": -100, "220": -100},
            }),
        ];
        std::thread::scope(|scope| {
            for (seed, fields) in (400..).zip(cases) {
                scope.spawn(move || {
                    let (case, has_schema) = (fields.to_string(), fields.get("response_format").is_some());
                    let fields = merge_json(json!({"temperature": 0.9, "seed": seed, "max_tokens": 10}), fields);
                    let response = self.check_completion(&[create_prompt(seed, 5, 256)], fields, &case);
                    if has_schema {
                        let text = response["choices"][0]["text"].as_str().unwrap();
                        assert!(serde_json::from_str::<Vec<u8>>(text).expect(text).len() >= 2, "{text}");
                    }
                });
            }
        });
    }
}

fn check_model(model: &Path, precision: &str, graphs: Graphs) {
    println!("precision {precision}, graphs {graphs:?}");
    let max_batch = MAX_BATCH.to_string();
    let flags = ["--precision", precision, "--max-batch", &max_batch, "--max-seq", "256", "--cache-mib", "1"];
    let disabled_features = if graphs == Disabled { "graphs" } else { "" };
    let comparison = Comparison {
        simulated: Server::start_simulated(model, &flags, &[("METAINFER_GPU_DISABLE", disabled_features)]),
        reference: Server::start_reference(model, precision),
        is_exact: precision == "f32",
    };
    let count_calls = || ["graph_launch", "launch flash_attention"].map(|name| comparison.simulated.count_calls(name));
    let counts_after_load = count_calls();
    comparison.check_batching();
    comparison.check_prefix_reuse();
    comparison.check_speculation();
    comparison.check_preemption();
    if comparison.is_exact {
        comparison.check_sampling();
    }
    comparison.simulated.assert_no_warnings();
    let counts = count_calls();
    assert_eq!(counts[0] > counts_after_load[0], graphs == Enabled, "graph launches");
    assert_eq!(counts[1] > counts_after_load[1], !comparison.is_exact, "launches of tensor-core attention");
}

#[test]
fn a_dense_model_matches_the_reference_at_each_precision() {
    let model = create_dense_model();
    for (precision, graphs) in
        [("f32", Enabled), ("f32", Disabled), ("bf16", Enabled), ("int8", Disabled), ("int4", Enabled)]
    {
        check_model(model.path(), precision, graphs);
    }
}

#[test]
fn a_hybrid_model_matches_the_reference_at_each_precision() {
    let model = create_hybrid_model();
    for (precision, graphs) in [("f32", Enabled), ("bf16", Enabled), ("int8", Enabled), ("int4", Disabled)] {
        check_model(model.path(), precision, graphs);
    }
}

#[test]
fn an_expert_model_matches_the_reference_at_each_precision() {
    check_model(create_expert_model(2).path(), "f32", Enabled);
    // Every expert is active, so that rounding cannot change which ones are.
    let model = create_expert_model(EXPERT_COUNT);
    for (precision, graphs) in [("bf16", Disabled), ("int8", Enabled), ("int4", Enabled)] {
        check_model(model.path(), precision, graphs);
    }
}

/// The prompt takes several steps and two pages.
fn check_fixture(name: &str, precision: &str, tolerance: f64) {
    let model = copy_fixture(name);
    let flags = ["--precision", precision, "--max-batch", "1", "--max-seq", "64", "--prefill-chunk", "8"];
    let (simulated, prompt) = (Server::start_simulated(model.path(), &flags, &[]), create_prompt(1, 21, 64));
    simulated.assert_matches_reference(model.path(), precision, &prompt, tolerance, name);
    simulated.assert_no_warnings();
}

/// Each shipped recipe has a fixture of the same name.
fn check_shipped_recipes(precision: &str, tolerance: f64) {
    let notes_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("../notebooks-cn/02_model_specifics");
    let mut names = list_file_names(&notes_directory);
    names.retain(|name| notes_directory.join(name).join("recipes").is_dir());
    assert!(names.contains(&"llama".into()), "{names:?}");
    for name in names {
        check_fixture(&name, precision, tolerance);
    }
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn every_shipped_recipe_matches_the_reference_at_f32() {
    check_shipped_recipes("f32", F32_TOLERANCE);
}

#[test]
fn every_shipped_recipe_matches_the_reference_at_bf16() {
    check_shipped_recipes("bf16", FIXTURE_BF16_TOLERANCE);
}

#[test]
fn gptq_and_awq_checkpoints_match_the_reference() {
    let mut names = list_file_names(fixture(""));
    names.retain(|name| name.starts_with("gptq-") || name.starts_with("awq-"));
    assert!(names.contains(&"awq-4".into()) && names.contains(&"gptq-4-act-order".into()), "{names:?}");
    for name in names {
        check_fixture(&name, "auto", FIXTURE_BF16_TOLERANCE);
    }
}
