//! Makes an upstream behave as the built-in engine does: it gets fields under the names that it reads, and a request
//! that its chat template rejects is retried in a form that it may accept.

use std::borrow::Cow;
use std::sync::Arc;

use metainfer_model::ReasoningEffort;
use metainfer_model::conversation::{SystemRole, fold_system_messages};
use serde_json::{Value, json};

use super::stop_strings::relay_with_stops;
use super::target::Target;
use super::{Upstream, runs_vllm_or_sglang};
use crate::protocol::body::{Message, RequestBody};
use crate::protocol::output::{BackendError, Output};
use crate::protocol::request::{Endpoint, InferenceRequest};
use crate::protocol::request_fields::{ServerKind, adapt_to_server, depends_on_server};
use crate::remote::upstream_error::RejectedFeatures;

pub(super) async fn relay_adapted(
    upstream: &Upstream,
    target: Arc<Target>,
    request: &InferenceRequest,
) -> Result<Output, BackendError> {
    let (endpoint, mut request) = (request.endpoint, Cow::Borrowed(request));
    if depends_on_server(&request.body, endpoint)
        && let Some(server) = target.find_server_kind().await
    {
        adapt_to_server(&mut request.to_mut().body, endpoint, server).map_err(BackendError::Rejected)?;
    }
    if let Some(id) = target.spec.end_of_turn_id.filter(|_| request.body.extra["ignore_eos"] != true)
        && (runs_vllm_or_sglang(&target.spec.argv)
            || matches!(target.find_server_kind().await, Some(ServerKind::Vllm | ServerKind::Sglang)))
    {
        add_stop_token(&mut request.to_mut().body.extra["stop_token_ids"], id);
    }
    let mut fallbacks = Fallbacks::new(&request.body);
    loop {
        let failure = match relay_with_stops(upstream, target.clone(), &request).await {
            Ok(output) => return Ok(output),
            Err(failure) if endpoint == Endpoint::Completions => return Err(failure.error),
            Err(failure) => failure,
        };
        let body = fallbacks.create_next_body(&request.body, failure.rejected).ok_or(failure.error)?;
        request.to_mut().body = body;
    }
}

/// vLLM and SGLang stop only at the model's `eos_token_id`, which in a tuned base model is not the end of a turn.
fn add_stop_token(stop_token_ids: &mut Value, id: u32) {
    match stop_token_ids {
        Value::Array(ids) if !ids.contains(&id.into()) => ids.push(id.into()),
        ids @ Value::Null => *ids = json!([id]),
        _ => {}
    }
}

/// The changes to a chat request that have not been tried yet. An upstream's template cannot be inspected, so its
/// error selects among them.
struct Fallbacks {
    effort: Option<ReasoningEffort>,
    remaining_efforts: std::vec::IntoIter<ReasoningEffort>,
    remaining_system_roles: std::array::IntoIter<SystemRole, 2>,
}

impl Fallbacks {
    fn new(body: &RequestBody) -> Self {
        let effort = body.extra["reasoning_effort"].as_str().and_then(|level| level.parse::<ReasoningEffort>().ok());
        let mut levels = effort.map(ReasoningEffort::list_nearest).unwrap_or_default();
        levels.retain(|level| body.extra["reasoning_effort"] != level.as_str());
        let remaining_system_roles = [SystemRole::First, SystemRole::Unsupported].into_iter();
        Self { effort, remaining_efforts: levels.into_iter(), remaining_system_roles }
    }

    fn create_next_body(&mut self, body: &RequestBody, rejected: RejectedFeatures) -> Option<RequestBody> {
        if let Some(effort) = self.effort.filter(|_| rejected.reasoning_effort) {
            let mut body = body.clone();
            // The last attempt has no level, for a model that has none.
            body.extra.as_object_mut()?.shift_remove("reasoning_effort")?;
            if let Some(level) = self.remaining_efforts.next() {
                body.extra["reasoning_effort"] = level.as_str().into();
            }
            if !effort.enables_thinking() {
                body.set_default_thinking(false);
            }
            return Some(body);
        }
        if !rejected.system_role {
            return None;
        }
        // The engine shares the folding code, and applies it to a template's JSON.
        let messages: Vec<_> = body.messages.iter().flatten().map(|message| json!(message)).collect();
        let mut variants = self.remaining_system_roles.by_ref().map(|role| fold_system_messages(&messages, role));
        let folded = variants.find(|folded| *folded != messages)?;
        Some(RequestBody { messages: Some(folded.into_iter().map(Message::from).collect()), ..body.clone() })
    }
}
