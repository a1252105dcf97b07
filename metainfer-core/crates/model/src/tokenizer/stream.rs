//! Incremental detokenization that never emits a partial character.

use tokenizers::{Decoder, DecoderWrapper, Model};

use super::Tokenizer;

/// How a vocabulary encodes bytes. The library decodes only complete characters, but a token may hold part of one.
pub(super) enum TokenDecoder {
    /// Every byte is one printable character, as in GPT-2.
    ByteLevel,
    /// Tokens are text, and `<0x0A>` is a byte, as in SentencePiece.
    ByteFallback,
    Text,
}

impl TokenDecoder {
    pub(super) fn new(tokenizer: &tokenizers::Tokenizer) -> Self {
        tokenizer.get_decoder().and_then(Self::from_decoder).unwrap_or(Self::Text)
    }

    fn from_decoder(decoder: &DecoderWrapper) -> Option<Self> {
        match decoder {
            DecoderWrapper::ByteLevel(_) => Some(Self::ByteLevel),
            DecoderWrapper::ByteFallback(_) => Some(Self::ByteFallback),
            DecoderWrapper::Sequence(sequence) => sequence.get_decoders().iter().find_map(Self::from_decoder),
            _ => None,
        }
    }

    /// `is_first` matters to decoders that drop the space before a text's first word.
    pub(super) fn decode_bytes(&self, tokenizer: &tokenizers::Tokenizer, id: u32, is_first: bool) -> Vec<u8> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        let token = added.map(|added| added.content.clone()).or_else(|| tokenizer.get_model().id_to_token(id));
        let Some(token) = token else { return Vec::new() };
        match self {
            Self::ByteLevel if added.is_some() => token.into_bytes(),
            Self::ByteLevel => {
                token.chars().map(decode_byte_level_char).collect::<Option<_>>().unwrap_or_else(|| token.into_bytes())
            }
            Self::ByteFallback => match parse_fallback_byte(&token) {
                Some(byte) if !byte.is_ascii() => vec![byte],
                _ => decode_token(tokenizer, token, is_first).into_bytes(),
            },
            Self::Text => decode_token(tokenizer, token, is_first).into_bytes(),
        }
    }
}

/// Printable Latin-1 bytes map to themselves, and the others are numbered in order from U+0100.
fn decode_byte_level_char(symbol: char) -> Option<u8> {
    let byte = match u32::from(symbol) {
        code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => code,
        code @ 0x100..=0x120 => code - 0x100,
        code @ 0x121..=0x142 => code - 0x121 + 0x7f,
        0x143 => 0xad,
        _ => return None,
    };
    byte.try_into().ok()
}

fn parse_fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

fn decode_token(tokenizer: &tokenizers::Tokenizer, token: String, is_first: bool) -> String {
    // Decoding after a dummy prefix yields the token's text in the middle of a sequence.
    let prefix = if is_first { "" } else { "a" };
    let tokens: Vec<String> = [prefix.to_owned(), token].into_iter().filter(|token| !token.is_empty()).collect();
    let text = match tokenizer.get_decoder() {
        Some(decoder) => decoder.decode(tokens).unwrap_or_default(),
        None => tokens.join(" "),
    };
    text.strip_prefix(prefix).unwrap_or(&text).to_owned()
}

/// Decodes a sequence as it is generated.
#[derive(Clone, Debug)]
pub struct TextStream {
    tokenizer: Tokenizer,
    /// The start of a character that later tokens may complete.
    pending: Vec<u8>,
    at_start: bool,
    includes_tags: bool,
}

impl TextStream {
    pub(super) fn new(tokenizer: Tokenizer, context: &[u32]) -> Self {
        let mut stream = Self { tokenizer, pending: Vec::new(), at_start: true, includes_tags: false };
        // The context may end inside a character, which can have begun at most three tokens back.
        for &id in &context[context.len().saturating_sub(3)..] {
            stream.push(id);
        }
        stream.at_start = context.iter().all(|&id| stream.tokenizer.is_special(id));
        stream
    }

    /// Whether tags such as `<think>` add their text even where they are special tokens.
    pub fn with_tags(self, includes_tags: bool) -> Self {
        Self { includes_tags, ..self }
    }

    /// The text that `id` completes, which may be none. Bytes that are not UTF-8 become U+FFFD.
    pub fn push(&mut self, id: u32) -> String {
        if self.get_skipped_text(id).is_some() {
            return String::new();
        }
        let shared = &self.tokenizer.0;
        self.pending.extend(shared.decoder.decode_bytes(&shared.inner, id, std::mem::take(&mut self.at_start)));
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_incomplete = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let complete_length = self.pending.len() - if is_incomplete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..complete_length).as_slice()).into_owned()
    }

    /// The text of `id` if it is a special token that [`Self::push`] skips.
    pub fn get_skipped_text(&self, id: u32) -> Option<&str> {
        let text = self.tokenizer.get_special_text(id);
        text.filter(|_| !self.includes_tags || self.tokenizer.get_content_tag(id).is_none())
    }

    /// Flushes the buffer: U+FFFD if the sequence ended inside a character, otherwise empty.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}
