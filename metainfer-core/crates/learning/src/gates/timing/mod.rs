//! Benchmarks servers over HTTP, and tests whether one is significantly faster than another.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_learning::gates}; }
//! use metainfer_core::StopFlag;
//! use metainfer_core::gates::timing::{self, Entrant, Goal, Workload};
//! use metainfer_core::gates::{Candidate, GateOptions};
//!
//! # fn main() -> Result<(), timing::TimingError> {
//! let server = |directory: &str| Entrant::new(Candidate::Folder(directory.into()), GateOptions::default());
//! let (model, workload, stop) = ("models/mine".as_ref(), Workload::default(), StopFlag::default());
//! let comparison = timing::compare(model, &server("old"), &server("new"), &workload, Goal::Throughput, &stop)?;
//! println!("{:+.1}%: {}", comparison.gain * 100.0, comparison.conclusion);
//! # Ok(())
//! # }
//! ```

mod audit;
mod prompt_generator;
mod run;
mod session;
mod verdict;
mod workload;

use std::path::Path;

pub use metainfer_knowledge::tuned::kpi::{Goal, Kpi};
use metainfer_util::StopFlag;
use serde::{Deserialize, Serialize};

use self::audit::{Auditor, TimedOutputs};
use self::prompt_generator::PromptGenerator;
use self::session::{BenchmarkSession, Side};
use self::verdict::NextStep;
pub use self::verdict::{Conclusion, Pair};
pub use self::workload::{Workload, WorkloadError};
use super::{Candidate, GateOptions};

/// Runs of a server that is measured alone.
const RUN_COUNT: usize = 3;
/// Number of differing outputs to verify. It is higher if the gain would be accepted.
const AUDIT_COUNT: usize = 2;
const AUDIT_COUNT_ON_GAIN: usize = 8;

/// A server to benchmark.
#[derive(Clone, Debug)]
pub struct Entrant {
    /// The server.
    pub candidate: Candidate,
    /// How it is started.
    pub options: GateOptions,
}

impl Entrant {
    /// `candidate`, started with `options`.
    pub fn new(candidate: Candidate, options: GateOptions) -> Self {
        Self { candidate, options }
    }
}

/// What [`compare`] found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Comparison {
    /// The medians of the baseline's runs in the last stage.
    pub baseline: Kpi,
    /// The medians of the candidate's runs in the last stage.
    pub candidate: Kpi,
    /// How much better the candidate was for the goal, in the last stage: 0.05 is 5%.
    pub gain: f64,
    /// Whether the conclusion is [`Conclusion::Shown`].
    pub shown: bool,
    /// The outcome of the comparison.
    pub conclusion: Conclusion,
    /// The first stage.
    pub screening: Vec<Pair>,
    /// The second stage, after restarting both sides. Empty if the first found no gain.
    pub confirmation: Vec<Pair>,
    /// Whether only one side was loaded at a time.
    pub took_turns: bool,
}

impl Comparison {
    /// The runs that decided the conclusion.
    pub(crate) fn get_last_stage(&self) -> &[Pair] {
        if self.confirmation.is_empty() { &self.screening } else { &self.confirmation }
    }
}

/// An error that prevents a measurement.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TimingError {
    /// The candidate failed or returned invalid output. The reason quotes no prompt and no output.
    #[error("the candidate is rejected: {0}")]
    Candidate(String),
    /// The baseline, or the model itself, cannot run the workload.
    #[error("cannot time the baseline: {0}")]
    Baseline(String),
    /// The stop flag was set.
    #[error("stopped before the timing was done")]
    Stopped,
}

/// The medians of three runs of `target`, whose outputs are not verified. `model` is a directory. It blocks.
pub fn measure(model: &Path, target: &Entrant, workload: &Workload, stop: &StopFlag) -> Result<Kpi, TimingError> {
    let mut session = BenchmarkSession::new(model, [target; 2], workload, stop)?;
    let run = |_| Ok(session.run(Side::Baseline, &session.generate_requests()?)?.kpi);
    Ok(Kpi::median((0..RUN_COUNT).map(run).collect::<Result<Vec<_>, _>>()?.into_iter()))
}

