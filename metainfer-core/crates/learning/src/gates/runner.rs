//! Runs the gates in order: generates the reference outputs, starts the candidate, then runs L0 to L3.

use std::path::{Path, PathBuf};
use std::slice;

use metainfer_engine::Precision;
use metainfer_model::{Recipe, RecipeError, recipe};
use metainfer_util::StopFlag;
use serde_json::{Value, json};

use super::candidate::RunningCandidate;
use super::compare::LogprobChecker;
use super::contracts::Contracts;
use super::correctness::{self, ProxyModelChecker};
use super::regression::{self, RegressionRecord};
use super::report::{self, Check, CheckFailure, CheckResult, Gate, GateResult, Report};
use super::review::{self, FileSnapshot};
use super::tolerance::Tolerance;
use super::{Candidate, GateError, GateOptions, Progress, consistency, scripts};
use crate::reference::cases::{HeldOutCases, ProxyModelCases};
use crate::reference::client::Client;
use crate::reference::target::ModelUnderTest;
use crate::reference::{Reference, ReferenceError};

/// Runs every gate on `candidate`, for the model in `directory`. It blocks, and leaves no process behind.
///
/// The reference runs first and is unloaded before the candidate starts, so only one of them needs to fit in memory.
pub fn run(
    directory: impl AsRef<Path>,
    candidate: &Candidate,
    reference: &Reference,
    options: &GateOptions,
    stop: &StopFlag,
    mut progress: impl FnMut(Progress),
) -> Result<Report, GateError> {
    let (directory, target) = (directory.as_ref(), reference.get_target());
    if !target.matches_directory(directory)? {
        return Err(GateError::OtherModel(directory.to_owned()));
    }
    let recipes = match candidate {
        Candidate::BuiltIn { recipes } => {
            let all = [recipes, &options.engine.recipes, recipe::get_shipped_recipes()].concat();
            let selected = select_recipe(&all, target, options.engine.ignore_pins);
            Some((all, selected))
        }
        Candidate::Folder(_) => options.sandbox.check().map(|_| None)?,
        Candidate::Url(_) => None,
    };
    let hidden = [options.hidden.clone(), reference.list_held_out_files()].concat();
    let options = &GateOptions { hidden, ..options.clone() };
    GateRunner { directory, candidate, reference, target, options, stop, recipes }.run(&mut progress)
}

struct GateRunner<'a> {
    directory: &'a Path,
    candidate: &'a Candidate,
    reference: &'a Reference,
    target: &'a ModelUnderTest,
    options: &'a GateOptions,
    stop: &'a StopFlag,
    /// For the built-in engine: every recipe in order, and the first that covers the model.
    recipes: Option<(Vec<Recipe>, Result<Recipe, RecipeError>)>,
}

