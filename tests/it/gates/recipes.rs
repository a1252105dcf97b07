//! Recipes on the built-in engine: a correct one is proved, and each wrong one fails the matching gate.

use metainfer_core::gates::{GateError, Progress};
use metainfer_core::model::Recipe;
use tempfile::TempDir;

use super::*;

/// The shipped recipe, with the line that starts with each `old` replaced.
fn llama_with(changes: &[(&str, &str)]) -> Candidate {
    let mut lines: Vec<&str> = LLAMA_RECIPE.lines().collect();
    for (old, new) in changes {
        *lines.iter_mut().find(|line| line.starts_with(old)).unwrap() = new;
    }
    Candidate::BuiltIn { recipes: vec![Recipe::parse(&lines.join("\n")).unwrap()] }
}

/// Correct only for models whose epsilon is 0.004, such as the tiny model.
fn with_fixed_epsilon() -> Candidate {
    llama_with(&[("epsilon =", "epsilon = 0.004"), ("rms_norm_eps =", "")])
}

/// Runs the shipped recipe on a modified copy of the tiny model.
fn run_gates_on_copy(model: &TempDir) -> Report {
    run_gates_on(&find_reference(model, RECORDING_PATH).unwrap(), model, &BUILT_IN, |_| {})
}

#[test]
fn shipped_recipe_is_proved_and_each_gate_reports_progress() {
    let (reference, options, mut finished) = (load_recording(), GateOptions::default(), Vec::new());
    let record_progress = |progress| {
        if let Progress::Finished(result) = progress {
            finished.push(result);
        }
    };
    let report =
        gates::run(TINY_MODEL, &BUILT_IN, &reference, &options, &StopFlag::default(), record_progress).unwrap();
    assert!(report.passed && report.proves_recipe, "{report}");
    assert_eq!((report.precision.as_str(), report.recipe.as_deref()), ("f32", Some("llama")));
    assert_eq!(finished, report.gates);
    ["chat", "twins", "config keys"].iter().for_each(|name| assert_passes(&report, name));

    let mut stored = serde_json::to_value(&report).unwrap();
    assert_eq!(serde_json::from_value::<Report>(stored.clone()).unwrap(), report);
    stored["format"] = json!(2);
    assert_contains(serde_json::from_value::<Report>(stored).unwrap_err(), "upgrade MetaInfer");
}

#[test]
fn chat_check_is_skipped_for_base_model() {
    let report = run_gates_on_copy(&copy_tiny_without_template());
    assert!(report.passed, "{report}");
    assert_eq!(get_check(&report, "chat").outcome, Outcome::NotApplicable);
}

#[test]
fn wrong_activation_fails_on_real_weights_and_tiny_models() {
    let report =
        run_gates(&llama_with(&[("activation =", "activation = \"quick_gelu\""), ("hidden_act =", "")]), |_| {});
    assert!(report.gates[0].passed, "{report}");
    assert!(assert_fails(&report, Gate::Correctness, "alone", "differ").starts_with("case 1 ("));
    assert!(assert_fails(&report, Gate::Correctness, "twins", "differ").starts_with("proxy model 1: "));
}

#[test]
fn hard_coded_constant_fails_on_tiny_models_and_in_review() {
    let report = run_gates(&with_fixed_epsilon(), |_| {});
    assert_passes(&report, "batched");
    assert_fails(&report, Gate::Correctness, "twins", "on a proxy model");
    assert_fails(&report, Gate::Review, "config keys", "`rms_norm_eps`");
}

#[test]
fn lower_precision_proves_on_tiny_models_and_confirms_on_real_weights() {
    for precision in [Precision::Bf16, Precision::Int8] {
        let report = run_gates(&BUILT_IN, |options| options.engine.precision = precision);
        assert!(report.proves_recipe && get_check(&report, "alone").summary.contains("mean error"), "{report}");
        assert!(get_check(&report, "twins").summary.contains("limit 0.0005"), "{report}");
    }
}

#[test]
fn recipe_that_breaks_an_earlier_winner_fails_regression() {
    let earlier = run_gates(&BUILT_IN, |_| {}).regression();
    assert_eq!(earlier["cases"], json!([]), "a recording's cases must stay held back");
    let report = run_gates(&BUILT_IN, |options| options.regression = vec![earlier.clone()]);
    assert_passes(&report, "earlier twins");
    let report = run_gates(&with_fixed_epsilon(), |options| options.regression = vec![earlier.clone()]);
    assert_fails(&report, Gate::Regression, "earlier twins", "on a proxy model");
}

#[test]
fn regression_cases_run_only_on_their_original_weights() {
    let mut earlier = run_gates(&BUILT_IN, |_| {}).regression();
    earlier["twins"] = json!([]);
    earlier["cases"] = json!([read_recording()["held_back"]["cases"][1]]);
    assert_passes(&run_gates(&BUILT_IN, |options| options.regression = vec![earlier.clone()]), "earlier cases");

    earlier["cases"][0]["steps"][2][1][1] = json!(-20.0);
    let report = run_gates(&BUILT_IN, |options| options.regression = vec![earlier.clone()]);
    assert!(assert_fails(&report, Gate::Regression, "earlier cases", "differ").contains("completion token 3"));

    earlier["weights"] = json!("of a fine-tune");
    assert!(run_gates(&BUILT_IN, |options| options.regression = vec![earlier]).passed);
}

#[test]
fn unreadable_regression_data_fails_the_gate() {
    let report = run_gates(&BUILT_IN, |options| options.regression = vec![json!({"format": 2})]);
    assert!(assert_fails(&report, Gate::Regression, "earlier cases", "cannot be read").contains("upgrade MetaInfer"));
}

#[test]
fn unused_tensor_fails_every_gate_that_needs_the_engine() {
    let report = run_gates_on_copy(&copy_tiny_with_tensor_names(|name| match name {
        "model.norm.weight" => vec![name.into(), "model.extra.weight".into()],
        _ => vec![name.into()],
    }));
    assert_fails(&report, Gate::Review, "tensors", "model.extra.weight");
    assert_fails(&report, Gate::Correctness, "alone", "could not run");
}

#[test]
fn reference_for_another_model_is_an_error() {
    let (reference, options) = (load_recording(), GateOptions::default());
    let outcome = gates::run(fixture("qwen2"), &BUILT_IN, &reference, &options, &StopFlag::default(), |_| {});
    assert!(matches!(outcome, Err(GateError::OtherModel(_))));
}
