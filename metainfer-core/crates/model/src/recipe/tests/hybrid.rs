//! Recipes with linear attention and experts: a full-size released config, and rejected configs.

use metainfer_compute::{FeedForwardBlock, WeightFormat};
use serde_json::{Value as Json, json};

use super::Model;

/// Qwen3.6-27B, with the keys that transformers' config class does not declare.
fn create_released_model() -> Model {
    let text = json!({"model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 5120,
        "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4,
        "head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 48, "max_position_embeddings": 262_144,
        "attn_output_gate": true, "output_gate_type": "swish", "full_attention_interval": 4,
        "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1, "partial_rotary_factor": 0.25,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25,
            "mrope_interleaved": true, "mrope_section": [11, 11, 10]}});
    let config = json!({"model_type": "qwen3_5", "tie_word_embeddings": false, "text_config": text});

    type Tensors = &'static [(&'static str, &'static [usize])];
    const GLOBAL: Tensors = &[
        ("model.language_model.embed_tokens.weight", &[248_320, 5120]),
        ("model.language_model.norm.weight", &[5120]),
        ("lm_head.weight", &[248_320, 5120]),
        ("model.visual.pos_embed.weight", &[2304, 1152]),
        ("mtp.layers.0.mlp.up_proj.weight", &[17408, 5120]),
    ];
    const EVERY_LAYER: Tensors = &[
        ("input_layernorm.weight", &[5120]),
        ("post_attention_layernorm.weight", &[5120]),
        ("mlp.gate_proj.weight", &[17408, 5120]),
        ("mlp.up_proj.weight", &[17408, 5120]),
        ("mlp.down_proj.weight", &[5120, 17408]),
    ];
    const FULL: Tensors = &[
        ("self_attn.q_proj.weight", &[12288, 5120]),
        ("self_attn.k_proj.weight", &[1024, 5120]),
        ("self_attn.v_proj.weight", &[1024, 5120]),
        ("self_attn.o_proj.weight", &[5120, 6144]),
        ("self_attn.q_norm.weight", &[256]),
        ("self_attn.k_norm.weight", &[256]),
    ];
    const LINEAR: Tensors = &[
        ("linear_attn.in_proj_qkv.weight", &[10240, 5120]),
        ("linear_attn.in_proj_z.weight", &[6144, 5120]),
        ("linear_attn.in_proj_b.weight", &[48, 5120]),
        ("linear_attn.in_proj_a.weight", &[48, 5120]),
        ("linear_attn.conv1d.weight", &[10240, 1, 4]),
        ("linear_attn.dt_bias", &[48]),
        ("linear_attn.A_log", &[48]),
        ("linear_attn.norm.weight", &[128]),
        ("linear_attn.out_proj.weight", &[5120, 6144]),
    ];
    let layers = (0..64).flat_map(|layer| {
        let tensors = EVERY_LAYER.iter().chain(if layer % 4 == 3 { FULL } else { LINEAR });
        tensors.map(move |(name, shape)| (format!("model.language_model.layers.{layer}.{name}"), shape.to_vec()))
    });
    Model { config, shapes: GLOBAL.iter().map(|&(name, shape)| (name.into(), shape.into())).chain(layers).collect() }
}

#[test]
fn released_config_resolves_with_expected_cache_and_state_sizes() {
    let resolved = create_released_model().resolve_shipped();
    let architecture = resolved.architecture;
    assert_eq!(resolved.max_positions, Some(262_144));
    assert_eq!(architecture.cache_bytes_per_token(WeightFormat::Bf16), 64 << 10);
    assert_eq!(architecture.state_bytes(), 48 * (48 * 128 * 128 + 3 * 10240) * 4);
    let full = architecture.layers[3].attention.block.full().unwrap();
    assert_eq!(full.rotary.as_ref().unwrap().frequencies.len(), 32);
}

#[test]
fn config_selects_the_moe_layers() {
    let layers = Model::from_fixture("qwen3_moe").resolve_shipped().architecture.layers;
    let sparse: Vec<_> =
        layers.iter().map(|layer| matches!(layer.feed_forward.block, FeedForwardBlock::MixtureOfExperts(_))).collect();
    assert_eq!(sparse, [false, false, false, true]);
}

#[test]
fn rejects_unsupported_hybrid_config_with_its_cause() {
    let cases: [(&str, Json, &[&str]); 8] = [
        ("qwen3_5_text", json!({"linear_num_key_heads": 4}), &["6 value heads", "4 key heads"]),
        ("qwen3_5_text", json!({"linear_conv_kernel_dim": 5}), &["conv1d.weight", "1, 4]", "1, 5]"]),
        ("qwen3_5_text", json!({"output_gate_type": "sigmoid"}), &["output_gate_type", "--ignore-pins"]),
        ("qwen3_5_text", json!({"attn_output_gate": false}), &["attn_output_gate = false"]),
        ("qwen3_5_text", json!({"layer_types": vec!["sliding_attention"; 4]}), &["layer_types[0]"]),
        ("qwen3_moe", json!({"num_experts_per_tok": 6}), &["6 of 5 experts"]),
        ("qwen3_moe", json!({"num_local_experts": u32::MAX}), &["mlp.gate.weight", "[5, 40]"]),
        ("qwen3_5_moe_text", json!({"moe_intermediate_size": 21}), &["experts.0.gate_proj", "[21, 40]"]),
    ];
    for (name, keys, parts) in cases {
        Model::from_fixture(name).with_config(keys).assert_rejected(parts);
    }
}
