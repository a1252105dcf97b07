//! Finds the tokens that delimit turns. Templates are programs, so they are rendered on sample conversations.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::tokenizer::TokenizerConfig;
use super::{ChatTemplate, Tokenizer};

const REASONING: &str = "SampleReasoning";
const RESPONSE: &str = "SampleResponse";
const NEXT_QUESTION: &str = "SampleNextQuestion";
/// Templates may build a delimiter from the role, as in `'<|' + role + '|>'`.
const OTHER_ROLES: [&str; 5] = ["tool", "developer", "function", "observation", "ipython"];
/// Common names of turn and document delimiters. A model may be trained on some that its template omits.
const CONVENTIONAL_NAMES: &str = "system user assistant human developer im_start im_end im_sep start_of_turn \
    end_of_turn start_header_id end_header_id eot_id eom_id inst sys system_prompt s bos eos startoftext endoftext \
    begin_of_text end_of_text begin_of_sentence end_of_sentence file_sep repo_name";

/// The added tokens of a model that structure a conversation.
#[derive(Default)]
pub(super) struct TurnTokens {
    /// Tokens that message text must never produce.
    pub control_ids: BTreeSet<u32>,
    /// The token that the template writes after an assistant message.
    pub end_of_turn_id: Option<u32>,
}

/// Some vocabularies do not flag these tokens as special, so they are also detected by their brackets.
fn has_special_shape(token: &str) -> bool {
    [("<|", "|>"), ("<｜", "｜>")].iter().any(|(start, end)| token.starts_with(start) && token.ends_with(end))
}

fn is_bracketed(token: &str) -> bool {
    token.starts_with(['<', '[']) && token.ends_with(['>', ']'])
}

fn has_conventional_name(token: &str) -> bool {
    let words: Vec<_> = token.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name = words.join("_").to_lowercase();
    name.starts_with("fim_") || CONVENTIONAL_NAMES.split(' ').any(|known| known == name)
}

impl TurnTokens {
    pub fn find(template: &ChatTemplate, tokenizer: &Tokenizer, config: &TokenizerConfig) -> Self {
        let named_tokens: Vec<&str> = config.list_named_tokens().map(|(_, text)| text).collect();
        let render = |messages: &[Value], add_generation_prompt: bool| {
            let variables = Map::from_iter([("add_generation_prompt".into(), add_generation_prompt.into())]);
            template.render(tokenizer, messages, &variables).map(|chat| chat.text()).unwrap_or_default()
        };
        let create_message = |role: &str, content: &str| json!({"role": role, "content": content});
        let [system, question] = ["system", "user"].map(|role| create_message(role, "?"));
        let (response, next_question) = (create_message("assistant", RESPONSE), create_message("user", NEXT_QUESTION));
        let single_turn = render(&[question.clone(), response.clone()], false);
        let two_turns = render(&[question.clone(), response.clone(), next_question], true);
        let plain_chats = [single_turn.as_str(), &two_turns, &render(&[system, question.clone()], true)].concat();
        let other_chats =
            OTHER_ROLES.map(|role| render(&[question.clone(), response.clone(), create_message(role, "?")], true));
        let template_text = [template.join_sources(), other_chats.concat(), plain_chats.clone()].concat();

        let is_control = |text: &str, is_special: bool| {
            if is_special || has_special_shape(text) {
                named_tokens.contains(&text) || has_conventional_name(text) || template_text.contains(text)
            } else {
                // Earlier assistant messages contain tags such as `<think>` as the model generated them.
                let is_delimiter = plain_chats.contains(text) && !text.to_lowercase().contains("think");
                is_bracketed(text) && is_delimiter
            }
        };
        let controls = tokenizer.list_added_tokens().filter(|&(_, text, is_special)| is_control(text, is_special));
        let controls: Vec<(u32, &str)> = controls.map(|(id, text, _)| (id, text)).collect();

        // A token that also closes the reasoning block would stop generation before the response starts.
        let with_reasoning = json!({"role": "assistant", "content": RESPONSE, "reasoning_content": REASONING});
        let with_reasoning = render(&[question, with_reasoning], false);
        let inner_text = get_text_between(&with_reasoning, REASONING, RESPONSE);
        let find_end = |chat: &str| {
            let suffix = get_text_between(chat, RESPONSE, NEXT_QUESTION);
            let candidates = controls
                .iter()
                .filter(|&&(id, text)| tokenizer.get_content_tag(id).is_none() && !inner_text.contains(text));
            let found = candidates.filter_map(|&(id, text)| Some((suffix.find(text)?, usize::MAX - text.len(), id)));
            found.min().map(|(.., id)| id)
        };
        let end_of_turn_id = find_end(&single_turn).or_else(|| find_end(&two_turns));
        Self { control_ids: controls.iter().map(|&(id, _)| id).collect(), end_of_turn_id }
    }
}

/// What follows `start`, up to `end` or the end of `text`. Empty without `start`.
fn get_text_between<'a>(text: &'a str, start: &str, end: &str) -> &'a str {
    let rest = text.split_once(start).map_or("", |(_, rest)| rest);
    rest.split_once(end).map_or(rest, |(between, _)| between)
}
