//! Executes the state machine's actions. The state is saved before its actions start, and every action is idempotent.

use std::time::SystemTime;

use metainfer_knowledge::race::{Claim, RaceError};
use metainfer_knowledge::{Change, Published, Writer, race};
use metainfer_util::StopFlag;
use serde_json::json;

use super::attempt::{NoteRecord, RoundResult, Strategy};
use super::job::Job;
use super::{
    Action, Ending, EntryReason, Event, LearnError, Outcome, Progress, Result, Roles, Round, State, Work, notes,
};
use crate::gates::{Candidate, Report};
use crate::loops::{self, files};

/// Runs the gates.
pub(super) type GateFunction<'a> = dyn Fn(&Candidate, &StopFlag, &mut dyn FnMut(Progress)) -> Result<Report> + 'a;

pub(super) struct Driver<'a> {
    pub(super) job: Job<'a>,
    pub(super) roles: &'a mut dyn Roles,
    pub(super) run_gates: &'a GateFunction<'a>,
    pub(super) progress: &'a mut dyn FnMut(Progress),
}

impl Driver<'_> {
    pub(super) fn run(mut self) -> Result<Ending> {
        let Job { target, options, stop, .. } = self.job;
        let store = self.job.get_store();
        let entry_reason = if options.again { EntryReason::Manual } else { EntryReason::CoverageFail };
        let mut state = store.load_unfinished(target)?.unwrap_or_else(|| State::new(target.label(), entry_reason));
        state.target = Some(target.id().into());
        store.suspend_other_race(target)?;

        let error = match self.run_state_machine(&mut state) {
            Ok(outcome) => {
                let reason = (outcome == Outcome::GaveUp).then_some(state.diagnosis_notes);
                return Ok(Ending { rounds: state.rounds, reason, ..self.job.create_ending(outcome, state.winner) });
            }
            Err(_) if stop.is_stopped() => LearnError::Stopped,
            Err(error) => error,
        };
        let (_, actions) = state.step(Event::Pause(error.to_string()), &options.caps, SystemTime::now())?;
        if let [Action::Log(decision)] = &actions[..]
            && let Err(log_error) = store.append_decision(decision)
        {
            tracing::warn!("{log_error}");
        }
        Err(error)
    }

    fn run_state_machine(&mut self, state: &mut State) -> Result<Outcome> {
        let (store, mut event) = (self.job.get_store(), Event::Start);
        loop {
            let (next, actions) = state.step(event, &self.job.options.caps, SystemTime::now())?;
            store.save_state(&next)?;
            *state = next;
            if let Some(outcome) = state.outcome.filter(|_| actions.is_empty()) {
                return Ok(outcome);
            }
            let mut next_event = None;
            for action in actions {
                if self.job.stop.is_stopped() {
                    return Err(LearnError::Stopped);
                }
                next_event = self.execute_action(action, state)?;
            }
            event = store.require_event(next_event)?;
        }
    }

    fn execute_action(&mut self, action: Action, state: &State) -> Result<Option<Event>> {
        let store = self.job.get_store();
        match action {
            Action::Pull => return self.pull().map(Some),
            Action::Attempt(round) => return self.run_attempt(round, state).map(Some),
            Action::Claim(round) => return self.claim(round).map(Some),
            Action::Finish(_) => return self.finish().map(Some),
            Action::PublishDraft(round) => self.publish_note(round, "draft")?,
            Action::PublishIssue(round) => self.publish_note(round, "issue")?,
            Action::PublishSummary(round, decision) => {
                let report =
                    files::read::<RoundResult>(&store.get_result_path(round))?.and_then(|result| result.report);
                let change = notes::create_summary(&self.job, round, state, &decision, report.as_ref());
                self.publish(round, "summary", change)?;
            }
            Action::Log(decision) => {
                store.append_decision(&decision)?;
                (self.progress)(Progress::Decided(decision));
            }
        }
        Ok(None)
    }

    fn pull(&mut self) -> Result<Event> {
        let job = self.job;
        let winner = self.retry_while_unreachable(|| {
            job.workspace.sync()?;
            job.get_race().winner()
        })?;
        let snapshot = job.workspace.snapshot()?;
        (self.progress)(Progress::Pulled(snapshot.id().to_string()));
        if let Some(victory) = winner {
            return Ok(Event::Lost(victory.machine));
        }
        let last_round = loops::find_last_round::<State>(job.workspace, &snapshot)?;
        Ok(Event::Open { knowledge: snapshot.id().to_string(), last_round })
    }

    fn publish_note(&mut self, round: Round, kind: &'static str) -> Result<()> {
        let NoteRecord { change, .. } = files::read_required(&self.job.get_store().get_note_path(round))?;
        self.publish(round, kind, change)
    }

    fn publish(&mut self, round: Round, kind: &'static str, change: Change) -> Result<()> {
        let pushed = self.job.workspace.publish(Writer::Learner, change)? == Published::Pushed;
        (self.progress)(Progress::Published { round, kind, pushed });
        Ok(())
    }

    fn claim(&mut self, round: Round) -> Result<Event> {
        let store = self.job.get_store();
        let Strategy { work, .. } = files::read_required(&store.get_strategy_path(round))?;
        let RoundResult { report, claim_id, failure, .. } = files::read_required(&store.get_result_path(round))?;
        let mut claim = Claim::new(claim_id);
        (claim.recipe, claim.source) = match work {
            Work::Recipe { toml, .. } => (Some(toml), None),
            Work::Server { source, .. } => (None, Some(source)),
            Work::Nothing { .. } => (None, None),
        };
        let (Some(report), None) = (report, failure) else {
            return Err(store.create_state_error("`pending` claims a round that did not pass the gates").into());
        };
        claim.evidence = json!(report.redacted());
        self.job.workspace.redact_json(&mut claim.evidence);
        claim.regression = report.regression();
        claim.round = round.to_string();

        (self.progress)(Progress::Claiming(round));
        let race = self.job.get_race();
        let verdict = self.retry_while_unreachable(|| race.claim(&claim))?;
        (self.progress)(Progress::Claimed(round));
        Ok(match verdict {
            race::Verdict::Won(victory) => Event::Won(victory.machine),
            race::Verdict::Lost(victory) => Event::Lost(victory.machine),
            race::Verdict::Revoked => Event::Revoked,
        })
    }

    /// Waits for queued notes to be pushed, since a rented machine may be deleted soon. A failure does not change the
    /// outcome.
    fn finish(&mut self) -> Result<Event> {
        let workspace = self.job.workspace;
        let synced = match workspace.queued()? {
            0 => workspace.sync().map_err(RaceError::from),
            _ => self.retry_while_unreachable(|| Ok(workspace.sync()?)),
        };
        match synced {
            Err(error) if error.is_temporary() => {
                let queued_count = workspace.queued()?;
                tracing::warn!("{error}; {queued_count} notes are queued; push them with `metainfer knowledge sync`");
            }
            synced => drop(synced?),
        }
        Ok(Event::Finished)
    }

    fn retry_while_unreachable<T>(&mut self, operation: impl Fn() -> Result<T, RaceError>) -> Result<T, RaceError> {
        let report_retry = |error: &RaceError| (self.progress)(Progress::Waiting(error.to_string()));
        loops::retry_while_unreachable(self.job.options.patience, self.job.stop, report_retry, operation)
    }
}
