use metainfer_engine::Message;

use super::*;

fn parse(endpoint: Endpoint, fields: Value) -> Result<ParsedRequest, ApiError> {
    let mut body = json!({"prompt": "Hi", "messages": [{"role": "user", "content": "Hi"}]});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    ParsedRequest::read(endpoint, &RequestBody::new(endpoint, body.clone()), body.to_string().len())
}

fn parse_chat(fields: Value) -> Request {
    parse(Endpoint::Chat, fields).unwrap().requests.remove(0)
}

const OPTIONAL: &str = "model n stop max_tokens max_completion_tokens temperature top_k top_p min_p seed logit_bias \
    repetition_penalty presence_penalty frequency_penalty stream stream_options logprobs top_logprobs echo ignore_eos \
    parallel_tool_calls functions tools tool_choice response_format suffix best_of modalities chat_template_kwargs return_tokens_as_token_ids";

#[test]
fn ignores_null_unknown_and_neutral_fields() {
    let nulls: Value = OPTIONAL.split_whitespace().map(|key| (key, Value::Null)).collect();
    let neutral = json!({
        "model": "gpt-4o", "user": "me", "never_heard_of": [1], "tools": [], "tool_choice": "auto", "suffix": "",
        "response_format": {"type": "text"}, "best_of": 1, "stop": [""], "modalities": ["text"], "logprobs": false,
    });
    for endpoint in [Endpoint::Chat, Endpoint::Completions] {
        let baseline = parse(endpoint, json!({})).unwrap();
        assert_eq!(parse(endpoint, nulls.clone()).unwrap(), baseline);
        assert_eq!(parse(endpoint, neutral.clone()).unwrap(), baseline);
    }
}

#[test]
fn maps_every_setting_to_engine_request() {
    let request = parse_chat(json!({
        "temperature": 0.5, "top_k": -1, "top_p": 0.25, "min_p": 0.125, "repetition_penalty": 2, "seed": -2,
        "presence_penalty": 1, "frequency_penalty": -1, "logit_bias": {"7": -100}, "stop": "x", "ignore_eos": true,
        "max_tokens": 9, "max_completion_tokens": 5.0, "logprobs": true, "top_logprobs": 3,
        "chat_template_kwargs": {"enable_thinking": false},
    }));
    let mut sampling = Sampling::default();
    sampling.temperature = Some(0.5);
    sampling.top_k = Some(0);
    sampling.top_p = Some(0.25);
    sampling.min_p = Some(0.125);
    sampling.repetition_penalty = Some(2.0);
    sampling.presence_penalty = Some(1.0);
    sampling.frequency_penalty = Some(-1.0);
    sampling.logit_bias = [(7, -100.0)].into();
    sampling.seed = Some(u64::MAX - 1);

    assert_eq!(request.sampling, sampling);
    assert_eq!((request.max_tokens, request.logprobs, request.ignore_eos), (Some(5), Some(3), true));
    assert_eq!(request.stop, ["x"]);
    assert_eq!(request.template_variables["enable_thinking"], false);
}

#[test]
fn normalizes_message_roles_and_content() {
    let request = parse_chat(json!({"messages": [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "name": null},
        {"role": "assistant", "content": null, "tool_calls": [{"function": {"name": "f", "arguments": "{\"x\": 1}"}}]},
    ]}));
    let mut assistant = Message::assistant("");
    assistant.extra.insert("tool_calls".into(), json!([{"function": {"name": "f", "arguments": {"x": 1}}}]));
    assert_eq!(request.prompt, Prompt::Chat(vec![Message::system("a\nb"), assistant]));
}

#[test]
fn converts_legacy_function_calls() {
    let function = json!({"name": "f", "arguments": "{\"x\": 1}"});
    let older = json!([{"role": "assistant", "function_call": function}, {"role": "function", "content": "2"}]);
    let calls = json!([{"type": "function", "function": function}]);
    let newer = json!([{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "2"}]);
    assert_eq!(parse_chat(json!({"messages": older})), parse_chat(json!({"messages": newer})));
}

#[test]
fn each_prompt_gets_n_requests_with_distinct_seeds() {
    let parsed = parse(Endpoint::Completions, json!({"prompt": ["a", [1, 2]], "n": 2, "seed": 7})).unwrap();
    let actual: Vec<_> = parsed.requests.into_iter().map(|request| (request.prompt, request.sampling.seed)).collect();
    let (text, ids) = (Prompt::Text("a".into()), Prompt::Tokens(vec![1, 2]));
    assert_eq!(actual, [(text.clone(), Some(7)), (text, Some(8)), (ids.clone(), Some(7)), (ids, Some(8))]);
}

