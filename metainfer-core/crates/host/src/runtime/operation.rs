//! An operation: a name, an execution mode, and a function from typed arguments to a typed result.

use std::marker::PhantomData;

use futures_util::stream::BoxStream;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::handle::Resource;
use crate::arguments::parse_value;
use crate::{Error, Event, Handle, Job, Result, error};

pub(crate) struct Operation {
    pub name: &'static str,
    pub mode: ExecutionMode,
    pub handler: &'static dyn Handler,
}

/// Lists operations, each in one of two forms:
///
/// - `"name": ExecutionMode => function`, where `function` takes the job and a struct of arguments.
/// - `"name"(argument: Type, ...): ExecutionMode => function`, where `function` takes the job and may capture arguments.
macro_rules! operations {
    ($($name:literal $(($($arguments:tt)*))?: $mode:ident => $function:expr,)+) => {
        pub(crate) const OPERATIONS: &[$crate::Operation] = &[$($crate::Operation {
            name: $name,
            mode: $crate::ExecutionMode::$mode,
            handler: &(operations!(@handler $(($($arguments)*))? => $function) as fn(&$crate::Job, _) -> $crate::Result<_>),
        }),+];
    };
    (@handler => $function:expr) => { $function };
    (@handler ($($argument:ident: $type:ty),*) => $function:expr) => {{
        #[derive(serde::Deserialize, schemars::JsonSchema)]
        struct Arguments { $($argument: $type),* }
        |job: &$crate::Job, Arguments { $($argument),* }| job.apply($function)
    }};
}
pub(crate) use operations;

/// Where an operation runs, and what cancelling it does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ExecutionMode {
    /// Never blocks, so [`call`](crate::call) may run it on the caller's thread.
    NonBlocking,
    /// Needs no cleanup. A cancelled task ends at once, and its thread finishes in the background.
    Detachable,
    /// Like `Detachable`, but on the reusable model loading thread.
    Loading,
    /// Has child processes or writes files. A cancelled task ends after cleaning up.
    Graceful,
    /// Takes effect when it is started, and cannot be cancelled.
    Closing,
}

/// An operation's function with its types erased.
pub(crate) trait Handler: Sync {
    fn run(&self, job: &Job, arguments: Value) -> Result<Outcome>;

    #[cfg(test)]
    fn get_schemas(&self, schemas: &mut crate::schema::Schemas) -> (Value, Value);
}

impl<A: DeserializeOwned + JsonSchema, O: Output> Handler for fn(&Job, A) -> Result<O> {
    fn run(&self, job: &Job, arguments: Value) -> Result<Outcome> {
        self(job, parse_value(arguments).map_err(Error::invalid)?)?.into_outcome()
    }

    #[cfg(test)]
    fn get_schemas(&self, schemas: &mut crate::schema::Schemas) -> (Value, Value) {
        (schemas.add_input::<A>(), schemas.add_output::<O::Value>())
    }
}

pub(crate) enum Outcome {
    Done(Value, Option<Handle>),
    /// The remaining events need no thread. If the stream ends without a final event, the result is null.
    Polled(BoxStream<'static, Event>),
}

/// What an operation's function may return.
pub(crate) trait Output {
    /// The type of the result, or of the items of a stream.
    type Value: JsonSchema;

    fn into_outcome(self) -> Result<Outcome>;
}

/// A new resource, and the description that the binding gets with its handle.
pub(crate) struct Created<T, R>(pub T, pub R);

/// Events with values of type `T`, which the binding polls. See [`Job::defer`].
pub(crate) struct Polled<T>(pub BoxStream<'static, Event>, pub PhantomData<T>);

/// A JSON object whose keys are the same in every language, such as an OpenAI response.
#[derive(Serialize, JsonSchema)]
pub(crate) struct Document(#[schemars(with = "Map<String, Value>")] pub Value);

fn serialize(result: impl Serialize) -> Result<Value> {
    serde_json::to_value(result).map_err(|error| Error::new(error::IO, error))
}

impl<T: Serialize + JsonSchema> Output for T {
    type Value = T;

    fn into_outcome(self) -> Result<Outcome> {
        Ok(Outcome::Done(serialize(self)?, None))
    }
}

impl<T: Serialize + JsonSchema, R: Resource> Output for Created<T, R> {
    type Value = T;

    fn into_outcome(self) -> Result<Outcome> {
        Ok(Outcome::Done(serialize(self.0)?, Some(Handle::new(self.1))))
    }
}

impl<T: JsonSchema> Output for Polled<T> {
    type Value = T;

    fn into_outcome(self) -> Result<Outcome> {
        Ok(Outcome::Polled(self.0))
    }
}
