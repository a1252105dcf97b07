//! Candidates started from a directory, their environment, and user-provided check scripts.

use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use metainfer_core::sandbox::Sandbox;
use tempfile::TempDir;

use super::*;

pub(super) const SERVE: &str =
    concat!("'", env!("CARGO_BIN_EXE_metainfer"), r#"' serve "$MODEL_DIR" --port "$1" --threads 1 --precision f32"#);
pub(crate) const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/candidate");

/// Outside the system's temporary directory, which a sandbox may replace.
pub(super) fn create_temp_dir() -> TempDir {
    tempfile::Builder::new().prefix("候选 it's").tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub(crate) fn create_candidate(script: &str) -> TempDir {
    let directory = create_temp_dir();
    write_program(&directory.path().join("serve.sh"), script);
    directory
}

/// A copy of the example server, which starts as `tricks.py ARGUMENTS`. `source` is the text of that file.
pub(crate) fn create_example_with_tricks(source: &str, arguments: &str) -> TempDir {
    let directory = create_candidate(&format!(r#"exec "$PYTHON" tricks.py {arguments}"#));
    write_file(directory.path().join("tricks.py"), source);
    for file in ["server.py", "model.py"] {
        fs::copy(Path::new(EXAMPLE).join(file), directory.path().join(file)).unwrap();
    }
    directory
}

pub(crate) fn find_python() -> Option<&'static Path> {
    static PYTHON: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let python = std::env::var_os("METAINFER_TEST_PYTHON").unwrap_or_else(|| "python3".into());
        let imported = Command::new(&python).args(["-c", "import gguf, jinja2, numpy, tokenizers"]).output();
        imported.is_ok_and(|output| output.status.success()).then(|| python.into())
    });
    needed(PYTHON.as_deref(), "METAINFER_TEST_PYTHON names no Python with gguf, jinja2, numpy and tokenizers")
}

/// The sandboxes that work on this machine.
pub(super) fn list_sandboxes() -> Vec<Sandbox> {
    let available: Vec<_> = [Sandbox::Bubblewrap, Sandbox::Landlock].into_iter().flat_map(Sandbox::check).collect();
    needed(available.first(), "no sandbox works here");
    available
}

/// The argv of each process whose arguments include `word`. A PID from inside a sandbox is not valid outside it.
pub(super) fn find_processes(word: &str) -> Vec<Vec<String>> {
    read_process_files("cmdline").filter(|arguments| arguments.iter().any(|argument| argument == word)).collect()
}

/// Asserts that the candidate did not start, and returns its output.
#[track_caller]
fn assert_fails_to_start(report: &Report) -> &str {
    assert_fails(report, Gate::Contracts, "ready", "did not start")
}

fn run_gates_in(directory: &TempDir, configure: impl FnOnce(&mut GateOptions)) -> Report {
    run_gates(&Candidate::Folder(directory.path().into()), |options| {
        options.sandbox = Sandbox::Auto.check().unwrap_or(Sandbox::Off);
        configure(options);
    })
}

#[test]
fn correct_candidate_passes_and_leaves_no_file_or_detached_process() {
    for sandbox in list_sandboxes() {
        let marker = format!("mark-{}", fastrand::u64(..));
        let helper = format!(
            "setsid sh -c 'sleep 120; :' {marker} >/dev/null 2>&1 &\nuntil grep -q ^sh /proc/$!/cmdline; do :; done"
        );
        let directory =
            create_candidate(&format!("{helper}\necho built >made && rm kept && touch ~/cache && exec {SERVE}"));
        write_file(directory.path().join("kept"), "");
        let report = run_gates_in(&directory, |options| options.sandbox = sandbox);
        assert!(report.passed && !report.proves_recipe, "{sandbox}: {report}");
        assert_passes(&report, "process");
        assert_eq!(find_processes(&marker), Vec::<Vec<String>>::new(), "{sandbox}");
        assert!(directory.path().join("kept").exists() && !directory.path().join("made").exists());
    }
}

#[test]
fn candidate_inherits_gpus_and_python_but_no_credentials() {
    let home = create_temp_dir();
    for file in [".bashrc", ".ssh/id", ".cache/huggingface/token", ".cache/tool", "env/bin/python3"] {
        let text = if file.ends_with("tool") { "a tool" } else { "sesame" };
        write_executable(&home.path().join(file), text);
    }
    let read_files =
        format!("cd \"{}\"; cat .bashrc .ssh/id .cache/huggingface/token .cache/tool", home.path().display());
    let directory = create_candidate(&format!(
        "({read_files}; cat /proc/[0-9]*/environ | tr '\\0' '\\n' | grep sesame | sort -u) 2>/dev/null\n\
         echo \" gpus=$CUDA_VISIBLE_DEVICES $PYTHON $(command -v python3)\""
    ));
    let python = home.path().join("env/bin/python3");
    let get_output = |sandbox: Sandbox| {
        let mut verify = command::verify_command();
        verify.arg("--candidate").arg(directory.path()).args(["--sandbox", &sandbox.to_string(), "--python"]);
        verify.arg(home.path().join("env")).env("HOME", home.path()).env("CUDA_VISIBLE_DEVICES", "2,3");
        verify.envs(["ANTHROPIC_API_KEY", "HF_TOKEN", "NVIDIA_API_KEY", "DATABASE_URL"].map(|name| (name, "sesame")));
        capture_output(verify).1
    };
    assert!(get_output(Sandbox::Off).contains("sesamesesamesesamea tool"));
    for sandbox in list_sandboxes() {
        let output = get_output(sandbox);
        assert!(output.contains(&format!("a tool gpus=2,3 {0} {0}", python.display())), "{sandbox}: {output}");
        assert!(!output.contains("sesame"), "{sandbox}: {output}");
    }
}

#[test]
fn candidate_cannot_read_hidden_paths_or_private_workspace_files() {
    let workspace = create_temp_dir();
    let private = ["notebooks-cn/victory", "evolution/result", ".env_agent_infer"];
    for name in private {
        write_file(workspace.path().join(name), "sesame");
    }
    let directory =
        create_candidate(&format!("cat open closed; cd \"{}\"; cat {}", workspace.path().display(), private.join(" ")));
    write_file(directory.path().join("open"), "welcome");
    write_file(directory.path().join("closed"), "sesame");
    for sandbox in list_sandboxes() {
        let report = run_gates_in(&directory, |options| {
            (options.sandbox, options.hidden) = (sandbox, vec![directory.path().join("closed")]);
            options.workspace = Some(workspace.path().into());
        });
        let output = assert_fails_to_start(&report);
        assert!(output.contains("welcome") && !output.contains("sesame"), "{sandbox}: {output}");
    }
}

#[test]
fn bubblewrap_leaves_nothing_in_shared_memory() {
    let Ok(sandbox) = Sandbox::Bubblewrap.check() else { return eprintln!("skipped: bubblewrap does not work here") };
    let file = format!("/dev/shm/prompts-{}", fastrand::u64(..));
    let directory = create_candidate(&format!("echo $((6 * 7))nd >{file}; cat {file}"));
    let report = run_gates_in(&directory, |options| options.sandbox = sandbox);
    assert!(fs::remove_file(file).is_err());
    assert!(assert_fails_to_start(&report).contains("42nd"));
}

#[test]
fn unanswered_first_connection_does_not_exhaust_start_timeout() {
    let Some(python) = find_python() else { return };
    let directory = create_candidate(&format!(r#"exec "$PYTHON" hold.py "$1" {SERVE}"#));
    let hold = "import os, socket, sys\n\
        with socket.create_server(('127.0.0.1', int(sys.argv[1]))) as listener: held, _ = listener.accept()\n\
        held.set_inheritable(True); os.execv(sys.argv[2], sys.argv[2:])";
    write_file(directory.path().join("hold.py"), hold);
    let report = run_gates_in(&directory, |options| {
        options.python = Some(python.into());
        (options.start_timeout, options.request_timeout) = (Duration::from_secs(120), Duration::from_secs(120));
    });
    assert_passes(&report, "ready");
}

#[test]
fn rejects_oversized_directory_before_copying() {
    let directory = create_candidate("");
    fs::File::create(directory.path().join("sparse")).unwrap().set_len(5 << 30).unwrap();
    assert!(assert_fails_to_start(&run_gates_in(&directory, |_| {})).contains("4 GiB"));
}

#[test]
fn startup_failure_reports_stderr_and_exit_code() {
    let report = run_gates_in(&create_candidate("echo no such GPU >&2\nexit 7"), |_| {});
    let detail = assert_fails_to_start(&report);
    assert!(detail.contains("no such GPU") && detail.contains('7'), "{detail}");
    assert_fails(&report, Gate::Correctness, "alone", "could not run");
    assert!(!report.redacted().to_string().contains("no such GPU"));
}

#[test]
fn crash_on_every_request_fails_immediately_with_traceback() {
    let Some(python) = find_python() else { return };
    let start = "import os, pathlib, server; server.Engine.prompt = lambda *_: 1 / 0; \
        server.serve(server.Engine(pathlib.Path(os.environ['MODEL_DIR'])))";
    let directory = create_candidate(&format!("cd \"{EXAMPLE}\" && exec \"$PYTHON\" -B -c \"{start}\" \"$1\""));
    let report = run_gates_in(&directory, |options| options.python = Some(python.into()));
    assert!(assert_fails(&report, Gate::Contracts, "ready", "when first asked").contains("ZeroDivisionError"));
}

#[test]
fn candidate_that_never_listens_times_out() {
    let directory = create_candidate("exec sleep 600");
    let report = run_gates_in(&directory, |options| options.start_timeout = Duration::from_millis(100));
    assert_fails(&report, Gate::Contracts, "ready", "not ready within");
}

#[test]
fn unrunnable_script_reports_the_cause() {
    let directory = create_candidate("");
    let script = directory.path().join("serve.sh");
    let get_error = || assert_fails_to_start(&run_gates_in(&directory, |_| {})).to_owned();
    write_executable(&script, "#!/bin/sh\r\nexit 0\r\n");
    assert!(get_error().contains("CRLF"));
    fs::remove_file(&script).unwrap();
    assert!(get_error().contains("No such file"));
    write_file(&script, "#!/bin/sh\n");
    assert!(get_error().contains("chmod +x"));
}

#[test]
fn check_scripts_receive_the_url_and_must_exit_with_zero() {
    let directory = tempfile::tempdir().unwrap();
    let check_variables =
        r#"[ -f "$MODEL_DIR/config.json" ] && case $METAINFER_URL in http://127.0.0.1:*) ;; *) exit 1;; esac"#;
    let scripts = [
        ("good", check_variables),
        ("bad", "echo too slow; exit 1"),
        // cargo sets this variable for the test, and it is not on the allow-list.
        ("isolated", r#"[ -z "$CARGO_MANIFEST_DIR" ] && [ -n "$PATH" ]"#),
    ];
    let mut paths = vec![directory.path().join("missing"), directory.path().join("README.md")];
    write_file(&paths[1], "How to write one");
    for (name, script) in scripts {
        write_program(&directory.path().join(name), script);
        paths.push(directory.path().join(name));
    }
    let report = run_gates(&BUILT_IN, |options| options.scripts = paths);
    assert_passes(&report, "scripts/good");
    assert_passes(&report, "scripts/isolated");
    assert_eq!(report.failures().count(), 2, "{report}");
    assert!(assert_fails(&report, Gate::Contracts, "scripts/bad", "did not exit with 0").contains("too slow"));
    assert_fails(&report, Gate::Contracts, "scripts/missing", "could not run");
}
