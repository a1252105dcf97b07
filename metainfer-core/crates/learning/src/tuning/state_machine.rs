//! The tuning state machine: a pure function from a state and an event to the next state and actions.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Decision, Finding, Goal, Kind, Kpi, Measurement, Round, Signal, State, Trial, Verdict};
use crate::loops::format_timestamp;

const MIN_GAIN: f64 = 0.02;
pub(super) const LARGE_LOSS: f64 = -0.10;
const ROLLBACKS_PER_KIND: u32 = 5;
pub(super) const KINDS: [Kind; 4] = [Kind::Parameter, Kind::NewParameter, Kind::Algorithm, Kind::Architecture];
/// The maximum length of every list in the state.
pub(super) const MAX_HISTORY_LENGTH: usize = 200;

/// An action for the host to execute. Only the last action of a step produces an event.
///
/// The same actions are returned again after a crash, so each must be idempotent.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Run the gates on the starting point, and measure it. Respond with [`Event::Established`].
    Establish,
    /// Pull, and push queued notes. Respond with [`Event::Pulled`].
    Pull,
    /// Propose a candidate of this kind, run the gates on it, and time it against the baseline.
    /// Respond with [`Event::Tried`] or [`Event::NothingToTry`].
    Attempt(Round, Kind),
    /// Add a line to the decision log.
    Log(Decision),
    /// Push the settings or the patch of the round, which is now the baseline.
    PublishWinner(Round),
    /// Push the round's summary for the fleet.
    PublishSummary(Round, Decision),
    /// Write and push an experience note for the advance. Respond with [`Event::Written`].
    PublishExperience(Round, Decision),
    /// Write and push an issue for a wrong or slow candidate. Respond with [`Event::Written`].
    PublishIssue(Round, Decision),
    /// Remove the files of a rollback that has left the history.
    Forget(Round),
    /// Sleep for the poll interval, then pull. Respond with [`Event::Pulled`].
    Wait,
}

/// An input from the host to the state machine.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// The host started or restarted. Valid in every state, and ends a wait.
    Start,
    /// The host is stopping for this reason, and will restart from the same state. No counter changes.
    Pause(String),
    /// The starting point passed the gates, with this KPI.
    Established(Kpi),
    /// The pull ended, whether or not the remote was reachable.
    Pulled {
        /// Any text that changes when there is something new to learn from.
        knowledge: String,
        /// The highest round number that this machine has used for any task, or 0.
        last_round: u32,
    },
    /// The round has run.
    Tried(Trial),
    /// There is no candidate of that kind. No round is counted.
    NothingToTry,
    /// The note is published, and cost this many US dollars.
    Written(f64),
}

/// An event that does not match the pending action.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unexpected event {event} in the tuning state machine; expected {expected}")]
pub struct UnexpectedEvent {
    event: String,
    expected: String,
}

impl State {
    /// Returns the next state and its actions. Save the state, execute the actions in order, and step with the last
    /// one's event. The loop has no end: a host stops by not stepping.
    pub fn step(&self, event: Event, now: SystemTime) -> Result<(Self, Vec<Action>), UnexpectedEvent> {
        let mut next = self.clone();
        let timestamp = format_timestamp(now);
        let actions = match (event, self.pending.last()) {
            (Event::Pause(reason), _) => {
                let create_log_action =
                    |round| Action::Log(self.create_decision(round, Verdict::Pause, reason, timestamp));
                return Ok((next, self.get_pending_round().map(create_log_action).into_iter().collect()));
            }
            (Event::Start, _) if !self.memory.is_established => vec![Action::Establish],
            // The host may have restarted with another proposer.
            (Event::Start, None | Some(Action::Wait)) => {
                next.reset_exhaustion();
                vec![Action::Pull]
            }
            (Event::Start, _) => self.pending.clone(),
            (Event::Established(kpi), Some(Action::Establish)) => {
                (next.baseline_iter_id, next.baseline_kpi) = (Value::Null, json!(kpi));
                next.memory.is_established = true;
                vec![Action::Pull]
            }
            (Event::Pulled { knowledge, last_round }, Some(Action::Pull | Action::Wait)) => {
                if knowledge != self.memory.knowledge {
                    next.memory.knowledge = knowledge;
                    next.reset_exhaustion();
                }
                next.attempt_or_wait(Round(self.iteration_count.max(last_round).saturating_add(1)))
            }
            (Event::NothingToTry, Some(&Action::Attempt(round, _))) => {
                next.memory.empty_kinds += 1;
                next.change_kind();
                next.attempt_or_wait(round)
            }
            (Event::Tried(trial), Some(&Action::Attempt(round, _))) => next.decide(round, trial, timestamp),
            (Event::Written(spend), Some(Action::PublishExperience(..) | Action::PublishIssue(..))) => {
                next.add_cost(spend);
                vec![Action::Pull]
            }
            (event, expected) => {
                let expected = expected.map_or("Start".into(), |action| format!("the result of {action:?}"));
                return Err(UnexpectedEvent { event: format!("{event:?}"), expected });
            }
        };
        next.pending = actions.clone();
        Ok((next, actions))
    }

