//! `metainfer tunnel`.

use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::Value;
use tokio::net::TcpSocket;

use super::*;
use crate::http::Process;
use crate::loopback::reserve_port;

const METAINFER: &str = env!("CARGO_BIN_EXE_metainfer");

/// A `metainfer tunnel` process. `directory` holds its output and is its `METAINFER_HOME`.
struct TunnelProcess {
    child: Process,
    directory: TempDir,
    reserved: TcpSocket,
}

impl TunnelProcess {
    fn start(command: &mut Command) -> Self {
        let (directory, reserved) = (tempdir().unwrap(), reserve_port());
        let file = |name| fs::File::create(directory.path().join(name)).unwrap();
        command.env("METAINFER_HOME", directory.path()).stdin(Stdio::null()).stdout(file("out")).stderr(file("err"));
        command.args(["--json", "--verbose", "--listen", &reserved.local_addr().unwrap().to_string()]);
        Self { child: Process(command.spawn().unwrap()), directory, reserved }
    }

    fn address(&self) -> SocketAddr {
        self.reserved.local_addr().unwrap()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.directory.path().join(name)).unwrap()
    }

    fn read_json(&self) -> Value {
        wait_until("it has printed", || self.read("out").ends_with('\n'));
        serde_json::from_str(&self.read("out")).unwrap()
    }

    fn wait_for_exit(&mut self) -> Option<i32> {
        wait_until("it has ended", || self.child.0.try_wait().unwrap().is_some());
        self.child.0.wait().unwrap().code()
    }
}

fn tunnel_command(args: &[&str]) -> Command {
    let mut command = Command::new(METAINFER);
    command.arg("tunnel").args(args).env_remove("METAINFER_SSH_PASSWORD").env_remove("SSH_AUTH_SOCK");
    command
}

#[test]
fn reconnects_within_ten_seconds_and_rejects_changed_host_key() {
    let Some((mut sshd, host_keys)) = start_sshd() else { return };
    let line =
        format!("$ {} -CNg -L 6006:127.0.0.1:{} -i {}", sshd.ssh_command(), start_greeter(), sshd.key().display());
    let start = || TunnelProcess::start(tunnel_command(&[&line, "--host-keys"]).arg(host_keys.path()));
    let mut process = start();
    assert_eq!(process.read_json()["url"], format!("http://{}", process.address()));
    assert!(is_reachable(process.address()));
    assert_contains(sshd.log(), "Accepted publickey");

    // Long enough for the backoff to reach its maximum.
    sshd.kill();
    std::thread::sleep(Duration::from_secs(4));
    assert!(!is_reachable(process.address()));
    assert_contains(process.read("err"), "The tunnel is down, and keeps trying");
    sshd.start();
    let restarted = Instant::now();
    wait_until("it is back", || is_reachable(process.address()));
    // This bound depends on the backoff, not on the machine's speed.
    assert!(restarted.elapsed() < Duration::from_secs(10));

    sshd.kill();
    sshd.change_host_key();
    sshd.start();
    assert_eq!(process.wait_for_exit(), Some(1));
    assert_contains(process.read("err"), "has changed");
    assert_eq!(process.read_json()["state"], "up");
    let mut again = start();
    assert_eq!(again.wait_for_exit(), Some(1));
    assert_eq!(sshd.log().matches("Accepted").count(), 2);

    let error = again.read_json()["error"].as_str().unwrap().to_owned();
    fs::remove_file(error.split_once("delete ").unwrap().1.split_once(" and try again").unwrap().0).unwrap();
    assert_eq!(start().read_json()["state"], "up");
}

#[test]
fn password_is_not_in_argv_files_or_output() {
    let Some((sshd, _)) = start_sshd() else { return };
    // The random part, which no quoting would change.
    let secret = sshd.password().split(' ').nth(1).unwrap();
    let line = sshd.ssh_command();
    let unquoted: Vec<_> = line.split(' ').collect();
    let start = |password: &str| {
        let flags = ["--remote-port", &start_greeter().to_string(), "--password-env", "GPU_PASSWORD"];
        TunnelProcess::start(tunnel_command(&unquoted).args(flags).env("GPU_PASSWORD", password))
    };
    let (mut valid, mut invalid) = (start(sshd.password()), start(&format!("{secret}!")));
    wait_until("both have logged in or failed", || {
        assert_eq!(sshd::find_processes("cmdline", secret), [0; 0]);
        !valid.read("out").is_empty() && !invalid.read("out").is_empty()
    });
    assert!(is_reachable(valid.address()));
    assert_contains(sshd.log(), "Accepted password");
    assert_eq!(invalid.wait_for_exit(), Some(1));
    assert_contains(&invalid.read_json()["error"], "refused the login");

    sshd::signal(valid.child.0.id(), Signal::TERM);
    assert_eq!(valid.wait_for_exit(), Some(0));
    assert!(ssh_client_pids(&sshd).is_empty());
    for directory in [valid.directory.path(), invalid.directory.path()] {
        let kept = fs::read_dir(directory.join("ssh")).unwrap().map(|entry| entry.unwrap().path());
        for file in kept.chain([directory.join("out"), directory.join("err")]) {
            assert!(!fs::read_to_string(&file).unwrap().contains(secret), "{}", file.display());
        }
    }
}

