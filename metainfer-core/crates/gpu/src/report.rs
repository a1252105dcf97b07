//! The settings chosen for this machine, and the three files from which scripts read them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use chrono::{SecondsFormat, Utc};
use metainfer_util::atomic;
use serde_json::{Value, json};
use sysinfo::System;

use super::{Card, Gpus, Quantization, Tier};

const FORMAT: u32 = 1;
const MACHINE_FILE: &str = "gpu-env.json";
const ENV_FILE: &str = ".env.tune";
const DECISION_FILE: &str = "tune-inference.json";

/// The compute dtype for a PyTorch program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TorchType {
    /// `torch.float32`.
    Float32,
    /// `torch.bfloat16`.
    Bfloat16,
    /// `torch.float16`.
    Float16,
}

impl fmt::Display for TorchType {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Float32 => "float32",
            Self::Bfloat16 => "bfloat16",
            Self::Float16 => "float16",
        })
    }
}

/// The settings exported to scripts. Start from [`Report::new`] or `MemoryPlan::report`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    /// The machine's GPUs.
    #[doc(hidden)]
    pub gpus: Gpus,
    /// The GPU that the settings apply to.
    #[doc(hidden)]
    pub gpu: Option<Card>,
    /// The decision.
    pub tier: Tier,
    /// The compute dtype.
    pub torch_dtype: TorchType,
    /// The checkpoint is quantized already, so bitsandbytes has nothing to do.
    #[doc(hidden)]
    pub saved_quantized: bool,
    /// The GPUs that the model is split over. More than one means vLLM.
    pub tensor_parallel_size: usize,
    /// Only vLLM can read the checkpoint.
    #[doc(hidden)]
    pub requires_vllm: bool,
    /// Names this machine. By default its host name.
    pub server_id: String,
    /// The address for the server to listen on.
    pub host: String,
    /// Its port.
    pub port: u16,
    /// A name and a path for each model. The first is the active one.
    pub models: Vec<(String, String)>,
}

/// An error from writing the report files.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReportError {
    /// Two model names map to the same variable name.
    #[error("the models `{first}` and `{second}` would both be {variable}; rename one of them")]
    #[non_exhaustive]
    SameVariable {
        /// One name.
        first: String,
        /// The other.
        second: String,
        /// The conflicting variable name.
        variable: String,
    },
    /// A value has a NUL character.
    #[error("{0} holds a NUL character, which a shell variable cannot")]
    Nul(String),
    /// A file operation failed.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or directory.
        path: PathBuf,
        /// The operating system's error.
        cause: io::Error,
    },
}

impl Report {
    /// The decision when no model is named: the tier of the largest GPU.
    pub fn new(gpus: &Gpus) -> Self {
        let gpu = gpus.find_largest().cloned();
        Self {
            torch_dtype: match &gpu {
                Some(gpu) if gpu.has_bf16() => TorchType::Bfloat16,
                Some(_) => TorchType::Float16,
                None => TorchType::Float32,
            },
            gpus: gpus.clone(),
            gpu,
            tier: gpus.tier(),
            saved_quantized: false,
            tensor_parallel_size: 1,
            requires_vllm: false,
            server_id: System::host_name().unwrap_or_default(),
            host: "127.0.0.1".into(),
            port: 8000,
            models: Vec::new(),
        }
    }

    /// The content of `tune-inference.json`, with no `env_tune_path`.
    pub fn to_json(&self) -> Value {
        let Self { gpus, tier, .. } = self;
        json!({
            "format": FORMAT,
            "decided_at": format_current_time(),
            "env_tune_path": null,
            "gpu": {
                "name": self.get_gpu_name(),
                "memory_gb": mib_to_gib(self.get_gpu_memory_mib()),
                "count": gpus.cards.len(),
                "driver": gpus.driver,
                "cuda": gpus.cuda,
            },
            "decision": {
                "size_tier": tier.size_tier.to_string(),
                "quantization": tier.quantization.to_string(),
                "torch_dtype": self.torch_dtype.to_string(),
                "max_batch": tier.max_batch,
                "max_seq": tier.max_seq,
                "inference_engine": self.get_engine_name(),
                "tensor_parallel_size": self.tensor_parallel_size,
            },
        })
    }

    /// Atomically writes each of `gpu-env.json`, `.env.tune` and `tune-inference.json` to `directory`, creating it if
    /// necessary. Returns the content of `tune-inference.json`.
    pub fn write(&self, directory: impl AsRef<Path>) -> Result<Value, ReportError> {
        let variables = self.format_env_file()?;
        let directory = directory.as_ref();
        let directory = std::path::absolute(directory)
            .and_then(|directory| fs::create_dir_all(&directory).map(|()| directory))
            .map_err(|cause| ReportError::Io { path: directory.into(), cause })?;
        let mut decision = self.to_json();
        decision["env_tune_path"] = directory.join(ENV_FILE).to_string_lossy().into();
        write_atomically(&directory.join(MACHINE_FILE), &format!("{:#}\n", self.build_machine_json()))?;
        write_atomically(&directory.join(ENV_FILE), &variables)?;
        write_atomically(&directory.join(DECISION_FILE), &format!("{decision:#}\n"))?;
        Ok(decision)
    }

    /// The tier's `quantization` for display. The script files use `fp16` for bfloat16 too.
    #[doc(hidden)]
    pub fn describe_quantization(&self) -> String {
        match (self.tier.quantization, self.torch_dtype) {
            (Quantization::Fp16, TorchType::Bfloat16) => "bf16".into(),
            (quantization, _) => quantization.to_string(),
        }
    }

