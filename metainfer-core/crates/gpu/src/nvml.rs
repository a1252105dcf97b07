//! Queries every physical GPU through NVML, which is loaded at run time.

use std::process::{Command, Stdio};

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml, cuda_driver_version_major, cuda_driver_version_minor};
use sysinfo::System;

use super::{Card, Memory};

/// A physical GPU, as opposed to a MIG instance.
#[derive(Clone, Debug)]
pub(super) struct PhysicalGpu {
    pub gpu: Card,
    pub core_count: Option<u32>,
    /// `Some` if MIG is enabled. CUDA then cannot use the GPU itself.
    pub mig_instances: Option<Vec<Card>>,
}

pub(super) struct NvmlSnapshot {
    /// In PCI bus order.
    pub physical_gpus: Vec<PhysicalGpu>,
    pub driver: Option<String>,
    pub cuda: Option<String>,
}

/// The reason that no GPU is available, and whether a driver is installed but fails.
pub(super) fn describe_error(error: NvmlError) -> (String, bool) {
    match error {
        NvmlError::LibloadingError(_) => ("no NVIDIA driver is installed".into(), false),
        NvmlError::DriverNotLoaded => ("the NVIDIA driver is not loaded".into(), false),
        NvmlError::LibRmVersionMismatch => {
            ("the NVIDIA driver and its library differ in version; a reboot usually fixes that".into(), true)
        }
        other => (format!("the NVIDIA driver does not respond: {other}"), true),
    }
}

pub(super) fn query_snapshot() -> Result<NvmlSnapshot, NvmlError> {
    let nvml = Nvml::init()?;
    let mut physical_gpus = Vec::new();
    for index in 0..nvml.device_count()? {
        match nvml.device_by_index(index) {
            Ok(device) => physical_gpus.push(query_physical_gpu(&device)),
            // In a container, the count includes GPUs assigned to other containers. CUDA skips them too.
            Err(NvmlError::NoPermission) => {}
            Err(error) => tracing::warn!("skipping GPU {index}: {error}"),
        }
    }
    let format_version =
        |version| format!("{}.{}", cuda_driver_version_major(version), cuda_driver_version_minor(version));
    Ok(NvmlSnapshot {
        physical_gpus,
        driver: nvml.sys_driver_version().ok(),
        cuda: nvml.sys_cuda_driver_version().ok().map(format_version),
    })
}

fn query_physical_gpu(device: &Device<'_>) -> PhysicalGpu {
    let parent = query_gpu(device);
    let mig_instances = device.mig_mode().is_ok_and(|mode| mode.current != 0).then(|| {
        // The count is the number of instance slots, and any slot may be empty.
        let indices = 0..device.mig_device_count().unwrap_or(0);
        let mig_instances = indices.filter_map(|index| device.mig_device_by_index(index).ok());
        mig_instances
            .map(|instance| Card { compute_capability: parent.compute_capability, ..query_gpu(&instance) })
            .collect()
    });
    PhysicalGpu { gpu: parent, core_count: device.num_cores().ok(), mig_instances }
}

fn query_gpu(device: &Device<'_>) -> Card {
    let uuid = device.uuid().ok();
    let memory = match device.memory_info() {
        Ok(info) if info.total > 0 => {
            Some(Memory { total_mib: info.total >> 20, free_mib: info.free >> 20, unified: false })
        }
        Ok(_) | Err(NvmlError::NotSupported) => Some(query_host_memory()),
        Err(NvmlError::FailedToLoadSymbol(_) | NvmlError::FunctionNotFound) => {
            uuid.as_deref().and_then(query_smi_memory)
        }
        Err(_) => None,
    };
    let capability = device.cuda_compute_capability().ok();
    Card {
        name: device.name().unwrap_or_else(|_| "NVIDIA GPU".into()),
        uuid,
        memory,
        compute_capability: capability.map(|version| (version.major.unsigned_abs(), version.minor.unsigned_abs())),
    }
}

fn query_host_memory() -> Memory {
    let mut system = System::new();
    system.refresh_memory();
    Memory { total_mib: system.total_memory() >> 20, free_mib: system.available_memory() >> 20, unified: true }
}

/// Drivers before 510 lack the only memory call that nvml-wrapper makes, but their `nvidia-smi` uses the older one.
fn query_smi_memory(uuid: &str) -> Option<Memory> {
    let query = ["--query-gpu=memory.total,memory.free", "--format=csv,noheader,nounits", "-i", uuid];
    let output = Command::new("nvidia-smi").args(query).stdin(Stdio::null()).output().ok()?;
    let (total, free) = str::from_utf8(&output.stdout).ok()?.split_once(',')?;
    Some(Memory { total_mib: total.trim().parse().ok()?, free_mib: free.trim().parse().ok()?, unified: false })
}
