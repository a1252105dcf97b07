//! Calibration statistics for int4 quantization. The input covariance of each matrix, measured on a short text, is
//! approximated as rank 8 plus a diagonal.

mod plan;

use std::collections::HashMap;

pub(crate) use plan::{QuantizationPlan, UNCALIBRATED};

/// The rank of the covariance approximation.
pub(crate) const RANK: usize = 8;
/// The number of subspace iterations.
const ITERATION_COUNT: usize = 3;

/// One value for each covariance factor.
pub(crate) type Factors = [f32; RANK];

/// The statistics of one input channel. Its second moment is the squared norm of `factors` plus `residual`.
#[derive(Clone, Copy)]
pub(crate) struct ChannelStats {
    pub factors: Factors,
    pub residual: f32,
}

/// The input channel statistics of each matrix, by matrix id.
pub(crate) type CalibrationStats = HashMap<u32, Vec<ChannelStats>>;

/// The channel statistics of `values`, which are `[token_count, inputs]`.
pub(crate) fn compute_channel_stats(values: &[f32], token_count: usize) -> Vec<ChannelStats> {
    let inputs = values.len() / token_count;
    let mut squares = vec![0.0; inputs];
    for row in values.chunks(inputs) {
        squares.iter_mut().zip(row).for_each(|(square, value)| *square += value * value);
    }
    // Each basis vector weights the tokens, and starts as the indicator of one span of the text.
    let mut basis = vec![[0.0; RANK]; token_count];
    basis.iter_mut().enumerate().for_each(|(token, weights)| weights[token * RANK / token_count] = 1.0);
    for _ in 0..ITERATION_COUNT {
        let mut factors = project_onto_basis(values, &basis);
        // Channels are normalized, or each of the few outlier channels would take a factor.
        for (factors, &square) in factors.iter_mut().zip(&squares) {
            *factors = factors.map(|factor| if square > 0.0 { factor / square } else { 0.0 });
        }
        for (row, weights) in values.chunks(inputs).zip(&mut basis) {
            *weights =
                row.iter().zip(&factors).fold([0.0; RANK], |sum, (&value, factors)| add_scaled(sum, factors, value));
        }
        orthonormalize(&mut basis);
    }
    let create_stats = |(factors, square): (Factors, f32)| ChannelStats {
        factors,
        residual: (square - dot(&factors, &factors)).max(0.0),
    };
    project_onto_basis(values, &basis).into_iter().zip(squares).map(create_stats).collect()
}

/// `valuesᵀ · basis`: `[tokens, inputs]` and `[tokens, RANK]` to `[inputs, RANK]`.
fn project_onto_basis(values: &[f32], basis: &[Factors]) -> Vec<Factors> {
    let mut sums = vec![[0.0; RANK]; values.len() / basis.len()];
    for (row, weights) in values.chunks(sums.len()).zip(basis) {
        sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum = add_scaled(*sum, weights, value));
    }
    sums
}

/// Gram-Schmidt on the columns. A column that is almost linearly dependent on earlier ones becomes zero.
fn orthonormalize(rows: &mut [Factors]) {
    let dot_columns = |rows: &[Factors], a: usize, b: usize| rows.iter().map(|row| row[a] * row[b]).sum::<f32>();
    for column in 0..RANK {
        let initial_square = dot_columns(rows, column, column);
        for previous in 0..column {
            let projection = dot_columns(rows, column, previous);
            rows.iter_mut().for_each(|row| row[column] -= projection * row[previous]);
        }
        let residual_square = dot_columns(rows, column, column);
        let scale = if residual_square > 1e-8 * initial_square { residual_square.sqrt().recip() } else { 0.0 };
        rows.iter_mut().for_each(|row| row[column] *= scale);
    }
}

#[inline(always)]
fn add_scaled(mut sum: Factors, values: &Factors, scale: f32) -> Factors {
    sum.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * scale);
    sum
}

fn dot(a: &Factors, b: &Factors) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
