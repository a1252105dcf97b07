//! Checks on a machine, each of which says what is wrong and what to do.

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

use CheckStatus::{Failed, Ok as Passed, Warning};
use itertools::Itertools;
use serde::Serialize;

use super::git::{self, PushResult};
use super::layout::{PRIVATE, is_private};
use super::process::{self, ProcessOutcome};
use super::publish::QueuedChange;
use super::repair::list_directory;
use super::{Result, Workspace, generate_random_name, store};

/// How one check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CheckStatus {
    /// Nothing to do.
    Ok,
    /// The machine works, with a limit.
    Warning,
    /// Something needs repair, or the check could not run.
    Failed,
}

/// One line of [`Workspace::doctor`]'s report.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Check {
    /// What was checked: `git`, `objects`, `remote`, `writable`, `locks`, `work_tree`, `machine_id`, `model`, `python`,
    /// `links`, `private_state`, `scripts`, `queue` or, with the `learn` feature, `sandbox`.
    pub name: &'static str,
    /// How it came out.
    pub status: CheckStatus,
    /// What was found.
    pub detail: String,
}

type CheckResult = Result<(CheckStatus, String)>;

/// Amends the results of [`Workspace::doctor`]. A crate that depends on this one registers it with `inventory`.
pub struct DoctorExtension(pub fn(&Workspace, &mut Vec<Check>));

inventory::collect!(DoctorExtension);

impl Workspace {
    /// Checks this machine. It fetches, replaces damaged git objects, and pushes and deletes a ref of its own, but
    /// changes no branch or work tree file.
    pub fn doctor(&self) -> Vec<Check> {
        let mut checks = self.run_checks();
        inventory::iter::<DoctorExtension>().for_each(|extension| extension.0(self, &mut checks));
        checks
    }

    fn run_checks(&self) -> Vec<Check> {
        let objects =
            self.repair().map(|damage| damage.map_or((Passed, "intact".into()), |summary| (Warning, summary)));
        let remote = self.fetch().map(|snapshot| {
            (Passed, format!("{}, branch {}, at {:.12}", self.shown_remote(), self.identity.branch, snapshot.id()))
        });
        let reachable = remote.is_ok();
        let check_if_reachable = |check: fn(&Self) -> CheckResult| match reachable {
            true => check(self),
            false => Ok((Failed, "cannot be checked without the remote".into())),
        };
        let results = [
            ("git", self.git().version().map(|version| (Passed, version))),
            ("objects", objects),
            ("remote", remote),
            ("writable", check_if_reachable(Self::check_writable)),
            ("locks", Ok(self.check_locks(reachable))),
            ("work_tree", self.check_work_tree()),
            ("machine_id", check_if_reachable(Self::check_machine_id)),
            ("model", self.check_model()),
            ("python", self.check_python()),
            ("links", Ok(self.check_links())),
            ("private_state", self.check_private_state()),
            ("scripts", self.check_scripts()),
            ("queue", self.check_queue()),
        ];
        let check = |(name, result): (_, CheckResult)| {
            let (status, detail) = result.unwrap_or_else(|error| (Failed, error.to_string()));
            Check { name, status, detail }
        };
        results.into_iter().map(check).collect()
    }

    /// A dry run would not find a read-only directory, so this really writes.
    fn check_writable(&self) -> CheckResult {
        let (probe, commit) =
            (format!("refs/metainfer/probe-{}", generate_random_name()), Some(self.snapshot()?.commit));
        if self.git().push_with_lease(&probe, None, commit)? != PushResult::Accepted {
            return Ok((Failed, "the remote did not confirm a test push".into()));
        }
        Ok(match self.git().push_with_lease(&probe, commit, None) {
            Ok(PushResult::Accepted) => (Passed, "a trial push landed".into()),
            _ => (Warning, format!("a trial push landed, but its ref {probe} could not be deleted")),
        })
    }

