//! [`Proposer`] implemented by a coding agent, which edits a copy of the baseline in its working directory.

use std::fs;
use std::path::{Path, PathBuf};

use metainfer_knowledge::layout::EXPERIENCE;
use metainfer_knowledge::{KnowledgeError, Source, Workspace, read_agent_output};
use serde_json::json;

use super::store::replace_with_source;
use super::{Brief, Build, Goal, Offer, Proposer, Result, Settings};
use crate::agent::{self, AgentOptions, Call, Role};
use crate::evolution::parse_review;
use crate::loops::files::{recreate_directory, remove_directory};

const DIRECTION: &str = "DIRECTION.md";
const SETTINGS: &str = "settings.json";
const OUTPUT_FILE: &str = "answer.md";
/// Maximum characters of a patch in the reviewer's prompt.
const MAX_PATCH_CHARS: usize = 32 << 10;
/// Maximum history entries in a prompt.
const MAX_PROMPT_ROUNDS: usize = 20;

/// The error message of a call that failed.
type CallError = Option<String>;

pub(super) struct AgentProposer<'a> {
    pub(super) options: &'a AgentOptions,
    pub(super) workspace: &'a Workspace,
    /// Paths that contain held-out cases.
    pub(super) hidden: Vec<PathBuf>,
    /// Describes the hardware, the model and the tunable settings.
    pub(super) task_description: String,
    pub(super) spend: f64,
}

impl AgentProposer<'_> {
    fn call(&mut self, role: Role, task: &str, brief: &Brief, readable: &[PathBuf]) -> Result<CallError> {
        // Keeps the transcripts of paused or killed calls.
        let names = (1..).map(|n| if n == 1 { format!("{role}.log") } else { format!("{role}-{n}.log") });
        let transcript = names.map(|name| brief.folder.join(name)).find(|path| !path.exists()).unwrap_or_default();
        let call = Call {
            role,
            task,
            workspace: self.workspace,
            model: &brief.model,
            working_directory: &get_working_directory(brief, role),
            readable,
            hidden: &self.hidden,
            open_source: false,
            transcript: &transcript,
            cost_record: &brief.folder.join(format!("{role}.spend.json")),
            budget: Some(brief.budget).filter(|budget| budget.is_finite()),
            stop: &brief.stop,
        };
        let reply = agent::invoke(self.options, &call)?;
        self.spend += reply.cost_usd;
        Ok(reply.error)
    }

    /// Returns the content of `answer.md`, or an error message.
    fn call_for_text(
        &mut self,
        role: Role,
        task: &str,
        brief: &Brief,
        readable: &[PathBuf],
    ) -> Result<Result<String, String>> {
        let working_directory = get_working_directory(brief, role);
        recreate_directory(&working_directory)?;
        let error = self.call(role, task, brief, readable)?;
        Ok(error.map_or_else(|| read_output_file(&working_directory, OUTPUT_FILE), Err))
    }

    fn build_task(&self, brief: &Brief) -> String {
        let goal = if brief.goal == Goal::Latency { "lower its latency" } else { "raise its throughput" };
        let work = match &brief.baseline {
            Build::Settings(_) => format!(
                "`{SETTINGS}` in the current directory holds the built-in engine's settings, as one JSON object. Edit it \
                 to {goal}. A setting that is left out has its default."
            ),
            Build::Server(_) => format!(
                "The current directory holds a copy of an inference server that passes the gates. Edit its code to \
                 {goal}, with its outputs unchanged. `serve.sh PORT` must still start it. Only text files are kept."
            ),
        };
        let recent = brief.history[brief.history.len().saturating_sub(MAX_PROMPT_ROUNDS)..].iter().map(|decision| {
            let kpi = decision.kpi.as_ref().map(|kpi| format!(" ({kpi})")).unwrap_or_default();
            format!("- {} {}: {}: {}{kpi}", decision.iter_id, decision.verdict, decision.direction, decision.reason)
        });
        let format_list = |lines: Vec<String>| if lines.is_empty() { "None.".into() } else { lines.join("\n") };
        format!(
            "This is tuning round {}. {work}\n\nMake one change, of this kind of strategy: {}. It is kept only if it \
             passes the gates and is measured to gain 2% or more. Write `{DIRECTION}` too: its first line is a short \
             name of the idea, and the same name if the idea was tried before.\n\n{}\n\n\
             Earlier rounds:\n{}\n\nDirections that failed twice, and are not to be tried again:\n{}\n",
            brief.round,
            brief.kind,
            self.task_description,
            format_list(recent.collect()),
            format_list(brief.failed_directions.iter().map(|direction| format!("- {direction}")).collect()),
        )
    }
}

