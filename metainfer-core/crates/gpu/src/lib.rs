//! Detects NVIDIA GPUs, maps their memory to a size tier, and writes the result to files for scripts. For the memory
//! plan of a specific model, see `Engine::plan`.
//!
//! ```
//! # mod metainfer_core { pub use metainfer_gpu as gpu; }
//! use metainfer_core::gpu::{Quantization, choose_tier};
//!
//! assert_eq!(choose_tier(24_564).quantization, Quantization::Int8);
//! ```

#![deny(unsafe_code)]

mod detection;
mod device;
mod nvml;
mod report;
mod tier;
mod visible;

pub use detection::Gpus;
pub use device::{Card, DetectOptions, Memory};
#[doc(hidden)]
pub use report::parse_named_model;
pub use report::{Report, ReportError, TorchType};
pub use tier::{Quantization, SizeTier, Tier, choose_tier};
