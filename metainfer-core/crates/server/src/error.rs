//! Why a server could not start.

use std::io;
use std::net::SocketAddr;

#[cfg(feature = "engine")]
use metainfer_engine::LoadError;

/// Why a server could not start. Once it runs, a failure ends only the request that met it.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ServerError {
    /// An option has a value that cannot work.
    #[error("{option} {why}")]
    #[non_exhaustive]
    Invalid {
        /// A description of the option.
        option: &'static str,
        /// What is wrong with it.
        why: String,
    },
    /// The address is open to other machines, and there is no key.
    #[error(
        "{address} can be reached from other machines, so it needs a key: \
         give --api-key or METAINFER_API_KEY, or --allow-keyless to go without"
    )]
    #[non_exhaustive]
    KeyRequired {
        /// The requested address.
        address: SocketAddr,
    },
    /// Another program has the port.
    #[error("port {port} on {host} is already in use: stop what listens there, or choose another port")]
    #[non_exhaustive]
    PortBusy {
        /// The requested host.
        host: String,
        /// The requested port.
        port: u16,
    },
    /// The system rejected the address for another reason.
    #[error("cannot listen on host `{host}`, port {port}: {cause}")]
    #[non_exhaustive]
    Listen {
        /// The requested host.
        host: String,
        /// The requested port.
        port: u16,
        /// The I/O error.
        cause: io::Error,
    },
    /// A model's child process or upstream did not start.
    #[error("the model `{model}` did not start: {why}")]
    #[non_exhaustive]
    Start {
        /// Its name in the config.
        model: String,
        /// The cause, with the end of a child's log.
        why: String,
    },
    /// The built-in engine did not load a model.
    #[cfg(feature = "engine")]
    #[error(transparent)]
    Load(#[from] LoadError),
}
