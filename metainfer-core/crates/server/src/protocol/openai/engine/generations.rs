//! Turns the engine's running generations into typed chunks.

use std::sync::Arc;

use futures_util::future::try_join_all;
use futures_util::stream::{self, BoxStream, StreamExt};
use metainfer_engine as engine;
use metainfer_engine::{Completion, Engine, Generation};
use serde_json::Value;

use super::logprobs::LogprobsEncoder;
use super::message::MessageParser;
use super::request::OutputOptions;
use crate::protocol::error::ApiError;
use crate::protocol::output::{Batch, Choice, Chunk, Content, FinishReason, Output, Payload, StopReason, Usage};
use crate::protocol::request::Endpoint;

/// The generations of one request, one per choice. Dropping this, or its output, cancels them.
pub(crate) struct Generations {
    builder: ChunkBuilder,
    generations: Vec<Generation>,
}

impl Generations {
    /// `echoes` holds each choice's prompt if `echo` is set, and `parsers` one parser per choice of a chat.
    pub(super) fn new(
        engine: Engine,
        model: &str,
        options: OutputOptions,
        generations: Vec<Generation>,
        echoes: Vec<String>,
        parsers: Vec<MessageParser>,
    ) -> Self {
        let (mut echoes, mut parsers) = (echoes.into_iter(), parsers.into_iter());
        let create_state = |_| ChoiceState { echo: echoes.next(), text_offset: 0, parser: parsers.next() };
        let choices = generations.iter().map(create_state).collect();
        let builder = ChunkBuilder { engine, model: model.into(), options, choices, usage: Usage::default() };
        Self { builder, generations }
    }

    pub async fn into_output(self) -> Result<Output, ApiError> {
        if self.builder.options.stream {
            return Ok(Output::Stream(self.into_stream()));
        }
        let Self { mut builder, generations } = self;
        let completions = try_join_all(generations.into_iter().map(Generation::complete)).await?;
        let choices = completions.into_iter().enumerate().map(|(index, completion)| {
            let Completion { text, tokens, prompt_logprobs, finish, .. } = completion;
            builder.build_choice(index, engine::Chunk { text, tokens, prompt_logprobs, finish: Some(finish) })
        });
        let choices = choices.collect();
        Ok(Output::Complete(Payload::Chunks(vec![builder.build_chunk(choices, Some(builder.usage))])))
    }

    fn into_stream(self) -> BoxStream<'static, Batch> {
        let Self { builder, generations } = self;
        let first_batch = (builder.options.endpoint == Endpoint::Chat).then(|| builder.build_role_batch());
        let indexed = generations.into_iter().enumerate();
        let chunks = indexed.map(|(index, generation)| generation.into_stream().map(move |chunk| (index, chunk)));
        let batches = stream::unfold(Some((builder, stream::select_all(chunks))), |state| async {
            let (mut builder, mut chunks) = state?;
            loop {
                match chunks.next().await {
                    Some((index, Ok(chunk))) => {
                        if let Some(batch) = builder.build_delta_batch(index, chunk) {
                            return Some((batch, Some((builder, chunks))));
                        }
                    }
                    Some((_, Err(error))) => return Some((Batch::from_error(error.into()), None)),
                    None => return Some((builder.build_last_batch(), None)),
                }
            }
        });
        stream::iter(first_batch).chain(batches).boxed()
    }
}

struct ChunkBuilder {
    engine: Engine,
    model: Arc<str>,
    options: OutputOptions,
    choices: Vec<ChoiceState>,
    /// Of the choices that have finished.
    usage: Usage,
}

struct ChoiceState {
    /// The prompt, until it has been emitted.
    echo: Option<String>,
    /// The character count of the tokens emitted so far.
    text_offset: usize,
    /// Only in a chat.
    parser: Option<MessageParser>,
}

impl ChunkBuilder {
    fn build_chunk(&self, choices: Vec<Choice>, usage: Option<Usage>) -> Chunk {
        Chunk { model: Some(self.model.clone()), choices, usage }
    }

