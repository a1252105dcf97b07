//! The self-check that an agent can request, on public cases only.
//!
//! The agent requests it through files and the harness runs it. It therefore works inside any agent's sandbox, needs
//! no `metainfer` executable, and sandboxes a server exactly as the gates do.

use std::path::{Path, PathBuf};
use std::{fs, slice};

use metainfer_model::{Checkpoint, Recipe, read_config};
use metainfer_util::stop::POLL;
use metainfer_util::{StopFlag, atomic};

use super::{AgentRoles, calls, inputs};
use crate::agent::Role;
use crate::evolution::attempt::create_candidate;
use crate::evolution::{Brief, LearnError, Progress, Result, Work};
use crate::gates::{Candidate, Gate};
use crate::recipe_search::{self, LearnedRecipe, Mismatch, SearchError, SearchProblem};

const REQUEST_PREFIX: &str = ".check-";

/// A success message or a failure message.
type CheckResult = Result<String, String>;

/// Serves `check.sh`, which creates an empty request file in the working directory and waits for a file of the same
/// name in the read-only response directory.
pub(super) struct CheckServer {
    working_directory: PathBuf,
    response_directory: PathBuf,
}

impl CheckServer {
    pub(super) fn open(working_directory: &Path, response_directory: &Path) -> Result<Self> {
        let quoted = |path: &Path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned();
        let script = format!(
            "#!/bin/sh\nname={REQUEST_PREFIX}$(od -An -N8 -tx8 /dev/urandom | tr -d ' ')\nanswer={}/$name\n: >{}/$name || exit\n\
             until [ -f \"$answer\" ]; do sleep 0.1; done\ncat \"$answer\"\n[ \"$(head -n 1 \"$answer\")\" = PASS ]\n",
            quoted(response_directory),
            quoted(working_directory)
        );
        inputs::write(&response_directory.join("check.sh"), script.as_bytes())?;
        Ok(Self { working_directory: working_directory.into(), response_directory: response_directory.into() })
    }

    pub(super) fn serve(&self, is_finished: impl Fn() -> bool, check: impl Fn() -> CheckResult) {
        while !is_finished() {
            let names =
                fs::read_dir(&self.working_directory).into_iter().flatten().flatten().map(|entry| entry.file_name());
            let requests = names.filter(|name| name.as_encoded_bytes().starts_with(REQUEST_PREFIX.as_bytes()));
            let accepted: Vec<_> =
                requests.filter(|name| fs::remove_file(self.working_directory.join(name)).is_ok()).collect();
            if accepted.is_empty() {
                std::thread::sleep(POLL * 5);
                continue;
            }
            let text =
                check().map_or_else(|failure| format!("FAIL\n{failure}\n"), |success| format!("PASS\n{success}\n"));
            for name in accepted {
                let path = self.response_directory.join(name);
                if let Err(error) = atomic::replace(&path, &text, atomic::Options::default()) {
                    tracing::warn!("cannot write the self-check response: {error}");
                }
            }
        }
    }
}

impl AgentRoles<'_> {
    /// Checks the current content of the working directory while the agent runs.
    pub(super) fn check(&self, brief: &Brief, role: Role, stop: &StopFlag) -> CheckResult {
        let kind = brief.target.kind();
        let work = calls::collect_output(&brief.engine, role, kind).to_work(role, kind, "")?;
        self.run_self_check(brief, &work, stop).unwrap_or_else(|error| Err(format!("the check could not run: {error}")))
    }

    pub(super) fn run_self_check(&self, brief: &Brief, work: &Work, stop: &StopFlag) -> Result<CheckResult> {
        let findings = match create_candidate(brief, &self.job.redact_work(work.clone()))? {
            Ok((Candidate::BuiltIn { recipes }, _)) => self.check_on_tiny_models(brief, &recipes[0], stop)?,
            Ok((server, _directory)) => self.check_on_fresh_prompts(&server, stop)?,
            Err(cause) => Err(cause),
        };
        (self.progress)(Progress::Practised { round: brief.round, passed: findings.is_ok() });
        Ok(findings)
    }

    /// Uses the built-in learner's tiny models, whose hidden states are available only with open source.
    fn check_on_tiny_models(&self, brief: &Brief, recipe: &Recipe, stop: &StopFlag) -> Result<CheckResult> {
        let ((config, _), dataset) = (read_config(&brief.model)?, self.reference.get_dataset(stop)?);
        let problem = SearchProblem {
            config: &config,
            shapes: &Checkpoint::open(&brief.model)?.shapes(),
            dataset,
            known: slice::from_ref(recipe),
            open_source: brief.round.phase.open_source(),
            seed: 0,
        };
        let success = match recipe_search::rebuild(&problem) {
            Ok(LearnedRecipe { matched_count, .. }) => {
                format!("The recipe matches the reference on {matched_count} tiny models of this architecture.")
            }
            Err(SearchError::Stopped) => return Err(LearnError::Stopped),
            Err(miss) if dataset.failure.is_some() => format!("The recipe fits the tensors. It was not run: {miss}"),
            Err(SearchError::Unmatched(Mismatch { block, cause, .. }, _)) if block == "tensors" => {
                return Ok(Err(format!("The recipe rejects a tiny model of this architecture: {cause}")));
            }
            Err(SearchError::Unmatched(Mismatch { layer, block, .. }, _)) => {
                let layer = layer.map(|layer| format!(" of layer {layer}")).unwrap_or_default();
                return Ok(Err(format!(
                    "On a tiny model of this architecture, perhaps with one config key changed, the first activation that \
                     differs from the reference is at `{block}`{layer}."
                )));
            }
        };
        Ok(match &dataset.find_unaccounted_keys(recipe)[..] {
            [] => Ok(success),
            keys => Err(format!("{success} It does not account for the config keys `{}`.", keys.join("`, `"))),
        })
    }

    /// All prompts of a recording are held out, so without another reference only L0 runs.
    fn check_on_fresh_prompts(&self, server: &Candidate, stop: &StopFlag) -> Result<CheckResult> {
        let to_result = |passed, text| if passed { Ok(text) } else { Err(text) };
        if let Some(fresh) = self.fresh {
            let report = self.job.run_gates(server, fresh, stop, &mut drop)?;
            return Ok(to_result(report.passed, report.to_string()));
        }
        let (stop_after_contracts, mut contracts) = (StopFlag::default(), None);
        let mut on_progress = |step| match step {
            Progress::Gate(result) if result.gate == Gate::Contracts => {
                contracts = Some(result);
                stop_after_contracts.stop();
            }
            _ => {}
        };
        let run = || self.job.run_gates(server, self.reference, &stop_after_contracts, &mut on_progress);
        let outcome = stop_after_contracts.raise_when(|| stop.is_stopped(), run);
        let contracts = contracts.ok_or_else(|| outcome.err().unwrap_or(LearnError::Stopped))?;
        Ok(to_result(contracts.passed, format!("{contracts}\nIts outputs were not compared with the reference's.")))
    }
}
