//! A checkpoint, matched with its recipe.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use metainfer_compute::{Architecture, StoredTensor};
use metainfer_model::recipe::ResolvedRecipe;
use metainfer_model::{Checkpoint, Config, WeightFile, recipe};

use crate::planner::footprint::ModelFootprint;
use crate::weight_cache::CacheKeyInputs;
use crate::{EngineOptions, LoadError};

/// The text that int4 calibration runs on.
pub(super) const CALIBRATION_TEXT: &str = include_str!("calibration.txt");

/// A checkpoint and the architecture that its recipe resolves to. No weight has been read.
pub(crate) struct ModelSource {
    pub recipe: String,
    pub architecture: Architecture,
    pub tensors: HashMap<String, StoredTensor>,
    pub footprint: ModelFootprint,
    pub directory: PathBuf,
    pub config: Config,
    pub files: Vec<WeightFile>,
}

impl ModelSource {
    pub fn get_cache_key_inputs(&self) -> CacheKeyInputs<'_> {
        let Self { directory, config, architecture, files, footprint, .. } = self;
        let is_quantized = footprint.saved_bits.is_some();
        CacheKeyInputs { directory, config, architecture, files, calibration_text: CALIBRATION_TEXT, is_quantized }
    }

    pub fn new(
        directory: &Path,
        config: &Config,
        mut checkpoint: Checkpoint,
        options: &EngineOptions,
    ) -> Result<Self, LoadError> {
        let recipes = [&options.recipes, recipe::get_shipped_recipes()].concat();
        let resolved = recipe::resolve(&recipes, config, &checkpoint.shapes(), options.ignore_pins)?;
        let stored = checkpoint.find_dominant_dtype();
        let files = std::mem::take(&mut checkpoint.files);
        let tensors = checkpoint.into_tensors();
        let footprint = ModelFootprint::new(directory, &resolved, &tensors, stored);
        let (directory, config) = (directory.to_owned(), config.clone());
        let ResolvedRecipe { recipe, architecture, .. } = resolved;
        Ok(Self { recipe, architecture, tensors, footprint, directory, config, files })
    }

    /// Downloads and reads only the config and the headers of the weight files.
    pub fn from_metadata(model: &str, options: &EngineOptions) -> Result<Self, LoadError> {
        let metadata = metainfer_download::fetch_headers(model, &options.hub)?;
        let (config, _) = metainfer_model::read_config(&metadata.path)?;
        Self::new(&metadata.path, &config, Checkpoint::open(&metadata.path)?, options)
    }
}
