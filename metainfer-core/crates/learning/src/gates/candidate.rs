//! Candidate lifecycle: start, wait for readiness, and shut down with all descendants.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use metainfer_engine::{Engine, EngineOptions};
use metainfer_server::{Server, ServerOptions};
use metainfer_util::StopFlag;
use metainfer_util::stop::POLL;
use serde_json::json;
use tokio::sync::oneshot;

use super::candidate_sandbox::{CandidateSandbox, SERVE_SCRIPT};
use super::report::CheckFailure;
use super::{Candidate, GateOptions};
use crate::process::Process;
use crate::reference::client::{Client, ClientError};

const NOT_STARTED: &str = "the candidate did not start";
/// The kernel releases a killed server's port only after freeing its memory.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_PROBE_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_PROBE_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A candidate that is serving requests. Dropping it stops whatever the harness started, and frees its memory.
pub(crate) struct RunningCandidate {
    pub(crate) client: Client,
    resources: Resources,
}

enum Resources {
    Engine {
        _server_thread: ServerThread,
    },
    /// Field order matters: the process is killed before its directory is removed.
    Process(Process, CandidateSandbox),
    External,
}

struct ServerThread(Option<(oneshot::Sender<()>, JoinHandle<()>)>);

impl Drop for ServerThread {
    fn drop(&mut self) {
        if let Some((shutdown, thread)) = self.0.take() {
            drop(shutdown);
            let _ = thread.join();
        }
    }
}

fn start_failure(reason: impl ToString) -> CheckFailure {
    CheckFailure::new(NOT_STARTED, reason)
}

impl RunningCandidate {
    /// Starts `candidate` on the model directory `model`, using `options.engine` unchanged.
    pub(crate) fn start(
        model: &Path,
        candidate: &Candidate,
        options: &GateOptions,
        stop: &StopFlag,
    ) -> Result<Self, CheckFailure> {
        match candidate {
            Candidate::BuiltIn { recipes } => {
                let mut engine_options = options.engine.clone();
                engine_options.recipes = [recipes.as_slice(), &options.engine.recipes].concat();
                Self::start_built_in(model, engine_options, options, stop)
            }
            Candidate::Folder(directory) => Self::start_directory(directory, model, options, stop),
            Candidate::Url(url) => {
                let client = Client::new(url, options.api_key.as_ref(), options.request_timeout);
                let client =
                    client.map_err(|reason| CheckFailure::new("the candidate's address is not usable", reason))?;
                Self { client, resources: Resources::External }.wait_until_ready(options, stop)
            }
        }
    }

    pub(super) fn start_built_in(
        model: &Path,
        mut engine_options: EngineOptions,
        options: &GateOptions,
        stop: &StopFlag,
    ) -> Result<Self, CheckFailure> {
        let model = model.to_str().ok_or_else(|| start_failure("the model's path is not UTF-8"))?;
        // A verdict must depend only on the checkpoint, never on a cache file that a candidate could have written.
        engine_options.packed_cache = None;
        let engine = Engine::load(model, &engine_options).map_err(start_failure)?;
        let mut server_options = ServerOptions::default();
        server_options.port = 0;
        server_options.shutdown_grace = Duration::ZERO;
        let server = Server::bind(&server_options).map_err(start_failure)?;
        let url = format!("http://{}", server.local_addr());
        let (shutdown, shutdown_signal) = oneshot::channel::<()>();
        // The runtime gets its own thread, because the caller may already be inside a runtime.
        let serve = move || {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let result =
                runtime.map(|runtime| runtime.block_on(server.run(engine, async { drop(shutdown_signal.await) })));
            if let Err(error) = result.and_then(|result| result.map_err(io::Error::other)) {
                tracing::warn!("the built-in candidate could not serve: {error}");
            }
        };
        let thread =
            std::thread::Builder::new().name("metainfer-candidate".into()).spawn(serve).map_err(start_failure)?;
        let resources = Resources::Engine { _server_thread: ServerThread(Some((shutdown, thread))) };
        Self { client: Client::new(&url, None, options.request_timeout).map_err(start_failure)?, resources }
            .wait_until_ready(options, stop)
    }

