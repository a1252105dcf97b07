//! Runs a model's command on a free port, and restarts it when it exits.

use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::{Duration, Instant};

use metainfer_util::backoff::compute_delay;
use tokio::process::Command;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

use super::Spec;
use super::environment::{is_hidden_variable, remove_cublas_links};
use super::group::ProcessGroup;
use super::resolver::Resolver;
use super::target::Target;
use crate::ApiKey;
use crate::config::PATH_PLACEHOLDER;
use crate::remote::address::Address;

const PORT: &str = "{port}";
/// vLLM's default is 4. A request may have 64, and the policy adds up to 32.
const VLLM_STOP_LIMIT: (&str, &str) = ("VLLM_MAX_STOP_STRINGS", "96");
const INITIAL_RESTART_DELAY: Duration = Duration::from_millis(250);
/// A child that has served for this long starts again after the initial delay.
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);

/// The reason that an upstream did not start.
#[derive(Debug, thiserror::Error)]
pub(crate) enum LaunchError {
    #[error("cannot find a free port: {0}")]
    NoFreePort(io::Error),
    #[error("{0}")]
    Client(String),
    #[error("cannot run `{program}`: {cause}")]
    Spawn { program: String, cause: io::Error },
    #[error("`{program}` {failure}{}{log_tail}", if log_tail.is_empty() { ", and wrote nothing" } else { ". Its output ends:\n" })]
    Child { program: String, failure: ChildFailure, log_tail: String },
    #[error("its supervisor ended")]
    SupervisorEnded,
}

/// The message is a predicate, to follow the program's name.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ChildFailure {
    #[error("ended ({})", format_status(.0))]
    Exited(io::Result<ExitStatus>),
    #[error("ended ({}) before it was ready", format_status(.0))]
    ExitedDuringStart(io::Result<ExitStatus>),
    #[error("was not ready within {timeout:?} ({last_problem})")]
    StartTimeout { timeout: Duration, last_problem: String },
}

pub(super) struct Launcher {
    program: String,
    spec: Arc<Spec>,
}

impl Launcher {
    /// `spec.argv` must not be empty.
    pub fn new(spec: Arc<Spec>) -> Self {
        let program = spec.argv[0].clone();
        if !spec.argv.iter().any(|argument| argument.contains(PORT)) {
            tracing::warn!("the command `{program}` has no {PORT}, so it must listen on the port in $PORT");
        }
        Self { program, spec }
    }

    /// Sends the first launch's result to `started`. Restarts the child until `stop` fires, then waits for its exit.
    pub async fn supervise(
        self,
        started: oneshot::Sender<Result<(), LaunchError>>,
        resolver: Arc<Resolver>,
        mut stop: watch::Receiver<()>,
    ) {
        let mut group = None;
        let lifecycle = async {
            let first = self.launch(&mut group).await.map(|target| resolver.set(Ok(target)));
            let is_running = first.is_ok();
            if started.send(first).is_ok() && is_running {
                self.run_restart_loop(&mut group, &resolver).await;
            }
        };
        tokio::select! {
            () = lifecycle => {}
            _ = stop.changed() => {}
        }
        resolver.set(Err(format!("`{}` was stopped", self.program)));
        if let Some(group) = &mut group {
            group.terminate().await;
        }
    }

    /// The running group is in `slot` at every await point, so that the caller can terminate it.
    async fn run_restart_loop(&self, slot: &mut Option<ProcessGroup>, resolver: &Resolver) {
        let mut retry_count = 0;
        let compute_restart_delay = |retry_count| compute_delay(INITIAL_RESTART_DELAY, MAX_RESTART_DELAY, retry_count);
        loop {
            if let (Some(group), Ok(_)) = (slot.as_mut(), resolver.get_cached()) {
                let since = Instant::now();
                let failure = ChildFailure::Exited(group.wait().await);
                resolver.set(Err(format!("`{}` {failure}, and is being started again", self.program)));
                let error = self.terminate_after(failure, group).await;
                tracing::warn!("{error}");
                if since.elapsed() > MAX_RESTART_DELAY {
                    retry_count = 0;
                }
            }
            sleep(compute_restart_delay(retry_count)).await;
            retry_count += 1;
            match self.launch(slot).await {
                Ok(target) => resolver.set(Ok(target)),
                Err(problem) => tracing::warn!("trying again in {:?}: {problem}", compute_restart_delay(retry_count)),
            }
        }
    }

