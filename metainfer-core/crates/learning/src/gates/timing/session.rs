//! Keeps the baseline and the candidate loaded as needed: both at once, or one at a time.

use std::path::Path;

use metainfer_engine::{Device, Engine, get_available_memory};
use metainfer_gpu::Gpus;
use metainfer_util::StopFlag;

use super::prompt_generator::{PromptGenerator, TimedRequest};
use super::run::{self, RunResult};
use super::{Entrant, TimingError, Workload};
use crate::gates::Candidate;
use crate::gates::candidate::RunningCandidate;
use crate::gates::report::CheckFailure;
use crate::reference::client::Client;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Baseline,
    Candidate,
}

pub(super) struct BenchmarkSession<'a> {
    model: &'a Path,
    pub generator: PromptGenerator,
    stop: &'a StopFlag,
    /// Indexed by `Side`.
    targets: [&'a Entrant; 2],
    running: [Option<RunningCandidate>; 2],
    /// Whether only one side is loaded at a time.
    is_exclusive: bool,
    /// The order of the next pair's runs.
    order: [Side; 2],
}

/// Host memory that a target needs, or `None` if it must run alone.
fn estimate_host_memory(model: &Path, Entrant { candidate, options }: &Entrant) -> Option<usize> {
    let recipes = match candidate {
        Candidate::BuiltIn { recipes } => [&recipes[..], &options.engine.recipes].concat(),
        // Its memory use is unknown, and it could slow the other server down while idle.
        Candidate::Folder(_) => return None,
        Candidate::Url(_) => return Some(0),
    };
    let mut options = options.engine.clone();
    options.recipes = recipes;
    let gpus = if options.device == Device::Cpu { Gpus::default() } else { Gpus::detect(&options.gpus) };
    let plan = Engine::plan(model.to_str()?, &options, &gpus).ok()?;
    // On a GPU the KV cache takes all remaining memory. On the CPU only used pages are committed.
    let cache_bytes = plan.cache_bytes.min(plan.weight_bytes / 2);
    (plan.device == Device::Cpu).then(|| plan.weight_bytes + plan.overhead_bytes + plan.state_bytes + cache_bytes)
}

impl<'a> BenchmarkSession<'a> {
    pub fn new(
        model: &'a Path,
        targets: [&'a Entrant; 2],
        workload: &Workload,
        stop: &'a StopFlag,
    ) -> Result<Self, TimingError> {
        let generator = PromptGenerator::new(model, workload).map_err(TimingError::Baseline)?;
        let order = [Side::Baseline, Side::Candidate];
        Ok(Self { model, generator, stop, targets, running: [None, None], is_exclusive: false, order })
    }

    /// Loads one side at a time unless both fit in memory, and returns whether it does.
    pub fn select_loading_mode(&mut self) -> bool {
        let both: Option<usize> = self.targets.iter().map(|target| estimate_host_memory(self.model, target)).sum();
        // Leaves headroom, since an engine short of memory falls back to a lower precision or a smaller cache.
        self.is_exclusive = both.is_none_or(|bytes| bytes + bytes / 4 > get_available_memory());
        self.is_exclusive
    }

    pub fn generate_requests(&self) -> Result<Vec<TimedRequest>, TimingError> {
        self.generator.generate_requests().map_err(TimingError::Baseline)
    }

    /// Runs both sides on the same new requests. The results are indexed by `Side`.
    pub fn run_pair(&mut self) -> Result<(Vec<TimedRequest>, [RunResult; 2]), TimingError> {
        let (requests, [first, second]) = (self.generate_requests()?, self.order);
        let mut runs = [self.run(first, &requests)?, self.run(second, &requests)?];
        runs.rotate_left(first as usize);
        // Alternating cancels drift, and with exclusive loading each side is loaded once per two runs.
        self.order.reverse();
        Ok((requests, runs))
    }
    /// Omits candidate output, because the reason is published.
    pub fn attribute_failure(&self, side: Side, CheckFailure { summary, detail }: CheckFailure) -> TimingError {
        match (side, detail) {
            _ if self.stop.is_stopped() => TimingError::Stopped,
            (Side::Candidate, _) => TimingError::Candidate(summary),
            (Side::Baseline, None) => TimingError::Baseline(summary),
            (Side::Baseline, Some(detail)) => TimingError::Baseline(format!("{summary} ({detail})")),
        }
    }

    /// Stops both, so that later runs do not depend on one process's memory layout.
    pub fn stop_all(&mut self) {
        self.running = [None, None];
    }

    pub fn ensure_started(&mut self, side: Side) -> Result<Client, TimingError> {
        if let Some(running) = &self.running[side as usize] {
            return Ok(running.client.clone());
        }
        if self.is_exclusive {
            self.stop_all();
        }
        let Entrant { candidate, options } = self.targets[side as usize];
        let running = RunningCandidate::start(self.model, candidate, options, self.stop).map_err(|failure| {
            // The built-in engine's error may be published. A generated server's output may not.
            let is_built_in = matches!(candidate, Candidate::BuiltIn { .. });
            self.attribute_failure(side, if is_built_in { CheckFailure::from_summary(failure) } else { failure })
        })?;
        let client = self.running[side as usize].insert(running).client.clone();
        self.run(side, &self.generator.generate_warm_up_requests().map_err(TimingError::Baseline)?)?;
        Ok(client)
    }

    pub fn run(&mut self, side: Side, requests: &[TimedRequest]) -> Result<RunResult, TimingError> {
        let client = self.ensure_started(side)?;
        run::run(&client, requests, self.generator.concurrency).map_err(|failure| self.attribute_failure(side, failure))
    }
}
