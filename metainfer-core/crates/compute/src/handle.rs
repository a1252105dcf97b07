//! The crate's public interface, with the backend type erased.

use std::collections::HashMap;
use std::sync::Arc;

use crate::decoder::{DecoderFactory, DeviceSampler, ModelRunner, WeightStore, calibrate};
use crate::reference::Reference;
use crate::weight_cache::PackedWeightCache;
use crate::{
    Architecture, ComputeError, Device, GpuOptions, InstructionSet, KvCacheShape, Logits, PackedWeights, Result,
    RowSampling, SampledRow, Segment, Settings, StoredTensor, WeightFormat, cpu,
};

/// A checkpoint's tensors, packed lazily when a decoder first needs them.
///
/// Decoders built from one `Weights` share the packed matrices, so building another architecture on the same checkpoint
/// is cheap. Dropping it unmaps the files, and its decoders remain valid.
pub struct Weights {
    store: Box<dyn DecoderFactory>,
    weight_cache: Arc<PackedWeightCache>,
    /// The tensors and settings for calibration, if the format needs it and it has not run yet.
    pending_calibration: Option<(HashMap<String, StoredTensor>, Settings)>,
}

impl Weights {
    /// Starts the threads, or opens the device. No tensor is read yet.
    pub fn new(tensors: HashMap<String, StoredTensor>, settings: Settings) -> Result<Self> {
        Self::with_packed_weights(tensors, settings, PackedWeights::default(), GpuOptions::default())
    }

    /// Like [`Self::new`], but the first decoder takes its matrices from `cached` instead of packing them. The caller
    /// must ensure that they were packed with the same tensors, architecture, format and kernels.
    pub fn with_packed_weights(
        tensors: HashMap<String, StoredTensor>,
        settings: Settings,
        cached: PackedWeights,
        gpu_options: GpuOptions,
    ) -> Result<Self> {
        let keeps_packed_weights = settings.device == Device::Cpu || gpu_options.keep_packed_weights;
        let weight_cache = Arc::new(if keeps_packed_weights {
            PackedWeightCache::from_cached(cached)
        } else {
            PackedWeightCache::disabled()
        });
        let pending_calibration = (settings.format == WeightFormat::Int4).then(|| (tensors.clone(), settings));
        let store: Box<dyn DecoderFactory> = match (settings.device, settings.kernels) {
            (Device::Cpu, InstructionSet::Reference) => Box::new(WeightStore::new(Reference(settings.format), tensors)),
            (Device::Cpu, _) => Box::new(cpu::create_weight_store(settings, tensors, weight_cache.clone())?),
            #[cfg(feature = "gpu")]
            _ => Box::new(crate::gpu::GpuStore::open(settings, gpu_options, tensors, weight_cache.clone())?),
            #[cfg(not(feature = "gpu"))]
            (device, _) => return Err(device.create_missing_feature_error()),
        };
        Ok(Self { store, weight_cache, pending_calibration })
    }

