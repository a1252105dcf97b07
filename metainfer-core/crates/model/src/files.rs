//! Reads a model's small text files, tolerating the quirks of Python, editors and git.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use metainfer_util::text::{decode, describe_json_error};
use serde_json::{Map, Value};

use super::ModelError;

/// Rejects an empty file or a git-lfs pointer.
pub(super) fn reject_placeholder(path: &Path, content: &[u8]) -> Result<(), ModelError> {
    if content.is_empty() {
        Err(ModelError::invalid(path, "the file is empty; download or copy it again"))
    } else if content.starts_with(b"version https://git-lfs") {
        Err(ModelError::invalid(path, "this is a git-lfs pointer, not the file itself; run `git lfs pull` there"))
    } else {
        Ok(())
    }
}

/// The text without a byte-order mark, or `None` if there is no such file.
pub(super) fn read_text(path: &Path) -> Result<Option<String>, ModelError> {
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound && path.is_symlink() => {
            return Err(create_broken_link_error(path));
        }
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(ModelError::io("read", path)(error)),
    };
    reject_placeholder(path, &bytes)?;
    Ok(Some(decode(&bytes).map_err(|reason| ModelError::invalid(path, reason))?.to_owned()))
}

pub(super) fn create_broken_link_error(path: &Path) -> ModelError {
    ModelError::invalid(path, "it is a broken symlink; copy a cached model with `cp -rL`")
}

/// The JSON object in a file, or `None` if there is no such file.
pub(super) fn read_json_object(path: &Path) -> Result<Option<Map<String, Value>>, ModelError> {
    let Some(text) = read_text(path)? else { return Ok(None) };
    match serde_json::from_str(&tag_non_finite(&text)) {
        Ok(Value::Object(object)) => Ok(Some(object)),
        Ok(_) => Err(ModelError::invalid(path, "it must hold a JSON object")),
        Err(error) if error.is_eof() => Err(ModelError::invalid(path, format!("the file is truncated: {error}"))),
        Err(error) => {
            Err(ModelError::invalid(path, format!("it is not valid JSON: {}", describe_json_error(&text, &error))))
        }
    }
}

/// Python writes bare `Infinity` and `NaN`, which are not JSON. Rewrites them as `{"__float__": "NaN"}`, the form that
/// transformers 5 saves.
fn tag_non_finite(text: &str) -> String {
    let mut tagged = String::with_capacity(text.len());
    let (mut rest, mut in_string, mut escaped) = (text, false, false);
    while let Some(next) = rest.chars().next() {
        if !in_string
            && matches!(next, '-' | 'I' | 'N')
            && let Some(word) = ["-Infinity", "Infinity", "NaN"].into_iter().find(|word| rest.starts_with(word))
        {
            tagged.push_str(&format!(r#"{{"__float__":"{word}"}}"#));
            rest = &rest[word.len()..];
            continue;
        }
        in_string ^= next == '"' && !escaped;
        escaped = next == '\\' && !escaped;
        tagged.push(next);
        rest = &rest[next.len_utf8()..];
    }
    tagged
}

pub(super) fn list_file_names(directory: &Path) -> Result<BTreeSet<String>, ModelError> {
    let entries = fs::read_dir(directory).map_err(ModelError::io("read", directory))?;
    let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    // macOS creates a `._name` file for each file that it copies.
    Ok(names.filter(|name| !name.starts_with('.')).collect())
}

/// Whether `name`, joined to a directory, stays inside that directory on every platform.
pub fn is_safe_relative_path(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | ".."))
        && !name.contains(|c: char| matches!(c, '\\' | ':') || c.is_control())
}