    fn start_directory(
        directory: &Path,
        model: &Path,
        options: &GateOptions,
        stop: &StopFlag,
    ) -> Result<Self, CheckFailure> {
        let sandbox = CandidateSandbox::new(directory, &options.hidden).map_err(start_failure)?;
        // An ephemeral port ensures that no stale server is listening on it.
        let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let port = address.map_err(start_failure)?.port();
        let (command, confinement) =
            sandbox.build_command(&std::path::absolute(model).map_err(start_failure)?, port, options);
        let process = options.sandbox.spawn(command, &confinement).map_err(start_failure)?;
        let client = Client::new(&format!("http://127.0.0.1:{port}"), None, options.request_timeout);
        Self { client: client.map_err(start_failure)?, resources: Resources::Process(process, sandbox) }
            .wait_until_ready(options, stop)
    }

    fn wait_until_ready(mut self, options: &GateOptions, stop: &StopFlag) -> Result<Self, CheckFailure> {
        let start = Instant::now();
        loop {
            let with_model_info =
                self.probe_listener(start.elapsed(), stop).and_then(|()| self.client.fetch_model_info(stop));
            let is_listening = with_model_info.is_ok();
            // Some servers list their model while they still load it.
            let first_completion =
                with_model_info.and_then(|client| client.complete(1, json!({"prompt": "The"})).map(|_| client));
            if let Resources::Process(process, _) = &mut self.resources
                && process.poll_exit_status().is_some()
            {
                let reason = format!("must stay in the foreground, and ended with {}", process.kill_and_describe());
                return Err(start_failure(format!("{SERVE_SCRIPT} {reason}")));
            }
            let error = match first_completion {
                Ok(client) => return Ok(Self { client, ..self }),
                Err(error) => error,
            };
            let is_loading = match error {
                ClientError::Status { status: 503, .. } => true,
                ClientError::NoResponse(_) => !is_listening && matches!(self.resources, Resources::Process(..)),
                _ => false,
            };
            if !is_loading {
                return Err(self.kill_and_report(error.summarize(), &error).with_context("when first asked"));
            }
            if start.elapsed() > options.start_timeout {
                let summary = format!("the candidate was not ready within {:?}", options.start_timeout);
                return Err(self.kill_and_report(summary, &error));
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
    }

    /// Uses a short timeout: a connection opened during server startup may hang, and must not consume `start_timeout`.
    fn probe_listener(&self, elapsed: Duration, stop: &StopFlag) -> Result<(), ClientError> {
        let Resources::Process(..) = self.resources else { return Ok(()) };
        let client = Client::new(&self.client.to_string(), None, elapsed.clamp(MIN_PROBE_TIMEOUT, MAX_PROBE_TIMEOUT));
        client.map_err(ClientError::NoResponse)?.fetch_model_info(stop).map(drop)
    }

    fn kill_and_report(mut self, summary: String, error: &ClientError) -> CheckFailure {
        match &mut self.resources {
            Resources::Process(process, _) => {
                CheckFailure::new(summary, format!("{error}; the process was killed: {}", process.kill_and_describe()))
            }
            _ => CheckFailure::new(summary, error),
        }
    }

    /// Stops the candidate. If the harness spawned it, also checks that this process was the one serving requests.
    pub(super) fn shut_down(self, stop: &StopFlag) -> Option<Result<(), CheckFailure>> {
        let Resources::Process(mut process, _sandbox) = self.resources else { return None };
        if process.poll_exit_status().is_some() {
            let summary = format!("{SERVE_SCRIPT} exited during verification");
            return Some(Err(CheckFailure::new(summary, process.kill_and_describe())));
        }
        drop(process);
        let start = Instant::now();
        while !matches!(self.client.fetch_model_info(stop), Err(ClientError::NoResponse(_) | ClientError::Stopped)) {
            if start.elapsed() > SHUTDOWN_TIMEOUT {
                let url = &self.client;
                let reason =
                    format!("{url} still responds, although {SERVE_SCRIPT} and all that it started have ended");
                return Some(Err(CheckFailure::new(
                    "a server that the harness does not control has responded",
                    reason,
                )));
            }
            std::thread::sleep(POLL);
        }
        Some(Ok(()))
    }
}

/// Adds a hint for the two OS errors whose text is misleading here.
pub(super) fn format_spawn_error(script: &Path, cause: &io::Error) -> String {
    let hint = match cause.kind() {
        io::ErrorKind::PermissionDenied => "; make it executable with `chmod +x`",
        io::ErrorKind::NotFound if script.exists() => "; its #! line names no program, perhaps because it ends in CRLF",
        _ => "",
    };
    format!("cannot run {}: {cause}{hint}", script.display())
}
