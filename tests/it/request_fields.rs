//! Request fields that change the output, on the built-in engine and on every route.

use metainfer_core::{Message, ReasoningEffort, Request, TruncationSide};
use serde_json::{Value, json};

use crate::support::*;

const CHAT_ROUTES: [&str; 3] = [CHAT, RESPONSES, MESSAGES];
const ALL_ROUTES: [&str; 4] = [CHAT, COMPLETIONS, RESPONSES, MESSAGES];

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}\
    <|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
const THINKING_SUFFIX: &str = "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}";

/// Generates `outputs`, a token each from id 259 on, and then ends. Tokens of the form `<|name|>` are special.
fn create_model(template: &str, outputs: &[&str], other_tokens: &[&str]) -> Model {
    let directory = create_model_directory(template, &[outputs, other_tokens].concat(), |text| text.starts_with("<|"));
    edit_json(directory.path().join("tokenizer.json"), |tokenizer| {
        let (marker, sequence) = ("<|endoftext|>", |id| json!({"Sequence": {"id": id, "type_id": 0}}));
        tokenizer["post_processor"] = json!({
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": marker, "type_id": 0}}, sequence("A")],
            "pair": [sequence("A"), sequence("B")],
            "special_tokens": {marker: {"id": marker, "ids": [256], "tokens": [marker]}},
        });
    });
    let mut model = Model::from_script(&directory, outputs.len());
    model.common["max_tokens"] = 20.into();
    model
}

impl Model {
    /// The content, without any reasoning.
    #[track_caller]
    fn get_content(&self, route: &str, fields: &Value) -> String {
        let reply = self.post(route, fields).json();
        let find_block = |key: &str, kind: &str| {
            reply[key].as_array().unwrap().iter().find(|block| block["type"] == kind).cloned().unwrap_or_default()
        };
        let text = match route {
            CHAT => reply["choices"][0]["message"]["content"].clone(),
            COMPLETIONS => reply["choices"][0]["text"].clone(),
            RESPONSES => find_block("output", "message")["content"][0]["text"].clone(),
            _ => find_block("content", "text")["text"].clone(),
        };
        text.as_str().unwrap_or_default().to_owned()
    }

    #[track_caller]
    fn count_prompt_tokens(&self, route: &str, fields: &Value) -> u64 {
        let usage = &self.post(route, fields).json()["usage"];
        ["prompt_tokens", "input_tokens", "cache_read_input_tokens"].iter().filter_map(|&key| usage[key].as_u64()).sum()
    }

    fn render_prompt(&self, request: Request) -> String {
        self.engine.detokenize(self.engine.generate(request).unwrap().prompt_tokens()).unwrap()
    }
}

