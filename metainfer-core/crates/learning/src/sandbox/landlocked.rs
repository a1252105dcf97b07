//! Landlock: the kernel checks each file that is opened, with no need of namespaces or privileges.
//!
//! Rules apply to a thread and its descendants, so dedicated threads spawn the processes. There are two nested domains:
//! the outer holds the sweeper, which can signal processes in the inner one, where the program runs.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use landlock::{
    ABI, Access as _, AccessFs, BitFlags, LandlockStatus, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope,
};
use metainfer_util::process::{CleanupHook, spawn_group_leader};
use rustix::process::{Pid, getpid};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::job::{Access, AccessTree, Job, list_accelerator_devices};
use super::{SHELL, syscalls};

/// An older kernel enforces the subset that it supports.
pub(super) const MAX_ABI: ABI = ABI::V6;
/// The spawning thread is in the program's domain and shares the harness's memory, so the program waits for it to exit.
const SCRIPT: &str = r#"read -r _ && exec "$@" <"$0""#;
const DEVICES: [&str; 7] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/ptmx", "/dev/pts"];

/// Dropping it kills every process in the sandbox.
struct Sweeper(Child);

impl Sweeper {
    fn start() -> io::Result<Self> {
        let mut command = Command::new(SHELL);
        command.args(["-c", include_str!("sweep.sh")]).env_clear().env("PATH", "/usr/bin:/bin").current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut sweeper = Self(spawn_group_leader(command)?);
        let mut reply = String::new();
        BufReader::new(sweeper.0.stdout.as_mut().ok_or(io::ErrorKind::BrokenPipe)?).read_line(&mut reply)?;
        if reply.is_empty() {
            return Err(io::Error::other("cannot distinguish the sandbox's processes from others in /proc"));
        }
        send_newline(&mut sweeper.0)?;
        Ok(sweeper)
    }
}

impl Drop for Sweeper {
    fn drop(&mut self) {
        let _ = send_newline(&mut self.0);
        let _ = self.0.wait();
    }
}

fn send_newline(shell: &mut Child) -> io::Result<()> {
    shell.stdin.as_mut().ok_or(io::ErrorKind::BrokenPipe)?.write_all(b"\n")
}

pub(super) fn start(job: Job, abi: ABI) -> io::Result<(Child, CleanupHook)> {
    let (sweeper, mut child) = run_on_new_thread(move || {
        // Root could otherwise load a module or read other processes. It often reads other accounts' models.
        let mut sets = capabilities(None)?;
        for set in [&mut sets.effective, &mut sets.permitted, &mut sets.inheritable] {
            *set &= CapabilitySet::DAC_OVERRIDE;
        }
        set_capabilities(None, sets)?;
        let mut outer_rules = create_ruleset(abi)?;
        allow(&mut outer_rules, Path::new("/"), AccessFs::from_all(abi))?;
        let enforced = enforce(outer_rules)?.min(abi);
        let sweeper = Sweeper::start()?;
        let sweeper_pid = Pid::from_child(&sweeper.0);
        let child = run_on_new_thread(move || spawn_confined(job, enforced, sweeper_pid))?;
        Ok((sweeper, child))
    })?;
    // If the child has already exited, its exit status reports that.
    let _ = send_newline(&mut child);
    Ok((child, Box::new(|_| drop(sweeper))))
}

