//! Which files are fetched, and which models are rejected before the download.

use metainfer_model::Checkpoint;
use safetensors::Dtype;

use super::{MODEL, SINGLE_WEIGHTS_FILE, STORE_URL, Setup, assert_says, safetensors};
use crate::directory::describe_skipped;
use crate::{check_before_download, fetch_metadata};

fn list_fetched_names(setup: &Setup, model: &str) -> Vec<String> {
    setup.fetch(model, None).files.into_iter().map(|file| file.name).collect()
}

#[test]
fn skips_trainer_state() {
    let setup = Setup::new();
    let trainer_state = "optimizer.pt optimizer_1.bin scheduler.pt scaler.pt rng_state_3.pth trainer_state.json \
        random_states_0.pkl pytorch_model.bin pytorch_model-00001-of-00002.bin tf_model.h5 runs/a/events.out.tfevents.1 \
        checkpoint-500/model.safetensors checkpoint-500/config.json global_step9/rank_0_model_states.pt";
    trainer_state.split(' ').chain(["lora/adapter_model.bin", "modeling.py"]).for_each(|name| setup.put(name, "x"));
    setup.put("SHA256SUMS", format!("{}  optimizer.pt\n", "0".repeat(64)));
    let expected = "SHA256SUMS chat_template.jinja config.json lora/adapter_model.bin model.safetensors modeling.py tokenizer.json";
    assert_eq!(list_fetched_names(&setup, STORE_URL).join(" "), expected);
}

#[test]
fn fetches_files_that_serving_may_need() {
    let setup = Setup::new();
    let names = ["spk_dict.pt", "2_Dense/pytorch_model.bin", "scheduler.py", "scaler.pkl", "scheduler.json", "a.jsonl"];
    names.into_iter().for_each(|name| setup.put(name, "x"));
    let fetched = list_fetched_names(&setup, STORE_URL);
    assert!(names.iter().all(|&name| fetched.contains(&name.to_owned())), "{fetched:?}");
}

#[test]
fn deletes_local_file_only_if_store_no_longer_lists_it() {
    let setup = Setup::new();
    let output_directory = setup.cache.path().join("out");
    let names = ["pytorch_model.bin", "checkpoint-500/model.safetensors", "removed.txt"];
    setup.hub.state().files.clear();
    names.into_iter().for_each(|name| setup.put(name, "x"));
    setup.fetch(STORE_URL, Some(&output_directory));
    // With these two files, the first two of `names` are skipped.
    ["config.json", SINGLE_WEIGHTS_FILE].into_iter().for_each(|name| setup.put(name, "{}"));
    setup.hub.state().files.remove("removed.txt");
    for _ in 0..2 {
        assert_eq!(setup.fetch(STORE_URL, Some(&output_directory)).files.len(), 2);
        assert_eq!(names.map(|name| output_directory.join(name).exists()), [true, true, false]);
    }
}

#[test]
fn skipped_file_log_lists_top_level_first() {
    let paths = (10..40).map(|step| format!("checkpoint-{step}/a")).chain(["optimizer.pt".to_owned()]).collect();
    let message = describe_skipped(STORE_URL, &paths);
    for expected in ["skipped 31 ", STORE_URL, ": optimizer.pt, checkpoint-10/a, ", "checkpoint-28/a, ..."] {
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn fetches_revision_metadata_without_weights_and_reports_adapter() {
    let setup = Setup::new();
    setup.put("adapter_model.bin", "x");
    let metadata = fetch_metadata(MODEL, Some("main"), &setup.options).unwrap();
    assert_eq!(std::fs::read_to_string(metadata.directory.join("chat_template.jinja")).unwrap(), "hello");
    assert!(!metadata.directory.join(SINGLE_WEIGHTS_FILE).exists());
    assert_eq!(metadata.adapter_file, Some("adapter_model.bin"));
    let _ = fetch_metadata(MODEL, Some("v2"), &setup.options);
    assert!(setup.hub.state().requests.iter().any(|request| request.line.contains("/resolve/v2/config.json")));
}

#[test]
fn fetches_weights_for_external_servers() {
    let setup = Setup::new();
    setup.hub.state().files.clear();
    let names = ["checkpoint-5/pytorch_model.bin", "checkpoint-5/optimizer.pt", "model.pt", "q4.gguf"];
    names.into_iter().for_each(|name| setup.put(name, "x"));
    assert_eq!(list_fetched_names(&setup, STORE_URL), ["checkpoint-5/pytorch_model.bin", "model.pt", "q4.gguf"]);
}

#[test]
fn rejects_adapter_with_base_weights_before_and_after_download() {
    for name in ["adapter_model.safetensors", "adapter_model.bin"] {
        let setup = Setup::new();
        setup.put(name, "x");
        for model in [MODEL, STORE_URL] {
            assert_says(&check_before_download(model, &setup.options).err().unwrap(), &[model, name]);
            assert_says(&Checkpoint::open(&setup.resolve(model)).unwrap_err(), &[name]);
        }
    }
}

#[test]
fn vllm_only_checkpoint_is_fetched_but_fails_builtin_header_check() {
    for (method, tensor) in
        [("fp8", ("a.weight", Dtype::F8_E4M3, 8)), ("compressed-tensors", ("a.weight_packed", Dtype::I32, 8))]
    {
        let setup = Setup::new();
        let config = serde_json::json!({"model_type": "tiny", "vision_config": {}, "quantization_config": {"quant_method": method}});
        setup.put("config.json", config.to_string());
        setup.put("preprocessor_config.json", "{ }");
        setup.put(SINGLE_WEIGHTS_FILE, safetensors(&[tensor]));
        assert_says(&check_before_download(MODEL, &setup.options).err().unwrap(), &[MODEL, method]);
        let expected =
            ["chat_template.jinja", "config.json", SINGLE_WEIGHTS_FILE, "preprocessor_config.json", "tokenizer.json"];
        assert_eq!(list_fetched_names(&setup, MODEL), expected);
    }
}
