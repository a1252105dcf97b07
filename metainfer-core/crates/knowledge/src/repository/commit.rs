//! Building commits from changes, with no index and no work tree. The write rules are enforced here.

use gix::ObjectId;
use gix::objs::tree::{Editor, EntryKind};

use super::change::{Change, NewFile, PushMode, Writer};
use super::snapshot::{Snapshot, lookup};
use super::{KnowledgeError, Result, compute_short_hash, to_safe_name};

/// A linear series of unpushed commits.
pub(super) struct CommitChain {
    pub repository: gix::Repository,
    pub tip: ObjectId,
    tree: ObjectId,
}

impl CommitChain {
    pub fn on(base: &Snapshot) -> Self {
        Self { repository: base.repository(), tip: base.commit, tree: base.tree }
    }

    /// Adds a commit, unless all of the change is there already. After an error the chain is as it was.
    pub fn add(&mut self, machine: &str, writer: Writer, change: &Change, mode: PushMode, time: i64) -> Result<()> {
        change.check(writer, machine, mode)?;
        let mut files = Vec::new();
        for file in &change.files {
            let blob = self.repository.write_blob(&file.text).map_err(KnowledgeError::objects)?.detach();
            files.extend(self.choose_path(file, blob, mode)?.map(|path| (path, EntryKind::Blob, blob)));
        }
        if !files.is_empty() {
            let tree = write_tree(&self.repository, self.tree, &files)?;
            self.tip = write_commit(&self.repository, tree, Some(self.tip), machine, &change.message, time)?;
            self.tree = tree;
        }
        Ok(())
    }

    /// Where a file goes, or `None` if it need not be written.
    fn choose_path(&self, file: &NewFile, blob: ObjectId, mode: PushMode) -> Result<Option<String>> {
        let forbidden = |rule: String| Err(KnowledgeError::Forbidden { path: file.path.clone(), rule });
        for (end, _) in file.path.match_indices('/') {
            if lookup(&self.repository, self.tree, &file.path[..end])?.is_some_and(|entry| !entry.mode.is_tree()) {
                return forbidden(format!("{} is not a directory", &file.path[..end]));
            }
        }
        let fallback_path = (mode == PushMode::Queue).then(|| get_fallback_path(file));
        for path in [Some(file.path.clone()), fallback_path].into_iter().flatten() {
            match lookup(&self.repository, self.tree, &path)? {
                None => return Ok(Some(path)),
                Some(present) if present.id == blob || file.unless_present => return Ok(None),
                Some(_) => {}
            }
        }
        forbidden("it holds other text, and a published file never changes".into())
    }
}

/// The path used if `file.path` holds other text. It depends only on the text, so publishing again is idempotent.
fn get_fallback_path(file: &NewFile) -> String {
    let name = file.path.rfind('/').map_or(0, |slash| slash + 1);
    let dot = file.path[name..].rfind('.').filter(|dot| *dot > 0).map_or(file.path.len(), |dot| name + dot);
    format!("{}+{}{}", &file.path[..dot], compute_short_hash(&file.text), &file.path[dot..])
}

pub(super) fn write_tree(
    repository: &gix::Repository,
    base: ObjectId,
    files: &[(String, EntryKind, ObjectId)],
) -> Result<ObjectId> {
    // The bare editor, since the other looks up every neighbour of a new file: thousands, in a directory of notes.
    let mut editor: Editor<'_> = repository.edit_tree(base).map_err(KnowledgeError::objects)?.detach();
    for (path, kind, blob) in files {
        editor.upsert(path.split('/'), *kind, *blob).map_err(KnowledgeError::objects)?;
    }
    editor.write(|tree| repository.write_object(tree).map(gix::Id::detach)).map_err(KnowledgeError::objects)
}

pub(super) fn write_commit(
    repository: &gix::Repository,
    tree: ObjectId,
    parent: Option<ObjectId>,
    machine: &str,
    message: &str,
    time: i64,
) -> Result<ObjectId> {
    let signature = |time| gix::actor::Signature {
        name: to_safe_name(machine).into(),
        email: "machine@metainfer.invalid".into(),
        time: gix::date::Time::new(time, 0),
    };
    let commit = gix::objs::Commit {
        tree,
        parents: parent.into_iter().collect(),
        author: signature(time),
        committer: signature(now()),
        encoding: None,
        message: format!("{}\n", message.replace(|c: char| c.is_control() && c != '\n', " ").trim()).into(),
        extra_headers: Vec::new(),
    };
    Ok(repository.write_object(commit).map_err(KnowledgeError::objects)?.detach())
}

pub(super) fn now() -> i64 {
    chrono::Utc::now().timestamp()
}
