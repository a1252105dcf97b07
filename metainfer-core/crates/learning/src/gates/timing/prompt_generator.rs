//! Tokenizes a workload for one model. Prompts differ between runs, so neither a prefix cache nor a response cache can
//! carry work over.

use std::collections::HashSet;
use std::path::Path;

use fastrand::Rng;
use metainfer_engine::{Message, Prompt, Request};
use metainfer_model::{ChatTemplate, ModelDirectory, Tokenizer};

use super::Workload;
use super::workload::PromptSource;
use crate::reference::prompts::{ContextLimits, generate_prose};

/// Random tokens before a prompt, which defeat the prefix cache, and after it, which change the output.
const PREFIX_TOKENS: usize = 8;
const SUFFIX_TOKENS: usize = 6;
/// Length of the passage in a repetitive prompt.
const PASSAGE_TOKENS: usize = 24;
const WARM_UP_TOKENS: usize = 4;

/// A prompt and the exact number of tokens to generate.
#[derive(Clone, Debug)]
pub(super) struct TimedRequest {
    pub prompt: Vec<u32>,
    pub tokens: usize,
}

pub(super) struct PromptGenerator {
    pub tokenizer: Tokenizer,
    pub concurrency: usize,
    /// Tokens that the tokenizer prepends to every text, such as BOS.
    special_prefix: Vec<u32>,
    /// Prompts exclude `special_prefix`.
    requests: Vec<TimedRequest>,
    /// Requests of which only the length is kept, because a random suffix would interrupt the repetition.
    repeated_passage_indexes: Vec<usize>,
}

impl PromptGenerator {
    pub fn new(model: &Path, workload: &Workload) -> Result<Self, String> {
        let ModelDirectory { config, tokenizer, template, .. } =
            ModelDirectory::open(model).map_err(|error| error.to_string())?;
        let encode = |text| tokenizer.encode(text).map_err(|error| error.to_string());
        let special_prefix =
            encode("")?.into_iter().zip(encode("a")?).map_while(|(left, right)| (left == right).then_some(left));
        let (special_prefix, concurrency) = (special_prefix.collect(), workload.concurrency.min(workload.items.len()));
        let mut generator =
            Self { tokenizer, concurrency, special_prefix, requests: Vec::new(), repeated_passage_indexes: Vec::new() };
        let added = generator.special_prefix.len() + PREFIX_TOKENS + SUFFIX_TOKENS;
        let available_tokens =
            ContextLimits::from_config(&config, None).positions.unwrap_or(usize::MAX).saturating_sub(added);
        for (number, item) in (1..).zip(&workload.items) {
            let request = match &item.prompt {
                PromptSource::Prose(length) | PromptSource::RepeatedPassage(length) => {
                    let tokens = item.tokens.min(available_tokens / 2).max(1);
                    let length = (length - PREFIX_TOKENS - SUFFIX_TOKENS).min(available_tokens.saturating_sub(tokens));
                    TimedRequest { prompt: generator.generate_prose(&mut Rng::with_seed(number), length)?, tokens }
                }
                PromptSource::UserRequest(request) => {
                    let prompt =
                        generator.encode(request, &template).map_err(|reason| format!("request {number}: {reason}"))?;
                    TimedRequest { prompt: generator.strip_special_prefix(prompt), tokens: item.tokens }
                }
            };
            if request.prompt.len() + request.tokens > available_tokens {
                let (length, tokens) = (request.prompt.len(), request.tokens);
                return Err(format!(
                    "request {number} has {length} tokens and asks for {tokens}, but only {available_tokens} fit"
                ));
            }
            if let PromptSource::RepeatedPassage(_) = item.prompt {
                generator.repeated_passage_indexes.push(generator.requests.len());
            }
            generator.requests.push(request);
        }
        Ok(generator)
    }

    fn encode(&self, request: &Request, template: &Result<ChatTemplate, String>) -> Result<Vec<u32>, String> {
        let tokens = match &request.prompt {
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
            Prompt::Text(text) => self.tokenizer.encode(text),
            Prompt::Chat(messages) => {
                let messages: Vec<_> = messages.iter().map(Message::to_template_value).collect();
                let chat = template.as_ref()?.render(&self.tokenizer, &messages, &request.template_variables);
                chat.and_then(|chat| chat.encode(&self.tokenizer))
            }
        };
        tokens.map_err(|error| error.to_string())
    }

