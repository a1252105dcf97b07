//! GPU properties and detection options.

/// Selects the visible GPUs. The fields mirror CUDA's environment variables, so start from [`DetectOptions::from_env`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DetectOptions {
    /// Comma-separated indices or UUIDs, as in `CUDA_VISIBLE_DEVICES`. `None` selects every GPU, and an empty string
    /// none.
    pub visible_devices: Option<String>,
    /// Number GPUs in PCI bus order instead of fastest first.
    pub bus_order: bool,
}

impl DetectOptions {
    /// Reads `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER`.
    pub fn from_env() -> Self {
        Self::from_variables(|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    #[doc(hidden)]
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        Self {
            visible_devices: variable("CUDA_VISIBLE_DEVICES"),
            bus_order: variable("CUDA_DEVICE_ORDER").is_some_and(|order| order == "PCI_BUS_ID"),
        }
    }
}

/// A GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// Total memory.
    pub total_mib: u64,
    /// Unallocated memory.
    pub free_mib: u64,
    /// The GPU has no dedicated memory, so these are the host's values.
    pub unified: bool,
}

/// A GPU, or a MIG instance of one.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Card {
    /// Such as `NVIDIA GeForce RTX 4090`.
    pub name: String,
    /// Such as `GPU-8932f937-…`.
    pub uuid: Option<String>,
    /// `None` if the driver does not report it.
    pub memory: Option<Memory>,
    /// Major and minor.
    pub compute_capability: Option<(u32, u32)>,
}

impl Card {
    /// Whether it supports bfloat16 (Ampere and later). Assumed if the compute capability is unknown.
    pub fn has_bf16(&self) -> bool {
        self.compute_capability.is_none_or(|(major, _)| major >= 8)
    }

    #[doc(hidden)]
    pub fn total_mib(&self) -> u64 {
        self.memory.map_or(0, |memory| memory.total_mib)
    }
}
