//! Measures prefill and decoding through the same scheduler, sampler and tokenizer as any request.

use std::time::{Duration, Instant};

use metainfer_util::StopFlag;

use crate::input_processor::check_length;
use crate::weight_cache::BackgroundWrite;
use crate::{Engine, Generation, GenerationError, MeasureError, Request, RequestError};

/// The workload of [`Engine::bench`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BenchOptions {
    /// Tokens in each stream's prompt.
    pub prompt: usize,
    /// Tokens that each stream decodes after its first.
    pub generate: usize,
    /// Concurrent streams. At most the engine's `max_batch`.
    pub concurrency: usize,
}

impl Default for BenchOptions {
    fn default() -> Self {
        Self { prompt: 512, generate: 64, concurrency: 1 }
    }
}

/// The result of [`Engine::bench`].
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct BenchReport {
    /// Prompt tokens per second, summed over all streams.
    pub prefill_tok_s: f64,
    /// Decoded tokens per second after all prefills, summed over all streams.
    pub decode_tok_s: f64,
    /// The mean time from submitting a stream to its first token.
    pub ttft_ms: f64,
    /// The mean time between two tokens of one stream.
    pub tpot_ms: f64,
    /// The peak resident set size of the process. `None` except on Linux.
    pub peak_rss_mib: Option<f64>,
    /// The name of the kernels in use.
    pub kernels: String,
}

impl Engine {
    /// Times greedy streams on random prompts, without prefix caching or speculative decoding, after a short warm-up.
    /// No stream decodes until all prefills have finished. It blocks, and concurrent requests slow it down.
    pub fn bench(&self, options: &BenchOptions) -> Result<BenchReport, MeasureError> {
        self.bench_until(options, &StopFlag::default())
    }

    #[doc(hidden)]
    pub fn bench_until(&self, options: &BenchOptions, stop: &StopFlag) -> Result<BenchReport, MeasureError> {
        self.check_bench_options(options)?;
        self.0.cache_writes.upgrade().unwrap_or_default().iter().for_each(BackgroundWrite::wait);
        // The warm-up starts the threads and touches every weight and buffer.
        self.time_streams(&BenchOptions { generate: options.generate.min(4), ..*options }, stop)?;
        self.time_streams(options, stop)
    }

    fn check_bench_options(&self, options: &BenchOptions) -> Result<(), RequestError> {
        let BenchOptions { prompt, generate, concurrency } = *options;
        for (field, value) in [("prompt", prompt), ("generate", generate), ("concurrency", concurrency)] {
            if value == 0 {
                return Err(RequestError::invalid(field, "it must be at least 1"));
            }
        }
        let info = self.info();
        check_length(prompt, Some(generate.saturating_add(1)), info.max_seq)?;
        if concurrency > info.max_batch {
            let reason = format!("{concurrency} streams cannot run together while `max_batch` is {}", info.max_batch);
            return Err(RequestError::invalid("concurrency", reason));
        }
        let cache = self.0.cache;
        let max_concurrency = cache.page_count / (prompt + generate).div_ceil(cache.page_tokens);
        if concurrency > max_concurrency {
            let reason = format!("the cache holds {max_concurrency} streams of this length, not {concurrency}");
            return Err(RequestError::invalid("concurrency", reason));
        }
        Ok(())
    }

    fn time_streams(&self, options: &BenchOptions, stop: &StopFlag) -> Result<BenchReport, MeasureError> {
        let mut random = fastrand::Rng::new();
        let mut jobs = Vec::new();
        for _ in 0..options.concurrency {
            let prompt: Vec<u32> = (0..options.prompt).map(|_| random.usize(..self.info().vocabulary) as u32).collect();
            let mut request = Request::tokens(prompt.clone());
            request.max_tokens = Some(options.generate + 1);
            request.ignore_eos = true;
            request.bypasses_prefix_cache = true;
            request.sampling.temperature = Some(0.0);
            let mut job = self.0.input_processor.create_job(&request, prompt)?;
            job.spec.lockstep = true;
            jobs.push(job);
        }

        let start = Instant::now();
        let (mut prefill_end, mut decode_end, mut total_ttft) = (start, start, Duration::ZERO);
        for generation in self.submit(jobs)? {
            let (first, last) = time_token_span(generation, stop)?;
            total_ttft += first - start;
            prefill_end = prefill_end.max(first);
            decode_end = decode_end.max(last);
        }
        let (streams, decode_seconds) = (options.concurrency as f64, (decode_end - prefill_end).as_secs_f64());
        Ok(BenchReport {
            prefill_tok_s: streams * options.prompt as f64 / (prefill_end - start).as_secs_f64(),
            decode_tok_s: streams * options.generate as f64 / decode_seconds,
            ttft_ms: 1e3 * total_ttft.as_secs_f64() / streams,
            tpot_ms: 1e3 * decode_seconds / options.generate as f64,
            peak_rss_mib: read_peak_rss_mib(),
            kernels: self.info().kernels.clone(),
        })
    }
}

/// When the engine sent the first and the last token of `generation`.
fn time_token_span(mut generation: Generation, stop: &StopFlag) -> Result<(Instant, Instant), GenerationError> {
    let (_, first) = generation.next_event().ok_or(GenerationError::AlreadyRead)??;
    let mut last = first;
    while let Some(event) = generation.next_event() {
        if stop.is_stopped() {
            return Err(GenerationError::Stopped);
        }
        (_, last) = event?;
    }
    Ok((first, last))
}

fn read_peak_rss_mib() -> Option<f64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    let kib: f64 = line.split_whitespace().next()?.parse().ok()?;
    Some(kib / 1024.0)
}
