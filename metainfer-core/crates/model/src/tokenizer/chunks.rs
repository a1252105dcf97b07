//! Tokenizes a long text in chunks. The library takes about a hundred times a text's size in memory, and cannot be
//! interrupted.
//!
//! A chunk ends at a word boundary that is also a token boundary. The next one is encoded behind some text that
//! precedes it, whose tokens are then dropped, since many tokenizers treat the start of a text differently.

use metainfer_util::preparation::check_budget;
use tokenizers::{Result, Tokenizer};

const CHUNK_BYTES: usize = 32 << 10;
/// Longer than any token.
const CONTEXT_BYTES: usize = 512;
/// The most text that is encoded in one call, for lack of a word boundary.
const MAX_CHUNK_BYTES: usize = 1 << 20;
/// Far more tokens than splitting a text at an arbitrary index can add.
const TOKENS_PER_SPLIT: usize = 32;

pub(super) fn encode_with_special_tokens(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>> {
    if text.len() <= CHUNK_BYTES {
        return Ok(tokenizer.encode_fast(text, true)?.get_ids().to_vec());
    }
    let ids = encode_in_chunks(text, |chunk| Ok(tokenizer.encode_fast(chunk, false)?.get_ids().to_vec()))?;
    let sample = tokenizer.encode_fast("a", true)?;
    let is_added = sample.get_special_tokens_mask();
    let start = is_added.iter().position(|&flag| flag == 0).unwrap_or(is_added.len());
    let end = is_added.iter().rposition(|&flag| flag == 0).map_or(start, |index| index + 1);
    Ok([&sample.get_ids()[..start], &ids, &sample.get_ids()[end..]].concat())
}

/// A lower bound, which needs no word boundaries. It stops once it is known whether the count exceeds `max_count`, and
/// where [`encode_in_chunks`] would fail.
pub(super) fn count_min_tokens(tokenizer: &Tokenizer, mut text: &str, max_count: usize) -> Result<usize> {
    let (mut count, mut word_bytes) = (0, 0);
    while count <= max_count && count + text.len() > max_count && word_bytes <= MAX_CHUNK_BYTES {
        check_budget()?;
        let chunk;
        (chunk, text) = text.split_at(text.floor_char_boundary(CHUNK_BYTES));
        count += tokenizer.encode_fast(chunk, false)?.len().saturating_sub(TOKENS_PER_SPLIT);
        word_bytes = find_word_boundary(chunk).map_or(word_bytes + chunk.len(), |_| 0);
    }
    Ok(count)
}

/// `encode(text)`, where `encode` adds no special tokens.
pub(super) fn encode_in_chunks(text: &str, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
    let (mut ids, mut context_ids, mut start) = (Vec::new(), Vec::new(), 0);
    loop {
        check_budget()?;
        let (end, next_context_ids) = find_chunk_end(text, start, &encode)?;
        let chunk_ids = encode(&text[get_context_start(text, start)..end])?;
        match chunk_ids.strip_prefix(&context_ids[..]) {
            Some(new_ids) => ids.extend(new_ids),
            None if text.len() <= MAX_CHUNK_BYTES => return encode(text),
            None => return Err(format!("the tokens at byte {start} depend on text too far away").into()),
        }
        if end == text.len() {
            return Ok(ids);
        }
        (start, context_ids) = (end, next_context_ids);
    }
}

fn get_context_start(text: &str, index: usize) -> usize {
    text.floor_char_boundary(index.saturating_sub(CONTEXT_BYTES))
}

/// The end of the chunk that begins at `start`, and the tokens of the context before that end.
fn find_chunk_end(text: &str, start: usize, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<(usize, Vec<u32>)> {
    let limit = text.floor_char_boundary(start + MAX_CHUNK_BYTES);
    let mut offset = text.floor_char_boundary(start + CHUNK_BYTES);
    while let Some(end) = text.get(offset..limit).and_then(find_word_boundary).map(|index| offset + index) {
        check_budget()?;
        let context_start = get_context_start(text, end);
        offset = text.floor_char_boundary(end + CONTEXT_BYTES);
        let context_ids = encode(&text[context_start..end])?;
        if encode(&text[context_start..offset])?.starts_with(&context_ids) {
            return Ok((end, context_ids));
        }
    }
    if limit < text.len() {
        return Err(format!("the text has no word boundary in the {MAX_CHUNK_BYTES} bytes from byte {start}").into());
    }
    Ok((limit, Vec::new()))
}

/// Not after white space, which pre-tokenizers divide by what follows it.
fn find_word_boundary(text: &str) -> Option<usize> {
    let mut pairs = text.chars().zip(text.char_indices().skip(1));
    let is_boundary = |left: char, right: char| {
        left.is_alphanumeric() && !right.is_alphanumeric()
            || left.is_alphabetic() && right.is_numeric()
            || !left.is_whitespace() && right == ' '
    };
    pairs.find(|&(left, (_, right))| is_boundary(left, right)).map(|(_, (index, _))| index)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use metainfer_test_support::run_cancelled;
    use serde_json::{Value, json};

    use super::*;

    /// BPE with merges across word boundaries, and an added token with several boundaries inside.
    fn create_tokenizer(normalizer: Value, pre_tokenizer: Value) -> Tokenizer {
        let merges =
            [["▁", "▁"], ["▁▁", "▁▁"], ["a", "b"], ["ab", "."], ["b", "▁"], ["▁", "a"], ["1", "1"], ["a", "1"]];
        let tokens = "▁ab1.é\n<|>".chars().map(String::from).chain(merges.map(|pair| pair.concat()));
        let vocabulary: Value = tokens.zip(0..).collect();
        let flags = ["single_word", "lstrip", "rstrip", "normalized", "special"];
        let mut added: Value = flags.into_iter().map(|flag| (flag, flag == "rstrip")).collect();
        (added["id"], added["content"]) = (vocabulary.as_object().unwrap().len().into(), "<|a.b|>".into());
        let model = json!({"type": "BPE", "vocab": vocabulary, "merges": merges});
        let post_processor = json!({"type": "BertProcessing", "cls": ["<", 7], "sep": [">", 9]});
        let file = json!({
            "added_tokens": [added], "normalizer": normalizer, "pre_tokenizer": pre_tokenizer, "model": model,
            "post_processor": post_processor,
        });
        file.to_string().parse().unwrap()
    }

    #[test]
    fn chunked_encoding_matches_unchunked_encoding() {
        let replace = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
        let prepend = json!({"type": "Prepend", "prepend": "▁"});
        let pattern = json!({"Regex": r"▁?[abé]+|1{1,3}|▁+(?![ab])"});
        let words = json!({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": false});
        let sequence = json!({"type": "Sequence", "normalizers": [{"type": "NFC"}, prepend, replace]});
        let tokenizers = [create_tokenizer(sequence, Value::Null), create_tokenizer(replace, words)];
        let mut random = fastrand::Rng::with_seed(1);
        let pieces = ["a", "b", "ab", "1", "1111", ".", " ", "     ", "\n", "e\u{301}", "<|a.b|>"];
        for tokenizer in tokenizers {
            let text: String = (0..30_000).map(|_| random.choice(pieces).unwrap()).collect();
            let ids = encode_with_special_tokens(&tokenizer, &text).unwrap();
            assert!(ids == tokenizer.encode_fast(&*text, true).unwrap().get_ids());
            let encode_chunk = |chunk: &str| {
                assert!(chunk.len() < CHUNK_BYTES * 3 / 2, "{} bytes in one chunk", chunk.len());
                Ok(tokenizer.encode_fast(chunk, false)?.get_ids().to_vec())
            };
            encode_in_chunks(&text, encode_chunk).unwrap();
        }
    }

    #[test]
    fn rejects_text_without_word_boundaries_before_encoding() {
        let error = encode_in_chunks(&" ".repeat(MAX_CHUNK_BYTES + 1), |_| unreachable!()).unwrap_err();
        assert!(error.to_string().contains("no word boundary"), "{error}");
    }

    #[test]
    fn encoding_stops_when_the_request_is_cancelled() {
        let call_count = Cell::new(0);
        let encode = |_: &str| Ok(vec![call_count.replace(call_count.get() + 1)]);
        assert!(run_cancelled(|| encode_in_chunks("a b", encode)).is_err());
        assert_eq!(call_count.get(), 0);
    }
}
