//! Pure sequential test on paired timings. A candidate that passes screening must repeat its gain on independent
//! confirmation runs.

use serde::{Deserialize, Serialize};

use super::{Goal, Kpi};

/// As ratios to the baseline.
const MIN_GAIN: f64 = 1.02;
const LARGE_GAIN: f64 = 1.1;
const MAX_LOSS: f64 = 1.1;
const REGRESSION_RATIO: f64 = 0.9;
const MAX_REGRESSION_PAIRS: usize = 8;
/// In each of the two stages.
const MAX_PAIRS: usize = 40;
/// One-sided Student's t quantiles, by degrees of freedom from 1. The last entry also covers all higher degrees.
const T_95: [f64; 10] = [6.314, 2.920, 2.353, 2.132, 2.015, 1.943, 1.895, 1.860, 1.833, 1.812];
const T_99: [f64; 10] = [31.821, 6.965, 4.541, 3.747, 3.365, 3.143, 2.998, 2.896, 2.821, 2.764];

/// Consecutive runs of both sides on the same newly generated prompts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Pair {
    /// The baseline's run.
    pub baseline: Kpi,
    /// The candidate's run.
    pub candidate: Kpi,
}

/// How a comparison ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Conclusion {
    /// A significant gain of 2% or more, in both stages.
    #[display("a gain beyond noise, confirmed by a fresh run")]
    Shown,
    /// The screening found no such gain.
    #[display("no gain of 2% or more beyond noise")]
    NoGain,
    /// The screening found one, and the fresh run did not.
    #[display("a gain that a fresh run did not confirm")]
    NotConfirmed,
    /// Overall latency is better, but one of the three metrics is over 10% worse.
    #[display("a gain in latency that leaves another figure over 10% worse")]
    Lopsided,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextStep {
    Screen,
    Confirm,
    Conclude(Conclusion),
}

impl Pair {
    /// The log-ratio of each metric. Positive means that the candidate is better.
    fn compute_log_ratios(&self) -> [f64; 3] {
        let (old, new) = (self.baseline, self.candidate);
        [new.throughput_tok_s / old.throughput_tok_s, old.ttft_ms / new.ttft_ms, old.tpot_ms / new.tpot_ms].map(f64::ln)
    }

    fn compute_log_ratio(&self, goal: Goal) -> f64 {
        let [throughput, ttft, tpot] = self.compute_log_ratios();
        match goal {
            Goal::Throughput => throughput,
            Goal::Latency => ttft.midpoint(tpot),
        }
    }
}

/// A 20% trimmed mean with Yuen's standard error. Trimming limits outliers from CPU contention.
struct TrimmedMean {
    mean: f64,
    error: f64,
    sample_count: usize,
}

impl TrimmedMean {
    fn from_samples(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.collect();
        values.sort_by(f64::total_cmp);
        let trim_count = values.len() / 5;
        let middle = &values[trim_count..values.len() - trim_count];
        let sample_count = middle.len();
        let winsorized = values.iter().map(|value| value.max(middle[0]).min(middle[sample_count - 1]));
        let center = winsorized.clone().sum::<f64>() / values.len() as f64;
        let squares: f64 = winsorized.map(|value| (value - center).powi(2)).sum();
        let error = (squares / (sample_count * sample_count.saturating_sub(1)) as f64).sqrt();
        Self { mean: middle.iter().sum::<f64>() / sample_count as f64, error, sample_count }
    }

    fn compute_margin(&self, quantiles: &[f64]) -> f64 {
        self.error * quantiles[(self.sample_count - 2).min(quantiles.len() - 1)]
    }
}

/// 0.05 is 5% better.
pub(super) fn estimate_gain(goal: Goal, pairs: &[Pair]) -> f64 {
    TrimmedMean::from_samples(pairs.iter().map(|pair| pair.compute_log_ratio(goal))).mean.exp_m1()
}

