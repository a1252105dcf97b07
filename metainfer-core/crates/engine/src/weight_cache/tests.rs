use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::time::SystemTime;

use metainfer_compute::{KvCacheShape, Segment, Weights};
use metainfer_model::{Checkpoint, read_config};
use metainfer_test_support::fixture;
use safetensors::SafeTensors;
use safetensors::tensor::TensorView;
use tempfile::{TempDir, tempdir};

use super::*;
use crate::load::ModelSource;
use crate::{Engine, EngineOptions, Precision, Request};

const FORMATS: [WeightFormat; 5] =
    [WeightFormat::F32, WeightFormat::Bf16, WeightFormat::F16, WeightFormat::Int8, WeightFormat::Int4];
/// Together they cover a tied head, experts, linear attention and a quantized checkpoint.
const MODELS: [&str; 4] = ["llama", "qwen3", "qwen3_5_moe_text", "gptq-4-experts"];
const TOKENS: [u32; 4] = [7, 20, 33, 11];
const WEIGHTS: &str = "model.safetensors";
const GIB: u64 = 1 << 30;

fn copy_fixture(name: &str) -> TempDir {
    let copy = tempdir().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().flatten() {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    copy
}

/// A tiny model, cached as if it reached `MIN_CACHED_WEIGHT_BYTES`.
struct TinyModel {
    source: ModelSource,
    settings: Settings,
}

impl TinyModel {
    fn open(model: &Path, format: WeightFormat, kernels: InstructionSet) -> Self {
        let (config, checkpoint) = (read_config(model).unwrap().0, Checkpoint::open(model).unwrap());
        let source = ModelSource::new(model, &config, checkpoint, &EngineOptions::default()).unwrap();
        let settings = Settings { device: Device::Cpu, format, kernels, threads: 1, tuning: Default::default() };
        Self { source, settings }
    }

    fn int8(model: &Path) -> Self {
        Self::open(model, WeightFormat::Int8, InstructionSet::detect_best())
    }

    fn get_entry(&self, cache: &Path) -> Option<CacheEntry> {
        CacheEntry::new(cache, self.source.get_cache_key_inputs(), self.settings, MIN_CACHED_WEIGHT_BYTES)
    }

    /// The logits of [`TOKENS`] after calibration on `calibration_tokens`.
    fn compute_logits(self, cached: PackedWeights, calibration_tokens: &[u32]) -> (Vec<f32>, Weights) {
        let ModelSource { tensors, architecture, .. } = self.source;
        let mut weights = Weights::with_packed_weights(tensors, self.settings, cached, Default::default()).unwrap();
        weights.calibrate(&architecture, || calibration_tokens.to_vec(), &mut |_, _| {}).unwrap();
        let shape = KvCacheShape { page_count: 1, page_tokens: 16, state_slot_count: 1 };
        let mut decoder = weights.build_decoder(&architecture, shape, &mut |_, _| {}).unwrap();
        let mut logits = Vec::new();
        let segment = Segment {
            tokens: &TOKENS,
            start_position: 0,
            block_table: &[0],
            logit_count: TOKENS.len(),
            state_slot: 0,
            prompt_length: 0,
        };
        decoder.run(&[segment], &mut |row| logits.extend_from_slice(row.values)).unwrap();
        (logits, weights)
    }

    /// Some logits, and the weights if they had to be packed.
    fn run(self, cached: PackedWeights) -> (Vec<f32>, Option<PackedWeights>) {
        let (logits, weights) = self.compute_logits(cached, &TOKENS);
        (logits, weights.get_newly_packed())
    }

    fn run_uncached(self) -> Vec<f32> {
        self.run(PackedWeights::default()).0
    }

    /// Some logits, and whether the weights had to be packed.
    fn load(self, cache: &Path) -> (Vec<f32>, bool) {
        let entry = self.get_entry(cache).unwrap();
        let (logits, packed) = self.run(entry.read(2));
        (logits, packed.map(|packed| entry.save(packed).unwrap().wait()).is_some())
    }
}

/// The files of a cache, without its lock.
fn list_cache_files(cache: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(cache).unwrap().flatten().map(|entry| entry.path());
    let mut paths: Vec<_> = paths.filter(|path| !path.ends_with("metainfer.lock")).collect();
    paths.sort();
    paths
}

fn overwrite(path: &Path, offset: u64, bytes: &[u8]) {
    File::options().write(true).open(path).unwrap().write_all_at(bytes, offset).unwrap();
}

#[test]
fn packed_bytes_change_only_with_the_format_version() {
    let digests = FORMATS.map(|format| {
        let mut files = Vec::new();
        for model in MODELS {
            let (_, packed) =
                TinyModel::open(&fixture(model), format, InstructionSet::Portable).run(PackedWeights::default());
            packed.unwrap().write(&[0; 32], &mut files).unwrap();
        }
        format!("{:.8x}", Sha256::digest(files))
    });
    assert_eq!(
        format!("version {}: {}", PackedWeights::VERSION, digests.join(" ")),
        "version 1: 8f6e4849 157554c9 8f8c268b 55fd6bb4 90e7389f",
        "The packed layout changed, which invalidates users' cache files. Raise `PackedWeights::VERSION`, then update the digests."
    );
}

#[test]
fn cache_hit_skips_packing_and_gives_identical_logits() {
    let cache = tempdir().unwrap();
    for (model, format) in MODELS.into_iter().flat_map(|model| FORMATS.map(|format| (model, format))) {
        let load = || TinyModel::open(&fixture(model), format, InstructionSet::detect_best()).load(cache.path());
        let (logits, has_packed) = load();
        assert!(has_packed && !logits.is_empty(), "{model} {format:?}");
        assert!(load() == (logits, false), "{model} {format:?}");
    }
    assert_eq!(list_cache_files(cache.path()).len(), MODELS.len() * FORMATS.len());
}

#[test]
fn modified_checkpoint_replaces_its_cache_file() {
    let (cache, model, blobs) = (tempdir().unwrap(), copy_fixture("llama"), tempdir().unwrap());
    let weights = model.path().join(WEIGHTS);
    let original = TinyModel::int8(model.path()).load(cache.path()).0;
    fs::copy(&weights, blobs.path().join("original")).unwrap();

    // Change one weight outside every fingerprint sample and first panel, keeping the size and the mtime.
    let (header, tensors) = SafeTensors::read_metadata(&fs::read(&weights).unwrap()).unwrap();
    let offset = 8 + header + tensors.info("lm_head.weight").unwrap().data_offsets.0 + 20_000;
    let modified = weights.metadata().unwrap().modified().unwrap();
    overwrite(&weights, offset as u64, &[0x40, 0x40]);
    File::open(&weights).unwrap().set_modified(modified).unwrap();
    let tuned = TinyModel::int8(model.path()).run_uncached();
    assert!(tuned != original);
    assert!(TinyModel::int8(model.path()).load(cache.path()) == (tuned, true));

    fs::remove_file(&weights).unwrap();
    std::os::unix::fs::symlink(blobs.path().join("original"), &weights).unwrap();
    assert!(TinyModel::int8(model.path()).load(cache.path()) == (original.clone(), true));
    assert!(TinyModel::int8(model.path()).load(cache.path()) == (original, false));
    assert_eq!(list_cache_files(cache.path()).len(), 1);
}

#[test]
fn key_depends_on_config_and_architecture() {
    let (cache, model) = (tempdir().unwrap(), copy_fixture("gptq-8-v2"));
    let key = |tiny_model: TinyModel| tiny_model.get_entry(cache.path()).unwrap().key;
    let original = key(TinyModel::int8(model.path()));
    let mut shorter = TinyModel::int8(model.path());
    shorter.source.architecture.layers.pop();
    assert_ne!(key(shorter), original);
    let config = model.path().join("config.json");
    fs::write(&config, fs::read_to_string(&config).unwrap().replace("gptq_v2", "gptq")).unwrap();
    assert_ne!(key(TinyModel::int8(model.path())), original);
}

#[test]
fn corrupt_or_untrusted_file_is_replaced() {
    let (cache, other) = (tempdir().unwrap(), tempdir().unwrap());
    let load = || TinyModel::int8(&fixture("llama")).load(cache.path());
    let (logits, file) = (load().0, list_cache_files(cache.path()).remove(0));
    TinyModel::int8(&fixture("qwen2")).load(other.path());
    let length = file.metadata().unwrap().len();
    let resize = |length| File::options().write(true).open(&file).unwrap().set_len(length).unwrap();
    let corruptions: [&dyn Fn(); 10] = [
        &|| resize(0),
        &|| resize(66),
        &|| resize(length - 64),
        &|| resize(length + 64),
        &|| overwrite(&file, length / 2, &[0; 4096]),
        &|| overwrite(&file, 8, &(PackedWeights::VERSION - 1).to_le_bytes()),
        &|| overwrite(&file, 8, &(PackedWeights::VERSION + 1).to_le_bytes()),
        &|| _ = fs::copy(&list_cache_files(other.path())[0], &file).unwrap(),
        &|| fs::set_permissions(&file, fs::Permissions::from_mode(0o666)).unwrap(),
        // As left by a writer that is killed just before the rename.
        &|| fs::rename(&file, file.with_extension("metainfer-partial")).unwrap(),
    ];
    for (index, corrupt) in corruptions.into_iter().enumerate() {
        corrupt();
        assert!(load() == (logits.clone(), true), "damage {index}");
        assert!(load() == (logits.clone(), false), "after damage {index}");
        assert_eq!(list_cache_files(cache.path()), std::slice::from_ref(&file));
    }
}

#[test]
fn cached_matrices_of_another_format_are_ignored() {
    let open = |format| TinyModel::open(&fixture("llama"), format, InstructionSet::detect_best());
    let (_, same_size_weights) = open(WeightFormat::Bf16).run(PackedWeights::default());
    let (logits, packed) = open(WeightFormat::F16).run(same_size_weights.unwrap());
    assert!(packed.is_some() && logits == open(WeightFormat::F16).run_uncached());
}

#[test]
fn calibration_reduces_int4_error_in_every_layer_type() {
    for model in ["llama", "qwen3", "qwen3_5_text", "qwen3_moe", "qwen3_5_moe_text"] {
        let open = |format| TinyModel::open(&fixture(model), format, InstructionSet::Portable);
        let exact = open(WeightFormat::F32).run_uncached();
        // The error of the best row, since any quantization may route a token to another expert.
        let [uncalibrated, calibrated] = [&[][..], &TOKENS].map(|calibration_tokens| {
            let (logits, _) = open(WeightFormat::Int4).compute_logits(PackedWeights::default(), calibration_tokens);
            let errors: Vec<f32> =
                logits.iter().zip(&exact).map(|(rounded, exact)| (rounded - exact).powi(2)).collect();
            let rows: Vec<f32> = errors.chunks(errors.len() / TOKENS.len()).map(|row| row.iter().sum()).collect();
            rows.into_iter().fold(f32::MAX, f32::min)
        });
        assert!(calibrated < 0.7 * uncalibrated, "{model}: {calibrated} against {uncalibrated}");
    }
}

#[test]
fn rejected_cache_file_reports_skipped_calibration() {
    let open = |format| TinyModel::open(&fixture("llama"), format, InstructionSet::detect_best());
    let packed = |format| open(format).run(PackedWeights::default()).1.unwrap();
    let cached = [PackedWeights::default(), packed(WeightFormat::Int4), packed(WeightFormat::Int8)];
    let missed =
        cached.map(|cached| open(WeightFormat::Int4).compute_logits(cached, &TOKENS).1.is_missing_calibration());
    assert_eq!(missed, [false, false, true]);
}

#[test]
fn concurrent_loads_leave_one_valid_file() {
    let cache = tempdir().unwrap();
    let load = || TinyModel::int8(&fixture("llama")).load(cache.path());
    let logits = TinyModel::int8(&fixture("llama")).run_uncached();
    thread::scope(|scope| _ = [(); 3].map(|()| scope.spawn(|| assert!(load().0 == logits))));
    assert_eq!(list_cache_files(cache.path()).len(), 1);
    assert!(load() == (logits, false));
}

#[test]
fn aborted_or_failed_write_leaves_no_file() {
    let cache = tempdir().unwrap();
    let tiny_model = TinyModel::int8(&fixture("llama"));
    let (entry, (logits, packed)) =
        (tiny_model.get_entry(cache.path()).unwrap(), tiny_model.run(PackedWeights::default()));
    let expired = Deadline(Arc::new(Instant::now().into()));
    assert!(entry.write(&packed.unwrap(), &expired).is_err());
    assert!(list_cache_files(cache.path()).is_empty());

    let under_a_file = cache.path().join("metainfer.lock/packed");
    assert!(TinyModel::int8(&fixture("llama")).load(&under_a_file) == (logits, true));
    assert!(TinyModel::int8(&fixture("llama")).get_entry(&fixture("llama/not/there/yet")).is_none());
}

#[test]
fn eviction_removes_least_recently_used_cache_files_only() {
    let cache = tempdir().unwrap();
    let files = ["a", "b", "c"].map(|name| directory::get_complete_path(cache.path(), name));
    let user_file = cache.path().join("own.packed");
    for (path, second) in [&user_file].into_iter().chain(&files).zip(1..) {
        let file = directory::create(path).unwrap();
        file.set_len(1000).unwrap();
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(second)).unwrap();
    }
    directory::open(&files[0]).unwrap();
    // With the 3,000 bytes in the cache, the size limit is 3,500.
    let free = 2 * GIB + 500;
    assert_eq!(directory::evict_files(cache.path(), 3501, free).unwrap_err().kind(), io::ErrorKind::StorageFull);
    assert_eq!(list_cache_files(cache.path()).len(), 4);
    directory::evict_files(cache.path(), 1500, free).unwrap();
    assert_eq!(list_cache_files(cache.path()), [files[0].clone(), files[2].clone(), user_file]);
    let size_limits = [1, 3, 20, 900].map(|available_gib| directory::compute_size_limit(available_gib * GIB) / GIB);
    assert_eq!(size_limits, [0, 1, 10, 32]);
}

