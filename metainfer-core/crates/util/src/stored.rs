//! Stored JSON, which carries the number of its format.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::text;

#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    #[error("{0}")]
    Damaged(String),
    #[error("it is in format {found}, and this release reads format {known}: upgrade MetaInfer")]
    Later { found: u64, known: u64 },
}

/// A file without a format number, such as one written by a user, has format 1.
pub fn check_format(found: Option<u64>, known: u64) -> Result<(), Unreadable> {
    found.filter(|&found| found > known).map_or(Ok(()), |found| Err(Unreadable::Later { found, known }))
}

/// Indented, with `format` as the first field.
pub fn encode(content: &impl Serialize, format: u64) -> serde_json::Result<String> {
    encode_with_key(content, "format", format)
}

/// Like [`encode`], for files that store their format number under `format_key`.
pub fn encode_with_key(content: &impl Serialize, format_key: &str, format: u64) -> serde_json::Result<String> {
    let mut value = serde_json::to_value(content)?;
    if let Some(fields) = value.as_object_mut() {
        fields.shift_insert(0, format_key.into(), format.into());
    }
    Ok(format!("{value:#}\n"))
}

/// The format is checked first, since a later one may have any shape.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], known: u64) -> Result<T, Unreadable> {
    let text = text::decode(bytes).map_err(|error| Unreadable::Damaged(error.to_string()))?;
    let damaged = |error| Unreadable::Damaged(text::describe_json_error(text, &error));
    check_format(serde_json::from_str::<Value>(text).map_err(damaged)?["format"].as_u64(), known)?;
    // From the text again, so that an error has a line and a column.
    serde_json::from_str(text).map_err(damaged)
}

/// Decodes a record that can be rebuilt, so a corrupt or older one is `None`. Fails only with [`Unreadable::Later`].
pub fn decode_cached<T: DeserializeOwned>(bytes: &[u8], format_key: &str, known: u64) -> Result<Option<T>, Unreadable> {
    let record: Value = serde_json::from_slice(bytes).unwrap_or_default();
    let format = record[format_key].as_u64();
    check_format(format, known)?;
    Ok(if format == Some(known) { serde_json::from_value(record).ok() } else { None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_record_is_discarded_if_corrupt_or_older_and_rejected_if_newer() {
        let decode = |text: &str| decode_cached::<Value>(text.as_bytes(), "version", 2);
        let encode = |version| encode_with_key(&serde_json::json!({"size": 7}), "version", version).unwrap();
        assert_eq!(decode(&encode(2)).unwrap().unwrap()["size"], 7);
        for text in [&encode(1), "{", "[]", "{}"] {
            assert!(decode(text).unwrap().is_none(), "{text}");
        }
        assert!(matches!(decode(&encode(3)), Err(Unreadable::Later { found: 3, known: 2 })));
    }
}
