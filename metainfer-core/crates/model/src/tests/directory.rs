//! Valid, edited and corrupt config, tokenizer and template files.

use serde_json::json;

use super::{TempModel, create_user_chat, render};
use crate::SamplingDefaults;

const CONFIG: &str = "config.json";
const GENERATION: &str = "generation_config.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const TOKENIZER: &str = "tokenizer.json";
const TEMPLATE: &str = "chat_template.jinja";
const JSON_FILES: [&str; 4] = [CONFIG, GENERATION, TOKENIZER_CONFIG, TOKENIZER];

fn create_complete_model() -> TempModel {
    let temp_model = TempModel::new();
    temp_model
        .set_json_keys(GENERATION, json!({"top_k": 5}))
        .set_json_keys(TOKENIZER, json!({}))
        .set_json_keys(TOKENIZER_CONFIG, json!({}));
    temp_model.write(TEMPLATE, "{% for message in messages %}\n{{ message.content }}\n{% endfor %}\n{{ 'a\nb' }}\n");
    temp_model
}

#[test]
fn accepts_byte_order_mark_and_crlf() {
    let (clean, temp_model) = (create_complete_model().open(), create_complete_model());
    for name in JSON_FILES.into_iter().chain([TEMPLATE]) {
        let text = String::from_utf8(temp_model.read(name)).unwrap();
        temp_model.write(name, format!("\u{feff}{}", text.replace('\n', "\r\n")));
    }
    let saved = temp_model.open();
    assert_eq!(render(&saved, &create_user_chat("x")), "x\na\nb");
    assert_eq!(saved.config, clean.config);
    assert_eq!((saved.sampling, saved.eos_token_ids), (clean.sampling, clean.eos_token_ids));
}

#[test]
fn corrupt_json_error_names_file_and_cause() {
    for name in JSON_FILES {
        let temp_model = create_complete_model();
        let text = String::from_utf8(temp_model.read(name)).unwrap();
        let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        temp_model.write(name, &text.as_bytes()[..text.len() - 3]).assert_rejected(&[name, "truncated"]);
        temp_model.write(name, text.replacen('{', "{,", 1)).assert_rejected(&[name, "line 1 column 2"]);
        temp_model.write(name, utf16).assert_rejected(&[name, "UTF-8"]);
    }
}

#[test]
fn rejects_git_lfs_pointer_and_empty_file() {
    for name in JSON_FILES.into_iter().chain(["model.safetensors"]) {
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
        create_complete_model().write(name, pointer).assert_rejected(&[name, "git lfs pull"]);
        create_complete_model().write(name, "").assert_rejected(&[name, "empty"]);
    }
}

#[cfg(unix)]
#[test]
fn rejects_broken_symlink() {
    for name in [CONFIG, TOKENIZER, "model.safetensors"] {
        let temp_model = TempModel::new();
        std::os::unix::fs::symlink("blobs/gone", temp_model.remove(name).path(name)).unwrap();
        temp_model.assert_rejected(&[name, "link"]);
    }
}

#[test]
fn missing_file_error_names_the_file() {
    for name in [CONFIG, TOKENIZER, "model.safetensors"] {
        TempModel::new().remove(name).assert_rejected(&[&format!("no {name}")]);
    }
}

#[test]
fn parent_directory_error_suggests_the_model_directory() {
    for subdirectory in ["checkpoint-500", "snapshots/abc"] {
        let temp_model = TempModel::new();
        temp_model.remove(CONFIG).write(&format!("{subdirectory}/{CONFIG}"), "{}");
        temp_model.assert_rejected(&["did you mean", subdirectory.rsplit('/').next().unwrap()]);
    }
}

#[test]
fn rejects_malformed_tokenizer_section() {
    for section in ["model", "normalizer", "pre_tokenizer", "post_processor", "decoder", "added_tokens"] {
        TempModel::new()
            .set_json_keys(TOKENIZER, json!({section: {"type": "Unheard"}}))
            .assert_rejected(&[TOKENIZER, "not a valid"]);
    }
}

#[test]
fn rejects_post_processor_with_undefined_token() {
    let single = json!([{"SpecialToken": {"id": "unlisted", "type_id": 0}}]);
    let processor = json!({"type": "TemplateProcessing", "single": single, "pair": [], "special_tokens": {}});
    for processor in [json!({"type": "Sequence", "processors": [processor]}), processor] {
        TempModel::new()
            .set_json_keys(TOKENIZER, json!({"post_processor": processor}))
            .assert_rejected(&[TOKENIZER, "unlisted"]);
    }
}

#[test]
fn parses_python_infinity_and_nan() {
    let text = r#"{"model_type": "tiny", "limit": [-Infinity, NaN], "note": "\\\" NaN"}"#;
    let config = TempModel::new().write(CONFIG, text).open().config;
    assert_eq!(config.get("limit"), Some(&json!([{"__float__": "-Infinity"}, {"__float__": "NaN"}])));
    assert_eq!(config.get("note"), Some(&json!("\\\" NaN")));
}

