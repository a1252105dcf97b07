//! The tables of a recipe file, as `docs/reference/recipes.md` describes them.
//!
//! Stored recipes must stay valid. A new block adds an optional field, rule or enum value and keeps [`FORMAT`]; the
//! meaning and default of an existing field never change. A rule that evaluates to null omits its field.

use std::collections::BTreeMap;

use metainfer_compute::{Activation, NormKind, RotaryPairing};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::value::{ModuleSpec, NonNegative, Positive, Value};

pub const FORMAT: u64 = 1;

/// One architecture as data: its blocks, the config key behind each number, and the tensor behind each weight.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipe {
    pub(crate) format: u64,
    #[doc(hidden)]
    pub name: String,
    #[doc(hidden)]
    pub model_types: Vec<String>,
    #[doc(hidden)]
    pub sizes: Sizes,
    pub(crate) embedding: Embedding,
    /// Defaults for every norm.
    pub(crate) norm: NormOptions,
    pub(crate) layers: Layers,
    #[doc(hidden)]
    pub attention: Attention,
    pub(crate) linear_attention: Option<LinearAttention>,
    /// Optional if every layer has experts.
    pub(crate) feed_forward: Option<FeedForward>,
    pub(crate) experts: Option<Experts>,
    pub(crate) head: Head,
    #[serde(default)]
    pub(crate) tensors: Tensors,
    #[serde(default)]
    #[doc(hidden)]
    pub config: ConfigKeys,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sizes {
    pub(crate) vocabulary: Value<usize>,
    pub(crate) hidden: Value<usize>,
    pub(crate) layers: Value<usize>,
    /// The context length before RoPE scaling.
    pub(crate) positions: Option<Value<usize>>,
    /// Hard limit on the sequence length, regardless of scaling.
    #[serde(rename = "longest")]
    pub max_sequence_length: Option<Value<usize>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Embedding {
    pub(crate) tokens: Value<String>,
    pub(crate) scale: Option<Value<f64>>,
    pub(crate) positions: Option<Value<String>>,
    #[serde(rename = "waves")]
    pub(crate) sinusoidal: Option<SinusoidalEmbedding>,
    pub(crate) position_offset: Option<Value<NonNegative>>,
    pub(crate) norm: Option<Norm>,
}

/// Sinusoidal position embedding. Pair `i` of `n` has the frequency `theta^(-i/n)`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SinusoidalEmbedding {
    /// Null disables the embedding.
    pub(crate) theta: Value<Positive>,
    /// The last frequency is `1/theta`: the exponent is `-i/(n-1)`.
    pub(crate) inclusive: Option<Value<bool>>,
}

pub(crate) type Norm = ModuleSpec<NormOptions>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NormOptions {
    pub(crate) kind: Option<Value<NormKind>>,
    pub(crate) epsilon: Option<Value<f64>>,
    pub(crate) weight: Option<Value<bool>>,
    pub(crate) weight_offset: Option<Value<f64>>,
    pub(crate) bias: Option<Value<bool>>,
}

pub(crate) type Projection = ModuleSpec<ProjectionOptions>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ProjectionOptions {
    pub(crate) bias: Option<Value<bool>>,
    pub(crate) transposed: Option<Value<bool>>,
}

/// Several projections in one tensor. Its output rows form `groups` groups, each with an equal share of every part.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fused {
    pub(crate) name: Value<String>,
    pub(crate) parts: Vec<FusedPart>,
    pub(crate) groups: Option<Value<usize>>,
    pub(crate) bias: Option<Value<bool>>,
    pub(crate) transposed: Option<Value<bool>>,
}

/// A projection that reads a block's input, and so can be fused with the block's others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FusedPart {
    Query,
    Key,
    Value,
    Gate,
    Up,
    #[serde(rename = "strength")]
    Beta,
    #[serde(rename = "step")]
    Dt,
}

