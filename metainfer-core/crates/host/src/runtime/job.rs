//! The context of a running operation: its handles, its stop flag, and its channel to the binding.

use std::cell::Cell;
use std::fmt::Display;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};

use futures_util::{Stream, StreamExt};
use metainfer_download::HubOptions;
use metainfer_model::Progress as ModelProgress;
use metainfer_util::StopFlag;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::handle::Resource;
use super::operation::{Operation, Outcome, Polled};
use super::task::Channel;
use crate::{Error, Event, Handle, Result, error};

/// How often a blocked thread checks its stop flag.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// A download reports every read, which would flood an event loop.
const DOWNLOAD_REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// The stack size of a main thread, on which the command does the same work.
const STACK_BYTES: usize = 8 << 20;

/// A progress event of a long operation.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Progress {
    /// The type of event, such as `download`, `weights` or `gate`.
    event: String,
    /// A human-readable line.
    text: String,
    /// Details, whose type depends on `event`.
    data: Value,
}

pub(crate) fn spawn_thread(work: impl FnOnce() + Send + 'static) -> Result<()> {
    let spawned = std::thread::Builder::new().name("metainfer-task".into()).stack_size(STACK_BYTES).spawn(work);
    spawned.map(drop).map_err(|cause| Error::new(error::RESOURCES, format_args!("cannot start a thread: {cause}")))
}

pub(crate) struct Job {
    pub handles: Vec<Handle>,
    channel: Arc<Channel>,
    last_download_report: Cell<Option<Instant>>,
}

impl Job {
    pub fn new(handles: &[Handle], channel: Arc<Channel>) -> Self {
        Self { handles: handles.into(), channel, last_download_report: Cell::default() }
    }

    pub fn run(self, operation: &Operation, arguments: Value) -> Result<Outcome> {
        catch_unwind(AssertUnwindSafe(|| operation.handler.run(&self, arguments)))
            .unwrap_or_else(|panic| Err(Error::from_panic(&*panic)))
    }

    /// Calls `function`, which lets the compiler infer the parameter type of a closure in `operations!`.
    pub fn apply<T>(&self, function: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        function(self)
    }

    pub fn find_resource<R: Resource>(&self) -> Result<Option<Arc<R>>> {
        self.handles.iter().find_map(Handle::get).transpose()
    }

    pub fn get_resource<R: Resource>(&self) -> Result<Arc<R>> {
        self.find_resource()?.ok_or_else(|| Error::invalid(format_args!("this operation needs its {}", R::name())))
    }

    pub fn stop_flag(&self) -> &StopFlag {
        &self.channel.stop
    }

    /// Leaves `events` for the binding to poll. They keep the job's handles alive, and are dropped before them.
    pub fn defer<T>(&self, events: impl Stream<Item = Event> + Send + 'static) -> Result<Polled<T>> {
        let handles = self.handles.clone();
        let events = events.inspect(move |_| {
            let _keep_alive = &handles;
        });
        Ok(Polled(events.boxed(), PhantomData))
    }

    pub fn report_progress(&self, event: &str, text: impl Display, data: impl Serialize) {
        let progress = Progress { event: event.into(), text: text.to_string(), data: json!(data) };
        self.channel.send(Event::Item(json!(progress)));
    }

    /// Reports a loop's progress, which serializes to its own `event` and `data`.
    pub fn report_loop_progress(&self, progress: &(impl Serialize + Display)) {
        let fields = serde_json::to_value(progress).unwrap_or_default();
        self.report_progress(fields["event"].as_str().unwrap_or_default(), progress, &fields["data"]);
    }

    /// For the progress callback of work that checks no stop flag.
    pub fn unwind_if_cancelled(&self) {
        if self.stop_flag().is_stopped() {
            resume_unwind(Box::new("cancelled"));
        }
    }

    /// Rate-limits download progress, and unwinds if the job is cancelled. A cancelled download can be resumed.
    pub fn should_report(&self, progress: &ModelProgress) -> bool {
        self.unwind_if_cancelled();
        let ModelProgress::Download { done, total, .. } = progress else { return true };
        let is_due = done == total
            || self.last_download_report.get().is_none_or(|time| time.elapsed() >= DOWNLOAD_REPORT_INTERVAL);
        if is_due {
            self.last_download_report.set(Some(Instant::now()));
        }
        is_due
    }

    pub fn report_model_progress(&self, progress: ModelProgress) {
        match &progress {
            _ if !self.should_report(&progress) => {}
            ModelProgress::Download { file, done, total } => self.report_progress(
                "download",
                format_args!("downloading {file}: {done} of {total} bytes"),
                json!({"file": file, "done": done, "total": total}),
            ),
            ModelProgress::Weights { done, total } => self.report_progress(
                "weights",
                format_args!("loading weights: {done} of {total} layers"),
                json!({"done": done, "total": total}),
            ),
        }
    }

    /// Returns the model's directory, after downloading it if necessary.
    pub fn locate_model(&self, model: &str, hub: &HubOptions) -> Result<PathBuf> {
        Ok(metainfer_download::resolve_model_directory(model, hub, &mut |progress| {
            self.report_model_progress(progress)
        })?)
    }

    /// Sends `call` to the binding and waits for the callback's result. Returns `None` if `stop` is set first.
    pub fn call_role(&self, call: Value, stop: &StopFlag) -> Option<Result<Value, String>> {
        let reply = self.channel.send_role_call(call, stop);
        loop {
            match reply.recv_timeout(POLL_INTERVAL) {
                _ if stop.is_stopped() => return None,
                Err(RecvTimeoutError::Timeout) => {}
                reply => return reply.ok(),
            }
        }
    }
}
