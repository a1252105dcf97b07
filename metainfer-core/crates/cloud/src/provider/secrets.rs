//! Parses API keys, and redacts them and instance passwords from provider responses.

use std::collections::BTreeSet;
use std::sync::Mutex;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use metainfer_util::secrets::Redactor;
use metainfer_util::sync::lock_ignoring_poison;
use serde_json::Value;

use super::{Error, ErrorKind, Password};

/// Servers truncate what they echo, so any fragment of a secret with this length is redacted.
const FRAGMENT_LENGTH: usize = 8;

const MAX_EXCERPT_BYTES: usize = 400;

/// Trims the whitespace, quotes and BOM that pasting or saving adds.
pub(super) fn parse_key(description: &str, text: &str) -> Result<Password, Error> {
    let text = text.trim_matches(|c: char| c.is_whitespace() || "\u{feff}\"'".contains(c));
    let problem = match text {
        "" => "is empty",
        _ if !text.bytes().all(|byte| byte.is_ascii_graphic()) => "holds a space or a character outside ASCII",
        _ => return Ok(Password::new(text)),
    };
    Err(Error::new(ErrorKind::BadKey, format!("{description} {problem}; copy it again from the console")))
}

/// The variable, unless it is unset or blank.
pub(super) fn read_variable(name: &str) -> Option<String> {
    Some(std::env::var_os(name)?.to_string_lossy().trim().to_owned()).filter(|text| !text.is_empty())
}

pub(super) fn read_required_variable(name: &str) -> Result<String, Error> {
    read_variable(name).ok_or_else(|| Error::new(ErrorKind::BadKey, format!("{name} is not set")))
}

/// Returns the decoded text if `encoded` is base64 of printable UTF-8.
pub(super) fn decode_printable(encoded: &str) -> Option<String> {
    let text = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
    (!text.chars().any(char::is_control)).then_some(text)
}

/// Every secret that one client has seen.
#[derive(Default)]
pub(super) struct Secrets(Mutex<BTreeSet<String>>);

impl Secrets {
    pub(super) fn add(&self, secret: &str) {
        let form_encoded = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
        let encodings = [secret.to_owned(), form_encoded, STANDARD.encode(secret)];
        lock_ignoring_poison(&self.0).extend(encodings);
    }

    pub(super) fn add_passwords_in(&self, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.add_passwords_in(item)),
            Value::Object(fields) => {
                for (name, field) in fields {
                    match field.as_str() {
                        Some(text) if name.to_ascii_lowercase().ends_with("password") => {
                            self.add(text);
                            decode_printable(text).inspect(|plain| self.add(plain));
                        }
                        _ => self.add_passwords_in(field),
                    }
                }
            }
            _ => {}
        }
    }

    /// Truncates `text` to one short line, and redacts the known secrets and `extra_secret`.
    pub(super) fn redact_excerpt(&self, text: &str, extra_secret: &str) -> String {
        let known = lock_ignoring_poison(&self.0);
        let secrets = known.iter().map(String::as_str).chain([extra_secret]);
        let redactor = Redactor::with_fragments(secrets, FRAGMENT_LENGTH, "[hidden]");
        redactor.redact_prefix(text, MAX_EXCERPT_BYTES).replace(char::is_control, " ")
    }
}
