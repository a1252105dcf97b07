//! Resolves the GPU settings that come from environment variables, whose errors are reported at load.

use metainfer_compute::GpuFeature;

use crate::options::{DISABLE_VARIABLE, TILING_VARIABLE};
use crate::{EngineOptions, GpuTiling, LoadError};

impl EngineOptions {
    /// `gpu_tiling`, or else the value of [`TILING_VARIABLE`], or else the default.
    #[doc(hidden)]
    pub fn resolve_gpu_tiling(&self) -> Result<GpuTiling, LoadError> {
        match (self.gpu_tiling, &self.gpu_tiling_variable) {
            (None, Some(name)) => name.parse::<GpuTiling>().map_err(|error| LoadError::invalid(TILING_VARIABLE, error)),
            (tiling, _) => Ok(tiling.unwrap_or_default()),
        }
    }
}

/// Parses the comma-separated value of [`DISABLE_VARIABLE`].
pub(super) fn parse_gpu_features(names: &str) -> Result<Vec<GpuFeature>, LoadError> {
    let parse_feature = |name: &str| {
        GpuFeature::ALL.into_iter().find(|feature| feature.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let expected = GpuFeature::ALL.map(GpuFeature::name).join(", ");
            LoadError::invalid(DISABLE_VARIABLE, format!("unknown feature `{name}`; expected any of {expected}"))
        })
    };
    names.split(',').map(str::trim).filter(|name| !name.is_empty()).map(parse_feature).collect()
}

#[cfg(test)]
mod tests {
    use metainfer_compute::TilingMode;

    use super::*;

    #[test]
    fn the_tiling_option_overrides_the_variable() {
        let resolve = |option: Option<&str>, variable: &str| {
            let (gpu_tiling, gpu_tiling_variable) = (option.map(|name| name.parse().unwrap()), Some(variable.into()));
            EngineOptions { gpu_tiling, gpu_tiling_variable, ..EngineOptions::default() }.resolve_gpu_tiling()
        };
        assert_eq!(resolve(None, "default").unwrap().0, TilingMode::Default);
        assert_eq!(resolve(Some("search"), "default").unwrap().0, TilingMode::Search);
        assert!(resolve(None, "fast").unwrap_err().to_string().contains(TILING_VARIABLE));
    }

    #[test]
    fn disabled_features_are_parsed_and_an_unknown_one_is_an_error() {
        assert_eq!(parse_gpu_features("").unwrap(), []);
        assert_eq!(parse_gpu_features(" Graphs, cublas,").unwrap(), [GpuFeature::Graphs, GpuFeature::Cublas]);
        let message = parse_gpu_features("graphs,graph").unwrap_err().to_string();
        for expected in [DISABLE_VARIABLE, "`graph`", "tensor-core-linear"] {
            assert!(message.contains(expected), "{message}");
        }
    }
}