fn run_on_new_thread<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    let thread = std::thread::Builder::new().name("metainfer-sandbox".into()).spawn(work)?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn spawn_confined(mut job: Job, abi: ABI, sweeper: Pid) -> io::Result<Child> {
    job.tree.0.insert("/dev".into(), Access::Hidden);
    job.tree.0.extend(list_accelerator_devices().chain(DEVICES.map(Into::into)).map(|device| (device, Access::Write)));
    let mut rules = create_ruleset(abi)?;
    // Rights are inherited by subdirectories, and Python must list the parent directory of a hidden package.
    allow(&mut rules, Path::new("/"), AccessFs::ReadDir.into())?;
    grant(&mut rules, &job.tree, Path::new("/"), abi)?;
    if Path::new("/dev/nvidiactl").exists() {
        // CUDA names its threads there, and does not start if it cannot.
        allow(&mut rules, Path::new("/proc"), (AccessFs::WriteFile | AccessFs::Truncate) & AccessFs::from_all(abi))?;
    }
    enforce(rules)?;
    syscalls::apply_base_filters(job.offline)?;
    if abi < ABI::V3 {
        syscalls::block_truncation()?;
    }
    if abi < ABI::V6 {
        let [harness, sweeper] = [getpid(), sweeper].map(Pid::as_raw_pid);
        syscalls::block_signals_to(&[-1, harness, -read_process_group_id().unwrap_or(harness), sweeper, -sweeper])?;
    }
    let mut command = job.wrap_in_shell(Command::new(SHELL), SCRIPT)?;
    command.stdin(Stdio::piped());
    spawn_group_leader(command)
}

/// The harness's process group. One that began outside a container has the id 0 there, on which `getpgrp` panics.
fn read_process_group_id() -> Option<i32> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    stat.rsplit_once(')')?.1.split_whitespace().nth(2)?.parse().ok().filter(|id| *id > 0)
}

/// Rules only add rights, so a directory gets the minimum access of its descendants, and its entries their own rules.
fn grant(rules: &mut RulesetCreated, tree: &AccessTree, path: &Path, abi: ABI) -> io::Result<()> {
    let descendants = tree.0.iter().filter(|(other, _)| other.starts_with(path) && *other != path);
    let (own_access, min_access) = (tree.access(path), descendants.clone().map(|(_, access)| *access).min());
    match min_access.map_or(own_access, |min_access| min_access.min(own_access)) {
        Access::Hidden => {}
        Access::Read => allow(rules, path, AccessFs::from_read(abi))?,
        Access::Write => allow(rules, path, AccessFs::from_all(abi) & !(AccessFs::MakeChar | AccessFs::MakeBlock))?,
    }
    // A directory that cannot be listed may still be traversed.
    let children = descendants.filter_map(|(other, _)| other.ancestors().find(|child| child.parent() == Some(path)));
    let mut entries: BTreeSet<_> = children.map(Into::into).collect();
    if min_access.is_some_and(|min_access| min_access < own_access) {
        entries.extend(fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path()));
    }
    // A rule on a link would be one on its target.
    entries.iter().filter(|entry: &&PathBuf| !entry.is_symlink()).try_for_each(|entry| grant(rules, tree, entry, abi))
}

fn create_ruleset(abi: ABI) -> io::Result<RulesetCreated> {
    let mut rules = Ruleset::default().handle_access(AccessFs::from_all(abi));
    if abi >= ABI::V6 {
        rules = rules.and_then(|rules| rules.scope(Scope::from_all(abi)));
    }
    rules.and_then(Ruleset::create).map_err(io::Error::other)
}

/// A path that cannot be opened gets no rights. A file gets those that apply to files.
fn allow(rules: &mut RulesetCreated, path: &Path, rights: BitFlags<AccessFs>) -> io::Result<()> {
    let Ok(opened) = PathFd::new(path) else { return Ok(()) };
    rules.add_rule(PathBeneath::new(opened, rights)).map(drop).map_err(io::Error::other)
}

/// Returns the kernel's Landlock ABI version.
fn enforce(rules: RulesetCreated) -> io::Result<ABI> {
    match rules.restrict_self().map_err(io::Error::other)?.landlock {
        LandlockStatus::Available { effective_abi, .. } => Ok(effective_abi),
        LandlockStatus::NotEnabled => Err(io::Error::other("it is disabled in the kernel")),
        LandlockStatus::NotImplemented => Err(io::Error::other("the kernel or the container does not offer it")),
    }
}