#[test]
fn default_directory_follows_environment_variables() {
    let resolve = |set: &[(&str, &str)]| {
        let variable = |name: &str| set.iter().find(|(key, _)| *key == name).map(|(_, value)| OsString::from(value));
        get_default_directory(variable, Some("/home/a".into()))
    };
    assert_eq!(resolve(&[("METAINFER_PACKED_CACHE", "")]), Some("/home/a/.cache/metainfer/packed".into()));
    assert_eq!(resolve(&[("XDG_CACHE_HOME", "/x")]), Some("/x/metainfer/packed".into()));
    assert_eq!(resolve(&[("XDG_CACHE_HOME", "/x"), ("METAINFER_PACKED_CACHE", "/data")]), Some("/data".into()));
    assert_eq!(resolve(&[("METAINFER_PACKED_CACHE", "off")]), None);
    assert_eq!(resolve(&[("XDG_CACHE_HOME", "/x"), ("HF_HOME", "~/hf")]), Some("/home/a/hf/metainfer/packed".into()));
    assert_eq!(resolve(&[("HF_HUB_CACHE", "/hub")]), Some("/hub/metainfer/packed".into()));
    assert_eq!(resolve(&[("HF_HOME", "/hf"), ("METAINFER_PACKED_CACHE", "/data")]), Some("/data".into()));
}

