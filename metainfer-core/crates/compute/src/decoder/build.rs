//! Binds an [`Architecture`] to a checkpoint's tensors, and validates every shape.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::blocks::{DeltaRule, FeedForwardLayer, Mlp, MoeBlock, SelfAttention, TokenMixer};
use super::layer::{DecoderLayer, Linear, Residual};
use super::routing::Router;
use super::{Model, ModelRunner, OutputHead, TokenEmbedding};
use crate::architecture::DeltaShape;
use crate::backend::{AttentionParams, DeltaWeights, HeadLayout, MoeWeights, NormWeights, Operators, WeightLoader};
use crate::batch::BatchLimits;
use crate::calibration::{CalibrationStats, QuantizationPlan};
use crate::source::{MatrixSource, Tensors};
use crate::{
    Architecture, Attention, AttentionBlock, Branch, Embedding, FeedForward, FeedForwardBlock, KvCacheShape, Layer,
    LinearAttention, MixtureOfExperts, Norm, Projection, Result, Rotary, Routing, StoredTensor, WeightRef, require,
};

/// A [`WeightStore`] with its backend type erased.
pub(crate) trait DecoderFactory: Send {
    fn build_decoder(
        &mut self,
        architecture: &Architecture,
        cache: KvCacheShape,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Box<dyn ModelRunner>>;
    fn cache_bytes_per_token(&self, architecture: &Architecture) -> usize;
    fn packed_bytes(&self) -> usize;
    /// Sets the statistics for quantizing the matrices that are packed afterwards.
    fn set_calibration(&mut self, calibration: CalibrationStats);
}

/// A checkpoint, and the matrices packed from it so far.
pub(crate) struct WeightStore<K: WeightLoader> {
    pub kernels: Arc<K>,
    pub(super) tensors: Tensors,
    /// The statistics for quantizing the matrices that are not packed yet.
    pub calibration: CalibrationStats,
    packed: HashMap<Vec<WeightRef>, Arc<K::Matrix>>,
    experts: HashMap<Vec<WeightRef>, Arc<K::Experts>>,
}

fn get_head_layout(attention: &Attention) -> HeadLayout {
    HeadLayout { query: attention.heads, kv: attention.kv_heads, dim: attention.head_dim }
}

pub(super) fn check_not_empty(Architecture { hidden_size, layers, .. }: &Architecture) -> Result<()> {
    require(*hidden_size > 0 && !layers.is_empty(), || "the model has no layers, or its hidden size is 0".into())
}

fn check_attention(attention: &Attention) -> Result<()> {
    let HeadLayout { query, kv, dim } = get_head_layout(attention);
    require(query > 0 && dim > 0 && query.is_multiple_of(kv) && query.checked_mul(dim).is_some(), || {
        format!("{query} attention heads of width {dim} cannot be grouped over {kv} key heads")
    })?;
    if let Some(pairs) = attention.rotary.as_ref().map(|rotary| rotary.frequencies.len()) {
        require(pairs > 0 && 2 * pairs <= dim, || format!("cannot rotate {pairs} pairs in a head of width {dim}"))?;
    }
    require(attention.sliding_window != Some(0), || "the sliding window is 0".into())?;
    let slopes = attention.alibi_slopes.as_ref().map_or(query, Vec::len);
    require(slopes == query, || format!("{slopes} ALiBi slopes do not match {query} heads"))
}

fn check_delta(shape: DeltaShape) -> Result<()> {
    let DeltaShape { key_heads, value_heads, key_dim, value_dim, conv_kernel_size } = shape;
    let widths = [key_heads.checked_mul(key_dim), value_heads.checked_mul(value_dim)];
    require(conv_kernel_size > 0 && widths.iter().all(|width| width.is_some_and(|width| width > 0)), || {
        format!("a dimension of linear attention is 0 or too large: {shape:?}")
    })?;
    require(value_heads.is_multiple_of(key_heads), || {
        format!("{value_heads} value heads of linear attention cannot be grouped over {key_heads} key heads")
    })
}

impl<K: WeightLoader> WeightStore<K> {
    pub fn new(kernels: K, tensors: HashMap<String, StoredTensor>) -> Self {
        Self {
            kernels: Arc::new(kernels),
            tensors: Tensors(tensors),
            calibration: CalibrationStats::default(),
            packed: HashMap::new(),
            experts: HashMap::new(),
        }
    }

