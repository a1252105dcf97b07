//! A tiny model of some architecture, with random weights derived from a seed.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use safetensors::tensor::{Dtype, TensorView};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::reference::ReferenceError;

pub(crate) type Shapes = BTreeMap<String, Vec<usize>>;

/// Every proxy model's vocabulary has at least this many tokens.
pub(crate) const VOCABULARY_SIZE: usize = 97;
/// Stored proxy models come from other machines, so their size is untrusted.
const MAX_WEIGHTS: usize = 30_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ProxyModel {
    pub(crate) config: Map<String, Value>,
    pub(crate) seed: u64,
    pub(crate) shapes: Shapes,
}

impl ProxyModel {
    /// Writes a checkpoint that both the engine and transformers can load.
    pub(crate) fn write_temporary_checkpoint(&self) -> Result<TempDir, ReferenceError> {
        let directory = tempfile::tempdir().map_err(ReferenceError::io("make", "a temporary directory"))?;
        self.write_checkpoint(directory.path())
            .map_err(ReferenceError::io("write a proxy model to", directory.path()))?;
        Ok(directory)
    }

    fn write_checkpoint(&self, directory: &Path) -> io::Result<()> {
        let tensors: Vec<(&String, &Vec<usize>, Vec<u8>)> = generate_weights(self.seed, &self.shapes)?
            .map(|(name, shape, values)| (name, shape, values.into_iter().flat_map(f32::to_le_bytes).collect()))
            .collect();
        let views = tensors.iter().map(|(name, shape, bytes)| {
            TensorView::new(Dtype::F32, shape.to_vec(), bytes).map(|view| (name.as_str(), view))
        });
        let views = views.collect::<Result<Vec<_>, _>>().map_err(io::Error::other)?;
        let metadata = [("format".to_owned(), "pt".to_owned())].into();
        let bytes = safetensors::serialize(views, Some(metadata)).map_err(io::Error::other)?;
        fs::write(directory.join("model.safetensors"), bytes)?;
        fs::write(directory.join("config.json"), serde_json::to_vec(&self.config)?)?;

        let words: Map<String, Value> = (0..VOCABULARY_SIZE).map(|id| (format!("w{id}"), id.into())).collect();
        let tokenizer = json!({
            "version": "1.0",
            "pre_tokenizer": {"type": "WhitespaceSplit"},
            "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
        });
        fs::write(directory.join("tokenizer.json"), tokenizer.to_string())
    }
}

/// Generates each tensor's values, large enough to expose a wrong norm, scale or rotation. Stored traces depend on
/// every bit of them, so this function must not change.
pub(crate) fn generate_weights(
    seed: u64,
    shapes: &Shapes,
) -> io::Result<impl Iterator<Item = (&String, &Vec<usize>, Vec<f32>)>> {
    let count = |shape: &[usize]| shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
    if shapes.values().fold(0, |total: usize, shape| total.saturating_add(count(shape))) > MAX_WEIGHTS {
        return Err(io::Error::other(format!("a proxy model has more than {MAX_WEIGHTS} weights")));
    }
    Ok(shapes.iter().map(move |(name, shape)| {
        let (center, spread) = match shape[..] {
            [_, .., inputs] => (0.0, 2.0 / (inputs as f32).sqrt()),
            _ if name.ends_with("bias") => (0.0, 0.3),
            _ => (1.0, 0.5),
        };
        let start = name.bytes().fold(seed, |state, byte| splitmix64(state ^ u64::from(byte)));
        let uniform =
            |index: usize| (splitmix64(start.wrapping_add(index as u64)) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        (name, shape, (0..count(shape)).map(|index| center + spread * uniform(index)).collect())
    }))
}

/// Implemented here, because a crate's generator may change between releases.
pub(super) fn splitmix64(value: u64) -> u64 {
    let value = value.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ value >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ value >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ value >> 31
}
