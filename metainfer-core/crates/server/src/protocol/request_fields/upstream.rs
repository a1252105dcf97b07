//! Rewrites a request for an upstream whose software is known. Each ignores the fields that it does not implement, so
//! those are renamed to an alias that it reads, or rejected here.

use serde_json::{Value, json};

use super::table::{ALL_SERVERS, LLAMA_CPP, SGLANG, VLLM};
use super::{
    Handling, PresentField, get_aliased, get_route, list_present_fields, read_schema, read_thinking_flag, set_nested,
};
use crate::protocol::body::{Message, RequestBody};
use crate::protocol::error::ApiError;
use crate::protocol::fields::Field;
use crate::protocol::request::Endpoint;

const THINKING_FLAGS: [&str; 3] = ["enable_thinking", "reasoning.enabled", "thinking.type"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerKind {
    Vllm,
    Sglang,
    LlamaCpp,
}

impl ServerKind {
    /// From the `owned_by` of an entry in `/v1/models`.
    pub fn from_owner(owner: &str) -> Option<Self> {
        match owner {
            "vllm" => Some(Self::Vllm),
            "sglang" => Some(Self::Sglang),
            "llamacpp" => Some(Self::LlamaCpp),
            _ => None,
        }
    }

    /// Its bit in the table, and its name.
    fn describe(self) -> (u8, &'static str) {
        match self {
            Self::Vllm => (VLLM, "vLLM"),
            Self::Sglang => (SGLANG, "SGLang"),
            Self::LlamaCpp => (LLAMA_CPP, "llama.cpp"),
        }
    }
}

/// False if [`adapt_to_server`] changes nothing in `body` for any server.
pub(crate) fn depends_on_server(body: &RequestBody, endpoint: Endpoint) -> bool {
    let is_portable = |present: &PresentField| get_servers(present) == ALL_SERVERS;
    let has_reasoning = |message: &Message| message.extra.get("reasoning").is_some();
    !list_present_fields(&Field::root(&body.extra), get_route(endpoint))
        .is_ok_and(|fields| fields.iter().all(is_portable))
        || body.max_tokens == Some((-1).into())
        || endpoint == Endpoint::Completions && body.extra.get("max_completion_tokens").is_some()
        || body.messages.iter().flatten().any(has_reasoning)
}

/// Gives each field of `body` a name that `server` reads.
pub(crate) fn adapt_to_server(body: &mut RequestBody, endpoint: Endpoint, server: ServerKind) -> Result<(), ApiError> {
    body.extra = rename_fields(&body.extra, endpoint, server)?;
    // Every server reads `max_tokens` on both routes. Only llama.cpp takes -1, which in a chat is the default anyway.
    match body.read_max_tokens()? {
        Some(usize::MAX) => body.set_max_tokens((endpoint == Endpoint::Completions).then(|| (-1).into())),
        limit => body.set_max_tokens(limit.map(Into::into)),
    }
    // vLLM reads both names.
    for message in body.iter_messages_mut().filter(|_| server != ServerKind::Vllm) {
        if let Some(reasoning) = message.extra.as_object_mut().and_then(|fields| fields.shift_remove("reasoning"))
            && message.reasoning.is_none()
            && message.extra["reasoning_content"].is_null()
        {
            message.extra["reasoning_content"] = reasoning;
        }
    }
    Ok(())
}

fn rename_fields(fields: &Value, endpoint: Endpoint, server: ServerKind) -> Result<Value, ApiError> {
    let (request, (server_bit, server_name)) = (Field::root(fields), server.describe());
    let mut adapted = fields.clone();
    for present in list_present_fields(&request, get_route(endpoint))? {
        let PresentField { name, field, rule } = &present;
        if get_servers(&present) & server_bit != 0 || rule.has_name("max_tokens") {
            continue;
        }
        remove_nested(&mut adapted, name);
        let synonym = rule.list_synonyms(name).find(|&(_, servers)| servers & server_bit != 0);
        let is_schema = rule.has_name("guided_json");
        if THINKING_FLAGS.contains(name) {
            if adapted["chat_template_kwargs"].get("enable_thinking").is_none() {
                set_nested(&mut adapted, "chat_template_kwargs.enable_thinking", read_thinking_flag(&request)?.into());
            }
        } else if let (Some((synonym, _)), Some((_, selected))) = (synonym, get_aliased(&request, name)?) {
            // An explicit neutral value overrides the model's own, but an empty one may be invalid there.
            if selected.value != "" && selected.value.as_array().is_none_or(|items| !items.is_empty()) {
                let value = if is_schema { read_schema(&selected)? } else { selected.value.clone() };
                set_nested(&mut adapted, synonym, value);
            }
        } else if present.is_neutral() || *name == "add_generation_prompt" && fields["continue_final_message"] == true {
            continue;
        } else if is_schema && request.get("response_format").is_none() {
            let schema = json!({"name": "answer", "schema": read_schema(field)?});
            adapted["response_format"] = json!({"type": "json_schema", "json_schema": schema});
        } else {
            let feature = if rule.handling == Handling::Refused { rule.description } else { "a feature" };
            let message =
                format!("`{name}` asks for {feature}, which the model's {server_name} server does not support");
            return Err(ApiError::unsupported(name, message));
        }
    }
    Ok(adapted)
}

/// The servers that read the field under the name that it has in the request.
fn get_servers(present: &PresentField) -> u8 {
    present.rule.list_names().find(|&(name, _)| name == present.name).map_or(0, |(_, servers)| servers)
}

/// Also removes the parent object if that leaves it empty.
fn remove_nested(body: &mut Value, name: &str) {
    let Value::Object(body) = body else { return };
    let (key, inner_key) = name.split_once('.').unwrap_or((name, ""));
    if let Some(Value::Object(parent)) = body.get_mut(key).filter(|_| !inner_key.is_empty()) {
        parent.shift_remove(inner_key);
        if !parent.is_empty() {
            return;
        }
    }
    body.shift_remove(key);
}