    /// Drops the references to the packed matrices, which then live only as long as their layers.
    pub(super) fn clear_packed(&mut self) {
        self.packed.clear();
        self.experts.clear();
    }

    fn create_plan(&self, id: u32, inputs: usize) -> Option<Arc<QuantizationPlan>> {
        QuantizationPlan::new(self.calibration.get(&id).filter(|stats| stats.len() == inputs)?).map(Arc::new)
    }

    /// Packs `parts` into a linear layer without a bias.
    fn pack_matrix(&mut self, parts: &[(&WeightRef, usize)], inputs: usize, min_bits: u8) -> Result<Linear<K>> {
        let mut source = self.tensors.open_matrix(parts, inputs)?;
        source.min_bits = min_bits;
        let id = source.compute_id();
        let key: Vec<WeightRef> = parts.iter().map(|&(weight, _)| weight.clone()).collect();
        if let Some(matrix) = self.packed.get(&key) {
            return Ok(Linear { matrix: matrix.clone(), id, bias: None });
        }
        source.plan = self.create_plan(id, inputs);
        let matrix = Arc::new(self.kernels.pack(&source)?);
        self.packed.insert(key, matrix.clone());
        Ok(Linear { matrix, id, bias: None })
    }

    /// A matrix for each expert, stacked from its `N` parts of `[outputs, inputs]`.
    fn pack_expert_matrices<const N: usize>(
        &mut self,
        experts: Vec<[&WeightRef; N]>,
        [outputs, inputs]: [usize; 2],
        plan: Option<Arc<QuantizationPlan>>,
    ) -> Result<Arc<K::Experts>> {
        let sources = experts.iter().map(|parts| self.tensors.open_matrix(&parts.map(|part| (part, outputs)), inputs));
        let mut sources: Vec<MatrixSource> = sources.collect::<Result<_>>()?;
        sources.iter_mut().for_each(|source| source.plan.clone_from(&plan));
        let key: Vec<WeightRef> = experts.into_iter().flatten().cloned().collect();
        if let Some(packed) = self.experts.get(&key) {
            return Ok(packed.clone());
        }
        let packed = Arc::new(self.kernels.pack_experts(&sources)?);
        self.experts.insert(key, packed.clone());
        Ok(packed)
    }

    /// Fuses projections of the same input, each with its output count.
    fn build_linear(&mut self, parts: &[(&Projection, usize)], inputs: usize) -> Result<Linear<K>> {
        self.build_fused_linear(parts, inputs, 4)
    }

    /// Like `build_linear`, but with at least 16 bits: in routers and gates, a rounding error changes a decision.
    fn build_sensitive_linear(&mut self, parts: &[(&Projection, usize)], inputs: usize) -> Result<Linear<K>> {
        self.build_fused_linear(parts, inputs, 16)
    }

    fn build_fused_linear(&mut self, parts: &[(&Projection, usize)], inputs: usize, min_bits: u8) -> Result<Linear<K>> {
        let weights: Vec<_> = parts.iter().map(|&(part, outputs)| (&part.weight, outputs)).collect();
        let linear = self.pack_matrix(&weights, inputs, min_bits)?;
        if parts.iter().all(|(part, _)| part.bias.is_none()) {
            return Ok(linear);
        }
        let mut bias = Vec::new();
        for &(part, outputs) in parts {
            match &part.bias {
                Some(stored) => bias.extend(self.tensors.read_vector(stored, outputs)?),
                None => bias.resize(bias.len() + outputs, 0.0),
            }
        }
        Ok(Linear { bias: Some(bias), ..linear })
    }

    /// A norm of each chunk of `width` columns within `columns`. A weight of `width` values is shared by all chunks.
    fn build_chunked_norm(&self, norm: &Norm, columns: Range<usize>, width: usize) -> Result<NormWeights> {
        let length = columns.len();
        let broadcast = |stored: &WeightRef, offset: f32| -> Result<_> {
            let count = if self.tensors.count_vector_values(stored)? == length { length } else { width };
            let values = self.tensors.read_vector(stored, count)?;
            Ok(values.iter().cycle().take(length).map(|value| value + offset).collect::<Vec<_>>())
        };
        let weight = norm.weight.as_ref().map(|weight| broadcast(weight, norm.weight_offset)).transpose()?;
        let bias = norm.bias.as_ref().map(|bias| broadcast(bias, 0.0)).transpose()?;
        let weight = weight.unwrap_or_else(|| vec![1.0; length]);
        Ok(NormWeights { kind: norm.kind, epsilon: norm.epsilon, columns, width, weight, bias })
    }

