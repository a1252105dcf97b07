//! The decoder's backend traits: `WeightLoader` puts a model on a device, and `Operators` runs it eagerly.
//! `reference` implements both with plain burn operations, and `cpu` with SIMD. `gpu` plans its own launches.

use std::ops::Range;
use std::sync::Arc;

use burn::backend::Flex;
use burn::backend::flex::FlexDevice;
use burn::tensor::{Int, Tensor, TensorData};

use crate::architecture::DeltaShape;
use crate::batch::Batch;
use crate::source::MatrixSource;
use crate::{Activation, KvCacheShape, NormKind, Result, RotaryPairing};

/// `[rows, width]`: a row for each token of a batch.
pub(crate) type Rows = Tensor<Flex, 2>;

/// Stores a model's weights, KV cache and recurrent state in a device-specific layout.
pub(crate) trait WeightLoader: Send + Sync + Sized + 'static {
    /// A weight matrix in the kernels' packed layout.
    type Matrix: Send + Sync;
    /// One layer's KV cache.
    type Cache: Send;
    /// One layer's slots of recurrent state.
    type State: Send;
    /// One matrix for each expert of a layer, all of one shape.
    type Experts: Send + Sync;

    fn pack(&self, source: &MatrixSource) -> Result<Self::Matrix>;

    fn matrix_bytes(&self, matrix: &Self::Matrix) -> usize;

    fn allocate_kv_cache(&self, heads: HeadLayout, shape: KvCacheShape) -> Result<Self::Cache>;

    fn cache_bytes_per_token(&self, heads: HeadLayout) -> usize;

    fn pack_experts(&self, experts: &[MatrixSource]) -> Result<Self::Experts>;

    fn experts_bytes(&self, experts: &Self::Experts) -> usize;

    fn allocate_state(&self, shape: DeltaShape, slots: usize) -> Result<Self::State>;
}

/// The decoder's performance-critical operators.
pub(crate) trait Operators: WeightLoader {
    fn copy_state(&self, state: &mut Self::State, from: u32, to: u32);

    /// Embedding lookup: the rows of `table` at the indices `rows`, as `[rows, inputs]`.
    fn gather_rows(&self, table: &Self::Matrix, rows: &[u32]) -> Rows;

    /// `[rows, inputs]` to `[rows, outputs]`.
    fn linear(&self, input: Rows, matrix: &Self::Matrix, bias: Option<&[f32]>) -> Rows;

    fn normalize(&self, input: Rows, norm: &NormWeights) -> Rows;

    /// Applies the rotary embedding to the queries and keys of `[rows, heads.fused_width()]`.
    fn apply_rotary(&self, fused: Rows, heads: HeadLayout, angles: &RotaryTables) -> Rows;

    /// Appends the keys and values of `[rows, heads.fused_width()]` to the KV cache, then computes paged attention:
    /// `[rows, heads.query_width()]`.
    fn paged_attention(
        &self,
        fused: Rows,
        params: &AttentionParams,
        cache: &mut Self::Cache,
        batch: &Batch<'_>,
    ) -> Rows;

    /// With `gated`, a row is `[gate, up]`, and the result is `activation(gate) * up`.
    fn activate(&self, input: Rows, activation: Activation, gated: bool) -> Rows;

