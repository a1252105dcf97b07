//! Computes the active model's memory plan, and writes it into the files for scripts.

#[cfg(feature = "engine")]
use std::path::Path;

#[cfg(feature = "engine")]
use metainfer_engine::{Engine, EngineOptions, LoadError};
use metainfer_gpu::Report;
#[cfg(feature = "engine")]
use metainfer_model::ModelError;
#[cfg(feature = "engine")]
use metainfer_server::config::Runner;

use super::machine::Machine;
use super::setup::Setup;
use super::{Step, UpError, UpRun};

impl UpRun<'_> {
    /// `bound_port` replaces a configured port of 0.
    pub fn write_report(&self, setup: &mut Setup, machine: &Machine, bound_port: Option<u16>) -> Result<(), UpError> {
        let mut report = self.compute_plan(setup, machine)?.unwrap_or_else(|| Report::new(&machine.gpus));
        setup.needs_vllm = report.tensor_parallel_size > 1;

        let config = &setup.config;
        let mut models: Vec<_> = config.models.iter().zip(&setup.models).collect();
        models[..=config.default_model].rotate_right(1);
        // The active model is listed first, even if it has no path.
        let listed = models.into_iter().enumerate().filter(|(index, (_, files))| *index == 0 || files.source.is_some());
        report.models =
            listed.map(|(_, (model, files))| (model.name.clone(), files.get_location().unwrap_or_default())).collect();
        report.host = config.server.host.clone();
        report.port = bound_port.filter(|_| config.server.port == 0).unwrap_or(config.server.port);
        report.write(&self.directory.path).map(drop).map_err(|error| Step::Write.create_failure(error))
    }

    #[cfg(not(feature = "engine"))]
    pub(super) fn compute_plan(&self, _: &Setup, _: &Machine) -> Result<Option<Report>, UpError> {
        Ok(None)
    }

    /// `None` if no plan can be computed. The load then reports the cause.
    #[cfg(feature = "engine")]
    pub(super) fn compute_plan(&self, setup: &Setup, machine: &Machine) -> Result<Option<Report>, UpError> {
        let (up_options, active) = (self.options, setup.config.default_model);
        let model = &setup.config.models[active];
        let mut options = model.settings.options.clone();
        options.hub = up_options.hub.clone();
        options.precision = up_options.precision.unwrap_or(options.precision);
        options.device = up_options.device.unwrap_or(options.device);
        options.threads = up_options.threads.or(options.threads);
        options.max_batch = up_options.max_batch.or(options.max_batch);
        options.max_seq = up_options.max_seq.or(options.max_seq);
        // An old server may still occupy the GPUs.
        let idle_gpus = machine.gpus.to_idle();
        let must_load = model.runner == Runner::BuiltIn && model.fallback.is_none();
        let must_fit = must_load && machine.has_gpu() && !up_options.allow_cpu;
        // Remote metadata is worth fetching before the download only if it can reject the model.
        let location = setup.models[active].get_location().filter(|location| must_load || Path::new(location).exists());
        let Some(location) = location else { return Ok(None) };
        let plan_with = |options: &EngineOptions| Engine::plan(&location, options, &idle_gpus);
        #[cfg(feature = "workspace")]
        let planned = match up_options.get_workspace_options().filter(|_| must_load) {
            Some(workspace_options) => {
                let workspace = metainfer_knowledge::loading::open_optional_workspace(&workspace_options);
                let workspace = workspace.map_err(|error| Step::Config.create_failure(error))?;
                metainfer_knowledge::coverage::with_recipes(workspace.as_ref(), &location, &options, plan_with)
            }
            None => plan_with(&options),
        };
        #[cfg(not(feature = "workspace"))]
        let planned = plan_with(&options);
        let plan = match planned {
            Ok(plan) => plan,
            Err(error @ (LoadError::InvalidOption { .. } | LoadError::NotCovered { .. })) => {
                return Err(Step::Config.create_failure(error));
            }
            Err(LoadError::Model(ModelError::Invalid { why: reason, .. })) if !Path::new(&location).exists() => {
                return Err(Step::Fetch.create_failure(format!("the model `{}`: {reason}", model.name)));
            }
            Err(_) => return Ok(None),
        };
        if plan.fits() {
            return Ok(Some(plan.report(&machine.gpus)));
        }
        if must_fit && !plan.cards.is_empty() {
            return Err(Step::Detect.create_failure(LoadError::DoesNotFit(Box::new(plan))));
        }
        Ok(None)
    }
}
