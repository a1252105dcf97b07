//! The built-in engine as the reference for a model that it covers. It is loaded for each query, then freed.

use metainfer_engine::{Engine, EngineOptions, LoadError, Precision, Request, Token};
use metainfer_model::recipe;
use metainfer_util::StopFlag;

use super::cases::{Case, HeldOutCases, STEP_COUNT, TOP_LOGPROBS};
use super::prompts::{self, ContextLimits, Prompt};
use super::target::ModelUnderTest;
use super::{ReferenceError, Result};

pub(super) struct BuiltInReference(EngineOptions);

impl BuiltInReference {
    /// Copies only the device and recipe options, so that no setting under test also affects the reference.
    pub(super) fn new(target: &ModelUnderTest, options: &EngineOptions) -> Result<Self> {
        let EngineOptions { device, gpus, threads, recipes, ignore_pins, .. } = options.clone();
        let all = [&recipes, recipe::get_shipped_recipes()].concat();
        recipe::resolve(&all, &target.config, &target.shapes, ignore_pins).map_err(built_in_error)?;
        let mut engine_options = EngineOptions::default();
        engine_options.max_batch = Some(1);
        engine_options.prefix_reuse = false;
        engine_options.speculate = 0;
        engine_options.device = device;
        engine_options.gpus = gpus;
        engine_options.threads = threads;
        engine_options.recipes = recipes;
        engine_options.ignore_pins = ignore_pins;
        Ok(Self(engine_options))
    }

    pub(super) fn generate_held_out_cases(&self, target: &ModelUnderTest, stop: &StopFlag) -> Result<HeldOutCases> {
        let limits = ContextLimits::from_config(&target.config, None);
        let prompts = prompts::generate_model_prompts(target, limits)?;
        let max_length = prompts.iter().map(|prompt| prompt.tokens.len() + STEP_COUNT).max();
        let engine = self.load(target, max_length)?;
        let cases = prompts.into_iter().map(|prompt| generate_case(&engine, prompt, stop)).collect::<Result<_, _>>()?;
        let is_exact = engine.info().precision == Precision::F32;
        let untested_window = limits.find_untested_window(target);
        Ok(HeldOutCases { cases, is_exact, untested_window, proxy_models: Vec::new() })
    }

    fn load(&self, target: &ModelUnderTest, max_seq: Option<usize>) -> Result<Engine> {
        let directory = target.directory.to_str().ok_or_else(|| built_in_error("the model's path is not UTF-8"))?;
        let load = |precision| {
            let mut engine_options = self.0.clone();
            engine_options.precision = precision;
            engine_options.max_seq = max_seq;
            Engine::load(directory, &engine_options)
        };
        match target.fits_at_f32().then(|| load(Precision::F32)) {
            None | Some(Err(LoadError::DoesNotFit(_))) => load(Precision::Auto).map_err(built_in_error),
            Some(loaded) => loaded.map_err(built_in_error),
        }
    }
}

fn generate_case(engine: &Engine, Prompt { kind, tokens }: Prompt, stop: &StopFlag) -> Result<Case> {
    if stop.is_stopped() {
        return Err(ReferenceError::Stopped);
    }
    let mut request = Request::tokens(tokens.clone());
    (request.max_tokens, request.logprobs, request.ignore_eos) = (Some(STEP_COUNT), Some(TOP_LOGPROBS), true);
    (request.sampling.temperature, request.sampling.repetition_penalty) = (Some(0.0), Some(1.0));
    let completion = engine.generate(request).map_err(built_in_error)?.wait().map_err(built_in_error)?;
    let step = |token: &Token| {
        let others = token.top.iter().filter(|other| other.id != token.id).map(|other| (other.id, other.logprob));
        token.logprob.map(|logprob| (token.id, logprob)).into_iter().chain(others).collect()
    };
    Ok(Case { kind, prompt: tokens, steps: completion.tokens.iter().map(step).collect() })
}

fn built_in_error(reason: impl ToString) -> ReferenceError {
    ReferenceError::BuiltIn(reason.to_string())
}