    /// The convolution, L2 norms and recurrence of [`crate::LinearAttention`]. Updates each segment's state slot.
    /// `[rows, shape.fused_width()]` to `[rows, shape.value_width()]`.
    fn apply_delta_rule(&self, fused: Rows, rule: &DeltaWeights, state: &mut Self::State, batch: &Batch<'_>) -> Rows;

    /// `values * activation(gate)`. The gate is as wide as the values, or 1 wide.
    fn apply_gate(&self, values: Rows, gate: Rows, activation: Activation) -> Rows;

    /// The MoE block: `[rows, hidden]` and the router logits `[rows, experts]` to `[rows, hidden]`. A tie goes to the
    /// lower expert index.
    fn apply_moe(&self, input: Rows, scores: Rows, moe: &MoeWeights<Self>) -> Rows;

    /// Concatenates `left` and `right` along the last axis.
    fn concat_columns(&self, left: Rows, right: Rows) -> Rows {
        Tensor::cat(vec![left, right], 1)
    }

    /// `residual + branch * scale`.
    fn add(&self, residual: Rows, branch: Rows, scale: f32) -> Rows {
        residual + branch * scale
    }

    /// Copies `rows` to the host, and calls `receive` with each row.
    fn read_rows(&self, rows: Rows, receive: &mut dyn FnMut(&mut [f32])) {
        let width = rows.dims()[1];
        let mut values: Vec<f32> = rows.into_data().iter().collect();
        values.chunks_mut(width).for_each(receive);
    }
}

pub(crate) fn create_tensor<const D: usize>(values: Vec<f32>, shape: [usize; D]) -> Tensor<Flex, D> {
    Tensor::from_data(TensorData::new(values, shape), &FlexDevice)
}

pub(crate) fn select_rows(rows: Rows, indices: &[u32]) -> Rows {
    let indices: Vec<i32> = indices.iter().map(|&index| index as i32).collect();
    rows.select(0, Tensor::<Flex, 1, Int>::from_data(indices.as_slice(), &FlexDevice))
}

/// `x = values * factor`, followed by `cap * tanh(x / cap)` if there is a `soft_cap`.
pub(crate) fn scale_and_cap<const D: usize>(
    values: Tensor<Flex, D>,
    factor: f32,
    soft_cap: Option<f32>,
) -> Tensor<Flex, D> {
    let scaled = values * factor;
    match soft_cap {
        Some(cap) => (scaled / cap).tanh() * cap,
        None => scaled,
    }
}

/// The layout of a fused QKV row: queries, then keys, then values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadLayout {
    pub query: usize,
    pub kv: usize,
    pub dim: usize,
}

impl HeadLayout {
    pub fn query_width(self) -> usize {
        self.query * self.dim
    }

    pub fn kv_width(self) -> usize {
        self.kv * self.dim
    }

    pub fn fused_width(self) -> usize {
        self.query_width() + 2 * self.kv_width()
    }

    /// The number of query heads per KV head.
    pub fn group_size(self) -> usize {
        self.query / self.kv
    }
}

pub(crate) struct DeltaWeights {
    pub shape: DeltaShape,
    /// `[channels, conv_kernel_size]`, flattened, oldest token first.
    pub convolution: Vec<f32>,
    /// `[value_heads]`: `-exp(log_decay)`.
    pub decay: Vec<f32>,
    /// `[value_heads]`.
    pub dt_bias: Vec<f32>,
}

pub(crate) struct MoeWeights<K: WeightLoader> {
    /// `[2 * inner, hidden]` each: the gate's rows, then the up projection's.
    pub gate_up: Arc<K::Experts>,
    /// `[hidden, inner]` each.
    pub down: Arc<K::Experts>,
    /// From 1 to the number of experts.
    pub top_k: usize,
    pub normalize: bool,
    pub activation: Activation,
}

/// A normalization of a column range of each row. The other columns are unchanged.
pub(crate) struct NormWeights {
    pub kind: NormKind,
    pub epsilon: f32,
    pub columns: Range<usize>,
    /// Each chunk of this many columns is normalized separately.
    pub width: usize,
    /// `[columns.len()]`.
    pub weight: Vec<f32>,
    /// `[columns.len()]`.
    pub bias: Option<Vec<f32>>,
}

/// The rotary embedding's cosines and sines for each row of a batch.
pub(crate) struct RotaryTables {
    pub pairing: RotaryPairing,
    /// `[rows, pairs]`.
    pub cos: Rows,
    /// `[rows, pairs]`.
    pub sin: Rows,
}

/// The parameters that determine attention scores.
#[derive(Clone, Debug)]
pub(crate) struct AttentionParams {
    pub heads: HeadLayout,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub sliding_window: Option<usize>,
    pub alibi_slopes: Option<Vec<f32>>,
}

impl AttentionParams {
    /// The key positions that a query at `position` attends to.
    pub fn get_visible_keys(&self, position: usize) -> Range<usize> {
        self.sliding_window.map_or(0, |sliding_window| (position + 1).saturating_sub(sliding_window))..position + 1
    }
}
