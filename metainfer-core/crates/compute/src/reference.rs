//! The reference backend: plain burn operations, slow but readable. The fast kernels are tested against it.

use std::collections::HashMap;

use burn::backend::Flex;
use burn::backend::flex::FlexDevice;
use burn::tensor::Tensor;
use burn::tensor::activation::{gelu, relu, sigmoid, silu, softmax};

use crate::architecture::DeltaShape;
use crate::backend::{
    AttentionParams, DeltaWeights, HeadLayout, MoeWeights, NormWeights, Operators, RotaryTables, Rows, WeightLoader,
    create_tensor, scale_and_cap, select_rows,
};
use crate::batch::Batch;
use crate::source::MatrixSource;
use crate::{Activation, KvCacheShape, NormKind, Result, RotaryPairing, Segment, WeightFormat};

/// Weights are rounded to the format. Everything else stays f32.
pub(crate) struct Reference(pub WeightFormat);

/// A paged KV cache. Each page is `[page_tokens, keys then values]`.
pub(crate) struct PagedKvCache {
    page_tokens: usize,
    pages: HashMap<u32, Rows>,
}

impl PagedKvCache {
    /// Stores a segment's rows, and returns those of its whole sequence.
    fn extend(&mut self, segment: &Segment<'_>, rows: Rows) -> Rows {
        let [count, width] = rows.dims();
        for row in 0..count {
            let (page, slot) =
                ((segment.start_position + row) / self.page_tokens, (segment.start_position + row) % self.page_tokens);
            let create_page = || Tensor::zeros([self.page_tokens, width], &FlexDevice);
            let page = self.pages.entry(segment.block_table[page]).or_insert_with(create_page);
            page.inplace(|page| page.slice_assign([slot..slot + 1, 0..width], rows.clone().narrow(0, row, 1)));
        }
        let end = segment.start_position + count;
        let pages = segment.block_table[..end.div_ceil(self.page_tokens)].iter().map(|page| self.pages[page].clone());
        Tensor::cat(pages.collect(), 0).narrow(0, 0, end)
    }
}

/// The linear attention state of one sequence.
#[derive(Clone)]
pub(crate) struct StateSlot {
    /// `[conv_kernel_size, channels]`: the convolution's last inputs.
    conv_state: Rows,
    /// `[value_heads, key_dim, value_dim]`.
    recurrent_state: Tensor<Flex, 3>,
}

impl StateSlot {
    fn empty(shape: DeltaShape) -> Self {
        Self {
            conv_state: Tensor::zeros([shape.conv_kernel_size, shape.channels()], &FlexDevice),
            recurrent_state: Tensor::zeros([shape.value_heads, shape.key_dim, shape.value_dim], &FlexDevice),
        }
    }

    /// Processes one token: `[1, fused_width]` to `[1, value_width]`.
    fn advance(&mut self, row: Rows, rule: &DeltaWeights) -> Rows {
        let shape = rule.shape;
        let (heads, channels) = (shape.value_heads, shape.channels());
        let inputs = vec![self.conv_state.clone(), row.clone().narrow(1, 0, channels)];
        self.conv_state = Tensor::cat(inputs, 0).narrow(0, 1, shape.conv_kernel_size);
        let weights = create_tensor(rule.convolution.clone(), [channels, shape.conv_kernel_size]).transpose();
        let convolved = silu((self.conv_state.clone() * weights).sum_dim(0));
        let [query, key] = [0, shape.key_width()].map(|start| {
            let heads =
                split_heads(convolved.clone().narrow(1, start, shape.key_width()), shape.key_dim, shape.group_size());
            heads.clone() / ((heads.clone() * heads).sum_dim(2) + DeltaShape::NORM_EPSILON).sqrt()
        });
        let value = split_heads(convolved.narrow(1, 2 * shape.key_width(), shape.value_width()), shape.value_dim, 1);

        let [beta, dt] = [channels, channels + heads].map(|start| row.clone().narrow(1, start, heads));
        let dt = dt + create_row(&rule.dt_bias);
        let softplus = relu(dt.clone()) + dt.abs().neg().exp().log1p();
        let decayed = self.recurrent_state.clone() * (softplus * create_row(&rule.decay)).exp().reshape([heads, 1, 1]);
        let correction = (value - key.clone().matmul(decayed.clone())) * sigmoid(beta).reshape([heads, 1, 1]);
        self.recurrent_state = decayed + key.swap_dims(1, 2).matmul(correction);
        (query * shape.query_scale()).matmul(self.recurrent_state.clone()).reshape([1, shape.value_width()])
    }
}

