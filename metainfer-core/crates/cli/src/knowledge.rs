//! `metainfer knowledge`: reads and syncs the notes, and approves the team's scripts.

#[cfg(feature = "learn")]
pub mod export;

use anyhow::{Result, anyhow, bail};
use clap::{Args, Subcommand};
use metainfer_knowledge::{Issue, Note, Snapshot, Workspace, race};
use serde_json::{Value, json};

use crate::examples;
use crate::output::{Output, log, sanitize};
use crate::workspace::WorkspaceArg;

const NOTEBOOKS_DIRECTORY: &str = "notebooks-cn";

#[derive(Args)]
pub struct Knowledge {
    #[command(subcommand)]
    action: KnowledgeCommand,
    #[command(flatten)]
    workspace: WorkspaceArg,
}

#[derive(Subcommand)]
enum KnowledgeCommand {
    /// List the notes as of the last sync. Issues with one root cause are grouped
    #[command(after_help = examples::LIST)]
    List {
        /// List only this directory, such as 08_issues or fleet
        #[arg(value_name = "FOLDER", default_value = NOTEBOOKS_DIRECTORY)]
        directory: String,
    },
    /// Print a note, or any other text in the repository
    #[command(after_help = examples::SHOW)]
    Show {
        /// Its path, or a suffix of it
        path: String,
    },
    /// Find the notes that contain every word, ignoring case
    #[command(after_help = examples::SEARCH)]
    Search {
        /// The search terms
        #[arg(required = true)]
        words: Vec<String>,
    },
    /// Pull, then push queued changes
    #[command(after_help = examples::SYNC)]
    Sync,
    /// Revoke an incorrect victory, which reopens its race and withdraws its recipe
    #[command(after_help = examples::REVOKE)]
    Revoke {
        /// The victory's name, or its target id or model name if only one victory has that
        victory: String,
        /// The reason, which is visible to every machine
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        reason: String,
    },
    /// Export the source of the server that won a model's race, for review
    #[cfg(feature = "learn")]
    #[command(after_help = examples::EXPORT)]
    Export(export::Export),
    /// Show the team's scripts/, or approve them to run on this machine
    #[command(after_help = examples::APPROVE)]
    Approve {
        /// The hash that was printed with the scripts
        hash: Option<String>,
    },
}

impl Knowledge {
    pub fn run(self, output: Output) -> Result<()> {
        let workspace = self.workspace.open()?;
        match self.action {
            KnowledgeCommand::List { directory } => list_notes(&workspace.snapshot()?, &directory, output),
            KnowledgeCommand::Show { path } => print_file(&workspace.snapshot()?, &path, output),
            KnowledgeCommand::Search { words } => search_notes(&workspace.snapshot()?, &words.join(" "), output),
            KnowledgeCommand::Sync => sync_workspace(&workspace, output),
            KnowledgeCommand::Revoke { victory, reason } => {
                let revocation = race::revoke(&workspace, &victory, &reason)?;
                let hint = "Servers that have loaded its recipe keep it until they sync and restart.";
                output.emit(&json!(revocation), format_args!("{} is revoked.\n{hint}", revocation.victory))
            }
            #[cfg(feature = "learn")]
            KnowledgeCommand::Export(export) => export.run(&workspace, output),
            KnowledgeCommand::Approve { hash } => approve_scripts(&workspace, hash.as_deref(), output),
        }
    }
}

fn list_notes(snapshot: &Snapshot, directory: &str, output: Output) -> Result<()> {
    let mut found = snapshot.notes(directory)?;
    if found.is_empty() {
        found = snapshot.notes(&format!("{NOTEBOOKS_DIRECTORY}/{directory}"))?;
    }
    let (issues, notes): (Vec<_>, Vec<_>) = found.into_iter().partition(Note::is_issue);
    let mut lines: Vec<_> = notes.iter().map(|note| format!("{}  {}", note.path, note.title)).collect();
    let mut groups = Vec::new();
    for Issue { root_cause, severity, notes, .. } in Issue::group(issues) {
        let label = severity.map_or("issue".into(), |severity| format!("{severity} issue"));
        let report_count = if notes.len() > 1 { format!(" ({} reports)", notes.len()) } else { String::new() };
        lines.extend(notes.first().map(|first| format!("{}  {label}: {root_cause}{report_count}", first.path)));
        groups.push(json!({"root_cause": root_cause, "severity": severity, "notes": summarize_notes(&notes)}));
    }
    let document = json!({"commit": snapshot.id(), "notes": summarize_notes(&notes), "issues": groups});
    output.emit(
        &document,
        if lines.is_empty() { format!("No notes under {directory}.") } else { sanitize(&lines.join("\n")) },
    )
}

