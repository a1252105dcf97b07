//! Recipe field types: a [`Rule`] and the [`FieldType`] that it must evaluate to.

use std::marker::PhantomData;

use metainfer_compute::{Activation, NormKind, RotaryPairing};
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value as Json, json};

use super::rule::Rule;

/// A recipe field. Literals are type-checked at parse time, and other values when the recipe is resolved.
#[derive(Clone, Debug, PartialEq)]
pub struct Value<T> {
    pub(crate) rule: Rule,
    kind: PhantomData<T>,
}

impl<T> Serialize for Value<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.rule.to_json().serialize(serializer)
    }
}

impl<'de, T: FieldType> Deserialize<'de> for Value<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let rule = Rule::from_json(&Json::deserialize(deserializer)?).map_err(D::Error::custom)?;
        if let Some(invalid) =
            rule.list_constants().into_iter().find(|value| !value.is_null() && T::read(value).is_none())
        {
            return Err(D::Error::custom(format!("expected {}, not {invalid}", T::expected())));
        }
        Ok(Self { rule, kind: PhantomData })
    }
}

/// A module of the checkpoint: written as its name alone, or as a table of `name` and options.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ModuleSpec<Options> {
    /// The name without `.weight` or `.bias`. Null omits the module.
    pub(crate) name: Value<String>,
    pub(crate) options: Options,
}

impl<Options: Serialize> Serialize for ModuleSpec<Options> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut table = Map::from_iter([("name".to_owned(), self.name.rule.to_json())]);
        if let Json::Object(options) = serde_json::to_value(&self.options).map_err(S::Error::custom)? {
            table.extend(options.into_iter().filter(|(_, option)| !option.is_null()));
        }
        if table.len() == 1 { self.name.serialize(serializer) } else { table.serialize(serializer) }
    }
}

impl<'de, Options: DeserializeOwned> Deserialize<'de> for ModuleSpec<Options> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut json = Json::deserialize(deserializer)?;
        let (name, options) = match json.as_object_mut().and_then(|table| table.remove("name")) {
            Some(name) => (name, json),
            None => (json, json!({})),
        };
        Ok(Self {
            name: Value::deserialize(name).map_err(D::Error::custom)?,
            options: Options::deserialize(options).map_err(D::Error::custom)?,
        })
    }
}

/// A type that a field can evaluate to.
pub(crate) trait FieldType: Sized {
    /// Whether the result of arithmetic is rounded down, as Python's `//` and `int` do.
    const IS_INTEGER: bool = false;

    /// Completes "expected ...".
    fn expected() -> String;

    fn read(value: &Json) -> Option<Self>;
}

/// A size or a count.
impl FieldType for usize {
    const IS_INTEGER: bool = true;

    fn expected() -> String {
        format!("a whole number from 1 to {}", u32::MAX)
    }

    fn read(value: &Json) -> Option<Self> {
        NonNegative::read(value).map(|index| index.0).filter(|&count| count > 0)
    }
}

/// An integer that may be 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonNegative(pub(crate) usize);

impl FieldType for NonNegative {
    const IS_INTEGER: bool = true;

    fn expected() -> String {
        format!("a whole number from 0 to {}", u32::MAX)
    }

    fn read(value: &Json) -> Option<Self> {
        let number = value.as_f64()?;
        (number == f64::from(number as u32)).then_some(Self(number as usize))
    }
}

impl FieldType for f64 {
    fn expected() -> String {
        "a number".into()
    }

    fn read(value: &Json) -> Option<Self> {
        value.as_f64().filter(|&number| (number as f32).is_finite())
    }
}

/// A number that is safe to divide by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Positive(pub(crate) f64);

impl FieldType for Positive {
    fn expected() -> String {
        "a number above 0".into()
    }

    fn read(value: &Json) -> Option<Self> {
        f64::read(value).filter(|&number| number as f32 >= f32::MIN_POSITIVE).map(Self)
    }
}

/// As in Python, a number counts as true unless it is 0.
impl FieldType for bool {
    fn expected() -> String {
        "true or false".into()
    }

    fn read(value: &Json) -> Option<Self> {
        value.as_bool().or_else(|| value.as_f64().map(|number| number != 0.0))
    }
}

impl FieldType for String {
    fn expected() -> String {
        "a name".into()
    }

    fn read(value: &Json) -> Option<Self> {
        value.as_str().map(Self::from)
    }
}

impl FieldType for Map<String, Json> {
    fn expected() -> String {
        "a table of the config".into()
    }

    fn read(value: &Json) -> Option<Self> {
        value.as_object().cloned()
    }
}

/// A field type with a fixed set of named values.
pub(crate) trait EnumField: Copy + 'static {
    /// Several names may map to one value.
    const NAMES: &[(&str, Self)];
}

impl<T: EnumField> FieldType for T {
    fn expected() -> String {
        format!("one of {}", T::NAMES.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", "))
    }

    fn read(value: &Json) -> Option<Self> {
        T::NAMES.iter().find(|(name, _)| value == name).map(|&(_, choice)| choice)
    }
}

impl EnumField for NormKind {
    const NAMES: &[(&str, Self)] = &[("rms", Self::Rms), ("layer", Self::Layer)];
}

impl EnumField for RotaryPairing {
    const NAMES: &[(&str, Self)] = &[("halves", Self::Halves), ("interleaved", Self::Interleaved)];
}

/// The names are those of transformers, so that a config key can supply them.
impl EnumField for Activation {
    const NAMES: &[(&str, Self)] = &[
        ("silu", Self::Silu),
        ("swish", Self::Silu),
        ("gelu", Self::Gelu),
        ("gelu_python", Self::Gelu),
        ("gelu_pytorch_tanh", Self::GeluTanh),
        ("gelu_python_tanh", Self::GeluTanh),
        ("gelu_new", Self::GeluTanh),
        ("gelu_fast", Self::GeluTanh),
        ("gelu_accurate", Self::GeluTanh),
        ("quick_gelu", Self::QuickGelu),
        ("relu", Self::Relu),
        ("relu2", Self::ReluSquared),
        ("sigmoid", Self::Sigmoid),
    ];
}
