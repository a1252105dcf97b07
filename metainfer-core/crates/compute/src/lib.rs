//! MetaInfer's decoder and its kernels. No other crate uses burn or `unsafe`.
//!
//! Pack a checkpoint's tensors with [`Weights`], build a [`Decoder`] from an [`Architecture`], and
//! run batches of [`Segment`]s through it. This crate is internal to `metainfer-core`, and its
//! interface may change in any release.

#![cfg_attr(not(feature = "decoder"), allow(dead_code))]

mod architecture;
#[cfg(feature = "decoder")]
mod backend;
mod batch;
#[cfg(unix)]
mod bus_error;
#[cfg(feature = "decoder")]
mod calibration;
#[cfg(feature = "decoder")]
mod cpu;
#[cfg(feature = "decoder")]
mod decoder;
mod error;
#[cfg(feature = "gpu")]
mod gpu;
mod gpu_options;
#[cfg(feature = "decoder")]
mod handle;
mod heap;
#[cfg(feature = "decoder")]
mod packed;
#[cfg(feature = "decoder")]
mod reference;
#[cfg(feature = "decoder")]
mod region;
mod sampling;
mod settings;
#[cfg(feature = "decoder")]
mod source;
mod storage;
#[cfg(any(test, feature = "gpu"))]
mod synthetic;
#[cfg(feature = "decoder")]
mod weight_cache;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use architecture::{
    Activation, Architecture, Attention, AttentionBlock, Branch, DynamicScaling, Embedding, Expert, FeedForward,
    FeedForwardBlock, Layer, LearnedPositions, LinearAttention, LmHead, MixtureOfExperts, Norm, NormKind, Projection,
    QkNorm, Rotary, RotaryPairing, Routing, SinusoidalEmbedding, WeightRef,
};
pub use batch::{Logits, Segment};
pub use error::ComputeError;
use error::{Result, require};
pub use gpu_options::{GpuFeature, GpuOptions, Tiling, TilingMode};
#[cfg(feature = "decoder")]
pub use handle::{Decoder, Weights};
pub use heap::{limit_malloc_arenas, trim_heap};
#[cfg(feature = "decoder")]
pub use packed::PackedWeights;
pub use sampling::{MAX_CHAINED_ROWS, MAX_TOP_LOGPROBS, RowSampling, SampledRow, pending_token};
pub use settings::{Device, InstructionSet, KvCacheShape, Settings, Tuning, WeightFormat};
pub use storage::{MappedFile, QuantizedLayout, QuantizedTensors, StoredIntTensor, StoredTensor, StoredType};

/// Locks `mutex`, even if it is poisoned.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
