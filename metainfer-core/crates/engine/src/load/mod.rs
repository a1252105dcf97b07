//! Model loading: from a model's name to a running engine, or to a memory plan.

mod build;
mod checks;
mod draft;
mod gpu_settings;
mod source;

use std::sync::{Arc, OnceLock, mpsc};
use std::time::SystemTime;

use metainfer_gpu::Gpus;
use metainfer_model::checkpoint::{Headers, reject_adapter};
use metainfer_model::{Checkpoint, ModelDirectory, Progress};

use self::build::{BuiltModel, ModelBuilder, get_free_memory};
use self::checks::{check_options, resolve_instruction_set};
use self::draft::DraftSource;
pub(crate) use self::source::ModelSource;
use crate::generation::OutputChannels;
use crate::handle::{Shared, WorkerThread};
use crate::input_processor::InputProcessor;
use crate::planner::footprint::ModelFootprint;
use crate::planner::sizing::{self, EngineSizes, SizingInputs};
use crate::planner::{MemoryPlanner, check_device};
use crate::scheduler::{Scheduler, SchedulerLimits};
use crate::speculative::Speculator;
use crate::worker::Worker;
use crate::{Device, Engine, EngineOptions, LoadError, MemoryPlan, ModelInfo, Precision};

/// The result of [`Engine::plan_as_saved`].
pub struct SavedPlan {
    /// The plan, with weights in the checkpoint's format.
    pub plan: MemoryPlan,
    /// The built-in engine lacks the checkpoint's quantization or architecture.
    pub requires_vllm: bool,
}

impl Engine {
    /// Loads `model`, which is a directory, a Hugging Face id or an object store URL, downloading it if necessary. It
    /// blocks.
    pub fn load(model: &str, options: &EngineOptions) -> Result<Self, LoadError> {
        Self::load_with_progress(model, options, |_| {})
    }

    /// [`load`](Self::load) with a `progress` callback.
    pub fn load_with_progress(
        model: &str,
        options: &EngineOptions,
        mut progress: impl FnMut(Progress),
    ) -> Result<Self, LoadError> {
        load(model, options, &mut progress)
    }

    /// The memory plan of `model` on `gpus`, or on the CPU if there are none. Only the config and the headers of the
    /// weight files are read or downloaded. A model that is too large is not an error: see [`MemoryPlan::fits`].
    pub fn plan(model: &str, options: &EngineOptions, gpus: &Gpus) -> Result<MemoryPlan, LoadError> {
        check_options(options)?;
        check_device(options.device, gpus)?;
        let ModelSource { mut footprint, .. } = ModelSource::from_metadata(model, options)?;
        footprint.draft_bytes = DraftSource::from_metadata(options)?.map_or(0, |draft| draft.estimate_bytes());
        let planner = MemoryPlanner { model: &footprint, options };
        if let Some(plan) = planner.plan_for_gpus(gpus) {
            return Ok(plan);
        }
        let minimal_plan = planner.plan_for_cpu(get_free_memory());
        if !minimal_plan.fits() {
            return Ok(minimal_plan);
        }
        let sizing_inputs =
            SizingInputs::new(&footprint, &minimal_plan, planner.count_token_bytes(minimal_plan.precision));
        let EngineSizes { max_batch, max_seq, cache, .. } = sizing::resolve_sizes(options, sizing_inputs)?;
        let cache_bytes = (cache.page_count * cache.page_tokens).saturating_mul(sizing_inputs.bytes_per_token);
        let state_bytes = cache.state_slot_count.saturating_mul(footprint.state_bytes);
        Ok(MemoryPlan { max_batch, max_seq, cache_bytes, state_bytes, ..minimal_plan })
    }

    /// The memory plan for vLLM on `gpus`, which keeps weights in the checkpoint's format, with f32 as 16 bits. Unlike
    /// [`plan`](Self::plan), it covers every quantization and architecture.
    #[doc(hidden)]
    pub fn plan_as_saved(model: &str, options: &EngineOptions, gpus: &Gpus) -> Result<SavedPlan, LoadError> {
        check_options(options)?;
        let options = &EngineOptions { precision: Precision::F16, ..options.clone() };
        let metadata = metainfer_download::fetch_headers(model, &options.hub)?;
        let ((config, _), headers) = (metainfer_model::read_config(&metadata.path)?, Headers::read(&metadata.path)?);
        let weight_bytes = headers.count_loaded_bytes();
        let checkpoint = Checkpoint::from_headers(&metadata.path, headers).map_err(LoadError::from);
        let source = checkpoint.and_then(|checkpoint| ModelSource::new(&metadata.path, &config, checkpoint, options));
        // vLLM would ignore an adapter that its arguments do not name.
        let requires_vllm = source.is_err() && reject_adapter(&metadata.path).is_ok();
        let footprint = match source {
            Ok(source) => source.footprint,
            Err(error) => ModelFootprint::estimate(&config, weight_bytes).ok_or(error)?,
        };
        let planner = MemoryPlanner { model: &footprint, options };
        Ok(SavedPlan { plan: planner.plan_for_gpus(gpus).unwrap_or_else(|| planner.plan_for_cpu(None)), requires_vllm })
    }

