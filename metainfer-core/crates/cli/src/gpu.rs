//! `metainfer gpu`: reports the GPUs, their tier and a model's memory plan, and writes the files for scripts.

use std::path::PathBuf;

use anyhow::{Error, Result};
use clap::Args;
use metainfer_engine::{DEFAULT_MAX_BATCH, Engine, LoadError, MemoryPlan};
use metainfer_gpu::{Card, Gpus, Report, Tier};
use metainfer_knowledge::coverage;
use metainfer_model::ModelError;
use metainfer_server::ServerOptions;
use serde_json::{Value, json};

use crate::model::EngineFlags;
use crate::output::{Exit, Output, log};
use crate::workspace::WorkspaceArg;

#[derive(Args)]
pub struct Gpu {
    /// Plan for a hypothetical GPU with this much memory. Repeat it for several GPUs
    #[arg(long, value_name = "N")]
    memory_mib: Vec<u64>,
    /// Plan the memory for this model. Additional models are only listed in .env.tune
    #[arg(long, value_name = "[NAME=]MODEL")]
    model: Vec<String>,
    /// Write gpu-env.json, tune-inference.json and .env.tune to this directory
    #[arg(long, value_name = "DIR")]
    write: Option<PathBuf>,
    /// INFER_HOST in .env.tune
    #[arg(long, default_value_t = ServerOptions::default().host)]
    host: String,
    /// INFER_PORT in .env.tune
    #[arg(long, default_value_t = ServerOptions::default().port)]
    port: u16,
    /// server_id in gpu-env.json [default: the host name]
    #[arg(long, value_name = "ID")]
    server_id: Option<String>,
    #[command(flatten)]
    workspace: WorkspaceArg,
    #[command(flatten)]
    flags: EngineFlags,
}

impl Gpu {
    pub fn run(self, output: Output) -> Result<Exit> {
        let mut options = self.flags.resolve();
        let gpus =
            if self.memory_mib.is_empty() { Gpus::detect(&options.gpus) } else { Gpus::supposing(&self.memory_mib) };
        let models = self.model.iter().map(|text| metainfer_gpu::parse_named_model(text).map_err(Error::msg));
        let models = models.collect::<Result<Vec<_>>>()?;
        let (mut plan, mut built_in_error) = (None, None);
        if let Some((_, model)) = models.first() {
            if let Some(workspace) = self.workspace.open_optional()? {
                options.recipes = coverage::recipes(&workspace)?;
            }
            plan = Some(match Engine::plan(model, &options, &gpus) {
                Err(error @ LoadError::Model(ModelError::Invalid { .. })) => {
                    built_in_error = Some(error.to_string());
                    let saved = Engine::plan_as_saved(model, &options, &gpus).ok();
                    saved.filter(|saved| saved.requires_vllm && !saved.plan.cards.is_empty()).ok_or(error)?.plan
                }
                planned => planned?,
            });
        }
        let mut report = plan.as_ref().map_or_else(|| Report::new(&gpus), |plan| plan.report(&gpus));
        (report.host, report.port, report.models) = (self.host, self.port, models);
        report.requires_vllm = built_in_error.is_some();
        report.saved_quantized |= report.requires_vllm;
        report.server_id = self.server_id.unwrap_or(report.server_id);

        let fit_error = plan.clone().filter(|plan| !plan.fits()).map(|plan| LoadError::DoesNotFit(Box::new(plan)));
        // Write no files for a model that does not fit, since scripts would then try to load it.
        let directory = self.write.filter(|_| fit_error.is_none());
        let mut document = match &directory {
            Some(directory) => report.write(directory)?,
            None => report.to_json(),
        };
        document["cards"] = gpus.cards.iter().map(gpu_to_json).collect();
        document["no_cards_because"] = json!(gpus.absence);
        document["plan"] = plan.as_ref().map(plan_to_json).into();
        if let Some(fit_error) = &fit_error {
            document["error"] = fit_error.to_string().into();
        }

        let mut lines = describe_gpus(&gpus);
        match (&plan, &built_in_error) {
            (Some(plan), Some(error)) => lines.extend(describe_vllm_plan(plan, error)),
            (plan, _) => {
                lines.extend(describe_tier(&report, plan.is_some(), options.max_batch));
                lines.extend(plan.iter().flat_map(describe_plan));
            }
        }
        lines.extend(directory.map(|directory| format!("files    written to {}", directory.display())));
        let exit = if fit_error.is_some() { Exit::Failure } else { Exit::Success };
        output.finish(&document, lines.join("\n"), exit)?;
        if let Some(fit_error) = fit_error {
            log(format_args!("error: {fit_error}"));
        }
        Ok(exit)
    }
}

