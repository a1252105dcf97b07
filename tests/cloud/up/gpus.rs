//! `up` with a mock NVML and the real NVRTC.

use super::*;
use crate::needs::installed;

pub const IDLE_GPU: &str = "NVIDIA GeForce RTX 4090,24564,24100,8,plain";
const BUSY_GPU: &str = "NVIDIA GeForce RTX 4090,24564,3000,8,plain";

/// Exposes `gpu` through the mock NVML only. CUDA sees no device, even on a machine that has one.
pub fn with_gpu(machine: &Machine, gpu: &str, mut command: Command) -> Command {
    let library = machine.path("libnvidia-ml.so.1");
    if !library.exists() {
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/nvml.c"), "-o"]);
        assert!(cc.arg(library).status().unwrap().success());
    }
    command.env("LD_LIBRARY_PATH", machine.0.path()).env("STAND_IN_CARDS", gpu).env("CUDA_VISIBLE_DEVICES", "GPU-c00");
    command
}

#[test]
fn unused_gpu_fails_without_allow_cpu() {
    let machine = Machine::with_config(&child_config(&[]));
    let up = || with_gpu(&machine, IDLE_GPU, machine.up());
    run(up().env("STAND_IN_INIT", "18")).assert_err(1, "detect", "a reboot");
    run(&mut up()).assert_err(1, "check", "RTX 4090 is there and unused");
    assert!(!machine.has_server());

    let summary = run(up().arg("--allow-cpu")).assert_ok();
    assert!(contains(&summary["receipt"], "显卡：NVIDIA GeForce RTX 4090\n显存：24.0 GB\n档位：large"), "{summary}");
    assert!(machine.read(".env.tune").contains("SIZE_TIER=large\nQUANT=int8\n"));
}

#[test]
fn finds_nvrtc_in_inactive_conda_environment() {
    let Some(python) = installed("METAINFER_TEST_PYTHON") else { return };
    let machine = Machine::with_config(&(child_config(&["compile"]) + "path = \".\""));
    let environment = machine.path("miniconda3/envs/llm");
    write_program(&environment.join("bin/vllm"), "");
    let wheels = python.parent().unwrap().with_file_name("lib");
    std::os::unix::fs::symlink(wheels, environment.join("lib")).unwrap();

    let mut up = with_gpu(&machine, BUSY_GPU, machine.up());
    let summary = run(up.env("STAND_IN_NVML_CUDA", "12090").env("PATH", "/nowhere")).assert_ok();
    assert_eq!(summary["gpu"]["cuda"], "12.9");
    assert_eq!(machine.child_info(&summary)["variables"]["PATH"], format!("/nowhere:{}/bin", environment.display()));
}
