//! L1: held-out cases, sequential and batched, plus the held-out proxy models for a recipe.

use metainfer_engine::{EngineOptions, Precision};
use metainfer_model::{ModelDirectory, Recipe, RecipeError, recipe};
use metainfer_util::StopFlag;

use super::GateOptions;
use super::candidate::RunningCandidate;
use super::compare::{ErrorStats, LogprobChecker};
use super::report::{CheckFailure, CheckResult};
use super::tolerance::Tolerance;
use crate::reference::cases::{Case, CaseKind, ProxyModelCases};

/// A gate that compared fewer steps is inconclusive.
const MIN_STEPS: usize = 16;

pub(super) fn check_sequential(checker: &LogprobChecker, cases: &[Case]) -> CheckResult {
    let mut stats = ErrorStats::default();
    for (index, case) in cases.iter().enumerate().filter(|(_, case)| case.kind != CaseKind::BatchOnly) {
        stats.merge(checker.check_case(index, case)?);
    }
    stats.check_tolerance(checker.tolerance, MIN_STEPS)
}

pub(super) fn check_batched(checker: &LogprobChecker, cases: &[Case]) -> CheckResult {
    check_concurrently(checker, cases)?.check_tolerance(checker.tolerance, MIN_STEPS)
}

/// Sends all cases concurrently, each on its own connection.
pub(super) fn check_concurrently(checker: &LogprobChecker, cases: &[Case]) -> Result<ErrorStats, CheckFailure> {
    let mut stats = ErrorStats::default();
    for result in run_concurrently(cases.len(), |index| checker.check_case(index, &cases[index])) {
        stats.merge(result?);
    }
    Ok(stats)
}

pub(super) fn run_concurrently<T: Send>(
    count: usize,
    work: impl Fn(usize) -> Result<T, CheckFailure> + Sync,
) -> Vec<Result<T, CheckFailure>> {
    let work = &work;
    std::thread::scope(|scope| {
        let start = |index| std::thread::Builder::new().spawn_scoped(scope, move || work(index));
        let threads: Vec<_> = (0..count).map(start).collect();
        let outcomes = threads.into_iter().map(|thread| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(cause) => Err(CheckFailure::new("the harness could not start a thread", cause)),
        });
        outcomes.collect()
    })
}

/// Serves proxy models on the built-in engine at f32.
pub(super) struct ProxyModelChecker<'a> {
    pub(super) recipes: &'a [Recipe],
    pub(super) options: &'a GateOptions,
    pub(super) stop: &'a StopFlag,
}

impl ProxyModelChecker<'_> {
    /// Returns the summary and the proxy models that passed. Skips those that a pin excludes, which are never served.
    pub(super) fn check_all<'t>(
        &self,
        proxy_models: &'t [ProxyModelCases],
    ) -> Result<(String, Vec<&'t ProxyModelCases>), CheckFailure> {
        let (mut stats, mut passed) = (ErrorStats::default(), Vec::new());
        for (index, proxy_model) in proxy_models.iter().enumerate() {
            let result = self.check_case(proxy_model).map_err(|CheckFailure { summary, detail }| {
                CheckFailure::new(summary, format!("proxy model {}: {}", index + 1, detail.unwrap_or_default()))
                    .with_context("on a proxy model")
            })?;
            if let Some(result) = result {
                stats.merge(result);
                passed.push(proxy_model);
            }
        }
        let figures = stats.check_tolerance(Tolerance::TINY, passed.len())?;
        let pinned = proxy_models.len() - passed.len();
        Ok((format!("{} proxy models at f32 and {pinned} left out by pins, {figures}", passed.len()), passed))
    }

    fn check_case(&self, held_out: &ProxyModelCases) -> Result<Option<ErrorStats>, CheckFailure> {
        const NOT_WRITTEN: &str = "its checkpoint directory could not be written";
        let directory = held_out.proxy_model.write_temporary_checkpoint();
        let directory = directory.map_err(|cause| CheckFailure::new(NOT_WRITTEN, cause))?;
        let model = ModelDirectory::open(directory.path()).map_err(|cause| CheckFailure::new(NOT_WRITTEN, cause))?;
        match recipe::resolve(self.recipes, &model.config, &model.checkpoint.shapes(), false) {
            Ok(_) => {}
            Err(RecipeError::Pinned { .. }) => return Ok(None),
            Err(error) => return Err(CheckFailure::new("the recipe does not cover it", error)),
        }
        let mut engine = EngineOptions::default();
        engine.recipes = self.recipes.to_vec();
        engine.precision = Precision::F32;
        engine.threads = Some(1);
        engine.kernels = self.options.engine.kernels.clone();
        let running = RunningCandidate::start_built_in(directory.path(), engine, self.options, self.stop)?;
        let client = &running.client;
        let checker = LogprobChecker { client, tolerance: Tolerance::TINY, target: None, merges_characters: false };
        check_concurrently(&checker, &held_out.cases).map(Some)
    }
}
