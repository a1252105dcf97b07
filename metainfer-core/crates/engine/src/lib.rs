//! The inference engine: a cheap handle for callers, and one worker thread that runs continuous batching.
//!
//! A request passes through `input_processor` on the caller's thread. Each step of the `worker` then calls the
//! `scheduler`, `speculative`, the `model_runner` and the `output_processor`. The scheduler and `kv_cache` hold no
//! tensors.

#![deny(unsafe_code)]

mod bench;
mod error;
mod generation;
mod handle;
mod input_processor;
mod kv_cache;
mod load;
mod memory_plan;
mod model_runner;
mod options;
mod output;
mod output_processor;
mod perplexity;
mod planner;
mod request;
mod sampler;
mod scheduler;
mod speculative;
#[doc(hidden)]
mod structured_output;
#[doc(hidden)]
pub mod weight_cache;
mod worker;

pub use bench::{BenchOptions, BenchReport};
pub use error::{GenerationError, LoadError, MeasureError, RequestError, format_panic};
pub use generation::Generation;
pub use handle::Engine;
pub use memory_plan::MemoryPlan;
pub use options::{Device, EngineOptions, EngineOverrides, GpuTiling, ParseOptionError, Precision};
pub use output::{
    Alternative, Chunk, Completion, EngineStats, Finish, FinishReason, ModelInfo, Thinking, Token, Usage,
};
pub use perplexity::{PerplexityOptions, PerplexityReport};
#[doc(hidden)]
pub use planner::sizing::{self, DEFAULT_MAX_BATCH, get_available_memory};
pub use request::{Message, Prompt, Request, Sampling, TruncationSide};
pub use speculative::MAX_DRAFT_TOKENS;
pub use structured_output::{
    Budget, Grammar, Parameter, UnquotedStrings, Unsupported, compile_parameters, create_json_rule, create_regex_rule,
    format_literal,
};
