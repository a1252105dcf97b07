//! Checkpoints packed by the GPTQ and AWQ tools, compared with transformers on the dequantized weights.

use std::fs;
use std::path::Path;

use metainfer_compute::{Device, InstructionSet, Settings, WeightFormat, Weights};
use safetensors::Dtype;
use serde_json::{Value, json};

use super::recorded_logits::{CACHE_SHAPE, check_recorded_logits, measure_max_error};
use super::recording::{Recording, TINY_TOLERANCE};
use super::{Checkpoint, Model, OwnedTensor, edit_tensors, fixture, load_all_recipes, load_transposed_recipe};
use crate::read_config;

const MODELS: [&str; 8] = [
    "gptq-4",
    "gptq-4-act-order",
    "gptq-4-borrowing",
    "gptq-8-one-group",
    "gptq-8-v2",
    "gptq-mixed",
    "gptq-4-experts",
    "awq-4",
];

/// Quantizing activations to 8 bits adds an error of up to 0.2 on these models, whose attention is sharp.
const INT8_ACTIVATION_TOLERANCE: f32 = 0.3;

const DOWN_PROJ: &str = "model.layers.0.mlp.down_proj";

fn load_weights(directory: &Path, format: WeightFormat, kernels: InstructionSet) -> Weights {
    let settings = Settings { device: Device::Cpu, format, kernels, threads: 2, tuning: Default::default() };
    Weights::new(Checkpoint::open(directory).unwrap().into_tensors(), settings).unwrap()
}

#[test]
fn every_layout_matches_transformers_at_f32() {
    for name in MODELS {
        assert_eq!(check_recorded_logits(name, &load_all_recipes(), &InstructionSet::detect_supported()), [""; 0]);
    }
}

#[test]
fn every_layout_approximates_transformers_on_quantized_kernels() {
    for name in MODELS {
        let (recording, directory) = (Recording::read(name), fixture("models").join(name));
        let architecture = Model::open(&directory).resolve(&load_all_recipes()).unwrap().architecture;
        for kernels in InstructionSet::detect_supported() {
            let mut weights = load_weights(&directory, WeightFormat::F16, kernels);
            let error = measure_max_error(&mut weights, &architecture, &recording.prompts, &recording.cases[0]);
            assert!(error <= INT8_ACTIVATION_TOLERANCE, "{name} on {} is off by {error}", kernels.name());
        }
    }
}

#[test]
fn quantized_module_may_be_marked_transposed() {
    let (recording, directory) = (Recording::read("gptq-4-act-order"), fixture("models/gptq-4-act-order"));
    let recipe = load_transposed_recipe("phi3");
    let architecture = Model::open(&directory).resolve(&[recipe]).unwrap().architecture;
    let mut weights = load_weights(&directory, WeightFormat::F32, InstructionSet::detect_best());
    assert!(measure_max_error(&mut weights, &architecture, &recording.prompts, &recording.cases[0]) <= TINY_TOLERANCE);
}

/// Loads a model after setting the config `keys` and applying `change` to its tensors. Returns the first error.
fn load_modified(name: &str, keys: Value, change: impl FnOnce(&mut Vec<OwnedTensor>)) -> Result<(), String> {
    let recording = Recording::read(name);
    let copy = recording.build_directory(&recording.cases[0]);
    let directory = copy.path();
    edit_tensors(directory, change);
    let config = Model::from_fixture(name).with_config(keys).config;
    fs::write(directory.join("config.json"), config.to_string()).unwrap();

    read_config(directory).and_then(|_| Checkpoint::open(directory)).map_err(|error| error.to_string())?;
    let architecture =
        Model::open(directory).resolve(&load_all_recipes()).map_err(|error| error.to_string())?.architecture;
    let mut weights = load_weights(directory, WeightFormat::F16, InstructionSet::detect_best());
    weights.build_decoder(&architecture, CACHE_SHAPE, &mut |_, _| {}).map(drop).map_err(|error| error.to_string())
}

fn find_tensor<'a>(tensors: &'a mut [OwnedTensor], suffix: &str) -> &'a mut OwnedTensor {
    tensors.iter_mut().find(|tensor| tensor.name == format!("{DOWN_PROJ}.{suffix}")).unwrap()
}

#[track_caller]
fn assert_rejected(name: &str, change: impl FnOnce(&mut Vec<OwnedTensor>), cause: &str) {
    let message = load_modified(name, json!({}), change).unwrap_err();
    assert!(message.contains(DOWN_PROJ) && message.contains(cause), "{cause:?} in: {message}");
}

