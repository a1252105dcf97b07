//! The options that apply only to GPUs.

use std::fmt;
use std::str::FromStr;
use std::sync::LazyLock;

use metainfer_compute::TilingMode;

use super::ParseOptionError;

/// The environment variable that gives the default of `gpu_tiling`.
pub(crate) const TILING_VARIABLE: &str = "METAINFER_GPU_TILING";
/// The environment variable that lists the GPU features to disable.
pub(crate) const DISABLE_VARIABLE: &str = "METAINFER_GPU_DISABLE";

/// How matrix products on tensor cores are tiled. It is parsed from `search` (the default: the candidates are timed at
/// load, and the result is cached), `default` (derived from the GPU's size), or one candidate, such as `4x1x3`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct GpuTiling(pub(crate) TilingMode);

impl GpuTiling {
    /// The name of every value.
    #[doc(hidden)]
    pub fn list_names() -> Vec<&'static str> {
        static NAMES: LazyLock<Vec<String>> =
            LazyLock::new(|| TilingMode::list_all().map(|mode| mode.to_string()).collect());
        NAMES.iter().map(String::as_str).collect()
    }
}

impl fmt::Display for GpuTiling {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&self.0.to_string())
    }
}

impl FromStr for GpuTiling {
    type Err = ParseOptionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        static EXPECTED: LazyLock<String> = LazyLock::new(|| format!("one of {}", GpuTiling::list_names().join(", ")));
        text.parse().map(Self).map_err(|_| ParseOptionError { given: text.into(), expected: EXPECTED.as_str() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tilings_round_trip_and_an_unknown_one_lists_the_choices() {
        for name in GpuTiling::list_names() {
            assert_eq!(name.to_uppercase().parse::<GpuTiling>().unwrap().to_string(), name);
        }
        assert_eq!(GpuTiling::default().to_string(), "search");
        let message = "9x9x9".parse::<GpuTiling>().unwrap_err().to_string();
        assert!(message.starts_with("expected one of search, default, ") && message.ends_with("`9x9x9`"), "{message}");
    }
}
