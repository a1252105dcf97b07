//! Tiny models that between them use every block, at real head sizes and at odd ones.

use super::TestModel;
use crate::architecture::DeltaShape;
use crate::synthetic::{ModelBuilder, create_layer, create_norm};
use crate::{
    Activation, Attention, AttentionBlock, DynamicScaling, FeedForward, FeedForwardBlock, Layer, LearnedPositions,
    MixtureOfExperts, Norm, NormKind, Projection, QkNorm, Rotary, RotaryPairing, Routing, SinusoidalEmbedding,
};

const VOCABULARY_SIZE: usize = 75;

impl ModelBuilder {
    fn create_weighted_norm(&mut self, kind: NormKind, width: usize) -> Norm {
        let bias = (kind == NormKind::Layer).then(|| self.create_tensor(&[width], 0.2));
        Norm { kind, weight: Some(self.create_tensor(&[width], 0.3)), weight_offset: 1.0, bias, ..create_norm() }
    }

    fn add_bias(&mut self, projection: &mut Projection) {
        projection.bias = Some(self.create_tensor(&[self.tensors[&projection.weight.tensor].shape()[0]], 0.5));
    }

    pub(super) fn finish(mut self, layers: Vec<Layer>, vocabulary_size: usize) -> TestModel {
        TestModel { architecture: self.create_architecture(layers, vocabulary_size), tensors: self.tensors }
    }
}

/// Qwen2's and Qwen3's layers, with enough inputs for products to be split.
pub fn create_dense(gptq_bits: Option<usize>) -> TestModel {
    let mut builder = ModelBuilder::new(128, gptq_bits);
    let mut biased = builder.create_attention(7, 1, 128);
    [&mut biased.query, &mut biased.key, &mut biased.value].into_iter().for_each(|part| builder.add_bias(part));
    let [query, key] = [(); 2].map(|()| builder.create_weighted_norm(NormKind::Rms, 64));
    let qk_norm = Some(QkNorm { query, key, per_head: true, after_rotation: false });
    let normalized = Attention { qk_norm, ..builder.create_attention(4, 2, 64) };
    let layers = vec![builder.create_dense_layer(biased, 128), builder.create_dense_layer(normalized, 200)];
    builder.finish(layers, VOCABULARY_SIZE)
}

/// Qwen3.5's layers.
pub fn create_hybrid(gptq_bits: Option<usize>) -> TestModel {
    let mut builder = ModelBuilder::new(128, gptq_bits);
    let shape = DeltaShape { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 128, conv_kernel_size: 4 };
    let delta_rule = AttentionBlock::Linear(builder.create_delta_rule(shape).into());
    let feed_forward = FeedForwardBlock::Dense(builder.create_feed_forward(64).into());
    let mut attention =
        Attention { gate: Some(builder.create_projection(512, 128)), ..builder.create_attention(2, 1, 256) };
    attention.rotary.as_mut().unwrap().frequencies.truncate(32);
    let layers = vec![create_layer(delta_rule, feed_forward), builder.create_dense_layer(attention, 64)];
    builder.finish(layers, VOCABULARY_SIZE)
}

/// A softmax router with a gated shared expert, and a grouped sigmoid router. With `is_sparse` they leave some experts
/// out, and then any rounding can change which.
pub fn create_experts(gptq_bits: Option<usize>, is_sparse: bool) -> TestModel {
    let mut builder = ModelBuilder::new(128, gptq_bits);
    let (shared, shared_gate) = (Some(builder.create_feed_forward(512)), Some(builder.create_dense_projection(1, 128)));
    let mixture = if is_sparse { builder.create_mixture(20, 3, 32) } else { builder.create_mixture(3, 3, 32) };
    let softmax = MixtureOfExperts { shared, shared_gate, normalize: false, ..mixture };
    let (expert_count, groups, top_k_groups) = if is_sparse { (12, 4, 2) } else { (2, 1, 1) };
    let bias = Some(builder.create_tensor(&[expert_count], 0.2));
    let routing = Some(Routing { sigmoid: true, bias, group_count: groups, top_k_groups, scale: 1.5 });
    let sigmoid = MixtureOfExperts { routing, ..builder.create_mixture(expert_count, 2, 36) };
    let layers = [softmax, sigmoid].map(|mixture| {
        let attention = AttentionBlock::Full(builder.create_attention(2, 1, 64).into());
        create_layer(attention, FeedForwardBlock::MixtureOfExperts(mixture.into()))
    });
    builder.finish(layers.into(), VOCABULARY_SIZE)
}

