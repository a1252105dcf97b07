//! Runs the gates and the benchmarks for the driver.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::entry::Job;
use super::search::SearchSpace;
use super::state_machine::LARGE_LOSS;
use super::{Build, Kpi, Measurement, Progress, Result, TuneError};
use crate::gates::timing::{Entrant, TimingError};
use crate::gates::{Candidate, GateOptions, Report, timing};
use crate::loops::{GateRunner, files};
use crate::reference::Reference;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(15);

/// The measurement, and every run for the round's result file.
pub(super) type BenchmarkResult = (Measurement, Value);

/// The inner error rejects the candidate. The outer error pauses the loop.
pub(super) type Evaluated<T> = Result<Result<T, String>>;

pub(super) trait Evaluator {
    fn run_gates(&self, build: &Build, progress: &mut dyn FnMut(Progress)) -> Evaluated<Report>;
    fn measure(&self, baseline: &Build, progress: &mut dyn FnMut(Progress)) -> Result<Kpi>;
    fn compare(&self, old: &Build, new: &Build, progress: &mut dyn FnMut(Progress)) -> Evaluated<BenchmarkResult>;
}

pub(super) struct GateEvaluator<'a> {
    pub(super) job: Job<'a>,
    pub(super) reference: &'a Reference,
    /// `None` when a server is tuned.
    pub(super) space: Option<&'a SearchSpace>,
}

impl GateEvaluator<'_> {
    /// A server is written to the returned temporary directory, so that exactly the stored source runs.
    fn create_benchmark_target(&self, build: &Build) -> Result<(Entrant, TempDir)> {
        let Job { workspace, options, .. } = self.job;
        let directory = files::create_temporary_directory()?;
        let mut gate_options = GateOptions {
            engine: options.engine.clone(),
            sandbox: options.sandbox,
            hidden: self.reference.list_held_out_files().into_iter().chain(workspace.get_remote_directory()).collect(),
            stands_alone: true,
            workspace: Some(workspace.folder().into()),
            python: options.reference.python.clone(),
            ..GateOptions::default()
        };
        let candidate = match build {
            Build::Settings(settings) => {
                settings.apply(&mut gate_options.engine).map_err(|error| TuneError::Baseline(error.to_string()))?;
                Candidate::BuiltIn { recipes: Vec::new() }
            }
            Build::Server(source) => {
                source.write(directory.path().join("server"))?;
                Candidate::Folder(directory.path().join("server"))
            }
        };
        Ok((Entrant { candidate, options: gate_options }, directory))
    }
}

impl Evaluator for GateEvaluator<'_> {
    fn run_gates(&self, build: &Build, progress: &mut dyn FnMut(Progress)) -> Evaluated<Report> {
        let Job { workspace, model, target, stop, .. } = self.job;
        if let (Some(space), Some(settings)) = (self.space, build.settings()) {
            let (subject, check) = (format!("perplexity of {build}"), || space.check_quality(settings, stop));
            if let Err(rejection) = run_with_progress(&subject, PROGRESS_INTERVAL, progress, check) {
                return Ok(Err(rejection));
            }
        }
        let (Entrant { candidate, options }, _directory) = self.create_benchmark_target(build)?;
        let runner = GateRunner { workspace, model, target, reference: self.reference, stop };
        let report = runner.run::<TuneError>(&candidate, options, |result| progress(Progress::Gate(result)))?;
        // A reference failure is not the candidate's fault, and would roll back every later candidate at full cost.
        if let Some((_, check)) = report.failures().find(|(_, check)| check.name == "reference") {
            let reason = check.detail.as_deref().unwrap_or(&check.summary);
            let message = format!("the reference failed, so the candidate was not evaluated: {reason}");
            return Err(TuneError::Invalid(message));
        }
        Ok(Ok(report))
    }

    fn measure(&self, baseline: &Build, progress: &mut dyn FnMut(Progress)) -> Result<Kpi> {
        let (Job { model, options, stop, .. }, (benchmark_target, _directory)) =
            (self.job, self.create_benchmark_target(baseline)?);
        let subject = format!("baseline ({baseline})");
        progress(Progress::Measuring { subject: subject.clone(), elapsed_seconds: 0 });
        let measure = || timing::measure(model, &benchmark_target, &options.workload, stop);
        run_with_progress(&subject, PROGRESS_INTERVAL, progress, measure).map_err(to_baseline_error)
    }

    fn compare(&self, old: &Build, new: &Build, progress: &mut dyn FnMut(Progress)) -> Evaluated<BenchmarkResult> {
        let Job { model, options, stop, .. } = self.job;
        let subject = format!("candidate ({new}) against baseline ({old})");
        let ((old, _old_directory), (new, _new_directory)) =
            (self.create_benchmark_target(old)?, self.create_benchmark_target(new)?);
        let compare = || timing::compare(model, &old, &new, &options.workload, options.goal, stop);
        let comparison = match run_with_progress(&subject, PROGRESS_INTERVAL, progress, compare) {
            Err(rejected @ TimingError::Candidate(_)) => return Ok(Err(rejected.to_string())),
            compared => compared.map_err(to_baseline_error)?,
        };
        // A large loss is published as an issue, so it needs a confirmation as a gain does.
        let confirm = || timing::confirm_regression(model, [&old, &new], &options.workload, options.goal, stop);
        let subject = format!("{subject} again to confirm a regression");
        let is_confirmed = comparison.shown
            || comparison.gain < LARGE_LOSS
                && run_with_progress(&subject, PROGRESS_INTERVAL, progress, confirm).map_err(to_baseline_error)?;
        let measurement = Measurement::new(comparison.baseline, comparison.candidate, comparison.gain, is_confirmed);
        Ok(Ok((measurement, json!(comparison))))
    }
}

fn to_baseline_error(error: TimingError) -> TuneError {
    match error {
        TimingError::Baseline(reason) | TimingError::Candidate(reason) => {
            TuneError::Baseline(format!("it cannot run the workload: {reason}"))
        }
        TimingError::Stopped => TuneError::Stopped,
    }
}

/// Runs `measure` on another thread, and reports [`Progress::Measuring`] every `interval` until it returns.
fn run_with_progress<T: Send>(
    subject: &str,
    interval: Duration,
    progress: &mut dyn FnMut(Progress),
    measure: impl FnOnce() -> T + Send,
) -> T {
    let (start, (sender, receiver)) = (Instant::now(), mpsc::channel::<()>());
    let dispatch = tracing::dispatcher::get_default(Clone::clone);
    std::thread::scope(|scope| {
        let worker = scope.spawn(move || {
            // Dropped on return or panic, which ends the loop below.
            let _sender = sender;
            tracing::dispatcher::with_default(&dispatch, measure)
        });
        while receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
            progress(Progress::Measuring { subject: subject.into(), elapsed_seconds: start.elapsed().as_secs() });
        }
        worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_is_reported_repeatedly_until_the_measurement_returns() {
        let (sender, receiver) = mpsc::channel();
        let mut send_line = |step: Progress| drop(sender.send(step.to_string()));
        let wait_for_lines = move || [(); 2].map(|()| receiver.recv_timeout(Duration::from_secs(60)).unwrap());
        let lines = run_with_progress("baseline (threads=2)", Duration::from_millis(1), &mut send_line, wait_for_lines);
        assert!(lines.iter().all(|line| line.starts_with("  measuring baseline (threads=2)")), "{lines:?}");
    }
}
