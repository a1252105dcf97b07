//! A decoder's architecture as plain data, with all sizes and tensor names resolved from a recipe and a model's config.

use std::collections::HashMap;
use std::ops::Range;

use crate::{StoredTensor, WeightFormat};

/// A decoder-only transformer.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture {
    /// Width of the residual stream.
    pub hidden_size: usize,
    /// The token and position embeddings.
    pub embedding: Embedding,
    /// The layers, first to last.
    pub layers: Vec<Layer>,
    /// Applied after the last layer.
    pub final_norm: Option<Norm>,
    /// The LM head.
    pub head: LmHead,
}

impl Architecture {
    /// The longest prompt whose cached keys do not depend on its length. `None` without dynamic rotary scaling.
    pub fn get_max_unscaled_length(&self) -> Option<usize> {
        let blocks = self.layers.iter().filter_map(|layer| layer.attention.block.full());
        blocks.filter_map(|block| Some(block.rotary.as_ref()?.dynamic_scaling?.trained_length)).min()
    }

    /// The size in bytes of one recurrent state slot, over all layers. 0 without linear attention.
    pub fn state_bytes(&self) -> usize {
        let blocks = self.layers.iter().filter_map(|layer| layer.attention.block.linear());
        blocks.map(|block| block.shape().count_state_values() * size_of::<f32>()).sum()
    }

    /// The KV cache size in bytes of one token, over all layers.
    pub fn cache_bytes_per_token(&self, format: WeightFormat) -> usize {
        let element_bytes = if format == WeightFormat::F32 { 4 } else { 2 };
        let blocks = self.layers.iter().filter_map(|layer| layer.attention.block.full());
        blocks.map(|block| 2 * block.kv_heads * block.head_dim * element_bytes).sum()
    }
}

/// A reference to a checkpoint tensor, or to some of its rows. A matrix is indexed as `[outputs, inputs]` and a vector
/// as `[outputs]`. A stack `[matrices, outputs, inputs]` is flattened to `[matrices * outputs, inputs]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct WeightRef {
    /// The tensor's name in the checkpoint.
    pub tensor: String,
    /// Whether the checkpoint stores the tensor as `[inputs, outputs]`.
    pub transposed: bool,
    /// The row ranges to select from a fused tensor, in order. `None` selects all rows.
    pub rows: Option<Vec<Range<usize>>>,
}

impl WeightRef {
    /// Refers to all rows of `tensor`, untransposed.
    pub fn from_name(tensor: impl Into<String>) -> Self {
        Self { tensor: tensor.into(), transposed: false, rows: None }
    }
}

/// `x · weightᵀ + bias`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Projection {
    /// `[outputs, inputs]`.
    pub weight: WeightRef,
    /// `[outputs]`.
    pub bias: Option<WeightRef>,
}

/// `norm(tokens[id] * scale + positions[position + offset])`.
#[derive(Clone, Debug, PartialEq)]
pub struct Embedding {
    /// `[vocabulary, hidden]`.
    pub tokens: WeightRef,
    /// Multiplies the token embedding.
    pub scale: f32,
    /// A learned position embedding.
    pub positions: Option<LearnedPositions>,
    /// A sinusoidal position embedding.
    pub sinusoidal: Option<SinusoidalEmbedding>,
    /// Applied last.
    pub norm: Option<Norm>,
}

/// A learned position embedding: a table with one row for each position.
#[derive(Clone, Debug, PartialEq)]
pub struct LearnedPositions {
    /// `[positions + offset, hidden]`.
    pub table: WeightRef,
    /// The row of position 0.
    pub offset: usize,
}

/// A sinusoidal position embedding: `sin(frequency * position)` for each frequency, followed by the cosines.
#[derive(Clone, Debug, PartialEq)]
pub struct SinusoidalEmbedding {
    /// Radians per position, `hidden / 2` of them.
    pub frequencies: Vec<f32>,
    /// Added to the position.
    pub offset: usize,
}

/// The LM head: `soft_cap(projection(x) * scale)`. A tied head refers to the embedding's tensor and shares its memory.
#[derive(Clone, Debug, PartialEq)]
pub struct LmHead {
    /// `[vocabulary, hidden]`.
    pub projection: Projection,
    /// Multiplies the logits.
    pub scale: f32,
    /// `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f32>,
}

