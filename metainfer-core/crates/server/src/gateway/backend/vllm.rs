//! `engine = "vllm"`: runs vLLM if it is installed and the model gets a large GPU or several GPUs.

use std::cmp::Reverse;

use metainfer_gpu::{DetectOptions, Gpus, SizeTier};

use super::child_arguments::Flags;
use super::child_model::{ChildArguments, locate_metadata};
use super::vllm_parsers::{choose_reasoning_parser, choose_tool_parser, read_chat_template};
use super::{BackendFactory, StartError};
use crate::config::{Model, Runner};
use crate::upstream::Spec;

/// vLLM's own default is up to 1,024, for which a hybrid model cannot allocate its recurrent states.
const UNPLANNED_MAX_BATCH: usize = 64;
/// vLLM's default, which leaves room for CUDA graphs.
const DEFAULT_MEMORY_PERCENT: u64 = 92;
/// vLLM checks the free memory after it has created its CUDA and NCCL contexts.
const CONTEXT_MIB: u64 = 1024;
const TENSOR_PARALLEL: &[&str] = &["tensor-parallel-size", "tp"];
const OTHER_PARALLEL: [&[&str]; 4] = [
    &["pipeline-parallel-size", "pp"],
    &["data-parallel-size", "dp"],
    &["prefill-context-parallel-size", "pcp"],
    &["nnodes", "n"],
];

/// The memory plan at the checkpoint's precision, which vLLM uses.
#[derive(Clone)]
struct Plan {
    gpu_indices: Vec<usize>,
    fits: bool,
    /// The built-in engine cannot run the model.
    requires_vllm: bool,
    max_seq: usize,
    max_batch: usize,
    /// On each GPU.
    memory_mib: u64,
}

/// The engine keys of the model's table, which also apply without a plan.
#[derive(Clone, Copy, Default)]
struct Limits {
    gpu_index: Option<usize>,
    max_seq: Option<usize>,
    max_batch: Option<usize>,
}

/// How to start vLLM for `model`, or the reason that the built-in engine should run it.
pub(super) fn build_spec(factory: &BackendFactory, model: &Model) -> Result<Spec, StartError> {
    let Runner::Vllm { program: Some(program), arguments } = &model.runner else {
        return Err(StartError::VllmNotInstalled);
    };
    let ChildArguments { flags, template, .. } = ChildArguments::read(model);
    let directory =
        factory.locate_for_child(model).or_else(|| Some(locate_metadata(model, &model.location()?, &flags)?.0));
    let template = template.or_else(|| read_chat_template(&directory?));

    let (gpus, limits) = (Gpus::detect(&model.gpus), get_limits(model));
    if let Some(index) = limits.gpu_index.filter(|&index| index >= gpus.cards.len()) {
        return Err(StartError::GpuNotVisible { index, gpu_count: gpus.cards.len() });
    }
    let mut plan = compute_plan(factory, model, &gpus, limits);
    match plan.as_ref().map(|plan| check_plan(&gpus, plan)) {
        // The built-in engine is no alternative, so vLLM runs wherever it can.
        Some(Err(_)) if flags.find_vllm_output_flag().is_some() => {
            plan = plan.filter(|plan| plan.fits && !plan.gpu_indices.is_empty());
        }
        Some(Err(_)) if plan.as_ref().is_some_and(|plan| plan.requires_vllm) => {
            plan = plan.filter(|plan| !plan.gpu_indices.is_empty());
        }
        Some(Err(reason)) => return Err(reason),
        _ => {}
    }
    let gpu_indices = select_gpus(&gpus, plan.as_ref(), limits, &flags);

    let mut argv = vec![program.to_string_lossy().into_owned()];
    argv.extend(["serve", "{path}", "--host", "127.0.0.1", "--port", "{port}"].map(str::to_owned));
    let memory_percent = compute_memory_percent(&gpus, &gpu_indices, plan.as_ref().map_or(0, |plan| plan.memory_mib));
    argv.extend(list_size_arguments(plan.as_ref(), limits, memory_percent, &flags));
    argv.extend(list_parser_arguments(template.as_deref().unwrap_or_default(), &flags));
    argv.extend(arguments.iter().cloned());
    let mut spec = Spec::new(model, argv);
    if !gpu_indices.is_empty() {
        let mut all_in_bus_order = DetectOptions::default();
        all_in_bus_order.bus_order = true;
        let bus_gpus = Gpus::detect(&all_in_bus_order);
        spec.variables.extend(list_device_variables(&gpus, &bus_gpus, &gpu_indices, &model.gpus));
    }
    Ok(spec)
}

