//! Translates a Messages request to a chat body.

use std::collections::HashMap;

use metainfer_model::ReasoningEffort;
use serde_json::{Number, Value};

use super::response::MessageWriter;
use crate::protocol::body::{Arguments, Function, Part, RequestBody, Stop, ToolChoice};
use crate::protocol::chat_builder::{ChatBuilder, read_name, read_str};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::protocol::fields::Field;
use crate::protocol::request_fields::read_thinking_flag;
use crate::protocol::translator::Translator;
use crate::protocol::{ApiFormat, Encoder, chat_builder};

/// Claude Code starts its system prompt with this line. It varies by conversation, which defeats prefix caching.
const BILLING_PREFIX: &str = "x-anthropic-billing-header:";

pub(in crate::protocol) fn translate(request: &Field) -> Result<(RequestBody, Encoder), ApiError> {
    let mut converter = Converter {
        chat: ChatBuilder::new(request, ApiFormat::Anthropic)?,
        enabled: HashMap::new(),
        defined: Vec::new(),
    };
    if let Some(system) = request.get("system") {
        converter.push_system(&system)?;
    }
    let messages = request.required("messages")?;
    for message in messages.items()? {
        converter.push_message(&message)?;
    }
    if converter.chat.ends_with_assistant() {
        converter.chat.body.extra["continue_final_message"] = true.into();
        converter.chat.body.extra["add_generation_prompt"] = false.into();
    }
    converter.set_tools(request)?;

    let mut chat = converter.chat;
    let stops = |field: &Field| field.items()?.map(|stop| Ok(stop.text()?.to_owned())).collect();
    let stops: Vec<String> = request.optional("stop_sequences", stops)?.unwrap_or_default();
    if !stops.is_empty() {
        if let Some(stop) = request.get("stop") {
            return Err(stop.invalid("cannot be combined with `stop_sequences`"));
        }
        chat.body.stop = Some(Stop::List(stops.clone()));
    }
    // Anthropic's own effort does not turn reasoning on.
    let from_effort = chat.effort.filter(|_| request.get("reasoning_effort").is_some());
    let is_thinking = read_thinking_flag(request)?.or(from_effort.map(ReasoningEffort::enables_thinking));
    chat.set_thinking(is_thinking.unwrap_or(false));
    // Claude Code's budget is one below `max_tokens`. Some upstreams reject a budget, and that one limits nothing.
    let (budget, limit) =
        (chat.body.extra["thinking_token_budget"].as_u64(), chat.body.max_tokens.as_ref().and_then(Number::as_u64));
    if budget.zip(limit).is_some_and(|(budget, limit)| budget >= limit.saturating_sub(1)) {
        chat.body.retain_extra(|name, _| name != "thinking_token_budget");
    }
    let config = request.get("output_config");
    if let Some(format) = config.as_ref().and_then(|config| config.get("format")).or(request.get("output_format")) {
        if read_str(&format, "type")? != "json_schema" {
            return Err(format.required("type")?.expected("json_schema"));
        }
        chat.set_response_format(&format, chat_builder::convert_format(&format)?)?;
    }
    Ok((chat.finish(&messages)?, Translator::create_encoder(request.value, MessageWriter::new(stops))))
}

struct Converter {
    chat: ChatBuilder,
    /// Whether each tool is enabled, by name. Messages can add and remove tools.
    enabled: HashMap<String, bool>,
    /// Tools that the conversation itself defines.
    defined: Vec<(String, Function)>,
}

impl Converter {
    fn push_message(&mut self, message: &Field) -> Result<(), ApiError> {
        let role = read_str(message, "role")?;
        let content = message.required("content")?;
        match (&*role, content.value) {
            ("system", _) => self.push_system(&content)?,
            ("user", Value::String(text)) => self.chat.push_user(Part::from_text(text)),
            ("assistant", Value::String(text)) => self.chat.push_assistant_text(text.clone()),
            ("user", _) => self.push_user(&content)?,
            ("assistant", _) => read_blocks(&content)?.try_for_each(|block| self.push_assistant(&block))?,
            _ => return Err(message.required("role")?.expected("user, assistant or system")),
        }
        Ok(())
    }

    fn push_system(&mut self, content: &Field) -> Result<(), ApiError> {
        if let Value::String(text) = content.value {
            self.chat.push_system(text.clone());
            return Ok(());
        }
        for block in read_blocks(content)? {
            match &*read_str(&block, "type")? {
                "text" => match read_str(&block, "text")? {
                    text if text.starts_with(BILLING_PREFIX) && !text.trim_end().contains('\n') => {}
                    text => self.chat.push_system(text),
                },
                kind @ ("tool_addition" | "tool_removal") => {
                    let tool = block.required("tool")?;
                    let name = match tool.get("definition") {
                        Some(definition) => {
                            self.defined.push(convert_definition(&definition)?);
                            read_name(&definition)?
                        }
                        None => read_name(&tool)?,
                    };
                    self.enabled.insert(name, kind == "tool_addition");
                }
                other => return Err(reject_block(&block, other)),
            }
        }
        Ok(())
    }

