//! The memory planner: selects a device, a precision and limits that fit. It prefers the highest precision that leaves
//! room for the baseline context length. Remaining memory goes to context length, then to concurrency.

mod cgroup;
pub(crate) mod footprint;
pub mod sizing;

use std::cmp::Reverse;

use metainfer_compute::{StoredType, WeightFormat};
use metainfer_gpu::Gpus;

use self::footprint::ModelFootprint;
use self::sizing::{BASELINE_CONTEXT_LENGTH, DEFAULT_MAX_BATCH};
use crate::memory_plan::MIB;
use crate::{Device, EngineOptions, LoadError, MemoryPlan, Precision};

/// Enough for coding tools. A longer context requires `max_seq`.
const MAX_DEFAULT_CONTEXT_LENGTH: usize = 32_768;
/// The batch size on a device that does not report its memory.
const FALLBACK_MAX_BATCH: usize = 4;
/// The driver's context, cuBLAS, logits, and the memory that a load leaves free.
const GPU_RESERVED_BYTES: usize = 1024 * MIB;
/// A draft model's own logits, activations and cuBLAS workspace on a GPU.
const DRAFT_RESERVED_BYTES: usize = 256 * MIB;
/// At least the weight bytes divided by this are reserved for step buffers and allocator rounding.
const WEIGHTS_TO_SCRATCH_RATIO: usize = 20;
/// The measured overhead of the process, and the tokenizer's memory per byte of its file.
const PROCESS_BYTES: usize = 30 * MIB;
const TOKENIZER_MEMORY_FACTOR: usize = 7;

pub(crate) fn to_weight_format(precision: Precision) -> WeightFormat {
    match precision {
        Precision::F32 | Precision::Auto => WeightFormat::F32,
        Precision::Bf16 => WeightFormat::Bf16,
        Precision::F16 => WeightFormat::F16,
        Precision::Int8 => WeightFormat::Int8,
        Precision::Int4 => WeightFormat::Int4,
    }
}

/// Rejects a CUDA device that does not exist.
pub(crate) fn check_device(device: Device, gpus: &Gpus) -> Result<(), LoadError> {
    let reason = match (device, gpus.cards.len()) {
        (Device::Cuda(_), 0) => format!(
            "{}; check that `nvidia-smi` lists the GPU, or use device `cpu`",
            gpus.absence.as_deref().unwrap_or("no GPU was detected")
        ),
        (Device::Cuda(index), count) if index >= count => format!("the last visible GPU is cuda:{}", count - 1),
        _ => return Ok(()),
    };
    Err(LoadError::Device { device, why: reason })
}

#[derive(Clone, Copy)]
pub(crate) struct MemoryPlanner<'a> {
    pub model: &'a ModelFootprint,
    pub options: &'a EngineOptions,
}