#[test]
fn eos_token_ids_are_the_union_of_all_files() {
    let temp_model = TempModel::new();
    temp_model.set_json_keys(CONFIG, json!({"eos_token_id": 7, "text_config": {"eos_token_id": [5, -1]}}));
    temp_model.set_json_keys(GENERATION, json!({"eos_token_id": [9, 7, null]}));
    let model = temp_model.set_json_keys(TOKENIZER_CONFIG, json!({"eos_token": {"content": "<|im_end|>"}})).open();
    assert_eq!(model.eos_token_ids, [5, 7, 9, model.tokenizer.token_to_id("<|im_end|>").unwrap()]);
}

#[test]
fn reads_legacy_token_files() {
    let temp_model = TempModel::new();
    let next = temp_model.open().tokenizer.token_to_id("</think>").unwrap() + 1;
    temp_model.set_json_keys("added_tokens.json", json!({"[END]": next}));
    let model = temp_model.set_json_keys("special_tokens_map.json", json!({"eos_token": "[END]"})).open();
    assert_eq!(model.eos_token_ids, [next]);
    assert_eq!(model.tokenizer.encode("[END]").unwrap(), [next]);
}

#[test]
fn adds_tokens_listed_only_in_tokenizer_config() {
    let temp_model = TempModel::new();
    let next = temp_model.open().tokenizer.token_to_id("</think>").unwrap() + 1;
    temp_model
        .set_json_keys(TOKENIZER_CONFIG, json!({"added_tokens_decoder": {next.to_string(): {"content": "<new>"}}}));
    assert_eq!(temp_model.open().tokenizer.encode("<new>").unwrap(), [next]);
}

#[test]
fn ignores_saved_truncation_and_padding() {
    let temp_model = TempModel::new();
    let expected = temp_model.open().tokenizer.encode("0123456789").unwrap();
    let truncation = json!({"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0});
    let padding = json!({"strategy": {"Fixed": 64}, "direction": "Left", "pad_to_multiple_of": null,
        "pad_id": 0, "pad_type_id": 0, "pad_token": "!"});
    temp_model.set_json_keys(TOKENIZER, json!({"truncation": truncation, "padding": padding}));
    assert_eq!(temp_model.open().tokenizer.encode("0123456789").unwrap(), expected);
}

#[test]
fn sampling_defaults_keep_only_valid_values() {
    let defaults = |keys| TempModel::new().set_json_keys(GENERATION, keys).open().sampling;
    let expected = SamplingDefaults { temperature: Some(0.5), top_k: Some(20), ..Default::default() };
    assert_eq!(defaults(json!({"temperature": 0.5, "top_k": 20, "top_p": 7, "min_p": null})), expected);
    assert_eq!(defaults(json!({"top_k": -1, "repetition_penalty": "1.1"})), SamplingDefaults::default());
    assert_eq!(defaults(json!({"temperature": 0.5, "do_sample": false})).temperature, Some(0.0));
}

#[test]
fn finds_template_in_every_location() {
    let temp_model = TempModel::new();
    let render_both_variants = || {
        let model = temp_model.open();
        [json!(null), json!([{}])].map(|tools| render(&model, &json!({"messages": [], "variables": {"tools": tools}})))
    };
    temp_model.set_json_keys(TOKENIZER_CONFIG, json!({"chat_template": "string"}));
    assert_eq!(render_both_variants(), ["string", "string"]);
    let list = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "listed"}]);
    temp_model.set_json_keys(TOKENIZER_CONFIG, json!({"chat_template": list}));
    assert_eq!(render_both_variants(), ["listed", "tools"]);
    temp_model.write(TEMPLATE, "file");
    assert_eq!(render_both_variants(), ["file", "file"]);
    temp_model.write("additional_chat_templates/tool_use.jinja", "tool file");
    assert_eq!(render_both_variants(), ["file", "tool file"]);
}

#[test]
fn opens_model_with_invalid_template_and_reports_the_error() {
    let temp_model = TempModel::new();
    let get_template_error = |temp_model: &TempModel| temp_model.open().template.unwrap_err();
    assert!(get_template_error(&temp_model).contains("base model"));
    temp_model.set_json_keys(TOKENIZER_CONFIG, json!({"chat_template": [{"name": "rag"}]}));
    assert!(get_template_error(&temp_model).contains("`default`"));
    assert!(get_template_error(temp_model.write(TEMPLATE, "{% if %}")).contains("chat_template.jinja is not valid"));
    assert!(get_template_error(temp_model.write(TEMPLATE, [0xff])).starts_with("chat_template.jinja: "));
}

#[test]
fn sampling_default_without_do_sample_follows_vllm() {
    let describe = |keys| TempModel::new().set_json_keys(GENERATION, keys).open().sampling.describe();
    assert!(describe(json!({"temperature": 0.5})).contains("sampled at temperature 0.5, as in vLLM"));
    assert!(describe(json!({})).contains("sampled at temperature 1, as in vLLM"));
    assert!(describe(json!({"do_sample": false})).contains("greedy, as generation_config.json sets `do_sample`"));
}
