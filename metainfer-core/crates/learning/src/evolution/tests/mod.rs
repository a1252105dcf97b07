//! The driver on a real git repository, with mock roles and gates.

mod files;
mod race;
mod state_machine;

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use metainfer_knowledge::Workspace;
use metainfer_knowledge::race::{RaceKind, Target};
use metainfer_model::recipe;
use metainfer_test_support::fixture;
use metainfer_util::StopFlag;
use tempfile::TempDir;

use super::driver::Driver;
use super::job::Job;
use super::{Brief, Decision, Ending, LearnError, LearnOptions, Progress, Roles, Work};
use crate::gates::{Candidate, Report};
use crate::testing::{TestRemote, create_report, read_decision_log};

/// A remote, and models that no recipe covers.
struct Fleet(PathBuf);

impl Fleet {
    fn new() -> (TempDir, Self) {
        let directory = tempfile::tempdir().unwrap();
        let fleet = Self(directory.path().into());
        TestRemote::create(directory.path());
        let tiny = fixture("llama");
        for name in ["wombat", "numbat"] {
            let (model, config) = (fleet.0.join(name), fs::read_to_string(tiny.join("config.json")).unwrap());
            fs::create_dir(&model).unwrap();
            fs::write(model.join("config.json"), config.replace("\"llama\"", &format!("{name:?}"))).unwrap();
            fs::copy(tiny.join("model.safetensors"), model.join("model.safetensors")).unwrap();
        }
        (directory, fleet)
    }

    fn remote(&self) -> PathBuf {
        TestRemote(self.0.clone()).get_path()
    }

    fn learner(&self, machine: &str) -> Learner {
        let options = LearnOptions { watch_interval: Duration::from_millis(100), ..LearnOptions::default() };
        let workspace =
            Workspace::open(self.0.join(machine)).unwrap_or_else(|_| TestRemote(self.0.clone()).join(machine, machine));
        Learner { workspace, model: self.0.join("wombat"), options, stop: StopFlag::default() }
    }

    fn git(&self, arguments: &[&str]) -> String {
        let mut git = std::process::Command::new("git");
        let output =
            git.args(["-c", "core.quotePath=false", "-C"]).arg(self.remote()).args(arguments).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// The remote's files whose path contains `part`.
    fn list_files(&self, part: &str) -> Vec<String> {
        let all = self.git(&["ls-tree", "-r", "--name-only", "HEAD"]);
        all.lines().filter(|path| path.contains(part)).map(String::from).collect()
    }
}

struct Learner {
    workspace: Workspace,
    model: PathBuf,
    options: LearnOptions,
    stop: StopFlag,
}

impl Learner {
    /// `implement` mocks the roles. The gates pass every recipe that is not named `wrong`.
    fn run(
        &self,
        implement: impl FnMut(&Brief) -> Result<Work, LearnError>,
        mut progress: impl FnMut(Progress),
    ) -> Result<Ending, LearnError> {
        let label = self.model.file_name().unwrap().to_str().unwrap();
        let target = &Target::of_model(&self.model, label, RaceKind::Recipe).unwrap();
        let Self { workspace, model, options, stop } = self;
        let run_gates = &|candidate: &Candidate, _: &StopFlag, _: &mut dyn FnMut(Progress)| {
            self.record_call("gates");
            Ok(create_report(matches!(candidate, Candidate::BuiltIn { recipes } if recipes[0].name() != "wrong")))
        };
        let (job, roles) =
            (Job { workspace, host: workspace, model, target, options, stop }, &mut MockRoles(self, implement));
        Driver { job, roles, run_gates, progress: &mut progress }.run()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.workspace.folder().join(name)
    }

    /// Recorded in a file, so that it persists across processes.
    fn record_call(&self, call: &str) {
        writeln!(File::options().create(true).append(true).open(self.path("calls")).unwrap(), "{call}").unwrap();
    }

    fn read_calls(&self) -> String {
        fs::read_to_string(self.path("calls")).unwrap().lines().collect::<Vec<_>>().join(" ")
    }

    fn read_log(&self) -> String {
        let decisions = read_decision_log::<Decision>(&self.path("evolution"));
        decisions.iter().map(|line| format!("{} {}", line.evo_id, line.verdict)).collect::<Vec<_>>().join(", ")
    }
}

struct MockRoles<'a, F>(&'a Learner, F);

impl<F: FnMut(&Brief) -> Result<Work, LearnError>> Roles for MockRoles<'_, F> {
    fn implement(&mut self, brief: &Brief) -> Result<Work, LearnError> {
        self.0.record_call("implement");
        self.1(brief)
    }

    fn consolidate(&mut self, _: &Brief, _: &Work, _: &Report) -> Result<String, LearnError> {
        self.0.record_call("consolidate");
        // Nondeterministic, like an agent.
        Ok(fastrand::u64(..).to_string())
    }
}

fn create_recipe(name: &str, brief: &Brief) -> Result<Work, LearnError> {
    let mut recipe = recipe::get_shipped_recipes().iter().find(|recipe| recipe.name() == "llama").unwrap().clone();
    (recipe.name, recipe.model_types) = (name.into(), vec![brief.target.model_type().into()]);
    Ok(Work::Recipe { toml: recipe.to_toml(), account: "照搬 llama。".into() })
}

/// Produces the correct recipe with open source, and otherwise reuses the pulled draft.
fn implement_correctly(brief: &Brief) -> Result<Work, LearnError> {
    if brief.round.phase.open_source() {
        return create_recipe("right", brief);
    }
    Ok(Work::Recipe { toml: brief.known[0].to_toml(), account: "按草稿重建。".into() })
}

fn fail_with_quota_error(_: &Brief) -> Result<Work, LearnError> {
    Err(LearnError::Role("the quota has run out".into()))
}
