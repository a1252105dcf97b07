//! One race on one machine: checks whether learning is needed, and selects the roles and the reference.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use metainfer_knowledge::layout::{MODELS, PLANS};
use metainfer_knowledge::race::{Race, RaceKind, Target};
use metainfer_knowledge::{KnowledgeError, Workspace, coverage, race};
use metainfer_util::StopFlag;

use super::agents::AgentRoles;
use super::attempt::find_failure;
use super::built_in::BuiltInRoles;
use super::driver::Driver;
use super::store::Store;
use super::{Ending, LearnError, LearnOptions, Outcome, Progress, Result, Roles, Work};
use crate::gates::{Candidate, GateOptions, Report};
use crate::loops::GateRunner;
use crate::reference::{Reference, ReferenceError, ReferenceOptions};
use crate::sandbox::Sandbox;

const PUBLIC_RECORDING_MESSAGE: &str = "the shipped recording for this model is public, so it cannot verify an agent's \
    work. Pass `--python` with a Python that has torch and transformers, or run \
    `metainfer reference MODEL --out FILE` on a machine with one and pass that file to `--reference`";

/// The inputs that are constant during a race.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) workspace: &'a Workspace,
    /// The workspace that contains `knowledge/`. Hiding its private directories hides every learner of this machine.
    pub(super) host: &'a Workspace,
    pub(super) model: &'a Path,
    pub(super) target: &'a Target,
    pub(super) options: &'a LearnOptions,
    pub(super) stop: &'a StopFlag,
}

