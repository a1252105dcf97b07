//! The task model: operations run as jobs on handles, and a binding polls each as a task.

pub(crate) mod handle;
pub(crate) mod job;
pub(crate) mod operation;
pub(crate) mod task;
