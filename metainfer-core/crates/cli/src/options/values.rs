//! The value types of options. Each validates itself, whether it is parsed from a flag or deserialized.

use std::fmt::Display;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use clap::builder::{MapValueParser, PathBufValueParser, TypedValueParser, ValueParserFactory};
use metainfer_server::ApiKey;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Ten years. A much longer duration would overflow `Instant`.
const MAX_SECONDS: f64 = 3.2e8;
/// The end of the year 9999, which a timestamp in milliseconds exceeds.
const MAX_UNIX_SECONDS: f64 = 253_402_300_800.0;

/// Overwrites `field` if the option was passed.
pub fn set_field<T>(field: &mut T, option: Option<impl Into<T>>) {
    if let Some(value) = option {
        *field = value.into();
    }
}

/// Calls [`set_field`] for fields that have the same name in `$source` and `$target`.
#[macro_export]
macro_rules! set_fields {
    ($source:expr, $target:expr => $($field:ident),+) => {
        $($crate::options::values::set_field(&mut $target.$field, $source.$field);)+
    };
}
pub use set_fields;

/// For `deserialize_with`: parses a string through `FromStr`, which accepts more spellings than `Deserialize`.
pub fn parse_string<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    String::deserialize(deserializer)?.parse().map(Some).map_err(D::Error::custom)
}

/// A path, which Python passes as `StrPath` and receives as `Path`. Invalid UTF-8 is replaced in results.
#[derive(Clone, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(extend("format" = "path")))]
#[serde(transparent)]
pub struct FilePath(pub PathBuf);

impl ValueParserFactory for FilePath {
    type Parser = MapValueParser<PathBufValueParser, fn(PathBuf) -> Self>;

    fn value_parser() -> Self::Parser {
        PathBufValueParser::new().map(Self)
    }
}

impl Serialize for FilePath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.to_string_lossy())
    }
}

impl From<FilePath> for PathBuf {
    fn from(path: FilePath) -> Self {
        path.0
    }
}

impl From<FilePath> for Option<PathBuf> {
    fn from(path: FilePath) -> Self {
        Some(path.0)
    }
}

/// A string that error messages must not quote, even if a value of another type was passed.
#[derive(Clone)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Secret(pub String);

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self).map_err(|_| D::Error::custom("expected a string"))
    }
}

impl From<Secret> for Option<String> {
    fn from(secret: Secret) -> Self {
        Some(secret.0)
    }
}

impl From<Secret> for Option<ApiKey> {
    fn from(secret: Secret) -> Self {
        Some(ApiKey::new(&secret.0))
    }
}

/// Defines types that are read from a finite number for which a condition holds.
macro_rules! define_numbers {
    ($($name:ident($inner:ty): $expected:literal, |$number:ident| $condition:expr => $value:expr;)+) => {$(
        #[doc = concat!("An option that takes ", $expected, ".")]
        #[derive(Clone, Copy, Deserialize)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(try_from = "f64")]
        pub struct $name(pub $inner);

        impl TryFrom<f64> for $name {
            type Error = String;

            fn try_from($number: f64) -> Result<Self, String> {
                let value = ($number.is_finite() && $condition).then(|| Self($value));
                value.ok_or_else(|| format!("expected {}, not {:?}", $expected, $number))
            }
        }

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                text.parse::<f64>().map_err(|_| format!("expected {}", $expected))?.try_into()
            }
        }

        impl From<$name> for $inner {
            fn from(number: $name) -> Self {
                number.0
            }
        }
    )+};
}

define_numbers! {
    Positive(f64): "a positive number", |number| number > 0.0 => number;
    NonNegative(f64): "a non-negative number", |number| number >= 0.0 => number;
    Fraction(f64): "a fraction below 1, such as 0.02", |number| (0.0..1.0).contains(&number) => number;
    Seconds(Duration): "a non-negative number of seconds",
        |seconds| seconds >= 0.0 => Duration::from_secs_f64(seconds.min(MAX_SECONDS));
    PositiveSeconds(Duration): "a positive number of seconds",
        |seconds| seconds >= 1e-9 => Duration::from_secs_f64(seconds.min(MAX_SECONDS));
    UnixTime(SystemTime): "seconds since 1970",
        |seconds| (0.0..MAX_UNIX_SECONDS).contains(&seconds) => SystemTime::UNIX_EPOCH + Duration::from_secs_f64(seconds);
}

impl NonNegative {
    /// Returns the number, or 0 if the option was not passed.
    pub fn or_zero(option: Option<Self>) -> f64 {
        option.map_or(0.0, f64::from)
    }
}
