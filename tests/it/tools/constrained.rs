//! Grammar-constrained decoding on a model with random weights.

use metainfer_core::{FinishReason, Message, Request, RequestError};

use super::*;

const SAMPLE_COUNT: usize = 12;

fn create_schema() -> Value {
    json!({
        "type": "object", "additionalProperties": false, "required": ["name", "mode", "size", "flags"],
        "$defs": {"Mode": {"enum": ["644", "读写"]}},
        "properties": {
            "name": {"type": "string", "maxLength": 4},
            "mode": {"$ref": "#/$defs/Mode"},
            "size": {"type": "integer", "minimum": 10, "maximum": 99},
            "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
            "same": {"anyOf": [{"$ref": "#/properties/mode"}, {"type": "null"}]},
        },
    })
}

#[track_caller]
fn assert_matches_schema(value: &Value) {
    let is_mode = |mode: &Value| mode == "644" || mode == "读写";
    let flags = value["flags"].as_array().unwrap();
    assert!(value["name"].as_str().unwrap().chars().count() <= 4 && is_mode(&value["mode"]), "{value}");
    assert!((10..=99).contains(&value["size"].as_i64().unwrap()), "{value}");
    assert!((1..=2).contains(&flags.len()) && flags.iter().all(Value::is_boolean), "{value}");
    assert!(value["same"].is_null() || is_mode(&value["same"]), "{value}");
    assert_eq!(value.as_object().unwrap().len(), 4 + usize::from(value.get("same").is_some()));
}

fn with_tools(fields: Value) -> Value {
    merge_json(json!({"tools": [tool("chmod", create_schema()), tool("now", Value::Null)]}), fields)
}

#[test]
fn content_matches_schema_after_reasoning() {
    for (template, special) in [(JSON, false), (XML, true)] {
        let model = Model::random(template, special);
        let all = model.sample_choices(SAMPLE_COUNT, require_format(create_schema()));
        assert_eq!(model.get_choice(require_format(create_schema())), all[0]);
        assert!(all.iter().any(|choice| !choice.reasoning.is_empty()));
        for choice in all {
            assert_eq!(choice.finish, "stop");
            assert_matches_schema(&serde_json::from_str(&choice.content).unwrap());
        }
    }
}

#[test]
fn required_call_matches_schema_in_json_and_xml() {
    for (template, special) in [(JSON, true), (XML, false)] {
        let model = Model::random(template, special);
        let named = model.sample_choices(SAMPLE_COUNT, with_tools(json!({"tool_choice": tool("chmod", Value::Null)})));
        assert!(named.iter().all(|choice| choice.calls.len() == 1 && choice.calls[0].0 == "chmod"), "{named:?}");
        let single = model
            .sample_choices(SAMPLE_COUNT, with_tools(json!({"tool_choice": "required", "parallel_tool_calls": false})));
        assert!(single.iter().all(|choice| choice.calls.len() == 1), "{single:?}");
        let parallel =
            model.sample_choices(SAMPLE_COUNT, json!({"tools": [tool("now", Value::Null)], "tool_choice": "required"}));
        assert!(parallel.iter().any(|choice| choice.calls.len() > 1), "{parallel:?}");
        for choice in named.into_iter().chain(single).chain(parallel) {
            assert_eq!((&*choice.content, &*choice.finish), ("", "tool_calls"), "{choice:?}");
            for (name, arguments) in choice.calls {
                if name == "now" { assert_eq!(arguments, json!({})) } else { assert_matches_schema(&arguments) }
            }
        }
    }
}

#[test]
fn response_format_with_auto_tool_choice_allows_content_or_call() {
    let fields = merge_json(with_tools(json!({})), json!({"response_format": {"type": "json_object"}}));
    let content = Model::scripted(JSON, &["Sure: ", "{\"a\": 1}"], false).get_choice(fields.clone());
    assert_eq!(content, Choice::new("", "{\"a\": 1}", &[], "stop"));
    let call = "<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call>";
    let tool_call = Model::scripted(JSON, &["Sure: ", call], false).get_choice(fields);
    assert_eq!(tool_call, Choice::new("", "", &[("now", json!({}))], "tool_calls"));
}

#[test]
fn rejects_unenforceable_schema_before_streaming() {
    let model = Model::random(XML, false);
    let unique = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
    let required = |parameters: &Value, strict: bool| json!({"tools": [create_tool("f", parameters, strict)], "tool_choice": "required", "max_tokens": 1});
    let deep = (0..40).fold(json!({}), |inner, _| json!({"items": inner}));
    let untyped_length = json!({"properties": {"a": {"maxLength": 4}}});
    for (fields, cause) in [
        (require_format(deep), "`response_format`: the schema has more"),
        (require_format(unique.clone()), "uniqueItems"),
        (merge_json(require_format(create_schema()), json!({"ignore_eos": true})), "`ignore_eos`"),
        (required(&unique, true), "uniqueItems"),
        (required(&untyped_length, true), "`tools[0].function.parameters`: `maxLength`"),
        (required(&json!({"required": ["a>"]}), false), "an argument named"),
    ] {
        model.post_chat(merge_json(fields, json!({"stream": true}))).assert_error(400, "invalid_value", cause);
    }
    assert_eq!(model.get_choice(required(&unique, false)).finish, "length");
}

#[test]
fn json_schema_affects_neither_logprobs_nor_other_requests() {
    let engine = load_model(TINY_MODEL);
    let mut unconstrained = Request::chat([Message::user("Hi")]);
    (unconstrained.max_tokens, unconstrained.logprobs, unconstrained.sampling.temperature) =
        (Some(20), Some(3), Some(0.0));
    let mut constrained = unconstrained.clone();
    constrained.json_schema = Some(json!({"enum": ["是", "否"]}));
    let expected = engine.generate(unconstrained.clone()).unwrap().wait().unwrap();
    let generations = engine.generate_all(vec![constrained.clone(), unconstrained]).unwrap();
    let [output, other] = <[_; 2]>::try_from(generations).unwrap().map(|generation| generation.wait().unwrap());
    assert!(["是", "否"].contains(&&*serde_json::from_str::<String>(&output.text).unwrap()));
    assert_eq!((output.finish.reason, &output.tokens[0].top), (FinishReason::EndToken, &expected.tokens[0].top));
    assert_eq!(other.tokens, expected.tokens);

    constrained.json_schema = Some(json!(false));
    assert!(matches!(engine.generate(constrained), Err(RequestError::Invalid { field: "json_schema", .. })));
}
