//! The model under test: the metadata needed for prompts, and a fingerprint that distinguishes it from its fine-tunes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use metainfer_engine::get_available_memory;
use metainfer_model::{Checkpoint, Config, ModelDirectory, ModelError, Tokenizer};
use sha2::{Digest, Sha256};

use super::client::Client;
use super::prompts::ContextLimits;

/// Tensors are sampled, because reading all of a large model takes minutes.
const SAMPLES_PER_TENSOR: usize = 16;
const VALUES_PER_SAMPLE: usize = 64;
/// For the cache, the activations and the process itself.
const OVERHEAD_BYTES: usize = 1 << 30;

#[derive(Debug)]
pub(crate) struct ModelUnderTest {
    pub(crate) directory: PathBuf,
    pub(crate) config: Config,
    pub(crate) shapes: BTreeMap<String, Vec<usize>>,
    pub(crate) tokenizer: Tokenizer,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) has_chat_template: bool,
    pub(crate) is_stored_in_f32: bool,
    pub(crate) fingerprint: String,
}

impl ModelUnderTest {
    pub(crate) fn open(directory: &Path) -> Result<Self, ModelError> {
        let ModelDirectory { path, config, checkpoint, tokenizer, template, eos_token_ids: end_tokens, .. } =
            ModelDirectory::open(directory)?;
        Ok(Self {
            // Child processes have other working directories.
            directory: std::path::absolute(&path).unwrap_or(path),
            config,
            shapes: checkpoint.shapes(),
            tokenizer,
            end_tokens,
            has_chat_template: template.is_ok(),
            is_stored_in_f32: checkpoint.find_dominant_dtype() == metainfer_compute::StoredType::F32,
            fingerprint: compute_fingerprint(checkpoint),
        })
    }

    /// Whether `directory` holds this model now.
    pub(crate) fn matches_directory(&self, directory: &Path) -> Result<bool, ModelError> {
        let (config, _) = metainfer_model::read_config(directory)?;
        let checkpoint = Checkpoint::open(directory)?;
        Ok(config == self.config
            && checkpoint.shapes() == self.shapes
            && compute_fingerprint(checkpoint) == self.fingerprint)
    }

    /// The context length that `server` reports, or else that of the config.
    pub(crate) fn find_context_length(&self, server: &Client) -> Option<usize> {
        server.get_context_length().or(ContextLimits::from_config(&self.config, None).positions)
    }

    pub(crate) fn count_parameters(&self) -> usize {
        let size = |shape: &Vec<usize>| shape.iter().copied().fold(1, usize::saturating_mul);
        self.shapes.values().map(size).fold(0, usize::saturating_add)
    }

    /// Whether one copy at f32 fits the memory that is free now.
    pub(crate) fn fits_at_f32(&self) -> bool {
        let weights = self.count_parameters().saturating_mul(4);
        self.is_stored_in_f32 || weights.saturating_add(weights.min(OVERHEAD_BYTES)) <= get_available_memory()
    }
}

/// Re-saving a model renames tensors, drops attention masks and writes tied weights once or twice. None of that affects
/// outputs, so the fingerprint covers only the set of values in its vectors and matrices.
fn compute_fingerprint(checkpoint: Checkpoint) -> String {
    let tensors = checkpoint.into_tensors();
    let weights = tensors.values().filter(|tensor| (1..=3).contains(&tensor.shape().len()));
    let digests = weights.map(|tensor| {
        let length: usize = tensor.shape().iter().product();
        let mut values = vec![0.0; length.min(VALUES_PER_SAMPLE)];
        let mut digest = Sha256::new_with_prefix((length as u64).to_le_bytes());
        for sample in 0..SAMPLES_PER_TENSOR {
            tensor.read((length - values.len()) * sample / (SAMPLES_PER_TENSOR - 1), &mut values);
            values.iter().for_each(|value| digest.update(value.to_le_bytes()));
        }
        digest.finalize()
    });
    let combined = digests.collect::<BTreeSet<_>>().iter().fold(Sha256::new(), Digest::chain_update);
    format!("{:x}", combined.finalize())
}
