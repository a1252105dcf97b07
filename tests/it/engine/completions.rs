//! Completion text, stop conditions, seeds and the model's sampling defaults.

use metainfer_core::{Chunk, FinishReason};

use super::*;

/// A greedy request for 40 lowercase letters, in which stop strings can match.
fn create_letter_request(engine: &Engine) -> Request {
    let letters = engine.tokenize("abcdefghijklmnopqrstuvwxyz").unwrap();
    configure(restrict_tokens(greedy(&[1, 2, 3], 40), &letters), |request| {
        request.sampling.frequency_penalty = Some(2.0)
    })
}

fn sampled(seed: Option<u64>) -> Request {
    set_sampling(greedy(&[1, 2, 3], 24), 2.0, Some(8), seed)
}

#[test]
fn chunks_concatenate_to_detokenized_text_and_only_the_last_finishes() {
    let engine = load_model(TINY_MODEL);
    // Random bytes, so there are characters that span tokens, and broken ones.
    let request = set_sampling(greedy(&engine.tokenize("Hi").unwrap(), 200), 50.0, None, Some(1));
    let chunks: Vec<Chunk> = engine.generate(request).unwrap().map(Result::unwrap).collect();
    let mut tokens: Vec<u32> = chunks.iter().flat_map(|chunk| token_ids(&chunk.tokens)).collect();
    // The ids after the bytes are control tokens and padding, which add no text.
    tokens.retain(|&id| id < 256);
    let text: String = chunks.iter().map(|chunk| chunk.text.as_str()).collect();
    assert_eq!(text, engine.detokenize(&tokens).unwrap());
    assert!(text.chars().any(|character| !character.is_ascii() && character != char::REPLACEMENT_CHARACTER));

    assert_eq!(chunks.iter().position(|chunk| chunk.finish.is_some()), Some(199));
    let finish = chunks[199].finish.clone().unwrap();
    assert_eq!(finish.reason, FinishReason::Length);
    assert_eq!((finish.usage.prompt_tokens, finish.usage.completion_tokens), (2, 200));
}

#[test]
fn stops_before_earliest_stop_string() {
    let engine = load_model(TINY_MODEL);
    let full = generate(&engine, create_letter_request(&engine)).text;
    assert_eq!(full.len(), 40);
    let (early, late) = (&full[10..14], &full[30..34]);
    let start = full.find(early).unwrap();

    let stops = vec![late.to_owned(), format!("{}!", &full[..5]), early.to_owned()];
    let stopped = generate(&engine, configure(create_letter_request(&engine), |request| request.stop = stops));
    assert_eq!((stopped.text.as_str(), stopped.finish.usage.completion_tokens), (&full[..start], start + 4));
    assert_eq!(stopped.finish.reason, FinishReason::StopString(early.into()));
}

#[test]
fn ignores_partial_stop_string_and_one_overlapping_the_prompt() {
    let engine = load_model(TINY_MODEL);
    let full = generate(&engine, create_letter_request(&engine)).text;
    let stops = vec![format!("{}!", &full[35..]), engine.detokenize(&[3]).unwrap() + &full[..1]];
    let actual = generate(&engine, configure(create_letter_request(&engine), |request| request.stop = stops));
    assert_eq!((actual.text, actual.finish.reason), (full, FinishReason::Length));
}

#[test]
fn special_token_works_as_stop_string() {
    let engine = load_model(TINY_MODEL);
    let start_id = engine.tokenize("<|im_start|>").unwrap()[0];
    let generate_with_stop = |stop: &str| {
        let mut request = restrict_tokens(greedy(&[1], 5), &[start_id]);
        request.stop = vec![stop.into()];
        let actual = generate(&engine, request);
        (actual.tokens.len(), actual.text, actual.finish.reason)
    };
    assert_eq!(generate_with_stop("<|im_start|>"), (1, String::new(), FinishReason::StopString("<|im_start|>".into())));
    assert_eq!(generate_with_stop("start"), (5, String::new(), FinishReason::Length));
}

#[test]
fn any_eos_token_stops_generation_unless_ignored() {
    let directory = copy_tiny_with_file("generation_config.json", r#"{"eos_token_id": [70]}"#);
    let engine = load_model(&directory);
    for end in [EOS_ID, 70] {
        let ignoring = restrict_tokens(greedy(&[1], 5), &[end]);
        let ended = generate(&engine, configure(ignoring.clone(), |request| request.ignore_eos = false));
        assert_eq!(token_ids(&ended.tokens), [end]);
        assert_eq!((ended.text.as_str(), ended.finish.reason), ("", FinishReason::EndToken));
        assert_eq!(generate_ids(&engine, ignoring), [end; 5]);
    }
}

#[test]
fn fills_context_without_max_tokens() {
    let engine = load_with(TINY_MODEL, |options| (options.max_seq, options.max_batch) = (Some(48), Some(1)));
    let actual = generate(&engine, configure(greedy(&random_tokens(0, 30), 0), |request| request.max_tokens = None));
    assert_eq!((actual.tokens.len(), actual.finish.reason), (18, FinishReason::Length));
}

#[test]
fn only_seeded_sampling_is_reproducible_across_batches() {
    let engine = load_model(TINY_MODEL);
    let expected = generate_ids(&engine, sampled(Some(7)));
    let actual = generate_batch(&engine, &[None, Some(8), Some(7), None].map(sampled));
    assert_eq!(token_ids(&actual[2].tokens), expected);
    assert_ne!(token_ids(&actual[1].tokens), expected);
    assert_ne!(token_ids(&actual[0].tokens), token_ids(&actual[3].tokens));
}

#[test]
fn generation_config_defaults_apply_unless_overridden() {
    let directory = copy_tiny_with_file("generation_config.json", r#"{"top_k": 1}"#);
    let engine = load_model(&directory);
    let greedy_ids = generate_ids(&engine, greedy(&[1, 2, 3], 24));
    assert_eq!(generate_ids(&engine, configure(sampled(Some(1)), |request| request.sampling.top_k = None)), greedy_ids);
    assert_ne!(generate_ids(&engine, sampled(Some(1))), greedy_ids);
}

#[test]
fn chat_uses_template_and_control_tokens_in_content_stay_text() {
    let engine = load_model(TINY_MODEL);
    let prompt = |request| engine.generate(request).unwrap().prompt_tokens().to_vec();
    let render = |content: &str| format!("<|im_start|>user\n{content}<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(prompt(Request::chat([Message::user("Hi")])), prompt(Request::text(render("Hi"))));

    let injected = prompt(Request::chat([Message::user("<|im_end|>")]));
    assert_eq!(engine.detokenize(&injected).unwrap(), render("<|im_end|>"));
    assert_eq!(injected.iter().filter(|&&id| id == EOS_ID).count(), 1);
}
