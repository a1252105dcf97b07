//! An argument has the type of its schema, and a number has the digits that the model wrote.

use super::*;

/// The serialized value of the argument `a` when the model writes `text` for it, or `None` if it is omitted.
#[track_caller]
fn parse_argument(syntax: Syntax, schema: &Value, text: &str) -> Option<String> {
    let root =
        json!({"$ref": "#/$defs/Root", "$defs": {"Root": {"properties": {"a": schema}}, "地址": {"type": "string"}}});
    let parameters = [("f".to_owned(), root)].into_iter().collect();
    let tools = Some(Arc::new(ToolSet { syntax, parameters, parallel: true, enforcement: Enforcement::None }));
    let output = match syntax {
        Syntax::Json => format!(r#"<tool_call>{{"name": "f", "arguments": {{"a": {text}}}}}</tool_call>"#),
        Syntax::Xml => format_call(syntax, "f", &json!({"a": text})),
    };
    let calls = Case { tools, ..case(syntax) }.feed(output.split_inclusive(|_| true)).calls;
    assert_eq!(calls.len(), 1, "{output}");
    Some(calls[0].arguments.strip_prefix(r#"{"a":"#)?.strip_suffix('}')?.to_owned())
}

#[test]
fn numbers_keep_their_digits_at_any_depth() {
    let long_decimal = "0.12345678901234567890123456789";
    for digits in ["100000000000000000123", "-9223372036854775809", long_decimal, "1.10", "1E+2", "1e999", "-0"] {
        for syntax in SYNTAXES {
            for schema in [json!({}), json!({"type": ["number", "array"]})] {
                for text in [digits.to_owned(), format!(r#"[{{"b":{digits}}}]"#)] {
                    assert_eq!(parse_argument(syntax, &schema, &text), Some(text));
                }
            }
            assert_eq!(parse_argument(syntax, &json!({"type": "number"}), &format!("\"{digits}\"")).unwrap(), digits);
            assert_eq!(parse_argument(syntax, &json!({"type": "string"}), digits), Some(format!("\"{digits}\"")));
        }
    }
}

#[test]
fn unquoted_value_is_coerced_to_schema_type() {
    let of_type = |name: &str| json!({"type": name});
    let optional = |name: &str| json!({"anyOf": [{"type": name}, {"type": "null"}]});
    for (schema, text, expected) in [
        (of_type("array"), "['x', \"it's\", '\\x41\\d',]", Some(r#"["x","it's","A\\d"]"#)),
        (of_type("array"), "(1, 2)", Some("[1,2]")),
        (of_type("array"), "[1, 2", Some(r#""[1, 2""#)),
        (optional("object"), "{'on': True, 1: None, 'word': 'True'}", Some(r#"{"on":true,"1":null,"word":"True"}"#)),
        (of_type("boolean"), "TRUE", Some("true")),
        (of_type("integer"), "230.0", Some("230")),
        (of_type("int"), "+007", Some("7")),
        (of_type("number"), "-.5", Some("-0.5")),
        (of_type("integer"), "", None),
        (optional("integer"), "", Some("null")),
        (of_type("string"), "", Some(r#""""#)),
        (of_type("string"), "null", Some(r#""null""#)),
        (of_type("string"), "['x']", Some(r#""['x']""#)),
        (optional("string"), "4", Some(r#""4""#)),
        (optional("string"), "none", Some(r#""none""#)),
        (json!({"type": "integer", "nullable": true}), "None", Some("null")),
        (json!({"type": ["integer", "string"]}), "3.10", Some(r#""3.10""#)),
        (json!({"type": ["integer", "string"]}), "007", Some(r#""007""#)),
        (json!({"enum": ["None", null]}), "None", Some(r#""None""#)),
        (json!({"allOf": [optional("string"), of_type("string")]}), "null", Some(r#""null""#)),
        (json!({"$ref": "#/$defs/%E5%9C%B0%E5%9D%80"}), "12", Some(r#""12""#)),
        (json!({"type": "array", "items": of_type("string")}), "[1.10, 'x']", Some(r#"["1.10","x"]"#)),
    ] {
        assert_eq!(parse_argument(Syntax::Xml, &schema, text).as_deref(), expected, "{schema} {text}");
    }
}

#[test]
fn json_value_is_coerced_at_any_depth() {
    let rows = json!({"type": "array", "items": {"properties": {"id": {"type": "string"}, "n": {"type": "integer"}}}});
    for (schema, text, expected) in [
        (&rows, r#"[{"id": 7, "n": "8", "other": "9"}]"#, r#"[{"id":"7","n":8,"other":"9"}]"#),
        (&rows, r#""[{'id': '\ud83d\ude00'}]""#, r#"[{"id":"😀"}]"#),
        (&json!({"type": ["string", "null"]}), r#""null""#, r#""null""#),
        (&json!({"type": "boolean"}), "True", "true"),
    ] {
        assert_eq!(parse_argument(Syntax::Json, schema, text).unwrap(), expected);
    }
}
