//! Independent implementations pass the gates: the example server and llama.cpp.

use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use super::directories::{EXAMPLE, find_python, list_sandboxes};
use super::*;

#[test]
fn example_passes_at_f32_in_each_sandbox() {
    let Some(python) = find_python() else { return };
    for sandbox in list_sandboxes() {
        let report = run_gates(&Candidate::Folder(EXAMPLE.into()), |options| {
            use_f32(options);
            (options.sandbox, options.python) = (sandbox, Some(python.into()));
        });
        assert!(report.passed, "{sandbox}: {report}");
        assert_passes(&report, "chat");
    }
}

/// The tiny model with a zero logit for each non-ASCII byte. llama.cpp's server fails on invalid UTF-8, and the audit of
/// timed outputs cannot detect errors in it.
pub(crate) fn create_ascii_model() -> TempDir {
    let model = copy_model(TINY_MODEL);
    edit_tensor(model.path(), "lm_head.weight", |bytes, shape| {
        let rows = bytes.chunks_mut(2 * shape[1]).enumerate();
        // A byte-level vocabulary has `!` to `~` first, and the controls and the space after the other printable bytes.
        rows.filter(|(token, _)| matches!(token, 94..188 | 222..256)).for_each(|(_, row)| row.fill(0));
    });
    model
}

/// The path of `llama-server`, and a copy of the tiny model that also contains `model.gguf`.
pub(crate) fn create_tiny_gguf() -> Option<(PathBuf, TempDir)> {
    let (bin_directory, python) = installed("METAINFER_TEST_LLAMA").zip(find_python())?;
    let model = create_ascii_model();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/gates/to_gguf.py");
    run_for_stdout(Command::new(python).arg(script).arg(model.path()).arg(model.path().join("model.gguf")));
    Some((bin_directory.join("llama-server"), model))
}

pub(crate) fn start_llama_server(program: &Path, model: &TempDir, port: u16) -> Process {
    let mut serve = Command::new(program);
    serve.args(["--threads", "1", "--ctx-size", "1024", "--port", &port.to_string(), "--model"]);
    Process(serve.arg(model.path().join("model.gguf")).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
}

#[test]
fn llama_cpp_passes_on_the_same_weights() {
    let Some((server, model)) = create_tiny_gguf() else { return };
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let _server = start_llama_server(&server, &model, address.port());
    wait_until("it listens", || TcpStream::connect(address).is_ok());

    let reference = Reference::own(model.path(), &EngineOptions::default()).unwrap();
    let report = run_gates_on(&reference, model.path(), &Candidate::Url(format!("http://{address}")), |_| {});
    assert!(report.passed, "{report}");
}