/// A normalization, then an optional weight and bias.
#[derive(Clone, Debug, PartialEq)]
pub struct Norm {
    /// RMSNorm or LayerNorm.
    pub kind: NormKind,
    /// Added to the mean square or the variance.
    pub epsilon: f32,
    /// Multiplies the result.
    pub weight: Option<WeightRef>,
    /// Added to the stored weight: 1 for checkpoints that multiply by `1 + w`.
    pub weight_offset: f32,
    /// Added last.
    pub bias: Option<WeightRef>,
}

/// The type of a normalization.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// RMSNorm: divides by the root mean square.
    Rms,
    /// LayerNorm: subtracts the mean, then divides by the standard deviation.
    Layer,
}

/// Attention and feed-forward, each added to the residual stream.
#[derive(Clone, Debug, PartialEq)]
pub struct Layer {
    /// The attention sublayer.
    pub attention: Branch<AttentionBlock>,
    /// The MLP or MoE sublayer.
    pub feed_forward: Branch<FeedForwardBlock>,
    /// Parallel residual: both branches read the layer's input.
    pub parallel: bool,
}

impl Layer {
    /// Whether int4 keeps the query, key, value and gate projections of full attention in int8, since they are the most
    /// sensitive for their size. They must be at most a sixth of the layer, which then grows by less than 15%.
    pub fn keeps_qkv_in_int8(&self, hidden_size: usize, tensors: &HashMap<String, StoredTensor>) -> bool {
        let Some(attention) = self.attention.block.full() else { return false };
        // Sizes are counted in rows of `hidden_size` weights.
        let count_rows = |weight: &WeightRef| match &weight.rows {
            Some(rows) => rows.iter().map(Range::len).sum(),
            None => tensors
                .get(&weight.tensor)
                .map_or(0, |tensor| tensor.shape().iter().product::<usize>() / hidden_size.max(1)),
        } as f64;
        let count_mlp_rows =
            |block: &FeedForward| count_rows(&block.up.weight) * if block.gate.is_some() { 3.0 } else { 2.0 };
        let feed_forward = match &self.feed_forward.block {
            FeedForwardBlock::Dense(block) => count_mlp_rows(block),
            FeedForwardBlock::MixtureOfExperts(block) => block
                .experts
                .iter()
                .map(|expert| 3.0 * count_rows(&expert.up))
                .chain(block.shared.iter().map(count_mlp_rows))
                .sum(),
        };
        let qkv = [&attention.query, &attention.key, &attention.value].into_iter().chain(&attention.gate);
        5.0 * qkv.map(|part| count_rows(&part.weight)).sum::<f64>()
            <= count_rows(&attention.output.weight) + feed_forward
    }
}

/// `sum_norm(x + output_norm(block(input_norm(x))) * residual_scale)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch<Block> {
    /// Applied to the block's input.
    pub input_norm: Option<Norm>,
    /// The attention or feed-forward block.
    pub block: Block,
    /// Applied to the block's output.
    pub output_norm: Option<Norm>,
    /// Multiplies what is added to the residual stream.
    pub residual_scale: f32,
    /// Applied to the residual stream after the addition.
    pub post_norm: Option<Norm>,
}

/// The type of a layer's attention.
#[derive(Clone, Debug, PartialEq)]
pub enum AttentionBlock {
    /// Softmax attention over the KV cache.
    Full(Box<Attention>),
    /// Linear attention with a recurrent state of fixed size.
    Linear(Box<LinearAttention>),
}

impl AttentionBlock {
    /// The block, if it is full attention.
    pub fn full(&self) -> Option<&Attention> {
        if let Self::Full(block) = self { Some(block) } else { None }
    }

    /// The block, if it is linear attention.
    pub fn linear(&self) -> Option<&LinearAttention> {
        if let Self::Linear(block) = self { Some(block) } else { None }
    }
}

