//! The `gpu` and `tier` of health. Both are always objects, with null for what is not known.

use metainfer_gpu::{Card, Gpus};
use serde_json::{Value, json};

use crate::upstream::UpstreamHealth;

/// Readers of the endpoint file expect `memory_gb` to be a string.
pub(super) fn describe_gpu(gpu_info: Option<&Card>, gpus: &Gpus) -> Value {
    json!({
        "name": gpu_info.map(|gpu_info| &gpu_info.name),
        "memory_gb": format!("{:.1}", gpu_info.map_or(0, Card::total_mib) as f64 / 1024.0),
        "driver": gpus.driver,
        "cuda": gpus.cuda,
    })
}

/// Sets `gpu` and `tier` if the upstream omits them. `gpus` is `Some` for a local upstream.
pub(crate) fn fill_missing_fields(mut health: UpstreamHealth, gpus: Option<&Gpus>) -> UpstreamHealth {
    if !health.gpu.is_object() {
        health.gpu = describe_gpu(gpus.and_then(Gpus::find_largest), gpus.unwrap_or(&Gpus::default()));
    }
    if let Some(memory) = health.gpu.get_mut("memory_gb").filter(|memory| memory.is_number()) {
        *memory = memory.to_string().into();
    }
    if !health.tier.is_object() {
        let size_tier = gpus.map(|gpus| gpus.tier().size_tier.to_string());
        health.tier =
            json!({"size_tier": size_tier, "quantization": null, "max_batch": null, "max_seq": health.max_model_len});
    }
    health
}
