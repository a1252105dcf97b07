//! An in-memory index of one commit's notes, rounds and victories. Files are parsed independently, so an invalid file
//! affects no other, and are parsed again only when their hash changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use gix::ObjectId;
use metainfer_knowledge::race::{Revocation, Victory};
use metainfer_knowledge::{KnowledgeError, Note, Snapshot, race};

use super::round::Round;

const MAX_FILE_MIB: u64 = 1;
pub(super) const VICTORY_SUFFIX: &str = ".json";
pub(super) const REVOCATION_SUFFIX: &str = ".revoked.json";

pub(super) enum Content {
    /// A round's summary is a note too.
    Note(Note, Option<Box<Round>>),
    Victory(Box<Victory>),
    Revocation(Revocation),
    /// The error message, prefixed with the file's path.
    Unreadable(String),
    /// Read on demand.
    Other,
}

pub(super) struct Index {
    pub snapshot: Snapshot,
    files: BTreeMap<String, (ObjectId, Arc<Content>)>,
}

impl Index {
    pub fn read(snapshot: Snapshot, previous: Option<&Self>) -> Result<Self, KnowledgeError> {
        let mut files = BTreeMap::new();
        for (path, hash) in snapshot.list_file_hashes()? {
            let content = match previous.and_then(|previous| previous.files.get(&path)) {
                // A read may have failed transiently, such as during a repack.
                Some((previous_hash, content))
                    if *previous_hash == hash && !matches!(**content, Content::Unreadable(_)) =>
                {
                    content.clone()
                }
                _ => Arc::new(parse_file(&snapshot, &path, hash).unwrap_or_else(|reason| {
                    Content::Unreadable(if reason.starts_with(&path) { reason } else { format!("{path}: {reason}") })
                })),
            };
            files.insert(path, (hash, content));
        }
        Ok(Self { snapshot, files })
    }

    /// Sorted by path.
    pub fn files(&self) -> impl Iterator<Item = (&str, &Content)> {
        self.files.iter().map(|(path, (_, content))| (path.as_str(), &**content))
    }

    pub fn get(&self, path: &str) -> Option<&Content> {
        self.files.get(path).map(|(_, content)| &**content)
    }

    pub fn read_text(&self, path: &str) -> Option<Result<String, KnowledgeError>> {
        self.files.get(path).map(|(hash, _)| self.snapshot.read_text_with_limit(path, *hash, MAX_FILE_MIB))
    }

    pub fn notes(&self) -> impl Iterator<Item = &Note> {
        self.files().filter_map(|(_, content)| if let Content::Note(note, _) = content { Some(note) } else { None })
    }

    pub fn rounds(&self) -> impl Iterator<Item = &Round> {
        self.files().filter_map(|(_, file)| if let Content::Note(_, round) = file { round.as_deref() } else { None })
    }

    pub fn problems(&self) -> impl Iterator<Item = &str> {
        self.files().filter_map(|(_, file)| if let Content::Unreadable(error) = file { Some(&**error) } else { None })
    }
}

fn parse_file(snapshot: &Snapshot, path: &str, hash: ObjectId) -> Result<Content, String> {
    let text = || snapshot.read_text_with_limit(path, hash, MAX_FILE_MIB).map_err(|error| error.to_string());
    if path.ends_with(".md") {
        let note = Note::parse(path, &text()?).map_err(|error| error.to_string())?;
        let round = Round::from_note(&note)?.map(Box::new);
        Ok(Content::Note(note, round))
    } else if race::parse_victory_path(path, VICTORY_SUFFIX).is_some() {
        race::decode(text()?.as_bytes(), "restore it, or revoke it").map(Content::Victory)
    } else if race::parse_victory_path(path, REVOCATION_SUFFIX).is_some() {
        race::decode(text()?.as_bytes(), "the victory is revoked regardless").map(Content::Revocation)
    } else {
        Ok(Content::Other)
    }
}
