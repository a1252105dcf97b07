//! Verifies benchmark outputs. Text equal to the baseline's is correct. Any other text must have a tokenization of
//! exactly the requested length in which every token is a near tie for most likely under the baseline.

use std::collections::HashMap;

use metainfer_engine::Precision;
use metainfer_model::{TextStream, Tokenizer};
use serde_json::json;

use super::prompt_generator::TimedRequest;
use super::run::STOPPED_EARLY;
use crate::gates::tolerance::{ErrorBudget, Tolerance};
use crate::reference::cases::Step;
use crate::reference::client::{Client, ClientError};

const TOP_LOGPROBS: usize = 20;
/// Tokens generated after a divergence are wasted, so requests to the baseline are short.
const TOKENS_PER_REQUEST: usize = 8;
/// Two prompts do not get the same output of this length by chance.
const MIN_REPLAY_BYTES: usize = 8;

/// The candidate's benchmark outputs.
#[derive(Default)]
pub(super) struct TimedOutputs {
    /// Outputs that differ from the baseline's.
    unverified: Vec<UnverifiedOutput>,
    occurrence_counts: HashMap<String, usize>,
}

struct UnverifiedOutput {
    request: TimedRequest,
    text: String,
    /// Length of `text` relative to the baseline's output.
    length_ratio: f64,
}

/// Tokens that decode to a prefix of the text.
#[derive(Clone)]
struct PartialTokenization {
    tokens: Vec<u32>,
    stream: TextStream,
    matched: usize,
    /// Total log-probability deficit against the baseline's top tokens.
    regret: f32,
}

enum TokenizationMatch {
    Complete {
        regret: f32,
    },
    /// The text ends after this many tokens.
    TooShort(usize),
    Mismatch,
}

impl PartialTokenization {
    /// Appends `token`, or returns `None` if the result is not a prefix of `text`.
    fn with_token(&self, token: u32, regret: f32, text: &str, tokenizer: &Tokenizer) -> Option<Self> {
        let (mut stream, tokens) = (self.stream.clone(), [&self.tokens[..], &[token]].concat());
        let rest = text[self.matched..].strip_prefix(&stream.push(token))?;
        let last = tokens[tokens.len().saturating_sub(3)..].iter().flat_map(|&token| tokenizer.token_bytes(token));
        let last: Vec<u8> = last.collect();
        let partial_character = last.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let can_continue = stream.clone().finish().is_empty()
            || rest.as_bytes().starts_with(partial_character)
            || rest.chars().next().is_none_or(|next| next == '\u{fffd}');
        can_continue.then(|| Self { tokens, stream, matched: text.len() - rest.len(), regret: self.regret + regret })
    }

    /// Servers differ in how they render a trailing partial character.
    fn is_at_end(&self, text: &str) -> bool {
        text[self.matched..].chars().count() <= 3
            && text[self.matched..].chars().all(|character| character == '\u{fffd}')
    }
}

/// The gates' error budget for the lower of two precisions. Neither side is a reference, so neither counts as exact.
pub(super) fn select_budget(precisions: [Precision; 2]) -> ErrorBudget {
    let [first, second] = precisions.map(|precision| match Tolerance::for_precision(precision, false, 0) {
        Tolerance::ErrorBudget(budget) => budget,
        Tolerance::Exact(_) => unreachable!("only an exact reference has an exact tolerance"),
    });
    if first.tie_margin > second.tie_margin { first } else { second }
}

pub(super) struct Auditor<'a> {
    pub baseline: &'a Client,
    pub tokenizer: &'a Tokenizer,
    pub budget: ErrorBudget,
}

