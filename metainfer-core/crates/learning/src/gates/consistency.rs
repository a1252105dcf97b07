//! L1 self-consistency checks, for request types that the reference cases do not cover. They catch a server that is
//! correct only for a few tokens, or only when log-probabilities are requested.

use serde_json::json;

use super::compare::LogprobChecker;
use super::contracts::{has_clear_margin, strip_replacement_characters};
use super::report::{CheckFailure, CheckResult, WRONG_TOKEN_COUNT};
use crate::reference::cases::{Case, CaseKind, STEP_COUNT, Step};
use crate::reference::client::CompletionResponse;
use crate::reference::prompts::generate_prose;
use crate::reference::target::ModelUnderTest;

const PROMPT_TOKENS: usize = 12;
/// Longer than two KV cache pages.
const LONG_COMPLETION_TOKENS: usize = 36;
const NO_LOGPROBS_PROMPT_COUNT: usize = 3;

fn generate_prompt(target: &ModelUnderTest) -> Result<Vec<u32>, CheckFailure> {
    let tokens = target.tokenizer.encode(&generate_prose(&mut fastrand::Rng::new(), PROMPT_TOKENS * 12));
    let mut tokens = tokens.map_err(|error| CheckFailure::new("the tokenizer failed", error))?;
    tokens.truncate(PROMPT_TOKENS);
    Ok(tokens)
}

fn get_chosen_tokens(steps: &[Step]) -> impl Iterator<Item = u32> {
    steps.iter().map(|step| step[0].0)
}

fn check_length(response: &CompletionResponse, expected_count: usize) -> Result<(), CheckFailure> {
    // With merged characters, only the server's usage gives the token count.
    let count = if response.merges_characters { response.completion_tokens } else { Some(response.steps.len() as u64) };
    if count != Some(expected_count as u64) {
        let detail = format!("got {} tokens, expected {expected_count}", count.unwrap_or(0));
        return Err(CheckFailure::new(WRONG_TOKEN_COUNT, detail));
    }
    Ok(())
}

/// The last tokens of a long completion must match those generated when the preceding tokens are sent as the prompt,
/// which is the path that the cases test.
pub(super) fn check_long_completion(checker: &LogprobChecker, target: &ModelUnderTest) -> CheckResult {
    let mut prompt = generate_prompt(target)?;
    let context = target.find_context_length(checker.client).unwrap_or(usize::MAX);
    let expected_count = LONG_COMPLETION_TOKENS.min(context.saturating_sub(prompt.len())).max(STEP_COUNT);
    let response = checker.client.generate_greedy(&prompt, expected_count)?;
    check_length(&response, expected_count)?;
    if response.steps.len() < expected_count {
        return Ok(format!("generated {expected_count} tokens; not compared, since some share a character"));
    }
    let (start, end) = response.steps.split_at(expected_count - STEP_COUNT);
    prompt.extend(get_chosen_tokens(start));
    let case = Case { kind: CaseKind::Short, prompt, steps: end.to_vec() };
    let compared = checker.check_case(0, &case).and_then(|stats| stats.check_tolerance(checker.tolerance, 0));
    let metrics = compared.map_err(|CheckFailure { summary, detail }| {
        let detail = format!("{summary}: {}", detail.unwrap_or_default());
        CheckFailure::new("the end of a long completion differs from the same tokens after a prompt", detail)
    })?;
    Ok(format!("{expected_count} tokens, ending as when their start is the prompt: {metrics}"))
}

/// Users and benchmarks stream without log-probabilities. The tokens must match those generated with them.
pub(super) fn check_without_logprobs(
    checker: &LogprobChecker,
    target: &ModelUnderTest,
    is_deterministic: bool,
) -> CheckResult {
    let mut differences = Vec::new();
    for _ in 0..NO_LOGPROBS_PROMPT_COUNT {
        let prompt = generate_prompt(target)?;
        // Sent first, so that it cannot be a replay of the request with log-probabilities.
        let streamed = checker.client.complete(STEP_COUNT, json!({"prompt": prompt, "stream": true}))?;
        let text = strip_replacement_characters(&streamed.text);
        let with_logprobs = checker.client.generate_greedy(&prompt, STEP_COUNT)?;
        check_length(&with_logprobs, STEP_COUNT)?;
        let clear_step_count =
            with_logprobs.steps.iter().take_while(|step| has_clear_margin(step, is_deterministic)).count();
        let mut stream = target.tokenizer.stream(&prompt);
        let expected: String =
            get_chosen_tokens(&with_logprobs.steps[..clear_step_count]).map(|token| stream.push(token)).collect();
        // The positions of merged entries are unknown, so such a response cannot be compared.
        if with_logprobs.steps.len() == STEP_COUNT && !text.starts_with(&strip_replacement_characters(&expected)) {
            differences.push(format!("expected {expected:?} first, got {text:?}"));
        }
    }
    // Rounding may flip even a step with a clear margin, but rarely twice.
    if differences.len() > usize::from(!is_deterministic) {
        let summary = "the completion differs when no log-probabilities are requested";
        return Err(CheckFailure::new(summary, differences.join("\n")));
    }
    Ok("a stream without log-probabilities has the same tokens".into())
}
