//! The state machines of both loops, for a caller that steps them and performs the actions itself.

use std::time::SystemTime;

use metainfer_cli::options::LimitOverrides;
use metainfer_learning::evolution::{self, Cost, EntryReason, LearnError};
use metainfer_learning::tuning::{self, Finding, Goal, Kpi, Measurement, Settings, Trial, TuneError};
use schemars::JsonSchema;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use super::runtime::operation::operations;
use super::values::{NonNegative, UnixTime};
use super::{Error, Job, Result};

operations! {
    "learn.state"(target_model: String, entry_reason: Option<EntryReason>): NonBlocking =>
        |_| Ok(evolution::State::new(target_model, entry_reason.unwrap_or(EntryReason::CoverageFail))),
    "learn.step": NonBlocking => step_learn_state,
    "tune.state"(target_model: String, goal: Option<Goal>): NonBlocking =>
        |_| Ok(tuning::State::new(target_model, goal.unwrap_or_default())),
    "tune.step": NonBlocking => step_tune_state,
}

/// For `deserialize_with`: reads a stored document by `serde_json`'s rules, which allow unknown keys.
fn parse_document<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    serde_json::from_value(Value::deserialize(deserializer)?).map_err(de::Error::custom)
}

#[derive(Deserialize, JsonSchema)]
struct LearnStepArguments {
    #[serde(deserialize_with = "parse_document")]
    state: evolution::State,
    event: LearnEvent,
    caps: Option<LimitOverrides>,
    now_seconds: Option<UnixTime>,
}

/// An input of the learning state machine.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum LearnEvent {
    // With braces, since serde accepts unknown fields for a unit variant.
    Start {},
    Pause { reason: String },
    Open { knowledge: String, last_round: Option<u32> },
    Passed { seconds: Option<NonNegative>, spend: Option<NonNegative> },
    Failed { cause: String, seconds: Option<NonNegative>, spend: Option<NonNegative> },
    Won { machine: String },
    Lost { machine: String },
    Revoked {},
    Finished {},
}

impl From<LearnEvent> for evolution::Event {
    fn from(event: LearnEvent) -> Self {
        let to_cost =
            |seconds, spend| Cost { seconds: NonNegative::or_zero(seconds), spend: NonNegative::or_zero(spend) };
        match event {
            LearnEvent::Start {} => Self::Start,
            LearnEvent::Pause { reason } => Self::Pause(reason),
            LearnEvent::Open { knowledge, last_round } => Self::Open { knowledge, last_round: last_round.unwrap_or(0) },
            LearnEvent::Passed { seconds, spend } => Self::Passed(to_cost(seconds, spend)),
            LearnEvent::Failed { cause, seconds, spend } => Self::Failed(cause, to_cost(seconds, spend)),
            LearnEvent::Won { machine } => Self::Won(machine),
            LearnEvent::Lost { machine } => Self::Lost(machine),
            LearnEvent::Revoked {} => Self::Revoked,
            LearnEvent::Finished {} => Self::Finished,
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct LearnStep {
    /// Plain data with the keys of `state.json`. Store it, and pass it back unchanged.
    state: evolution::State,
    actions: Vec<LearnAction>,
    finished: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct LearnAction {
    #[schemars(extend("enum" = [
        "pull", "attempt", "publish_draft", "publish_issue", "claim", "log", "publish_summary", "finish"
    ]))]
    r#type: &'static str,
    round: Option<evolution::Round>,
    decision: Option<evolution::Decision>,
    outcome: Option<evolution::Outcome>,
}

