//! A note: Markdown, with its origin in front matter. Each is a file of its own, since two appends to one conflict.

use std::collections::{BTreeMap, HashMap};

use serde::Serialize;
use serde_json::Value;

use super::layout::{self, EXPERIENCE, FLEET, ISSUES, MODELS, PLANS};
use super::{KnowledgeError, Result, to_safe_name};

const FORMAT: u64 = 1;

/// Where a machine's note comes from.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The machine's id.
    pub machine: String,
    /// The round, such as `evo-002`.
    pub round: String,
    /// What the machine computes on. Empty if unknown.
    pub hardware: String,
    /// What backs the note, in a line. Empty if nothing does.
    pub evidence: String,
}

impl Origin {
    /// An origin with no hardware or evidence yet.
    pub fn new(machine: impl Into<String>, round: impl Into<String>) -> Self {
        Self { machine: machine.into(), round: round.into(), ..Self::default() }
    }

    fn get_file_stem(&self) -> String {
        format!("{}+{}", to_safe_name(&self.machine), to_safe_name(&self.round))
    }
}

/// How much an issue matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Severity {
    /// Work goes on.
    Minor,
    /// A round failed.
    Major,
    /// Answers are wrong, or nothing works.
    Critical,
}

impl Severity {
    /// In any case, since people and agents write it.
    #[doc(hidden)]
    pub fn parse(name: &str) -> Option<Self> {
        let is_named = |severity: &Self| name.eq_ignore_ascii_case(&severity.to_string());
        [Self::Minor, Self::Major, Self::Critical].into_iter().find(is_named)
    }
}

/// A note to publish, or one that was read. The constructors give a safe path for any names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Note {
    /// From the repository's root.
    pub path: String,
    /// The opening heading, or else the file's name.
    pub title: String,
    /// `machine`, `round`, `hardware`, `evidence`, an issue's `root_cause` and `severity`, and any others.
    /// A plain note has none.
    pub front_matter: BTreeMap<String, String>,
    /// The text below the title.
    pub body: String,
}

impl Note {
    /// A failure, under `08_issues/`. Issues with the same `root_cause` are shown as one.
    pub fn issue(origin: &Origin, title: &str, root_cause: &str, severity: Severity, body: &str) -> Self {
        let path = format!("{ISSUES}/{}+{}.md", origin.get_file_stem(), to_safe_name(title));
        Self::new(path, origin, title, body).with("root_cause", root_cause).with("severity", severity.to_string())
    }

    /// What is known of a model but not yet verified, under `02_model_specifics/<model_type>/drafts/`.
    pub fn draft(origin: &Origin, model_type: &str, title: &str, body: &str) -> Self {
        Self::under(&format!("{MODELS}/{}/drafts", to_safe_name(model_type)), origin, title, body)
    }

    /// A round's summary, under `fleet/<machine>/`.
    pub fn summary(origin: &Origin, title: &str, body: &str) -> Self {
        let path = format!("{FLEET}/{}/{}.md", to_safe_name(&origin.machine), to_safe_name(&origin.round));
        Self::new(path, origin, title, body)
    }

    /// What tuning found, under `06_experience/`.
    pub fn experience(origin: &Origin, title: &str, body: &str) -> Self {
        Self::under(EXPERIENCE, origin, title, body)
    }

    /// What to keep or try next, under `07_improvementPlan/`.
    pub fn plan(origin: &Origin, title: &str, body: &str) -> Self {
        Self::under(PLANS, origin, title, body)
    }

    /// The round's note in `directory`.
    #[doc(hidden)]
    pub fn under(directory: &str, origin: &Origin, title: &str, body: &str) -> Self {
        Self::new(format!("{directory}/{}.md", origin.get_file_stem()), origin, title, body)
    }

    fn new(path: String, origin: &Origin, title: &str, body: &str) -> Self {
        let Origin { machine, round, hardware, evidence } = origin;
        let fields = [("machine", machine), ("round", round), ("hardware", hardware), ("evidence", evidence)];
        let known = fields.into_iter().filter(|(_, value)| !value.is_empty());
        let front_matter = known.map(|(key, value)| (key.into(), value.clone())).collect();
        Self { path, title: collapse_whitespace(title), front_matter, body: trim_blank_lines(body).into() }
    }

    /// Sets a field of the front matter. The key `format` is reserved, and is not written.
    #[must_use]
    pub fn with(mut self, key: &str, value: impl Into<String>) -> Self {
        self.front_matter.insert(key.into(), value.into());
        self
    }

