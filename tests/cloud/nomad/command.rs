//! The `metainfer nomad` CLI with a real gateway, and a real `sshd` and `metainfer` on the remote.

use std::cell::RefCell;
use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use metainfer_core::StopFlag;
use metainfer_core::cloud::nomad::{Config, Nomad, NomadError, Place, Progress, Status};
use metainfer_core::cloud::provider::CompShare;
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;
use walkdir::{DirEntry, WalkDir};

use super::mock_compshare::{MODEL_KEY, MockCompShare, PRIVATE_KEY, PUBLIC_KEY};
use crate::assert_contains;
use crate::http::{Client, DEFAULT_TIMEOUT, Process};
use crate::sshd::{self, Sshd};

const BINARY: &str = env!("CARGO_BIN_EXE_metainfer");
const COMPSHARE_SETTINGS: &str =
    "provider = \"compshare\"\nmax_price = 2\nwanted = { gpus = [\"4090\"], image = \"mine\" }";

/// Polls less often than `http::wait_until`, since each poll is a request through two servers. The timeout is longer,
/// since hashing, uploading and verifying the debug binary takes over a minute on a busy machine.
fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < 5 * DEFAULT_TIMEOUT, "timed out waiting until {description}");
        std::thread::sleep(Duration::from_millis(100));
    }
}

/// The machine that runs the gateway and the nomad.
struct GatewayHost {
    directory: TempDir,
    cloud: MockCompShare,
    client: Client,
    _gateway: Process,
    /// The servers' API keys, and passwords that are not in the mock account.
    secrets: RefCell<Vec<String>>,
}

impl GatewayHost {
    fn new(settings: &str) -> Self {
        let (directory, cloud) = (tempfile::tempdir().unwrap(), MockCompShare::start());
        let write = |name: &str, text: String| fs::write(directory.path().join(name), text).unwrap();
        // A stub for the uploaded binary, which would take seconds to copy.
        write("for the GPU", format!("#!/bin/sh\nexec '{BINARY}' \"$@\"\n"));
        write("gpu.toml", format!("[models.m]\nurl = \"{}\"\napi_key_env = \"MODEL_KEY\"\n", cloud.server.url));
        write("gateway.toml", "[models.m]\nendpoint_file = \"inference-endpoint.json\"\n".into());
        let files = "binary = \"for the GPU\"\nserver_config = \"gpu.toml\"\nremote_dir = \"it's mine\"";
        let up = "pass_env = [\"MODEL_KEY\"]\nup_args = [\"--port\", \"0\", \"--allow-cpu\"]";
        let timing = "[timing]\nprobe_seconds = 0.25\npoll_seconds = 0.1\nretry_seconds = 1";
        write("nomad.toml", format!("{settings}\n{files}\n{up}\n{timing}\n"));

        let (mut gateway, log) = (Command::new(BINARY), File::create(directory.path().join("gateway.log")).unwrap());
        gateway.args(["serve", "-v", "--config", "gateway.toml"]).current_dir(&directory).env_clear();
        let (gateway, client) = Process::serve(gateway.stdout(Stdio::piped()).stderr(log));
        Self { directory, cloud, client, _gateway: gateway, secrets: RefCell::default() }
    }

    /// With a CompShare account and the top-level `settings`. `None` if `sshd` is not installed.
    fn with_provider(settings: &str) -> Option<Self> {
        sshd::is_installed().then(|| Self::new(&format!("{settings}\n{COMPSHARE_SETTINGS}")))
    }

    /// With a machine that has no API, and its password in the file `password`. `None` if `sshd` is not installed.
    fn with_manual_host(off_command: &str) -> Option<(Self, Sshd)> {
        let machine = sshd::is_installed().then(Sshd::new)?;
        let fixture = Self::new(&format!("password_file = \"password\"\noff_command = {off_command}"));
        fixture.write("password", machine.password());
        fixture.secrets.borrow_mut().push(machine.password().to_owned());
        Some((fixture, machine))
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    fn append(&self, name: &str, text: &str) {
        self.write(name, &(self.read(name) + text));
    }

    /// Replaces the uploaded binary with a shell script.
    fn set_binary(&self, script: &str) {
        self.write("for the GPU", &format!("#!/bin/sh\n{script}\n"));
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn log(&self) -> String {
        fs::read_to_string(self.path("nomad.log")).unwrap_or_default()
    }

    /// Simulates an operator's shell, which has none of the service's credentials.
    fn keyless_command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(BINARY);
        command.args(["nomad", "--json", "-v"]).args(args).arg("--config").arg(self.path("nomad.toml"));
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.directory.path());
        command.env("COMPSHARE_BASE_URL", &self.cloud.server.url).stdin(Stdio::null()).stdout(Stdio::null());
        command.stderr(File::options().create(true).append(true).open(self.path("nomad.log")).unwrap());
        command
    }

