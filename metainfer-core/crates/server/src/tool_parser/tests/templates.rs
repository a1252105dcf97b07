//! Round trip of an assistant message through Qwen's chat templates, from the `trl` package, and the parser.

use std::fs;
use std::path::Path;

use metainfer_engine::{Engine, EngineOptions};
use metainfer_test_support::fixture;
use metainfer_test_support::needs::installed;

use super::*;
use crate::protocol::openai;
use crate::protocol::request::Endpoint;

const TEMPLATES: [(&str, Syntax); 8] = [
    ("qwen2_5", Syntax::Json),
    ("qwen3", Syntax::Json),
    ("qwen3_instruct_2507", Syntax::Json),
    ("qwen3_thinking_2507", Syntax::Json),
    ("qwen3_coder", Syntax::Xml),
    ("qwen3_5_think", Syntax::Xml),
    ("qwen3_5_nothink", Syntax::Xml),
    ("qwen3_6", Syntax::Xml),
];

/// Renders `request` with `template` on the tiny model.
fn render_prompt(template: &Path, request: &Value) -> String {
    let (tiny, directory) = (fixture("llama"), tempfile::tempdir().unwrap());
    for file in fs::read_dir(&tiny).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), directory.path().join(file.file_name())).unwrap();
    }
    let mut config: Value = serde_json::from_slice(&fs::read(tiny.join("config.json")).unwrap()).unwrap();
    config["max_position_embeddings"] = 8192.into();
    fs::write(directory.path().join("config.json"), config.to_string()).unwrap();
    fs::copy(template, directory.path().join("chat_template.jinja")).unwrap();

    let engine = Engine::load(directory.path().to_str().unwrap(), &EngineOptions::default()).unwrap();
    let request = openai::requests(Endpoint::Chat, request.to_string().as_bytes()).unwrap().remove(0);
    let output = engine.generate(request).unwrap();
    String::from_utf8(output.prompt_tokens().iter().flat_map(|&id| engine.token_bytes(id)).collect()).unwrap()
}

#[test]
fn assistant_message_round_trips_through_qwen_templates() {
    let Some(directory) = installed("METAINFER_TEST_TEMPLATES") else { return };
    let edit = json!({"path": "007", "text": "if a < b: {\"好\"}\n", "line": 12, "dry": false, "lines": [1, "2"]});
    let call = |name, arguments: String| json!({"id": "1", "function": {"name": name, "arguments": arguments}});
    let tool = |(name, parameters)| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let request = json!({
        "max_tokens": 0,
        "tools": create_tools(Syntax::Json, true).unwrap().parameters.iter().map(tool).collect::<Value>(),
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "reasoning_content": "先想想。", "content": "I will edit.",
             "tool_calls": [call("edit", edit.to_string()), call("now", String::new())]},
            {"role": "tool", "tool_call_id": "1", "content": "done"},
            {"role": "assistant", "tool_calls": [call("edit", "{\"path\": ".to_owned())]},
            {"role": "tool", "tool_call_id": "1", "content": "botched"},
        ],
    });
    for (name, syntax) in TEMPLATES {
        let template = directory.join(format!("{name}.jinja"));
        let source = fs::read_to_string(&template).unwrap();
        assert_eq!(Syntax::detect(&source), Ok(syntax), "{name}");
        let prompt = render_prompt(&template, &request);
        let output = prompt.split("<|im_start|>assistant\n").nth(1).unwrap().split("<|im_end|>").next().unwrap();
        let reasoning = if source.contains("</think>") { "先想想。" } else { "" };
        let expected = delta(reasoning, "I will edit.", &[("edit", edit.clone()), ("now", json!({}))]);
        assert_eq!(case(syntax).parse(output), expected, "{name}: {output}");
        if let Some(rest) = output.strip_prefix("<think>\n") {
            assert_eq!(Case { in_reasoning: true, ..case(syntax) }.parse(rest), expected, "{name}");
        }
    }
}
