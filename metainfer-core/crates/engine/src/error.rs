//! Errors of loading, request validation, generation and measurement, and the conversion of panics to messages.

use std::any::Any;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};

use metainfer_compute::ComputeError;
use metainfer_model::{ModelError, RecipeError};

use crate::{Device, MemoryPlan};

/// An error from loading a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The model could not be found, fetched or read.
    #[error(transparent)]
    Model(#[from] ModelError),
    /// No recipe covers the model.
    #[error(transparent)]
    Recipe(#[from] RecipeError),
    /// No recipe covers the model, even after a pull, but one could be learned.
    #[error("{cause}. To learn it, run: {command}")]
    NotCovered {
        /// The error from matching the available recipes.
        cause: RecipeError,
        /// The command line that learns it.
        command: String,
    },
    /// An option is out of range, or conflicts with another.
    #[error("invalid `{option}`: {why}")]
    InvalidOption {
        /// The field of [`EngineOptions`](crate::EngineOptions).
        option: &'static str,
        /// The reason.
        why: String,
    },
    /// This build cannot compute on the selected device.
    #[error("device `{0}` is not supported by this build; use `cpu` or `auto`, or build with `--features {0}`")]
    UnsupportedDevice(Device),
    /// The selected device is missing or unusable.
    #[error("cannot use device `{device}`: {why}")]
    #[non_exhaustive]
    Device {
        /// The device.
        device: Device,
        /// The cause, and a suggested fix.
        why: String,
    },
    /// The device has too little memory. Holds the plan with the fewest missing bytes.
    #[error("the model does not fit: {0}")]
    DoesNotFit(Box<MemoryPlan>),
    /// The weights do not match the config or the selected precision.
    #[error("{0}")]
    Weights(String),
    /// A memory allocation or a thread spawn failed.
    #[error("{0}")]
    Resources(String),
}

impl LoadError {
    pub(crate) fn invalid(option: &'static str, reason: impl ToString) -> Self {
        Self::InvalidOption { option, why: reason.to_string() }
    }

    pub(crate) fn from_compute(error: ComputeError, device: Device) -> Self {
        match error {
            ComputeError::Device(reason) => Self::Device { device, why: reason },
            ComputeError::UnsupportedKernels { .. } => Self::invalid("kernels", error),
            ComputeError::Resources { .. } => Self::Resources(error.to_string()),
            _ => Self::Weights(error.to_string()),
        }
    }
}

/// A rejected request. Nothing has been computed for it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The prompt and `max_tokens` together exceed the context length.
    #[error(
        "the context holds {limit} tokens, but the prompt has {}{prompt}{}",
        if *exact { "" } else { "at least " },
        format_completion_clause(*prompt, *requested, *limit)
    )]
    #[non_exhaustive]
    ContextLength {
        /// Tokens in the prompt.
        prompt: usize,
        /// The request's `max_tokens`, or 0 if it set none.
        requested: usize,
        /// The engine's `max_seq`.
        limit: usize,
        /// False if the prompt was so long that counting stopped early.
        exact: bool,
    },
    /// Too many requests are waiting. The same request may succeed later.
    #[error("the queue is full; try again when some requests have finished")]
    QueueFull,
    /// A field is out of range or does not apply to this model.
    #[error("invalid `{field}`: {why}")]
    #[non_exhaustive]
    Invalid {
        /// The field's name.
        field: &'static str,
        /// The reason.
        why: String,
    },
    /// The engine has been closed.
    #[error("the engine has been closed")]
    Stopped,
}

fn format_completion_clause(prompt_length: usize, requested: usize, limit: usize) -> String {
    match requested {
        0 if prompt_length == limit => ", which leaves no room for a completion".into(),
        0 => String::new(),
        _ => format!(" and the completion may take {requested} more"),
    }
}

impl RequestError {
    pub(crate) fn invalid(field: &'static str, reason: impl ToString) -> Self {
        Self::Invalid { field, why: reason.to_string() }
    }
}

/// An error that ends a generation. Other requests are not affected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum GenerationError {
    /// The logits contain NaN or infinity.
    #[error("the model computed NaN or infinity; its weights may be damaged, or may need precision f32")]
    NotFinite,
    /// The step that the request was part of failed.
    #[error("the model failed to run: {0}")]
    Step(String),
    /// Structured output exceeded the per-token work limit, or the grammar allows no next token.
    #[error("structured output failed during generation; simplify the schema: {0}")]
    Schema(String),
    /// The engine was closed before the completion finished.
    #[error("the engine was closed before the completion finished")]
    Stopped,
    /// The full completion was requested after its last chunk had been read.
    #[error("the generation's last chunk has already been read")]
    AlreadyRead,
}

/// An error from a benchmark or a perplexity run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum MeasureError {
    /// A request was rejected.
    #[error(transparent)]
    Request(#[from] RequestError),
    /// A generation failed.
    #[error(transparent)]
    Generation(#[from] GenerationError),
}

/// Returns the reason for rejecting `value` if it is outside `range`.
pub(crate) fn check_range<T: PartialOrd + Display>(value: T, range: RangeInclusive<T>) -> Result<(), String> {
    if range.contains(&value) {
        Ok(())
    } else {
        Err(format!("it must be from {} to {}, not {value}", range.start(), range.end()))
    }
}

/// Converts an error or a panic of `operation` to its message.
pub(crate) fn catch_failure<T>(operation: impl FnOnce() -> Result<T, ComputeError>) -> Result<T, String> {
    let result = catch_unwind(AssertUnwindSafe(operation)).map_err(|panic| format_panic(&*panic))?;
    result.map_err(|error| error.to_string())
}

#[doc(hidden)]
pub fn format_panic(panic: &(dyn Any + Send)) -> String {
    let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
    format!("internal error: {}", text.unwrap_or("a panic without a message"))
}
