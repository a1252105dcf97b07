//! `metainfer bench` and `metainfer perplexity`: measure a model's speed and quality.

#[cfg(feature = "learn")]
mod timing;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Args;
use metainfer_engine::Engine;
use metainfer_knowledge::coverage;
use metainfer_util::text;
use serde_json::{Value, json};

use crate::model::{Model, track_progress};
use crate::options::{BenchOverrides, PerplexityOverrides};
use crate::output::{Output, new_progress_bar};

#[derive(Args)]
pub struct Bench {
    #[command(flatten)]
    workload: BenchOverrides,
    #[command(flatten)]
    model: Model,
    #[cfg(feature = "learn")]
    #[command(flatten)]
    timing: timing::TimingFlags,
}

impl Bench {
    pub fn run(self, output: Output) -> Result<()> {
        #[cfg(feature = "learn")]
        if self.timing.is_enabled() {
            return self.timing.run(&self.model, self.workload.concurrency, output);
        }
        let (workload, mut options) = (self.workload.resolve(), self.model.flags.resolve());
        options.max_batch.get_or_insert(workload.concurrency.max(1));
        let engine = self.model.load(&options)?;
        let report = engine.bench(&workload)?;

        let info = engine.info();
        let mut lines = vec![
            format!("engine   {}, {} kernels, {} threads", info.precision, info.kernels, info.threads),
            format!("prefill  {:.1} tokens/s, first token after {:.1} ms", report.prefill_tok_s, report.ttft_ms),
            format!("decode   {:.1} tokens/s, {:.2} ms between tokens", report.decode_tok_s, report.tpot_ms),
        ];
        lines.extend(report.peak_rss_mib.map(|peak| format!("memory   {peak:.0} MiB at most")));
        let mut document = with_settings(json!(report), &engine);
        document["weights_mib"] = to_mib(info.weight_bytes);
        document["peak_cache_mib"] = to_mib(engine.stats().peak_cache_bytes);
        output.emit(&document, lines.join("\n"))
    }
}

#[derive(Args)]
pub struct Perplexity {
    /// The UTF-8 text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,
    #[command(flatten)]
    workload: PerplexityOverrides,
    #[command(flatten)]
    model: Model,
}

impl Perplexity {
    pub fn run(self, output: Output) -> Result<()> {
        let text = text::read(&self.text).map_err(|error| anyhow!("cannot read {}: {error}", self.text.display()))?;
        let text = text.replace("\r\n", "\n");
        let (workspace, options) = (self.model.workspace.open_optional()?, self.model.flags.resolve());
        let engine = coverage::load(workspace.as_ref(), &self.model.name, &options, track_progress())?;

        let bar = new_progress_bar("Scoring".to_owned(), "{pos}/{len} chunks, {eta} left");
        let report = engine.perplexity(&text, &self.workload.resolve(), move |done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        })?;
        let line =
            format!("perplexity {:.4} over {} tokens in {} chunks", report.perplexity, report.tokens, report.chunks);
        output.emit(&with_settings(json!(report), &engine), line)
    }
}

/// Records the configuration that was measured.
fn with_settings(mut report: Value, engine: &Engine) -> Value {
    let info = engine.info();
    report["model"] = json!(info.name);
    report["precision"] = json!(info.precision.to_string());
    report["kernels"] = json!(info.kernels);
    report["threads"] = json!(info.threads);
    report
}

fn to_mib(bytes: usize) -> Value {
    json!(bytes as f64 / f64::from(1 << 20))
}
