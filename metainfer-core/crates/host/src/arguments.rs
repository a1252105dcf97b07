//! A deserializer for JSON arguments: null means absent, unknown keys are errors, and every error names its option.
//! A single item is accepted for a list, unless it is a number.
//!
//! A field renamed to `...NAME` is a group whose own fields are read from the same object. `#[serde(flatten)]` would
//! lose the option's name in errors, and cannot reject unknown keys when it is nested.

use std::fmt::{self, Display};

use metainfer_server::api_error::create_excerpt;
use serde::de::value::SeqDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, IntoDeserializer, MapAccess, Visitor};
use serde::{Deserializer, forward_to_deserialize_any};
use serde_json::{Map, Value};

pub(super) const GROUP_PREFIX: &str = "...";

type Result<T> = std::result::Result<T, ArgumentError>;

pub(super) fn parse_value<T: DeserializeOwned>(value: Value) -> Result<T> {
    T::deserialize(ValueDeserializer(value))
}

#[derive(Debug)]
pub(super) struct ArgumentError {
    /// The option and the objects that contain it, outermost first.
    path: Vec<String>,
    kind: ErrorKind,
}

#[derive(Debug)]
enum ErrorKind {
    Invalid(String),
    Missing,
    Unknown { expected: Vec<&'static str> },
}

impl Display for ArgumentError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.path.join(".");
        match &self.kind {
            ErrorKind::Invalid(reason) if name.is_empty() => formatter.write_str(reason),
            ErrorKind::Invalid(reason) => write!(formatter, "invalid `{name}`: {reason}"),
            ErrorKind::Missing => write!(formatter, "`{name}` is required"),
            ErrorKind::Unknown { expected } if expected.is_empty() => {
                write!(formatter, "unknown option `{name}`; expected none")
            }
            ErrorKind::Unknown { expected } => {
                write!(formatter, "unknown option `{name}`; expected one of `{}`", expected.join("`, `"))
            }
        }
    }
}

impl std::error::Error for ArgumentError {}

impl de::Error for ArgumentError {
    fn custom<T: Display>(message: T) -> Self {
        Self { path: Vec::new(), kind: ErrorKind::Invalid(reword_error(message.to_string())) }
    }

    fn missing_field(name: &'static str) -> Self {
        Self { path: vec![name.into()], kind: ErrorKind::Missing }
    }
}

/// Replaces the Rust type names in serde's message, and truncates the value that it quotes.
fn reword_error(message: String) -> String {
    let prefixes = ["invalid type: ", "invalid value: ", "unknown variant "];
    let mismatch = prefixes.iter().find_map(|prefix| message.strip_prefix(prefix)?.rsplit_once(", expected "));
    let Some((actual, expected)) = mismatch else { return message };
    let expected = match expected {
        "u16" => "an integer from 0 to 65535",
        "u8" | "u32" | "u64" | "usize" => "a non-negative integer",
        "a nonzero u32" | "a nonzero usize" => "a positive integer",
        "f32" | "f64" => "a number",
        "a sequence" => "a list",
        "path string" => "a path",
        other if other == "a map" || other.starts_with("internally tagged") || other.starts_with("struct ") => {
            "an object"
        }
        other => other,
    };
    format!("expected {expected}, not {}", create_excerpt(actual))
}

/// Reads lists and structs, and leaves every other type to `serde_json`.
struct ValueDeserializer(Value);

impl IntoDeserializer<'_, ArgumentError> for ValueDeserializer {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for ValueDeserializer {
    type Error = ArgumentError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.0.deserialize_any(visitor).map_err(de::Error::custom)
    }

    /// [`Fields`] skips null values.
    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let items = match self.0 {
            Value::Number(_) => return self.deserialize_any(visitor),
            Value::Array(items) => items,
            item => vec![item],
        };
        SeqDeserializer::new(items.into_iter().map(Self)).deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        let variant: String = parse_value(self.0)?;
        visitor.visit_enum(variant.into_deserializer())
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, names: &'static [&str], visitor: V) -> Result<V::Value> {
        let entries = match self.0 {
            Value::Null => Map::new(),
            Value::Object(entries) => entries,
            _ => return Err(de::Error::custom("expected an object with named fields")),
        };
        let mut object = Object { entries, expected: Vec::new() };
        let parsed = object.deserialize_struct("", names, visitor)?;
        match object.entries.keys().next() {
            Some(key) => Err(ArgumentError {
                path: vec![create_excerpt(key)],
                kind: ErrorKind::Unknown { expected: object.expected },
            }),
            None => Ok(parsed),
        }
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        unit unit_struct newtype_struct tuple tuple_struct map identifier ignored_any
    }
}

