//! The endpoint file, which holds the current GPU server's address for a front end, and its refresh.
//!
//! ```no_run
//! # mod metainfer_core { pub(crate) use metainfer_server as server; }
//! use metainfer_core::server::endpoint::{self, Endpoint, RefreshOptions};
//!
//! # async fn point() -> Result<(), Box<dyn std::error::Error>> {
//! let mut options = RefreshOptions::default();
//! options.confirm = endpoint::PHRASE.to_owned();
//! println!("{}", endpoint::refresh(&"192.0.2.7:6006".parse()?, &options).await?);
//!
//! let health = Endpoint::read(&options.file)?.client()?.health().await?;
//! # Ok(())
//! # }
//! ```

pub(crate) mod file;
mod receipt;
mod refresh;

use std::path::PathBuf;

pub use self::file::Endpoint;
pub use self::receipt::Receipt;
pub use self::refresh::{PHRASE, RefreshOptions, refresh};
pub use crate::remote::address::{Address, AddressError};

/// Why an endpoint file was not read or not refreshed. The file is as it was.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EndpointError {
    /// The address is invalid.
    #[error(transparent)]
    Address(#[from] AddressError),
    /// [`RefreshOptions::confirm`] is neither empty nor [`PHRASE`].
    #[error("`confirm` must be {PHRASE} to write the file, or empty for a dry run")]
    Confirmation,
    /// The key cannot be sent, or the server rejects it.
    #[error("{0}")]
    Key(String),
    /// The server sent no complete response.
    #[error("{0}")]
    Unreachable(String),
    /// The server responds, but has no model ready.
    #[error("{0}")]
    NotReady(String),
    /// The file cannot be read, understood or written.
    #[error("the endpoint file {} {why}", path.display())]
    #[non_exhaustive]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        why: String,
    },
}
