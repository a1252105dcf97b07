//! File helpers for both loops' private state. Writes are atomic, so a crash leaves no partial file.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::Path;

use metainfer_knowledge::KnowledgeError;
use metainfer_knowledge::store::{FORMAT, read_bytes};
pub use metainfer_knowledge::store::{create_temporary_directory, read, remove, rename, write};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// A larger log is rotated to the suffix `.1`, replacing the previous one.
const MAX_LOG_BYTES: usize = 1 << 20;

/// Reads a file that the state refers to. A missing file is reported as damage to `state.json`.
pub(crate) fn read_required<T: DeserializeOwned>(path: &Path) -> Result<T, KnowledgeError> {
    let missing = || {
        let state = path.ancestors().nth(2).unwrap_or(path).join("state.json");
        KnowledgeError::Damaged { path: state, why: format!("it refers to the missing file {}", path.display()) }
    };
    read(path)?.ok_or_else(missing)
}

/// Reads the value stored at `path`, or computes and stores it if the file is missing.
pub(crate) fn read_or_compute<T: Serialize + DeserializeOwned, E: From<KnowledgeError>>(
    path: &Path,
    compute: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    if let Some(stored) = read(path)? {
        return Ok(stored);
    }
    let value = compute()?;
    write(path, &value)?;
    Ok(value)
}

/// Appends `entry` as a JSON line, unless the log already contains it.
pub(super) fn append_log(path: &Path, entry: &impl Serialize) -> Result<(), KnowledgeError> {
    let mut line = json!(entry);
    line["format"] = FORMAT.into();
    let line = line.to_string();
    let content = read_bytes(path)?.unwrap_or_default();
    let append = || {
        if content.split(|&byte| byte == b'\n').any(|logged| logged.trim_ascii() == line.as_bytes()) {
            return Ok(());
        }
        if content.len() > MAX_LOG_BYTES {
            fs::rename(path, path.with_added_extension("1"))?;
        }
        // An editor or a crash may have left the last line unterminated.
        let needs_newline = content.len() <= MAX_LOG_BYTES && content.last().is_some_and(|&byte| byte != b'\n');
        let mut file = File::options().create(true).append(true).open(path)?;
        file.write_all(format!("{}{line}\n", if needs_newline { "\n" } else { "" }).as_bytes())?;
        file.sync_all()
    };
    append().map_err(KnowledgeError::io("write", path))
}

pub(crate) fn remove_directory(directory: &Path) -> Result<(), KnowledgeError> {
    match fs::remove_dir_all(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => removed.map_err(KnowledgeError::io("remove", directory)),
    }
}

/// Creates an empty directory, replacing any existing one.
pub(crate) fn recreate_directory(directory: &Path) -> Result<(), KnowledgeError> {
    remove_directory(directory)?;
    fs::create_dir_all(directory).map_err(KnowledgeError::io("create", directory))
}
