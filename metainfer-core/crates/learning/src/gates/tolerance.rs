//! Numerical tolerances against the reference. Neither candidates nor options can change them.

use metainfer_engine::Precision;

/// Rounding error accumulates over a full-size model's depth and width.
const MIN_FULL_SIZE_PARAMETERS: usize = 10_000_000;

/// Limits on errors in log-probabilities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tolerance {
    /// Maximum error of any log-probability, with f32 on both sides.
    Exact(f32),
    /// Reduced precision gives rare large errors, so aggregates are checked.
    ErrorBudget(ErrorBudget),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct ErrorBudget {
    pub(super) mean_error: f32,
    /// Maximum ratio, in either direction, between the two perplexities on the reference's tokens.
    pub(super) perplexity: f32,
    /// Maximum log-probability gap between the reference's top token and the chosen token.
    pub(super) tie_margin: f32,
}

impl Tolerance {
    pub(super) const TINY: Self = Self::Exact(0.0005);
    const FULL_SIZE: Self = Self::Exact(0.005);
    const HALF: Self = Self::ErrorBudget(ErrorBudget { mean_error: 0.1, perplexity: 1.1, tie_margin: 1.0 });
    const INT8: Self = Self::ErrorBudget(ErrorBudget { mean_error: 0.25, perplexity: 1.2, tie_margin: 2.0 });
    const INT4: Self = Self::ErrorBudget(ErrorBudget { mean_error: 1.2, perplexity: 3.0, tie_margin: 10.0 });

    pub(super) fn for_precision(precision: Precision, is_reference_exact: bool, parameter_count: usize) -> Self {
        match precision {
            Precision::F32 if is_reference_exact && parameter_count < MIN_FULL_SIZE_PARAMETERS => Self::TINY,
            Precision::F32 if is_reference_exact => Self::FULL_SIZE,
            Precision::F32 | Precision::Auto | Precision::Bf16 | Precision::F16 => Self::HALF,
            Precision::Int8 => Self::INT8,
            Precision::Int4 => Self::INT4,
        }
    }

    pub(super) fn is_exact(self) -> bool {
        matches!(self, Self::Exact(_))
    }

    /// The log-probability gap within which two tokens may swap rank.
    pub(super) fn get_tie_margin(self) -> f32 {
        match self {
            Self::Exact(limit) => 2.0 * limit,
            Self::ErrorBudget(budget) => budget.tie_margin,
        }
    }
}