impl GateRunner<'_> {
    fn run(&self, progress: &mut dyn FnMut(Progress)) -> Result<Report, GateError> {
        let Self { target, options, stop, .. } = *self;
        let snapshot = FileSnapshot::capture(self.directory, &options.scripts);
        // Scanned before the candidate runs, because an unconfined candidate could delete the evidence.
        let sources = match self.candidate {
            Candidate::Folder(directory) => Some(review::check_sources(directory, self.reference)),
            Candidate::BuiltIn { .. } | Candidate::Url(_) => None,
        };
        progress(Progress::AskingReference);
        let held_out = self.reference.generate_held_out_cases(self.recipes.is_some(), stop);
        let precision = self.select_precision();
        let is_reference_exact = held_out.as_ref().is_ok_and(|held_out| held_out.is_exact);
        let tolerance = Tolerance::for_precision(precision, is_reference_exact, target.count_parameters());
        let mut gates = GateReporter { results: Vec::new(), stop, progress };

        gates.begin(Gate::Contracts)?;
        let running = self.start(precision);
        let (checks, merges_characters) = match &running {
            Ok(running) => self.run_contracts(&running.client, tolerance),
            Err(failure) => (vec![Check::from_result("ready", Err(failure.clone()))], false),
        };
        gates.finish(Gate::Contracts, checks)?;

        gates.begin(Gate::Correctness)?;
        let client = running.as_ref().ok().map(|running| &running.client);
        let checker =
            client.map(|client| LogprobChecker { client, tolerance, target: Some(target), merges_characters });
        let (checks, proxy_models) = self.run_correctness(checker.as_ref(), &held_out);
        gates.finish(Gate::Correctness, checks)?;

        gates.begin(Gate::Regression)?;
        gates.finish(Gate::Regression, self.run_regression(checker.as_ref()))?;

        gates.begin(Gate::Review)?;
        gates.finish(Gate::Review, self.run_review(running.ok(), sources, &snapshot))?;

        let passed = gates.results.iter().all(|result| result.passed);
        let regression = match &held_out {
            // A recording's cases are reused, so they must stay held out.
            Ok(HeldOutCases { cases, is_exact, .. }) if passed => {
                let cases = if *is_exact && self.reference.is_live() { &cases[..] } else { &[] };
                json!(RegressionRecord::new(target, cases, &proxy_models))
            }
            _ => Value::Null,
        };
        let is_proof = self.get_recipe().is_some() && (tolerance.is_exact() || !proxy_models.is_empty());
        Ok(Report {
            format: report::FORMAT,
            passed,
            proves_recipe: passed && is_proof && self.reference.can_prove_recipe(),
            candidate: self.describe_candidate().into(),
            recipe: self.get_recipe().map(|recipe| recipe.name().into()),
            reference: self.reference.to_string(),
            precision: if precision == Precision::Auto { "the stored precision".into() } else { precision.to_string() },
            gates: gates.results,
            regression,
        })
    }

    fn get_recipe(&self) -> Option<&Recipe> {
        self.recipes.as_ref()?.1.as_ref().ok()
    }

    fn describe_candidate(&self) -> &'static str {
        match self.candidate {
            Candidate::BuiltIn { .. } => "the built-in engine",
            Candidate::Folder(_) => "a candidate directory",
            Candidate::Url(_) => "a running server",
        }
    }

    fn select_precision(&self) -> Precision {
        match self.options.engine.precision {
            Precision::Auto if self.recipes.is_some() && self.target.fits_at_f32() => Precision::F32,
            selected => selected,
        }
    }

    /// Whether the candidate's arithmetic is the same from one request to the next.
    fn is_deterministic(&self, tolerance: Tolerance) -> bool {
        self.recipes.is_some() || tolerance.is_exact()
    }

    fn start(&self, precision: Precision) -> Result<RunningCandidate, CheckFailure> {
        let Self { target, options, stop, .. } = *self;
        let Some((_, selected)) = &self.recipes else {
            return RunningCandidate::start(&target.directory, self.candidate, options, stop);
        };
        let mut engine = options.engine.clone();
        engine.recipes = vec![selected.as_ref().map_err(CheckFailure::from_summary)?.clone()];
        engine.precision = precision;
        RunningCandidate::start_built_in(self.directory, engine, options, stop)
    }

    fn run_contracts(&self, client: &Client, tolerance: Tolerance) -> (Vec<Check>, bool) {
        let Self { target, options, stop, .. } = *self;
        let is_deterministic = self.is_deterministic(tolerance);
        let (mut checks, merges_characters) = Contracts { client, target, is_deterministic }.run();
        checks.insert(0, Check::from_result("ready", Ok("it lists a model and responds".into())));
        let run_script = |script: &PathBuf| scripts::check(script, client, &target.directory, options, stop);
        checks.extend(options.scripts.iter().map(run_script));
        (checks, merges_characters)
    }

    /// The checks, and the proxy models that passed.
    fn run_correctness<'h>(
        &self,
        checker: Option<&LogprobChecker>,
        held_out: &'h Result<HeldOutCases, ReferenceError>,
    ) -> (Vec<Check>, Vec<&'h ProxyModelCases>) {
        let (checker, held_out) = match (checker, held_out) {
            (Some(checker), Ok(held_out)) => (checker, held_out),
            (_, Err(error)) => {
                let failure = CheckFailure::new("it could not run, since the reference failed", error);
                return (vec![Check::from_result("reference", Err(failure))], Vec::new());
            }
            (None, _) => {
                return (vec![Check::from_unmet_precondition("alone", "the candidate did not respond")], Vec::new());
            }
        };
        let is_deterministic = self.is_deterministic(checker.tolerance);
        let mut checks = vec![
            Check::from_result("alone", correctness::check_sequential(checker, &held_out.cases)),
            Check::from_result("batched", correctness::check_batched(checker, &held_out.cases)),
            Check::from_result("long answer", consistency::check_long_completion(checker, self.target)),
            Check::from_result("unscored", consistency::check_without_logprobs(checker, self.target, is_deterministic)),
        ];
        checks.extend(held_out.untested_window.map(|window| {
            Check::not_applicable("window", format!("a prompt past {window} tokens takes too long on the real weights"))
        }));
        let Some(recipe) = self.get_recipe() else { return (checks, Vec::new()) };
        if !self.reference.can_prove_recipe() {
            checks.push(Check::not_applicable("twins", "this reference has none, so it cannot prove a recipe"));
            return (checks, Vec::new());
        }
        let proxy_checker =
            ProxyModelChecker { recipes: slice::from_ref(recipe), options: self.options, stop: self.stop };
        let result = proxy_checker.check_all(&held_out.proxy_models);
        checks.push(match &result {
            Ok((summary, passed)) if !passed.is_empty() => Check::from_result("twins", Ok(summary.clone())),
            Ok(_) if checker.tolerance.is_exact() => {
                Check::not_applicable("twins", "none is within the recipe's pins, so the real weights prove it")
            }
            Ok(_) => Check::from_unmet_precondition("twins", "none is within the recipe's pins"),
            Err(failure) => Check::from_result("twins", Err(failure.clone())),
        });
        (checks, result.map(|(_, passed)| passed).unwrap_or_default())
    }

    fn run_regression(&self, checker: Option<&LogprobChecker>) -> Vec<Check> {
        let Self { target, options, stop, .. } = *self;
        // Uses every recipe, as `serve` does: an earlier target is served by the first that covers it.
        let proxy_checker = self.recipes.as_ref().map(|(recipes, _)| ProxyModelChecker { recipes, options, stop });
        match RegressionRecord::read_all(&options.regression) {
            Ok(records) => vec![
                regression::check_earlier_cases(checker, target, &records),
                regression::check_earlier_proxy_models(proxy_checker.as_ref(), &records),
            ],
            Err(failure) => vec![Check::from_result("earlier cases", Err(failure))],
        }
    }

    /// Stops the candidate, so that nothing can change after the review.
    fn run_review(
        &self,
        running: Option<RunningCandidate>,
        sources: Option<CheckResult>,
        snapshot: &FileSnapshot,
    ) -> Vec<Check> {
        let Self { reference, target, stop, .. } = *self;
        let independence = review::check_distinct_address(running.as_ref().map(|running| &running.client), reference);
        let ownership = running.and_then(|running| running.shut_down(stop));
        let mut checks = Vec::new();
        if let Some((_, selected)) = &self.recipes {
            checks.push(Check::from_result("tensors", review::check_tensors(selected, target)));
            checks.push(review::check_config_keys(self.get_recipe(), reference, stop));
        } else {
            checks.push(Check::from_result("independence", sources.unwrap_or(independence)));
        }
        let describe_ownership = |()| "the server that responded was the one that was started".to_owned();
        checks.extend(ownership.map(|ownership| Check::from_result("process", ownership.map(describe_ownership))));
        let later = FileSnapshot::capture(self.directory, &self.options.scripts);
        checks.push(Check::from_result("paths", snapshot.check_unchanged(&later)));
        checks
    }
}

