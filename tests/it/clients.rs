//! Official clients against the real program and a real model.

use std::process::{Command, Stdio};

use crate::support::*;

#[test]
fn openai_python_client_works_with_real_model() {
    let python = std::env::var_os("METAINFER_TEST_PYTHON").unwrap_or_else(|| "python3".into());
    if !Command::new(&python).args(["-c", "import openai"]).output().is_ok_and(|output| output.status.success()) {
        return skip(format_args!("{} lacks the `openai` package; set METAINFER_TEST_PYTHON", python.display()));
    }
    let mut serve = metainfer("serve", "HuggingFaceTB/SmolLM2-135M-Instruct");
    serve.args(["--max-seq", "512", "--threads", "1"]).env("METAINFER_API_KEY", "test-key").stderr(Stdio::inherit());
    let (_server, client) = Process::serve(&mut serve);

    let mut script = Command::new(&python);
    script.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/openai_client.py"));
    script.env("OPENAI_BASE_URL", format!("http://{}/v1", client.0));
    run_for_stdout(script.envs([("OPENAI_API_KEY", "test-key"), ("no_proxy", "127.0.0.1")]));
}
