//! A TOML config file of the gateway or the nomad. An error reports the location and never the
//! value, which may be an API key.

use metainfer_util::text::find_toml_confusable;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::deserializer::{Problem, SchemaError, ValueDeserializer};

/// A value that is validated later keeps its span, for the line number in an error.
pub type Key<T> = Option<Spanned<T>>;

/// Returns a hint for an unknown key.
type HintFn = fn(&str) -> Option<&'static str>;

pub struct Document(String);

pub struct ParseError {
    pub offset: Option<usize>,
    /// The key that `reason` starts with, if any.
    pub key: Option<&'static str>,
    pub reason: String,
}

/// Read first, so that a newer file is rejected for its version and not for a key.
#[derive(Deserialize)]
struct Versioned {
    version: Key<u64>,
}

impl Document {
    pub fn new(text: &str) -> Self {
        Self(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    }

    pub fn read<T: DeserializeOwned>(&self, version: u64, get_hint: HintFn) -> Result<T, ParseError> {
        if let Some(found) = self.parse::<Versioned>(get_hint)?.version.filter(|found| *found.get_ref() != version) {
            let reason = format!("`version` is {found}, and this release reads version {version}");
            return Err(ParseError { offset: Some(found.span().start), key: Some("version"), reason });
        }
        self.parse(get_hint)
    }

    /// The number of the line that `offset` is in, counted from 1, and that line up to there.
    pub fn line_at(&self, offset: usize) -> (usize, &str) {
        let before = &self.0[..self.0.floor_char_boundary(offset)];
        (before.matches('\n').count() + 1, before.rsplit('\n').next().unwrap_or_default())
    }

    fn parse<T: DeserializeOwned>(&self, get_hint: HintFn) -> Result<T, ParseError> {
        let create_error = |offset, reason| ParseError { offset, key: None, reason };
        let root = DeTable::parse(&self.0).map_err(|error| {
            let reason = find_toml_confusable(&self.0, &error).unwrap_or_else(|| error.message().trim().to_owned());
            create_error(error.span().map(|span| span.start), reason)
        })?;
        let root = ValueDeserializer(Spanned::new(root.span(), DeValue::Table(root.into_inner())));
        T::deserialize(root).map_err(|SchemaError { offset, problem }| match &problem {
            Problem::UnknownKey { key, .. } if let Some(hint) = get_hint(key) => {
                create_error(offset, format!("unknown key `{key}`: {hint}"))
            }
            _ => create_error(offset, problem.to_string()),
        })
    }
}
