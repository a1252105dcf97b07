mod coercion;
mod malformed;
#[cfg(feature = "workspace")]
mod templates;
mod untagged;

use std::sync::Arc;

use serde_json::json;

use super::*;

fn create_tools(syntax: Syntax, parallel: bool) -> Option<Arc<ToolSet>> {
    let edit = json!({"$defs": {"Lines": {"type": "array"}, "Loop": {"$ref": "#/$defs/Loop"}}, "properties": {
        "path": {"type": "string"}, "text": {"type": "string"}, "line": {"type": "integer"}, "dry": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "lines": {"$ref": "#/$defs/Lines"},
        "mode": {"enum": ["644", "755"]}, "more": {"type": ["object", "null"]}, "loop": {"$ref": "#/$defs/Loop"},
    }});
    let save = json!({"required": ["path"], "properties": {
        "path": {"type": "string"}, "text": {"type": "string"}, "count": {"type": "integer"},
        "tags": {"type": "array", "items": {"type": "string"}},
    }});
    let parameters = [("edit", edit), ("now", json!({})), ("save", save)];
    let parameters = parameters.into_iter().map(|(name, schema)| (name.to_owned(), schema)).collect();
    Some(Arc::new(ToolSet { syntax, parameters, parallel, enforcement: Enforcement::None }))
}

#[derive(Clone)]
struct Case {
    in_reasoning: bool,
    tools: Option<Arc<ToolSet>>,
    state: InputState,
}

fn case(syntax: Syntax) -> Case {
    Case { in_reasoning: false, tools: create_tools(syntax, true), state: InputState::Complete }
}

impl Case {
    fn feed<'a>(&self, chunks: impl IntoIterator<Item = &'a str>) -> Delta {
        StreamParser::new(self.in_reasoning, self.tools.clone()).parse_chunks(chunks, self.state)
    }

    /// Parses `text`, and asserts the same result for one chunk, any two chunks, and one chunk per character.
    /// The engine never emits a partial character, so splits are rounded down to a character boundary.
    #[track_caller]
    fn parse(&self, text: &str) -> Delta {
        let unsplit = StreamParser::new(self.in_reasoning, self.tools.clone()).push(text, self.state);
        for split in 0..=text.len() {
            let (head, tail) = text.split_at(text.floor_char_boundary(split));
            assert_eq!(self.feed([head, tail]), unsplit, "{head:?} then {tail:?}");
        }
        assert_eq!(self.feed(text.split_inclusive(|_| true)), unsplit, "{text:?}");
        unsplit
    }
}

fn delta(reasoning: &str, content: &str, calls: &[(&str, Value)]) -> Delta {
    let calls = calls.iter().map(|(name, arguments)| ToolCall::new(name, arguments)).collect();
    Delta { reasoning: reasoning.into(), content: content.into(), calls }
}

/// Formats a call as Qwen's templates do.
fn format_call(syntax: Syntax, name: &str, arguments: &Value) -> String {
    let parameter = |(key, value): (&String, &Value)| {
        let value = match value {
            Value::String(text) => text.clone(),
            Value::Bool(flag) => if *flag { "True" } else { "False" }.to_owned(),
            Value::Null => "None".to_owned(),
            other => other.to_string(),
        };
        format!("<parameter={key}>\n{value}\n</parameter>\n")
    };
    let call = match syntax {
        Syntax::Json => format!("{{\"name\": \"{name}\", \"arguments\": {arguments}}}"),
        Syntax::Xml => {
            let parameters: String = arguments.as_object().unwrap().iter().map(parameter).collect();
            format!("<function={name}>\n{parameters}</function>")
        }
    };
    format!("<tool_call>\n{call}\n</tool_call>")
}

const SYNTAXES: [Syntax; 2] = [Syntax::Json, Syntax::Xml];

#[test]
fn splits_reasoning_content_and_calls_at_any_chunk_boundary() {
    let edit = json!({
        "path": "007", "text": "\n  if a < b: {\"好\"}\n", "line": 12, "dry": false, "note": null, "lines": [1, "2"],
        "mode": "644", "more": {"a": [true]}, "loop": 1.5, "unlisted": "word",
    });
    for syntax in SYNTAXES {
        let calls = [format_call(syntax, "edit", &edit), format_call(syntax, "now", &json!({}))].join("\n");
        let expected = delta("先想想。\n\na < b", "I will edit.", &[("edit", edit.clone()), ("now", json!({}))]);
        let text = format!("先想想。\n\na < b\n</think>\n\nI will edit.\n\n{calls}\n");
        assert_eq!(case(syntax).parse(&format!("<think>\n{text}")), expected);
        assert_eq!(Case { in_reasoning: true, ..case(syntax) }.parse(&text), expected);
        assert_eq!(case(syntax).parse(&format!("\n{calls}")).content, "");
    }
}

