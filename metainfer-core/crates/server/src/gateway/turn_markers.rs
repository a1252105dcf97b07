//! Keeps a client from bypassing the system policy by writing a chat template's turn markers itself.

use serde_json::Value;

use crate::SystemPolicy;
use crate::gateway::backend::Backend;
use crate::protocol::body::{Arguments, Content, Message, RequestBody, Role};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::request::{Endpoint, InferenceRequest};
use crate::protocol::typed_json::JsonType;

/// Markers of Gemma, Llama 2 and Mistral, which do not have the form `<|name|>`.
const OTHER_MARKERS: [&str; 5] = ["<start_of_turn>", "<|turn>", "<<SYS>>", "[INST]", "[SYSTEM_PROMPT]"];
/// Parts of the names of control tokens for fill-in-the-middle, edit prediction and document boundaries.
const NON_TURN_NAMES: &str =
    "fim prefix middle suffix file repo endoftext startoftext of_text of▁sentence cursor editable_region think tool";
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "function", "ipython"];
const MAX_MARKER_BYTES: usize = 48;
/// Inside a marker, it keeps a tokenizer from matching the control token.
const ZERO_WIDTH_SPACE: char = '\u{200b}';

/// Under `replace` a raw prompt may open no turn, and under `strip` no system turn.
pub(crate) fn enforce_system_policy(
    policy: SystemPolicy,
    request: &mut InferenceRequest,
    backend: &Backend,
) -> Result<(), ApiError> {
    reject_prompt_overrides(policy, request)?;
    if !matches!(policy, SystemPolicy::Replace | SystemPolicy::Strip) {
        return Ok(());
    }
    let vocabulary = Vocabulary::of(backend);
    match request.endpoint {
        Endpoint::Completions => {
            let model_markers = vocabulary.as_ref().map(Vocabulary::list_markers).unwrap_or_default();
            let checker = PromptChecker { policy, vocabulary, model_markers };
            ["prompt", "suffix", "prompt_embeds"].into_iter().try_for_each(|field| {
                checker.check_value(&request.body.extra[field], field == "prompt_embeds").map_err(|reason| {
                    let message = format!("`{field}` {reason}, which the system policy `{policy}` does not allow");
                    ApiError::invalid_value(field, message)
                })
            })
        }
        // The built-in engine tokenizes markers in a chat as text. vLLM and llama.cpp make control tokens of them.
        Endpoint::Chat if vocabulary.is_some() => Ok(()),
        Endpoint::Chat => {
            check_roles(policy, &request.body)?;
            request.body.iter_messages_mut().for_each(expose_markers);
            request.body.rewrite_text(&|text| escape_text(policy, text));
            Ok(())
        }
    }
}

/// These fields replace the rendered chat, or cut off the system prompt at its start.
fn reject_prompt_overrides(policy: SystemPolicy, request: &InferenceRequest) -> Result<(), ApiError> {
    let fields: &[&str] = match (policy, request.endpoint) {
        (SystemPolicy::Keep, _) | (_, Endpoint::Completions) => &[],
        (SystemPolicy::Strip, _) => &["chat_template", "input_ids"],
        _ => &["chat_template", "input_ids", "truncate_prompt_tokens"],
    };
    let Some(&field) = fields.iter().find(|&&field| !request.body.extra[field].is_null()) else { return Ok(()) };
    let message = format!("`{field}` could bypass the system policy `{policy}`, and is not allowed");
    Err(ApiError::invalid_value(field, message))
}

struct PromptChecker<'a> {
    policy: SystemPolicy,
    vocabulary: Option<Vocabulary<'a>>,
    model_markers: Vec<String>,
}

