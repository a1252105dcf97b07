//! GPU detection, tiers and the memory plan.

use metainfer_engine::{Engine, LoadError};
use metainfer_gpu::{DetectOptions, Report, choose_tier};
use metainfer_knowledge::coverage;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::options::{EngineOptions, WithModel, WorkspaceChoice};
use super::runtime::operation::{Document, operations};
use super::values::{FilePath, set_fields};
use super::{Error, Job, Result};

operations! {
    "gpu.detect": Detachable => detect_gpus,
    "gpu.choose_tier"(memory_mib: u64): NonBlocking => |_| Ok(Tier::from(choose_tier(memory_mib))),
    "gpu.report": Graceful => create_report,
    "engine.plan": Detachable => plan_memory,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct GpuSelection {
    /// Assumes GPUs with these memory sizes instead of detecting the real ones.
    memory_mib: Option<MemorySizes>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a non-negative integer or a list of them")]
enum MemorySizes {
    One(u64),
    Many(Vec<u64>),
}

impl GpuSelection {
    fn resolve(&self) -> metainfer_gpu::Gpus {
        match &self.memory_mib {
            Some(MemorySizes::One(size)) => metainfer_gpu::Gpus::supposing(&[*size]),
            Some(MemorySizes::Many(sizes)) if !sizes.is_empty() => metainfer_gpu::Gpus::supposing(sizes),
            _ => metainfer_gpu::Gpus::detect(&DetectOptions::from_env()),
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Gpus {
    #[serde(rename = "cards")]
    devices: Vec<Gpu>,
    driver: Option<String>,
    cuda: Option<String>,
    /// The reason why no GPU was detected.
    #[serde(rename = "absence")]
    unavailable_reason: Option<String>,
    tier: Tier,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Gpu {
    name: String,
    uuid: Option<String>,
    memory: Option<GpuMemory>,
    compute_capability: Option<(u32, u32)>,
    has_bf16: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct GpuMemory {
    total_mib: u64,
    free_mib: u64,
    unified: bool,
}

/// The default serving settings for a size of GPU.
#[derive(Serialize, JsonSchema)]
pub(super) struct Tier {
    #[schemars(extend("enum" = ["small", "medium", "large", "xlarge"]))]
    size_tier: String,
    #[schemars(extend("enum" = ["fp32", "fp16", "int8", "int4"]))]
    quantization: String,
    max_batch: usize,
    max_seq: usize,
}

impl From<metainfer_gpu::Tier> for Tier {
    fn from(metainfer_gpu::Tier { size_tier, quantization, max_batch, max_seq, .. }: metainfer_gpu::Tier) -> Self {
        Self { size_tier: size_tier.to_string(), quantization: quantization.to_string(), max_batch, max_seq }
    }
}

fn detect_gpus(_: &Job, selection: GpuSelection) -> Result<Gpus> {
    let gpus = selection.resolve();
    let tier = gpus.tier().into();
    let devices = gpus.cards.into_iter().map(|gpu| Gpu {
        has_bf16: gpu.has_bf16(),
        name: gpu.name,
        uuid: gpu.uuid,
        memory: gpu.memory.map(|memory| GpuMemory {
            total_mib: memory.total_mib,
            free_mib: memory.free_mib,
            unified: memory.unified,
        }),
        compute_capability: gpu.compute_capability,
    });
    let devices = devices.collect();
    Ok(Gpus { devices, driver: gpus.driver, cuda: gpus.cuda, unavailable_reason: gpus.absence, tier })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct PlanOptions {
    #[serde(rename = "...engine")]
    engine: EngineOptions,
    #[serde(rename = "...workspace")]
    workspace: WorkspaceChoice,
    #[serde(rename = "...gpus")]
    gpus: GpuSelection,
}

impl PlanOptions {
    fn create_plan(self, job: &Job, model: &str, gpus: &metainfer_gpu::Gpus) -> Result<metainfer_engine::MemoryPlan> {
        let mut options = self.engine.resolve();
        if let Some(workspace) = self.workspace.open(job)? {
            options.recipes.extend(coverage::recipes(&workspace)?);
        }
        Ok(Engine::plan(model, &options, gpus)?)
    }
}

/// The memory that a model would need.
#[derive(Serialize, JsonSchema)]
pub(super) struct MemoryPlan {
    #[serde(flatten)]
    plan: metainfer_engine::MemoryPlan,
    fits: bool,
    total_bytes: usize,
    missing_bytes: usize,
    /// A human-readable summary.
    text: String,
}

fn plan_memory(job: &Job, WithModel { model, options }: WithModel<PlanOptions>) -> Result<MemoryPlan> {
    let gpus = options.gpus.resolve();
    let plan = options.create_plan(job, &model, &gpus)?;
    let (total_bytes, missing_bytes) = (plan.total_bytes(), plan.missing_bytes());
    Ok(MemoryPlan { fits: plan.fits(), total_bytes, missing_bytes, text: plan.to_string(), plan })
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct GpuReportOptions {
    /// A model whose memory plan is added to the report.
    #[schemars(extend("format" = "path"))]
    model: Option<String>,
    #[serde(rename = "...plan")]
    plan: PlanOptions,
    /// The directory to write the three report files to.
    write: Option<FilePath>,
    host: Option<String>,
    port: Option<u16>,
    server_id: Option<String>,
}

fn create_report(job: &Job, options: GpuReportOptions) -> Result<Document> {
    let gpus = options.plan.gpus.resolve();
    let mut report = Report::new(&gpus);
    if let Some(model) = options.model {
        let (name, model) = metainfer_gpu::parse_named_model(&model).map_err(Error::invalid)?;
        let plan = options.plan.create_plan(job, &model, &gpus)?;
        // Otherwise a script would go on to load a model that does not fit.
        if !plan.fits() {
            return Err(LoadError::DoesNotFit(Box::new(plan)).into());
        }
        let Report { host, port, server_id, .. } = report;
        report = Report { host, port, server_id, models: vec![(name, model)], ..plan.report(&gpus) };
    }
    set_fields!(options, report => host, port, server_id);
    Ok(Document(options.write.map_or_else(|| Ok(report.to_json()), |directory| report.write(directory.0))?))
}
