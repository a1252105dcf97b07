//! Handles to long-lived resources, such as an engine or a server.

use std::any::{Any, TypeId};
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;

use super::job;
use crate::{Error, Result, error};

/// An object that one operation creates and later ones use.
pub(crate) trait Resource: Any + Send + Sync {
    /// Its name in error messages.
    fn name() -> &'static str
    where
        Self: Sized;

    /// Stops its work, and blocks until it has stopped.
    fn close(&self) {}

    /// Whether it has ended without being closed.
    fn has_ended(&self) -> bool {
        false
    }
}

/// A value that only the process that created it may use. A forked child inherits the memory but not the threads, so a
/// lock may stay locked and a join may never return. The child therefore does not even drop the value.
pub(crate) struct ProcessLocal<T> {
    process: u32,
    value: Option<T>,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Some(value) }
    }

    pub fn get(&self, name: &str) -> Result<&T> {
        self.value.as_ref().filter(|_| self.process == std::process::id()).ok_or_else(|| {
            let message = format!(
                "this {name} belongs to process {} and cannot be used after a fork; create a new one in the child",
                self.process
            );
            Error::new(error::FORKED, message)
        })
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.take());
        }
    }
}

/// A reference to a resource, such as an engine. Clones share it. Dropping the last one never blocks.
#[derive(Clone)]
pub struct Handle {
    name: &'static str,
    kind: TypeId,
    slot: Arc<ProcessLocal<Slot>>,
}

struct Slot {
    closed: StopFlag,
    /// Locked while it closes, so that a concurrent close waits too.
    resource: Mutex<Option<Arc<dyn Resource>>>,
}

impl Handle {
    pub(crate) fn new<R: Resource>(resource: R) -> Self {
        let slot = Slot { closed: StopFlag::default(), resource: Mutex::new(Some(Arc::new(resource))) };
        Self { name: R::name(), kind: TypeId::of::<R>(), slot: Arc::new(ProcessLocal::new(slot)) }
    }

    /// `None` if it is a handle to another type of resource.
    pub(crate) fn get<R: Resource>(&self) -> Option<Result<Arc<R>>> {
        (self.kind == TypeId::of::<R>()).then(|| {
            let slot = self.slot.get(self.name)?;
            let resource = (!slot.closed.is_stopped()).then(|| slot.resource.lock().ok()?.clone()).flatten();
            let resource = resource.and_then(|resource| (resource as Arc<dyn Any + Send + Sync>).downcast().ok());
            resource.ok_or_else(|| Error::new(error::CLOSED, format_args!("the {} has been closed", self.name)))
        })
    }

    pub(crate) fn is_closed(&self) -> bool {
        let has_ended = |slot: &Slot| {
            slot.resource.try_lock().is_ok_and(|guard| guard.as_ref().is_none_or(|resource| resource.has_ended()))
        };
        !self.slot.get(self.name).is_ok_and(|slot| !slot.closed.is_stopped() && !has_ended(slot))
    }

    pub(crate) fn mark_closed(&self) {
        if let Ok(slot) = self.slot.get(self.name) {
            slot.closed.stop();
        }
    }

    /// Blocks until it is closed. In a forked child there is nothing to close.
    pub(crate) fn close(&self) {
        if let Ok(slot) = self.slot.get(self.name) {
            let mut guard = lock_ignoring_poison(&slot.resource);
            guard.take().inspect(|resource| resource.close());
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        // Freeing a model is slow, and the caller may be an event loop's garbage collector.
        if let Some(resource) = self.resource.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = job::spawn_thread(move || drop(resource));
        }
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Handle").field(&self.name).finish()
    }
}
