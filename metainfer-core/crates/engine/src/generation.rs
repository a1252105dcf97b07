//! Per-request output channels from the worker thread to callers, and the limit on how many are open.

use std::fmt;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::stream::{self, Stream};
use futures_util::task::AtomicWaker;

use crate::{Chunk, Completion, GenerationError};

/// A chunk with the time at which the engine sent it.
type Event = Result<(Chunk, Instant), GenerationError>;

/// The streamed output of one request. Dropping it cancels the request.
///
/// It is a blocking [`Iterator`], and its asynchronous methods work on any executor. It ends after
/// the chunk that has a `finish`, or after one error. The engine never waits for the caller to read.
#[must_use = "dropping a generation cancels its request"]
pub struct Generation {
    prompt: Vec<u32>,
    // Never locked: the mutex is only there to make the type `Sync`.
    events: Mutex<Receiver<Event>>,
    channel: Arc<ChannelState>,
    has_ended: bool,
}

impl Generation {
    /// The prompt's token ids, after any chat template and truncation.
    pub fn prompt_tokens(&self) -> &[u32] {
        &self.prompt
    }

    /// The next chunk, for asynchronous callers. It is cancellation safe.
    pub async fn next_chunk(&mut self) -> Option<Result<Chunk, GenerationError>> {
        poll_fn(|context| self.poll_chunk(context)).await
    }

    /// The chunks that have not been read yet, as a [`Stream`]. Dropping that cancels the request.
    pub fn into_stream(mut self) -> impl Stream<Item = Result<Chunk, GenerationError>> + Send + Sync + Unpin {
        stream::poll_fn(move |context| self.poll_chunk(context))
    }

    /// Blocks until the generation ends, and concatenates the unread chunks.
    pub fn wait(self) -> Result<Completion, GenerationError> {
        let mut merged = Chunk::default();
        for chunk in self {
            append_chunk(&mut merged, chunk?);
        }
        into_completion(merged)
    }

    /// [`wait`](Self::wait) for asynchronous callers.
    pub async fn complete(mut self) -> Result<Completion, GenerationError> {
        let mut merged = Chunk::default();
        while let Some(chunk) = self.next_chunk().await {
            append_chunk(&mut merged, chunk?);
        }
        into_completion(merged)
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        if self.has_ended {
            return None;
        }
        let event = self.get_receiver().recv().unwrap_or(Err(GenerationError::Stopped));
        Some(self.record_end(event))
    }

    fn poll_chunk(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Chunk, GenerationError>>> {
        if self.has_ended {
            return Poll::Ready(None);
        }
        // Register first, so that an event sent after `try_recv` still wakes the task.
        self.channel.waker.register(context.waker());
        let event = match self.get_receiver().try_recv() {
            Ok(event) => event,
            Err(TryRecvError::Empty) => return Poll::Pending,
            Err(TryRecvError::Disconnected) => Err(GenerationError::Stopped),
        };
        Poll::Ready(Some(self.record_end(event).map(|(chunk, _)| chunk)))
    }

    fn get_receiver(&mut self) -> &Receiver<Event> {
        self.events.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn record_end(&mut self, event: Event) -> Event {
        self.has_ended = !matches!(&event, Ok((chunk, _)) if chunk.finish.is_none());
        event
    }
}

fn append_chunk(merged: &mut Chunk, chunk: Chunk) {
    merged.text.push_str(&chunk.text);
    merged.tokens.extend(chunk.tokens);
    merged.prompt_logprobs.extend(chunk.prompt_logprobs);
    merged.finish = chunk.finish;
}

fn into_completion(merged: Chunk) -> Result<Completion, GenerationError> {
    let Chunk { text, tokens, prompt_logprobs, finish } = merged;
    Ok(Completion { text, tokens, prompt_logprobs, finish: finish.ok_or(GenerationError::AlreadyRead)? })
}

impl Iterator for Generation {
    type Item = Result<Chunk, GenerationError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_event().map(|event| event.map(|(chunk, _)| chunk))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.channel.close();
    }
}

impl fmt::Debug for Generation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Generation").field("prompt_tokens", &self.prompt.len()).finish_non_exhaustive()
    }
}

/// The worker's end of an output channel.
pub(crate) struct OutputSender {
    events: Sender<Event>,
    channel: Arc<ChannelState>,
}

impl OutputSender {
    pub fn is_cancelled(&self) -> bool {
        self.channel.is_closed.load(Ordering::SeqCst)
    }

    pub fn send(&self, result: Result<Chunk, GenerationError>) {
        // Close first, so that a caller that has received the final event finds the queue slot free.
        if !matches!(&result, Ok(chunk) if chunk.finish.is_none()) {
            self.channel.close();
        }
        // This fails only if the receiver was dropped, which the next step detects.
        let _ = self.events.send(result.map(|chunk| (chunk, Instant::now())));
        self.channel.waker.wake();
    }
}

impl Drop for OutputSender {
    fn drop(&mut self) {
        if !self.is_cancelled() {
            self.send(Err(GenerationError::Stopped));
        }
    }
}

struct ChannelState {
    waker: AtomicWaker,
    is_closed: AtomicBool,
    open_count: Arc<AtomicUsize>,
}

impl ChannelState {
    /// Whichever end closes first releases the request's queue slot.
    fn close(&self) {
        if !self.is_closed.swap(true, Ordering::SeqCst) {
            self.open_count.fetch_sub(1, Ordering::SeqCst);
        }
    }
}

/// Counts the requests that are running or waiting.
#[derive(Clone)]
pub(crate) struct OutputChannels {
    open_count: Arc<AtomicUsize>,
    pub capacity: usize,
}

impl OutputChannels {
    pub fn new(capacity: usize) -> Self {
        Self { open_count: Arc::default(), capacity }
    }

    pub fn open_count(&self) -> usize {
        self.open_count.load(Ordering::SeqCst)
    }

    /// Opens a channel for each prompt, or none if that would exceed `capacity`.
    pub fn open(&self, prompts: Vec<Vec<u32>>) -> Option<Vec<(OutputSender, Generation)>> {
        let try_add = |open_count: usize| open_count.checked_add(prompts.len()).filter(|&total| total <= self.capacity);
        self.open_count.fetch_update(Ordering::SeqCst, Ordering::SeqCst, try_add).ok()?;
        let pairs = prompts.into_iter().map(|prompt| {
            let (sender, receiver) = mpsc::channel();
            let open_count = self.open_count.clone();
            let channel = Arc::new(ChannelState { waker: AtomicWaker::new(), is_closed: false.into(), open_count });
            let sender = OutputSender { events: sender, channel: channel.clone() };
            (sender, Generation { prompt, events: Mutex::new(receiver), channel, has_ended: false })
        });
        Some(pairs.collect())
    }
}
