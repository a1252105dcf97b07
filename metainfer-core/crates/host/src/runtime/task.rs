//! A running operation as the binding sees it, and the channel between the two.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use futures_util::task::AtomicWaker;
use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;
use serde::Serialize;
use serde_json::{Value, json};

use super::handle::ProcessLocal;
use super::job::POLL_INTERVAL;
use crate::{Error, Handle, Outcome, Result};

/// An event that a task produces.
#[derive(Debug)]
pub enum Event {
    /// A chunk, a progress event or server-sent text.
    Item(Value),
    /// A call of a role callback. Each needs one [`Task::reply`], in order.
    RoleCall(Value),
    /// The result, and the resource that the operation created.
    Done(Value, Option<Handle>),
    /// The operation failed, panicked or was cancelled.
    Failed(Error),
}

impl Event {
    pub(crate) fn from_result(result: Result<impl Serialize, impl Into<Error>>) -> Self {
        result.map_or_else(|error| Self::Failed(error.into()), |value| Self::Done(json!(value), None))
    }

    fn is_last(&self) -> bool {
        matches!(self, Self::Done(..) | Self::Failed(_))
    }
}

/// A running operation. Dropping it cancels the operation, without blocking.
pub struct Task(ProcessLocal<Arc<Channel>>);

impl Task {
    pub(crate) fn new() -> (Self, Arc<Channel>) {
        let channel = Arc::<Channel>::default();
        (Self(ProcessLocal::new(channel.clone())), channel)
    }

    /// The next event, or `None` after the last. It needs no runtime. In a forked child it always fails.
    pub fn poll_next(&self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        match self.0.get("task") {
            Ok(channel) => channel.poll_next(context),
            Err(error) => Poll::Ready(Some(Event::Failed(error))),
        }
    }

    /// [`poll_next`](Self::poll_next), blocking for `timeout` at most.
    pub fn next_with_timeout(&self, timeout: Duration) -> Poll<Option<Event>> {
        poll_with_timeout(timeout, |context| self.poll_next(context))
    }

    /// Replies to the oldest pending [`Event::RoleCall`]. An error pauses the calling loop.
    pub fn reply(&self, result: Result<Value, String>) {
        if let Some(call) = self.0.get("task").ok().and_then(|channel| channel.state().pending_calls.pop_front()) {
            // This fails if the loop has stopped waiting.
            let _ = call.reply.send(result);
        }
    }

    /// Whether the loop still waits for the oldest pending [`Event::RoleCall`].
    pub fn is_reply_awaited(&self) -> bool {
        self.0.get("task").is_ok_and(|channel| {
            !channel.stop.is_stopped()
                && channel.state().pending_calls.front().is_some_and(|call| !call.stop.is_stopped())
        })
    }

    /// Requests cancellation. The task ends after its child processes have exited.
    pub fn cancel(&self) {
        if let Ok(channel) = self.0.get("task") {
            channel.cancel();
        }
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// The state that a task and its thread share. Nothing is woken while the state is locked, since a waker may poll.
#[derive(Default)]
pub(crate) struct Channel {
    pub stop: StopFlag,
    reader: AtomicWaker,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    events: VecDeque<Event>,
    /// The events after the thread has exited. The reader polls them, so a token wakes no additional thread.
    deferred: Option<BoxStream<'static, Event>>,
    pending_calls: VecDeque<PendingCall>,
    /// The last event has been queued or read.
    ended: bool,
    waits_when_cancelled: bool,
}

struct PendingCall {
    reply: Sender<Result<Value, String>>,
    stop: StopFlag,
}

impl Channel {
    fn state(&self) -> MutexGuard<'_, State> {
        lock_ignoring_poison(&self.state)
    }

    pub fn wait_when_cancelled(&self) {
        self.state().waits_when_cancelled = true;
    }

    pub fn send(&self, event: Event) {
        let mut state = self.state();
        if !state.ended {
            state.ended = event.is_last();
            state.events.push_back(event);
            drop(state);
            self.reader.wake();
        }
    }

    /// `stop` is set when the reply is no longer needed.
    pub fn send_role_call(&self, call: Value, stop: &StopFlag) -> Receiver<Result<Value, String>> {
        let (reply, receiver) = mpsc::channel();
        self.state().pending_calls.push_back(PendingCall { reply, stop: stop.clone() });
        self.send(Event::RoleCall(call));
        receiver
    }

    pub fn finish(&self, outcome: Result<Outcome>) {
        match outcome {
            Ok(Outcome::Done(value, handle)) => self.send(Event::Done(value, handle)),
            Ok(Outcome::Polled(deferred)) => {
                let mut state = self.state();
                if !state.ended {
                    state.deferred = Some(deferred);
                    drop(state);
                    self.reader.wake();
                }
            }
            // Work that is interrupted by the stop flag fails with its own error, which is replaced.
            Err(_) if self.stop.is_stopped() => self.send(Event::Failed(Error::cancelled())),
            Err(error) => self.send(Event::Failed(error)),
        }
    }

    fn cancel(&self) {
        self.stop.stop();
        let mut state = self.state();
        if !state.ended && !state.waits_when_cancelled {
            state.ended = true;
            state.events = [Event::Failed(Error::cancelled())].into();
            let deferred = state.deferred.take();
            drop(state);
            drop(deferred);
            self.reader.wake();
        }
    }

    fn poll_next(&self, context: &mut Context<'_>) -> Poll<Option<Event>> {
        // Registering first means that an event sent after the check below still wakes the reader.
        self.reader.register(context.waker());
        let mut state = self.state();
        let event = match (state.events.pop_front(), &mut state.deferred) {
            (Some(event), _) => event,
            (None, Some(deferred)) => match catch_unwind(AssertUnwindSafe(|| deferred.poll_next_unpin(context))) {
                Ok(polled) => std::task::ready!(polled).unwrap_or(Event::Done(Value::Null, None)),
                Err(panic) => Event::Failed(Error::from_panic(&*panic)),
            },
            (None, None) => return if state.ended { Poll::Ready(None) } else { Poll::Pending },
        };
        if event.is_last() {
            (state.ended, state.deferred) = (true, None);
        }
        Poll::Ready(Some(event))
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn poll_with_timeout<T>(timeout: Duration, mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>) -> Poll<T> {
    let (start, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        match (poll(&mut Context::from_waker(&waker)), timeout.checked_sub(start.elapsed())) {
            (Poll::Pending, Some(remaining)) => thread::park_timeout(remaining),
            (polled, _) => return polled,
        }
    }
}

pub(crate) fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = std::pin::pin!(future);
    loop {
        if let Poll::Ready(output) = poll_with_timeout(Duration::MAX, |context| future.as_mut().poll(context)) {
            return output;
        }
    }
}

pub(crate) fn block_unless_stopped<T>(stop: &StopFlag, future: impl Future<Output = T>) -> Option<T> {
    let mut future = std::pin::pin!(future);
    while !stop.is_stopped() {
        if let Poll::Ready(output) = poll_with_timeout(POLL_INTERVAL, |context| future.as_mut().poll(context)) {
            return Some(output);
        }
    }
    None
}
