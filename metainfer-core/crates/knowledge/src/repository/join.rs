//! Making a workspace. Every step can be repeated, and the identity is written last, so a join that was interrupted
//! is finished by the next.

use std::fs;
use std::path::Path;
use std::time::Duration;

use metainfer_util::StopFlag;
use serde_json::json;

use super::git::Git;
use super::init::{InitOptions, init_if_empty};
use super::layout::{FLEET, add_private_ignore_rules};
use super::remote::Remote;
use super::store::acquire_lock;
use super::workspace::{IDENTITY_FILE, Identity, Workspace, open_repository, origin};
use super::{Change, KnowledgeError, Result, WorkspaceOptions, Writer, generate_random_name, store, to_safe_name};

pub(super) const DEFAULT_WORKSPACE: &str = "workspace";
const DEFAULT_REMOTE: &str = "knowledge.git";
const MAX_MACHINE_ID_BYTES: usize = 200;

pub(super) fn default_workspace(home: &Path, options: &WorkspaceOptions) -> Result<Workspace> {
    let home = store::absolute(home)?;
    let directory = home.join(DEFAULT_WORKSPACE);
    if let Some(workspace) = Workspace::load_if_joined(&directory, options)? {
        return Ok(workspace);
    }
    let _guard = acquire_lock(&home.join("setup.lock"), Duration::from_secs(120))?;
    if let Some(workspace) = Workspace::load_if_joined(&directory, options)? {
        return Ok(workspace);
    }
    let init_options = InitOptions { timeout: options.timeout, ..InitOptions::default() };
    init_if_empty(&Remote::parse(DEFAULT_REMOTE, &home)?, &init_options)?;
    // Relative, so that the home directory can be moved.
    let address = format!("../{DEFAULT_REMOTE}");
    fs::create_dir_all(&directory).map_err(KnowledgeError::io("make", &directory))?;
    set_up(&Remote::parse(&address, &directory)?, &address, &directory, &get_host_name(), options, &StopFlag::default())
}

#[doc(hidden)]
pub fn join(
    remote: &str,
    directory: &Path,
    machine_id: &str,
    options: &WorkspaceOptions,
    stop: &StopFlag,
) -> Result<Workspace> {
    let is_single_line = !machine_id.trim().is_empty() && !machine_id.contains(char::is_control);
    if !is_single_line || machine_id.len() > MAX_MACHINE_ID_BYTES {
        let rule = format!("a machine id must be one line of 1 to {MAX_MACHINE_ID_BYTES} bytes");
        return Err(KnowledgeError::Invalid(rule));
    }
    let remote = Remote::parse(remote, Path::new(""))?;
    set_up(&remote, remote.address(), &store::absolute(directory)?, machine_id, options, stop)
}

fn set_up(
    remote: &Remote,
    address: &str,
    directory: &Path,
    id: &str,
    options: &WorkspaceOptions,
    stop: &StopFlag,
) -> Result<Workspace> {
    let git = Git { directory: None, remote, timeout: options.timeout, stop };
    let empty = || KnowledgeError::Invalid(format!("{} is empty; run `metainfer init` on it first", remote.redact()));
    let branch = git.default_branch()?.ok_or_else(empty)?;
    let is_clone = is_clone_of(directory, remote)?;

    let private = directory.join(".git/metainfer");
    let _guard = acquire_lock(&private.join("join.lock"), Duration::from_secs(120))?;
    if !is_clone {
        Git { directory: Some(directory), ..git }.create_workspace(&branch, address)?;
    }
    // An existing repository's own .gitignore may lack these, and only people change that file.
    let exclude = directory.join(".git/info/exclude");
    let rules = add_private_ignore_rules(&store::read_bytes(&exclude)?.unwrap_or_default());
    store::make_parent(&exclude)?;
    fs::write(&exclude, rules).map_err(KnowledgeError::io("write", &exclude))?;

    let earlier = store::read::<Identity>(&private.join(IDENTITY_FILE))?;
    let key = earlier.map_or_else(generate_random_name, |identity| identity.key);
    let joined = Workspace::assemble(directory.into(), Identity { machine_id: id.into(), key, branch }, options)?;
    let workspace = joined.interruptible(stop);
    workspace.fetch()?;
    store::write(&private.join(IDENTITY_FILE), &workspace.identity)?;

    workspace.register()?;
    if !workspace.list_duplicate_registrations()?.is_empty() {
        tracing::warn!("another workspace has joined as {id:?}; give each machine its own id");
    }
    if let Err(error) = workspace.update_work_tree() {
        tracing::warn!("the work tree was left as it is: {error}");
    }
    let links = directory.join("knowledge");
    if links.symlink_metadata().is_err() {
        fs::create_dir_all(&links).map_err(KnowledgeError::io("create", &links))?;
    }
    Ok(joined)
}

/// Refuses a directory that belongs to another repository.
fn is_clone_of(directory: &Path, remote: &Remote) -> Result<bool> {
    let git_directory = directory.join(".git");
    let reason = if git_directory.is_file() {
        "is a linked work tree or a submodule".into()
    } else if directory.join("HEAD").is_file() && directory.join("objects").is_dir() {
        "is a bare repository".into()
    } else if !["HEAD", "objects", "refs"].iter().all(|name| git_directory.join(name).exists()) {
        return Ok(false);
    } else {
        let has_commits = open_repository(&git_directory)?.head_id().is_ok();
        match origin(directory)? {
            Some(origin) if origin.is_same(remote) => return Ok(has_commits),
            Some(origin) => format!("is a clone of {}", origin.redact()),
            None if has_commits => "holds another git repository".into(),
            None => return Ok(false),
        }
    };
    Err(KnowledgeError::Invalid(format!("{} {reason}; join in another directory", directory.display())))
}

impl Workspace {
    /// Leaves a record of this workspace, by which machines with one id find each other.
    fn register(&self) -> Result<()> {
        let record = store::encode(&json!({"machine": self.machine_id(), "host": get_host_name()}))?;
        let change = Change::new(format!("Join as {}", self.machine_id()))
            .file_unless_present(self.get_registration_path(), record);
        self.publish(Writer::Learner, change).map(drop)
    }

    /// The records of other workspaces with this machine id.
    pub(super) fn list_duplicate_registrations(&self) -> Result<Vec<String>> {
        let mut records = self.snapshot()?.list(&self.get_registrations_directory())?;
        records.retain(|path| *path != self.get_registration_path());
        Ok(records)
    }

    fn get_registrations_directory(&self) -> String {
        format!("{FLEET}/{}/workspaces", to_safe_name(self.machine_id()))
    }

    fn get_registration_path(&self) -> String {
        format!("{}/{}.json", self.get_registrations_directory(), to_safe_name(&self.identity.key))
    }
}

fn get_host_name() -> String {
    sysinfo::System::host_name().filter(|name| !name.trim().is_empty()).unwrap_or_else(|| "local".into())
}
