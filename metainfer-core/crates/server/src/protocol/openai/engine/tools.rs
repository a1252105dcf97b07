//! A request's `tools`, `tool_choice` and `response_format`.

use serde_json::{Value, json};

use crate::protocol::body::{self, Function, RequestBody, ToolChoice};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::Field;
use crate::tool_parser::{Enforcement, Syntax, ToolSet};

const MAX_TOOLS: usize = 512;
const MAX_NAME_BYTES: usize = 256;

/// The tools that are rendered into the prompt. Never empty.
#[derive(Debug, PartialEq)]
pub(super) struct Tools {
    pub list: Vec<Tool>,
    pub choice: Choice,
    pub parallel: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Tool {
    pub name: String,
    /// The schema of its arguments.
    pub parameters: Value,
    pub strict: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    Auto,
    Required,
    /// Exactly one call of the tool at this index.
    Named(usize),
}

impl Tools {
    /// `None` if there are no tools or `tool_choice` is none.
    pub fn read(body: &RequestBody) -> Result<Option<Self>, ApiError> {
        let root = Field::root(&body.extra);
        let tools = root.validate("tools", &body.tools)?.map_or(&[][..], Vec::as_slice);
        let list = read_tools(tools, &root.locate("tools", &Value::Null))?;
        let choice = match root.validate("tool_choice", &body.tool_choice)? {
            None | Some(ToolChoice::Auto) => Some(Choice::Auto),
            Some(ToolChoice::None) => None,
            Some(ToolChoice::Required) if list.is_empty() => {
                return Err(root
                    .locate("tool_choice", &Value::Null)
                    .invalid("requires a call, but there are no `tools`"));
            }
            Some(ToolChoice::Required) => Some(Choice::Required),
            Some(ToolChoice::Named(tool)) => {
                Some(Choice::Named(find_tool(tool, &root.locate("tool_choice", &tool.extra), &list)?))
            }
        };
        let parallel = root.validate("parallel_tool_calls", &body.parallel_tool_calls)? != Some(&false);
        Ok(choice.filter(|_| !list.is_empty()).map(|choice| Self { list, choice, parallel }))
    }

    pub fn into_tool_set(self, syntax: Syntax, enforcement: Enforcement) -> ToolSet {
        let parameters = self.list.into_iter().map(|tool| (tool.name, tool.parameters)).collect();
        ToolSet { syntax, parameters, parallel: self.parallel, enforcement }
    }
}

fn read_tools(items: &[body::Tool], field: &Field) -> Result<Vec<Tool>, ApiError> {
    if items.len() > MAX_TOOLS {
        return Err(field.invalid(&format!("has {} tools, and the limit is {MAX_TOOLS}", items.len())));
    }
    let mut tools: Vec<Tool> = Vec::new();
    for (index, item) in items.iter().enumerate() {
        let field = field.locate_item(index, &item.extra);
        let tool = read_tool(item, &field)?;
        if tools.iter().any(|previous| previous.name == tool.name) {
            return Err(field.invalid(&format!("has the name of an earlier tool, {:?}", create_excerpt(&tool.name))));
        }
        tools.push(tool);
    }
    Ok(tools)
}

fn read_tool(tool: &body::Tool, field: &Field) -> Result<Tool, ApiError> {
    let (function, field) = read_function(tool, field)?;
    let name = field.require("name", &function.name)?.clone();
    // The XML syntax cannot represent these.
    let is_forbidden =
        |character: char| character.is_whitespace() || character.is_control() || "<>".contains(character);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(is_forbidden) {
        let description = format!("a name of 1 to {MAX_NAME_BYTES} bytes, without spaces, `<` or `>`");
        return Err(field.locate("name", &name.into()).expected(&description));
    }
    let schema = field.validate("parameters", &function.parameters)?.filter(|schema| !schema.is_empty());
    let mut parameters = schema.map_or_else(|| json!({"additionalProperties": false}), |schema| schema.clone().into());
    parameters["type"] = "object".into();
    Ok(Tool { name, parameters, strict: field.validate("strict", &function.strict)? == Some(&true) })
}

fn read_function<'a>(tool: &'a body::Tool, field: &'a Field<'a>) -> Result<(&'a Function, Field<'a>), ApiError> {
    field.object()?;
    if let Some(other) = field.validate("type", &tool.kind)?.filter(|&kind| kind != "function") {
        return Err(field.unsupported(&format!("`{}` in place of a function", create_excerpt(other))));
    }
    let function = field.require("function", &tool.function)?;
    Ok((function, field.locate("function", &function.extra)))
}

/// The index of the tool that the `tool_choice` object `choice` names.
fn find_tool(choice: &body::Tool, field: &Field, tools: &[Tool]) -> Result<usize, ApiError> {
    let (function, field) = read_function(choice, field)?;
    let index = field.read_scalar("name", &function.name, |name| {
        let index = tools.iter().position(|tool| *name.value == *tool.name);
        index.ok_or_else(|| name.expected("the name of one of the `tools`"))
    })?;
    index.ok_or_else(|| field.locate("name", &Value::Null).invalid("is required"))
}

/// The JSON schema of a `response_format`, or `None` for plain text.
pub(super) fn read_response_schema(format: &Field) -> Result<Option<Value>, ApiError> {
    if format.object()?.is_empty() {
        return Ok(None);
    }
    let kind = format.required("type")?;
    match kind.text()? {
        "text" => Ok(None),
        "json_object" => Ok(Some(json!({"type": "object"}))),
        "json_schema" => {
            let definition = format.required("json_schema")?;
            definition.object()?;
            Ok(Some(definition.required("schema")?.value.clone()))
        }
        _ => Err(kind.expected("text, json_object or json_schema")),
    }
}
