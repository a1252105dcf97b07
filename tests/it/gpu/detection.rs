//! `metainfer gpu` against a mock NVML library built with `cc`, which Rust already requires for linking.

use super::*;

const MIXED_GPUS: &str = "T4,15360,15000,7,plain;Other,1,1,9,hidden;A10,23028,500,8,plain;A10,23028,22000,8,plain";

struct MockDriver(TempDir);

impl MockDriver {
    fn build(flags: &[&str]) -> Self {
        let directory = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut cc = Command::new("cc");
        cc.args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/nvml.c")]).args(flags);
        run_for_stdout(cc.arg("-o").arg(directory.path().join("libnvidia-ml.so.1")));
        Self(directory)
    }

    fn attach(&self, gpus: &str, mut command: Command) -> Command {
        command.env("LD_LIBRARY_PATH", self.0.path()).env("STAND_IN_CARDS", gpus);
        command
    }

    /// `metainfer gpu` with a plan for the tiny model.
    fn plan_command(&self, gpus: &str) -> Command {
        let mut command = self.attach(gpus, gpu_command());
        command.args(["--model", TINY_MODEL]);
        command
    }

    /// Runs `chat` on the tiny model, and asserts exit code `status`. CUDA itself sees no GPU, even if there is one.
    #[track_caller]
    fn chat(&self, gpus: &str, device: &str, status: i32) -> (Value, String) {
        run_json(self.attach(gpus, create_chat_command(device)).env("CUDA_VISIBLE_DEVICES", "GPU-c00"), status)
    }
}

#[test]
fn reports_gpu_with_driver_tier_and_supported_dtype() {
    let driver = MockDriver::build(&[]);
    let actual = run_for_json(driver.attach("NVIDIA GeForce RTX 4090,24564,24000,8,plain", gpu_command()));
    let name = "NVIDIA GeForce RTX 4090";
    let expected_gpu = json!({"name": name, "memory_gb": 24.0, "count": 1, "driver": "550.54.15", "cuda": "12.4"});
    assert_eq!(actual["gpu"], expected_gpu);
    assert_eq!(
        actual["decision"],
        json!({"size_tier": "large", "quantization": "int8", "torch_dtype": "bfloat16", "max_batch": 2,
            "max_seq": 4096, "inference_engine": "metainfer", "tensor_parallel_size": 1})
    );
    let old = run_for_json(driver.plan_command("Tesla T4,15360,15000,7,plain"));
    assert_eq!((&old["decision"]["torch_dtype"], &old["plan"]["precision"]), (&json!("float16"), &json!("f16")));
}

#[test]
fn gpu_order_and_visibility_match_cuda() {
    let driver = MockDriver::build(&[]);
    let (t4, busy, idle) = ("GPU-c000-0000", "GPU-c220-0000", "GPU-c330-0000");
    for (order, visible, expected) in [
        ("FASTEST_FIRST", None, vec![busy, idle, t4]),
        ("PCI_BUS_ID", None, vec![t4, busy, idle]),
        ("FASTEST_FIRST", Some("2, 0"), vec![t4, busy]),
        ("PCI_BUS_ID", Some("2,0"), vec![idle, t4]),
        ("PCI_BUS_ID", Some("0,-1,1"), vec![t4]),
        ("PCI_BUS_ID", Some("GPU-c33,GPU-c000-0000"), vec![idle, t4]),
        ("PCI_BUS_ID", Some("GPU-c"), vec![]),
        ("PCI_BUS_ID", Some("0,0"), vec![]),
        ("PCI_BUS_ID", Some("7"), vec![]),
        ("PCI_BUS_ID", Some(""), vec![]),
    ] {
        let mut command = driver.attach(MIXED_GPUS, gpu_command());
        command.env("CUDA_DEVICE_ORDER", order).envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list)));
        let actual = run_for_json(command);
        assert_eq!(collect_field(&actual["cards"], "/uuid"), expected, "{order} {visible:?}");
        let reason = actual["no_cards_because"].as_str();
        assert_eq!(reason.is_some_and(|reason| reason.contains("CUDA_VISIBLE_DEVICES")), expected.is_empty());
    }
}

