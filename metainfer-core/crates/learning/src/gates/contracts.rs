//! L0: the API contract. One greedy completion is the sample, and every other request type must agree with it.

use std::ops::Range;

use serde_json::{Value, json};

use super::correctness::run_concurrently;
use super::report::{Check, CheckFailure, CheckResult, WRONG_TOKEN_COUNT};
use crate::reference::cases::{Step, TOP_LOGPROBS};
use crate::reference::client::{Client, ClientError, CompletionResponse};
use crate::reference::prompts::generate_prose;
use crate::reference::target::ModelUnderTest;

const SAMPLE_TOKENS: usize = 5;
/// A tiny random model often generates no valid text, so several prompts may be needed.
const MAX_SAMPLE_ATTEMPTS: usize = 24;
const CONCURRENT_CLIENTS: usize = 4;
/// Above this, an overlong prompt would be rejected for its body size, which proves nothing.
const MAX_CONTEXT: usize = 1 << 21;

pub(super) struct Contracts<'a> {
    pub(super) client: &'a Client,
    pub(super) target: &'a ModelUnderTest,
    /// Whether the candidate's arithmetic is identical across requests.
    pub(super) is_deterministic: bool,
}

struct Sample {
    prompt: String,
    response: CompletionResponse,
}

/// Servers differ in how they render incomplete UTF-8 sequences.
pub(super) fn strip_replacement_characters(text: &str) -> String {
    text.replace(char::REPLACEMENT_CHARACTER, "")
}

fn compute_margin(step: &Step) -> f32 {
    step.get(1).map_or(f32::INFINITY, |next| step[0].1 - next.1)
}

/// Whether the top token leads by enough to be chosen again despite rounding.
pub(super) fn has_clear_margin(step: &Step, is_deterministic: bool) -> bool {
    compute_margin(step) > if is_deterministic { 0.001 } else { 0.15 }
}

/// `summary` is that of the failure if the text differs.
fn check_response(response: &CompletionResponse, text: &str, reason: &str, summary: &str) -> Result<(), CheckFailure> {
    if strip_replacement_characters(&response.text) != strip_replacement_characters(text) {
        return Err(CheckFailure::new(summary, format!("expected {text:?}, got {:?}", response.text)));
    }
    if response.finish_reason.as_deref() != Some(reason) {
        let actual = response.finish_reason.as_deref().unwrap_or("none");
        return Err(CheckFailure::new(format!("the finish reason is not `{reason}`"), format!("it is {actual:?}")));
    }
    Ok(())
}