    fn nomad(&self, args: &[&str]) -> Command {
        let mut command = self.keyless_command(args);
        command.env("COMPSHARE_PUBLIC_KEY", PUBLIC_KEY).env("COMPSHARE_PRIVATE_KEY", PRIVATE_KEY);
        command.env("MODEL_KEY", MODEL_KEY);
        command
    }

    fn spawn(&self, verb: &str) -> Process {
        Process(self.nomad(&[verb]).spawn().unwrap())
    }

    /// Runs `metainfer nomad` with `args`, asserts its exit `status`, and returns its JSON.
    #[track_caller]
    fn run(&self, args: &[&str], status: i32) -> Value {
        self.run_to_exit(self.nomad(args), status)
    }

    #[track_caller]
    fn run_to_exit(&self, mut command: Command, status: i32) -> Value {
        let result = self.path(&format!("result-{}", fastrand::u32(..)));
        let mut process = Process(command.stdout(File::create(&result).unwrap()).spawn().unwrap());
        wait_until("the command has ended", || process.0.try_wait().unwrap().is_some());
        let text = fs::read_to_string(result).unwrap();
        assert_eq!(process.0.wait().unwrap().code(), Some(status), "{text}");
        serde_json::from_str(&text).unwrap()
    }

    fn is_serving(&self) -> bool {
        let response =
            self.client.post("/v1/chat/completions", &json!({"messages": [{"role": "user", "content": "hi"}]}));
        if response.status == 200 {
            assert_eq!(response.json()["choices"][0]["message"]["content"], "hello");
            let endpoint: Value = serde_json::from_str(&self.read("inference-endpoint.json")).unwrap();
            self.secrets.borrow_mut().push(endpoint["bearer"].as_str().unwrap().to_owned());
        }
        response.status == 200
    }

    fn keeper_pids(&self) -> Vec<u32> {
        sshd::find_processes("cmdline", &format!("keep\0--config\0{}\0", self.path("nomad.toml").display()))
    }

    /// Waits until the file `name` exists in the home directory of an instance.
    fn wait_for_remote_file(&self, name: &str) {
        wait_until(name, || self.cloud.account().hosts.iter().any(|host| host.sshd.home().join(name).exists()));
    }

    /// Only the endpoint file, a server's `key` and the operator's `password` may contain a secret.
    fn assert_no_secret_leaks(&self) {
        let account = self.cloud.account();
        let mut secrets = [self.secrets.borrow().clone(), account.passwords.clone()].concat();
        secrets.extend([PUBLIC_KEY, PRIVATE_KEY, MODEL_KEY].map(str::to_owned));
        let encodings = |secret: &String| [secret.clone(), STANDARD.encode(secret), json!(secret).to_string()];
        let secrets: Vec<_> =
            secrets.iter().flat_map(encodings).map(|secret| secret.trim_matches('"').to_owned()).collect();
        let directories = account.hosts.iter().map(|host| host.sshd.home()).chain([self.path("")]);
        let entries = directories.flat_map(|directory| WalkDir::new(directory).follow_links(true)).flatten();
        let mut paths: Vec<_> = entries.map(DirEntry::into_path).collect();
        paths.retain(|path| !["inference-endpoint.json", "key", "password"].iter().any(|name| path.ends_with(name)));
        // Skips the binary, the only large file.
        paths.retain(|path| fs::metadata(path).is_ok_and(|file| file.len() < 10 << 20));
        assert!(paths.contains(&self.path("nomad.state/state.json")) && paths.contains(&self.path("nomad.log")));
        for secret in &secrets {
            for path in &paths {
                let text = String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
                assert!(!text.contains(secret), "{} holds {secret}", path.display());
            }
            assert!(sshd::find_processes("cmdline", secret).is_empty(), "a command line holds {secret}");
        }
    }
}

impl Drop for GatewayHost {
    fn drop(&mut self) {
        self.keeper_pids().into_iter().for_each(|id| sshd::signal(id, Signal::TERM));
        if std::thread::panicking() {
            eprintln!("{}", self.log());
        }
    }
}

