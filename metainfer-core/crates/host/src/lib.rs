//! The interface that the bindings are built on: named operations with JSON arguments and results.
//!
//! All defaults and validation are on this side, so a binding only converts values. To add an operation, write a
//! function from an argument struct to a result struct, and list it in its module's `operations!`. The Python and
//! TypeScript declarations are generated from those structs: see `codegen`. Options that are also flags are defined in
//! `metainfer_cli::options`.

#![deny(unsafe_code)]

mod arguments;
#[cfg(test)]
mod codegen;
mod engine;
mod error;
mod gates;
mod gateway;
mod generation;
mod gpu;
mod knowledge;
mod learn;
mod loader;
mod loops;
mod machine;
mod nomad;
mod options;
mod race;
mod remote;
mod runtime;
#[cfg(test)]
mod schema;
mod server;
mod steps;
mod tune;
mod tunnel;

use std::ffi::OsString;

use metainfer_cli::options::values;
use serde_json::Value;

pub use self::error::Error;
pub use self::runtime::handle::Handle;
use self::runtime::job::Job;
use self::runtime::operation::{ExecutionMode, Operation, Outcome, operations};
pub use self::runtime::task::{Event, Task};

type Result<T, E = Error> = std::result::Result<T, E>;

operations! {
    "close"(): Closing => close_handles,
    "is_closed"(): NonBlocking => |job| Ok(job.handles.iter().any(Handle::is_closed)),
    "test.panic"(): NonBlocking => |_| -> Result<()> { panic!("a test asked for this panic") },
}

fn close_handles(job: &Job) -> Result<()> {
    job.handles.iter().for_each(Handle::close);
    Ok(())
}

fn list_operations() -> impl Iterator<Item = &'static Operation> {
    let modules = [
        OPERATIONS,
        engine::OPERATIONS,
        generation::OPERATIONS,
        server::OPERATIONS,
        gateway::OPERATIONS,
        remote::OPERATIONS,
        gpu::OPERATIONS,
        knowledge::OPERATIONS,
        race::OPERATIONS,
        gates::OPERATIONS,
        learn::OPERATIONS,
        tune::OPERATIONS,
        steps::OPERATIONS,
        machine::OPERATIONS,
        tunnel::OPERATIONS,
        nomad::OPERATIONS,
    ];
    modules.into_iter().flatten()
}

fn find_operation(name: &str) -> Result<&'static Operation> {
    let operation = list_operations().find(|operation| operation.name == name);
    operation.ok_or_else(|| Error::new(error::UNKNOWN_OPERATION, format_args!("unknown operation `{name}`")))
}

/// Parses a binding's arguments. Numbers in the tool calls of a conversation keep all their digits.
pub fn parse_arguments(json: &str) -> serde_json::Result<Value> {
    const PATHS: [metainfer_util::exact_number::KeyPath; 3] = [
        &["messages", "tool_calls", "function", "arguments"],
        &["body", "messages", "tool_calls", "function", "arguments"],
        &["body", "messages", "content", "input"],
    ];
    serde_json::from_str(&metainfer_util::exact_number::mark(json, &PATHS))
}

/// Runs a non-blocking operation on this thread.
pub fn call(name: &str, handles: &[Handle], arguments: Value) -> Result<Value> {
    let operation = find_operation(name)?;
    if operation.mode == ExecutionMode::NonBlocking
        && let Outcome::Done(value, None) = Job::new(handles, Default::default()).run(operation, arguments)?
    {
        return Ok(value);
    }
    Err(Error::new(error::UNKNOWN_OPERATION, format_args!("`{name}` may block, so it must be run with `start`")))
}

/// Starts any operation on another thread, and returns immediately.
pub fn start(name: &str, handles: &[Handle], arguments: Value) -> Task {
    let (task, channel) = Task::new();
    let started = find_operation(name).and_then(|operation| {
        match operation.mode {
            ExecutionMode::Closing => handles.iter().for_each(Handle::mark_closed),
            ExecutionMode::Graceful => channel.wait_when_cancelled(),
            ExecutionMode::NonBlocking | ExecutionMode::Detachable | ExecutionMode::Loading => {}
        }
        let (job, channel) = (Job::new(handles, channel.clone()), channel.clone());
        let work = move || job.run(operation, arguments);
        if operation.mode == ExecutionMode::Loading {
            loader::start_load(Box::new(work), channel)
        } else {
            runtime::job::spawn_thread(move || channel.finish(work()))
        }
    });
    if let Err(error) = started {
        channel.finish(Err(error));
    }
    task
}

/// Runs the `metainfer` command, which prints and installs signal handlers. `self_command` starts another instance.
pub fn command(arguments: Vec<OsString>, self_command: Vec<OsString>) -> u8 {
    // The panic hook has printed the message. 101 is the exit status of a Rust program that panics.
    std::panic::catch_unwind(|| metainfer_cli::main(arguments, self_command)).unwrap_or(101)
}