fn check_plan(gpus: &Gpus, plan: &Plan) -> Result<(), StartError> {
    if plan.gpu_indices.len() < 2 && gpus.tier().size_tier < SizeTier::Xlarge {
        return Err(StartError::GpuTooSmallForVllm);
    }
    if !plan.fits {
        return Err(StartError::TooLargeForVllm);
    }
    Ok(())
}

/// Empty where `vllm_args` place the workers in a way that is not modelled here. vLLM then sees every GPU.
fn select_gpus(gpus: &Gpus, plan: Option<&Plan>, limits: Limits, flags: &Flags) -> Vec<usize> {
    let is_parallel = |names: &&[&str]| flags.get_value(names).is_some_and(|size| size != "1");
    if flags.contains(&["device-ids"]) || OTHER_PARALLEL.iter().any(is_parallel) {
        return Vec::new();
    }
    let planned = plan.map_or_else(|| limits.gpu_index.into_iter().collect(), |plan| plan.gpu_indices.clone());
    let count = flags.get_value(TENSOR_PARALLEL).map_or(planned.len().max(1), |size| size.parse().unwrap_or(0));
    if count == planned.len() {
        return planned;
    }
    let mut indices: Vec<_> = (0..gpus.cards.len()).collect();
    indices.sort_by_key(|&index| Reverse(gpus.cards[index].memory.map(|memory| memory.free_mib)));
    indices.get(..count).unwrap_or_default().to_vec()
}

/// CUDA's default order is unpublished, so GPUs are numbered as NVML lists them in `bus_gpus`. An inherited
/// `CUDA_VISIBLE_DEVICES` keeps its own numbering, so that the child cannot get a GPU outside it.
fn list_device_variables(
    gpus: &Gpus,
    bus_gpus: &Gpus,
    indices: &[usize],
    options: &DetectOptions,
) -> Vec<(&'static str, String)> {
    let find_bus_index = |&index: &usize| {
        let uuid = gpus.cards[index].uuid.as_ref().filter(|uuid| !uuid.starts_with("MIG-"))?;
        Some(bus_gpus.cards.iter().position(|gpu_info| gpu_info.uuid.as_ref() == Some(uuid))?.to_string())
    };
    let bus_indices: Option<Vec<_>> = indices.iter().map(find_bus_index).collect();
    match bus_indices.filter(|_| options.visible_devices.is_none()) {
        Some(entries) => vec![("CUDA_VISIBLE_DEVICES", entries.join(",")), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())],
        None => vec![("CUDA_VISIBLE_DEVICES", format_visible_devices(gpus, indices, options))],
    }
}

/// Indices where possible, because older vLLM releases fail on a UUID.
fn format_visible_devices(gpus: &Gpus, indices: &[usize], options: &DetectOptions) -> String {
    let entries = indices.iter().map(|&index| {
        let instance = gpus.cards[index].uuid.as_deref().filter(|uuid| uuid.starts_with("MIG-"));
        let inherited = options.visible_devices.as_ref().and_then(|list| list.split(',').nth(index));
        instance.or(inherited).map_or_else(|| index.to_string(), |entry| entry.trim().to_owned())
    });
    entries.collect::<Vec<_>>().join(",")
}

/// vLLM fails to start unless this percentage of each GPU's total memory is free.
fn compute_memory_percent(gpus: &Gpus, indices: &[usize], planned_mib: u64) -> Option<u64> {
    let memories = indices.iter().filter_map(|&index| gpus.cards[index].memory).filter(|memory| memory.total_mib > 0);
    let percents = memories.map(|memory| {
        let available = memory.free_mib.saturating_sub(CONTEXT_MIB) * 100 / memory.total_mib;
        let required = (planned_mib.saturating_sub(CONTEXT_MIB) * 100).div_ceil(memory.total_mib);
        available.clamp(1, required.max(DEFAULT_MEMORY_PERCENT))
    });
    percents.min()
}

