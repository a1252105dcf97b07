//! A set of new files, and the rules on who may write where.

use serde::{Deserialize, Serialize};

use super::layout::{self, DESIGN, EXPERIENCE, FLEET, ISSUES, MODELS, PLANS};
use super::names::{check_path, to_safe_name};
use super::{KnowledgeError, Note, Result};

/// Every machine keeps every file forever.
pub(super) const MAX_FILE_BYTES: usize = 16 << 20;

/// The role in which a change is made. Each may also write `fleet/<its own machine>/`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Writer {
    /// Writes `02_model_specifics/` and `08_issues/`. Its recipes and victories arrive only by winning a race.
    Learner,
    /// Writes `06_experience/`, `07_improvementPlan/` and `08_issues/`.
    Tuner,
    /// Writes the notes on how to build an engine.
    Consolidator,
    /// Writes anywhere but a machine's private files. Use it only for what a person asked for.
    Person,
}

/// One commit's message and the files that it adds. A change never alters or removes a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub(super) message: String,
    pub(super) files: Vec<NewFile>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct NewFile {
    pub path: String,
    pub text: String,
    pub unless_present: bool,
}

/// Which base commit a change is pushed on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum PushMode {
    /// Queued, and rebased onto the newest commit.
    Queue,
    /// Only on the commit that the caller read.
    CompareAndSwap,
}

impl Change {
    /// A change with no files yet.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), files: Vec::new() }
    }

    /// Adds a file, by its path from the repository's root. If other text is published there first, both are kept:
    /// this one gets a hash before its extension.
    #[must_use]
    pub fn file(mut self, path: impl Into<String>, text: impl Into<String>) -> Self {
        self.files.push(NewFile { path: path.into(), text: text.into(), unless_present: false });
        self
    }

    /// Adds a file of which the first version is enough, such as a directory's `README.md`.
    #[must_use]
    #[doc(hidden)]
    pub fn file_unless_present(mut self, path: impl Into<String>, text: impl Into<String>) -> Self {
        self.files.push(NewFile { path: path.into(), text: text.into(), unless_present: true });
        self
    }

    /// Adds a note at its own path.
    #[must_use]
    pub fn note(self, note: &Note) -> Self {
        self.file(&note.path, note.to_markdown())
    }

    pub(super) fn check(&self, writer: Writer, machine: &str, mode: PushMode) -> Result<()> {
        for file in &self.files {
            let conflicts = |other: &NewFile| {
                !std::ptr::eq(file, other) && (other.path == file.path || layout::is_under(&other.path, &file.path))
            };
            let result = if file.text.len() > MAX_FILE_BYTES {
                Err(format!("a file may have {} MiB at most", MAX_FILE_BYTES >> 20))
            } else if self.files.iter().any(conflicts) {
                Err("the change names this path twice".into())
            } else {
                check_path(&file.path).and_then(|()| writer.check_write_access(&file.path, machine, mode))
            };
            result.map_err(|rule| KnowledgeError::Forbidden { path: file.path.clone(), rule })?;
        }
        Ok(())
    }
}

impl Writer {
    fn check_write_access(self, path: &str, machine: &str, mode: PushMode) -> Result<(), String> {
        let (role, directories): (_, &[&str]) = match self {
            _ if layout::is_private(path) => return Err("it is private to each machine".into()),
            Self::Person => return Ok(()),
            Self::Learner => ("learner", &[MODELS, ISSUES]),
            Self::Tuner => ("tuner", &[EXPERIENCE, PLANS, ISSUES]),
            Self::Consolidator => ("consolidator", &DESIGN),
        };
        let own = format!("{FLEET}/{}", to_safe_name(machine));
        let is_race_result = matches!(layout::split_model_path(path), Some((_, "recipes" | "victories", _)));
        if !directories.iter().chain([&own.as_str()]).any(|directory| layout::is_under(path, directory)) {
            Err(format!("a {role} writes only under {}/ and {own}/", directories.join("/, ")))
        } else if path.split('/').any(|part| part.to_ascii_lowercase().starts_with(".git")) {
            Err("only people change git's own files".into())
        } else if is_race_result && mode == PushMode::Queue {
            Err("recipes and victories are added only by claiming a race".into())
        } else {
            Ok(())
        }
    }
}