#[test]
fn each_field_changes_the_text_on_every_route() {
    let model = create_model(CHATML, &["one", "<|CUT|>", " two", " three"], &[]);
    for (fields, expected) in [
        (json!({}), "one two three"),
        (json!({"stop_token_ids": [260]}), "one"),
        (json!({"stop_token_ids": [261], "ignore_eos": true}), "one"),
        (json!({"stop_token_ids": [261], "include_stop_str_in_output": true}), "one two"),
        (json!({"stop": "tw", "no_stop_trim": true}), "one tw"),
        (json!({"skip_special_tokens": false}), "one<|CUT|> two three"),
        (json!({"skip_special_tokens": false, "stop": "<|CUT|>"}), "one"),
        (json!({"stop_token_ids": [259], "min_tokens": 2}), " two"),
        (json!({"stop": ["ne", "ee"], "min_tokens": 1}), "one two thr"),
        (json!({"stop": "e t", "min_tokens": 2}), "on"),
        (json!({"min_tokens": 5}), "one two threeone"),
        (json!({"allowed_token_ids": [262, EOS_ID]}), " three"),
        (json!({"max_tokens": -1}), "one two three"),
        (json!({"max_tokens": null, "n_predict": 1}), "one"),
        (json!({"max_tokens": -1, "max_output_tokens": 3}), "one two"),
        (json!({"guided_json": {"const": 7}}), "7"),
        (json!({"guided_json": {"const": 123}, "stop": "2", "stop_token_ids": [50, 51]}), "123"),
        (json!({"json_schema": "{\"const\": 7}"}), "7"),
        (json!({"structured_outputs": {"json": {"const": 7}}}), "7"),
        (json!({"response_format": {"type": "json_object", "schema": {"const": 7}}}), "7"),
        (
            json!({"guided_choice": ["a\"/\\猫", "b"], "min_tokens": 3, "logit_bias": {"258": 9}, "regex": ""}),
            "a\"/\\猫",
        ),
        (json!({"guided_regex": "^x/\\d{2}$"}), "x/01"),
        (json!({"structured_outputs": {"regex": "[a-z]+ two"}, "stop": " th"}), "one two"),
    ] {
        for route in ALL_ROUTES {
            assert_eq!(model.get_content(route, &fields), expected, "{fields} on {route}");
        }
    }
    let choice = &model.post(CHAT, &json!({"stop_token_ids": [260]})).json()["choices"][0];
    assert_eq!((&choice["finish_reason"], &choice["stop_reason"]), (&json!("stop"), &json!(260)));

    for (fields, cause) in [
        (json!({"stop_token_ids": [9999]}), "`stop_token_ids`: token 9999"),
        (json!({"allowed_token_ids": []}), "`allowed_token_ids`"),
        (json!({"allowed_token_ids": [1], "guided_choice": ["a"]}), "`allowed_token_ids`"),
        (json!({"min_tokens": 21}), "`min_tokens`"),
        (json!({"guided_regex": "(a"}), "`guided_regex`"),
        (json!({"guided_regex": "a\\"}), "`guided_regex`"),
        (json!({"guided_json": {"type": "nothing"}}), "`guided_json`"),
        (json!({"guided_json": {}, "guided_choice": ["a"]}), "cannot be combined with `guided_json`"),
        (json!({"truncate_prompt_tokens": 0}), "`truncate_prompt_tokens`"),
        (json!({"bad_words": ["one"]}), "`bad_words`"),
    ] {
        for route in ALL_ROUTES {
            let response = model.post(route, &fields);
            assert!(response.status == 400 && response.body.contains(cause), "{fields} on {route}: {}", response.body);
        }
    }
    model.post(COMPLETIONS, &json!({"suffix": "x"})).assert_error(400, "invalid_value", "no fill-in-the-middle tokens");
}