#[test]
fn number_coerced_to_string_keeps_its_digits() {
    let text = r#"<tool_call>{"name": "edit", "arguments": {"path": 3.10}}</tool_call>"#;
    assert_eq!(case(Syntax::Json).parse(text), delta("", "", &[("edit", json!({"path": "3.10"}))]));
}

#[test]
fn only_leading_think_block_is_reasoning() {
    for case in [case(Syntax::Xml), Case { tools: None, ..case(Syntax::Json) }] {
        for text in ["", " \n", "\n <thin", "  a <think>b</think> c\n\n", "</think>", "x <tool_cal", "<function=f>x"] {
            assert_eq!(case.parse(text), delta("", text, &[]));
        }
        assert_eq!(case.parse("<think>\n\n</think>\n\n    indented\n"), delta("", "    indented\n", &[]));
        assert_eq!(case.parse("\n<think>cut short </thi"), delta("cut short </thi", "", &[]));
    }
}

#[test]
fn argument_may_contain_call_tags() {
    let arguments = json!({"text": "</tool_call> </parameter> and <tool_call>\n<function=now></think>\\"});
    for syntax in SYNTAXES {
        assert_eq!(
            case(syntax).parse(&format_call(syntax, "edit", &arguments)),
            delta("", "", &[("edit", arguments.clone())])
        );
    }
}

#[test]
fn malformed_call_is_content_and_next_call_is_parsed() {
    for (syntax, malformed) in [
        (Syntax::Json, "Write <tool_call> first."),
        (Syntax::Json, "<tool_call>\n{\"name\": \"now\", \"arguments\": {\n</tool_call>"),
        (Syntax::Json, "<tool_call>{name: now}</tool_call>"),
        (Syntax::Json, "<tool_call>{\"arguments\": {}}</tool_call>"),
        (Syntax::Json, "<tool_call>{\"name\": \"edit\", \"path\": \"a\"}</tool_call>"),
        (Syntax::Json, "<tool_call>{\"name\": \"edit\", \"arguments\": [1]}</tool_call>"),
        (Syntax::Xml, "<tool_call>\n<function=edit>\npath: a\n</function>\n</tool_call>"),
        (Syntax::Xml, "<tool_call>\n<function=>\n</function>\n</tool_call>"),
        (Syntax::Xml, "<function=unknown>\n</function>"),
    ] {
        let text = format!("{malformed}\n{}", format_call(syntax, "now", &json!({})));
        assert_eq!(case(syntax).parse(&text), delta("", malformed, &[("now", json!({}))]));
    }
}

#[test]
fn truncated_call_is_content_unless_only_closing_tag_is_missing() {
    let arguments = json!({"text": "<tool_call><function=now></function></tool_call>"});
    for syntax in SYNTAXES {
        let text = format_call(syntax, "edit", &arguments);
        let complete = text.len() - "\n</tool_call>".len();
        for end in 0..text.len() {
            let expected = if end < complete {
                delta("", &text[..end], &[])
            } else {
                delta("", "", &[("edit", arguments.clone())])
            };
            assert_eq!(Case { state: InputState::Truncated, ..case(syntax) }.feed([&text[..end]]), expected);
        }
    }
}