#[test]
fn plan_selects_gpu_with_most_free_memory_by_default() {
    let driver = MockDriver::build(&[]);
    let plan = |device, status| run_json(driver.plan_command(MIXED_GPUS).args(["--device", device]), status);
    assert_eq!(plan("auto", 0).0["plan"]["device"], "cuda:1");
    let (busy, stderr) = plan("cuda:0", 1);
    assert!(busy["plan"]["free_mib"] == 500 && stderr.contains("MiB are missing"), "{stderr}");
    let (_, _, stderr) = capture_output(driver.plan_command(MIXED_GPUS).args(["--device", "cuda:3"]));
    assert_contains(stderr, "the last visible GPU is cuda:2");
}

#[test]
fn mig_reports_instance_memory() {
    let driver = MockDriver::build(&[]);
    let get_sizes = |visible: Option<&str>| {
        let mut command = driver.attach("A100,81920,0,8,mig", gpu_command());
        let actual = run_for_json(command.envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list))));
        assert_eq!(collect_field(&actual["cards"], "/compute_capability"), ["8.0"]);
        (collect_field(&actual["cards"], "/total_mib"), actual["decision"]["size_tier"].clone())
    };
    assert_eq!(get_sizes(None), (vec![json!(20_480)], json!("medium")));
    assert_eq!(get_sizes(Some("MIG-22-0000")), (vec![json!(40_960)], json!("xlarge")));
}

#[test]
fn unified_memory_uses_host_size_and_unknown_memory_gets_conservative_limits() {
    let driver = MockDriver::build(&[]);
    let meminfo = read_file("/proc/meminfo");
    let host_mib = meminfo.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() / 1024;
    for gpus in ["GB10,0,0,12,unified", "GB10,0,0,12,plain"] {
        let gpu = &run_for_json(driver.attach(gpus, gpu_command()))["cards"][0];
        assert_eq!((&gpu["total_mib"], &gpu["unified_memory"]), (&json!(host_mib), &json!(true)));
    }
    let unreported = run_for_json(driver.plan_command("A100,1,1,8,mute"));
    assert_eq!(collect_field(&unreported["cards"], "/total_mib"), [Value::Null]);
    assert_eq!((&unreported["plan"]["device"], &unreported["plan"]["max_batch"]), (&json!("cuda:0"), &json!(4)));
}

#[test]
fn driver_before_510_is_queried_through_nvidia_smi() {
    let driver = MockDriver::build(&["-DOLD_DRIVER"]);
    let detect = || run_for_json(driver.attach("V100,0,0,7,plain", gpu_command()).env("PATH", driver.0.path()));
    assert_eq!(collect_field(&detect()["cards"], "/total_mib"), [Value::Null]);
    write_program(&driver.0.path().join("nvidia-smi"), "[ \"$4\" = GPU-c000-0000 ] && echo '32510, 32000'");
    assert_eq!(detect()["decision"]["size_tier"], "large");
}

#[test]
fn missing_or_broken_driver_falls_back_to_cpu() {
    let driver = MockDriver::build(&[]);
    let get_reason = |status| {
        let actual = run_for_json(driver.plan_command("").env("STAND_IN_INIT", status));
        assert_eq!((&actual["gpu"]["count"], &actual["plan"]["device"]), (&json!(0), &json!("cpu")));
        actual["no_cards_because"].as_str().unwrap().to_owned()
    };
    for (status, cause) in [("9", "not loaded"), ("18", "reboot"), ("0", "no GPU")] {
        assert_contains(get_reason(status), cause);
    }
    write_file(driver.0.path().join("libnvidia-ml.so.1"), "");
    assert_eq!(get_reason("0"), "no NVIDIA driver is installed");

    assert_eq!(driver.chat("", "auto", 0).1, "");
    assert_contains_all(driver.chat("", "cuda", 1).1, &["no NVIDIA driver is installed", "`cpu`"]);
}

#[test]
fn full_or_broken_gpu_is_skipped_by_auto_and_fails_when_explicit() {
    let driver = MockDriver::build(&[]);
    for (gpus, cause) in [("A10,23028,9,8,plain", "MiB are missing"), ("A10,23028,23000,8,plain", "device `cuda:0`")] {
        let (response, stderr) = driver.chat(gpus, "auto", 0);
        assert!(response["completion_tokens"].is_u64(), "{stderr}");
        assert_contains_all(stderr, &["using the CPU", cause]);
        let (_, stderr) = driver.chat(gpus, "cuda", 1);
        assert!(stderr.contains(cause) && !stderr.contains("using the CPU"), "{stderr}");
        assert_eq!(driver.chat(gpus, "cpu", 0).1, "");
    }
}
