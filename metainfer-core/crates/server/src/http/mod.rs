//! The HTTP transport: listening, access control, routes and responses.

pub(crate) mod access;
mod bodies;
mod connections;
#[cfg(feature = "engine")]
pub(crate) mod direct;
pub(crate) mod gateway_server;
mod handler;
mod heartbeat;
mod listener;
pub(crate) mod response;
mod routes;
#[cfg(feature = "engine")]
pub(crate) mod single;
#[doc(hidden)]
pub mod site;