/// Causal grouped-query attention (GQA).
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of one head.
    pub head_dim: usize,
    /// `[heads * head_dim, hidden]`.
    pub query: Projection,
    /// `[kv_heads * head_dim, hidden]`.
    pub key: Projection,
    /// `[kv_heads * head_dim, hidden]`.
    pub value: Projection,
    /// `[heads * head_dim, hidden]`. Its sigmoid multiplies what `output` reads.
    pub gate: Option<Projection>,
    /// Applied to the input of `output`, over all heads together.
    pub inner_norm: Option<Norm>,
    /// `[hidden, heads * head_dim]`.
    pub output: Projection,
    /// Applied to queries and keys.
    pub qk_norm: Option<QkNorm>,
    /// Clamps queries, keys and values to `-clip..=clip`, just before the rotary embedding.
    pub clip: Option<f32>,
    /// The rotary position embedding (RoPE) of queries and keys.
    pub rotary: Option<Rotary>,
    /// Multiplies `q · k`.
    pub scale: f32,
    /// `cap * tanh(score / cap)`, after the scale.
    pub soft_cap: Option<f32>,
    /// The number of positions that a token attends to, including its own.
    pub sliding_window: Option<usize>,
    /// One ALiBi slope for each query head: `slope * (query position - key position)` is subtracted from the scaled
    /// score.
    pub alibi_slopes: Option<Vec<f32>>,
}

/// The gated delta rule (Gated DeltaNet). Queries, keys and values go through a causal convolution and SiLU. Queries
/// are then normalized to an L2 norm of `1 / √key_dim`, and keys to 1. Each value head has a recurrent state `M` of
/// shape `[key_dim, value_dim]`:
///
/// ```text
/// M *= exp(-exp(log_decay) * softplus(dt(x) + dt_bias))
/// M += kᵀ (v - k M) * sigmoid(beta(x))
/// y = output(norm(q M) * gate_activation(gate(x)))
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct LinearAttention {
    /// Query and key heads.
    pub key_heads: usize,
    /// A multiple of `key_heads`. Adjacent value heads share a query head and a key head.
    pub value_heads: usize,
    /// Width of a query or key head.
    pub key_dim: usize,
    /// Width of a value head.
    pub value_dim: usize,
    /// The convolution's kernel size in tokens, including the current token.
    pub conv_kernel_size: usize,
    /// `[key_heads * key_dim, hidden]`.
    pub query: Projection,
    /// `[key_heads * key_dim, hidden]`.
    pub key: Projection,
    /// `[value_heads * value_dim, hidden]`.
    pub value: Projection,
    /// `[queries + keys + values, conv_kernel_size]`, oldest token first.
    pub convolution: WeightRef,
    /// `[value_heads, hidden]`.
    pub beta: Projection,
    /// `[value_heads, hidden]`.
    pub dt: Projection,
    /// `[value_heads]`.
    pub dt_bias: WeightRef,
    /// `[value_heads]`.
    pub log_decay: WeightRef,
    /// Applied to each value head separately.
    pub norm: Norm,
    /// `[value_heads * value_dim, hidden]`.
    pub gate: Projection,
    /// Applied to the gate.
    pub gate_activation: Activation,
    /// `[hidden, value_heads * value_dim]`.
    pub output: Projection,
}

impl LinearAttention {
    pub(crate) fn shape(&self) -> DeltaShape {
        let Self { key_heads, value_heads, key_dim, value_dim, conv_kernel_size, .. } = *self;
        DeltaShape { key_heads, value_heads, key_dim, value_dim, conv_kernel_size }
    }
}

/// The layout of a fused row of linear attention: queries, keys, values, then `beta` and `dt`, each with one column per
/// value head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DeltaShape {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub conv_kernel_size: usize,
}

impl DeltaShape {
    /// Added to the squared L2 norm of a query or key.
    pub const NORM_EPSILON: f32 = 1e-6;

    pub fn key_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn value_width(self) -> usize {
        self.value_heads * self.value_dim
    }

    /// The number of convolution channels.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    pub fn fused_width(self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    /// The number of adjacent value heads per key head.
    pub fn group_size(self) -> usize {
        self.value_heads / self.key_heads
    }

    pub fn query_scale(self) -> f32 {
        (self.key_dim as f32).sqrt().recip()
    }

    /// The number of values in a state slot: the convolution state, and each value head's recurrent state.
    pub fn count_state_values(self) -> usize {
        self.conv_kernel_size.saturating_sub(1) * self.channels() + self.key_dim * self.value_width()
    }
}