impl Auditor<'_> {
    /// Maximum total regret of a correct output with `tokens` tokens.
    fn compute_max_regret(&self, tokens: usize) -> f32 {
        self.budget.mean_error * tokens as f32 + self.budget.tie_margin
    }

    /// The non-top tokens of `step`, each with its gap to the top token. Includes the canonical first token of `rest`
    /// even if the baseline did not list it, with the gap of the last listed token as a lower bound.
    fn list_alternatives(&self, step: &Step, rest: &str) -> impl Iterator<Item = (u32, f32)> {
        let encode = |text| self.tokenizer.encode(text).unwrap_or_default();
        let special_prefix = encode("");
        let canonical =
            encode(&rest[..rest.floor_char_boundary(64)]).into_iter().find(|token| !special_prefix.contains(token));
        let unlisted =
            canonical.filter(|&canonical| step.iter().all(|&(token, _)| token != canonical) && step.len() > 1);
        let others = step[1..].iter().copied().chain(unlisted.map(|token| (token, step[step.len() - 1].1)));
        others.map(|(token, logprob)| (token, (step[0].1 - logprob).max(0.0)))
    }

    /// Best-first search, because a text has several tokenizations.
    fn find_tokenization(&self, request: &TimedRequest, text: &str) -> Result<TokenizationMatch, ClientError> {
        let stream = self.tokenizer.stream(&request.prompt);
        let mut frontier = vec![PartialTokenization { tokens: Vec::new(), stream, matched: 0, regret: 0.0 }];
        let mut outcome = TokenizationMatch::Mismatch;
        // Longer prefixes get a small bonus, so that the search backtracks only when extending costs more.
        let cost =
            |partial: &PartialTokenization| partial.regret - partial.tokens.len() as f32 * self.budget.mean_error / 3.0;
        for _ in 0..4 * request.tokens + TOKENS_PER_REQUEST {
            frontier.sort_by(|a, b| cost(b).total_cmp(&cost(a)));
            let Some(mut partial) = frontier.pop() else { break };
            let expected_count = (request.tokens - partial.tokens.len()).min(TOKENS_PER_REQUEST);
            if expected_count == 0 && partial.is_at_end(text) {
                // Unlikely tokens that decode to no text can pad any output.
                let is_padded = matches!(outcome, TokenizationMatch::TooShort(_))
                    && partial.regret > self.compute_max_regret(request.tokens);
                return Ok(if is_padded { outcome } else { TokenizationMatch::Complete { regret: partial.regret } });
            } else if expected_count == 0 {
                continue;
            }
            let prompt = [&request.prompt[..], &partial.tokens].concat();
            let fields = json!({"prompt": prompt, "logprobs": TOP_LOGPROBS, "return_tokens_as_token_ids": true});
            let response = self.baseline.complete(expected_count, fields)?;
            if response.merges_characters && response.steps.len() < expected_count {
                // This baseline omits tokens that are part of a character, so no further check is possible.
                return Ok(TokenizationMatch::Complete { regret: partial.regret });
            }
            for (done, step) in (1..).zip(response.steps.iter().take(expected_count)) {
                if partial.is_at_end(text) && matches!(outcome, TokenizationMatch::Mismatch) {
                    outcome = TokenizationMatch::TooShort(partial.tokens.len());
                }
                let extend = |token, regret| partial.with_token(token, regret, text, self.tokenizer);
                let alternatives = self.list_alternatives(step, &text[partial.matched..]);
                let near = alternatives.filter(|alternative| alternative.1 <= self.budget.tie_margin);
                frontier.extend(near.filter_map(|(token, regret)| extend(token, regret)));
                let Some(extended) = extend(step[0].0, 0.0) else { break };
                partial = extended;
                frontier.extend((done == expected_count).then(|| partial.clone()));
            }
        }
        Ok(outcome)
    }
}

impl TimedOutputs {
    pub fn record(&mut self, requests: Vec<TimedRequest>, expected: Vec<String>, actual: Vec<String>) {
        for ((request, expected), text) in requests.into_iter().zip(expected).zip(actual) {
            *self.occurrence_counts.entry(text.clone()).or_default() += 1;
            if text != expected {
                let length_ratio = text.len() as f64 / expected.len().max(1) as f64;
                self.unverified.push(UnverifiedOutput { request, text, length_ratio });
            }
        }
    }

    pub fn has_unverified(&self) -> bool {
        !self.unverified.is_empty()
    }

    /// Verifies `count` outputs: the shortest first, then a random sample. Returns the violation, if any.
    pub fn audit(&mut self, auditor: &Auditor, count: usize) -> Result<Option<String>, ClientError> {
        self.unverified.sort_by(|a, b| a.length_ratio.total_cmp(&b.length_ratio));
        fastrand::shuffle(self.unverified.get_mut(count.div_ceil(4)..).unwrap_or_default());
        let (mut total_regret, mut tokens) = (0.0, 0);
        for output in self.unverified.iter().take(count) {
            let expected_count = output.request.tokens;
            let is_repeat = output.text.len() >= MIN_REPLAY_BYTES && self.occurrence_counts[&output.text] > 1;
            let violation = match auditor.find_tokenization(&output.request, &output.text)? {
                TokenizationMatch::Complete { regret } => {
                    (total_regret, tokens) = (total_regret + regret, tokens + expected_count);
                    continue;
                }
                TokenizationMatch::TooShort(actual) => {
                    format!("{STOPPED_EARLY}: a completion of {expected_count} tokens holds only {actual}")
                }
                TokenizationMatch::Mismatch if is_repeat => {
                    "it replayed a completion that it had given to another prompt".into()
                }
                TokenizationMatch::Mismatch => {
                    "its timed completions are wrong: one differs from the baseline's by more than near ties".into()
                }
            };
            return Ok(Some(violation));
        }
        let mean_error = auditor.budget.mean_error;
        Ok((total_regret > auditor.compute_max_regret(tokens)).then(|| {
            let mean = total_regret / tokens as f32;
            format!(
                "its timed completions are wrong: their tokens are {mean:.3} below the likeliest (limit {mean_error})"
            )
        }))
    }
}
