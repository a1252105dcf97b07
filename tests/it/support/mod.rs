//! Fixtures and assertions that the test modules share. They import all of it.

mod fleet;
mod models;
mod processes;
mod served_model;
mod servers;

use std::fs;
use std::path::Path;

pub use metainfer_test_support::needs::{installed, needed, skip};
pub use metainfer_test_support::{assert_json_includes, fixture};
use serde_json::Value;

pub use self::fleet::*;
pub use self::models::*;
pub use self::processes::*;
pub use self::served_model::*;
pub use self::servers::*;
pub use crate::http::*;
#[cfg(unix)]
pub use crate::program::*;

#[track_caller]
pub fn assert_contains(text: impl ToString, expected: &str) {
    assert_contains_all(text, &[expected]);
}

#[track_caller]
pub fn assert_contains_all(text: impl ToString, expected_parts: &[&str]) {
    let text = text.to_string();
    for part in expected_parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

/// Adds `fields` to `object`, replacing those that it already has.
pub fn merge_json(mut object: Value, fields: Value) -> Value {
    object.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    object
}

/// The value at the JSON pointer `pointer` in each item of `array`.
#[track_caller]
pub fn collect_field(array: &Value, pointer: &str) -> Vec<Value> {
    array.as_array().unwrap().iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[track_caller]
pub fn read_file(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[track_caller]
pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&read_file(path)).unwrap()
}

/// Also creates the parent directories.
#[track_caller]
pub fn write_file(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

pub fn edit_json(path: impl AsRef<Path>, modify: impl FnOnce(&mut Value)) {
    let mut document = read_json(&path);
    modify(&mut document);
    write_file(path, document.to_string());
}

/// The sorted names of the entries of `directory`.
#[track_caller]
pub fn list_file_names(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
