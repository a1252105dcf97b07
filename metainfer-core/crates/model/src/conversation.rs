//! Adapts a conversation to what a chat template accepts. The engine applies this to its own template, and the gateway
//! to an upstream's.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

/// How much a model should reason before it answers, in increasing order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum ReasoningEffort {
    /// Turns reasoning off.
    None,
    /// Turns reasoning off, unless the template has such a level.
    Minimal,
    /// `low`.
    Low,
    /// `medium`.
    Medium,
    /// `high`.
    High,
    /// `xhigh`.
    ExtraHigh,
    /// `max`.
    Max,
}

impl ReasoningEffort {
    const ALL: [Self; 7] = [Self::None, Self::Minimal, Self::Low, Self::Medium, Self::High, Self::ExtraHigh, Self::Max];

    /// Its name in requests and templates.
    pub fn as_str(self) -> &'static str {
        ["none", "minimal", "low", "medium", "high", "xhigh", "max"][self as usize]
    }

    /// The value of a template's `enable_thinking`.
    #[doc(hidden)]
    pub fn enables_thinking(self) -> bool {
        self > Self::Minimal
    }

    /// The levels that can replace this one, nearest first, starting with itself. A tie goes to the higher level.
    #[doc(hidden)]
    pub fn list_nearest(self) -> Vec<Self> {
        let mut levels = Self::ALL.to_vec();
        levels.retain(|level| *level != Self::None || !self.enables_thinking());
        levels.sort_by_key(|&level| ((level as usize).abs_diff(self as usize), level < self));
        levels
    }
}

impl fmt::Display for ReasoningEffort {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

/// The text is not a valid [`ReasoningEffort`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected none, minimal, low, medium, high, xhigh or max")]
#[non_exhaustive]
pub struct ParseEffortError;

impl FromStr for ReasoningEffort {
    type Err = ParseEffortError;

    fn from_str(text: &str) -> Result<Self, ParseEffortError> {
        match text {
            // Aliases from llama.cpp (`off`) and Codex (`ultra`, `persistent`).
            "off" => Ok(Self::None),
            "ultra" | "persistent" => Ok(Self::Max),
            _ => Self::ALL.into_iter().find(|level| level.as_str() == text).ok_or(ParseEffortError),
        }
    }
}

/// Where a template accepts a system message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SystemRole {
    First,
    Unsupported,
}

/// Converts the system messages that `system_role` disallows to user messages, and merges adjacent messages with the
/// same role. Order is preserved, so a cached prefix stays valid.
pub fn fold_system_messages(messages: &[Value], system_role: SystemRole) -> Vec<Value> {
    let mut folded: Vec<Value> = Vec::with_capacity(messages.len());
    for message in messages {
        let mut message = message.clone();
        let is_opening = folded.last().is_none_or(|previous| previous["role"] == "system");
        if message["role"] == "system" && !(is_opening && system_role == SystemRole::First) {
            message["role"] = "user".into();
        }
        let previous = folded.last_mut().filter(|previous| can_join(previous, &message));
        match (previous.and_then(|previous| previous.get_mut("content")), &message["content"]) {
            (Some(Value::String(joined)), Value::String(text)) => {
                joined.extend([if joined.is_empty() { "" } else { "\n\n" }, text]);
            }
            _ => folded.push(message),
        }
    }
    folded
}

/// Messages with further fields, such as `name` or `tool_calls`, stay separate.
fn can_join(first: &Value, second: &Value) -> bool {
    let is_plain = |message: &Value| message.as_object().is_some_and(|fields| fields.len() == 2);
    first["role"] == second["role"] && first["role"] != "tool" && is_plain(first) && is_plain(second)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn nearest_effort_prefers_higher_level_and_never_disables_reasoning() {
        let list_names = |level: ReasoningEffort| level.list_nearest().into_iter().map(ReasoningEffort::as_str);
        assert!(list_names(ReasoningEffort::High).eq(["high", "xhigh", "medium", "max", "low", "minimal"]));
        assert!(list_names(ReasoningEffort::None).take(3).eq(["none", "minimal", "low"]));
    }

    #[test]
    fn folding_preserves_message_order() {
        let create_messages = |turns: &[(&str, &str)]| -> Vec<Value> {
            turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect()
        };
        let messages = create_messages(&[
            ("system", "a"),
            ("system", "b"),
            ("user", "c"),
            ("tool", "d"),
            ("tool", "e"),
            ("system", "f"),
            ("user", "g"),
        ]);
        let tail = [("tool", "d"), ("tool", "e"), ("user", "f\n\ng")];
        let expected = [&[("system", "a\n\nb"), ("user", "c")][..], &tail].concat();
        assert_eq!(fold_system_messages(&messages, SystemRole::First), create_messages(&expected));
        let expected = [&[("user", "a\n\nb\n\nc")][..], &tail].concat();
        assert_eq!(fold_system_messages(&messages, SystemRole::Unsupported), create_messages(&expected));
    }
}
