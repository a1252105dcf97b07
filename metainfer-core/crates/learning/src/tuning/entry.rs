//! Entry points of the tuning loop: lock the workspace, locate the model, and set up the task, evaluator and proposer.

use std::cell::Cell;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use metainfer_engine::{Device, EngineOptions, GpuTiling};
use metainfer_knowledge::race::{RaceKind, Target};
use metainfer_knowledge::tuned::settings::Parameter;
use metainfer_knowledge::tuned::weights;
use metainfer_knowledge::{MODEL_PLACEHOLDER, Note, Source, Workspace, compute_short_hash, coverage};
use metainfer_util::StopFlag;
use serde::Serialize;
use serde_json::json;
use strum::VariantNames;

use super::agents::AgentProposer;
use super::driver::Driver;
use super::evaluator::GateEvaluator;
use super::prerequisites::Prerequisites;
use super::search::{BuiltInProposer, SearchSpace};
use super::store::Store;
use super::{Build, Ending, Progress, Proposer, Result, State, TuneError, TuneOptions, winners};
use crate::gates::timing;
use crate::reference::Reference;
use crate::{evolution, loops};

/// Tunes `model`, a directory or a Hugging Face id, with the built-in tuner or `options.agent`. Blocks.
///
/// A model that no recipe covers is learned first. After an error, a stop or a crash, the same call resumes without
/// losing or repeating work.
pub fn tune(
    workspace: &Workspace,
    model: &str,
    options: &TuneOptions,
    stop: &StopFlag,
    mut progress: impl FnMut(Progress),
) -> Result<Ending, TuneError> {
    run_tuning(workspace, model, options, None, stop, &mut progress)
}

/// [`tune`], with `proposer` instead of the built-in tuner. The same gates and benchmarks apply.
pub fn tune_with(
    workspace: &Workspace,
    model: &str,
    options: &TuneOptions,
    proposer: &mut dyn Proposer,
    stop: &StopFlag,
    mut progress: impl FnMut(Progress),
) -> Result<Ending, TuneError> {
    run_tuning(workspace, model, options, Some(proposer), stop, &mut progress)
}

fn run_tuning(
    workspace: &Workspace,
    model: &str,
    options: &TuneOptions,
    proposer: Option<&mut dyn Proposer>,
    stop: &StopFlag,
    progress: &mut dyn FnMut(Progress),
) -> Result<Ending> {
    let _guard = workspace.lock("tune")?;
    let workspace = &workspace.interruptible(stop);
    let run = || {
        // Validates everything possible before a long download.
        Store::new(workspace.folder()).load_state()?;
        let initial_build = resolve_initial_build(options, proposer.is_some())?;
        if let Some(agent) = &options.agent {
            agent.sandbox.check().map_err(create_invalid_error)?;
        }
        let mut report_download = |step| progress(Progress::Learning(evolution::Progress::Model(step)));
        let directory = metainfer_download::resolve_model_directory(model, &options.engine.hub, &mut report_download)?;
        let directory = &std::path::absolute(&directory).unwrap_or(directory);
        let workspace = &workspace.with_redacted_path(directory, MODEL_PLACEHOLDER);
        let kind = if options.server { RaceKind::Server } else { RaceKind::Recipe };
        let target = &Target::of_model(directory, options.label.as_deref().unwrap_or(model), kind)?;
        let prerequisites =
            Prerequisites { workspace, model: directory, target, options, stop, cost_usd: Cell::new(0.0) };
        run_task(prerequisites, initial_build, proposer, progress)
    };
    // An operation that the stop flag interrupts fails with an error of its own.
    run().map_err(|error| if stop.is_stopped() { TuneError::Stopped } else { error })
}

fn create_invalid_error(reason: impl ToString) -> TuneError {
    TuneError::Invalid(reason.to_string())
}

