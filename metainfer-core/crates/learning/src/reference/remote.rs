//! Another server as a reference. Its precision is unknown, so its outputs never count as exact.

use metainfer_server::ApiKey;
use metainfer_util::StopFlag;
use metainfer_util::secrets::remove_userinfo_and_query;

use super::cases::{Case, HeldOutCases, STEP_COUNT, Step};
use super::client::{self, Client, ClientError};
use super::prompts::{self, ContextLimits, Prompt};
use super::target::ModelUnderTest;
use super::{ReferenceError, Result};

pub(super) fn create_client(url: &str, key: Option<&ApiKey>) -> Result<Client> {
    Client::new(url, key, client::DEFAULT_REQUEST_TIMEOUT)
        .map_err(|reason| ReferenceError::Server { url: remove_userinfo_and_query(url), why: reason })
}

pub(super) fn generate_held_out_cases(
    client: &Client,
    target: &ModelUnderTest,
    stop: &StopFlag,
) -> Result<HeldOutCases> {
    let to_reference_error = |error| match error {
        ClientError::Stopped => ReferenceError::Stopped,
        other => ReferenceError::Server { url: client.to_string(), why: other.to_string() },
    };
    let client = client.fetch_model_info(stop).map_err(to_reference_error)?;
    let mut limits = ContextLimits::from_config(&target.config, None);
    limits.positions = client.get_context_length().into_iter().chain(limits.positions).min();
    let mut cases = Vec::new();
    for Prompt { kind, tokens } in prompts::generate_model_prompts(target, limits)? {
        let steps = generate_steps(&client, &tokens).map_err(to_reference_error)?;
        cases.extend((!steps.is_empty()).then_some(Case { kind, prompt: tokens, steps }));
    }
    let untested_window = limits.find_untested_window(target);
    Ok(HeldOutCases { cases, is_exact: false, untested_window, proxy_models: Vec::new() })
}

fn generate_steps(client: &Client, prompt: &[u32]) -> Result<Vec<Step>, ClientError> {
    let response = client.generate_greedy(prompt, STEP_COUNT)?;
    if response.steps.len() == STEP_COUNT {
        return Ok(response.steps);
    }
    // The server dropped the entries of partial characters. Single steps are valid up to the first such entry.
    let (mut tokens, mut steps) = (prompt.to_vec(), Vec::new());
    while steps.len() < STEP_COUNT
        && let Some(step) = client.generate_greedy(&tokens, 1)?.steps.pop()
    {
        tokens.extend(step.first().map(|&(token, _)| token));
        steps.push(step);
    }
    Ok(steps)
}
