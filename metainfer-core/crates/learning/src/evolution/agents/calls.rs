//! One agent call. Its output is cached when it ends, so that a restart does not pay for it again.

use std::collections::BTreeMap;
use std::path::Path;

use metainfer_knowledge::layout::DESIGN;
use metainfer_knowledge::race::RaceKind;
use metainfer_knowledge::{Source, read_agent_output};
use metainfer_util::StopFlag;
use serde::{Deserialize, Serialize};

use super::AgentRoles;
use super::inputs::AgentInputs;
use crate::agent::{self, Call, Role};
use crate::evolution::{Brief, LearnError, Progress, Result};
use crate::loops::files;

pub(super) const OUTPUT_FILE: &str = "answer.md";
pub(super) const RECIPE: &str = "recipe.toml";
pub(super) const SCRIPT: &str = "serve.sh";

/// The files that a call left in its working directory.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct CallOutput {
    spend: f64,
    #[serde(rename = "trouble")]
    pub(super) error: Option<String>,
    pub(super) files: BTreeMap<String, String>,
    pub(super) source: Option<Source>,
}

/// `results/evo-NNN.calls.json`.
#[derive(Default, Serialize, Deserialize)]
struct CallCache {
    calls: BTreeMap<String, CallOutput>,
}

fn format_call_name(role: Role, turn: u32) -> String {
    if turn == 1 { role.to_string() } else { format!("{role}-{turn}") }
}

fn is_builder(role: Role) -> bool {
    matches!(role, Role::Implementer | Role::Verifier)
}

/// The consolidator's output file for one of the engine design directories.
pub(super) fn get_design_note_name(directory: &str) -> String {
    format!("{}.md", directory.rsplit('/').next().unwrap_or(directory))
}

/// Reads the current output of `role` from its working directory.
pub(super) fn collect_output(working_directory: &Path, role: Role, kind: RaceKind) -> CallOutput {
    let mut output = CallOutput::default();
    let mut read = || {
        let names = match role {
            _ if is_builder(role) && kind == RaceKind::Server => {
                // Not every agent can run chmod.
                output.source = Some(Source::read(working_directory)?.without(OUTPUT_FILE).with_executable(SCRIPT));
                Vec::new()
            }
            _ if is_builder(role) => vec![RECIPE.into()],
            Role::Consolidator => DESIGN.map(get_design_note_name).into_iter().chain([OUTPUT_FILE.into()]).collect(),
            _ => vec![OUTPUT_FILE.into()],
        };
        for name in names {
            output.files.extend(read_agent_output(working_directory, &name)?.map(|text| (name, text)));
        }
        Ok::<_, LearnError>(())
    };
    // The error is pushed to the fleet, where a local path is meaningless.
    output.error =
        read().err().map(|error| error.to_string().replace(&format!("{}/", working_directory.display()), ""));
    output
}

impl AgentRoles<'_> {
    fn load_call_cache(&self, brief: &Brief) -> Result<CallCache> {
        Ok(files::read(&self.job.get_store().get_call_cache_path(brief.round))?.unwrap_or_default())
    }

    /// The cached output of a call that ended before a restart. Its stage was not stored, so its cost is added again.
    pub(super) fn load_cached_output(&mut self, brief: &Brief, role: Role, turn: u32) -> Result<Option<CallOutput>> {
        let output = self.load_call_cache(brief)?.calls.remove(&format_call_name(role, turn));
        Ok(output.inspect(|output| self.spend += output.spend))
    }

    /// `turn` starts at 1. Later turns are repairs.
    pub(super) fn call(
        &mut self,
        brief: &Brief,
        inputs: &AgentInputs,
        role: Role,
        turn: u32,
        task: &str,
    ) -> Result<CallOutput> {
        let (round, store, name) = (brief.round, self.job.get_store(), format_call_name(role, turn));
        let working_directory =
            &if is_builder(role) { brief.engine.clone() } else { inputs.create_working_directory(role)? };
        let mut cache = self.load_call_cache(brief)?;
        let budget = brief.budget - cache.calls.values().map(|output| output.spend).sum::<f64>();
        let transcript = store.allocate_transcript_path(round, &name)?;
        (self.progress)(Progress::Calling { round, role, transcript: transcript.to_string_lossy().into_owned() });
        let check_server = is_builder(role).then(|| inputs.open_check_server(working_directory)).transpose()?;
        let call = Call {
            role,
            task: &format!("{task}\n\n{}", inputs.format_index(check_server.is_some())),
            workspace: self.job.host,
            model: &brief.model,
            working_directory,
            readable: &inputs.list_readable_directories(),
            hidden: &self.job.list_hidden_paths(self.reference),
            open_source: round.phase.open_source(),
            transcript: &transcript,
            cost_record: &store.get_cost_record_path(round, &name),
            budget: Some(budget).filter(|budget| budget.is_finite()),
            stop: &brief.stop,
        };
        let (options, call_finished) = (self.options, StopFlag::default());
        let reply = std::thread::scope(|scope| {
            let call_thread = scope.spawn(|| {
                let reply = agent::invoke(options, &call);
                call_finished.stop();
                reply
            });
            if let Some(check_server) = &check_server {
                check_server.serve(|| call_thread.is_finished(), || self.check(brief, role, &call_finished));
            }
            call_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })?;

        let collected = match reply.error {
            None => collect_output(working_directory, role, brief.target.kind()),
            error => CallOutput { error, ..CallOutput::default() },
        };
        let output = CallOutput { spend: reply.cost_usd, ..collected };
        cache.calls.insert(name, output.clone());
        files::write(&store.get_call_cache_path(round), &cache)?;
        self.spend += output.spend;
        (self.progress)(Progress::Called { round, role, spend: output.spend, trouble: output.error.clone() });
        Ok(output)
    }
}