#[test]
fn migrates_to_zone_without_custom_image() {
    let Some(fixture) = GatewayHost::with_provider("") else { return };
    fs::remove_file(fixture.path("for the GPU")).unwrap();
    std::os::unix::fs::symlink(BINARY, fixture.path("for the GPU")).unwrap();
    fixture.cloud.account().add("somebody's training run", "a", "theirs");
    let _nomad = fixture.spawn("run");
    wait_until("the gateway serves", || fixture.is_serving());
    fixture.assert_no_secret_leaks();

    let mut account = fixture.cloud.account();
    assert_eq!((&*account.hosts[1].zone, &*account.hosts[1].image), ("a", "mine"));
    (account.sold_out, account.drops_next_reply) = (vec!["a"], true);
    account.hosts[1].power_off();
    assert!(!fixture.is_serving());
    drop(account);

    wait_until("the gateway serves again", || fixture.is_serving());
    wait_until("the old instance is gone", || fixture.cloud.account().hosts.len() == 2);
    let mut account = fixture.cloud.account();
    // On a slow machine the start is tried more than once.
    account.changes.dedup();
    let remaining: Vec<_> = account.hosts.iter().map(|host| (&*host.zone, &*host.image, host.is_on)).collect();
    assert_eq!(remaining, [("a", "theirs", true), ("b", "pytorch", true)]);
    assert_eq!(account.changes, ["Create uhost-2", "Start uhost-2", "Create uhost-3", "Terminate uhost-2"]);
    drop(account);
    fixture.assert_no_secret_leaks();
}

#[test]
fn off_persists_across_restart_until_go() {
    let Some(fixture) = GatewayHost::with_provider("") else { return };
    let first = fixture.spawn("run");
    wait_until("the gateway serves", || fixture.is_serving());
    assert_contains(&fixture.run(&["run"], 1)["error"], "another nomad");

    let off = fixture.run_to_exit(fixture.keyless_command(&["off"]), 0);
    assert_eq!((&off["status"], &off["instances"][0]["state"]), (&json!("off"), &json!("stopped")));
    drop(first);
    let _second = fixture.spawn("run");
    wait_until("the second run is off", || fixture.log().matches("off until `nomad go`").count() == 2);
    assert!(!fixture.is_serving());
    assert_eq!(fixture.cloud.account().changes, ["Create uhost-1", "Stop uhost-1"]);

    let go = fixture.run_to_exit(fixture.keyless_command(&["go"]), 0);
    assert!(go["receipt"].as_str().unwrap().contains("已就绪") && fixture.keeper_pids().is_empty());
    assert!(fixture.is_serving());
    assert_eq!(fixture.cloud.account().changes[2..], ["Start uhost-1"]);
    fixture.assert_no_secret_leaks();
}

#[test]
fn idle_instance_stops_and_wakes_on_request() {
    let Some(fixture) = GatewayHost::with_provider("idle_minutes = 0.04") else { return };
    let _nomad = fixture.spawn("run");
    wait_until("it sleeps", || fixture.log().contains("asleep"));
    let endpoint: Value = serde_json::from_str(&fixture.read("inference-endpoint.json")).unwrap();
    let wake_listener = Client(([127, 0, 0, 1], endpoint["port"].as_u64().unwrap() as u16).into());
    wait_until("it listens", || std::net::TcpStream::connect(wake_listener.0).is_ok());
    let key = format!("Bearer {}", endpoint["bearer"].as_str().unwrap());
    for _ in 0..2 {
        wake_listener.post("/v1/chat/completions", &json!({})).assert_error(503, "unavailable", "idle timeout");
        assert_eq!(wake_listener.send("GET", "/v1/health", &[("authorization", &key)], b"").status, 503);
    }
    assert_eq!(fixture.cloud.account().changes, ["Create uhost-1", "Stop uhost-1"]);

    wait_until("the gateway serves", || fixture.is_serving());
    assert_eq!(fixture.cloud.account().changes[2], "Start uhost-1");
}

