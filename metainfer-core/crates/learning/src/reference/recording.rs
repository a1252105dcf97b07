//! A reference stored in a file: traces for the recipe search, and held-out cases for the gates.

use std::path::Path;

use include_dir::{Dir, include_dir};
use metainfer_model::Config;
use metainfer_util::{atomic, stored};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::ReferenceError;
use super::cases::{Case, HeldOutCases};
use super::proxy_models::TraceDataset;
use super::target::ModelUnderTest;

const FORMAT: u64 = 1;
/// Far above any recording, so that a file of weights given by mistake is not read.
const MAX_BYTES: u64 = 256 << 20;
/// Keys that saving a model rewrites, and that do not affect outputs.
const METADATA_KEYS: [&str; 5] = ["_name_or_path", "transformers_version", "dtype", "architectures", "use_cache"];

static SHIPPED: Dir = include_dir!("$CARGO_MANIFEST_DIR/references");

/// Recorded transformers outputs for one model. It replaces transformers for learning and verification, but its prompts
/// are fixed, so it cannot evaluate a candidate whose author has read it.
#[derive(Clone, derive_more::Debug)]
#[debug("Recording {{ weights: {:?}, .. }}", _0.model.weights)]
pub struct Recording(pub(super) RecordingFile);

/// Identifies the recorded model.
#[derive(Clone, Serialize, Deserialize)]
struct Header {
    transformers: String,
    /// The fingerprint of the weights.
    weights: String,
    /// Includes the class's defaults, so that a config with explicit defaults is recognized as the same model.
    config: Map<String, Value>,
    /// The keys of the class that `config.json` left out.
    #[serde(rename = "left_out", default, skip_serializing_if = "Vec::is_empty")]
    omitted_keys: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct RecordingFile {
    format: u64,
    model: Header,
    #[serde(rename = "study")]
    pub(super) dataset: TraceDataset,
    #[serde(rename = "held_back")]
    pub(super) held_out: HeldOutCases,
}

impl Recording {
    pub(super) fn new(
        target: &ModelUnderTest,
        read: &Config,
        version: &str,
        dataset: &TraceDataset,
        held_out: HeldOutCases,
    ) -> Self {
        let mut config = read.values().clone();
        config.extend(target.config.values().clone());
        config.retain(|key, _| !METADATA_KEYS.contains(&key.as_str()));
        let is_omitted = |key: &&String| config.contains_key(*key) && !target.config.values().contains_key(*key);
        let omitted_keys = dataset.class.keys().filter(is_omitted).cloned().collect();
        let model = Header { transformers: version.into(), weights: target.fingerprint.clone(), config, omitted_keys };
        Self(RecordingFile { format: FORMAT, model, dataset: dataset.clone(), held_out })
    }

    /// Writes it as JSON, replacing the file atomically.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), ReferenceError> {
        let path = path.as_ref();
        let write = || atomic::replace(path, serde_json::to_string(&self.0)? + "\n", atomic::Options::durable());
        write().map_err(ReferenceError::io("write", path))
    }

    /// The transformers version that produced it.
    pub fn transformers_version(&self) -> &str {
        &self.0.model.transformers
    }

    /// The number of held-out prompts on the real weights.
    pub fn case_count(&self) -> usize {
        self.0.held_out.cases.len()
    }

    /// The number of held-out proxy models.
    pub fn twin_count(&self) -> usize {
        self.0.held_out.proxy_models.len()
    }

    pub(super) fn read_for_model(path: &Path, target: &ModelUnderTest) -> Result<Self, ReferenceError> {
        let unusable = |reason| ReferenceError::Recording { path: path.to_owned(), why: reason };
        if path.metadata().map_err(ReferenceError::io("read", path))?.len() > MAX_BYTES {
            return Err(unusable(format!("it is over the limit of {} MiB", MAX_BYTES >> 20)));
        }
        let bytes = std::fs::read(path).map_err(ReferenceError::io("read", path))?;
        Self::parse_for_model(&bytes, target).map_err(unusable)
    }

    pub(super) fn find_shipped(target: &ModelUnderTest) -> Option<Self> {
        SHIPPED.files().find_map(|file| Self::parse_for_model(file.contents(), target).ok())
    }

