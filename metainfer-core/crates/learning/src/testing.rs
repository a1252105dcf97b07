//! Fixtures shared by this crate's unit tests.

use std::fs;
use std::path::{Path, PathBuf};

use metainfer_knowledge::{InitOptions, Workspace};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::gates::Report;

/// A directory with a knowledge repository, beside which workspaces are created.
pub struct TestRemote(pub PathBuf);

impl TestRemote {
    pub fn create(root: &Path) -> Self {
        let remote = Self(root.into());
        metainfer_knowledge::init(remote.get_path().to_str().unwrap(), &InitOptions::default()).unwrap();
        remote
    }

    pub fn get_path(&self) -> PathBuf {
        self.0.join("remote.git")
    }

    pub fn join(&self, directory: &str, machine: &str) -> Workspace {
        Workspace::join(self.get_path().to_str().unwrap(), self.0.join(directory), machine).unwrap()
    }
}

/// Also creates the parent directories.
pub fn write_file(path: impl AsRef<Path>, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// A report with one L1 check, whose detail must never be published.
pub fn create_report(passed: bool) -> Report {
    let outcome = if passed { "passed" } else { "failed" };
    let check = json!({"name": "long", "outcome": outcome, "summary": "a long prompt", "detail": "held-out token"});
    let report = json!({
        "format": 1, "passed": passed, "proves_recipe": passed, "candidate": "test", "reference": "test",
        "precision": "f32", "gates": [{"gate": "L1", "passed": passed, "checks": [check]}],
    });
    serde_json::from_value(report).unwrap()
}

/// Deserializes each line of the decision log in `loop_directory`.
pub fn read_decision_log<T: DeserializeOwned>(loop_directory: &Path) -> Vec<T> {
    let text = fs::read_to_string(loop_directory.join("decision-log.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}
