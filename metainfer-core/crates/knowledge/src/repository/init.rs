//! Making the shared repository, with the shipped knowledge as its first commit.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use gix::ObjectId;
use gix::objs::tree::EntryKind;
use metainfer_model::recipe::is_excluded;
use metainfer_util::StopFlag;
use serde::Serialize;

use super::change::MAX_FILE_BYTES;
use super::commit::{now, write_commit, write_tree};
use super::git::{Git, PushResult};
use super::layout::{MODELS, add_private_ignore_rules, is_private};
use super::remote::Remote;
use super::repair::list_directory;
use super::workspace::open_repository;
use super::{KnowledgeError, Result, WorkspaceOptions, names, store};

type Files = BTreeMap<String, (EntryKind, Vec<u8>)>;

/// How [`init`] fills a new repository.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct InitOptions {
    /// A project whose files are kept, in place of shipped ones of the same name. What it ignores and what is private
    /// to a machine are left out, and so is its history. The directory is only read.
    pub from: Option<PathBuf>,
    /// How long git may show no progress.
    pub timeout: Duration,
    #[doc(hidden)]
    pub stop: StopFlag,
}

impl Default for InitOptions {
    fn default() -> Self {
        Self { from: None, timeout: WorkspaceOptions::default().timeout, stop: StopFlag::default() }
    }
}

/// What [`init`] made.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct InitReport {
    /// The address to join, without any password.
    pub remote: String,
    /// The branch that machines push to.
    pub branch: String,
    /// The first commit.
    pub commit: String,
    /// How many files it holds.
    pub files: usize,
}

/// Makes a knowledge repository. A path becomes a bare repository that its group can write. Any other address must
/// be an empty repository already. One that holds commits is refused and left as it is.
pub fn init(remote: &str, options: &InitOptions) -> Result<InitReport> {
    let remote = Remote::parse(remote, Path::new(""))?;
    let to_exists_error =
        || KnowledgeError::Invalid(format!("{} already holds a repository; use `metainfer join`", remote.redact()));
    init_if_empty(&remote, options)?.ok_or_else(to_exists_error)
}

pub(super) fn init_if_empty(remote: &Remote, options: &InitOptions) -> Result<Option<InitReport>> {
    let git = Git { directory: None, remote, timeout: options.timeout, stop: &options.stop };
    let model_of = |path: &'static str| Some(path.strip_prefix(MODELS)?.strip_prefix('/')?.split_once('/')?.0);
    let shipped = metainfer_model::BUNDLED_FILES.iter().filter(|(path, _)| !model_of(path).is_some_and(is_excluded));
    let shipped = shipped.map(|(path, bytes)| (path.to_string(), (EntryKind::Blob, bytes.to_vec())));
    let mut files: Files = shipped.collect();
    if let Some(project) = &options.from {
        files.extend(read_project_files(git, &store::absolute(project)?)?);
    }
    let rules = files.remove(".gitignore").filter(|(kind, _)| *kind != EntryKind::Link).map(|(_, rules)| rules);
    files.insert(".gitignore".into(), (EntryKind::Blob, add_private_ignore_rules(&rules.unwrap_or_default())));
    if !is_empty(git)? {
        return Ok(None);
    }

    let scratch = store::create_temporary_directory()?;
    let git = Git { directory: Some(scratch.path()), ..git };
    let branch = git.clone_empty()?;
    let repository = open_repository(scratch.path())?;
    let mut entries = Vec::new();
    for (path, (kind, bytes)) in files {
        entries.push((path, kind, repository.write_blob(bytes).map_err(KnowledgeError::objects)?.detach()));
    }
    let tree = write_tree(&repository, ObjectId::empty_tree(repository.object_hash()), &entries)?;
    let commit = write_commit(&repository, tree, None, "metainfer", "Start the knowledge repository", now())?;
    match git.push_with_lease(&format!("refs/heads/{branch}"), None, Some(commit))? {
        PushResult::Accepted => {
            Ok(Some(InitReport { remote: remote.redact(), branch, commit: commit.to_string(), files: entries.len() }))
        }
        PushResult::Rejected => Ok(None),
        PushResult::Unknown => Err(git.unreachable("the remote did not confirm the first push; run this again")),
    }
}

/// Whether the remote has no branch, after making it if it is a free path.
fn is_empty(git: Git<'_>) -> Result<bool> {
    match (git.default_branch(), git.remote.path()) {
        (Ok(branch), _) => Ok(branch.is_none()),
        // git has looked there without hanging, so the mount is alive.
        (Err(KnowledgeError::Unreachable { cause, .. }), Some(path)) if cause.contains("does not appear to be") => {
            // An earlier try may have been interrupted.
            let is_git_entry =
                |entry: PathBuf| ["HEAD", "config", "objects", "refs"].iter().any(|name| entry.ends_with(name));
            if path.is_file() || !list_directory(&path).all(is_git_entry) {
                let reason = "holds other files; name a new directory, and keep a project's files with `--from`";
                return Err(KnowledgeError::Invalid(format!("{} {reason}", path.display())));
            }
            git.create_remote().map(|()| true)
        }
        (Err(KnowledgeError::Unreachable { cause, .. }), None) if cause.contains("does not appear to be") => {
            Err(git.unreachable(format!("{cause}; first run there: git init --bare --shared=group PATH")))
        }
        (Err(error), _) => Err(error),
    }
}

fn read_project_files(git: Git<'_>, project: &Path) -> Result<Files> {
    fs::read_dir(project).map_err(KnowledgeError::io("list", project))?;
    let listed = git.list_project_files(project, store::create_temporary_directory()?.path())?;
    let mut files = Files::new();
    for name in listed.split(|byte| *byte == 0).filter(|name| !name.is_empty()) {
        let to_error = |reason: &str| {
            let file = format!("{:?} of {}", String::from_utf8_lossy(name), project.display());
            KnowledgeError::Invalid(format!("cannot keep {file}: {reason}; fix it, or add it to .gitignore"))
        };
        let name = str::from_utf8(name).map_err(|_| to_error("its name is not UTF-8"))?;
        if is_private(name) {
            continue;
        } else if name.ends_with('/') {
            tracing::warn!("{name} is a git repository of its own, and is left out");
            continue;
        }
        names::check_path(name).map_err(|reason| to_error(&reason))?;
        let path = project.join(name);
        let metadata = path.symlink_metadata().map_err(KnowledgeError::io("read", &path))?;
        if metadata.len() > MAX_FILE_BYTES as u64 {
            return Err(to_error(&format!("it is over {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let file = if metadata.is_symlink() {
            fs::read_link(&path).map(|target| (EntryKind::Link, target.into_os_string().into_encoded_bytes()))
        } else {
            let kind = if store::is_executable(&metadata) { EntryKind::BlobExecutable } else { EntryKind::Blob };
            fs::read(&path).map(|bytes| (kind, bytes))
        };
        files.insert(name.into(), file.map_err(KnowledgeError::io("read", &path))?);
    }
    Ok(files)
}
