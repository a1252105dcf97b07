//! The nomad: its state machine in a simulated cloud, and the CLI over real SSH.

mod billing;
mod command;
mod config;
mod mock_compshare;
mod rules;
mod simulated_cloud;
mod simulation;
