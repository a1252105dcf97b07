//! A call without its tags counts only if it names an offered tool and is the whole message.

use super::*;

const JSON_CALL: &str = r#"{"name": "save", "arguments": {"path": "a"}}"#;
const XML_CALL: &str = "<function=save>\n<parameter=path>\na\n</parameter>\n</function>";

fn list_wrappings(call: &str) -> [String; 5] {
    [
        call.to_owned(),
        format!("```json\n{call}\n```"),
        format!("\n```\n{call}\n```\n"),
        format!("<tools>\n{call}\n</tools>"),
        format!("```xml\n<tool_call>\n{call}\n</tool_call>\n```"),
    ]
}

#[test]
fn parses_message_of_untagged_calls() {
    let call = ("save", json!({"path": "a"}));
    for (syntax, text) in [(Syntax::Json, JSON_CALL), (Syntax::Xml, XML_CALL)] {
        for text in list_wrappings(text) {
            assert_eq!(case(syntax).parse(&text), delta("", "", std::slice::from_ref(&call)), "{text}");
            let twice = format!("<think>Hm.</think>\n{text}\n{text}");
            assert_eq!(case(syntax).parse(&twice), delta("Hm.", "", &[call.clone(), call.clone()]), "{twice}");
            let single = Case { tools: create_tools(syntax, false), ..case(syntax) };
            assert_eq!(single.feed([twice.as_str()]).calls.len(), 1);
        }
    }
}

#[test]
fn untagged_call_is_content_with_prose_truncation_or_unknown_tool() {
    for (syntax, text) in [(Syntax::Json, JSON_CALL), (Syntax::Xml, XML_CALL)] {
        for text in list_wrappings(text) {
            for text in
                [format!("For example:\n{text}"), format!("{text}\nIs that right?"), text.replace("save", "sav")]
            {
                assert_eq!(case(syntax).parse(&text), delta("", &text, &[]));
            }
            assert_eq!(
                Case { state: InputState::Truncated, ..case(syntax) }.feed([text.as_str()]),
                delta("", &text, &[])
            );
        }
    }
    for text in [
        r#"{"name": "save"}"#,
        r#"{"name": "save", "arguments": {}, "age": 3}"#,
        r#"{"arguments": {}, "name": "other"}"#,
        r#"<tools>{"name": "save", "parameters": {"type": "object", "properties": {}}}</tools>"#,
    ] {
        assert_eq!(case(Syntax::Json).parse(text), delta("", text, &[]));
    }
}

#[test]
fn ordinary_text_is_streamed_as_soon_as_it_cannot_be_a_call() {
    for text in ["H", "```p", "`a", "[1", "{\"i", "{\"name\": \"A", "```json\n{\"i", "<tools>\nH", "<b"] {
        let mut parser = StreamParser::new(false, create_tools(Syntax::Json, true));
        let (buffered, last) = text.split_at(text.len() - 1);
        assert_eq!(parser.push(buffered, InputState::Partial).content, "");
        assert_eq!(parser.push(last, InputState::Partial).content, text);
    }
}

#[test]
fn tagged_call_in_markdown_code_is_content() {
    for syntax in SYNTAXES {
        let (example, call) =
            (format_call(syntax, "save", &json!({"path": "a"})), format_call(syntax, "now", &json!({})));
        let inline = example.replace('\n', "");
        for prose in [format!("Like this:\n```xml\n{example}\n```"), format!("Write `{inline}` to save.")] {
            assert_eq!(case(syntax).parse(&prose), delta("", &prose, &[]));
            assert_eq!(case(syntax).parse(&format!("{prose}\n{call}")), delta("", &prose, &[("now", json!({}))]));
        }
        let unclosed = "Run:\n```sh\ndate";
        assert_eq!(case(syntax).parse(&format!("{unclosed}\n{call}")), delta("", unclosed, &[("now", json!({}))]));
    }
}

#[test]
fn function_element_after_prose_requires_closing_tag() {
    let text = format!("Saving.\n\n{XML_CALL}\n</tool_call>");
    assert_eq!(case(Syntax::Xml).parse(&text), delta("", "Saving.", &[("save", json!({"path": "a"}))]));
    for text in [format!("One writes {XML_CALL}\n</tool_call>"), format!("{text} But I will not.")] {
        assert_eq!(case(Syntax::Xml).parse(&text), delta("", &text, &[]));
    }
}
