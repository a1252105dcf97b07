//! Note search, and retrieval of one note with its related notes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use metainfer_knowledge::layout::FLEET;
use metainfer_knowledge::{Issue, Note};
use metainfer_server::api_error::ApiError;
use serde_json::{Value, json};

use super::index::{Content, Index};
use super::{markdown, truncate};

const NOTEBOOKS_PREFIX: &str = "notebooks-cn/";
const MAX_RELATED: usize = 100;
const MAX_FIELDS: usize = 100;
const EXCERPT_CHARS: usize = 110;
const EXCERPT_PREFIX_CHARS: usize = 24;

/// The first `limit` notes that contain every word: newest first, then undated notes, then round summaries. Issues with
/// the same root cause form one entry.
pub(super) fn search(index: &Index, query: &str, directory_filter: &str, limit: usize) -> Value {
    let times: HashMap<_, _> =
        index.rounds().map(|round| ((round.machine.as_str(), round.name.as_str()), round.time)).collect();
    let time = |note: &Note| get_origin(note).and_then(|origin| times.get(&origin).copied());
    let mut matches: Vec<_> = index.notes().filter(|note| query.trim().is_empty() || note.matches(query)).collect();
    matches.sort_by_cached_key(|note| (get_directory(note) == FLEET, Reverse(time(note))));

    let issues = Issue::group(matches.iter().copied().filter(|note| note.is_issue()).cloned());
    let by_first: HashMap<_, _> = issues.iter().map(|issue| (&issue.notes[0].path, issue)).collect();
    matches.retain(|note| !note.is_issue() || by_first.contains_key(&note.path));

    let mut directories: BTreeMap<_, usize> = index.notes().map(|note| (get_directory(note), 0)).collect();
    matches.iter().for_each(|note| *directories.entry(get_directory(note)).or_default() += 1);
    matches.retain(|note| directory_filter.is_empty() || get_directory(note) == directory_filter);

    let entry = |note: &&Note| {
        let issue = by_first.get(&note.path);
        json!({
            "path": note.path,
            "title": truncate(issue.map_or(&note.title, |issue| &issue.root_cause)),
            "directory": get_directory(note),
            "machine": note.get("machine").map(truncate),
            "time": time(note),
            "severity": issue.and_then(|issue| issue.severity),
            "reports": issue.map_or(1, |issue| issue.notes.len()),
            "excerpt": find_excerpt(&note.body, query),
        })
    };
    let entries: Vec<_> = matches.iter().take(limit).map(entry).collect();
    json!({"total": matches.len(), "directories": Vec::from_iter(directories), "entries": entries})
}

/// A note, or a text file that notes may link to, such as a recipe.
pub(super) fn get_note(index: &Index, path: &str) -> Result<Value, ApiError> {
    let unreadable = |reason: String| ApiError::new(422, "unreadable", reason);
    let missing = || ApiError::new(404, "not_found", format!("there is no note {}", truncate(path)));
    let note = match index.get(path) {
        Some(Content::Note(note, _)) => note,
        Some(Content::Unreadable(reason)) => return Err(unreadable(truncate(reason))),
        Some(_) if path.starts_with(NOTEBOOKS_PREFIX) => {
            let text = index.read_text(path).ok_or_else(missing)?.map_err(|error| unreadable(error.to_string()))?;
            let (title, body) = (path.rsplit('/').next(), markdown::verbatim(text));
            return Ok(json!({"path": path, "title": title, "fields": [], "body": body, "related": []}));
        }
        _ => return Err(missing()),
    };
    let fields = note.front_matter.iter().filter(|(_, value)| !value.is_empty()).take(MAX_FIELDS);
    Ok(json!({
        "path": path,
        "title": truncate(&note.title),
        "fields": fields.map(|(key, value)| [truncate(key), truncate(value)]).collect::<Vec<_>>(),
        "body": markdown::tokenize(&note.body, path),
        "related": find_related(index, note),
    }))
}

/// The notes of the same round, and other reports of the same root cause.
fn find_related(index: &Index, note: &Note) -> Vec<Value> {
    let issues = Issue::group(index.notes().filter(|other| note.is_issue() && other.is_issue()).cloned());
    let reports = issues.iter().map(|issue| &issue.notes).find(|reports| reports.contains(note));
    let same_round = index.notes().filter(|other| get_origin(other).is_some() && get_origin(other) == get_origin(note));
    let same_cause = reports
        .into_iter()
        .flatten()
        .filter(|other| get_origin(note).is_none() || get_origin(other) != get_origin(note));
    let others = same_round.chain(same_cause).filter(|other| other.path != note.path).take(MAX_RELATED);
    let link = |other: &Note| {
        let origin = get_origin(other).map(|(machine, round)| truncate(&format!("{machine} {round}")));
        json!({"path": other.path, "title": truncate(&other.title), "origin": origin})
    };
    others.map(link).collect()
}

fn get_origin(note: &Note) -> Option<(&str, &str)> {
    note.get("machine").zip(note.get("round"))
}

/// Such as `08_issues` or `fleet`. A top-level note has `.`.
fn get_directory(note: &Note) -> &str {
    note.path
        .strip_prefix(NOTEBOOKS_PREFIX)
        .unwrap_or(&note.path)
        .split_once('/')
        .map_or(".", |(directory, _)| directory)
}

/// The first line that contains a word of `query`, starting shortly before that word.
fn find_excerpt(body: &str, query: &str) -> String {
    let query = query.to_lowercase();
    let excerpt_line = |line: &str| {
        let lower = line.to_lowercase();
        let offset = query.split_whitespace().find_map(|word| lower.find(word))?;
        let skipped = lower[..offset].chars().count().saturating_sub(EXCERPT_PREFIX_CHARS);
        let text: String = line.chars().skip(skipped).take(EXCERPT_CHARS).collect();
        Some(if skipped > 0 { format!("…{text}") } else { text })
    };
    body.lines().find_map(excerpt_line).unwrap_or_default()
}
