//! The built-in tuner's search: the engine's defaults first, then one setting at a time, up or down.
//! It is a pure function of the settings tried so far.

mod quality;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use metainfer_compute::InstructionSet;
use metainfer_engine::sizing::{DEFAULT_MAX_BATCH, get_default_thread_count};
use metainfer_engine::{Device, Engine, EngineOptions, GpuTiling, LoadError, Precision};
use metainfer_gpu::Gpus;
use metainfer_knowledge::tuned::settings::{Parameter, Settings};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Brief, Build, Offer, Proposer, TuneError};
use crate::gates::timing::WorkloadLimits;

/// The kind of strategy that a round follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Kind {
    /// The main settings: threads, batch size and prefill chunk.
    #[default]
    Parameter,
    /// Low-level settings: the page size and the kernels' tile sizes.
    #[strum(to_string = "new parameter")]
    NewParameter,
    /// Equivalent algorithms: speculative decoding, the kernels, and the KV cache's precision.
    Algorithm,
    /// The weights' precision.
    Architecture,
}

fn get_strategy_kind(parameter: Parameter) -> Kind {
    match parameter {
        Parameter::Threads | Parameter::MaxBatch | Parameter::PrefillChunk => Kind::Parameter,
        Parameter::PageSize | Parameter::TileKib | Parameter::StreamKib | Parameter::GpuTiling => Kind::NewParameter,
        Parameter::Speculate | Parameter::Kernels | Parameter::CachePrecision => Kind::Algorithm,
        Parameter::Precision => Kind::Architecture,
    }
}

/// The search space for one model on this machine.
#[derive(Clone, Debug)]
pub(crate) struct SearchSpace {
    axes: BTreeMap<Parameter, SearchAxis>,
    model: PathBuf,
    /// The base options that settings are applied to.
    options: EngineOptions,
    /// The device that `options` resolve to.
    pub(super) device: Device,
    /// The precision that `options` resolve to.
    precision: Precision,
    /// The maximum relative increase in perplexity: 0.01 is 1%.
    quality_budget: Option<f64>,
    limits: Option<WorkloadLimits>,
}

#[derive(Clone, Debug)]
struct SearchAxis {
    /// In ascending order.
    values: Vec<Value>,
    /// The engine's default.
    default: Value,
    /// The value if the settings omit this parameter.
    start: Value,
}

impl SearchAxis {
    fn new<T: Into<Value>>(values: impl IntoIterator<Item = T>, default: T, start: T) -> Self {
        Self { values: values.into_iter().map(T::into).collect(), default: default.into(), start: start.into() }
    }

    /// The values above or below `value`, nearest first. `value` need not be on the axis.
    fn list_values_beyond(&self, value: &Value, is_up: bool) -> Vec<&Value> {
        let get_rank = |value: &Value| {
            value.as_u64().or_else(|| Some(self.values.iter().position(|candidate| candidate == value)? as u64))
        };
        let is_beyond = |candidate: &&Value| {
            if is_up { get_rank(candidate) > get_rank(value) } else { get_rank(candidate) < get_rank(value) }
        };
        let values = self.values.iter().filter(is_beyond);
        if is_up { values.collect() } else { values.rev().collect() }
    }
}

impl SearchSpace {
    /// `model` is a directory, and `options` contain the recipes that cover it. Reads no weights.
    pub(crate) fn new(model: &Path, options: &EngineOptions, quality_budget: Option<f64>) -> Result<Self, LoadError> {
        let gpus = if options.device == Device::Cpu { Gpus::default() } else { Gpus::detect(&options.gpus) };
        Self::create_for_gpus(model, options, quality_budget, &gpus)
    }