#[test]
fn password_login_works_on_a_tty_with_old_openssh() {
    let Some((sshd, host_keys)) = start_sshd() else { return };
    // Without this variable, OpenSSH chooses between the terminal and the program as it did before 8.4.
    let (directory, ssh) = (sshd.home(), which::which("ssh").unwrap());
    write_program(&directory.join("ssh"), &format!("unset SSH_ASKPASS_REQUIRE\nexec {} \"$@\"\n", ssh.display()));
    let reserved = reserve_port();
    let address = reserved.local_addr().unwrap();
    let (line, port) = (sshd.ssh_command(), start_greeter());
    let command = format!("exec '{METAINFER}' tunnel {line} --listen {address} --remote-port {port}");
    let mut terminal = Command::new("script");
    terminal.args(["--quiet", "--command", &format!(": </dev/tty && {command}"), "/dev/null"]);
    terminal.env("PATH", format!("{}:{}", directory.display(), std::env::var("PATH").unwrap())).env("SHELL", "/bin/sh");
    terminal.env("METAINFER_HOME", host_keys.path()).env("METAINFER_SSH_PASSWORD", sshd.password());
    let child = Process(terminal.env_remove("DISPLAY").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap());
    let mut process = TunnelProcess { child, directory: tempdir().unwrap(), reserved };
    wait_until("it is up", || is_reachable(address));

    let ctrl_c = [3];
    process.child.0.stdin.as_ref().unwrap().write_all(&ctrl_c).unwrap();
    process.wait_for_exit();
    assert!(ssh_client_pids(&sshd).is_empty());
}

#[test]
fn reports_closed_remote_port_and_leaves_no_process_when_killed() {
    let Some((sshd, _)) = start_sshd() else { return };
    let closed = reserve_port();
    let port = closed.local_addr().unwrap().port().to_string();
    let mut process =
        TunnelProcess::start(tunnel_command(&[&sshd.ssh_command(), "--remote-port", &port, "--key"]).arg(sshd.key()));
    assert_eq!(process.read_json()["state"], "up");
    assert!(!is_reachable(process.address()));
    wait_until("it says so", || process.read("err").contains(&format!("port {port} of the remote cannot be reached")));

    let started = sshd::descendants(process.child.0.id());
    assert!(started.contains(&ssh_client_pids(&sshd)[0]));
    process.child.0.kill().unwrap();
    let has_ended = |id: &u32| fs::read(format!("/proc/{id}/cmdline")).unwrap_or_default().is_empty();
    wait_until("all that it started has ended", || started.iter().all(has_ended));
}

#[test]
fn reports_local_errors_before_login() {
    let Some((sshd, host_keys)) = start_sshd() else { return };
    let run_failing = |command: &mut Command| {
        let output = command.env("METAINFER_HOME", host_keys.path()).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    };
    let (line, taken) = (sshd.ssh_command(), start_greeter().to_string());
    let stderr = run_failing(&mut tunnel_command(&[&line, "--listen", &taken]));
    assert_contains(stderr, &format!("cannot listen on 127.0.0.1:{taken}"));
    assert_contains(run_failing(tunnel_command(&[&line]).env("PATH", host_keys.path())), "install OpenSSH");
    let stderr = run_failing(&mut tunnel_command(&[&format!("{line} -o ProxyCommand=true")]));
    assert_contains(stderr, "-o ProxyCommand is not");
    let stderr = run_failing(&mut tunnel_command(&[&line, "--password-env", "hunter2"]));
    assert!(stderr.contains("is not set") && !stderr.contains("hunter2"), "{stderr}");
    assert!(!sshd.log().contains("tenant"));
}

#[test]
fn systemd_units_use_valid_arguments() {
    for name in ["gateway", "nomad", "tunnel"] {
        let unit = fs::read_to_string(format!("../examples/systemd/metainfer-{name}.service")).unwrap();
        let line = unit.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/local/bin/metainfer ")).unwrap();
        // `--help` succeeds only if all preceding arguments parse.
        let args = line.split(' ').take_while(|&word| word != "--");
        let output = Command::new(METAINFER).args(args).arg("--help").output().unwrap();
        assert!(output.status.success(), "{name}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