    pub(super) fn build_norm(&self, norm: &Option<Norm>, width: usize) -> Result<Option<NormWeights>> {
        norm.as_ref().map(|norm| self.build_chunked_norm(norm, 0..width, width)).transpose()
    }

    fn build_residual<Block>(&self, branch: &Branch<Block>, hidden_size: usize) -> Result<Residual> {
        Ok(Residual {
            input_norm: self.build_norm(&branch.input_norm, hidden_size)?,
            output_norm: self.build_norm(&branch.output_norm, hidden_size)?,
            scale: branch.residual_scale,
            post_norm: self.build_norm(&branch.post_norm, hidden_size)?,
        })
    }

    pub(super) fn build_embedding(
        &mut self,
        embedding: &Embedding,
        vocabulary_size: usize,
        hidden_size: usize,
    ) -> Result<TokenEmbedding<K>> {
        let table = self.pack_matrix(&[(&embedding.tokens, vocabulary_size)], hidden_size, 4)?.matrix;
        let mut positions = None;
        if let Some(learned) = &embedding.positions {
            let rows = self.tensors.count_outputs(&learned.table)?;
            require(rows > learned.offset, || format!("`{}` has no row for position 0", learned.table.tensor))?;
            let values = self.tensors.open_matrix(&[(&learned.table, rows)], hidden_size)?.read_all()?;
            positions = Some(values.chunks(hidden_size).skip(learned.offset).map(<[f32]>::to_vec).collect());
        }
        let sinusoidal = embedding.sinusoidal.clone();
        require(sinusoidal.as_ref().is_none_or(|sinusoidal| 2 * sinusoidal.frequencies.len() == hidden_size), || {
            format!("the sinusoidal embedding's width does not match the hidden size {hidden_size}")
        })?;
        let norm = self.build_norm(&embedding.norm, hidden_size)?;
        Ok(TokenEmbedding { table, scale: embedding.scale, positions, sinusoidal, norm })
    }

    fn build_attention(
        &mut self,
        block: &Attention,
        hidden_size: usize,
        min_bits: u8,
        cache: KvCacheShape,
        rotaries: &mut Vec<Rotary>,
    ) -> Result<SelfAttention<K>> {
        check_attention(block)?;
        let heads = get_head_layout(block);
        let (queries, keys) = (heads.query_width(), heads.kv_width());
        let parts = [(&block.query, queries), (&block.key, keys), (&block.value, keys)];
        let query_key_value = self.build_fused_linear(&parts, hidden_size, min_bits)?;
        let (mut query_norm, mut key_norm) = (None, None);
        if let Some(norms) = &block.qk_norm {
            let width = |full_width| if norms.per_head { heads.dim } else { full_width };
            query_norm = Some(self.build_chunked_norm(&norms.query, 0..queries, width(queries))?);
            key_norm = Some(self.build_chunked_norm(&norms.key, queries..queries + keys, width(keys))?);
        }
        let rotary = block.rotary.as_ref().map(|rotary| {
            rotaries.iter().position(|existing| existing == rotary).unwrap_or_else(|| {
                rotaries.push(rotary.clone());
                rotaries.len() - 1
            })
        });
        let cache = self.kernels.allocate_kv_cache(heads, cache)?;
        let gate = block.gate.as_ref().map(|gate| self.build_fused_linear(&[(gate, queries)], hidden_size, min_bits));
        Ok(SelfAttention {
            query_key_value,
            query_norm,
            key_norm,
            norms_follow_rotation: block.qk_norm.as_ref().is_some_and(|norms| norms.after_rotation),
            clip: block.clip,
            rotary,
            params: AttentionParams {
                heads,
                scale: block.scale,
                soft_cap: block.soft_cap,
                sliding_window: block.sliding_window,
                alibi_slopes: block.alibi_slopes.clone(),
            },
            cache,
            gate: gate.transpose()?,
            inner_norm: self.build_norm(&block.inner_norm, queries)?,
        })
    }

