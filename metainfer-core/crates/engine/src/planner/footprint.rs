//! A model's memory footprint at each precision, computed from its architecture and tensor shapes.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use metainfer_compute::{
    Architecture, AttentionBlock, FeedForward, FeedForwardBlock, Projection, StoredTensor, StoredType, WeightFormat,
    WeightRef,
};
use metainfer_model::recipe::ResolvedRecipe;
use metainfer_model::{Config, TOKENIZER_FILE};

/// Counts only the tensors that the architecture uses, so not a vision tower or a duplicate of a tied head.
#[derive(Clone, Debug)]
pub(crate) struct ModelFootprint {
    /// The type that most of the checkpoint is stored in.
    pub stored: StoredType,
    /// The most common bit width of the checkpoint's quantized weights.
    pub saved_bits: Option<usize>,
    pub max_positions: Option<usize>,
    /// The size of the tokenizer's file.
    pub tokenizer_bytes: usize,
    /// The size of one slot of recurrent state.
    pub state_bytes: usize,
    /// The activation elements of the widest layer, per token of a step.
    pub step_values: usize,
    /// The bytes of a GPU decoder's buffers for each token of a step.
    pub gpu_step_bytes: usize,
    /// The element count of the largest fused gate and up projection.
    gate_up_values: usize,
    /// The total memory of the draft model, if any.
    pub draft_bytes: usize,
    /// The distinct pairs of query head count and KV head count.
    heads: HashSet<(usize, usize)>,
    /// The element count of each precision class.
    weight_counts: HashMap<WeightPrecisionClass, usize>,
    token_bytes: usize,
    f32_token_bytes: usize,
}

/// How a weight's bit width follows from the selected precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum WeightPrecisionClass {
    Standard,
    Min8Bit,
    Min16Bit,
    AlwaysF32,
    /// Keeps the checkpoint's bit width.
    Prequantized(usize),
}

impl WeightPrecisionClass {
    fn count_bytes_per_32_weights(self, format: WeightFormat) -> usize {
        match (self, format) {
            (Self::AlwaysF32, _) | (_, WeightFormat::F32) => 128,
            (Self::Prequantized(bits), _) => 4 * bits + 4,
            (Self::Min16Bit, _) | (_, WeightFormat::Bf16 | WeightFormat::F16) => 64,
            (Self::Min8Bit, _) | (_, WeightFormat::Int8) => 34,
            (_, WeightFormat::Int4) => 18,
        }
    }
}

fn list_dense_weights(block: &FeedForward) -> impl Iterator<Item = &WeightRef> {
    block.gate.iter().chain([&block.up, &block.down]).map(|projection| &projection.weight)
}

/// The precision class of each matrix, by tensor name. Vectors are too small to count.
fn classify_matrices<'a>(
    architecture: &'a Architecture,
    tensors: &HashMap<String, StoredTensor>,
) -> HashMap<&'a str, WeightPrecisionClass> {
    use WeightPrecisionClass::{AlwaysF32, Min8Bit, Min16Bit, Standard};

    let get_weight = |projection: &'a Projection| &projection.weight;
    let mut standard = vec![&architecture.embedding.tokens, &architecture.head.projection.weight];
    let (mut min_8_bit, mut min_16_bit) = (Vec::new(), Vec::new());
    for layer in &architecture.layers {
        match &layer.attention.block {
            AttentionBlock::Full(block) => {
                standard.push(&block.output.weight);
                let keeps_int8 = layer.keeps_qkv_in_int8(architecture.hidden_size, tensors);
                let class = if keeps_int8 { &mut min_8_bit } else { &mut standard };
                class.extend([&block.query, &block.key, &block.value].into_iter().chain(&block.gate).map(get_weight));
            }
            AttentionBlock::Linear(block) => {
                standard.extend([&block.query, &block.key, &block.value, &block.gate, &block.output].map(get_weight));
                min_16_bit.extend([&block.beta.weight, &block.dt.weight]);
            }
        }
        match &layer.feed_forward.block {
            FeedForwardBlock::Dense(block) => standard.extend(list_dense_weights(block)),
            FeedForwardBlock::MixtureOfExperts(block) => {
                standard.extend(block.experts.iter().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]));
                standard.extend(block.shared.iter().flat_map(list_dense_weights));
                min_16_bit.extend(block.shared_gate.iter().chain([&block.router]).map(get_weight));
            }
        }
    }
    let always_f32 = architecture.embedding.positions.iter().map(|positions| &positions.table).collect();
    [(min_16_bit, Min16Bit), (min_8_bit, Min8Bit), (standard, Standard), (always_f32, AlwaysF32)]
        .into_iter()
        .flat_map(|(weights, class)| weights.into_iter().map(move |weight| (weight.tensor.as_str(), class)))
        .collect()
}

