//! Builds the decoder on the selected device: calibration, weight packing and KV cache allocation.

use std::mem;

use metainfer_compute::{
    ComputeError, Decoder, GpuOptions, InstructionSet, KvCacheShape, PackedWeights, Settings, Tuning, Weights,
};
use metainfer_gpu::Gpus;
use metainfer_model::{Progress, Tokenizer, WeightFile};

use super::gpu_settings::parse_gpu_features;
use super::source::{CALIBRATION_TEXT, ModelSource};
use crate::memory_plan::MIB;
use crate::planner::sizing::{EngineSizes, SizingInputs};
use crate::planner::{MemoryPlanner, sizing, to_weight_format};
use crate::scheduler::SchedulerLimits;
use crate::speculative::count_max_replayed_tokens;
use crate::weight_cache::{BackgroundWrite, CacheEntry, create_kernel_cache};
use crate::{Device, EngineOptions, LoadError, MemoryPlan, Precision};

const MAX_PASSAGE_TOKENS: usize = 128;

/// A model on its device.
pub(super) struct BuiltModel {
    pub decoder: Decoder,
    pub plan: MemoryPlan,
    pub sizes: EngineSizes,
    pub sizing_inputs: SizingInputs,
    pub weight_bytes: usize,
    pub cache_writes: Vec<BackgroundWrite>,
}

/// The device-independent inputs of a build.
pub(super) struct ModelBuilder<'a> {
    pub source: &'a ModelSource,
    pub tokenizer: &'a Tokenizer,
    pub options: &'a EngineOptions,
    pub kernels: InstructionSet,
    pub threads: usize,
    pub progress: &'a mut dyn FnMut(Progress),
}