    /// Runs int4 calibration on the CPU: collects activation statistics on the tokens from `tokenize`, which steer
    /// quantization. Call it before building the first decoder. Does nothing for other formats, or with cached weights.
    /// `progress` receives the completed and total layer counts.
    pub fn calibrate(
        &mut self,
        architecture: &Architecture,
        tokenize: impl FnOnce() -> Vec<u32>,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<()> {
        if let Some((tensors, settings)) =
            self.pending_calibration.take_if(|_| !self.weight_cache.has_cached_matrices())
        {
            let is_reference = settings.kernels == InstructionSet::Reference;
            let kernels = if is_reference { InstructionSet::detect_best() } else { settings.kernels };
            let settings = Settings { format: WeightFormat::Int8, kernels, ..settings };
            let store = cpu::create_weight_store(settings, tensors, Arc::new(PackedWeightCache::disabled()))?;
            self.store.set_calibration(calibrate(store, architecture, &tokenize(), progress)?);
        }
        Ok(())
    }

    /// Whether int4 weights were quantized without calibration, because cached weights turned out to be invalid.
    pub fn is_missing_calibration(&self) -> bool {
        self.pending_calibration.is_some() && self.get_newly_packed().is_some()
    }

    /// Builds a decoder with an empty KV cache. `progress` receives the completed and total layer counts.
    pub fn build_decoder(
        &mut self,
        architecture: &Architecture,
        cache: KvCacheShape,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Decoder> {
        self.store.build_decoder(architecture, cache, progress).map(Decoder)
    }

    /// The KV cache size in bytes of one token, for a decoder of `architecture`.
    pub fn cache_bytes_per_token(&self, architecture: &Architecture) -> usize {
        self.store.cache_bytes_per_token(architecture)
    }

    /// The bytes of all matrices packed so far.
    pub fn packed_bytes(&self) -> usize {
        self.store.packed_bytes()
    }

    /// All packed matrices, for [`Self::with_packed_weights`], if any was not cached. Their memory is shared.
    pub fn get_newly_packed(&self) -> Option<PackedWeights> {
        self.weight_cache.get_newly_packed()
    }
}

/// A runnable model with its KV cache.
pub struct Decoder(Box<dyn ModelRunner>);

impl Decoder {
    /// Runs one step: writes the segments' keys and values to the KV cache, and calls `receive` with the requested
    /// logits in order. On the CPU the results are batch-invariant.
    pub fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<()> {
        self.0.run(segments, receive)
    }

    /// Whether [`Self::submit`] and [`Self::collect`] are available.
    pub fn samples_on_device(&self) -> bool {
        self.0.samples_on_device()
    }

    /// Queues a step without waiting for it. `rows` has one entry for each row of logits, in order. At most two steps
    /// may be uncollected.
    pub fn submit(&mut self, segments: &[Segment<'_>], rows: &[RowSampling<'_>]) -> Result<()> {
        self.get_sampler()?.submit(segments, rows)
    }

    /// Waits for the oldest uncollected step, and gives its rows in order. It consumes the step even if it fails.
    pub fn collect(&mut self, receive: &mut dyn FnMut(SampledRow)) -> Result<()> {
        self.get_sampler()?.collect(receive)
    }

    /// Waits for all uncollected steps, and drops their results.
    pub fn discard_pending(&mut self) {
        if let Some(sampler) = self.0.get_sampler() {
            sampler.discard_pending();
        }
    }

    fn get_sampler(&mut self) -> Result<&mut dyn DeviceSampler> {
        self.0.get_sampler().ok_or_else(|| ComputeError::Invalid("this decoder does not sample on its device".into()))
    }

    /// Messages about GPU features that are unavailable, or that failed the self-check.
    pub fn warnings(&self) -> &[String] {
        self.0.get_warnings()
    }

    /// Copies one slot of recurrent state over another, in every layer. Does nothing if the model has no such state.
    pub fn copy_state(&mut self, from: u32, to: u32) -> Result<()> {
        self.0.copy_state(from, to)
    }

    /// Runs `tokens` from position 0, using the first pages and state slot 0. Calls `inspect` with the activations of
    /// each stage, one row per token, until it returns `false`. The stages are:
    ///
    /// - the embedding: its output;
    /// - each layer: the input of each matrix except routed experts, then its output;
    /// - the LM head: its input, then the logits.
    pub fn trace(&mut self, tokens: &[u32], inspect: &mut dyn FnMut(&[Vec<f32>]) -> bool) -> Result<()> {
        self.0.trace(tokens, inspect)
    }

    /// The number of logits in a row. Token ids must be below this.
    pub fn vocabulary_size(&self) -> usize {
        self.0.limits().vocabulary_size
    }

    /// The number of learned position embeddings, if the model has them.
    pub fn learned_position_count(&self) -> Option<usize> {
        self.0.limits().position_count
    }
}
