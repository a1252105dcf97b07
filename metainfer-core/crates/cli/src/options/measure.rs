//! The options of `bench` and `perplexity`.

use clap::Args;
use metainfer_engine::{BenchOptions, PerplexityOptions};
use serde::Deserialize;

use super::format_default;
use super::values::set_fields;

/// The workload of a benchmark.
#[derive(Args, Clone, Copy, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct BenchOverrides {
    /// Tokens in each stream's prompt
    #[arg(long, value_name = "TOKENS", default_value = format_default(BenchOptions::default().prompt))]
    prompt: Option<usize>,
    /// Tokens that each stream decodes
    #[arg(long, value_name = "TOKENS", default_value = format_default(BenchOptions::default().generate))]
    generate: Option<usize>,
    /// The number of concurrent streams [default: 1, and 4 with --time]
    #[arg(long, value_name = "N")]
    pub(crate) concurrency: Option<usize>,
}

impl BenchOverrides {
    /// Applies the options to the library's defaults.
    pub fn resolve(self) -> BenchOptions {
        let mut options = BenchOptions::default();
        set_fields!(self, options => prompt, generate, concurrency);
        options
    }
}

/// How a text is split for scoring.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct PerplexityOverrides {
    /// Tokens in a chunk, of which the second half is scored
    #[arg(long, value_name = "TOKENS", default_value = format_default(PerplexityOptions::default().context))]
    context: Option<usize>,
    /// The maximum number of chunks to score [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<usize>,
}

impl PerplexityOverrides {
    /// Applies the options to the library's defaults.
    pub fn resolve(self) -> PerplexityOptions {
        let mut options = PerplexityOptions::default();
        set_fields!(self, options => context, chunks);
        options
    }
}