/// QK-norm: the normalization of queries and keys.
#[derive(Clone, Debug, PartialEq)]
pub struct QkNorm {
    /// For queries.
    pub query: Norm,
    /// For keys.
    pub key: Norm,
    /// Whether each head is normalized separately, with a shared `[head_dim]` weight or one weight per head. Otherwise
    /// all heads are normalized together.
    pub per_head: bool,
    /// Whether the norms are applied after the rotary embedding, instead of before it.
    pub after_rotation: bool,
}

/// Rotary position embedding (RoPE). Static scaling is already applied to `frequencies`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Which two elements form a pair.
    pub pairing: RotaryPairing,
    /// Radians per position for each pair. Elements past `2 * frequencies.len()` are not rotated.
    pub frequencies: Vec<f32>,
    /// Multiplies the sine and the cosine.
    pub attention_factor: f32,
    /// Replaces `frequencies` in sequences that are longer than the trained length.
    pub dynamic_scaling: Option<DynamicScaling>,
}

/// Dynamic NTK scaling: the base of the frequencies grows with the length of the sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DynamicScaling {
    /// The longest sequence that uses the unscaled frequencies.
    pub trained_length: usize,
    /// The config's `factor`.
    pub factor: f32,
    /// The unscaled base.
    pub theta: f32,
    /// The number of rotated elements. Above 2.
    pub width: usize,
}

/// How the rotated elements of a head pair up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotaryPairing {
    /// Element `i` with `i + pairs`.
    Halves,
    /// Element `2i` with `2i + 1`.
    Interleaved,
}

/// The type of a layer's feed-forward block.
#[derive(Clone, Debug, PartialEq)]
pub enum FeedForwardBlock {
    /// An MLP.
    Dense(Box<FeedForward>),
    /// A sparse mixture of experts (MoE).
    MixtureOfExperts(Box<MixtureOfExperts>),
}

/// A mixture of experts (MoE): the `top_k` experts with the highest router logits, weighted by the softmax of the
/// logits, plus an optional shared expert.
#[derive(Clone, Debug, PartialEq)]
pub struct MixtureOfExperts {
    /// `[experts, hidden]`.
    pub router: Projection,
    /// The routed experts, all of the same shape.
    pub experts: Vec<Expert>,
    /// The number of experts per token.
    pub top_k: usize,
    /// Whether the selected experts' weights are rescaled to sum to 1.
    pub normalize: bool,
    /// Replaces plain softmax routing.
    pub routing: Option<Routing>,
    /// The experts' activation function.
    pub activation: Activation,
    /// The shared expert, which every token uses.
    pub shared: Option<FeedForward>,
    /// `[1, hidden]`. Its sigmoid multiplies the shared expert's result.
    pub shared_gate: Option<Projection>,
}

/// MoE routing with sigmoid scores, a selection bias or expert groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    /// Whether a score is the sigmoid of the router logit, instead of the softmax.
    pub sigmoid: bool,
    /// `[experts]`. Added to the scores for selecting experts, but not for weighting them.
    pub bias: Option<WeightRef>,
    /// The number of contiguous expert groups. A group's score is the sum of its two highest scores.
    pub group_count: usize,
    /// Experts are selected only from this many highest-scoring groups.
    pub top_k_groups: usize,
    /// Multiplies the routing weights. Positive.
    pub scale: f32,
}

/// `down(activation(gate(x)) * up(x))`, with no biases.
#[derive(Clone, Debug, PartialEq)]
pub struct Expert {
    /// `[inner, hidden]`.
    pub gate: WeightRef,
    /// `[inner, hidden]`.
    pub up: WeightRef,
    /// `[hidden, inner]`.
    pub down: WeightRef,
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` with no gate.
#[derive(Clone, Debug, PartialEq)]
pub struct FeedForward {
    /// `[inner, hidden]`.
    pub gate: Option<Projection>,
    /// `[inner, hidden]`.
    pub up: Projection,
    /// Applied to the input of `down`.
    pub inner_norm: Option<Norm>,
    /// `[hidden, inner]`.
    pub down: Projection,
    /// The activation function.
    pub activation: Activation,
}

/// An activation function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU through the error function.
    Gelu,
    /// GELU's tanh approximation.
    GeluTanh,
    /// `x * sigmoid(1.702 x)`.
    QuickGelu,
    /// `max(x, 0)`.
    Relu,
    /// `max(x, 0)²`.
    ReluSquared,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
}