/// The tiny model with its vocabulary repeated until it is large enough to be cached at f32.
fn create_large_model() -> TempDir {
    const REPEAT_COUNT: usize = 256;
    let model = copy_fixture("llama");
    let bytes = fs::read(model.path().join(WEIGHTS)).unwrap();
    let grow = |(name, tensor): (String, TensorView<'_>)| {
        let repeat_count = if name.contains("embed_tokens") || name.contains("lm_head") { REPEAT_COUNT } else { 1 };
        let shape = [&[tensor.shape()[0] * repeat_count], &tensor.shape()[1..]].concat();
        (name, tensor.dtype(), shape, tensor.data().repeat(repeat_count))
    };
    let grown: Vec<_> = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(grow).collect();
    let views =
        grown.iter().map(|(name, dtype, shape, data)| (name, TensorView::new(*dtype, shape.clone(), data).unwrap()));
    safetensors::serialize_to_file(views, None, &model.path().join(WEIGHTS)).unwrap();
    let config = model.path().join("config.json");
    let text = fs::read_to_string(&config).unwrap();
    fs::write(config, text.replace("\"vocab_size\": 288", &format!("\"vocab_size\": {}", 288 * REPEAT_COUNT))).unwrap();
    model
}

#[test]
fn engine_caches_only_large_models_before_closing() {
    let (cache, model) = (tempdir().unwrap(), create_large_model());
    let options = EngineOptions {
        packed_cache: Some(cache.path().into()),
        precision: Precision::F32,
        device: crate::Device::Cpu,
        threads: Some(2),
        ..EngineOptions::default()
    };
    let get_logprob = |model: &Path| {
        let engine = Engine::load(model.to_str().unwrap(), &options).unwrap();
        let mut request = Request::tokens(vec![7, 80, 33]);
        (request.max_tokens, request.logprobs, request.sampling.temperature) = (Some(1), Some(0), Some(0.0));
        let logprob = engine.generate(request).unwrap().wait().unwrap().tokens[0].logprob.unwrap();
        engine.close();
        logprob
    };
    get_logprob(&fixture("llama"));
    assert!(list_cache_files(cache.path()).is_empty());

    let first = get_logprob(model.path());
    let file = File::open(&list_cache_files(cache.path())[0]).unwrap();
    assert_eq!(get_logprob(model.path()), first);
    assert_eq!(file.metadata().unwrap().nlink(), 1, "the file was written again");
}

