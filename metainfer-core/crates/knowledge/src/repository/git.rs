//! The only module that runs the `git` program, for what gix lacks: fetching, pushing and the work tree.
//! It runs with hooks and prompts off. Only addresses, refs and hashes reach its arguments, never a file's name.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use gix::ObjectId;
use itertools::Itertools;
use metainfer_util::StopFlag;

use super::process::{self, ProcessOutcome, ProcessOutput};
use super::remote::Remote;
use super::{KnowledgeError, Result};

const SETTINGS: [&str; 8] = [
    "core.hooksPath=/dev/null",
    "core.fsmonitor=false",
    "core.quotePath=false",
    "init.defaultBranch=main",
    "maintenance.auto=false",
    "merge.autoStash=false",
    "safe.bareRepository=all",
    "submodule.recurse=false",
];
const VARIABLES: [(&str, &str); 7] = [
    ("LC_ALL", "C"),
    ("GIT_TERMINAL_PROMPT", "0"),
    // Makes ssh's questions fail at once, and leaves the user's own ssh command in place.
    ("SSH_ASKPASS", "false"),
    ("SSH_ASKPASS_REQUIRE", "force"),
    ("GIT_ASKPASS", ""),
    // The formats that gix reads.
    ("GIT_DEFAULT_HASH", "sha1"),
    ("GIT_DEFAULT_REF_FORMAT", "files"),
];
/// Set when the host program runs from a git hook. They would point git at another repository.
const REPOSITORY_VARIABLES: [&str; 8] = [
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_DIR",
    "GIT_INDEX_FILE",
    "GIT_NAMESPACE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_QUARANTINE_PATH",
    "GIT_WORK_TREE",
];
/// Work on the local disk shows no progress, and cutting it short would leave it half done.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(600);
/// A live push holds the remote's lock for a moment only.
const REMOTE_LOCK_TIMEOUT: Duration = Duration::from_secs(3);

/// The result of a compare-and-swap push.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PushResult {
    Accepted,
    /// The remote had moved on. Nothing was written.
    Rejected,
    /// The remote did not confirm it. Fetch to find out whether it was applied.
    Unknown,
}

#[derive(Clone, Copy)]
pub(super) struct Git<'a> {
    /// The work tree or bare repository to run in. `None` for commands that need none.
    pub directory: Option<&'a Path>,
    pub remote: &'a Remote,
    pub timeout: Duration,
    pub stop: &'a StopFlag,
}

