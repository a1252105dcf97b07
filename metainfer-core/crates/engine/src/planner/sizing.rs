//! Resolves the thread count, the context length and the KV cache size for this machine.

use std::num::NonZero;

use metainfer_compute::KvCacheShape;
use sysinfo::System;

use super::cgroup;
use super::footprint::ModelFootprint;
use crate::memory_plan::MIB;
use crate::{Device, EngineOptions, LoadError, MemoryPlan};

/// The default of the `max_batch` option.
pub const DEFAULT_MAX_BATCH: usize = 16;
/// The context length of a model that states no limit, and the minimum size of a default KV cache in tokens.
pub(crate) const BASELINE_CONTEXT_LENGTH: usize = 4096;
/// The memory of a default KV cache for unreferenced prefixes, beyond the peak use of running requests.
pub(crate) const PREFIX_CACHE_MIB: usize = 64;
/// The memory for recurrent state snapshots, subject to `SNAPSHOT_COUNT_RANGE`.
const SNAPSHOT_MIB: usize = 256;
/// The minimum lets two conversations alternate: a turn reads one snapshot, and saves one after its prompt and one
/// after its completion.
const SNAPSHOT_COUNT_RANGE: (usize, usize) = (6, 64);

/// The number of recurrent state slots, of `state_bytes` each: one per running request, one for rollback after a
/// rejected draft token, and the snapshots.
pub(crate) fn count_state_slots(max_batch: usize, state_bytes: usize, options: &EngineOptions) -> usize {
    let Some(max_snapshot_count) = (SNAPSHOT_MIB * MIB).checked_div(state_bytes) else { return 0 };
    let snapshot_count =
        if options.prefix_reuse { max_snapshot_count.clamp(SNAPSHOT_COUNT_RANGE.0, SNAPSHOT_COUNT_RANGE.1) } else { 0 };
    max_batch.saturating_add(snapshot_count + usize::from(options.speculate > 0))
}

/// The prefill chunk on `device`, limited to the tokens of a full batch.
pub(crate) fn limit_prefill_chunk(options: &EngineOptions, device: Device, max_batch: usize, max_seq: usize) -> usize {
    options.resolve_prefill_chunk(device).min(max_batch.saturating_mul(max_seq))
}

/// The number of usable physical cores. A second thread on a core only competes for its vector units.
pub fn get_default_thread_count() -> usize {
    let allowed = std::thread::available_parallelism().map_or(1, NonZero::get);
    System::physical_core_count().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// The bytes that this process can still allocate, within its cgroup limit.
pub fn get_available_memory() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    if system.total_memory() == 0 {
        return 0;
    }
    let cgroup_bytes = cgroup::get_available_bytes().unwrap_or(u64::MAX);
    usize::try_from(system.available_memory().min(cgroup_bytes)).unwrap_or(usize::MAX)
}

/// The inputs of KV cache sizing, besides the options.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SizingInputs {
    pub model_positions: Option<usize>,
    pub bytes_per_token: usize,
    /// The size of one slot of recurrent state.
    pub state_bytes: usize,
    /// The memory that will be left once the weights are loaded.
    pub available_bytes: usize,
}

impl SizingInputs {
    pub fn new(footprint: &ModelFootprint, plan: &MemoryPlan, bytes_per_token: usize) -> Self {
        let reserved_bytes = plan.weight_bytes.saturating_add(plan.overhead_bytes);
        let available_bytes = plan.free_bytes.unwrap_or(0).saturating_sub(reserved_bytes);
        Self {
            model_positions: footprint.max_positions,
            bytes_per_token,
            state_bytes: footprint.state_bytes,
            available_bytes,
        }
    }
}

/// The KV cache always holds one sequence of `max_seq` tokens, which the scheduler relies on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EngineSizes {
    pub max_batch: usize,
    pub max_seq: usize,
    pub cache: KvCacheShape,
    pub max_cached_blocks: usize,
}

