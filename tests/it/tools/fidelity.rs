//! Arguments reach the client, and return to the template, with the values that the model wrote.

use super::*;

const ARGUMENTS: &str = r#"{"count": 100000000000000000123, "list": [0.12345678901234567890123, 1.10, 1E+2]}"#;

fn with_save_tool() -> Value {
    let properties = json!({
        "path": {"type": "string"}, "text": {"type": "string"}, "count": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
    });
    json!({"tools": [tool("save", json!({"required": ["path"], "properties": properties}))]})
}

#[test]
fn malformed_xml_calls_are_split_and_keep_types_and_digits() {
    let pieces = [
        "</think><tool_call>\n<function=save>\n<parameter=path>\na.txt\n<parameter=text>\nfirst\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=save>\n<parameter=path>\nb.txt\n</parameter>\n<parameter=tags>\n['x', 'y']\n</parameter>",
        "\n<parameter=count>\n100000000000000000123\n</parameter>\n</function>\n</tool_call>",
    ];
    let model = Model::scripted(XML, &pieces, false);
    let expected =
        [r#"{"path":"a.txt","text":"first"}"#, r#"{"path":"b.txt","tags":["x","y"],"count":100000000000000000123}"#];
    let reply = model.post_chat(with_save_tool()).json();
    assert_eq!(collect_field(&reply["choices"][0]["message"]["tool_calls"], "/function/arguments"), expected);
    assert_eq!(model.get_choice(with_save_tool()).finish, "tool_calls");
}

#[test]
fn parses_call_in_code_fence_or_tools_tags() {
    for (opening, closing) in [("```json\n", "\n```"), ("<tools>\n", "\n</tools>")] {
        let model =
            Model::scripted(JSON, &[opening, r#"{"name": "save", "arguments": {"path": "a"}}"#, closing], false);
        let expected = Choice::new("", "", &[("save", json!({"path": "a"}))], "tool_calls");
        assert_eq!(model.get_choice(with_save_tool()), expected);
    }
}

#[test]
fn the_template_prints_the_digits_of_an_earlier_call_from_every_route_and_from_a_binding() {
    let template = "{% for message in messages if message.tool_calls %}\
        {% set arguments = message.tool_calls[0].function.arguments %}\
        {{ raise_exception((arguments | tojson) ~ ' ' ~ (arguments['count'] | string) ~ ' ' ~ (arguments.list | string) \
        ~ (' number' if arguments['count'] is number and arguments['count'] is not sequence else '')) }}{% endfor %}";
    let expected = format!("{ARGUMENTS} 100000000000000000123 [0.12345678901234567890123, 1.10, 1E+2] number");
    let directory = create_model_directory(template, &[], |_| false);
    let model = Model::new(&directory, json!({}));
    let user = json!({"role": "user", "content": "Hi"});
    let create_chat = |arguments: &str| {
        let call = json!({"id": "1", "type": "function", "function": {"name": "save", "arguments": arguments}});
        json!({"messages": [user, {"role": "assistant", "tool_calls": [call]}, user]})
    };
    let tool_use = json!({"type": "tool_use", "id": "1", "name": "save", "input": "@"});
    let function_call = json!({"type": "function_call", "call_id": "1", "name": "save", "arguments": ARGUMENTS});
    let serialize = |request: Value| request.to_string().replace("\"@\"", ARGUMENTS);
    for (path, request) in [
        (CHAT, create_chat(ARGUMENTS)),
        (CHAT, create_chat("@")),
        (MESSAGES, json!({"messages": [user, {"role": "assistant", "content": [tool_use]}, user]})),
        (RESPONSES, json!({"input": [user, function_call, user]})),
    ] {
        let response = model.server.client.send("POST", path, &[], serialize(request).as_bytes());
        let body: Value = serde_json::from_str(&response.body).unwrap();
        assert!(body["error"]["message"].as_str().unwrap().contains(&expected), "{path}: {body}");
    }

    #[cfg(all(unix, feature = "host"))]
    {
        let engine = crate::host::load_engine(json!({"model": directory.path()})).unwrap();
        let arguments = metainfer_core::host::parse_arguments(&serialize(create_chat("@"))).unwrap();
        assert_contains(crate::host::run_operation("engine.chat", &engine, arguments).unwrap_err().message, &expected);
    }
}
