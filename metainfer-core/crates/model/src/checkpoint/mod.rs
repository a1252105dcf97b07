//! Memory-maps and validates a model's safetensors files: a single file, or the shards that an index lists.

mod quantized;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use metainfer_compute::{StoredIntTensor, StoredTensor, StoredType};
use safetensors::tensor::Metadata;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use self::quantized::{QuantizationScheme, SUPPORTED_FORMATS_HINT, is_storage_only};
use super::unsupported_formats::describe_unsupported_format;
pub use super::unsupported_formats::{GGUF_UNSUPPORTED_MESSAGE, PYTORCH_UNSUPPORTED_MESSAGE, is_adapter_file};
use super::{ModelError, WeightFile, files, read_config};

pub const SINGLE_WEIGHTS_FILE: &str = "model.safetensors";
pub const INDEX_FILE: &str = "model.safetensors.index.json";
/// Name suffixes that only quantized modules have, regardless of dtype.
const QUANTIZED_SUFFIXES: [&str; 9] =
    ["qweight", "qzeros", "weight_packed", "weight_scale", "weight_scale_inv", "absmax", "SCB", "W_q", "_data"];

/// Maps each tensor name to its shard file.
pub struct ShardIndex(BTreeMap<String, String>);

impl ShardIndex {
    pub fn read(directory: &Path) -> Result<Option<Self>, ModelError> {
        let path = directory.join(INDEX_FILE);
        let Some(mut index) = files::read_json_object(&path)? else { return Ok(None) };
        let map: BTreeMap<String, String> =
            index.remove("weight_map").and_then(|map| serde_json::from_value(map).ok()).unwrap_or_default();
        if map.is_empty() {
            return Err(ModelError::invalid(&path, "it needs a `weight_map` from tensor names to file names"));
        }
        match map.values().find(|name| !files::is_safe_relative_path(name)) {
            Some(name) => Err(ModelError::invalid(&path, format!("it lists {name:?}, which is outside the directory"))),
            None => Ok(Some(Self(map))),
        }
    }

    pub fn list_shards(&self) -> BTreeSet<&str> {
        self.0.values().map(String::as_str).collect()
    }

    /// Saving a single file over a sharded checkpoint leaves a stale index.
    pub fn is_stale(&self, directory: &Path) -> bool {
        directory.join(SINGLE_WEIGHTS_FILE).is_file()
            && !self.list_shards().iter().any(|shard| directory.join(shard).exists())
    }
}

#[derive(Debug)]
enum TensorData {
    Float(StoredTensor),
    /// 32-bit integers, such as packed quantized weights.
    Int32(StoredIntTensor),
    /// Other buffers, such as saved attention masks.
    Other(Dtype),
}

#[derive(Debug)]
struct TensorEntry {
    shape: Vec<usize>,
    data: TensorData,
    /// An all-zero bias of a quantized module. AutoGPTQ saved one for every module, even if the model has no bias.
    is_placeholder_bias: bool,
}

/// By tensor name.
type TensorEntries = BTreeMap<String, TensorEntry>;

impl TensorEntry {
    fn new(shape: Vec<usize>, data: TensorData) -> Self {
        Self { shape, data, is_placeholder_bias: false }
    }

    fn as_float(&self) -> Option<&StoredTensor> {
        if let TensorData::Float(tensor) = &self.data { Some(tensor) } else { None }
    }
}

/// All tensors of a model. Only the headers have been read.
#[derive(Debug)]
pub struct Checkpoint {
    entries: TensorEntries,
    /// The files that back the tensors.
    pub files: Vec<WeightFile>,
}

/// The tensors that a directory's safetensors files declare, whether or not the built-in engine can read them.
pub struct Headers {
    entries: TensorEntries,
    files: Vec<WeightFile>,
}

impl Headers {
    pub fn read(directory: &Path) -> Result<Self, ModelError> {
        let mut files = Vec::new();
        let entries = match ShardIndex::read(directory)?.filter(|index| !index.is_stale(directory)) {
            Some(index) => read_shards(directory, &index, &mut files)?,
            None => read_file(&directory.join(find_single_weights_file(directory)?), &mut files)?,
        };
        Ok(Self { entries, files })
    }

    /// The size of the tensors in an engine that converts f32 to 16 bits and keeps other dtypes.
    #[cfg(feature = "engine")]
    pub fn count_loaded_bytes(&self) -> usize {
        let count_bytes = |entry: &TensorEntry| {
            let bits = match entry.data {
                TensorData::Float(_) => 16,
                TensorData::Int32(_) => 32,
                TensorData::Other(dtype) => dtype.bitsize(),
            };
            entry.shape.iter().fold(bits, |bits, &size| bits.saturating_mul(size)) / 8
        };
        self.entries.values().map(count_bytes).fold(0, usize::saturating_add)
    }
}