impl From<evolution::Action> for LearnAction {
    fn from(action: evolution::Action) -> Self {
        use evolution::Action;
        let (r#type, round, decision, outcome) = match action {
            Action::Pull => ("pull", None, None, None),
            Action::Attempt(round) => ("attempt", Some(round), None, None),
            Action::PublishDraft(round) => ("publish_draft", Some(round), None, None),
            Action::PublishIssue(round) => ("publish_issue", Some(round), None, None),
            Action::Claim(round) => ("claim", Some(round), None, None),
            Action::Log(decision) => ("log", None, Some(decision), None),
            Action::PublishSummary(round, decision) => ("publish_summary", Some(round), Some(decision), None),
            Action::Finish(outcome) => ("finish", None, None, Some(outcome)),
        };
        Self { r#type, round, decision, outcome }
    }
}

fn step_learn_state(_: &Job, arguments: LearnStepArguments) -> Result<LearnStep> {
    let limits = arguments.caps.unwrap_or_default().resolve();
    let now = arguments.now_seconds.map_or_else(SystemTime::now, Into::into);
    let (state, actions) = arguments.state.step(arguments.event.into(), &limits, now).map_err(LearnError::from)?;
    Ok(LearnStep { finished: state.is_finished(), state, actions: actions.into_iter().map(Into::into).collect() })
}

#[derive(Deserialize, JsonSchema)]
struct TuneStepArguments {
    #[serde(deserialize_with = "parse_document")]
    state: tuning::State,
    event: TuneEvent,
    now_seconds: Option<UnixTime>,
}

/// An input of the tuning state machine. `tried` has exactly one of `unusable`, `failed_gate`, `wrong_answers` and
/// `measured`.
#[derive(Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum TuneEvent {
    Start {},
    Pause {
        reason: String,
    },
    Established {
        #[schemars(extend("python" = "Kpi | Mapping[str, float]"))]
        kpi: Kpi,
    },
    Pulled {
        knowledge: String,
        last_round: Option<u32>,
    },
    NothingToTry {},
    Written {
        spend: Option<NonNegative>,
    },
    Tried {
        direction: String,
        settings: Option<Settings>,
        rival: Option<String>,
        spend: Option<NonNegative>,
        unusable: Option<String>,
        failed_gate: Option<String>,
        wrong_answers: Option<String>,
        measured: Option<Measurement>,
    },
}

impl TuneEvent {
    fn into_event(self) -> Result<tuning::Event> {
        use tuning::Event;
        Ok(match self {
            Self::Start {} => Event::Start,
            Self::Pause { reason } => Event::Pause(reason),
            Self::Established { kpi } => Event::Established(kpi),
            Self::Pulled { knowledge, last_round } => Event::Pulled { knowledge, last_round: last_round.unwrap_or(0) },
            Self::NothingToTry {} => Event::NothingToTry,
            Self::Written { spend } => Event::Written(NonNegative::or_zero(spend)),
            Self::Tried { direction, settings, rival, spend, unusable, failed_gate, wrong_answers, measured } => {
                let finding = match (unusable, failed_gate, wrong_answers, measured) {
                    (Some(reason), None, None, None) => Finding::Unusable(reason),
                    (None, Some(reason), None, None) => Finding::FailedGate(reason),
                    (None, None, Some(reason), None) => Finding::WrongAnswers(reason),
                    (None, None, None, Some(measurement)) => Finding::Measured(measurement),
                    _ => {
                        let names = "`unusable`, `failed_gate`, `wrong_answers` and `measured`";
                        return Err(Error::invalid_option("event", format_args!("exactly one of {names} is required")));
                    }
                };
                let mut trial = Trial::new(direction, finding);
                (trial.settings, trial.rival, trial.spend) = (settings, rival, NonNegative::or_zero(spend));
                Event::Tried(trial)
            }
        })
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TuneStep {
    /// Plain data with the keys of the stored state. Store it, and pass it back unchanged.
    state: tuning::State,
    actions: Vec<TuneAction>,
    waiting: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TuneAction {
    #[schemars(extend("enum" = [
        "establish", "pull", "attempt", "log", "publish_winner", "publish_summary", "publish_experience",
        "publish_issue", "forget", "wait"
    ]))]
    r#type: &'static str,
    round: Option<tuning::Round>,
    kind: Option<tuning::Kind>,
    decision: Option<tuning::Decision>,
}

impl From<tuning::Action> for TuneAction {
    fn from(action: tuning::Action) -> Self {
        use tuning::Action;
        let (r#type, round, kind, decision) = match action {
            Action::Establish => ("establish", None, None, None),
            Action::Pull => ("pull", None, None, None),
            Action::Attempt(round, kind) => ("attempt", Some(round), Some(kind), None),
            Action::Log(decision) => ("log", None, None, Some(decision)),
            Action::PublishWinner(round) => ("publish_winner", Some(round), None, None),
            Action::PublishSummary(round, decision) => ("publish_summary", Some(round), None, Some(decision)),
            Action::PublishExperience(round, decision) => ("publish_experience", Some(round), None, Some(decision)),
            Action::PublishIssue(round, decision) => ("publish_issue", Some(round), None, Some(decision)),
            Action::Forget(round) => ("forget", Some(round), None, None),
            Action::Wait => ("wait", None, None, None),
        };
        Self { r#type, round, kind, decision }
    }
}

fn step_tune_state(_: &Job, arguments: TuneStepArguments) -> Result<TuneStep> {
    let (event, now) = (arguments.event.into_event()?, arguments.now_seconds.map_or_else(SystemTime::now, Into::into));
    let (state, actions) = arguments.state.step(event, now).map_err(TuneError::from)?;
    Ok(TuneStep { waiting: state.is_waiting(), state, actions: actions.into_iter().map(Into::into).collect() })
}
