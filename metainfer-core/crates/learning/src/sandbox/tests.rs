//! Real programs in both sandboxes, and in Landlock as an older kernel has it.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::symlink;

use landlock::ABI;
use metainfer_test_support::needs::skip;
use tempfile::TempDir;

use super::*;
use crate::testing::write_file;

const TIMEOUT: Duration = Duration::from_secs(120);
/// Spawns orphans that leave the session and clear their environment. They hold a file lock until they exit.
pub(crate) const SPAWN_ORPHANS_SCRIPT: &str = r#"exec 9>lock; flock 9
(setsid env -i sh -c '(trap "" TERM HUP; exec sleep 600) &' &) </dev/null >/dev/null 2>&1
setsid python3 -c 'import ctypes, time; ctypes.CDLL(None).prctl(4, 0); open("up", "w"); time.sleep(600)' >/dev/null 2>&1 &
until [ -e up ]; do sleep 0.05; done"#;

/// The sandboxes that work on this machine. CI requires both.
pub(crate) fn list_available_sandboxes() -> Vec<Sandbox> {
    let works = |sandbox: &Sandbox| sandbox.check().map_err(skip).is_ok();
    [Sandbox::Bubblewrap, Sandbox::Landlock].into_iter().filter(works).collect()
}

pub(crate) fn has_orphans(directory: &Path) -> bool {
    File::open(directory.join("lock")).unwrap().try_lock().is_err()
}

pub(crate) fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "timed out waiting for the condition");
        std::thread::sleep(POLL);
    }
}

struct Fixture {
    root: TempDir,
    sandbox: Sandbox,
    uses_old_abi: bool,
    confinement: Confinement,
}

fn create_fixtures() -> impl Iterator<Item = Fixture> {
    let variants = list_available_sandboxes().into_iter().flat_map(|sandbox| [(sandbox, false), (sandbox, true)]);
    let variants = variants.filter(|&(sandbox, uses_old_abi)| !uses_old_abi || sandbox == Sandbox::Landlock);
    variants.map(|(sandbox, uses_old_abi)| {
        eprintln!("{sandbox}, as on an old kernel: {uses_old_abi}");
        let root = tempfile::Builder::new().prefix("沙 箱").tempdir().unwrap();
        for file in ["open/note", "open/answers", "private/answers", "private/brief/plan", "private/work/work"] {
            write_file(root.path().join(file), "text");
        }
        symlink("../private", root.path().join("open/link")).unwrap();
        let paths = |names: &[&str]| names.iter().map(|name| root.path().join(name)).collect();
        let confinement = Confinement {
            writable: paths(&["private/work"]),
            hidden: paths(&["open/link", "open/answers", "open/absent/file"]),
            readable: paths(&["private/brief"]),
            offline: false,
        };
        Fixture { root, sandbox, uses_old_abi, confinement }
    })
}

impl Fixture {
    fn get_working_directory(&self) -> PathBuf {
        self.root.path().join("private/work")
    }

    fn shell(&self, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script]).current_dir(self.get_working_directory()).env("R", self.root.path());
        command
    }

    fn start(&self, command: Command) -> Process {
        if !self.uses_old_abi {
            return self.sandbox.spawn(command, &self.confinement).unwrap();
        }
        let ((log, output), temp_directory) = (io::pipe().unwrap(), tempfile::tempdir().unwrap());
        let job = job::Job::new(command, &self.confinement, temp_directory.path(), false, None, output).unwrap();
        let (child, cleanup_hook) = landlocked::start(job, ABI::V2).unwrap();
        Process::from_group_leader(child, log, Box::new(|_| ()), Some(cleanup_hook)).unwrap()
    }

    fn run(&self, command: Command) -> (bool, String) {
        let mut process = self.start(command);
        wait_until(|| process.poll_exit_status().is_some());
        (process.poll_exit_status().unwrap().success(), process.kill_and_describe())
    }

    #[track_caller]
    fn expect(&self, allowed: bool, scripts: &[&str]) {
        for script in scripts {
            let (succeeded, output) = self.run(self.shell(script));
            assert_eq!(succeeded, allowed, "{script}: {output}");
        }
    }
}

