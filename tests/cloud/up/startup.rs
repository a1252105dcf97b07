//! A first `up`: its server, its files and its key.

use std::os::unix::fs::PermissionsExt;

use super::*;
use crate::loopback::reserve_port;
use crate::sshd::{self, Sshd};

#[test]
fn first_up_creates_files_key_and_server_and_down_stops_it() {
    let machine = Machine::with_config(&child_config(&[]));
    let dead_proxy = reserve_port();
    let up = run(machine.up().env("ALL_PROXY", format!("http://{}", dead_proxy.local_addr().unwrap())));
    let (output_text, summary, key) = (up.text.clone(), up.assert_ok(), machine.read("key").trim().to_owned());
    assert_eq!([&summary["outcome"], &summary["model"], &summary["backend"]], ["started", "child", "command"]);
    assert!(summary["gpu"].is_null() && summary["tier"]["size_tier"] == "small", "{summary}");
    assert!(contains(&summary["receipt"], "推理服务已启动。\n地址：http://127.0.0.1:"), "{summary}");
    assert_contains(&summary["receipt"], "显卡：无");
    assert_contains(machine.read("gpu-env.json"), "tier_hint");
    assert_contains(machine.read("tune-inference.json"), "decision");
    let variables = machine.read(".env.tune");
    assert!(variables.contains(&format!("INFER_PORT={}\n", summary["port"])) && variables.contains("MODEL=child\n"));

    assert_eq!(client(&summary).get("/v1/models").status, 401);
    let child_info = machine.child_info(&summary);
    assert_eq!(fs::metadata(summary["key_file"].as_str().unwrap()).unwrap().permissions().mode() & 0o777, 0o600);
    let process =
        ["cmdline", "environ"].map(|name| fs::read_to_string(format!("/proc/{}/{name}", summary["pid"])).unwrap());
    let outputs = [output_text, child_info.to_string(), machine.read("up.json"), machine.read("serve.log"), variables];
    assert!(key.len() >= 32 && !outputs.iter().chain(&process).any(|text| text.contains(&key)));

    assert_eq!(run(&mut machine.metainfer(&["down"])).assert_ok()["pid"], summary["pid"]);
    assert!(!is_running(&summary["pid"]) && !is_running(&child_info["pid"]) && !machine.has_server());
}

#[test]
fn server_outlives_ssh_tty_and_reads_key_from_stdin() {
    if !sshd::is_installed() {
        return;
    }
    let (echo, sshd) = (Site::echo(), Sshd::with_variables(&[("CUDA_VISIBLE_DEVICES", "-1")]));
    fs::write(sshd.home().join("metainfer.toml"), echo.config()).unwrap();
    let line =
        format!("printf '\\357\\273\\277-given\\r\\n' | {METAINFER} up --config metainfer.toml --port 0 --key-file -");
    let mut ssh = Command::new("ssh");
    ssh.args(["-tt", "-F", "none", "-oStrictHostKeyChecking=no"]);
    ssh.args(["-oUserKnownHostsFile=/dev/null", "-oIdentityAgent=none"]);
    ssh.arg("-i").arg(sshd.key()).args(["-p", &sshd.port().to_string(), "tenant@127.0.0.1", &line]);
    let session = run(ssh.stdin(Stdio::null()));
    assert!(session.status == 0 && !session.text.contains("-given"), "{}", session.text);

    let field = |label| session.text.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim();
    let client = Client(field("地址：http://").parse().unwrap());
    assert_eq!(client.send("GET", "/v1/models", &[("authorization", "Bearer -given")], b"").status, 200);
    let pid = rustix::process::Pid::from_raw(field("进程：").parse().unwrap());
    assert_eq!(rustix::process::getsid(pid).ok(), pid);
}

#[test]
fn config_sets_listen_address_and_key_variable() {
    let (echo, reserved) = (Site::echo(), reserve_port());
    let machine = Machine::new();
    let up = || machine.metainfer(&["up", "--config", "metainfer.toml"]);
    let address = reserved.local_addr().unwrap();
    machine.configure(&format!("listen = \"{address}\"\napi_key_env = \"DOOR_KEY\"\n{}", echo.config()));
    let summary = run(up().env("DOOR_KEY", "sesame").env("METAINFER_API_KEY", "other")).assert_ok();
    assert_eq!((client(&summary).0, machine.read("key").trim()), (address, "sesame"));
    assert_eq!(run(&mut up()).assert_ok()["outcome"], "unchanged");
    assert_eq!(run(up().env("DOOR_KEY", "new")).assert_ok()["outcome"], "replaced");
    assert_eq!(machine.chat(&summary, json!([{"role": "user", "content": "Hi"}])).status, 200);
}

#[test]
fn fetches_all_models_and_exports_their_paths() {
    let (echo, hub) = (Site::echo(), Site::files(TINY_MODEL));
    let models = format!("{}path = \"owner/tiny\"\n{}", child_config(&[]), echo.config());
    let machine = Machine::with_config(&format!("default_model = \"echo\"\n{models}"));
    let summary = run(machine.up().env("HF_ENDPOINT", &hub.url)).assert_ok();
    assert_eq!((&summary["model"], &summary["models"]), (&json!("echo"), &json!(["child", "echo"])));

    let script =
        ". .metainfer/up/.env.tune; [ $DEFAULT_ACTIVE_MODEL = echo ] && cmp \"$CHILD_MODEL_PATH/$1\" \"$0/$1\"";
    let compared = run(machine.command("sh").args(["-c", script, TINY_MODEL, "model.safetensors"]));
    assert_eq!(compared.status, 0, "{}", compared.text);
}

#[test]
fn child_receives_download_directory() {
    let (_cos, user, files) = start_store(100_000);
    let machine = Machine::with_config(&store_config(&user.url));
    let summary = run(machine.up().envs(&user.variables)).assert_ok();
    let directory = PathBuf::from(machine.child_info(&summary)["modes"][0].as_str().unwrap());
    assert!(files.iter().all(|(name, content)| fs::read(directory.join(name)).unwrap() == *content));
    let secret = &user.variables["COS_SECRET_KEY"];
    assert!([".env.tune", "up.json"].iter().all(|name| !machine.read(name).contains(secret)));
}

#[test]
fn serve_fetches_child_url_before_unloading_active_model() {
    let (_cos, user, files) = start_store(100_000);
    let missing = store_config(&user.url.replace("tiny/", "lost")).replacen("child", "lost", 1);
    let machine = Machine::with_config(&(store_config(&user.url) + &missing));
    let mut serve = machine.command(METAINFER);
    serve.args(["serve", "--config", "metainfer.toml"]).stdout(Stdio::piped());
    let (_server, client) = Process::serve(serve.envs(&user.variables));
    let send_chat = |model| client.post(CHAT, &create_request(model));
    let first = parse_report(send_chat("child"));
    let directory = PathBuf::from(first["modes"][0].as_str().unwrap());
    assert!(files.iter().all(|(name, content)| fs::read(directory.join(name)).unwrap() == *content));
    send_chat("lost").assert_error(503, "unavailable", "no files under");
    assert_eq!(parse_report(send_chat("child"))["pid"], first["pid"]);
}