impl Contracts<'_> {
    /// Returns the checks, and whether the candidate merges the log-probabilities of a character's tokens.
    pub(super) fn run(&self) -> (Vec<Check>, bool) {
        let sample = self.find_sample();
        let actual = sample.as_ref().map(|_| "its text, tokens, usage and finish reason agree".into());
        let mut checks = vec![Check::from_result("completion", actual.map_err(CheckFailure::clone))];
        type Contract<'a> = fn(&Contracts<'a>, &Sample) -> CheckResult;
        let contracts: [(&str, Contract); 5] = [
            ("stream", Self::check_stream),
            ("stop", Self::check_stop_string),
            ("limits", Self::check_limits),
            ("concurrency", Self::check_concurrency),
            ("cancel", Self::check_cancel),
        ];
        checks.extend(contracts.map(|(name, contract)| match &sample {
            Ok(sample) => Check::from_result(name, contract(self, sample)),
            Err(_) => Check::from_unmet_precondition(name, "there is no completion to compare with"),
        }));
        checks.push(match self.target.has_chat_template {
            true => Check::from_result("chat", self.check_chat()),
            false => Check::not_applicable("chat", "the model has no chat template"),
        });
        (checks, sample.is_ok_and(|sample| sample.response.merges_characters))
    }

    fn complete(&self, prompt: &str, tokens: usize, mut fields: Value) -> Result<CompletionResponse, ClientError> {
        fields["prompt"] = prompt.into();
        self.client.complete(tokens, fields)
    }

    /// The first words of a sentence, so that the model has something to complete.
    fn generate_prompt(&self) -> String {
        generate_prose(&mut fastrand::Rng::new(), 1).split(' ').take(5).collect::<Vec<_>>().join(" ")
    }

    /// Finds a completion with non-empty text, preferably without a near tie that could flip on a repeat.
    fn find_sample(&self) -> Result<Sample, CheckFailure> {
        let mut usable = Vec::new();
        for _ in 0..MAX_SAMPLE_ATTEMPTS {
            let prompt = self.generate_prompt();
            let fields = json!({"logprobs": TOP_LOGPROBS, "return_tokens_as_token_ids": true});
            let response = self.complete(&prompt, SAMPLE_TOKENS, fields)?;
            self.check_usage_and_text(&prompt, &response)?;
            let clear_steps = response.steps.iter().filter(|step| has_clear_margin(step, self.is_deterministic));
            let has_clear_margin = clear_steps.count() == SAMPLE_TOKENS;
            if !strip_replacement_characters(&response.text).is_empty() {
                usable.push(Sample { prompt, response });
                if has_clear_margin {
                    break;
                }
            }
        }
        let min_margin = |Sample { response, .. }: &Sample| match response.steps.len() {
            SAMPLE_TOKENS => response.steps.iter().map(compute_margin).fold(f32::INFINITY, f32::min),
            _ => 0.0,
        };
        let best_sample = usable.into_iter().max_by(|left, right| min_margin(left).total_cmp(&min_margin(right)));
        best_sample.ok_or_else(|| {
            CheckFailure::from_summary(format!("all {MAX_SAMPLE_ATTEMPTS} sampled completions were empty"))
        })
    }

    /// Checks usage and text against the harness's own tokenizer.
    fn check_usage_and_text(&self, prompt: &str, response: &CompletionResponse) -> Result<(), CheckFailure> {
        let tokenizer = &self.target.tokenizer;
        let context = tokenizer.encode(prompt).map_err(|error| CheckFailure::new("the tokenizer failed", error))?;
        // Servers disagree on whether to prepend a BOS token.
        let is_near = |count: u64| count.abs_diff(context.len() as u64) <= 1;
        if response.completion_tokens != Some(SAMPLE_TOKENS as u64) || !response.prompt_tokens.is_some_and(is_near) {
            let format_count = |count: Option<u64>| count.map_or("none".into(), |count| count.to_string());
            let (prompt, completion) = (format_count(response.prompt_tokens), format_count(response.completion_tokens));
            let detail =
                format!("expected {} and {SAMPLE_TOKENS} tokens, got {prompt} and {completion}", context.len());
            return Err(CheckFailure::new("the usage is wrong", detail));
        }
        if response.merges_characters && response.steps.len() < SAMPLE_TOKENS {
            return Ok(());
        }
        if response.steps.len() != SAMPLE_TOKENS {
            let detail = format!("got {} tokens, expected {SAMPLE_TOKENS}", response.steps.len());
            return Err(CheckFailure::new(WRONG_TOKEN_COUNT, detail));
        }
        let mut stream = tokenizer.stream(&context);
        let text = response.steps.iter().map(|step| stream.push(step[0].0)).collect::<String>() + &stream.finish();
        check_response(response, &text, "length", "the text is not that of the tokens")
    }

    fn check_repeat(&self, sample: &Sample, is_streamed: bool, mismatch_summary: &str) -> Result<(), CheckFailure> {
        let response = self.complete(&sample.prompt, SAMPLE_TOKENS, json!({"stream": is_streamed}))?;
        check_response(&response, &sample.response.text, "length", mismatch_summary)
    }

    fn check_stream(&self, sample: &Sample) -> CheckResult {
        self.check_repeat(sample, true, "the stream differs from the non-streamed completion")?;
        Ok("it equals the non-streamed response, and ends in [DONE]".into())
    }

    fn check_stop_string(&self, sample: &Sample) -> CheckResult {
        let text = &sample.response.text;
        let middle = text.floor_char_boundary(text.len() / 2);
        // From the middle of the text, and long enough to span tokens where the text allows.
        let runs =
            [&text[middle..], text].map(|part| part.split(char::REPLACEMENT_CHARACTER).find(|run| !run.is_empty()));
        let stop: String = runs.into_iter().flatten().next().unwrap_or_default().chars().take(6).collect();
        let before = text.split(&stop).next().unwrap_or_default();
        for is_streamed in [false, true] {
            let response =
                self.complete(&sample.prompt, SAMPLE_TOKENS + 1, json!({"stop": [stop], "stream": is_streamed}))?;
            check_response(&response, before, "stop", "the completion does not end just before a stop string")?;
        }
        Ok("the completion ends just before a stop string, streamed or not".into())
    }

    fn check_limits(&self, sample: &Sample) -> CheckResult {
        let expect_rejection = |description: &str, body, statuses: Range<u16>| match self.client.post_raw_body(body) {
            Err(ClientError::Status { status, .. }) if statuses.contains(&status) => Ok(()),
            Err(error) => Err(CheckFailure::from(error).with_context(format_args!("on {description}"))),
            Ok(()) => Err(CheckFailure::from_summary(format!("{description} was accepted"))),
        };
        expect_rejection("a body that is not JSON", "{\"prompt\": ".into(), 400..600)?;
        let one = self.complete(&sample.prompt, 1, json!({}))?;
        let [full_text, first_text] = [&sample.response.text, &one.text].map(|text| strip_replacement_characters(text));
        if one.completion_tokens != Some(1) || !full_text.starts_with(&first_text) {
            let detail = format!("asked for 1 token, got {:?}", one.text);
            return Err(CheckFailure::new("max_tokens is not respected", detail));
        }
        let Some(context) = self.target.find_context_length(self.client).filter(|&context| context < MAX_CONTEXT)
        else {
            return Ok("max_tokens is respected and invalid JSON is rejected; no context size is known".into());
        };
        let overlong = self.client.build_request(1, json!({"prompt": vec![1; context + 1]}));
        expect_rejection("a prompt longer than the context", overlong.to_string(), 400..500)?;
        Ok("max_tokens is respected; invalid JSON and a prompt longer than the context are rejected".into())
    }

    fn check_concurrency(&self, sample: &Sample) -> CheckResult {
        let check_repeat = |index| {
            self.check_repeat(sample, index % 2 == 1, "a response differs when the request is sent concurrently")
        };
        run_concurrently(CONCURRENT_CLIENTS, check_repeat).into_iter().collect::<Result<(), _>>()?;
        Ok(format!("{CONCURRENT_CLIENTS} concurrent clients get the same response"))
    }

    fn check_cancel(&self, sample: &Sample) -> CheckResult {
        let context = self.client.get_context_length().unwrap_or(usize::MAX);
        let tokens = context.saturating_sub(sample.prompt.len() + 2).clamp(SAMPLE_TOKENS, 64);
        self.client.send_and_disconnect(tokens, json!({"prompt": sample.prompt, "stream": true}))?;
        self.check_repeat(sample, false, "the completion differs")
            .map_err(|failure| failure.with_context("after a client disconnected"))?;
        Ok("a client disconnect does not affect the next request".into())
    }

    fn check_chat(&self) -> CheckResult {
        let attempt = || {
            let messages = json!([{"role": "user", "content": self.generate_prompt()}]);
            let unstreamed = self.client.complete(3, json!({"messages": messages, "stream": false}))?;
            let streamed = self.client.complete(3, json!({"messages": messages, "stream": true}))?;
            check_response(&streamed, &unstreamed.text, "length", "the stream differs from the non-streamed completion")
        };
        // Near ties are undetectable without log-probabilities, but two in a row are rare.
        attempt().or_else(|failure| if self.is_deterministic { Err(failure) } else { attempt() })?;
        Ok("streamed and non-streamed chat responses are equal".into())
    }
}
