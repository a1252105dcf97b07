//! GPTQ and AWQ checkpoints. A module's `qweight`, `qzeros`, `scales` and `g_idx` are exposed as one `weight` tensor,
//! so recipes need no special case for quantized models.

use std::collections::BTreeSet;

use metainfer_compute::{QuantizedLayout, QuantizedTensors, StoredIntTensor, StoredTensor};
use serde_json::{Map, Value};

use super::{TensorData, TensorEntries, TensorEntry};
use crate::Config;

pub(super) const SUPPORTED_FORMATS_HINT: &str = "use a 4-bit GPTQ or AWQ checkpoint, or the unquantized model, which \
    `--precision int8` or `int4` quantizes while loading";

/// A config's `quantization_config`.
#[derive(Clone, Copy, Debug)]
pub(super) struct QuantizationScheme {
    layout: QuantizedLayout,
    bits: usize,
    /// `None` for one group.
    group_size: Option<usize>,
    /// Inputs were grouped by activation magnitude, so `g_idx` is required to find an input's group.
    act_order: bool,
}

/// With these methods, a checkpoint without quantized tensors is an ordinary one. Others, such as `bitnet`, quantize
/// floating-point weights at run time.
const STORAGE_METHODS: [&str; 12] = [
    "auto-round",
    "awq",
    "bitsandbytes",
    "compressed-tensors",
    "eetq",
    "fbgemm_fp8",
    "fp8",
    "gptq",
    "hqq",
    "modelopt",
    "mxfp4",
    "quanto",
];

/// Whether `quantization_config` can be ignored for unquantized tensors. Merging a QLoRA adapter leaves one behind.
pub(super) fn is_storage_only(keys: &Map<String, Value>) -> bool {
    let is_set = |key: &str| keys.get(key).is_some_and(|value| !value.is_null() && *value != Value::from(Map::new()));
    let is_storage_method = match keys.get("quant_method").and_then(Value::as_str) {
        Some(method) => STORAGE_METHODS.contains(&method.to_ascii_lowercase().as_str()),
        None => is_set("load_in_4bit") || is_set("load_in_8bit"),
    };
    is_storage_method && !["rotation", "adapter", "transform_config"].into_iter().any(is_set)
}

impl QuantizationScheme {
    /// `None` if the model is not quantized. Fails for an unsupported scheme.
    pub(super) fn from_config(config: &Config) -> Result<Option<Self>, String> {
        match config.quantization() {
            None => Ok(None),
            Some(keys) => Self::parse(keys).map(Some).map_err(|reason| format!("{reason}; {SUPPORTED_FORMATS_HINT}")),
        }
    }

    fn parse(keys: &Map<String, Value>) -> Result<Self, String> {
        let get = |key: &str| keys.get(key).filter(|value| !value.is_null());
        let to_lowercase_text =
            |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_ascii_lowercase);
        let method = get("quant_method").map_or_else(|| "an unnamed method".into(), to_lowercase_text);
        let (layouts, supported_bits): (&[_], &[_]) = match method.as_str() {
            "gptq" => (&[("gptq", QuantizedLayout::Gptq), ("gptq_v2", QuantizedLayout::GptqV2)], &[4, 8]),
            "awq" => (&[("gemm", QuantizedLayout::AwqGemm)], &[4]),
            _ => return Err(format!("the model was quantized with {}, which is not supported", method.escape_debug())),
        };

        // Quantization tools store the layout name under any of these keys.
        let layout_keys = ["checkpoint_format", "format"].into_iter().chain((method == "awq").then_some("version"));
        let mut layout_names: Vec<String> = layout_keys.filter_map(get).map(to_lowercase_text).collect();
        layout_names.extend((get("is_marlin_format") == Some(&Value::Bool(true))).then(|| "marlin".into()));
        layout_names.extend(get("backend").map(to_lowercase_text).filter(|backend| backend == "llm-awq"));
        layout_names.dedup();
        let find_layout = |name: &String| {
            let known = layouts.iter().find(|(known, _)| known == name).map(|&(_, layout)| layout);
            known.ok_or_else(|| format!("the {method} layout {name:?} is not supported"))
        };
        let layout = match layout_names.iter().map(find_layout).collect::<Result<Vec<_>, _>>()?[..] {
            [] => layouts[0].1,
            [only] => only,
            _ => return Err(format!("`quantization_config` names different layouts: {}", layout_names.join(" and "))),
        };

