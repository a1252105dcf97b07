//! One round: propose, run the gates, benchmark. Each stage is persisted when it ends. The baseline is never modified.

use std::path::Path;

use metainfer_knowledge::collapse_whitespace;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::driver::Driver;
use super::store::{Review, RoundResult, Strategy};
use super::{Brief, Build, Event, Finding, Kind, Offer, Progress, Result, Round, State, Trial, TuneError, peers};
use crate::gates::{Gate, Report};
use crate::loops::files;

const MAX_DIRECTION_CHARS: usize = 120;
const MAX_CAUSE_CHARS: usize = 600;

impl Driver<'_> {
    pub(super) fn establish_baseline(&mut self, state: &State) -> Result<Event> {
        let start = self.job.get_store().load_baseline(state)?;
        (self.progress)(Progress::Starting(start.to_string()));
        let report = self.evaluator.run_gates(&start, self.progress)?.map_err(TuneError::Baseline)?;
        if let Some(failed) = report.gates.iter().find(|result| !result.passed) {
            return Err(TuneError::Baseline(format!("it fails the gates:\n{failed}")));
        }
        Ok(Event::Established(self.evaluator.measure(&start, self.progress)?))
    }

    pub(super) fn create_brief(&self, round: Round, kind: Kind, state: &State) -> Result<Brief> {
        Ok(Brief {
            round,
            kind,
            goal: state.goal,
            model: self.job.model.into(),
            baseline: self.job.get_store().load_baseline(state)?,
            history: state.decisions(),
            failed_directions: state.list_failed_directions(),
            folder: self.job.get_store().get_iteration_directory(round),
            budget: (self.job.max_spend - state.spend).max(0.0),
            stop: self.job.stop.clone(),
        })
    }

    pub(super) fn run_attempt(&mut self, round: Round, kind: Kind, state: &State) -> Result<Event> {
        let (store, mut brief) = (self.job.get_store(), self.create_brief(round, kind, state)?);
        let strategy = match files::read(&store.get_strategy_path(round))? {
            Some(stored) => stored,
            None => match self.propose(&brief, state)? {
                Strategy { offer: Offer::Nothing, .. } => return Ok(Event::NothingToTry),
                strategy => self.run_stage_once(&store.get_strategy_path(round), |_| Ok(strategy))?,
            },
        };
        if self.is_blocked_by_spend_limit(round, state) {
            return Ok(Event::Start);
        }
        brief.budget = (brief.budget - strategy.spend).max(0.0);
        let result =
            self.run_stage_once(&store.get_result_path(round), |driver| driver.evaluate(&brief, &strategy.offer))?;

        let mut trial = Trial::new("", result.finding);
        trial.spend = strategy.spend + result.spend;
        if let Offer::Candidate { direction, build } = strategy.offer {
            trial.rival = strategy.is_from_peer.then(|| build.digest());
            (trial.direction, trial.settings) = (direction, build.settings().cloned());
        }
        Ok(Event::Tried(trial))
    }

    /// Reads the value stored at `path`, or runs `stage` and stores its result. The result of an interrupted stage is
    /// discarded, since the interruption may have caused a failure.
    pub(super) fn run_stage_once<T: Serialize + DeserializeOwned>(
        &mut self,
        path: &Path,
        stage: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        files::read_or_compute(path, || {
            let output = stage(self)?;
            if self.job.stop.is_stopped() { Err(TuneError::Stopped) } else { Ok(output) }
        })
    }

    /// At the spend limit an existing proposal is still evaluated, except a server: its review would fail for lack of
    /// budget and roll it back.
    pub(super) fn is_blocked_by_spend_limit(&self, round: Round, state: &State) -> bool {
        let needs_review = |strategy: Strategy| strategy.offer.is_server() && self.job.options.agent.is_some();
        self.compute_total_cost(state) >= self.job.max_spend && self.read_strategy(round).is_none_or(needs_review)
    }

    /// The task's cost, including the proposal of an undecided round.
    pub(super) fn compute_total_cost(&self, state: &State) -> f64 {
        let pending_strategy = state.get_pending_round().and_then(|round| self.read_strategy(round));
        state.spend + pending_strategy.map_or(0.0, |strategy| strategy.spend)
    }

    fn read_strategy(&self, round: Round) -> Option<Strategy> {
        files::read(&self.job.get_store().get_strategy_path(round)).ok()?
    }

    pub(super) fn take_cost_usd(&mut self) -> f64 {
        Some(self.proposer.take_spend()).filter(|spend| spend.is_finite()).unwrap_or(0.0)
    }

    /// Peers' winners are tried before new proposals.
    fn propose(&mut self, brief: &Brief, state: &State) -> Result<Strategy> {
        let was_timed_here = |build: &Build| {
            build.settings().is_some()
                && brief.history.iter().any(|decision| decision.settings.as_ref() == build.settings())
        };
        let peer_winner = peers::list_winners(&self.job, &brief.baseline)?.into_iter().find(|(_, build)| {
            *build != brief.baseline
                && !was_timed_here(build)
                && !state.memory.tried_peer_digests.contains(&build.digest())
        });
        let is_from_peer = peer_winner.is_some();
        let mut offer = match peer_winner {
            Some((direction, build)) => Offer::Candidate { direction, build },
            None => {
                if self.job.options.agent.is_some() {
                    (self.progress)(Progress::Asking(brief.round, brief.folder.clone()));
                }
                self.proposer.propose(brief)?
            }
        };
        let mut change = String::new();
        if let Offer::Candidate { direction, build } = &mut offer {
            *direction = sanitize_line(&self.job.workspace.redact_paths(direction), MAX_DIRECTION_CHARS);
            change = brief.baseline.diff(build);
        }
        Ok(Strategy { offer, change, is_from_peer, spend: self.take_cost_usd() })
    }

    fn evaluate(&mut self, brief: &Brief, offer: &Offer) -> Result<RoundResult> {
        let rejection = match offer {
            Offer::Failed(cause) => cause.clone(),
            Offer::Nothing => "there was no candidate".into(),
            Offer::Candidate { build, .. } if *build == brief.baseline => "it changes nothing".into(),
            Offer::Candidate { build, .. } if build.settings().is_some() != brief.baseline.settings().is_some() => {
                "settings and a server cannot replace each other".into()
            }
            Offer::Candidate { direction, build } => {
                let new = build.settings().filter(|settings| !direction.contains(&settings.to_string()));
                let description = new.map_or(direction.clone(), |settings| format!("{direction} ({settings})"));
                (self.progress)(Progress::Proposed(brief.round, description));
                match self.evaluator.run_gates(build, self.progress)? {
                    Ok(report) => return self.review_and_benchmark(brief, build, report),
                    Err(rejection) => rejection,
                }
            }
        };
        let finding = Finding::Unusable(sanitize_line(&rejection, MAX_CAUSE_CHARS));
        Ok(RoundResult { finding, report: None, timings: Value::Null, spend: 0.0 })
    }

    fn review_and_benchmark(&mut self, brief: &Brief, build: &Build, mut report: Report) -> Result<RoundResult> {
        let run_review = |driver: &mut Self| {
            Ok(Review { objection: driver.proposer.review(brief, build)?, spend: driver.take_cost_usd() })
        };
        let stored = self.job.get_store().get_review_path(brief.round);
        // A review from before a restart counts toward the cost, even if the gates fail this time.
        let review = if report.passed {
            self.run_stage_once(&stored, run_review)?
        } else {
            files::read(&stored)?.unwrap_or_default()
        };
        let (finding, timings) = match (find_gate_failure(&report), review.objection) {
            (Some(finding), _) => (finding, Value::Null),
            // The reviewer saw no held-out case, so its reasons may be passed to the next round's agent.
            (None, Some(reason)) => {
                report = report.with_review(false, &reason);
                let cause = sanitize_line(&format!("{}: {reason}", Gate::Review), MAX_CAUSE_CHARS);
                (Finding::FailedGate(cause), Value::Null)
            }
            (None, None) => self.benchmark(brief, build)?,
        };
        Ok(RoundResult { finding, report: Some(report.redacted()), timings, spend: review.spend })
    }

    fn benchmark(&mut self, brief: &Brief, build: &Build) -> Result<(Finding, Value)> {
        (self.progress)(Progress::Timing(brief.round));
        Ok(match self.evaluator.compare(&brief.baseline, build, self.progress)? {
            Ok((measurement, runs)) => (Finding::Measured(measurement), runs),
            Err(cause) => (Finding::Unusable(sanitize_line(&cause, MAX_CAUSE_CHARS)), Value::Null),
        })
    }
}

/// A server that fails to start also fails L1, but that does not count as wrong output.
fn find_gate_failure(report: &Report) -> Option<Finding> {
    let (gate, check) = report.failures().next()?;
    let cause = sanitize_line(&format!("{gate}, {}: {}", check.name, check.summary), MAX_CAUSE_CHARS);
    let is_wrong = check.name != "ready" && report.failures().any(|(gate, _)| gate == Gate::Correctness);
    Some(if is_wrong { Finding::WrongAnswers(cause) } else { Finding::FailedGate(cause) })
}

/// Text from agents and peers must not contain terminal control characters or grow the state without bound.
fn sanitize_line(text: &str, max_chars: usize) -> String {
    collapse_whitespace(text).chars().take(max_chars).collect()
}
