//! Loading on the CUDA simulator: errors and warnings when a requirement is missing or the GPU computes wrongly.

use super::checkpoints::create_dense_model;
use super::serving::BF16_TOLERANCE;
use super::simulator::{SCRIPT_PATH, Server, Variables, create_prompt, create_simulated_command};
use super::*;

/// `--device cuda` fails and `--device auto` runs on the CPU, both with `expected_texts` on stderr.
#[track_caller]
fn assert_gpu_is_rejected(create_command: impl Fn(Command) -> Command, expected_texts: &[&str]) {
    for (device, expected_status) in [("cuda", 1), ("auto", 0)] {
        let (response, stderr) = run_json(create_command(create_chat_command(device)), expected_status);
        assert!(!stderr.contains("panicked"), "{device}: {stderr}");
        assert_contains_all(&stderr, expected_texts);
        assert_eq!(stderr.contains("using the CPU"), device == "auto", "{stderr}");
        assert_eq!(response["completion_tokens"].is_u64(), device == "auto", "{response}");
    }
}

#[test]
fn a_missing_requirement_is_reported_with_its_remedy_and_auto_uses_the_cpu() {
    for (variable, expected_texts) in [
        (("CUDA_SIMULATOR_DRIVER_VERSION", "11080"), ["supports CUDA 11.8", "Update it"]),
        (("CUDA_SIMULATOR_DRIVER_VERSION", "12020"), ["the driver supports CUDA 12.2", "no newer than the driver"]),
        (("CUDA_SIMULATOR_CAPABILITY", "61"), ["capability 6.1", "7.0 is needed"]),
        (("CUDA_SIMULATOR_MEMORY_MIB", "300"), ["300 are free", "MiB are missing"]),
    ] {
        assert_gpu_is_rejected(|chat| create_simulated_command(&chat, &[variable]), &expected_texts);
    }
}

#[test]
fn a_missing_nvrtc_is_reported_and_auto_uses_the_cpu() {
    let system_libraries = Command::new("/sbin/ldconfig").arg("-p").output().unwrap().stdout;
    if String::from_utf8_lossy(&system_libraries).contains("libnvrtc.so") {
        return eprintln!("skipped: NVRTC is a system library here, so LD_LIBRARY_PATH cannot hide it");
    }
    let library_path = run_for_stdout(Command::new(SCRIPT_PATH).args(["printenv", "LD_LIBRARY_PATH"]));
    let simulator_directory = Path::new(library_path.split(':').next().unwrap());
    let driver_directory = tempfile::tempdir().unwrap();
    for name in ["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"] {
        std::os::unix::fs::symlink(simulator_directory.join(name), driver_directory.path().join(name)).unwrap();
    }
    let use_driver_only = |mut chat: Command| {
        chat.env("LD_LIBRARY_PATH", driver_directory.path()).env_remove("CUDA_VISIBLE_DEVICES");
        chat
    };
    assert_gpu_is_rejected(use_driver_only, &["NVRTC (libnvrtc)", "was not found", "LD_LIBRARY_PATH"]);
}

#[test]
fn a_gpu_that_computes_nothing_fails_the_self_check_and_auto_uses_the_cpu() {
    let variables = [("CUDA_SIMULATOR_EXECUTE", "0")];
    assert_gpu_is_rejected(|chat| create_simulated_command(&chat, &variables), &["failed its self-check"]);
}

/// The server logs one warning, with `expected_text`. The prompt is long enough for cuBLAS.
fn check_fallback(variables: Variables<'_>, expected_text: &str) {
    let (model, prompt) = (create_dense_model(), create_prompt(1, 70, 256));
    let server = Server::start_simulated(model.path(), &["--precision", "int4", "--max-batch", "4"], variables);
    server.assert_matches_reference(model.path(), "int4", &prompt, BF16_TOLERANCE, expected_text);
    let stderr = server.read_stderr();
    let warnings: Vec<_> = stderr.lines().filter(|line| line.contains("WARN")).collect();
    assert!(warnings.len() == 1 && warnings[0].contains(expected_text), "{stderr}");
}

#[test]
fn a_faulty_kernel_warns_and_falls_back() {
    check_fallback(&[("CUDA_SIMULATOR_FAULT", "ldmatrix")], "`tensor-core-attention` failed the self-check");
}

#[test]
fn a_missing_cublas_warns_and_falls_back() {
    check_fallback(&[("CUDA_SIMULATOR_CUBLAS", "0")], "without cuBLAS");
}
