//! Tiny checkpoints with the head sizes of real models: a fixture's config and tokenizer, with seeded random weights.

use safetensors::Dtype;
use safetensors::tensor::TensorView;

use super::*;

const HIDDEN_SIZE: usize = 128;
const INNER_SIZE: usize = 128;
const HEAD_COUNT: usize = 4;
const KV_HEAD_COUNT: usize = 2;
const VOCABULARY_SIZE: usize = 288;
pub const EXPERT_COUNT: usize = 4;

struct CheckpointBuilder {
    generator: fastrand::Rng,
    /// The name, shape and bf16 bytes of each tensor.
    tensors: Vec<(String, Vec<usize>, Vec<u8>)>,
}

impl CheckpointBuilder {
    /// Adds what every model of two layers has. `norm_mean` is 0 for a model that adds 1 to its norms' weights.
    fn new(norm_mean: f32) -> Self {
        let mut builder = Self { generator: fastrand::Rng::with_seed(1), tensors: Vec::new() };
        builder.add_tensor("model.embed_tokens.weight", &[VOCABULARY_SIZE, HIDDEN_SIZE], 0.0, 1.0);
        builder.add_matrix("lm_head", VOCABULARY_SIZE, HIDDEN_SIZE);
        builder.add_vector("model.norm.weight", HIDDEN_SIZE, norm_mean);
        for layer in 0..2 {
            for norm in ["input_layernorm", "post_attention_layernorm"] {
                builder.add_vector(&format!("model.layers.{layer}.{norm}.weight"), HIDDEN_SIZE, norm_mean);
            }
        }
        builder
    }

    fn add_tensor(&mut self, name: &str, shape: &[usize], mean: f32, standard_deviation: f32) {
        let values = (0..shape.iter().product::<usize>())
            .map(|_| mean + (self.generator.f32() - 0.5) * 12f32.sqrt() * standard_deviation);
        let bytes = values.flat_map(|value| ((value.to_bits() >> 16) as u16).to_le_bytes()).collect();
        self.tensors.push((name.into(), shape.into(), bytes));
    }

    fn add_vector(&mut self, name: &str, length: usize, mean: f32) {
        self.add_tensor(name, &[length], mean, 0.2);
    }

    /// The product keeps the variance of its input, so every block has a large effect on the logits.
    fn add_matrix(&mut self, name: &str, output_count: usize, input_count: usize) {
        self.add_tensor(&format!("{name}.weight"), &[output_count, input_count], 0.0, (input_count as f32).powf(-0.5));
    }

    fn add_feed_forward(&mut self, prefix: &str) {
        self.add_matrix(&format!("{prefix}.gate_proj"), INNER_SIZE, HIDDEN_SIZE);
        self.add_matrix(&format!("{prefix}.up_proj"), INNER_SIZE, HIDDEN_SIZE);
        self.add_matrix(&format!("{prefix}.down_proj"), HIDDEN_SIZE, INNER_SIZE);
    }

    fn add_attention(&mut self, layer: usize, head_size: usize, has_gate: bool, norm_mean: f32) {
        let prefix = format!("model.layers.{layer}.self_attn");
        let query_size = HEAD_COUNT * head_size;
        self.add_matrix(&format!("{prefix}.q_proj"), if has_gate { 2 * query_size } else { query_size }, HIDDEN_SIZE);
        self.add_matrix(&format!("{prefix}.k_proj"), KV_HEAD_COUNT * head_size, HIDDEN_SIZE);
        self.add_matrix(&format!("{prefix}.v_proj"), KV_HEAD_COUNT * head_size, HIDDEN_SIZE);
        self.add_matrix(&format!("{prefix}.o_proj"), HIDDEN_SIZE, query_size);
        // Larger queries concentrate attention on a few positions, so that a wrong page changes the result.
        self.add_vector(&format!("{prefix}.q_norm.weight"), head_size, norm_mean + 1.0);
        self.add_vector(&format!("{prefix}.k_norm.weight"), head_size, norm_mean);
    }

