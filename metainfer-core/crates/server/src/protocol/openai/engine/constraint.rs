//! The fields that constrain the output: `response_format`, and those of vLLM, SGLang and llama.cpp.

use metainfer_engine::{Budget, Grammar, create_regex_rule, format_literal};
use serde_json::{Value, json};

use super::grammar;
use super::tools::{Tools, read_response_schema};
use crate::protocol::error::ApiError;
use crate::protocol::fields::Field;
use crate::protocol::request_fields::{get_aliased, read_schema};
use crate::tool_parser::Syntax;

const MAX_CHOICE_COUNT: usize = 1 << 12;
const MAX_CHOICE_BYTES: usize = 1 << 18;

#[derive(Debug, PartialEq)]
pub(super) struct Constraint {
    /// The name of the request field.
    field: &'static str,
    kind: Kind,
}

#[derive(Debug, PartialEq)]
enum Kind {
    Schema(Value),
    Regex(String),
    Choice(Vec<String>),
}

type Reader = fn(&Field) -> Result<Option<Kind>, ApiError>;

const READERS: [(&str, Reader); 5] = [
    ("response_format", read_response_format),
    ("structured_outputs.json", |field| Ok(Some(Kind::Schema(read_schema(field)?)))),
    ("structured_outputs.json_object", |field| Ok(field.boolean()?.then(|| Kind::Schema(json!({"type": "object"}))))),
    ("structured_outputs.regex", |field| Ok(Some(Kind::Regex(field.text()?.to_owned())))),
    ("structured_outputs.choice", read_choices),
];

impl Constraint {
    pub fn read(body: &Field) -> Result<Option<Self>, ApiError> {
        let mut found: Option<Self> = None;
        for (name, read) in READERS {
            let Some((name, field)) = get_aliased(body, name)?.filter(|(_, field)| field.value != "") else { continue };
            let Some(kind) = read(&field)? else { continue };
            match &found {
                Some(first) if first.kind != kind => {
                    return Err(field.invalid(&format!("cannot be combined with `{}`", first.field)));
                }
                Some(_) => {}
                None => found = Some(Self { field: name, kind }),
            }
        }
        Ok(found)
    }
}

fn read_response_format(format: &Field) -> Result<Option<Kind>, ApiError> {
    // llama.cpp accepts a schema with `json_object`.
    let schema = match format.get("schema").filter(|_| format.value["type"] == "json_object") {
        Some(schema) => Some(read_schema(&schema)?),
        None => read_response_schema(format)?,
    };
    Ok(schema.map(Kind::Schema))
}

fn read_choices(field: &Field) -> Result<Option<Kind>, ApiError> {
    let choices: Vec<String> = field.items()?.map(|item| item.text().map(str::to_owned)).collect::<Result<_, _>>()?;
    if choices.len() > MAX_CHOICE_COUNT || choices.iter().map(String::len).sum::<usize>() > MAX_CHOICE_BYTES {
        return Err(field.invalid(&format!("may have {MAX_CHOICE_COUNT} strings, of {MAX_CHOICE_BYTES} bytes in all")));
    }
    Ok((!choices.is_empty()).then_some(Kind::Choice(choices)))
}

/// The grammar for output under `constraint` that may call `tools`. Errors name the request's own field.
pub(super) fn create_grammar(
    constraint: Option<&Constraint>,
    tools: Option<(&Tools, Syntax)>,
) -> Result<Option<Grammar>, ApiError> {
    let Some(&Constraint { field, ref kind }) = constraint else { return grammar::create_schema_grammar(None, tools) };
    let reject = |reason: &str| ApiError::invalid_field(field, reason);
    let rules = match kind {
        Kind::Schema(schema) => return grammar::create_schema_grammar(Some((field, schema)), tools),
        _ if tools.is_some() => return Err(reject("it cannot be combined with `tools`")),
        Kind::Regex(pattern) => {
            let rule = create_regex_rule(pattern, &mut Budget::default()).map_err(|reason| reject(&reason))?;
            format!("completion: {rule}")
        }
        Kind::Choice(choices) => {
            let literals: Vec<_> = choices.iter().map(|choice| format_literal(choice)).collect();
            format!("completion: CONTENT\nCONTENT: {}", literals.join(" | "))
        }
    };
    Ok(Some(Grammar { field, rules: rules.into(), allows_stops: true }))
}