impl Job<'_> {
    pub(super) fn get_store(&self) -> Store {
        Store::new(self.workspace.folder())
    }

    pub(super) fn get_race(&self) -> Race {
        Race::new(self.workspace, self.target)
    }

    /// Redacts local paths, so that the gates check exactly what would be published.
    pub(super) fn redact_work(&self, work: Work) -> Work {
        let redact = |text: &str| self.workspace.redact_paths(text);
        match work {
            Work::Recipe { toml, account } => Work::Recipe { toml: redact(&toml), account },
            Work::Server { source, account } => Work::Server { source: source.map_text(redact), account },
            Work::Nothing { .. } => work,
        }
    }

    pub(super) fn run(self, roles: Option<&mut dyn Roles>, progress: &mut dyn FnMut(Progress)) -> Result<Ending> {
        // A race in progress is finished even if the model is now covered, since the victory may be this machine's.
        if self.get_store().load_unfinished(self.target)?.is_none_or(|state| state.rounds == 0)
            && let Some(ending) = self.check_coverage(progress)?
        {
            return Ok(ending);
        }
        self.workspace.check_scripts_approved()?;
        if let Some(agent) = &self.options.agent {
            agent.sandbox.check().map_err(|error| LearnError::Invalid(error.to_string()))?;
        }
        let reference = &self.resolve_reference()?;
        let run_gates = &|candidate: &Candidate, stop: &StopFlag, progress: &mut dyn FnMut(Progress)| {
            self.run_gates(candidate, reference, stop, progress)
        };
        match (roles, &self.options.agent) {
            (Some(roles), _) => Driver { job: self, roles, run_gates, progress }.run(),
            (None, None) => Driver { job: self, roles: &mut BuiltInRoles(reference), run_gates, progress }.run(),
            (None, Some(options)) => {
                let is_recorded = !reference.list_held_out_files().is_empty();
                let own = if is_recorded { self.create_engine_reference()? } else { None };
                let fresh = if is_recorded { own.as_ref() } else { Some(reference) };
                let shared = RefCell::new(progress);
                let mut progress = |step| shared.borrow_mut()(step);
                let roles =
                    &mut AgentRoles { job: self, options, reference, fresh, progress: &{ progress }, spend: 0.0 };
                Driver { job: self, roles, run_gates, progress: &mut progress }.run()
            }
        }
    }

    /// Returns the result if no race is needed.
    fn check_coverage(&self, progress: &mut dyn FnMut(Progress)) -> Result<Option<Ending>> {
        match self.workspace.sync() {
            // The last fetched commit may suffice. Otherwise the first round waits for the remote.
            Err(error @ KnowledgeError::Unreachable { .. }) => tracing::warn!("{error}"),
            synced => drop(synced?),
        }
        let (recipes, kind) = (coverage::recipes(self.workspace)?, self.target.kind());
        if kind == RaceKind::Recipe && coverage::find_covering_recipe(self.model, &recipes)?.is_err() {
            return Ok(None);
        }
        let target = self.target.id();
        let victories = race::victories(self.workspace, Some(self.target.model_type()))?;
        let winner = victories.into_iter().find(|victory| victory.target == target).map(|victory| victory.machine);
        let mut ending = self.create_ending(Outcome::Covered, winner);
        match (kind, &ending.winner, self.options.again) {
            (RaceKind::Server, None, _) | (_, None, true) => return Ok(None),
            (_, _, false) => return Ok(Some(ending)),
            (RaceKind::Recipe, Some(_), true) => {}
            (RaceKind::Server, Some(winner), true) => {
                return Err(LearnError::Invalid(format!(
                    "the winning server is from machine {winner}, and pulled code is not run without approval. To test it \
                     on these weights, export it with `metainfer knowledge export`, review it, and pass it to \
                     `metainfer verify --candidate`"
                )));
            }
        }
        // A race is won once and is shared by fine-tunes, so only these weights remain to be verified.
        let report =
            self.run_gates(&Candidate::BuiltIn { recipes }, &self.resolve_reference()?, self.stop, progress)?;
        if let Some(cause) = find_failure(&report, kind) {
            ending.outcome = Outcome::GaveUp;
            (ending.recipe, ending.recipe_path) = (None, None);
            ending.reason = Some(format!(
                "the winning recipe fails on these weights: {cause}. `metainfer verify` shows the case, and \
                 `metainfer knowledge revoke {target}` reopens the race"
            ));
        }
        Ok(Some(ending))
    }

    /// The result, with no rounds and no reason.
    pub(super) fn create_ending(&self, outcome: Outcome, winner: Option<String>) -> Ending {
        let (target, model_type) = (self.target.id().into(), self.target.model_type().into());
        let mut ending =
            Ending { outcome, winner, rounds: 0, target, reason: None, model_type, recipe: None, recipe_path: None };
        if outcome != Outcome::GaveUp && self.target.kind() == RaceKind::Recipe {
            // The outcome is final, so a failed lookup must not turn it into an error.
            match self.find_recipe() {
                Ok(found) => (ending.recipe, ending.recipe_path) = found,
                Err(error) => tracing::warn!("cannot look up the recipe for {}: {error}", ending.target),
            }
        }
        ending
    }

    /// The name of the recipe that covers the model, and its repository path if it won a race.
    fn find_recipe(&self) -> Result<(Option<String>, Option<String>)> {
        let mut victories = race::victories(self.workspace, Some(self.target.model_type()))?;
        // This target's victory comes first, but a recipe that won for another target may cover the model too.
        victories.sort_by_key(|victory| victory.target != self.target.id());
        let snapshot = self.workspace.snapshot()?;
        for path in victories.into_iter().filter_map(|victory| victory.recipe_path) {
            if let Some(recipe) = coverage::parse(&path, &snapshot.read_text(&path)?.unwrap_or_default())
                && let Ok(name) = coverage::resolve_recipe(self.model, &[recipe])?
            {
                return Ok((Some(name), Some(path)));
            }
        }
        Ok((coverage::find_covering_recipe(self.model, &coverage::recipes(self.workspace)?)?.ok(), None))
    }

    fn resolve_python(&self) -> Result<Option<PathBuf>> {
        let ReferenceOptions { python, source, .. } = &self.options.reference;
        let needs_default = python.is_none() && (source.is_none() || self.target.kind() == RaceKind::Server);
        Ok(if needs_default { self.host.environment()?.python_path } else { python.clone() })
    }

    fn resolve_reference(&self) -> Result<Reference> {
        let reference_options = ReferenceOptions { python: self.resolve_python()?, ..self.options.reference.clone() };
        // In a server race, Python is configured for the server and may lack transformers.
        if reference_options.source.is_none()
            && let Some(own) = self.create_engine_reference()?
        {
            return Ok(own);
        }
        let mut reference = Reference::find(self.model, &reference_options)?;
        if self.options.agent.is_some() && !reference.can_evaluate_agents() {
            let python = reference_options.python.as_deref();
            reference = Reference::transformers(self.model, python)
                .map_err(|_| LearnError::Invalid(PUBLIC_RECORDING_MESSAGE.into()))?;
        }
        match self.target.kind() {
            RaceKind::Recipe if !reference.can_prove_recipe() => Err(ReferenceError::UrlCannotTeach.into()),
            _ => Ok(reference),
        }
    }

    /// The built-in engine as the reference for a server, if a recipe covers the model.
    fn create_engine_reference(&self) -> Result<Option<Reference>> {
        let mut engine = self.options.engine.clone();
        engine.recipes.extend(coverage::recipes(self.workspace)?);
        let can_judge = self.target.kind() == RaceKind::Server
            && coverage::find_covering_recipe(self.model, &engine.recipes)?.is_ok();
        Ok(can_judge.then(|| Reference::own(self.model, &engine)).transpose()?)
    }

    /// Paths hidden from agents and their servers, in addition to the workspace's private directories.
    pub(super) fn list_hidden_paths(&self, reference: &Reference) -> Vec<PathBuf> {
        let mut hidden = reference.list_held_out_files();
        if self.target.kind() == RaceKind::Server {
            // These contain winning and tuned server sources. Agents receive copies of the notes.
            hidden.extend([MODELS, PLANS].map(|directory| self.host.folder().join(directory)));
            hidden.extend(self.workspace.get_remote_directory());
        }
        hidden
    }

    pub(super) fn run_gates(
        &self,
        candidate: &Candidate,
        reference: &Reference,
        stop: &StopFlag,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<Report> {
        let mut engine = self.options.engine.clone();
        (engine.ignore_pins, engine.recipes) = (false, Vec::new());
        let options = GateOptions {
            engine,
            sandbox: self.options.agent.as_ref().map_or(Sandbox::Auto, |agent| agent.sandbox),
            hidden: self.list_hidden_paths(reference),
            stands_alone: true,
            workspace: Some(self.host.folder().into()),
            python: self.resolve_python()?,
            ..GateOptions::default()
        };
        let Self { workspace, model, target, .. } = *self;
        let runner = GateRunner { workspace, model, target, reference, stop };
        runner.run(candidate, options, |result| progress(Progress::Gate(result)))
    }
}
