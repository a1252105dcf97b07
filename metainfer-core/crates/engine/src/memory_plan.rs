//! The memory plan: a model's device, precision, limits and memory use, computed before loading by `planner`.

use std::fmt;

use metainfer_gpu::{Gpus, Quantization, Report, Tier, TorchType, choose_tier};

use crate::{Device, Precision};

pub(crate) const MIB: usize = 1 << 20;

/// Where and how a model runs, and its memory use with a full KV cache. See [`Engine::plan`](crate::Engine::plan).
///
/// For a model that is split over several GPUs, the byte counts are per GPU.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct MemoryPlan {
    /// The device. Never `Auto`.
    pub device: Device,
    /// The indices of the NVIDIA GPUs that it uses. The built-in engine runs on one; more need vLLM.
    pub cards: Vec<usize>,
    /// The weight precision. Never `Auto`.
    pub precision: Precision,
    /// The bit width of the checkpoint's quantized matrices, which they keep at every precision except f32.
    pub saved_bits: Option<usize>,
    /// The maximum number of concurrent requests.
    pub max_batch: usize,
    /// The maximum number of tokens per request.
    pub max_seq: usize,
    /// The weights.
    pub weight_bytes: usize,
    /// The KV cache.
    pub cache_bytes: usize,
    /// Recurrent states, including snapshots.
    pub state_bytes: usize,
    /// Activations, any draft model, and the overhead of the driver or the process.
    pub overhead_bytes: usize,
    /// The device's free memory, if it reports it.
    pub free_bytes: Option<usize>,
}

impl MemoryPlan {
    /// The sum of weights, KV cache, recurrent states and overhead.
    pub fn total_bytes(&self) -> usize {
        [self.cache_bytes, self.state_bytes, self.overhead_bytes]
            .into_iter()
            .fold(self.weight_bytes, usize::saturating_add)
    }

    /// The amount by which `total_bytes` exceeds `free_bytes`.
    pub fn missing_bytes(&self) -> usize {
        self.free_bytes.map_or(0, |free| self.total_bytes().saturating_sub(free))
    }

    /// Whether `missing_bytes` is 0.
    pub fn fits(&self) -> bool {
        self.missing_bytes() == 0
    }

    /// This plan as a machine-readable report. `gpus` must be those that the plan was made for.
    pub fn report(&self, gpus: &Gpus) -> Report {
        let report = Report::new(gpus);
        let gpu = self.cards.first().and_then(|&index| gpus.cards.get(index));
        let saved_bits = self.saved_bits.filter(|_| self.precision != Precision::F32);
        let quantization = match (saved_bits, self.precision) {
            (Some(4), _) | (None, Precision::Int4) => Quantization::Int4,
            (Some(_), _) | (None, Precision::Int8) => Quantization::Int8,
            (None, Precision::Bf16 | Precision::F16) => Quantization::Fp16,
            (None, Precision::F32 | Precision::Auto) => Quantization::Fp32,
        };
        let size_tier = gpu.map_or(report.tier, |gpu| choose_tier(gpu.total_mib())).size_tier;
        Report {
            tier: Tier { size_tier, quantization, max_batch: self.max_batch, max_seq: self.max_seq },
            torch_dtype: match (self.precision, gpu) {
                (Precision::F32, _) | (Precision::Int8 | Precision::Int4, None) => TorchType::Float32,
                (Precision::F16, _) => TorchType::Float16,
                (_, Some(gpu)) if !gpu.has_bf16() => TorchType::Float16,
                _ => TorchType::Bfloat16,
            },
            saved_quantized: self.saved_bits.is_some(),
            tensor_parallel_size: self.cards.len().max(1),
            gpu: gpu.cloned().or(report.gpu.clone()),
            ..report
        }
    }
}

/// One clause with the required, free and missing memory.
impl fmt::Display for MemoryPlan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { precision, max_seq, .. } = self;
        let location = match (self.cards.len(), self.device) {
            (count @ 2.., _) => format!("each of {count} GPUs"),
            (_, Device::Cpu) => "the CPU".into(),
            (_, device) => device.to_string(),
        };
        let total = self.total_bytes().div_ceil(MIB);
        write!(formatter, "at {precision} with a context of {max_seq} tokens it needs {total} MiB on {location}")?;
        match (self.free_bytes.map(|free| free / MIB), self.fits()) {
            (None, _) => Ok(()),
            (Some(free), true) => write!(formatter, ", of {free} that are free"),
            (Some(free), false) => write!(formatter, ", and {free} are free: {} MiB are missing", total - free),
        }
    }
}
