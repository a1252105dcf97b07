//! Loading an engine, and its operations other than generation.

use std::sync::Arc;

use metainfer_cli::options::{BenchOverrides, PerplexityOverrides};
use metainfer_engine::{BenchReport, Engine, ModelInfo, PerplexityReport};
use metainfer_server::PreparationPool;
use metainfer_util::preparation::Interrupted;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::sync::watch;

use super::options::{EngineOptions, WithModel, WorkspaceChoice};
use super::runtime::handle::Resource;
use super::runtime::operation::{Created, operations};
use super::runtime::task::{block_on, block_unless_stopped};
use super::{Error, Job, Result, error};

operations! {
    "engine.load": Loading => load_engine,
    "engine.info"(): NonBlocking => |job| Ok(get_engine(job)?.engine.info().clone()),
    "engine.stats"(): NonBlocking => |job| Ok(get_engine(job)?.engine.stats()),
    "engine.tokenize"(text: String): Detachable =>
        |job| Ok(get_engine(job)?.prepare(job, text.len(), |engine| engine.tokenize(&text))??),
    "engine.detokenize"(tokens: Vec<u32>): Detachable => |job| Ok(get_engine(job)?.engine.detokenize(&tokens)?),
    "engine.bench": Detachable => run_benchmark,
    "engine.perplexity": Detachable => measure_perplexity,
}

pub(super) struct LoadedEngine {
    pub engine: Engine,
    /// Each of the engine's servers holds a receiver for as long as it runs.
    pub closing: watch::Sender<bool>,
    preparation_pool: PreparationPool,
}

impl Resource for LoadedEngine {
    fn name() -> &'static str {
        "engine"
    }

    fn close(&self) {
        self.closing.send_replace(true);
        self.engine.close();
        block_on(self.closing.closed());
    }
}

impl LoadedEngine {
    /// Runs `work`, which tokenizes about `request_bytes`, under the preparation budget and possibly more than once.
    pub fn prepare<T>(&self, job: &Job, request_bytes: usize, work: impl Fn(&Engine) -> T) -> Result<T> {
        let preparation = self.preparation_pool.run(request_bytes, job.stop_flag(), || work(&self.engine));
        match block_unless_stopped(job.stop_flag(), preparation) {
            Some(Ok(output)) => Ok(output),
            Some(Err(timeout @ Interrupted::TimedOut(_))) => Err(Error::new(error::INVALID_VALUE, timeout)),
            Some(Err(Interrupted::Cancelled)) | None => Err(Error::cancelled()),
        }
    }
}

pub(super) fn get_engine(job: &Job) -> Result<Arc<LoadedEngine>> {
    job.get_resource()
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct LoadOptions {
    #[serde(rename = "...engine")]
    engine: EngineOptions,
    #[serde(rename = "...workspace")]
    workspace: WorkspaceChoice,
    /// Whether to apply the workspace's tuned settings. Defaults to true.
    tuned: Option<bool>,
}

fn load_engine(
    job: &Job,
    WithModel { model, options }: WithModel<LoadOptions>,
) -> Result<Created<ModelInfo, LoadedEngine>> {
    let workspace = options.workspace.open(job)?;
    let explicit_names = options.tuned.unwrap_or(true).then(|| options.engine.overrides.list_names());
    let (engine, tuned) = metainfer_knowledge::loading::load(
        workspace.as_ref(),
        &model,
        &options.engine.resolve(),
        explicit_names.as_deref(),
        |progress| job.report_model_progress(progress),
    )?;
    if let Some(tuned) = tuned {
        let text =
            format!("using {}, tuned for {} by {} in {}", tuned.settings, tuned.goal, tuned.machine, tuned.round);
        job.report_progress("tuned", text, tuned);
    }
    let (closing, preparation_pool) = (watch::Sender::new(false), PreparationPool::default());
    Ok(Created(engine.info().clone(), LoadedEngine { engine, closing, preparation_pool }))
}

fn run_benchmark(job: &Job, workload: BenchOverrides) -> Result<BenchReport> {
    Ok(get_engine(job)?.engine.bench_until(&workload.resolve(), job.stop_flag())?)
}

#[derive(Deserialize, JsonSchema)]
struct PerplexityArguments {
    text: String,
    #[serde(rename = "...workload")]
    workload: PerplexityOverrides,
}

fn measure_perplexity(
    job: &Job,
    PerplexityArguments { text, workload }: PerplexityArguments,
) -> Result<PerplexityReport> {
    Ok(get_engine(job)?.engine.perplexity(&text, &workload.resolve(), |_, _| job.unwind_if_cancelled())?)
}
