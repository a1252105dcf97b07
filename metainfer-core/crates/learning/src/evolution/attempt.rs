//! One round's attempt: implement, run the gates, write the note. Each stage is persisted when it ends. A peer's
//! victory cancels the attempt.

use std::time::Instant;

use metainfer_knowledge::layout::MODELS;
use metainfer_knowledge::race::{Claim, RaceKind};
use metainfer_knowledge::{Change, coverage, to_safe_name};
use metainfer_model::{Recipe, recipe};
use metainfer_util::StopFlag;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::driver::Driver;
use super::job::Job;
use super::{Brief, Cost, Diagnosis, Event, LearnError, Phase, Progress, Result, Round, State, Work, notes};
use crate::gates::{Candidate, Report};
use crate::loops::{LoopState, files};

const TIME_LIMIT_MESSAGE: &str = "the round exceeded the time limit";

/// `strategies/evo-NNN.json`: the round's inputs and its candidate.
#[derive(Serialize, Deserialize)]
pub(super) struct Strategy {
    phase: Phase,
    target: String,
    knowledge: serde_json::Value,
    pub(super) work: Work,
    cost: Cost,
}

/// `results/evo-NNN.json`: the gates' result.
#[derive(Serialize, Deserialize)]
pub(super) struct RoundResult {
    pub(super) failure: Option<String>,
    pub(super) report: Option<Report>,
    /// Persisted before the claim, so that a repeated claim is idempotent.
    pub(super) claim_id: String,
    cost: Cost,
}

/// `results/evo-NNN.note.json`: the round's draft or issue, ready to be pushed, and its cost.
#[derive(Serialize, Deserialize)]
pub(super) struct NoteRecord {
    pub(super) change: Change,
    cost: Cost,
}

/// The reason why `report` does not qualify for a victory, if any.
pub(super) fn find_failure(report: &Report, kind: RaceKind) -> Option<String> {
    match report.failures().next() {
        Some((gate, check)) => Some(format!("{gate}, {}: {}", check.name, check.summary)),
        None if report.passed && (report.proves_recipe || kind == RaceKind::Server) => None,
        None => Some(format!("the gates, run at {}, do not prove the recipe", report.precision)),
    }
}

/// Converts `work` to a candidate for the gates, or returns why it is invalid. A server is written to the temporary
/// directory exactly as a victory would publish it.
pub(super) fn create_candidate(brief: &Brief, work: &Work) -> Result<Result<(Candidate, Option<TempDir>), String>> {
    Ok(match (work, brief.target.kind()) {
        (Work::Nothing { cause, .. }, _) => Err(cause.clone()),
        (Work::Recipe { toml, .. }, RaceKind::Recipe) => match Recipe::parse(toml) {
            // Otherwise the engine would fall back to a shipped recipe, and the gates would pass an untested one.
            Ok(recipe) => coverage::resolve_recipe(&brief.model, std::slice::from_ref(&recipe))?
                .map(|_| (Candidate::BuiltIn { recipes: vec![recipe] }, None)),
            Err(error) => Err(error),
        }
        .map_err(|error| error.to_string()),
        (Work::Server { source, .. }, RaceKind::Server) => {
            let directory = files::create_temporary_directory()?;
            source.write(directory.path())?;
            Ok((Candidate::Folder(directory.path().into()), Some(directory)))
        }
        (_, kind) => Err(format!("the race requires a {kind}, but the work is of another kind")),
    })
}

