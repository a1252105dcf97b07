//! A Python child process that runs `worker.py`, with a JSON-lines request and response protocol.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{ChildStdin, Command};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use metainfer_util::StopFlag;
use metainfer_util::stop::POLL;
use metainfer_util::variables::{has_secret_word, matches_variable};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{ReferenceError, Result};
use crate::process::Process;
use crate::sandbox::credentials::is_session_variable;

const SOURCES: [(&str, &str); 2] =
    [("worker.py", include_str!("worker.py")), ("proxy_models.py", include_str!("proxy_models/proxy_models.py"))];
/// Importing torch from a cold network disk takes minutes.
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// What Python, torch and CUDA read besides the variables that agents get. The last names are for Windows.
const WORKER_VARIABLES: &str = "PYTHON* PYENV_* CONDA_* LD_* DYLD_* HF_* TRANSFORMERS_* TORCH* TRITON_* CUBLAS_* \
    CUDNN_* ATEN_* ONEDNN_* DNNL_* KMP_* GOMP_* MALLOC_* RAYON_* XDG_CACHE_HOME SYSTEMROOT SystemRoot Path PATHEXT \
    USERPROFILE USERNAME APPDATA LOCALAPPDATA TEMP TMP";

fn is_worker_variable(name: &str) -> bool {
    is_session_variable(name)
        || name == "TOKENIZERS_PARALLELISM"
        || matches_variable(WORKER_VARIABLES, name) && !has_secret_word(name)
}

/// A running worker. Dropping it kills the process, which frees its memory.
pub(crate) struct Transformers {
    process: Process,
    requests: ChildStdin,
    replies: Receiver<String>,
    /// The release of transformers.
    pub(super) version: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Result(Value),
    Error(String),
}

impl Transformers {
    /// Starts the worker, and waits until it has imported transformers.
    pub(crate) fn start(python: &Path, stop: &StopFlag) -> Result<Self> {
        let unusable = |reason: String| ReferenceError::Python { python: python.to_owned(), why: reason };
        if python.is_dir() {
            return Err(unusable("it is a directory with no python3 or python in it".into()));
        }
        // Deleted once the worker has read them, so that even a killed process leaves no files.
        let sources = tempfile::tempdir().map_err(ReferenceError::io("make", "a temporary directory"))?;
        for (name, text) in SOURCES {
            let path = sources.path().join(name);
            std::fs::write(&path, text).map_err(ReferenceError::io("write", &path))?;
        }
        let mut command = Command::new(python);
        command.arg(sources.path().join("worker.py"));
        command.env_clear().envs(std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_worker_variable)));
        command.envs([("HF_HUB_OFFLINE", "1"), ("HF_HUB_DISABLE_PROGRESS_BARS", "1"), ("PYTHONUTF8", "1")]);
        let (process, requests, output) = Process::spawn_piped(command).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => unusable("it was not found".into()),
            _ => unusable(cause.to_string()),
        })?;

        let (sender, replies) = mpsc::channel();
        let forward =
            move || BufReader::new(output).lines().map_while(Result::ok).try_for_each(|line| sender.send(line));
        let reader = std::thread::Builder::new().name("metainfer-transformers".into()).spawn(forward);
        reader.map_err(|cause| unusable(format!("cannot start a thread: {cause}")))?;

        let mut worker = Self { process, requests, replies, version: String::new() };
        match worker.receive(Some(Instant::now() + START_TIMEOUT), stop) {
            Ok(Ok(version)) => worker.version = version.as_str().unwrap_or_default().into(),
            Ok(Err(reason)) | Err(ReferenceError::Transformers(reason)) => return Err(unusable(reason)),
            Err(other) => return Err(other),
        }
        Ok(worker)
    }

    /// Runs `operation` with keyword `arguments`. The inner error is a Python exception, which the child survives.
    /// After the outer error the child has exited.
    pub(crate) fn call(&mut self, operation: &str, arguments: Value, stop: &StopFlag) -> Result<Result<Value, String>> {
        let line = format!("{}\n", json!({"operation": operation, "arguments": arguments}));
        if self.requests.write_all(line.as_bytes()).is_err() {
            return Err(self.exit_error());
        }
        self.receive(None, stop)
    }

    /// [`call`](Self::call), for an operation that has to succeed.
    pub(crate) fn call_and_parse<T: DeserializeOwned>(
        &mut self,
        operation: &str,
        arguments: Value,
        stop: &StopFlag,
    ) -> Result<T> {
        let result = self.call(operation, arguments, stop)?.map_err(ReferenceError::Transformers)?;
        serde_json::from_value(result)
            .map_err(|reason| ReferenceError::Transformers(format!("`{operation}` gave an unusable result: {reason}")))
    }

    fn receive(&mut self, deadline: Option<Instant>, stop: &StopFlag) -> Result<Result<Value, String>> {
        loop {
            if stop.is_stopped() {
                // Its response would otherwise be read as that of the next call.
                self.process.kill_and_describe();
                return Err(ReferenceError::Stopped);
            }
            if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                return Err(ReferenceError::Transformers(format!("it did not start within {START_TIMEOUT:?}")));
            }
            match self.replies.recv_timeout(POLL) {
                Ok(line) => match serde_json::from_str(&line) {
                    Ok(Reply::Result(value)) => return Ok(Ok(value)),
                    Ok(Reply::Error(exception)) => return Ok(Err(exception)),
                    // A wrapper script or a site hook may print before the worker redirects stdout.
                    Err(_) if self.version.is_empty() => {}
                    Err(reason) => {
                        self.process.kill_and_describe();
                        return Err(ReferenceError::Transformers(format!("its reply cannot be read: {reason}")));
                    }
                },
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(self.exit_error()),
            }
        }
    }

    fn exit_error(&mut self) -> ReferenceError {
        ReferenceError::Transformers(format!("Python ended with {}", self.process.kill_and_describe()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn worker_inherits_runtime_variables_but_no_secrets() {
        for name in ["PATH", "HOME", "PYTHONPATH", "HF_HOME", "CUDA_VISIBLE_DEVICES", "TORCH_HOME", "LD_PRELOAD"] {
            assert!(is_worker_variable(name), "{name}");
        }
        for name in ["HF_TOKEN", "COS_SECRET_KEY", "METAINFER_API_KEY", "OPENAI_API_KEY", "DATABASE_URL"] {
            assert!(!is_worker_variable(name), "{name}");
        }
    }
}
