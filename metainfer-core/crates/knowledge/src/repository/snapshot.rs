//! One commit of the repository, read from git objects.

use gix::ObjectId;
use gix::objs::tree::EntryMode;

use super::{KnowledgeError, Note, Result, Workspace};

/// The repository at one commit. Paths are from its root, with `/`. Edits in the work tree play no part.
#[derive(Clone, derive_more::Debug)]
#[debug("Snapshot({id:?})")]
pub struct Snapshot {
    repository: gix::ThreadSafeRepository,
    /// Repairs the objects that cannot be read.
    workspace: Workspace,
    pub(super) commit: ObjectId,
    pub(super) tree: ObjectId,
    id: String,
}

pub(super) struct Entry {
    pub path: String,
    pub mode: EntryMode,
    pub id: ObjectId,
}

impl Snapshot {
    pub(super) fn new(workspace: &Workspace, repository: gix::Repository, commit: ObjectId) -> Result<Self> {
        let tree = get_commit_tree(&repository, commit)?;
        let (repository, workspace) = (repository.into_sync(), workspace.clone());
        Ok(Self { repository, workspace, commit, tree, id: commit.to_string() })
    }

    /// The commit's hash.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// A file's bytes, or `None` if there is no such file. A link is not a file.
    pub fn read(&self, path: &str) -> Result<Option<Vec<u8>>> {
        let file = self.find_entry(path)?.filter(|entry| entry.mode.is_blob());
        file.map(|file| self.read_blob(file.id)).transpose()
    }

    pub(super) fn find_tree(&self, directory: &str) -> Result<Option<ObjectId>> {
        Ok(self.find_entry(directory)?.filter(|entry| entry.mode.is_tree()).map(|entry| entry.id))
    }

    fn find_entry(&self, path: &str) -> Result<Option<Entry>> {
        self.read_objects(|repository| lookup(repository, self.tree, path))
    }

    pub(super) fn read_blob(&self, id: ObjectId) -> Result<Vec<u8>> {
        self.read_objects(|repository| blob(repository, id))
    }

    /// Runs `read`, and runs it again after a repair if it fails on a damaged object.
    pub(super) fn read_objects<T>(&self, read: impl Fn(&gix::Repository) -> Result<T>) -> Result<T> {
        // The first handle may have a damaged pack mapped.
        read(&self.repository()).or_else(|_| self.workspace.retry_after_repair(|| read(&self.workspace.repository()?)))
    }

    /// A file's UTF-8 text, without a byte-order mark.
    pub fn read_text(&self, path: &str) -> Result<Option<String>> {
        self.read(path)?.map(|bytes| text(path, bytes)).transpose()
    }

    /// The full path of every file under `directory`, at any depth, sorted. `""` is the root. A missing directory has none.
    pub fn list(&self, directory: &str) -> Result<Vec<String>> {
        Ok(self.walk(directory)?.into_iter().filter(|entry| entry.mode.is_blob()).map(|entry| entry.path).collect())
    }

    /// The names of the directories directly in `directory`.
    #[doc(hidden)]
    pub fn list_directories(&self, directory: &str) -> Result<Vec<String>> {
        let Some(tree) = self.find_tree(directory)? else { return Ok(Vec::new()) };
        let children = self.read_objects(|repository| children(repository, tree, ""))?.into_iter();
        Ok(children.filter(|entry| entry.mode.is_tree()).map(|entry| entry.path).collect())
    }

    /// Every Markdown file under `directory`. One that cannot be read is left out, with a warning.
    pub fn notes(&self, directory: &str) -> Result<Vec<Note>> {
        let mut notes = Vec::new();
        for file in self.walk(directory)?.iter().filter(|entry| entry.mode.is_blob() && entry.path.ends_with(".md")) {
            match text(&file.path, self.read_blob(file.id)?).and_then(|text| Note::parse(&file.path, &text)) {
                Ok(note) => notes.push(note),
                Err(error) => tracing::warn!("{error}"),
            }
        }
        Ok(notes)
    }

