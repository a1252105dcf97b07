//! Builds a layer's linear attention from a recipe.

use metainfer_compute::LinearAttention;

use super::format::{self, FusedPart};
use super::modules::{InputProjection, ProjectionLayout, WeightBinder};
use super::{RecipeError, Result};

pub(super) fn build_linear_attention(
    binder: &mut WeightBinder,
    spec: &format::LinearAttention,
) -> Result<LinearAttention> {
    let scope = binder.scope;
    let (key_heads, value_heads) = (scope.eval_required(&spec.key_heads)?, scope.eval_required(&spec.value_heads)?);
    let (key_dim, value_dim) = (scope.eval_required(&spec.key_dim)?, scope.eval_required(&spec.value_dim)?);
    let conv_kernel_size = scope.eval_required(&spec.conv_kernel_size)?;
    if !value_heads.is_multiple_of(key_heads) {
        let reason = format!("{value_heads} value heads of linear attention cannot share {key_heads} key heads");
        return Err(RecipeError::Config(reason));
    }

    let layout = ProjectionLayout { bias: &spec.bias, transposed: &spec.transposed };
    let (key_size, value_size) = (key_heads.saturating_mul(key_dim), value_heads.saturating_mul(value_dim));
    let inputs = [
        InputProjection { part: FusedPart::Query, unfused: &spec.query, output_size: key_size },
        InputProjection { part: FusedPart::Key, unfused: &spec.key, output_size: key_size },
        InputProjection { part: FusedPart::Value, unfused: &spec.value, output_size: value_size },
        InputProjection { part: FusedPart::Gate, unfused: &spec.gate, output_size: value_size },
    ];
    let [Some(query), Some(key), Some(value), Some(gate)] = binder.bind_inputs(inputs, &spec.fused, layout)? else {
        let reason = "linear attention needs a query, a key, a value and a gate, alone or fused";
        return Err(RecipeError::Invalid(reason.into()));
    };
    let fused_beta_dt = [
        InputProjection { part: FusedPart::Beta, unfused: &spec.beta, output_size: value_heads },
        InputProjection { part: FusedPart::Dt, unfused: &spec.dt, output_size: value_heads },
    ];
    let [Some(beta), Some(dt)] = binder.bind_inputs(fused_beta_dt, &spec.fused_beta_dt, layout)? else {
        let reason = "linear attention needs `strength` and `step` projections, separate or fused in `steering`";
        return Err(RecipeError::Invalid(reason.into()));
    };
    let conv_shape = [key_size.saturating_mul(2).saturating_add(value_size), 1, conv_kernel_size];
    let norm = binder.bind_norm(&spec.norm, &[value_dim], &[&[value_size]])?;
    Ok(LinearAttention {
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        conv_kernel_size,
        query,
        key,
        value,
        convolution: binder.bind_tensor(&scope.eval_required(&spec.convolution)?, "weight", &conv_shape)?,
        beta,
        dt,
        dt_bias: binder.bind_parameter(&scope.eval_required(&spec.dt_bias)?, &[value_heads])?,
        log_decay: binder.bind_parameter(&scope.eval_required(&spec.log_decay)?, &[value_heads])?,
        norm: norm.ok_or_else(|| RecipeError::Invalid("linear attention needs a `norm`".into()))?,
        gate,
        gate_activation: scope.eval_required(&spec.gate_activation)?,
        output: binder.bind_output(&spec.output, layout, value_size)?,
    })
}