fn to_mib(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

fn format_capability(gpu: &Card) -> Option<String> {
    gpu.compute_capability.map(|(major, minor)| format!("{major}.{minor}"))
}

fn gpu_to_json(gpu: &Card) -> Value {
    json!({
        "name": gpu.name,
        "uuid": gpu.uuid,
        "total_mib": gpu.memory.map(|memory| memory.total_mib),
        "free_mib": gpu.memory.map(|memory| memory.free_mib),
        "unified_memory": gpu.memory.is_some_and(|memory| memory.unified),
        "compute_capability": format_capability(gpu),
    })
}

fn describe_gpus(gpus: &Gpus) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, gpu) in gpus.cards.iter().enumerate() {
        let memory = gpu.memory.map_or("memory not reported by the driver".into(), |memory| {
            let shared = if memory.unified { ", shared with the CPU" } else { "" };
            format!("{} of {} MiB free{shared}", memory.free_mib, memory.total_mib)
        });
        let capability =
            format_capability(gpu).map(|version| format!(", compute capability {version}")).unwrap_or_default();
        lines.push(format!("{:8} {}: {memory}{capability}", format!("cuda:{index}"), gpu.name));
    }
    lines.extend(gpus.absence.iter().map(|reason| format!("cards    none, so models run on the CPU: {reason}")));
    let cuda = gpus.cuda.as_ref().map(|cuda| format!(", for CUDA up to {cuda}")).unwrap_or_default();
    lines.extend(gpus.driver.iter().map(|driver| format!("driver   {driver}{cuda}")));
    lines
}

/// Without a plan, the tier's limits are advice for scripts. `serve` never uses them.
fn describe_tier(report: &Report, has_plan: bool, explicit_max_batch: Option<usize>) -> Vec<String> {
    let Tier { size_tier, max_batch, max_seq, .. } = report.tier;
    let limits = format!("{}, {max_batch} at once, context of {max_seq} tokens", report.describe_quantization());
    if has_plan {
        vec![format!("tier     {size_tier}: {limits}")]
    } else if report.gpus.cards.is_empty() {
        let max_batch = explicit_max_batch.unwrap_or(DEFAULT_MAX_BATCH);
        let limits = format!("the model's own precision and context where memory allows, {max_batch} at once");
        vec![format!("tier     {size_tier}"), format!("serve    {limits}; --model shows them")]
    } else {
        let advice = format!("tier     {size_tier}: {limits}, as reported to scripts for a 7B model");
        vec![advice, "serve    fits the precision and the limits to each model; --model shows them".into()]
    }
}

fn describe_vllm_plan(plan: &MemoryPlan, built_in_error: &str) -> Vec<String> {
    let (gpu_count, total_mib, weight_mib) = (plan.cards.len(), to_mib(plan.total_bytes()), to_mib(plan.weight_bytes));
    vec![
        format!("plan     as saved, {} at once, context of {} tokens", plan.max_batch, plan.max_seq),
        format!("MiB      {total_mib} on each GPU, of which weights {weight_mib}"),
        format!(
            "engine   vLLM with --tensor-parallel-size {gpu_count}, as the built-in engine refuses {built_in_error}"
        ),
    ]
}

fn plan_to_json(plan: &MemoryPlan) -> Value {
    json!({
        "fits": plan.fits(),
        "device": plan.device.to_string(),
        "cards": plan.cards,
        "precision": plan.precision.to_string(),
        "saved_bits": plan.saved_bits,
        "max_batch": plan.max_batch,
        "max_seq": plan.max_seq,
        "weights_mib": to_mib(plan.weight_bytes),
        "cache_mib": to_mib(plan.cache_bytes),
        "states_mib": to_mib(plan.state_bytes),
        "overhead_mib": to_mib(plan.overhead_bytes),
        "total_mib": to_mib(plan.total_bytes()),
        "free_mib": plan.free_bytes.map(|bytes| bytes >> 20),
        "missing_mib": to_mib(plan.missing_bytes()),
    })
}

fn describe_plan(plan: &MemoryPlan) -> Vec<String> {
    let [weights, cache, states, overhead] =
        [plan.weight_bytes, plan.cache_bytes, plan.state_bytes, plan.overhead_bytes].map(to_mib);
    let saved = plan.saved_bits.map(|bits| format!(" (saved at {bits} bits)")).unwrap_or_default();
    let mut lines = vec![
        format!("plan     {plan}"),
        format!("MiB      weights {weights}{saved}, cache {cache}, recurrent states {states}, overhead {overhead}"),
    ];
    if plan.cards.len() > 1 && plan.fits() {
        lines.push(format!(
            "engine   vLLM with --tensor-parallel-size {}, as it fits on no single GPU",
            plan.cards.len()
        ));
    }
    lines
}
