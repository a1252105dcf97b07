//! Tool calls, reasoning and schemas, on real engines behind the server.

mod constrained;
mod fidelity;
mod parsing;
mod schemas;

use serde_json::{Value, json};

use crate::support::*;

const JSON: &str = include_str!("../../fixtures/templates/json.jinja");
const XML: &str = include_str!("../../fixtures/templates/xml.jinja");
const TAGS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];

impl Model {
    /// Generates `pieces`, one token each, then EOS. `special` marks the `TAGS` among them as special tokens.
    fn scripted(template: &str, pieces: &[&str], special: bool) -> Self {
        let directory = create_model_directory(template, pieces, |text| special && TAGS.contains(&text));
        Self::from_script(&directory, pieces.len())
    }

    /// With a bias that quickly ends think blocks, unquoted values and call sequences.
    fn random(template: &str, special: bool) -> Self {
        let added = [&TAGS[..], &["\n</parameter>"]].concat();
        let ids = (EOS_ID..).take(1 + added.len());
        let bias: Value = ids.map(|id| (id.to_string(), if id == EOS_ID { 1 } else { 8 })).collect();
        let common = json!({"temperature": 3, "top_k": 0, "top_p": 1, "seed": 1, "logit_bias": bias});
        Self::new(&create_model_directory(template, &added, |text| special && TAGS.contains(&text)), common)
    }

    fn post_chat(&self, fields: Value) -> HttpResponse {
        self.post(CHAT, &fields)
    }

    fn sample_choices(&self, choice_count: usize, fields: Value) -> Vec<Choice> {
        let reply = self.post_chat(merge_json(json!({"n": choice_count}), fields)).json();
        reply["choices"].as_array().unwrap().iter().map(Choice::parse).collect()
    }

    /// The first choice, which must be identical with and without streaming.
    #[track_caller]
    fn get_choice(&self, fields: Value) -> Choice {
        let full = Choice::parse(&self.post_chat(fields.clone()).json()["choices"][0]);
        let mut streamed = Choice::default();
        for event in self.post_chat(merge_json(fields, json!({"stream": true}))).events() {
            let (choice, delta) = (&event["choices"][0], Choice::parse(&event["choices"][0]));
            assert!(streamed.finish.is_empty(), "{event}");
            assert!(choice["delta"] != json!({}) || !delta.finish.is_empty(), "{event}");
            let calls = choice["delta"]["tool_calls"].as_array().into_iter().flatten();
            for (index, call) in (streamed.calls.len()..).zip(calls) {
                assert_eq!(call["index"], index);
            }
            streamed.reasoning += &delta.reasoning;
            streamed.content += &delta.content;
            streamed.calls.extend(delta.calls);
            streamed.finish = delta.finish;
        }
        assert_eq!(streamed, full);
        full
    }
}

#[derive(Debug, Default, PartialEq)]
struct Choice {
    reasoning: String,
    content: String,
    calls: Vec<(String, Value)>,
    finish: String,
}

impl Choice {
    fn new(reasoning: &str, content: &str, calls: &[(&str, Value)], finish: &str) -> Self {
        let calls = calls.iter().map(|(name, arguments)| ((*name).to_owned(), arguments.clone())).collect();
        Self { reasoning: reasoning.into(), content: content.into(), calls, finish: finish.into() }
    }

    fn parse(choice: &Value) -> Self {
        let message = choice.get("message").unwrap_or(&choice["delta"]);
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let calls = message["tool_calls"].as_array().into_iter().flatten().map(|call| {
            assert!(call["type"] == "function" && text(&call["id"]).starts_with("call_"), "{call}");
            (text(&call["function"]["name"]), serde_json::from_str(&text(&call["function"]["arguments"])).unwrap())
        });
        Self {
            reasoning: text(&message["reasoning_content"]),
            content: text(&message["content"]),
            calls: calls.collect(),
            finish: text(&choice["finish_reason"]),
        }
    }
}

fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn create_tool(name: &str, parameters: &Value, is_strict: bool) -> Value {
    let mut tool = tool(name, parameters.clone());
    tool["function"]["strict"] = is_strict.into();
    tool
}

fn require_format(schema: Value) -> Value {
    json!({"response_format": {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}})
}
