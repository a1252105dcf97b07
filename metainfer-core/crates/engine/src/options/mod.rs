//! Options for loading a model. Those that users set by name are defined in `metainfer_options`.

mod gpu;

use std::path::PathBuf;
use std::str::FromStr;
use std::{env, fmt};

use metainfer_compute::Tuning;
use metainfer_download::HubOptions;
use metainfer_gpu::DetectOptions;
use serde::{Deserialize, Deserializer, de};

pub use self::gpu::GpuTiling;
pub(crate) use self::gpu::{DISABLE_VARIABLE, TILING_VARIABLE};
use crate::weight_cache::{get_default_directory, parse_directory};

macro_rules! define_options {
    ($($(#[$doc:meta])* $name:ident: $field:ty = $default:expr, $kind:ident($value:ty), arg $flag:tt;)*) => {
        /// How to load and run a model. Start from [`Default`] or [`EngineOptions::from_env`] and set fields.
        #[derive(Clone, Debug)]
        #[non_exhaustive]
        pub struct EngineOptions {
            $($(#[$doc])* pub $name: $field,)*
            /// Which GPUs are considered.
            pub gpus: DetectOptions,
            /// Recipes to try in order, before the shipped ones.
            pub recipes: Vec<metainfer_model::Recipe>,
            /// How a Hugging Face id or an object store's URL is downloaded.
            pub hub: HubOptions,
            /// The value of `METAINFER_GPU_TILING`, which is parsed at load.
            #[doc(hidden)]
            pub gpu_tiling_variable: Option<String>,
            /// The value of `METAINFER_GPU_DISABLE`, which is parsed at load.
            pub(crate) disabled_gpu_features: String,
            /// The value of `METAINFER_GPU_PROFILE`.
            pub(crate) gpu_profile_path: Option<PathBuf>,
        }

        impl Default for EngineOptions {
            fn default() -> Self {
                Self {
                    $($name: $default,)*
                    gpus: DetectOptions::default(),
                    recipes: Vec::new(),
                    hub: HubOptions::default(),
                    gpu_tiling_variable: None,
                    disabled_gpu_features: String::new(),
                    gpu_profile_path: None,
                }
            }
        }

        // The options that were set explicitly: by flags, in a config file or through a binding.
        // This is not a doc comment, which clap would show as the description of each command.
        #[doc(hidden)]
        #[derive(Clone, Debug, Default, Deserialize)]
        #[cfg_attr(feature = "clap", derive(clap::Args))]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        pub struct EngineOverrides {
            $($(#[$doc])* #[cfg_attr(feature = "clap", arg $flag)] pub $name: Option<$value>,)*
        }

        impl EngineOverrides {
            /// Overwrites the fields of `options` that are set here.
            pub fn apply(&self, options: &mut EngineOptions) {
                $(if let Some(value) = &self.$name {
                    options.$name = value.to_owned().into();
                })*
                if let Some(name) = &self.packed_cache {
                    options.packed_cache = parse_directory(name);
                }
            }

            /// The names of the options that are set, which take precedence over tuned settings.
            pub fn list_names(&self) -> Vec<&'static str> {
                [$(self.$name.as_ref().map(|_| stringify!($name))),*].into_iter().flatten().collect()
            }
        }
    };
}
metainfer_options::with_engine_options!(define_options);

/// Implements `Deserialize` through `FromStr`, `Serialize` through `Display`, and `JsonSchema` with the specified schema.
macro_rules! impl_string_serde {
    ($($name:ty => $schema:tt),*) => {$(
        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        #[cfg(feature = "schema")]
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    )*};
}
impl_string_serde! {
    Precision => {"enum": Precision::ALL.map(Precision::name)},
    Device => {"type": "string"},
    GpuTiling => {"type": "string"}
}

impl EngineOptions {
    /// The defaults, with `METAINFER_KERNELS`, `METAINFER_PACKED_CACHE`, `METAINFER_GPU_TILING`,
    /// `METAINFER_GPU_DISABLE`, `METAINFER_GPU_PROFILE` and the variables that
    /// [`HubOptions::from_env`] and [`DetectOptions::from_env`] read.
    pub fn from_env() -> Self {
        let read_variable = |name| {
            let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
            (!value.is_empty()).then_some(value)
        };
        Self {
            kernels: read_variable("METAINFER_KERNELS"),
            packed_cache: get_default_directory(|name| env::var_os(name), env::home_dir()),
            gpus: DetectOptions::from_env(),
            hub: HubOptions::from_env(),
            gpu_tiling_variable: read_variable(TILING_VARIABLE),
            disabled_gpu_features: read_variable(DISABLE_VARIABLE).unwrap_or_default(),
            gpu_profile_path: env::var_os("METAINFER_GPU_PROFILE").filter(|path| !path.is_empty()).map(PathBuf::from),
            ..Self::default()
        }
    }

    /// `prefill_chunk`, or the default of `device` if that is 0.
    #[doc(hidden)]
    pub fn resolve_prefill_chunk(&self, device: Device) -> usize {
        if self.prefill_chunk == 0 { device.get_default_prefill_chunk() } else { self.prefill_chunk }
    }
}

/// The data type of the weights in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Precision {
    /// The most precise that fits: the checkpoint's predominant type (16 bits on a GPU), int8 or int4.
    #[default]
    Auto,
    /// Single precision, including the KV cache.
    F32,
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// Quantized to 8 bits while loading.
    Int8,
    /// Quantized to 4 bits while loading.
    Int4,
}

impl Precision {
    const ALL: [Self; 6] = [Self::Auto, Self::F32, Self::Bf16, Self::F16, Self::Int8, Self::Int4];

    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Precision {
    type Err = ParseOptionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|precision| precision.name().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| ParseOptionError { given: text.into(), expected: "auto, f32, bf16, f16, int8 or int4" })
    }
}

/// The compute device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Device {
    /// The NVIDIA GPU with the most free memory if it works and holds the model, and else the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The NVIDIA GPU with this CUDA device index.
    Cuda(usize),
    /// A GPU through Vulkan, Metal or DirectX.
    Wgpu,
}

impl Device {
    #[doc(hidden)]
    pub fn get_default_prefill_chunk(self) -> usize {
        match self {
            Self::Auto | Self::Cpu => 256,
            Self::Cuda(_) => 2048,
            Self::Wgpu => 512,
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.pad("auto"),
            Self::Cpu => formatter.pad("cpu"),
            Self::Cuda(index) => formatter.pad(&format!("cuda:{index}")),
            Self::Wgpu => formatter.pad("wgpu"),
        }
    }
}

impl FromStr for Device {
    type Err = ParseOptionError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Some(Self::Auto),
            "cpu" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            "wgpu" => Some(Self::Wgpu),
            other => other.strip_prefix("cuda:").and_then(|index| index.parse().ok()).map(Self::Cuda),
        }
        .ok_or_else(|| ParseOptionError { given: text.into(), expected: "auto, cpu, cuda, cuda:N or wgpu" })
    }
}