/// The bias of the `[heads, queries, keys]` scores: the ALiBi penalty, or negative infinity where masked.
fn compute_score_bias(params: &AttentionParams, segment: &Segment<'_>) -> Tensor<Flex, 3> {
    let end = segment.start_position + segment.tokens.len();
    let mut bias = Vec::new();
    for head in 0..params.heads.query {
        let slope = params.alibi_slopes.as_ref().map_or(0.0, |slopes| slopes[head]);
        for query in segment.start_position..end {
            bias.extend((0..end).map(|key| {
                let is_visible = key <= query && params.sliding_window.is_none_or(|window| query - key < window);
                if is_visible { -slope * (query - key) as f32 } else { f32::NEG_INFINITY }
            }));
        }
    }
    create_tensor(bias, [params.heads.query, segment.tokens.len(), end])
}

/// `[1, values.len()]`.
fn create_row(values: &[f32]) -> Rows {
    create_tensor(values.to_vec(), [1, values.len()])
}

/// `[rows, count * dim]` to `[count * copies, rows, dim]`, with each head's copies adjacent.
fn split_heads(rows: Rows, dim: usize, copies: usize) -> Tensor<Flex, 3> {
    let [length, width] = rows.dims();
    let heads = rows.reshape([length, width / dim, 1, dim]).repeat_dim(2, copies);
    heads.reshape([length, width / dim * copies, dim]).swap_dims(0, 1)
}

impl WeightLoader for Reference {
    type Matrix = Rows;
    type Cache = PagedKvCache;
    /// The slots that were written.
    type State = HashMap<u32, StateSlot>;
    type Experts = Vec<Rows>;

    fn pack(&self, source: &MatrixSource) -> Result<Self::Matrix> {
        let values = match self.0 {
            WeightFormat::F32 => source.read_all()?,
            _ if source.get_quantization_info().is_some() => source.read_all()?,
            format => crate::cpu::round_to_format(source, format)?,
        };
        Ok(create_tensor(values, [source.outputs, source.inputs]))
    }

    fn matrix_bytes(&self, matrix: &Self::Matrix) -> usize {
        matrix.shape().num_elements() * size_of::<f32>()
    }

    fn allocate_kv_cache(&self, _: HeadLayout, shape: KvCacheShape) -> Result<Self::Cache> {
        Ok(PagedKvCache { page_tokens: shape.page_tokens, pages: HashMap::new() })
    }

    fn cache_bytes_per_token(&self, heads: HeadLayout) -> usize {
        2 * heads.kv_width() * size_of::<f32>()
    }

    fn pack_experts(&self, experts: &[MatrixSource]) -> Result<Self::Experts> {
        experts.iter().map(|source| self.pack(source)).collect()
    }

    fn experts_bytes(&self, experts: &Self::Experts) -> usize {
        experts.iter().map(|matrix| self.matrix_bytes(matrix)).sum()
    }

    fn allocate_state(&self, _: DeltaShape, _: usize) -> Result<Self::State> {
        Ok(HashMap::new())
    }
}

impl Operators for Reference {
    fn copy_state(&self, state: &mut Self::State, from: u32, to: u32) {
        match state.get(&from).cloned() {
            Some(slot) => state.insert(to, slot),
            None => state.remove(&to),
        };
    }

    fn gather_rows(&self, table: &Self::Matrix, rows: &[u32]) -> Rows {
        select_rows(table.clone(), rows)
    }

    fn linear(&self, input: Rows, matrix: &Self::Matrix, bias: Option<&[f32]>) -> Rows {
        let product = input.matmul(matrix.clone().transpose());
        match bias {
            Some(bias) => product + create_row(bias),
            None => product,
        }
    }

    fn normalize(&self, input: Rows, norm: &NormWeights) -> Rows {
        let (rows, length) = (input.dims()[0], norm.columns.len());
        let mut chunks =
            input.clone().narrow(1, norm.columns.start, length).reshape([rows * length / norm.width, norm.width]);
        if norm.kind == NormKind::Layer {
            chunks = chunks.clone() - chunks.mean_dim(1);
        }
        let deviation = ((chunks.clone() * chunks.clone()).mean_dim(1) + norm.epsilon).sqrt();
        let mut normed = (chunks / deviation).reshape([rows, length]) * create_row(&norm.weight);
        if let Some(bias) = &norm.bias {
            normed = normed + create_row(bias);
        }
        input.slice_assign([0..rows, norm.columns.clone()], normed)
    }