/// Residual connections and norms around a layer's blocks. Separate from the blocks, so that it applies to every block
/// type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Layers {
    /// Prefix of every tensor name in a layer. `{layer}` expands to the layer index.
    pub(crate) prefix: Value<String>,
    pub(crate) parallel: Option<Value<bool>>,
    pub(crate) attention: Branch,
    pub(crate) feed_forward: Branch,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Branch {
    pub(crate) input_norm: Option<Norm>,
    pub(crate) output_norm: Option<Norm>,
    pub(crate) residual_scale: Option<Value<f64>>,
    pub(crate) sum_norm: Option<Norm>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    pub(crate) heads: Value<usize>,
    pub(crate) kv_heads: Option<Value<usize>>,
    pub(crate) head_dim: Option<Value<usize>>,
    pub(crate) query: Option<Projection>,
    pub(crate) key: Option<Projection>,
    pub(crate) value: Option<Projection>,
    pub(crate) gate: Option<Projection>,
    pub(crate) fused: Option<Fused>,
    pub(crate) output: Projection,
    pub(crate) bias: Option<Value<bool>>,
    pub(crate) transposed: Option<Value<bool>>,
    pub(crate) qk_norm: Option<QkNorm>,
    pub(crate) inner_norm: Option<Norm>,
    pub(crate) clip: Option<Value<Positive>>,
    pub scale: Option<Value<f64>>,
    pub(crate) soft_cap: Option<Value<Positive>>,
    pub(crate) window: Option<Value<usize>>,
    /// Turns ALiBi on, and multiplies its slopes.
    pub(crate) alibi: Option<Value<Positive>>,
    pub(crate) rotary: Option<Rotary>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct QkNorm {
    pub(crate) query: Norm,
    pub(crate) key: Norm,
    pub(crate) per_head: Value<bool>,
    pub(crate) after_rotation: Option<Value<bool>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rotary {
    /// Null disables RoPE for the layer.
    pub(crate) pairing: Value<RotaryPairing>,
    pub(crate) theta: Value<Positive>,
    /// The first `width * fraction` elements of a head are rotated.
    pub(crate) width: Option<Value<usize>>,
    pub(crate) fraction: Option<Value<Positive>>,
    /// Negates the rotation angle.
    pub(crate) reversed: Option<Value<bool>>,
    /// A table like transformers' `rope_parameters`, which means the same in every architecture.
    pub(crate) scaling: Option<Value<Map<String, Json>>>,
}

/// Replaces [`Attention`] in layers where `when` is true.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LinearAttention {
    pub(crate) when: Value<bool>,
    pub(crate) key_heads: Value<usize>,
    pub(crate) value_heads: Value<usize>,
    pub(crate) key_dim: Value<usize>,
    pub(crate) value_dim: Value<usize>,
    pub(crate) query: Option<Projection>,
    pub(crate) key: Option<Projection>,
    pub(crate) value: Option<Projection>,
    pub(crate) gate: Option<Projection>,
    pub(crate) fused: Option<Fused>,
    #[serde(rename = "strength")]
    pub(crate) beta: Option<Projection>,
    #[serde(rename = "step")]
    pub(crate) dt: Option<Projection>,
    /// Fused `beta` and `dt` projections.
    #[serde(rename = "steering")]
    pub(crate) fused_beta_dt: Option<Fused>,
    pub(crate) output: Projection,
    pub(crate) bias: Option<Value<bool>>,
    pub(crate) transposed: Option<Value<bool>>,
    pub(crate) convolution: Value<String>,
    #[serde(rename = "taps")]
    pub(crate) conv_kernel_size: Value<usize>,
    /// `dt_bias` and `log_decay` are full tensor names, not module names.
    #[serde(rename = "step_bias")]
    pub(crate) dt_bias: Value<String>,
    pub(crate) log_decay: Value<String>,
    pub(crate) norm: Norm,
    pub(crate) gate_activation: Value<Activation>,
}

/// Replaces [`FeedForward`] in layers where `when` is true.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Experts {
    pub(crate) when: Value<bool>,
    pub(crate) count: Value<usize>,
    pub(crate) active: Value<usize>,
    pub(crate) normalize: Option<Value<bool>>,
    pub(crate) router: Projection,
    pub(crate) sigmoid: Option<Value<bool>>,
    /// A full tensor name.
    pub(crate) choice_bias: Option<Value<String>>,
    pub(crate) groups: Option<Value<usize>>,
    pub(crate) active_groups: Option<Value<usize>>,
    pub(crate) scale: Option<Value<Positive>>,
    pub(crate) inner: Value<usize>,
    pub(crate) activation: Value<Activation>,
    /// In `gate`, `up` and `down`, `{expert}` expands to the expert index.
    pub(crate) gate: Option<Value<String>>,
    pub(crate) up: Option<Value<String>>,
    pub(crate) down: Option<Value<String>>,
    pub(crate) stacked: Option<StackedExperts>,
    pub(crate) shared: Option<FeedForward>,
    pub(crate) shared_gate: Option<Projection>,
}

/// Full names of the tensors that stack all experts of a layer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StackedExperts {
    pub(crate) gate_up: Value<String>,
    pub(crate) down: Value<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct FeedForward {
    pub(crate) inner: Value<usize>,
    pub(crate) activation: Value<Activation>,
    pub(crate) gate: Option<Projection>,
    pub(crate) up: Option<Projection>,
    pub(crate) fused: Option<Fused>,
    pub(crate) inner_norm: Option<Norm>,
    pub(crate) down: Projection,
    pub(crate) bias: Option<Value<bool>>,
    pub(crate) transposed: Option<Value<bool>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Head {
    pub(crate) norm: Option<Norm>,
    pub(crate) output: Value<String>,
    pub(crate) tied: Option<Value<bool>>,
    pub(crate) bias: Option<Value<bool>>,
    pub(crate) scale: Option<Value<f64>>,
    pub(crate) soft_cap: Option<Value<Positive>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Tensors {
    /// Tried in order before each tensor name, followed by the empty prefix.
    pub(crate) prefixes: Vec<String>,
    /// Full tensor names, in which `*` matches any text.
    pub(crate) ignored: Vec<String>,
}

/// Describes the reference implementation's config class.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConfigKeys {
    /// Keys that do not change the logits.
    #[serde(rename = "harmless")]
    pub ignored: Vec<String>,
    /// Keys that were verified at one value only.
    pub pinned: BTreeMap<String, Json>,
    /// For a key that the class reads from several locations: their paths in the raw config, highest priority first.
    #[serde(rename = "spellings", skip_serializing_if = "BTreeMap::is_empty")]
    pub aliases: BTreeMap<String, Vec<String>>,
    /// The values of absent keys.
    pub defaults: Map<String, Json>,
}