    #[doc(hidden)]
    pub fn is_written_to(directory: &Path) -> bool {
        Self::FILE_NAMES.iter().all(|name| directory.join(name).is_file())
    }

    #[doc(hidden)]
    pub const FILE_NAMES: [&str; 3] = [MACHINE_FILE, ENV_FILE, DECISION_FILE];

    fn get_gpu_name(&self) -> Option<&str> {
        self.gpu.as_ref().map(|gpu| gpu.name.as_str())
    }

    fn get_gpu_memory_mib(&self) -> u64 {
        self.gpu.as_ref().map_or(0, Card::total_mib)
    }

    fn get_engine_name(&self) -> &'static str {
        if self.tensor_parallel_size > 1 || self.requires_vllm { "vllm" } else { "metainfer" }
    }

    fn build_machine_json(&self) -> Value {
        let mut system = System::new();
        system.refresh_memory();
        // A container sees all of its host's memory, but may be limited by its cgroup.
        let memory = system.cgroup_limits().map_or(system.total_memory(), |group| group.total_memory);
        json!({
            "format": FORMAT,
            "server_id": self.server_id,
            "detected_at": format_current_time(),
            "host": {
                "hostname": System::host_name(),
                "kernel": System::kernel_version(),
                "os": System::long_os_version(),
                "arch": System::cpu_arch(),
                "cpu_count": std::thread::available_parallelism().map_or(1, usize::from),
                "mem_total_gb": mib_to_gib(memory >> 20),
            },
            "gpu": {
                "nvidia_smi_ok": self.gpus.driver.is_some(),
                "count": self.gpus.cards.len(),
                "name": self.get_gpu_name(),
                "memory_total_mb": self.get_gpu_memory_mib(),
                "memory_total_gb": mib_to_gib(self.get_gpu_memory_mib()),
                "driver_version": self.gpus.driver,
                "cuda_version": self.gpus.cuda,
            },
            "tier_hint": {
                "size_tier": self.tier.size_tier.to_string(),
                "suggested_quant": self.tier.quantization.to_string(),
            },
        })
    }

    fn format_env_file(&self) -> Result<String, ReportError> {
        let quantizes = |target| self.tier.quantization == target && !self.saved_quantized;
        let fixed: [(&str, &dyn fmt::Display); 14] = [
            ("SIZE_TIER", &self.tier.size_tier),
            ("QUANT", &self.tier.quantization),
            ("TORCH_DTYPE", &self.torch_dtype),
            ("MAX_BATCH", &self.tier.max_batch),
            ("MAX_SEQ", &self.tier.max_seq),
            ("BNB_LOAD_IN_4BIT", &quantizes(Quantization::Int4)),
            ("BNB_LOAD_IN_8BIT", &quantizes(Quantization::Int8)),
            ("INFER_ENGINE", &self.get_engine_name()),
            ("USE_VLLM", &(self.get_engine_name() == "vllm")),
            ("TENSOR_PARALLEL_SIZE", &self.tensor_parallel_size),
            ("INFER_HOST", &self.host),
            ("INFER_PORT", &self.port),
            ("GPU_NAME", &self.get_gpu_name().unwrap_or_default()),
            ("DEFAULT_ACTIVE_MODEL", &self.models.first().map_or("", |(name, _)| name)),
        ];
        let mut variables: Vec<_> = fixed.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let mut owners = HashMap::new();
        for (name, path) in &self.models {
            let variable = get_path_variable_name(name);
            if let Some(first) = owners.insert(variable.clone(), name) {
                return Err(ReportError::SameVariable { first: first.clone(), second: name.clone(), variable });
            }
            variables.push((variable, path.clone()));
        }
        let mut text = format!("# Written by `metainfer gpu`, format {FORMAT}.\n");
        for (name, value) in variables {
            let Ok(quoted) = shlex::try_quote(&value) else { return Err(ReportError::Nul(name)) };
            text += &format!("{name}={quoted}\n");
        }
        Ok(text)
    }
}

/// `qwen2.5-7b` gives `QWEN2_5_7B_MODEL_PATH`.
fn get_path_variable_name(model: &str) -> String {
    let name = model.replace(|c: char| !c.is_ascii_alphanumeric(), "_").to_ascii_uppercase();
    let prefix = if name.starts_with(|c: char| c.is_ascii_digit()) { "_" } else { "" };
    format!("{prefix}{name}_MODEL_PATH")
}

fn format_current_time() -> String {
    Utc::now().to_rfc3339_opts(SecondsFormat::Secs, true)
}

/// To one decimal.
fn mib_to_gib(mib: u64) -> f64 {
    (mib as f64 / 102.4).round() / 10.0
}

fn write_atomically(path: &Path, content: &str) -> Result<(), ReportError> {
    atomic::replace(path, content, atomic::Options::default())
        .map_err(|cause| ReportError::Io { path: path.into(), cause })
}

/// Parses `[NAME=]MODEL` into an entry of [`Report::models`]. A local path is made absolute.
pub fn parse_named_model(text: &str) -> Result<(String, String), String> {
    let name_and_model = text.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains('/'));
    let name_and_model = name_and_model.filter(|_| !Path::new(text).exists());
    let mut model = name_and_model.map_or(text, |(_, model)| model).to_owned();
    if Path::new(&model).exists() {
        let path = std::path::absolute(&model).map_err(|error| format!("cannot find {model}: {error}"))?;
        model = path.to_str().ok_or_else(|| format!("the path {} is not UTF-8", path.display()))?.into();
    }
    let file_name = Path::new(&model).file_name().and_then(|name| name.to_str());
    Ok((name_and_model.map(|(name, _)| name).or(file_name).unwrap_or("model").into(), model))
}
