//! The thread that loads models, which is reused between loads.
//!
//! glibc assigns each thread one of many arenas, and freed memory is reused only within its arena. With a new thread
//! for each load, every load would leave a tokenizer's worth of free memory in another arena.

use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};

use super::runtime::handle::ProcessLocal;
use super::runtime::job;
use super::runtime::task::Channel;
use super::{Outcome, Result};

type Work = Box<dyn FnOnce() -> Result<Outcome> + Send>;

struct Load {
    work: Work,
    channel: Arc<Channel>,
    /// The queue of the thread that runs this load. The thread exits when its last sender is dropped.
    queue: Sender<Load>,
}

/// Only ever locked with `try_lock`, since a forked child may inherit it locked.
static IDLE_QUEUE: Mutex<Option<ProcessLocal<Sender<Load>>>> = Mutex::new(None);

/// Runs `work` on the idle thread, or on a new one if that is busy, so that no load waits for another.
pub(super) fn start_load(work: Work, channel: Arc<Channel>) -> Result<()> {
    let idle = IDLE_QUEUE.try_lock().ok().and_then(|mut idle| idle.take());
    let queue = idle.and_then(|idle| idle.get("thread").ok().cloned()).map_or_else(spawn_loader, Ok)?;
    // This cannot fail: the thread runs for as long as a sender exists.
    let _ = queue.send(Load { work, channel, queue: queue.clone() });
    Ok(())
}

fn spawn_loader() -> Result<Sender<Load>> {
    let (queue, loads) = mpsc::channel();
    job::spawn_thread(move || {
        for Load { work, channel, queue } in loads {
            let outcome = work();
            // Before the result is sent, so that the caller's next load finds this thread idle.
            if let Ok(mut idle) = IDLE_QUEUE.try_lock() {
                idle.get_or_insert_with(|| ProcessLocal::new(queue));
            }
            channel.finish(outcome);
        }
    })?;
    Ok(queue)
}
