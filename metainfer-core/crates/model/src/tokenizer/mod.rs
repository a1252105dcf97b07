//! Encodes and decodes text with a model's `tokenizer.json`.

mod chunks;
mod config;
pub(super) mod control;
mod stream;
mod uncached;

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

pub(crate) use config::TokenizerConfig;
use control::ControlTokens;
use serde_json::Value;
pub use stream::TextStream;
use stream::TokenDecoder;
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, TokenizerImpl,
};
use uncached::UncachedBpe;

use super::names::{MISSING_TOKENIZER_MESSAGE, TOKENIZER_FILE};
use super::{ModelError, files};

/// Some vocabularies flag these as special, but the output needs them to delimit reasoning and tool calls.
const CONTENT_TAGS: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];

type BpeTokenizer =
    TokenizerImpl<UncachedBpe, NormalizerWrapper, PreTokenizerWrapper, PostProcessorWrapper, DecoderWrapper>;

/// A model's tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    inner: tokenizers::Tokenizer,
    control_tokens: ControlTokens,
    decoder: TokenDecoder,
    /// Computed for the first large text.
    max_token_bytes: OnceLock<usize>,
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tokenizer").finish_non_exhaustive()
    }
}

fn convert_error(error: tokenizers::Error) -> ModelError {
    ModelError::Tokenizer(error.to_string())
}

/// A token that a post-processor adds to every text without defining it, as happens when BOS is edited by hand.
fn find_undefined_token(processor: &Value) -> Option<&str> {
    let items = |key: &str| processor[key].as_array().into_iter().flatten();
    let mut added = items("single").filter_map(|piece| piece["SpecialToken"]["id"].as_str());
    let undefined = added.find(|&token| processor["special_tokens"][token].is_null());
    undefined.or_else(|| items("processors").find_map(find_undefined_token))
}

impl Tokenizer {
    pub(super) fn open(directory: &Path, config: &TokenizerConfig) -> Result<Self, ModelError> {
        let path = directory.join(TOKENIZER_FILE);
        let text = files::read_text(&path)?.ok_or_else(|| ModelError::invalid(directory, MISSING_TOKENIZER_MESSAGE))?;
        Self::parse(&text, config).map_err(|error| {
            let is_truncated = error.downcast_ref::<serde_json::Error>().is_some_and(serde_json::Error::is_eof);
            let reason = if is_truncated { "the file is truncated" } else { "it is not a valid tokenizer" };
            ModelError::invalid(&path, format!("{reason}: {error}"))
        })
    }

    fn parse(text: &str, config: &TokenizerConfig) -> tokenizers::Result<Self> {
        // The library panics on some malformed files, so JSON syntax is checked first and the rest is caught.
        serde_json::from_str::<serde::de::IgnoredAny>(text)?;
        let load = || -> tokenizers::Result<_> {
            // When it detects the model type, the library copies the vocabulary several times. Nearly all are BPE.
            let as_bpe = text.parse::<BpeTokenizer>().map(tokenizers::Tokenizer::from);
            let mut inner = as_bpe.or_else(|_| text.parse())?;
            // A trainer saves the settings of its last batch, which would silently cut or pad prompts.
            inner.with_truncation(None)?.with_padding(None);
            if let Some(token) = find_undefined_token(&serde_json::to_value(inner.get_post_processor())?) {
                return Err(format!("its post-processor adds {token:?}, which its `special_tokens` lack").into());
            }
            // An invalid post-processor fails only when it runs.
            inner.encode_fast("", true)?;
            Ok(inner)
        };
        let mut inner = std::panic::catch_unwind(load).map_err(|_| "one of its sections is malformed")??;

        let known = inner.get_added_vocabulary().get_vocab();
        let listed = config.added_tokens.values();
        let missing: Vec<_> = listed.filter(|token| !known.contains_key(&token.content)).cloned().collect();
        inner.add_tokens(missing)?;
        for (&id, token) in &config.added_tokens {
            if inner.token_to_id(&token.content) != Some(id) {
                tracing::warn!("the tokenizer's files disagree on whether {:?} has id {id}", token.content);
            }
        }

        // A special token that the vocabulary lacks has no embedding either, so it is left out.
        let added = inner.get_added_vocabulary().get_added_tokens_decoder();
        let special: Vec<_> = (config.list_special_tokens())
            .filter_map(|text| match added.get(&inner.token_to_id(text)?) {
                Some(token) => Some(token.clone().special(true)),
                None => Some(AddedToken::from(text, true)),
            })
            .collect();
        inner.add_tokens(special)?;

        let (control_tokens, decoder) = (ControlTokens::new(&inner, &BTreeSet::new())?, TokenDecoder::new(&inner));
        Ok(Self(Arc::new(Shared { inner, control_tokens, decoder, max_token_bytes: OnceLock::new() })))
    }

