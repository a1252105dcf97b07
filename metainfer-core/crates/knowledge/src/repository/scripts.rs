//! The team's own checks. Pulling them runs nothing: they leave git only at a hash that this machine's owner approved.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::layout::SCRIPTS;
use super::names::check_path;
use super::{KnowledgeError, Result, Snapshot, Workspace, store};

const APPROVAL_FILE: &str = "approved-scripts.json";

#[derive(Serialize, Deserialize)]
struct Approval {
    hash: String,
}

/// `scripts/` as the workspace's [`snapshot`](Workspace::snapshot) has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Scripts {
    /// git's hash of the directory. It covers every name, mode and byte.
    pub hash: String,
    /// Whether this machine's owner has approved that hash.
    pub approved: bool,
    /// The files, from the repository's root.
    pub files: Vec<String>,
}

impl Workspace {
    /// The team's scripts, or `None` if the repository has none.
    pub fn scripts(&self) -> Result<Option<Scripts>> {
        self.find_scripts(&self.snapshot()?)
    }

    fn find_scripts(&self, snapshot: &Snapshot) -> Result<Option<Scripts>> {
        let Some(hash) = snapshot.find_tree(SCRIPTS)?.map(|tree| tree.to_string()) else { return Ok(None) };
        let approval = store::read::<Approval>(&self.get_private_path(APPROVAL_FILE))?;
        let approved = approval.is_some_and(|approval| approval.hash == hash);
        Ok(Some(Scripts { approved, files: snapshot.list(SCRIPTS)?, hash }))
    }

    /// Records that this machine's owner has read the scripts. `hash` is the one that they were shown, so that a pull
    /// in between cannot get other code approved. It replaces any earlier approval.
    pub fn approve_scripts(&self, hash: &str) -> Result<()> {
        let reason = match self.scripts()?.map(|scripts| scripts.hash) {
            Some(current) if current == hash => {
                return store::write(&self.get_private_path(APPROVAL_FILE), &Approval { hash: current });
            }
            Some(current) => format!("scripts/ is at {current}, not {hash}; read it again"),
            None => "the knowledge repository has no scripts/ to approve".into(),
        };
        Err(KnowledgeError::Invalid(reason))
    }

    /// For refusing before a round's work, and not after it.
    #[doc(hidden)]
    pub fn check_scripts_approved(&self) -> Result<()> {
        check_approved(self.scripts()?)
    }

    /// Writes the approved scripts to `directory/scripts/`, which must not hold them yet, and returns their paths in order.
    /// Run these and never the work tree's, which an agent can edit.
    ///
    /// With no scripts the list is empty. With unapproved ones it fails with [`KnowledgeError::ScriptsNotApproved`].
    pub fn export_scripts(&self, directory: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
        let snapshot = self.snapshot()?;
        check_approved(self.find_scripts(&snapshot)?)?;
        let mut written = Vec::new();
        for script in snapshot.walk(SCRIPTS)? {
            let to_error = |reason: &str| KnowledgeError::Invalid(format!("cannot run {:?}: {reason}", script.path));
            check_path(&script.path).map_err(|reason| to_error(&reason))?;
            if !script.mode.is_blob() {
                return Err(to_error("it is a link or a submodule, whose content the hash does not cover"));
            }
            let (path, bytes) = (directory.as_ref().join(&script.path), snapshot.read_blob(script.id)?);
            store::create(&path, &bytes, script.mode.is_executable())?;
            written.push(path);
        }
        Ok(written)
    }
}

fn check_approved(scripts: Option<Scripts>) -> Result<()> {
    let unapproved = scripts.filter(|scripts| !scripts.approved);
    unapproved.map_or(Ok(()), |scripts| Err(KnowledgeError::ScriptsNotApproved { hash: scripts.hash }))
}
