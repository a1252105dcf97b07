//! Memory plans, for tiny models and for full-size checkpoints stored as sparse files.

use metainfer_core::gpu::{DetectOptions, Gpus};
use metainfer_core::{Device, Engine, EngineOptions, MemoryPlan, Precision};

use super::*;

const MIB: usize = 1 << 20;

fn create_qwen3_6_27b() -> TempDir {
    let (hidden, inner, vocab_size) = (5120, 17_408, 248_320);
    let mut shapes: Shapes = vec![
        ("lm_head.weight".into(), vec![vocab_size, hidden]),
        ("model.language_model.embed_tokens.weight".into(), vec![vocab_size, hidden]),
        ("model.language_model.norm.weight".into(), vec![hidden]),
        ("model.visual.merger.linear_fc1.weight".into(), vec![4608, 4608]),
        ("mtp.fc.weight".into(), vec![hidden, 2 * hidden]),
    ];
    let common: [(&str, &[usize]); 5] = [
        ("input_layernorm.weight", &[hidden]),
        ("post_attention_layernorm.weight", &[hidden]),
        ("mlp.gate_proj.weight", &[inner, hidden]),
        ("mlp.up_proj.weight", &[inner, hidden]),
        ("mlp.down_proj.weight", &[hidden, inner]),
    ];
    let full: &[(&str, &[usize])] = &[
        ("self_attn.q_proj.weight", &[2 * 24 * 256, hidden]),
        ("self_attn.k_proj.weight", &[4 * 256, hidden]),
        ("self_attn.v_proj.weight", &[4 * 256, hidden]),
        ("self_attn.o_proj.weight", &[hidden, 24 * 256]),
        ("self_attn.q_norm.weight", &[256]),
        ("self_attn.k_norm.weight", &[256]),
    ];
    let linear: &[(&str, &[usize])] = &[
        ("linear_attn.in_proj_qkv.weight", &[(16 + 16 + 48) * 128, hidden]),
        ("linear_attn.conv1d.weight", &[(16 + 16 + 48) * 128, 1, 4]),
        ("linear_attn.in_proj_z.weight", &[48 * 128, hidden]),
        ("linear_attn.in_proj_a.weight", &[48, hidden]),
        ("linear_attn.in_proj_b.weight", &[48, hidden]),
        ("linear_attn.A_log", &[48]),
        ("linear_attn.dt_bias", &[48]),
        ("linear_attn.norm.weight", &[128]),
        ("linear_attn.out_proj.weight", &[hidden, 48 * 128]),
    ];
    let mut layer_types = Vec::new();
    for layer in 0..64 {
        let (kind, attention) = if layer % 4 == 3 { ("full_attention", full) } else { ("linear_attention", linear) };
        layer_types.push(kind);
        for (name, shape) in common.iter().chain(attention) {
            shapes.push((format!("model.language_model.layers.{layer}.{name}"), shape.to_vec()));
        }
    }
    let text = json!({
        "model_type": "qwen3_5_text", "hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocab_size,
        "num_hidden_layers": 64, "layer_types": layer_types, "full_attention_interval": 4,
        "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 262_144,
        "linear_num_key_heads": 16, "linear_num_value_heads": 48, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "attn_output_gate": true,
        "output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10],
        },
    });
    let config = json!({"model_type": "qwen3_5", "tie_word_embeddings": false, "text_config": text});
    create_sparse_checkpoint(config, "BF16", 2, shapes)
}

fn plan_with(directory: &Path, gpu_mib: &[u64], configure: impl FnOnce(&mut EngineOptions)) -> MemoryPlan {
    let mut options = EngineOptions::default();
    configure(&mut options);
    Engine::plan(directory.to_str().unwrap(), &options, &Gpus::supposing(gpu_mib)).unwrap()
}

fn plan(directory: &Path, gpu_mib: &[u64]) -> MemoryPlan {
    plan_with(directory, gpu_mib, |_| {})
}

#[test]
fn a_27b_model_gets_bf16_on_80_gb_int8_on_40_and_int4_on_24() {
    let model = create_qwen3_6_27b();
    for (gpu_mib, precision) in [
        (&[81_920, 81_251, 81_559][..], Precision::Bf16),
        (&[40_960, 40_536, 46_068], Precision::Int8),
        (&[24_576, 24_268, 24_564, 23_028, 23_034], Precision::Int4),
    ] {
        for &mib in gpu_mib {
            let plan = plan(model.path(), &[mib]);
            assert_eq!((plan.precision, plan.max_seq, plan.fits()), (precision, 32_768, true), "{mib}: {plan}");
            // 16 layers have a KV cache. The other 48 have `max_batch + 7` recurrent states each.
            assert_eq!(plan.cache_bytes, plan.max_batch * 32_768 * 16 * 2 * 4 * 256 * 2);
            assert_eq!(plan.state_bytes, (plan.max_batch + 7) * 48 * (48 * 128 * 128 + 3 * 80 * 128) * 4);
        }
    }
}

