//! The learning loop, optionally with callbacks as its roles.

use metainfer_cli::options::LearnOverrides;
use metainfer_knowledge::Severity;
use metainfer_knowledge::race::{RaceKind, Target};
use metainfer_learning::evolution::{self, Brief, Diagnosis, Ending, LearnError, Progress, Roles, Round};
use metainfer_learning::gates::Report;
use metainfer_learning::sandbox::Sandbox;
use metainfer_model::Recipe;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::knowledge::{get_workspace, parse_severity};
use super::loops::{Files, LoopOptions, RoleCallbacks, RoleError, Text, list_files};
use super::options::WithModel;
use super::race::read_source;
use super::runtime::operation::operations;
use super::values::{FilePath, set_field};
use super::{Error, Job, Result};

operations! {
    "learn": Graceful => learn_model,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct LearnOptions {
    #[serde(rename = "...shared")]
    shared: LoopOptions,
    #[serde(rename = "...overrides")]
    overrides: LearnOverrides,
    kind: Option<RaceKind>,
}

fn learn_model(job: &Job, WithModel { model, options: arguments }: WithModel<LearnOptions>) -> Result<Ending> {
    let (workspace, LoopOptions { verification, label, overrides, roles }) = (get_workspace(job)?, arguments.shared);
    let mut options = arguments.overrides.resolve(&overrides, &verification.overrides).map_err(Error::invalid)?;
    if options.agent.is_none() && verification.overrides.sandbox.unwrap_or_default() != Sandbox::default() {
        return Err(Error::invalid_option("sandbox", "it requires `agent`"));
    }
    set_field(&mut options.kind, arguments.kind);
    (options.engine, options.label) = (verification.engine.resolve(), label);
    let report = |progress: Progress| {
        if !matches!(&progress, Progress::Model(progress) if !job.should_report(progress)) {
            job.report_loop_progress(&progress);
        }
    };
    Ok(match RoleCallbacks::new(job, roles, &["implement", "review", "consolidate", "analyze"])? {
        Some(mut roles) => evolution::learn_with(&workspace, &model, &options, &mut roles, job.stop_flag(), report)?,
        None => evolution::learn(&workspace, &model, &options, job.stop_flag(), report)?,
    })
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "role", rename_all = "snake_case")]
pub(super) enum LearnCall<'a> {
    Implement { brief: LearnBrief },
    Review { brief: LearnBrief, work: Work, report: &'a Report },
    Consolidate { brief: LearnBrief, work: Work, report: &'a Report },
    Analyze { brief: LearnBrief, work: Work, cause: &'a str, report: Option<&'a Report> },
}

/// The context of a learning round, which each role receives.
#[derive(Serialize, JsonSchema)]
pub(super) struct LearnBrief {
    round: Round,
    machine: String,
    target: Target,
    /// The model's directory.
    model: FilePath,
    /// An empty working directory.
    engine: FilePath,
    /// The known recipes, as TOML text.
    known: Vec<String>,
    diagnosis: String,
    /// The remaining budget, in dollars.
    budget: f64,
}

impl From<&Brief> for LearnBrief {
    fn from(brief: &Brief) -> Self {
        Self {
            round: brief.round,
            machine: brief.machine.clone(),
            target: brief.target.clone(),
            model: FilePath(brief.model.clone()),
            engine: FilePath(brief.engine.clone()),
            known: brief.known.iter().map(Recipe::to_toml).collect(),
            diagnosis: brief.diagnosis.clone(),
            budget: brief.budget,
        }
    }
}

/// What `implement` produced: a `recipe`, a server's `files`, or the `cause` of its failure.
#[derive(Serialize, JsonSchema)]
pub(super) struct Work {
    recipe: Option<String>,
    files: Option<Files>,
    cause: Option<String>,
    /// The implementer's explanation.
    #[serde(rename = "account")]
    explanation: String,
}

impl From<&evolution::Work> for Work {
    fn from(work: &evolution::Work) -> Self {
        let (recipe, files, cause) = match work {
            evolution::Work::Recipe { toml, .. } => (Some(toml.clone()), None, None),
            evolution::Work::Server { source, .. } => (None, Some(list_files(source)), None),
            evolution::Work::Nothing { cause, .. } => (None, None, Some(cause.clone())),
        };
        Self { recipe, files, cause, explanation: work.account().into() }
    }
}

/// The result of `implement`: a `recipe`, the directory of a `server`, or the `cause` of having neither.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Implementation {
    recipe: Option<String>,
    server: Option<FilePath>,
    cause: Option<String>,
    /// An explanation of the work.
    #[serde(rename = "account")]
    explanation: Option<String>,
}

