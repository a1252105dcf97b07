//! Repeated runs of `up` in one directory.

use metainfer_core::StopFlag;
use metainfer_core::cloud::up::{Outcome, Source, UpOptions, down, up};
use rustix::process::Signal;

use super::*;
use crate::http::wait_until;
use crate::sshd::signal;

fn send_signal(pid: &Value, kind: Signal) {
    signal(pid.as_u64().unwrap().try_into().unwrap(), kind);
}

#[test]
fn replaces_server_only_for_valid_changed_config() {
    let machine = Machine::with_config(&child_config(&["first"]));
    let first = run(&mut machine.up()).assert_ok();
    let (key, child_info) = (machine.read("key"), machine.child_info(&first));
    fs::remove_file(machine.state_path(".env.tune")).unwrap();
    let again =
        run(&mut machine.metainfer(&["up", "--config", "./.metainfer/../metainfer.toml", "--port=0"])).assert_ok();
    assert!(again["outcome"] == "unchanged" && again["pid"] == first["pid"], "{again}");
    assert!(machine.read(".env.tune").contains(&format!("INFER_PORT={}\n", first["port"])));

    for (config, step, cause) in [
        (child_config(&[]) + "colour = 1", "config", "metainfer.toml, line 3"),
        (child_config(&[]) + "system = \"replace\"", "config", "needs a `system_prompt`"),
        (child_config(&[]) + "path = \"./missing\"", "fetch", "no such directory"),
    ] {
        machine.configure(&config);
        run(machine.up().env("METAINFER_API_KEY", "another")).assert_err(1, step, cause);
        assert_eq!(machine.child_info(&first), child_info);
    }

    machine.configure(&child_config(&["second"]));
    let second = run(&mut machine.up()).assert_ok();
    assert!(second["outcome"] == "replaced" && !is_running(&first["pid"]) && !is_running(&child_info["pid"]));
    assert_eq!((machine.child_info(&second)["modes"].take(), machine.read("key")), (json!(["second"]), key));
}

#[test]
fn program_is_identified_by_content_including_script() {
    let (machine, _echo) = Machine::with_echo();
    let (source, script) = (Source::Config(machine.path("metainfer.toml")), machine.path("main"));
    let mut options = UpOptions::new(machine.state_path(""));
    options.command = vec!["/bin/sh".into(), script.clone().into()];
    options.variables.insert("CUDA_VISIBLE_DEVICES".into(), "".into());
    options.port = Some(0);
    let outcomes = ["1", "1", "2"].map(|release| {
        let _ = fs::remove_file(&script);
        fs::write(&script, format!("echo release {release}; exec {METAINFER} \"$@\"")).unwrap();
        up(&source, &options, drop, &StopFlag::default()).unwrap().outcome
    });
    assert_eq!(outcomes, [Outcome::Started, Outcome::Unchanged, Outcome::Replaced]);
    assert!(down(&options.dir, &StopFlag::default()).unwrap().is_some());
}

#[test]
fn replaces_hung_server_and_restarts_dead_server() {
    let (machine, _echo) = Machine::with_echo();
    let first = run(&mut machine.up()).assert_ok();
    send_signal(&first["pid"], Signal::STOP);
    let second = run(machine.up().arg("--stall-timeout=2")).assert_ok();
    assert!(second["outcome"] == "replaced" && !is_running(&first["pid"]), "{second}");
    send_signal(&second["pid"], Signal::KILL);
    wait_until("it is dead", || !is_running(&second["pid"]));
    assert_eq!(run(&mut machine.up()).assert_ok()["outcome"], "started");
}

#[test]
fn copied_or_stale_state_kills_no_unrelated_process() {
    let echo = Site::echo();
    let (machine, copy) = (Machine::with_config(&echo.config()), Machine::with_config(&echo.config()));
    let first = run(&mut machine.up()).assert_ok();
    assert!(copy.command("cp").arg("-a").arg(machine.path(".metainfer")).arg(".").status().unwrap().success());
    assert!(!copy.has_server());
    assert_eq!(run(&mut copy.up()).assert_ok()["outcome"], "started");
    assert!(is_running(&first["pid"]) && machine.has_server());

    // The same program and config, on the port that the state file records.
    let port = first["port"].to_string();
    let mut serve = machine.metainfer(&["serve", "--config", "metainfer.toml", "--port", &port]);
    let mut unrelated = Process(serve.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    wait_until("the unrelated server listens", || std::net::TcpStream::connect(client(&first).0).is_ok());
    let mut up = machine.metainfer(&["up", "--config", "metainfer.toml", "--port", &port]);
    run(&mut up).assert_err(1, "config", "already in use");
    assert!(!machine.has_server() && unrelated.0.try_wait().unwrap().is_none());
}

#[test]
fn load_survives_killed_up_and_is_shared() {
    let machine = Machine::with_config(&child_config(&["held"]));
    let mut first = Process(machine.up().stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
    wait_until("the model loads", || {
        fs::read_to_string(machine.state_path("serve.log")).is_ok_and(|log| log.contains("GPUs"))
    });
    let stderr_path = machine.path("stderr");
    std::thread::scope(|scope| {
        let second = scope.spawn(|| run(machine.up().stderr(fs::File::create(&stderr_path).unwrap())));
        let log_contains = |part| fs::read_to_string(&stderr_path).is_ok_and(|text| text.contains(part));
        wait_until("the second waits its turn", || log_contains("another `up`"));
        first.0.kill().unwrap();
        wait_until("the second waits for the load", || log_contains("until it is ready"));
        fs::write(machine.path("go"), "").unwrap();
        assert_eq!(second.join().unwrap().assert_ok()["outcome"], "unchanged");
    });
    assert_eq!(machine.read("serve.log").matches("loading as process").count(), 1);
}