/// Layers share their buffers. Matrix products read 16-bit activations and write f32 sums. `get_width` returns a
/// matrix's element count divided by the hidden size.
fn count_gpu_step_bytes(architecture: &Architecture, get_width: impl Fn(&WeightRef) -> usize) -> usize {
    let count_dense_bytes = |block: &FeedForward| 6 * get_width(&block.down.weight);
    let mixers = architecture.layers.iter().map(|layer| match &layer.attention.block {
        AttentionBlock::Full(block) => (if block.gate.is_some() { 22 } else { 16 }) * get_width(&block.output.weight),
        AttentionBlock::Linear(block) => 26 * get_width(&block.output.weight),
    });
    let feed_forwards = architecture.layers.iter().map(|layer| match &layer.feed_forward.block {
        FeedForwardBlock::Dense(block) => count_dense_bytes(block),
        FeedForwardBlock::MixtureOfExperts(block) => {
            let expert_bytes = block.top_k.saturating_add(1).saturating_mul(6 * architecture.hidden_size);
            expert_bytes.saturating_add(block.shared.as_ref().map_or(0, count_dense_bytes))
        }
    });
    [mixers.max(), feed_forwards.max()].into_iter().flatten().fold(10 * architecture.hidden_size, usize::saturating_add)
}

impl ModelFootprint {
    pub fn new(
        directory: &Path,
        resolved: &ResolvedRecipe,
        tensors: &HashMap<String, StoredTensor>,
        stored: StoredType,
    ) -> Self {
        let architecture = &resolved.architecture;
        let count_elements = |tensor: &StoredTensor| tensor.shape().iter().product::<usize>();
        let mut weight_counts = HashMap::new();
        for (name, class) in classify_matrices(architecture, tensors) {
            let Some(tensor) = tensors.get(name) else { continue };
            let class = tensor.quantized_bits().map_or(class, WeightPrecisionClass::Prequantized);
            *weight_counts.entry(class).or_insert(0) += count_elements(tensor);
        }
        let saved = [4, 8]
            .into_iter()
            .filter_map(|bits| Some((weight_counts.get(&WeightPrecisionClass::Prequantized(bits))?, bits)));

        // For a matrix that reads or writes the residual stream.
        let get_inner_size = |weight: &WeightRef| {
            tensors.get(&weight.tensor).map_or(0, count_elements).checked_div(architecture.hidden_size).unwrap_or(0)
        };
        let (mut heads, mut max_layer_width, mut gate_up_width) = (HashSet::new(), 0, 0);
        for layer in &architecture.layers {
            heads.insert(match &layer.attention.block {
                AttentionBlock::Full(block) => (block.heads, block.kv_heads),
                AttentionBlock::Linear(block) => (block.key_heads, block.key_heads),
            });
            max_layer_width = max_layer_width.max(match &layer.feed_forward.block {
                FeedForwardBlock::Dense(block) => {
                    let (matrix_count, inner_size) =
                        (list_dense_weights(block).count(), get_inner_size(&block.down.weight));
                    gate_up_width = gate_up_width.max((matrix_count - 1) * inner_size);
                    matrix_count * inner_size
                }
                FeedForwardBlock::MixtureOfExperts(block) => block.top_k.saturating_mul(architecture.hidden_size),
            });
        }
        Self {
            stored,
            saved_bits: saved.max().map(|(_, bits)| bits),
            max_positions: resolved.max_positions,
            tokenizer_bytes: directory.join(TOKENIZER_FILE).metadata().map_or(0, |file| file.len() as usize),
            state_bytes: architecture.state_bytes(),
            step_values: max_layer_width.saturating_add(architecture.hidden_size.saturating_mul(8)),
            gpu_step_bytes: count_gpu_step_bytes(architecture, get_inner_size),
            gate_up_values: gate_up_width * architecture.hidden_size,
            draft_bytes: 0,
            heads,
            weight_counts,
            token_bytes: architecture.cache_bytes_per_token(WeightFormat::F16),
            f32_token_bytes: architecture.cache_bytes_per_token(WeightFormat::F32),
        }
    }

