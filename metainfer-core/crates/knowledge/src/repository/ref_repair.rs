//! Repair of the user's local refs from their reflogs. The remote cannot replace an unpushed commit.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use gix::ObjectId;
use metainfer_util::atomic;

use super::repair::list_directory;
use super::workspace::{Workspace, find};
use super::{KnowledgeError, Result, store};

impl Workspace {
    /// The local branches, stash and detached `HEAD` that are corrupt or reach a missing object.
    pub(super) fn find_unreadable_refs(&self) -> Result<Vec<String>> {
        let git_directory = self.directory.join(".git");
        let mut names =
            BTreeSet::from(["HEAD".into(), "refs/stash".into(), format!("refs/heads/{}", self.identity.branch)]);
        // A packed branch has no file of its own, but it has a reflog.
        for root in [git_directory.join("logs"), git_directory] {
            collect_ref_names(&root, "refs/heads", &mut names);
        }
        let repository = self.repository()?;
        Ok(names.into_iter().filter(|name| self.is_ref_unreadable(&repository, name)).collect())
    }

    /// False if the check itself fails, since that is no evidence of damage.
    fn is_ref_unreadable(&self, repository: &gix::Repository, name: &str) -> bool {
        match find(repository, name) {
            Ok(commit) => commit.is_some_and(|commit| matches!(self.git().is_commit_complete(commit), Ok(false))),
            Err(_) => std::fs::read(self.directory.join(".git").join(name)).is_ok_and(|content| {
                !content.starts_with(b"ref:") && ObjectId::from_hex(content.trim_ascii()).is_err()
            }),
        }
    }

    /// Moves each unreadable ref to its last readable reflog entry, after saving the ref and its reflog in
    /// `quarantine`. The work tree is not changed. Returns one message for each ref.
    pub(super) fn restore_refs(&self, quarantine: &Path) -> Result<Vec<String>> {
        let names = self.find_unreadable_refs()?;
        let messages = names.iter().map(|name| self.restore_ref(name, quarantine)).collect::<Result<Vec<_>>>()?;
        // `git gc` and `git stash pop` fail on a reflog entry with missing objects.
        if !messages.is_empty()
            && let Err(error) = self.git().prune_broken_reflog_entries()
        {
            tracing::debug!("{error}");
        }
        Ok(messages)
    }

    fn restore_ref(&self, name: &str, quarantine: &Path) -> Result<String> {
        let (repository, git_directory) = (self.repository()?, self.directory.join(".git"));
        let (path, reflog_name) = (git_directory.join(name), format!("logs/{name}"));
        let reflog = store::read_bytes(&git_directory.join(&reflog_name))?.unwrap_or_default();
        let old_commit = find(&repository, name).ok().flatten();
        let old_content = match old_commit {
            Some(commit) => format!("{commit}\n").into_bytes(),
            None => store::read_bytes(&path)?.unwrap_or_default(),
        };
        store::create(&quarantine.join(name), &old_content, false)?;
        store::create(&quarantine.join(reflog_name), &reflog, false)?;

        let cause = match old_commit {
            Some(commit) => format!("{name} was at {commit}, which has lost objects that the remote lacks"),
            None => format!("{name} was empty or corrupt"),
        };
        let write_ref = |value: String| {
            store::make_parent(&path)?;
            let drafts = self.get_private_path("");
            let options = atomic::Options { drafts: Some(&drafts), ..atomic::Options::durable() };
            atomic::replace(&path, value + "\n", options).map_err(KnowledgeError::io("write", &path))
        };
        let action = match self.find_last_readable_commit(&reflog)? {
            Some(commit) => {
                let head_name = repository.head_name().ok().flatten();
                let is_checked_out = name == "HEAD" || head_name.is_some_and(|head| head.as_bstr() == name);
                // The index may name the lost objects, and git would not write them again for unchanged files.
                if is_checked_out && old_commit.is_some() {
                    let index = store::read_bytes(&git_directory.join("index"))?.unwrap_or_default();
                    store::create(&quarantine.join("index-before-reset"), &index, false)?;
                    self.git().rebuild_index(commit)?;
                }
                write_ref(commit.to_string())?;
                format!("it now points to its last readable reflog entry, {commit}")
            }
            None if name == "HEAD" => {
                write_ref(format!("ref: refs/heads/{}", self.identity.branch))?;
                format!("it has no readable reflog entry, and now points to {}", self.identity.branch)
            }
            None => {
                store::remove(&path)?;
                if self.is_ref_unreadable(&self.repository()?, name) {
                    self.git().delete_ref(name)?;
                }
                "it has no readable reflog entry, and was removed".to_owned()
            }
        };
        Ok(format!("{cause}; {action}. The work tree is unchanged, and the old ref is in {}", quarantine.display()))
    }

    fn find_last_readable_commit(&self, reflog: &[u8]) -> Result<Option<ObjectId>> {
        // Each line starts with the old id and the new id.
        let fields = reflog.split(|byte| *byte == b'\n').flat_map(|line| line.split(|byte| *byte == b' ').take(2));
        let commits: Vec<_> = fields.filter_map(|field| ObjectId::from_hex(field).ok()).collect();
        let mut visited = HashSet::new();
        for commit in commits.into_iter().rev().filter(|commit| !commit.is_null() && visited.insert(*commit)) {
            if self.git().is_commit_complete(commit)? {
                return Ok(Some(commit));
            }
        }
        Ok(None)
    }
}

fn collect_ref_names(root: &Path, prefix: &str, names: &mut BTreeSet<String>) {
    for path in list_directory(&root.join(prefix)) {
        let Some(file_name) = path.file_name().and_then(|name| name.to_str()) else { continue };
        let name = format!("{prefix}/{file_name}");
        if path.is_dir() {
            collect_ref_names(root, &name, names);
        } else if !file_name.starts_with('.') && !file_name.ends_with(".lock") {
            names.insert(name);
        }
    }
}
