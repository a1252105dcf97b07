//! Machine-generated schemas, through the server and the tool-call parser.

use super::*;

fn require_call(parameters: &Value, is_strict: bool) -> Value {
    json!({"tools": [create_tool("save", parameters, is_strict)], "tool_choice": "required", "parallel_tool_calls": false})
}

#[test]
fn integers_of_64_bits_reach_the_client_exactly() {
    let expected = json!({"constant": (1_u64 << 53) + 1, "id": 1234567890123456789_u64, "bounded": u64::MAX});
    let arguments = json!({
        "properties": {
            "constant": {"const": expected["constant"]},
            "id": {"$ref": "#/$defs/%E5%9C%B0%E5%9D%80"},
            "bounded": {"type": "integer", "exclusiveMinimum": u64::MAX - 1, "maximum": u64::MAX},
            "forbidden": false,
        },
        "required": ["constant", "id", "bounded"], "additionalProperties": false,
    });
    let definitions = json!({"地址": {"enum": [expected["id"]]}, "arguments": arguments});
    let schema = json!({"type": "object", "$ref": "#/$defs/arguments", "$defs": definitions});
    for template in [JSON, XML] {
        let model = Model::random(template, false);
        for choice in model.sample_choices(4, require_call(&schema, true)) {
            assert_eq!(choice.calls, [("save".to_owned(), expected.clone())]);
        }
        for choice in model.sample_choices(4, require_format(schema.clone())) {
            assert_eq!(serde_json::from_str::<Value>(&choice.content).unwrap(), expected);
        }
    }
}

#[test]
fn non_strict_tool_accepts_unenforceable_schema() {
    let parameters = json!({"properties": {
        "int64": {"type": "integer", "minimum": i64::MIN, "maximum": i64::MAX},
        "float32": {"type": "number", "minimum": -3.4028235e38, "maximum": 3.4028235e38},
        "text": {"type": "string", "maxLength": (1_u64 << 53) - 1, "pattern": "^(?!x).*$", "required": true},
        "look_behind": {"type": "array", "items": {"type": "string", "pattern": "(?<!x)y"}},
        "multiple": {"type": "integer", "multipleOf": 1 << 30},
        "python": {"type": "dict", "enum": null},
    }});
    for template in [JSON, XML] {
        let model = Model::random(template, false);
        let fields = merge_json(require_call(&parameters, false), json!({"max_tokens": 4, "n": 4}));
        assert_eq!(model.post_chat(fields).status, 200);
        let response = model.post_chat(require_call(&parameters, true));
        response.assert_error(400, "invalid_value", "`pattern` cannot be enforced");
    }
}

#[test]
fn unquoted_argument_satisfies_its_whole_schema() {
    let model = Model::random(XML, false);
    let parameters = json!({
        "properties": {
            "mode": {"enum": ["1", "long", 2.5, null], "maxLength": 1, "type": ["string", "integer"]},
            "names": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "null"}, "maxItems": 0}]},
        },
        "required": ["mode", "names"],
    });
    let bias = merge_json(model.common["logit_bias"].clone(), json!({b'['.to_string(): 8}));
    for choice in model.sample_choices(4, merge_json(require_call(&parameters, true), json!({"logit_bias": bias}))) {
        let (mode, names) = (&choice.calls[0].1["mode"], &choice.calls[0].1["names"]);
        assert!(mode == "1" && (names.is_string() || *names == json!([])), "{choice:?}");
    }
    let ambiguous = json!({"properties": {"size": {"type": ["string", "integer"], "minimum": 5}}});
    model.post_chat(require_call(&ambiguous, true)).assert_error(400, "invalid_value", "`minimum` cannot be enforced");
}

#[test]
fn unquoted_string_satisfies_length_pattern_and_format() {
    let parameters = json!({
        "properties": {
            "short": {"type": "string", "minLength": 2, "maxLength": 3},
            "lines": {"type": "string", "pattern": "^\"[ab]\\n\\\\$"},
            "optional": {"type": "string", "maxLength": 0},
            "day": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
        },
        "required": ["short", "lines", "day"],
    });
    let model = Model::random(XML, false);
    let mut null_count = 0;
    for choice in model.sample_choices(24, require_call(&parameters, true)) {
        let arguments = &choice.calls[0].1;
        let day = arguments["day"].as_str().map(|day| day.split('-').map(str::len).collect::<Vec<_>>());
        assert!((2..=3).contains(&arguments["short"].as_str().unwrap().chars().count()), "{choice:?}");
        assert!(arguments["lines"] == "\"a\n\\" || arguments["lines"] == "\"b\n\\", "{choice:?}");
        assert!(arguments.get("optional").is_none_or(|text| text == ""), "{choice:?}");
        assert!(day.as_ref().is_none_or(|lengths| *lengths == [4, 2, 2]), "{choice:?}");
        null_count += usize::from(day.is_none());
    }
    assert!(null_count < 24);

    let parameters = json!({"properties": {"a": {"type": "string", "maxLength": 2}}, "required": ["a"]});
    let (opening, closing) = ("\n<function=save>\n<parameter=a>\n", "\n</parameter>\n</function>\n</tool_call>");
    let model = Model::scripted(XML, &["</think>", "<tool_call>", opening, "zz", "zzzz", closing], false);
    let fields = json!({"tools": [create_tool("save", &parameters, true)], "parallel_tool_calls": false});
    assert_eq!(model.get_choice(fields).calls, [("save".to_owned(), json!({"a": "zz"}))]);
}

#[test]
fn strict_tool_call_satisfies_schema_with_auto_tool_choice() {
    let parameters = json!({"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": false});
    let [wrong, right] =
        [2, 1].map(|a| format!("\n{{\"name\": \"save\", \"arguments\": {{\"a\": {a}}}}}\n</tool_call>"));
    let model = Model::scripted(JSON, &["Sure.", "<tool_call>", &wrong, &right], false);
    let create_fields =
        |is_strict| json!({"tools": [create_tool("save", &parameters, is_strict)], "parallel_tool_calls": false});
    let expected = Choice::new("", "Sure.", &[("save", json!({"a": 1}))], "tool_calls");
    assert_eq!(model.get_choice(create_fields(true)), expected);
    assert_eq!(model.get_choice(create_fields(false)).calls, [("save".to_owned(), json!({"a": 2}))]);
    let text = "No `<tool_call>` is needed.";
    let model = Model::scripted(JSON, &[text], false);
    assert_eq!(model.get_choice(create_fields(true)), Choice::new("", text, &[], "stop"));
}