/// A JSON object from which a struct and its groups remove their fields.
struct Object {
    entries: Map<String, Value>,
    expected: Vec<&'static str>,
}

impl<'de> Deserializer<'de> for &mut Object {
    type Error = ArgumentError;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value> {
        unreachable!("a group must be a struct")
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, names: &'static [&str], visitor: V) -> Result<V::Value> {
        visitor.visit_map(Fields { object: self, names: names.iter(), current: None })
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf
        option unit unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

struct Fields<'a> {
    object: &'a mut Object,
    names: std::slice::Iter<'static, &'static str>,
    /// The field whose key was just read, or `None` for a group.
    current: Option<(&'static str, Value)>,
}

impl<'de> MapAccess<'de> for Fields<'_> {
    type Error = ArgumentError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        for &name in &mut self.names {
            if !name.starts_with(GROUP_PREFIX) {
                self.object.expected.push(name);
                match self.object.entries.shift_remove(name) {
                    None | Some(Value::Null) => continue,
                    Some(value) => self.current = Some((name, value)),
                }
            }
            return seed.deserialize(name.into_deserializer()).map(Some);
        }
        Ok(None)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        let Some((name, value)) = self.current.take() else { return seed.deserialize(&mut *self.object) };
        seed.deserialize(ValueDeserializer(value)).map_err(|mut error| {
            error.path.insert(0, name.into());
            error
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::gates::GateOptions;
    use crate::nomad::NomadOptions;
    use crate::options::WithModel;

    fn get_error<T: DeserializeOwned>(arguments: Value) -> String {
        parse_value::<T>(arguments).err().expect("the arguments are invalid").to_string()
    }

    #[test]
    fn null_is_treated_as_absent() {
        assert!(parse_value::<GateOptions>(json!({"url": null, "engine": {"threads": null, "s3": null}})).is_ok());
        assert_eq!(get_error::<WithModel<GateOptions>>(json!({"model": null})), "`model` is required");
    }

    #[test]
    fn single_item_is_accepted_for_a_list_unless_it_is_a_number() {
        assert_eq!(parse_value::<Vec<String>>(json!("stop")).unwrap(), ["stop"]);
        assert_eq!(get_error::<Vec<u32>>(json!(7)), "expected a list, not integer `7`");
    }

    #[test]
    fn error_names_the_path_through_groups_and_nested_objects() {
        for (engine, expected) in [
            (json!({"threads": -1}), "invalid `engine.threads`: expected a non-negative integer, not integer `-1`"),
            (json!({"s3": {"region": 1}}), "invalid `engine.s3.region`: expected a string, not integer `1`"),
            (json!({"thread": 1}), "unknown option `engine.thread`; expected one of `precision`, "),
            (json!([]), "invalid `engine`: expected an object with named fields"),
        ] {
            let message = get_error::<GateOptions>(json!({"engine": engine}));
            assert!(message.starts_with(expected), "{message}");
        }
    }

    #[test]
    fn error_omits_the_value_of_a_secret() {
        let secret = 123456;
        for mut arguments in [
            json!({"hub_token": secret}),
            json!({"cos": {"secret": secret}}),
            json!({"variables": {"KEY": secret}}),
            json!({"variables": secret.to_string()}),
        ] {
            arguments["config"] = "nomad.toml".into();
            let message = get_error::<NomadOptions>(arguments);
            assert!(message.starts_with("invalid") && !message.contains(&secret.to_string()), "{message}");
        }
    }
}