    /// Every file's path and hash, for a reader that keeps what has not changed.
    #[doc(hidden)]
    pub fn list_file_hashes(&self) -> Result<Vec<(String, ObjectId)>> {
        Ok(self.walk("")?.into_iter().filter(|entry| entry.mode.is_blob()).map(|file| (file.path, file.id)).collect())
    }

    /// The text of one of [`list_file_hashes`](Self::list_file_hashes). A file of over `max_mib` is refused unread.
    #[doc(hidden)]
    pub fn read_text_with_limit(&self, path: &str, hash: ObjectId, max_mib: u64) -> Result<String> {
        let header = self.read_objects(|repository| repository.find_header(hash).map_err(KnowledgeError::objects))?;
        if header.size() > max_mib << 20 {
            return Err(KnowledgeError::Invalid(format!("{path} is larger than {max_mib} MiB")));
        }
        text(path, self.read_blob(hash)?)
    }

    /// Everything under `directory` but directories, sorted by path.
    pub(super) fn walk(&self, directory: &str) -> Result<Vec<Entry>> {
        self.read_objects(|repository| walk_tree(repository, self.tree, directory))
    }

    pub(super) fn repository(&self) -> gix::Repository {
        self.repository.to_thread_local()
    }
}

pub(super) fn walk_tree(repository: &gix::Repository, root: ObjectId, directory: &str) -> Result<Vec<Entry>> {
    let mut pending = Vec::from_iter(lookup(repository, root, directory)?.filter(|entry| entry.mode.is_tree()));
    let mut found = Vec::new();
    while let Some(tree) = pending.pop() {
        for entry in children(repository, tree.id, &tree.path)? {
            if entry.mode.is_tree() { pending.push(entry) } else { found.push(entry) }
        }
    }
    found.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(found)
}

pub(super) fn get_commit_tree(repository: &gix::Repository, commit: ObjectId) -> Result<ObjectId> {
    let commit = repository.find_commit(commit).map_err(KnowledgeError::objects)?;
    Ok(commit.tree_id().map_err(KnowledgeError::objects)?.detach())
}

pub(super) fn lookup(repository: &gix::Repository, root: ObjectId, path: &str) -> Result<Option<Entry>> {
    let path = path.trim_matches('/');
    if path.is_empty() {
        return Ok(Some(Entry { path: String::new(), mode: gix::objs::tree::EntryKind::Tree.into(), id: root }));
    }
    let root = repository.find_tree(root).map_err(KnowledgeError::objects)?;
    let entry = root.lookup_entry(path.split('/').map(str::as_bytes)).map_err(KnowledgeError::objects)?;
    Ok(entry.map(|entry| Entry { path: path.into(), mode: entry.mode(), id: entry.object_id() }))
}

fn children(repository: &gix::Repository, tree: ObjectId, path: &str) -> Result<Vec<Entry>> {
    let tree = repository.find_tree(tree).map_err(KnowledgeError::objects)?;
    let slash = if path.is_empty() { "" } else { "/" };
    let entries = tree.decode().map_err(KnowledgeError::objects)?.entries.into_iter();
    Ok(entries
        .map(|entry| Entry { path: format!("{path}{slash}{}", entry.filename), mode: entry.mode, id: entry.oid.into() })
        .collect())
}

pub(super) fn blob(repository: &gix::Repository, id: ObjectId) -> Result<Vec<u8>> {
    Ok(repository.find_blob(id).map_err(KnowledgeError::objects)?.take_data())
}

pub(super) fn text(path: &str, bytes: Vec<u8>) -> Result<String> {
    let text = metainfer_util::text::decode(&bytes).map(str::to_owned);
    text.map_err(|reason| KnowledgeError::Invalid(format!("{path}, {reason}")))
}