impl ModelBuilder<'_> {
    /// Builds on the device that the options select. Also returns the reason if `auto` fell back to the CPU.
    pub fn build_on_best_device(&mut self, gpus: &Gpus) -> Result<(BuiltModel, Option<String>), LoadError> {
        let planner = MemoryPlanner { model: &self.source.footprint, options: self.options };
        let is_auto = self.options.device == Device::Auto;
        let can_fall_back = |error: &_| is_auto && matches!(error, LoadError::Device { .. } | LoadError::DoesNotFit(_));
        let cpu_fallback_reason = match planner.plan_for_gpus(gpus).map(|plan| self.build_on_gpu(plan)) {
            Some(Ok(built)) => return Ok((built, None)),
            Some(Err(error)) if can_fall_back(&error) => Some(error.to_string()),
            Some(Err(error)) => return Err(error),
            None => gpus.absence.clone(),
        };
        if let Some(reason) = cpu_fallback_reason.as_ref().filter(|_| !gpus.cards.is_empty() || gpus.has_driver_error) {
            tracing::warn!("using the CPU: {reason}");
        }
        Ok((self.build_on_cpu(planner)?, cpu_fallback_reason))
    }

    fn build_on_gpu(&mut self, plan: MemoryPlan) -> Result<BuiltModel, LoadError> {
        if !plan.fits() {
            return Err(LoadError::DoesNotFit(Box::new(plan)));
        }
        if let count @ 2.. = plan.cards.len() {
            let reason = format!(
                "the model fits only across {count} GPUs ({plan}); serve it by vLLM with --tensor-parallel-size {count}"
            );
            return Err(LoadError::Device { device: plan.device, why: reason });
        }
        let mut resolved = self.options.clone();
        resolved.max_batch = Some(plan.max_batch);
        resolved.max_seq.get_or_insert(plan.max_seq);
        resolved.cache_mib = Some(plan.cache_bytes / MIB);
        self.build(plan, &resolved)
    }

    fn build_on_cpu(&mut self, planner: MemoryPlanner<'_>) -> Result<BuiltModel, LoadError> {
        let (plan, best) = (planner.plan_for_cpu(get_free_memory()), planner.plan_for_cpu(None));
        match (plan.fits(), self.options.precision) {
            (false, Precision::Auto) => return Err(LoadError::DoesNotFit(Box::new(plan))),
            // An explicit precision is honoured, since swap may be available.
            (false, _) => tracing::warn!("the model may not fit: {plan}"),
            (true, _) if plan.precision == best.precision => {}
            (true, _) => {
                let best = MemoryPlan { free_bytes: plan.free_bytes, ..best };
                tracing::warn!("loading the model at {}, since {best}", plan.precision);
            }
        }
        self.build(plan, self.options)
    }

    pub fn build(&mut self, plan: MemoryPlan, options: &EngineOptions) -> Result<BuiltModel, LoadError> {
        self.source.files.iter().for_each(WeightFile::wait_until_settled);
        let outcome = self.read_weights(plan, options);
        // A changed file also explains any read error, and its weights must not reach the weight cache.
        self.source.files.iter().try_for_each(WeightFile::check_unchanged)?;
        let (mut built, uncached) = outcome?;
        built.cache_writes.extend(uncached.and_then(|(entry, packed)| entry.save(packed)));
        Ok(built)
    }

    /// Also returns the packed weights if they are missing from the weight cache.
    fn read_weights(
        &mut self,
        plan: MemoryPlan,
        options: &EngineOptions,
    ) -> Result<(BuiltModel, Option<(CacheEntry, PackedWeights)>), LoadError> {
        let ModelSource { architecture, tensors, footprint, .. } = self.source;
        let device = plan.device;
        let to_load_error = |error| LoadError::from_compute(error, device);
        if plan.precision == Precision::F32 && options.cache_precision == Precision::F16 {
            return Err(LoadError::invalid("cache_precision", "it cannot be f16 when `precision` is f32"));
        }
        let settings = Settings {
            device: to_compute_device(device),
            format: to_weight_format(plan.precision),
            kernels: self.kernels,
            threads: self.threads,
            tuning: Tuning {
                exact_cache: options.cache_precision == Precision::F32,
                tile_bytes: options.tile_kib << 10,
                stream_bytes: options.stream_kib << 10,
            },
        };

        // A GPU's cache file is held entirely in host memory, which an uncached load does not need.
        let fits_host =
            device == Device::Cpu || get_free_memory().is_none_or(|bytes| plan.weight_bytes < bytes / 4 * 3);
        let packed_cache = options.packed_cache.as_ref().filter(|_| fits_host);
        let entry = packed_cache
            .and_then(|cache| CacheEntry::new(cache, self.source.get_cache_key_inputs(), settings, plan.weight_bytes));
        let gpu_options = match device {
            Device::Auto | Device::Cpu => GpuOptions::default(),
            Device::Cuda(_) | Device::Wgpu => self.create_gpu_options(&plan, options, entry.is_some())?,
        };
        let mut cached_weights = entry.as_ref().map(|entry| entry.read(self.threads)).unwrap_or_default();
        let (weights, decoder, sizing_inputs, sizes) = loop {
            let packed = mem::take(&mut cached_weights);
            let mut weights = Weights::with_packed_weights(tensors.clone(), settings, packed, gpu_options.clone())
                .map_err(to_load_error)?;
            let sizing_inputs = SizingInputs::new(footprint, &plan, weights.cache_bytes_per_token(architecture));
            let sizes = sizing::resolve_sizes(options, sizing_inputs)?;
            let decoder = self.pack_weights(&mut weights, sizes.cache).map_err(to_load_error)?;
            if !weights.is_missing_calibration() {
                break (weights, decoder, sizing_inputs, sizes);
            }
        };
        for warning in decoder.warnings() {
            tracing::warn!("{warning}");
        }
        let uncached = entry.and_then(|entry| Some((entry, weights.get_newly_packed()?)));
        let (weight_bytes, cache_writes) = (weights.packed_bytes(), Vec::new());
        Ok((BuiltModel { decoder, plan, sizes, sizing_inputs, weight_bytes, cache_writes }, uncached))
    }

    /// The limits bound every step of the scheduler, and of a draft model, whose steps have one token for each
    /// sequence or at most a prefill chunk.
    fn create_gpu_options(
        &self,
        plan: &MemoryPlan,
        options: &EngineOptions,
        keep_packed_weights: bool,
    ) -> Result<GpuOptions, LoadError> {
        let ModelSource { footprint, directory, .. } = self.source;
        let max_batch = options.max_batch.unwrap_or(plan.max_batch);
        let max_seq = options.max_seq.unwrap_or(plan.max_seq).min(footprint.max_positions.unwrap_or(usize::MAX));
        let max_batched_tokens = sizing::limit_prefill_chunk(options, plan.device, max_batch, max_seq);
        // Each running sequence writes to a block of its own.
        let block_bytes =
            MemoryPlanner { model: footprint, options }.count_token_bytes(plan.precision) * options.page_size;
        let max_block_count = options.cache_mib.and_then(|mib| mib.saturating_mul(MIB).checked_div(block_bytes));
        let max_segments = max_batch.min(max_block_count.unwrap_or(usize::MAX)).max(1);
        let max_replayed_tokens =
            if footprint.state_bytes > 0 { count_max_replayed_tokens(options.speculate) } else { 0 };
        let limits = SchedulerLimits { max_batch: max_segments, max_batched_tokens, max_cached_blocks: 0 };
        Ok(GpuOptions {
            max_step_tokens: limits.count_max_step_tokens(max_replayed_tokens),
            max_segments,
            max_positions: max_seq,
            cache_directory: options.packed_cache.as_ref().and_then(|cache| create_kernel_cache(cache, directory)),
            keep_packed_weights,
            tiling: options.resolve_gpu_tiling()?.0,
            disabled_features: parse_gpu_features(&options.disabled_gpu_features)?,
            profile_path: options.gpu_profile_path.clone(),
        })
    }

    /// Calibration, if the format needs it, is a first pass over the layers.
    fn pack_weights(&mut self, weights: &mut Weights, cache: KvCacheShape) -> Result<Decoder, ComputeError> {
        let (architecture, mut calibration_steps) = (&self.source.architecture, 0);
        let mut report = |done, total| (self.progress)(Progress::Weights { done, total });
        weights.calibrate(architecture, || tokenize_calibration_text(self.tokenizer), &mut |done, total| {
            calibration_steps = total;
            report(done, 2 * total);
        })?;
        weights.build_decoder(architecture, cache, &mut |done, total| {
            report(calibration_steps + done, calibration_steps + total)
        })
    }
}

/// The int4 calibration set: prose, code, Chinese and arithmetic, each truncated to `MAX_PASSAGE_TOKENS`.
fn tokenize_calibration_text(tokenizer: &Tokenizer) -> Vec<u32> {
    let passages = CALIBRATION_TEXT.split("---").flat_map(|passage| tokenizer.encode(passage.trim()));
    passages.flat_map(|tokens| tokens.into_iter().take(MAX_PASSAGE_TOKENS)).collect()
}

fn to_compute_device(device: Device) -> metainfer_compute::Device {
    match device {
        Device::Auto | Device::Cpu => metainfer_compute::Device::Cpu,
        Device::Cuda(index) => metainfer_compute::Device::Cuda(index),
        Device::Wgpu => metainfer_compute::Device::Wgpu,
    }
}

/// `None` if the system does not report it.
pub(super) fn get_free_memory() -> Option<usize> {
    Some(sizing::get_available_memory()).filter(|&bytes| bytes > 0)
}
