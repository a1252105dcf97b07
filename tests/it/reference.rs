//! The shipped recipes at f32, through the whole engine, against recorded transformers outputs.

use metainfer_core::model::ModelError;
use metainfer_core::{Engine, EngineOptions, LoadError, Precision, Request, Token};
use metainfer_test_support::recording::{Case, Recording, Step, TINY_TOLERANCE, worst_error};

use crate::support::*;

/// Rounding error accumulates over a real model's layers.
const REAL_TOLERANCE: f32 = 0.005;

/// Returns the largest log-probability error. Submits all prompts at once, so that they are batched.
fn measure_max_error(engine: &Engine, prompts: &[Vec<u32>], case: &Case) -> f32 {
    let requests = prompts.iter().zip(&case.answers).map(|(prompt, recorded)| {
        let mut request = Request::tokens(prompt.clone());
        request.max_tokens = Some(recorded.len());
        request.sampling.temperature = Some(0.0);
        request.ignore_eos = true;
        request.logprobs = Some(8);
        request
    });
    let generations = engine.generate_all(requests.collect()).unwrap();
    let errors = generations.into_iter().zip(&case.answers).map(|(generation, recorded)| {
        let actual: Vec<Step> = generation.wait().unwrap().tokens.iter().map(collect_logprobs).collect();
        worst_error(recorded, &actual)
    });
    errors.fold(0.0, f32::max)
}

fn collect_logprobs(token: &Token) -> Step {
    let alternatives = token.top.iter().map(|other| (other.id, other.logprob));
    [(token.id, token.logprob.unwrap())].into_iter().chain(alternatives).collect()
}

fn assert_matches_recording(name: &str) {
    let recording = Recording::read(name);
    let mut mismatches = Vec::new();
    for case in &recording.cases {
        let error = measure_max_error(&load_model(recording.build_directory(case).path()), &recording.prompts, case);
        if error > TINY_TOLERANCE {
            mismatches.push(format!("`{}` is off by {error}", case.name));
        }
    }
    assert!(mismatches.is_empty(), "{name}: {mismatches:#?}");
}

#[test]
fn dense_models_match_transformers() {
    for name in ["llama", "llama-biased", "qwen2", "qwen3", "qwen3-biased"] {
        assert_matches_recording(name);
    }
}

#[test]
fn gptq_matches_transformers_and_stays_packed_by_default() {
    assert_matches_recording("gptq-4");
    let recording = Recording::read("gptq-4");
    let (case, directory) = (&recording.cases[0], fixture("gptq-4"));
    let [packed, unpacked] = [Precision::Auto, Precision::F32]
        .map(|precision| load_with(&directory, |options| options.precision = precision));
    assert!(3 * packed.info().weight_bytes < unpacked.info().weight_bytes);
    assert!(measure_max_error(&packed, &recording.prompts, case) < 0.15);
}

#[test]
fn expert_and_hybrid_models_match_transformers() {
    for name in ["qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"] {
        assert_matches_recording(name);
    }
}

#[test]
fn recordings_detect_missing_rope_scaling_or_sliding_window() {
    for (name, kinds) in [("llama", ["linear", "llama3"]), ("qwen2", ["yarn", "window by list"])] {
        let recording = Recording::read(name);
        for kind in kinds {
            let case = recording.cases.iter().find(|case| case.name == kind).unwrap();
            let directory = recording.build_directory(case);
            edit_json(directory.path().join("config.json"), |config| {
                config["rope_parameters"]["rope_type"] = "default".into();
                config["use_sliding_window"] = false.into();
            });
            let error = measure_max_error(&load_model(&directory), &recording.prompts, case);
            assert!(error > 100.0 * TINY_TOLERANCE, "{kind}");
        }
    }
}

/// Downloads 270 MB into the Hugging Face cache the first time.
#[test]
fn smollm2_matches_transformers() {
    let recording = Recording::read("smollm2");
    let mut options = EngineOptions::from_env();
    options.precision = Precision::F32;
    options.threads = Some(1);
    let engine = match Engine::load(&recording.model, &options) {
        Err(LoadError::Model(error @ (ModelError::Download { .. } | ModelError::NotFound { .. }))) => {
            return skip(error);
        }
        loaded => loaded.unwrap(),
    };
    let error = measure_max_error(&engine, &recording.prompts, &recording.cases[0]);
    assert!(error <= REAL_TOLERANCE, "off by {error}");
}