    /// A field of the front matter.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.front_matter.get(key).map(String::as_str)
    }

    /// The path of a file that goes with the note: its own, with another extension, such as `toml`.
    #[doc(hidden)]
    pub fn get_sibling_path(&self, suffix: &str) -> String {
        format!("{}.{suffix}", self.path.strip_suffix(".md").unwrap_or(&self.path))
    }

    /// Whether it lies under `08_issues/`, and is not that directory's README.
    #[doc(hidden)]
    pub fn is_issue(&self) -> bool {
        layout::is_under(&self.path, ISSUES) && !self.path.ends_with("/README.md")
    }

    /// The file's text. Values are quoted, so none can end the front matter or add a field.
    pub fn to_markdown(&self) -> String {
        let fields = self.front_matter.iter().filter(|(key, _)| *key != "format");
        let line =
            |(key, value): (&String, &String)| format!("{}: {}\n", to_safe_name(key), Value::from(value.as_str()));
        let fields: String = fields.map(line).collect();
        format!("---\nformat: {FORMAT}\n{fields}---\n\n# {}\n\n{}\n", collapse_whitespace(&self.title), self.body)
    }

    /// Reads a note, with or without front matter. Only one in a later format is refused.
    pub fn parse(path: &str, text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let (mut front_matter, rest) = split_front_matter(&text).unwrap_or((BTreeMap::new(), &text));
        let format = front_matter.remove("format").and_then(|text| text.parse().ok());
        if let Some(format) = format.filter(|format| FORMAT < *format) {
            return Err(KnowledgeError::NewerFormat { path: path.into(), format });
        }
        let rest = trim_blank_lines(rest);
        let (first, below) = rest.split_once('\n').unwrap_or((rest, ""));
        let (title, body) = match first.trim_start_matches('#').strip_prefix(' ') {
            Some(heading) if first.starts_with('#') => (heading.trim(), trim_blank_lines(below)),
            _ => (path.rsplit('/').next().unwrap_or(path).trim_end_matches(".md"), rest),
        };
        Ok(Self { path: path.into(), title: title.into(), front_matter, body: body.into() })
    }

    /// Whether every word of `query` is in the path, title, front matter or body, in any case.
    pub fn matches(&self, query: &str) -> bool {
        let parts = [&self.path, &self.title, &self.body].into_iter().chain(self.front_matter.values());
        let parts: Vec<_> = parts.map(|part| part.to_lowercase()).collect();
        query.to_lowercase().split_whitespace().all(|word| parts.iter().any(|part| part.contains(word)))
    }
}

/// One root cause, and every report of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Issue {
    /// As the first report puts it. For a plain note, its title.
    pub root_cause: String,
    /// The worst that a report states.
    pub severity: Option<Severity>,
    /// The reports.
    pub notes: Vec<Note>,
}

impl Issue {
    /// Groups the issues among `notes` by root cause, case and spacing aside. The most severe come first.
    pub fn group(notes: impl IntoIterator<Item = Note>) -> Vec<Self> {
        let (mut issues, mut index_by_cause) = (Vec::<Self>::new(), HashMap::new());
        for note in notes.into_iter().filter(Note::is_issue) {
            let cause = note.get("root_cause").map(collapse_whitespace).filter(|cause| !cause.is_empty());
            let next = issues.len();
            let index =
                cause.as_ref().map_or(next, |cause| *index_by_cause.entry(cause.to_lowercase()).or_insert(next));
            if index == next {
                let root_cause = cause.unwrap_or_else(|| note.title.clone());
                issues.push(Self { root_cause, severity: None, notes: Vec::new() });
            }
            issues[index].severity = issues[index].severity.max(note.get("severity").and_then(Severity::parse));
            issues[index].notes.push(note);
        }
        issues.sort_by_key(|issue| std::cmp::Reverse(issue.severity));
        issues
    }
}

/// Reads YAML's `key: value` lines. Indented lines and list items join the value above them, as text.
/// `None` if the text opens with anything else, such as a horizontal rule and prose.
fn split_front_matter(text: &str) -> Option<(BTreeMap<String, String>, &str)> {
    let mut rest = text.strip_prefix("---")?.trim_start_matches(' ').strip_prefix('\n')?;
    let mut fields: Vec<(&str, String)> = Vec::new();
    while !rest.is_empty() {
        let line;
        (line, rest) = rest.split_once('\n').unwrap_or((rest, ""));
        if line.trim_end() == "---" {
            let fields = fields.into_iter().map(|(key, value)| (key.into(), unquote_value(value.trim())));
            return Some((fields.collect(), rest)).filter(|(fields, _): &(BTreeMap<_, _>, _)| !fields.is_empty());
        } else if line.starts_with([' ', '\t', '-']) && !line.trim().is_empty() {
            fields.last_mut()?.1 += &format!("\n{}", line.trim());
        } else if !line.trim().is_empty() && !line.starts_with('#') {
            let (key, value) = line.split_once(':')?;
            let opens_a_block = matches!(value.trim(), "|" | "|-" | ">" | ">-");
            fields.push((key.trim(), if opens_a_block { String::new() } else { value.into() }));
        }
    }
    None
}

fn unquote_value(value: &str) -> String {
    match value.strip_prefix('\'').and_then(|rest| rest.strip_suffix('\'')) {
        Some(inner) => inner.replace("''", "'"),
        None => serde_json::from_str(value).unwrap_or_else(|_| value.into()),
    }
}

#[doc(hidden)]
pub fn collapse_whitespace(text: &str) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control());
    words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

fn trim_blank_lines(text: &str) -> &str {
    text.trim_start_matches('\n').trim_end()
}