fn summarize_notes(notes: &[Note]) -> Vec<Value> {
    notes
        .iter()
        .map(|note| json!({"path": note.path, "title": note.title, "front_matter": note.front_matter}))
        .collect()
}

fn print_file(snapshot: &Snapshot, name: &str, output: Output) -> Result<()> {
    let (files, suffix) = (snapshot.list("")?, format!("/{name}"));
    let matches: Vec<_> = files.iter().map(String::as_str).filter(|path| path.ends_with(&suffix)).collect();
    let path = match matches[..] {
        _ if files.iter().any(|path| path == name) => name,
        [only] => only,
        [] => bail!("the knowledge repository has no file {name:?}; see `metainfer knowledge list`, or sync first"),
        _ => bail!("{name:?} matches {} files, such as {:?}", matches.len(), &matches[..matches.len().min(4)]),
    };
    let text = snapshot.read_text(path)?.unwrap_or_default().replace("\r\n", "\n");
    let mut document = if path.ends_with(".md") { json!(Note::parse(path, &text)?) } else { json!({"path": path}) };
    document["text"] = text.as_str().into();
    output.emit(&document, sanitize(text.trim_end()))
}

fn search_notes(snapshot: &Snapshot, query: &str, output: Output) -> Result<()> {
    let words: Vec<_> = query.split_whitespace().map(str::to_lowercase).collect();
    let (mut lines, mut matches) = (Vec::new(), Vec::new());
    for note in snapshot.notes("")?.iter().filter(|note| note.matches(query)) {
        let mut text = note.body.lines().chain(note.front_matter.values().flat_map(|value| value.lines()));
        let line = text.find(|line| words.iter().any(|word| line.to_lowercase().contains(word))).map(str::trim);
        lines.push(format!("{}  {}", note.path, note.title));
        lines.extend(line.map(|line| format!("    {line:.160}")));
        matches.push(json!({"path": note.path, "title": note.title, "line": line}));
    }
    let text = if lines.is_empty() { "No note matches.".into() } else { sanitize(&lines.join("\n")) };
    output.emit(&json!({"commit": snapshot.id(), "matches": matches}), text)
}

fn sync_workspace(workspace: &Workspace, output: Output) -> Result<()> {
    let report = workspace.sync().map_err(|error| match workspace.queued() {
        Ok(queued_count @ 1..) => anyhow!("{error} (changes kept for the next sync: {queued_count})"),
        _ => error.into(),
    })?;
    for reason in &report.held {
        log(format_args!("warning: {reason}"));
    }
    if let Some(reason) = &report.work_tree_behind {
        log(format_args!("warning: the new knowledge is in use, but the work tree was left as it is: {reason}"));
    }
    let pulled = if report.pulled { "Pulled new knowledge" } else { "Nothing new to pull" };
    output.emit(
        &json!(report),
        format_args!("{pulled}; changes pushed: {}; now at {:.12}.", report.pushed, report.commit),
    )
}

fn approve_scripts(workspace: &Workspace, hash: Option<&str>, output: Output) -> Result<()> {
    if let Some(hash) = hash {
        workspace.approve_scripts(hash)?;
    }
    let Some(scripts) = workspace.scripts()? else {
        let document = json!({"hash": null, "approved": false, "files": []});
        return output.emit(&document, "The knowledge repository has no scripts/.");
    };
    let (hash, files) = (&scripts.hash, scripts.files.join("\n"));
    let text = match scripts.approved {
        true => format!("{files}\nApproved on this machine at {hash}."),
        false => format!(
            "{files}\nThese would run as you. Read each with `metainfer knowledge show PATH`, then run:\n    \
             metainfer knowledge approve {hash}"
        ),
    };
    output.emit(&json!(scripts), sanitize(&text))
}
