//! Mixture of experts (MoE). Rows are grouped by expert, so that each expert's weights are read once per step.

use super::CpuContext;
use super::simd::{Simd, with_simd};
use crate::backend::{MoeWeights, Operators};

/// The rows routed to one expert, in order, with their routing weights.
#[derive(Clone, Default)]
struct Assignment {
    rows: Vec<usize>,
    weights: Vec<f32>,
}

/// Top-k routing. A tie goes to the lower expert index.
fn route_rows(scores: &[f32], expert_count: usize, top_k: usize, normalize: bool) -> Vec<Assignment> {
    let mut assignments = vec![Assignment::default(); expert_count];
    let mut order: Vec<usize> = (0..expert_count).collect();
    for (row, scores) in scores.chunks(expert_count).enumerate() {
        let compare = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
        order.select_nth_unstable_by(top_k - 1, compare);
        // Sorted, so that the sum below does not depend on how the previous row permuted `order`.
        let selected = &mut order[..top_k];
        selected.sort_unstable_by(compare);
        let max_score = scores[selected[0]];
        let weight = |expert: usize| (scores[expert] - max_score).exp();
        let total: f32 =
            if normalize { selected.iter().copied().map(weight).sum() } else { (0..expert_count).map(weight).sum() };
        for &expert in &*selected {
            assignments[expert].rows.push(row);
            assignments[expert].weights.push(weight(expert) / total);
        }
    }
    assignments
}

/// `[rows, hidden]` and `[rows, experts]` to `[rows, hidden]`. Each row sums its experts in index order, so the result
/// is batch-invariant.
pub fn apply_moe(context: &CpuContext, input: &[f32], scores: &[f32], moe: &MoeWeights<CpuContext>, out: &mut [f32]) {
    out.fill(0.0);
    let assignments = route_rows(scores, moe.down.len(), moe.top_k, moe.normalize);
    for ((gate_up, down), Assignment { rows, weights }) in moe.gate_up.iter().zip(&*moe.down).zip(assignments) {
        if rows.is_empty() {
            continue;
        }
        let hidden = down.shape()[0];
        let gathered = context.create_by_rows([rows.len(), hidden], |index, row| {
            row.copy_from_slice(&input[rows[index] * hidden..][..hidden]);
        });
        let inner = context.activate(context.linear(gathered, gate_up, None), moe.activation, true);
        let results = super::kernels::HostValues::new(context.linear(inner, down, None));
        with_simd!(context.base_simd, |simd| simd.vectorize(
            #[inline(always)]
            || {
                for ((row, weight), result) in rows.iter().zip(&weights).zip(results.chunks(hidden)) {
                    for (sum, value) in out[row * hidden..].iter_mut().zip(result) {
                        *sum += weight * value;
                    }
                }
            },
        ));
    }
}
