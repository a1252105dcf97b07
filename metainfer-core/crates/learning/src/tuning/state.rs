//! The tuning loop's persistent state, stored as `master/state.json`. Every list in it is bounded.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{Action, Goal, Kind, Kpi, Settings};
use crate::loops::LoopState;

/// One round of the loop, displayed as `iter-NNN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[display("iter-{_0:03}")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(transparent)]
pub struct Round(
    /// Increases across all of a machine's tasks, so that its note names are unique.
    pub u32,
);

impl Round {
    /// Parses a name that starts with `iter-NNN`.
    pub(super) fn parse_prefix(name: &str) -> Option<Self> {
        State::parse_round_number(name).map(Self)
    }
}

/// The decision at the end of a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Verdict {
    /// The candidate is the new baseline.
    Advance,
    /// The baseline stays.
    Rollback,
    /// The loop stopped during the round, which is not counted and will be resumed.
    Pause,
}

/// A property of a round that determines whether a note is published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Signal {
    /// Throughput rose by over 5%, or latency fell by 10%.
    LargeGain,
    /// The direction had never won on this machine, and is not from a peer.
    NewPattern,
    /// At least the third consecutive advance.
    Streak,
    /// The direction had failed a gate before.
    BugFixed,
    /// The candidate lost over 10%, and a fresh run confirmed it.
    LargeLoss,
    /// The candidate failed a gate.
    FailedGate,
    /// The failed gate was L1.
    WrongAnswers,
}

/// KPIs of the baseline and the candidate, from interleaved runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Measurement {
    /// The baseline's KPI in these runs.
    pub baseline: Kpi,
    /// The candidate's KPI.
    pub candidate: Kpi,
    /// How much better the candidate is for the goal: 0.05 is 5%.
    pub gain: f64,
    /// Whether the gain, or a loss of over 10%, is statistically significant and confirmed by a fresh run.
    pub shown: bool,
}

impl Measurement {
    /// A measurement from a host's own benchmark.
    pub fn new(baseline: Kpi, candidate: Kpi, gain: f64, shown: bool) -> Self {
        Self { baseline, candidate, gain, shown }
    }
}

/// The result of evaluating a round's candidate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Finding {
    /// There was none, or it could not be measured, for this reason.
    Unusable(String),
    /// It failed L0, L2 or L3, for this reason.
    FailedGate(String),
    /// It failed L1, for this reason.
    WrongAnswers(String),
    /// It passed every gate, and was timed.
    Measured(Measurement),
}

/// A round's candidate and its result.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Trial {
    /// A short name of the idea. Empty if the proposer returned none.
    pub direction: String,
    /// The evaluation result.
    pub finding: Finding,
    /// The candidate's settings, unless it is a server.
    pub settings: Option<Settings>,
    /// A hash of the candidate, if it came from a peer.
    pub rival: Option<String>,
    /// What the round cost, in US dollars.
    pub spend: f64,
}

impl Trial {
    /// A trial that cost nothing.
    pub fn new(direction: impl Into<String>, finding: Finding) -> Self {
        Self { direction: direction.into(), finding, settings: None, rival: None, spend: 0.0 }
    }
}

/// A line of the decision log, and an entry of the history.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Decision {
    /// The round, such as `iter-001`.
    pub iter_id: String,
    /// The round's verdict.
    pub verdict: Verdict,
    /// The reason for the verdict.
    pub reason: String,
    /// The idea that was tried.
    pub direction: String,
    /// The requested kind of strategy.
    pub kind: Kind,
    /// The candidate's settings, unless it is a server.
    pub settings: Option<Settings>,
    /// The candidate's KPI, if it was timed.
    pub kpi: Option<Kpi>,
    /// How much better it was for the goal, if it was timed.
    pub gain: Option<f64>,
    /// The round's signals.
    pub signals: Vec<Signal>,
    /// When it was decided, in RFC 3339 and UTC.
    pub timestamp: String,
}

