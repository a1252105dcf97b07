//! The caller's settings for a decoder: device, weight format, instruction set and KV cache size.

/// The in-memory format of weight matrices. Every format accumulates in f32 or exact integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// No rounding, including in the KV cache. Every other format uses an f16 KV cache by default.
    F32,
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// 8 bits, with an f16 scale for every 32 weights.
    Int8,
    /// 4 bits, with an f16 scale for every 32 weights.
    Int4,
}

/// The instruction set of the CPU kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum InstructionSet {
    /// Plain burn operations: slow, and the reference in tests.
    Reference,
    /// The packed kernels without SIMD intrinsics.
    Portable,
    /// AVX2, FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// AVX-512 with integer dot products.
    Avx512Vnni,
    /// AVX-512 with integer and bfloat16 dot products.
    Avx512Bf16,
    /// 64-bit Arm.
    Neon,
    /// 64-bit Arm with integer dot products.
    NeonDot,
}

impl InstructionSet {
    /// All instruction sets, slowest first.
    pub const ALL: [Self; 8] = [
        Self::Reference,
        Self::Portable,
        Self::Avx2,
        Self::Avx512,
        Self::Avx512Vnni,
        Self::Avx512Bf16,
        Self::Neon,
        Self::NeonDot,
    ];

    /// The name in settings and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Reference => "reference",
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Neon => "neon",
            Self::NeonDot => "neon-dot",
        }
    }
}

/// The compute device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The CPU, with the instruction set in `Settings::kernels`.
    Cpu,
    /// An NVIDIA GPU, by CUDA device index.
    Cuda(usize),
    /// The best adapter that wgpu finds.
    Wgpu,
}

impl Device {
    /// The error for a GPU whose Cargo feature is disabled.
    pub(crate) fn create_missing_feature_error(self) -> crate::ComputeError {
        let feature = if self == Self::Wgpu { "wgpu" } else { "cuda" };
        crate::ComputeError::Device(format!("this build has no {feature} kernels; build with `--features {feature}`"))
    }
}

/// The settings of a decoder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The compute device.
    pub device: Device,
    /// The format of the weight matrices.
    pub format: WeightFormat,
    /// The instruction set of the CPU kernels.
    pub kernels: InstructionSet,
    /// The number of threads that compute or pack weights, including the calling thread.
    pub threads: usize,
    /// Performance parameters.
    pub tuning: Tuning,
}

/// Parameters whose best values depend on the machine and the workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// Keeps the KV cache in f32 for every weight format.
    pub exact_cache: bool,
    /// CPU only: the bytes of weights that a matmul task with many rows reuses. Should fit well within the L2 cache.
    pub tile_bytes: usize,
    /// CPU only: the bytes of weights per matmul task that reads them once. Smaller tasks balance better, but each
    /// starts with a cold cache.
    pub stream_bytes: usize,
}

impl Tuning {
    pub(crate) fn has_f32_cache(self, format: WeightFormat) -> bool {
        self.exact_cache || format == WeightFormat::F32
    }
}

impl Default for Tuning {
    fn default() -> Self {
        Self { exact_cache: false, tile_bytes: 128 << 10, stream_bytes: 1 << 20 }
    }
}

/// The size of a paged KV cache. Memory is committed when a page is first written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvCacheShape {
    /// The number of pages.
    pub page_count: usize,
    /// Tokens in a page: a multiple of [`KvCacheShape::PAGE_UNIT`].
    pub page_tokens: usize,
    /// The number of recurrent state slots. A model without linear attention needs none.
    pub state_slot_count: usize,
}

impl KvCacheShape {
    /// The number of cached tokens that the kernels process at a time.
    pub const PAGE_UNIT: usize = 16;
}
