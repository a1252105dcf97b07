//! Incremental parser that splits model output into reasoning, content and tool calls. The result is independent of
//! chunk boundaries, and a malformed call is returned as content.

mod block;
mod boundary;
mod coerce;
mod json;
mod literal;
mod markdown;
mod scan;
mod stream;
#[cfg(test)]
mod tests;
mod types;
mod xml;

use metainfer_util::exact_number;
use serde_json::{Map, Value};

pub(crate) use self::stream::{Delta, InputState, StreamParser};

const CALL_START: &str = "<tool_call>";
/// The opening marker under [`Enforcement::TaggedCalls`]. Without the newline, the grammar treats the tag as text.
const ENFORCED_CALL_START: &str = "<tool_call>\n";
const CALL_END: &str = "</tool_call>";
const FUNCTION_START: &str = "<function=";

/// The syntax of a call between `<tool_call>` and `</tool_call>`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Syntax {
    /// `{"name": ..., "arguments": {...}}`, as Qwen2.5 and Qwen3 do.
    Json,
    /// `<function=...>` with a `<parameter=...>` for each argument, as Qwen3-Coder and Qwen3.5 do.
    Xml,
}

impl Syntax {
    /// Detects the syntax that a chat template uses. The error is the reason that tools are unsupported.
    pub fn detect(template: &str) -> Result<Self, &'static str> {
        let has = |text| template.contains(text);
        if !has("tools") {
            Err("the model's chat template does not render `tools`")
        } else if has(CALL_START) && has(FUNCTION_START) && has("<parameter=") {
            Ok(Self::Xml)
        } else if has(CALL_START) && (has(r#""name""#) || has(r#"\"name\""#)) && !has("<arg_key>") {
            Ok(Self::Json)
        } else {
            Err("the model's chat template writes calls in neither of Qwen's styles, JSON and XML")
        }
    }
}

/// The tools of one request.
#[derive(Debug)]
pub(crate) struct ToolSet {
    pub syntax: Syntax,
    /// The schema of each tool's arguments, by its name.
    pub parameters: Map<String, Value>,
    /// If false, all output after the first call is dropped.
    pub parallel: bool,
    pub enforcement: Enforcement,
}

/// What a grammar constrains. Under one, calls are well-formed and need no repair.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Enforcement {
    None,
    /// Each `<tool_call>` in free text. A call without that tag is unconstrained, so it stays content.
    TaggedCalls,
    /// The whole output, which is either calls or the content of a `response_format`.
    WholeOutput,
}

impl ToolSet {
    fn get_markers(&self) -> &'static [&'static str] {
        match self.syntax {
            // Qwen3-Coder often leaves out the opening tag.
            Syntax::Xml if self.enforcement == Enforcement::None => &[CALL_START, FUNCTION_START],
            _ if self.enforcement == Enforcement::TaggedCalls => &[ENFORCED_CALL_START],
            _ => &[CALL_START],
        }
    }

    fn get_schema(&self, tool: &str) -> &Value {
        self.parameters.get(tool).unwrap_or(&Value::Null)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ToolCall {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

impl ToolCall {
    fn new(name: &str, arguments: &Value) -> Self {
        Self { name: name.to_owned(), arguments: exact_number::unmark(arguments.to_string()) }
    }
}
