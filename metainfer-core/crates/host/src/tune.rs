//! The tuning loop, optionally with callbacks as its proposer.

use metainfer_cli::options::TuneOverrides;
use metainfer_learning::evolution;
use metainfer_learning::tuning::{
    self, Brief, Decision, Ending, Goal, Kind, Offer, Progress, Proposer, Round, Settings, TuneError,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::knowledge::get_workspace;
use super::loops::{Files, LoopOptions, RoleCallbacks, RoleError, Text, list_files};
use super::options::WithModel;
use super::race::read_source;
use super::runtime::operation::operations;
use super::values::FilePath;
use super::{Error, Job, Result};

operations! {
    "tune": Graceful => tune_model,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct TuneOptions {
    #[serde(rename = "...shared")]
    shared: LoopOptions,
    #[serde(rename = "...overrides")]
    overrides: TuneOverrides,
}

fn tune_model(job: &Job, WithModel { model, options: arguments }: WithModel<TuneOptions>) -> Result<Ending> {
    let (workspace, LoopOptions { verification, label, overrides, roles }) = (get_workspace(job)?, arguments.shared);
    let mut options = arguments.overrides.resolve(&overrides, &verification.overrides).map_err(Error::invalid)?;
    options.set_engine(verification.engine.resolve());
    options.label = label;
    let report = |progress: Progress| {
        if !matches!(&progress, Progress::Learning(evolution::Progress::Model(model)) if !job.should_report(model)) {
            job.report_loop_progress(&progress);
        }
    };
    Ok(match RoleCallbacks::new(job, roles, &["propose", "review", "summarize"])? {
        Some(mut roles) => tuning::tune_with(&workspace, &model, &options, &mut roles, job.stop_flag(), report)?,
        None => tuning::tune(&workspace, &model, &options, job.stop_flag(), report)?,
    })
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "role", rename_all = "snake_case")]
pub(super) enum TuneCall<'a> {
    Propose { brief: TuneBrief },
    Review { brief: TuneBrief, candidate: Build },
    Summarize { brief: TuneBrief, facts: &'a str },
}

/// The context of a tuning round, which each role receives.
#[derive(Serialize, JsonSchema)]
pub(super) struct TuneBrief {
    round: Round,
    kind: Kind,
    goal: Goal,
    /// The model's directory.
    model: FilePath,
    baseline: Build,
    history: Vec<Decision>,
    failed_directions: Vec<String>,
    /// A working directory.
    #[serde(rename = "folder")]
    directory: FilePath,
    /// The remaining budget, in dollars.
    budget: f64,
}

impl From<&Brief> for TuneBrief {
    fn from(brief: &Brief) -> Self {
        Self {
            round: brief.round,
            kind: brief.kind,
            goal: brief.goal,
            model: FilePath(brief.model.clone()),
            baseline: Build::from(&brief.baseline),
            history: brief.history.clone(),
            failed_directions: brief.failed_directions.clone(),
            directory: FilePath(brief.folder.clone()),
            budget: brief.budget,
        }
    }
}

/// A baseline or a candidate: the engine's `settings`, or a server's `files`.
#[derive(Serialize, JsonSchema)]
pub(super) struct Build {
    settings: Option<Settings>,
    files: Option<Files>,
}

impl From<&tuning::Build> for Build {
    fn from(build: &tuning::Build) -> Self {
        let files = if let tuning::Build::Server(source) = build { Some(list_files(source)) } else { None };
        Self { settings: build.settings().cloned(), files }
    }
}

/// The result of `propose`: a `direction` with `settings` or the directory of a `server`, or the `cause` of a failure.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Proposal {
    direction: Option<String>,
    settings: Option<Settings>,
    server: Option<FilePath>,
    cause: Option<String>,
}

impl Proposal {
    fn into_offer(self) -> Result<Offer> {
        Ok(match (self.direction, self.settings, read_source("server", self.server)?, self.cause) {
            (Some(direction), Some(settings), None, None) => {
                Offer::Candidate { direction, build: tuning::Build::Settings(settings) }
            }
            (Some(direction), None, Some(source), None) => {
                Offer::Candidate { direction, build: tuning::Build::Server(source) }
            }
            (None, None, None, Some(cause)) => Offer::Failed(cause),
            (None, None, None, None) => Offer::Nothing,
            _ => return Err(Error::invalid("expected `direction` with `settings` or `server`, or else `cause`")),
        })
    }
}

impl From<RoleError> for TuneError {
    fn from(error: RoleError) -> Self {
        match error {
            RoleError::Stopped => Self::Stopped,
            RoleError::Failed(message) => Self::Proposer(message),
        }
    }
}

impl Proposer for RoleCallbacks<'_> {
    fn propose(&mut self, brief: &Brief) -> Result<Offer, TuneError> {
        let offer = self.invoke(TuneCall::Propose { brief: brief.into() }, &brief.stop, Proposal::into_offer)?;
        Ok(offer.unwrap_or(Offer::Nothing))
    }

    fn review(&mut self, brief: &Brief, candidate: &tuning::Build) -> Result<Option<String>, TuneError> {
        let call = TuneCall::Review { brief: brief.into(), candidate: candidate.into() };
        Ok(self.invoke(call, &brief.stop, |Text { text }| Ok(text))?.flatten())
    }

    fn summarize(&mut self, brief: &Brief, facts: &str) -> Result<String, TuneError> {
        let call = TuneCall::Summarize { brief: brief.into(), facts };
        Ok(self.invoke(call, &brief.stop, |Text { text }| Ok(text))?.flatten().unwrap_or_default())
    }

    fn take_spend(&mut self) -> f64 {
        std::mem::take(&mut self.spend)
    }
}