    fn apply_rotary(&self, fused: Rows, heads: HeadLayout, angles: &RotaryTables) -> Rows {
        let [rows, pairs] = angles.cos.dims();
        let rotated_head_count = heads.query + heads.kv;
        let all_heads = fused.reshape([rows, rotated_head_count + heads.kv, heads.dim]);
        let ranges = [0..rows, 0..rotated_head_count, 0..2 * pairs];
        let (shape, axis) = match angles.pairing {
            RotaryPairing::Halves => ([rows, rotated_head_count, 2, pairs], 2),
            RotaryPairing::Interleaved => ([rows, rotated_head_count, pairs, 2], 3),
        };
        let paired = all_heads.clone().slice(ranges.clone()).reshape(shape);
        let [x, y] = [0, 1].map(|side| paired.clone().narrow(axis, side, 1).reshape([rows, rotated_head_count, pairs]));
        let [cos, sin] = [&angles.cos, &angles.sin].map(|table| table.clone().reshape([rows, 1, pairs]));
        let rotated = vec![x.clone() * cos.clone() - y.clone() * sin.clone(), y * cos + x * sin];
        let rotated = Tensor::stack::<4>(rotated, axis).reshape([rows, rotated_head_count, 2 * pairs]);
        all_heads.slice_assign(ranges, rotated).reshape([rows, heads.fused_width()])
    }

    fn paged_attention(
        &self,
        fused: Rows,
        params: &AttentionParams,
        cache: &mut Self::Cache,
        batch: &Batch<'_>,
    ) -> Rows {
        let heads = params.heads;
        let outputs = batch.segments().map(|(first, segment)| {
            let rows = fused.clone().narrow(0, first, segment.tokens.len());
            let queries = split_heads(rows.clone().narrow(1, 0, heads.query_width()), heads.dim, 1);
            let cached = cache.extend(segment, rows.narrow(1, heads.query_width(), 2 * heads.kv_width()));
            let [keys, values] = [0, heads.kv_width()].map(|start| {
                split_heads(cached.clone().narrow(1, start, heads.kv_width()), heads.dim, heads.group_size())
            });
            let scores = scale_and_cap(queries.matmul(keys.swap_dims(1, 2)), params.scale, params.soft_cap);
            let weights = softmax(scores + compute_score_bias(params, segment), 2);
            weights.matmul(values).swap_dims(0, 1).reshape([segment.tokens.len(), heads.query_width()])
        });
        Tensor::cat(outputs.collect(), 0)
    }

    fn activate(&self, input: Rows, activation: Activation, gated: bool) -> Rows {
        let width = input.dims()[1] / (1 + usize::from(gated));
        let x = input.clone().narrow(1, 0, width);
        let activated = match activation {
            Activation::Silu => silu(x),
            Activation::Gelu => gelu(x),
            Activation::GeluTanh => {
                let cubic = x.clone() + x.clone() * x.clone() * x.clone() * 0.044715;
                x * ((cubic * std::f32::consts::FRAC_2_PI.sqrt()).tanh() + 1.0) * 0.5
            }
            Activation::QuickGelu => x.clone() * sigmoid(x * 1.702),
            Activation::Sigmoid => sigmoid(x),
            Activation::Relu => relu(x),
            Activation::ReluSquared => relu(x.clone()) * relu(x),
        };
        if gated { activated * input.narrow(1, width, width) } else { activated }
    }

    fn apply_delta_rule(&self, fused: Rows, rule: &DeltaWeights, state: &mut Self::State, batch: &Batch<'_>) -> Rows {
        let mut outputs = Vec::new();
        for (first, segment) in batch.segments() {
            if segment.start_position == 0 {
                state.remove(&segment.state_slot);
            }
            let slot = state.entry(segment.state_slot).or_insert_with(|| StateSlot::empty(rule.shape));
            let rows = first..first + segment.tokens.len();
            outputs.extend(rows.map(|row| slot.advance(fused.clone().narrow(0, row, 1), rule)));
        }
        Tensor::cat(outputs, 0)
    }

    fn apply_gate(&self, values: Rows, gate: Rows, activation: Activation) -> Rows {
        values * self.activate(gate, activation, false)
    }

    fn apply_moe(&self, input: Rows, scores: Rows, moe: &MoeWeights<Self>) -> Rows {
        let mut selection_mask = Vec::new();
        self.read_rows(scores.clone(), &mut |row| {
            let rank = |expert: usize| {
                (0..row.len())
                    .filter(|&other| row[other] > row[expert] || row[other] == row[expert] && other < expert)
                    .count()
            };
            selection_mask.extend((0..row.len()).map(|expert| f32::from(rank(expert) < moe.top_k)));
        });
        let mut routing_weights = create_tensor(selection_mask, scores.dims()) * softmax(scores, 1);
        if moe.normalize {
            routing_weights = routing_weights.clone() / routing_weights.sum_dim(1);
        }
        let mut sum = input.zeros_like();
        for (expert, (gate_up, down)) in moe.gate_up.iter().zip(&*moe.down).enumerate() {
            let inner = self.activate(self.linear(input.clone(), gate_up, None), moe.activation, true);
            sum = sum + self.linear(inner, down, None) * routing_weights.clone().narrow(1, expert, 1);
        }
        sum
    }
}
