//! Applies the table of request fields: a field that changes the output is honored or refused by name, never dropped.
//! A field that is not in the table is ignored, since clients add fields of their own.

mod rule;
mod table;
#[cfg(test)]
mod tests;
mod upstream;

use std::collections::HashMap;
use std::sync::LazyLock;

use metainfer_model::ReasoningEffort;
use serde_json::{Map, Value, json};

use self::rule::{Handling, Rule};
use self::table::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, RULES};
pub(crate) use self::upstream::{ServerKind, adapt_to_server, depends_on_server};
use crate::protocol::ApiFormat;
use crate::protocol::error::ApiError;
use crate::protocol::fields::Field;
use crate::protocol::request::Endpoint;

/// The names that are not ignored, each with its rule, by their top-level key.
static INDEX: LazyLock<HashMap<&str, Vec<(&str, &Rule)>>> = LazyLock::new(|| {
    let mut index: HashMap<_, Vec<_>> = HashMap::new();
    for rule in RULES.iter().filter(|rule| rule.handling != Handling::Ignored) {
        for (name, _) in rule.list_names() {
            index.entry(get_top_level_key(name)).or_default().push((name, rule));
        }
    }
    index
});

fn get_top_level_key(name: &str) -> &str {
    name.split_once('.').map_or(name, |(key, _)| key)
}

fn get_entries(key: &str) -> &'static [(&'static str, &'static Rule)] {
    INDEX.get(key).map_or(&[], Vec::as_slice)
}

fn list_rules(name: &str) -> impl Iterator<Item = &'static Rule> {
    get_entries(get_top_level_key(name)).iter().filter(move |(candidate, _)| *candidate == name).map(|&(_, rule)| rule)
}

/// A field of the table that a request has.
struct PresentField<'a> {
    name: &'static str,
    field: Field<'a>,
    rule: &'static Rule,
}

impl PresentField<'_> {
    fn is_neutral(&self) -> bool {
        self.rule.is_neutral(&self.field)
    }
}

fn get_route(endpoint: Endpoint) -> u8 {
    match endpoint {
        Endpoint::Chat => CHAT,
        Endpoint::Completions => COMPLETIONS,
    }
}

/// The fields of `body` that are not ignored, each with its rule for `route`. One that belongs to another route is an
/// error, unless it is neutral.
fn list_present_fields<'a>(body: &'a Field<'a>, route: u8) -> Result<Vec<PresentField<'a>>, ApiError> {
    let mut fields = Vec::new();
    let keys = body.value.as_object().into_iter().flat_map(Map::keys);
    for &(name, rule) in keys.flat_map(|key| get_entries(key)) {
        let field = match body.get_nested(name) {
            // On this route the key is a client-specific field.
            Err(_) if rule.routes & route == 0 => None,
            field => field?,
        };
        let Some(field) = field else { continue };
        let accepts =
            |other: &Rule| other.routes & route != 0 || other.is_ignored_elsewhere || other.is_neutral(&field);
        if rule.routes & route != 0 {
            fields.push(PresentField { name, field, rule });
        } else if !list_rules(name).any(accepts) {
            return Err(field.unsupported("a feature of another route"));
        }
    }
    Ok(fields)
}

/// Rewrites `reasoning` and `thinking` as objects if they are booleans, as some clients send them.
pub(crate) fn expand_boolean_flags(body: &mut Value) {
    if let Some(is_enabled) = body["reasoning"].as_bool() {
        body["reasoning"] = json!({"enabled": is_enabled});
    }
    if let Some(is_enabled) = body["thinking"].as_bool() {
        body["thinking"] = json!({"type": if is_enabled { "enabled" } else { "disabled" }});
    }
}

/// Rejects the fields that the built-in engine cannot honor.
#[cfg(feature = "engine")]
pub(crate) fn check_built_in(body: &Field, endpoint: Endpoint) -> Result<(), ApiError> {
    let fields = list_present_fields(body, get_route(endpoint))?;
    match fields.iter().find(|present| present.rule.handling == Handling::Refused && !present.is_neutral()) {
        Some(present) => Err(present.field.unsupported(present.rule.description)),
        None => Ok(()),
    }
}