#[test]
fn hidden_paths_are_unreadable_through_any_link() {
    for fixture in create_fixtures() {
        fixture.expect(true, &[r#"grep text "$R/open/note" && grep text ../brief/plan && grep text work"#]);
        let attempts = [
            "cat ../answers",
            r#"cat "$R/open/answers""#,
            r#"cat "$R/open/link/answers""#,
            "ln -s ../answers soft && cat soft",
            "ln ../answers hard && cat hard",
            r#"cat "/proc/self/root$R/private/answers""#,
            r#"umount -l "$R/private"; cat "$R/private/answers""#,
        ];
        fixture.expect(false, &attempts);
    }
}

#[test]
fn only_writable_directories_can_be_modified() {
    for fixture in create_fixtures() {
        fixture
            .expect(true, &["mkdir a && echo x >a/b && mv a/b c && rm c && echo x >/dev/null && echo x >/dev/stdout"]);
        fixture.expect(true, &["python3 -c 'import multiprocessing, os; multiprocessing.Lock(); os.openpty()'"]);
        let attempts = [
            r#"echo x >>"$R/open/note""#,
            r#"rm "$R/open/note""#,
            r#"mv "$R/open" "$R/moved""#,
            r#"touch "$R/open/new""#,
            "touch ../new",
            "echo x >../brief/plan",
            r#"ln "$R/open/note" hard && echo x >hard"#,
            "python3 -c 'import os; os.truncate(\"../brief/plan\", 0)'",
            "python3 -c 'import os; os.open(\"../brief/plan\", os.O_TRUNC)'",
            "mknod null c 1 3",
        ];
        fixture.expect(false, &attempts);
        for file in ["open/note", "private/brief/plan"] {
            assert_eq!(fs::read_to_string(fixture.root.path().join(file)).unwrap(), "text");
        }
    }
}

#[test]
fn temp_directory_is_removed_with_process() {
    for fixture in create_fixtures().filter(|fixture| !fixture.uses_old_abi) {
        fixture.expect(true, &["mktemp >name"]);
        let name = fs::read_to_string(fixture.get_working_directory().join("name")).unwrap();
        assert!(!Path::new(name.trim()).parent().unwrap().exists(), "{name}");
    }
}

#[test]
fn offline_process_can_listen_but_not_connect() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("(\"127.0.0.1\", {})", listener.local_addr().unwrap().port());
    let python = |code: &str| format!("python3 -c 'from socket import *; {code}'");
    let connect = python(&format!("create_connection({address})"));
    for mut fixture in create_fixtures() {
        fixture.expect(true, &[&connect]);
        fixture.confinement.offline = true;
        let fast_open = python(&format!("socket().sendto(b\"x\", MSG_FASTOPEN, {address})"));
        fixture.expect(false, &[&connect, &fast_open, &python("socket(type=SOCK_DGRAM)")]);

        let serve =
            r#"s = create_server(("127.0.0.1", 0)); print(s.getsockname()[1], flush=True); s.accept()[0].send(b"hi")"#;
        let _server = fixture.start(fixture.shell(&format!("{} >port", python(serve))));
        let port = || fs::read_to_string(fixture.get_working_directory().join("port")).ok()?.trim().parse::<u16>().ok();
        wait_until(|| port().is_some());
        let response = io::read_to_string(std::net::TcpStream::connect(("127.0.0.1", port().unwrap())).unwrap());
        assert_eq!(response.unwrap(), "hi");
    }
}

#[test]
fn the_harness_cannot_be_read_or_signalled() {
    let id = std::process::id();
    for fixture in create_fixtures() {
        fixture.expect(true, &["cat /proc/self/environ && kill -0 $$"]);
        let attempts = [format!("cat /proc/{id}/environ"), format!("exec 3</proc/{id}/mem"), format!("kill -0 {id}")];
        fixture.expect(false, &attempts.each_ref().map(String::as_str));
        fixture.expect(false, &[&format!(r#"cat "/proc/{id}/root$R/private/answers""#)]);
    }
}

#[test]
fn drop_kills_descendants_but_not_siblings() {
    let mut outside = Command::new("sleep");
    outside.arg("600");
    let mut outside = Process::spawn_logged(outside).unwrap();
    for fixture in create_fixtures() {
        let mut sibling = fixture.start(fixture.shell("sleep 600"));
        fixture.expect(true, &[SPAWN_ORPHANS_SCRIPT]);
        assert!(!has_orphans(&fixture.get_working_directory()));

        let process = fixture.start(fixture.shell(&format!("rm up; {SPAWN_ORPHANS_SCRIPT}; touch ready; sleep 600")));
        wait_until(|| fixture.get_working_directory().join("ready").exists());
        assert!(has_orphans(&fixture.get_working_directory()));
        drop(process);
        assert!(!has_orphans(&fixture.get_working_directory()));
        assert_eq!((sibling.poll_exit_status(), outside.poll_exit_status()), (None, None));
    }
}

#[test]
fn a_process_outlives_the_thread_that_started_it() {
    for fixture in create_fixtures() {
        let start = || fixture.start(fixture.shell("until [ -e go ]; do sleep 0.05; done"));
        let mut process = std::thread::scope(|scope| scope.spawn(start).join().unwrap());
        fs::write(fixture.get_working_directory().join("go"), "").unwrap();
        wait_until(|| process.poll_exit_status().is_some());
        assert!(process.poll_exit_status().unwrap().success());
    }
}

#[test]
fn a_command_keeps_its_arguments_environment_and_status() {
    for fixture in create_fixtures() {
        let mut command = fixture.shell(r#"echo "$0|$1|${CARGO_MANIFEST_DIR-}${HOME-}|$KEPT"; exit 7"#);
        command.args(["$(a) 'b'", ""]).env_clear().env("KEPT", "中 文");
        assert_eq!(fixture.run(command).1, "exit status: 7, after writing: $(a) 'b'|||中 文");
    }
}

#[test]
fn spawn_errors_match_unsandboxed_errors() {
    for fixture in create_fixtures().filter(|fixture| !fixture.uses_old_abi) {
        fixture.expect(true, &[r"printf '#!/bin/sh\r\n' >crlf; chmod +x crlf"]);
        for name in ["absent", "work", "crlf"] {
            let command = || Command::new(fixture.get_working_directory().join(name));
            let spawned = fixture.sandbox.spawn(command(), &fixture.confinement);
            let Err(SandboxError::Start(cause)) = spawned else { panic!("{name}") };
            assert_eq!(cause.kind(), command().output().unwrap_err().kind());
        }
    }
}

#[test]
fn unavailable_error_lists_both_causes_and_the_opt_out() {
    let broken = |sandbox| Err(format!("{sandbox} is broken"));
    let message = Sandbox::Auto.select(broken).unwrap_err().to_string();
    for part in ["bubblewrap is broken", "landlock is broken", "Linux 5.13", "--sandbox off"] {
        assert!(message.contains(part), "{message}");
    }
    assert_eq!(Sandbox::Off.select(broken).unwrap(), Sandbox::Off);
    let container = |sandbox| if sandbox == Sandbox::Landlock { Ok(()) } else { broken(sandbox) };
    assert_eq!(Sandbox::Auto.select(container).unwrap(), Sandbox::Landlock);
    assert!(Sandbox::Bubblewrap.select(container).is_err());
}

#[test]
fn installed_engine_is_hidden_but_other_packages_are_not() {
    for mut fixture in create_fixtures() {
        let (environment, mut make) = (fixture.root.path().join("venv"), Command::new("python3"));
        assert!(make.args(["-m", "venv", "--without-pip"]).arg(&environment).status().unwrap().success());
        let packages = fs::read_dir(environment.join("lib")).unwrap().next().unwrap().unwrap().path();
        for name in ["vllm", "numpy"] {
            write_file(packages.join("site-packages").join(name).join("__init__.py"), "x = 1");
        }
        fixture.confinement.hidden = find_installed_engines(None, &[environment.join("bin/python")], false);
        fixture.expect(true, &[r#""$R/venv/bin/python" -c 'from numpy import x'"#]);
        fixture.expect(false, &[r#""$R/venv/bin/python" -c 'from vllm import x'"#]);
    }
}