#[test]
fn error_has_field_path_and_cause() {
    use Endpoint::{Chat, Completions};
    let user_body = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let tool = |name: &str| json!({"type": "function", "function": {"name": name}});
    for (endpoint, fields, param, cause) in [
        (Chat, json!({"messages": null}), "messages", "is required"),
        (Chat, json!({"messages": []}), "messages", "at least one"),
        (Chat, json!({"messages": vec![json!({}); 16_385]}), "messages", "limit is 16384"),
        (Chat, json!({"messages": ["Hi"]}), "messages[0]", "must be an object"),
        (Chat, json!({"messages": [{"role": "robot", "content": ""}]}), "messages[0].role", "robot"),
        (Chat, user_body(Value::Null), "messages[0].content", "is required"),
        (Chat, user_body(json!([{"type": "text", "text": 1}])), "messages[0].content[0].text", "a string, not 1"),
        (Chat, user_body(json!([{"type": "image_url"}])), "messages[0].content[0]", "`image_url`"),
        (Chat, json!({"temperature": "hot"}), "temperature", "must be a number"),
        (Chat, json!({"max_tokens": -2}), "max_tokens", "not -2"),
        (Chat, json!({"max_tokens": 1e30}), "max_tokens", "too large"),
        (Chat, json!({"n": 129}), "n", "from 1 to 128"),
        (Chat, json!({"n": 128, "user": "x".repeat(1 << 17)}), "n", "size of the body"),
        (Chat, json!({"stop": vec!["x"; 65]}), "stop", "limit is 64"),
        (Chat, json!({"stop": ["x".repeat(1025)]}), "stop[0]", "limit is 1024"),
        (Chat, json!({"stop": ["x", 1]}), "stop[1]", "must be a string, not 1"),
        (Chat, json!({"seed": "x"}), "seed", "must be a whole number"),
        (Chat, json!({"tool_choice": "any"}), "tool_choice", "must be auto, none, required or"),
        (Chat, json!({"messages": [{"role": "assistant", "tool_calls": [1]}]}), "messages[0].tool_calls[0]", "object"),
        (Chat, json!({"logit_bias": {"the": 1}}), "logit_bias", "token ids"),
        (Chat, json!({"logit_bias": {"1": "x"}}), "logit_bias.1", "a number"),
        (Chat, json!({"top_logprobs": 2}), "top_logprobs", "needs `logprobs`"),
        (Chat, json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage", "true or false"),
        (Chat, json!({"tools": [{"type": "function"}]}), "tools[0].function", "is required"),
        (Chat, json!({"tools": [{"type": "custom"}]}), "tools[0]", "`custom` in place of a function"),
        (Chat, json!({"tools": [tool("a>b")]}), "tools[0].function.name", "without spaces"),
        (Chat, json!({"tools": [tool("f"), tool("f")]}), "tools[1]", "an earlier tool"),
        (Chat, json!({"tools": vec![tool("f"); 513]}), "tools", "limit is 512"),
        (Chat, json!({"tool_choice": "required"}), "tool_choice", "no `tools`"),
        (Chat, json!({"tools": [tool("f")], "tool_choice": tool("g")}), "tool_choice.function.name", "one of the"),
        (Chat, json!({"functions": [{"name": "f"}]}), "functions", "older form of `tools`"),
        (Chat, json!({"response_format": {"type": "xml"}}), "response_format.type", "json_schema"),
        (Chat, json!({"response_format": {"type": "json_schema"}}), "response_format.json_schema", "is required"),
        (Completions, json!({"tools": [tool("f")]}), "tools", "another route"),
        (Chat, json!({"suffix": "end"}), "suffix", "not supported"),
        (Completions, json!({"best_of": 2}), "best_of", "not supported"),
        (Completions, json!({"logprobs": 21}), "logprobs", "from 0 to 20"),
        (Completions, json!({"prompt": []}), "prompt", "empty"),
        (Completions, json!({"prompt": [[1, -2]]}), "prompt[0][1]", "a token id"),
        (Completions, json!({"prompt": vec!["a"; 65], "n": 2}), "prompt", "130 answers"),
    ] {
        let error = parse(endpoint, fields).unwrap_err();
        assert_eq!((error.status, error.param.as_deref()), (400, Some(param)), "{error:?}");
        assert!(error.message.contains(param) && error.message.contains(cause), "{error:?}");
    }
}

#[test]
fn any_value_is_accepted_or_rejected_with_its_field_name() {
    let values = json!([true, -1, 0, 1.5, 1e300, u64::MAX, "", "x", [], [null], [[]], {}, {"type": 1}, {"1": null}]);
    for key in OPTIONAL.split_whitespace().chain(["prompt", "messages"]) {
        for value in values.as_array().unwrap() {
            for endpoint in [Endpoint::Chat, Endpoint::Completions] {
                if let Err(error) = parse(endpoint, json!({key: value})) {
                    assert!(error.status == 400 && error.param.unwrap().starts_with(key), "{key} = {value}");
                }
            }
        }
    }
}