#[test]
fn go_adopts_ssh_host_and_keeper_holds_tunnel_until_off() {
    let Some((fixture, machine)) = GatewayHost::with_manual_host(r#"["touch", "off"]"#) else { return };
    assert_contains(&fixture.run(&["go"], 1)["error"], "give an SSH line");

    fixture.write("password", "wrong");
    let refused = fixture.run(&["go", &machine.ssh_command()], 3);
    assert!(refused["problem"].as_str().unwrap().contains("refused the login") && fixture.keeper_pids().is_empty());

    fixture.write("password", &format!("\u{feff}{}\r\n", machine.password()));
    let go = fixture.run(&["go", &format!(" {}\n", machine.ssh_command())], 0);
    assert_eq!(go["line"], machine.ssh_command());
    assert!(fixture.is_serving());
    assert_eq!(fixture.keeper_pids().len(), 1);
    fixture.assert_no_secret_leaks();

    fixture.run(&["off"], 0);
    wait_until("the keeper has ended", || fixture.keeper_pids().is_empty());
    assert!(!fixture.is_serving() && machine.home().join("off").exists());
}

#[test]
fn go_reports_server_failure_on_adopted_instance_with_keys_redacted() {
    let settings = "moves_per_day = 0\nremote_env = { LACK = \"GPU\" }";
    let Some(fixture) = GatewayHost::with_provider(settings) else { return };
    let id = fixture.cloud.account().add("yesterday's", "a", "mine");
    fixture.set_binary("echo \"no $LACK, but I have $MODEL_KEY\" >&2\nexit 1");
    let config = fixture.read("nomad.toml");
    fixture.write("nomad.toml", &config.replace("max_price = 2", "max_price = 1"));
    assert_contains(&fixture.run(&["go", "--instance", &id], 1)["error"], "1.5 an hour, over `max_price`");

    fixture.write("nomad.toml", &config);
    let result = fixture.run(&["go", "--instance", &id], 3);
    assert_contains(&result["problem"], "no GPU, but I have [hidden]");
    assert_contains(&result["receipt"], "仍有实例在计费");
    assert!(fixture.cloud.account().changes.is_empty());
    fixture.assert_no_secret_leaks();

    fixture.append("nomad.toml", "deadline_seconds = 2\n");
    fixture.run(&["go"], 3);
    wait_until("the keeper has stopped the instance", || fixture.cloud.account().changes == [format!("Stop {id}")]);
    wait_until("the keeper has ended", || fixture.keeper_pids().is_empty());
    assert_contains(&fixture.run(&["off"], 0)["receipt"], "7 天");
}

fn create_library_nomad(fixture: &GatewayHost) -> Nomad {
    let provider = CompShare::new(PUBLIC_KEY, PRIVATE_KEY).unwrap().with_base_url(&fixture.cloud.server.url).unwrap();
    let nomad = Nomad::new(Config::from_file(fixture.path("nomad.toml")).unwrap());
    nomad.with_provider(Arc::new(provider)).with_variable("MODEL_KEY", MODEL_KEY)
}

#[test]
fn failed_library_go_stops_only_instances_it_started() {
    let Some(fixture) = GatewayHost::with_provider("moves_per_day = 0") else { return };
    let id = fixture.cloud.account().add("training run", "a", "mine");
    fixture.set_binary("exit 2");
    let nomad = create_library_nomad(&fixture);
    let report = nomad.go(Some(Place::Instance(id.clone())), &StopFlag::default(), drop).unwrap();
    assert_eq!((report.status, fixture.cloud.account().changes.len()), (Status::Stuck, 0));
    let problem = report.problem.unwrap();
    assert!(problem.contains("`up` was not understood") && problem.contains(&format!("billed: {id}")), "{problem}");

    fixture.cloud.account().hosts[0].power_off();
    let report = nomad.go(None, &StopFlag::default(), drop).unwrap();
    assert_eq!(report.status, Status::Stuck);
    assert_eq!(fixture.cloud.account().changes, [format!("Start {id}"), format!("Stop {id}")]);
    let problem = report.problem.unwrap();
    assert!(problem.contains("`up` was not understood") && !problem.contains("billed"), "{problem}");
}

#[test]
fn interrupted_library_call_stops_created_instance() {
    for is_run in [false, true] {
        let Some(fixture) = GatewayHost::with_provider("") else { return };
        let (nomad, stop) = (create_library_nomad(&fixture), StopFlag::default());
        let interrupt = |progress: Progress| {
            if progress.message.starts_with("create ") {
                stop.stop();
            }
        };
        if is_run {
            nomad.run(&stop, interrupt).unwrap();
        } else {
            assert!(matches!(nomad.go(None, &stop, interrupt), Err(NomadError::Stopped)));
        }
        assert_eq!(fixture.cloud.account().changes, ["Create uhost-1", "Stop uhost-1"]);
    }
}

#[test]
fn interrupted_command_leaves_keeper_to_enforce_deadline() {
    for verb in ["go", "run"] {
        let Some(fixture) = GatewayHost::with_provider("") else { return };
        fixture.append("nomad.toml", "deadline_seconds = 0.01\n");
        fixture.set_binary("mkdir started && exec sleep 600\nexit 2");
        let mut process = fixture.spawn(verb);
        fixture.wait_for_remote_file("started");
        process.signal("INT");
        process.0.wait().unwrap();
        wait_until("the instance is stopped", || fixture.cloud.account().changes == ["Create uhost-1", "Stop uhost-1"]);
        wait_until("the keeper has ended", || fixture.keeper_pids().is_empty());
    }
}

#[test]
fn failed_off_command_is_retried() {
    let off_command = r#"["sh", "-c", "echo >> attempts; test $(wc -l < attempts) -ge 5 && touch off"]"#;
    let Some((fixture, machine)) = GatewayHost::with_manual_host(off_command) else { return };
    fixture.set_binary("exit 1");
    fixture.run(&["go", &machine.ssh_command()], 3);

    assert_contains(&fixture.run(&["off"], 3)["problem"], "was not powered off");
    wait_until("the machine is off", || machine.home().join("off").exists());
    wait_until("the keeper has ended", || fixture.keeper_pids().is_empty());
    let report = Nomad::new(Config::from_file(fixture.path("nomad.toml")).unwrap()).report().unwrap();
    assert_eq!((report.status, report.problem), (Status::Off, None));
    assert_eq!(fs::read_to_string(machine.home().join("attempts")).unwrap().lines().count(), 5);
}

#[test]
fn manual_host_is_powered_off_at_deadline() {
    let Some((fixture, machine)) = GatewayHost::with_manual_host(r#"["touch", "off"]"#) else { return };
    fixture.append("nomad.toml", "deadline_seconds = 0.01\n");
    fixture.set_binary("exit 1");
    assert_contains(&fixture.run(&["go", &machine.ssh_command()], 3)["problem"], "`deadline_seconds`");
    assert!(machine.home().join("off").exists());
}

#[test]
fn off_without_known_machine_reports_nothing_stopped() {
    for settings in [COMPSHARE_SETTINGS, ""] {
        let fixture = GatewayHost::new(settings);
        let result = fixture.run(&["off"], 3);
        assert!(result["problem"].as_str().unwrap().starts_with("nothing was stopped"), "{result}");
        let receipt = result["receipt"].as_str().unwrap();
        assert!(receipt.starts_with("没有关闭任何实例") && !receipt.contains("已关机"), "{receipt}");
    }
}

#[test]
fn off_interrupts_running_setup() {
    let Some(fixture) = GatewayHost::with_provider("") else { return };
    fixture.set_binary("touch fetching\nexec sleep 600");
    let mut go = fixture.spawn("go");
    fixture.wait_for_remote_file("fetching");
    fixture.run(&["off"], 0);
    assert_eq!(go.0.wait().unwrap().code(), Some(1));
    assert_eq!(fixture.cloud.account().changes, ["Create uhost-1", "Stop uhost-1"]);
}

#[test]
fn interrupted_off_command_is_rerun_on_restart() {
    let off_command = r#"["sh", "-c", "if mkdir asked; then exec sleep 600; else touch off; fi"]"#;
    let Some((fixture, machine)) = GatewayHost::with_manual_host(off_command) else { return };
    fixture.set_binary("exit 1");
    fixture.run(&["go", &machine.ssh_command()], 3);

    let mut off = fixture.spawn("off");
    wait_until("`off_command` runs", || machine.home().join("asked").exists());
    off.signal("TERM");
    assert!(!off.0.wait().unwrap().success());
    let _nomad = fixture.spawn("run");
    wait_until("the machine is off", || machine.home().join("off").exists());
}

#[test]
fn instance_with_only_model_copy_is_not_deleted() {
    let Some(fixture) = GatewayHost::with_provider("") else { return };
    let nomad = fixture.spawn("run");
    wait_until("the gateway serves", || fixture.is_serving());
    drop(nomad);
    let mut account = fixture.cloud.account();
    account.sold_out = vec!["a"];
    account.hosts[0].power_off();
    let id = account.add("today's", "b", "mine");
    drop(account);
    fixture.append("gpu.toml", "[models.tuned]\npath = \"/var/tmp\"\ncommand = [\"serve\", \"{path}\"]\n");

    assert_contains(&fixture.run(&["go", "--instance", &id], 0)["problem"], "`tuned`");
    assert_eq!(fixture.cloud.account().hosts.len(), 2);

    let (cos, mut user, _) = crate::fetch::start_store(1000);
    user.variables.insert("NO_PROXY", "127.0.0.1".into());
    fixture.secrets.borrow_mut().push(user.variables["COS_SECRET_KEY"].clone());
    let names: String = user.variables.keys().map(|name| format!("\"{name}\", ")).collect();
    let settings = format!("models_in_image = true\npass_env = [{names}");
    fixture.write("nomad.toml", &fixture.read("nomad.toml").replace("pass_env = [", &settings));
    let stored = format!("[models.stored]\npath = \"{}\"\ncommand = [\"serve\", \"{{path}}\"]\n", user.url);
    fixture.append("gpu.toml", &stored);
    let go = |checksum_header| {
        cos.state().checksum_header = checksum_header;
        let mut command = fixture.nomad(&["go"]);
        command.envs(&user.variables);
        fixture.run_to_exit(command, 0)
    };
    assert_contains(&go("x-other")["problem"], "`stored`: its source has no checksum");
    assert_eq!(go("x-cos-hash-crc64ecma")["instances"].as_array().unwrap().len(), 1);
    fixture.assert_no_secret_leaks();
    assert_eq!(fixture.cloud.account().changes, ["Create uhost-1", "Terminate uhost-1"]);
    wait_until("one keeper is left", || fixture.keeper_pids().len() == 1);
    assert!(fixture.is_serving());
}

#[test]
fn dry_run_and_invalid_input_change_no_instance() {
    let fixture = GatewayHost::new(COMPSHARE_SETTINGS);
    fixture.cloud.account().sold_out = vec!["a"];
    let plan = fixture.run(&["run", "--dry-run"], 0);
    let step = plan["steps"][0].as_str().unwrap();
    assert!(step.ends_with("4090 in b, from the stock image pytorch, at 1.5 an hour"), "{plan}");
    assert!(!fixture.path("nomad.state").exists());

    let assert_fails = |command, cause| assert_contains(&fixture.run_to_exit(command, 1)["error"], cause);
    let mut keyless = fixture.nomad(&["go"]);
    keyless.env_remove("MODEL_KEY");
    assert_fails(keyless, "MODEL_KEY of `pass_env` is not set");
    assert_fails(fixture.keyless_command(&["run"]), "COMPSHARE_PUBLIC_KEY is not set");
    assert_fails(fixture.nomad(&["go", "--instance", "uhost-9"]), "no instance with that id");
    assert_fails(fixture.nomad(&["go", "ssh -p 1 root@127.0.0.1"]), "give an instance's id");
    fixture.write("gpu.toml", "[models.m]\nulr = \"x\"\n");
    assert_fails(fixture.nomad(&["go"]), "gpu.toml, line 2");
    fs::remove_file(fixture.path("for the GPU")).unwrap();
    assert_fails(fixture.nomad(&["run"]), "`binary` is not a readable file");

    fs::create_dir_all(fixture.path("nomad.state")).unwrap();
    for (state, cause) in [("{\"machine\":", "damaged"), ("{\"format\": 2}", "newer")] {
        fixture.write("nomad.state/state.json", state);
        assert_fails(fixture.nomad(&["off"]), cause);
        assert_eq!(fixture.read("nomad.state/state.json"), state);
    }
    assert!(fixture.cloud.account().changes.is_empty());
}

#[test]
fn released_state_loses_no_field_and_its_instance_is_stopped() {
    let text = include_str!("../../fixtures/release/nomad-state.json");
    let stored = &serde_json::from_str::<Value>(text).unwrap()["machine"];
    let state: metainfer_core::cloud::nomad::State = serde_json::from_value(stored.clone()).unwrap();
    metainfer_test_support::assert_json_includes(&json!(state), stored);
    let Some(fixture) = GatewayHost::with_provider("") else { return };
    fixture.cloud.account().add("another user's instance", "a", "theirs");
    fixture.cloud.account().add("metainfer-532b3338-2", "b", "mine");
    fs::create_dir(fixture.path("nomad.state")).unwrap();
    fixture.write("nomad.state/state.json", text);
    fixture.run(&["off"], 0);
    assert_eq!(fixture.cloud.account().changes, ["Stop uhost-2"]);
}
