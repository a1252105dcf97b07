//! The learning state machine: a pure function from a state and an event to the next state and actions.

use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Decision, Outcome, Phase, Round, State, Verdict};
use crate::loops::format_timestamp;

/// Limits at which a learner gives up. Each is counted from the race's first round.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Caps {
    /// Maximum consecutive failed attempts with open source. Default: 3.
    pub failures: u32,
    /// Maximum rounds. Default: 12.
    pub rounds: u32,
    /// Maximum time spent in rounds. Default: 6 hours.
    pub time: Duration,
    /// Maximum cost in US dollars, as reported by the roles. Default: 50.
    pub spend: f64,
}

impl Default for Caps {
    fn default() -> Self {
        Self { failures: 3, rounds: 12, time: Duration::from_secs(6 * 3600), spend: 50.0 }
    }
}

/// The cost of an attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    /// Elapsed time.
    pub seconds: f64,
    /// Cost in US dollars.
    pub spend: f64,
}

/// An action for the host to execute. Only the last action of a step produces an event.
///
/// The same actions are returned again after a crash, so each must be idempotent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Pull, push queued notes, and check for a winner. Respond with [`Event::Open`] or [`Event::Lost`].
    /// Do not respond while the remote is unreachable.
    Pull,
    /// Build a candidate from an empty `engine/` and run the gates on it.
    /// Respond with [`Event::Passed`] or [`Event::Failed`], or with [`Event::Lost`] as soon as a peer wins.
    Attempt(Round),
    /// Push what the round learned, as a draft.
    PublishDraft(Round),
    /// Push the round's failure analysis as an issue.
    PublishIssue(Round),
    /// Claim the victory, with a previously persisted id.
    /// Respond with [`Event::Won`], [`Event::Lost`] or [`Event::Revoked`].
    Claim(Round),
    /// Add a line to the decision log.
    Log(Decision),
    /// Push the round's summary for the fleet.
    PublishSummary(Round, Decision),
    /// Push the queued notes. Respond with [`Event::Finished`].
    Finish(Outcome),
}

/// An input from the host to the state machine.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The host started or restarted. Valid in every state.
    Start,
    /// The host is stopping for this reason, and will restart from the same state. No counter changes.
    Pause(String),
    /// The remote is reachable and has no winner.
    Open {
        /// The remote's commit id.
        knowledge: String,
        /// The highest round number that this machine has used for any target, or 0.
        last_round: u32,
    },
    /// The candidate passed every gate.
    Passed(Cost),
    /// There was no candidate or it failed a gate, for this reason.
    Failed(String, Cost),
    /// This machine's claim won. Contains its machine id.
    Won(String),
    /// The machine with this id won.
    Lost(String),
    /// The claim was accepted before a restart, and has since been revoked.
    Revoked,
    /// [`Action::Finish`] is complete.
    Finished,
}

/// An event that does not match the pending action.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unexpected event {event} in the learning state machine; expected {expected}")]
pub struct UnexpectedEvent {
    event: String,
    expected: String,
}

impl State {
    /// Returns the next state and its actions. Save the state, execute the actions in order, and step with the last
    /// one's event. There are no actions once the state [is finished](Self::is_finished).
    pub fn step(&self, event: Event, caps: &Caps, now: SystemTime) -> Result<(Self, Vec<Action>), UnexpectedEvent> {
        let mut step = Step { state: self.clone(), caps, now, actions: Vec::new() };
        match (self.pending.last(), event) {
            (_, Event::Pause(reason)) => {
                return Ok((self.clone(), vec![Action::Log(step.create_decision(Verdict::Pause, reason))]));
            }
            (None, Event::Start) if self.outcome.is_none() => step.start(),
            (_, Event::Start) => step.actions.clone_from(&self.pending),
            (Some(Action::Pull), Event::Open { knowledge, last_round }) => step.begin_round(knowledge, last_round),
            (Some(Action::Pull), Event::Lost(winner)) => {
                step.actions.push(Action::Log(step.create_decision(Verdict::Done, format!("{winner} has won"))));
                step.finish(Outcome::Lost, Some(winner));
            }
            (Some(Action::Attempt(_)), Event::Passed(cost)) => step.record_pass(cost),
            (Some(Action::Attempt(_)), Event::Failed(cause, cost)) => step.record_failure(cause, cost),
            (Some(Action::Attempt(_) | Action::Claim(_)), Event::Lost(winner)) => {
                step.end_round(Verdict::Done, format!("{winner} has won"));
                step.finish(Outcome::Lost, Some(winner));
            }
            (Some(Action::Claim(_)), Event::Won(winner)) => {
                step.end_round(Verdict::Done, "passed without open source, and won".into());
                step.finish(Outcome::Won, Some(winner));
            }
            (Some(Action::Claim(_)), Event::Revoked) => {
                let reason = "the victory was revoked";
                step.state.diagnosis_notes = reason.into();
                step.continue_or_give_up(Verdict::Retry, reason, Phase::AttemptWithOpenSource);
            }
            (Some(Action::Finish(_)), Event::Finished) => {}
            (expected, event) => {
                let expected = expected.map_or("Start".into(), |action| format!("the result of {action:?}"));
                return Err(UnexpectedEvent { event: format!("{event:?}"), expected });
            }
        }
        let Step { mut state, actions, .. } = step;
        state.open_source_switch = state.phase.open_source();
        state.pending.clone_from(&actions);
        Ok((state, actions))
    }
}

