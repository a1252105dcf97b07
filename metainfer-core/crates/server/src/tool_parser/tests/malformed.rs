//! Malformed markup is repaired or becomes content. A value is never assigned to the wrong argument or call.

use fastrand::Rng;

use super::*;

fn format_save(parameters: &str) -> String {
    format!("<tool_call>\n<function=save>\n{parameters}</function>\n</tool_call>")
}

#[test]
fn value_ends_at_next_argument_or_call() {
    let first = ("save", json!({"path": "a.txt", "text": "first"}));
    let second = ("save", json!({"path": "b.txt", "text": "second"}));
    let valid = format_call(Syntax::Xml, first.0, &first.1);
    for (original, replacement) in [
        ("first\n</parameter>", "first"),
        ("a.txt\n</parameter>", "a.txt"),
        ("a.txt\n</parameter>\n", "a.txt"),
        ("first\n</parameter>\n", "first"),
        ("\n</parameter>", ""),
        ("\n</parameter>", "</parameter>"),
        ("</parameter>", "</parameter>\n</parameter>"),
        ("</parameter>", "</parameter/>"),
        ("</parameter>", "</parameter1>"),
        ("</parameter>", "</parameter"),
        ("a.txt\n</parameter>", "a.txt\n</path>"),
        ("</parameter>\n</function>", "</parameter_function>"),
        ("</parameter>\n</function>", "</function>\n</parameter>"),
        ("</parameter>\n</function>\n", ""),
        ("</function>\n", ""),
        ("</function>", "</function>\n</function>"),
        ("\n</tool_call>", ""),
        ("</tool_call>", "</tool_call>\n</tool_call>"),
        ("<tool_call>", "<tool_call>\n<tool_call>"),
        ("<parameter=text>", "<parameter=text"),
        ("<parameter=text>", "<parameter=\"text\">"),
        ("<parameter=text>", "<parameter name=\"text\">"),
        ("<parameter=text>", "<parameter=text>\n<parameter=text>"),
        ("\n", "\r\n"),
        ("\n", ""),
    ] {
        let text = valid.replace(original, replacement);
        assert_eq!(case(Syntax::Xml).parse(&text), delta("", "", std::slice::from_ref(&first)), "{text}");
        let text = format!("{text}\n{}", format_call(Syntax::Xml, second.0, &second.1));
        assert_eq!(case(Syntax::Xml).parse(&text), delta("", "", &[first.clone(), second.clone()]), "{text}");
    }
}

#[test]
fn unclosed_value_excludes_call_in_other_syntax() {
    let second = ("save", json!({"path": "b.txt", "text": "second"}));
    let text = [format_save("<parameter=path>\na.txt\n"), format_call(Syntax::Json, second.0, &second.1)].join("\n");
    let expected = delta("", "", &[("save", json!({"path": "a.txt"})), second]);
    assert_eq!(case(Syntax::Xml).parse(&text), expected);
    let invalid = text.replace("second\"", "second");
    assert_eq!(case(Syntax::Xml).parse(&invalid), delta("", &invalid, &[]));

    let unclosed = "<tool_call>\n{'name': 'save', 'arguments': {'path': 'a.txt}}\n</tool_call>";
    let text =
        format!("{unclosed}\n<tool_call>\n{{\"name\": \"save\", \"arguments\": {{\"path\": \"b'}}}}\n</tool_call>");
    assert_eq!(case(Syntax::Json).parse(&text), delta("", &text, &[]));
}

#[test]
fn unclosed_value_excludes_following_prose() {
    let unclosed = format_save("<parameter=path>\na.txt\n");
    let text = format!("{unclosed}\nAnd then:\n{}", format_call(Syntax::Xml, "now", &json!({})));
    let expected = delta("", "And then:", &[("save", json!({"path": "a.txt"})), ("now", json!({}))]);
    assert_eq!(case(Syntax::Xml).parse(&text), expected);
}