    /// Sets the tokens that [`Self::mark`] keeps as text, initially none. Must be called before the tokenizer is
    /// cloned.
    pub(super) fn set_control_tokens(&mut self, control_ids: &BTreeSet<u32>) -> Result<(), ModelError> {
        let shared = Arc::get_mut(&mut self.0).expect("the tokenizer has not been cloned");
        shared.control_tokens = ControlTokens::new(&shared.inner, control_ids).map_err(convert_error)?;
        Ok(())
    }

    /// The id and text of each added token, and whether it is flagged as special.
    pub(super) fn list_added_tokens(&self) -> impl Iterator<Item = (u32, &str, bool)> {
        let added = self.0.inner.get_added_vocabulary().get_added_tokens_decoder();
        added.iter().map(|(&id, token)| (id, token.content.as_str(), token.special))
    }

    /// Tokenizes a raw prompt. Control tokens in it are kept, and `tokenizer.json` decides whether BOS is added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>, ModelError> {
        chunks::encode_with_special_tokens(&self.0.inner, text).map_err(convert_error)
    }

    /// A lower bound on the number of tokens in `text`. Counting stops once it exceeds `max_count`.
    pub fn estimate_min_token_count(&self, text: &str, max_count: usize) -> Result<usize, ModelError> {
        let model_ids = 0..tokenizers::Model::get_vocab_size(self.0.inner.get_model()) as u32;
        let lengths = model_ids.chain(self.list_added_tokens().map(|(id, ..)| id)).map(|id| self.token_bytes(id).len());
        match text.len() / self.0.max_token_bytes.get_or_init(|| lengths.fold(1, usize::max)) {
            min_count if min_count > max_count => Ok(max_count + 1),
            _ => chunks::count_min_tokens(&self.0.inner, text, max_count).map_err(convert_error),
        }
    }

    /// The text of `ids`, special tokens included.
    pub fn decode(&self, ids: &[u32]) -> Result<String, ModelError> {
        self.0.inner.decode(ids, false).map_err(convert_error)
    }

    /// The bytes that a token adds in the middle of a text. Empty for the ids that pad an embedding table.
    pub fn token_bytes(&self, id: u32) -> Vec<u8> {
        self.0.decoder.decode_bytes(&self.0.inner, id, false)
    }

    /// Starts decoding the tokens that follow `context`. Special tokens add no text.
    pub fn stream(&self, context: &[u32]) -> TextStream {
        TextStream::new(self.clone(), context)
    }

    pub fn token_to_id(&self, token: &str) -> Option<u32> {
        self.0.inner.token_to_id(token)
    }

    /// The lowest id that maps to different tokens in the two tokenizers, with both tokens.
    pub fn find_first_difference(&self, other: &Self) -> Option<(u32, [Option<String>; 2])> {
        let pair = [&self.0.inner, &other.0.inner];
        let ids = pair.iter().flat_map(|inner| inner.get_vocab(true).into_values());
        let tokens = ids.map(|id| (id, pair.map(|inner| inner.id_to_token(id))));
        tokens.filter(|(_, [token, other_token])| token != other_token).min()
    }

    /// Marks the control tokens in user text, so that [`Self::encode_marked`] encodes them as plain text.
    pub(super) fn mark(&self, text: &str) -> String {
        self.0.control_tokens.mark(text)
    }

    /// Tokenizes a rendered chat. No BOS is added, since templates write their own.
    pub(super) fn encode_marked(&self, rendered: &str) -> Result<Vec<u32>, ModelError> {
        chunks::encode_in_chunks(rendered, |chunk| self.0.control_tokens.encode(&self.0.inner, chunk))
            .map_err(convert_error)
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.get_special_text(id).is_some()
    }

    /// The text of `id` if it is a special token that belongs in chat output, such as `<think>`.
    pub fn get_content_tag(&self, id: u32) -> Option<&str> {
        self.get_special_text(id).filter(|text| CONTENT_TAGS.contains(text))
    }

    fn get_special_text(&self, id: u32) -> Option<&str> {
        let token = self.0.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id)?;
        token.special.then_some(&token.content)
    }
}