impl PromptChecker<'_> {
    fn check_value(&self, value: &Value, is_opaque: bool) -> Result<(), String> {
        match value {
            Value::Null => Ok(()),
            _ if is_opaque => Err("cannot be checked for chat turns".to_owned()),
            Value::String(text) => self.check_text(text),
            Value::Array(items) if items.iter().any(Value::is_number) => match &self.vocabulary {
                Some(vocabulary) => self.check_text(&vocabulary.decode(items)),
                None => Err("has token ids that cannot be checked for chat turns".to_owned()),
            },
            Value::Array(items) => items.iter().try_for_each(|item| self.check_value(item, false)),
            Value::Object(fields) => fields.values().try_for_each(|field| self.check_value(field, false)),
            _ => Ok(()),
        }
    }

    fn check_text(&self, text: &str) -> Result<(), String> {
        let is_forbidden = |&(start, marker): &(usize, &str)| {
            self.policy == SystemPolicy::Replace || opens_system_turn(marker, &text[start + marker.len()..])
        };
        match find_markers(text, &self.model_markers).find(is_forbidden) {
            Some((_, marker)) => Err(format!("has the chat turn marker `{marker}`")),
            None => Ok(()),
        }
    }
}

/// Each turn marker in `text`, with its offset.
fn find_markers<'a>(text: &'a str, model_markers: &'a [String]) -> impl Iterator<Item = (usize, &'a str)> {
    text.match_indices(['<', '[']).filter_map(move |(start, _)| {
        let rest = &text[start..];
        let mut known = OTHER_MARKERS.into_iter().chain(model_markers.iter().map(String::as_str));
        Some((start, known.find(|marker| rest.starts_with(marker)).or_else(|| match_delimited_marker(rest))?))
    })
}

/// The `<|name|>` that `text` starts with. A name that is not known to be harmless counts as a turn marker.
fn match_delimited_marker(text: &str) -> Option<&str> {
    let (opening, closing) =
        [("<|", "|>"), ("<｜", "｜>")].into_iter().find(|(opening, _)| text.starts_with(opening))?;
    let rest = &text[opening.len()..];
    let is_name_character = |character: &char| character.is_ascii_alphanumeric() || "_▁".contains(*character);
    let length = rest.chars().take(MAX_MARKER_BYTES).take_while(is_name_character).map(char::len_utf8).sum();
    let is_marker = length > 0 && rest[length..].starts_with(closing) && is_turn_name(&rest[..length]);
    is_marker.then(|| &text[..opening.len() + length + closing.len()])
}

fn is_turn_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    !NON_TURN_NAMES.split(' ').any(|part| name.contains(part))
}

fn opens_system_turn(marker: &str, following_text: &str) -> bool {
    let following_text = following_text.trim_start().as_bytes();
    let is_role =
        |role: &str| following_text.get(..role.len()).is_some_and(|start| start.eq_ignore_ascii_case(role.as_bytes()));
    let marker = marker.to_ascii_lowercase();
    marker.contains("sys") || marker.contains("developer") || is_role("system") || is_role("developer")
}

/// Templates write a role as it is, directly after a turn marker.
fn check_roles(policy: SystemPolicy, body: &RequestBody) -> Result<(), ApiError> {
    let mut roles = body.messages.iter().flatten().filter_map(|message| message.role.as_ref().map(Role::as_str));
    let is_known = |role: &str| ROLES.iter().any(|known| known.eq_ignore_ascii_case(role.trim()));
    let Some(role) = roles.find(|role| !is_known(role)) else { return Ok(()) };
    let message =
        format!("the role {:?} could bypass the system policy `{policy}`, and is not allowed", create_excerpt(role));
    Err(ApiError::invalid_value("messages", message))
}

