//! The engine settings that a tuner may choose. They come from agents and from other machines, so nothing but these
//! names, within these bounds, can be held.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use itertools::Itertools;
use metainfer_compute::{InstructionSet, KvCacheShape};
use metainfer_engine::{EngineOptions, GpuTiling, MAX_DRAFT_TOKENS};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use strum::VariantNames;

/// A field of [`EngineOptions`] that can be tuned. It is parsed and displayed by that field's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display, strum::EnumString, VariantNames)]
#[strum(serialize_all = "snake_case", ascii_case_insensitive)]
pub enum Parameter {
    Threads,
    MaxBatch,
    PrefillChunk,
    PageSize,
    TileKib,
    StreamKib,
    GpuTiling,
    Speculate,
    Kernels,
    CachePrecision,
    Precision,
}

enum Bounds {
    /// And the step between them.
    Numbers(RangeInclusive<u64>, u64),
    Names(Vec<&'static str>),
}

impl Parameter {
    fn bounds(self) -> Bounds {
        const PAGE_UNIT: u64 = KvCacheShape::PAGE_UNIT as u64;
        match self {
            Self::Threads => Bounds::Numbers(1..=1024, 1),
            Self::MaxBatch => Bounds::Numbers(1..=256, 1),
            Self::PrefillChunk => Bounds::Numbers(1..=8192, 1),
            Self::PageSize => Bounds::Numbers(PAGE_UNIT..=1024, PAGE_UNIT),
            Self::TileKib | Self::StreamKib => Bounds::Numbers(1..=1 << 16, 1),
            Self::GpuTiling => Bounds::Names(GpuTiling::list_names()),
            Self::Speculate => Bounds::Numbers(0..=MAX_DRAFT_TOKENS as u64, 1),
            Self::Kernels => {
                let levels = InstructionSet::ALL.into_iter().filter(|&level| level != InstructionSet::Reference);
                Bounds::Names(levels.map(InstructionSet::name).collect())
            }
            Self::CachePrecision => Bounds::Names(vec!["auto", "f32", "f16"]),
            Self::Precision => Bounds::Names(vec!["auto", "f32", "bf16", "f16", "int8", "int4"]),
        }
    }