/// Whether one stage shows a gain, or `None` if it needs another pair.
fn evaluate_stage(goal: Goal, pairs: &[Pair], quantiles: &[f64]) -> Option<bool> {
    let (log_ratios, count, min_gain) =
        (pairs.iter().map(|pair| pair.compute_log_ratio(goal)), pairs.len(), MIN_GAIN.ln());
    if count < 3 {
        return (count == 2 && log_ratios.clone().all(|log_ratio| log_ratio < -MAX_LOSS.ln())).then_some(false);
    }
    let estimate = TrimmedMean::from_samples(log_ratios);
    if estimate.mean >= min_gain && estimate.mean > estimate.compute_margin(quantiles) {
        return Some(true);
    }
    // A low mean alone is not enough: on a noisy machine the first samples of a real gain are often low.
    let is_futile = estimate.mean + estimate.compute_margin(&T_95) < min_gain
        || (estimate.mean < min_gain && estimate.mean + estimate.compute_margin(&T_99) < LARGE_GAIN.ln());
    (is_futile || count >= MAX_PAIRS).then_some(false)
}

/// Whether fresh pairs confirm a loss of over 10%, or `None` if that needs another pair.
pub(super) fn check_regression(goal: Goal, pairs: &[Pair]) -> Option<bool> {
    if pairs.len() < 3 {
        return None;
    }
    let estimate = TrimmedMean::from_samples(pairs.iter().map(|pair| pair.compute_log_ratio(goal)));
    let is_large = estimate.mean < REGRESSION_RATIO.ln();
    let is_confirmed = is_large && estimate.mean + estimate.compute_margin(&T_99) < 0.0;
    (is_confirmed || !is_large || pairs.len() >= MAX_REGRESSION_PAIRS).then_some(is_confirmed)
}