impl Git<'_> {
    /// The branch that the remote's `HEAD` names, or else its only or customary one. `None` if it has no branch.
    pub fn default_branch(&self) -> Result<Option<String>> {
        let listed =
            self.run_remote(&["ls-remote", "--symref", "--", self.remote.address(), "HEAD", "refs/heads/*"])?;
        let listed = String::from_utf8_lossy(&listed);
        let branches: Vec<_> =
            listed.lines().filter_map(|line| line.split_once("\trefs/heads/")).map(|pair| pair.1).collect();
        let head = listed.lines().find_map(|line| line.strip_prefix("ref: refs/heads/")?.strip_suffix("\tHEAD"));
        let only = branches.first().copied().filter(|_| branches.len() == 1);
        match [head, only, Some("main"), Some("master")].into_iter().flatten().find(|name| branches.contains(name)) {
            None if !branches.is_empty() => Err(KnowledgeError::Invalid(format!(
                "the HEAD of {} names none of its branches; set it there with `git symbolic-ref HEAD refs/heads/NAME`",
                self.remote.redact()
            ))),
            branch => Ok(branch.map(str::to_owned)),
        }
    }

    /// Makes the remote, which is a path, as a bare repository that its group can write.
    pub fn create_remote(&self) -> Result<()> {
        let path = self.remote.path().unwrap_or_default();
        let path = path.to_string_lossy();
        self.run_remote(&["init", "--quiet", "--bare", "--shared=group", "--template=", "--", &path])?;
        // A machine forgets a change once it has landed.
        self.run_remote(&["--git-dir", &path, "config", "core.fsync", "committed"]).map(drop)
    }

    /// Clones an empty remote into `directory`, to learn which branch its `HEAD` waits for.
    pub fn clone_empty(&self) -> Result<String> {
        let clone = ["-c", "clone.defaultRemoteName=origin", "clone", "--bare", "--no-local"];
        self.run_remote(&[&clone[..], &["--", self.remote.address(), "."]].concat())?;
        let head = self.read_local_output(&["symbolic-ref", "HEAD"])?;
        Ok(String::from_utf8_lossy(&head).trim().trim_start_matches("refs/heads/").into())
    }

    /// Fetches one branch into the ref `into`, and moves no other.
    pub fn fetch(&self, branch: &str, into: &str) -> Result<()> {
        let refspec = format!("+refs/heads/{branch}:{into}");
        let fetch = ["-c", "gc.auto=0", "fetch", "--progress", "--no-tags", "--no-prune", "--no-recurse-submodules"];
        // git lists our refs and then reads each. One that another fetch removes in between looks broken, and would
        // fail this one.
        let skip_broken_refs = [("GIT_REF_PARANOIA", "0")];
        self.run_remote_with_variables(&[&fetch[..], &["--refmap=", "origin", &refspec]].concat(), &skip_broken_refs)
            .map(drop)
    }

    /// Fetches all of `branch` as one pack into the empty directory `scratch`, with the workspace's ssh settings.
    pub fn fetch_pack(&self, branch: &str, scratch: &Path) -> Result<()> {
        let scratch_git = self.init_scratch_repository(scratch)?;
        let include = format!("include.path={}", self.directory.unwrap_or(scratch).join(".git/config").display());
        let settings = ["--git-dir=.", "-c", &include, "-c", "fetch.unpackLimit=1", "-c", "gc.auto=0"];
        let refspec = format!("refs/heads/{branch}");
        let fetch =
            ["fetch", "--progress", "--no-tags", "--no-recurse-submodules", "--", self.remote.address(), &refspec];
        scratch_git.run_remote(&[&settings[..], &fetch].concat()).map(drop)
    }

    /// Writes the index anew from `commit`, and leaves the files alone.
    pub fn rebuild_index(&self, commit: ObjectId) -> Result<()> {
        self.execute_local(&["read-tree", &commit.to_string()])
    }

    /// Writes the index of `pack` to `index`. It runs in the empty directory `scratch`, so it reads no damaged object.
    pub fn index_pack(&self, pack: &Path, index: &Path, scratch: &Path) -> Result<()> {
        let arguments = [&["--git-dir=.", "index-pack", "-o"].map(OsStr::new)[..], &[index.as_ref(), pack.as_ref()]];
        self.init_scratch_repository(scratch)?.execute_local(&arguments.concat())
    }

    fn init_scratch_repository<'s>(&'s self, scratch: &'s Path) -> Result<Git<'s>> {
        let git = Git { directory: Some(scratch), ..*self };
        git.execute_local(&["init", "--quiet", "--bare", "--template="]).map(|()| git)
    }

    /// Whether every object that `commit` reaches exists.
    pub fn is_commit_complete(&self, commit: ObjectId) -> Result<bool> {
        const MISSING_OBJECT_MESSAGES: [&str; 5] =
            ["bad revision", "bad object", "bad tree", "missing ", "Failed to traverse parents"];
        // With `--missing`, git would skip a missing commit that is given by its id alone.
        let revision = format!("{commit}^{{commit}}");
        let arguments = ["rev-list", "--objects", "--quiet", "--missing=allow-promisor", &revision, "--"];
        match self.run_local(&arguments)? {
            finished if finished.success => Ok(true),
            finished if MISSING_OBJECT_MESSAGES.iter().any(|message| finished.stderr.contains(message)) => Ok(false),
            finished => Err(self.create_local_error(&finished.stderr)),
        }
    }

    /// Removes the reflog entries that reach a missing object, and no others.
    pub fn prune_broken_reflog_entries(&self) -> Result<()> {
        self.execute_local(&[
            "reflog",
            "expire",
            "--stale-fix",
            "--expire=never",
            "--expire-unreachable=never",
            "--all",
        ])
    }

    /// Deletes the local ref `name`, also from `packed-refs`.
    pub fn delete_ref(&self, name: &str) -> Result<()> {
        self.execute_local(&["update-ref", "-d", name])
    }

    /// Sets the remote's ref `name` to `new` if it is at `expected`. `None` stands for no such ref.
    pub fn push_with_lease(&self, name: &str, expected: Option<ObjectId>, new: Option<ObjectId>) -> Result<PushResult> {
        let hex = |id: Option<ObjectId>| id.map(|id| id.to_string()).unwrap_or_default();
        let (lease, refspec) = (format!("--force-with-lease={name}:{}", hex(expected)), format!("{}:{name}", hex(new)));
        let push = ["push", "--porcelain", "--progress", "--no-follow-tags", "--no-signed", "--recurse-submodules=no"];
        let arguments = [&push[..], &[&lease, "origin", &refspec]].concat();
        let (start, mut rejection_count) = (Instant::now(), 0);
        loop {
            let Some(pushed) = self.run(&arguments, &[], self.timeout)? else { return Ok(PushResult::Unknown) };
            let stdout = String::from_utf8_lossy(&pushed.stdout);
            // `<flag> TAB <from>:<to> TAB <summary> (<reason>)`
            let status = stdout.lines().find_map(|line| line.split_once(&format!("\t{refspec}\t")));
            let summary = match status {
                Some((flag, _)) if flag != "!" => return Ok(PushResult::Accepted),
                Some((_, summary)) if summary.starts_with("[rejected]") => return Ok(PushResult::Rejected),
                Some((_, summary)) if summary.starts_with("[remote rejected]") => summary,
                None if pushed.stderr.contains("fatal: ") && !pushed.stderr.contains("hung up") => {
                    return Err(self.create_remote_error(&pushed.stderr));
                }
                _ => return Ok(PushResult::Unknown),
            };
            if pushed.stderr.contains("but expected") {
                return Ok(PushResult::Rejected);
            }
            // The remote reports a concurrent update in its own locale. If that was it, the next push finds the lease stale.
            rejection_count += 1;
            match parse_lock_path(&pushed.stderr) {
                Some(lock) if rejection_count > 2 && start.elapsed() > REMOTE_LOCK_TIMEOUT => {
                    return Err(self.unreachable(format_lock_error(lock)));
                }
                Some(_) => std::thread::sleep(Duration::from_millis(20 * rejection_count)),
                None if rejection_count > 1 => {
                    let cause = self.remote.redact_text(&format!("{summary}: {}", summarize_stderr(&pushed.stderr)));
                    return Err(KnowledgeError::Refused { remote: self.remote.redact(), cause });
                }
                None => {}
            }
        }
    }

    /// Makes `directory` a repository whose `origin` is the remote, or finishes doing so.
    pub fn create_workspace(&self, branch: &str, origin: &str) -> Result<()> {
        self.execute_local(&["init", "--quiet", "--template="])?;
        self.execute_local(&["symbolic-ref", "HEAD", &format!("refs/heads/{branch}")])?;
        for (key, value) in [
            ("remote.origin.url", origin),
            ("remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*"),
            (&format!("branch.{branch}.remote"), "origin"),
            (&format!("branch.{branch}.merge"), &format!("refs/heads/{branch}")),
        ] {
            self.execute_local(&["config", "--", key, value])?;
        }
        Ok(())
    }

    /// Starts an unborn branch at `commit`. Files that are there already stay, and show as edits.
    pub fn fill_work_tree(&self, commit: ObjectId) -> Result<()> {
        self.rebuild_index(commit)?;
        // It fails for each file that it leaves alone, and then says nothing.
        let filled = self.run_local(&["checkout-index", "--all", "--quiet", "--index"])?;
        if !filled.success && !filled.stderr.trim().is_empty() {
            let cause = summarize_stderr(&filled.stderr);
            return Err(KnowledgeError::Git(format!("cannot fill the work tree: {cause}")));
        }
        self.execute_local(&["update-ref", "HEAD", &commit.to_string()])
    }

    /// Moves the work tree on to `commit`, or fails and changes nothing if a person's work is in the way.
    pub fn fast_forward(&self, commit: ObjectId) -> Result<()> {
        let merge =
            ["-c", "gc.auto=0", "merge", "--quiet", "--ff-only", "--no-overwrite-ignore", "--no-verify-signatures"];
        self.execute_local(&[&["-c", "core.fsync=reference,index"], &merge[..], &[&commit.to_string()]].concat())
    }

    /// Keeps `git status` truthful for a person.
    pub fn set_tracking_branch(&self, branch: &str, commit: ObjectId) -> Result<()> {
        self.execute_local(&["update-ref", &format!("refs/remotes/origin/{branch}"), &commit.to_string()])
    }

    /// Packs loose objects once there are many.
    pub fn collect_garbage(&self) -> Result<()> {
        self.execute_local(&["-c", "gc.autoDetach=false", "gc", "--auto", "--quiet"])
    }

    /// The files of `project` that its ignore rules let through, each ended by a zero byte. `scratch` must be empty.
    pub fn list_project_files(&self, project: &Path, scratch: &Path) -> Result<Vec<u8>> {
        self.init_scratch_repository(scratch)?;
        let rules = project.join(".git/info/exclude");
        let mut arguments: Vec<&OsStr> = vec!["--git-dir".as_ref(), scratch.as_ref(), "--work-tree".as_ref()];
        arguments.push(project.as_ref());
        arguments.extend(["ls-files", "-z", "--others", "--exclude-standard"].map(OsStr::new));
        if rules.is_file() {
            arguments.extend(["--exclude-from".as_ref(), rules.as_os_str()]);
        }
        Git { directory: Some(project), ..*self }.read_local_output(&arguments)
    }

    /// Those of `paths`, all of them constants, that git would not ignore.
    pub fn filter_not_ignored<'p>(&self, paths: &[&'p str]) -> Result<Vec<&'p str>> {
        let mut exposed = Vec::new();
        for path in paths {
            // Exit status 1, with empty stderr, means "not ignored".
            let checked = self.run_local(&["check-ignore", "--quiet", "--no-index", "--", path])?;
            if !checked.stderr.trim().is_empty() {
                return Err(self.create_local_error(&checked.stderr));
            }
            exposed.extend((!checked.success).then_some(*path));
        }
        Ok(exposed)
    }

    pub fn version(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.read_local_output(&["--version"])?).trim().into())
    }

    pub fn unreachable(&self, cause: impl AsRef<str>) -> KnowledgeError {
        KnowledgeError::Unreachable { remote: self.remote.redact(), cause: self.remote.redact_text(cause.as_ref()) }
    }

    /// A command that touches the remote.
    fn run_remote(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        self.run_remote_with_variables(arguments, &[])
    }

    fn run_remote_with_variables(&self, arguments: &[&str], variables: &[(&str, &str)]) -> Result<Vec<u8>> {
        match self.run(arguments, variables, self.timeout)? {
            Some(finished) if finished.success => Ok(finished.stdout),
            Some(finished) if is_local_disk_full(&finished.stderr) => Err(self.create_local_error(&finished.stderr)),
            Some(finished) => Err(self.create_remote_error(&finished.stderr)),
            None => Err(self.unreachable(format!("git wrote no output within the timeout of {:?}", self.timeout))),
        }
    }

    fn execute_local(&self, arguments: &[impl AsRef<OsStr>]) -> Result<()> {
        self.read_local_output(arguments).map(drop)
    }

    fn read_local_output(&self, arguments: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        let finished = self.run_local(arguments)?;
        if finished.success { Ok(finished.stdout) } else { Err(self.create_local_error(&finished.stderr)) }
    }

    fn run_local(&self, arguments: &[impl AsRef<OsStr>]) -> Result<ProcessOutput> {
        let message = format!("a local git command wrote no output within the timeout of {LOCAL_TIMEOUT:?}");
        let uninterruptible = Git { stop: &StopFlag::default(), ..*self };
        uninterruptible.run(arguments, &[], LOCAL_TIMEOUT)?.ok_or(KnowledgeError::Git(message))
    }

    /// `None` if it timed out.
    fn run(
        &self,
        arguments: &[impl AsRef<OsStr>],
        variables: &[(&str, &str)],
        timeout: Duration,
    ) -> Result<Option<ProcessOutput>> {
        let mut command = Command::new("git");
        for name in REPOSITORY_VARIABLES {
            command.env_remove(name);
        }
        if let Some(directory) = self.directory {
            command.arg("-C").arg(directory);
        }
        command.envs(VARIABLES).envs(variables.iter().copied());
        command.args(SETTINGS.iter().flat_map(|setting| ["-c", setting])).args(arguments);
        let to_error =
            |error| KnowledgeError::Git(format!("cannot run the `git` program, which must be installed: {error}"));
        match process::run(&mut command, timeout, self.stop).map_err(to_error)? {
            ProcessOutcome::Exited(finished) => Ok(Some(finished)),
            ProcessOutcome::TimedOut => Ok(None),
            ProcessOutcome::Stopped => Err(KnowledgeError::Stopped),
        }
    }

    fn create_remote_error(&self, stderr: &str) -> KnowledgeError {
        parse_dubious_ownership(stderr).unwrap_or_else(|| self.unreachable(summarize_stderr(stderr)))
    }

    fn create_local_error(&self, stderr: &str) -> KnowledgeError {
        let cause = parse_lock_path(stderr).map_or_else(|| summarize_stderr(stderr), format_lock_error);
        parse_dubious_ownership(stderr)
            .unwrap_or_else(|| KnowledgeError::Git(self.remote.redact_text(&format!("git: {cause}"))))
    }
}