/// A string that is not a valid value of an option such as [`Precision`] or [`Device`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected {expected}, not `{given}`")]
pub struct ParseOptionError {
    #[doc(hidden)]
    pub given: String,
    #[doc(hidden)]
    pub expected: &'static str,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn precisions_and_devices_round_trip_through_display() {
        for precision in Precision::ALL {
            assert_eq!(precision.to_string().to_uppercase().parse(), Ok(precision));
        }
        for device in [Device::Auto, Device::Cpu, Device::Cuda(3), Device::Wgpu] {
            assert_eq!(device.to_string().parse(), Ok(device));
        }
        assert_eq!("cuda".parse(), Ok(Device::Cuda(0)));
    }

    #[test]
    fn the_prefill_chunk_depends_on_the_device_unless_it_is_set() {
        let resolve_all = |options: EngineOptions| {
            [Device::Cpu, Device::Cuda(1), Device::Wgpu].map(|device| options.resolve_prefill_chunk(device))
        };
        assert_eq!(resolve_all(EngineOptions::default()), [256, 2048, 512]);
        assert_eq!(resolve_all(EngineOptions { prefill_chunk: 256, ..EngineOptions::default() }), [256; 3]);
    }

    #[test]
    fn overrides_change_only_the_options_that_are_set() {
        let overrides: EngineOverrides =
            serde_json::from_str(r#"{"precision": "INT8", "threads": 3, "packed_cache": "off"}"#).unwrap();
        let mut options =
            EngineOptions { max_batch: Some(2), packed_cache: Some("cache".into()), ..Default::default() };
        overrides.apply(&mut options);
        assert_eq!((options.precision, options.threads, options.max_batch), (Precision::Int8, Some(3), Some(2)));
        assert_eq!(options.packed_cache, None);
        assert_eq!(overrides.list_names(), ["precision", "threads", "packed_cache"]);
    }

    #[test]
    fn parse_error_lists_the_valid_values() {
        let error = "fp8".parse::<Precision>().unwrap_err();
        assert_eq!(error.to_string(), "expected auto, f32, bf16, f16, int8 or int4, not `fp8`");
        assert!("cuda:first".parse::<Device>().unwrap_err().to_string().contains("cuda:N"));
    }
}
