//! Restores the previous server when its replacement fails.

use metainfer_gpu::Report;
use metainfer_util::atomic;

use super::directory::{
    CONFIG_SNAPSHOT_FILE, GENERATED_CONFIG_FILE, KEY_FILE, ServerDirectory, State, describe_io_error,
};
use super::process::{self, Invocation, Server};
use super::{ErrorKind, Step, UpError, UpRun, wait};

/// Everything that a running server was started from. Its environment may hold secrets, so this stays in memory.
pub(super) struct Rollback {
    invocation: Invocation,
    files: Vec<(&'static str, String)>,
}

impl Rollback {
    /// `None` for a server that has never been ready, or whose process cannot be inspected.
    pub fn capture(directory: &ServerDirectory, state: &State, port: u16) -> Option<Self> {
        let mut invocation = Server::from_state(state).read_invocation().filter(|_| state.is_accepted)?;
        // Clients know the port that was bound.
        for argument in invocation.arguments.iter_mut().filter(|argument| *argument == "--port=0") {
            *argument = format!("--port={port}").into();
        }
        let names = [KEY_FILE, GENERATED_CONFIG_FILE, CONFIG_SNAPSHOT_FILE].into_iter().chain(Report::FILE_NAMES);
        let files = names.filter_map(|name| Some((name, directory.read(name).ok()??))).collect();
        Some(Self { invocation, files })
    }
}

impl UpRun<'_> {
    /// Adds the outcome of the rollback to `error`, which is that of the new server.
    pub(super) fn roll_back(&mut self, rollback: &Rollback, state: &State, mut error: UpError) -> UpError {
        error.why += &match self.restart_server(rollback, state) {
            Ok(url) => format!("\nThe previous server was restored on {url}"),
            Err(cause) => format!("\nThe previous server could not be restored: {}", cause.why),
        };
        error
    }

    fn restart_server(&mut self, rollback: &Rollback, state: &State) -> Result<String, UpError> {
        self.begin_step(Step::Start)?;
        let start_server = || -> Result<_, String> {
            for (name, text) in &rollback.files {
                let path = self.directory.path.join(name);
                let is_for_scripts = Report::FILE_NAMES.contains(name);
                let options = if is_for_scripts { atomic::Options::default() } else { atomic::Options::private() };
                atomic::replace(&path, text, options).map_err(describe_io_error("write", &path))?;
            }
            let key = self.directory.read_key()?.ok_or("its key file is missing")?;
            Ok((Server::start(&rollback.invocation, self.directory, state)?, key))
        };
        let (mut server, key) = start_server().map_err(Step::Start.wrap_error())?;
        self.begin_step(Step::Wait)?;
        match self.wait_until_ready(&key, &mut server, None) {
            Ok(ready) => Ok(wait::format_url(ready.address)),
            Err(error) if error.kind == ErrorKind::Stopped => Err(error),
            Err(error) => server.stop(process::NO_GRACE_PERIOD, self.stop).and(Err(error)),
        }
    }
}
