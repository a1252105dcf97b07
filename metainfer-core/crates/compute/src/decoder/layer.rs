//! One layer: attention and feed-forward around the residual stream.

use std::cell::RefCell;
use std::sync::Arc;

use super::blocks::{FeedForwardLayer, TokenMixer};
use crate::backend::{NormWeights, Operators, RotaryTables, Rows, WeightLoader};
use crate::batch::Batch;

/// The inputs that all layers share during one step.
pub(crate) struct Step<'a, K: Operators> {
    pub kernels: &'a K,
    pub batch: &'a Batch<'a>,
    pub rotary_tables: Vec<RotaryTables>,
    /// Collects activations, when the step is traced.
    pub trace: Option<RefCell<Vec<TracedActivation>>>,
}

/// An activation, with the id of the matrix that it is the input of, if any.
pub(crate) type TracedActivation = (Option<u32>, Vec<f32>);

impl<K: Operators> Step<'_, K> {
    pub fn take_trace(&self) -> Vec<TracedActivation> {
        self.trace.as_ref().map(RefCell::take).unwrap_or_default()
    }

    pub fn record_activation(&self, matrix_id: Option<u32>, rows: &Rows) {
        if let Some(trace) = &self.trace {
            let mut values = Vec::new();
            self.kernels.read_rows(rows.clone(), &mut |row| values.extend_from_slice(row));
            trace.borrow_mut().push((matrix_id, values));
        }
    }
}

pub(crate) struct Linear<K: WeightLoader> {
    pub matrix: Arc<K::Matrix>,
    pub id: u32,
    pub bias: Option<Vec<f32>>,
}

impl<K: Operators> Linear<K> {
    pub fn forward(&self, step: &Step<'_, K>, input: Rows) -> Rows {
        step.record_activation(Some(self.id), &input);
        step.kernels.linear(input, &self.matrix, self.bias.as_deref())
    }
}

pub(super) fn apply_norm<K: Operators>(kernels: &K, rows: Rows, norm: &Option<NormWeights>) -> Rows {
    match norm {
        Some(norm) => kernels.normalize(rows, norm),
        None => rows,
    }
}

/// The norms and the scale around a block.
pub(crate) struct Residual {
    pub input_norm: Option<NormWeights>,
    pub output_norm: Option<NormWeights>,
    pub scale: f32,
    pub post_norm: Option<NormWeights>,
}

impl Residual {
    fn add<K: Operators>(&self, kernels: &K, stream: Rows, output: Rows) -> Rows {
        let sum = kernels.add(stream, apply_norm(kernels, output, &self.output_norm), self.scale);
        apply_norm(kernels, sum, &self.post_norm)
    }
}

pub(crate) struct DecoderLayer<K: WeightLoader> {
    pub mixer: TokenMixer<K>,
    /// Projects the output of `mixer` to the hidden size.
    pub output: Linear<K>,
    pub mixer_residual: Residual,
    pub feed_forward: FeedForwardLayer<K>,
    pub feed_forward_residual: Residual,
    pub parallel: bool,
}

impl<K: Operators> DecoderLayer<K> {
    pub fn forward(&mut self, step: &Step<'_, K>, hidden: Rows) -> Rows {
        let attended = self.forward_attention(step, hidden.clone());
        self.forward_feed_forward(step, hidden, attended)
    }

    /// The attention block without its output projection: the part that needs every row of the batch.
    ///
    /// # Shapes
    /// `[rows, hidden]` to `[rows, heads * head_dim]`.
    pub fn forward_attention(&mut self, step: &Step<'_, K>, hidden: Rows) -> Rows {
        self.mixer.forward(step, apply_norm(step.kernels, hidden, &self.mixer_residual.input_norm))
    }

    /// The output projection and the feed-forward block, which process each row independently.
    ///
    /// # Shapes
    /// The layer's input `[rows, hidden]` and the output of [`Self::forward_attention`], to `[rows, hidden]`.
    pub fn forward_feed_forward(&self, step: &Step<'_, K>, hidden: Rows, attended: Rows) -> Rows {
        let (kernels, residual) = (step.kernels, &self.feed_forward_residual);
        let stream = self.mixer_residual.add(kernels, hidden.clone(), self.output.forward(step, attended));
        let input = apply_norm(kernels, if self.parallel { hidden } else { stream.clone() }, &residual.input_norm);
        residual.add(kernels, stream, self.feed_forward.forward(step, input))
    }
}
