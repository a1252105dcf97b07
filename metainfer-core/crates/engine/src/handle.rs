//! `Engine`, the handle through which callers submit requests to the worker thread.

use std::fmt;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{JoinHandle, ThreadId};

use metainfer_compute::KvCacheShape;
use metainfer_util::StopFlag;
use metainfer_util::preparation::{Interrupted, TIMEOUT, run_with_budget};
use metainfer_util::sync::lock_ignoring_poison;

use crate::generation::OutputChannels;
use crate::input_processor::{InputProcessor, Job};
use crate::weight_cache::BackgroundWrite;
use crate::worker::Submission;
use crate::{EngineStats, Generation, ModelInfo, Request, RequestError};

/// A loaded model. Clones are cheap and share it.
///
/// Its thread sleeps while there is no work. It exits, freeing the model, once every clone is dropped and every
/// [`Generation`] has finished or been dropped. If no request is in flight, dropping the last clone blocks until the
/// memory is freed.
#[derive(Clone)]
pub struct Engine(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub info: ModelInfo,
    pub cache: KvCacheShape,
    pub input_processor: InputProcessor,
    pub channels: OutputChannels,
    pub submissions: Sender<Submission>,
    pub stats: Arc<Mutex<EngineStats>>,
    pub shutdown_flag: StopFlag,
    /// Owned by the worker thread.
    pub cache_writes: Weak<Vec<BackgroundWrite>>,
    /// Declared after `submissions`, since dropping that sender ends the thread.
    pub worker_thread: WorkerThread,
}

/// Joins the worker thread on drop, unless requests are still in flight.
pub(crate) struct WorkerThread {
    thread: Mutex<Option<JoinHandle<()>>>,
    id: ThreadId,
    channels: OutputChannels,
}

impl WorkerThread {
    pub fn new(thread: JoinHandle<()>, channels: &OutputChannels) -> Self {
        Self { id: thread.thread().id(), thread: Mutex::new(Some(thread)), channels: channels.clone() }
    }

    fn wait(&self) {
        // A waker may own the last handle, so this can run on the worker thread itself.
        if self.id != std::thread::current().id() {
            // The lock is held during the join, so that a concurrent caller waits too.
            let mut thread = lock_ignoring_poison(&self.thread);
            let _ = thread.take().map(JoinHandle::join);
        }
    }
}

impl Drop for WorkerThread {
    fn drop(&mut self) {
        if self.channels.open_count() == 0 {
            self.wait();
        }
    }
}

impl Engine {
    /// The model's metadata and resolved options.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// The current scheduler and KV cache statistics. It does not wait for a running step.
    pub fn stats(&self) -> EngineStats {
        let stats = *lock_ignoring_poison(&self.0.stats);
        EngineStats { queued: self.0.channels.open_count().saturating_sub(stats.running), ..stats }
    }

    /// The ids that `text` has as a [`Prompt::Text`](crate::Prompt::Text).
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>, RequestError> {
        self.0.input_processor.tokenizer.encode(text).map_err(|error| RequestError::invalid("text", error))
    }

    /// The text of `tokens`.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String, RequestError> {
        self.0.input_processor.check_ids("tokens", tokens.iter().copied())?;
        self.0.input_processor.tokenizer.decode(tokens).map_err(|error| RequestError::invalid("tokens", error))
    }

    /// The bytes of one token, which may be part of a character. Empty for an id that the tokenizer lacks.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        self.0.input_processor.tokenizer.token_bytes(token)
    }

    /// The source of the chat template used with tools. Fails if the model has no usable chat template.
    #[doc(hidden)]
    pub fn get_tool_template(&self) -> Result<String, RequestError> {
        Ok(self.0.input_processor.get_template()?.get_tool_template_source())
    }

    /// Whether the completion of the chat `prompt` starts in a think block.
    #[doc(hidden)]
    pub fn detect_thinking(&self, prompt: &[u32]) -> crate::Thinking {
        self.0.input_processor.detect_thinking(prompt)
    }

    /// Starts a generation. The request is validated and tokenized on the caller's thread, with a timeout of 30
    /// seconds, so this call reports every rejection.
    pub fn generate(&self, request: Request) -> Result<Generation, RequestError> {
        self.generate_all(vec![request])?.pop().ok_or(RequestError::Stopped)
    }

    /// Starts a generation for each request, in order, or rejects them all.
    pub fn generate_all(&self, requests: Vec<Request>) -> Result<Vec<Generation>, RequestError> {
        let (request_count, capacity) = (requests.len(), self.0.channels.capacity);
        // These would not fit an idle engine either, so `QueueFull` would cause useless retries.
        if request_count > capacity {
            let reason =
                format!("{request_count} completions were requested, but `max_batch` plus `max_queue` is {capacity}");
            return Err(RequestError::invalid("requests", reason));
        }
        let jobs = run_with_budget(TIMEOUT, &self.0.shutdown_flag, || self.0.input_processor.create_jobs(&requests));
        self.submit(jobs.map_err(|error| match error {
            Interrupted::Cancelled => RequestError::Stopped,
            Interrupted::TimedOut(_) => RequestError::invalid("prompt", error),
        })??)
    }

    /// Shuts down the engine for every clone, and blocks until the model's memory is freed. Generations in flight end
    /// with [`GenerationError::Stopped`](crate::GenerationError::Stopped), and later requests are rejected.
    pub fn close(&self) {
        self.0.shutdown_flag.stop();
        // This wakes the thread if it is idle.
        let _ = self.0.submissions.send(Vec::new());
        self.0.worker_thread.wait();
    }

    pub(crate) fn submit(&self, jobs: Vec<Job>) -> Result<Vec<Generation>, RequestError> {
        let prompts = jobs.iter().map(|job| job.spec.tokens.clone()).collect();
        let channels = self.0.channels.open(prompts).ok_or(RequestError::QueueFull)?;
        let (senders, generations): (Vec<_>, Vec<_>) = channels.into_iter().unzip();
        self.0.submissions.send(jobs.into_iter().zip(senders).collect()).map_err(|_| RequestError::Stopped)?;
        Ok(generations)
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Engine").field(self.info()).finish()
    }
}
