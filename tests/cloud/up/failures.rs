//! Errors and timeouts of `up`.

use std::net::TcpListener;

use super::*;
use crate::loopback::reserve_port;

#[test]
fn crash_reports_log_tail_with_key_redacted() {
    let machine = Machine::with_config(&child_config(&["crash"]));
    let up = run(machine.up().env("METAINFER_API_KEY", "sesame"));
    assert!(!up.text.contains("sesame"), "{}", up.text);
    let failure = up.assert_err(1, "wait", "did not start");
    assert!(contains(&failure["log_tail"], "CUDA out of memory, with the key [key]"), "{failure}");
    assert!(contains(&failure["receipt"], "启动失败。\n步骤：等待就绪"), "{failure}");
    assert!(contains(&failure["receipt"], "日志末尾：\n"), "{failure}");
}

#[test]
fn load_with_repeating_output_times_out_and_is_killed() {
    let machine = Machine::with_config(&child_config(&["held"]));
    let failure = run(machine.up().arg("--stall-timeout=2")).assert_err(3, "wait", "no progress for 2s");
    assert!(contains(&failure["log_tail"], "waiting for the other GPUs"), "{failure}");
    let log = machine.read("serve.log");
    let pid = log.split_once("loading as process ").unwrap().1.lines().next().unwrap();
    assert!(!is_running(&pid.parse().unwrap()) && !machine.has_server());
}

#[test]
fn silent_progressing_load_may_exceed_stall_timeout() {
    let machine = Machine::with_config(&child_config(&["slow"]));
    assert_eq!(run(machine.up().arg("--stall-timeout=3")).assert_ok()["outcome"], "started");
}

#[test]
fn unresponsive_hub_and_upstream_time_out() {
    let (idle_listener, closed) = (TcpListener::bind("127.0.0.1:0").unwrap(), reserve_port());
    let machine = Machine::with_config(&(child_config(&[]) + "path = \"owner/tiny\""));
    let mut up = machine.up();
    up.arg("--stall-timeout=2").env("HF_ENDPOINT", format!("http://{}", idle_listener.local_addr().unwrap()));
    run(&mut up).assert_err(3, "fetch", "the download of `child` made no progress");
    assert!(machine.state_path("gpu-env.json").exists());

    machine.configure(&format!("[models.gone]\nurl = \"http://{}\"", closed.local_addr().unwrap()));
    run(&mut up).assert_err(3, "wait", "cannot be reached");
}

#[test]
fn invalid_input_fails_before_any_side_effect() {
    let machine = Machine::with_config(&child_config(&[]));
    run(&mut machine.metainfer(&["up", "--config", "none.toml"])).assert_err(1, "config", "cannot read none.toml");
    run(machine.up().args(["--dir", "metainfer.toml"])).assert_err(1, "config", "cannot create the directory");
    run(machine.up().args(["--key-file", "-"])).assert_err(1, "config", "the key must be");
    let misused = run(machine.up().args(["--key-file", "sk-sesame"]));
    assert!(misused.status == 1 && misused.text.contains("--key-file") && !misused.text.contains("sesame"));
    assert_eq!(run(&mut machine.metainfer(&["up"])).status, 2);
    #[cfg(not(feature = "engine"))]
    run(&mut machine.metainfer(&["up", TINY_MODEL])).assert_err(1, "config", "no engine");

    for (name, text, cause) in
        [("up.json", "{\"format\": 2}", "has format 2"), ("up.json", "{", "damaged"), ("key", "my notes", "only a key")]
    {
        fs::write(machine.state_path(name), text).unwrap();
        run(machine.up().env("METAINFER_API_KEY", "sesame")).assert_err(1, "config", cause);
        assert_eq!(machine.read(name), text);
    }
    assert!(!machine.state_path("serve.log").exists());
}

#[test]
fn url_with_credentials_is_rejected_and_not_stored() {
    for url in ["s3://me:sesame@models/tiny", "https://m-125.cos.ap-beijing.myqcloud.com/tiny?sign=sesame"] {
        let machine = Machine::with_config(&store_config(url));
        let up = run(machine.up().env("HF_HUB_OFFLINE", "1"));
        let files = fs::read_dir(machine.state_path("")).unwrap().map(|file| fs::read_to_string(file.unwrap().path()));
        assert!(!files.flatten().chain([up.text.clone()]).any(|text| text.contains("sesame")), "{}", up.text);
        up.assert_err(1, "config", "only a bucket and a directory");
    }
}
