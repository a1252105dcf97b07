//! Builds CLI commands, runs commands to completion, and detects leaked child processes.

use std::borrow::BorrowMut;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fs};

use serde_json::Value;

pub const EXECUTABLE: &str = env!("CARGO_BIN_EXE_metainfer");

/// Builds a CLI command with `METAINFER_HOME` set to `home`. It ignores the current user's settings.
pub fn metainfer_in(home: &Path, arguments: &[&dyn AsRef<OsStr>]) -> Command {
    let mut command = Command::new(EXECUTABLE);
    command.args(arguments).env("METAINFER_HOME", home);
    for variable in ["METAINFER_WORKSPACE", "METAINFER_API_KEY", "PYTHON_PATH"] {
        command.env_remove(variable);
    }
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// [`metainfer_in`] a home directory that all tests share.
pub fn metainfer(subcommand: &str, argument: impl AsRef<OsStr>) -> Command {
    metainfer_in(Path::new(concat!(env!("CARGO_TARGET_TMPDIR"), "/home")), &[&subcommand, &argument])
}

/// The current `PATH`, with `directory` in front.
pub fn prepend_to_path(directory: &Path) -> OsString {
    let original = env::var_os("PATH").unwrap();
    env::join_paths([directory.into()].into_iter().chain(env::split_paths(&original))).unwrap()
}

/// Returns the exit code, stdout and stderr.
#[track_caller]
pub fn capture_output(mut command: impl BorrowMut<Command>) -> (Option<i32>, String, String) {
    let output = command.borrow_mut().output().unwrap();
    (output.status.code(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
}

/// Asserts exit code `status`. Returns stdout and stderr.
#[track_caller]
pub fn expect_exit(mut command: impl BorrowMut<Command>, status: i32) -> (String, String) {
    let command: &mut Command = command.borrow_mut();
    let (actual, stdout, stderr) = capture_output(&mut *command);
    assert_eq!(actual, Some(status), "{command:?}: {stdout}{stderr}");
    (stdout, stderr)
}

/// Asserts that `command` succeeds, and returns its stdout.
#[track_caller]
pub fn run_for_stdout(command: impl BorrowMut<Command>) -> String {
    expect_exit(command, 0).0
}

/// Runs `command` with `--json`, and asserts exit code `status`. Returns the JSON output and stderr.
#[track_caller]
pub fn run_json(mut command: impl BorrowMut<Command>, status: i32) -> (Value, String) {
    let command: &mut Command = command.borrow_mut();
    if command.get_args().all(|argument| argument != "--json") {
        command.arg("--json");
    }
    let (stdout, stderr) = expect_exit(command, status);
    (serde_json::from_str(&stdout).expect(&stderr), stderr)
}

/// Asserts that `command` succeeds, and returns its JSON output.
#[track_caller]
pub fn run_for_json(command: impl BorrowMut<Command>) -> Value {
    run_json(command, 0).0
}

/// Asserts exit code 1, and returns the `error` of the JSON output.
#[track_caller]
pub fn run_for_error(command: impl BorrowMut<Command>) -> String {
    run_json(command, 1).0["error"].as_str().unwrap().into()
}

/// The null-terminated strings in `/proc/PID/{name}`, such as `cmdline`, for each process.
#[cfg(target_os = "linux")]
pub fn read_process_files(name: &str) -> impl Iterator<Item = Vec<String>> {
    let files = fs::read_dir("/proc").unwrap().flatten().flat_map(move |entry| fs::read(entry.path().join(name)));
    files.map(|bytes| String::from_utf8_lossy(&bytes).split_terminator('\0').map(String::from).collect())
}

/// A `sleep` argument that outlasts any test and uniquely identifies the process.
#[cfg(target_os = "linux")]
pub fn generate_sleep_duration() -> String {
    format!("600.{}", fastrand::u64(..))
}

#[cfg(target_os = "linux")]
pub fn count_sleepers(duration: &str) -> usize {
    read_process_files("cmdline").filter(|arguments| *arguments == ["sleep", duration]).count()
}
