//! Reads and replaces the endpoint file. Older programs use two schemas, so either is read and both are written.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;

use metainfer_util::atomic;
use metainfer_util::text::{decode, describe_json_error};
use serde_json::{Map, Value};

use super::{Address, EndpointError};
use crate::protocol::fields::some_text;
use crate::remote::{Remote, create_authorization};
use crate::{ApiKey, Client};

pub(super) const FORMAT: u64 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;

pub(super) type Fields = Map<String, Value>;

/// What an endpoint file points at.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Endpoint {
    /// Where the server is.
    pub address: Address,
    /// The file's `bearer`.
    pub key: Option<ApiKey>,
}

impl Endpoint {
    /// Reads the file as it is now.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, EndpointError> {
        parse(path.as_ref(), &read_bytes(path.as_ref())?)
    }

    /// A client for this server, with its key.
    pub fn client(&self) -> Result<Client, EndpointError> {
        Ok(Client::of(Remote::new(self.address.clone(), self.key.clone()).map_err(EndpointError::Key)?))
    }
}

pub(super) fn file_error(path: &Path, reason: impl Display) -> EndpointError {
    EndpointError::File { path: path.to_owned(), why: reason.to_string() }
}

pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>, EndpointError> {
    let read = || {
        // Opening a named pipe would wait forever.
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("it is not a plain file of at most {MAX_FILE_BYTES} bytes")));
        }
        let mut bytes = Vec::with_capacity(metadata.len() as usize + 1);
        File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map(|_| bytes)
    };
    read().map_err(|error| file_error(path, format_args!("cannot be read: {error}")))
}

/// An empty file has no fields.
pub fn fields(path: &Path, bytes: &[u8]) -> Result<Fields, EndpointError> {
    let text = decode(bytes).map_err(|error| file_error(path, format_args!("cannot be read: {error}")))?;
    if text.trim().is_empty() {
        return Ok(Fields::new());
    }
    // As a `Value` first, since the error for a wrong type would quote the text, which may be a key.
    match serde_json::from_str(text)
        .map_err(|error| file_error(path, format_args!("is not JSON: {}", describe_json_error(text, &error))))?
    {
        Value::Object(fields) if fields.get("format").and_then(Value::as_u64) > Some(FORMAT) => {
            Err(file_error(path, format_args!("has format {}, which needs a newer MetaInfer", fields["format"])))
        }
        Value::Object(fields) => Ok(fields),
        _ => Err(file_error(path, "is not a JSON object")),
    }
}

pub(crate) fn parse(path: &Path, bytes: &[u8]) -> Result<Endpoint, EndpointError> {
    let fields = fields(path, bytes)?;
    let key = parse_key(&fields);
    if let Some(Err(error)) = key.as_ref().map(create_authorization) {
        return Err(file_error(path, format_args!("has a bad `bearer`: {error}")));
    }
    Ok(Endpoint { address: parse_address(&fields).map_err(|reason| file_error(path, reason))?, key })
}

pub(super) fn parse_key(fields: &Fields) -> Option<ApiKey> {
    Some(ApiKey::new(&get_text(fields, "bearer"))).filter(|key| !key.secret().is_empty())
}

/// `host` comes first, as it does for the portals that read the same file.
pub(super) fn parse_address(fields: &Fields) -> Result<Address, String> {
    let [host, port, scheme, url] = ["host", "port", "scheme", "endpoint_url"].map(|name| get_text(fields, name));
    let read = |name, host| {
        Address::from_form(host, &port, &scheme).map_err(|error| format!("has a bad address in `{name}`: {error}"))
    };
    match (host.as_str(), url.as_str()) {
        ("", "") => Err("has neither `host` nor `endpoint_url`".to_owned()),
        ("", url) => read("endpoint_url", url),
        (host, url) => {
            let address = read("host", host)?;
            // Only the URL can hold a proxy's path, or the port that the other fields leave out.
            let is_consistent = |from_url: &Address| {
                from_url.host() == address.host()
                    && (port.is_empty() && host == address.host() || from_url.port() == address.port())
                    && (scheme.is_empty() || from_url.scheme() == address.scheme())
            };
            Ok(read("endpoint_url", url).ok().filter(is_consistent).unwrap_or(address))
        }
    }
}

fn get_text(fields: &Fields, name: &str) -> String {
    fields.get(name).and_then(some_text).unwrap_or_default()
}

/// Replaces the file atomically, with owner-only permissions.
pub(super) fn replace(path: &Path, fields: Fields) -> Result<(), EndpointError> {
    // Preserves a symlink.
    let real = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let options = atomic::Options { owner_of: Some(&real), ..atomic::Options::private() };
    atomic::replace(&real, format!("{:#}\n", Value::Object(fields)), options)
        .map_err(|error| file_error(path, format_args!("cannot be written: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: impl AsRef<[u8]>) -> Result<String, String> {
        let endpoint = parse(Path::new("e.json"), text.as_ref());
        endpoint.map(|endpoint| endpoint.address.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn parses_both_schemas_in_any_encoding() {
        for (text, expected) in [
            (r#"{"host": "a.example", "port": 7, "scheme": "https"}"#, "https://a.example:7"),
            ("\u{feff}{\"host\": \"a.example\",\r\n\"port\": \"7\", \"bearer\": null}\r\n", "http://a.example:7"),
            (r#"{"endpoint_url": "http://a.example:7/v1"}"#, "http://a.example:7"),
            (r#"{"host": "a.example", "port": 7, "endpoint_url": "http://a.example:7/p"}"#, "http://a.example:7/p"),
            (r#"{"host": "a.example", "endpoint_url": "https://a.example:7"}"#, "https://a.example:7"),
            (r#"{"host": "b.example", "port": 7, "endpoint_url": "http://a.example:7/p"}"#, "http://b.example:7"),
            (r#"{"host": "a.example", "port": 9, "endpoint_url": "http://a.example:7"}"#, "http://a.example:9"),
        ] {
            assert_eq!(read(text).as_deref(), Ok(expected));
        }
    }

    #[test]
    fn rejects_invalid_file_without_leaking_key() {
        for (text, cause) in [
            (&b"\xff\xfe{\0"[..], "UTF-8"),
            (b"", "neither"),
            (br#""hunter2""#, "not a JSON object"),
            (br#"{"bearer": "hunter2"#, "not JSON"),
            (br#"{"host": "a", "bearer": "hunter2 x"}"#, "`bearer`"),
            (br#"{"host": "a", "port": 1.5}"#, "port"),
            (br#"{"host": "a", "format": 2}"#, "newer"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(cause) && error.contains("e.json") && !error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn no_part_of_a_file_is_taken_for_an_address() {
        let text = r#"{"host": "192.0.2.17", "port": 6006, "备注": "今天"}"#.as_bytes();
        assert!(read(text).is_ok());
        assert!((0..text.len()).all(|length| read(&text[..length]).is_err()));
    }
}