    /// An estimate for a model that only vLLM can run, from the config keys common to transformers' classes. It is
    /// valid for 16-bit formats. `None` if the config lacks the layer count, the head count or the hidden size.
    pub fn estimate(config: &Config, weight_bytes: usize) -> Option<Self> {
        let get_size = |key: &str| {
            let size = config.get(key)?.as_u64().filter(|size| (1..=1 << 24).contains(size))?;
            usize::try_from(size).ok()
        };
        let multiply =
            |factors: &[usize]| factors.iter().fold(1, |product: usize, &factor| product.saturating_mul(factor));
        let (layer_count, hidden_size) = (get_size("num_hidden_layers")?, get_size("hidden_size")?);
        let head_count = get_size("num_attention_heads")?;
        let (kv_head_count, token_values) = match get_size("kv_lora_rank") {
            // Every GPU holds all of a latent cache.
            Some(rank) => (1, rank + get_size("qk_rope_head_dim").unwrap_or(0)),
            None => {
                let kv_head_count = get_size("num_key_value_heads").unwrap_or(head_count);
                (kv_head_count, multiply(&[2, kv_head_count, get_size("head_dim").unwrap_or(hidden_size / head_count)]))
            }
        };
        let linear_layer_count = match config.get("layer_types").and_then(|types| types.as_array()) {
            Some(types) => types.iter().filter(|&kind| kind == "linear_attention").count().min(layer_count),
            None => get_size("full_attention_interval").map_or(0, |interval| layer_count - layer_count / interval),
        };
        let state_shape = ["linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"];
        let state_values = multiply(&state_shape.map(|key| get_size(key).unwrap_or(0)));
        let token_bytes = multiply(&[2, layer_count - linear_layer_count, token_values]);
        let linear_heads = get_size("linear_num_key_heads").map(|count| (count, count));
        Some(Self {
            stored: StoredType::Bf16,
            saved_bits: None,
            max_positions: get_size("max_position_embeddings"),
            tokenizer_bytes: 0,
            state_bytes: multiply(&[4, linear_layer_count, state_values]),
            step_values: 0,
            gpu_step_bytes: 26 * hidden_size + 6 * get_size("intermediate_size").unwrap_or(4 * hidden_size),
            gate_up_values: 0,
            draft_bytes: 0,
            heads: linear_heads.into_iter().chain([(head_count, kv_head_count)]).collect(),
            weight_counts: HashMap::from([(WeightPrecisionClass::Standard, weight_bytes / 2)]),
            token_bytes,
            f32_token_bytes: token_bytes.saturating_mul(2),
        })
    }

    pub fn count_weight_bytes(&self, format: WeightFormat) -> usize {
        let classes = self.weight_counts.iter();
        classes.map(|(class, count)| count.div_ceil(32) * class.count_bytes_per_32_weights(format)).sum()
    }

    /// The scratch memory in which a GPU expands one quantized matrix to 16 bits for cuBLAS.
    pub fn count_dequantized_bytes(&self, format: WeightFormat) -> usize {
        let is_quantized = self.saved_bits.is_some() || matches!(format, WeightFormat::Int8 | WeightFormat::Int4);
        if is_quantized { 2 * self.gate_up_values } else { 0 }
    }

    /// The KV cache bytes per token.
    pub fn count_token_bytes(&self, format: WeightFormat) -> usize {
        if format == WeightFormat::F32 { self.f32_token_bytes } else { self.token_bytes }
    }

    /// The number of KV cache shards under tensor parallelism over `gpu_count` GPUs, or `None` if the heads do not
    /// divide evenly. With more GPUs than KV heads, the heads are replicated.
    pub fn count_kv_shards(&self, gpu_count: usize) -> Option<usize> {
        self.heads.iter().try_fold(gpu_count, |shard_count, &(query, key)| {
            let is_even =
                query.is_multiple_of(gpu_count) && (key.is_multiple_of(gpu_count) || gpu_count.is_multiple_of(key));
            is_even.then_some(shard_count.min(key).max(1))
        })
    }
}
