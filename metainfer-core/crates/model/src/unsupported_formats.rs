//! Detects weight formats that cannot be loaded: PyTorch pickles, GGUF and PEFT adapters.

use std::collections::BTreeSet;

pub const PYTORCH_UNSUPPORTED_MESSAGE: &str = "its weights are pickled PyTorch files (pytorch_model.bin), and only safetensors \
    can be read; load the model with transformers and save it again with `save_pretrained`";
pub const GGUF_UNSUPPORTED_MESSAGE: &str = "GGUF cannot be read; use the model's original safetensors, which \
    `--precision int8` or `int4` quantizes while loading";
pub(super) const ADAPTER_ONLY_MESSAGE: &str = "it contains a LoRA adapter, not a full model; merge it into its base model \
    (peft's `merge_and_unload`) and save that";
const ADAPTER_WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// Whether `name` is the weights of a PEFT adapter, or a shard or index of them.
pub fn is_adapter_file(name: &str) -> bool {
    let unsharded_name = name.trim_end_matches(".index.json");
    ADAPTER_WEIGHT_FILES.contains(&unsharded_name) || name.starts_with("adapter_model-")
}

/// The error message for a directory whose files `names` hold weights in an unsupported format.
pub(super) fn describe_unsupported_format(names: &BTreeSet<String>) -> Option<&'static str> {
    let any = |test: fn(&str) -> bool| names.iter().any(|name| test(name));
    if any(|name| name.starts_with("pytorch_model") && name.ends_with(".bin")) {
        Some(PYTORCH_UNSUPPORTED_MESSAGE)
    } else if any(|name| name.ends_with(".gguf")) {
        Some(GGUF_UNSUPPORTED_MESSAGE)
    } else {
        any(is_adapter_file).then_some(ADAPTER_ONLY_MESSAGE)
    }
}
