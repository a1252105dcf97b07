//! What is measured, and what counts as better.

use std::str::FromStr;

use metainfer_engine::ParseOptionError;
use serde::{Deserialize, Serialize};

/// How fast a server processed a workload, by the harness's own clock and count.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, derive_more::Display)]
#[display("{throughput_tok_s:.1} tokens/s, first after {ttft_ms:.1} ms, then every {tpot_ms:.2} ms")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Kpi {
    /// Tokens generated, over the time from the first request to the end of the last completion.
    pub throughput_tok_s: f64,
    /// The mean time from sending a request to its first text.
    pub ttft_ms: f64,
    /// The mean time for each token after the first.
    pub tpot_ms: f64,
}

impl Kpi {
    /// Figures from a host's own clock.
    pub fn new(throughput_tok_s: f64, ttft_ms: f64, tpot_ms: f64) -> Self {
        Self { throughput_tok_s, ttft_ms, tpot_ms }
    }

    /// The median of each figure. `runs` is not empty.
    #[doc(hidden)]
    pub fn median(runs: impl Iterator<Item = Self> + Clone) -> Self {
        let median = |figure: fn(Self) -> f64| {
            let mut values: Vec<f64> = runs.clone().map(figure).collect();
            values.sort_by(f64::total_cmp);
            values[(values.len() - 1) / 2].midpoint(values[values.len() / 2])
        };
        Self::new(median(|kpi| kpi.throughput_tok_s), median(|kpi| kpi.ttft_ms), median(|kpi| kpi.tpot_ms))
    }
}

/// What counts as better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// More tokens a second.
    #[default]
    Throughput,
    /// A lower geometric mean of `ttft_ms` and `tpot_ms`, with none of the three figures over 10% worse.
    Latency,
}

impl FromStr for Goal {
    type Err = ParseOptionError;

    fn from_str(text: &str) -> Result<Self, ParseOptionError> {
        let is_meant = |goal: &Self| goal.to_string().eq_ignore_ascii_case(text.trim());
        let goal = [Self::Throughput, Self::Latency].into_iter().find(is_meant);
        goal.ok_or_else(|| ParseOptionError { given: text.into(), expected: "throughput or latency" })
    }
}
