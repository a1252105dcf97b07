//! Model-independent validation of `EngineOptions`.

use metainfer_compute::{InstructionSet, KvCacheShape};

use super::gpu_settings::parse_gpu_features;
use crate::error::check_range;
use crate::speculative::MAX_DRAFT_TOKENS;
use crate::{EngineOptions, LoadError, Precision};

const MAX_THREADS: usize = 1024;
const MAX_PAGE_SIZE: usize = 1024;
const MAX_TILE_KIB: usize = 1 << 16;

pub(super) fn check_options(options: &EngineOptions) -> Result<(), LoadError> {
    for (option, value, min) in
        [("max_batch", options.max_batch, 1), ("max_seq", options.max_seq, 2), ("cache_mib", options.cache_mib, 1)]
    {
        if let Some(value) = value.filter(|&value| value < min) {
            return Err(LoadError::invalid(option, format!("it must be at least {min}, not {value}")));
        }
    }
    for (option, value, range) in [
        ("threads", options.threads.unwrap_or(1), 1..=MAX_THREADS),
        ("tile_kib", options.tile_kib, 1..=MAX_TILE_KIB),
        ("stream_kib", options.stream_kib, 1..=MAX_TILE_KIB),
        ("speculate", options.speculate, 0..=MAX_DRAFT_TOKENS),
    ] {
        check_range(value, range).map_err(|reason| LoadError::invalid(option, reason))?;
    }
    if !matches!(options.cache_precision, Precision::Auto | Precision::F32 | Precision::F16) {
        let reason = format!("it must be auto, f32 or f16, not {}", options.cache_precision);
        return Err(LoadError::invalid("cache_precision", reason));
    }
    let (size, unit) = (options.page_size, KvCacheShape::PAGE_UNIT);
    if !(unit..=MAX_PAGE_SIZE).contains(&size) || !size.is_multiple_of(unit) {
        let reason = format!("it must be a multiple of {unit} from {unit} to {MAX_PAGE_SIZE}, not {size}");
        return Err(LoadError::invalid("page_size", reason));
    }
    options.resolve_gpu_tiling()?;
    parse_gpu_features(&options.disabled_gpu_features)?;
    Ok(())
}

pub(super) fn resolve_instruction_set(name: Option<&str>) -> Result<InstructionSet, LoadError> {
    let Some(name) = name.filter(|name| !name.eq_ignore_ascii_case("auto")) else {
        return Ok(InstructionSet::detect_best());
    };
    let available = InstructionSet::detect_supported();
    available.iter().copied().find(|kernels| kernels.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
        let names: Vec<&str> = available.iter().map(|kernels| kernels.name()).collect();
        LoadError::invalid("kernels", format!("this CPU can run {}, but not `{name}`", names.join(", ")))
    })
}