    /// Starts the child in `slot`, and waits until it is ready. If that fails, nothing of it is left running.
    async fn launch(&self, slot: &mut Option<ProcessGroup>) -> Result<Arc<Target>, LaunchError> {
        let (group, target) = self.spawn()?;
        let group = slot.insert(group);
        match self.wait_until_ready(group, &target).await {
            Ok(()) => Ok(target),
            Err(failure) => Err(self.terminate_after(failure, group).await),
        }
    }

    fn spawn(&self) -> Result<(ProcessGroup, Arc<Target>), LaunchError> {
        let free = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| listener.local_addr());
        let port = free.map_err(LaunchError::NoFreePort)?.port();
        let target = Target::new(Address::loopback(port), None, self.spec.clone()).map_err(LaunchError::Client)?;
        let (path, directory) = (self.spec.path.as_deref().unwrap_or_default(), &self.spec.model.folder);
        // The port first, so that a path with `{port}` in it stays as it is.
        let substitute = |argument: &String| argument.replace(PORT, &port.to_string()).replace(PATH_PLACEHOLDER, path);
        let program = PathBuf::from(substitute(&self.program));
        let mut command =
            Command::new(if program.components().count() > 1 { directory.join(program) } else { program });
        command.args(self.spec.argv[1..].iter().map(substitute)).current_dir(directory).env("PORT", port.to_string());
        command.envs(self.spec.variables.iter().cloned());
        command.envs(Some(VLLM_STOP_LIMIT).filter(|(name, _)| std::env::var_os(name).is_none()));
        for (name, _) in std::env::vars_os() {
            if is_hidden_variable(&self.spec, &name.to_string_lossy()) {
                command.env_remove(name);
            }
        }
        if let Some(library_path) = std::env::var_os("LD_LIBRARY_PATH").and_then(|path| remove_cublas_links(&path)) {
            command.env("LD_LIBRARY_PATH", library_path);
        }
        let group = ProcessGroup::spawn(&mut command, self.list_secrets())
            .map_err(|cause| LaunchError::Spawn { program: self.program.clone(), cause })?;
        Ok((group, Arc::new(target)))
    }

    /// Its key, and the value of any flag such as `--api-key` or `--hf-token`. Servers print their arguments.
    fn list_secrets(&self) -> Vec<String> {
        let argv: Vec<_> = self.spec.argv.iter().flat_map(|argument| argument.split([' ', '='])).collect();
        let is_secret = |flag: &str| flag.starts_with('-') && (flag.ends_with("key") || flag.ends_with("token"));
        let values = argv.windows(2).filter(|pair| is_secret(pair[0]) && !pair[1].starts_with('-')).map(|pair| pair[1]);
        let secrets = values.chain(self.spec.model.key.as_ref().map(ApiKey::secret));
        secrets.filter(|secret| !secret.is_empty()).map(str::to_owned).collect()
    }

    async fn wait_until_ready(&self, group: &mut ProcessGroup, target: &Target) -> Result<(), ChildFailure> {
        let (start, limit) = (Instant::now(), self.spec.model.start_timeout);
        let probing = async {
            // A child that lists other models has started. Health and requests report the mismatch.
            while target.probe().await.is_err() && !target.has_listing() {
                sleep((start.elapsed() / 20).clamp(Duration::from_millis(10), Duration::from_millis(500))).await;
            }
        };
        tokio::select! {
            status = group.wait() => Err(ChildFailure::ExitedDuringStart(status)),
            ready = timeout(limit, probing) => ready.map_err(|_| {
                ChildFailure::StartTimeout { timeout: limit, last_problem: target.health().problem.unwrap_or_default() }
            }),
        }
    }

    /// The error omits the arguments, which may contain a key.
    async fn terminate_after(&self, failure: ChildFailure, group: &mut ProcessGroup) -> LaunchError {
        LaunchError::Child { program: self.program.clone(), failure, log_tail: group.terminate().await }
    }
}

fn format_status(status: &io::Result<ExitStatus>) -> String {
    status.as_ref().map_or_else(io::Error::to_string, ExitStatus::to_string)
}
