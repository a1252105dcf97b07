//! A call in the JSON syntax.

use metainfer_util::exact_number;
use serde_json::{Map, Value};

use super::scan::ParseError::{self, Malformed};
use super::scan::Scanner;
use super::types::DeclaredParameters;
use super::{ToolCall, ToolSet, coerce, literal};

/// One call, or a list of them. Without `is_tagged` the text may be ordinary JSON, so validation is stricter.
pub(super) fn parse_calls(
    scanner: &mut Scanner,
    tools: &ToolSet,
    is_tagged: bool,
) -> Result<Vec<ToolCall>, ParseError> {
    if scanner.expect("[").is_err() {
        return Ok(vec![parse_call(scanner, tools, is_tagged)?]);
    }
    let mut calls = vec![parse_call(scanner, tools, is_tagged)?];
    while scanner.expect_any(&[",", "]"])? == "," {
        calls.push(parse_call(scanner, tools, is_tagged)?);
    }
    Ok(calls)
}

fn parse_call(scanner: &mut Scanner, tools: &ToolSet, is_tagged: bool) -> Result<ToolCall, ParseError> {
    let mut inside = *scanner;
    inside.expect("{")?;
    // An early template of Qwen2.5 shows the example call in double braces.
    if inside.0.starts_with('{') {
        *scanner = inside;
        inside.expect("{")?;
    }
    if !is_tagged {
        check_first_field(inside, tools)?;
    }
    let Value::Object(mut fields) = literal::parse_value(scanner, 0)? else { return Err(Malformed) };
    while scanner.expect("}").is_ok() {}

    let name = fields.remove("name");
    let is_name = |name: &&str| !name.is_empty() && exact_number::get_digits(name).is_none();
    let name = name.as_ref().and_then(Value::as_str).filter(is_name).ok_or(Malformed)?;
    let schema = tools.get_schema(name);
    let key = if fields.contains_key("arguments") { "arguments" } else { "parameters" };
    let mut arguments = match fields.remove(key) {
        Some(Value::String(text)) if !text.trim().is_empty() => literal::parse_complete(&text).ok_or(Malformed)?,
        Some(Value::String(_) | Value::Null) | None if is_tagged && fields.is_empty() => Map::new().into(),
        other => other.ok_or(Malformed)?,
    };
    // A misplaced brace leaves an argument outside `arguments`, where it would be lost.
    let declared = DeclaredParameters::from_schema(schema);
    let has_stray_field = fields.keys().any(|key| !is_tagged || declared.names.contains(&key.as_str()));
    // The prompt lists the tools' definitions inside `<tools>`, and a model may repeat one.
    let is_definition = !is_tagged && key == "parameters" && arguments["type"] == "object";
    if !arguments.is_object() || has_stray_field || is_definition {
        return Err(Malformed);
    }
    coerce::coerce_value(&mut arguments, schema, &mut Vec::new());
    Ok(ToolCall::new(name, &arguments))
}

/// Rejects ordinary JSON at its first key or name, so that a stream does not wait for the rest of it.
fn check_first_field(mut scanner: Scanner, tools: &ToolSet) -> Result<(), ParseError> {
    let quote = scanner.expect_any(&["\"", "'"])?;
    let key = scanner.expect_any(&["name", "arguments", "parameters"])?;
    scanner.expect(quote)?;
    scanner.expect(":")?;
    if key == "name" {
        let quote = scanner.expect_any(&["\"", "'"])?;
        let names: Vec<String> = tools.parameters.keys().map(|name| format!("{name}{quote}")).collect();
        scanner.expect_any(&names.iter().map(String::as_str).collect::<Vec<_>>())?;
    }
    Ok(())
}
