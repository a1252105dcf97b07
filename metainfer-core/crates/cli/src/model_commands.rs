//! The commands that need the engine, which a gateway-only build omits.

use std::ffi::OsString;

use anyhow::Result;
use clap::Subcommand;

use crate::output::{Exit, Output};
use crate::{chat, examples, gpu, measure};
#[cfg(feature = "learn")]
use crate::{learn, reference, status, tune, verify};

#[derive(Subcommand)]
pub enum ModelCommand {
    /// Generate one response, or chat in the terminal
    #[command(after_help = examples::CHAT)]
    Chat(chat::Chat),
    /// Measure the speed of prefill and decoding
    #[command(after_help = examples::BENCH)]
    Bench(measure::Bench),
    /// Measure a model's perplexity on a text
    #[command(after_help = examples::PERPLEXITY)]
    Perplexity(measure::Perplexity),
    /// Show the GPUs, their tier and the memory that a model would use
    #[command(after_help = examples::GPU)]
    Gpu(gpu::Gpu),
    /// Run the gates on the built-in engine, a candidate directory or a running server
    #[cfg(feature = "learn")]
    #[command(after_help = examples::VERIFY)]
    Verify(verify::Verify),
    /// Record the outputs of transformers, for machines without Python
    #[cfg(feature = "learn")]
    #[command(after_help = examples::REFERENCE)]
    Reference(reference::Record),
    /// Race to learn a model that no recipe covers
    #[cfg(feature = "learn")]
    #[command(after_help = examples::LEARN)]
    Learn(learn::Learn),
    /// Optimize a model's speed on this machine, in rounds
    #[cfg(feature = "learn")]
    #[command(after_help = examples::TUNE)]
    Tune(Box<tune::Tune>),
    /// Show this machine's race and tuning, and its fleet
    #[cfg(feature = "learn")]
    #[command(after_help = examples::STATUS)]
    Status(status::Status),
}

impl ModelCommand {
    #[cfg_attr(not(feature = "learn"), allow(unused_variables))]
    pub fn run(self, output: Output, arguments: &[OsString], self_command: &[OsString]) -> Result<Exit> {
        let done = |()| Exit::Success;
        match self {
            Self::Chat(chat) => chat.run(output).map(done),
            Self::Bench(bench) => bench.run(output).map(done),
            Self::Perplexity(perplexity) => perplexity.run(output).map(done),
            Self::Gpu(gpu) => gpu.run(output),
            #[cfg(feature = "learn")]
            Self::Verify(verify) => verify.run(output),
            #[cfg(feature = "learn")]
            Self::Reference(record) => record.run(output).map(done),
            #[cfg(feature = "learn")]
            Self::Learn(learn) => learn.run(output, arguments, self_command),
            #[cfg(feature = "learn")]
            Self::Tune(tune) => tune.run(output),
            #[cfg(feature = "learn")]
            Self::Status(status) => status.run(output).map(done),
        }
    }
}
