//! Removes the default system message that a template adds, such as "You are Qwen". Templates are programs, so it is
//! found by comparing their output with and without a system message.

use serde_json::{Map, Value, json};

use super::{ChatTemplate, RenderedChat};
use crate::{ModelError, Tokenizer};

impl ChatTemplate {
    /// Like [`Self::render`], without the template's default system message. The tool list is kept.
    pub fn render_without_default_system(
        &self,
        tokenizer: &Tokenizer,
        messages: &[Value],
        variables: &Map<String, Value>,
    ) -> Result<RenderedChat, ModelError> {
        let rendered = self.render(tokenizer, messages, variables)?;
        if messages.first().is_some_and(|first| first["role"] == "system") {
            return Ok(rendered);
        }
        let placeholder = format!("{:032x}", fastrand::u128(..));
        let system = json!({"role": "system", "content": placeholder});
        let probe = self.render(tokenizer, &[std::slice::from_ref(&system), messages].concat(), variables);
        let Some((before, after)) = probe.as_ref().ok().and_then(|probe| probe.0.split_once(&placeholder)) else {
            return Ok(rendered);
        };
        let default = rendered.0.strip_prefix(before).and_then(|rest| rest.strip_suffix(after));
        if default.is_none_or(str::is_empty) {
            return Ok(rendered);
        }

        // The text between two system messages is the end of one block followed by the start of the next.
        let two_system_messages = [system.clone(), system, json!({"role": "user", "content": "?"})];
        let two_system_messages =
            self.render(tokenizer, &two_system_messages, &Map::new()).map(|chat| chat.0).unwrap_or_default();
        let between = two_system_messages.split(&placeholder).nth(1).unwrap_or_default();
        let without_block = between.char_indices().find_map(|(index, _)| {
            let (end, start) = between.split_at(index);
            Some([before.strip_suffix(start)?, after.strip_prefix(end)?])
        });
        Ok(RenderedChat(without_block.unwrap_or([before, after.trim_start_matches('\n')]).concat()))
    }
}

#[cfg(test)]
mod tests {
    use metainfer_test_support::{fixture, recording};

    use super::*;
    use crate::ModelDirectory;
    use crate::tokenizer::TokenizerConfig;

    #[test]
    fn removes_only_the_default_system_message() {
        let tokenizer = ModelDirectory::open(&fixture("qwen2")).unwrap().tokenizer;
        let config = TokenizerConfig::read(&fixture("qwen2")).unwrap();
        let render = |name: &str, messages: &[Value], variables: &Value| {
            let source = std::fs::read_to_string(recording::fixture("templates").join(name)).unwrap();
            let template = ChatTemplate::from_source(&source, &config).unwrap();
            let chat = template.render_without_default_system(&tokenizer, messages, variables.as_object().unwrap());
            chat.unwrap().text().replace("<|im_start|>", "[").replace("<|im_end|>\n", "]")
        };
        let [system, user] = ["system", "user"].map(|role| json!({"role": role, "content": "You are Tiny."}));
        let (none, tools) = (json!({}), json!({"tools": [{"function": {"name": "f"}}]}));
        let (chat, rest) = ([system, user], "[user\nYou are Tiny.][assistant\n");
        assert_eq!(render("json.jinja", &chat[1..], &none), rest);
        assert_eq!(render("json.jinja", &chat[1..], &tools), format!("[system\nTools: f]{rest}"));
        assert_eq!(render("json.jinja", &chat, &none), format!("[system\nYou are Tiny.]{rest}"));
        assert_eq!(render("xml.jinja", &chat[1..], &none), format!("{rest}<think>\n"));
        assert_eq!(render("xml.jinja", &chat[1..], &tools), format!("[system\nTools: f]{rest}<think>\n"));
    }
}
