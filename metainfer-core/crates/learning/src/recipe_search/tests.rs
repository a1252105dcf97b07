//! Learns from recorded trace datasets of full-size configs, then checks each recipe against separately recorded
//! outputs of a checkpoint with other sizes and constants.

#[path = "../../../../../tests/common/recorded_logits.rs"]
mod recorded_logits;

use std::fs;
use std::sync::LazyLock;

use metainfer_compute::InstructionSet;
use metainfer_test_support::recording::fixture;
use recorded_logits::check_recorded_logits;
use serde_json::{Value, json};

use super::*;
use crate::reference::transformers::Transformers;

const RECORDED_ARCHITECTURES: [&str; 9] =
    ["falcon", "gemma2", "gemma3_text", "gpt_neox", "granite", "mixtral", "olmo2", "phi3", "qwen3_next"];

/// The shipped recipes that the search did not find.
static HANDWRITTEN_RECIPES: LazyLock<Vec<Recipe>> = LazyLock::new(|| {
    let names = ["llama", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"];
    recipe::get_shipped_recipes().iter().filter(|recipe| names.contains(&recipe.name())).cloned().collect()
});

/// A trace dataset whose first proxy model acts as the real model.
struct Fixture {
    dataset: TraceDataset,
    config: Config,
    shapes: Shapes,
}

impl Fixture {
    fn read(name: &str) -> Self {
        Self::read_edited(name, |_| {})
    }

    fn read_edited(name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        let mut dataset = serde_json::from_slice(&fs::read(fixture(&format!("studies/{name}.json"))).unwrap()).unwrap();
        edit(&mut dataset);
        let dataset: TraceDataset = serde_json::from_value(dataset).unwrap();
        let first = dataset.expand_trials().unwrap().swap_remove(0);
        Self { config: Config::from_json(first.config.into()).unwrap(), shapes: first.shapes.clone(), dataset }
    }

    fn build_problem(&self) -> SearchProblem<'_> {
        let Self { dataset, config, shapes } = self;
        SearchProblem { config, shapes, dataset, known: &HANDWRITTEN_RECIPES, open_source: true, seed: 1 }
    }
}

fn learn(problem: &SearchProblem<'_>) -> Result<LearnedRecipe, SearchError> {
    search(problem, &StopFlag::default())
}

/// Learns a recipe, and checks that it accounts for every key, can be rebuilt, and runs every recorded checkpoint.
fn learn_and_check(name: &str) -> Recipe {
    let case = Fixture::read(name);
    let recipe = learn(&case.build_problem()).unwrap().recipe;
    let known = std::slice::from_ref(&recipe);
    assert_eq!(case.dataset.find_unaccounted_keys(&recipe), [""; 0]);
    assert_eq!(rebuild(&SearchProblem { known, open_source: false, ..case.build_problem() }).unwrap().recipe, recipe);
    assert_eq!(check_recorded_logits(name, known, &[InstructionSet::detect_best()]), [""; 0]);
    recipe
}

#[test]
fn learns_sandwich_norms_soft_caps_and_per_layer_windows() {
    learn_and_check("gemma2");
}

#[test]
fn resolves_four_multipliers_with_equal_values() {
    learn_and_check("granite");
}

#[test]
fn learns_fused_matrices_and_disabled_sliding_window() {
    learn_and_check("phi3");
}

#[test]
fn learns_parallel_residual_and_partial_rotary_aliases() {
    learn_and_check("gpt_neox");
}

#[test]
fn learns_post_norms_and_qk_norm_and_pins_unsupported_key() {
    let (case, recipe) = (Fixture::read("olmo2"), learn_and_check("olmo2"));
    let mut values = case.config.values().clone();
    values.insert("is_causal".into(), json!(false));
    let result = recipe::resolve(&[recipe], &Config::from_json(values.into()).unwrap(), &case.shapes, false);
    assert!(result.unwrap_err().to_string().contains("is_causal = false"));
}

#[test]
fn learns_rope_parameters_per_layer_type_and_their_period() {
    learn_and_check("gemma3_text");
}

#[test]
fn learns_experts_with_opaque_tensor_names() {
    learn_and_check("mixtral");
}

#[test]
fn learns_linear_attention_fused_by_head() {
    learn_and_check("qwen3_next");
}

