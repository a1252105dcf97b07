//! One HTTP endpoint, with OpenAI's and Anthropic's APIs, in front of models that may change.
//!
//! A [`Gateway`] serves the models of a [`Config`], each on the built-in engine, in a child process or on another
//! machine. With the `engine` feature, `Server` serves one engine that the caller has loaded.
//!
//! ```no_run
//! # mod metainfer_core { pub(crate) use metainfer_server as server; }
//! use metainfer_core::server::{Config, Gateway};
//!
//! # async fn serve() -> Result<(), Box<dyn std::error::Error>> {
//! let gateway = Gateway::bind(&Config::from_file_and_env("metainfer.toml")?)?;
//! let handle = gateway.handle();
//! tokio::spawn(gateway.run(std::future::pending()));
//! println!("{}", handle.switch("coder").await?.message);
//! # Ok(())
//! # }
//! ```

#![deny(unsafe_code)]
// Without the engine, code is left that only its backend uses, such as most of the tool-call parser.
#![cfg_attr(not(feature = "engine"), allow(dead_code, unused_imports))]

#[doc(hidden)]
pub mod config;
pub mod endpoint;
mod error;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod gateway;
mod http;
mod options;
mod policy;
mod preparation_pool;
mod protocol;
#[doc(hidden)]
pub mod receipt;
#[doc(hidden)]
pub mod remote;
mod tool_parser;
mod upstream;

pub use self::config::{Config, ConfigError};
pub use self::error::ServerError;
pub use self::gateway::models::SwitchError;
pub use self::http::gateway_server::{Gateway, GatewayHandle};
pub use self::http::response::{Body, Response};
#[cfg(feature = "engine")]
pub use self::http::{direct::respond, single::Server};
pub use self::options::{ApiKey, ServerOptions};
pub use self::policy::{ParsePolicyError, SystemPolicy};
pub use self::protocol::Switched;
pub use self::remote::{ChatStream, Client, ClientError};
// For the other crates of this workspace.
#[doc(hidden)]
pub use self::{
    gateway::backend::check_without_vllm,
    http::{access::check_relayed_request, site},
    preparation_pool::PreparationPool,
    protocol::{error as api_error, fields, openai, paths, paths::CHAT, request},
    upstream::environment::CUBLAS_LINKS_DIRECTORY,
};