#[test]
fn gpus_share_one_entry_and_cache_only_quantized_weights() {
    let cache = tempdir().unwrap();
    let get_entry_name = |model, device, format, kernels| {
        let mut tiny_model = TinyModel::open(&fixture(model), format, kernels);
        tiny_model.settings.device = device;
        tiny_model.get_entry(cache.path()).map(|entry| entry.name)
    };
    let best = InstructionSet::detect_best();
    let name = get_entry_name("llama", Device::Cuda(1), WeightFormat::Int4, best).unwrap();
    assert!(name.ends_with(&format!("-int4-gpu-v{}", PackedWeights::VERSION)), "{name}");
    assert_eq!(get_entry_name("llama", Device::Wgpu, WeightFormat::Int4, InstructionSet::Reference), Some(name));
    assert_eq!(get_entry_name("llama", Device::Cuda(0), WeightFormat::Bf16, best), None);
    assert!(get_entry_name("gptq-4-experts", Device::Cuda(0), WeightFormat::Bf16, best).is_some());
}

#[test]
fn kernel_cache_is_private_survives_eviction_and_avoids_the_model_directory() {
    let (root, model) = (tempdir().unwrap(), tempdir().unwrap());
    let create = |packed_cache: &Path| create_kernel_cache(packed_cache, model.path());
    assert_eq!(create(&root.path().join("metainfer/packed")), Some(root.path().join("metainfer/kernels")));
    assert_eq!(create(&model.path().join("packed")), None);

    let directory = create(root.path()).unwrap();
    assert_eq!((directory.parent(), directory.metadata().unwrap().mode() & 0o777), (Some(root.path()), 0o700));
    directory::evict_files(root.path(), directory::compute_size_limit(10 * GIB), 10 * GIB).unwrap();
    assert!(directory.is_dir());
    fs::set_permissions(&directory, fs::Permissions::from_mode(0o777)).unwrap();
    assert_eq!(create(root.path()), None);
}
