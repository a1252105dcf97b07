//! Converts Responses tools to chat functions, and records the mapping back to the client's tool names.

use std::collections::HashMap;

use serde_json::{Map, Value, json};

use crate::protocol::body::{Arguments, Function, ToolChoice};
use crate::protocol::chat_builder;
use crate::protocol::chat_builder::{read_name, read_str};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::Field;

/// The one argument of the function that represents a custom tool.
const INPUT: &str = "input";

/// A tool as the client declared it.
pub(super) struct Origin {
    pub namespace: Option<String>,
    pub name: String,
    /// The tool takes free text instead of JSON.
    pub is_custom: bool,
    index: usize,
}

/// Keyed by the flattened name in the prompt.
pub(super) type Origins = HashMap<String, Origin>;

#[derive(Default)]
pub(super) struct Tools {
    pub functions: Vec<Function>,
    pub origins: Origins,
}

impl Tools {
    pub fn add_all(&mut self, tools: &Field) -> Result<(), ApiError> {
        for tool in tools.items()? {
            match &*read_str(&tool, "type")? {
                "namespace" => {
                    let namespace = read_name(&tool)?;
                    // Chat has no namespaces, so this is prepended to the first tool's description.
                    let mut prefix = tool.optional("description", Field::text)?.filter(|text| !text.is_empty());
                    for inner in tool.required("tools")?.items()? {
                        self.add(&inner, Some(&namespace), prefix.take())?;
                    }
                }
                // Codex sends these by default, and works without them.
                "web_search" | "tool_search" => {}
                _ => self.add(&tool, None, None)?,
            }
        }
        Ok(())
    }

    fn add(&mut self, tool: &Field, namespace: Option<&str>, prefix: Option<&str>) -> Result<(), ApiError> {
        let is_custom = match &*read_str(tool, "type")? {
            "function" => false,
            "custom" => true,
            other => return Err(tool.unsupported(&format!("the built-in tool `{}`", create_excerpt(other)))),
        };
        let name = read_name(tool)?;
        let flat = flatten_name(namespace, &name);
        let mut function = chat_builder::convert_tool(&flat, tool, "parameters")?;
        if is_custom {
            function.parameters = Some(build_custom_schema(tool)?);
        }
        if let (Some(prefix), Some(description)) = (prefix, &mut function.description) {
            description.insert_str(0, &format!("{prefix}\n\n"));
        }
        let index = match self.origins.get(&flat) {
            None => {
                self.functions.push(function);
                self.functions.len() - 1
            }
            Some(previous) if previous.name == name => {
                self.functions[previous.index] = function;
                previous.index
            }
            Some(_) => return Err(tool.invalid(&format!("and another tool would both be called {flat:?}"))),
        };
        self.origins.insert(flat, Origin { namespace: namespace.map(str::to_owned), name, is_custom, index });
        Ok(())
    }

    /// Chat's `tool_choice`. A list of allowed tools drops the others.
    pub fn convert_choice(&mut self, choice: &Field) -> Result<ToolChoice, ApiError> {
        if choice.value.is_string() {
            return self.convert_mode(choice);
        }
        match &*read_str(choice, "type")? {
            "function" | "custom" => chat_builder::choose_named(choice, &self.functions, read_flat_name(choice)?),
            "allowed_tools" => {
                let mut allowed = vec![false; self.functions.len()];
                for tool in choice.required("tools")?.items()? {
                    let origin = self.origins.get(&read_flat_name(&tool)?);
                    allowed[origin.ok_or_else(|| tool.invalid("is not in `tools`"))?.index] = true;
                }
                let mut allowed = allowed.into_iter();
                self.functions.retain(|_| allowed.next() == Some(true));
                self.convert_mode(&choice.required("mode")?)
            }
            other => Err(choice.unsupported(&format!("a call of the built-in tool `{}`", create_excerpt(other)))),
        }
    }

    fn convert_mode(&self, mode: &Field) -> Result<ToolChoice, ApiError> {
        match mode.text()? {
            "auto" => Ok(ToolChoice::Auto),
            "none" => Ok(ToolChoice::None),
            "required" => chat_builder::choose_required(mode, &self.functions),
            _ => Err(mode.expected("auto, none or required")),
        }
    }
}

/// A grammar is included in the description, and is not enforced.
fn build_custom_schema(tool: &Field) -> Result<Map<String, Value>, ApiError> {
    let mut text = "The tool's whole input, as plain text.".to_owned();
    if let Some(format) = tool.get("format")
        && read_str(&format, "type")? == "grammar"
    {
        let (syntax, grammar) = (read_str(&format, "syntax")?, read_str(&format, "definition")?);
        text += &format!(" It must follow this {syntax} grammar:\n{grammar}");
    }
    let properties = json!({INPUT: {"type": "string", "description": text}});
    let keywords = [("type", json!("object")), ("properties", properties), ("required", json!([INPUT]))];
    Ok(keywords.into_iter().map(|(keyword, value)| (keyword.to_owned(), value)).collect())
}

pub(super) fn wrap_custom_input(input: &str) -> Arguments {
    Arguments::Parsed(json!({INPUT: input}))
}

/// Arguments of any other shape are returned unchanged, for the tool to validate.
pub(super) fn unwrap_custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[INPUT].as_str().unwrap_or(arguments).to_owned()
}

/// The flattened name of the tool that a call or a tool choice refers to.
pub(super) fn read_flat_name(item: &Field) -> Result<String, ApiError> {
    let name = read_name(item)?;
    Ok(flatten_name(item.optional("namespace", Field::text)?, &name))
}

fn flatten_name(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        // Where Codex puts the tools that have no namespace of their own.
        None | Some("" | "functions") => name.to_owned(),
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
    }
}