    fn build_role_batch(&self) -> Batch {
        let chunks = (0..self.choices.len()).map(|index| {
            let choice =
                Choice { index, content: Content::Role, logprobs: None, finish_reason: None, stop_reason: None };
            self.build_chunk(vec![choice], None)
        });
        Batch { payload: Payload::Chunks(chunks.collect()), end: None }
    }

    /// `None` while text is buffered, unless `logprobs` requires a chunk for every token.
    fn build_delta_batch(&mut self, index: usize, chunk: engine::Chunk) -> Option<Batch> {
        let is_required = chunk.finish.is_some() || self.options.logprobs;
        if chunk.text.is_empty() && !is_required {
            return None;
        }
        let choice = self.build_choice(index, chunk);
        (is_required || !choice.content.is_empty())
            .then(|| Batch { payload: Payload::Chunks(vec![self.build_chunk(vec![choice], None)]), end: None })
    }

    fn build_last_batch(&self) -> Batch {
        Batch { payload: Payload::Chunks(vec![self.build_chunk(Vec::new(), Some(self.usage))]), end: Some(Ok(())) }
    }

    fn build_choice(&mut self, index: usize, chunk: engine::Chunk) -> Choice {
        if let Some(finish) = &chunk.finish {
            self.add_usage(index, finish.usage);
        }
        let logprobs = self.options.logprobs.then(|| self.build_logprobs(index, &chunk));
        let reason = chunk.finish.as_ref().map(|finish| &finish.reason);
        let ChoiceState { echo, parser, .. } = &mut self.choices[index];
        let content = match parser.as_mut() {
            None => Content::Text(echo.take().unwrap_or_default() + &chunk.text),
            Some(parser) if self.options.stream => Content::Delta(parser.push_text(chunk.text, reason)),
            Some(parser) => Content::Message(parser.push_text(chunk.text, reason)),
        };
        let finish_reason = reason.map(|reason| match reason {
            engine::FinishReason::Length => FinishReason::Length,
            _ if parser.as_ref().is_some_and(MessageParser::has_tool_calls) => FinishReason::ToolCalls,
            _ => FinishReason::Stop,
        });
        let stop_reason = match reason {
            Some(engine::FinishReason::StopString(stop)) => Some(StopReason::String(stop.clone())),
            Some(&engine::FinishReason::StopToken(id)) => Some(StopReason::TokenId(id)),
            _ => None,
        };
        Choice { index, content, logprobs, finish_reason, stop_reason }
    }

    fn build_logprobs(&mut self, index: usize, chunk: &engine::Chunk) -> Value {
        let encoder = LogprobsEncoder { engine: &self.engine, as_ids: self.options.tokens_as_ids };
        if self.options.endpoint == Endpoint::Chat {
            return encoder.encode_chat(&chunk.tokens);
        }
        let ChoiceState { echo, text_offset, .. } = &mut self.choices[index];
        let mut offsets = encoder.compute_offsets(&chunk.prompt_logprobs, text_offset);
        if let Some(echo) = echo {
            // A tokenizer may prepend a token or a space, which the echo does not have.
            let length = echo.chars().count();
            let prefix_length = std::mem::replace(text_offset, length).saturating_sub(length);
            offsets.iter_mut().for_each(|offset| *offset = offset.saturating_sub(prefix_length));
        }
        offsets.extend(encoder.compute_offsets(&chunk.tokens, text_offset));
        encoder.encode_completion(&[&chunk.prompt_logprobs[..], &chunk.tokens].concat(), &offsets)
    }

    /// A prompt counts once, however many choices it has.
    fn add_usage(&mut self, index: usize, usage: engine::Usage) {
        self.usage.completion_tokens += usage.completion_tokens as u64;
        if index.is_multiple_of(self.options.choices_per_prompt) {
            self.usage.prompt_tokens += usage.prompt_tokens as u64;
            self.usage.cached_tokens += usage.cached_tokens as u64;
        }
    }
}