#[test]
fn ambiguous_markup_is_content_including_quoted_calls() {
    let quoted = format_call(Syntax::Xml, "now", &json!({}));
    for text in [
        format_save("<parameter=path>\na.txt\n</parameter>\nfirst\n</parameter>\n"),
        format_save("<parameter=path>\na.txt\n</parameter>\n<parameter=path>\nb.txt\n</parameter>\n"),
        format_save("<parameter=path>\na.txt\n</parameter>\n</function>\n<parameter=text>\nfirst\n</parameter>\n"),
        format_save("<parameter=path>\na.txt\n<parameter=text>\nfirst\n</parameter>\n</parameter>\n"),
        format_save(&format!("path: a.txt\n<parameter=text>\n{quoted}\n</parameter>\n")),
        format!("<tool_call>\n<function=save>\n<parameter=text>\nfirst\n{quoted}"),
        format_save("<parameter=path>\na.txt<parameter=text>first\n</parameter>\n"),
        format_save("<parameter=path>\na.txt\n<parameter=content>\nfirst\n</parameter>\n"),
        format_save("<parameter=path>\na.txt\n</path>\n<text>\nfirst\n</text>\n"),
        format_save("<parameter=path>\na.txt\n<text>\nfirst\n</parameter>\n"),
        r#"<tool_call>{"name": 1.50, "arguments": {}}</tool_call>"#.to_owned(),
        r#"<tool_call>{"name": "save", "arguments": {"path": "a"}, "text": "first"}</tool_call>"#.to_owned(),
        r#"<tool_call>{"name": "save", "arguments": {"path": "a", "path": "b"}}</tool_call>"#.to_owned(),
        r#"<tool_call>{"name": "save", "arguments": {"path": "C:\new\dir"}}</tool_call>"#.to_owned(),
    ] {
        assert_eq!(case(Syntax::Xml).parse(&text), delta("", &text, &[]));
    }
}

#[test]
fn well_formed_value_keeps_quoted_tags() {
    let quoted = format_call(Syntax::Xml, "save", &json!({"path": "b.txt", "count": 2}));
    for text in [
        &quoted,
        &format!("Calls look like this:\n```xml\n{quoted}\n{quoted}\n```\n"),
        "Use <parameter=count> for the count.",
        "<parameter=count> sets the count.",
        "It ends with <parameter=count>",
        "<svg>\n<count>\n3\n</count>\n<text>\nb\n</text>\n</svg>",
        "a\n</function>\n</tool_call>\n<tool_call>\n{\"name\": \"now\"}\n</tool_call>\nb",
        "<parameter=count>\n3\n</parameter>",
        "For example:\n<parameter=path>\nb.txt\n</parameter>",
        "a\n</parameter>\nb",
        "a\n</function>\nb",
        "a\n</function>\n</tool_call>\nb",
        "a\n</parameter>\n</function>\nb",
        "Close with </parameter></function></tool_call> and stop.",
        "Open with <function=f><parameter=p> and go on.",
        "It ends with </parameter>",
        "<function name=\"f\">\n<parameter name=\"a\">1</parameter>\n<parameter name=\"b\">2</parameter>\n</function>",
    ] {
        for arguments in [json!({"path": "a.txt", "text": text}), json!({"text": text, "path": "a.txt"})] {
            for syntax in SYNTAXES {
                let output =
                    [format_call(syntax, "save", &arguments), format_call(syntax, "now", &json!({}))].join("\n");
                let expected = delta("", "", &[("save", arguments.clone()), ("now", json!({}))]);
                assert_eq!(case(syntax).feed(output.split_inclusive('\n')), expected, "{output}");
            }
        }
    }
}

#[test]
fn parses_json_calls_with_malformed_delimiters() {
    let [first, second] = ["a", "b"].map(|path| json!({"name": "save", "arguments": {"path": path}}));
    let expected = delta("", "", &[("save", json!({"path": "a"})), ("save", json!({"path": "b"}))]);
    for text in [
        format!("<tool_call>\n{first}\n<tool_call>\n{second}\n</tool_call>"),
        format!("<tool_call>\n{first}\n{second}\n</tool_call>"),
        format!("<tool_call>\n[{first}, {second}]\n</tool_call>"),
        format!("<tool_call>\n{{{first}}}\n</tool_call>\n<tool_call>\n{second}}}\n</tool_call>"),
        format!("{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>"),
    ] {
        for syntax in SYNTAXES {
            assert_eq!(case(syntax).parse(&text), expected, "{text}");
        }
    }
}

#[test]
fn grammar_disables_repair_and_untagged_calls() {
    let create_case = |syntax, enforcement| {
        let mut tools = Arc::into_inner(create_tools(syntax, true).unwrap()).unwrap();
        tools.enforcement = enforcement;
        Case { tools: Some(Arc::new(tools)), ..case(syntax) }
    };
    let arguments = json!({"path": "a\n<parameter=text>\nb\n</function>\n</tool_call>"});
    let output = format_call(Syntax::Xml, "save", &arguments);
    let calls = [("save", arguments)];
    assert_eq!(create_case(Syntax::Xml, Enforcement::WholeOutput).parse(&output), delta("", "", &calls));
    let strict = create_case(Syntax::Xml, Enforcement::TaggedCalls);
    assert_eq!(strict.parse(&format!("Sure.{output}")), delta("", "Sure.", &calls));
    for unenforced in [
        "<function=now>\n</function>\n</tool_call>",
        "<tool_call><function=now>\n</function>\n</tool_call>",
        "<tool_call> \n{\"name\": \"now\"}</tool_call>",
        "```\na\n<tool_call>\n{\"name\": \"now\", \"arguments\": {}}\n</tool_call><tool_call>{\"name\": \"now\", \"arguments\": {}}</tool_call>",
    ] {
        assert_eq!(strict.parse(unenforced), delta("", unenforced, &[]));
    }
    for text in [r#"{"name": "now", "arguments": {}}"#, r#"["<tool_call><function=now></function></tool_call>"]"#] {
        assert_eq!(create_case(Syntax::Json, Enforcement::WholeOutput).parse(text), delta("", text, &[]));
    }
}

