//! Replaces this machine's paths with placeholders in what the loops publish.

use std::cmp::Reverse;
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

use super::{Change, Workspace};

/// A server's `serve.sh` has this variable, so the replacement keeps it working.
pub const MODEL_PLACEHOLDER: &str = "$MODEL_DIR";

impl Workspace {
    /// The same workspace, which publishes `placeholder` in place of `path`. It then also redacts its own directory,
    /// the home directory and the temporary directory.
    #[must_use]
    #[doc(hidden)]
    pub fn with_redacted_path(&self, path: &Path, placeholder: &'static str) -> Self {
        let (home, temp) = (std::env::home_dir().unwrap_or_default(), std::env::temp_dir());
        let paths = [(path, placeholder), (&self.directory, "$WORKSPACE"), (&home, "$HOME"), (&temp, "$TMPDIR")];
        let mut replacements = self.redacted_paths.to_vec();
        for (path, placeholder) in paths {
            // The root and one name, as in `/tmp`, reveal nothing and occur in unrelated text.
            let variants = [Some(path.components().collect()), path.canonicalize().ok()].into_iter().flatten();
            for variant in variants.filter(|path| path.is_absolute() && path.components().count() > 2) {
                let plain = variant.to_string_lossy().into_owned();
                let quoted = Value::from(plain.as_str()).to_string();
                replacements.extend([(quoted[1..quoted.len() - 1].into(), placeholder), (plain, placeholder)]);
            }
        }
        replacements.sort_by_key(|(path, _)| Reverse(path.len()));
        Self { redacted_paths: Arc::from(replacements), ..self.clone() }
    }

    #[doc(hidden)]
    pub fn redact_paths(&self, text: &str) -> String {
        let replace = |text: String, (path, placeholder): &(String, &str)| replace_path(&text, path, placeholder);
        self.redacted_paths.iter().fold(text.to_owned(), replace)
    }

    /// Redacts every string value in `value`.
    #[doc(hidden)]
    pub fn redact_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.redact_paths(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.redact_json(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.redact_json(field)),
            _ => {}
        }
    }

    pub(super) fn redact_change(&self, mut change: Change) -> Change {
        change.message = self.redact_paths(&change.message);
        change.files.iter_mut().for_each(|file| file.text = self.redact_paths(&file.text));
        change
    }
}

/// Replaces `path` where its last component ends, so that `/data/a` leaves `/data/ab` alone.
fn replace_path(text: &str, path: &str, placeholder: &str) -> String {
    let mut pieces = text.split(path);
    let mut redacted = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_longer_name = piece.starts_with(|next: char| next.is_ascii_alphanumeric() || "_-".contains(next));
        redacted.extend([if is_longer_name { path } else { placeholder }, piece]);
    }
    redacted
}