struct Step<'a> {
    state: State,
    caps: &'a Caps,
    now: SystemTime,
    actions: Vec<Action>,
}

impl Step<'_> {
    fn start(&mut self) {
        if self.state.evo_round == 0 {
            self.state.phase = self.state.entry_reason.get_first_phase();
        }
        self.actions.push(Action::Pull);
    }

    fn begin_round(&mut self, knowledge: String, last_round: u32) {
        // A limit is reached here only after a restart with lower limits, or with a manually edited state file.
        if let Some(limit) = self.find_reached_limit() {
            self.actions.push(Action::Log(self.create_decision(Verdict::Pause, limit.clone())));
            return self.give_up(&limit);
        }
        self.state.evo_round = self.state.evo_round.max(last_round).saturating_add(1);
        self.state.rounds += 1;
        self.state.round_began = Some(format_timestamp(self.now));
        self.state.knowledge_snapshot = knowledge.into();
        self.actions.push(Action::Attempt(self.state.get_round()));
    }

    fn record_pass(&mut self, cost: Cost) {
        self.add_cost(cost);
        let round = self.state.get_round();
        if round.phase.open_source() {
            self.state.consecutive_failures_with_opensource = 0;
            self.actions.push(Action::PublishDraft(round));
            self.continue_or_give_up(Verdict::Advance, "passed with open source", Phase::VerifyWithoutOpenSource);
        } else {
            self.actions.push(Action::Claim(round));
        }
    }

    fn record_failure(&mut self, cause: String, cost: Cost) {
        self.add_cost(cost);
        self.state.diagnosis_notes.clone_from(&cause);
        let round = self.state.get_round();
        if round.phase == Phase::AttemptWithoutOpenSource {
            return self.continue_or_give_up(Verdict::Advance, &cause, Phase::AttemptWithOpenSource);
        }
        let failures = &mut self.state.consecutive_failures_with_opensource;
        *failures = failures.saturating_add(round.phase.open_source().into());
        self.actions.push(Action::PublishIssue(round));
        self.continue_or_give_up(Verdict::Retry, &cause, Phase::AttemptWithOpenSource);
    }

    /// A non-finite sum could not be stored as JSON, and NaN would never reach its limit.
    fn add_cost(&mut self, cost: Cost) {
        self.state.seconds = (self.state.seconds + cost.seconds.max(0.0)).min(f64::MAX);
        self.state.spend = (self.state.spend + cost.spend.max(0.0)).min(f64::MAX);
    }

    fn continue_or_give_up(&mut self, verdict: Verdict, reason: &str, next: Phase) {
        if let Some(limit) = self.find_reached_limit() {
            self.end_round(Verdict::Pause, format!("{reason}; {limit}"));
            return self.give_up(&limit);
        }
        self.end_round(verdict, reason.into());
        self.state.phase = next;
        self.actions.push(Action::Pull);
    }

    fn find_reached_limit(&self) -> Option<String> {
        let (state, caps) = (&self.state, self.caps);
        let failures = state.consecutive_failures_with_opensource;
        if failures >= caps.failures {
            Some(format!("{failures} consecutive attempts with open source failed"))
        } else if state.rounds >= caps.rounds {
            Some(format!("the round limit of {} was reached", caps.rounds))
        } else if state.seconds >= caps.time.as_secs_f64() {
            Some(format!("the time limit of {:?} was reached", caps.time))
        } else {
            (state.spend > 0.0 && state.spend >= caps.spend)
                .then(|| format!("the spend limit of ${} was reached", caps.spend))
        }
    }

    fn end_round(&mut self, verdict: Verdict, reason: String) {
        let decision = self.create_decision(verdict, reason);
        self.state.history.push(json!(decision));
        self.actions.extend([Action::Log(decision.clone()), Action::PublishSummary(self.state.get_round(), decision)]);
    }

    fn give_up(&mut self, limit: &str) {
        let notes = &mut self.state.diagnosis_notes;
        *notes = if notes.is_empty() { limit.into() } else { format!("{limit}. The last failure: {notes}") };
        self.finish(Outcome::GaveUp, None);
    }

    fn finish(&mut self, outcome: Outcome, winner: Option<String>) {
        self.state.outcome = Some(outcome);
        self.state.winner = winner;
        self.actions.push(Action::Finish(outcome));
    }

    fn create_decision(&self, verdict: Verdict, reason: String) -> Decision {
        let round = self.state.get_round();
        Decision {
            evo_id: round.to_string(),
            phase: round.phase,
            verdict,
            open_source_enabled: round.phase.open_source(),
            timestamp: format_timestamp(self.now),
            reason,
        }
    }
}
