//! Parses an agent's output, line by line, for its cost and for provider errors.
//!
//! Only the program's own reports count, since model and tool output may also mention quotas.

use std::collections::VecDeque;

use metainfer_util::text::truncate_to_line;
use serde_json::Value;

use super::AgentError;
use super::cost::CostEstimate;

const QUOTA_PHRASES: &str = "quota exceeded|quota exhausted|quota has been|exceeded your current quota|insufficient_quota|\
    out of quota|usage limit|hit your limit|limit reached|rate limit|rate_limit|ratelimit|too many requests|\
    credit balance|insufficient credits|insufficient balance|billing_error|payment required|resource_exhausted|余额不足";
const LOGIN_PHRASES: &str = "not logged in|/login|log in again|sign in again|invalid api key|invalid_api_key|\
    incorrect api key|authenticationerror|authentication_|authentication failed|failed to authenticate|unauthorized|\
    no auth type|token has expired|missing environment variable|no api keys were provided";
const UNREACHABLE_PHRASES: &str = "overloaded|connection error|connectionerror|unable to connect|econnrefused|enotfound|\
    error sending request|stream disconnected|timed out|litellm.timeout|internalservererror|serviceunavailable|\
    badgateway|server_error";
/// After this line, aider blocks on a browser login.
const AIDER_HAS_NO_KEY: &str = "No LLM model was specified and no API keys were provided.";
const MAX_RECENT_LINES: usize = 3;
const MAX_EXCERPT_CHARS: usize = 500;

#[derive(Default)]
pub(super) struct OutputParser {
    /// The cost in USD that the program has reported so far.
    pub reported_cost: f64,
    estimate: CostEstimate,
    /// The last error that the program reported and has not recovered from.
    pub error: Option<ReportedError>,
    /// The program is blocked on user input.
    pub is_waiting_for_input: bool,
    /// The last lines that were not JSON.
    recent_lines: VecDeque<String>,
}

pub(super) struct ReportedError {
    pub text: String,
    status: Option<u64>,
}

impl OutputParser {
    /// Cost in USD so far: as reported, or else estimated from the token counts.
    pub(super) fn get_cost(&self) -> f64 {
        if self.reported_cost > 0.0 { self.reported_cost } else { self.estimate.get_usd() }
    }

    /// Returns whether the line belongs in the transcript. Streamed fragments do not: the full message follows, and a
    /// secret that spans fragments could not be redacted.
    pub(super) fn parse_line(&mut self, line: &str) -> bool {
        let line = line.trim();
        match line.starts_with('{').then(|| serde_json::from_str::<Value>(line)) {
            Some(Ok(event)) if event["type"] == "stream_event" => return false,
            Some(Ok(event)) if event["type"].is_string() || event["total_cost_usd"].is_number() => {
                self.parse_event(&event)
            }
            _ if line.is_empty() => {}
            _ => self.parse_text(line),
        }
        true
    }

    /// Parses a JSON event of claude, codex or qwen.
    fn parse_event(&mut self, event: &Value) {
        self.update_reported_cost(event["total_cost_usd"].as_f64());
        self.estimate.read_event(event);
        let texts =
            [&event["result"], &event["error"]["message"], &event["message"], &event["error"], &event["subtype"]];
        let text = texts.into_iter().filter_map(Value::as_str).find(|text| !text.is_empty()).unwrap_or_default();
        let status = event["api_error_status"].as_u64().or(event["error_status"].as_u64());
        match event["type"].as_str().unwrap_or_default() {
            "result" if event["is_error"] == true => self.record_error(text, status),
            // qwen reports API errors as successful results.
            "result" => match text.lines().last().filter(|line| line.starts_with("[API Error: ")) {
                Some(line) => self.record_error(line, None),
                None => self.error = None,
            },
            "error" | "turn.failed" => self.record_error(text, status),
            "system" if event["subtype"] == "api_retry" => self.record_error(text, status),
            "assistant" | "item.started" | "item.completed" | "turn.completed" => self.error = None,
            _ => {}
        }
    }

    /// Parses a line from aider, which always exits with 0, or from any other program.
    fn parse_text(&mut self, line: &str) {
        let name = line.strip_prefix("litellm.").and_then(|rest| rest.split_once(": ")).map(|(name, _)| name);
        if name.is_some_and(|name| name.ends_with("Error") || name == "Timeout") || line == AIDER_HAS_NO_KEY {
            self.is_waiting_for_input |= line == AIDER_HAS_NO_KEY;
            self.record_error(line, None);
        } else if line.starts_with("Tokens: ") || line.starts_with("Cost: $") {
            // aider prints this after each response, so an earlier error was recovered from or only quoted.
            self.error = None;
            self.estimate.read_aider_line(line);
            let total = line.strip_suffix(" session.").and_then(|rest| rest.rsplit_once('$'));
            self.update_reported_cost(total.and_then(|(_, dollars)| dollars.parse().ok()));
        }
        self.recent_lines.push_back(truncate_to_line(line, MAX_EXCERPT_CHARS));
        self.recent_lines.drain(..self.recent_lines.len().saturating_sub(MAX_RECENT_LINES));
    }

    fn update_reported_cost(&mut self, total: Option<f64>) {
        self.reported_cost = total.filter(|total| total.is_finite()).unwrap_or(0.0).max(self.reported_cost);
    }

    fn record_error(&mut self, text: &str, status: Option<u64>) {
        let parse_status_after = |label| text.split_once(label)?.1.get(..3)?.parse().ok();
        let status = status.or_else(|| ["API Error: ", "status ", "status: "].into_iter().find_map(parse_status_after));
        self.error = Some(ReportedError { text: truncate_to_line(text, MAX_EXCERPT_CHARS), status });
    }

    pub(super) fn get_last_line(&self) -> Option<&str> {
        self.recent_lines.back().map(String::as_str)
    }

    /// Classifies the provider's error, if any. Plain text counts only in the last lines of a program that failed.
    pub(super) fn get_provider_error(&self, has_failed: bool) -> Option<AgentError> {
        let Some(ReportedError { text, status }) = &self.error else {
            return self.recent_lines.iter().rev().filter(|_| has_failed).find_map(|line| classify_message(line));
        };
        match status {
            Some(402 | 429) => Some(AgentError::Quota(text.clone())),
            Some(401 | 403) => classify_message(text).or_else(|| Some(AgentError::Login(text.clone()))),
            Some(500..600) => Some(AgentError::Unreachable(text.clone())),
            _ => classify_message(text)
                .or_else(|| contains_any(text, UNREACHABLE_PHRASES).then(|| AgentError::Unreachable(text.clone()))),
        }
    }
}

fn classify_message(text: &str) -> Option<AgentError> {
    if contains_any(text, QUOTA_PHRASES) && !contains_any(text, "disk quota|context limit|context window") {
        Some(AgentError::Quota(text.into()))
    } else {
        contains_any(text, LOGIN_PHRASES).then(|| AgentError::Login(text.into()))
    }
}

fn contains_any(text: &str, phrases: &str) -> bool {
    let text = text.to_lowercase();
    phrases.split('|').any(|phrase| text.contains(phrase))
}
