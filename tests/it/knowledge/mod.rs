//! The knowledge repository, against real git, real processes and a real sshd.

mod accounts;
mod commands;
mod faults;
mod manual_edits;
mod publishing;
mod recovery;
mod setup;
mod sources;

use std::borrow::BorrowMut;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use metainfer_core::coverage;
use metainfer_core::knowledge::{
    self, Change, CheckStatus, InitOptions, KnowledgeError, Note, Origin, Published, Severity, Workspace,
    WorkspaceOptions, Writer,
};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::*;

const ISSUES: &str = "notebooks-cn/08_issues";

impl Fleet {
    #[track_caller]
    fn git(&self, arguments: &[&str]) -> String {
        git(&self.path("remote.git"), arguments)
    }

    /// The file names in the remote's `08_issues/` according to git, excluding the shipped README.
    fn list_issues(&self) -> Vec<String> {
        let listed = self.git(&["ls-tree", "-z", "--name-only", "HEAD", &format!("{ISSUES}/")]);
        let names = listed.split_terminator('\0').map(|path| path[ISSUES.len() + 1..].to_owned());
        names.filter(|name| name != "README.md").collect()
    }

    fn count_commits(&self) -> usize {
        self.git(&["rev-list", "--count", "HEAD"]).parse().unwrap()
    }

    /// Runs `action` while the remote is unreachable.
    fn run_offline<T>(&self, action: impl FnOnce() -> T) -> T {
        fs::rename(self.remote(), self.path("away")).unwrap();
        let result = action();
        fs::rename(self.path("away"), self.remote()).unwrap();
        result
    }

    fn metainfer(&self, arguments: &[&str]) -> Command {
        self.build_command(EXECUTABLE, arguments)
    }

    fn build_command(&self, program: &str, arguments: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(self.0.path()).stdin(Stdio::null());
        command.env("METAINFER_HOME", self.path("home")).env("HOME", self.0.path());
        for name in ["METAINFER_WORKSPACE", "AGENT_INFER_ROOT", "PYTHON_PATH", "MODEL_DIR", "XDG_CONFIG_HOME"] {
            command.env_remove(name);
        }
        command
    }
}

#[track_caller]
fn git(directory: &Path, arguments: &[&str]) -> String {
    let mut command = Command::new("git");
    command.args(["-c", "user.name=Person", "-c", "user.email=person@example.org"]).args(arguments);
    run_for_stdout(command.current_dir(directory).env("GIT_CONFIG_GLOBAL", "/dev/null")).trim_end().into()
}

/// Asserts exit code 1, and returns stdout followed by stderr.
#[track_caller]
fn run_failing(command: impl BorrowMut<Command>) -> String {
    let (stdout, stderr) = expect_exit(command, 1);
    stdout + &stderr
}

fn publish_issue(workspace: &Workspace, name: &str) -> Published {
    let change = Change::new(format!("Report {name}")).file(format!("{ISSUES}/{name}"), format!("# {name}\n"));
    workspace.publish(Writer::Learner, change).unwrap()
}

/// Commits and pushes with plain git, as a user does.
fn push_edits(workspace: &Workspace) {
    for step in [&["add", "--all"][..], &["commit", "-m", "Edit"], &["pull", "--rebase"], &["push"]] {
        git(workspace.folder(), step);
    }
}
