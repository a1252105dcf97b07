//! The Jinja dialect that transformers renders chat templates in.

use std::error::Error as _;
use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Tuple, ValueKind, from_args};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, State, Value};

use super::limits::{FUEL, create_error};
use super::{concatenation, printing};

pub(super) fn create_environment() -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_auto_escape_callback(|_| AutoEscape::None);
    environment.set_debug(false);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(call_python_method);
    printing::register_filters(&mut environment);
    environment.add_filter("tojson", super::json::tojson);
    environment.add_function("raise_exception", raise_exception);
    environment.add_function("strftime_now", strftime_now);
    // These three tests behave differently in Python, and templates rely on that, as in `tools is iterable`.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| {
        matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
            // A slice or a sum of lists is lazy here, and a list in Python.
            || value.kind() == ValueKind::Iterable && value.len().is_some()
    });
    environment.add_test("number", |value: &Value| {
        matches!(value.kind(), ValueKind::Number | ValueKind::Bool) || super::number::is_exact_number(value)
    });
    Ok(environment)
}

/// Normalizes line endings like Jinja. `{% generation %}` only matters in training, so it becomes a `with` block.
pub(super) fn preprocess_source(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let pieces = source.split("{%").enumerate().map(|(index, piece)| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        if index > 0 && matches!(tag, Some("generation" | "endgeneration")) {
            piece.replacen("generation", "with", 1)
        } else {
            piece.to_owned()
        }
    });
    concatenation::stringify_operands(&pieces.collect::<Vec<_>>().join("{%"))
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct RaisedException(String);

fn raise_exception(message: &Value) -> Result<Value, Error> {
    Err(Error::from(ErrorKind::InvalidOperation)
        .with_source(RaisedException(printing::stringify(message)?.to_string())))
}

/// The template's own message, if it called `raise_exception`.
pub(super) fn get_raised_message(error: &Error) -> Option<&str> {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.find_map(|cause| cause.downcast_ref::<RaisedException>()).map(|raised| raised.0.as_str())
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| create_error(format!("{format:?} is not a date format")))?;
    Ok(text)
}

/// Python methods: those of `pycompat`, plus the string methods that it lacks or implements partially.
fn call_python_method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let get_string_argument = || from_args::<(&str,)>(arguments).map(|(text,)| text);
    let create_triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Ok(match (value.as_str(), name) {
        (Some(text), "removeprefix") => text.strip_prefix(get_string_argument()?).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(get_string_argument()?).unwrap_or(text).into(),
        (Some(text), "partition") => {
            let separator = get_string_argument()?;
            create_triple(text.split_once(separator).map_or([text, "", ""], |(head, tail)| [head, separator, tail]))
        }
        (Some(text), "rpartition") => {
            let separator = get_string_argument()?;
            create_triple(text.rsplit_once(separator).map_or(["", "", text], |(head, tail)| [head, separator, tail]))
        }
        (Some(text), "format") => {
            let arguments = printing::stringify_format_arguments(text, arguments)?;
            minijinja_contrib::pycompat::unknown_method_callback(state, value, name, &arguments)?
        }
        (Some(text), "split" | "rsplit") => split(text, name == "rsplit", arguments)?,
        (Some(text), "index" | "rindex") => {
            let found =
                if name == "index" { text.find(get_string_argument()?) } else { text.rfind(get_string_argument()?) };
            let offset = found.ok_or_else(|| create_error("substring not found"))?;
            text[..offset].chars().count().into()
        }
        _ => minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments)?,
    })
}

/// `split(sep=None, maxsplit=-1)`, by position or by name.
fn split(text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, limit, named): (Option<&str>, Option<i64>, Kwargs) = from_args(arguments)?;
    let limit = limit.or(named.get("maxsplit")?).and_then(|limit| usize::try_from(limit).ok());
    let count = limit.map_or(usize::MAX, |limit| limit.saturating_add(1));
    let mut parts: Vec<&str> = match separator.or(named.get("sep")?) {
        Some("") => return Err(create_error("empty separator")),
        Some(separator) if from_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => split_whitespace(text, from_end, count),
    };
    named.assert_all_used()?;
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect::<Vec<_>>().into())
}

/// Splits into at most `count` parts. The last part is the remainder.
fn split_whitespace(mut text: &str, from_end: bool, count: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = if from_end { text.trim_end() } else { text.trim_start() };
        let split = if from_end {
            text.rsplit_once(char::is_whitespace).map(|(rest, word)| (word, rest))
        } else {
            text.split_once(char::is_whitespace)
        };
        let Some((word, rest)) = split.filter(|_| words.len() + 1 < count) else { break };
        words.push(word);
        text = rest;
    }
    words.extend((!text.is_empty()).then_some(text));
    words
}
