//! The weight cache (option `packed_cache`): stores packed weights on disk, so that the next load only reads them. No
//! error here fails a load: at worst the weights are packed again.

mod directory;
mod fingerprint;
mod kernel_cache;
#[cfg(all(test, unix))]
mod tests;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use metainfer_compute::{Architecture, Device, InstructionSet, PackedWeights, Settings, WeightFormat};
use metainfer_model::{Config, WeightFile};
use sha2::{Digest, Sha256};

pub(crate) use self::kernel_cache::create_kernel_cache;

/// The default cache, relative to `HF_HOME` or the user's cache directory.
const DEFAULT_SUBDIRECTORY: &str = "metainfer/packed";
/// Smaller models are packed in tens of milliseconds.
const MIN_CACHED_WEIGHT_BYTES: usize = 32 << 20;
/// How long shutdown waits for a cache file to be written.
const SHUTDOWN_GRACE_PERIOD: Duration = Duration::from_secs(5);

/// Parses a `packed_cache` value. `None` for `off` or an empty value.
pub fn parse_directory(name: impl Into<PathBuf>) -> Option<PathBuf> {
    let name = name.into();
    let is_off = name.as_os_str().is_empty() || name.as_os_str().eq_ignore_ascii_case("off");
    (!is_off).then(|| metainfer_util::home::expanded(name, std::env::home_dir().as_deref()))
}

pub(crate) fn get_default_directory(
    variable: impl Fn(&str) -> Option<OsString>,
    home: Option<PathBuf>,
) -> Option<PathBuf> {
    let variable = |name| variable(name).filter(|value| !value.is_empty());
    if let Some(name) = variable("METAINFER_PACKED_CACHE") {
        return parse_directory(name);
    }
    // A user who relocates the hub cache has a larger disk there.
    let roots = ["HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"];
    let root =
        roots.into_iter().find_map(variable).map(|root| metainfer_util::home::expanded(root.into(), home.as_deref()));
    let cache_root = root.or_else(|| Some(home?.join(".cache")))?;
    Some(cache_root.join(DEFAULT_SUBDIRECTORY))
}

/// `cache` as an absolute path, unless it is inside the canonical `model_directory`.
fn resolve_cache_directory(cache: &Path, model_directory: &Path) -> Option<PathBuf> {
    let cache = std::path::absolute(cache).ok()?;
    if cache.ancestors().find_map(|part| part.canonicalize().ok())?.starts_with(model_directory) {
        tracing::warn!("not using the cache {}, which is inside the model directory", cache.display());
        return None;
    }
    Some(cache)
}

/// The properties of a model that determine its packed bytes.
pub(crate) struct CacheKeyInputs<'a> {
    pub directory: &'a Path,
    pub config: &'a Config,
    pub architecture: &'a Architecture,
    pub files: &'a [WeightFile],
    pub calibration_text: &'a str,
    /// Whether the checkpoint has GPTQ or AWQ matrices.
    pub is_quantized: bool,
}

/// One model's cache file, for one format and layout. Each CPU instruction set has a layout, and all GPUs share one.
pub(crate) struct CacheEntry {
    cache: PathBuf,
    /// Derived from the model directory, so that an overwritten checkpoint replaces its own cache file.
    name: String,
    key: [u8; 32],
}