    /// Rejects a model that is not downloaded yet and that no recipe covers, using only its config and tensor headers.
    /// Corrupt files are reported by the load.
    #[doc(hidden)]
    pub fn check_before_download(model: &str, options: &EngineOptions) -> Result<(), LoadError> {
        if let Some((metadata, config, checkpoint)) = metainfer_download::check_before_download(model, &options.hub)? {
            ModelSource::new(&metadata.path, &config, checkpoint, options)?;
        }
        Ok(())
    }
}

fn load(name: &str, options: &EngineOptions, progress: &mut dyn FnMut(Progress)) -> Result<Engine, LoadError> {
    // Validate first, so that an invalid option fails before a download of gigabytes.
    check_options(options)?;
    let kernels = resolve_instruction_set(options.kernels.as_deref())?;
    let gpus = match options.device {
        Device::Auto | Device::Cuda(_) => Gpus::detect(&options.gpus),
        Device::Cpu => Gpus::default(),
        Device::Wgpu if cfg!(feature = "wgpu") => Gpus::default(),
        Device::Wgpu => return Err(LoadError::UnsupportedDevice(options.device)),
    };
    check_device(options.device, &gpus)?;
    Engine::check_before_download(name, options)?;

    let ModelDirectory { path, config, checkpoint, tokenizer, template, eos_token_ids: end_tokens, sampling } =
        ModelDirectory::open(&metainfer_download::resolve_model_directory(name, &options.hub, progress)?)?;
    let mut source = ModelSource::new(&path, &config, checkpoint, options)?;
    let draft = DraftSource::open(options, &tokenizer, progress)?;
    source.footprint.draft_bytes = draft.as_ref().map_or(0, DraftSource::estimate_bytes);
    let threads = options.threads.unwrap_or_else(sizing::get_default_thread_count);
    let mut builder = ModelBuilder { source: &source, tokenizer: &tokenizer, options, kernels, threads, progress };
    let (mut built, cpu_fallback_reason) = builder.build_on_best_device(&gpus)?;
    let speculator =
        Speculator::new(options.speculate, draft.map(|draft| draft.build(builder, &mut built)).transpose()?);
    let BuiltModel { decoder, plan, sizes, sizing_inputs, weight_bytes, cache_writes } = built;
    let EngineSizes { max_batch, max_seq, cache, max_cached_blocks } = sizes;
    // This unmaps the checkpoint's files.
    drop((source.tensors, source.files));
    tracing::info!(target: metainfer_model::DEFAULTS_LOG_TARGET, "{}", sampling.describe());

    let max_seq = decoder.learned_position_count().map_or(max_seq, |positions| positions.min(max_seq));
    let vocabulary = decoder.vocabulary_size();
    let max_batched_tokens = sizing::limit_prefill_chunk(options, plan.device, max_batch, max_seq);
    let mut scheduler = Scheduler::new(SchedulerLimits { max_batch, max_batched_tokens, max_cached_blocks }, cache);
    if let Some(length) = source.architecture.get_max_unscaled_length() {
        scheduler.limit_prefix_reuse(length);
    }
    let block_bytes = sizing_inputs.bytes_per_token * cache.page_tokens;
    let worker = Worker::new(decoder, scheduler, speculator, block_bytes, sizing_inputs.state_bytes);
    let (stats, shutdown_flag) = (worker.stats.clone(), worker.shutdown_flag.clone());
    let writers = Arc::new(cache_writes);
    let cache_writes = Arc::downgrade(&writers);
    let (submissions, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new()
        .name("metainfer-engine".into())
        .spawn(move || {
            worker.serve(receiver);
            drop(writers);
            metainfer_compute::trim_heap();
        })
        .map_err(|cause| LoadError::Resources(format!("cannot start the engine's thread: {cause}")))?;

    let info = ModelInfo {
        name: name.into(),
        path,
        recipe: source.recipe,
        precision: plan.precision,
        device: plan.device,
        why_cpu: cpu_fallback_reason,
        kernels: match plan.device {
            Device::Cuda(_) => "cuda",
            Device::Wgpu => "wgpu",
            Device::Auto | Device::Cpu => kernels.name(),
        }
        .into(),
        threads,
        max_batch,
        max_seq,
        vocabulary,
        weight_bytes,
        loaded_at: SystemTime::now(),
        report: plan.report(&gpus),
    };
    let (end_tokens, prefix_reuse) = (end_tokens.into(), options.prefix_reuse);
    let grammar_vocabulary = OnceLock::new();
    let input_processor = InputProcessor {
        tokenizer,
        template,
        end_tokens,
        sampling,
        vocabulary,
        max_seq,
        prefix_reuse,
        grammar_vocabulary,
    };
    let channels = OutputChannels::new(max_batch.saturating_add(options.max_queue));
    let worker_thread = WorkerThread::new(thread, &channels);
    Ok(Engine(Arc::new(Shared {
        info,
        cache,
        input_processor,
        channels,
        submissions,
        stats,
        shutdown_flag,
        cache_writes,
        worker_thread,
    })))
}
