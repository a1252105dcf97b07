//! Converts values to text as Python's `str` does, in plain output and in every filter or method that does so.
//! MiniJinja differs in the exponents of floats and in which characters of a nested string are escaped.

use minijinja::value::{Kwargs, Rest, Tuple, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value, filters};

use super::limits::{MAX_DEPTH, check_output_length, create_error};
use crate::tokenizer::control::{ESCAPE_CHAR, MARKER_CHAR};

pub(super) fn register_filters(environment: &mut Environment<'static>) {
    environment.set_formatter(|output, state, value| minijinja::escape_formatter(output, state, &stringify(value)?));
    let escape = Value::from_function(filters::escape);
    let text_filters = [
        ("string", Value::from_function(filters::string)),
        ("safe", Value::from_function(filters::safe)),
        ("e", escape.clone()),
        ("escape", escape),
        ("upper", Value::from_function(filters::upper)),
        ("lower", Value::from_function(filters::lower)),
        ("title", Value::from_function(filters::title)),
        ("capitalize", Value::from_function(filters::capitalize)),
        ("trim", Value::from_function(filters::trim)),
    ];
    for (name, filter) in text_filters {
        environment.add_filter(name, move |state: &mut State, value: &Value, arguments: Rest<Value>| {
            filter.call(state, &[&[stringify(value)?], &arguments[..]].concat())
        });
    }
    environment.add_filter("replace", replace_text);
    environment.add_filter("join", join_items);
    let format = Value::from_function(filters::format);
    environment.add_filter("format", move |state: &mut State, pattern: &Value, arguments: Rest<ValueOrKwargs>| {
        let (pattern, mut arguments) = (stringify(pattern)?, arguments.into_values());
        let specifiers = pattern.as_str().unwrap_or_default().replace("%%", "");
        let conversions =
            specifiers.split('%').skip(1).map(|specifier| specifier.chars().find(char::is_ascii_alphabetic));
        for (argument, conversion) in arguments.iter_mut().zip(conversions) {
            if conversion == Some('s') && !specifiers.contains("%(") {
                *argument = stringify(argument)?;
            }
        }
        format.call(state, &[&[pattern], &arguments[..]].concat())
    });
}

fn replace_text(state: &mut State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let mut arguments = Vec::new();
    for (index, name) in ["old", "new", "count"].into_iter().enumerate() {
        let argument = positional.get(index).cloned().or(named.get(name)?);
        arguments.extend(argument.filter(|argument| name != "count" || !argument.is_none()));
    }
    named.assert_all_used()?;
    for argument in arguments.iter_mut().take(2) {
        *argument = stringify(argument)?.to_string().into();
    }
    let text = stringify(value)?.to_string().into();
    minijinja_contrib::pycompat::unknown_method_callback(state, &text, "replace", &arguments)
}

fn join_items(state: &mut State, items: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (separator, attribute, named): (Option<Value>, Option<Value>, Kwargs) = from_args(&arguments)?;
    let separator = separator.or(named.get("d")?).unwrap_or_default();
    let items = match attribute.or(named.get("attribute")?) {
        Some(path) => state.apply_filter("map", &[items.clone(), Kwargs::from_iter([("attribute", path)]).into()])?,
        None => items.clone(),
    };
    named.assert_all_used()?;
    let texts = state.apply_filter("map", &[items, "string".into()])?;
    Value::from_function(filters::join).call(state, &[texts, stringify(&separator)?.to_string().into()])
}