/// A tuner's state in one task. Unknown fields are preserved.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
#[cfg_attr(
    feature = "schema",
    derive(schemars::JsonSchema),
    schemars(with = "serde_json::Map<String, serde_json::Value>")
)]
pub struct State {
    #[serde(default = "get_default_format")]
    format: u64,
    /// The model's name.
    #[serde(default)]
    pub target_model: String,
    /// A hash of the model, workload, goal, hardware and starting point. Absent in a manually written file.
    #[serde(default)]
    pub task: Option<String>,
    /// The metric to optimize.
    #[serde(default)]
    pub goal: Goal,
    /// The round that made the baseline, such as `iter-004`. Null while it is the starting point.
    #[serde(default)]
    pub(crate) baseline_iter_id: Value,
    /// The number of the last round that was decided.
    pub iteration_count: u32,
    /// The baseline's [`Kpi`] when it became the baseline, or null. A manually written file may contain other metrics.
    #[serde(default)]
    pub(crate) baseline_kpi: Value,
    /// The gains of all advances, compounded: 0.05 is 5% better than the starting point.
    #[serde(default)]
    pub total_gain: f64,
    /// A [`Decision`] for each of the last 200 rounds, after any entries of a manually written file.
    #[serde(default)]
    pub(crate) history: Vec<Value>,
    /// The last 200 directions that failed twice.
    #[serde(default)]
    pub(crate) failed_directions: Vec<Value>,
    /// Rollbacks since the last advance.
    #[serde(default)]
    pub consecutive_rollbacks: u32,
    /// The reason for the last rollback.
    #[serde(default)]
    pub diagnosis_notes: String,
    /// The kind of strategy that the next round asks for.
    #[serde(default)]
    pub kind: Kind,
    /// What the task has cost, in US dollars.
    #[serde(default)]
    pub spend: f64,
    #[serde(default)]
    pub(super) memory: Memory,
    /// The last step's actions, which are returned again after a restart.
    #[serde(default)]
    pub(super) pending: Vec<Action>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// The state machine's internal counters and lists.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Memory {
    pub(super) is_established: bool,
    /// The knowledge hash at the last pull.
    pub(super) knowledge: String,
    #[serde(rename = "advances_in_a_row")]
    pub(super) consecutive_advances: u32,
    pub(super) rollbacks_of_kind: u32,
    /// Consecutive kinds without a proposal.
    pub(super) empty_kinds: u32,
    #[serde(rename = "untimed_in_a_row")]
    pub(super) consecutive_unmeasured_rounds: u32,
    pub(super) failed_once: Vec<String>,
    pub(super) won: Vec<String>,
    #[serde(rename = "rivals_tried")]
    pub(super) tried_peer_digests: Vec<String>,
}

fn get_default_format() -> u64 {
    metainfer_knowledge::store::FORMAT
}

impl State {
    /// The state before the starting point has been measured.
    pub fn new(target_model: impl Into<String>, goal: Goal) -> Self {
        let state = json!({"target_model": target_model.into(), "goal": goal, "iteration_count": 0});
        serde_json::from_value(state).expect("every other field has a serde default")
    }

    /// The entries of the history that this loop wrote, oldest first.
    pub fn decisions(&self) -> Vec<Decision> {
        self.history.iter().filter_map(|entry| Decision::deserialize(entry).ok()).collect()
    }

    /// The baseline's KPI, once this loop has measured it.
    pub fn kpi(&self) -> Option<Kpi> {
        Kpi::deserialize(&self.baseline_kpi).ok().filter(|_| self.memory.is_established)
    }

    /// The round that made the baseline. `None` while it is the starting point.
    pub fn baseline_round(&self) -> Option<Round> {
        Round::parse_prefix(self.baseline_iter_id.as_str()?).filter(|_| self.memory.is_established)
    }

    /// Whether nothing is left to try until the knowledge changes.
    pub fn is_waiting(&self) -> bool {
        self.pending.last() == Some(&Action::Wait)
    }

    /// The round that has started and is not yet decided.
    pub(super) fn get_pending_round(&self) -> Option<Round> {
        self.pending.iter().find_map(|action| if let Action::Attempt(round, _) = action { Some(*round) } else { None })
    }

    pub(super) fn list_failed_directions(&self) -> Vec<String> {
        let name = |entry: &Value| entry.as_str().map_or_else(|| entry.to_string(), str::to_owned);
        self.failed_directions.iter().map(name).collect()
    }
}