pub(crate) fn resolve_sizes(options: &EngineOptions, inputs: SizingInputs) -> Result<EngineSizes, LoadError> {
    let (max_batch, block_size) = (options.max_batch.unwrap_or(DEFAULT_MAX_BATCH), options.page_size);
    let block_bytes = inputs.bytes_per_token.saturating_mul(block_size).max(1);
    let count_mib = |tokens: usize| tokens.div_ceil(block_size).saturating_mul(block_bytes).div_ceil(MIB);
    let states = count_state_slots(max_batch, inputs.state_bytes, options);
    if u32::try_from(states).is_err() {
        let reason = format!("it needs {states} slots of recurrent state, and a cache can have {}", u32::MAX);
        return Err(LoadError::invalid("max_batch", reason));
    }
    let available_bytes = inputs.available_bytes.saturating_sub(states.saturating_mul(inputs.state_bytes));
    let max_block_count = match options.cache_mib {
        Some(mib) => mib.saturating_mul(MIB) / block_bytes,
        None => (available_bytes / 2 / block_bytes).max(BASELINE_CONTEXT_LENGTH.div_ceil(block_size)),
    };
    let max_token_count = max_block_count.saturating_mul(block_size);

    let max_seq = match (options.max_seq, inputs.model_positions) {
        (Some(requested), Some(limit)) if requested > limit => {
            tracing::warn!("max_seq is lowered from {requested} to the model's own limit of {limit} tokens");
            limit
        }
        (Some(requested), _) => requested,
        (None, limit) => {
            let limit = limit.unwrap_or(BASELINE_CONTEXT_LENGTH);
            if (1..limit).contains(&max_token_count) {
                let mib = count_mib(limit);
                tracing::warn!("max_seq is {max_token_count}, since {limit} tokens would need a cache of {mib} MiB");
            }
            limit.min(max_token_count.max(block_size))
        }
    };

    let blocks_per_sequence = max_seq.div_ceil(block_size);
    let block_count = match options.cache_mib {
        Some(mib) if max_block_count < blocks_per_sequence => {
            let reason = format!("{max_seq} tokens need a cache of {} MiB, not {mib}", count_mib(max_seq));
            return Err(LoadError::invalid("cache_mib", reason));
        }
        Some(_) => max_block_count,
        None => max_block_count.clamp(blocks_per_sequence, blocks_per_sequence.saturating_mul(max_batch)),
    };
    if u32::try_from(block_count).is_err() {
        let option = if options.cache_mib.is_some() { "cache_mib" } else { "max_seq" };
        let reason = format!("it needs {block_count} pages, and a cache can have {}", u32::MAX);
        return Err(LoadError::invalid(option, reason));
    }
    let max_cached_blocks =
        if options.cache_mib.is_some() { block_count } else { PREFIX_CACHE_MIB * MIB / block_bytes };
    let cache = KvCacheShape { page_count: block_count, page_tokens: block_size, state_slot_count: states };
    Ok(EngineSizes { max_batch, max_seq, cache, max_cached_blocks })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A model of 32,768 positions, 16 of which take 1 MiB.
    fn create_sizing_inputs(available_mib: usize) -> SizingInputs {
        let available_bytes = available_mib * MIB;
        SizingInputs { model_positions: Some(32_768), bytes_per_token: MIB / 16, state_bytes: 0, available_bytes }
    }

    /// `max_seq`, and the KV cache's capacity in tokens.
    fn get_sizes(options: EngineOptions, available_mib: usize) -> Result<(usize, usize), String> {
        let plan = resolve_sizes(&options, create_sizing_inputs(available_mib)).map_err(|error| error.to_string())?;
        Ok((plan.max_seq, plan.cache.page_count * plan.cache.page_tokens))
    }

    fn create_options(max_seq: Option<usize>, cache_mib: Option<usize>) -> EngineOptions {
        EngineOptions { max_seq, cache_mib, ..EngineOptions::default() }
    }

    #[test]
    fn default_cache_holds_a_full_batch_within_half_the_available_memory() {
        assert_eq!(get_sizes(create_options(None, None), 1 << 20), Ok((32_768, 16 * 32_768)));
        assert_eq!(get_sizes(create_options(None, None), 10_000), Ok((32_768, 80_000)));
    }

    #[test]
    fn default_max_seq_shrinks_to_the_cache_capacity() {
        assert_eq!(get_sizes(create_options(None, None), 1000), Ok((8000, 8000)));
        assert_eq!(get_sizes(create_options(None, None), 0), Ok((4096, 4096)));
        assert_eq!(get_sizes(create_options(None, Some(100)), 0), Ok((1600, 1600)));
    }

    #[test]
    fn state_slots_cover_the_batch_and_a_bounded_snapshot_count() {
        let slots = |bytes, prefix_reuse, speculate| {
            count_state_slots(4, bytes, &EngineOptions { prefix_reuse, speculate, ..EngineOptions::default() })
        };
        assert_eq!([0, 1, 16 * MIB, 150 * MIB].map(|bytes| slots(bytes, true, 0)), [0, 4 + 64, 4 + 16, 4 + 6]);
        assert_eq!([slots(MIB, false, 0), slots(MIB, false, 7)], [4, 4 + 1]);
    }

    #[test]
    fn state_slots_are_reserved_before_the_cache_and_overflow_is_rejected() {
        let inputs = SizingInputs { state_bytes: 150 * MIB, ..create_sizing_inputs(10_000) };
        let cache = resolve_sizes(&EngineOptions::default(), inputs).unwrap().cache;
        assert_eq!((cache.state_slot_count, cache.page_count), (23, (10_000 - 23 * 150) / 2));
        let oversized = EngineOptions { max_batch: Some(usize::MAX), ..EngineOptions::default() };
        assert!(resolve_sizes(&oversized, inputs).unwrap_err().to_string().contains("max_batch"));
    }

    #[test]
    fn only_an_explicit_cache_size_fills_with_cached_prefixes() {
        let get_max_cached_blocks = |cache_mib| {
            resolve_sizes(&create_options(None, cache_mib), create_sizing_inputs(10_000)).unwrap().max_cached_blocks
        };
        assert_eq!((get_max_cached_blocks(None), get_max_cached_blocks(Some(3000))), (64, 3000));
    }

    #[test]
    fn explicit_max_seq_fits_the_cache_and_is_capped_by_the_model() {
        assert_eq!(get_sizes(create_options(Some(20_001), None), 1000), Ok((20_001, 20_016)));
        assert_eq!(get_sizes(create_options(Some(usize::MAX), None), 1000), Ok((32_768, 32_768)));
    }

    #[test]
    fn too_small_or_overflowing_cache_size_is_rejected() {
        let get_error = |max_seq, mib| get_sizes(create_options(max_seq, Some(mib)), 1 << 20).unwrap_err();
        assert_eq!(get_error(Some(3200), 100), "invalid `cache_mib`: 3200 tokens need a cache of 200 MiB, not 100");
        assert_eq!(get_error(None, 0), "invalid `cache_mib`: 16 tokens need a cache of 1 MiB, not 0");
        assert!(get_error(None, usize::MAX).contains("cache_mib"));
    }
}