/// The chat fields for those of `body` that need no translation, under their primary names. Rejects the fields that a
/// chat request cannot represent.
pub(crate) fn copy_to_chat(body: &Field, format: ApiFormat) -> Result<Value, ApiError> {
    let route = match format {
        ApiFormat::OpenAi(endpoint) => get_route(endpoint),
        ApiFormat::Responses => RESPONSES,
        ApiFormat::Anthropic => MESSAGES,
    };
    let mut chat = json!({});
    for present in list_present_fields(body, route)? {
        let PresentField { name, field, rule } = &present;
        match rule.handling {
            Handling::Translated | Handling::Ignored => {}
            Handling::Refused if present.is_neutral() => {}
            Handling::Refused if rule.routes & CHAT == 0 => return Err(field.unsupported(rule.description)),
            Handling::Honored | Handling::Refused => {
                // A nested alias is this API's own name, which no chat server reads.
                let primary_name = rule.list_synonyms(name).next().map_or(*name, |(primary_name, _)| primary_name);
                let selected = get_aliased(body, name)?.map_or(field.value, |(_, selected)| selected.value);
                set_nested(&mut chat, if name.contains('.') { primary_name } else { name }, selected.clone());
            }
        }
    }
    Ok(chat)
}

/// The field `name` under whichever of its names `body` uses, with that name. A non-neutral value takes precedence,
/// and two non-neutral values must be equal.
pub(crate) fn get_aliased<'a>(body: &'a Field<'a>, name: &str) -> Result<Option<(&'static str, Field<'a>)>, ApiError> {
    let Some(rule) = list_rules(name).next() else { return Ok(None) };
    let mut selected: Option<(&'static str, Field<'a>)> = None;
    for (synonym, _) in rule.list_synonyms(name) {
        let Some(field) = body.get_nested(synonym)? else { continue };
        match selected {
            Some((_, first)) if rule.is_neutral(&field) || first.value == field.value => {}
            Some((first_name, first)) if !rule.is_neutral(&first) => {
                return Err(field.invalid(&format!("and `{first_name}` are the same setting, but their values differ")));
            }
            _ => selected = Some((synonym, field)),
        }
    }
    Ok(selected)
}

/// The value of [`get_aliased`], converted by `read`.
pub(crate) fn read_aliased<'a, T>(
    body: &'a Field<'a>,
    name: &str,
    read: impl FnOnce(&Field<'a>) -> Result<T, ApiError>,
) -> Result<Option<T>, ApiError> {
    get_aliased(body, name)?.map(|(_, field)| read(&field)).transpose()
}

pub(crate) fn read_reasoning_effort(body: &Field) -> Result<Option<ReasoningEffort>, ApiError> {
    let read = |field: &Field| match field.text()? {
        "" | "default" => Ok(None),
        level => level.parse().map(Some).map_err(|_| field.expected("none, minimal, low, medium, high, xhigh or max")),
    };
    Ok(read_aliased(body, "reasoning_effort", read)?.flatten())
}

/// Whether `body` explicitly enables or disables reasoning.
pub(crate) fn read_thinking_flag(body: &Field) -> Result<Option<bool>, ApiError> {
    let from_type = body.get_nested("thinking.type")?.map(|field| field.text()).transpose()?;
    Ok(read_aliased(body, "enable_thinking", Field::boolean)?.or(from_type.map(|kind| kind != "disabled")))
}

/// A JSON schema, which vLLM and SGLang also take as a string.
pub(crate) fn read_schema(field: &Field) -> Result<Value, ApiError> {
    let schema = match field.value {
        Value::String(text) => {
            serde_json::from_str(text).map_err(|error| field.invalid(&format!("is not valid JSON: {error}")))?
        }
        schema => schema.clone(),
    };
    match schema {
        // As in llama.cpp.
        Value::Object(keywords) if keywords.is_empty() => Ok(json!({"type": "object"})),
        Value::Object(_) | Value::Bool(true) => Ok(schema),
        _ => Err(field.expected("a JSON schema")),
    }
}

/// Sets the field `name`, in which a dot selects a nested field.
fn set_nested(body: &mut Value, name: &str, value: Value) {
    match name.split_once('.') {
        None => body[name] = value,
        Some((parent, key)) if body[parent].is_object() => body[parent][key] = value,
        Some((parent, key)) => body[parent] = json!({key: value}),
    }
}