    fn create_for_gpus(
        model: &Path,
        options: &EngineOptions,
        quality_budget: Option<f64>,
        gpus: &Gpus,
    ) -> Result<Self, LoadError> {
        let plan = Engine::plan(&model.to_string_lossy(), options, gpus)?;
        let (defaults, is_cpu) = (EngineOptions::default(), plan.device == Device::Cpu);
        let batch = if is_cpu || options.max_batch.is_some() { DEFAULT_MAX_BATCH } else { plan.max_batch };
        let chunks = if is_cpu { [32, 64, 128, 256, 512, 2048] } else { [256, 512, 1024, 2048, 4096, 8192] };
        let (default_chunk, chunk) =
            (plan.device.get_default_prefill_chunk(), options.resolve_prefill_chunk(plan.device));
        let mut axes = BTreeMap::from([
            (Parameter::MaxBatch, SearchAxis::new([1, 2, 4, 8, 16, 32, 64], batch, options.max_batch.unwrap_or(batch))),
            (Parameter::PrefillChunk, SearchAxis::new(chunks, default_chunk, chunk)),
            (Parameter::PageSize, SearchAxis::new([16, 64, 256], defaults.page_size, options.page_size)),
            (Parameter::Speculate, SearchAxis::new([0, 3, 7, 11, 15, 23], defaults.speculate, options.speculate)),
        ]);
        if is_cpu {
            let (cores, all) =
                (get_default_thread_count(), std::thread::available_parallelism().map_or(1, usize::from));
            let mut threads =
                vec![cores.div_ceil(4), cores.div_ceil(2), (3 * cores).div_ceil(4), cores, all.max(cores)];
            threads.dedup();
            let best = InstructionSet::detect_best().name();
            let requested = options.kernels.as_deref().map(str::to_ascii_lowercase).filter(|name| name != "auto");
            // The first two levels use no dedicated instructions, and are never the fastest.
            let levels = InstructionSet::detect_supported().into_iter().skip(2).map(|level| -> &str { level.name() });
            axes.extend([
                (Parameter::Threads, SearchAxis::new(threads, cores, options.threads.unwrap_or(cores))),
                (Parameter::TileKib, SearchAxis::new([64, 128, 256, 512, 1024], defaults.tile_kib, options.tile_kib)),
                (Parameter::StreamKib, SearchAxis::new([64, 256, 1024, 4096], defaults.stream_kib, options.stream_kib)),
                (Parameter::Kernels, SearchAxis::new(levels, best, requested.as_deref().unwrap_or(best))),
            ]);
        }
        if let Device::Cuda(_) = plan.device {
            let (default_tiling, tiling) =
                (GpuTiling::default().to_string(), options.resolve_gpu_tiling()?.to_string());
            axes.insert(Parameter::GpuTiling, SearchAxis::new(GpuTiling::list_names(), &default_tiling, &tiling));
        }
        // An explicitly requested f32 cache is not tuned.
        if plan.precision != Precision::F32 && options.cache_precision != Precision::F32 {
            axes.insert(Parameter::CachePrecision, SearchAxis::new(["auto", "f32"], "auto", "auto"));
        }
        if quality_budget.is_some() {
            let current = plan.precision.to_string();
            let axis = SearchAxis::new(["int4", "int8", "bf16", "f16", "f32"], &current, &current);
            axes.insert(Parameter::Precision, axis);
        }
        let (model, options, device, precision) = (model.into(), options.clone(), plan.device, plan.precision);
        Ok(Self { axes, model, options, device, precision, quality_budget, limits: None })
    }

    /// Leaves out changes that a workload within `limits` cannot measure.
    pub(crate) fn with_limits(self, limits: Option<WorkloadLimits>) -> Self {
        Self { limits, ..self }
    }

    /// As [`resolve_values`](Self::resolve_values), with each value clamped to the largest that the workload can reach.
    fn compute_effective_values(&self, settings: &Settings) -> Vec<Value> {
        let clamp = |(parameter, value): (&Parameter, &Value)| {
            let limit = self.limits.and_then(|limits| match parameter {
                Parameter::MaxBatch => Some(limits.concurrency),
                Parameter::PrefillChunk => Some(limits.concurrent_tokens),
                Parameter::Speculate => Some(limits.completion_tokens.saturating_sub(1)),
                _ => None,
            });
            value.as_u64().zip(limit).map_or_else(|| value.clone(), |(number, limit)| number.min(limit as u64).into())
        };
        self.axes.keys().zip(self.resolve_values(settings)).map(clamp).collect()
    }

    /// The value of every parameter, so that equivalent settings compare equal.
    fn resolve_values<'a>(&'a self, settings: &'a Settings) -> Vec<&'a Value> {
        self.axes.iter().map(|(parameter, axis)| settings.0.get(parameter).unwrap_or(&axis.start)).collect()
    }
}