    fn reset_exhaustion(&mut self) {
        (self.memory.empty_kinds, self.memory.consecutive_unmeasured_rounds) = (0, 0);
    }

    fn add_cost(&mut self, spend: f64) {
        if spend.is_finite() {
            self.spend += spend.max(0.0);
        }
    }

    fn change_kind(&mut self) {
        let index = KINDS.iter().position(|&kind| kind == self.kind).unwrap_or(0);
        (self.kind, self.memory.rollbacks_of_kind) = (KINDS[(index + 1) % KINDS.len()], 0);
    }

    /// An agent never reports that it has no proposal, so consecutive rounds without a benchmark also count as
    /// exhaustion.
    fn attempt_or_wait(&self, round: Round) -> Vec<Action> {
        let kinds = KINDS.len() as u32;
        let is_exhausted =
            self.memory.empty_kinds >= kinds || self.memory.consecutive_unmeasured_rounds >= kinds * ROLLBACKS_PER_KIND;
        vec![if is_exhausted { Action::Wait } else { Action::Attempt(round, self.kind) }]
    }

    fn create_decision(&self, round: Round, verdict: Verdict, reason: String, timestamp: String) -> Decision {
        Decision {
            iter_id: round.to_string(),
            verdict,
            reason,
            direction: String::new(),
            kind: self.kind,
            settings: None,
            kpi: None,
            gain: None,
            signals: Vec::new(),
            timestamp,
        }
    }

    fn decide(&mut self, round: Round, trial: Trial, timestamp: String) -> Vec<Action> {
        let Trial { direction, finding, settings, rival: peer_digest, spend } = trial;
        let (verdict, reason) = compute_verdict(&finding);
        let mut decision = Decision { direction, settings, ..self.create_decision(round, verdict, reason, timestamp) };
        match finding {
            Finding::Measured(measured) if is_valid_measurement(&measured) => {
                (decision.kpi, decision.gain) = (Some(measured.candidate), Some(measured.gain));
                decision.signals.extend((measured.shown && measured.gain < LARGE_LOSS).then_some(Signal::LargeLoss));
            }
            Finding::FailedGate(_) => decision.signals.push(Signal::FailedGate),
            Finding::WrongAnswers(_) => decision.signals.extend([Signal::FailedGate, Signal::WrongAnswers]),
            Finding::Measured(_) | Finding::Unusable(_) => {}
        }
        self.iteration_count = round.0;
        self.add_cost(spend);
        self.memory.empty_kinds = 0;
        self.memory.consecutive_unmeasured_rounds =
            if decision.kpi.is_some() { 0 } else { self.memory.consecutive_unmeasured_rounds + 1 };
        match verdict {
            Verdict::Advance => self.advance(&mut decision, peer_digest.is_some()),
            _ => self.roll_back(&decision),
        }
        if let Some(digest) = peer_digest {
            push_bounded(&mut self.memory.tried_peer_digests, digest);
        }

        let mut actions = vec![Action::Log(decision.clone())];
        actions.extend((verdict == Verdict::Advance).then_some(Action::PublishWinner(round)));
        actions.push(Action::PublishSummary(round, decision.clone()));
        let evicted = push_bounded(&mut self.history, json!(decision)).into_iter().flat_map(Decision::deserialize);
        let rollbacks = evicted.filter(|old| old.verdict == Verdict::Rollback);
        actions.extend(rollbacks.filter_map(|old| Round::parse_prefix(&old.iter_id)).map(Action::Forget));
        let is_issue = decision.signals.iter().any(|signal| matches!(signal, Signal::LargeLoss | Signal::WrongAnswers));
        actions.push(match verdict {
            Verdict::Advance if decision.signals.len() >= 2 => Action::PublishExperience(round, decision),
            Verdict::Rollback if is_issue => Action::PublishIssue(round, decision),
            _ => Action::Pull,
        });
        actions
    }