    fn build_delta_rule(
        &mut self,
        block: &LinearAttention,
        hidden_size: usize,
        slot_count: usize,
    ) -> Result<DeltaRule<K>> {
        let shape = block.shape();
        check_delta(shape)?;
        require(slot_count > 0, || "linear attention needs at least one recurrent state slot".into())?;
        let (keys, values, heads) = (shape.key_width(), shape.value_width(), shape.value_heads);
        let query_key_value =
            self.build_linear(&[(&block.query, keys), (&block.key, keys), (&block.value, values)], hidden_size)?;
        let convolution =
            self.tensors.read_vector(&block.convolution, shape.channels().saturating_mul(shape.conv_kernel_size))?;
        let decay =
            self.tensors.read_vector(&block.log_decay, heads)?.iter().map(|log| -log.exp().min(f32::MAX)).collect();
        let dt_bias = self.tensors.read_vector(&block.dt_bias, heads)?;
        Ok(DeltaRule {
            query_key_value,
            fused_beta_dt: self.build_sensitive_linear(&[(&block.beta, heads), (&block.dt, heads)], hidden_size)?,
            weights: DeltaWeights { shape, convolution, decay, dt_bias },
            state: self.kernels.allocate_state(shape, slot_count)?,
            norm: self.build_chunked_norm(&block.norm, 0..values, shape.value_dim)?,
            gate: self.build_linear(&[(&block.gate, values)], hidden_size)?,
            gate_activation: block.gate_activation,
        })
    }

    fn build_host_router(&self, block: &MixtureOfExperts, routing: &Routing) -> Result<Router> {
        let (count, Routing { group_count, top_k_groups, .. }) = (block.experts.len(), routing);
        let is_valid = (1..=*group_count).contains(top_k_groups) && count.is_multiple_of(*group_count);
        require(is_valid && block.top_k <= count / group_count * top_k_groups, || {
            format!("cannot select {} of {count} experts from {top_k_groups} of {group_count} groups", block.top_k)
        })?;
        let bias = routing.bias.as_ref().map_or(Ok(vec![0.0; count]), |bias| self.tensors.read_vector(bias, count))?;
        Ok(Router { routing: routing.clone(), bias, normalize: block.normalize })
    }

    fn build_moe(&mut self, block: &MixtureOfExperts, hidden_size: usize) -> Result<MoeBlock<K>> {
        let MixtureOfExperts { ref experts, top_k, normalize, activation, .. } = *block;
        let count = experts.len();
        require((1..=count).contains(&top_k), || format!("cannot select {top_k} of {count} experts"))?;
        let intermediate_size = self.tensors.count_outputs(&experts[0].up)?;
        let router = self.build_sensitive_linear(&[(&block.router, count)], hidden_size)?;
        // The experts have the same input as the router. Too few tokens reach each expert to calibrate `down`.
        let plan = self.create_plan(router.id, hidden_size);
        let gate_up = experts.iter().map(|expert| [&expert.gate, &expert.up]).collect();
        let gate_up = self.pack_expert_matrices(gate_up, [intermediate_size, hidden_size], plan)?;
        let down = experts.iter().map(|expert| [&expert.down]).collect();
        let down = self.pack_expert_matrices(down, [hidden_size, intermediate_size], None)?;
        let shared_gate = block.shared_gate.as_ref().map(|gate| self.build_sensitive_linear(&[(gate, 1)], hidden_size));
        let routing = block.routing.as_ref().map(|routing| self.build_host_router(block, routing)).transpose()?;
        let normalize = normalize || routing.is_some();
        Ok(MoeBlock {
            router,
            routing,
            weights: MoeWeights { gate_up, down, top_k, normalize, activation },
            shared: block.shared.as_ref().map(|shared| self.build_mlp(shared, hidden_size)).transpose()?,
            shared_gate: shared_gate.transpose()?,
        })
    }

    pub(super) fn build_layer(
        &mut self,
        layer: &Layer,
        hidden_size: usize,
        cache: KvCacheShape,
        rotaries: &mut Vec<Rotary>,
    ) -> Result<DecoderLayer<K>> {
        let (mixer, output, width) = match &layer.attention.block {
            AttentionBlock::Full(block) => {
                let min_bits = if layer.keeps_qkv_in_int8(hidden_size, &self.tensors.0) { 8 } else { 4 };
                let mixer = TokenMixer::Full(self.build_attention(block, hidden_size, min_bits, cache, rotaries)?);
                (mixer, &block.output, get_head_layout(block).query_width())
            }
            AttentionBlock::Linear(block) => {
                let mixer = TokenMixer::Linear(self.build_delta_rule(block, hidden_size, cache.state_slot_count)?);
                (mixer, &block.output, block.shape().value_width())
            }
        };
        Ok(DecoderLayer {
            mixer,
            output: self.build_linear(&[(output, hidden_size)], width)?,
            mixer_residual: self.build_residual(&layer.attention, hidden_size)?,
            feed_forward: match &layer.feed_forward.block {
                FeedForwardBlock::Dense(block) => FeedForwardLayer::Dense(self.build_mlp(block, hidden_size)?),
                FeedForwardBlock::MixtureOfExperts(block) => {
                    FeedForwardLayer::MixtureOfExperts(self.build_moe(block, hidden_size)?.into())
                }
            },
            feed_forward_residual: self.build_residual(&layer.feed_forward, hidden_size)?,
            parallel: layer.parallel,
        })
    }

