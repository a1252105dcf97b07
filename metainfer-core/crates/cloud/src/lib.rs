//! Serving on rented GPUs: provisioning a machine, SSH access, cloud providers, and migration between instances.

#![deny(unsafe_code)]

pub mod nomad;
mod password;
pub mod provider;
pub mod ssh;
pub mod up;

pub use password::Password;
