//! Detects the GPUs that this process may use.

use std::cmp::Reverse;

use super::{Card, DetectOptions, Memory, Tier, choose_tier, nvml, visible};

/// The GPUs that this process may use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gpus {
    /// In CUDA's order, so that `cuda:N` is `cards[N]`.
    pub cards: Vec<Card>,
    /// The driver's version, such as `550.54.15`.
    pub driver: Option<String>,
    /// The highest CUDA version that the driver supports, such as `12.4`.
    pub cuda: Option<String>,
    /// The reason that no GPU is available.
    pub absence: Option<String>,
    /// A driver is installed, but fails.
    #[doc(hidden)]
    pub has_driver_error: bool,
}

impl Gpus {
    /// Queries the NVIDIA driver. Without a driver the result has no GPUs, which is not an error.
    pub fn detect(options: &DetectOptions) -> Self {
        let nvml::NvmlSnapshot { physical_gpus, driver, cuda } = match nvml::query_snapshot() {
            Ok(snapshot) => snapshot,
            Err(error) => {
                let (reason, has_driver_error) = nvml::describe_error(error);
                return Self { absence: Some(reason), has_driver_error, ..Self::default() };
            }
        };
        let has_physical_gpus = !physical_gpus.is_empty();
        let cards = visible::select_visible_gpus(physical_gpus, options);
        let absence = cards.is_empty().then(|| match &options.visible_devices {
            Some(list) if has_physical_gpus => {
                format!("CUDA_VISIBLE_DEVICES is {list:?}, which leaves no GPU visible")
            }
            _ => "the NVIDIA driver reports no GPU that this process may use".to_owned(),
        });
        Self { cards, driver, cuda, absence, has_driver_error: false }
    }

    /// A hypothetical machine with one idle GPU of each size in `memory_mib`, for planning.
    pub fn supposing(memory_mib: &[u64]) -> Self {
        let gpu = |&mib: &u64| Card {
            name: format!("a GPU with {mib} MiB"),
            uuid: None,
            memory: Some(Memory { total_mib: mib, free_mib: mib, unified: false }),
            compute_capability: None,
        };
        Self { cards: memory_mib.iter().map(gpu).collect(), ..Self::default() }
    }

    /// The same GPUs with all memory free.
    #[doc(hidden)]
    pub fn to_idle(&self) -> Self {
        let mut gpus = self.clone();
        gpus.cards.iter_mut().flat_map(|gpu| &mut gpu.memory).for_each(|memory| memory.free_mib = memory.total_mib);
        gpus
    }

    /// The first of the GPUs with the most memory.
    #[doc(hidden)]
    pub fn find_largest(&self) -> Option<&Card> {
        self.cards.iter().min_by_key(|gpu| Reverse(gpu.total_mib()))
    }

    /// The tier of the largest GPU, or the smallest tier if there is none.
    pub fn tier(&self) -> Tier {
        choose_tier(self.find_largest().map_or(0, Card::total_mib))
    }
}
