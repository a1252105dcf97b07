//! Learning new architectures and tuning engine settings: references, gates, both loops, coding agents and their sandbox.

#![deny(unsafe_code)]

pub mod agent;
mod doctor;
pub mod evolution;
pub mod gates;
mod loops;
mod process;
mod recipe_search;
pub mod reference;
pub mod sandbox;
#[doc(hidden)]
pub mod setup;
#[cfg(test)]
mod testing;
pub mod tuning;