fn list_size_arguments(plan: Option<&Plan>, limits: Limits, memory_percent: Option<u64>, flags: &Flags) -> Vec<String> {
    let max_batch = plan.map(|plan| plan.max_batch).or(limits.max_batch).unwrap_or(UNPLANNED_MAX_BATCH);
    let max_seq = plan.map(|plan| plan.max_seq).or(limits.max_seq);
    let utilization = memory_percent.map(|percent| format!("0.{percent:02}"));
    let sizes: [(&[&str], _); 4] = [
        (TENSOR_PARALLEL, plan.map(|plan| plan.gpu_indices.len().to_string())),
        (&["max-model-len"], max_seq.map(|tokens| tokens.to_string())),
        (&["max-num-seqs"], Some(max_batch.to_string())),
        (&["gpu-memory-utilization", "device-memory-utilization"], utilization),
    ];
    let unset = sizes.into_iter().filter(|(names, _)| !flags.contains(names));
    unset.filter_map(|(names, value)| Some([format!("--{}", names[0]), value?])).flatten().collect()
}

/// Without a tool-call parser, vLLM rejects every request that offers tools.
fn list_parser_arguments(template: &str, flags: &Flags) -> Vec<String> {
    let mut arguments = Vec::new();
    let (tool_parser, has_own_parser) = (choose_tool_parser(template), flags.contains(&["tool-call-parser"]));
    if (tool_parser.is_some() || has_own_parser) && !flags.contains(&["enable-auto-tool-choice"]) {
        arguments.push("--enable-auto-tool-choice");
    }
    if let Some(parser) = tool_parser.filter(|_| !has_own_parser) {
        arguments.extend(["--tool-call-parser", parser]);
    }
    if let Some(parser) = choose_reasoning_parser(template).filter(|_| !flags.contains(&["reasoning-parser"])) {
        arguments.extend(["--reasoning-parser", parser]);
    }
    arguments.into_iter().map(str::to_owned).collect()
}

#[cfg(feature = "engine")]
fn get_limits(model: &Model) -> Limits {
    let options = &model.settings.options;
    let gpu_index = if let metainfer_engine::Device::Cuda(index) = options.device { Some(index) } else { None };
    Limits { gpu_index, max_seq: options.max_seq, max_batch: options.max_batch }
}

#[cfg(not(feature = "engine"))]
fn get_limits(_: &Model) -> Limits {
    Limits::default()
}

/// `None` if the model's config or safetensors headers cannot be read.
#[cfg(feature = "engine")]
fn compute_plan(factory: &BackendFactory, model: &Model, gpus: &Gpus, limits: Limits) -> Option<Plan> {
    let mut options = factory.get_plan_options(model);
    options.device = limits.gpu_index.map_or(metainfer_engine::Device::Auto, metainfer_engine::Device::Cuda);
    let saved = metainfer_engine::Engine::plan_as_saved(&model.location()?, &options, gpus).ok()?;
    let (plan, requires_vllm) = (saved.plan, saved.requires_vllm);
    let (fits, memory_mib) = (plan.fits(), (plan.total_bytes() >> 20) as u64);
    let (max_seq, max_batch) = (plan.max_seq, plan.max_batch);
    Some(Plan { gpu_indices: plan.cards, fits, requires_vllm, max_seq, max_batch, memory_mib })
}