/// Rewrites the parts of `message` in which a marker appears only once the upstream has decoded or joined them.
fn expose_markers(message: &mut Message) {
    let has_marker = |text: &str| find_markers(text, &[]).next().is_some();
    for call in message.iter_calls_mut() {
        if let Some(Arguments::Text(text)) = &call.arguments
            && text.contains("\\u")
        {
            let decoded = Arguments::parse(text);
            // The upstream's parser may accept what this one rejects, such as `NaN`, and decode a marker from it.
            if decoded.get(Arguments::MALFORMED_KEY).is_some() || has_marker(&decoded.to_string()) {
                call.arguments = Some(Arguments::Parsed(decoded));
            }
        }
    }
    let Some(Content::Parts(parts)) = &mut message.content else { return };
    if has_marker(&parts.iter().filter_map(|part| part.text.as_deref()).collect::<String>()) {
        parts.dedup_by(|later, earlier| match (&later.text, &mut earlier.text) {
            (Some(text), Some(joined)) => {
                joined.extend(["\n", text]);
                true
            }
            _ => false,
        });
    }
}

/// `text` with the markers that `policy` forbids escaped, or `None` if it has none.
fn escape_text(policy: SystemPolicy, text: &str) -> Option<String> {
    let is_forbidden = |&(start, marker): &(usize, &str)| {
        let following_text = &text[start + marker.len()..];
        // The role may come from the next string, or after a JSON escape.
        let may_hide_role = following_text.trim_start().chars().next().is_none_or(|character| character == '\\');
        policy == SystemPolicy::Replace || may_hide_role || opens_system_turn(marker, following_text)
    };
    let (mut escaped, mut copied_length) = (String::new(), 0);
    for (start, _) in find_markers(text, &[]).filter(is_forbidden) {
        escaped += &text[copied_length..=start];
        escaped.push(ZERO_WIDTH_SPACE);
        copied_length = start + 1;
    }
    (copied_length > 0).then(|| escaped + &text[copied_length..])
}

/// The tokenizer and chat template of a model on the built-in engine.
#[cfg(feature = "engine")]
struct Vocabulary<'a>(&'a metainfer_engine::Engine);

#[cfg(feature = "engine")]
impl<'a> Vocabulary<'a> {
    fn of(backend: &'a Backend) -> Option<Self> {
        backend.engine().map(Self)
    }

    /// The bracketed words of the chat template that are single tokens, whatever their form.
    fn list_markers(&self) -> Vec<String> {
        let template = self.0.get_tool_template().unwrap_or_default();
        let candidates = template.match_indices(['<', '[']).filter_map(|(start, bracket)| {
            let length = template[start..].find(if bracket == "<" { '>' } else { ']' })? + 1;
            Some(&template[start..start + length]).filter(|text| {
                length <= MAX_MARKER_BYTES && text.contains(char::is_alphabetic) && !text.contains([' ', '\'', '"'])
            })
        });
        let candidates: std::collections::BTreeSet<_> = candidates.filter(|text| is_turn_name(text)).collect();
        let is_token = |text: &&str| {
            let tokens = self.0.tokenize(text).unwrap_or_default();
            tokens.into_iter().any(|token| self.0.token_bytes(token) == text.as_bytes())
        };
        candidates.into_iter().filter(is_token).map(str::to_owned).collect()
    }

    /// Only the first or the last `max_seq` tokens can reach the model. Invalid ids are left for the engine to reject.
    fn decode(&self, items: &[Value]) -> String {
        let max_seq = self.0.info().max_seq;
        let (head, rest) = items.split_at(items.len().min(max_seq));
        let items = head.iter().chain(&rest[rest.len().saturating_sub(max_seq)..]);
        let tokens = items.filter_map(|item| u32::try_from(item.as_f64()? as u64).ok());
        String::from_utf8_lossy(&tokens.flat_map(|token| self.0.token_bytes(token)).collect::<Vec<_>>()).into_owned()
    }
}

/// A build without the engine has only upstreams.
#[cfg(not(feature = "engine"))]
struct Vocabulary<'a>(&'a std::convert::Infallible);

#[cfg(not(feature = "engine"))]
impl Vocabulary<'_> {
    fn of(_: &Backend) -> Option<Self> {
        None
    }

    fn list_markers(&self) -> Vec<String> {
        match *self.0 {}
    }

    fn decode(&self, _: &[Value]) -> String {
        match *self.0 {}
    }
}