    /// `text` in canonical form, if it is within bounds.
    fn read(self, text: &str) -> Result<Value, String> {
        let format_error = |allowed: String| format!("`{self}` must be {allowed}, not `{text:.40}`");
        match self.bounds() {
            Bounds::Numbers(range, step) => {
                let number =
                    text.parse().ok().filter(|number: &u64| range.contains(number) && number.is_multiple_of(step));
                let kind = if step == 1 { "a whole number".into() } else { format!("a multiple of {step}") };
                let allowed = format!("{kind} from {} to {}", range.start(), range.end());
                number.map(Value::from).ok_or_else(|| format_error(allowed))
            }
            Bounds::Names(names) => {
                let name = names.iter().find(|name| name.eq_ignore_ascii_case(text));
                name.map(|&name| name.into()).ok_or_else(|| format_error(format!("one of {}", names.join(", "))))
            }
        }
    }
}

/// Values for some of `threads`, `max_batch`, `prefill_chunk`, `page_size`, `tile_kib`, `stream_kib`, `gpu_tiling`,
/// `speculate`, `kernels`, `cache_precision` and `precision`. It is written `threads=4,kernels=avx2`, or
/// as a JSON object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(try_from = "BTreeMap<String, Value>", into = "BTreeMap<String, Value>")]
pub struct Settings(#[doc(hidden)] pub BTreeMap<Parameter, Value>);

/// A setting that does not exist, or a value that it cannot have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct SettingsError(String);

fn to_plain_string(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

impl Settings {
    fn set(&mut self, name: &str, value: &str) -> Result<(), SettingsError> {
        let name = name.trim().trim_start_matches('-').replace('-', "_");
        let parameter: Parameter = name.parse().map_err(|_| {
            SettingsError(format!("`{name:.40}` is not one of the settings: {}", Parameter::VARIANTS.join(", ")))
        })?;
        self.0.insert(parameter, parameter.read(value.trim()).map_err(SettingsError)?);
        Ok(())
    }

    /// Whether it sets nothing.
    #[doc(hidden)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The same, less the settings with these names.
    #[must_use]
    pub(crate) fn without(mut self, names: &[&str]) -> Self {
        self.0.retain(|parameter, _| !names.contains(&&*parameter.to_string()));
        self
    }

    /// Sets these fields of `options`. It fails, changing nothing, on kernels that this CPU cannot run.
    pub fn apply(&self, options: &mut EngineOptions) -> Result<(), SettingsError> {
        if let Some(name) = self.0.get(&Parameter::Kernels).map(to_plain_string)
            && !InstructionSet::detect_supported().iter().any(|level| level.name() == name)
        {
            return Err(SettingsError(format!("this CPU cannot run the `{name}` kernels")));
        }
        for (parameter, value) in &self.0 {
            // Every value was checked on its way in.
            let (number, name) = (value.as_u64().unwrap_or_default() as usize, to_plain_string(value));
            match parameter {
                Parameter::Threads => options.threads = Some(number),
                Parameter::MaxBatch => options.max_batch = Some(number),
                Parameter::PrefillChunk => options.prefill_chunk = number,
                Parameter::PageSize => options.page_size = number,
                Parameter::TileKib => options.tile_kib = number,
                Parameter::StreamKib => options.stream_kib = number,
                Parameter::GpuTiling => options.gpu_tiling = name.parse().ok(),
                Parameter::Speculate => options.speculate = number,
                Parameter::Kernels => options.kernels = Some(name),
                Parameter::CachePrecision => options.cache_precision = name.parse().unwrap_or_default(),
                Parameter::Precision => options.precision = name.parse().unwrap_or_default(),
            }
        }
        Ok(())
    }
}

impl TryFrom<BTreeMap<String, Value>> for Settings {
    type Error = SettingsError;

    fn try_from(values: BTreeMap<String, Value>) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        values.iter().try_for_each(|(name, value)| settings.set(name, &to_plain_string(value)))?;
        Ok(settings)
    }
}

impl From<Settings> for BTreeMap<String, Value> {
    fn from(settings: Settings) -> Self {
        settings.0.into_iter().map(|(parameter, value)| (parameter.to_string(), value)).collect()
    }
}

impl FromStr for Settings {
    type Err = SettingsError;

    fn from_str(text: &str) -> Result<Self, SettingsError> {
        let mut settings = Self::default();
        for part in text.split([',', '，']).filter(|part| !part.trim().is_empty()) {
            let malformed = || SettingsError(format!("expected name=value, as in threads=4, not `{part}`"));
            let (name, value) = part.split_once('=').ok_or_else(malformed)?;
            settings.set(name, value)?;
        }
        Ok(settings)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = self.0.iter().map(|(parameter, value)| format!("{parameter}={}", to_plain_string(value)));
        formatter.pad(&parts.join(","))
    }
}

#[cfg(test)]
mod tests {
    use metainfer_engine::Precision;
    use serde_json::json;

    use super::*;

    #[test]
    fn every_setting_reaches_its_field_and_round_trips_as_text_and_json() {
        let typed = " Threads = 3，--max-batch=5,prefill_chunk=7,page_size=32,tile_kib=9,stream_kib=11,kernels=portable,\
            cache_precision=F32,precision=int8,speculate=0,gpu_tiling=Default,";
        let (settings, mut options) = (typed.parse::<Settings>().unwrap(), EngineOptions::default());
        settings.apply(&mut options).unwrap();
        let EngineOptions { threads, max_batch, prefill_chunk, page_size, tile_kib, stream_kib, speculate, .. } =
            options;
        assert_eq!((threads, max_batch, options.kernels.as_deref()), (Some(3), Some(5), Some("portable")));
        assert_eq!([prefill_chunk, page_size, tile_kib, stream_kib, speculate], [7, 32, 9, 11, 0]);
        assert_eq!((options.cache_precision, options.precision), (Precision::F32, Precision::Int8));
        assert_eq!(options.gpu_tiling, Some("default".parse().unwrap()));
        assert_eq!(settings.to_string().parse().as_ref(), Ok(&settings));
        assert_eq!(serde_json::from_value::<Settings>(json!(settings)).unwrap(), settings);
    }

    #[test]
    fn unknown_or_out_of_bounds_parameter_is_rejected() {
        for (record, cause) in [
            (json!({"ignore_pins": true}), "not one of the settings"),
            (json!({"threads": 0}), "from 1 to 1024"),
            (json!({"max_batch": 1e9}), "from 1 to 256"),
            (json!({"page_size": 24}), "a multiple of 16"),
            (json!({"kernels": "reference"}), "one of portable"),
            (json!({"gpu_tiling": "9x9x9"}), "one of search"),
            (json!({"precision": ["int4"]}), "one of auto"),
        ] {
            let error = serde_json::from_value::<Settings>(record).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
