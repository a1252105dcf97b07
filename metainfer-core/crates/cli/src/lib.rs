//! The `metainfer` command: a thin wrapper over the library. `output::Exit` lists its exit statuses.

#![deny(unsafe_code)]
// Without `learn`, some helpers and help texts are unused.
#![cfg_attr(not(feature = "learn"), allow(dead_code))]

#[cfg(feature = "engine")]
mod chat;
mod dashboard;
#[cfg(all(test, feature = "learn"))]
mod documentation_tests;
mod endpoint;
mod examples;
mod fetch;
#[cfg(feature = "engine")]
mod gpu;
mod knowledge;
#[cfg(feature = "learn")]
mod learn;
#[cfg(feature = "learn")]
mod learners;
#[cfg(feature = "engine")]
mod measure;
#[cfg(feature = "engine")]
mod model;
#[cfg(feature = "engine")]
mod model_commands;
mod nomad;
pub mod options;
mod output;
#[cfg(feature = "learn")]
mod reference;
mod serve;
mod signals;
#[cfg(feature = "learn")]
mod status;
#[cfg(feature = "learn")]
mod tune;
mod tunnel;
mod up;
#[cfg(feature = "learn")]
mod verify;
mod workspace;

use std::ffi::OsString;

use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::output::{Exit, Output};

/// Serves language models over OpenAI's and Anthropic's APIs, and learns new architectures without a rebuild
#[derive(Parser)]
#[command(name = "metainfer", bin_name = "metainfer", no_binary_name = true, version, after_help = examples::TOP)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Write the result to stdout as one JSON document
    #[arg(long, global = true)]
    json: bool,
    /// Log at the info level, including each request to the server
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Serve one model, or the models of a config file, over OpenAI's and Anthropic's APIs
    #[command(after_help = examples::SERVE)]
    Serve(Box<serve::Serve>),
    /// Set up a rented machine and start its server in the background
    #[command(after_help = examples::UP)]
    Up(Box<up::Up>),
    /// Stop the server that `up` started
    #[command(after_help = examples::DOWN)]
    Down(options::DirectoryOverride),
    #[cfg(feature = "engine")]
    #[command(flatten)]
    Model(Box<model_commands::ModelCommand>),
    /// Create the knowledge repository that a fleet shares
    #[command(after_help = examples::INIT)]
    Init(workspace::Init),
    /// Create this machine's workspace
    #[command(after_help = examples::JOIN)]
    Join(workspace::Join),
    /// Read and sync the fleet's notes
    #[command(after_help = examples::KNOWLEDGE)]
    Knowledge(knowledge::Knowledge),
    /// Watch the fleet's races, tuning and notes in a browser
    #[command(after_help = examples::DASHBOARD)]
    Dashboard(dashboard::command::Dashboard),
    /// Check this machine and its workspace
    #[command(after_help = examples::DOCTOR)]
    Doctor(workspace::Doctor),
    /// Download a model from COS, S3 or Hugging Face
    #[command(after_help = examples::FETCH)]
    Fetch(fetch::Fetch),
    /// Update the GPU server address that a gateway uses
    #[command(subcommand, after_help = examples::REFRESH)]
    Endpoint(endpoint::Endpoint),
    /// Maintain an SSH port forward to a rented machine
    #[command(after_help = examples::TUNNEL)]
    Tunnel(tunnel::Tunnel),
    /// Keep one rented GPU serving, and switch instances when the GPU becomes unavailable
    #[command(after_help = examples::NOMAD)]
    Nomad(nomad::Nomad),
}

/// Runs the command and returns its exit status. Unlike the rest of the library, it prints and handles signals.
///
/// `arguments` excludes the program name. `self_command` is the program and leading arguments that run this command as
/// a subprocess, such as `python -m metainfer`.
pub fn main(arguments: Vec<OsString>, self_command: Vec<OsString>) -> u8 {
    let Arguments { command, json, verbose } = match Arguments::try_parse_from(&arguments) {
        Ok(parsed) => parsed,
        // clap also reports `--help` and `--version` as errors.
        Err(error) => {
            let _ = error.print();
            return if error.use_stderr() { Exit::UsageError } else { Exit::Success } as u8;
        }
    };
    metainfer_compute::limit_malloc_arenas();
    if let Command::Serve(serve) = &command {
        serve.background.detach();
    }
    let level = if verbose { Level::INFO } else { Level::WARN };
    let defaults_level = if matches!(command, Command::Serve(_)) { Level::INFO } else { level };
    // Fails, harmlessly, if the embedding process already has a subscriber.
    let _ = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .log_internal_errors(false)
        .finish()
        .with(Targets::new().with_default(level).with_target(metainfer_model::DEFAULTS_LOG_TARGET, defaults_level))
        .try_init();
    if let Ok(names) = std::env::var("METAINFER_SHIPPED_RECIPES") {
        metainfer_model::recipe::restrict_shipped_recipes(&names);
    }
    let output = Output { json };
    let to_success = |()| Exit::Success;
    let result = match command {
        Command::Serve(serve) => serve.run(output).map(to_success),
        Command::Up(up) => up.run(output, &self_command),
        Command::Down(directory) => up::stop_server(&directory.resolve(), output).map(to_success),
        #[cfg(feature = "engine")]
        Command::Model(command) => command.run(output, &arguments, &self_command),
        Command::Init(init) => init.run(output).map(to_success),
        Command::Join(join) => join.run(output).map(to_success),
        Command::Knowledge(knowledge) => knowledge.run(output).map(to_success),
        Command::Dashboard(dashboard) => dashboard.run(output).map(to_success),
        Command::Doctor(doctor) => doctor.run(output),
        Command::Fetch(fetch) => fetch.run(output).map(to_success),
        Command::Endpoint(endpoint) => endpoint.run(output),
        Command::Tunnel(tunnel) => tunnel.run(output),
        Command::Nomad(nomad) => nomad.run(output, &self_command),
    };
    result.unwrap_or_else(|error| output.report_error(&error)) as u8
}