impl Driver<'_> {
    pub(super) fn run_attempt(&mut self, round: Round, state: &State) -> Result<Event> {
        let Job { workspace, model, target, options, stop, .. } = self.job;
        (self.progress)(Progress::Began(round));
        let brief = Brief {
            round,
            machine: workspace.machine_id().into(),
            target: target.clone(),
            model: model.into(),
            engine: self.job.get_store().get_engine_directory(),
            known: self.load_known_recipes()?,
            diagnosis: state.diagnosis_notes.clone(),
            budget: options.caps.spend - state.spend,
            stop: StopFlag::default(),
        };
        let watch = self.job.get_race().watch(options.watch_interval, brief.stop.clone())?;
        let (start_time, seconds_left) = (Instant::now(), options.caps.time.as_secs_f64() - state.seconds);
        let should_stop = || stop.is_stopped() || start_time.elapsed().as_secs_f64() > seconds_left;
        let outcome = brief.stop.raise_when(should_stop, || self.run_stages(&brief, state));
        if let Some(victory) = watch.winner() {
            return Ok(Event::Lost(victory.machine));
        }
        let (failure, cost) = match outcome {
            Err(_) if brief.stop.is_stopped() && !stop.is_stopped() => self.record_timeout(&brief, start_time)?,
            outcome => outcome?,
        };
        (self.progress)(Progress::Attempted(round, failure.clone().map_or(Ok(()), Err)));
        Ok(failure.map_or(Event::Passed(cost), |cause| Event::Failed(cause, cost)))
    }

    fn run_stages(&mut self, brief: &Brief, state: &State) -> Result<(Option<String>, Cost)> {
        let (store, round) = (self.job.get_store(), brief.round);
        let Strategy { work, cost: build_cost, .. } = files::read_or_compute(&store.get_strategy_path(round), || {
            store.clear_engine_directory(round)?;
            let (work, cost) = self.run_with_cost(brief, |driver| driver.roles.implement(brief))?;
            let work = self.job.redact_work(work);
            let (target, knowledge) = (brief.target.id().into(), state.knowledge_snapshot.clone());
            Ok::<_, LearnError>(Strategy { phase: round.phase, target, knowledge, work, cost })
        })?;
        let RoundResult { failure, report, cost: gate_cost, .. } =
            files::read_or_compute(&store.get_result_path(round), || {
                let ((failure, report), cost) =
                    self.run_with_cost(brief, |driver| driver.evaluate_work(brief, &work))?;
                Ok::<_, LearnError>(RoundResult { failure, report, claim_id: Claim::unique_id(), cost })
            })?;

        let report = report.as_ref().map(Report::redacted);
        let mut store_note = |create_note: &dyn Fn(&mut Self) -> Result<Change>| {
            let create_record =
                || self.run_with_cost(brief, create_note).map(|(change, cost)| NoteRecord { change, cost });
            files::read_or_compute(&store.get_note_path(round), create_record).map(|record| record.cost)
        };
        let note_cost = match (&failure, &report) {
            (None, Some(report)) if round.phase.open_source() => store_note(&|driver| {
                Ok(notes::create_draft(brief, &work, &driver.roles.consolidate(brief, &work, report)?, report))
            })?,
            (Some(cause), _) if round.phase != Phase::AttemptWithoutOpenSource => store_note(&|driver| {
                let diagnosis = driver.roles.analyze(brief, &work, cause, report.as_ref())?;
                Ok(notes::create_issue(brief, cause, &diagnosis, report.as_ref()))
            })?,
            _ => Cost::default(),
        };
        let sum = |part: fn(Cost) -> f64| part(build_cost) + part(gate_cost) + part(note_cost);
        Ok((failure, Cost { seconds: sum(|cost| cost.seconds), spend: sum(|cost| cost.spend) }))
    }

    /// Runs `stage` and measures its cost. The result of an interrupted stage is discarded, since the interruption may
    /// have caused a failure.
    fn run_with_cost<T>(&mut self, brief: &Brief, stage: impl FnOnce(&mut Self) -> Result<T>) -> Result<(T, Cost)> {
        let start_time = Instant::now();
        let output = stage(self)?;
        if brief.stop.is_stopped() || self.job.stop.is_stopped() {
            return Err(LearnError::Stopped);
        }
        Ok((output, Cost { seconds: start_time.elapsed().as_secs_f64(), spend: self.take_cost_usd() }))
    }

    fn take_cost_usd(&mut self) -> f64 {
        Some(self.roles.take_spend()).filter(|spend| spend.is_finite()).unwrap_or(0.0)
    }

    fn evaluate_work(&mut self, brief: &Brief, work: &Work) -> Result<(Option<String>, Option<Report>)> {
        let (candidate, _directory) = match create_candidate(brief, work)? {
            Ok(candidate) => candidate,
            Err(cause) => return Ok((Some(cause), None)),
        };
        (self.progress)(Progress::Built(brief.round));
        let (mut report, kind) = ((self.run_gates)(&candidate, &brief.stop, self.progress)?, brief.target.kind());
        if find_failure(&report, kind).is_none()
            && let Some(review) = self.roles.review(brief, work, &report.redacted())?
        {
            report = report.with_review(review.agrees, &review.why);
            // The reviewer saw no held-out case, so its reasons may be published.
            return Ok((find_failure(&report, kind).map(|cause| format!("{cause}: {}", review.why)), Some(report)));
        }
        Ok((find_failure(&report, kind), Some(report)))
    }

    fn record_timeout(&mut self, brief: &Brief, start_time: Instant) -> Result<(Option<String>, Cost)> {
        let cost = Cost { seconds: start_time.elapsed().as_secs_f64(), spend: self.take_cost_usd() };
        let diagnosis =
            Diagnosis::new(format!("{}：超时", brief.target.model_type()), "用完了时间上限，这一轮被中止。");
        let change = notes::create_issue(brief, TIME_LIMIT_MESSAGE, &diagnosis, None);
        let store = self.job.get_store();
        let failure = Some(TIME_LIMIT_MESSAGE.to_owned());
        let result = RoundResult { failure: failure.clone(), report: None, claim_id: String::new(), cost };
        files::write(&store.get_result_path(brief.round), &result)?;
        files::write(&store.get_note_path(brief.round), &NoteRecord { change, cost })?;
        Ok((failure, cost))
    }

    /// Reads the remote's commit rather than the work tree, so that a verification round uses only what peers can pull.
    fn load_known_recipes(&self) -> Result<Vec<Recipe>> {
        let Job { workspace, target, .. } = self.job;
        let snapshot = workspace.snapshot()?;
        let directory = format!("{MODELS}/{}/drafts", to_safe_name(target.model_type()));
        let own_prefix = format!("{directory}/{}+", to_safe_name(workspace.machine_id()));
        let (mut own_drafts, mut other_drafts) = (Vec::new(), Vec::new());
        for path in snapshot.list(&directory)?.into_iter().filter(|path| path.ends_with(".toml")) {
            let bytes = snapshot.read(&path)?.unwrap_or_default();
            let Some(recipe) = coverage::parse(&path, &String::from_utf8_lossy(&bytes)) else { continue };
            match path.strip_prefix(&own_prefix).and_then(State::parse_round_number) {
                Some(number) => own_drafts.push((number, recipe)),
                None => other_drafts.push(recipe),
            }
        }
        own_drafts.sort_by_key(|(number, _)| *number);
        let mut known: Vec<_> = own_drafts.into_iter().rev().map(|(_, recipe)| recipe).collect();
        known.extend([coverage::recipes(workspace)?, other_drafts, recipe::get_shipped_recipes().to_vec()].concat());
        Ok(known)
    }
}
