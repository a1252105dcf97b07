//! Reads what `record.py` recorded from transformers, rebuilds each case's directory, and compares answers.

use std::fs;
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;
use serde::Deserialize;
use serde_json::{Map, Value};
use tempfile::TempDir;

/// The worst error in a log probability that proves a recipe on a tiny model.
pub const TINY_TOLERANCE: f32 = 0.0005;

/// Tokens with their log probabilities, the likeliest first.
pub type Step = Vec<(u32, f32)>;

#[derive(Deserialize)]
pub struct Recording {
    format: u32,
    /// A directory under `models/`, or a Hugging Face id.
    pub model: String,
    pub prompts: Vec<Vec<u32>>,
    pub cases: Vec<Case>,
}

/// The model with some config keys set or removed, and some tensors dropped.
#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    set: Map<String, Value>,
    unset: Vec<String>,
    drop: Vec<String>,
    /// The greedy steps after each prompt.
    pub answers: Vec<Vec<Step>>,
}

pub fn fixture(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(path)
}

impl Recording {
    pub fn read(name: &str) -> Self {
        let bytes = fs::read(fixture(&format!("references/{name}.json"))).unwrap();
        let recording: Self = serde_json::from_slice(&bytes).unwrap();
        assert_eq!(recording.format, 1);
        assert!(!recording.cases.is_empty() && !recording.prompts.is_empty());
        assert!(recording.cases.iter().all(|case| case.answers.len() == recording.prompts.len()));
        recording
    }

    /// The directory that transformers was given for this case.
    pub fn build_directory(&self, case: &Case) -> TempDir {
        let (saved, directory) = (fixture("models").join(&self.model), TempDir::new().unwrap());
        for entry in fs::read_dir(saved).unwrap().map(Result::unwrap) {
            let bytes = fs::read(entry.path()).unwrap();
            let bytes = match entry.file_name().to_str() {
                Some("config.json") => case.edit_config(&bytes),
                Some("model.safetensors") => case.drop_tensors(&bytes),
                _ => bytes,
            };
            fs::write(directory.path().join(entry.file_name()), bytes).unwrap();
        }
        directory
    }
}

impl Case {
    fn edit_config(&self, saved: &[u8]) -> Vec<u8> {
        let mut config: Map<String, Value> = serde_json::from_slice(saved).unwrap();
        config.retain(|key, _| !self.unset.contains(key));
        config.extend(self.set.clone());
        serde_json::to_vec(&config).unwrap()
    }

    fn drop_tensors(&self, saved: &[u8]) -> Vec<u8> {
        let mut tensors = SafeTensors::deserialize(saved).unwrap().tensors();
        tensors.retain(|(name, _)| !self.drop.contains(name));
        safetensors::serialize(tensors, None).unwrap()
    }
}

/// The worst error in any recorded log probability, or in that of the likeliest token. A token or a step that is
/// missing counts as infinitely wrong, and so does NaN.
pub fn worst_error(recorded: &[Step], found: &[Step]) -> f32 {
    if recorded.is_empty() || recorded.len() != found.len() {
        return f32::INFINITY;
    }
    let errors = recorded.iter().zip(found).flat_map(|(recorded, found)| {
        let score = |token: u32| found.iter().find(|(id, _)| *id == token).map_or(f32::NAN, |&(_, score)| score);
        let best = found.first().map_or(f32::NAN, |&(_, score)| score) - recorded[0].1;
        recorded.iter().map(move |&(token, expected)| score(token) - expected).chain([best])
    });
    errors.map(|error| if error.is_nan() { f32::INFINITY } else { error.abs() }).fold(0.0, f32::max)
}