    fn check_locks(&self, reachable: bool) -> (CheckStatus, String) {
        let branch = format!("refs/heads/{}.lock", self.identity.branch);
        let directories = [Some(self.directory.join(".git")), self.remote.path().filter(|_| reachable)];
        let names = ["index.lock", "HEAD.lock", "packed-refs.lock", &branch];
        let mut locks: Vec<_> =
            directories.iter().flatten().flat_map(|directory| names.map(|name| directory.join(name))).collect();
        // A live git's lock is gone in a moment.
        let start = Instant::now();
        loop {
            locks.retain(|lock| lock.exists());
            match locks.first() {
                None => return (Passed, "none left behind".into()),
                Some(lock) if start.elapsed() > Duration::from_secs(1) => {
                    return (Failed, git::format_lock_error(&lock.display().to_string()));
                }
                Some(_) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn check_work_tree(&self) -> CheckResult {
        // A pull that is under way has partial files too.
        let _guard = self.lock_work_tree()?;
        Ok(match self.find_partial_files()?.first() {
            None => (Passed, "no pull was interrupted".into()),
            Some(path) => {
                let hint = "make sure that the disk has free space, and run `metainfer knowledge sync`";
                (Failed, format!("an interrupted pull left {} behind; {hint}", self.directory.join(path).display()))
            }
        })
    }

    fn check_machine_id(&self) -> CheckResult {
        let (id, others) = (self.machine_id(), self.list_duplicate_registrations()?.join(", "));
        if others.is_empty() {
            return Ok((Passed, format!("{id:?} is this workspace's alone")));
        }
        let hint = "join again with another --machine-id or, if that workspace is gone, remove its record with git";
        Ok((Failed, format!("{id:?} is also used by {others}; {hint}")))
    }

    fn check_model(&self) -> CheckResult {
        let Some(directory) = self.environment()?.model_dir else { return Ok((Passed, "MODEL_DIR is not set".into())) };
        if directory.join("config.json").is_file() {
            return Ok((Passed, directory.display().to_string()));
        }
        let problem = if directory.is_dir() { "has no config.json" } else { "is not a directory" };
        Ok((Failed, format!("MODEL_DIR {} {problem}", directory.display())))
    }

    fn check_python(&self) -> CheckResult {
        // `-c` imports from the current directory first, where a pull may have put anything.
        const MISSING: &str = "import sys; sys.path[:] = filter(None, sys.path)\n\
                               from importlib.util import find_spec\n\
                               print(' and '.join(name for name in ('torch', 'transformers') if not find_spec(name)))";
        let configured = self.environment()?.python();
        let failure_status = if configured.is_some() { Failed } else { Warning };
        let python = configured.unwrap_or_else(|| "python3".into());
        let problem = match process::run(Command::new(&python).args(["-c", MISSING]), self.options.timeout, &self.stop)
        {
            Ok(ProcessOutcome::Exited(output)) if output.success => {
                match String::from_utf8_lossy(&output.stdout).trim() {
                    "" => return Ok((Passed, format!("{} has torch and transformers", python.display()))),
                    missing => format!("lacks {missing}"),
                }
            }
            Ok(ProcessOutcome::Exited(output)) => {
                format!("failed: {}", output.stderr.lines().last().unwrap_or("no output"))
            }
            Ok(ProcessOutcome::TimedOut | ProcessOutcome::Stopped) => "timed out".into(),
            Err(error) => format!("cannot be run: {error}"),
        };
        let hint = "to learn without a recorded reference, set PYTHON_PATH to a Python with transformers";
        Ok((failure_status, format!("{} {problem}; {hint}", python.display())))
    }

    fn check_links(&self) -> (CheckStatus, String) {
        let directory = self.directory.join("knowledge");
        let paths = list_directory(&directory).sorted().collect_vec();
        let format_path = |path: &PathBuf| path.strip_prefix(&self.directory).unwrap_or(path).display().to_string();
        let is_broken = |path: &&PathBuf| path.is_symlink() && !path.exists();
        let broken = paths.iter().chain([&directory]).filter(is_broken).map(format_path).join(", ");
        match (broken.is_empty(), paths.is_empty()) {
            (false, _) => (Failed, format!("broken links: {broken}")),
            (true, true) => (Passed, "knowledge/ links to no open-source engine".into()),
            (true, false) => (Passed, paths.iter().map(format_path).join(", ")),
        }
    }

    fn check_private_state(&self) -> CheckResult {
        let exposed = self.git().filter_not_ignored(&PRIVATE.map(|path| path.trim_end_matches('*')))?;
        let files = self.snapshot()?.walk("")?;
        let tracked = files.iter().map(|file| &file.path).filter(|path| is_private(path)).take(5).join(", ");
        Ok(if !tracked.is_empty() {
            (Failed, format!("the repository tracks {tracked}; untrack with `git rm --cached`"))
        } else if !exposed.is_empty() {
            (Failed, format!("git does not ignore {}; add them to .gitignore", exposed.join(", ")))
        } else {
            (Passed, "ignored by git".into())
        })
    }

    fn check_scripts(&self) -> CheckResult {
        Ok(match self.scripts()? {
            None => (Passed, "the repository has none".into()),
            Some(scripts) if scripts.approved => (Passed, format!("approved at {}", scripts.hash)),
            Some(scripts) => (Warning, super::KnowledgeError::ScriptsNotApproved { hash: scripts.hash }.to_string()),
        })
    }

    fn check_queue(&self) -> CheckResult {
        let entries = self.list_queued_changes()?;
        entries.iter().try_for_each(|entry| store::read::<QueuedChange>(entry).map(drop))?;
        Ok(match entries.len() {
            0 => (Passed, "nothing waits to be pushed".into()),
            count => (Warning, format!("changes that wait to be pushed: {count}; run `metainfer knowledge sync`")),
        })
    }
}
