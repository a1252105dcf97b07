//! An agent's input files under `iterations/evo-NNN/`. Notes come from the remote's commit. Held-out cases are never
//! written here.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use include_dir::{Dir, include_dir};
use metainfer_knowledge::layout::{ISSUES, MODELS};
use metainfer_knowledge::race::RaceKind;
use metainfer_knowledge::{KnowledgeError, Note, Snapshot, to_safe_name};
use metainfer_model::{Checkpoint, Recipe, read_config};
use serde_json::{Value, json};

use super::AgentRoles;
use super::calls::RECIPE;
use super::self_check::CheckServer;
use crate::agent::Role;
use crate::evolution::{Brief, Result, State, Work};
use crate::gates::Report;
use crate::loops::LoopState;
use crate::loops::files::recreate_directory;

/// Included through a symlink, since `cargo package` omits files outside the crate.
const RECIPE_FORMAT: &str = include_str!("recipes.md");
static EXAMPLE: Dir = include_dir!("$CARGO_MANIFEST_DIR/examples/candidate");

/// The possible entries of `brief/`, with the descriptions for the prompt.
const CONTENTS: [(&str, &str); 12] = [
    ("model.md", "the config, and the tensors with their shapes"),
    ("recipe-format.md", "the format of a recipe"),
    ("contracts", "what the gates require"),
    ("known-recipe.toml", "a recipe that is known already: the newest draft for this model type, or else an example"),
    ("example", "a short server that passes the gates for Llama models"),
    ("draft.md", "the newest draft for this model: what a round that passed has written down"),
    ("last-issue.md", "the newest issue for this model"),
    ("plan.md", "this round's plan"),
    ("practice.json", "prompts as token ids, with the likeliest [id, log-probability] at each greedy step"),
    ("findings.txt", "the errors that the check found"),
    ("candidate", "what this round built"),
    ("report.txt", "the gates' report"),
];

pub(super) struct AgentInputs(PathBuf);

impl AgentRoles<'_> {
    /// Recreated for each stage, so that a restart finds no partial files.
    pub(super) fn prepare_inputs(&self, brief: &Brief) -> Result<AgentInputs> {
        let inputs = AgentInputs(self.job.get_store().get_iteration_directory(brief.round));
        inputs.list_readable_directories().iter().try_for_each(|directory| recreate_directory(directory))?;
        let snapshot = self.job.workspace.snapshot()?;
        inputs.add_notes(&snapshot)?;
        let drafts = format!("{MODELS}/{}/drafts", to_safe_name(brief.target.model_type()));
        for (name, directory) in [("draft.md", &*drafts), ("last-issue.md", ISSUES)] {
            find_latest_note(snapshot.notes(directory)?, brief)
                .map_or(Ok(()), |note| inputs.add(name, &note.to_markdown()))?;
        }

        let mut model = describe_model(&brief.model)?;
        if brief.target.kind() == RaceKind::Recipe {
            let dataset = self.reference.get_dataset(&brief.stop)?;
            model += "\n## Keys of the config class\n\nEach must be under `[config.defaults]` or `harmless`. One that \
                      matters and that the recipe does not follow must be pinned.\n\n| Key | Default | Matters |\n|---|---|---|\n";
            for key in dataset.list_required_keys() {
                let _ =
                    writeln!(model, "| {key} | {} | {} |", dataset.class.default(key), dataset.may_affect_output(key));
            }
            inputs.add("recipe-format.md", RECIPE_FORMAT)?;
            let lists_type =
                |recipe: &&Recipe| recipe.model_types().iter().any(|listed| listed == brief.target.model_type());
            let example = brief.known.iter().find(lists_type).or(brief.known.first());
            example.map_or(Ok(()), |recipe| inputs.add("known-recipe.toml", &recipe.to_toml()))?;
        } else {
            for file in EXAMPLE.files() {
                inputs.add(&format!("example/{}", file.path().display()), file.contents_utf8().unwrap_or_default())?;
            }
        }
        inputs.add("model.md", &model)?;
        Ok(inputs)
    }

    /// Adds public cases to develop a server against.
    pub(super) fn add_public_cases(&self, brief: &Brief, inputs: &AgentInputs) -> Result<()> {
        let Some(fresh) = self.fresh.filter(|_| brief.target.kind() == RaceKind::Server) else { return Ok(()) };
        inputs.add("practice.json", &json!(fresh.generate_held_out_cases(false, &brief.stop)?.cases).to_string())
    }
}

