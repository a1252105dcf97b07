//! Which objects under a store's prefix are skipped. A trainer's output directory holds several times the model's size.

use std::collections::BTreeSet;

use metainfer_model::config::CONFIG_FILE;

/// What transformers, accelerate and FSDP save to resume training, without any rank suffix.
const TRAINER_STATE_FILES: &str = "optimizer.pt optimizer.bin scheduler.pt scheduler.bin scaler.pt rng_state.pth \
    random_states.pkl trainer_state.json training_args.bin pytorch_model_fsdp.bin";
/// FSDP's sharded state, without the index suffix.
const TRAINER_STATE_DIRECTORIES: [&str; 2] = ["optimizer", "pytorch_model_fsdp"];
const STEP_DIRECTORIES: [&str; 2] = ["checkpoint", "global_step"];
const METADATA_DIRECTORIES: [&str; 3] = ["wandb", ".git", ".cache"];
const WEIGHT_EXTENSIONS: [&str; 6] = ["bin", "pt", "pth", "ckpt", "h5", "msgpack"];
/// What transformers calls `model.safetensors` in its other formats.
const MODEL_STEMS: [&str; 3] = ["pytorch_model", "tf_model", "flax_model"];

/// Selects the objects to download. An external server may use a layout other than that of transformers.
pub(super) struct Selection {
    has_model: bool,
    /// The directory and the stem of each safetensors file, without its shard number.
    safetensors_stems: BTreeSet<(String, String)>,
}

impl Selection {
    pub fn new<'a>(paths: impl Iterator<Item = &'a str> + Clone) -> Self {
        let has_model = paths.clone().any(|path| path == CONFIG_FILE);
        let stems = paths.filter_map(|path| path.strip_suffix(".safetensors")).map(split_directory);
        let stems = stems.map(|(directory, stem)| (directory.to_owned(), strip_shard_number(stem).to_owned()));
        Self { has_model, safetensors_stems: stems.collect() }
    }

    pub fn is_needed(&self, path: &str) -> bool {
        let (directory, name) = split_directory(path);
        let is_skipped = directory.split('/').any(|part| self.is_skipped_directory(part))
            || is_trainer_state(name)
            || self.is_duplicate(directory, name);
        name.ends_with(".py") || !is_skipped
    }

    fn is_skipped_directory(&self, name: &str) -> bool {
        let stem = strip_number(name);
        let is_state = TRAINER_STATE_DIRECTORIES.contains(&stem) || STEP_DIRECTORIES.contains(&stem);
        METADATA_DIRECTORIES.contains(&name) || self.has_model && stem != name && is_state
    }

    /// Whether safetensors files in `directory` hold the same weights as `name`.
    fn is_duplicate(&self, directory: &str, name: &str) -> bool {
        let Some((stem, extension)) = name.trim_end_matches(".index.json").rsplit_once('.') else { return false };
        let stem = strip_shard_number(stem);
        let has_safetensors = |stem: &str| self.safetensors_stems.contains(&(directory.to_owned(), stem.to_owned()));
        WEIGHT_EXTENSIONS.contains(&extension)
            && (has_safetensors(stem) || MODEL_STEMS.contains(&stem) && has_safetensors("model"))
    }
}

fn is_trainer_state(name: &str) -> bool {
    let (stem, extension) = name.rsplit_once('.').unwrap_or((name, ""));
    let unranked_name = format!("{}.{extension}", strip_number(stem));
    TRAINER_STATE_FILES.split(' ').any(|known| known == unranked_name)
        || name.ends_with("_optim_states.pt")
        || name.starts_with("events.out.tfevents.")
}

fn split_directory(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

/// `model-00001-of-00002` gives `model`.
fn strip_shard_number(stem: &str) -> &str {
    strip_number(stem).strip_suffix("-of").map_or(stem, strip_number)
}

/// `rng_state_3` gives `rng_state`.
fn strip_number(name: &str) -> &str {
    name.trim_end_matches(|character: char| character.is_ascii_digit()).trim_end_matches(['-', '_'])
}
