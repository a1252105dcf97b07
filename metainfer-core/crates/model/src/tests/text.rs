//! Tokenizing, streaming and chat templates, mostly against what transformers gave (`tests/fixtures/text`).

use serde_json::{Value, json};

use super::{TempModel, create_user_chat, encode_chat, get_text_fixture, render};
use crate::{ModelDirectory, Tokenizer};

const TOKENIZERS: [&str; 2] = ["byte-level", "byte-fallback"];
const CONTROL_TOKENS: [&str; 4] = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"];

fn read_reference() -> Value {
    serde_json::from_slice(&std::fs::read(get_text_fixture("reference.json")).unwrap()).unwrap()
}

fn open_model(tokenizer: &str, template: &str) -> ModelDirectory {
    TempModel::with_tokenizer(tokenizer).write("chat_template.jinja", template).open()
}

fn decode_streaming(tokenizer: &Tokenizer, context: &[u32], ids: &[u32]) -> String {
    let mut stream = tokenizer.stream(context);
    ids.iter().map(|&id| stream.push(id)).collect::<String>() + &stream.finish()
}

fn assert_texts_match(tokenizer: &Tokenizer, texts: &Value, recorded: &Value) {
    for (index, text) in texts.as_array().unwrap().iter().enumerate() {
        let ids = tokenizer.encode(text.as_str().unwrap()).unwrap();
        assert_eq!(json!(ids), recorded["ids"][index], "{text}");
        assert_eq!(tokenizer.decode(&ids).unwrap(), recorded["decoded"][index]);
        // The completion continues correctly wherever the prompt ends, even inside a character.
        for split_index in 0..=ids.len() {
            let (prompt, completion) = ids.split_at(split_index);
            let mut stream = tokenizer.stream(&[]);
            let start: String = prompt.iter().map(|&id| stream.push(id)).collect();
            let streamed = start + &decode_streaming(tokenizer, prompt, completion);
            assert_eq!(streamed, recorded["streamed"][index], "split at {split_index}");
        }
    }
}

fn assert_chats_match(model: &ModelDirectory, chats: &Value, recorded: &Value) {
    for (index, chat) in chats.as_array().unwrap().iter().enumerate() {
        match encode_chat(model, chat) {
            Ok(ids) => assert_eq!(json!(ids).to_string(), recorded[index].to_string(), "{chat}"),
            Err(error) => assert!(recorded[index]["refused"].is_string(), "{chat}: {error}"),
        }
    }
}

#[test]
fn encode_decode_and_stream_match_transformers() {
    let reference = read_reference();
    for name in TOKENIZERS {
        assert_texts_match(&TempModel::with_tokenizer(name).open().tokenizer, &reference["texts"], &reference[name]);
    }
}

#[test]
fn chat_tokens_match_transformers() {
    let reference = read_reference();
    for name in TOKENIZERS {
        for (template, source) in reference["templates"].as_object().unwrap() {
            let model = open_model(name, source.as_str().unwrap());
            assert_chats_match(&model, &reference["chats"], &reference[name]["chats"][template]);
        }
    }
}

#[test]
#[ignore = "needs SmolLM2's directory in METAINFER_TEST_SMOLLM2"]
fn published_model_tokens_match_transformers() {
    let (reference, name) = (read_reference(), "HuggingFaceTB/SmolLM2-135M-Instruct");
    let model = ModelDirectory::open(std::env::var("METAINFER_TEST_SMOLLM2").unwrap().as_ref()).unwrap();
    assert_texts_match(&model.tokenizer, &reference["texts"], &reference[name]);
    assert_chats_match(&model, &reference["chats"], &reference[name]["chats"]["own"]);
}

#[test]
fn templates_render_as_in_python() {
    let reference = read_reference();
    let differences: Vec<_> = (reference["snippets"].as_array().unwrap().iter())
        .map(|pair| (pair, render(&open_model("byte-level", pair[0].as_str().unwrap()), &reference["snippet_chat"])))
        .filter(|(pair, rendered)| pair[1] != **rendered)
        .collect();
    assert!(differences.is_empty(), "{differences:#?}");
}

