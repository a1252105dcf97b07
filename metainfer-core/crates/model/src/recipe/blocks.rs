//! Builds an [`Architecture`] from one recipe, block by block.
//! Each size is checked against a tensor before any allocation of that size, so a bad config cannot exhaust memory.

use std::collections::BTreeMap;

use metainfer_compute::{
    Architecture, Attention, AttentionBlock, Branch, Embedding, FeedForward, FeedForwardBlock, Layer, LearnedPositions,
    LmHead, Projection, QkNorm,
};

use super::experts::build_mixture;
use super::format::{self, FusedPart};
use super::linear::build_linear_attention;
use super::modules::{InputProjection, ProjectionLayout, WeightBinder};
use super::scope::Scope;
use super::tensors::TensorUsage;
use super::{Config, Recipe, RecipeError, ResolvedRecipe, Result, positions};

const MAX_LAYERS: usize = 4096;

pub(super) fn resolve(
    recipe: &Recipe,
    config: &Config,
    shapes: &BTreeMap<String, Vec<usize>>,
) -> Result<ResolvedRecipe> {
    let scope = Scope { recipe, config, layer: None };
    let vocabulary = scope.eval_required(&recipe.sizes.vocabulary)?;
    let hidden = scope.eval_required(&recipe.sizes.hidden)?;
    let configured_max_positions = scope.eval_optional(&recipe.sizes.positions)?;
    let layer_count = scope.eval_required(&recipe.sizes.layers)?;
    if layer_count > MAX_LAYERS {
        return Err(RecipeError::Config(format!("it specifies {layer_count} layers, and the limit is {MAX_LAYERS}")));
    }

    let mut binder = WeightBinder { scope, usage: TensorUsage::new(recipe, shapes), prefix: String::new(), hidden };
    let (embedding, head) = build_embedding_and_head(&mut binder, vocabulary, configured_max_positions)?;
    let final_norm = binder.bind_hidden_norm(&recipe.head.norm)?;

    let (mut layers, mut context_limits) = (Vec::new(), Vec::new());
    for index in 0..layer_count {
        let scope = Scope { layer: Some(index), ..scope };
        (binder.scope, binder.prefix) = (scope, scope.eval_required(&recipe.layers.prefix)?);
        let binder = &mut binder;
        let attention = match &recipe.linear_attention {
            Some(spec) if scope.eval_condition(&spec.when.rule)? => {
                AttentionBlock::Linear(build_linear_attention(binder, spec)?.into())
            }
            _ => {
                let (attention, context_limit) = build_attention(binder, &recipe.attention, configured_max_positions)?;
                context_limits.extend(context_limit);
                AttentionBlock::Full(attention.into())
            }
        };
        let feed_forward = match (&recipe.experts, &recipe.feed_forward) {
            (Some(spec), _) if scope.eval_condition(&spec.when.rule)? => {
                FeedForwardBlock::MixtureOfExperts(build_mixture(binder, spec)?.into())
            }
            (_, Some(spec)) => FeedForwardBlock::Dense(build_feed_forward(binder, spec)?.into()),
            (_, None) => {
                return Err(RecipeError::Invalid(format!("layer {index} has no experts and no `feed_forward`")));
            }
        };
        layers.push(Layer {
            attention: build_branch(binder, &recipe.layers.attention, attention)?,
            feed_forward: build_branch(binder, &recipe.layers.feed_forward, feed_forward)?,
            parallel: scope.eval_flag(&recipe.layers.parallel)?,
        });
    }
    binder.usage.check_all_used()?;
    let context_limit = context_limits.into_iter().min().or(configured_max_positions);
    Ok(ResolvedRecipe {
        recipe: recipe.name.clone(),
        architecture: Architecture { hidden_size: hidden, embedding, layers, final_norm, head },
        max_positions: context_limit.into_iter().chain(scope.eval_optional(&recipe.sizes.max_sequence_length)?).min(),
    })
}

