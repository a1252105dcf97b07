//! MoE routing that [`Operators::apply_moe`] does not implement: sigmoid scores, selection bias and expert groups.
//! Experts are selected on the host, and passed to that kernel as logits whose softmax gives the routing weights.

use crate::backend::{MoeWeights, Operators, Rows, create_tensor};
use crate::{Activation, Routing};

/// The logit of an unselected expert. Finite, since a GPU need not preserve infinities.
const MASKED_LOGIT: f32 = -1e30;

pub(crate) struct Router {
    pub routing: Routing,
    /// The selection bias of each expert.
    pub bias: Vec<f32>,
    pub normalize: bool,
}

/// The indices of `scores` in descending order. A tie goes to the lower index.
fn argsort_descending(scores: &[f32]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order
}

impl Router {
    /// Requires `moe.normalize`.
    ///
    /// # Shapes
    /// `[rows, hidden]` and `[rows, experts]` to `[rows, hidden]`.
    pub fn forward<K: Operators>(&self, kernels: &K, input: Rows, logits: Rows, moe: &MoeWeights<K>) -> Rows {
        let shape = logits.dims();
        let (mut masked_logits, mut totals) = (Vec::new(), Vec::new());
        kernels.read_rows(logits, &mut |row| {
            let scores = self.compute_scores(row);
            let selected = self.select_experts(&scores, moe.top_k);
            let sum: f32 = if self.normalize { 1.0 } else { selected.iter().map(|&expert| scores[expert]).sum() };
            totals.push(sum * self.routing.scale);
            row.fill(MASKED_LOGIT);
            selected.into_iter().for_each(|expert| row[expert] = scores[expert].max(f32::MIN_POSITIVE).ln());
            masked_logits.extend_from_slice(row);
        });
        let mixed = kernels.apply_moe(input, create_tensor(masked_logits, shape), moe);
        // No total is negative, so ReLU is the identity and this only multiplies.
        kernels.apply_gate(mixed, create_tensor(totals, [shape[0], 1]), Activation::Relu)
    }

    fn compute_scores(&self, logits: &[f32]) -> Vec<f32> {
        if self.routing.sigmoid {
            return logits.iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect();
        }
        let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
        let sum: f32 = logits.iter().map(|logit| (logit - max_logit).exp()).sum();
        logits.iter().map(|logit| (logit - max_logit).exp() / sum).collect()
    }

    fn select_experts(&self, scores: &[f32], top_k: usize) -> Vec<usize> {
        let biased_scores: Vec<f32> = scores.iter().zip(&self.bias).map(|(score, bias)| score + bias).collect();
        let group_size = biased_scores.len() / self.routing.group_count;
        let sum_top_two =
            |group: &[f32]| argsort_descending(group).into_iter().take(2).map(|expert| group[expert]).sum();
        let groups = argsort_descending(&biased_scores.chunks(group_size).map(sum_top_two).collect::<Vec<f32>>());
        let selected_groups = &groups[..self.routing.top_k_groups];
        let experts = argsort_descending(&biased_scores).into_iter();
        experts.filter(|expert| selected_groups.contains(&(expert / group_size))).take(top_k).collect()
    }
}