#[test]
fn a_27b_model_does_not_fit_16_gb_and_reports_exact_shortfall() {
    let model = create_qwen3_6_27b();
    for mib in [16_384, 16_160, 15_360, 15_109] {
        let rejected = plan(model.path(), &[mib]);
        let missing = rejected.missing_bytes().div_ceil(MIB) as u64;
        assert!(rejected.to_string().ends_with(&format!("{mib} are free: {missing} MiB are missing")), "{rejected}");
        assert!(plan(model.path(), &[mib + missing]).fits() && !plan(model.path(), &[mib + missing - 1]).fits());
    }
}

#[test]
fn extra_memory_raises_max_seq_before_max_batch() {
    let model = create_qwen3_6_27b();
    let limits = [18_000, 18_800, 20_000, 22_000, 200_000].map(|mib| {
        let plan = plan_with(model.path(), &[mib], |options| options.precision = Precision::Int4);
        assert!(plan.fits(), "{plan}");
        (plan.max_seq, plan.max_batch)
    });
    assert!(4096 < limits[0].0 && limits[0].0 < limits[1].0 && limits[1].1 == 1, "{limits:?}");
    assert_eq!(limits[2..], [(32_768, 1), (32_768, 2), (32_768, 16)]);
}

#[test]
fn explicit_limits_are_kept_by_lowering_precision() {
    let model = create_qwen3_6_27b();
    let long = plan_with(model.path(), &[40_960], |options| options.max_seq = Some(262_144));
    assert_eq!((long.precision, long.max_seq, long.fits()), (Precision::Int4, 262_144, true));
    let wide = plan_with(model.path(), &[24_564], |options| options.max_batch = Some(32));
    assert!(wide.max_batch == 32 && wide.fits(), "{wide}");
    assert!(!plan_with(model.path(), &[40_960], |options| options.precision = Precision::F16).fits());
    let set_max_limits = |options: &mut EngineOptions| {
        (options.max_batch, options.max_seq, options.cache_mib) =
            (Some(usize::MAX), Some(usize::MAX), Some(usize::MAX));
    };
    assert!(!plan_with(model.path(), &[24_564], set_max_limits).fits());
}

#[test]
fn multi_gpu_plan_uses_vllm_with_gpu_count_dividing_head_count() {
    let model = create_qwen3_6_27b();
    assert_eq!(plan(model.path(), &[15_360, 24_564, 15_360]).cards, [1]);
    for (count, used, precision) in [(2, 2, Precision::Int4), (3, 2, Precision::Int4), (5, 4, Precision::Bf16)] {
        let gpu_mib = vec![15_109; count];
        let plan = plan(model.path(), &gpu_mib);
        assert_eq!((plan.cards.len(), plan.precision, plan.fits()), (used, precision, true), "{plan}");
        let decision = &plan.report(&Gpus::supposing(&gpu_mib)).to_json()["decision"];
        assert!(decision["inference_engine"] == "vllm" && decision["tensor_parallel_size"] == used);
    }
    assert!(plan(model.path(), &[4000, 4000]).to_string().contains("on each of 2 GPUs"));
}

#[test]
fn cpu_plan_matches_limits_and_weight_size_of_loaded_model() {
    for name in ["llama", "gptq-4"] {
        for precision in [Precision::Auto, Precision::F32, Precision::Int8, Precision::Int4] {
            let plan = plan_with(&fixture(name), &[], |options| options.precision = precision);
            let engine =
                load_with(fixture(name), |options| (options.precision, options.device) = (precision, Device::Cpu));
            let info = engine.info();
            assert_eq!((plan.precision, plan.max_seq, plan.max_batch), (info.precision, info.max_seq, info.max_batch));
            let error = plan.weight_bytes.abs_diff(info.weight_bytes);
            assert!(10 * error < info.weight_bytes, "{name} {precision}: {} {}", plan.weight_bytes, info.weight_bytes);
        }
    }
}

#[test]
fn engine_reports_cpu_fallback_reason() {
    let mut hidden = DetectOptions::default();
    hidden.visible_devices = Some(String::new());
    let reason = Gpus::detect(&hidden).absence;
    assert!(reason.is_some());
    assert_eq!(load_with(TINY_MODEL, |options| options.gpus = hidden).info().why_cpu, reason);
    assert_eq!(load_with(TINY_MODEL, |options| options.device = Device::Cpu).info().why_cpu, None);
}
