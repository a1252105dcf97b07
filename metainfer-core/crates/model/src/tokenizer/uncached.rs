//! A BPE model with its cache of words turned off. The library keeps that cache in each thread that encodes, and frees
//! it only when the thread ends, so a program that loads model after model would grow without bound.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use tokenizers::models::bpe::BPE;
use tokenizers::{Model, ModelWrapper, Result, Token};

/// `Tokenizer` gives no mutable access to its model, so this wrapper disables the cache during deserialization.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct UncachedBpe(BPE);

impl From<UncachedBpe> for ModelWrapper {
    fn from(UncachedBpe(mut model): UncachedBpe) -> Self {
        model.resize_cache(0);
        model.into()
    }
}

impl Model for UncachedBpe {
    type Trainer = <BPE as Model>::Trainer;

    fn tokenize(&self, sequence: &str) -> Result<Vec<Token>> {
        self.0.tokenize(sequence)
    }

    fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    fn id_to_token(&self, id: u32) -> Option<String> {
        self.0.id_to_token(id)
    }

    fn get_vocab(&self) -> HashMap<String, u32> {
        Model::get_vocab(&self.0)
    }

    fn get_vocab_size(&self) -> usize {
        self.0.get_vocab_size()
    }

    fn save(&self, directory: &Path, prefix: Option<&str>) -> Result<Vec<PathBuf>> {
        self.0.save(directory, prefix)
    }

    fn get_trainer(&self) -> Self::Trainer {
        self.0.get_trainer()
    }
}