/// transformers applies an adapter found in the model directory, so the base weights alone are a different model.
pub fn reject_adapter(directory: &Path) -> Result<(), ModelError> {
    let Some(name) = files::list_file_names(directory)?.into_iter().find(|name| is_adapter_file(name)) else {
        return Ok(());
    };
    let reason = format!(
        "it holds the LoRA adapter {name} beside the base model's weights, and adapters are not supported; merge it \
        (peft's `merge_and_unload`) and save the result to a new directory, or remove {name} to serve the weights alone"
    );
    Err(ModelError::invalid(directory, reason))
}

/// The tensors decide whether a checkpoint is quantized, and the config only how.
fn unpack_quantized(directory: &Path, entries: &mut TensorEntries) -> Result<(), ModelError> {
    let invalid = |reason: String| ModelError::invalid(directory, reason);
    let has_quantized_suffix =
        |name: &str| name.rsplit('.').next().is_some_and(|part| QUANTIZED_SUFFIXES.contains(&part));
    let is_unreadable = |name: &str, entry: &TensorEntry| name.ends_with(".weight") && entry.as_float().is_none();
    let quantized = entries.iter().find(|(name, entry)| has_quantized_suffix(name) || is_unreadable(name, entry));
    let config = read_config(directory).map(|(config, _)| config);
    let Some((name, entry)) = quantized else {
        return match config {
            Ok(config) if !config.quantization().is_none_or(is_storage_only) => {
                QuantizationScheme::from_config(&config).map(drop).map_err(invalid)
            }
            _ => Ok(()),
        };
    };
    if matches!(entry.data, TensorData::Other(Dtype::F64)) {
        return Err(invalid(format!("`{name}` is stored as F64: only f32, f16 and bf16 can be read")));
    }
    let is_gptq_or_awq = |name: &String| name.ends_with(".qweight") || name.ends_with(".qzeros");
    match QuantizationScheme::from_config(&config?).map_err(invalid)? {
        Some(scheme) => scheme.merge_quantized_modules(entries).map_err(invalid)?,
        None if is_gptq_or_awq(name) => {
            return Err(invalid(format!(
                "`{name}` is quantized, but config.json has no `quantization_config`; if there is a \
                quantize_config.json, put its content there, with `\"quant_method\": \"gptq\"`"
            )));
        }
        None => {}
    }
    match entries.iter().find(|(name, entry)| name.ends_with(".weight_packed") || is_unreadable(name, entry)) {
        Some((name, _)) => {
            Err(invalid(format!("`{name}` is quantized in a way that is not supported; {SUPPORTED_FORMATS_HINT}")))
        }
        None => Ok(()),
    }
}

impl Checkpoint {
    pub fn open(directory: &Path) -> Result<Self, ModelError> {
        Self::from_headers(directory, Headers::read(directory)?)
    }

    /// Fails if the built-in engine cannot run the model, even if its files are valid.
    pub fn from_headers(directory: &Path, Headers { mut entries, files }: Headers) -> Result<Self, ModelError> {
        reject_adapter(directory)?;
        unpack_quantized(directory, &mut entries)?;
        if entries.values().all(|entry| entry.as_float().is_none()) {
            return Err(ModelError::invalid(directory, "its weights hold no f32, f16 or bf16 tensor"));
        }
        Ok(Self { entries, files })
    }

    /// The shape of every tensor of any dtype, excluding placeholder biases.
    pub fn shapes(&self) -> BTreeMap<String, Vec<usize>> {
        let entries = self.entries.iter().filter(|(_, entry)| !entry.is_placeholder_bias);
        entries.map(|(name, entry)| (name.clone(), entry.shape.clone())).collect()
    }

    /// The dtype with the most bytes among unquantized tensors. Never f32 for a quantized checkpoint, since that would
    /// dequantize it.
    pub fn find_dominant_dtype(&self) -> StoredType {
        let tensors = self.entries.values().filter_map(TensorEntry::as_float);
        let (quantized, unquantized): (Vec<_>, Vec<_>) = tensors.partition(|tensor| tensor.quantized_bits().is_some());
        let bytes = |dtype: StoredType| {
            let of_type = unquantized.iter().filter(|tensor| tensor.dtype() == dtype);
            let count: usize = of_type.map(|tensor| tensor.shape().iter().product::<usize>()).sum();
            count * if dtype == StoredType::F32 { 4 } else { 2 }
        };
        let types = [StoredType::F16, StoredType::Bf16, StoredType::F32];
        let types = types.into_iter().filter(|&dtype| quantized.is_empty() || dtype != StoredType::F32);
        types.max_by_key(|&dtype| bytes(dtype)).unwrap_or(StoredType::F32)
    }

    /// The floating-point tensors, including quantized ones.
    pub fn into_tensors(self) -> HashMap<String, StoredTensor> {
        self.entries.into_iter().filter_map(|(name, entry)| Some((name, entry.as_float()?.clone()))).collect()
    }
}