fn is_local_disk_full(stderr: &str) -> bool {
    let mut local_lines = stderr.split(['\n', '\r']).filter(|line| !line.starts_with("remote:"));
    local_lines.any(|line| line.contains("No space left on device") || line.contains("Disk quota exceeded"))
}

fn parse_dubious_ownership(stderr: &str) -> Option<KnowledgeError> {
    let line = stderr.split_once("dubious ownership in repository at '")?.1.lines().next()?;
    Some(KnowledgeError::DubiousOwnership { path: line.trim_end().strip_suffix('\'')?.into() })
}

/// The lock that git could not take because it exists, from `Unable to create '<path>.lock': File exists`.
fn parse_lock_path(stderr: &str) -> Option<&str> {
    let line = stderr.lines().find(|line| line.contains(".lock'") && !line.contains("Permission denied"))?;
    let end = line.find(".lock'")? + ".lock".len();
    line.get(line.find("'/")? + 1..end)
}

/// A lock's age says nothing of a git on another host, so only a person removes one.
pub(super) fn format_lock_error(lock: &str) -> String {
    format!("it is locked by {lock}; if no git on any machine is still writing there, remove that file")
}

/// git's stderr in one line, without progress output and generic hints.
fn summarize_stderr(stderr: &str) -> String {
    const NOISE: [&str; 9] = [
        "hint:",
        "Please make sure",
        "and the repository exists",
        "Aborting",
        "Enumerating objects",
        "Delta compression",
        "Total ",
        "error: failed to push",
        "fatal: Could not read from remote",
    ];
    let lines = stderr.split(['\n', '\r']).map(|line| line.trim_start_matches("remote:").trim());
    let relevant = lines.filter(|line| !line.contains("% (") && !NOISE.iter().any(|noise| line.starts_with(noise)));
    let lines = relevant.map(|line| line.trim_start_matches("fatal: ").trim_start_matches("error: "));
    let text = super::collapse_whitespace(&lines.take(12).join(" "));
    if text.is_empty() { "the connection closed without a response".into() } else { text }
}
