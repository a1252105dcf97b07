//! The settings that apply only to GPUs.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

/// The limits that size a GPU decoder's buffers, and the choice of its kernels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuOptions {
    /// The maximum number of tokens in a step.
    pub max_step_tokens: usize,
    /// The maximum number of segments in a step.
    pub max_segments: usize,
    /// The maximum length of a sequence.
    pub max_positions: usize,
    /// Caches compiled kernels and searched tilings.
    pub cache_directory: Option<PathBuf>,
    /// Keeps a host copy of quantized matrices for `Weights::get_newly_packed`.
    pub keep_packed_weights: bool,
    /// How the tensor-core product is tiled.
    pub tiling: TilingMode,
    /// Features that are not used even where the GPU supports them.
    pub disabled_features: Vec<GpuFeature>,
    /// Times every launch, without graphs, and writes the totals to this file when the decoder is dropped.
    pub profile_path: Option<PathBuf>,
}

impl Default for GpuOptions {
    fn default() -> Self {
        Self {
            max_step_tokens: 512,
            max_segments: 16,
            max_positions: 4096,
            cache_directory: None,
            keep_packed_weights: false,
            tiling: TilingMode::Default,
            disabled_features: Vec::new(),
            profile_path: None,
        }
    }
}

/// A fast path that has a slower replacement. The self-check at load disables one that gives wrong results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GpuFeature {
    /// Products on tensor cores. The replacement sums in f32 registers.
    TensorCoreLinear,
    /// Flash attention on tensor cores. The replacement handles one query per cube.
    TensorCoreAttention,
    /// cuBLAS for steps of more than 64 tokens.
    Cublas,
    /// Replay of steps of up to 64 tokens as CUDA graphs.
    Graphs,
    /// Programmatic dependent launch (sm_90 and later): a kernel prefetches weights while its predecessor runs.
    DependentLaunch,
}

impl GpuFeature {
    /// Every feature.
    pub const ALL: [Self; 5] =
        [Self::TensorCoreLinear, Self::TensorCoreAttention, Self::Cublas, Self::Graphs, Self::DependentLaunch];

    /// The feature's name in settings and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::TensorCoreLinear => "tensor-core-linear",
            Self::TensorCoreAttention => "tensor-core-attention",
            Self::Cublas => "cublas",
            Self::Graphs => "graphs",
            Self::DependentLaunch => "dependent-launch",
        }
    }
}

/// The shape of a cube of the tensor-core product, written `WARPSxTILESxSTAGES`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Warps in a cube.
    pub(crate) warp_count: usize,
    /// Tiles of 16 outputs per warp.
    pub(crate) tile_count: usize,
    /// Chunks of 128 inputs in the shared-memory pipeline.
    pub(crate) stage_count: usize,
}

impl Tiling {
    /// The tilings that the search times, and the only ones that can be named.
    pub const CANDIDATES: [Self; 6] = [
        Self::new(4, 1, 3),
        Self::new(4, 1, 2),
        Self::new(4, 1, 5),
        Self::new(2, 1, 4),
        Self::new(4, 2, 2),
        Self::new(4, 2, 4),
    ];

    /// The candidate that fits the shared memory of every supported GPU.
    #[cfg(feature = "gpu")]
    pub(crate) const SMALLEST: Self = Self::new(4, 1, 2);

    /// The candidate to use without a search, for cubes that take `block_rows` rows.
    #[cfg(feature = "gpu")]
    pub(crate) fn get_default(is_quantized: bool, block_rows: usize) -> Self {
        match (is_quantized, block_rows) {
            (false, ..=32) => Self::new(4, 1, 3),
            (true, ..=16) => Self::new(4, 1, 5),
            _ => Self::new(4, 2, 2),
        }
    }

    const fn new(warp_count: usize, tile_count: usize, stage_count: usize) -> Self {
        Self { warp_count, tile_count, stage_count }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}x{}x{}", self.warp_count, self.tile_count, self.stage_count)
    }
}

/// How the tiling of each product is chosen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum TilingMode {
    /// Times the candidates at load, unless the result is cached.
    #[default]
    Search,
    /// Derives it from the GPU's multiprocessor count and shared memory.
    Default,
    /// Uses this tiling wherever it fits the GPU's shared memory.
    Fixed(Tiling),
}

impl TilingMode {
    /// Every mode.
    pub fn list_all() -> impl Iterator<Item = Self> {
        [Self::Search, Self::Default].into_iter().chain(Tiling::CANDIDATES.map(Self::Fixed))
    }
}

impl fmt::Display for TilingMode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Search => formatter.write_str("search"),
            Self::Default => formatter.write_str("default"),
            Self::Fixed(tiling) => tiling.fmt(formatter),
        }
    }
}

impl FromStr for TilingMode {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::list_all().find(|mode| mode.to_string().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            let names: Vec<String> = Self::list_all().map(|mode| mode.to_string()).collect();
            format!("expected one of {}, not `{text}`", names.join(", "))
        })
    }
}
