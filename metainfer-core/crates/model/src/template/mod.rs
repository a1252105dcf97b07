//! Loads a model's chat template and renders messages with it.

mod concatenation;
mod default_system;
mod json;
mod limits;
mod number;
mod printing;
mod probing;
mod python;

use std::path::Path;

use minijinja::Environment;
use serde_json::{Map, Value};

use super::names::{TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOOL_TEMPLATE_FILE};
use super::tokenizer::TokenizerConfig;
use super::tokenizer::control::remove_markers;
use super::{ModelError, Tokenizer, files};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// A compiled chat template, with its variant for tools if the model has one.
#[derive(Clone, Debug)]
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Without any variant yet. The named tokens of `config` are global variables.
    fn new(config: &TokenizerConfig) -> Result<Self, String> {
        let mut environment = python::create_environment().map_err(|error| error.to_string())?;
        for (name, token) in config.list_named_tokens() {
            environment.add_global(name.to_owned(), token);
        }
        Ok(Self { environment })
    }

    /// `origin` names the source in the error message.
    fn add_variant(mut self, name: &'static str, source: &str, origin: &str) -> Result<Self, String> {
        let result = self.environment.add_template_owned(name, python::preprocess_source(source));
        result.map(|()| self).map_err(|error| format!("the chat template in {origin} is not valid: {error}"))
    }

    pub(super) fn from_source(source: &str, config: &TokenizerConfig) -> Result<Self, String> {
        Self::new(config)?.add_variant(DEFAULT, source, TEMPLATE_FILE)
    }

    /// The error explains why chat is unavailable.
    pub(super) fn open(directory: &Path, config: &TokenizerConfig) -> Result<Self, String> {
        let mut template = Self::new(config)?;
        for (name, file) in [(DEFAULT, TEMPLATE_FILE), (TOOL_USE, TOOL_TEMPLATE_FILE)] {
            // Clients see this message, so it omits the directory.
            let saved = files::read_text(&directory.join(file)).map_err(|error| match error {
                ModelError::Invalid { why: reason, .. } => format!("{file}: {reason}"),
                ModelError::Io { cause, .. } => format!("cannot read {file}: {cause}"),
                other => other.to_string(),
            })?;
            let (source, origin) = match (&saved, find_named_template(config.chat_template(), name)) {
                (Some(source), _) => (source.as_str(), file),
                (None, Some(source)) if name == DEFAULT || !directory.join(TEMPLATE_FILE).exists() => {
                    (source, TOKENIZER_CONFIG_FILE)
                }
                _ if name == DEFAULT => return Err(explain_missing_template(config.chat_template())),
                _ => continue,
            };
            template = template.add_variant(name, source, origin)?;
        }
        Ok(template)
    }

    /// The source of the `tool_use` variant, or else of the default template.
    pub fn get_tool_template_source(&self) -> String {
        let template = self.environment.get_template(TOOL_USE).or_else(|_| self.environment.get_template(DEFAULT));
        template.map(|template| template.source().to_owned()).unwrap_or_default()
    }

    /// The sources of all variants.
    pub(super) fn join_sources(&self) -> String {
        self.environment.templates().map(|(_, template)| template.source().to_owned()).collect()
    }

    /// Renders `messages` with the generation prompt. The template also receives `variables`, such as `tools` or
    /// `enable_thinking`. Control tokens in any input string are tokenized as plain text.
    pub fn render(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Value],
        variables: &Map<String, Value>,
    ) -> Result<RenderedChat, ModelError> {
        let mut context = Map::new();
        context.extend([("tools".into(), Value::Null), ("documents".into(), Value::Null)]);
        context.insert("add_generation_prompt".into(), true.into());
        context.extend(variables.clone());
        context.insert("messages".into(), messages.iter().map(normalize_message).collect());

        let has_tools = context.get("tools").is_some_and(|tools| !tools.is_null());
        let for_tools = self.environment.get_template(TOOL_USE).ok().filter(|_| has_tools);
        let template = for_tools.map_or_else(|| self.environment.get_template(DEFAULT), Ok);
        let context = mark_control_tokens(tokenizer, &context.into());
        let rendered = template.and_then(|template| limits::render_within_limits(&template, context));
        rendered.map(RenderedChat).map_err(|error| {
            let message = match python::get_raised_message(&error) {
                Some(reason) => format!("the model's chat template refuses these messages: {reason}"),
                None => format!("the model's chat template failed on these messages: {error}"),
            };
            ModelError::Template(remove_markers(&message).0)
        })
    }
}

/// A rendered prompt in which user-supplied control tokens are still marked.
pub struct RenderedChat(String);

impl RenderedChat {
    pub fn text(&self) -> String {
        remove_markers(&self.0).0
    }

    pub fn encode(&self, tokenizer: &Tokenizer) -> Result<Vec<u32>, ModelError> {
        tokenizer.encode_marked(&self.0)
    }
}

/// The template called `name`, where `saved` is one template or a collection of named ones.
fn find_named_template<'a>(saved: &'a Value, name: &str) -> Option<&'a str> {
    let source = match saved {
        Value::Array(list) => list.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
        Value::Object(table) => table.get(name)?.as_str(),
        _ => saved.as_str().filter(|_| name == DEFAULT),
    };
    source.filter(|source| !source.is_empty())
}

fn explain_missing_template(saved: &Value) -> String {
    if saved.is_array() || saved.is_object() {
        format!("none of the chat templates in {TOKENIZER_CONFIG_FILE} is named `{DEFAULT}`")
    } else {
        format!(
            "this model has no chat template, in {TEMPLATE_FILE} or {TOKENIZER_CONFIG_FILE}, so it is probably a base model; \
             use completions, or add a {TEMPLATE_FILE} to its directory"
        )
    }
}

/// Like transformers, drops null fields and exposes reasoning under each name that templates read.
fn normalize_message(message: &Value) -> Value {
    let Value::Object(fields) = message else { return message.clone() };
    let mut fields = fields.clone();
    fields.retain(|_, value| !value.is_null());
    let reasoning = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|&key| fields.get(key)).cloned();
    if let Some(reasoning) = reasoning {
        fields.entry("thinking").or_insert_with(|| reasoning.clone());
        fields.insert("reasoning_content".into(), reasoning);
    }
    fields.into()
}

/// Converts `value` for the template, marking the control tokens in every string and key.
fn mark_control_tokens(tokenizer: &Tokenizer, value: &Value) -> minijinja::Value {
    match value {
        Value::Null => ().into(),
        Value::Bool(flag) => (*flag).into(),
        Value::Number(number) => match number.as_i128() {
            Some(integer) => i64::try_from(integer).map_or_else(|_| integer.into(), Into::into),
            None => number.as_f64().into(),
        },
        Value::String(text) => number::ExactNumber::from_marked(text).unwrap_or_else(|| tokenizer.mark(text).into()),
        Value::Array(items) => items.iter().map(|item| mark_control_tokens(tokenizer, item)).collect::<Vec<_>>().into(),
        Value::Object(fields) => minijinja::Value::from_pairs(
            fields.iter().map(|(key, value)| (tokenizer.mark(key), mark_control_tokens(tokenizer, value))),
        ),
    }
}
