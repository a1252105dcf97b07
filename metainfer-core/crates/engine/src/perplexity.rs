//! Perplexity of a text, scored as llama.cpp does so that the two can be compared.

use crate::{Engine, MeasureError, Request, RequestError};

/// How [`Engine::perplexity`] splits its text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PerplexityOptions {
    /// Tokens in a chunk.
    pub context: usize,
    /// The maximum number of chunks to score. By default every complete chunk of the text.
    pub chunks: Option<usize>,
}

impl Default for PerplexityOptions {
    fn default() -> Self {
        Self { context: 512, chunks: None }
    }
}

/// The result of [`Engine::perplexity`].
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct PerplexityReport {
    /// `exp` of the mean negative log probability of the scored tokens.
    pub perplexity: f64,
    /// Chunks scored.
    pub chunks: usize,
    /// Tokens scored.
    pub tokens: usize,
}

impl Engine {
    /// Splits `text` into chunks, runs each separately, and scores the predictions in its second half. If the tokenizer
    /// adds a BOS token, that token replaces the first of every chunk.
    ///
    /// It blocks. After each chunk, `progress` gets the chunks done and their total.
    pub fn perplexity(
        &self,
        text: &str,
        options: &PerplexityOptions,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<PerplexityReport, MeasureError> {
        let (context, max_seq) = (options.context, self.info().max_seq);
        if !(3..=max_seq).contains(&context) {
            let reason = format!("it must be from 3 to the engine's `max_seq` of {max_seq}, not {context}");
            return Err(RequestError::invalid("context", reason).into());
        }
        if options.chunks == Some(0) {
            return Err(RequestError::invalid("chunks", "it must be at least 1").into());
        }
        let tokens = self.tokenize(text)?;
        let bos_token = self.tokenize("")?.first().copied().filter(|token| tokens.first() == Some(token));
        let chunks = (tokens.len() / context).min(options.chunks.unwrap_or(usize::MAX));
        if chunks == 0 {
            let reason = format!("it has {} tokens, and one chunk takes {context}", tokens.len());
            return Err(RequestError::invalid("text", reason).into());
        }

        let (mut total_nll, mut scored_count) = (0.0, 0);
        for (index, chunk) in tokens.chunks_exact(context).take(chunks).enumerate() {
            let mut chunk = chunk.to_vec();
            chunk[0] = bos_token.unwrap_or(chunk[0]);
            for logprob in self.score_second_half(chunk)? {
                total_nll -= f64::from(logprob);
                scored_count += 1;
            }
            progress(index + 1, chunks);
        }
        Ok(PerplexityReport { perplexity: (total_nll / scored_count as f64).exp(), chunks, tokens: scored_count })
    }

    fn score_second_half(&self, chunk: Vec<u32>) -> Result<Vec<f32>, MeasureError> {
        let request = Request { max_tokens: Some(0), prompt_logprobs: true, ..Request::tokens(chunk.clone()) };
        let mut job = self.0.input_processor.create_job(&request, chunk)?;
        job.spec.uses_prefix_cache = false;
        job.spec.first_logits_position = job.spec.tokens.len() / 2;
        let completion = self.submit(vec![job])?.remove(0).wait()?;
        Ok(completion.prompt_logprobs.iter().filter_map(|token| token.logprob).collect())
    }
}
