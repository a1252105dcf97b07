//! `metainfer._native`: the core's task interface, with JSON text for values. It knows no operation by name, and no Rust
//! thread ever calls Python, so that nothing here can wait for the GIL or outlive the interpreter.

mod log;
mod notifier;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::task::{Context, Poll};
    use std::time::Duration;

    use metainfer_core::host;
    use pyo3::exceptions::PyValueError;
    use pyo3::prelude::*;
    use serde_json::{Value, json};

    #[pymodule_export]
    use crate::log::take_log_records;
    #[pymodule_export]
    use crate::notifier::Notifier;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// Its kind (`item`, `role_call`, `done`, `failed` or `ended`), its JSON, and the resource that it created.
    type Event = (&'static str, String, Option<Handle>);

    /// A handle to an object in the core, such as an engine.
    #[pyclass(frozen, module = "metainfer._native")]
    struct Handle(host::Handle);

    /// An operation running on other threads. Dropping it cancels the operation.
    #[pyclass(frozen, module = "metainfer._native")]
    struct Task(host::Task);

    #[pymethods]
    impl Task {
        /// The next event, or None if none comes in time.
        fn wait(&self, python: Python<'_>, seconds: f64) -> Option<Event> {
            python.detach(|| convert_poll(self.0.next_with_timeout(Duration::from_secs_f64(seconds))))
        }

        /// The next event. If there is none yet, the notifier later reports `task_id`.
        fn poll(&self, notifier: &Notifier, task_id: u64) -> Option<Event> {
            convert_poll(self.0.poll_next(&mut Context::from_waker(&notifier.waker(task_id))))
        }

        fn reply(&self, result: &str) -> PyResult<()> {
            self.0.reply(Ok(parse_json(result)?));
            Ok(())
        }

        /// Replies that the role callback failed.
        fn reject(&self, reason: String) {
            self.0.reply(Err(reason));
        }

        /// Whether the loop still waits for the oldest pending role call.
        fn is_reply_awaited(&self) -> bool {
            self.0.is_reply_awaited()
        }

        fn cancel(&self) {
            self.0.cancel();
        }
    }

    /// Runs a non-blocking operation.
    #[pyfunction]
    fn call(python: Python<'_>, operation: &str, handles: Vec<PyRef<'_, Handle>>, arguments: &str) -> PyResult<Event> {
        let handles = prepare_call(&handles);
        python.detach(|| {
            Ok(match host::call(operation, &handles, parse_json(arguments)?) {
                Ok(value) => convert_event(host::Event::Done(value, None)),
                Err(error) => convert_event(host::Event::Failed(error)),
            })
        })
    }

    /// Starts any operation on another thread.
    #[pyfunction]
    fn start(operation: &str, handles: Vec<PyRef<'_, Handle>>, arguments: &str) -> PyResult<Task> {
        Ok(Task(host::start(operation, &prepare_call(&handles), parse_json(arguments)?)))
    }

    /// Rejects JSON that Python can write and Rust cannot read: a lone surrogate, an out-of-range number, deep nesting.
    #[pyfunction]
    fn check_json(text: &str) -> PyResult<()> {
        parse_json(text).map(drop)
    }

    /// Runs the `metainfer` command, and returns its exit status. `self_command` starts another instance.
    #[pyfunction]
    fn command(python: Python<'_>, arguments: Vec<OsString>, self_command: Vec<OsString>) -> u8 {
        python.detach(|| host::command(arguments, self_command))
    }

    fn prepare_call(handles: &[PyRef<'_, Handle>]) -> Vec<host::Handle> {
        // Not at import, as the command logs by itself.
        crate::log::install_subscriber();
        handles.iter().map(|handle| handle.0.clone()).collect()
    }

    fn parse_json(text: &str) -> PyResult<Value> {
        host::parse_arguments(text).map_err(|error| PyValueError::new_err(error.to_string()))
    }

    fn convert_poll(poll: Poll<Option<host::Event>>) -> Option<Event> {
        match poll {
            Poll::Pending => None,
            Poll::Ready(None) => Some(("ended", "null".into(), None)),
            Poll::Ready(Some(event)) => Some(convert_event(event)),
        }
    }

    fn convert_event(event: host::Event) -> Event {
        match event {
            host::Event::Item(value) => ("item", value.to_string(), None),
            host::Event::RoleCall(value) => ("role_call", value.to_string(), None),
            host::Event::Done(value, handle) => ("done", value.to_string(), handle.map(Handle)),
            host::Event::Failed(error) => ("failed", json!(error).to_string(), None),
        }
    }
}
