//! Prerequisites of tuning: a recipe that covers the model, or a server. Runs the learning loop if they are missing.

use std::cell::Cell;
use std::path::Path;

use metainfer_knowledge::race::{RaceKind, Target, Victory};
use metainfer_knowledge::{Source, Workspace, coverage, race, to_safe_name};
use metainfer_util::StopFlag;
use serde::Deserialize;

use super::{Progress, Result, TuneError, TuneOptions};
use crate::agent::AgentOptions;
use crate::evolution::{self, LearnOptions, Outcome, Work};
use crate::loops::{Store, files};

pub(super) struct Prerequisites<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) model: &'a Path,
    pub(super) target: &'a Target,
    pub(super) options: &'a TuneOptions,
    pub(super) stop: &'a StopFlag,
    /// What learning has cost, which counts against the task's limit.
    pub(super) cost_usd: Cell<f64>,
}

impl Prerequisites<'_> {
    pub(super) fn is_covered(&self) -> Result<bool> {
        let recipes = [self.options.engine.recipes.clone(), coverage::recipes(self.workspace)?].concat();
        Ok(coverage::find_covering_recipe(self.model, &recipes)?.is_ok())
    }

    /// Tries the built-in learner first, since it has no cost, and the agent only if that gives up.
    pub(super) fn ensure_covered(&self, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        if self.is_covered()? {
            return Ok(());
        }
        match (self.learn(RaceKind::Recipe, None, progress), &self.options.agent) {
            (Err(TuneError::NotLearned(_)), Some(agent)) => self.learn(RaceKind::Recipe, Some(agent), progress),
            (learned, _) => learned,
        }
    }

    pub(super) fn obtain_winning_server(&self, progress: &mut dyn FnMut(Progress)) -> Result<Source> {
        if race::winning_server(self.workspace, self.target)?.is_none() {
            self.learn(RaceKind::Server, self.options.agent.as_ref(), progress)?;
        }
        let winner = race::winning_server(self.workspace, self.target)?;
        let (victory, source) = winner.ok_or_else(|| TuneError::NotLearned("its victory was revoked".into()))?;
        if self.options.trust_fleet_code || self.was_generated_locally(&victory, &source) {
            return Ok(source);
        }
        Err(TuneError::Invalid(format!(
            "the winning server is from machine {}, and pulled code is not run without approval. Review it with \
             `metainfer knowledge export MODEL DIR` and pass `--from DIR`, or pass `--trust-fleet-code`",
            victory.machine.escape_debug()
        )))
    }

    /// Anyone can push a victory under this machine's name, so the source is compared with the local strategy file.
    fn was_generated_locally(&self, victory: &Victory, source: &Source) -> bool {
        #[derive(Deserialize)]
        struct Strategy {
            work: Work,
        }
        let learners = std::fs::read_dir(self.workspace.folder().join("iterations/learners"));
        let workspaces = learners.into_iter().flatten().flatten().map(|entry| entry.path());
        workspaces.chain([self.workspace.folder().into()]).any(|directory| {
            let path = Store::<evolution::State>::new(&directory).get_strategy_path(to_safe_name(&victory.round));
            let work = files::read(&path).ok().flatten().map(|Strategy { work }| work);
            matches!(work, Some(Work::Server { source: local_source, .. }) if local_source == *source)
        })
    }

    fn learn(&self, kind: RaceKind, agent: Option<&AgentOptions>, progress: &mut dyn FnMut(Progress)) -> Result<()> {
        let TuneOptions { reference, engine, patience, max_spend, .. } = self.options.clone();
        let (label, agent) = (Some(self.target.label().into()), agent.cloned());
        let mut options = LearnOptions { reference, engine, label, patience, agent, kind, ..LearnOptions::default() };
        options.caps.spend = max_spend;
        let report_progress = |step| progress(Progress::Learning(step));
        let ending =
            evolution::learn(self.workspace, &self.model.to_string_lossy(), &options, self.stop, report_progress)?;
        let state = Store::<evolution::State>::new(self.workspace.folder()).load_state()?.filter(|_| ending.rounds > 0);
        self.cost_usd.set(self.cost_usd.get() + state.map_or(0.0, |state| state.spend));
        if ending.outcome == Outcome::GaveUp {
            return Err(TuneError::NotLearned(ending.reason.unwrap_or_default()));
        }
        Ok(())
    }
}