/// The direction and the complete settings of the next untried proposal of `kind`. `seed` varies the order by machine.
fn propose(
    space: &SearchSpace,
    baseline: &Settings,
    tried: &[Settings],
    failed_directions: &[String],
    kind: Kind,
    seed: u64,
) -> Option<(String, Settings)> {
    let axes = || space.axes.iter().zip(space.resolve_values(baseline));
    let apply_changes = |changes: &mut dyn Iterator<Item = (Parameter, &Value)>| {
        let mut settings = baseline.clone();
        settings.0.extend(changes.map(|(parameter, value)| (parameter, value.clone())));
        settings
    };
    // The defaults are good on most machines, so poor settings are replaced in one round.
    let non_default =
        axes().filter(|&((&parameter, axis), current)| parameter != Parameter::Precision && *current != axis.default);
    let mut resets = non_default.map(|((&parameter, axis), _)| (parameter, &axis.default));
    let defaults = ("the defaults".to_owned(), apply_changes(&mut resets));

    let mut steps = Vec::new();
    for ((&parameter, axis), current) in axes().filter(|((parameter, _), _)| get_strategy_kind(**parameter) == kind) {
        // A quality budget trades precision for speed, so higher precisions are not tried.
        let direction_count = if parameter == Parameter::Precision { 1 } else { 2 };
        for (sign, is_up) in [("down", false), ("up", true)].into_iter().take(direction_count) {
            for (distance, candidate) in axis.list_values_beyond(current, is_up).into_iter().enumerate() {
                let rank = if *candidate == axis.default { 0 } else { distance + 1 };
                // A failure of one of these values says nothing about the next.
                let is_unordered = matches!(parameter, Parameter::Precision | Parameter::GpuTiling);
                let direction = format!("{parameter} {}", candidate.as_str().filter(|_| is_unordered).unwrap_or(sign));
                steps.push((rank, (direction, apply_changes(&mut [(parameter, candidate)].into_iter()))));
            }
        }
    }
    Rng::with_seed(seed).shuffle(&mut steps);
    steps.sort_by_key(|&(rank, _)| rank);

    let known: Vec<_> =
        tried.iter().chain([baseline]).map(|settings| space.compute_effective_values(settings)).collect();
    let mut proposals = [defaults].into_iter().chain(steps.into_iter().map(|(_, proposal)| proposal));
    proposals.find(|(direction, settings)| {
        !failed_directions.contains(direction) && !known.contains(&space.compute_effective_values(settings))
    })
}

/// [`Proposer`] implemented by [`propose`].
pub(super) struct BuiltInProposer<'a> {
    pub(super) space: &'a SearchSpace,
    /// Varies the search order by machine.
    pub(super) seed: u64,
}

