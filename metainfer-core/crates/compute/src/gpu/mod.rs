//! The GPU path. `loader` puts a model on the device, `plan` turns it into lists of launches of `kernels` on
//! preallocated buffers, `step` encodes what varies between steps, and `executor` runs the lists on CUDA or wgpu.

mod cache_file;
mod decoder;
mod executor;
mod kernels;
mod loader;
mod packing;
mod plan;
mod profile;
mod self_check;
mod step;
#[cfg(test)]
mod tests;
mod tiling;

use std::collections::HashMap;
use std::sync::Arc;

use decoder::GpuDecoder;
use executor::Executor;
use kernels::{Element, Platform};
use loader::GpuLoader;
use plan::KernelSelection;
use self_check::SelfCheck;

use crate::calibration::CalibrationStats;
use crate::cpu::ThreadPool;
use crate::decoder::{DecoderFactory, ModelRunner, WeightStore};
use crate::weight_cache::PackedWeightCache;
use crate::{
    Architecture, AttentionBlock, Device, GpuFeature, GpuOptions, KvCacheShape, Result, Settings, StoredTensor,
    TilingMode, WeightFormat,
};

type Tensors = HashMap<String, StoredTensor>;

/// Expanding a quantized matrix for cuBLAS moves four to eight times its bytes, which only large steps repay.
const MAX_QUANTIZED_ROWS: usize = 256;

/// A checkpoint, and the matrices that have been uploaded from it.
pub(crate) struct GpuStore {
    store: WeightStore<GpuLoader>,
    options: GpuOptions,
}

impl GpuStore {
    pub fn open(
        settings: Settings,
        options: GpuOptions,
        tensors: Tensors,
        weight_cache: Arc<PackedWeightCache>,
    ) -> Result<Self> {
        let executor = match settings.device {
            #[cfg(feature = "cuda")]
            Device::Cuda(index) => {
                executor::cuda::CudaExecutor::open(index, options.cache_directory.clone(), settings.threads)?
            }
            #[cfg(feature = "wgpu")]
            Device::Wgpu => executor::wgpu::WgpuExecutor::open()?,
            device => return Err(device.create_missing_feature_error()),
        };
        Ok(Self { store: WeightStore::new(create_loader(executor, settings, weight_cache)?, tensors), options })
    }
}

fn create_loader(
    executor: Arc<dyn Executor>,
    settings: Settings,
    weight_cache: Arc<PackedWeightCache>,
) -> Result<GpuLoader> {
    let info = executor.get_info();
    let activation = match settings.format {
        _ if !info.is_cuda => Element::F32,
        WeightFormat::F32 => Element::F32,
        WeightFormat::F16 => Element::F16,
        _ if info.capability < 80 => Element::F16,
        _ => Element::Bf16,
    };
    Ok(GpuLoader {
        platform: Platform { is_cuda: info.is_cuda, activation },
        format: settings.format,
        has_f32_cache: settings.tuning.has_f32_cache(settings.format),
        pool: Arc::new(ThreadPool::new(settings.threads)?),
        executor,
        weight_cache,
    })
}

/// The fastest kernels that the GPU supports for `architecture`, and a warning if cuBLAS is missing.
fn select_kernels(
    loader: &GpuLoader,
    architecture: &Architecture,
    options: &GpuOptions,
) -> (KernelSelection, Vec<String>) {
    // A pair of 16-bit activations must not span two heads.
    let has_odd_heads = architecture.layers.iter().any(|layer| match &layer.attention.block {
        AttentionBlock::Full(block) => block.head_dim % 2 == 1,
        AttentionBlock::Linear(block) => block.value_dim % 2 == 1,
    });
    let platform =
        if has_odd_heads { Platform { activation: Element::F32, ..loader.platform } } else { loader.platform };
    let (info, mut warnings) = (loader.executor.get_info(), Vec::new());
    let mut is_supported = |feature: &GpuFeature| match feature {
        GpuFeature::TensorCoreLinear | GpuFeature::TensorCoreAttention => {
            info.capability >= 75 && platform.activation != Element::F32
        }
        GpuFeature::Cublas => loader.executor.load_cublas().map_err(|warning| warnings.push(warning)).is_ok(),
        GpuFeature::Graphs => true,
        GpuFeature::DependentLaunch => info.capability >= 90,
    };
    let enabled = GpuFeature::ALL.into_iter().filter(|feature| !options.disabled_features.contains(feature));
    let features = enabled.filter(|feature| info.is_cuda && is_supported(feature)).collect();
    let fixed_tiling = if let TilingMode::Fixed(tiling) = options.tiling { Some(tiling) } else { None };
    let (max_quantized_rows, searched_tilings) = (MAX_QUANTIZED_ROWS, HashMap::new());
    (KernelSelection { platform, features, max_quantized_rows, fixed_tiling, searched_tilings }, warnings)
}

impl DecoderFactory for GpuStore {
    fn build_decoder(
        &mut self,
        architecture: &Architecture,
        cache: KvCacheShape,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Box<dyn ModelRunner>> {
        let (loader, options) = (self.store.kernels.clone(), &self.options);
        // Loading cuBLAS takes a while, and so does uploading the weights.
        let (model, (mut selection, mut warnings)) = std::thread::scope(|scope| {
            let selecting = scope.spawn(|| select_kernels(&loader, architecture, options));
            let model = self.store.build_model(architecture, cache, progress);
            (model, selecting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        });
        let model = model?;
        let products = plan::list_products(&model, &selection, options)?;
        let self_check = SelfCheck::new(&loader, architecture, cache.page_tokens, &products)?;
        warnings.extend(self_check.remove_faulty_features(&mut selection)?);
        if options.tiling == TilingMode::Search && selection.has(GpuFeature::TensorCoreLinear) {
            selection.searched_tilings = tiling::search(&loader.executor, &products, &selection, &self_check, options)?;
        }
        drop(self_check);
        loader.executor.release_unused_memory();
        Ok(Box::new(GpuDecoder::new(model, selection, options, warnings)?))
    }

    fn cache_bytes_per_token(&self, architecture: &Architecture) -> usize {
        self.store.count_cache_bytes_per_token(architecture)
    }

    fn packed_bytes(&self) -> usize {
        self.store.count_packed_bytes()
    }

    fn set_calibration(&mut self, calibration: CalibrationStats) {
        self.store.calibration = calibration;
    }
}
