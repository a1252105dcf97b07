//! Typed access to a JSON request. Null means absent, and every error has the full path of its field,
//! as in `messages[2].content[0].text`.

use std::borrow::Cow;

use serde_json::{Map, Value};

use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::typed_json::JsonType;

/// Parses `body` as a JSON object. serde_json rejects nesting deeper than 127 levels.
pub(crate) fn parse(body: &[u8]) -> Result<Value, ApiError> {
    let invalid = |reason: String| ApiError::new(400, "invalid_json", format!("the request body {reason}"));
    let text = str::from_utf8(body)
        .map_err(|error| invalid(format!("is not valid UTF-8, from byte {} on", error.valid_up_to())))?;
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Err(invalid("is empty, and must be a JSON object".to_owned()));
    }
    match serde_json::from_str(text).or_else(|_| serde_json::from_str(&replace_unpaired_surrogates(text))) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(other) => Err(invalid(format!("must be a JSON object, not {}", describe(&other)))),
        Err(error) => Err(invalid(format!("is not valid JSON: {error}"))),
    }
}

/// The document `json` with U+FFFD for each escaped surrogate that lacks its pair, as when a JavaScript client
/// truncates a string inside an emoji. Offsets stay the same.
pub(crate) fn replace_unpaired_surrogates(json: &str) -> Cow<'_, str> {
    const ESCAPE_LENGTH: usize = r"\ud83d".len();
    let read_code_unit = |start: usize| {
        let digits = json.get(start..start + ESCAPE_LENGTH)?.strip_prefix("\\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let (mut replaced, mut index) = (Cow::Borrowed(json), 0);
    while let Some(offset) = json.as_bytes().get(index..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        let start = index + offset;
        index = match (read_code_unit(start), read_code_unit(start + ESCAPE_LENGTH)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => start + 2 * ESCAPE_LENGTH,
            (Some(0xd800..=0xdfff), _) => {
                replaced.to_mut().replace_range(start..start + ESCAPE_LENGTH, r"\ufffd");
                start + ESCAPE_LENGTH
            }
            // Past the escaped character, which may be a backslash.
            _ => start + 2,
        };
    }
    replaced
}

/// A string or number as text, since other programs write ports and names as either. Empty for any other type.
pub fn text(value: &Value) -> String {
    match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Number(number) => number.to_string(),
        _ => String::new(),
    }
}

pub fn some_text(value: &Value) -> Option<String> {
    Some(text(value)).filter(|text| !text.is_empty())
}

/// A JSON value and its path. The path is formatted only for an error, since a prompt has thousands of items.
#[derive(Clone, Copy)]
pub(crate) struct Field<'a> {
    pub value: &'a Value,
    location: Location<'a>,
}

