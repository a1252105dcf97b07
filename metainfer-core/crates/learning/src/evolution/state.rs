//! The learning loop's persistent state, stored as `evolution/state.json`.

use std::fmt;

use metainfer_knowledge::store::FORMAT;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Action;

/// The phase of a round, which determines the sources that it may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum Phase {
    /// Build from existing knowledge. A pass is a victory.
    #[serde(rename = "attempt_without_opensource")]
    AttemptWithoutOpenSource,
    /// Build with access to the reference's internals. A pass is a draft.
    #[serde(rename = "attempt_with_opensource")]
    AttemptWithOpenSource,
    /// Build again from the pushed notes and the model alone. A pass is a victory.
    #[serde(rename = "verify_without_opensource")]
    VerifyWithoutOpenSource,
}

impl Phase {
    /// Whether the roles may look at open source.
    pub fn open_source(self) -> bool {
        self == Self::AttemptWithOpenSource
    }
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Why the loop was entered, which decides its first phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryReason {
    /// No recipe covers the model, so the loop starts with open source.
    CoverageFail,
    /// A user requested it, so the loop starts without open source.
    Manual,
}

/// How learning ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// This machine won.
    Won,
    /// Another machine won.
    Lost,
    /// There was nothing to learn.
    Covered,
    /// This machine left a race that is still open.
    GaveUp,
}

/// The decision at the end of a round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "UPPERCASE")]
#[strum(serialize_all = "UPPERCASE")]
#[non_exhaustive]
pub enum Verdict {
    /// Continue with the next phase.
    Advance,
    /// Retry with open source.
    Retry,
    /// The race is decided.
    Done,
    /// The loop has stopped while the race is open.
    Pause,
}

/// One round of the loop, displayed as `evo-NNN`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[display("evo-{number:03}")]
#[non_exhaustive]
pub struct Round {
    /// Increases across all of a machine's races, so that its note names are unique.
    pub number: u32,
    /// The round's phase.
    pub phase: Phase,
}

/// A line of the decision log.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Decision {
    /// The round, such as `evo-001`.
    pub evo_id: String,
    /// The round's phase.
    pub phase: Phase,
    /// The round's verdict.
    pub verdict: Verdict,
    /// Whether the round could use open source.
    pub open_source_enabled: bool,
    /// When it was decided, in RFC 3339 and UTC.
    pub timestamp: String,
    /// The reason for the verdict.
    #[serde(default)]
    pub reason: String,
}

/// A learner's state in one race. Unknown fields are preserved.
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
    pub target_model: String,
    /// The target's id. Absent in a manually written file.
    #[serde(default)]
    pub target: Option<String>,
    /// The number of the last round that began.
    pub evo_round: u32,
    /// Whether `phase` may use open source.
    #[serde(default)]
    pub(crate) open_source_switch: bool,
    /// The phase of the running round, or else of the next.
    pub phase: Phase,
    /// Why the loop was entered.
    pub entry_reason: EntryReason,
    /// A [`Decision`] for each round, after any entries of a manually written file.
    #[serde(default)]
    pub(crate) history: Vec<Value>,
    /// The commit that the last round began on, or null.
    #[serde(default)]
    pub(crate) knowledge_snapshot: Value,
    /// Attempts with open source that failed since the last one that passed.
    #[serde(default)]
    #[doc(hidden)]
    pub consecutive_failures_with_opensource: u32,
    /// The cause of the last failed round.
    #[serde(default)]
    pub diagnosis_notes: String,
    /// Rounds begun in this race.
    #[serde(default)]
    pub rounds: u32,
    /// Total time in rounds, excluding waits and pauses.
    #[serde(default)]
    pub seconds: f64,
    /// Total cost in US dollars.
    #[serde(default)]
    pub spend: f64,
    /// How the race ended for this machine, once it has.
    #[serde(default)]
    pub outcome: Option<Outcome>,
    /// The machine that won.
    #[serde(default)]
    pub winner: Option<String>,
    /// When the last round began, in RFC 3339 and UTC.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) round_began: Option<String>,
    /// The last step's actions, which are returned again after a restart.
    #[serde(default)]
    pub(super) pending: Vec<Action>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

fn get_default_format() -> u64 {
    FORMAT
}

impl State {
    /// The state before the first round of a race.
    pub fn new(target_model: impl Into<String>, entry_reason: EntryReason) -> Self {
        let phase = entry_reason.get_first_phase();
        let state = json!({
        "target_model": target_model.into(), "evo_round": 0, "open_source_switch": phase.open_source(),
                "phase": phase, "entry_reason": entry_reason, "stage": "evolution",
            });
        serde_json::from_value(state).expect("every other field has a serde default")
    }

    /// Whether the race has ended for this machine and no action is pending.
    pub fn is_finished(&self) -> bool {
        self.outcome.is_some() && self.pending.is_empty()
    }

    pub(super) fn get_round(&self) -> Round {
        Round { number: self.evo_round, phase: self.phase }
    }
}

impl EntryReason {
    pub(super) fn get_first_phase(self) -> Phase {
        match self {
            Self::CoverageFail => Phase::AttemptWithOpenSource,
            Self::Manual => Phase::AttemptWithoutOpenSource,
        }
    }
}
