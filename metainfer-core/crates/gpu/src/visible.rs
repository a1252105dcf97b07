//! Maps the physical GPUs that NVML lists to CUDA device ordinals. NVML ignores CUDA's environment variables.

use std::cmp::Reverse;

use super::nvml::PhysicalGpu;
use super::{Card, DetectOptions};

pub(super) fn select_visible_gpus(mut physical_gpus: Vec<PhysicalGpu>, options: &DetectOptions) -> Vec<Card> {
    if !options.bus_order {
        // NVIDIA does not publish how it ranks GPUs. The sort is stable, so equal ones keep their order.
        physical_gpus
            .sort_by_key(|physical_gpu| Reverse((physical_gpu.gpu.compute_capability, physical_gpu.core_count)));
    }
    let selected: Vec<PhysicalGpu> = match &options.visible_devices {
        // The list ends at the first entry that names no GPU.
        Some(list) => list.split(',').map_while(|entry| find_by_index_or_uuid(&physical_gpus, entry.trim())).collect(),
        None => physical_gpus,
    };
    // A process gets one MIG instance, and then no whole GPU.
    if let Some(instance) = selected.iter().find_map(|physical_gpu| physical_gpu.mig_instances.as_ref()?.first()) {
        return vec![instance.clone()];
    }
    let mut gpus = Vec::new();
    for physical_gpu in selected.into_iter().filter(|physical_gpu| physical_gpu.mig_instances.is_none()) {
        // CUDA rejects the entire list if it names a GPU twice.
        if physical_gpu.gpu.uuid.is_some() && gpus.contains(&physical_gpu.gpu) {
            return Vec::new();
        }
        gpus.push(physical_gpu.gpu);
    }
    gpus
}

/// The GPU that matches an index or a UUID prefix, with only the matching MIG instance.
fn find_by_index_or_uuid(physical_gpus: &[PhysicalGpu], entry: &str) -> Option<PhysicalGpu> {
    if let Ok(index) = entry.parse::<usize>() {
        return physical_gpus.get(index).cloned();
    }
    // Drivers before 470 name an instance `MIG-<GPU UUID>/<instance>/<part>`.
    let uuid_prefix = entry.strip_prefix("MIG-").filter(|rest| rest.starts_with("GPU-"));
    let uuid_prefix = uuid_prefix.and_then(|rest| rest.split('/').next()).unwrap_or(entry);
    let matches_uuid = |gpu: &Card| {
        uuid_prefix.len() > "GPU-".len() && gpu.uuid.as_ref().is_some_and(|uuid| uuid.starts_with(uuid_prefix))
    };
    let mut matches = Vec::new();
    for physical_gpu in physical_gpus {
        matches.extend(matches_uuid(&physical_gpu.gpu).then(|| physical_gpu.clone()));
        let mig_instances = physical_gpu.mig_instances.iter().flatten().filter(|instance| matches_uuid(instance));
        matches.extend(
            mig_instances
                .map(|instance| PhysicalGpu { mig_instances: Some(vec![instance.clone()]), ..physical_gpu.clone() }),
        );
    }
    matches.pop().filter(|_| matches.is_empty())
}
