//! Structs for JSON that is also relayed. Conversion never fails and loses nothing: an unknown or mistyped field stays
//! in the struct's `extra`, so an upstream receives it, and only code that needs the field rejects it.

use serde_json::{Map, Number, Value};

use super::error::ApiError;
use super::fields::Field;

/// Returns the replacement for a string, if it needs one.
pub(crate) type Rewrite<'a> = &'a dyn Fn(&str) -> Option<String>;

/// The type of a field of a [`json_object`].
pub(crate) trait JsonType: Sized {
    /// Completes "must be ...".
    const EXPECTED: &str;

    /// Moves `value` out if it has this type, and otherwise leaves it unchanged.
    fn take(value: &mut Value) -> Option<Self>;

    /// Applies `rewrite` to every string and key that the client chose.
    fn rewrite_text(&mut self, rewrite: Rewrite);

    /// The error for a value that [`Self::take`] left.
    fn reject(field: &Field) -> ApiError {
        field.expected(Self::EXPECTED)
    }
}

/// Defines a struct with an `Option` for each `"key" => field: Type`, and its conversions from and to JSON.
macro_rules! json_object {
    ($(#[$meta:meta])* struct $name:ident { $($(#[$doc:meta])* $key:literal => $field:ident: $kind:ty,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub(crate) struct $name {
            $($(#[$doc])* pub $field: Option<$kind>,)*
            /// The rest of the JSON, which need not be an object. A null marks the position of each typed field, since
            /// templates print keys in the client's order.
            pub extra: Value,
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: None,)* extra: Map::new().into() }
            }
        }

        impl From<Value> for $name {
            fn from(extra: Value) -> Self {
                let mut object = Self { $($field: None,)* extra };
                for (key, value) in object.extra.as_object_mut().into_iter().flatten() {
                    match key.as_str() {
                        $($key => object.$field = JsonType::take(value),)*
                        _ => {}
                    }
                }
                object
            }
        }

        impl JsonType for $name {
            const EXPECTED: &str = "an object";

            fn take(value: &mut Value) -> Option<Self> {
                value.is_object().then(|| value.take().into())
            }

            fn rewrite_text(&mut self, rewrite: Rewrite) {
                $(self.$field.iter_mut().for_each(|field| field.rewrite_text(rewrite));)*
                rewrite_json(&mut self.extra, rewrite);
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let Value::Object(extra) = &self.extra else { return self.extra.serialize(serializer) };
                let mut map = serializer.serialize_map(None)?;
                for (key, value) in extra {
                    match key.as_str() {
                        $($key if self.$field.is_some() => map.serialize_entry(key, &self.$field)?,)*
                        _ => map.serialize_entry(key, value)?,
                    }
                }
                $(if self.$field.is_some() && !extra.keys().any(|key| key == $key) {
                    map.serialize_entry($key, &self.$field)?;
                })*
                map.end()
            }
        }
    };
}
pub(super) use json_object;

macro_rules! impl_for_variant {
    ($kind:ty, $variant:ident, $expected:literal, $rewrite:expr) => {
        impl JsonType for $kind {
            const EXPECTED: &str = $expected;

            fn take(value: &mut Value) -> Option<Self> {
                match value.take() {
                    Value::$variant(inner) => return Some(inner),
                    other => *value = other,
                }
                None
            }

            fn rewrite_text(&mut self, rewrite: Rewrite) {
                $rewrite(self, rewrite)
            }
        }
    };
}
impl_for_variant!(bool, Bool, "true or false", |_, _| ());
impl_for_variant!(Number, Number, "a number", |_, _| ());
impl_for_variant!(String, String, "a string", rewrite_string);
impl_for_variant!(Map<String, Value>, Object, "an object", rewrite_map);

impl<T: JsonType + From<Value>> JsonType for Vec<T> {
    const EXPECTED: &str = "a list";

    fn take(value: &mut Value) -> Option<Self> {
        let items = std::mem::take(value.as_array_mut()?);
        *value = Value::Null;
        Some(items.into_iter().map(T::from).collect())
    }

    fn rewrite_text(&mut self, rewrite: Rewrite) {
        self.iter_mut().for_each(|item| item.rewrite_text(rewrite));
    }
}

impl<T: JsonType> JsonType for Box<T> {
    const EXPECTED: &str = T::EXPECTED;

    fn take(value: &mut Value) -> Option<Self> {
        T::take(value).map(Box::new)
    }

    fn rewrite_text(&mut self, rewrite: Rewrite) {
        T::rewrite_text(self, rewrite);
    }
}

pub(super) fn rewrite_json(value: &mut Value, rewrite: Rewrite) {
    match value {
        Value::String(text) => rewrite_string(text, rewrite),
        Value::Array(items) => items.iter_mut().for_each(|item| rewrite_json(item, rewrite)),
        Value::Object(fields) => rewrite_map(fields, rewrite),
        _ => {}
    }
}

fn rewrite_string(text: &mut String, rewrite: Rewrite) {
    if let Some(replacement) = rewrite(text) {
        *text = replacement;
    }
}

fn rewrite_map(fields: &mut Map<String, Value>, rewrite: Rewrite) {
    fields.values_mut().for_each(|field| rewrite_json(field, rewrite));
    if fields.keys().any(|key| rewrite(key).is_some()) {
        let rewrite_key = |(key, field): (String, Value)| (rewrite(&key).unwrap_or(key), field);
        *fields = std::mem::take(fields).into_iter().map(rewrite_key).collect();
    }
}
