//! How Rust threads wake an asyncio loop without the GIL: through a socket that the loop watches.

use std::io::{Read, Write};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Wake, Waker};

use pyo3::prelude::*;

/// One for each event loop, however many tasks wait in it.
#[pyclass(frozen, module = "metainfer._native")]
pub(crate) struct Notifier(Arc<Shared>);

struct Shared {
    reader: UnixStream,
    writer: UnixStream,
    /// The socket holds one byte exactly while this is not empty, so neither end ever blocks.
    ready_ids: Mutex<Vec<u64>>,
}

struct TaskWaker(Arc<Shared>, u64);

#[pymethods]
impl Notifier {
    #[new]
    fn new() -> PyResult<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        Ok(Self(Arc::new(Shared { reader, writer, ready_ids: Mutex::default() })))
    }

    /// Readable while there are ready task ids.
    fn fileno(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// The ids of the tasks that were woken since the last call.
    fn take_ready_ids(&self) -> Vec<u64> {
        let mut ready_ids = self.0.lock();
        let _ = (&self.0.reader).read(&mut [0]);
        mem::take(&mut ready_ids)
    }
}

impl Notifier {
    pub(crate) fn waker(&self, task_id: u64) -> Waker {
        Arc::new(TaskWaker(self.0.clone(), task_id)).into()
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Vec<u64>> {
        self.ready_ids.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for TaskWaker {
    fn wake(self: Arc<Self>) {
        let mut ready_ids = self.0.lock();
        if ready_ids.is_empty() {
            let _ = (&self.0.writer).write_all(&[0]);
        }
        ready_ids.push(self.1);
    }
}