/// Calls of `save` in which every value is distinct.
fn generate_calls(rng: &mut Rng) -> Vec<(&'static str, Value)> {
    let generate_call = |index: usize| {
        let text = rng.choice(["plain", "two\nlines", "a < b", "with </parameter> inside", "好"]).unwrap();
        let mut arguments = vec![
            ("text", json!(format!("{text} {index}"))),
            ("count", json!(100 + index)),
            ("tags", json!([format!("tag {index}")])),
        ];
        arguments.retain(|_| rng.bool());
        arguments.push(("path", json!(format!("{index}.txt"))));
        rng.shuffle(&mut arguments);
        ("save", arguments.into_iter().collect())
    };
    let call_count = 3;
    (0..call_count).map(generate_call).collect()
}

/// The byte ranges of the markup in valid calls: tags that start a line, and in JSON the punctuation too.
fn find_markup(text: &str, syntax: Syntax) -> Vec<std::ops::Range<usize>> {
    let tags = scan::find_tags(text).map(|(range, _)| range);
    let mut ranges: Vec<_> = tags.filter(|range| range.start == 0 || text[..range.start].ends_with('\n')).collect();
    if syntax == Syntax::Json {
        ranges.extend(text.match_indices(['{', '}', '[', ']', ',', ':']).map(|(index, _)| index..index + 1));
    }
    ranges.sort_by_key(|range| range.start);
    ranges
}

/// Each parsed call is one of `calls`, complete and in order, and the values of the others are in the content.
#[track_caller]
fn assert_no_value_moved(actual: &Delta, calls: &[(&str, Value)], output: &str) {
    let mut parsed = actual.calls.iter().peekable();
    for (expected, (_, arguments)) in delta("", "", calls).calls.iter().zip(calls) {
        let path = arguments["path"].as_str().unwrap();
        let is_lost = parsed.next_if_eq(&expected).is_none() && output.contains(path) && !actual.content.contains(path);
        assert!(!is_lost, "{output}\n{actual:#?}");
    }
    assert_eq!(parsed.next(), None, "{output}");
}

#[test]
fn no_missing_doubled_or_swapped_tag_moves_a_value() {
    for seed in 0..12 {
        let mut rng = Rng::with_seed(seed);
        let (syntax, calls) = (if seed % 4 == 0 { Syntax::Json } else { Syntax::Xml }, generate_calls(&mut rng));
        let text =
            calls.iter().map(|(name, arguments)| format_call(syntax, name, arguments)).collect::<Vec<_>>().join("\n");
        let (case, markup) = (case(syntax), find_markup(&text, syntax));
        for (index, range) in markup.iter().enumerate() {
            let (before, tag, after) = (&text[..range.start], &text[range.clone()], &text[range.end..]);
            let missing = format!("{before}{}", after.strip_prefix('\n').unwrap_or(after));
            let mut outputs = vec![missing, format!("{before}{tag}\n{tag}{after}")];
            outputs.extend(markup.get(index + 1).map(|next| {
                [before, &text[next.clone()], &text[range.end..next.start], tag, &text[next.end..]].concat()
            }));
            for (kind, output) in outputs.iter().enumerate() {
                let actual = case.feed([output.as_str()]);
                assert_no_value_moved(&actual, &calls, output);
                if tag.starts_with("</") && kind < 2 {
                    assert_eq!(actual, delta("", "", &calls), "{output}");
                }
                if rng.usize(..4) == 0 {
                    assert_eq!(case.feed(output.split_inclusive(|_| true)), actual, "{output}");
                }
            }
        }
    }
}

#[test]
fn truncation_never_shortens_or_moves_a_value() {
    for seed in 0..8 {
        let mut rng = Rng::with_seed(seed);
        let (syntax, calls) = (SYNTAXES[usize::from(seed > 1)], generate_calls(&mut rng));
        let mut text = calls.iter().map(|(name, arguments)| format_call(syntax, name, arguments)).collect::<String>();
        if seed > 3 {
            text = text.replacen("</parameter>\n</function>", "</function>", 1);
        }
        // A stop string can also truncate a call, and the state is then `Complete`.
        for case in [InputState::Truncated, InputState::Complete].map(|state| Case { state, ..case(syntax) }) {
            for (end, _) in text.char_indices() {
                assert_no_value_moved(&case.feed([&text[..end]]), &calls, &text[..end]);
            }
        }
    }
}