impl MemoryPlanner<'_> {
    /// The plan for the GPUs that the options allow, or `None` if they allow none. If no plan fits, returns the one
    /// with the fewest missing bytes.
    pub fn plan_for_gpus(self, gpus: &Gpus) -> Option<MemoryPlan> {
        let get_free_bytes = |index: usize| {
            let mib = gpus.cards[index].memory?.free_mib;
            Some(usize::try_from(mib).unwrap_or(usize::MAX).saturating_mul(MIB))
        };
        let mut gpu_indices: Vec<usize> = (0..gpus.cards.len()).collect();
        match self.options.device {
            Device::Auto => gpu_indices.sort_by_key(|&index| Reverse(get_free_bytes(index))),
            Device::Cuda(requested) => gpu_indices.retain(|&index| index == requested),
            Device::Cpu => return None,
            Device::Wgpu => return self.maximize_limits(self.list_precisions(true)[0], &[], None),
        }
        let plan = |rank: usize, count: usize| {
            let gpu_indices = &gpu_indices[..count];
            let precisions = self.list_precisions(gpu_indices.iter().all(|&index| gpus.cards[index].has_bf16()));
            // The last GPU has the least memory. One that does not report its memory cannot hold a shard.
            let free_bytes = get_free_bytes(*gpu_indices.last()?);
            self.maximize_limits(*precisions.get(rank)?, gpu_indices, free_bytes)
                .filter(|_| count == 1 || free_bytes.is_some())
        };
        let (ranks, counts) = (0..self.list_precisions(true).len(), 1..=gpu_indices.len());
        let single_gpu = ranks.clone().flat_map(|rank| counts.clone().take(1).map(move |count| (rank, count)));
        let multi_gpu = ranks.flat_map(|rank| counts.clone().skip(1).map(move |count| (rank, count)));
        // `min_by_key` returns the first of equals, which is the preferred plan among those that fit.
        single_gpu.chain(multi_gpu).filter_map(|(rank, count)| plan(rank, count)).min_by_key(MemoryPlan::missing_bytes)
    }

    /// The CPU plan, sized for one request of the baseline context length. More memory is committed on demand.
    pub fn plan_for_cpu(self, free_bytes: Option<usize>) -> MemoryPlan {
        let model = self.model;
        let max_seq =
            self.options.max_seq.unwrap_or(usize::MAX).min(self.get_context_limit()).min(BASELINE_CONTEXT_LENGTH);
        let step_token_count = self.options.resolve_prefill_chunk(Device::Cpu).min(max_seq);
        let activation_bytes = step_token_count.saturating_mul(model.step_values).saturating_mul(4);
        let tokenizer_bytes = model.tokenizer_bytes.saturating_mul(TOKENIZER_MEMORY_FACTOR);
        let overhead_bytes = [tokenizer_bytes, activation_bytes, model.draft_bytes]
            .into_iter()
            .fold(PROCESS_BYTES, usize::saturating_add);
        let plan = |precision| MemoryPlan {
            device: Device::Cpu,
            cards: Vec::new(),
            precision,
            saved_bits: model.saved_bits,
            max_batch: 1,
            max_seq,
            weight_bytes: model.count_weight_bytes(to_weight_format(precision)),
            cache_bytes: max_seq.saturating_mul(self.count_token_bytes(precision)),
            state_bytes: self.count_state_bytes(1),
            overhead_bytes,
            free_bytes,
        };
        let is_f32 = self.options.precision == Precision::Auto && model.stored == StoredType::F32;
        let precisions = self.list_precisions(true);
        let best = plan(if is_f32 { Precision::F32 } else { precisions[0] });
        precisions.into_iter().map(plan).fold(best, |best, next| if best.fits() { best } else { next })
    }

    /// The candidate precisions in descending order, starting at 16 bits.
    fn list_precisions(self, has_bf16: bool) -> Vec<Precision> {
        let half = if has_bf16 && self.model.stored != StoredType::F16 { Precision::Bf16 } else { Precision::F16 };
        match self.options.precision {
            Precision::Auto => vec![half, Precision::Int8, Precision::Int4],
            requested => vec![requested],
        }
    }

    /// The KV cache bytes per token.
    pub fn count_token_bytes(self, precision: Precision) -> usize {
        let is_f32 = self.options.cache_precision == Precision::F32;
        self.model.count_token_bytes(if is_f32 { WeightFormat::F32 } else { to_weight_format(precision) })
    }

    fn get_context_limit(self) -> usize {
        self.model.max_positions.or(self.options.max_seq).unwrap_or(BASELINE_CONTEXT_LENGTH).max(1)
    }

    fn count_state_bytes(self, max_batch: usize) -> usize {
        let slot_bytes = self.model.state_bytes;
        sizing::count_state_slots(max_batch, slot_bytes, self.options).saturating_mul(slot_bytes)
    }

    /// The plan with the largest limits that fit in `free_bytes` on each GPU, or else with the smallest useful ones.
    /// `None` if the model cannot be split over that many GPUs.
    fn maximize_limits(
        self,
        precision: Precision,
        gpu_indices: &[usize],
        free_bytes: Option<usize>,
    ) -> Option<MemoryPlan> {
        let (options, format, shard_count) = (self.options, to_weight_format(precision), gpu_indices.len().max(1));
        let kv_shard_count = if shard_count == 1 { 1 } else { self.model.count_kv_shards(shard_count)? };
        let block_bytes =
            self.count_token_bytes(precision).saturating_mul(options.page_size).div_ceil(kv_shard_count).max(1);
        let weight_bytes = self.model.count_weight_bytes(format).div_ceil(shard_count);
        // The cache is sized in whole MiB.
        let count_cache_bytes = |max_seq: usize, sequence_count: usize| {
            let block_count = max_seq.div_ceil(options.page_size).saturating_mul(sequence_count);
            block_count.saturating_mul(block_bytes).div_ceil(MIB).saturating_mul(MIB)
        };
        let requested_cache_bytes = options.cache_mib.map(|mib| mib.saturating_mul(MIB));
        let draft_bytes = if self.model.draft_bytes > 0 { self.model.draft_bytes + DRAFT_RESERVED_BYTES } else { 0 };
        let plan = |max_seq: usize, sequence_count: usize| {
            let max_batch = options.max_batch.unwrap_or(sequence_count);
            let device = gpu_indices.first().map_or(options.device, |&index| Device::Cuda(index));
            let max_batched_tokens = sizing::limit_prefill_chunk(options, device, max_batch, max_seq);
            let activation_bytes = max_batched_tokens.saturating_mul(self.model.gpu_step_bytes);
            let scratch_bytes =
                activation_bytes.saturating_add(self.model.count_dequantized_bytes(format)) / shard_count;
            MemoryPlan {
                device,
                cards: gpu_indices.to_vec(),
                precision,
                saved_bits: self.model.saved_bits,
                max_batch,
                max_seq,
                weight_bytes,
                cache_bytes: requested_cache_bytes.unwrap_or_else(|| count_cache_bytes(max_seq, sequence_count)),
                state_bytes: self.count_state_bytes(max_batch).div_ceil(shard_count),
                overhead_bytes: (scratch_bytes.max(weight_bytes / WEIGHTS_TO_SCRATCH_RATIO))
                    .saturating_add(GPU_RESERVED_BYTES + draft_bytes),
                free_bytes,
            }
        };

        let cache_tokens = requested_cache_bytes
            .map_or(usize::MAX, |bytes| (bytes / block_bytes).max(1).saturating_mul(options.page_size));
        let baseline = BASELINE_CONTEXT_LENGTH.min(cache_tokens);
        let (min, max) = match options.max_seq {
            Some(requested) => (requested, requested),
            None if free_bytes.is_none() => (baseline, baseline),
            None => (baseline, MAX_DEFAULT_CONTEXT_LENGTH.min(cache_tokens)),
        };
        let limit = self.get_context_limit();
        let max_seq = find_largest(min.min(limit), max.min(limit), |max_seq| plan(max_seq, 1).fits());
        let max = options.max_batch.unwrap_or(DEFAULT_MAX_BATCH);
        let has_explicit_limits = options.max_batch.is_some() && options.max_seq.is_some();
        let max = if free_bytes.is_none() && !has_explicit_limits { max.min(FALLBACK_MAX_BATCH) } else { max };
        Some(plan(max_seq, find_largest(1, max, |sequence_count| plan(max_seq, sequence_count).fits())))
    }
}

/// Binary search for the largest value up to `high` that `fits`. Returns `low` if no larger one does.
fn find_largest(mut low: usize, mut high: usize, fits: impl Fn(usize) -> bool) -> usize {
    while low < high {
        let middle = high - (high - low) / 2;
        if fits(middle) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    low
}
