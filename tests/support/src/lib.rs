//! What the tests of several crates share.

pub mod mock_http;
pub mod needs;
pub mod recording;

use std::error::Error;
use std::path::{Path, PathBuf};

use metainfer_util::StopFlag;
use metainfer_util::preparation::{Interrupted, TIMEOUT, run_with_budget};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::Value;

/// The directory of a tiny model.
pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/models").join(name)
}

/// A safetensors file of zero-filled vectors, each given as its name, type and length.
pub fn safetensors(tensors: &[(&str, Dtype, usize)]) -> Vec<u8> {
    let zeros = [0; 1024];
    let views = tensors.iter().map(|&(name, dtype, length)| {
        (name, TensorView::new(dtype, vec![length], &zeros[..length * dtype.bitsize() / 8]).unwrap())
    });
    safetensors::serialize(views, None).unwrap()
}

/// Checks that the message is one line that holds each of `parts`.
#[track_caller]
pub fn assert_says(error: &impl Error, parts: &[&str]) {
    let message = error.to_string();
    assert!(parts.iter().all(|part| message.contains(part)) && !message.contains('\n'), "{parts:?} in: {message}");
}

/// Runs `work` for a client that has just disconnected, asserts that it notices, and returns its result.
pub fn run_cancelled<T>(work: impl FnOnce() -> T) -> T {
    let (cancellation, mut output) = (StopFlag::default(), None);
    let result = run_with_budget(TIMEOUT, &cancellation, || {
        cancellation.stop();
        output = Some(work());
    });
    assert_eq!(result, Err(Interrupted::Cancelled));
    output.unwrap()
}

/// Asserts that every value in `expected` is at the same path in `actual`, which may have further fields.
#[track_caller]
pub fn assert_json_includes(actual: &Value, expected: &Value) {
    match (actual, expected) {
        (Value::Object(fields), Value::Object(expected_fields)) => {
            for (key, value) in expected_fields {
                assert!(fields.contains_key(key), "`{key}` is missing from {actual}");
                assert_json_includes(&fields[key], value);
            }
        }
        (Value::Array(items), Value::Array(expected_items)) if items.len() == expected_items.len() => {
            for (item, expected_item) in items.iter().zip(expected_items) {
                assert_json_includes(item, expected_item);
            }
        }
        _ => assert_eq!(actual, expected),
    }
}
