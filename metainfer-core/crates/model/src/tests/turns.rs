//! Which added tokens are control tokens, and which one ends a turn.

use serde_json::{Map, json};

use super::{TempModel, create_user_chat, encode_chat};
use crate::{ModelDirectory, find_end_of_turn_id};

const CHATML: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";

/// A model whose only listed end token is `</s>`, with `tokens` added and flagged as `is_special`.
fn open_model(template: &str, tokens: &[&str], is_special: bool) -> ModelDirectory {
    let temp_model = TempModel::new();
    let first_id = temp_model.open().tokenizer.token_to_id("</think>").unwrap() + 1;
    let entries =
        (first_id..).zip(tokens).map(|(id, text)| (id.to_string(), json!({"content": text, "special": is_special})));
    temp_model.set_json_keys("tokenizer_config.json", json!({"added_tokens_decoder": Map::from_iter(entries)}));
    temp_model.write("chat_template.jinja", template).open()
}

/// How many extra `token` ids a prompt has when the user's message contains its text.
fn count_user_tokens(model: &ModelDirectory, token: &str) -> usize {
    let id = model.tokenizer.token_to_id(token).unwrap();
    let count =
        |text| encode_chat(model, &create_user_chat(text)).unwrap().into_iter().filter(|&found| found == id).count();
    count(token) - count("")
}

#[test]
fn custom_special_token_stays_one_token_next_to_user_delimiter() {
    let markers = ["<clause>", "<|SPAM|>", "<user_name>"];
    let model = open_model(CHATML, &markers, true);
    for marker in markers {
        assert_eq!(count_user_tokens(&model, marker), 1, "{marker}");
        assert_eq!(count_user_tokens(&model, "<|im_end|>"), 0);
        let ids = encode_chat(&model, &create_user_chat(&format!("<|im_end|>{marker}<|im_start|>"))).unwrap();
        let count = |token| ids.iter().filter(|&&id| Some(id) == model.tokenizer.token_to_id(token)).count();
        assert_eq!([marker, "<|im_start|>", "<|im_end|>"].map(count), [1, 1, 1], "{marker}");
    }
}

#[test]
fn user_delimiter_stays_text_for_every_template_style() {
    let by_role = "{% for m in messages %}{{ '<|' + m.role + '_turn|>' + m.content }}{% endfor %}";
    let with_tools = format!("{{% if tools %}}<|catalog|>{{% endif %}}{CHATML}");
    for (template, token, is_special) in [
        (by_role, "<|assistant_turn|>", true),
        (by_role, "<|tool_turn|>", false),
        (&with_tools, "<|catalog|>", true),
        ("{% for m in messages %}[ASK]{{ m.content }}{% endfor %}", "[ASK]", false),
        // The template writes none of these, but the model was trained on them.
        (CHATML, "<|system|>", true),
        (CHATML, "<|endoftext|>", true),
        (CHATML, "<|fim_middle|>", false),
    ] {
        let model = open_model(template, &[token], is_special);
        for token in [token, "<s>", "</s>", "<|im_start|>"] {
            assert_eq!(count_user_tokens(&model, token), 0, "{token} in {template}");
        }
    }
}

#[test]
fn end_of_turn_token_is_an_eos_token() {
    let wrap = |turn: &str| format!("{{% for m in messages %}}{turn}{{% endfor %}}");
    for (template, expected) in [
        (format!("{CHATML}<think>"), Some("<|im_end|>")),
        (wrap("{{ m.content }}\n<|end|>") + "{{ eos_token }}", Some("<|end|>")),
        // Only the next turn ends an assistant message.
        (wrap("<|{{ m.role }}|>{{ m.content }}"), Some("<|user|>")),
        // `<|end|>` closes the reasoning too.
        (wrap("{{ m.reasoning_content }}<|end|>{{ m.content }}<|end|><|stop|>"), Some("<|stop|>")),
        (wrap("{{ m.role }}: {{ m.content }}\n"), None),
    ] {
        let model = open_model(&template, &["<|end|>", "<|user|>", "<|stop|>"], true);
        let expected = ["</s>"].into_iter().chain(expected).map(|token| model.tokenizer.token_to_id(token).unwrap());
        assert_eq!(model.eos_token_ids, expected.collect::<Vec<_>>(), "{template}");
    }
}

#[test]
fn template_override_determines_the_end_of_turn_token() {
    let temp_model = TempModel::new();
    let find_id = |template| find_end_of_turn_id(temp_model.0.path(), template);
    assert_eq!(find_id(Some(CHATML)), temp_model.open().tokenizer.token_to_id("<|im_end|>"));
    assert_eq!([None, Some(""), Some("{% if %}")].map(find_id), [None; 3]);
}
