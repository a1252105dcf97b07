//! transformers as a reference. Proxy models are recorded once, and each query uses new prompts.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use metainfer_model::Config;
use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;
use serde::Deserialize;
use serde_json::{Value, json};

use super::cases::{Case, HeldOutCases, ProxyModelCases, STEP_COUNT, Step, TOP_LOGPROBS};
use super::prompts::{self, ContextLimits, Prompt};
use super::proxy_models::{self, ProxyModel, TraceDataset};
use super::target::ModelUnderTest;
use super::transformers::Transformers;
use super::{Recording, ReferenceError, Result};

/// Caps a proxy model's context length, regardless of its config.
const MAX_PROXY_POSITIONS: usize = 512;

pub(super) struct LiveReference {
    python: PathBuf,
    pub(super) version: String,
    /// Reused because startup takes seconds, but never kept while a candidate runs.
    idle_worker: Mutex<Option<Transformers>>,
    proxy_models: OnceLock<ProxyModels>,
}

/// The traces for the recipe search, and the held-out models.
type ProxyModels = (TraceDataset, Vec<ProxyModel>);

impl LiveReference {
    pub(super) fn start(python: &Path) -> Result<Self> {
        Self::start_program(metainfer_knowledge::python::find_interpreter(python))
    }

    pub(super) fn start_program(python: PathBuf) -> Result<Self> {
        let worker = Transformers::start(&python, &StopFlag::default())?;
        let version = worker.version.clone();
        Ok(Self { python, version, idle_worker: Mutex::new(Some(worker)), proxy_models: OnceLock::new() })
    }

    pub(super) fn record(&self, target: &ModelUnderTest, stop: &StopFlag) -> Result<Recording> {
        let (held_out, config) = self.generate_cases_and_config(target, true, stop)?;
        Ok(Recording::new(target, &config, &self.version, &self.record_proxy_models(target, stop)?.0, held_out))
    }

    /// Also returns the config as parsed by its transformers class.
    pub(super) fn generate_cases_and_config(
        &self,
        target: &ModelUnderTest,
        with_proxy_models: bool,
        stop: &StopFlag,
    ) -> Result<(HeldOutCases, Config)> {
        let proxy_models = if with_proxy_models { &self.record_proxy_models(target, stop)?.1[..] } else { &[] };
        let idle_worker = lock_ignoring_poison(&self.idle_worker).take();
        let mut worker = idle_worker.map_or_else(|| Transformers::start(&self.python, stop), Ok)?;
        let generate = |proxy_model| generate_proxy_cases(&mut worker, proxy_model, stop);
        let proxy_models = proxy_models.iter().cloned().map(generate).collect::<Result<_, _>>()?;

        let (config, limits) = describe_model(&mut worker, &target.directory, stop)?;
        let (is_exact, prompts) = (target.fits_at_f32(), prompts::generate_model_prompts(target, limits)?);
        let cases = generate_greedy(&mut worker, &target.directory, is_exact, prompts, stop)?;
        let untested_window = limits.find_untested_window(target);
        Ok((HeldOutCases { cases, is_exact, untested_window, proxy_models }, config))
    }

    /// Records them on the first call only.
    pub(super) fn record_proxy_models(&self, target: &ModelUnderTest, stop: &StopFlag) -> Result<&ProxyModels> {
        // Locked throughout, so that concurrent callers share one recording.
        let mut idle_worker = lock_ignoring_poison(&self.idle_worker);
        if let Some(recorded) = self.proxy_models.get() {
            return Ok(recorded);
        }
        let mut worker = idle_worker.take().map_or_else(|| Transformers::start(&self.python, stop), Ok)?;
        let recorded = proxy_models::record(&mut worker, &target.config, fastrand::u32(..).into(), stop)?;
        *idle_worker = Some(worker);
        Ok(self.proxy_models.get_or_init(|| recorded))
    }
}

fn generate_proxy_cases(
    worker: &mut Transformers,
    proxy_model: ProxyModel,
    stop: &StopFlag,
) -> Result<ProxyModelCases> {
    let directory = proxy_model.write_temporary_checkpoint()?;
    let (_, mut limits) = describe_model(worker, directory.path(), stop)?;
    limits.positions = Some(limits.positions.unwrap_or(usize::MAX).min(MAX_PROXY_POSITIONS));
    let prompts = prompts::generate_proxy_prompts(proxy_models::VOCABULARY_SIZE, limits);
    let cases = generate_greedy(worker, directory.path(), true, prompts, stop)?;
    Ok(ProxyModelCases { proxy_model, cases })
}

fn describe_model(worker: &mut Transformers, directory: &Path, stop: &StopFlag) -> Result<(Config, ContextLimits)> {
    #[derive(Deserialize)]
    struct Description {
        config: Value,
        positions: Option<usize>,
    }
    let Description { config, positions } =
        worker.call_and_parse("describe", json!({"directory": path_to_str(directory)?}), stop)?;
    let config =
        Config::from_json(config).map_err(|reason| ReferenceError::Transformers(format!("its config: {reason}")))?;
    let limits = ContextLimits::from_config(&config, positions);
    Ok((config, limits))
}

fn generate_greedy(
    worker: &mut Transformers,
    directory: &Path,
    fits_f32: bool,
    prompts: Vec<Prompt>,
    stop: &StopFlag,
) -> Result<Vec<Case>> {
    let tokens: Vec<_> = prompts.iter().map(|prompt| &prompt.tokens).collect();
    let arguments = json!({"directory": path_to_str(directory)?, "fits_f32": fits_f32, "prompts": tokens, "steps": STEP_COUNT, "top": TOP_LOGPROBS});
    let responses: Vec<Vec<Step>> = worker.call_and_parse("greedy", arguments, stop)?;
    let cases = prompts.into_iter().zip(responses);
    Ok(cases.map(|(Prompt { kind, tokens }, steps)| Case { kind, prompt: tokens, steps }).collect())
}

fn path_to_str(directory: &Path) -> Result<&str> {
    let create_error = || ReferenceError::Transformers(format!("{} is not a UTF-8 path", directory.display()));
    directory.to_str().ok_or_else(create_error)
}
