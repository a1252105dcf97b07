//! Opens and validates all files of a model directory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use super::names::GENERATION_CONFIG_FILE;
use super::tokenizer::TokenizerConfig;
use super::turns::TurnTokens;
use super::{ChatTemplate, Checkpoint, Config, ModelError, Tokenizer, files, read_config};

/// An opened model directory.
#[derive(Debug)]
pub struct ModelDirectory {
    pub path: PathBuf,
    pub config: Config,
    pub checkpoint: Checkpoint,
    pub tokenizer: Tokenizer,
    /// The error explains why chat is unavailable. Completions need no template.
    pub template: Result<ChatTemplate, String>,
    /// Sorted in ascending order.
    pub eos_token_ids: Vec<u32>,
    pub sampling: SamplingDefaults,
}

/// What `generation_config.json` recommends. Each value is within its valid range.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub top_k: Option<usize>,
    pub do_sample: Option<bool>,
}

impl ModelDirectory {
    pub fn open(path: &Path) -> Result<Self, ModelError> {
        let (config, saved_config) = read_config(path)?;
        let checkpoint = Checkpoint::open(path)?;
        let generation = files::read_json_object(&path.join(GENERATION_CONFIG_FILE))?.unwrap_or_default();
        let tokenizer_config = TokenizerConfig::read(path)?;
        let mut tokenizer = Tokenizer::open(path, &tokenizer_config)?;
        let template = ChatTemplate::open(path, &tokenizer_config);
        let turn_tokens = template.as_ref().map(|template| TurnTokens::find(template, &tokenizer, &tokenizer_config));
        let TurnTokens { mut control_ids, end_of_turn_id } = turn_tokens.unwrap_or_default();

        // Flattening `text_config` overwrites the outer value, so the raw config is read too.
        let configured_ids =
            [config.values(), &saved_config, &generation].into_iter().filter_map(|values| values.get("eos_token_id"));
        let eos_token_ids = collect_eos_token_ids(configured_ids, end_of_turn_id, &tokenizer_config, &tokenizer);
        control_ids.extend(&eos_token_ids);
        tokenizer.set_control_tokens(&control_ids)?;

        let sampling = SamplingDefaults::from_json(&generation);
        Ok(Self { path: path.to_owned(), config, checkpoint, tokenizer, template, eos_token_ids, sampling })
    }
}

/// The token that ends an assistant's turn, for a model that another program serves. `template` overrides the model's.
pub fn find_end_of_turn_id(directory: &Path, template: Option<&str>) -> Option<u32> {
    let config = TokenizerConfig::read(directory).ok()?;
    let template = match template {
        Some(source) => ChatTemplate::from_source(source, &config),
        None => ChatTemplate::open(directory, &config),
    };
    TurnTokens::find(&template.ok()?, &Tokenizer::open(directory, &config).ok()?, &config).end_of_turn_id
}

/// A missed EOS token makes generation run to the length limit, so every ignored value is logged.
fn collect_eos_token_ids<'a>(
    configured_ids: impl Iterator<Item = &'a Value>,
    end_of_turn_id: Option<u32>,
    config: &TokenizerConfig,
    tokenizer: &Tokenizer,
) -> Vec<u32> {
    let mut ids = BTreeSet::from_iter(end_of_turn_id);
    for value in configured_ids.flat_map(|ids| ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice)) {
        match value.as_u64().and_then(|id| u32::try_from(id).ok()) {
            Some(id) => ids.extend([id]),
            None if value.is_null() => {}
            None => tracing::warn!("ignoring the `eos_token_id` {value}, which is not a token id"),
        }
    }
    for token in config.list_eos_tokens() {
        match tokenizer.token_to_id(token) {
            Some(id) => ids.extend([id]),
            None => tracing::warn!("ignoring the `eos_token` {token:?}, which is not in the vocabulary"),
        }
    }
    if ids.is_empty() {
        tracing::warn!(
            "the model defines no EOS token, so completions end only at a stop string or their length limit"
        );
    }
    ids.into_iter().collect()
}

impl SamplingDefaults {
    /// Describes how a request without a temperature is decoded, and the source of that default.
    pub fn describe(&self) -> String {
        let temperature = self.temperature.unwrap_or(1.0);
        let decoding = match temperature {
            0.0 => "greedy".to_owned(),
            _ => format!("sampled at temperature {temperature}"),
        };
        let reason = match self.do_sample {
            Some(do_sample) => format!("as {GENERATION_CONFIG_FILE} sets `do_sample` to {do_sample}"),
            None if temperature == 0.0 => format!("as {GENERATION_CONFIG_FILE} sets `temperature` to 0"),
            None => {
                format!("as in vLLM; transformers would be greedy, since no {GENERATION_CONFIG_FILE} sets `do_sample`")
            }
        };
        format!("requests without a temperature are {decoding}, {reason}")
    }

    fn from_json(generation: &Map<String, Value>) -> Self {
        let read_number = |key: &str, is_valid: fn(f32) -> bool| {
            let value = generation.get(key).filter(|value| !value.is_null())?;
            let number =
                value.as_f64().map(|number| number as f32).filter(|&number| number.is_finite() && is_valid(number));
            if number.is_none() {
                tracing::warn!("ignoring `{key}` in {GENERATION_CONFIG_FILE}: {value} is not a valid value");
            }
            number
        };
        let do_sample = generation.get("do_sample").and_then(Value::as_bool);
        let read_temperature = || read_number("temperature", |temperature| temperature >= 0.0);
        Self {
            temperature: if do_sample == Some(false) { Some(0.0) } else { read_temperature() },
            top_p: read_number("top_p", |top_p| top_p > 0.0 && top_p <= 1.0),
            min_p: read_number("min_p", |min_p| (0.0..=1.0).contains(&min_p)),
            repetition_penalty: read_number("repetition_penalty", |penalty| penalty > 0.0),
            // Both 0 and -1 mean no limit.
            top_k: read_number("top_k", |_| true).map(|top_k| top_k as usize).filter(|&top_k| top_k > 0),
            do_sample,
        }
    }
}
