//! Executes the state machine's actions. The state is saved before its actions start, and every action is idempotent.

use std::time::SystemTime;

use metainfer_knowledge::layout::ISSUES;
use metainfer_knowledge::{Change, KnowledgeError, Published, Snapshot, Workspace, Writer, compute_short_hash};

use super::entry::Job;
use super::evaluator::Evaluator;
use super::store::{PreparedNote, RoundResult, Start, Strategy};
use super::{
    Action, Build, Decision, End, Ending, Event, Progress, Proposer, Result, Round, State, TuneError, Verdict, notes,
    peers,
};
use crate::loops::{self, files, retry_while_unreachable};

pub(super) struct Driver<'a> {
    pub(super) job: Job<'a>,
    pub(super) proposer: &'a mut dyn Proposer,
    pub(super) evaluator: &'a dyn Evaluator,
    pub(super) progress: &'a mut dyn FnMut(Progress),
}

impl Driver<'_> {
    /// `start` is called only when the task is new. It returns the first baseline, and what obtaining that cost.
    pub(super) fn run(
        mut self,
        start: impl FnOnce(&mut dyn FnMut(Progress)) -> Result<(Build, f64)>,
    ) -> Result<Ending> {
        let Job { task, target, options, stop, .. } = self.job;
        let store = self.job.get_store();
        let mut state = store.load_task_state(task, target.label(), options.goal)?;
        if state.kpi().is_none() {
            let (build, cost_usd) = start(self.progress)?;
            files::write(&store.get_start_path(task), &Start { build })?;
            state.spend += cost_usd;
        } else {
            self.report_baseline(&state)?;
        }
        let mut rounds = 0;
        let end = match self.run_state_machine(&mut state, &mut rounds) {
            Ok(end) => end,
            Err(error) => {
                let error = if stop.is_stopped() { TuneError::Stopped } else { error };
                if let [Action::Log(pause)] = &state.step(Event::Pause(error.to_string()), SystemTime::now())?.1[..]
                    && let Err(log_error) = store.append_decision(pause)
                {
                    tracing::warn!("{log_error}");
                }
                match error {
                    TuneError::Stopped => End::Stopped,
                    error => return Err(error),
                }
            }
        };
        let (baseline_kpi, baseline) = (state.kpi().ok_or(TuneError::Stopped)?, store.load_baseline(&state)?);
        self.push_queued_notes()?;
        Ok(Ending {
            end,
            rounds,
            baseline_kpi,
            baseline_iter_id: state.baseline_round().map(|round| round.to_string()),
            total_gain: state.total_gain,
            settings: baseline.settings().cloned(),
            server: matches!(baseline, Build::Server(_)).then(|| store.get_server_directory(&state)),
            spend: self.compute_total_cost(&state),
            history: state.decisions(),
        })
    }

    fn run_state_machine(&mut self, state: &mut State, rounds: &mut u32) -> Result<End> {
        let (store, mut event, mut unmetered_rounds) = (self.job.get_store(), Event::Start, 0);
        loop {
            unmetered_rounds +=
                u32::from(matches!(&event, Event::Tried(trial) if trial.spend == 0.0 && trial.rival.is_none()));
            let (was_a_round, was_waiting) = (matches!(event, Event::Tried(_)), state.is_waiting());
            let is_established = matches!(event, Event::Established(_));
            let (next, actions) = state.step(event, SystemTime::now())?;
            store.save_state(&next)?;
            let kind = std::mem::replace(state, next).kind;
            *rounds += u32::from(was_a_round);
            if is_established {
                self.report_baseline(state)?;
            } else if state.is_waiting() && !was_waiting && self.job.options.rounds.is_none() {
                (self.progress)(Progress::Waiting);
            }
            let mut next_event = None;
            for (completed_count, action) in actions.into_iter().enumerate() {
                if let Some(end) = self.find_stop_reason(&action, state, *rounds, unmetered_rounds) {
                    // Otherwise the next start would repeat the completed actions and their progress events.
                    state.pending.drain(..completed_count);
                    store.save_state(state)?;
                    return Ok(end);
                }
                let is_verdict = matches!(action, Action::Log(_));
                next_event = self.execute_action(action, state)?;
                if is_verdict && was_a_round && state.kind != kind {
                    (self.progress)(Progress::ChangedKind(state.kind));
                }
            }
            event = store.require_event(next_event)?;
        }
    }

    /// Checks the stop flag and limits before `action`. Actions that follow a verdict are never deferred.
    fn find_stop_reason(&self, action: &Action, state: &State, rounds: u32, unmetered_rounds: u32) -> Option<End> {
        let limit = self.job.options.rounds;
        match action {
            Action::Pull | Action::Attempt(..) | Action::Wait if self.job.stop.is_stopped() => Some(End::Stopped),
            Action::Pull | Action::Attempt(..) if limit.is_some_and(|limit| rounds >= limit) => Some(End::Rounds),
            Action::Attempt(round, _) if self.is_blocked_by_spend_limit(*round, state) => Some(End::Spend),
            // Without this check, an agent that reports neither cost nor tokens would never reach the spend limit.
            Action::Pull | Action::Attempt(..)
                if limit.is_none()
                    && self.job.options.agent.is_some()
                    && f64::from(unmetered_rounds) >= self.job.max_spend =>
            {
                tracing::warn!("the agent reported no cost in {unmetered_rounds} rounds, which count as $1 each");
                Some(End::Spend)
            }
            Action::Wait if limit.is_some() => Some(End::NothingLeft),
            _ => None,
        }
    }

    fn execute_action(&mut self, action: Action, state: &State) -> Result<Option<Event>> {
        let (job, store) = (self.job, self.job.get_store());
        match action {
            Action::Establish => return self.establish_baseline(state).map(Some),
            Action::Pull => return self.pull().map(Some),
            Action::Wait => {
                job.workspace.pause(job.options.poll_interval);
                return self.pull().map(Some);
            }
            Action::Attempt(round, kind) => return self.run_attempt(round, kind, state).map(Some),
            Action::PublishExperience(round, decision) | Action::PublishIssue(round, decision) => {
                return self.publish_note(round, &decision, state).map(Some);
            }
            Action::Log(decision) => {
                store.append_decision(&decision)?;
                (self.progress)(Progress::Decided(decision));
            }
            Action::PublishWinner(round) => {
                let (strategy, result) = self.load_round_files(round)?;
                let is_server = strategy.offer.is_server();
                // The change contains a timestamp, so it is stored for a restart to push the same content.
                let PreparedNote { change, .. } = files::read_or_compute(&store.get_winner_path(round), || {
                    peers::create_winner_change(&job, round, strategy, result)
                        .map(|change| PreparedNote { change, spend: 0.0 })
                })?;
                self.publish(round, if is_server { "patch" } else { "settings" }, change)?;
                self.report_baseline(state)?;
            }
            Action::PublishSummary(round, decision) => {
                let change = notes::create_summary(&job, round, &decision, &self.load_round_files(round)?.1);
                self.publish(round, "summary", change)?;
            }
            // An agent may have left an undeletable directory, which must not stop tuning.
            Action::Forget(round) => store.remove_round_files(round).unwrap_or_else(|error| tracing::warn!("{error}")),
        }
        Ok(None)
    }

    fn load_round_files(&self, round: Round) -> Result<(Strategy, RoundResult)> {
        let store = self.job.get_store();
        let strategy = files::read_required(&store.get_strategy_path(round))?;
        Ok((strategy, files::read_required(&store.get_result_path(round))?))
    }

    fn report_baseline(&mut self, state: &State) -> Result<()> {
        let store = self.job.get_store();
        let baseline = store.load_baseline(state)?;
        if let Some(kpi) = state.kpi() {
            (self.progress)(Progress::Baseline(baseline.to_string(), kpi));
        }
        if let Build::Server(source) = &baseline {
            (self.progress)(Progress::Kept(store.save_server(state, source)?));
        }
        Ok(())
    }

    fn pull(&mut self) -> Result<Event> {
        let workspace = self.job.workspace;
        sync(workspace)?;
        let snapshot = workspace.snapshot()?;
        let last_round = loops::find_last_round::<State>(workspace, &snapshot)?;
        Ok(Event::Pulled { knowledge: compute_knowledge_hash(&snapshot)?, last_round })
    }

    fn publish_note(&mut self, round: Round, decision: &Decision, state: &State) -> Result<Event> {
        let PreparedNote { change, spend } =
            self.run_stage_once(&self.job.get_store().get_note_path(round), |driver| {
                let (strategy, result) = driver.load_round_files(round)?;
                let facts = notes::format_facts(&driver.job, decision, &strategy, &result);
                let lesson = driver.proposer.summarize(&driver.create_brief(round, decision.kind, state)?, &facts)?;
                let change = notes::create_note(&driver.job, round, decision, &result, &lesson, &facts);
                Ok(PreparedNote { change, spend: driver.take_cost_usd() })
            })?;
        self.publish(round, if decision.verdict == Verdict::Advance { "experience" } else { "issue" }, change)?;
        Ok(Event::Written(spend))
    }

    fn publish(&mut self, round: Round, kind: &'static str, change: Change) -> Result<()> {
        let pushed = self.job.workspace.publish(Writer::Tuner, change)? == Published::Pushed;
        (self.progress)(Progress::Published { round, kind, pushed });
        Ok(())
    }

    /// Waits for queued notes to be pushed, since a rented machine may be deleted soon. A failure does not change the
    /// result.
    fn push_queued_notes(&self) -> Result<()> {
        let Job { workspace, options, stop, .. } = self.job;
        if workspace.queued()? > 0 {
            let _ = retry_while_unreachable(options.patience, stop, |_| (), || Ok(workspace.sync()?));
        }
        if let queued_count @ 1.. = workspace.queued()? {
            tracing::warn!("{queued_count} notes are queued; push them with `metainfer knowledge sync`");
        }
        Ok(())
    }
}

/// Tuning works offline, so an unreachable remote is only a warning.
pub(super) fn sync(workspace: &Workspace) -> Result<(), KnowledgeError> {
    match workspace.sync() {
        Err(error @ (KnowledgeError::Unreachable { .. } | KnowledgeError::Refused { .. })) => {
            tracing::warn!("{error}; tuning continues with the last fetched commit");
        }
        synced => drop(synced?),
    }
    Ok(())
}

/// Excludes issues and summaries, since two failing tuners would otherwise wake each other indefinitely.
fn compute_knowledge_hash(snapshot: &Snapshot) -> Result<String, KnowledgeError> {
    let mut hashes = String::new();
    for directory in ["notebooks-cn", "roles"] {
        for path in snapshot.list(directory)?.iter().filter(|path| !path.starts_with(ISSUES)) {
            // Existing files are modified only by users, who write Markdown.
            let text = if path.ends_with(".md") { snapshot.read(path)? } else { None };
            hashes += &format!("{path} {}\n", compute_short_hash(text.unwrap_or_default()));
        }
    }
    Ok(compute_short_hash(hashes))
}
