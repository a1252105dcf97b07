//! The `tojson` filter, as Python's `json.dumps` writes it. Models were trained on exactly that spacing.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, Value};

use super::limits::{MAX_DEPTH, check_output_length, create_error};
use super::printing::format_float;
use crate::tokenizer::control::{ESCAPE_CHAR, MARKER_CHAR};

/// `tojson(ensure_ascii=False, indent=None, separators=None, sort_keys=False)`, by position or by name.
pub(super) fn tojson(value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments: Vec<Value> = arguments.0.into_iter().map(Value::from).collect();
    let (positional, named): (&[Value], Kwargs) = from_args(&arguments)?;
    let argument = |index: usize, name: &str| -> Result<Option<Value>, Error> {
        Ok(positional.get(index).cloned().or(named.get(name)?).filter(|value| !value.is_none()))
    };
    let indent = argument(1, "indent")?.map(|indent| match indent.as_str() {
        Some(text) => text.to_owned(),
        None => " ".repeat(indent.as_usize().unwrap_or(0).min(256)),
    });
    let (item_separator, key_separator) = match argument(2, "separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let ensure_ascii = argument(0, "ensure_ascii")?.is_some_and(|flag| flag.is_true());
    let sort_keys = argument(3, "sort_keys")?.is_some_and(|flag| flag.is_true());
    named.assert_all_used()?;

    let mut writer = JsonWriter { text: String::new(), ensure_ascii, sort_keys, indent, item_separator, key_separator };
    writer.write_value(value, 0)?;
    Ok(writer.text)
}

struct JsonWriter {
    text: String,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

impl JsonWriter {
    fn write_value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(create_error("the value is nested too deeply for JSON"));
        }
        check_output_length(self.text.len())?;
        match value.kind() {
            ValueKind::String => self.write_string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => self.write_collection(value, None, depth)?,
            ValueKind::Map => self.write_collection(value, Some(value), depth)?,
            _ => self.text.push_str(&format_scalar(value)?),
        }
        Ok(())
    }

    /// Writes a list of `items`, or with `map` an object whose keys they are.
    fn write_collection(&mut self, items: &Value, map: Option<&Value>, depth: usize) -> Result<(), Error> {
        let mut items: Vec<Value> = items.try_iter()?.collect();
        if self.sort_keys && map.is_some() {
            items.sort();
        }
        self.text.push(if map.is_some() { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text.push_str(&self.item_separator);
            }
            self.write_newline(depth + 1);
            if let Some(map) = map {
                self.write_string(&item.as_str().map_or_else(|| format_scalar(item), |key| Ok(key.into()))?);
                self.text.push_str(&self.key_separator);
                self.write_value(&map.get_item(item)?, depth + 1)?;
            } else {
                self.write_value(item, depth + 1)?;
            }
        }
        if !items.is_empty() {
            self.write_newline(depth);
        }
        self.text.push(if map.is_some() { '}' } else { ']' });
        Ok(())
    }

    fn write_newline(&mut self, depth: usize) {
        if let Some(indent) = &self.indent {
            self.text.push('\n');
            self.text.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&mut self, text: &str) {
        let quoted = serde_json::Value::from(text).to_string();
        if !self.ensure_ascii {
            return self.text.push_str(&quoted);
        }
        let mut characters = quoted.chars();
        while let Some(character) = characters.next() {
            // A marker is not part of the text, and must be preserved until tokenization.
            if character < '\u{7f}' || character == MARKER_CHAR {
                self.text.push(character);
                continue;
            }
            let character = if character == ESCAPE_CHAR { characters.next().unwrap_or(ESCAPE_CHAR) } else { character };
            for unit in character.encode_utf16(&mut [0; 2]) {
                self.text.push_str(&format!("\\u{unit:04x}"));
            }
        }
    }
}

fn format_scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::None => Ok("null".into()),
        ValueKind::Plain if super::number::is_exact_number(value) => Ok(value.to_string()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number if value.is_integer() => Ok(value.to_string()),
        ValueKind::Number => {
            Ok(format_float(f64::try_from(value.clone())?).replace("inf", "Infinity").replace("nan", "NaN"))
        }
        kind => Err(create_error(format!("a value that is {kind} cannot be written as JSON"))),
    }
}