    /// Tool results come first, since chat requires them directly after their calls.
    fn push_user(&mut self, content: &Field) -> Result<(), ApiError> {
        let mut parts = Vec::new();
        for block in read_blocks(content)? {
            match &*read_str(&block, "type")? {
                "tool_result" => self.push_tool_result(&block)?,
                kind => parts.push(convert_part(&block)?.ok_or_else(|| reject_block(&block, kind))?),
            }
        }
        parts.into_iter().for_each(|part| self.chat.push_user(part));
        Ok(())
    }

    fn push_tool_result(&mut self, result: &Field) -> Result<(), ApiError> {
        let mut parts = Vec::from_iter(result.flag("is_error")?.then(|| Part::from_text("Error:")));
        match result.get("content") {
            None => {}
            Some(Field { value: Value::String(text), .. }) => parts.push(Part::from_text(text)),
            Some(content) => {
                for block in read_blocks(&content)? {
                    parts.push(match &*read_str(&block, "type")? {
                        "tool_reference" => {
                            let name = read_str(&block, "tool_name")?;
                            self.enabled.insert(name.clone(), true);
                            Part::from_text(format!("The tool {name} can now be called."))
                        }
                        kind => convert_part(&block)?.unwrap_or_else(|| {
                            Part::from_text(chat_builder::format_omitted(&format!("a {kind} block")))
                        }),
                    });
                }
            }
        }
        self.chat.push_tool_result(read_str(result, "tool_use_id")?, parts);
        Ok(())
    }

    fn push_assistant(&mut self, block: &Field) -> Result<(), ApiError> {
        match &*read_str(block, "type")? {
            "text" => self.chat.push_assistant_text(read_str(block, "text")?),
            "thinking" => self.chat.push_reasoning(read_str(block, "thinking")?),
            // Only the model that wrote it can read it.
            "redacted_thinking" => {}
            "tool_use" => {
                let arguments = Arguments::Parsed(block.required("input")?.object()?.clone().into());
                self.chat.push_tool_call(read_str(block, "id")?, read_str(block, "name")?, arguments);
            }
            other => return Err(reject_block(block, other)),
        }
        Ok(())
    }

    fn set_tools(&mut self, request: &Field) -> Result<(), ApiError> {
        let mut definitions = Vec::new();
        if let Some(tools) = request.get("tools") {
            for tool in tools.items()? {
                let (name, function) = convert_definition(&tool)?;
                let is_deferred = tool.flag("defer_loading")?;
                self.enabled.entry(name.clone()).or_insert(!is_deferred);
                definitions.push((name, function));
            }
        }
        definitions.append(&mut self.defined);
        // In reverse, so that the last definition of a name takes precedence.
        let enabled = definitions.into_iter().rev().filter(|(name, _)| self.enabled.remove(name) == Some(true));
        let mut tools: Vec<_> = enabled.map(|(_, function)| function).collect();
        tools.reverse();

        let choice = request.optional("tool_choice", |choice| match &*read_str(choice, "type")? {
            "auto" => Ok(ToolChoice::Auto),
            "none" => Ok(ToolChoice::None),
            "any" => chat_builder::choose_required(choice, &tools),
            "tool" => chat_builder::choose_named(choice, &tools, read_name(choice)?),
            _ => Err(choice.required("type")?.expected("auto, any, tool or none")),
        })?;
        let is_serial = request.optional("tool_choice", |choice| choice.flag("disable_parallel_tool_use"))?;
        let parallel = request.optional("parallel_tool_calls", Field::boolean)?;
        self.chat.set_tools(tools, choice, (is_serial == Some(true)).then_some(false).or(parallel));
        Ok(())
    }
}

fn convert_definition(tool: &Field) -> Result<(String, Function), ApiError> {
    match tool.optional("type", Field::text)? {
        None | Some("custom") => {
            let name = read_name(tool)?;
            tool.required("input_schema")?;
            let function = chat_builder::convert_tool(&name, tool, "input_schema")?;
            Ok((name, function))
        }
        Some(kind) => Err(tool.unsupported(&format!("the built-in tool `{}`", create_excerpt(kind)))),
    }
}

/// `None` for a block that chat cannot represent.
fn convert_part(block: &Field) -> Result<Option<Part>, ApiError> {
    let kind = read_str(block, "type")?;
    if kind == "text" {
        return Ok(Some(Part::from_text(read_str(block, "text")?)));
    }
    if kind != "image" && kind != "document" {
        return Ok(None);
    }
    let source = &block.required("source")?;
    Ok(match (&*kind, &*read_str(source, "type")?) {
        ("image", "url") => Some(Part::from_image_url(&read_str(source, "url")?)),
        ("image", "base64") => Some(Part::from_image_url(&format!(
            "data:{};base64,{}",
            read_str(source, "media_type")?,
            read_str(source, "data")?
        ))),
        ("document", "text") => {
            let title = block.optional("title", Field::text)?.map(|title| format!("{title}\n\n"));
            Some(Part::from_text(title.unwrap_or_default() + &read_str(source, "data")?))
        }
        _ => None,
    })
}

fn read_blocks<'a>(content: &'a Field<'a>) -> Result<impl Iterator<Item = Field<'a>>, ApiError> {
    content.items().map_err(|_| content.expected("a string or a list of blocks"))
}

fn reject_block(block: &Field, kind: &str) -> ApiError {
    block.unsupported(&format!("`{}` content of this kind or in this role", create_excerpt(kind)))
}
