//! The blocks of a layer: full or linear attention, and an MLP or a mixture of experts (MoE).

use super::layer::{Linear, Step, apply_norm};
use super::routing::Router;
use crate::Activation;
use crate::backend::{
    AttentionParams, DeltaWeights, MoeWeights, NormWeights, Operators, Rows, WeightLoader, create_tensor,
};

/// The attention block. Its output projection belongs to the layer, since the last layer applies that only to the rows
/// that need logits.
pub(crate) enum TokenMixer<K: WeightLoader> {
    Full(SelfAttention<K>),
    Linear(DeltaRule<K>),
}

impl<K: Operators> TokenMixer<K> {
    /// # Shapes
    /// `[rows, hidden]` to `[rows, value heads * their width]`.
    pub fn forward(&mut self, step: &Step<'_, K>, input: Rows) -> Rows {
        match self {
            Self::Full(block) => block.forward(step, input),
            Self::Linear(block) => block.forward(step, input),
        }
    }
}

pub(crate) struct SelfAttention<K: WeightLoader> {
    pub query_key_value: Linear<K>,
    pub query_norm: Option<NormWeights>,
    pub key_norm: Option<NormWeights>,
    pub norms_follow_rotation: bool,
    pub clip: Option<f32>,
    /// An index into `Step::rotary_tables`.
    pub rotary: Option<usize>,
    pub params: AttentionParams,
    pub cache: K::Cache,
    pub gate: Option<Linear<K>>,
    pub inner_norm: Option<NormWeights>,
}

impl<K: Operators> SelfAttention<K> {
    fn forward(&mut self, step: &Step<'_, K>, input: Rows) -> Rows {
        let kernels = step.kernels;
        let mut fused = self.query_key_value.forward(step, input.clone());
        let apply_norms = |fused| apply_norm(kernels, apply_norm(kernels, fused, &self.query_norm), &self.key_norm);
        if !self.norms_follow_rotation {
            fused = apply_norms(fused);
        }
        if let Some(limit) = self.clip {
            fused = clamp(kernels, fused, limit);
        }
        if let Some(rotary) = self.rotary {
            fused = kernels.apply_rotary(fused, self.params.heads, &step.rotary_tables[rotary]);
        }
        if self.norms_follow_rotation {
            fused = apply_norms(fused);
        }
        let attended = kernels.paged_attention(fused, &self.params, &mut self.cache, step.batch);
        apply_norm(kernels, apply_sigmoid_gate(step, attended, &self.gate, input), &self.inner_norm)
    }
}

/// Clamps as `x - relu(x - limit) + relu(-x - limit)`, which needs no dedicated kernel.
fn clamp<K: Operators>(kernels: &K, values: Rows, limit: f32) -> Rows {
    let [rows, width] = values.dims();
    let lower_bound = create_tensor(vec![-limit; rows * width], [rows, width]);
    let excess =
        |sign| kernels.activate(kernels.add(lower_bound.clone(), values.clone(), sign), Activation::Relu, false);
    kernels.add(kernels.add(values.clone(), excess(1.0), -1.0), excess(-1.0), 1.0)
}

fn apply_sigmoid_gate<K: Operators>(step: &Step<'_, K>, values: Rows, gate: &Option<Linear<K>>, input: Rows) -> Rows {
    match gate {
        Some(gate) => step.kernels.apply_gate(values, gate.forward(step, input), Activation::Sigmoid),
        None => values,
    }
}

pub(crate) struct DeltaRule<K: WeightLoader> {
    pub query_key_value: Linear<K>,
    /// Separate from `query_key_value`, since it is not quantized.
    pub fused_beta_dt: Linear<K>,
    pub weights: DeltaWeights,
    pub state: K::State,
    pub norm: NormWeights,
    pub gate: Linear<K>,
    pub gate_activation: Activation,
}

impl<K: Operators> DeltaRule<K> {
    fn forward(&mut self, step: &Step<'_, K>, input: Rows) -> Rows {
        let kernels = step.kernels;
        let [left, right] = [&self.query_key_value, &self.fused_beta_dt].map(|part| part.forward(step, input.clone()));
        let output =
            kernels.apply_delta_rule(kernels.concat_columns(left, right), &self.weights, &mut self.state, step.batch);
        kernels.apply_gate(kernels.normalize(output, &self.norm), self.gate.forward(step, input), self.gate_activation)
    }
}

/// The feed-forward block.
pub(crate) enum FeedForwardLayer<K: WeightLoader> {
    Dense(Mlp<K>),
    MixtureOfExperts(Box<MoeBlock<K>>),
}

impl<K: Operators> FeedForwardLayer<K> {
    /// # Shapes
    /// `[rows, hidden]` to `[rows, hidden]`.
    pub fn forward(&self, step: &Step<'_, K>, input: Rows) -> Rows {
        match self {
            Self::Dense(block) => block.forward(step, input),
            Self::MixtureOfExperts(block) => block.forward(step, input),
        }
    }
}

pub(crate) struct Mlp<K: WeightLoader> {
    /// The gate's rows, if there is one, then the up projection's.
    pub gate_up: Linear<K>,
    pub gated: bool,
    pub activation: Activation,
    pub inner_norm: Option<NormWeights>,
    pub down: Linear<K>,
}

impl<K: Operators> Mlp<K> {
    fn forward(&self, step: &Step<'_, K>, input: Rows) -> Rows {
        let inner = step.kernels.activate(self.gate_up.forward(step, input), self.activation, self.gated);
        self.down.forward(step, apply_norm(step.kernels, inner, &self.inner_norm))
    }
}

pub(crate) struct MoeBlock<K: WeightLoader> {
    pub router: Linear<K>,
    pub routing: Option<Router>,
    pub weights: MoeWeights<K>,
    pub shared: Option<Mlp<K>>,
    pub shared_gate: Option<Linear<K>>,
}

impl<K: Operators> MoeBlock<K> {
    fn forward(&self, step: &Step<'_, K>, input: Rows) -> Rows {
        let logits = self.router.forward(step, input.clone());
        let output = match &self.routing {
            Some(router) => router.forward(step.kernels, input.clone(), logits, &self.weights),
            None => step.kernels.apply_moe(input.clone(), logits, &self.weights),
        };
        let Some(shared) = &self.shared else { return output };
        let shared = apply_sigmoid_gate(step, shared.forward(step, input.clone()), &self.shared_gate, input);
        step.kernels.add(output, shared, 1.0)
    }
}
