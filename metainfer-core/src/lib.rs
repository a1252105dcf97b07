//! MetaInfer serves language models from recipes: an architecture is data, run by one decoder.
//!
//! Load an [`Engine`], give it [`Request`]s from any thread, and read each [`Generation`] as it grows.
//!
//! ```no_run
//! use metainfer_core::{Engine, EngineOptions, Message, Request};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let engine = Engine::load("HuggingFaceTB/SmolLM2-135M-Instruct", &EngineOptions::from_env())?;
//! for chunk in engine.generate(Request::chat([Message::user("Why is the sky blue?")]))? {
//!     print!("{}", chunk?.text);
//! }
//! # Ok(())
//! # }
//! ```
//!
//! The library never prints or exits, and reads the environment only in the `from_env` constructors. It reports through
//! `tracing` and progress callbacks. Its one signal handler, for SIGBUS, fails a load whose checkpoint was truncated.
//!
//! # Features
//!
//! - `engine` (default): the engine. Without it no burn is built, and the `gpu` module is still there.
//! - `cuda` (default), `wgpu`: the engine on NVIDIA GPUs, and on Vulkan, Metal or DirectX.
//! - `fetch`: the `fetch` module, which downloads models. `engine` implies it.
//! - `server`: the `server` module, with the HTTP API and the gateway. It needs no `engine`.
//! - `cloud`: `up`, tunnels, providers and the nomad. `cli` implies it.
//! - `knowledge`: the `knowledge` and `race` modules, for a fleet that shares a git repository.
//! - `learn` (default): references, the gates, both loops, coding agents and their sandbox. It implies `engine`,
//!   `server` and `knowledge`.
//! - `cli` (default): the `metainfer` command. Its commands that run a model need `engine`, and those that learn or
//!   tune need `learn`.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub use metainfer_cli as cli;
#[cfg(feature = "cloud")]
#[doc(inline)]
pub use metainfer_cloud as cloud;
#[cfg(feature = "fetch")]
#[doc(inline)]
pub use metainfer_download as fetch;
#[cfg(feature = "engine")]
#[doc(inline)]
pub use metainfer_engine::{
    Alternative, BenchOptions, BenchReport, Chunk, Completion, Device, Engine, EngineOptions, EngineStats, Finish,
    FinishReason, Generation, GenerationError, GpuTiling, LoadError, MeasureError, MemoryPlan, Message, ModelInfo,
    ParseOptionError, PerplexityOptions, PerplexityReport, Precision, Prompt, Request, RequestError, Sampling, Token,
    TruncationSide, Usage,
};
#[doc(inline)]
pub use metainfer_gpu as gpu;
#[cfg(feature = "host")]
#[doc(hidden)]
pub use metainfer_host as host;
#[cfg(all(feature = "knowledge", feature = "engine"))]
#[doc(inline)]
pub use metainfer_knowledge::coverage;
#[cfg(feature = "knowledge")]
#[doc(inline)]
pub use metainfer_knowledge::{self as knowledge, race};
#[cfg(feature = "learn")]
#[doc(inline)]
pub use metainfer_learning::{agent, evolution, gates, reference, sandbox, tuning};
#[doc(inline)]
pub use metainfer_model::{ParseEffortError, ReasoningEffort};
#[cfg(feature = "server")]
#[doc(inline)]
pub use metainfer_server as server;
#[doc(inline)]
pub use metainfer_util::StopFlag;

/// Recipes, and the errors and progress of reading a model.
pub mod model {
    #[doc(inline)]
    pub use metainfer_model::{ModelError, Progress, Recipe, RecipeError};
}

#[cfg(doctest)]
#[doc = include_str!("../../docs/guides/library.md")]
struct LibraryGuide;