fn build_embedding_and_head(
    binder: &mut WeightBinder,
    vocabulary: usize,
    positions: Option<usize>,
) -> Result<(Embedding, LmHead)> {
    let scope = binder.scope;
    let (embedding, head) = (&scope.recipe.embedding, &scope.recipe.head);
    let (tokens, output) = (scope.eval_required(&embedding.tokens)?, scope.eval_required(&head.output)?);
    // As in transformers, tying only supplies a missing table. If both were saved, they may differ.
    let is_tied = scope.eval_flag(&head.tied)?;
    let (input_table, output_table) = match (binder.get_weight_shape(&tokens), binder.get_weight_shape(&output)) {
        (_, None) if is_tied => (&tokens, &tokens),
        (None, Some(_)) if is_tied => (&output, &output),
        _ => (&tokens, &output),
    };
    let shape = [vocabulary, binder.hidden];
    let embedding = Embedding {
        tokens: binder.bind_tensor(input_table, "weight", &shape)?,
        scale: scope.eval_optional(&embedding.scale)?.unwrap_or(1.0) as f32,
        positions: build_learned_positions(binder, embedding, positions)?,
        sinusoidal: positions::build_sinusoidal_embedding(scope, embedding, binder.hidden)?,
        norm: binder.bind_hidden_norm(&embedding.norm)?,
    };
    let has_bias = scope.eval_flag(&head.bias)?;
    let head = LmHead {
        projection: Projection {
            weight: binder.bind_tensor(output_table, "weight", &shape)?,
            bias: has_bias.then(|| binder.bind_tensor(&output, "bias", &[vocabulary])).transpose()?,
        },
        scale: scope.eval_optional(&head.scale)?.unwrap_or(1.0) as f32,
        soft_cap: scope.eval_optional(&head.soft_cap)?.map(|cap| cap.0 as f32),
    };
    Ok((embedding, head))
}

fn build_learned_positions(
    binder: &mut WeightBinder,
    spec: &format::Embedding,
    positions: Option<usize>,
) -> Result<Option<LearnedPositions>> {
    let Some(name) = binder.scope.eval_optional(&spec.positions)? else { return Ok(None) };
    let positions = positions.ok_or_else(|| RecipeError::Invalid("learned positions need `sizes.positions`".into()))?;
    let offset = binder.scope.eval_optional(&spec.position_offset)?.map_or(0, |offset| offset.0);
    let table = binder.bind_tensor(&name, "weight", &[positions.saturating_add(offset), binder.hidden])?;
    Ok(Some(LearnedPositions { table, offset }))
}

fn build_branch<Block>(binder: &mut WeightBinder, spec: &format::Branch, block: Block) -> Result<Branch<Block>> {
    Ok(Branch {
        input_norm: binder.bind_hidden_norm(&spec.input_norm)?,
        block,
        output_norm: binder.bind_hidden_norm(&spec.output_norm)?,
        residual_scale: binder.scope.eval_optional(&spec.residual_scale)?.unwrap_or(1.0) as f32,
        post_norm: binder.bind_hidden_norm(&spec.sum_norm)?,
    })
}

