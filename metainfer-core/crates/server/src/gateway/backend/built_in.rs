//! The built-in engine backend, and its memory fit check.

use std::sync::Arc;

use metainfer_engine::{Device, Engine, EngineOptions, LoadError, MemoryPlan, Precision};
use metainfer_gpu::Gpus;
use serde_json::json;

use super::{BackendFactory, hardware};
use crate::config::Model;
use crate::preparation_pool::PreparationPool;
use crate::protocol::openai;
use crate::protocol::output::{BackendError, Output};
use crate::protocol::request::InferenceRequest;
use crate::upstream::UpstreamHealth;

impl BackendFactory {
    pub(super) fn load(&self, model: &Model) -> Result<Engine, LoadError> {
        let (path, settings) = (model.location().unwrap_or_default(), &model.settings);
        #[cfg(feature = "workspace")]
        {
            let explicit_options = (!settings.is_untuned).then_some(&settings.chosen[..]);
            let (engine, tuned) = metainfer_knowledge::loading::load(
                self.workspace.as_ref(),
                &path,
                &settings.options,
                explicit_options,
                (self.create_progress)(),
            )?;
            if let Some(tuned) = tuned {
                tracing::info!("`{}` uses {}, tuned by {}", model.name, tuned.settings, tuned.machine);
            }
            Ok(engine)
        }
        #[cfg(not(feature = "workspace"))]
        Engine::load_with_progress(&path, &settings.options, (self.create_progress)())
    }

    /// The model's engine options, plus the workspace's recipes.
    pub(super) fn get_plan_options(&self, model: &Model) -> EngineOptions {
        #[cfg_attr(not(feature = "workspace"), allow(unused_mut))]
        let mut options = model.settings.options.clone();
        #[cfg(feature = "workspace")]
        options.recipes.extend(self.workspace.iter().flat_map(metainfer_knowledge::coverage::recipes).flatten());
        options
    }

    /// Runs `check` again after pulling the workspace, if no recipe covers the model.
    #[cfg_attr(not(feature = "workspace"), allow(unused_variables))]
    pub(super) fn retry_if_uncovered<T>(
        &self,
        model: &Model,
        check: impl Fn() -> Result<T, LoadError>,
    ) -> Result<T, LoadError> {
        #[cfg(feature = "workspace")]
        {
            let path = model.location().unwrap_or_default();
            metainfer_knowledge::coverage::retry_after_pull_if_uncovered(self.workspace.as_ref(), &path, check)
        }
        #[cfg(not(feature = "workspace"))]
        check()
    }

    pub(super) fn fits_now(&self, model: &Model) -> Result<bool, LoadError> {
        self.retry_if_uncovered(model, || self.fits_with_gpus(model))
    }

    fn fits_with_gpus(&self, model: &Model) -> Result<bool, LoadError> {
        let (location, options) = (model.location().unwrap_or_default(), self.get_plan_options(model));
        Engine::check_before_download(&location, &options)?;
        // The models to be evicted keep serving during the download.
        let directory =
            metainfer_download::resolve_model_directory(&location, &options.hub, &mut (self.create_progress)())?;
        let gpus = match options.device {
            Device::Auto | Device::Cuda(_) => Gpus::detect(&options.gpus),
            Device::Cpu | Device::Wgpu => Gpus::default(),
        };
        let plan = |gpus: &Gpus| Engine::plan(&directory.to_string_lossy(), &options, gpus);
        Ok(is_not_degraded(&plan(&gpus)?, &plan(&gpus.to_idle())?, options.precision))
    }
}

/// A planner that is short of memory lowers the precision and the context before it says that a model does not fit.
fn is_not_degraded(now: &MemoryPlan, idle: &MemoryPlan, requested: Precision) -> bool {
    let is_full_quality = match now.device {
        Device::Cpu => requested != Precision::Auto || !matches!(now.precision, Precision::Int8 | Precision::Int4),
        _ => now.cards.len() == 1 && now.precision == idle.precision && now.max_seq >= idle.max_seq,
    };
    now.free_bytes.is_some() && now.fits() && is_full_quality
}

pub(super) async fn generate(
    engine: Engine,
    request: Arc<InferenceRequest>,
    pool: &PreparationPool,
) -> Result<Output, BackendError> {
    // If the client disconnects meanwhile, tokio drops the result, which cancels the generations.
    let started = pool.spawn(request.body_bytes, move || openai::engine::start_generations(&engine, &request)).await;
    let result = async { started.flatten()?.into_output().await }.await;
    result.map_err(|error| if error.status < 500 { BackendError::Rejected(error) } else { BackendError::Failed(error) })
}

pub(super) fn health(engine: &Engine) -> UpstreamHealth {
    let info = engine.info();
    let report = &info.report;
    let gpu = report.gpu.as_ref().filter(|_| matches!(info.device, Device::Cuda(_)));
    UpstreamHealth {
        ready: true,
        model: Some(info.path.to_string_lossy().into_owned()),
        gpu: hardware::describe_gpu(gpu, &report.gpus),
        tier: json!({
            "size_tier": report.tier.size_tier.to_string(),
            "quantization": report.describe_quantization(),
            "max_batch": info.max_batch,
            "max_seq": info.max_seq,
        }),
        max_model_len: Some(info.max_seq as u64),
        ..UpstreamHealth::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(gpus: &Gpus) -> MemoryPlan {
        let tiny = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../tests/fixtures/models/llama");
        Engine::plan(tiny, &EngineOptions::default(), gpus).unwrap()
    }

    #[test]
    fn model_fits_only_with_full_precision_and_context() {
        let mut busy = Gpus::supposing(&[24_564]);
        busy.cards[0].memory.as_mut().unwrap().free_mib = 4_000;
        let (now, idle) = (plan(&busy), plan(&busy.to_idle()));
        assert!(is_not_degraded(&now, &idle, Precision::Auto));
        assert!(!is_not_degraded(&MemoryPlan { precision: Precision::Int8, ..now.clone() }, &idle, Precision::Auto));
        assert!(!is_not_degraded(&MemoryPlan { max_seq: now.max_seq / 2, ..now }, &idle, Precision::Auto));
        busy.cards[0].memory.as_mut().unwrap().free_mib = 500;
        assert!(!is_not_degraded(&plan(&busy), &idle, Precision::Auto));
    }
}