/// The name of the weights file in a directory without an index.
fn find_single_weights_file(directory: &Path) -> Result<String, ModelError> {
    let names = files::list_file_names(directory)?;
    if names.contains(SINGLE_WEIGHTS_FILE) {
        return Ok(SINGLE_WEIGHTS_FILE.into());
    }
    let is_weights = |name: &&String| name.ends_with(".safetensors") && !is_adapter_file(name);
    let reason = match names.iter().filter(is_weights).collect::<Vec<_>>()[..] {
        [] => describe_unsupported_format(&names).unwrap_or("it has no model.safetensors").into(),
        [only] if !only.contains("-of-") || only.ends_with("-of-00001.safetensors") => return Ok(only.clone()),
        [first, ..] => format!("it has {first}, but no {INDEX_FILE} that lists it"),
    };
    Err(ModelError::invalid(directory, reason))
}

fn read_shards(
    directory: &Path,
    index: &ShardIndex,
    opened_files: &mut Vec<WeightFile>,
) -> Result<TensorEntries, ModelError> {
    let shards = index.list_shards();
    let missing: Vec<_> =
        shards.iter().copied().filter(|name| directory.join(name).symlink_metadata().is_err()).collect();
    if !missing.is_empty() {
        let reason = format!("{INDEX_FILE} lists shards that are missing: {}", missing.join(", "));
        return Err(ModelError::invalid(directory, reason));
    }
    opened_files.push(WeightFile::open(&directory.join(INDEX_FILE))?);
    let mut entries = BTreeMap::new();
    for shard in shards {
        // If two shards contain the same tensor name, the index selects the copy.
        let is_indexed_in_shard =
            |(name, _): &(String, TensorEntry)| index.0.get(name).is_none_or(|indexed_shard| indexed_shard == shard);
        entries.extend(read_file(&directory.join(shard), opened_files)?.into_iter().filter(is_indexed_in_shard));
    }
    let Some((name, shard)) = index.0.iter().find(|(name, _)| !entries.contains_key(*name)) else { return Ok(entries) };
    let reason = format!("it lacks `{name}`, which {INDEX_FILE} maps to this shard");
    Err(ModelError::invalid(&directory.join(shard), reason))
}

fn read_file(path: &Path, opened_files: &mut Vec<WeightFile>) -> Result<TensorEntries, ModelError> {
    if path.is_symlink() && !path.exists() {
        return Err(files::create_broken_link_error(path));
    }
    if !path.is_file() {
        return Err(ModelError::invalid(path, "it is not a file"));
    }
    let weight_file = WeightFile::open(path)?;
    let file = weight_file.mapping.clone();
    opened_files.push(weight_file);
    files::reject_placeholder(path, file.bytes())?;
    let (header_length, metadata) = SafeTensors::read_metadata(file.bytes())
        .map_err(|error| ModelError::invalid(path, describe_corruption(file.bytes(), &error)))?;

    let mut entries = BTreeMap::new();
    for (name, info) in metadata.tensors() {
        let (offset, shape) = (8 + header_length + info.data_offsets.0, &info.shape);
        let map_floats = |dtype| StoredTensor::new(file.clone(), offset, dtype, shape.clone()).map(TensorData::Float);
        let data = match info.dtype {
            Dtype::F32 => map_floats(StoredType::F32),
            Dtype::F16 => map_floats(StoredType::F16),
            Dtype::BF16 => map_floats(StoredType::Bf16),
            Dtype::I32 | Dtype::U32 => StoredIntTensor::new(file.clone(), offset, shape.clone()).map(TensorData::Int32),
            _ => None,
        };
        entries.insert(name, TensorEntry::new(shape.clone(), data.unwrap_or(TensorData::Other(info.dtype))));
    }
    Ok(entries)
}

fn describe_corruption(bytes: &[u8], error: &SafeTensorError) -> String {
    // Layout: the header length in 8 bytes, the JSON header, then the data.
    let get_expected_size = || {
        let (length, rest) = bytes.split_first_chunk()?;
        let header = rest.get(..usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
        serde_json::from_slice::<Metadata>(header).ok()?.data_len().checked_add(8 + header.len())
    };
    let file_size = bytes.len();
    match (error, get_expected_size()) {
        (_, Some(expected_size)) if file_size < expected_size => {
            format!("the file is truncated: it has {file_size} of {expected_size} bytes; download or copy it again")
        }
        (_, Some(expected_size)) if file_size > expected_size => {
            format!("the file has {file_size} bytes, but its header describes {expected_size}")
        }
        (SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength, _) => {
            format!(
                "the file is truncated: it ends inside its header, after {file_size} bytes; download or copy it again"
            )
        }
        _ => format!("it is not a valid safetensors file ({error})"),
    }
}