    fn advance(&mut self, decision: &mut Decision, is_from_peer: bool) {
        let (gain, direction) = (decision.gain.unwrap_or(0.0), &decision.direction);
        self.baseline_iter_id = json!(decision.iter_id);
        self.baseline_kpi = json!(decision.kpi);
        self.total_gain = (1.0 + self.total_gain) * (1.0 + gain) - 1.0;
        (self.consecutive_rollbacks, self.memory.rollbacks_of_kind) = (0, 0);
        self.memory.consecutive_advances += 1;

        // A gain in latency is the ratio of the old time to the new, less one.
        let is_large = if self.goal == Goal::Latency { 1.0 / (1.0 + gain) <= 0.9 } else { gain > 0.05 };
        let is_new = !self.memory.won.contains(direction);
        let last_try = self.decisions().into_iter().rfind(|earlier| earlier.direction == *direction);
        let signals = [
            (Signal::LargeGain, is_large),
            (Signal::NewPattern, is_new && !is_from_peer),
            (Signal::Streak, self.memory.consecutive_advances >= 3),
            (Signal::BugFixed, last_try.is_some_and(|earlier| earlier.signals.contains(&Signal::FailedGate))),
        ];
        decision.signals = signals.into_iter().filter_map(|(signal, holds)| holds.then_some(signal)).collect();
        self.memory.failed_once.retain(|failed| failed != direction);
        self.failed_directions.retain(|failed| failed != direction);
        if is_new {
            push_bounded(&mut self.memory.won, direction.clone());
        }
    }

    fn roll_back(&mut self, decision: &Decision) {
        let direction = &decision.direction;
        self.consecutive_rollbacks = self.consecutive_rollbacks.saturating_add(1);
        self.diagnosis_notes = decision.reason.clone();
        self.memory.consecutive_advances = 0;
        self.memory.rollbacks_of_kind += 1;
        if self.memory.rollbacks_of_kind >= ROLLBACKS_PER_KIND {
            self.change_kind();
        }
        if direction.is_empty() || self.failed_directions.iter().any(|failed| failed == direction) {
            return;
        }
        if self.memory.failed_once.contains(direction) {
            self.memory.failed_once.retain(|failed| failed != direction);
            push_bounded(&mut self.failed_directions, json!(direction));
        } else {
            push_bounded(&mut self.memory.failed_once, direction.clone());
        }
    }
}

/// Appends `entry`, and returns the entries evicted to stay within `MAX_HISTORY_LENGTH`.
fn push_bounded<T>(list: &mut Vec<T>, entry: T) -> Vec<T> {
    list.push(entry);
    list.drain(..list.len().saturating_sub(MAX_HISTORY_LENGTH)).collect()
}

fn is_valid_measurement(measured: &Measurement) -> bool {
    let is_kpi = |kpi: &Kpi| {
        let is_time = |time: f64| time.is_finite() && time >= 0.0;
        kpi.throughput_tok_s.is_finite() && kpi.throughput_tok_s > 0.0 && is_time(kpi.ttft_ms) && is_time(kpi.tpot_ms)
    };
    measured.gain.is_finite() && is_kpi(&measured.baseline) && is_kpi(&measured.candidate)
}

fn compute_verdict(finding: &Finding) -> (Verdict, String) {
    let measured = match finding {
        Finding::Measured(measured) if is_valid_measurement(measured) => measured,
        Finding::Measured(_) => return (Verdict::Rollback, "a KPI is missing".into()),
        Finding::Unusable(cause) | Finding::FailedGate(cause) | Finding::WrongAnswers(cause) => {
            return (Verdict::Rollback, cause.clone());
        }
    };
    let (verdict, reason) = match measured.gain {
        ..0.0 => (Verdict::Rollback, "no gain"),
        ..MIN_GAIN => (Verdict::Rollback, "below the minimum gain of 2%"),
        _ if measured.shown => (Verdict::Advance, "statistically significant and confirmed"),
        _ => (Verdict::Rollback, "not statistically significant"),
    };
    (verdict, format!("{:+.1}%, {reason}", measured.gain * 100.0))
}