    fn parse_for_model(bytes: &[u8], target: &ModelUnderTest) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }
        let text = metainfer_util::text::decode(bytes).map_err(|error| error.to_string())?;
        let describe_parse_error = |error: serde_json::Error| match error.is_eof() {
            true => "the file is truncated; copy or record it again".to_owned(),
            false => format!("it is not a file from `metainfer reference` ({error})"),
        };
        let Version { format } = serde_json::from_str(text).map_err(describe_parse_error)?;
        stored::check_format(Some(format), FORMAT).map_err(|error| error.to_string())?;
        let RecordingFile { model, dataset, held_out, .. } =
            serde_json::from_str(text).map_err(describe_parse_error)?;
        model.check(target, &dataset)?;
        let proxy_models = held_out.proxy_models.iter().flat_map(|proxy_model| &proxy_model.cases);
        if held_out.cases.is_empty() || !held_out.cases.iter().chain(proxy_models).all(Case::is_valid) {
            return Err("some of its completions are missing; record it again".into());
        }
        Ok(Self(RecordingFile { format: FORMAT, model, dataset, held_out }))
    }
}

impl Header {
    fn check(&self, target: &ModelUnderTest, dataset: &TraceDataset) -> Result<(), String> {
        let (current, model_type) = (target.config.values(), target.config.model_type());
        let recorded_type = self.config.get("model_type").and_then(Value::as_str);
        if let Some(recorded) = recorded_type.filter(|recorded| *recorded != model_type) {
            return Err(format!("it is of a `{recorded}` model, and this one is `{model_type}`"));
        }
        if self.weights != target.fingerprint {
            return Err("it was made from other weights; a fine-tune needs a recording of its own".into());
        }
        // A recipe pins the values in config.json, so it would appear verified for values that were never recorded.
        let affects_output = |key: &String| dataset.may_affect_output(key) && !METADATA_KEYS.contains(&key.as_str());
        for (key, value) in current {
            match self.config.get(key) {
                Some(recorded) if !json_equals(recorded, value) => {
                    return Err(format!("it was made with {key} = {recorded}, and config.json has {value}"));
                }
                None if affects_output(key) && !value.is_null() => {
                    return Err(format!("it was made without {key}, and config.json has {key} = {value}"));
                }
                _ => {}
            }
        }
        let class = &dataset.class;
        let is_explicit =
            self.omitted_keys.iter().filter(|key| affects_output(key)).all(|key| current.contains_key(key));
        for (key, recorded) in self.config.iter().filter(|(key, _)| affects_output(key) && !current.contains_key(*key))
        {
            let is_implied = self.omitted_keys.contains(key)
                || json_equals(recorded, class.default(key))
                // The shapes and the gates show whether a size is derived to the same value.
                || class.default(key).is_null() && class.find_dimension(key).is_some()
                || class.legacy_keys.contains(key) && is_explicit;
            if !is_implied {
                return Err(format!("it was made with {key} = {recorded}, and config.json has no {key}"));
            }
        }
        Ok(())
    }
}

/// Equality, where 1 is 1.0.
fn json_equals(left: &Value, right: &Value) -> bool {
    match (left, right) {
        (Value::Number(left), Value::Number(right)) => left.as_f64() == right.as_f64(),
        (Value::Object(left), Value::Object(right)) => {
            left.len() == right.len()
                && left.iter().all(|(key, left)| right.get(key).is_some_and(|right| json_equals(left, right)))
        }
        _ => left == right,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An unparsable shipped recording would be skipped silently.
    #[test]
    fn shipped_recordings_are_small_and_valid() {
        assert_ne!(SHIPPED.files().count(), 0);
        for file in SHIPPED.files() {
            let read: RecordingFile = serde_json::from_slice(file.contents()).unwrap();
            assert!(file.contents().len() < 512 << 10, "{:?}", file.path());
            assert_eq!(read.format, FORMAT);
            assert!(read.held_out.is_exact && !read.held_out.proxy_models.is_empty());
            assert!(read.held_out.cases.iter().all(Case::is_valid));
        }
    }
}
