//! Converts calibration statistics to the error compensation coefficients that `cpu::int4_quantizer` applies.

use super::{ChannelStats, Factors, RANK, add_scaled, dot};
use crate::storage::BLOCK_SIZE;

/// Added to each channel's residual variance, relative to the median, since a short text underestimates some channels.
const DAMPING: f32 = 0.3;

/// The error compensation coefficients of one matrix, for each group of inputs.
pub struct QuantizationPlan(pub Vec<GroupPlan>);

#[derive(Clone)]
pub struct GroupPlan {
    pub factors: [Factors; BLOCK_SIZE],
    /// The adjustment of a weight per unit of accumulated error in each factor. `initial_gain` applies to the error at
    /// the start of the group.
    pub gain: [Factors; BLOCK_SIZE],
    pub initial_gain: [Factors; BLOCK_SIZE],
    /// The cost of a squared error, after compensation by the later weights.
    pub cost: [f32; BLOCK_SIZE],
}

const ZERO_FACTORS: [Factors; BLOCK_SIZE] = [[0.0; RANK]; BLOCK_SIZE];
pub const UNCALIBRATED: GroupPlan =
    GroupPlan { factors: ZERO_FACTORS, gain: ZERO_FACTORS, initial_gain: ZERO_FACTORS, cost: [1.0; BLOCK_SIZE] };

impl QuantizationPlan {
    /// `None` if the activations are zero or not finite.
    pub fn new(stats: &[ChannelStats]) -> Option<Self> {
        let mut residuals: Vec<f32> = stats.iter().map(|channel| channel.residual).collect();
        let median = *residuals.select_nth_unstable_by(stats.len() / 2, f32::total_cmp).1;
        let total: f32 = stats.iter().map(|channel| channel.residual + dot(&channel.factors, &channel.factors)).sum();
        let unit = median.max(1e-3 * total / stats.len() as f32);
        if !unit.is_normal() || !total.is_finite() {
            return None;
        }
        // The quadratic cost of an error in the factors, if only the remaining inputs can compensate for it.
        let mut error_cost: [Factors; RANK] =
            std::array::from_fn(|row| std::array::from_fn(|column| f32::from(u8::from(row == column))));
        let mut groups = vec![GroupPlan { cost: [0.0; BLOCK_SIZE], ..UNCALIBRATED }; stats.len().div_ceil(BLOCK_SIZE)];
        for (group, stats) in groups.iter_mut().zip(stats.chunks(BLOCK_SIZE)).rev() {
            let residual = |channel: &ChannelStats| channel.residual / unit + DAMPING;
            for (input, channel) in stats.iter().enumerate().rev() {
                let factors = channel.factors.map(|factor| factor / unit.sqrt());
                let weighted = error_cost.map(|row| dot(&row, &factors));
                let cost = residual(channel) + dot(&weighted, &factors).max(0.0);
                let gain = weighted.map(|weighted| weighted / cost);
                error_cost
                    .iter_mut()
                    .zip(weighted)
                    .for_each(|(row, weighted)| *row = add_scaled(*row, &gain, -weighted));
                (group.factors[input], group.gain[input], group.cost[input]) = (factors, gain, cost);
            }
            for (input, channel) in stats.iter().enumerate() {
                group.initial_gain[input] = error_cost.map(|row| dot(&row, &group.factors[input]) / residual(channel));
            }
        }
        Some(Self(groups))
    }
}
