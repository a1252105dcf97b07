//! Builds a layer's mixture of experts from a recipe, with per-expert or stacked tensors.

use metainfer_compute::{Expert, MixtureOfExperts, Routing, WeightRef};

use super::blocks::build_feed_forward;
use super::modules::{ProjectionLayout, WeightBinder};
use super::{RecipeError, Result, format};

pub(super) fn build_mixture(binder: &mut WeightBinder, spec: &format::Experts) -> Result<MixtureOfExperts> {
    let scope = binder.scope;
    let (count, active) = (scope.eval_required(&spec.count)?, scope.eval_required(&spec.active)?);
    let intermediate_size = scope.eval_required(&spec.inner)?;
    if active > count {
        return Err(RecipeError::Config(format!("a token cannot use {active} of {count} experts")));
    }
    let default_layout = ProjectionLayout { bias: &None, transposed: &None };
    let router = binder.bind_input(&spec.router, default_layout, count)?;
    let experts = match &spec.stacked {
        Some(names) if spec.gate.is_none() || binder.has_parameter(&scope.eval_required(&names.gate_up)?) => {
            bind_stacked_experts(binder, names, count, intermediate_size)?
        }
        _ => (0..count).map(|index| bind_expert(binder, spec, index, intermediate_size)).collect::<Result<_, _>>()?,
    };
    let shared = spec.shared.as_ref().map(|spec| build_feed_forward(binder, spec)).transpose()?;
    let shared_gate =
        spec.shared_gate.as_ref().map_or(Ok(None), |spec| binder.bind_optional_input(spec, default_layout, 1))?;
    if shared.is_none() && shared_gate.is_some() {
        return Err(RecipeError::Invalid("`shared_gate` needs a `shared` expert".into()));
    }
    Ok(MixtureOfExperts {
        router,
        experts,
        top_k: active,
        normalize: scope.eval_flag(&spec.normalize)?,
        routing: build_routing(binder, spec, count)?,
        activation: scope.eval_required(&spec.activation)?,
        shared,
        shared_gate,
    })
}

/// `None` for default softmax routing, which the kernels implement.
fn build_routing(binder: &mut WeightBinder, spec: &format::Experts, count: usize) -> Result<Option<Routing>> {
    let scope = binder.scope;
    // Some checkpoints hold the bias as one row.
    let mut bias =
        |name: String| binder.bind_parameter(&name, &[count]).or_else(|_| binder.bind_parameter(&name, &[1, count]));
    let groups = scope.eval_optional(&spec.groups)?.unwrap_or(1);
    let routing = Routing {
        sigmoid: scope.eval_flag(&spec.sigmoid)?,
        bias: scope.eval_optional(&spec.choice_bias)?.map(&mut bias).transpose()?,
        group_count: groups,
        top_k_groups: scope.eval_optional(&spec.active_groups)?.unwrap_or(groups),
        scale: scope.eval_optional(&spec.scale)?.map_or(1.0, |scale| scale.0 as f32),
    };
    let is_default =
        routing == Routing { sigmoid: false, bias: None, group_count: groups, top_k_groups: groups, scale: 1.0 };
    Ok((!is_default).then_some(routing))
}

fn bind_expert(
    binder: &mut WeightBinder,
    spec: &format::Experts,
    index: usize,
    intermediate_size: usize,
) -> Result<Expert> {
    let hidden = binder.hidden;
    let mut weight = |module, shape: [usize; 2]| {
        let missing = || RecipeError::Invalid("experts need `gate`, `up` and `down`, or `stacked`".into());
        let module: String = binder.scope.eval_optional(module)?.ok_or_else(missing)?;
        binder.bind_tensor(&module.replace("{expert}", &index.to_string()), "weight", &shape)
    };
    Ok(Expert {
        gate: weight(&spec.gate, [intermediate_size, hidden])?,
        up: weight(&spec.up, [intermediate_size, hidden])?,
        down: weight(&spec.down, [hidden, intermediate_size])?,
    })
}

fn bind_stacked_experts(
    binder: &mut WeightBinder,
    names: &format::StackedExperts,
    count: usize,
    intermediate_size: usize,
) -> Result<Vec<Expert>> {
    let (scope, hidden) = (binder.scope, binder.hidden);
    let gate_up = binder
        .bind_parameter(&scope.eval_required(&names.gate_up)?, &[count, intermediate_size.saturating_mul(2), hidden])?;
    let down = binder.bind_parameter(&scope.eval_required(&names.down)?, &[count, hidden, intermediate_size])?;
    let slice_rows = |stack: &WeightRef, index: usize, rows: usize| WeightRef {
        rows: Some(std::iter::once(index * rows..(index + 1) * rows).collect()),
        ..stack.clone()
    };
    let expert = |index| Expert {
        gate: slice_rows(&gate_up, 2 * index, intermediate_size),
        up: slice_rows(&gate_up, 2 * index + 1, intermediate_size),
        down: slice_rows(&down, index, hidden),
    };
    Ok((0..count).map(expert).collect())
}