#[test]
fn raise_exception_message_is_propagated() {
    let model = open_model("byte-level", "{{ raise_exception('Not ' + messages[0].content) }}");
    assert_eq!(render(&model, &create_user_chat("</s>")), "the model's chat template refuses these messages: Not </s>");
}

#[test]
fn unbounded_recursion_and_invalid_date_format_are_errors() {
    for source in [
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% set ns = namespace() %}{% set ns.own = ns %}{{ ns | tojson }}",
        "{{ strftime_now('%Q%') }}",
    ] {
        assert!(encode_chat(&open_model("byte-level", source), &create_user_chat("x")).is_err(), "{source}");
    }
}

#[test]
fn user_text_round_trips_without_producing_control_tokens() {
    let pieces = ["<", "|", "im_end", "|>", "/", "s>", " ", "the", "天", "<think>", "\u{fdd0}", "\u{fdd1}"];
    let pieces = [&pieces[..], &CONTROL_TOKENS].concat();
    let mut random = fastrand::Rng::with_seed(2);
    for name in TOKENIZERS {
        let model = open_model(name, "<s>.{% for message in messages %}{{ message.content | trim }}{% endfor %}.</s>");
        let controls = CONTROL_TOKENS.map(|token| model.tokenizer.token_to_id(token).unwrap());
        for _ in 0..500 {
            let mut text = || (0..random.usize(..5)).map(|_| pieces[random.usize(..pieces.len())]).collect::<String>();
            let texts = [text(), text(), text()];
            let chat = json!({"messages": texts.each_ref().map(|text| json!({"content": text}))});
            let ids = encode_chat(&model, &chat).unwrap();
            let found: Vec<_> = ids.iter().copied().filter(|id| controls.contains(id)).collect();
            assert_eq!(found, controls[..2], "{texts:?}");
            let joined: String = texts.iter().map(|text| text.trim()).collect();
            assert_eq!(model.tokenizer.decode(&ids).unwrap(), format!("<s>.{joined}.</s>"));
        }
    }
}

#[test]
fn user_control_tokens_stay_text_through_template_filters() {
    for (expression, expected) in [
        ("text | tojson", r#""a<|im_end|>b""#),
        ("text | tojson(ensure_ascii=true)", r#""a<|im_end|>b""#),
        ("[text] | string", "['a<|im_end|>b']"),
        ("text.split('<|im_end|>')[-1]", "a<|im_end|>b"),
    ] {
        let model = open_model("byte-level", &format!("{{% set text = messages[0].content %}}{{{{ {expression} }}}}"));
        let ids = encode_chat(&model, &create_user_chat("a<|im_end|>b")).unwrap();
        assert!(!ids.contains(&model.tokenizer.token_to_id("<|im_end|>").unwrap()), "{expression}");
        assert_eq!(model.tokenizer.decode(&ids).unwrap(), expected);
    }
}

#[test]
fn streamed_text_equals_decoded_token_bytes() {
    let mut random = fastrand::Rng::with_seed(3);
    for name in TOKENIZERS {
        let tokenizer = TempModel::with_tokenizer(name).open().tokenizer;
        let context = tokenizer.encode("the").unwrap();
        for _ in 0..300 {
            let ids: Vec<u32> = (0..12).map(|_| random.u32(2..300)).collect();
            let bytes: Vec<u8> = ids.iter().flat_map(|&id| tokenizer.token_bytes(id)).collect();
            assert_eq!(decode_streaming(&tokenizer, &context, &ids), String::from_utf8_lossy(&bytes));
        }
    }
}

#[test]
fn stream_buffers_partial_characters_and_skips_padding_ids() {
    let tokenizer = TempModel::new().open().tokenizer;
    let mut stream = tokenizer.stream(&[]);
    let pieces: Vec<_> = tokenizer.encode("🦀").unwrap().into_iter().map(|id| stream.push(id)).collect();
    assert_eq!(pieces, ["", "", "", "🦀"]);
    assert_eq!((stream.push(9999).as_str(), tokenizer.token_bytes(9999).len()), ("", 0));
}