pub(super) fn decide_next_step(goal: Goal, screening: &[Pair], confirmation: &[Pair]) -> NextStep {
    let has_regressed = |metric: usize| {
        let log_ratios = screening.iter().chain(confirmation).map(|pair| pair.compute_log_ratios()[metric]);
        TrimmedMean::from_samples(log_ratios).mean < -MAX_LOSS.ln()
    };
    NextStep::Conclude(match (evaluate_stage(goal, screening, &T_95), evaluate_stage(goal, confirmation, &T_99)) {
        (None, _) => return NextStep::Screen,
        (Some(false), _) => Conclusion::NoGain,
        (Some(true), None) => return NextStep::Confirm,
        (Some(true), Some(false)) => Conclusion::NotConfirmed,
        (Some(true), Some(true)) if goal == Goal::Latency && (0..3).any(has_regressed) => Conclusion::Lopsided,
        (Some(true), Some(true)) => Conclusion::Shown,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const BASELINE: Kpi = Kpi { throughput_tok_s: 100.0, ttft_ms: 100.0, tpot_ms: 10.0 };

    fn pair(throughput_tok_s: f64, ttft_ms: f64, tpot_ms: f64) -> Pair {
        Pair { baseline: BASELINE, candidate: Kpi { throughput_tok_s, ttft_ms, tpot_ms } }
    }

    /// The conclusion and the number of pairs used. `None` if a stage ran out of pairs first.
    fn replay(
        goal: Goal,
        mut first: impl Iterator<Item = Pair>,
        mut second: impl Iterator<Item = Pair>,
    ) -> Option<(Conclusion, usize)> {
        let (mut screening, mut confirmation) = (Vec::new(), Vec::new());
        loop {
            match decide_next_step(goal, &screening, &confirmation) {
                NextStep::Screen => screening.push(first.next()?),
                NextStep::Confirm => confirmation.push(second.next()?),
                NextStep::Conclude(conclusion) => return Some((conclusion, screening.len() + confirmation.len())),
            }
        }
    }

    fn replay_throughputs(first: &[f64], second: &[f64]) -> (Conclusion, usize) {
        let pairs = |rates: &[f64]| rates.iter().map(|&rate| pair(rate, 100.0, 10.0)).collect::<Vec<_>>().into_iter();
        replay(Goal::Throughput, pairs(first).cycle(), pairs(second).cycle()).unwrap()
    }

    #[test]
    fn gain_requires_two_percent_and_confirmation() {
        assert_eq!(replay_throughputs(&[102.1, 102.2], &[102.1, 102.2]), (Conclusion::Shown, 6));
        assert_eq!(replay_throughputs(&[101.8, 101.9], &[]), (Conclusion::NoGain, 3));
        assert_eq!(replay_throughputs(&[130.0, 131.0], &[100.0, 101.0]).0, Conclusion::NotConfirmed);
    }

    #[test]
    fn clear_loss_stops_after_two_pairs_and_noisy_gain_is_rejected() {
        assert_eq!(replay_throughputs(&[70.0, 85.0], &[]), (Conclusion::NoGain, 2));
        assert_eq!(replay_throughputs(&[150.0, 75.0], &[]), (Conclusion::NoGain, MAX_PAIRS));
    }

    #[test]
    fn regression_must_be_large_and_significant() {
        let check_throughputs = |rates: &[f64]| {
            let pairs: Vec<_> = rates.iter().cycle().take(20).map(|&rate| pair(rate, 100.0, 10.0)).collect();
            (0..=pairs.len()).find_map(|count| check_regression(Goal::Throughput, &pairs[..count]))
        };
        assert_eq!(check_throughputs(&[70.0, 72.0, 71.0]), Some(true));
        for rates in [&[99.0, 101.0][..], &[95.0, 95.1], &[45.0, 130.0]] {
            assert_eq!(check_throughputs(rates), Some(false), "{rates:?}");
        }
    }

    #[test]
    fn single_outlier_does_not_change_conclusion() {
        assert_eq!(replay_throughputs(&[300.0, 100.0, 100.5, 99.5, 100.0], &[]).0, Conclusion::NoGain);
        let with_outlier = [110.0, 30.0, 111.0, 109.0, 110.0];
        assert_eq!(replay_throughputs(&with_outlier, &with_outlier).0, Conclusion::Shown);
    }

    /// Of SmolLM2 against itself, and against itself slowed by a tenth. `benches/tuning.py` records them.
    #[test]
    fn error_rates_are_low_on_recorded_timings() {
        type RecordedComparison = (String, Vec<[f64; 6]>, Vec<[f64; 6]>);
        let recorded = include_str!("../../../../../../tests/fixtures/timings.jsonl").lines();
        let trials: Vec<RecordedComparison> = recorded.map(|line| serde_json::from_str(line).unwrap()).collect();
        let to_pair = |values: &[f64; 6]| {
            let [baseline, candidate] =
                [0, 3].map(|start| Kpi::new(values[start], values[start + 1], values[start + 2]));
            Pair { baseline, candidate }
        };
        let count_gains = |part: &str| {
            let conclusions = trials.iter().filter(|trial| trial.0 == part).map(|(_, first, second)| {
                let ended = replay(Goal::Throughput, first.iter().map(to_pair), second.iter().map(to_pair));
                ended.expect("the rule now needs more pairs than were recorded; record them again").0
            });
            (conclusions.clone().filter(|&conclusion| conclusion == Conclusion::Shown).count(), conclusions.count())
        };
        let ((false_positives, same), (true_positives, better)) = (count_gains("same"), count_gains("gain"));
        assert!(same >= 100 && false_positives * 50 <= same, "{false_positives} of {same}");
        assert!(better >= 10 && true_positives * 10 >= better * 9, "{true_positives} of {better}");
    }

    #[test]
    fn latency_gain_is_rejected_if_another_metric_regresses() {
        let conclusion = |pair| replay(Goal::Latency, std::iter::repeat(pair), std::iter::repeat(pair)).unwrap().0;
        assert_eq!(conclusion(pair(98.0, 70.0, 10.5)), Conclusion::Shown);
        // The second is a server that buffers its output and sends it all at once.
        for regressed in [pair(100.0, 50.0, 12.0), pair(100.0, 400.0, 0.01), pair(80.0, 90.0, 9.0)] {
            assert_eq!(conclusion(regressed), Conclusion::Lopsided);
        }
        assert_eq!(conclusion(pair(150.0, 100.0, 10.0)), Conclusion::NoGain);
    }
}
