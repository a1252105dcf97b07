//! The text output of `metainfer gpu`, and its plan for a checkpoint that only vLLM can run.

use super::*;

fn print_summary(flags: &[&str]) -> String {
    capture_output(metainfer("gpu", flags[0]).args(&flags[1..]).env("CUDA_VISIBLE_DEVICES", "")).1
}

#[test]
fn text_shows_actual_precision_and_json_keeps_script_values() {
    let model = TINY_MODEL;
    for flags in [&["--memory-mib", "81559"][..], &["--memory-mib", "81559", "--model", model], &["--model", model]] {
        let text = print_summary(flags);
        assert!(text.contains(": bf16, ") && !text.contains("fp16"), "{text}");
        assert_eq!(run_for_json(gpu_command().args(flags))["decision"]["quantization"], "fp16");
    }
    let text = print_summary(&["--port=1"]);
    assert!(text.contains("16 at once") && !text.contains("int4") && !text.contains("1024"), "{text}");
}

/// A sparse file with 60 GiB of quantized weights.
fn create_quantized_model(method: &str, tensor: &str, dtype: &str, element_bytes: usize) -> TempDir {
    let config = json!({"model_type": "qwen3", "hidden_size": 5120, "num_hidden_layers": 64, "num_attention_heads": 64,
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 32768,
        "quantization_config": {"quant_method": method}});
    create_sparse_checkpoint(config, dtype, element_bytes, vec![(tensor.into(), vec![(60 << 30) / element_bytes])])
}

#[test]
fn fp8_and_compressed_tensors_are_planned_for_vllm_as_saved() {
    for model in [
        create_quantized_model("fp8", "a.weight", "F8_E4M3", 1),
        create_quantized_model("compressed-tensors", "a.weight_packed", "I32", 4),
    ] {
        for (memory_mib, gpu_count) in [("81559", 1), ("46068", 2), ("24564", 4)] {
            let flags = ["--memory-mib", memory_mib].repeat(4);
            let actual = run_for_json(gpu_command().arg("--model").arg(model.path()).args(flags));
            let plan = &actual["plan"];
            let expected = json!({"inference_engine": "vllm", "tensor_parallel_size": gpu_count});
            assert_json_includes(&actual["decision"], &expected);
            assert_eq!(plan["weights_mib"], 60 * 1024 / gpu_count);
            // A token's keys and values take 256 KiB.
            assert_eq!(plan["max_seq"], 32_768);
            assert_eq!(plan["cache_mib"], plan["max_batch"].as_u64().unwrap() * 8192 / gpu_count);
        }
        let (_, stderr) = run_json(gpu_command().arg("--model").arg(model.path()).env("CUDA_VISIBLE_DEVICES", ""), 1);
        assert_contains(stderr, "not supported");
    }
}