impl CacheEntry {
    /// `None` if these weights are not to be cached.
    pub fn new(cache: &Path, inputs: CacheKeyInputs, settings: Settings, weight_bytes: usize) -> Option<Self> {
        let Settings { device, format, kernels, .. } = settings;
        let (is_cacheable, layout) = if device == Device::Cpu {
            (kernels != InstructionSet::Reference, kernels.name().to_owned())
        } else {
            // A GPU reads other matrices directly from the checkpoint.
            let is_quantized = inputs.is_quantized || matches!(format, WeightFormat::Int8 | WeightFormat::Int4);
            (is_quantized, format!("gpu-v{}", PackedWeights::VERSION))
        };
        if !is_cacheable || weight_bytes < MIN_CACHED_WEIGHT_BYTES {
            return None;
        }
        let model = inputs.directory.canonicalize().ok()?;
        let cache = resolve_cache_directory(cache, &model)?;
        let path_hash = Sha256::digest(model.as_os_str().as_encoded_bytes());
        let name = format!("{path_hash:.16x}-{format:?}-{layout}").to_lowercase();
        // The config determines how the checkpoint's quantized weights are interpreted.
        let mut key = Sha256::new_with_prefix(format!("{name} {:?} {:?}", inputs.config.values(), inputs.architecture));
        key.update(inputs.calibration_text);
        // These are the files that the tensors are mapped from, even if their paths have since been replaced.
        for file in inputs.files {
            file.wait_until_settled();
            fingerprint::hash_file(&file.handle, &mut key).ok()?;
        }
        Some(Self { cache, name, key: key.finalize().into() })
    }

    /// The cached weights, or an empty set on a miss. The caller then packs the checkpoint and calls [`Self::save`].
    pub fn read(&self, threads: usize) -> PackedWeights {
        let path = directory::get_complete_path(&self.cache, &self.name);
        let read = directory::open(&path).and_then(|file| PackedWeights::read(&file, &self.key, threads));
        read.unwrap_or_else(|error| {
            if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) {
                tracing::info!("packing the weights again instead of using {}: {error}", path.display());
            }
            PackedWeights::default()
        })
    }

    /// Writes the file in the background, directly from the memory that the model is serving from.
    pub fn save(self, weights: PackedWeights) -> Option<BackgroundWrite> {
        let deadline = Deadline::default();
        let shared_deadline = deadline.clone();
        let save = move || {
            if let Err(error) = self.write(&weights, &deadline) {
                tracing::warn!("the packed weights are not kept in {}: {error}", self.cache.display());
            }
        };
        let thread = thread::Builder::new().name("metainfer-save".into()).spawn(save).ok()?;
        Some(BackgroundWrite { thread: Mutex::new(Some(thread)), deadline: shared_deadline })
    }

    fn write(&self, weights: &PackedWeights, deadline: &Deadline) -> io::Result<()> {
        directory::check_file_limit(weights.file_bytes())?;
        let _lock = directory::acquire_lock(&self.cache, || deadline.check())?;
        let complete_path = directory::get_complete_path(&self.cache, &self.name);
        let partial_path = directory::get_partial_path(&self.cache, &self.name);
        let _ = fs::remove_file(&complete_path);
        directory::evict_files(&self.cache, weights.file_bytes(), fs4::available_space(&self.cache)?)?;
        // No fsync is needed: a file damaged by a power failure fails its checksum.
        let written = directory::create(&partial_path)
            .and_then(|file| weights.write(&self.key, &mut DeadlineWriter { file, deadline }))
            .and_then(|()| fs::rename(&partial_path, complete_path));
        written.inspect_err(|_| drop(fs::remove_file(&partial_path)))
    }
}

/// Set when the engine shuts down.
#[derive(Clone, Default)]
struct Deadline(Arc<OnceLock<Instant>>);

impl Deadline {
    fn check(&self) -> io::Result<()> {
        let has_passed = self.0.get().is_some_and(|&deadline| deadline <= Instant::now());
        if has_passed { Err(io::Error::other("the engine was closed before the write finished")) } else { Ok(()) }
    }
}

struct DeadlineWriter<'a> {
    file: File,
    deadline: &'a Deadline,
}

impl Write for DeadlineWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.deadline.check().and_then(|()| self.file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

/// A cache file being written. Drop blocks until the writer has finished or timed out, and so released the weights'
/// memory.
pub(crate) struct BackgroundWrite {
    thread: Mutex<Option<JoinHandle<()>>>,
    deadline: Deadline,
}

impl BackgroundWrite {
    pub fn wait(&self) {
        let mut thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = thread.take().map(JoinHandle::join);
    }
}

impl Drop for BackgroundWrite {
    fn drop(&mut self) {
        let _ = self.deadline.0.set(Instant::now() + SHUTDOWN_GRACE_PERIOD);
        self.wait();
    }
}