#[test]
fn tolerates_common_syntax_errors() {
    let expected = delta("", "", &[("edit", json!({"line": 3, "text": "a\nb"}))]);
    for (syntax, text) in [
        (
            Syntax::Json,
            "<tool_call>{\"arguments\": {\"line\": \"3\", \"text\": \"a\nb\"}, \"name\": \"edit\"}</tool_call>",
        ),
        (Syntax::Json, r#"<tool_call>{"name": "edit", "arguments": "{\"line\": 3, \"text\": \"a\\nb\"}"}"#),
        (
            Syntax::Xml,
            "<function=edit><parameter=line> 3 </parameter><parameter=text>a\nb</parameter></function>\n</tool_call>",
        ),
    ] {
        assert_eq!(case(syntax).parse(text), expected);
    }
    let mistyped = format_call(Syntax::Json, "edit", &json!({"path": 7, "line": "three"}));
    assert_eq!(case(Syntax::Json).parse(&mistyped), delta("", "", &[("edit", json!({"path": "7", "line": "three"}))]));
}

#[test]
fn call_in_think_block_is_parsed_only_at_end_of_turn() {
    for syntax in SYNTAXES {
        let (case, call) = (Case { in_reasoning: true, ..case(syntax) }, format_call(syntax, "now", &json!({})));
        let reasoning = format!("Use <tool_call>, so:\n{call}");
        assert_eq!(case.parse(&format!("{reasoning}\n</think>\n\nNo.")), delta(&reasoning, "No.", &[]));
        assert_eq!(case.parse(&reasoning), delta("Use <tool_call>, so:", "", &[("now", json!({}))]));
        assert_eq!(Case { state: InputState::Truncated, ..case }.parse(&reasoning), delta(&reasoning, "", &[]));
    }
}

#[test]
fn parses_one_call_without_parallel_and_none_without_tools() {
    let text = ["now", "edit"].map(|name| format_call(Syntax::Xml, name, &json!({}))).join(" and ");
    let single = Case { tools: create_tools(Syntax::Xml, false), ..case(Syntax::Xml) };
    assert_eq!(single.parse(&text), delta("", "", &[("now", json!({}))]));
    assert_eq!(Case { tools: None, ..single }.parse(&text), delta("", &text, &[]));
}

#[test]
fn emits_each_delta_as_soon_as_it_is_unambiguous() {
    let mut parser = StreamParser::new(false, create_tools(Syntax::Json, true));
    for (chunk, expected) in [
        ("<think>\nHm", delta("Hm", "", &[])),
        ("m\n</th", delta("m", "", &[])),
        ("ink>\n\nSee <", delta("", "See", &[])),
        ("tool_call>", delta("", "", &[])),
        (" tags", delta("", " <tool_call> tags", &[])),
        ("<tool_call>{\"name\": \"now\"}", delta("", "", &[])),
        ("</tool_call>", delta("", "", &[("now", json!({}))])),
    ] {
        assert_eq!(parser.push(chunk, InputState::Partial), expected, "{chunk}");
    }
}

#[test]
fn detects_syntax_from_template() {
    assert_eq!(Syntax::detect(r#"{{ tools }}<tool_call>{\"name\": <name>}"#), Ok(Syntax::Json));
    assert_eq!(Syntax::detect(r#"{{ tools["name"] }}<tool_call><function=f><parameter=p>"#), Ok(Syntax::Xml));
    assert!(Syntax::detect("{{ messages }}").unwrap_err().contains("does not render `tools`"));
    assert!(Syntax::detect(r#"{{ tools["name"] }}<tool_call>f<arg_key>"#).unwrap_err().contains("neither"));
}

#[test]
fn random_tags_parse_losslessly_at_any_chunk_boundary() {
    let long = "x".repeat(300);
    let tags = ["<think>", "</think>", "<tool_call>", "<tool_call>", "</tool_call>"];
    let xml = ["<function=edit>", "<function=", "</function>", "<parameter=line>", "</parameter>"];
    let text = ["{\"name\": \"now\"}", "{", "}", "\"", "\\", "<", ">", "\n", " ", "1", "好", &long];
    let tokens = [&tags[..], &xml, &text].concat();
    let mut calls = 0;
    for seed in 0..5000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let state = if rng.bool() { InputState::Complete } else { InputState::Truncated };
        let case = Case { in_reasoning: rng.bool(), tools: create_tools(SYNTAXES[rng.usize(..2)], rng.bool()), state };
        let text: String = (0..rng.usize(..20)).map(|_| tokens[rng.usize(..tokens.len())]).collect();
        let unsplit = StreamParser::new(case.in_reasoning, case.tools.clone()).push(&text, state);
        let mut splits: Vec<_> = (0..12).map(|_| text.floor_char_boundary(rng.usize(..=text.len()))).collect();
        splits.extend([0, text.len()]);
        splits.sort_unstable();
        assert_eq!(
            case.feed(splits.windows(2).map(|split| &text[split[0]..split[1]])),
            unsplit,
            "seed {seed}: {text:?}"
        );

        calls += unsplit.calls.len();
        assert!(unsplit.calls.iter().all(|call| serde_json::from_str::<Map<_, _>>(&call.arguments).is_ok()));
        let normalize = |text: &str| text.replace("<think>", "").replace("</think>", "").replace([' ', '\n'], "");
        if unsplit.calls.is_empty() {
            assert_eq!(normalize(&(unsplit.reasoning + &unsplit.content)), normalize(&text), "seed {seed}");
        }
    }
    assert!(calls > 5, "only {calls} calls were parsed");
}

#[test]
fn random_arguments_round_trip() {
    let tokens = ["</parameter>x", "</tool_call>", "<", "\n", "\r\n", " ", "\"", "\\", "}", "1", "true", "null", "好"];
    for seed in 0..1000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let text: String = (0..rng.usize(..6)).map(|_| tokens[rng.usize(..tokens.len())]).collect();
        let (syntax, arguments) = (SYNTAXES[rng.usize(..2)], json!({"text": text, "line": rng.i64(..)}));
        let call = format_call(syntax, "edit", &arguments);
        assert_eq!(case(syntax).feed(call.split_inclusive('>')), delta("", "", &[("edit", arguments)]), "{call:?}");
    }
}