#[cfg(not(feature = "engine"))]
fn compute_plan(_: &BackendFactory, _: &Model, _: &Gpus, _: Limits) -> Option<Plan> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gateway::backend::child_arguments::tests::parse_flags;

    fn create_plan(gpu_indices: &[usize], fits: bool) -> Plan {
        let gpu_indices = gpu_indices.to_vec();
        Plan { gpu_indices, fits, requires_vllm: false, max_seq: 8192, max_batch: 3, memory_mib: 20_000 }
    }

    #[test]
    fn vllm_is_chosen_for_a_large_gpu_or_for_several_and_only_if_the_model_fits() {
        let check =
            |mib: &[u64], indices: &[usize], fits| check_plan(&Gpus::supposing(mib), &create_plan(indices, fits));
        assert!(check(&[40_536], &[0], true).is_ok());
        assert!(check(&[24_564; 4], &[0, 1], true).is_ok());
        assert!(matches!(check(&[24_564; 2], &[0], true), Err(StartError::GpuTooSmallForVllm)));
        assert!(matches!(check(&[], &[], true), Err(StartError::GpuTooSmallForVllm)));
        assert!(matches!(check(&[81_559], &[0], false), Err(StartError::TooLargeForVllm)));
    }

    #[test]
    fn gpus_follow_the_plan_unless_vllm_args_need_others() {
        let mut gpus = Gpus::supposing(&[24_564; 4]);
        gpus.cards[0].memory.as_mut().unwrap().free_mib = 100;
        let plan = create_plan(&[3, 1], true);
        let cases: [(_, _, &[usize]); 6] = [
            (Some(&plan), "", &[3, 1]),
            (Some(&plan), "-tp 3", &[1, 2, 3]),
            (Some(&plan), "--tensor_parallel_size=8", &[]),
            (Some(&plan), "--pipeline-parallel-size 2", &[]),
            (None, "", &[1]),
            (None, "--device-ids 0", &[]),
        ];
        for (plan, line, expected) in cases {
            assert_eq!(select_gpus(&gpus, plan, Limits::default(), &parse_flags(line)), expected, "{line}");
        }
        let mut options = DetectOptions::default();
        options.visible_devices = Some("4, 5,6,GPU-ab".into());
        assert_eq!(format_visible_devices(&gpus, &[3, 1], &options), "GPU-ab,5");
        assert_eq!(format_visible_devices(&gpus, &[3, 1], &DetectOptions::default()), "3,1");
    }

    #[test]
    fn mixed_gpus_are_passed_by_their_bus_indices() {
        let mut bus_gpus = Gpus::supposing(&[24_564, 81_559]);
        bus_gpus.cards.iter_mut().for_each(|gpu_info| gpu_info.uuid = Some(format!("GPU-{}", gpu_info.total_mib())));
        let mut gpus = bus_gpus.clone();
        gpus.cards.reverse();
        let variables = list_device_variables(&gpus, &bus_gpus, &[0], &DetectOptions::default());
        assert_eq!(variables, [("CUDA_VISIBLE_DEVICES", "1".into()), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())]);
        let mut options = DetectOptions::default();
        options.visible_devices = Some("0".into());
        assert_eq!(list_device_variables(&gpus, &bus_gpus, &[0], &options), [("CUDA_VISIBLE_DEVICES", "0".into())]);
    }

    #[test]
    fn memory_utilization_covers_the_plan_and_fits_the_free_memory_of_every_gpu() {
        let mut gpus = Gpus::supposing(&[80_000; 2]);
        gpus.cards[1].memory.as_mut().unwrap().free_mib = 41_024;
        assert_eq!(compute_memory_percent(&gpus, &[0], 20_000), Some(92));
        assert_eq!(compute_memory_percent(&gpus, &[0], 77_024), Some(95));
        assert_eq!(compute_memory_percent(&gpus, &[0, 1], 20_000), Some(50));
        assert_eq!(compute_memory_percent(&gpus, &[], 0), None);
    }

    #[test]
    fn a_flag_in_vllm_args_replaces_the_generated_one() {
        let (plan, flags) = (create_plan(&[0, 1], true), parse_flags("--max_num_seqs=9 --tool-call-parser glm45"));
        let sizes = list_size_arguments(Some(&plan), Limits::default(), Some(7), &flags).join(" ");
        assert_eq!(sizes, "--tensor-parallel-size 2 --max-model-len 8192 --gpu-memory-utilization 0.07");
        assert_eq!(list_parser_arguments(r#"tools <tool_call> "name""#, &flags), ["--enable-auto-tool-choice"]);
    }
}