    fn build_mlp(&mut self, block: &FeedForward, hidden_size: usize) -> Result<Mlp<K>> {
        let intermediate_size = self.tensors.count_outputs(&block.up.weight)?;
        let parts: Vec<_> = block.gate.iter().chain([&block.up]).map(|part| (part, intermediate_size)).collect();
        Ok(Mlp {
            gate_up: self.build_linear(&parts, hidden_size)?,
            gated: block.gate.is_some(),
            activation: block.activation,
            inner_norm: self.build_norm(&block.inner_norm, intermediate_size)?,
            down: self.build_linear(&[(&block.down, hidden_size)], intermediate_size)?,
        })
    }

    /// Binds `architecture` to the tensors, with an empty KV cache. `progress` receives the completed and total layer
    /// counts.
    pub fn build_model(
        &mut self,
        architecture: &Architecture,
        cache: KvCacheShape,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Model<K>> {
        let Architecture { hidden_size, ref head, .. } = *architecture;
        check_not_empty(architecture)?;
        let (unit, page_tokens) = (KvCacheShape::PAGE_UNIT, cache.page_tokens);
        require(cache.page_count > 0 && page_tokens > 0 && page_tokens.is_multiple_of(unit), || {
            format!(
                "the KV cache needs at least one page, and `page_tokens` ({page_tokens}) must be a multiple of {unit}"
            )
        })?;

        progress(0, architecture.layers.len());
        let vocabulary_size = self.tensors.count_outputs(&architecture.embedding.tokens)?;
        let embedding = self.build_embedding(&architecture.embedding, vocabulary_size, hidden_size)?;
        let projection = self.build_linear(&[(&head.projection, vocabulary_size)], hidden_size)?;
        let (mut layers, mut rotaries) = (Vec::new(), Vec::new());
        for layer in &architecture.layers {
            layers.push(self.build_layer(layer, hidden_size, cache, &mut rotaries)?);
            progress(layers.len(), architecture.layers.len());
        }
        let position_count = embedding.positions.as_ref().map(Vec::len);
        let state_slot_count = if architecture.state_bytes() > 0 { cache.state_slot_count } else { 0 };
        Ok(Model {
            hidden_size,
            kernels: self.kernels.clone(),
            limits: BatchLimits { vocabulary_size, position_count, cache: KvCacheShape { state_slot_count, ..cache } },
            embedding,
            rotaries,
            layers,
            final_norm: self.build_norm(&architecture.final_norm, hidden_size)?,
            head: OutputHead { projection, scale: head.scale, soft_cap: head.soft_cap },
        })
    }

    pub fn count_cache_bytes_per_token(&self, architecture: &Architecture) -> usize {
        let heads = architecture.layers.iter().filter_map(|layer| layer.attention.block.full()).map(get_head_layout);
        heads.map(|heads| self.kernels.cache_bytes_per_token(heads)).sum()
    }

    pub fn count_packed_bytes(&self) -> usize {
        let matrices = self.packed.values().map(|matrix| self.kernels.matrix_bytes(matrix));
        matrices.chain(self.experts.values().map(|experts| self.kernels.experts_bytes(experts))).sum()
    }
}

impl<K: Operators> DecoderFactory for WeightStore<K> {
    fn build_decoder(
        &mut self,
        architecture: &Architecture,
        cache: KvCacheShape,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Box<dyn ModelRunner>> {
        Ok(Box::new(self.build_model(architecture, cache, progress)?))
    }

    fn cache_bytes_per_token(&self, architecture: &Architecture) -> usize {
        self.count_cache_bytes_per_token(architecture)
    }

    fn set_calibration(&mut self, calibration: CalibrationStats) {
        self.calibration = calibration;
    }

    fn packed_bytes(&self) -> usize {
        self.count_packed_bytes()
    }
}
