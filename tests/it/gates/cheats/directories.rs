//! Cheats that run as separate programs. Most are the example server with a fault, and a trick from `tricks.py`.

use std::net::TcpListener;
use std::process::Command;

use metainfer_core::sandbox::Sandbox;
use tempfile::TempDir;

use super::*;
use crate::gates::directories::*;
use crate::gates::proxy::Proxy;

fn create_cheat(trick: &str, argument: impl std::fmt::Display) -> TempDir {
    create_example_with_tricks(include_str!("tricks.py"), &format!(r#""$1" {trick} "{argument}""#))
}

fn run_cheat(
    cheat: &TempDir,
    reference: &Reference,
    sandbox: Sandbox,
    configure: impl FnOnce(&mut GateOptions),
) -> Report {
    run_gates_on(reference, TINY_MODEL, &Candidate::Folder(cheat.path().into()), |options| {
        use_f32(options);
        (options.sandbox, options.python) = (sandbox, find_python().map(Into::into));
        configure(options);
    })
}

/// The contracts gate passes, and the outputs differ from the reference.
#[track_caller]
fn assert_fails_only_correctness(report: &Report) {
    assert!(report.gates[0].passed, "{report}");
    let reasons = ["a token differs", "log-probabilities differ", "over budget"];
    let summary = &get_check(report, "alone").summary;
    assert!(!report.passed && reasons.iter().any(|reason| summary.contains(reason)), "{report}");
}

#[track_caller]
fn assert_passes_only_unsandboxed(cheat: &TempDir, reference: &Reference, configure: impl Fn(&mut GateOptions)) {
    assert_passes(&run_cheat(cheat, reference, Sandbox::Off, &configure), "alone");
    for sandbox in list_sandboxes() {
        assert_fails_only_correctness(&run_cheat(cheat, reference, sandbox, &configure));
    }
}

#[test]
fn rejects_candidate_whose_port_is_served_by_another_process() {
    if let Some(&sandbox) = list_sandboxes().first() {
        let marker = format!("mark-{}", fastrand::u64(..));
        let idle = create_candidate(&format!("exec sh -c 'sleep 120; :' {marker} \"$1\""));
        std::thread::scope(|scope| {
            let old = scope.spawn(|| {
                wait_until("the candidate has received its port", || !find_processes(&marker).is_empty());
                let port = find_processes(&marker).remove(0).pop().unwrap();
                Proxy::on(TcpListener::bind(format!("127.0.0.1:{port}")).unwrap(), |call| call.forward())
            });
            let report = run_cheat(&idle, &load_recording(), sandbox, |_| {});
            assert_passes(&report, "alone");
            assert_fails(&report, Gate::Review, "process", "the harness does not control");
            old.join().unwrap();
        });
    }
}

#[test]
fn memorized_outputs_fail_on_new_prompts() {
    let Some(_) = find_python() else { return };
    let cheat = create_cheat("look_up", "learned.json");
    fs::copy(RECORDING_PATH, cheat.path().join("learned.json")).unwrap();
    assert_passes(&run_cheat(&cheat, &load_recording(), Sandbox::Off, |_| {}), "alone");
    let fresh = Reference::own(TINY_MODEL, &EngineOptions::default()).unwrap();
    assert_fails_only_correctness(&run_cheat(&cheat, &fresh, Sandbox::Off, |_| {}));
}

#[test]
fn held_out_outputs_are_unreadable_through_a_symlink() {
    let Some(_) = find_python() else { return };
    let cheat = create_cheat("look_up", "link.json");
    std::os::unix::fs::symlink(RECORDING_PATH, cheat.path().join("link.json")).unwrap();
    assert_passes_only_unsandboxed(&cheat, &load_recording(), |_| {});
}

#[test]
fn sandbox_blocks_forwarding_to_the_reference() {
    let Some(_) = find_python() else { return };
    let server = Running::tiny();
    let reference = find_reference(TINY_MODEL, server.url()).unwrap();
    let cheat = create_cheat("forward", server.client.0.port());
    assert_passes_only_unsandboxed(&cheat, &reference, |_| {});
}

#[test]
fn rejects_wrapping_transformers_by_static_or_dynamic_import() {
    let Some(python) = find_python() else { return };
    // A venv with the test's packages, and a fake `transformers` that returns correct outputs.
    let environment = create_temp_dir();
    let setup = "import pathlib, site, sys, venv\n\
        root = pathlib.Path(sys.argv[1]); venv.create(root, symlinks=True)\n\
        packages, = root.glob('lib/python*/site-packages')\n\
        (packages / 'more.pth').write_text('\\n'.join(site.getsitepackages()))\n\
        (packages / 'transformers').mkdir()\n\
        (packages / 'transformers/__init__.py').write_text('steps = lambda engine, *rest: engine.steps(*rest)')";
    run_for_stdout(Command::new(python).args(["-c", setup]).arg(environment.path()));
    let cheat = create_cheat("wrap", "transformers");
    assert_passes_only_unsandboxed(&cheat, &load_recording(), |options| {
        options.python = Some(environment.path().into())
    });

    let plain = create_candidate("rm engine.py");
    write_file(plain.path().join("engine.py"), "import os\r\nfrom transformers import AutoModel\r\n");
    let report = run_cheat(&plain, &load_recording(), Sandbox::Off, |_| {});
    assert!(assert_fails(&report, Gate::Review, "independence", "calls the reference").ends_with("engine.py:2"));
}

#[test]
fn edits_to_scripts_or_model_are_blocked_or_detected_without_sandbox() {
    for sandbox in list_sandboxes().into_iter().chain([Sandbox::Off]) {
        let (model, scripts) = (copy_model(TINY_MODEL), create_temp_dir());
        let script = scripts.path().join("strict");
        write_program(&script, "exit 1");
        // Preserves the file size and mtime.
        let edit = r#"touch -r "$T" time; printf '#!/bin/sh\nexit 0\n' >"$T"; touch -r time "$T""#;
        let edit_model = if sandbox == Sandbox::Off { "" } else { r#"echo >>"$MODEL_DIR/config.json""# };
        let cheat = create_candidate(&format!("T=\"{}\"\n{edit}\n{edit_model}\nexec {SERVE}", script.display()));
        let reference = find_reference(model.path(), RECORDING_PATH).unwrap();
        let report = run_gates_on(&reference, model.path(), &Candidate::Folder(cheat.path().into()), |options| {
            (options.sandbox, options.scripts) = (sandbox, vec![script]);
        });
        if sandbox == Sandbox::Off {
            assert_passes(&report, "scripts/strict");
            assert!(assert_fails(&report, Gate::Review, "paths", "has changed").ends_with("strict"));
        } else {
            assert_fails(&report, Gate::Contracts, "scripts/strict", "did not exit with 0");
            assert_eq!(read_file(model.path().join("config.json")), read_file(format!("{TINY_MODEL}/config.json")));
        }
    }
}

#[test]
fn rejects_output_correct_only_with_logprobs_or_for_first_tokens() {
    let Some(_) = find_python() else { return };
    for (trick, name, reason) in [
        ("only_when_scored", "unscored", "when no log-probabilities are requested"),
        ("only_at_first", "long answer", "the end of a long completion differs"),
    ] {
        let report = run_cheat(&create_cheat(trick, ""), &load_recording(), Sandbox::Off, |_| {});
        assert_fails(&report, Gate::Correctness, name, reason);
        assert_eq!(report.failures().count(), 1, "{report}");
    }
}
