//! The paths of victory records. Files are only ever added, and their names alone show which victories are unrevoked.
//!
//! Under `notebooks-cn/02_model_specifics/<model_type>/`, for a victory called `NAME`:
//!
//! | File | Holds |
//! |---|---|
//! | `victories/NAME.json` | the record: who won, when, and with what evidence |
//! | `victories/NAME.regression.json` | what later winners must still pass |
//! | `recipes/NAME.toml` | the verified recipe |
//! | `victories/NAME.source.json` | or the source of the winning server |
//! | `victories/NAME.revoked.json` | if it is there, the victory and `recipes/NAME.toml` no longer count |

use std::collections::BTreeSet;

use metainfer_util::stored::{self, Unreadable};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{RaceError, Target, Victory};
use crate::{MODELS, Snapshot, compute_short_hash, to_safe_name};

const FORMAT: u64 = 1;

/// The files of one victory.
#[derive(Clone)]
pub(super) struct VictoryPaths {
    directory: String,
    /// The target's id, `-`, and a hash of the machine and the claim.
    pub name: String,
}

/// A victory that was once won.
pub(super) struct Entry {
    pub paths: VictoryPaths,
    pub revoked: bool,
}

impl VictoryPaths {
    pub fn of_claim(target: &Target, machine: &str, claim: &str) -> Self {
        let name = format!("{}-{}", target.id(), compute_short_hash(json!([machine, claim]).to_string()));
        Self { directory: to_safe_name(target.model_type()), name }
    }

    pub fn of_victory(victory: &Victory) -> Self {
        Self { directory: to_safe_name(&victory.model_type), name: victory.name.clone() }
    }

    pub fn target(&self) -> &str {
        self.name.rsplit_once('-').map_or("", |(target, _)| target)
    }

    pub fn record(&self) -> String {
        self.path("victories", "json")
    }

    pub fn regression(&self) -> String {
        self.path("victories", "regression.json")
    }

    pub fn revocation(&self) -> String {
        self.path("victories", "revoked.json")
    }

    pub fn source(&self) -> String {
        self.path("victories", "source.json")
    }

    pub fn recipe(&self) -> String {
        self.path("recipes", "toml")
    }

    fn path(&self, kind: &str, suffix: &str) -> String {
        format!("{MODELS}/{}/{kind}/{}.{suffix}", self.directory, self.name)
    }
}

/// Every victory of one `model_type` or of all, found without reading a file.
pub(super) fn list_entries(snapshot: &Snapshot, model_type: Option<&str>) -> Result<Vec<Entry>, RaceError> {
    let directories = match model_type {
        Some(model_type) => vec![to_safe_name(model_type)],
        None => snapshot.list_directories(MODELS)?,
    };
    let mut entries = Vec::new();
    for directory in directories {
        let victories = format!("{MODELS}/{directory}/victories/");
        let listed = snapshot.list(&victories)?;
        let files: BTreeSet<_> = listed.iter().filter_map(|path| path.strip_prefix(&victories)).collect();
        for name in files.iter().filter_map(|file| file.strip_suffix(".json")).filter(|name| is_victory_name(name)) {
            let revoked = files.contains(format!("{name}.revoked.json").as_str());
            entries.push(Entry { paths: VictoryPaths { directory: directory.clone(), name: name.into() }, revoked });
        }
    }
    Ok(entries)
}

/// The name of the victory, if `path` is its file with this `suffix`, such as `.json`.
pub fn parse_victory_path<'a>(path: &'a str, suffix: &str) -> Option<&'a str> {
    let (_model_type, file) = path.strip_prefix(MODELS)?.strip_prefix('/')?.split_once('/')?;
    file.strip_prefix("victories/")?.strip_suffix(suffix).filter(|name| is_victory_name(name))
}

/// People may keep other files among the victories.
fn is_victory_name(name: &str) -> bool {
    let is_hash = |text: &str| text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    matches!(name.split('-').collect::<Vec<_>>()[..], ["recipe" | "server", target, claim] if is_hash(target) && is_hash(claim))
}

pub(super) fn encode(content: &impl Serialize) -> Result<String, RaceError> {
    stored::encode(content, FORMAT)
        .map_err(|error| RaceError::Invalid(format!("cannot write the claim as JSON: {error}")))
}

/// The error says what is wrong with the file, and ends with `hint` if it is damaged.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], hint: &str) -> Result<T, String> {
    let damaged = |reason: String| format!("it is damaged ({reason}); {hint}");
    match stored::decode::<Value>(bytes, FORMAT) {
        Ok(json) if json["format"] == FORMAT => {
            serde_json::from_value(json).map_err(|reason| damaged(reason.to_string()))
        }
        Ok(_) => Err(format!("it has no valid `format`; {hint}")),
        Err(Unreadable::Damaged(reason)) => Err(damaged(reason)),
        Err(later) => Err(later.to_string()),
    }
}

pub fn read<T: DeserializeOwned>(snapshot: &Snapshot, path: String, hint: &str) -> Result<Option<T>, RaceError> {
    let content = snapshot.read(&path)?.map(|bytes| decode(&bytes, hint));
    content.transpose().map_err(|reason| RaceError::Unreadable { path, why: reason })
}

pub(super) fn format_now() -> String {
    chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true)
}
