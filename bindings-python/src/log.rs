//! Keeps what the core reports through `tracing` until Python takes it for `logging`.

use std::io::{self, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Mutex, OnceLock};

use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// Further records are dropped until Python has taken some.
const MAX_QUEUED_RECORDS: usize = 1000;

/// Locked only with the GIL held, so a fork never inherits it locked.
static RECORDS: OnceLock<Mutex<Receiver<Record>>> = OnceLock::new();

/// `logging`'s number for the level, and the message.
type Record = (u8, String);

struct Queue(SyncSender<Record>);

struct RecordWriter<'a>(&'a Queue, u8);

pub(crate) fn install_subscriber() {
    RECORDS.get_or_init(|| {
        let (sender, receiver) = sync_channel(MAX_QUEUED_RECORDS);
        let builder = tracing_subscriber::fmt().without_time().with_level(false).with_target(false).with_ansi(false);
        // This fails only if the command has run in this process, which then keeps writing to stderr.
        let _ = builder.with_max_level(Level::WARN).with_writer(Queue(sender)).try_init();
        Mutex::new(receiver)
    });
}

/// The warnings and errors since the last call.
#[pyfunction]
pub(crate) fn take_log_records() -> Vec<Record> {
    RECORDS.get().and_then(|records| Some(records.lock().ok()?.try_iter().collect())).unwrap_or_default()
}

impl<'a> MakeWriter<'a> for Queue {
    type Writer = RecordWriter<'a>;

    fn make_writer(&'a self) -> RecordWriter<'a> {
        RecordWriter(self, 30)
    }

    fn make_writer_for(&'a self, metadata: &Metadata<'_>) -> RecordWriter<'a> {
        RecordWriter(self, if *metadata.level() == Level::ERROR { 40 } else { 30 })
    }
}

impl Write for RecordWriter<'_> {
    /// Receives a whole record in one call.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = self.0.0.try_send((self.1, String::from_utf8_lossy(bytes).trim().into()));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
