//! Runs recipes on the decoder and compares the logits with recordings from transformers. The unit tests of the model
//! and learning crates both include this file.

use std::fs;
use std::path::Path;

use metainfer_compute::{
    Architecture, Device, InstructionSet, KvCacheShape, Logits, Segment, Settings, WeightFormat, Weights,
};
use metainfer_model::recipe::resolve;
use metainfer_model::{Checkpoint, Config, Recipe};
use metainfer_test_support::recording::{Case, Recording, Step, TINY_TOLERANCE, worst_error};

pub const CACHE_SHAPE: KvCacheShape = KvCacheShape { page_count: 20, page_tokens: 16, state_slot_count: 1 };

pub fn load_weights(directory: &Path, kernels: InstructionSet) -> Weights {
    let tensors = Checkpoint::open(directory).unwrap().into_tensors();
    Weights::new(
        tensors,
        Settings { device: Device::Cpu, format: WeightFormat::F32, kernels, threads: 1, tuning: Default::default() },
    )
    .unwrap()
}

pub fn rank_logprobs(logits: &[f32]) -> Step {
    let log_sum_exp = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() as f32;
    let mut step: Step = (0..).zip(logits.iter().map(|logit| logit - log_sum_exp)).collect();
    step.sort_by(|a, b| b.1.total_cmp(&a.1));
    step
}

/// Prefills each prompt, then decodes the recorded tokens one at a time. Returns the largest log-probability error.
pub fn measure_max_error(weights: &mut Weights, architecture: &Architecture, prompts: &[Vec<u32>], case: &Case) -> f32 {
    let mut decoder = weights.build_decoder(architecture, CACHE_SHAPE, &mut |_, _| {}).unwrap();
    let pages: Vec<u32> = (0..CACHE_SHAPE.page_count as u32).rev().collect();
    let errors = prompts.iter().zip(&case.answers).map(|(prompt, recorded)| {
        let (mut actual, mut start, mut tokens) = (Vec::new(), 0, prompt.clone());
        for step in recorded {
            let segment = Segment {
                tokens: &tokens,
                start_position: start,
                block_table: &pages,
                logit_count: 1,
                state_slot: 0,
                prompt_length: prompt.len(),
            };
            decoder.run(&[segment], &mut |logits: Logits<'_>| actual.push(rank_logprobs(logits.values))).unwrap();
            start += tokens.len();
            tokens = vec![step[0].0];
        }
        worst_error(recorded, &actual)
    });
    errors.fold(0.0, f32::max)
}

/// Checks every recorded case of the model `name` that `recipes` cover, and returns the errors of the other cases.
pub fn check_recorded_logits(name: &str, recipes: &[Recipe], levels: &[InstructionSet]) -> Vec<String> {
    let recording = Recording::read(name);
    let mut errors = Vec::new();
    for case in &recording.cases {
        let directory = recording.build_directory(case);
        let config = serde_json::from_slice(&fs::read(directory.path().join("config.json")).unwrap()).unwrap();
        let shapes = Checkpoint::open(directory.path()).unwrap().shapes();
        match resolve(recipes, &Config::from_json(config).unwrap(), &shapes, false) {
            Err(reason) => errors.push(format!("{}: {reason}", case.name)),
            Ok(resolved) => {
                for &kernels in levels {
                    let error = measure_max_error(
                        &mut load_weights(directory.path(), kernels),
                        &resolved.architecture,
                        &recording.prompts,
                        case,
                    );
                    assert!(error <= TINY_TOLERANCE, "{name} `{}` on {} is off by {error}", case.name, kernels.name());
                }
            }
        }
    }
    errors
}
