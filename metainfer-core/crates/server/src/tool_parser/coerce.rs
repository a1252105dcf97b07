//! Converts an argument to the type that its schema declares. An inconvertible value is left for the client to reject.

use metainfer_util::exact_number;
use serde_json::Value;

use super::literal;
use super::types::{PathSegment, Types};

/// A string may decode to a container of such strings, so the parser's own limit does not bound the total.
const MAX_DEPTH: usize = 32;

/// The argument `key` from its unquoted `text`, as the XML syntax writes it. `None` if that is blank and the type has no
/// blank value: models write an empty element for an argument that they mean to omit.
pub(super) fn read_unquoted(schema: &Value, key: &str, text: &str) -> Option<Value> {
    let mut path = vec![PathSegment::Key(key.to_owned())];
    let types = Types::for_text(schema, &path, text);
    if text.trim().is_empty() && !types.allows_strings() {
        return types.contains(Types::NULL).then_some(Value::Null);
    }
    let Some(mut value) = parse_non_string(text, types) else { return Some(text.into()) };
    coerce_value(&mut value, schema, &mut path);
    Some(value)
}

/// Whether the unquoted `text` has a type that the argument `key` allows.
pub(super) fn matches_type(schema: &Value, key: &str, text: &str) -> bool {
    let types = Types::at_path(schema, &[PathSegment::Key(key.to_owned())]);
    types.allows_strings() || parse_non_string(text, types).is_some()
}

/// Adds or removes quotes in `value`, which is at `path` in the arguments, and in every value inside it.
pub(super) fn coerce_value(value: &mut Value, schema: &Value, path: &mut Vec<PathSegment>) {
    let (types, actual) = (Types::at_path(schema, path), Types::of_value(value));
    if path.len() > MAX_DEPTH {
        return;
    }
    if !types.contains(actual) {
        let converted = match &*value {
            Value::Null | Value::Array(_) | Value::Object(_) => None,
            Value::String(text) if actual == Types::STRING => parse_non_string(text, types),
            scalar => {
                let text = exact_number::unmark(scalar.to_string());
                if types.allows_strings() { Some(text.into()) } else { parse_non_string(&text, types) }
            }
        };
        let Some(converted) = converted else { return };
        *value = converted;
    }
    let mut coerce_child = |segment, child: &mut Value| {
        path.push(segment);
        coerce_value(child, schema, path);
        path.pop();
    };
    match value {
        Value::Array(items) => {
            items.iter_mut().enumerate().for_each(|(index, item)| coerce_child(PathSegment::Index(index), item));
        }
        Value::Object(fields) => {
            fields.iter_mut().for_each(|(key, field)| coerce_child(PathSegment::Key(key.clone()), field));
        }
        _ => {}
    }
}

fn parse_non_string(text: &str, types: Types) -> Option<Value> {
    let text = text.trim();
    let parsed = literal::parse_complete(text);
    if types.allows_strings() {
        // The text is valid as it is, so only an unambiguous literal is converted.
        let is_json = || serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
        let is_unambiguous =
            !text.starts_with('(') && (types != Types::ANY || !text.starts_with(['[', '{']) || is_json());
        let is_allowed = |actual| actual != Types::STRING && types.contains(actual);
        return parsed.filter(|value| is_unambiguous && is_allowed(Types::of_value(value)));
    }
    let value = match parsed {
        Some(value) if types.contains(Types::of_value(&value)) => value,
        Some(Value::String(inner)) if exact_number::get_digits(&inner).is_none() => parse_non_string(&inner, types)?,
        _ => match &*text.to_ascii_lowercase() {
            "true" => true.into(),
            "false" => false.into(),
            "null" | "none" => Value::Null,
            _ => exact_number::to_value(&normalize_number(text, !types.contains(Types::FLOAT))?),
        },
    };
    // `1e5` or `2.5` for an integer is still a number. JSON Schema counts the first as an integer.
    let actual = Types::of_value(&value);
    (types.contains(actual) || actual == Types::FLOAT && types.contains(Types::INTEGER)).then_some(value)
}

/// Converts `+5`, `007`, `.5`, `5.` and `1_000` to JSON numbers. With `as_integer`, also `230.0`.
fn normalize_number(text: &str, as_integer: bool) -> Option<String> {
    let (sign, unsigned) =
        text.strip_prefix('-').map_or(("", text.strip_prefix('+').unwrap_or(text)), |rest| ("-", rest));
    let unsigned = unsigned.replace('_', "");
    let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    if integer.is_empty() && fraction.is_empty() || integer.starts_with('-') {
        return None;
    }
    let integer = Some(integer.trim_start_matches('0')).filter(|digits| !digits.is_empty()).unwrap_or("0");
    let number = match fraction.is_empty() || as_integer && fraction.bytes().all(|digit| digit == b'0') {
        true => format!("{sign}{integer}{exponent}"),
        false => format!("{sign}{integer}.{fraction}{exponent}"),
    };
    exact_number::is_json_number(&number).then_some(number)
}