/// Benchmarks the two alternately until the result is conclusive, then verifies the candidate's outputs against the
/// baseline. `model` is a directory. It blocks, and leaves no process behind.
pub fn compare(
    model: &Path,
    baseline: &Entrant,
    candidate: &Entrant,
    workload: &Workload,
    goal: Goal,
    stop: &StopFlag,
) -> Result<Comparison, TimingError> {
    let mut session = BenchmarkSession::new(model, [baseline, candidate], workload, stop)?;
    let took_turns = session.select_loading_mode();
    let (mut screening, mut confirmation, mut outputs) = (Vec::new(), Vec::new(), TimedOutputs::default());
    let conclusion = loop {
        let pairs = match verdict::decide_next_step(goal, &screening, &confirmation) {
            NextStep::Screen => &mut screening,
            NextStep::Confirm => &mut confirmation,
            NextStep::Conclude(conclusion) => break conclusion,
        };
        if pairs.is_empty() {
            session.stop_all();
        }
        let (requests, [baseline_run, candidate_run]) = session.run_pair()?;
        pairs.push(Pair { baseline: baseline_run.kpi, candidate: candidate_run.kpi });
        outputs.record(requests, baseline_run.texts, candidate_run.texts);
    };

    let shown = conclusion == Conclusion::Shown;
    if outputs.has_unverified() {
        let budget = audit::select_budget([baseline, candidate].map(|target| target.options.engine.precision));
        let client = session.ensure_started(Side::Baseline)?;
        let auditor = Auditor { baseline: &client, tokenizer: &session.generator.tokenizer, budget };
        let violation = outputs.audit(&auditor, if shown { AUDIT_COUNT_ON_GAIN } else { AUDIT_COUNT });
        if let Some(violation) = violation.map_err(|error| session.attribute_failure(Side::Baseline, error.into()))? {
            return Err(TimingError::Candidate(violation));
        }
    }
    let last = if confirmation.is_empty() { &screening } else { &confirmation };
    Ok(Comparison {
        baseline: Kpi::median(last.iter().map(|pair| pair.baseline)),
        candidate: Kpi::median(last.iter().map(|pair| pair.candidate)),
        gain: verdict::estimate_gain(goal, last),
        shown,
        conclusion,
        screening,
        confirmation,
        took_turns,
    })
}

/// Whether the second of `targets` is over 10% worse than the first after restarting both.
pub(crate) fn confirm_regression(
    model: &Path,
    targets: [&Entrant; 2],
    workload: &Workload,
    goal: Goal,
    stop: &StopFlag,
) -> Result<bool, TimingError> {
    let mut session = BenchmarkSession::new(model, targets, workload, stop)?;
    session.select_loading_mode();
    let mut pairs = Vec::new();
    loop {
        if let Some(is_confirmed) = verdict::check_regression(goal, &pairs) {
            return Ok(is_confirmed);
        }
        let [baseline, candidate] = match session.run_pair() {
            Err(TimingError::Candidate(_)) => return Ok(false),
            pair => pair?.1.map(|run| run.kpi),
        };
        pairs.push(Pair { baseline, candidate });
    }
}

/// The peak load that a workload puts on a server.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkloadLimits {
    pub concurrency: usize,
    /// Prompt and completion tokens of the longest concurrent requests.
    pub concurrent_tokens: usize,
    pub completion_tokens: usize,
}

/// `None` if the model cannot run the workload, which [`measure`] reports.
pub(crate) fn compute_limits(model: &Path, workload: &Workload) -> Option<WorkloadLimits> {
    let generator = PromptGenerator::new(model, workload).ok()?;
    let requests = generator.generate_requests().ok()?;
    let mut lengths: Vec<_> = requests.iter().map(|request| request.prompt.len() + request.tokens).collect();
    lengths.sort_unstable();
    Some(WorkloadLimits {
        concurrency: generator.concurrency,
        concurrent_tokens: lengths.iter().rev().take(generator.concurrency).sum(),
        completion_tokens: requests.iter().map(|request| request.tokens).max()?,
    })
}