#[test]
fn learns_head_layout_flags_and_pins_alibi() {
    let recipe = learn_and_check("falcon");
    // transformers rounds the slopes to bf16, which keeps those of 8 heads or fewer as they are.
    assert_eq!(recipe.config.pinned.get("alibi"), Some(&json!(false)));
    assert_eq!(check_recorded_logits("falcon-grouped", &[recipe], &[InstructionSet::detect_best()]), [""; 0]);
}

#[test]
fn error_names_unsupported_block_without_proxy_models() {
    let mut case = Fixture::read("olmo2");
    case.dataset.failure = Some("too large".into());
    assert!(learn(&case.build_problem()).unwrap_err().to_string().starts_with("`twins`"));
    case.shapes.insert("model.layers.0.mixer.decay".into(), vec![4]);
    let error = learn(&case.build_problem()).unwrap_err().to_string();
    assert!(error.starts_with("layer 0, `mixer`") && error.ends_with("too large"), "{error}");
}

#[test]
fn learns_similar_architecture_from_logits_only() {
    let case = Fixture::read("phi3");
    let recipe = learn(&SearchProblem { open_source: false, ..case.build_problem() }).unwrap().recipe;
    assert_eq!(check_recorded_logits("phi3", &[recipe], &[InstructionSet::detect_best()]), [""; 0]);
}

#[test]
fn error_names_unassignable_tensors() {
    let case = Fixture::read_edited("olmo2", |dataset| {
        dataset["layouts"][0]["model.layers.1.self_attn.sink_proj.weight"] = json!([5, 96]);
    });
    let Err(SearchError::Unmatched(Mismatch { block, cause, .. }, _)) = learn(&case.build_problem()) else { panic!() };
    assert!(block == "self_attn" && cause.contains("sink_proj"), "{block}: {cause}");
}

#[test]
fn error_names_first_diverging_layer_and_module() {
    let case = Fixture::read_edited("olmo2", |dataset| {
        let probes = dataset["trials"][0]["taps"].as_array_mut().unwrap();
        let index = probes.iter().position(|probe| probe["stage"] == 2 && probe["name"] == "mlp.down_proj").unwrap();
        probes[index]["sketch"] = probes[0]["sketch"].clone();
    });
    let error = learn(&case.build_problem()).unwrap_err();
    assert!(error.to_string().starts_with("layer 1, `mlp.down_proj`"), "{error}");
}

#[test]
fn rebuild_rejects_recipe_with_hardcoded_constants() {
    let case = Fixture::read("granite");
    let mut known = [recipe::get_shipped_recipes().iter().find(|recipe| recipe.name() == "llama").unwrap().clone()];
    known[0].model_types = vec!["granite".into()];
    known[0].attention.scale = serde_json::from_value(json!(1.0)).unwrap();
    let trials = case.dataset.expand_trials().unwrap();
    let configs = [case.config.clone()];
    assert_eq!(Evaluator::new(&case.dataset, &trials, &configs, true).run(&known[0], 0), MatchResult::Exact);
    let rebuilt = rebuild(&SearchProblem { known: &known, ..case.build_problem() });
    assert!(matches!(rebuilt, Err(SearchError::Unmatched(..))));
}

#[test]
fn stopped_search_returns_error() {
    let stop = StopFlag::default();
    stop.stop();
    assert_eq!(search(&Fixture::read("olmo2").build_problem(), &stop).unwrap_err(), SearchError::Stopped);
}

#[test]
#[ignore = "rewrites the studies, and needs torch and transformers in METAINFER_TEST_PYTHON"]
fn record_trace_datasets() {
    let stop = StopFlag::default();
    let mut transformers =
        Transformers::start(std::env::var("METAINFER_TEST_PYTHON").unwrap().as_ref(), &stop).unwrap();
    for name in RECORDED_ARCHITECTURES {
        let config = Config::from_json(json!({"model_type": name})).unwrap();
        let (dataset, held_out) = crate::reference::proxy_models::record(&mut transformers, &config, 1, &stop).unwrap();
        assert_eq!((&dataset.failure, held_out.len()), (&None, 2));
        fs::write(fixture(&format!("studies/{name}.json")), serde_json::to_vec(&dataset).unwrap()).unwrap();
    }
}
