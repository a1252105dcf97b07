//! Prevents control tokens in message text from acting as control tokens. They are marked before the chat template
//! runs, and marked tokens are then encoded as plain text.

use std::collections::{BTreeSet, HashSet};
use std::ops::Bound;

use aho_corasick::AhoCorasick;
use tokenizers::{
    AddedToken, AddedVocabulary, Model, OffsetReferential, OffsetType, PreTokenizer, Result, Token, Tokenizer,
};

// Unicode keeps these code points for a program's internal use.
/// Follows the first character of a user-supplied control token, so that a template's `split` or `in` does not match
/// it.
pub(crate) const MARKER_CHAR: char = '\u{fdd0}';
/// Precedes a `MARKER_CHAR` or `ESCAPE_CHAR` that occurs in the input.
pub(crate) const ESCAPE_CHAR: char = '\u{fdd1}';

pub(super) struct ControlTokens {
    ids: HashSet<u32>,
    texts: BTreeSet<String>,
    matcher: AhoCorasick,
    /// Replaces the token before a span of text, because some tokenizers treat the start of the input differently. It
    /// is random, so no input contains it.
    sentinel: String,
    /// The added tokens that are not control tokens, plus the sentinel.
    other_tokens: AddedVocabulary,
}

impl ControlTokens {
    /// The control tokens are the added tokens among `control_ids`.
    pub(super) fn new(tokenizer: &Tokenizer, control_ids: &BTreeSet<u32>) -> Result<Self> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let controls = added.iter().filter(|(id, _)| control_ids.contains(id));
        let (ids, texts): (HashSet<u32>, BTreeSet<String>) =
            controls.map(|(&id, token)| (id, token.content.clone())).unzip();
        let sentinel: String = (0..24).map(|_| fastrand::char('\u{fdd2}'..='\u{fdef}')).collect();
        let kept = added.iter().filter(|(id, _)| !ids.contains(id)).map(|(_, token)| token.clone());
        let kept = kept.chain([AddedToken::from(&sentinel, true)]);
        let mut other_tokens = AddedVocabulary::new();
        other_tokens.add_tokens(kept, tokenizer.get_model(), tokenizer.get_normalizer())?;
        Ok(Self { ids, matcher: AhoCorasick::new(&texts)?, texts, sentinel, other_tokens })
    }

    pub(super) fn mark(&self, text: &str) -> String {
        let mut starts: BTreeSet<usize> = self.matcher.find_overlapping_iter(text).map(|found| found.start()).collect();
        // A template may trim this text and put another right after it, which could complete a token.
        let trimmed = text.trim_end();
        let suffixes = trimmed.char_indices().rev().take(self.matcher.max_pattern_len());
        starts.extend(suffixes.map(|(start, _)| start).filter(|&start| self.is_token_prefix(&trimmed[start..])));
        if starts.is_empty() && !text.contains([MARKER_CHAR, ESCAPE_CHAR]) {
            return text.to_owned();
        }

        let mut marked = String::with_capacity(text.len());
        let mut starts = starts.into_iter().peekable();
        for (offset, character) in text.char_indices() {
            marked.extend(matches!(character, MARKER_CHAR | ESCAPE_CHAR).then_some(ESCAPE_CHAR));
            marked.push(character);
            marked.extend(starts.next_if_eq(&offset).map(|_| MARKER_CHAR));
        }
        marked
    }

    fn is_token_prefix(&self, text: &str) -> bool {
        let mut from_text = self.texts.range::<str, _>((Bound::Included(text), Bound::Unbounded));
        from_text.next().is_some_and(|token| token.starts_with(text))
    }

    pub(super) fn encode(&self, tokenizer: &Tokenizer, marked: &str) -> Result<Vec<u32>> {
        let (text, marked_offsets) = remove_markers(marked);
        let encode_all = || Ok(tokenizer.encode_fast(text.as_str(), false)?.get_ids().to_vec());
        if marked_offsets.is_empty() {
            return encode_all();
        }

        let pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), &text);
        let (as_text, from_template): (Vec<_>, Vec<_>) = pieces
            .get_splits(OffsetReferential::Original, OffsetType::Byte)
            .into_iter()
            .filter_map(|(_, (start, end), tokens)| Some((tokens.as_ref()?.first()?.id, start..end)))
            .filter(|(id, _)| self.ids.contains(id))
            .partition(|(_, span)| marked_offsets.range(span.clone()).next().is_some());
        if as_text.is_empty() {
            return encode_all();
        }

        let (mut ids, mut consumed_bytes) = (Vec::new(), 0);
        for (id, span) in from_template {
            let before = text.get(consumed_bytes..span.start).unwrap_or_default();
            ids.extend(self.encode_as_text(tokenizer, before, ids.is_empty())?);
            ids.push(id);
            consumed_bytes = span.end;
        }
        ids.extend(self.encode_as_text(tokenizer, text.get(consumed_bytes..).unwrap_or_default(), ids.is_empty())?);
        Ok(ids)
    }

    /// Runs the `tokenizers` pipeline without the control tokens.
    fn encode_as_text(&self, tokenizer: &Tokenizer, text: &str, at_start: bool) -> Result<Vec<u32>> {
        let prefixed = if at_start { text.to_owned() } else { format!("{}{text}", self.sentinel) };
        let mut pieces = self.other_tokens.extract_and_normalize(tokenizer.get_normalizer(), &prefixed);
        if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        let mut ids = Vec::new();
        for (piece, _, added) in pieces.get_splits(OffsetReferential::Normalized, OffsetType::Byte) {
            match added.as_deref() {
                // `other_tokens` has its own ids. The sentinel has no id in the tokenizer, so it is dropped.
                Some([Token { id, .. }, ..]) => {
                    let token = self.other_tokens.get_added_tokens_decoder().get(id);
                    ids.extend(token.and_then(|token| tokenizer.token_to_id(&token.content)));
                }
                _ => self.tokenize_word(tokenizer.get_model(), piece, &mut ids)?,
            }
        }
        Ok(ids)
    }

    fn tokenize_word(&self, model: &impl Model, word: &str, ids: &mut Vec<u32>) -> Result<()> {
        for token in model.tokenize(word)? {
            // Some models have control tokens among their ordinary pieces.
            if self.ids.contains(&token.id) && word.get(token.offsets.0..token.offsets.1) == Some(&token.value) {
                for character in token.value.chars() {
                    ids.extend(model.tokenize(&character.to_string())?.iter().map(|token| token.id));
                }
            } else {
                ids.push(token.id);
            }
        }
        Ok(())
    }
}

/// Returns the text without markers, and the offset of each marked character.
pub(crate) fn remove_markers(marked: &str) -> (String, BTreeSet<usize>) {
    let (mut text, mut marked_offsets) = (String::with_capacity(marked.len()), BTreeSet::new());
    let mut characters = marked.chars();
    while let Some(character) = characters.next() {
        match character {
            MARKER_CHAR => marked_offsets.extend(text.char_indices().next_back().map(|(offset, _)| offset)),
            ESCAPE_CHAR => text.extend(characters.next()),
            _ => text.push(character),
        }
    }
    (text, marked_offsets)
}
