//! Single and sharded safetensors files, valid and corrupt.

use metainfer_compute::StoredType;
use safetensors::Dtype;
use serde_json::json;

use super::{TempModel, safetensors};
use crate::Checkpoint;
use crate::checkpoint::{INDEX_FILE, SINGLE_WEIGHTS_FILE};

const FIRST_SHARD: &str = "model-00001-of-00002.safetensors";
const SECOND_SHARD: &str = "model-00002-of-00002.safetensors";

fn create_sharded_model() -> TempModel {
    let temp_model = TempModel::new();
    temp_model
        .remove(SINGLE_WEIGHTS_FILE)
        .write(FIRST_SHARD, safetensors(&[("first", Dtype::F32, 2)]))
        .write(SECOND_SHARD, safetensors(&[("second", Dtype::F32, 3), ("first", Dtype::F32, 9)]))
        .set_json_keys(INDEX_FILE, json!({"weight_map": {"first": FIRST_SHARD, "second": SECOND_SHARD}}));
    temp_model
}

fn list_tensor_lengths(temp_model: &TempModel) -> Vec<usize> {
    temp_model.open().checkpoint.shapes().into_values().flatten().collect()
}

#[test]
fn index_selects_shards_and_resolves_duplicate_tensors() {
    let temp_model = create_sharded_model();
    temp_model.write("consolidated.safetensors", "never read").write(SINGLE_WEIGHTS_FILE, "never read");
    assert_eq!(list_tensor_lengths(&temp_model), [2, 3]);
}

#[test]
fn ignores_stale_index() {
    let temp_model = TempModel::new();
    temp_model.set_json_keys(INDEX_FILE, json!({"weight_map": {"first": FIRST_SHARD}}));
    assert_eq!(list_tensor_lengths(&temp_model), [16]);
}

#[test]
fn single_weights_file_may_have_any_name() {
    let temp_model = TempModel::new();
    temp_model
        .write("mine.safetensors", temp_model.read(SINGLE_WEIGHTS_FILE))
        .write("._mine.safetensors", "x")
        .remove(SINGLE_WEIGHTS_FILE);
    assert_eq!(list_tensor_lengths(&temp_model), [16]);
}

#[test]
fn integer_buffers_have_shapes_and_dominant_dtype_is_by_bytes() {
    let temp_model = TempModel::new();
    let tensors = [("mask", Dtype::BOOL, 900), ("a", Dtype::F16, 30), ("b", Dtype::F32, 20), ("c", Dtype::BF16, 35)];
    let checkpoint = temp_model.write(SINGLE_WEIGHTS_FILE, safetensors(&tensors)).open().checkpoint;
    assert_eq!(checkpoint.shapes()["mask"], [900]);
    assert_eq!(checkpoint.find_dominant_dtype(), StoredType::F32);
    assert_eq!(checkpoint.into_tensors().len(), 3);
}

#[test]
fn shard_errors_name_the_shard() {
    create_sharded_model().remove(SECOND_SHARD).assert_rejected(&[SECOND_SHARD, "missing"]);
    create_sharded_model().remove(INDEX_FILE).assert_rejected(&[FIRST_SHARD, INDEX_FILE]);
    create_sharded_model().remove(INDEX_FILE).remove(SECOND_SHARD).assert_rejected(&[FIRST_SHARD, INDEX_FILE]);
    create_sharded_model()
        .write(FIRST_SHARD, safetensors(&[("other", Dtype::F32, 2)]))
        .assert_rejected(&[FIRST_SHARD, "lacks `first`"]);
    create_sharded_model().write(INDEX_FILE, "{}").assert_rejected(&[INDEX_FILE, "weight_map"]);
}

#[test]
fn rejects_index_path_outside_the_directory() {
    for name in ["../model.safetensors", "/model.safetensors", "C:\\model.safetensors"] {
        create_sharded_model()
            .set_json_keys(INDEX_FILE, json!({"weight_map": {"first": name}}))
            .assert_rejected(&["outside the directory"]);
    }
}

#[test]
fn reports_truncation_at_any_length() {
    let temp_model = TempModel::new();
    let original = temp_model.read(SINGLE_WEIGHTS_FILE);
    for length in 1..original.len() {
        temp_model.write(SINGLE_WEIGHTS_FILE, &original[..length]).assert_rejected(&[SINGLE_WEIGHTS_FILE, "truncated"]);
    }
}