/// The result of the learning loop's `review`.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Review {
    #[schemars(required)]
    agrees: Option<bool>,
    #[serde(rename = "why")]
    reason: Option<String>,
}

/// The result of `analyze`.
#[derive(Deserialize, JsonSchema)]
pub(super) struct Analysis {
    root_cause: String,
    body: Option<String>,
    #[serde(default, deserialize_with = "parse_severity")]
    severity: Option<Severity>,
}

impl From<RoleError> for LearnError {
    fn from(error: RoleError) -> Self {
        match error {
            RoleError::Stopped => Self::Stopped,
            RoleError::Failed(message) => Self::Role(message),
        }
    }
}

/// The trait's default methods, for the roles without a callback.
struct DefaultRoles;

impl Roles for DefaultRoles {
    fn implement(&mut self, _: &Brief) -> Result<evolution::Work, LearnError> {
        Err(LearnError::Role("the role `implement` has no callback".into()))
    }
}

impl Roles for RoleCallbacks<'_> {
    fn implement(&mut self, brief: &Brief) -> Result<evolution::Work, LearnError> {
        let work =
            self.invoke(LearnCall::Implement { brief: brief.into() }, &brief.stop, |result: Implementation| {
                let explanation = result.explanation.unwrap_or_default();
                match (result.recipe, read_source("server", result.server)?, result.cause) {
                    (Some(toml), None, None) => Ok(evolution::Work::Recipe { toml, account: explanation }),
                    (None, Some(source), None) => Ok(evolution::Work::Server { source, account: explanation }),
                    (None, None, Some(cause)) => Ok(evolution::Work::Nothing { cause, account: explanation }),
                    _ => Err(Error::invalid("exactly one of `recipe`, `server` and `cause` is required")),
                }
            })?;
        work.map_or_else(|| DefaultRoles.implement(brief), Ok)
    }

    fn review(
        &mut self,
        brief: &Brief,
        work: &evolution::Work,
        report: &Report,
    ) -> Result<Option<evolution::Review>, LearnError> {
        let call = LearnCall::Review { brief: brief.into(), work: work.into(), report };
        let review = self.invoke(call, &brief.stop, |Review { agrees, reason }| match (agrees, reason) {
            (None, Some(_)) => Err(Error::invalid("`agrees` is required")),
            (agrees, reason) => Ok(agrees.map(|agrees| evolution::Review::new(agrees, reason.unwrap_or_default()))),
        })?;
        review.map_or_else(|| DefaultRoles.review(brief, work, report), Ok)
    }

    fn consolidate(&mut self, brief: &Brief, work: &evolution::Work, report: &Report) -> Result<String, LearnError> {
        let call = LearnCall::Consolidate { brief: brief.into(), work: work.into(), report };
        let text = self.invoke(call, &brief.stop, |Text { text }| text.ok_or(Error::invalid("`text` is required")))?;
        text.map_or_else(|| DefaultRoles.consolidate(brief, work, report), Ok)
    }

    fn analyze(
        &mut self,
        brief: &Brief,
        work: &evolution::Work,
        cause: &str,
        report: Option<&Report>,
    ) -> Result<Diagnosis, LearnError> {
        let call = LearnCall::Analyze { brief: brief.into(), work: work.into(), cause, report };
        let diagnosis = self.invoke(call, &brief.stop, |Analysis { root_cause, body, severity }| {
            Ok(Diagnosis { root_cause, body: body.unwrap_or_default(), severity: severity.unwrap_or(Severity::Major) })
        })?;
        diagnosis.map_or_else(|| DefaultRoles.analyze(brief, work, cause, report), Ok)
    }

    fn take_spend(&mut self) -> f64 {
        std::mem::take(&mut self.spend)
    }
}