/// `None` selects the server that won the race.
fn resolve_initial_build(options: &TuneOptions, has_proposer: bool) -> Result<Option<Build>> {
    let reason = match (options.server, &options.from) {
        (false, None) => return Ok(Some(Build::Settings(options.settings.clone()))),
        (false, Some(_)) => "the option `from` (a server directory to start from) requires tuning a server".into(),
        (true, _) if options.agent.is_none() && !has_proposer => {
            "the built-in tuner searches only settings; a server needs an agent".into()
        }
        (true, None) => return Ok(None),
        (true, Some(directory)) => match Source::read(directory)? {
            source if source.text("serve.sh").is_some() => return Ok(Some(Build::Server(source))),
            _ => format!("{} has no serve.sh, so it is not a server", directory.display()),
        },
    };
    Err(TuneError::Invalid(reason))
}

fn run_task(
    prerequisites: Prerequisites,
    initial_build: Option<Build>,
    proposer: Option<&mut dyn Proposer>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Ending> {
    let Prerequisites { workspace, model, target, stop, .. } = prerequisites;
    super::driver::sync(workspace)?;
    workspace.check_scripts_approved()?;
    if !prerequisites.options.server {
        prerequisites.ensure_covered(progress)?;
    }
    let mut options = TuneOptions { engine: prerequisites.options.resolve_engine(), ..prerequisites.options.clone() };
    options.engine.recipes.extend(coverage::recipes(workspace)?);
    // The starting precision is the user's choice, and needs no quality budget.
    let mut initial_engine = options.engine.clone();
    options.settings.apply(&mut initial_engine).map_err(create_invalid_error)?;
    options.engine.precision = initial_engine.precision;
    if options.reference.python.is_none() {
        options.reference.python = workspace.environment()?.python_path;
    }

    let (options, hardware) = (&options, &winners::describe_hardware(&options.engine));
    let is_free = proposer.is_none() && options.agent.is_none();
    let max_spend = if is_free { f64::INFINITY } else { options.max_spend };
    // A baseline's precision holds only for the weights whose quality was measured.
    let weights = options.quality_budget.map(|_| weights::compute_digest(workspace, model)).transpose()?;
    let task = &compute_task_hash(target, options, hardware, initial_build.as_ref(), weights);
    let job = Job { workspace, model, target, task, hardware, options, max_spend, stop };
    let reference = &resolve_reference(&prerequisites, options, is_free)?;
    let space = (!options.server).then(|| SearchSpace::new(model, &options.engine, options.quality_budget));
    let space = space.transpose().map_err(|error| TuneError::Baseline(format!("it does not load: {error}")))?;
    let space = space.map(|space| space.with_limits(timing::compute_limits(model, &options.workload)));
    let evaluator = &GateEvaluator { job, reference, space: space.as_ref() };

    let (mut agents, mut built_in);
    let proposer: &mut dyn Proposer = match (proposer, &options.agent, &space) {
        (Some(proposer), ..) => proposer,
        (None, Some(options), _) => {
            let (hidden, task_description) = (reference.list_held_out_files(), describe_task(&job, space.as_ref()));
            agents = AgentProposer { options, workspace, hidden, task_description, spend: 0.0 };
            &mut agents
        }
        (None, None, Some(space)) => {
            let seed = u64::from_str_radix(&compute_short_hash(workspace.machine_id()), 16).unwrap_or(0);
            built_in = BuiltInProposer { space, seed };
            &mut built_in
        }
        (None, None, None) => return Err(create_invalid_error("a server needs an agent")),
    };
    Driver { job, proposer, evaluator, progress }.run(|progress| {
        let build =
            initial_build.map_or_else(|| prerequisites.obtain_winning_server(progress).map(Build::Server), Ok)?;
        Ok((build, prerequisites.cost_usd.get()))
    })
}

fn resolve_reference(prerequisites: &Prerequisites, options: &TuneOptions, is_built_in: bool) -> Result<Reference> {
    if options.reference.source.is_none() && prerequisites.is_covered()? {
        return Ok(Reference::own(prerequisites.model, &options.engine)?);
    }
    match Reference::find(prerequisites.model, &options.reference)? {
        reference if is_built_in || reference.can_evaluate_agents() => Ok(reference),
        _ => Ok(Reference::transformers(prerequisites.model, options.reference.python.as_deref())?),
    }
}

/// Hashes every input that makes two baselines incomparable.
fn compute_task_hash(
    target: &Target,
    options: &TuneOptions,
    hardware: &str,
    start: Option<&Build>,
    weights: Option<String>,
) -> String {
    let engine = &options.engine;
    let prefill_chunk = engine.resolve_prefill_chunk(engine.device);
    let sizes =
        json!([engine.threads, engine.max_batch, engine.max_seq, prefill_chunk, engine.page_size, engine.cache_mib]);
    let kernels = json!([engine.kernels, engine.tile_kib, engine.stream_kib, engine.prefix_reuse]);
    let speculation = json!([engine.speculate, engine.draft_model]);
    let mut numerics = format!("{} {} {}", engine.precision, engine.cache_precision, engine.device);
    // The default adds nothing, so that the hash of a stored task without this option still matches.
    if let Some(tiling) = engine.resolve_gpu_tiling().ok().filter(|&tiling| tiling != GpuTiling::default()) {
        numerics += &format!(" {tiling}");
    }
    numerics.extend(weights.map(|digest| format!(" {digest}")));
    let objectives = json!([options.workload.id(), options.goal, options.quality_budget, start.map(Build::digest)]);
    compute_short_hash(json!([target.id(), hardware, objectives, sizes, kernels, speculation, numerics]).to_string())
}

/// Describes the task for an agent's prompt.
fn describe_task(job: &Job, space: Option<&SearchSpace>) -> String {
    let text = format!("The hardware is: {}. The model is {}.", job.hardware, job.target.label());
    let Some(&SearchSpace { device, .. }) = space else { return text };
    let is_cuda = matches!(device, Device::Cuda(_));
    let names = Parameter::VARIANTS.iter().filter(|&&name| is_cuda || name != "gpu_tiling").join(", ");
    let tilings = is_cuda.then(|| format!("`gpu_tiling` is one of {}. ", GpuTiling::list_names().join(", ")));
    let precision = match job.options.quality_budget {
        Some(budget) => format!("A change of `precision` may raise perplexity by {:.2}% at most.", budget * 100.0),
        None => "`precision` may not change.".into(),
    };
    let EngineOptions { page_size, tile_kib, stream_kib, speculate, .. } = job.options.engine;
    format!(
        "{text} The settings are: {names}. Unless they are set, `prefill_chunk` is {} tokens, `page_size` {page_size} \
         tokens (a multiple of 16), and the kernels' `tile_kib` and `stream_kib` are {tile_kib} and {stream_kib}. \
         `speculate`, the maximum number of draft tokens per step, is {speculate}. {}{precision}",
        job.options.engine.resolve_prefill_chunk(device),
        tilings.unwrap_or_default()
    )
}

/// The inputs that are constant during a task.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) model: &'a Path,
    pub(super) target: &'a Target,
    pub(super) task: &'a str,
    pub(super) hardware: &'a str,
    pub(super) options: &'a TuneOptions,
    /// `options.max_spend`, or infinity for the built-in tuner, which has no cost.
    pub(super) max_spend: f64,
    pub(super) stop: &'a StopFlag,
}

impl Job<'_> {
    pub(super) fn get_store(&self) -> Store {
        Store::new(self.workspace.folder())
    }
}

/// The tuning status of a machine and its fleet.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Status {
    /// This machine's current or last task.
    pub state: Option<State>,
    /// The directory of the best server, if the task tunes one.
    pub server: Option<PathBuf>,
    /// The summary of each machine's last tuning round.
    pub fleet: Vec<Note>,
}

/// Reads the status, even while a tuner runs. Does not contact the remote: sync first for current data.
pub fn status(workspace: &Workspace) -> Result<Status, TuneError> {
    let fleet = loops::read_last_summaries::<State>(&workspace.snapshot()?)?;
    let store = Store::new(workspace.folder());
    let state = store.load_state()?;
    let server = state.as_ref().map(|state| store.get_server_directory(state)).filter(|directory| directory.is_dir());
    Ok(Status { state, server, fleet })
}