impl Proposer for AgentProposer<'_> {
    fn propose(&mut self, brief: &Brief) -> Result<Offer> {
        let working_directory = get_working_directory(brief, Role::Implementer);
        match &brief.baseline {
            Build::Server(source) => replace_with_source(source, &working_directory)?,
            Build::Settings(settings) => {
                recreate_directory(&working_directory)?;
                fs::write(working_directory.join(SETTINGS), format!("{:#}\n", json!(settings)))
                    .map_err(KnowledgeError::io("write", &working_directory))?;
            }
        }
        let readable = [self.workspace.folder().join(EXPERIENCE)];
        if let Some(error) = self.call(Role::Implementer, &self.build_task(brief), brief, &readable)? {
            return Ok(Offer::Failed(error));
        }
        let build = match &brief.baseline {
            Build::Server(_) => Source::read(&working_directory)
                .map(|source| Build::Server(source.without(DIRECTION).without(OUTPUT_FILE).with_executable("serve.sh")))
                .map_err(|error| error.to_string()),
            Build::Settings(_) => read_output_file(&working_directory, SETTINGS).and_then(|text| {
                let settings = serde_json::from_str::<Settings>(&text);
                settings.map(Build::Settings).map_err(|error| format!("the agent's {SETTINGS} cannot be used: {error}"))
            }),
        };
        let direction_text = read_output_file(&working_directory, DIRECTION).unwrap_or_default();
        let name = direction_text.lines().map(|line| line.trim_matches(['#', ' '])).find(|line| !line.is_empty());
        Ok(build.map_or_else(Offer::Failed, |build| Offer::Candidate {
            direction: name.map_or_else(|| build.to_string(), str::to_owned),
            build,
        }))
    }

    fn review(&mut self, brief: &Brief, candidate: &Build) -> Result<Option<String>> {
        let Build::Server(source) = candidate else { return Ok(None) };
        // Reviews the source that the gates ran, which may differ from the implementer's working directory.
        let copy = brief.folder.join("reviewed");
        replace_with_source(source, &copy)?;
        let task = format!(
            "Review the server in {}, as tuning round {} has changed it. The change is:\n\n{}",
            copy.display(),
            brief.round,
            brief.baseline.diff(candidate).chars().take(MAX_PATCH_CHARS).collect::<String>()
        );
        let output = self.call_for_text(Role::SpecReviewer, &task, brief, std::slice::from_ref(&copy))?;
        remove_directory(&copy)?;
        Ok(match output {
            Ok(output) => Some(parse_review(&output)).filter(|review| !review.agrees).map(|review| review.why),
            Err(error) => Some(format!("the review failed: {error}")),
        })
    }

    /// A failed summarizer is not an error, since the facts alone are a valid note.
    fn summarize(&mut self, brief: &Brief, facts: &str) -> Result<String> {
        if brief.budget <= 0.0 {
            return Ok(String::new());
        }
        let task =
            format!("Sum up tuning round {}. The note will hold these facts below your text:\n\n{facts}", brief.round);
        let output = self.call_for_text(Role::Summarizer, &task, brief, &[])?;
        let output = output.inspect_err(|error| tracing::warn!("the note of {} has no summary: {error}", brief.round));
        Ok(output.unwrap_or_default())
    }

    fn take_spend(&mut self) -> f64 {
        std::mem::take(&mut self.spend)
    }
}

fn get_working_directory(brief: &Brief, role: Role) -> PathBuf {
    brief.folder.join(role.to_string())
}

fn read_output_file(working_directory: &Path, name: &str) -> Result<String, String> {
    let text = read_agent_output(working_directory, name).map_err(|error| error.to_string())?;
    text.ok_or_else(|| format!("the agent wrote no {name}"))
}