#[test]
fn rejects_missing_or_mistyped_quantized_tensor() {
    for (name, suffix) in [("gptq-8-v2", "g_idx"), ("gptq-4", "qweight"), ("awq-4", "qzeros"), ("awq-4", "scales")] {
        let remove =
            |tensors: &mut Vec<OwnedTensor>| tensors.retain(|tensor| tensor.name != format!("{DOWN_PROJ}.{suffix}"));
        assert_rejected(name, remove, &format!("`{suffix}` is missing"));
        let dtype = if suffix == "scales" { Dtype::I16 } else { Dtype::F32 };
        let cause = format!("`{suffix}` is not stored as");
        assert_rejected(name, |tensors| find_tensor(tensors, suffix).dtype = dtype, &cause);
    }
    let weight_name = format!("{DOWN_PROJ}.weight");
    assert_rejected("gptq-4", |tensors| find_tensor(tensors, "bias").name = weight_name, "as well as");
}

#[test]
fn rejects_quantized_tensor_of_wrong_shape() {
    for (name, suffixes) in
        [("gptq-4", &["qweight", "qzeros", "scales", "g_idx"][..]), ("awq-4", &["qweight", "qzeros"])]
    {
        for suffix in suffixes {
            let changes: [fn(&mut OwnedTensor); 3] = [
                |tensor| tensor.shape.push(1),
                |tensor| (tensor.shape[0], tensor.bytes) = (0, Vec::new()),
                |tensor| {
                    (*tensor.shape.last_mut().unwrap(), tensor.bytes) =
                        (tensor.shape.last().unwrap() * 3, tensor.bytes.repeat(3))
                },
            ];
            for change in changes {
                assert_rejected(name, |tensors| change(find_tensor(tensors, suffix)), "shape");
            }
        }
    }
}

#[test]
fn rejects_corrupt_groups_and_scales() {
    let overwrite = |suffix, start: &'static [u8]| {
        move |tensors: &mut Vec<OwnedTensor>| find_tensor(tensors, suffix).bytes[..start.len()].copy_from_slice(start)
    };
    assert_rejected("gptq-4", overwrite("g_idx", &[3, 0, 0, 0]), "names group 3");
    assert_rejected("gptq-4", overwrite("g_idx", &[0xff; 4]), "names group -1");
    assert_rejected("gptq-4", overwrite("g_idx", &[1, 0, 0, 0]), "a group of 63 inputs");
    assert_rejected("awq-4", overwrite("scales", &[0xff; 2]), "NaN");
}

#[test]
fn zero_bias_is_used_only_if_the_recipe_requires_it() {
    let with_biases = json!({"mlp_bias": true});
    assert_eq!(load_modified("gptq-8-one-group", json!({}), |_| {}), Ok(()));
    assert_eq!(load_modified("gptq-8-one-group", with_biases.clone(), |_| {}), Ok(()));
    assert_rejected("gptq-8-one-group", |tensors| find_tensor(tensors, "bias").bytes[1] = 0x3c, "bias");
    let message = load_modified("gptq-8-v2", with_biases, |_| {}).unwrap_err();
    assert!(message.contains("gate_proj.bias"), "{message}");
}

#[test]
fn rejects_unsupported_quantization_config() {
    let cases = [
        ("gptq-4", json!({"quant_method": "compressed-tensors"}), "compressed-tensors"),
        ("gptq-4", json!({"bits": 3}), "3 bits"),
        ("gptq-4", json!({"bits": null}), "no `bits`"),
        ("gptq-4", json!({"group_size": 16}), "`group_size` of 16"),
        ("gptq-4", json!({"group_size": 0}), "`group_size` of 0"),
        ("gptq-4", json!({"checkpoint_format": "bitblas"}), "bitblas"),
        ("gptq-4", json!({"is_marlin_format": true}), "marlin"),
        ("gptq-4", json!({"rotation": "hadamard"}), "`rotation`"),
        ("gptq-8-v2", json!({"format": "gptq"}), "different layouts"),
        ("awq-4", json!({"version": "GEMV"}), "gemv"),
        ("awq-4", json!({"backend": "llm-awq"}), "llm-awq"),
        ("awq-4", json!({"bits": 8}), "8 bits"),
        ("awq-4", json!({"quant_method": "gptq"}), "does not match"),
    ];
    for (name, keys, cause) in cases {
        let mut scheme = Model::from_fixture(name).config["quantization_config"].clone();
        scheme.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
        let message = load_modified(name, json!({"quantization_config": scheme}), |_| {}).unwrap_err();
        assert!(message.contains(cause), "{cause:?} in: {message}");
    }
    let message = load_modified("awq-4", json!({"quantization_config": null}), |_| {}).unwrap_err();
    assert!(message.contains("no `quantization_config`"), "{message}");
}