/// The arguments of `pattern.format(...)`, with those of fields such as `{}`, `{0}` and `{name}` as text.
pub(super) fn stringify_format_arguments(pattern: &str, arguments: &[Value]) -> Result<Vec<Value>, Error> {
    let pattern = pattern.replace("{{", "");
    // An argument that any field indexes or formats must keep its type.
    let (mut typed_names, mut next_index) = (Vec::new(), 0..);
    for field in pattern.split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0)) {
        let name = field.split([':', '!', '.', '[']).next().unwrap_or_default();
        let key = if name.is_empty() { next_index.next().unwrap_or(0).to_string() } else { name.to_owned() };
        typed_names.extend((name != field).then_some(key));
    }
    let convert =
        |key: String, value: &Value| if typed_names.contains(&key) { Ok(value.clone()) } else { stringify(value) };
    let (positional, named): (&[Value], Kwargs) = from_args(arguments)?;
    let converted = positional.iter().enumerate().map(|(index, value)| convert(index.to_string(), value));
    let mut converted = converted.collect::<Result<Vec<_>, _>>()?;
    if positional.len() < arguments.len() {
        let pairs =
            named.args().map(|name| Ok((name.to_owned(), convert(name.to_owned(), &named.get::<Value>(name)?)?)));
        converted.push(pairs.collect::<Result<Kwargs, Error>>()?.into());
    }
    Ok(converted)
}

/// `value` as a string if it is a float or a collection. MiniJinja prints every other value as Python does.
pub(super) fn stringify(value: &Value) -> Result<Value, Error> {
    if !is_float(value) && !is_collection(value) {
        return Ok(value.clone());
    }
    let mut text = String::new();
    write_repr(&mut text, value, 0)?;
    Ok(text.into())
}

fn is_float(value: &Value) -> bool {
    value.kind() == ValueKind::Number && !value.is_integer()
}

fn is_collection(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::Iterable) && value.len().is_some()
}

/// Python's `repr` of a float.
pub(super) fn format_float(number: f64) -> String {
    // Rust switches to exponents at the same sizes as Python, but writes them with no sign or padding.
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn write_repr(text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
    check_output_length(text.len())?;
    if depth > MAX_DEPTH {
        return Err(create_error("the value is nested too deeply to print"));
    }
    match value.as_str() {
        Some(string) => write_quoted(text, string),
        None if is_float(value) => text.push_str(&format_float(f64::try_from(value.clone())?)),
        None if is_collection(value) => {
            let is_map = value.kind() == ValueKind::Map;
            let (opening, closing) = match value.downcast_object_ref::<Tuple>() {
                Some(_) if value.len() == Some(1) => ("(", ",)"),
                Some(_) => ("(", ")"),
                None if is_map => ("{", "}"),
                None => ("[", "]"),
            };
            text.push_str(opening);
            for (index, item) in value.try_iter()?.enumerate() {
                text.push_str(if index > 0 { ", " } else { "" });
                write_repr(text, &item, depth + 1)?;
                if is_map {
                    text.push_str(": ");
                    write_repr(text, &value.get_item(&item)?, depth + 1)?;
                }
            }
            text.push_str(closing);
        }
        None if value.is_undefined() => text.push_str("Undefined"),
        None => text.push_str(&value.to_string()),
    }
    Ok(())
}

fn write_quoted(text: &mut String, string: &str) {
    let quote = if string.contains('\'') && !string.contains('"') { '"' } else { '\'' };
    text.push(quote);
    let mut characters = string.chars();
    while let Some(character) = characters.next() {
        // A marker is not part of the text, and must be preserved until tokenization.
        if character == MARKER_CHAR {
            text.push(MARKER_CHAR);
            continue;
        }
        let character = if character == ESCAPE_CHAR { characters.next().unwrap_or(ESCAPE_CHAR) } else { character };
        match (character, u32::from(character)) {
            ('\\' | '\n' | '\r' | '\t', _) => text.extend(character.escape_default()),
            _ if character == quote => text.extend(['\\', quote]),
            _ if is_printable(character) => text.push(character),
            (_, code @ ..=0xff) => text.push_str(&format!("\\x{code:02x}")),
            (_, code @ ..=0xffff) => text.push_str(&format!("\\u{code:04x}")),
            (_, code) => text.push_str(&format!("\\U{code:08x}")),
        }
    }
    text.push(quote);
}

/// Python's `str.isprintable`. `str::escape_debug` has the same rule for every character but a string's first.
fn is_printable(character: char) -> bool {
    match character {
        '\0'..='\x7f' => !character.is_ascii_control(),
        _ => String::from_iter([' ', character]).escape_debug().nth(1) == Some(character),
    }
}