#[derive(Clone, Copy)]
enum Location<'a> {
    Root,
    Key(&'a Field<'a>, &'a str),
    Index(&'a Field<'a>, usize),
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, location: Location::Root }
    }

    pub fn get(&'a self, key: &'a str) -> Option<Self> {
        self.value.get(key).filter(|value| !value.is_null()).map(|value| self.locate(key, value))
    }

    /// As [`Self::get`], where a dot in `name` selects a nested field.
    pub fn get_nested(&'a self, name: &'a str) -> Result<Option<Self>, ApiError> {
        let Some((parent_key, key)) = name.split_once('.') else { return Ok(self.get(name)) };
        let value = self.optional(parent_key, Self::object)?.and_then(|parent| parent.get(key));
        Ok(value.filter(|value| !value.is_null()).map(|value| self.locate(name, value)))
    }

    pub fn required(&'a self, key: &'a str) -> Result<Self, ApiError> {
        self.get(key).ok_or_else(|| self.locate(key, &Value::Null).invalid("is required"))
    }

    /// The path of `key`, with `value`. It is for a typed field, which has been moved out of this JSON.
    pub fn locate(&'a self, key: &'a str, value: &'a Value) -> Self {
        Self { value, location: Location::Key(self, key) }
    }

    pub fn locate_item(&'a self, index: usize, value: &'a Value) -> Self {
        Self { value, location: Location::Index(self, index) }
    }

    /// `typed`, the field `key` of the struct whose `extra` this is, unless the client's value had another type.
    pub fn validate<'t, T: JsonType>(&self, key: &str, typed: &'t Option<T>) -> Result<Option<&'t T>, ApiError> {
        match typed {
            Some(typed) => Ok(Some(typed)),
            None => self.optional(key, |mistyped| Err(T::reject(mistyped))),
        }
    }

    /// As [`Self::validate`], for a required field.
    pub fn require<'t, T: JsonType>(&self, key: &str, typed: &'t Option<T>) -> Result<&'t T, ApiError> {
        match typed {
            Some(typed) => Ok(typed),
            None => Err(T::reject(&self.required(key)?)),
        }
    }

    /// As [`Self::optional`], for a typed scalar, so that `read` words the errors for both its type and its range.
    pub fn read_scalar<T>(
        &self,
        key: &str,
        typed: &Option<impl Clone + Into<Value>>,
        read: impl FnOnce(&Field) -> Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        match typed {
            Some(typed) => read(&self.locate(key, &typed.clone().into())).map(Some),
            None => self.optional(key, |field| read(field)),
        }
    }

    /// The field `key`, if present, converted by `read`.
    pub fn optional<T>(
        &'a self,
        key: &'a str,
        read: impl FnOnce(&Self) -> Result<T, ApiError>,
    ) -> Result<Option<T>, ApiError> {
        self.get(key).as_ref().map(read).transpose()
    }

    /// The boolean `key`, false if absent.
    pub fn flag(&'a self, key: &'a str) -> Result<bool, ApiError> {
        Ok(self.optional(key, Self::boolean)?.unwrap_or(false))
    }

    pub fn boolean(&self) -> Result<bool, ApiError> {
        self.value.as_bool().ok_or_else(|| self.expected("true or false"))
    }

    pub fn items(&'a self) -> Result<impl ExactSizeIterator<Item = Self>, ApiError> {
        let items = self.value.as_array().ok_or_else(|| self.expected("a list"))?;
        Ok(items.iter().enumerate().map(|(index, value)| self.locate_item(index, value)))
    }

    pub fn object(&self) -> Result<&'a Map<String, Value>, ApiError> {
        self.value.as_object().ok_or_else(|| self.expected("an object"))
    }

    pub fn text(&self) -> Result<&'a str, ApiError> {
        self.value.as_str().ok_or_else(|| self.expected("a string"))
    }

    pub fn number(&self) -> Result<f32, ApiError> {
        let number = self.value.as_f64().ok_or_else(|| self.expected("a number"))? as f32;
        if number.is_finite() { Ok(number) } else { Err(self.invalid("is too large")) }
    }

    /// Some clients write 64 as `64.0`.
    pub fn integer(&self) -> Option<i128> {
        let number = self.value.as_number()?;
        number.as_i128().or_else(|| number.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i128))
    }

    pub fn count(&self) -> Result<usize, ApiError> {
        let count = self.integer().filter(|&integer| integer >= 0);
        usize::try_from(count.ok_or_else(|| self.expected("a whole number, 0 or more"))?)
            .map_err(|_| self.invalid("is too large"))
    }

    /// A count, where -1 stands for no limit and gives `usize::MAX`.
    pub fn read_limit(&self) -> Result<usize, ApiError> {
        if self.integer() == Some(-1) { Ok(usize::MAX) } else { self.count() }
    }

    pub fn count_between(&self, min: usize, max: usize) -> Result<usize, ApiError> {
        let count = self.count().ok().filter(|count| (min..=max).contains(count));
        count.ok_or_else(|| self.expected(&format!("a whole number from {min} to {max}")))
    }

    pub fn token_id(&self) -> Result<u32, ApiError> {
        self.integer().and_then(|id| u32::try_from(id).ok()).ok_or_else(|| self.expected("a token id"))
    }

    pub fn expected(&self, description: &str) -> ApiError {
        self.invalid(&format!("must be {description}, not {}", describe(self.value)))
    }

    pub fn invalid(&self, reason: &str) -> ApiError {
        let path = self.path();
        ApiError::invalid_value(&path, format!("`{path}` {reason}"))
    }

    /// The error for a field that requests an unsupported feature. Ignoring the field would produce incorrect output.
    pub fn unsupported(&self, description: &str) -> ApiError {
        let path = self.path();
        ApiError::unsupported(&path, format!("`{path}` asks for {description}, which is not supported"))
    }

    fn path(&self) -> String {
        match self.location {
            Location::Root => String::new(),
            Location::Key(Field { location: Location::Root, .. }, key) => create_excerpt(key),
            Location::Key(parent, key) => format!("{}.{}", parent.path(), create_excerpt(key)),
            Location::Index(parent, index) => format!("{}[{index}]", parent.path()),
        }
    }
}

fn describe(value: &Value) -> String {
    match value {
        Value::String(text) => format!("the string {:?}", create_excerpt(text)),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "an object".to_owned(),
        scalar => scalar.to_string(),
    }
}
