//! Moving the work tree to the last fetched commit, without losing a person's work.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;

use gix::ObjectId;
use metainfer_util::file_lock::FileLock;
use serde::{Deserialize, Serialize};

use super::layout::is_private;
use super::names::check_path;
use super::snapshot::{blob, get_commit_tree, walk_tree};
use super::workspace::{Workspace, find};
use super::{KnowledgeError, Result, store};

const CHECKOUT_MARKER_FILE: &str = "checkout.json";
const UNPUSHED_COMMITS: &str =
    "the work tree has commits that the remote lacks; send them with `git pull --rebase && git push`";

/// Written before a checkout, and kept only while that checkout may have left partial files.
#[derive(Serialize, Deserialize)]
struct CheckoutMarker {
    /// The commit that the checkout started from. `None` for the first checkout.
    head: Option<String>,
    /// The target commit of each attempt from `head`.
    targets: BTreeSet<String>,
    /// The paths to be written that the user had already changed.
    dirty_paths: BTreeSet<String>,
}

impl Workspace {
    pub(super) fn lock_work_tree(&self) -> Result<FileLock> {
        store::acquire_lock(&self.get_private_path("work-tree.lock"), self.options.timeout)
    }

    pub(super) fn update_work_tree(&self) -> Result<()> {
        let _guard = self.lock_work_tree()?;
        self.retry_after_repair(|| self.move_work_tree())
    }

    fn move_work_tree(&self) -> Result<()> {
        let (snapshot, git, branch) = (self.snapshot()?, self.git(), &self.identity.branch);
        let (repository, name) = (snapshot.repository(), format!("refs/heads/{branch}"));
        if find(&repository, &format!("refs/remotes/origin/{branch}"))? != Some(snapshot.commit)
            && let Err(error) = git.set_tracking_branch(branch, snapshot.commit)
        {
            tracing::debug!("{error}");
        }
        if repository.head_name().map_err(KnowledgeError::objects)?.is_none_or(|head| head.as_bstr() != name.as_str()) {
            return Err(KnowledgeError::Invalid(format!("the work tree is not on the branch {branch}")));
        }
        match find(&repository, &name)? {
            None => self.check_out(None, snapshot.commit),
            Some(head) if head == snapshot.commit => store::remove(&self.get_private_path(CHECKOUT_MARKER_FILE)),
            Some(head) => {
                let moved = match repository.is_ancestor(head, snapshot.commit).map_err(KnowledgeError::objects)? {
                    true => self.check_out(Some(head), snapshot.commit),
                    false => Err(KnowledgeError::Invalid(UNPUSHED_COMMITS.into())),
                };
                self.collect_garbage();
                moved
            }
        }
    }

    /// Moves the work tree from `head` to `target`, and replaces the partial files of an earlier attempt.
    fn check_out(&self, head: Option<ObjectId>, target: ObjectId) -> Result<()> {
        let (git, marker_path) = (self.git(), self.get_private_path(CHECKOUT_MARKER_FILE));
        let partial_files = self.find_partial_files()?;
        let mut targets = self.read_checkout_marker()?.map(|marker| marker.targets).unwrap_or_default();
        targets.insert(target.to_string());
        let modified_paths = self.find_modified_files(head, &targets)?.into_keys();
        let dirty_paths = modified_paths.filter(|path| !partial_files.contains(path)).collect();
        store::write(&marker_path, &CheckoutMarker { head: head.map(|head| head.to_string()), targets, dirty_paths })?;

        let result = match head {
            None => self.quarantine_files(&partial_files).and_then(|()| git.fill_work_tree(target)),
            Some(_) => git.fast_forward(target).or_else(|error| match partial_files.is_empty() {
                true => Err(error),
                false => self.quarantine_files(&partial_files).and_then(|()| git.fast_forward(target)),
            }),
        };
        // After a rejection, a remaining marker would make the user's next edit look like a partial file.
        if result.is_ok() || self.find_partial_files()?.is_empty() {
            store::remove(&marker_path)?;
        }
        result
    }

