//! Settings for a GPU when no model is named. They suit a model of 7B parameters.

use std::fmt;

/// A class of GPUs, by memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum SizeTier {
    /// Less than 16 GB, or no GPU.
    Small,
    /// 16 GB.
    Medium,
    /// 24 GB.
    Large,
    /// 40 GB and more.
    Xlarge,
}

/// The width of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// 32 bits. No tier chooses it.
    Fp32,
    /// 16 bits, bfloat16 included.
    Fp16,
    /// 8 bits.
    Int8,
    /// 4 bits.
    Int4,
}

/// What to run on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tier {
    /// The GPU's class.
    pub size_tier: SizeTier,
    /// The weight precision.
    pub quantization: Quantization,
    /// Requests that run at once.
    pub max_batch: usize,
    /// The most tokens of one request.
    pub max_seq: usize,
}

/// The tier of a GPU that reports a total of `memory_mib`.
pub fn choose_tier(memory_mib: u64) -> Tier {
    // GPUs report less than their nominal memory, so each threshold is well below the nominal size.
    let (size_tier, quantization, max_batch, max_seq) = match memory_mib {
        39_000.. => (SizeTier::Xlarge, Quantization::Fp16, 4, 4096),
        22_000.. => (SizeTier::Large, Quantization::Int8, 2, 4096),
        15_000.. => (SizeTier::Medium, Quantization::Int4, 1, 2048),
        _ => (SizeTier::Small, Quantization::Int4, 1, 1024),
    };
    Tier { size_tier, quantization, max_batch, max_seq }
}

impl fmt::Display for SizeTier {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Small => "small",
            Self::Medium => "medium",
            Self::Large => "large",
            Self::Xlarge => "xlarge",
        })
    }
}

impl fmt::Display for Quantization {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Fp32 => "fp32",
            Self::Fp16 => "fp16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_gpus_map_to_their_nominal_tier() {
        let gpus: [(&str, &[u64], SizeTier); 14] = [
            ("T4", &[15_360, 15_109], SizeTier::Medium),
            ("V100-16G", &[16_384, 16_160], SizeTier::Medium),
            ("RTX 3090", &[24_576, 24_268], SizeTier::Large),
            ("RTX 4090", &[24_564], SizeTier::Large),
            ("A10", &[23_028], SizeTier::Large),
            ("L4", &[23_034], SizeTier::Large),
            ("RTX 5090", &[32_607], SizeTier::Large),
            ("V100-32G", &[32_768, 32_510], SizeTier::Large),
            ("A100-40G", &[40_960, 40_536], SizeTier::Xlarge),
            ("L40S", &[46_068], SizeTier::Xlarge),
            ("A100-80G", &[81_920, 81_251], SizeTier::Xlarge),
            ("H100", &[81_559], SizeTier::Xlarge),
            ("H20", &[97_871], SizeTier::Xlarge),
            ("H200", &[143_771], SizeTier::Xlarge),
        ];
        for (name, reported, tier) in gpus {
            for &mib in reported {
                assert_eq!(choose_tier(mib).size_tier, tier, "{name} with {mib} MiB");
            }
        }
    }

    #[test]
    fn tier_settings_apply_between_memory_bounds() {
        for (bounds, settings) in [
            ([0, 14_999], "small int4 1 1024"),
            ([15_000, 21_999], "medium int4 1 2048"),
            ([22_000, 38_999], "large int8 2 4096"),
            ([39_000, u64::MAX], "xlarge fp16 4 4096"),
        ] {
            for Tier { size_tier, quantization, max_batch, max_seq } in bounds.map(choose_tier) {
                assert_eq!(format!("{size_tier} {quantization} {max_batch} {max_seq}"), settings);
            }
        }
    }
}
