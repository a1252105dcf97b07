//! The nomad keeps exactly one rented GPU serving behind an endpoint file, and migrates when that GPU is unavailable.
//!
//! [`Nomad`] does so through a [`Provider`](super::provider::Provider) and SSH. Its logic is the pure function
//! [`State::step`], which a host program can also drive directly.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_cloud as cloud}; }
//! use metainfer_core::StopFlag;
//! use metainfer_core::cloud::nomad::{Config, Nomad};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let nomad = Nomad::from_env(Config::from_file("nomad.toml")?);
//! nomad.run(&StopFlag::default(), |progress| eprintln!("{progress}"))?;
//! # Ok(())
//! # }
//! ```

mod commands;
mod config;
mod deadline;
mod decide;
mod driver;
mod error;
mod executor;
mod models;
mod protocol;
mod report;
mod state;
mod store;
mod transition;
mod validation;
mod wake;

pub use commands::Nomad;
pub use config::Config;
pub use error::NomadError;
pub use protocol::{Action, Event, Fault, Place, Rules, UnexpectedEvent};
pub use report::{Progress, Report};
pub use state::{State, Status};
