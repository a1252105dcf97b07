//! Options and result of the tuning loop.

use std::path::PathBuf;
use std::time::Duration;

use metainfer_engine::EngineOptions;
use serde::{Deserialize, Serialize};

use super::{Decision, Goal, Kpi, Settings, Workload};
use crate::agent::AgentOptions;
use crate::reference::ReferenceOptions;
use crate::sandbox::Sandbox;

/// Options of [`tune`](super::tune). Start from [`Default`] or [`TuneOptions::from_env`] and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TuneOptions {
    /// The number of rounds that this call runs. Default: until the stop flag is set.
    pub rounds: Option<u32>,
    /// The requests that are timed.
    pub workload: Workload,
    /// The metric to optimize.
    pub goal: Goal,
    /// How the model is fetched, and the options that settings are applied to. Its `prefill_chunk` starts at 256,
    /// which like 0 stands for the device's default. To start from 256 on a GPU, set it in `settings`.
    pub engine: EngineOptions,
    /// The settings to start from.
    pub settings: Settings,
    /// Allows a precision change that raises perplexity by at most this fraction: 0.01 is 1%.
    pub quality_budget: Option<f64>,
    /// Tunes a generated server's code instead of the built-in engine's settings. Needs an agent or a custom proposer.
    pub server: bool,
    /// The directory of the server to start from, which is not modified. Default: the winner of the model's race.
    pub from: Option<PathBuf>,
    /// Lets servers that other machines have published run here, in the sandbox.
    pub trust_fleet_code: bool,
    /// A coding agent that proposes changes instead of the built-in tuner.
    pub agent: Option<AgentOptions>,
    /// The sandbox that servers run in.
    pub sandbox: Sandbox,
    /// The US dollars that the task may cost, earlier runs and learning included. By default 50. Without `rounds`, it
    /// is also the number of rounds that an agent may run without reporting any cost or tokens.
    pub max_spend: f64,
    /// The reference for a model that the built-in engine does not cover. If `source` is set, it applies to any model.
    pub reference: ReferenceOptions,
    /// The model's name in notes. Default: the model id, or the last component of its path.
    pub label: Option<String>,
    /// Interval between pulls while nothing is left to try. Default: 1 minute.
    pub poll_interval: Duration,
    /// Timeout for the final push to an unreachable remote. Default: 10 minutes.
    pub patience: Duration,
    /// Whether an `engine.prefill_chunk` of [`START_PREFILL_CHUNK`] was chosen by the user.
    pub(super) is_prefill_chunk_explicit: bool,
}

/// A token count rather than 0, since proposers derive their candidates from `engine.prefill_chunk`.
const START_PREFILL_CHUNK: usize = 256;

impl Default for TuneOptions {
    fn default() -> Self {
        let mut engine = EngineOptions::default();
        engine.prefill_chunk = START_PREFILL_CHUNK;
        Self {
            rounds: None,
            workload: Workload::default(),
            goal: Goal::default(),
            engine,
            settings: Settings::default(),
            quality_budget: None,
            server: false,
            from: None,
            trust_fleet_code: false,
            agent: None,
            sandbox: Sandbox::default(),
            max_spend: 50.0,
            reference: ReferenceOptions::default(),
            label: None,
            poll_interval: Duration::from_secs(60),
            patience: Duration::from_secs(600),
            is_prefill_chunk_explicit: false,
        }
    }
}

impl TuneOptions {
    /// The defaults, with what [`ReferenceOptions::from_env`] and [`EngineOptions::from_env`] read.
    pub fn from_env() -> Self {
        let mut engine = EngineOptions::from_env();
        engine.prefill_chunk = START_PREFILL_CHUNK;
        Self { reference: ReferenceOptions::from_env(), engine, ..Self::default() }
    }

    /// Sets `engine` from options in which 0 is the only default `prefill_chunk`.
    #[doc(hidden)]
    pub fn set_engine(&mut self, engine: EngineOptions) {
        (self.engine, self.is_prefill_chunk_explicit) = (engine, true);
    }

    /// The engine that gains are measured against, which by default is the one that `serve` runs.
    pub(super) fn resolve_engine(&self) -> EngineOptions {
        let is_default = !self.is_prefill_chunk_explicit && self.engine.prefill_chunk == START_PREFILL_CHUNK;
        let mut engine = self.engine.clone();
        if is_default {
            engine.prefill_chunk = 0;
        }
        engine
    }
}

/// Why tuning ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum End {
    /// The requested number of rounds has run.
    Rounds,
    /// Nothing is left to try. Without a round limit, the loop waits instead.
    NothingLeft,
    /// The spend limit was reached.
    Spend,
    /// The stop flag was set.
    Stopped,
}

/// The result of [`tune`](super::tune).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Ending {
    /// The stop reason.
    pub end: End,
    /// The rounds that this call decided.
    pub rounds: u32,
    /// The baseline's KPI when it became the baseline.
    pub baseline_kpi: Kpi,
    /// The round that made the baseline, unless it is still the starting point.
    pub baseline_iter_id: Option<String>,
    /// The gains of all advances, compounded: 0.05 is 5% better than the starting point.
    pub total_gain: f64,
    /// The baseline's settings, unless it is a server.
    pub settings: Option<Settings>,
    /// The baseline's directory, if it is a server.
    pub server: Option<PathBuf>,
    /// What the task has cost, in US dollars.
    pub spend: f64,
    /// The task's last 200 rounds, those of earlier calls included.
    pub history: Vec<Decision>,
}

#[cfg(test)]
mod tests {
    use metainfer_engine::Device;

    use super::*;

    #[test]
    fn the_baseline_has_the_devices_default_prefill_chunk_unless_one_was_chosen() {
        let resolve_chunks = |options: &TuneOptions| {
            [Device::Cpu, Device::Cuda(0)].map(|device| options.resolve_engine().resolve_prefill_chunk(device))
        };
        let mut options = TuneOptions::default();
        assert_eq!((options.engine.prefill_chunk, resolve_chunks(&options)), (256, [256, 2048]));
        let mut engine = EngineOptions::default();
        engine.prefill_chunk = 256;
        options.set_engine(engine);
        assert_eq!(resolve_chunks(&options), [256, 256]);
    }
}