    /// Moves `paths` to `damaged/`. They are not deleted, as the user may have edited one since the interruption.
    fn quarantine_files(&self, paths: &[String]) -> Result<()> {
        let quarantine = self.create_quarantine_path();
        paths.iter().try_for_each(|path| store::rename(&self.directory.join(path), &quarantine.join(path)))?;
        if !paths.is_empty() {
            tracing::warn!("moved the files of an interrupted pull to {}", quarantine.display());
        }
        Ok(())
    }

    /// The marker, unless it is damaged or `HEAD` has left the branch or the commit that the checkout started from.
    fn read_checkout_marker(&self) -> Result<Option<CheckoutMarker>> {
        let marker = match store::read::<CheckoutMarker>(&self.get_private_path(CHECKOUT_MARKER_FILE)) {
            Ok(Some(marker)) => marker,
            Ok(None) | Err(KnowledgeError::Damaged { .. }) => return Ok(None),
            Err(error) => return Err(error),
        };
        let (repository, name) = (self.repository()?, format!("refs/heads/{}", self.identity.branch));
        let is_on_branch = repository.head_name().ok().flatten().is_some_and(|head| head.as_bstr() == name.as_str());
        let is_at_start = find(&repository, &name).is_ok_and(|head| head.map(|head| head.to_string()) == marker.head);
        Ok((is_on_branch && is_at_start).then_some(marker))
    }

    /// The relative paths of the files that an interrupted checkout wrote, as on a full disk. Each was clean before
    /// that checkout, and now holds a prefix of an incoming version.
    pub(super) fn find_partial_files(&self) -> Result<Vec<String>> {
        let Some(marker) = self.read_checkout_marker()? else { return Ok(Vec::new()) };
        let head = marker.head.and_then(|head| ObjectId::from_hex(head.as_bytes()).ok());
        let files = self.find_modified_files(head, &marker.targets)?.into_iter();
        let partial_files = files.filter(|(path, is_prefix)| *is_prefix && !marker.dirty_paths.contains(path));
        Ok(partial_files.map(|(path, _)| path).collect())
    }

    /// The files that a checkout of any of `targets` would write and whose content differs from that in `head`.
    /// Each path maps to whether its content is a prefix of an incoming version.
    fn find_modified_files(
        &self,
        head: Option<ObjectId>,
        targets: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, bool>> {
        let repository = self.repository()?;
        let list_blobs = |commit: ObjectId| -> Result<HashMap<String, ObjectId>> {
            let entries = walk_tree(&repository, get_commit_tree(&repository, commit)?, "")?.into_iter();
            Ok(entries.filter(|entry| entry.mode.is_blob_or_symlink()).map(|entry| (entry.path, entry.id)).collect())
        };
        let head_blobs = head.map(list_blobs).transpose()?.unwrap_or_default();
        let mut modified_files = BTreeMap::new();
        // An earlier target is gone if the remote's history was rewritten and `git gc` has run since.
        let targets = targets.iter().filter_map(|target| ObjectId::from_hex(target.as_bytes()).ok());
        for target in targets.filter(|target| repository.has_object(target)) {
            for (relative_path, id) in list_blobs(target)? {
                let head_id = head_blobs.get(&relative_path).copied();
                if head_id == Some(id) || is_private(&relative_path) || check_path(&relative_path).is_err() {
                    continue;
                }
                let path = self.directory.join(&relative_path);
                let content = match path.symlink_metadata() {
                    Ok(metadata) if metadata.is_file() => fs::read(&path),
                    Ok(metadata) if metadata.is_symlink() => {
                        fs::read_link(&path).map(|link| link.into_os_string().into_encoded_bytes())
                    }
                    _ => continue,
                };
                let content = content.map_err(KnowledgeError::io("read", &path))?;
                if head_id.map(|id| blob(&repository, id)).transpose()?.as_ref() != Some(&content) {
                    *modified_files.entry(relative_path).or_default() |= blob(&repository, id)?.starts_with(&content);
                }
            }
        }
        Ok(modified_files)
    }
}
