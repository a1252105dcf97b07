//! The native part of the Node package: `metainfer_core::host`, with values as JSON text. It knows no operation by name.
//! Nothing here waits or uses libuv's pool: JavaScript polls a task, and is woken when there is more.

use std::ffi::OsString;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use metainfer_core::host;
use napi::bindgen_prelude::{External, ExternalRef};
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Result, Status};
use napi_derive::napi;
use serde_json::{Value, json};

/// An event of a call or a task.
#[napi(object, object_from_js = false)]
pub struct Event {
    /// `item`, `role_call`, `done` or `failed`.
    pub kind: &'static str,
    /// Its value.
    pub json: String,
    /// The resource that the operation created, such as an engine.
    pub handle: Option<External<host::Handle>>,
}

impl From<host::Event> for Event {
    fn from(event: host::Event) -> Self {
        let (kind, value, handle) = match event {
            host::Event::Item(value) => ("item", value, None),
            host::Event::RoleCall(value) => ("role_call", value, None),
            host::Event::Done(value, handle) => ("done", value, handle),
            host::Event::Failed(error) => ("failed", json!(error), None),
        };
        Self { kind, json: value.to_string(), handle: handle.map(External::new) }
    }
}

fn parse_json(json: &str) -> Result<Value> {
    host::parse_arguments(json).map_err(|error| napi::Error::new(Status::InvalidArg, error))
}

fn clone_handles(handles: &[ExternalRef<host::Handle>]) -> Vec<host::Handle> {
    handles.iter().map(|handle| host::Handle::clone(handle)).collect()
}

/// Runs an operation that never blocks.
#[napi(catch_unwind)]
pub fn call(operation: String, handles: Vec<ExternalRef<host::Handle>>, arguments: String) -> Result<Event> {
    let result = host::call(&operation, &clone_handles(&handles), parse_json(&arguments)?);
    Ok(result.map_or_else(host::Event::Failed, |value| host::Event::Done(value, None)).into())
}

/// Runs the `metainfer` command, and returns its exit status.
#[napi(catch_unwind)]
pub fn command(arguments: Vec<String>, self_command: Vec<String>) -> u8 {
    let convert = |words: Vec<String>| words.into_iter().map(OsString::from).collect();
    host::command(convert(arguments), convert(self_command))
}

/// While one exists, Node does not exit.
type Listener = ThreadsafeFunction<(), (), (), Status, false>;

/// Wakes JavaScript from any thread. The listener is dropped only on its own thread, since Node frees it when a worker
/// ends and a release from elsewhere would race with that.
#[derive(Default)]
struct Notifier(Mutex<Option<Listener>>);

impl Notifier {
    fn listener(&self) -> MutexGuard<'_, Option<Listener>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Notifier {
    fn wake(self: Arc<Self>) {
        if let Some(listener) = &*self.listener() {
            listener.call((), ThreadsafeFunctionCallMode::NonBlocking);
        }
    }
}

/// An operation running on other threads. It is cancelled when collected, and when its worker ends.
#[napi]
pub struct Task {
    task: host::Task,
    notifier: Arc<Notifier>,
}

#[napi]
impl Task {
    /// Starts the operation.
    #[napi(constructor, catch_unwind)]
    pub fn new(operation: String, handles: Vec<ExternalRef<host::Handle>>, arguments: String) -> Result<Self> {
        Ok(Self {
            task: host::start(&operation, &clone_handles(&handles), parse_json(&arguments)?),
            notifier: Arc::default(),
        })
    }

    /// The next event, or nothing yet.
    #[napi(catch_unwind)]
    pub fn poll(&self) -> Result<Option<Event>> {
        match self.task.poll_next(&mut Context::from_waker(&Waker::from(self.notifier.clone()))) {
            Poll::Pending => Ok(None),
            Poll::Ready(Some(event)) => Ok(Some(event.into())),
            Poll::Ready(None) => Err(napi::Error::from_reason("the task has ended")),
        }
    }

    /// Sets or removes the function that is called when a poll is worth repeating.
    #[napi(catch_unwind)]
    pub fn listen(&self, listener: Option<Listener>) {
        *self.notifier.listener() = listener;
    }

    /// Replies to a `role_call` with a value.
    #[napi(catch_unwind)]
    pub fn reply(&self, json: String) -> Result<()> {
        self.task.reply(Ok(parse_json(&json)?));
        Ok(())
    }

    /// Replies to a `role_call` with an error.
    #[napi(catch_unwind)]
    pub fn reject(&self, reason: String) {
        self.task.reply(Err(reason));
    }

    /// Whether the oldest pending `role_call` is still awaited.
    #[napi(catch_unwind)]
    pub fn is_reply_awaited(&self) -> bool {
        self.task.is_reply_awaited()
    }

    /// Requests cancellation.
    #[napi(catch_unwind)]
    pub fn cancel(&self) {
        self.task.cancel();
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.listen(None);
    }
}
