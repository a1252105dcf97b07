//! Activations of a proxy model on one fixed prompt, reduced to small digests that are sensitive to any error.

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::model::{VOCABULARY_SIZE, splitmix64};

pub(crate) const PROMPT_LENGTH: usize = 40;
/// Sampled token positions. The first few separate errors in values, RoPE and windows: position 0 sees only itself.
pub(super) const POSITIONS: [usize; 8] = [0, 1, 2, 4, 9, 18, 29, PROMPT_LENGTH - 1];
/// Each row is reduced to this many signed sums (a count sketch).
const BUCKET_COUNT: usize = 6;
/// Relative error within which two rows match. It lies between f32 rounding and the wrong GELU variant.
const MATCH_TOLERANCE: f32 = 4e-5;
/// Factor by which another implementation's rounding may exceed a probe's noise, which covers several roundings.
const NOISE_MARGIN: f32 = 2.0;
/// Larger noise comes from a tie between experts, and must not loosen the tolerance further.
const MAX_NOISE: f32 = 2e-3;

pub(crate) fn build_prompt() -> Vec<u32> {
    // The lowest ids are padding and the like.
    let generate_token = |position| 12 + (splitmix64(position) % (VOCABULARY_SIZE as u64 - 12)) as u32;
    (0..PROMPT_LENGTH as u64).map(generate_token).collect()
}

/// One activation of the reference.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ActivationProbe {
    /// 0 for the embedding, then one for each layer, then the head.
    pub(crate) stage: usize,
    /// The module that reads it, or else `embedding`, `output` or `logits`.
    pub(crate) name: String,
    #[serde(rename = "sketch")]
    pub(crate) digest: ActivationDigest,
    /// Relative change under a rounding-sized perturbation of the embedding. Some random layers amplify it 100 times.
    #[serde(default, skip_serializing_if = "is_negligible")]
    pub(super) noise: f32,
}

fn is_negligible(noise: &f32) -> bool {
    NOISE_MARGIN * noise <= MATCH_TOLERANCE
}

impl ActivationProbe {
    /// Like [`ActivationDigest::distance`], over the first `length` tokens and allowing for `noise`.
    pub(crate) fn distance(&self, other: &ActivationDigest, length: usize) -> f32 {
        self.digest.compute_excess_error(other, MATCH_TOLERANCE.max(NOISE_MARGIN * self.noise.min(MAX_NOISE)), length)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ActivationDigest([[f32; BUCKET_COUNT]; POSITIONS.len()]);

impl ActivationDigest {
    /// `rows` are those at [`POSITIONS`].
    pub(super) fn from_sampled_rows<'a>(rows: impl Iterator<Item = &'a [f32]>) -> Self {
        let mut digest = [[0.0; BUCKET_COUNT]; POSITIONS.len()];
        for (sums, row) in digest.iter_mut().zip(rows) {
            for (column, value) in row.iter().enumerate() {
                let hash = splitmix64(column as u64);
                sums[(hash >> 1) as usize % BUCKET_COUNT] += if hash & 1 == 0 { *value } else { -value };
            }
        }
        Self(digest)
    }

    /// `values` has one row per prompt token.
    pub(crate) fn from_activations(values: &[f32]) -> Self {
        let width = values.len() / PROMPT_LENGTH;
        Self::from_sampled_rows(POSITIONS.iter().map(|position| &values[position * width..][..width]))
    }

    /// 0 if `other` matches. Otherwise a sum of logarithms, so that an exact match on one row has a large effect.
    pub(super) fn distance(&self, other: &Self) -> f32 {
        self.compute_excess_error(other, MATCH_TOLERANCE, PROMPT_LENGTH)
    }

    fn compute_excess_error(&self, other: &Self, tolerance: f32, length: usize) -> f32 {
        let size = (self.0.as_flattened().iter().map(|sum| sum * sum).sum::<f32>() / POSITIONS.len() as f32).sqrt();
        let mut distance = 0.0;
        for (expected, other) in self.0.iter().zip(&other.0).take(POSITIONS.partition_point(|&at| at < length)) {
            let error =
                expected.iter().zip(other).map(|(expected, other)| (expected - other).powi(2)).sum::<f32>().sqrt();
            let excess = error / (tolerance * size).max(f32::MIN_POSITIVE);
            distance += if excess.is_finite() { excess.max(1.0).ln() } else { f32::MAX.ln() };
        }
        distance
    }
}

impl Serialize for ActivationDigest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes: Vec<u8> = self.0.as_flattened().iter().flat_map(|sum| sum.to_le_bytes()).collect();
        BASE64_STANDARD.encode(bytes).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ActivationDigest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?).map_err(D::Error::custom)?;
        let mut digest = [[0.0; BUCKET_COUNT]; POSITIONS.len()];
        if bytes.len() != size_of_val(&digest) {
            return Err(D::Error::custom("a proxy model's activations have the wrong length"));
        }
        for (sum, bytes) in digest.as_flattened_mut().iter_mut().zip(bytes.as_chunks().0) {
            *sum = f32::from_le_bytes(*bytes);
        }
        Ok(Self(digest))
    }
}
