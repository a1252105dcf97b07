//! Deserializes parsed TOML with typed errors. Those of `toml` are only messages, which name Rust types and quote the
//! value.

use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, Error, Expected, IntoDeserializer, Unexpected, Visitor};
use serde_spanned::de::{SpannedDeserializer, is_spanned};
use toml::Spanned;
use toml::de::DeValue;

#[derive(Debug, thiserror::Error)]
#[error("{problem}")]
pub(super) struct SchemaError {
    /// Of the innermost key or value.
    pub offset: Option<usize>,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Problem {
    #[error("unknown key `{key}`, expected one of `{}`", known.join("`, `"))]
    UnknownKey { key: String, known: &'static [&'static str] },
    #[error("it must be {expected}")]
    Mismatch { expected: String },
    #[error("{0}")]
    Other(String),
}

impl Error for SchemaError {
    fn custom<T: Display>(message: T) -> Self {
        Self { offset: None, problem: Problem::Other(message.to_string()) }
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self { offset: None, problem: Problem::UnknownKey { key: key.to_owned(), known } }
    }

    fn invalid_type(_: Unexpected, expected: &dyn Expected) -> Self {
        Self { offset: None, problem: Problem::Mismatch { expected: expected.to_string() } }
    }

    fn invalid_value(unexpected: Unexpected, expected: &dyn Expected) -> Self {
        Self::invalid_type(unexpected, expected)
    }
}

pub(super) struct ValueDeserializer<'de>(pub Spanned<DeValue<'de>>);

impl<'de> ValueDeserializer<'de> {
    /// `description` replaces serde's name for the expected type, if this value itself is the mismatch.
    fn visit<V: Visitor<'de>>(self, visitor: V, description: Option<&str>) -> Result<V::Value, SchemaError> {
        let offset = self.0.span().start;
        let result = match self.0.into_inner() {
            DeValue::String(text) => visitor.visit_str(&text),
            DeValue::Boolean(flag) => visitor.visit_bool(flag),
            DeValue::Integer(digits) if let Ok(number) = i64::from_str_radix(digits.as_str(), digits.radix()) => {
                visitor.visit_i64(number)
            }
            DeValue::Float(digits) if let Ok(number) = digits.as_str().parse() => visitor.visit_f64(number),
            DeValue::Array(items) => visitor.visit_seq(SeqDeserializer::new(items.into_iter().map(Self))),
            DeValue::Table(table) => {
                visitor.visit_map(MapDeserializer::new(table.into_iter().map(|(key, value)| {
                    (Self(Spanned::new(key.span(), DeValue::String(key.into_inner()))), Self(value))
                })))
            }
            _ => Err(SchemaError::invalid_type(Unexpected::Other("a date or an overflowing number"), &visitor)),
        };
        result.map_err(|mut error| {
            if let (None, Problem::Mismatch { expected }, Some(description)) =
                (error.offset, &mut error.problem, description)
            {
                description.clone_into(expected);
            }
            error.offset.get_or_insert(offset);
            error
        })
    }
}

macro_rules! describe_types {
    ($($method:ident => $description:expr,)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, SchemaError> {
            self.visit(visitor, $description)
        }
    )*};
}

impl<'de> Deserializer<'de> for ValueDeserializer<'de> {
    type Error = SchemaError;

    describe_types! {
        deserialize_any => None,
        deserialize_seq => Some("a list, as in [\"one\", \"two\"]"),
        deserialize_string => Some("text in quotes"),
        deserialize_bool => Some("true or false, with no quotes"),
        deserialize_f64 => Some("a number, with no quotes or unit"),
        deserialize_u16 => Some("a port, with no quotes"),
        deserialize_u32 => Some("a whole number, 0 or more, with no quotes"),
        deserialize_u64 => Some("a whole number, 0 or more, with no quotes"),
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, SchemaError> {
        visitor.visit_some(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, SchemaError> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, SchemaError> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, SchemaError> {
        let span = self.0.span();
        if is_spanned(name) {
            visitor.visit_map(SpannedDeserializer::new(self, span))
        } else {
            self.visit(visitor, None)
        }
    }

    /// Only unit variants are supported.
    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, SchemaError> {
        let offset = Some(self.0.span().start);
        let name: String = serde::Deserialize::deserialize(self)?;
        visitor.visit_enum(name.into_deserializer()).map_err(|error| SchemaError { offset, ..error })
    }

    serde::forward_to_deserialize_any! {
        u8 i8 i16 i32 i64 f32 char str bytes byte_buf unit unit_struct tuple tuple_struct map identifier
    }
}

impl<'de> IntoDeserializer<'de, SchemaError> for ValueDeserializer<'de> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}