/// Also returns the context limit of the layer's rotary embedding.
fn build_attention(
    binder: &mut WeightBinder,
    spec: &format::Attention,
    configured_max_positions: Option<usize>,
) -> Result<(Attention, Option<usize>)> {
    let (scope, hidden) = (binder.scope, binder.hidden);
    let heads = scope.eval_required(&spec.heads)?;
    let kv_heads = scope.eval_optional(&spec.kv_heads)?.unwrap_or(heads);
    let head_dim = scope.eval_optional(&spec.head_dim)?.unwrap_or(hidden / heads);
    if !heads.is_multiple_of(kv_heads) {
        let reason = format!("{heads} attention heads cannot share {kv_heads} key and value heads");
        return Err(RecipeError::Config(reason));
    }
    if head_dim == 0 {
        return Err(RecipeError::Config(format!("{heads} attention heads do not fit a hidden size of {hidden}")));
    }

    let layout = ProjectionLayout { bias: &spec.bias, transposed: &spec.transposed };
    let (width, kv_width) = (heads.saturating_mul(head_dim), kv_heads.saturating_mul(head_dim));
    let inputs = [
        InputProjection { part: FusedPart::Query, unfused: &spec.query, output_size: width },
        InputProjection { part: FusedPart::Key, unfused: &spec.key, output_size: kv_width },
        InputProjection { part: FusedPart::Value, unfused: &spec.value, output_size: kv_width },
        InputProjection { part: FusedPart::Gate, unfused: &spec.gate, output_size: width },
    ];
    let [Some(query), Some(key), Some(value), gate] = binder.bind_inputs(inputs, &spec.fused, layout)? else {
        return Err(RecipeError::Invalid("attention needs a query, a key and a value, alone or fused".into()));
    };
    let (rotary, context_limit) = positions::build_rotary(scope, spec, head_dim, configured_max_positions)?.unzip();
    let attention = Attention {
        heads,
        kv_heads,
        head_dim,
        query,
        key,
        value,
        gate,
        inner_norm: binder.bind_optional_norm(&spec.inner_norm, width)?,
        output: binder.bind_output(&spec.output, layout, width)?,
        qk_norm: build_qk_norm(binder, spec, heads, kv_heads, head_dim)?,
        clip: scope.eval_optional(&spec.clip)?.map(|limit| limit.0 as f32),
        rotary,
        scale: scope.eval_optional(&spec.scale)?.unwrap_or((head_dim as f64).sqrt().recip()) as f32,
        soft_cap: scope.eval_optional(&spec.soft_cap)?.map(|cap| cap.0 as f32),
        sliding_window: scope.eval_optional(&spec.window)?,
        alibi_slopes: scope.eval_optional(&spec.alibi)?.map(|scale| positions::compute_alibi_slopes(heads, scale.0)),
    };
    Ok((attention, context_limit.flatten()))
}

fn build_qk_norm(
    binder: &mut WeightBinder,
    spec: &format::Attention,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
) -> Result<Option<QkNorm>> {
    let Some(spec) = &spec.qk_norm else { return Ok(None) };
    let per_head = binder.scope.eval_required(&spec.per_head)?;
    let after_rotation = binder.scope.eval_flag(&spec.after_rotation)?;
    let mut norm = |spec, heads: usize| {
        if per_head {
            binder.bind_norm(spec, &[head_dim], &[&[heads * head_dim], &[heads, head_dim]])
        } else {
            binder.bind_norm(spec, &[heads * head_dim], &[])
        }
    };
    match (norm(&spec.query, heads)?, norm(&spec.key, kv_heads)?) {
        (Some(query), Some(key)) => Ok(Some(QkNorm { query, key, per_head, after_rotation })),
        (None, None) => Ok(None),
        _ => Err(RecipeError::Invalid("`qk_norm` gives a norm to only one of query and key".into())),
    }
}

pub(super) fn build_feed_forward(binder: &mut WeightBinder, spec: &format::FeedForward) -> Result<FeedForward> {
    let intermediate_size = binder.scope.eval_required(&spec.inner)?;
    let layout = ProjectionLayout { bias: &spec.bias, transposed: &spec.transposed };
    let inputs = [
        InputProjection { part: FusedPart::Gate, unfused: &spec.gate, output_size: intermediate_size },
        InputProjection { part: FusedPart::Up, unfused: &spec.up, output_size: intermediate_size },
    ];
    let [gate, Some(up)] = binder.bind_inputs(inputs, &spec.fused, layout)? else {
        return Err(RecipeError::Invalid("the feed-forward block needs `up`, alone or fused".into()));
    };
    let down = binder.bind_output(&spec.down, layout, intermediate_size)?;
    let inner_norm = binder.bind_optional_norm(&spec.inner_norm, intermediate_size)?;
    Ok(FeedForward { gate, up, inner_norm, down, activation: binder.scope.eval_required(&spec.activation)? })
}
