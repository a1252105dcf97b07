//! Chooses vLLM's tool-call and reasoning parsers from a model's chat template.

use std::path::Path;

use metainfer_model::names::{TEMPLATE_FILE, TOKENIZER_CONFIG_FILE, TOOL_TEMPLATE_FILE};
use serde_json::Value;

use crate::tool_parser::Syntax;

/// The template for requests with tools. Unlike the engine's reader, this needs no tokenizer and no template engine.
pub(super) fn read_chat_template(directory: &Path) -> Option<String> {
    let read_file = |name: &str| metainfer_util::text::read(directory.join(name)).ok();
    let read_embedded = |name: &str| {
        let document: Value = serde_json::from_str(&read_file(name)?).ok()?;
        let template = match &document["chat_template"] {
            Value::Array(variants) => {
                let find_variant = |name| variants.iter().find(|variant| variant["name"] == name);
                &find_variant("tool_use").or_else(|| find_variant("default"))?["template"]
            }
            template => template,
        };
        template.as_str().map(str::to_owned)
    };
    let from_file = [TOOL_TEMPLATE_FILE, TEMPLATE_FILE].into_iter().find_map(read_file);
    from_file.or_else(|| [TOKENIZER_CONFIG_FILE, "chat_template.json"].into_iter().find_map(read_embedded))
}

pub(super) fn choose_tool_parser(template: &str) -> Option<&'static str> {
    Some(match Syntax::detect(template).ok()? {
        Syntax::Json => "hermes",
        Syntax::Xml => "qwen3_coder",
    })
}

/// The `qwen3` parser treats all output before `</think>` as reasoning. Qwen3-Instruct-2507 has the tags in its
/// template only to render history and never generates them, so with the parser its `content` would be empty.
pub(super) fn choose_reasoning_parser(template: &str) -> Option<&'static str> {
    let generation_prompt = template.rsplit("add_generation_prompt").next().unwrap_or_default();
    let has_switch = template.contains("enable_thinking") && template.contains("think>");
    (has_switch || generation_prompt.contains("<think>")).then_some("qwen3")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_reasoning_parser_is_only_for_models_that_generate_reasoning() {
        let history = "{{ '<think>' + reasoning + '</think>' }}{% if add_generation_prompt %}assistant";
        for (ending, expected) in [
            ("{% if enable_thinking is false %}<think></think>{% endif %}", Some("qwen3")),
            ("<think>", Some("qwen3")),
            ("", None),
        ] {
            assert_eq!(choose_reasoning_parser(&format!("{history}{ending}{{% endif %}}")), expected, "{ending}");
        }
    }

    #[test]
    fn the_template_is_read_from_each_location_in_order_of_precedence() {
        let directory = tempfile::tempdir().unwrap();
        assert_eq!(read_chat_template(directory.path()), None);
        let variants = json!([{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]);
        for (file, content, expected) in [
            (TOKENIZER_CONFIG_FILE, json!({"chat_template": "embedded"}).to_string(), "embedded"),
            (TOKENIZER_CONFIG_FILE, json!({"chat_template": variants}).to_string(), "tools"),
            (TEMPLATE_FILE, "file".to_owned(), "file"),
        ] {
            std::fs::write(directory.path().join(file), content).unwrap();
            assert_eq!(read_chat_template(directory.path()).as_deref(), Some(expected));
        }
    }
}