#[test]
fn rejects_trailing_bytes_and_non_safetensors_content() {
    let temp_model = TempModel::new();
    let longer = [temp_model.read(SINGLE_WEIGHTS_FILE), vec![0]].concat();
    temp_model.write(SINGLE_WEIGHTS_FILE, longer).assert_rejected(&[SINGLE_WEIGHTS_FILE, "its header describes"]);
    temp_model
        .write(SINGLE_WEIGHTS_FILE, "<html>Sign in</html>")
        .assert_rejected(&[SINGLE_WEIGHTS_FILE, "not a valid safetensors"]);
}

#[test]
fn corrupt_header_fails_or_gives_in_bounds_tensors() {
    let temp_model = TempModel::new();
    let original = temp_model.read(SINGLE_WEIGHTS_FILE);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut corrupted = original.clone();
        corrupted[random.usize(..original.len() - 32)] = random.choice(*b"0189-,[]{}\"e\0\xff").unwrap();
        match Checkpoint::open(temp_model.write(SINGLE_WEIGHTS_FILE, corrupted).0.path()) {
            Ok(checkpoint) => assert!(checkpoint.shapes().values().all(|shape| shape.iter().product::<usize>() == 16)),
            Err(error) => assert!(error.to_string().contains(SINGLE_WEIGHTS_FILE), "{error}"),
        }
    }
}

#[test]
fn rejects_unsupported_quantization_with_a_hint() {
    let temp_model = TempModel::new();
    temp_model
        .set_json_keys("config.json", json!({"quantization_config": {"quant_method": "bitsandbytes", "bits": 4}}));
    // With `bnb_4bit_quant_storage`, packed weights have a floating-point type.
    for dtype in [Dtype::U8, Dtype::BF16] {
        let tensors = safetensors(&[("q.weight", dtype, 4), ("q.weight.absmax", Dtype::F32, 1)]);
        temp_model.write(SINGLE_WEIGHTS_FILE, tensors).assert_rejected(&["bitsandbytes", "--precision"]);
    }
    for (name, dtype) in [("q.qweight", Dtype::I32), ("q.weight", Dtype::U32), ("q.weight", Dtype::F8_E4M3)] {
        TempModel::new()
            .write(SINGLE_WEIGHTS_FILE, safetensors(&[(name, dtype, 4)]))
            .assert_rejected(&[name, "quantized"]);
    }
}

#[test]
fn detects_unsupported_weight_formats() {
    let kinds = [("pytorch_model.bin", "PyTorch"), ("q4.gguf", "GGUF"), ("adapter_model.safetensors", "LoRA")];
    for (file, kind) in kinds {
        let temp_model = TempModel::new();
        temp_model.remove(SINGLE_WEIGHTS_FILE).write(file, "x").assert_rejected(&[kind]);
        temp_model.remove("config.json").assert_rejected(&["config.json", kind]);
    }
}

#[test]
fn ignores_stale_quantization_config_unless_it_changes_the_computation() {
    let temp_model = TempModel::new();
    let set_quantization = |keys| temp_model.set_json_keys("config.json", json!({"quantization_config": keys}));
    for keys in [
        json!({"quant_method": "bitsandbytes", "load_in_4bit": true}),
        json!({"load_in_8bit": true}),
        json!({"quant_method": "fp8"}),
        json!({"quant_method": "gptq", "bits": 3}),
        json!({"quant_method": "compressed-tensors", "transform_config": {}}),
    ] {
        assert_eq!(list_tensor_lengths(set_quantization(keys)), [16]);
    }
    set_quantization(json!({"quant_method": "bitnet", "quantization_mode": "online"})).assert_rejected(&["bitnet"]);
    set_quantization(json!({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"})).assert_rejected(&["rotation"]);
}

#[test]
fn rejects_base_weights_with_an_adapter() {
    for name in ["adapter_model.safetensors", "adapter_model.bin", "adapter_model-00001-of-00002.safetensors"] {
        TempModel::new().write(name, "x").assert_rejected(&[name, "merge_and_unload"]);
        create_sharded_model().write(name, "x").assert_rejected(&[name, "merge_and_unload"]);
    }
    assert_eq!(list_tensor_lengths(TempModel::new().write("adapter_model.bin.backup", "x")), [16]);
}