#[test]
fn prompt_options_change_the_rendered_prompt() {
    let infill_tokens = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"];
    let model = create_model(CHATML, &["Fine.", "<|file_sep|>", " more"], &infill_tokens);
    let render = |mut request: Request, configure: fn(&mut Request)| {
        configure(&mut request);
        model.render_prompt(request)
    };
    let (text, chat) = (Request::text("abcd"), Request::chat([Message::user("Hi"), Message::assistant("Once ")]));
    assert_eq!(render(text.clone(), |request| request.add_special_tokens = Some(false)), "abcd");
    assert_eq!(render(text.clone(), |request| request.truncate_prompt_tokens = Some(3)), "bcd");
    let keep_start = |request: &mut Request| {
        (request.truncate_prompt_tokens, request.truncation_side) = (Some(3), TruncationSide::Right);
    };
    assert_eq!(render(text.clone(), keep_start), "<|endoftext|>ab");
    let infill = render(text, |request| request.suffix = Some("z".into()));
    assert_eq!(infill, "<|endoftext|><|fim_prefix|>abcd<|fim_suffix|>z<|fim_middle|>");
    let continued = render(chat.clone(), |request| request.continue_final_message = true);
    assert_eq!(continued, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nOnce ");
    assert!(render(chat, |request| request.add_special_tokens = Some(true)).starts_with("<|endoftext|><|im_start|>"));

    assert_eq!(model.get_content(COMPLETIONS, &json!({"suffix": "z"})), "Fine.");
    let messages = json!([{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Once"}]);
    for route in CHAT_ROUTES {
        let fields = json!({"messages": messages, "continue_final_message": true, "add_generation_prompt": false});
        assert_eq!(model.count_prompt_tokens(route, &fields), 28, "{route}");
        assert_eq!(model.count_prompt_tokens(route, &json!({"add_generation_prompt": false})), 10, "{route}");
    }
    // On Messages a last message from the assistant is a prefill.
    assert_eq!(model.count_prompt_tokens(MESSAGES, &json!({"messages": messages})), 28);
    let fields = json!({"prompt": "a".repeat(2000), "truncate_prompt_tokens": -1, "max_tokens": 1000});
    assert_eq!(model.count_prompt_tokens(COMPLETIONS, &fields), 24);

    let count_cached_tokens = |fields: Value| {
        let reply = model.post(COMPLETIONS, &merge_json(json!({"prompt": "b".repeat(70)}), fields)).json();
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    let salted = json!({"cache_salt": "tenant"});
    let counts = [salted.clone(), json!({}), salted, json!({})].map(count_cached_tokens);
    assert!(counts[..3] == [0; 3] && counts[3] > 0, "{counts:?}");
}

#[test]
fn stop_strings_skip_reasoning_and_a_budget_ends_it() {
    let outputs = ["The Question:", " is a sum.", "</think>", "\n\n4", "\nQuestion: next"];
    let model = create_model(&[CHATML, THINKING_SUFFIX].concat(), &outputs, &[]);
    for route in CHAT_ROUTES {
        for stop in ["Question:", "\n"] {
            let content = model.get_content(route, &json!({"stop": [stop], "enable_thinking": true}));
            assert_eq!(content.trim_end(), "4", "{stop:?} on {route}");
        }
        let fields = json!({"stop": "\n", "thinking": {"type": "enabled", "budget_tokens": 1}});
        let fields = if route == RESPONSES { json!({"stop": "\n", "thinking_token_budget": 1}) } else { fields };
        assert_eq!(model.get_content(route, &fields), " is a sum.", "{route}");
        assert_eq!(model.get_content(route, &json!({"stop": " is", "reasoning_effort": "none"})), "The Question:");
    }
    for fields in
        [json!({"reasoning": false, "text": "own"}), json!({"thinking": false, "reasoning_effort": "default"})]
    {
        assert_eq!(model.get_content(CHAT, &merge_json(fields, json!({"stop": " is"}))), "The Question:");
    }
    let get_message = |fields: Value| model.post(CHAT, &fields).json()["choices"][0]["message"].clone();
    let message = get_message(json!({"stop": "</think>"}));
    assert_eq!([&message["reasoning"], &message["reasoning_content"]], [&json!("The Question: is a sum."); 2]);
    assert_eq!(message["content"], "");
    assert_eq!(get_message(json!({"include_reasoning": false})).get("reasoning_content"), None);
    assert_eq!(get_message(json!({"thinking_token_budget": 0, "guided_choice": ["yes"]}))["content"], "yes");
    assert_eq!(model.get_content(COMPLETIONS, &json!({"stop": "Question:"})), "The ");
}

#[test]
fn stop_string_does_not_truncate_tool_call() {
    let call = "\n{\"name\": \"save\", \"arguments\": {\"text\": \"a END b\"}}\n";
    let template = ["{% if tools %}Write <tool_call>{\"name\": ...}{% endif %}", CHATML].concat();
    let model = create_model(&template, &["<tool_call>", call, "</tool_call>", "Done END more"], &[]);
    let tool = json!({"type": "function", "function": {"name": "save", "parameters": {"properties": {"text": {}}}}});
    let reply = model.post(CHAT, &json!({"tools": [tool], "stop": " END"})).json();
    let message = &reply["choices"][0]["message"];
    assert!(message["tool_calls"][0]["function"]["arguments"].as_str().unwrap().contains("a END b"), "{message}");
    assert_eq!(message["content"], "Done");
}

#[test]
fn reasoning_effort_becomes_the_nearest_level_that_the_template_accepts() {
    let strict = "{% set level = reasoning_effort | default('xhigh') %}\
        {% if level not in ('xhigh', 'medium', 'low') %}{{ raise_exception('bad level') }}{% endif %}";
    let lenient = "{% set level = 'high' if reasoning_effort == 'high' else 'max' %}";
    let report =
        "{% if messages[0].content == 'Hi' %}{{ raise_exception('level=' ~ level ~ ';') }}{% endif %}{{ level }}";
    for (template, levels) in [
        (strict, [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh")]),
        (lenient, [("low", "high"), ("high", "high"), ("xhigh", "max"), ("ultra", "max")]),
    ] {
        let model = create_model(&[template, report].concat(), &[], &[]);
        for (effort, expected) in levels {
            for (route, fields) in [
                (CHAT, json!({"reasoning_effort": effort})),
                (RESPONSES, json!({"reasoning": {"effort": effort}})),
                (MESSAGES, json!({"output_config": {"effort": effort}, "thinking": {"type": "adaptive"}})),
            ] {
                let body = model.post(route, &fields).body;
                assert!(body.contains(&format!("level={expected};")), "{effort} on {route}: {body}");
            }
            let mut request = Request::chat([Message::user("Hello")]);
            request.reasoning_effort = Some(effort.parse::<ReasoningEffort>().unwrap());
            assert_eq!(model.render_prompt(request), expected);
        }
        model.post(CHAT, &json!({"reasoning_effort": "huge"})).assert_error(400, "invalid_value", "`reasoning_effort`");
    }
}

#[test]
fn a_late_system_message_reaches_the_model_whatever_the_template_accepts() {
    let listing = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";
    let raise_for = |messages: &str| {
        format!(
            "{{% for m in {messages} if m.role == 'system' %}}{{{{ raise_exception('no') }}}}{{% endfor %}}{listing}"
        )
    };
    let dropping =
        listing.replace("in messages", "in messages if m.role != 'system' or m.content == messages[0].content");
    let turns = [("system", "a"), ("user", "b"), ("assistant", "c"), ("system", "d"), ("user", "e")];
    for (template, expected) in [
        (listing.to_owned(), "[system:a][user:b][assistant:c][system:d][user:e]"),
        (raise_for("messages[1:]"), "[system:a][user:b][assistant:c][user:d\n\ne]"),
        (dropping, "[system:a][user:b][assistant:c][user:d\n\ne]"),
        (raise_for("messages"), "[user:a\n\nb][assistant:c][user:d\n\ne]"),
    ] {
        let model = create_model(&template, &["Fine."], &[]);
        assert_eq!(model.render_prompt(Request::chat(turns.map(|(role, text)| Message::new(role, text)))), expected);
        let messages = turns.map(|(role, text)| json!({"role": role, "content": text}));
        for route in CHAT_ROUTES {
            assert_eq!(model.get_content(route, &json!({"messages": messages})), "Fine.", "{route}");
            assert_eq!(model.get_content(route, &json!({"messages": messages[..1]})), "Fine.", "{route}");
        }
    }
}

#[test]
fn earlier_reasoning_has_two_names_and_an_unpaired_surrogate_is_replaced() {
    let model = create_model(CHATML, &["Fine."], &[]);
    let user = json!({"role": "user", "content": "Hi"});
    let counts = ["unknown", "reasoning_content", "reasoning"].map(|key| {
        let messages = json!([user, {"role": "assistant", "content": "Yes", key: "t".repeat(40)}, user]);
        model.count_prompt_tokens(CHAT, &json!({"messages": messages}))
    });
    assert_eq!(counts[1..], [counts[0] + 40; 2]);

    for (route, prompt) in [
        (CHAT, r#""messages": [{"role": "user", "content": "cut \ud83d"}]"#),
        (MESSAGES, r#""messages": [{"role": "user", "content": "cut \ud83d"}]"#),
        (RESPONSES, r#""input": "cut \ud83d""#),
        (COMPLETIONS, r#""prompt": "cut \ud83d", "echo": true"#),
    ] {
        let body = format!(r#"{{{prompt}, "max_tokens": 1, "logit_bias": {{"259": 100}}}}"#);
        let reply = model.server.client.send("POST", route, &[], body.as_bytes()).json().to_string();
        assert!(reply.contains(if route == COMPLETIONS { "cut \u{fffd}Fine." } else { "Fine." }), "{reply}");
    }
}