    fn strip_special_prefix(&self, tokens: Vec<u32>) -> Vec<u32> {
        tokens.strip_prefix(&self.special_prefix[..]).unwrap_or(&tokens).to_vec()
    }

    fn encode_slice(&self, text: &str, skipped: usize, length: usize) -> Result<Vec<u32>, String> {
        let tokens = self.strip_special_prefix(self.tokenizer.encode(text).map_err(|error| error.to_string())?);
        Ok(tokens.into_iter().skip(skipped).take(length).collect())
    }

    fn generate_prose(&self, rng: &mut Rng, length: usize) -> Result<Vec<u32>, String> {
        let skipped = rng.usize(..12);
        // No tokenizer averages this many bytes for a token of prose.
        self.encode_slice(&generate_prose(rng, 12 * (skipped + length)), skipped, length)
    }

    /// Requests of one run share their random prefix, so that a common system prompt stays shared. Duplicates do not.
    pub fn generate_requests(&self) -> Result<Vec<TimedRequest>, String> {
        let mut rng = Rng::new();
        let head = |rng: &mut Rng| self.encode_slice(&rng.u128(..).to_string(), 0, PREFIX_TOKENS);
        let (shared, mut seen) = (head(&mut rng)?, HashSet::new());
        let mut requests = Vec::new();
        for (index, TimedRequest { prompt, tokens }) in self.requests.iter().enumerate() {
            let head = if seen.insert(prompt) { shared.clone() } else { head(&mut rng)? };
            let body = if self.repeated_passage_indexes.contains(&index) {
                let passage = self.generate_prose(&mut rng, PASSAGE_TOKENS)?;
                passage.into_iter().cycle().take(prompt.len() + SUFFIX_TOKENS).collect()
            } else {
                [&prompt[..], &self.generate_prose(&mut rng, SUFFIX_TOKENS)?].concat()
            };
            let prompt = [&self.special_prefix[..], &head, &body].concat();
            requests.push(TimedRequest { prompt, tokens: *tokens });
        }
        Ok(requests)
    }

    /// Enough to touch the weights, start threads and compile kernels.
    pub fn generate_warm_up_requests(&self) -> Result<Vec<TimedRequest>, String> {
        let requests = self.generate_requests()?.into_iter().take(self.concurrency);
        Ok(requests.map(|request| TimedRequest { tokens: request.tokens.min(WARM_UP_TOKENS), ..request }).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_generator(requests: &str) -> Result<PromptGenerator, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, requests).unwrap();
        let model = metainfer_test_support::fixture("llama");
        PromptGenerator::new(&model, &Workload::read(&file).unwrap())
    }

    #[test]
    fn prefix_is_shared_within_a_run_but_not_across_runs_or_duplicates() {
        let requests = r#"{"prompt": ["You are a clerk. Yes?", "You are a clerk. No?", "You are a clerk. No?"]}"#;
        let generator = create_generator(requests);
        let [first, second] = [(); 2].map(|()| generator.as_ref().unwrap().generate_requests().unwrap());
        let shared =
            |a: &TimedRequest, b: &TimedRequest| a.prompt.iter().zip(&b.prompt).take_while(|(a, b)| a == b).count();
        assert!(shared(&first[0], &first[1]) > PREFIX_TOKENS + 16);
        assert!(shared(&first[1], &first[2]) <= PREFIX_TOKENS && shared(&first[0], &second[0]) <= PREFIX_TOKENS);
    }

    #[test]
    fn default_workload_has_two_repetitive_prompts_that_vary_per_run() {
        let model = metainfer_test_support::fixture("llama");
        let generator = PromptGenerator::new(&model, &Workload::default()).unwrap();
        let [first, second] = [(); 2].map(|()| {
            let requests = generator.generate_requests().unwrap();
            let bodies = requests.iter().map(|request| request.prompt[PREFIX_TOKENS..].to_vec());
            let repeats =
                |body: &Vec<u32>| body.len() > 2 * PASSAGE_TOKENS && body.starts_with(&body[PASSAGE_TOKENS..]);
            bodies.filter(repeats).collect::<Vec<_>>()
        });
        assert!(first.len() == 2 && first != second, "{first:?}");
    }

    #[test]
    fn error_names_request_that_exceeds_context() {
        let error = create_generator(r#"{"prompt": "a"} {"prompt": "b", "max_tokens": 1020}"#).err().unwrap();
        assert!(error.starts_with("request 2 has 1 tokens and asks for 1020"), "{error}");
    }
}
