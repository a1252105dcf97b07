//! Per-model request policy: system messages, stop sequences and the output token limit.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::protocol::body::{Content, Message, RequestBody, Role, Stop};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::Field;
use crate::protocol::request::{DEFAULT_MAX_TOKENS, Endpoint, InferenceRequest, MAX_STOP_BYTES};

/// Half of the engine's limit, which leaves room for the request's stop sequences.
const MAX_STOPS: usize = 32;

/// How the client's system and developer messages are handled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase")]
pub enum SystemPolicy {
    /// They are passed to the model.
    #[default]
    Keep,
    /// They are dropped, and so is the template's own default.
    Strip,
    /// They are dropped, and the system prompt comes first.
    Replace,
    /// They follow the system prompt, in one message.
    Prepend,
}

impl fmt::Display for SystemPolicy {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Keep => "keep",
            Self::Strip => "strip",
            Self::Replace => "replace",
            Self::Prepend => "prepend",
        })
    }
}

/// The error for a string that is not a [`SystemPolicy`] name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is no system policy; choose keep, strip, replace or prepend")]
pub struct ParsePolicyError(String);

impl FromStr for SystemPolicy {
    type Err = ParsePolicyError;

    fn from_str(text: &str) -> Result<Self, ParsePolicyError> {
        let mut all = [Self::Keep, Self::Strip, Self::Replace, Self::Prepend].into_iter();
        all.find(|policy| policy.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| ParsePolicyError(create_excerpt(text)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub system: SystemPolicy,
    pub system_prompt: Option<String>,
    pub stop: Vec<String>,
    pub max_output_tokens: Option<usize>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PolicyError {
    #[error("the system policy `{system}` needs a `system_prompt`")]
    MissingSystemPrompt { system: SystemPolicy },
    #[error("`stop` has {count} strings, and the limit is {MAX_STOPS}")]
    TooManyStops { count: usize },
    #[error("a `stop` must have 1 to {MAX_STOP_BYTES} bytes, and {:?} does not", create_excerpt(stop))]
    InvalidStopLength { stop: String },
    #[error("`max_output_tokens` must be more than 0")]
    ZeroOutputLimit,
}

impl Policy {
    pub(crate) fn check(&self) -> Result<(), PolicyError> {
        if matches!(self.system, SystemPolicy::Replace | SystemPolicy::Prepend) && self.get_prompt().trim().is_empty() {
            return Err(PolicyError::MissingSystemPrompt { system: self.system });
        }
        if self.stop.len() > MAX_STOPS {
            return Err(PolicyError::TooManyStops { count: self.stop.len() });
        }
        if let Some(stop) = self.stop.iter().find(|stop| !(1..=MAX_STOP_BYTES).contains(&stop.len())) {
            return Err(PolicyError::InvalidStopLength { stop: stop.clone() });
        }
        if self.max_output_tokens == Some(0) { Err(PolicyError::ZeroOutputLimit) } else { Ok(()) }
    }

    pub(crate) fn list_warnings(&self) -> Vec<String> {
        let is_bare =
            |stop: &&String| stop.chars().all(|character| character.is_alphanumeric() || " _".contains(character));
        let bare = self.stop.iter().filter(is_bare).map(|stop| {
            let anchored = format!("\n{}:", stop.trim());
            format!("the stop {stop:?} is a bare word, and will cut ordinary code and prose short; try {anchored:?}")
        });
        let unused = (self.system == SystemPolicy::Keep && self.system_prompt.is_some())
            .then(|| "`system_prompt` is unused under the system policy `keep`; choose replace or prepend".to_owned());
        bare.chain(unused).collect()
    }

    pub(crate) fn apply(&self, request: &mut InferenceRequest) -> Result<(), ApiError> {
        if request.endpoint == Endpoint::Chat {
            self.apply_system_policy(&mut request.body)?;
            // A preceding gateway signals its `strip` policy with an empty system message.
            let is_signal = |first: &Message| {
                first.role == Some(Role::System)
                    && matches!(&first.content, Some(Content::Text(text)) if text.is_empty())
            };
            let was_stripped = request.via.len() > 1 && request.body.messages.iter().flatten().take(1).any(is_signal);
            request.is_system_stripped = self.system == SystemPolicy::Strip || was_stripped;
        }
        self.add_stops(&mut request.body)?;
        self.limit_max_tokens(request)
    }

    fn get_prompt(&self) -> &str {
        self.system_prompt.as_deref().unwrap_or_default()
    }

    fn apply_system_policy(&self, body: &mut RequestBody) -> Result<(), ApiError> {
        let root = Field::root(&body.extra);
        let field = root.locate("messages", &Value::Null);
        let system_text = self.build_system_text(root.require("messages", &body.messages)?, &field)?;
        let messages = body.messages.get_or_insert_default();
        match self.system {
            SystemPolicy::Keep => {}
            SystemPolicy::Prepend => messages.retain(|message| !is_system(message)),
            SystemPolicy::Strip | SystemPolicy::Replace => {
                messages.retain(|message| !is_system(message) && message.role != Some(Role::LateSystem));
                if messages.is_empty() {
                    let reason = "must hold a message other than a system one";
                    return Err(field.invalid(&format!("{reason}, as the system policy is `{}`", self.system)));
                }
            }
        }
        // Templates do not know OpenAI's newer name for the system role.
        for message in messages.iter_mut().filter(|message| message.role == Some(Role::Developer)) {
            message.role = Some(Role::System);
        }
        merge_leading_system_messages(messages);
        // Some templates reject two user messages in a row.
        messages.dedup_by(|current, previous| match (&current.content, &mut previous.content) {
            (Some(Content::Text(text)), Some(Content::Text(joined)))
                if current.role == Some(Role::LateSystem) && previous.role == Some(Role::User) =>
            {
                joined.extend(["\n\n", text]);
                true
            }
            _ => false,
        });
        if let Some(text) = system_text {
            messages.insert(0, Message::new(Role::System, text));
        }
        Ok(())
    }

    /// The system message that replaces the client's.
    fn build_system_text(&self, messages: &[Message], field: &Field) -> Result<Option<String>, ApiError> {
        let mut text = self.get_prompt().to_owned();
        match self.system {
            SystemPolicy::Keep => return Ok(None),
            // A template adds its default only when there is no system message at all.
            SystemPolicy::Strip => text.clear(),
            SystemPolicy::Replace => {}
            SystemPolicy::Prepend => {
                for (index, message) in messages.iter().enumerate().filter(|(_, message)| is_system(message)) {
                    let content = read_text(message, &field.locate_item(index, &message.extra))?;
                    if !content.is_empty() {
                        text.extend(["\n\n", &content]);
                    }
                }
            }
        }
        Ok(Some(text))
    }

    fn add_stops(&self, body: &mut RequestBody) -> Result<(), ApiError> {
        if !self.stop.is_empty() {
            let requested = Field::root(&body.extra).validate("stop", &body.stop)?.map_or(&[][..], Stop::as_slice);
            let requested = requested.iter().filter(|stop| !stop.is_empty() && !self.stop.contains(stop));
            body.stop = Some(Stop::List(requested.chain(&self.stop).cloned().collect()));
        }
        Ok(())
    }

    fn limit_max_tokens(&self, request: &mut InferenceRequest) -> Result<(), ApiError> {
        let Some(limit) = self.max_output_tokens else { return Ok(()) };
        let requested = request.body.read_max_tokens()?;
        let default = if request.endpoint == Endpoint::Chat { limit } else { DEFAULT_MAX_TOKENS };
        request.has_soft_token_limit |= request.endpoint == Endpoint::Chat && requested.is_none();
        request.body.set_max_tokens(Some(requested.unwrap_or(default).min(limit).into()));
        Ok(())
    }
}

/// Some templates reject a system message that is not first.
fn merge_leading_system_messages(messages: &mut Vec<Message>) {
    let leading = messages.iter().take_while(|message| message.role == Some(Role::System));
    if leading.clone().count() > 1 {
        let texts: Vec<_> =
            leading.map_while(|message| read_text(message, &Field::root(&message.extra)).ok()).collect();
        if texts.len() > 1 {
            messages.splice(..texts.len(), [Message::new(Role::System, texts.join("\n\n"))]);
        }
    }
}

/// Case-insensitive, since some templates render any role verbatim.
fn is_system(message: &Message) -> bool {
    let role = message.role.as_ref().map_or("", Role::as_str).trim();
    role.eq_ignore_ascii_case("system") || role.eq_ignore_ascii_case("developer")
}

fn read_text(message: &Message, field: &Field) -> Result<String, ApiError> {
    let content = field.require("content", &message.content)?;
    content.join_text(&field.locate("content", &Value::Null), |part, field| field.require("text", &part.text).cloned())
}
