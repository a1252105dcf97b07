//! The three files that scripts read.

use super::*;

/// The values of the variables `names` after a shell sources `.env.tune`.
fn source_variables(directory: &Path, names: &str) -> Vec<String> {
    let words: String = names.split_whitespace().map(|name| format!(" \"${name}\"")).collect();
    let script = format!("set -eu; . ./.env.tune; printf '%s\\0'{words}");
    let output = run_for_stdout(Command::new("sh").args(["-c", &script]).current_dir(directory));
    output.split_terminator('\0').map(str::to_owned).collect()
}

#[test]
fn files_contain_every_field_that_scripts_read() {
    let root = tempfile::tempdir().unwrap();
    let directory = root.path().join("new");
    let printed =
        run_for_json(gpu_command().args(["--memory-mib", "23028", "--server-id", "7", "--write"]).arg(&directory));
    let (machine, tune) = (read_json(directory.join("gpu-env.json")), read_json(directory.join("tune-inference.json")));
    for (object, fields) in [
        (&machine, "server_id detected_at"),
        (&machine["host"], "hostname kernel os arch cpu_count mem_total_gb"),
        (&machine["gpu"], "nvidia_smi_ok count name memory_total_mb memory_total_gb driver_version cuda_version"),
        (&machine["tier_hint"], "size_tier suggested_quant"),
        (&tune, "decided_at env_tune_path"),
        (&tune["gpu"], "name memory_gb count driver cuda"),
        (&tune["decision"], "size_tier quantization torch_dtype max_batch max_seq inference_engine"),
    ] {
        assert!(fields.split(' ').all(|field| object.get(field).is_some()), "{object}");
    }
    assert!(tune.as_object().unwrap().iter().all(|(field, value)| printed[field] == *value));
    assert!(machine["server_id"] == "7" && machine["gpu"]["memory_total_gb"] == 22.5);
    assert_eq!(tune["env_tune_path"], directory.join(".env.tune").to_str().unwrap());
    let names = "SIZE_TIER QUANT TORCH_DTYPE MAX_BATCH MAX_SEQ BNB_LOAD_IN_4BIT BNB_LOAD_IN_8BIT INFER_ENGINE USE_VLLM \
        INFER_HOST INFER_PORT DEFAULT_ACTIVE_MODEL GPU_NAME";
    assert_eq!(
        source_variables(&directory, names).join("|"),
        "large|int8|bfloat16|2|4096|false|true|metainfer|false|127.0.0.1|8000||a GPU with 23028 MiB"
    );
    assert_eq!(std::fs::read_dir(&directory).unwrap().count(), 3);
}

#[test]
fn names_and_paths_are_shell_quoted() {
    let root = tempfile::tempdir().unwrap();
    let (directory, name) = (&root.path().canonicalize().unwrap(), "7b 模型 it's \"$(touch ran)\" `touch ran`;\\\n~");
    std::os::unix::fs::symlink(TINY_MODEL, directory.join(name)).unwrap();
    let mut command = gpu_command();
    command.args(["--memory-mib", "16384", "--write", ".", "--host", "~", "--model", name]).current_dir(directory);
    run_for_json(command.args(["--model", "coder-2.5=owner/name"]));
    let names =
        "DEFAULT_ACTIVE_MODEL _7B____IT_S____TOUCH_RAN____TOUCH_RAN______MODEL_PATH CODER_2_5_MODEL_PATH INFER_HOST";
    assert_eq!(source_variables(directory, names), [name, directory.join(name).to_str().unwrap(), "owner/name", "~"]);
    assert!(!directory.join("ran").exists());
}

#[test]
fn quantized_checkpoint_disables_bitsandbytes() {
    let directory = tempfile::tempdir().unwrap();
    let flags = ["--memory-mib", "16384", "--model"];
    run_for_json(gpu_command().args(flags).arg(fixture("gptq-4")).arg("--write").arg(directory.path()));
    assert_eq!(source_variables(directory.path(), "QUANT BNB_LOAD_IN_4BIT"), ["int4", "false"]);
}

#[test]
fn writes_nothing_if_model_does_not_fit_or_names_collide() {
    let directory = tempfile::tempdir().unwrap();
    for (flags, cause) in [
        (vec!["--memory-mib", "100", "--model", TINY_MODEL], "MiB are missing"),
        (vec!["--memory-mib", "16384", "--model", TINY_MODEL, "--model", "LLAMA=x"], "LLAMA_MODEL_PATH"),
    ] {
        assert_contains(run_for_error(gpu_command().args(flags).arg("--write").arg(directory.path())), cause);
        assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 0);
    }
}
