//! The crate's error type.

pub(crate) type Result<T, E = ComputeError> = std::result::Result<T, E>;

/// An error from building or running a decoder.
#[derive(Debug, thiserror::Error)]
pub enum ComputeError {
    /// The architecture names a tensor that the checkpoint lacks.
    #[error("the checkpoint has no floating-point tensor `{0}`")]
    MissingTensor(String),
    /// A tensor's shape does not match the architecture.
    #[error("tensor `{tensor}` has shape {actual:?}, but the config requires {expected}")]
    Shape {
        /// The tensor's name.
        tensor: String,
        /// The shape in the checkpoint.
        actual: Vec<usize>,
        /// The expected shape.
        expected: String,
    },
    /// A tensor contains NaN, infinity or a value outside the format's range.
    #[error("tensor `{0}` contains NaN, infinity or a value too large for this precision")]
    NotFinite(String),
    /// The architecture is inconsistent, or a setting is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The CPU does not support the requested instruction set.
    #[error("this CPU cannot run the `{requested}` kernels; supported kernels: {available}")]
    UnsupportedKernels {
        /// The requested instruction set.
        requested: &'static str,
        /// The supported instruction sets.
        available: String,
    },
    /// A GPU cannot be used. The message gives the cause and a hint.
    #[error("{0}")]
    Device(String),
    /// Allocating memory or spawning a thread failed.
    #[error("cannot allocate {resource}: {cause}")]
    Resources {
        /// The requested resource.
        resource: String,
        /// The operating system's error.
        cause: std::io::Error,
    },
}

/// Fails with [`ComputeError::Invalid`] unless `condition` holds.
pub(crate) fn require(condition: bool, create_message: impl FnOnce() -> String) -> Result<()> {
    if condition { Ok(()) } else { Err(ComputeError::Invalid(create_message())) }
}
