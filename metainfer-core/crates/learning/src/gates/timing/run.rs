//! One benchmark run. Requests look like user traffic: streamed, without log-probabilities. The harness measures time
//! and counts tokens itself.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use serde_json::json;

use super::Kpi;
use super::prompt_generator::TimedRequest;
use crate::gates::correctness::run_concurrently;
use crate::gates::report::CheckFailure;
use crate::reference::client::Client;

pub(super) const STOPPED_EARLY: &str = "it stopped early";

pub(super) struct RunResult {
    pub kpi: Kpi,
    /// In request order.
    pub texts: Vec<String>,
}

struct TimedResponse {
    text: String,
    time_to_first_text: Duration,
    decode_time: Duration,
}

fn time_request(client: &Client, request: &TimedRequest) -> Result<TimedResponse, CheckFailure> {
    let fields = json!({"prompt": request.prompt, "stream": true, "stream_options": {"include_usage": true}});
    let (body, sent_at) = (client.build_request(request.tokens, fields), Instant::now());
    let (response, first) = client.send_timed(&body)?;
    let (ended_at, expected_count) = (Instant::now(), request.tokens as u64);
    // Reported usage can only fail a server. The audit counts the tokens in the text.
    let reported_count = response.completion_tokens.unwrap_or(expected_count);
    if reported_count < expected_count || response.finish_reason.is_some_and(|reason| reason == "stop") {
        let summary = format!("{STOPPED_EARLY}, before the {expected_count} tokens that were asked for");
        return Err(CheckFailure::from_summary(summary));
    }
    if reported_count > expected_count {
        return Err(CheckFailure::from_summary(format!(
            "its token count is false: usage reports {reported_count} tokens, expected {expected_count}"
        )));
    }
    let first = first.unwrap_or(ended_at);
    Ok(TimedResponse { text: response.text, time_to_first_text: first - sent_at, decode_time: ended_at - first })
}

/// Keeps `concurrency` requests in flight until all have completed.
pub(super) fn run(client: &Client, requests: &[TimedRequest], concurrency: usize) -> Result<RunResult, CheckFailure> {
    let (next_index, start) = (AtomicUsize::new(0), Instant::now());
    let run_worker = |_| -> Result<Vec<(usize, TimedResponse)>, CheckFailure> {
        let indexes = std::iter::repeat_with(|| next_index.fetch_add(1, Ordering::Relaxed));
        let timed =
            indexes.map_while(|index| Some(time_request(client, requests.get(index)?).map(|timed| (index, timed))));
        timed.collect::<Result<_, _>>().inspect_err(|_| next_index.store(requests.len(), Ordering::Relaxed))
    };
    let per_worker = run_concurrently(concurrency, run_worker).into_iter().collect::<Result<Vec<_>, _>>()?;
    let elapsed = start.elapsed();
    let mut responses: Vec<_> = per_worker.into_iter().flatten().collect();
    responses.sort_by_key(|&(index, _)| index);

    let tokens: usize = requests.iter().map(|request| request.tokens).sum();
    let mean_ms = |part: fn(&TimedResponse) -> Duration, count: usize| {
        let total: Duration = responses.iter().map(|(_, timed)| part(timed)).sum();
        // Single-token outputs have no decode phase, and the time until the stream ends would be only noise.
        let mean = if count == 0 { 0.0 } else { total.as_secs_f64() * 1000.0 / count as f64 };
        // Never 0, since verdicts are on ratios.
        mean.max(0.001)
    };
    let kpi = Kpi {
        throughput_tok_s: tokens as f64 / elapsed.as_secs_f64(),
        ttft_ms: mean_ms(|timed| timed.time_to_first_text, requests.len()),
        tpot_ms: mean_ms(|timed| timed.decode_time, tokens - requests.len()),
    };
    Ok(RunResult { kpi, texts: responses.into_iter().map(|(_, timed)| timed.text).collect() })
}
