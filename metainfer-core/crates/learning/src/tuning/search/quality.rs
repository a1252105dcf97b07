//! Checks a precision change against the user's quality budget.

use metainfer_engine::{Engine, EngineOptions, Precision, Request};
use metainfer_knowledge::tuned::settings::Settings;
use metainfer_util::StopFlag;

use super::SearchSpace;

/// Prose, dialogue, code, arithmetic and Chinese, written for this purpose so that no model has memorized it.
const PASSAGE: &str = include_str!("passage.txt");
const CHUNK_TOKENS: usize = 256;

impl SearchSpace {
    /// Rejects settings that change the weights' precision without a budget or beyond it, or that lower the precision
    /// of an explicitly requested f32 cache. The two engines are loaded sequentially.
    pub(crate) fn check_quality(&self, settings: &Settings, stop: &StopFlag) -> Result<(), String> {
        let mut options = self.options.clone();
        settings.apply(&mut options).map_err(|error| error.to_string())?;
        if self.options.cache_precision == Precision::F32 && options.cache_precision != Precision::F32 {
            return Err("it lowers cache_precision, which was set to f32".into());
        }
        let (old, new) = (self.precision, options.precision);
        if [old, self.options.precision, Precision::F32].contains(&new) {
            return Ok(());
        }
        let Some(budget) = self.quality_budget else {
            return Err(format!("it changes the precision from {old} to {new}, and no quality budget was given"));
        };
        let loss =
            (self.compute_log_perplexity(&options, stop)? - self.compute_log_perplexity(&self.options, stop)?).exp_m1();
        if loss <= budget {
            return Ok(());
        }
        let (loss, budget) = (loss * 100.0, budget * 100.0);
        Err(format!("perplexity at {new} is {loss:.2}% above that at {old}, and the quality budget is {budget:.2}%"))
    }

    /// The logarithm of the passage's perplexity.
    fn compute_log_perplexity(&self, options: &EngineOptions, stop: &StopFlag) -> Result<f64, String> {
        let score = || -> Result<f64, Box<dyn std::error::Error>> {
            let mut options = options.clone();
            options.packed_cache = None;
            let engine = Engine::load(&self.model.to_string_lossy(), &options)?;
            let (prefix, tokens) = (engine.tokenize("")?, engine.tokenize(PASSAGE)?);
            let prefix = if tokens.starts_with(&prefix) { &prefix[..] } else { &[] };
            let mut logprobs = Vec::new();
            for chunk in tokens[prefix.len()..].chunks(CHUNK_TOKENS.min(engine.info().max_seq / 2)) {
                if stop.is_stopped() {
                    return Err("it was stopped".into());
                }
                let mut request = Request::tokens([prefix, chunk].concat());
                (request.max_tokens, request.prompt_logprobs) = (Some(0), true);
                let scored = engine.generate(request)?.wait()?.prompt_logprobs;
                logprobs.extend(scored.iter().filter_map(|token| token.logprob).map(f64::from));
            }
            Ok(-logprobs.iter().sum::<f64>() / logprobs.len() as f64)
        };
        score().map_err(|error| format!("its perplexity could not be measured: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::space;
    use super::*;

    fn check(start: &str, budget: Option<f64>, settings: &str) -> Result<(), String> {
        space(start, budget).check_quality(&settings.parse().unwrap(), &StopFlag::default())
    }

    #[test]
    fn precision_is_lowered_only_within_the_quality_budget() {
        assert_eq!(check("", None, "threads=1,precision=bf16"), Ok(()));
        assert!(check("", None, "precision=int8").unwrap_err().contains("no quality budget"));
        assert!(check("precision=f32", None, "precision=auto").unwrap_err().contains("no quality budget"));
        let error = check("cache_precision=f32", None, "cache_precision=f16").unwrap_err();
        assert!(error.contains("lowers cache_precision"));

        let space = space("threads=1", None);
        let mut int4 = space.options.clone();
        int4.precision = Precision::Int4;
        let [rounded, exact] =
            [&int4, &space.options].map(|options| space.compute_log_perplexity(options, &StopFlag::default()).unwrap());
        let loss = (rounded - exact).exp_m1();
        assert_ne!(loss, 0.0);
        assert_eq!(check("threads=1", Some(loss + 1e-4), "precision=int4"), Ok(()));
        assert!(check("threads=1", Some(loss - 1e-4), "precision=int4").unwrap_err().contains("perplexity at int4"));
    }
}
