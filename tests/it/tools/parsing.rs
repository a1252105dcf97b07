//! Parsing of reasoning and tool calls from unconstrained output.

use std::collections::BTreeSet;

use super::*;

const JSON_PIECES: [&str; 8] = [
    "<think>",
    "\n想 a bit\n",
    "</think>",
    "\n\nReading.\n",
    "<tool_call>",
    "\n{\"name\": \"read\", \"arguments\": {\"path\": \"1\", \"line\": 2}}\n",
    "</tool_call>",
    "\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>",
];
const XML_PIECES: [&str; 7] = [
    "想 a bit\n",
    "</think>",
    "\n\nReading.\n\n",
    "<tool_call>",
    "\n<function=read>\n<parameter=path>\n1\n</parameter>\n<parameter=line>\n2\n</parameter>\n</function>\n",
    "</tool_call>",
    "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
];

fn with_tools(fields: Value) -> Value {
    let read = json!({"properties": {"path": {"type": "string"}, "line": {"type": "integer"}}});
    merge_json(json!({"tools": [tool("read", read), tool("now", Value::Null)]}), fields)
}

#[test]
fn parses_reasoning_and_calls_with_special_or_plain_tags() {
    let calls = [("read", json!({"path": "1", "line": 2})), ("now", json!({}))];
    for (template, pieces) in [(JSON, &JSON_PIECES[..]), (XML, &XML_PIECES)] {
        for special in [false, true] {
            let model = Model::scripted(template, pieces, special);
            let expect = |content, calls, finish| Choice::new("想 a bit", content, calls, finish);
            for choice in ["auto", "none"] {
                let unparsed = pieces[pieces.len() - 5..].concat();
                let expected = match choice {
                    "auto" => expect("Reading.", &calls, "tool_calls"),
                    _ => Choice::new("想 a bit", unparsed.trim_start(), &[], "stop"),
                };
                assert_eq!(model.get_choice(with_tools(json!({"tool_choice": choice}))), expected);
            }
            let single = model.get_choice(with_tools(json!({"parallel_tool_calls": false})));
            assert_eq!(single, expect("Reading.", &calls[..1], "tool_calls"));
            let truncated = model.get_choice(with_tools(json!({"max_tokens": pieces.len() - 3})));
            assert_eq!((truncated.calls.len(), &*truncated.finish), (0, "length"));
            assert!(truncated.content.ends_with("<tool_call>"), "{truncated:?}");
        }
    }
}

#[test]
fn call_only_message_has_null_content_and_unique_ids() {
    let model = Model::scripted(JSON, &JSON_PIECES[4..], false);
    let reply = model.post_chat(with_tools(json!({"n": 2}))).json();
    let messages = [0, 1].map(|index| &reply["choices"][index]["message"]);
    assert_eq!(messages.map(|message| message.get("content")), [Some(&Value::Null); 2]);
    let ids =
        messages.iter().flat_map(|message| [0, 1].map(|index| message["tool_calls"][index]["id"].as_str().unwrap()));
    assert_eq!(ids.collect::<BTreeSet<_>>().len(), 4);
}

#[test]
fn reasoning_is_not_parsed_after_closed_block_or_in_completions() {
    let model = Model::scripted(XML, &XML_PIECES[..3], true);
    let choice = model.get_choice(json!({"chat_template_kwargs": {"enable_thinking": false}}));
    assert_eq!(choice, Choice::new("", &XML_PIECES[..3].concat(), &[], "stop"));
    let reply = model.post(COMPLETIONS, &json!({"prompt": "a"}));
    assert_eq!(reply.json()["choices"][0]["text"], "想 a bit\n\n\nReading.\n\n");
}

#[test]
fn tools_and_earlier_calls_reach_the_template() {
    let create_call = |name, arguments| json!({"id": "1", "function": {"name": name, "arguments": arguments}});
    let messages = json!([
        {"role": "assistant", "content": null, "tool_calls": [create_call("read", "{\"line\": 2}"), create_call("now", "")]},
        {"role": "tool", "tool_call_id": "1", "content": "ok"},
    ]);
    let model = Model::new(&create_model_directory(XML, &TAGS, |_| false), json!({"max_tokens": 1}));
    let prompt = "<|im_start|>system\nTools: read, now<|im_end|>\n<|im_start|>assistant\n\
        <tool_call>\n<function=read>\n<parameter=line>\n2\n</parameter>\n</function>\n</tool_call>\
        <tool_call>\n<function=now>\n</function>\n</tool_call><|im_end|>\n\
        <|im_start|>tool\nok<|im_end|>\n<|im_start|>assistant\n<think>\n";
    let added = model.engine.tokenize("").unwrap().len();
    let usage = &model.post_chat(with_tools(json!({"messages": messages}))).json()["usage"];
    assert_eq!(usage["prompt_tokens"], model.engine.tokenize(prompt).unwrap().len() - added);
}

#[test]
fn rejects_tools_if_template_lacks_them() {
    let body = with_tools(json!({"messages": [{"role": "user", "content": "Hi"}], "stream": true}));
    let response = Running::tiny().client.post(CHAT, &body);
    response.assert_error(400, "unsupported_parameter", "template does not render `tools`");
}

#[test]
fn system_strip_also_removes_template_default() {
    let directory = create_model_directory(JSON, &[], |_| false);
    let (_process, client) = Process::serve(metainfer("serve", directory.path()).args(["--system", "strip"]));
    let messages = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]);
    let reply = client.post(CHAT, &json!({"messages": messages, "max_tokens": 1})).json();
    assert_eq!(reply["usage"]["prompt_tokens"], "[user\nHi]\n[assistant\n".len());

    // The same from a gateway in front of a server that keeps them.
    let upstream = Running::from_model(&directory);
    let config = directory.path().join("gateway.toml");
    write_file(&config, format!("system = 'strip'\n[models.m]\nurl = '{}'", upstream.url()));
    let (_process, gateway) = Process::serve(metainfer("serve", "--config").arg(config));
    let relayed = gateway.post(CHAT, &json!({"messages": messages, "max_tokens": 1})).json();
    assert_eq!(relayed["usage"]["prompt_tokens"], reply["usage"]["prompt_tokens"]);
}