        let bits = get("bits").ok_or("`quantization_config` has no `bits`")?;
        let supported = supported_bits.iter().copied().find(|&bit_count: &usize| *bits == bit_count);
        let bits = supported.ok_or_else(|| format!("{method} of {bits} bits is not supported"))?;
        let group_size = get("group_size").filter(|&size| *size != -1).map(|size| {
            let integer = size.as_u64().and_then(|size| usize::try_from(size).ok());
            let supported_size = integer.filter(|&size| size > 0 && size.is_multiple_of(32));
            supported_size
                .ok_or_else(|| format!("a `group_size` of {size} is not supported, only -1 and multiples of 32"))
        });
        // Both change a module's computation without being visible in its tensors.
        if let Some(key) = ["rotation", "adapter"].into_iter().find(|key| get(key).is_some()) {
            return Err(format!("`{key}` in `quantization_config` is not supported"));
        }
        let act_order = layout != QuantizedLayout::AwqGemm && get("desc_act") == Some(&Value::Bool(true));
        Ok(Self { layout, bits, group_size: group_size.transpose()?, act_order })
    }

    /// Replaces the packed tensors of each quantized module with a single `weight`.
    pub(super) fn merge_quantized_modules(self, entries: &mut TensorEntries) -> Result<(), String> {
        let get_quantized_module =
            |name: &String| name.strip_suffix(".qweight").or(name.strip_suffix(".qzeros")).map(str::to_owned);
        let modules: BTreeSet<String> = entries.keys().filter_map(get_quantized_module).collect();
        for module in modules {
            let weight = self
                .take_weight(entries, &module)
                .map_err(|reason| format!("the quantized module `{module}` cannot be read: {reason}"))?;
            let entry = TensorEntry::new(weight.shape().to_vec(), TensorData::Float(weight));
            entries.insert(format!("{module}.weight"), entry);
            if let Some(bias) = entries.get_mut(&format!("{module}.bias")) {
                bias.is_placeholder_bias = is_zero_vector(bias);
            }
        }
        Ok(())
    }

    fn take_weight(self, entries: &mut TensorEntries, module: &str) -> Result<StoredTensor, String> {
        let mut take = |suffix: &str| entries.remove(&format!("{module}.{suffix}")).map(|entry| entry.data);
        if take("weight").is_some() {
            return Err("it has a `weight` as well as quantized parts".into());
        }
        let qweight = require_int32(take("qweight"), "qweight")?;
        let qzeros = require_int32(take("qzeros"), "qzeros")?;
        let g_idx = match take("g_idx") {
            None if !(self.act_order && self.group_size.is_some()) => None,
            data => Some(require_int32(data, "g_idx")?),
        };
        let scales = match take("scales") {
            Some(TensorData::Float(scales)) => scales,
            Some(_) => return Err("`scales` is not stored as f32, f16 or bf16".into()),
            None => return Err("`scales` is missing".into()),
        };
        let Self { layout, bits, group_size, .. } = self;
        StoredTensor::from_quantized(QuantizedTensors { layout, bits, group_size, qweight, qzeros, scales, g_idx })
    }
}

fn require_int32(data: Option<TensorData>, suffix: &str) -> Result<StoredIntTensor, String> {
    match data {
        Some(TensorData::Int32(tensor)) => Ok(tensor),
        Some(_) => Err(format!("`{suffix}` is not stored as 32-bit integers")),
        None => Err(format!("`{suffix}` is missing")),
    }
}

fn is_zero_vector(entry: &TensorEntry) -> bool {
    let (TensorData::Float(tensor), &[length]) = (&entry.data, &entry.shape[..]) else { return false };
    let mut values = vec![0.0; length];
    tensor.read(0, &mut values);
    values.iter().all(|&value| value == 0.0)
}