impl AgentInputs {
    /// Ordered by importance, since the input of an agent without tools is truncated.
    pub(super) fn list_readable_directories(&self) -> [PathBuf; 3] {
        ["brief", "check", "notebooks-cn"].map(|name| self.0.join(name))
    }

    pub(super) fn add(&self, name: &str, text: &str) -> Result<()> {
        write(&self.0.join("brief").join(name), text.as_bytes())
    }

    /// Adds the round's work and its redacted report.
    pub(super) fn with_work(self, work: &Work, report: Option<&Report>) -> Result<Self> {
        write_work(work, &self.0.join("brief/candidate"))?;
        self.add("plan.md", work.account())?;
        report.map_or(Ok(()), |report| self.add("report.txt", &report.to_string()))?;
        Ok(self)
    }

    pub(super) fn create_working_directory(&self, role: Role) -> Result<PathBuf> {
        let working_directory = self.0.join(role.to_string());
        recreate_directory(&working_directory)?;
        Ok(working_directory)
    }

    pub(super) fn open_check_server(&self, working_directory: &Path) -> Result<CheckServer> {
        CheckServer::open(working_directory, &self.0.join("check"))
    }

    /// Lists the inputs. Appended to every task.
    pub(super) fn format_index(&self, can_check: bool) -> String {
        let [brief, check, notes] = self.list_readable_directories();
        let mut index = format!("## What you are given\n\nIn {}:\n\n", brief.display());
        for (name, description) in CONTENTS.iter().filter(|(name, _)| brief.join(name).exists()) {
            let _ = writeln!(index, "- `{name}`: {description}");
        }
        index +=
            &format!("\nRead the fleet's notes and recipes in {}: that is what has been pushed.\n", notes.display());
        if can_check {
            let script = check.join("check.sh").to_string_lossy().into_owned();
            index += &format!(
                "\nTo check your work as it stands, on public cases, run `sh {}`. It says what is wrong, and may take \
                 minutes.\n",
                shlex::try_quote(&script).unwrap_or_default()
            );
        }
        index
    }

    /// Copies only Markdown and recipes, not server sources or tuning patches.
    fn add_notes(&self, snapshot: &Snapshot) -> Result<()> {
        let paths = snapshot.list("notebooks-cn")?;
        let is_note = |path: &&String| path.ends_with(".md") || path.ends_with(".toml");
        // The commit may come from another program, so its paths are untrusted.
        for path in paths.iter().filter(is_note).filter(|path| !path.split('/').any(|part| part == "..")) {
            let bytes = snapshot.read(path)?.unwrap_or_default();
            write(&self.0.join(path), &bytes)?;
            if let Some(name) = path.strip_prefix("notebooks-cn/00_contracts/") {
                write(&self.0.join("brief/contracts").join(name), &bytes)?;
            }
        }
        Ok(())
    }
}

/// Writes `work` to `directory` in the layout of an agent's output.
pub(super) fn write_work(work: &Work, directory: &Path) -> Result<()> {
    match work {
        Work::Recipe { toml, .. } => write(&directory.join(RECIPE), toml.as_bytes()),
        Work::Server { source, .. } => Ok(source.write(directory)?),
        Work::Nothing { .. } => Ok(()),
    }
}

/// This machine's latest note on the target, or else a peer's.
fn find_latest_note(notes: Vec<Note>, brief: &Brief) -> Option<Note> {
    let rank = |note: &Note| {
        (note.get("machine") == Some(&brief.machine), note.get("round").and_then(State::parse_round_number))
    };
    notes.into_iter().filter(|note| note.get("target") == Some(brief.target.id())).max_by_key(rank)
}

fn describe_model(model: &Path) -> Result<String> {
    let (config, _) = read_config(model)?;
    let mut kinds = BTreeMap::<_, usize>::new();
    for (name, shape) in Checkpoint::open(model)?.shapes() {
        let parts = name.split('.').map(|part| if part.parse::<usize>().is_ok() { "N" } else { part });
        *kinds.entry((parts.collect::<Vec<_>>().join("."), shape)).or_default() += 1;
    }
    let mut text = format!(
        "# The model\n\n## Config\n\nAs transformers 5 lays it out. The file itself may spell it otherwise.\n\n{:#}\n\n\
         ## Tensors\n\nN stands for an index.\n\n| Name | Shape | Count |\n|---|---|---|\n",
        Value::from(config.values().clone())
    );
    for ((name, shape), count) in kinds {
        let _ = writeln!(text, "| {name} | {shape:?} | {count} |");
    }
    Ok(text)
}

pub(super) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(path, bytes));
    Ok(written.map_err(KnowledgeError::io("write", path))?)
}