/// What no Qwen has, at sizes that are not multiples of a chunk. With `has_odd_heads`, some are not even.
pub fn create_unusual(has_odd_heads: bool) -> TestModel {
    let (hidden_size, extra) = (70 + usize::from(has_odd_heads), usize::from(has_odd_heads));
    let mut builder = ModelBuilder::new(hidden_size, None);
    let windowed = Attention { sliding_window: Some(37), soft_cap: Some(3.0), ..builder.create_attention(2, 2, 80) };
    let mut windowed = builder.create_dense_layer(windowed, 45);
    windowed.attention.output_norm = Some(builder.create_weighted_norm(NormKind::Rms, hidden_size));
    windowed.feed_forward.post_norm = Some(builder.create_weighted_norm(NormKind::Layer, hidden_size));
    windowed.attention.residual_scale = 0.5;

    let alibi_slopes = Some((0..18).map(|head| 0.7f32.powi(head)).collect());
    let mut alibi = Attention { alibi_slopes, rotary: None, clip: Some(1.5), ..builder.create_attention(18, 1, 16) };
    builder.add_bias(&mut alibi.output);
    let mut ungated = FeedForward { gate: None, activation: Activation::Gelu, ..builder.create_feed_forward(72) };
    [&mut ungated.up, &mut ungated.down].into_iter().for_each(|part| builder.add_bias(part));
    let mut parallel = create_layer(AttentionBlock::Full(alibi.into()), FeedForwardBlock::Dense(ungated.into()));
    parallel.feed_forward.input_norm = Some(builder.create_weighted_norm(NormKind::Layer, hidden_size));
    parallel.parallel = true;

    let head_dim = 10 + extra;
    let [query, key] = [4, 2].map(|head_count| builder.create_weighted_norm(NormKind::Layer, head_count * head_dim));
    let narrow = Attention {
        qk_norm: Some(QkNorm { query, key, per_head: false, after_rotation: true }),
        rotary: Some(Rotary {
            pairing: RotaryPairing::Interleaved,
            frequencies: vec![1.0, 0.3, 0.1],
            attention_factor: 1.2,
            dynamic_scaling: Some(DynamicScaling { trained_length: 32, factor: 4.0, theta: 30.0, width: 6 }),
        }),
        inner_norm: Some(builder.create_weighted_norm(NormKind::Rms, 4 * head_dim)),
        scale: 0.4,
        ..builder.create_attention(4, 2, head_dim)
    };
    let narrow = builder.create_dense_layer(narrow, 24);

    let shape = DeltaShape { key_heads: 2, value_heads: 4, key_dim: 9, value_dim: 6 - extra, conv_kernel_size: 3 };
    let mut biased = builder.create_feed_forward(16);
    [biased.gate.as_mut().unwrap(), &mut biased.up].into_iter().for_each(|part| builder.add_bias(part));
    biased.inner_norm = Some(builder.create_weighted_norm(NormKind::Layer, 16));
    let delta_rule = create_layer(
        AttentionBlock::Linear(builder.create_delta_rule(shape).into()),
        FeedForwardBlock::Dense(biased.into()),
    );

    let mut architecture = builder.create_architecture(vec![windowed, parallel, narrow, delta_rule], VOCABULARY_SIZE);
    let table = builder.create_tensor(&[super::SEQUENCE_LENGTH + 2, hidden_size], 1.0);
    architecture.embedding.positions = Some(LearnedPositions { table, offset: 2 });
    architecture.embedding.sinusoidal =
        (!has_odd_heads).then(|| SinusoidalEmbedding { frequencies: vec![0.1; hidden_size / 2], offset: 1 });
    architecture.embedding.norm = Some(builder.create_weighted_norm(NormKind::Layer, hidden_size));
    builder.add_bias(&mut architecture.head.projection);
    (architecture.embedding.scale, architecture.head.scale, architecture.head.soft_cap) = (2.0, 0.7, Some(4.0));
    TestModel { architecture, tensors: builder.tensors }
}

/// One small layer before a head of `vocabulary_size`. Token `2 * n + 1` has the logit of token `2 * n`.
pub fn create_for_sampling(vocabulary_size: usize) -> TestModel {
    let mut builder = ModelBuilder::new(16, None);
    let attention = builder.create_attention(1, 1, 16);
    let layers = vec![builder.create_dense_layer(attention, 16)];
    let mut model = builder.finish(layers, vocabulary_size);
    model.architecture.head.projection.weight.rows = Some((0..vocabulary_size).map(|id| id / 2..id / 2 + 1).collect());
    model.architecture.head.scale = 3.0;
    model
}
