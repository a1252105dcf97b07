//! The verified recipes in the repository, which are all that serving uses.

use std::collections::HashSet;

use gix::ObjectId;

use super::layout::{MODELS, split_model_path};
use super::snapshot::{self, get_commit_tree, lookup};
use super::{KnowledgeError, Result, Workspace};

impl Workspace {
    /// The path and TOML text of every verified recipe in the [`snapshot`](Self::snapshot), newest first.
    /// Drafts are not among them, nor is the recipe of a revoked victory.
    pub(crate) fn verified_recipes(&self) -> Result<Vec<(String, String)>> {
        let snapshot = self.snapshot()?;
        let files = snapshot.walk(MODELS)?;
        let paths: HashSet<_> = files.iter().map(|file| file.path.as_str()).collect();
        let history = snapshot.read_objects(|repository| list_history(repository, snapshot.commit))?;
        let mut dated = Vec::new();
        for file in files.iter().filter(|file| file.mode.is_blob()) {
            let Some((model_type, directory, name)) = split_model_path(&file.path) else { continue };
            let Some(name) = name.strip_suffix(".toml").filter(|_| directory == "recipes") else { continue };
            if paths.contains(format!("{MODELS}/{model_type}/victories/{name}.revoked.json").as_str()) {
                continue;
            }
            // Files are only added, so the commits that have one come first, and their number is its age.
            let contains_file = |commit: &ObjectId| {
                let entry = snapshot
                    .read_objects(|repository| lookup(repository, get_commit_tree(repository, *commit)?, &file.path));
                matches!(entry, Ok(Some(_)))
            };
            match snapshot::text(&file.path, snapshot.read_blob(file.id)?) {
                Ok(text) => dated.push((history.partition_point(contains_file), file.path.clone(), text)),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        dated.sort();
        Ok(dated.into_iter().map(|(_, path, text)| (path, text)).collect())
    }
}

/// First parents, newest first. Machines' clocks play no part.
pub(super) fn list_history(repository: &gix::Repository, tip: ObjectId) -> Result<Vec<ObjectId>> {
    let walk = repository.rev_walk([tip]).first_parent_only().all().map_err(KnowledgeError::objects)?;
    walk.map(|commit| Ok(commit.map_err(KnowledgeError::objects)?.id)).collect()
}