/// The recipe that the engine would select.
fn select_recipe(recipes: &[Recipe], target: &ModelUnderTest, ignore_pins: bool) -> Result<Recipe, RecipeError> {
    let resolve = |recipes| recipe::resolve(recipes, &target.config, &target.shapes, ignore_pins);
    match recipes.iter().find(|&recipe| resolve(slice::from_ref(recipe)).is_ok()) {
        Some(recipe) => Ok(recipe.clone()),
        None => Err(resolve(recipes).expect_err("no recipe covers the model")),
    }
}

/// Collects results. A check interrupted by the stop flag looks failed, so nothing is reported once the flag is set.
struct GateReporter<'a> {
    results: Vec<GateResult>,
    stop: &'a StopFlag,
    progress: &'a mut dyn FnMut(Progress),
}

impl GateReporter<'_> {
    fn report(&mut self, progress: Progress) -> Result<(), GateError> {
        if self.stop.is_stopped() {
            return Err(GateError::Stopped);
        }
        (self.progress)(progress);
        Ok(())
    }

    fn begin(&mut self, gate: Gate) -> Result<(), GateError> {
        self.report(Progress::Started(gate))
    }

    fn finish(&mut self, gate: Gate, checks: Vec<Check>) -> Result<(), GateError> {
        let result = GateResult::new(gate, checks);
        self.results.push(result.clone());
        self.report(Progress::Finished(result))
    }
}