    fn write_checkpoint(self, fixture_name: &str, fields: Value) -> TempDir {
        let directory = copy_fixture(fixture_name);
        let sizes = json!({
            "hidden_size": HIDDEN_SIZE, "intermediate_size": INNER_SIZE, "num_attention_heads": HEAD_COUNT,
            "num_key_value_heads": KV_HEAD_COUNT, "num_hidden_layers": 2, "tie_word_embeddings": false,
        });
        edit_json(directory.path().join("config.json"), |config| {
            *config = merge_json(merge_json(config.take(), sizes), fields)
        });
        let views = self
            .tensors
            .iter()
            .map(|(name, shape, bytes)| (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap()));
        write_file(directory.path().join("model.safetensors"), safetensors::serialize(views, None).unwrap());
        directory
    }
}

/// A copy of a fixture. One that has no tokenizer gets one of 64 tokens, which fits every fixture's vocabulary.
pub fn copy_fixture(name: &str) -> TempDir {
    let directory = copy_model(fixture(name));
    let tokenizer_path = directory.path().join("tokenizer.json");
    if !tokenizer_path.exists() {
        let mut tokenizer = read_json(fixture("qwen2").join("tokenizer.json"));
        tokenizer["added_tokens"] = json!([]);
        tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64().unwrap() < 64);
        write_file(tokenizer_path, tokenizer.to_string());
    }
    directory
}

/// Qwen3, with heads of 128.
pub fn create_dense_model() -> TempDir {
    let mut builder = CheckpointBuilder::new(1.0);
    for layer in 0..2 {
        builder.add_attention(layer, 128, false, 1.0);
        builder.add_feed_forward(&format!("model.layers.{layer}.mlp"));
    }
    builder.write_checkpoint("qwen3", json!({"head_dim": 128, "layer_types": ["full_attention", "full_attention"]}))
}

/// Qwen3.5: a delta rule with heads of 128, then gated attention with heads of 256.
pub fn create_hybrid_model() -> TempDir {
    let (key_size, value_head_count) = (128, 2);
    let value_size = value_head_count * 128;
    let channel_count = 2 * key_size + value_size;
    let prefix = "model.layers.0.linear_attn";
    let mut builder = CheckpointBuilder::new(0.0);
    for (name, size) in [("qkv", channel_count), ("z", value_size), ("a", value_head_count), ("b", value_head_count)] {
        builder.add_matrix(&format!("{prefix}.in_proj_{name}"), size, HIDDEN_SIZE);
    }
    builder.add_matrix(&format!("{prefix}.out_proj"), HIDDEN_SIZE, value_size);
    builder.add_tensor(&format!("{prefix}.conv1d.weight"), &[channel_count, 1, 4], 0.0, 0.5);
    // The state decays slowly, so that one from the wrong slot changes the result.
    builder.add_vector(&format!("{prefix}.A_log"), value_head_count, -3.0);
    builder.add_vector(&format!("{prefix}.dt_bias"), value_head_count, 0.0);
    builder.add_vector(&format!("{prefix}.norm.weight"), 128, 1.0);
    builder.add_attention(1, 256, true, 0.0);
    for layer in 0..2 {
        builder.add_feed_forward(&format!("model.layers.{layer}.mlp"));
    }
    let fields = json!({
        "head_dim": 256, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": key_size,
        "linear_value_head_dim": 128, "linear_num_key_heads": 1, "linear_num_value_heads": value_head_count,
    });
    builder.write_checkpoint("qwen3_5_text", fields)
}

/// Qwen3-MoE with heads of 128, which routes each token to `active_count` experts.
pub fn create_expert_model(active_count: usize) -> TempDir {
    let mut builder = CheckpointBuilder::new(1.0);
    for layer in 0..2 {
        builder.add_attention(layer, 128, false, 1.0);
        builder.add_matrix(&format!("model.layers.{layer}.mlp.gate"), EXPERT_COUNT, HIDDEN_SIZE);
        for expert in 0..EXPERT_COUNT {
            builder.add_feed_forward(&format!("model.layers.{layer}.mlp.experts.{expert}"));
        }
    }
    let fields = json!({
        "head_dim": 128, "decoder_sparse_step": 1, "mlp_only_layers": [], "moe_intermediate_size": INNER_SIZE,
        "num_local_experts": EXPERT_COUNT, "num_experts_per_tok": active_count, "norm_topk_prob": true,
    });
    builder.write_checkpoint("qwen3_moe", fields)
}