impl Proposer for BuiltInProposer<'_> {
    fn propose(&mut self, brief: &Brief) -> Result<Offer, TuneError> {
        let baseline = brief.baseline.settings().cloned().unwrap_or_default();
        let tried: Vec<_> = brief.history.iter().filter_map(|decision| decision.settings.clone()).collect();
        let next = propose(self.space, &baseline, &tried, &brief.failed_directions, brief.kind, self.seed);
        let create_offer = |(direction, settings)| Offer::Candidate { direction, build: Build::Settings(settings) };
        Ok(next.map_or(Offer::Nothing, create_offer))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::gates::timing::{Workload, compute_limits};
    use crate::tuning::state_machine::KINDS;

    pub(super) fn space(start: &str, quality_budget: Option<f64>) -> SearchSpace {
        let mut options = EngineOptions::default();
        options.device = Device::Cpu;
        start.parse::<Settings>().unwrap().apply(&mut options).unwrap();
        let model = metainfer_test_support::fixture("llama");
        SearchSpace::new(&model, &options, quality_budget).unwrap()
    }

    /// Runs the search to exhaustion. Returns all proposals and the final baseline.
    fn run_search(space: &SearchSpace, seed: u64, speed: impl Fn(&EngineOptions) -> f64) -> (Vec<Settings>, Settings) {
        let speed = |settings: &Settings| {
            let mut options = space.options.clone();
            settings.apply(&mut options).unwrap();
            speed(&options)
        };
        let (mut baseline, mut tried, mut failed) = (Settings::default(), Vec::new(), Vec::<String>::new());
        let mut failed_once = BTreeSet::new();
        while let Some((direction, settings)) =
            KINDS.iter().find_map(|&kind| propose(space, &baseline, &tried, &failed, kind, seed))
        {
            assert_eq!(settings.to_string().parse().as_ref(), Ok(&settings), "it is within bounds");
            if speed(&settings) > speed(&baseline) {
                baseline = settings.clone();
            } else if !failed_once.insert(direction.clone()) {
                failed.push(direction);
            }
            tried.push(settings);
        }
        (tried, baseline)
    }

    #[test]
    fn defaults_are_tried_first_and_the_search_continues_past_them() {
        let log_distance = |value: usize, best: f64| (value as f64 / best).ln().abs();
        let speed = |options: &EngineOptions| {
            -log_distance(options.resolve_prefill_chunk(Device::Cpu), 64.0) - log_distance(options.tile_kib, 1024.0)
        };
        for seed in 0..5 {
            let (tried, best) = run_search(&space("prefill_chunk=3,tile_kib=2,max_batch=1", None), seed, speed);
            assert_eq!(tried[0].to_string(), "max_batch=16,prefill_chunk=256,tile_kib=128");
            assert_eq!(best.to_string(), "max_batch=16,prefill_chunk=64,tile_kib=1024");
        }
    }

    #[test]
    fn search_order_depends_on_the_seed_and_has_no_duplicates() {
        let [first, second] = [1, 2].map(|seed| run_search(&space("", None), seed, |_| 0.0).0);
        assert_ne!(first, second);
        assert_eq!(first.iter().map(Settings::to_string).collect::<BTreeSet<_>>().len(), first.len());
    }

    #[test]
    fn every_tiling_and_larger_prefill_chunks_are_proposed_only_on_cuda() {
        let list_values = |space: &SearchSpace, parameter: Parameter| -> BTreeSet<String> {
            let tried = run_search(space, 0, |_| 0.0).0;
            tried.iter().filter_map(|settings| Some(settings.0.get(&parameter)?.to_string())).collect()
        };
        let cpu = space("", None);
        let gpus = Gpus::supposing(&[24_564]);
        let cuda = SearchSpace::create_for_gpus(&cpu.model, &EngineOptions::default(), None, &gpus).unwrap();
        assert_eq!(list_values(&cuda, Parameter::GpuTiling).len(), GpuTiling::list_names().len() - 1);
        assert!(list_values(&cuda, Parameter::PrefillChunk).contains("4096"));
        assert!(list_values(&cpu, Parameter::GpuTiling).is_empty());
        assert!(!list_values(&cpu, Parameter::PrefillChunk).contains("4096"));
    }

    #[test]
    fn values_that_the_workload_cannot_tell_from_the_baseline_are_not_proposed() {
        let list_values = |start: &str, workload: &Workload, parameter: Parameter| {
            let space = space(start, None);
            let limits = compute_limits(&space.model, workload);
            let tried = run_search(&space.with_limits(limits), 0, |_| 0.0).0;
            tried.iter().filter_map(|settings| settings.0.get(&parameter)?.as_u64()).collect::<Vec<_>>()
        };
        let workload = Workload::default();
        assert_eq!(list_values("", &workload, Parameter::MaxBatch), [2, 1]);
        assert_eq!(list_values("max_batch=1", &workload, Parameter::MaxBatch), [16, 2]);
        let serial = workload.at_once(std::num::NonZero::<usize>::MIN);
        assert_eq!(list_values("", &serial, Parameter::MaxBatch), [0; 0]);
        assert_eq!(list_values("", &serial, Parameter::PrefillChunk), [128, 64]);
    }

    #[test]
    fn precision_is_proposed_only_with_a_budget() {
        let lowers = |budget| {
            let tried = run_search(&space("", budget), 0, |_| 0.0).0;
            tried.iter().any(|settings| settings.0.contains_key(&Parameter::Precision))
        };
        assert!(lowers(Some(0.01)) && !lowers(None));
    }
}
