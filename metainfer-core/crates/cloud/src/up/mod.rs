//! Provisions a bare rented machine and starts a server, in one idempotent call.
//!
//! ```no_run
//! # mod metainfer_core { pub use {metainfer_util::StopFlag, metainfer_cloud as cloud}; }
//! use metainfer_core::StopFlag;
//! use metainfer_core::cloud::up::{Source, UpOptions, up};
//!
//! let source = Source::Config("metainfer.toml".into());
//! let receipt = up(&source, &UpOptions::from_env(), |progress| eprintln!("{progress}"), &StopFlag::default())?;
//! println!("{receipt}");
//! # Ok::<(), metainfer_core::cloud::up::UpError>(())
//! ```

mod directory;
mod download;
mod error;
mod log;
mod machine;
mod model_files;
mod options;
mod plan;
mod process;
mod program;
mod receipt;
mod rollback;
mod setup;
mod toolkit;
mod wait;

use std::path::Path;

use metainfer_gpu::Report;
use metainfer_util::StopFlag;

use self::directory::{ServerDirectory, State};
pub use self::error::{ErrorKind, Step, UpError};
use self::machine::Machine;
use self::model_files::{compute_model_digests, validate_models};
pub use self::options::{Progress, Source, UpOptions};
use self::process::{Invocation, Server};
pub use self::receipt::{Outcome, Receipt};
use self::rollback::Rollback;
use self::setup::Setup;
use self::wait::ReadyServer;

/// Detects the GPU, writes the files for scripts, fetches the models, starts a server that outlives this process, and
/// returns once it is ready.
///
/// A healthy server with the same program, settings and model files is left unchanged. Any other server of the
/// directory is replaced, but only after the new config and its models have been fetched and validated. If the new
/// server fails, the old one is restored. Setting `stop` leaves a started server loading, and the next call resumes
/// waiting for it.
pub fn up(
    source: &Source,
    options: &UpOptions,
    mut progress: impl FnMut(Progress),
    stop: &StopFlag,
) -> Result<Receipt, UpError> {
    let directory = ServerDirectory::create(&options.dir)?;
    let _lock = directory.acquire_lock(&mut progress, stop)?;
    UpRun { options, directory: &directory, progress: &mut progress, stop }.up(source)
}

/// Stops the server that [`up`] started in `dir` after its running requests finish, and returns its process id, or
/// `None` if there was no server. Setting `stop` aborts those requests.
pub fn down(dir: impl AsRef<Path>, stop: &StopFlag) -> Result<Option<u32>, UpError> {
    let Some(directory) = ServerDirectory::open(dir.as_ref()) else { return Ok(None) };
    let Some(state) = directory.read_own_state().map_err(Step::Stop.wrap_error())? else { return Ok(None) };
    Server::from_state(&state).stop(state.grace_period, stop)
}

struct UpRun<'a> {
    options: &'a UpOptions,
    directory: &'a ServerDirectory,
    progress: &'a mut dyn FnMut(Progress),
    stop: &'a StopFlag,
}

impl UpRun<'_> {
    fn up(&mut self, source: &Source) -> Result<Receipt, UpError> {
        self.begin_step(Step::Config)?;
        let mut setup = Setup::read(source, self.options, self.directory).map_err(Step::Config.wrap_error())?;
        let old_state = self.directory.read_own_state().map_err(Step::Config.wrap_error())?;
        let old_state = old_state.filter(|state| Server::from_state(state).find_pid().is_some());
        let old_port =
            old_state.as_ref().map(|state| self.directory.read_address().map_or(state.port, |address| address.port()));
        setup.check_startup(old_port).map_err(Step::Config.wrap_error())?;
        let fingerprint = setup.compute_fingerprint(self.options).map_err(Step::Config.wrap_error())?;

        self.begin_step(Step::Detect)?;
        let machine = Machine::detect(self.options, &setup)?;

        let mut is_same = false;
        if let Some(old_state) = old_state.as_ref().filter(|old_state| old_state.fingerprint == fingerprint) {
            self.fetch_models(&mut setup, true)?;
            let digests = compute_model_digests(&setup);
            is_same = digests.iter().zip(&old_state.model_digests).all(|(new, old)| new.is_none() || new == old);
        }
        let is_kept = is_same && !self.is_unhealthy(&setup.key);
        let (ready, outcome) = match old_state {
            Some(mut state) if is_kept => {
                if !Report::is_written_to(&self.directory.path) {
                    self.begin_step(Step::Write)?;
                    self.write_report(&mut setup, &machine, old_port)?;
                }
                self.directory.save_key(&setup.key).map_err(Step::Write.wrap_error())?;
                if state.update_policy(&setup) {
                    self.directory.save_state(&state).map_err(Step::Write.wrap_error())?;
                }
                let server = Server::from_state(&state);
                (self.verify_or_stop_server(&setup, &machine, state, server)?, Outcome::Unchanged)
            }
            Some(old_state) => {
                let rollback =
                    old_port.filter(|_| !is_same).and_then(|port| Rollback::capture(self.directory, &old_state, port));
                self.prepare_models(&mut setup, &machine, old_port)?;
                self.begin_step(Step::Stop)?;
                let grace_period = if is_same { process::NO_GRACE_PERIOD } else { old_state.grace_period };
                Server::from_state(&old_state).stop(grace_period, self.stop)?;
                let ready = self.launch_server(&setup, &machine, fingerprint).map_err(|error| match rollback {
                    Some(rollback) if error.kind != ErrorKind::Stopped => self.roll_back(&rollback, &old_state, error),
                    _ => error,
                })?;
                (ready, Outcome::Replaced)
            }
            None => {
                self.prepare_models(&mut setup, &machine, None)?;
                (self.launch_server(&setup, &machine, fingerprint)?, Outcome::Started)
            }
        };
        if setup.config.server.port == 0 && outcome != Outcome::Unchanged {
            self.write_report(&mut setup, &machine, Some(ready.address.port()))?;
        }
        Ok(Receipt::new(outcome, ready, &setup, &machine, self.directory))
    }

    fn launch_server(&mut self, setup: &Setup, machine: &Machine, fingerprint: String) -> Result<ReadyServer, UpError> {
        self.begin_step(Step::Start)?;
        let state = State::new(self.directory, fingerprint, setup, machine.query_free_mib());
        let server = self.spawn_server(setup, machine, &state).map_err(Step::Start.wrap_error())?;
        self.verify_or_stop_server(setup, machine, state, server)
    }

    fn verify_or_stop_server(
        &mut self,
        setup: &Setup,
        machine: &Machine,
        mut state: State,
        mut server: Server,
    ) -> Result<ReadyServer, UpError> {
        self.verify_server(setup, machine, &mut state, &mut server).map_err(|mut error| {
            error.log_tail = self.directory.read_log_tail(&setup.key);
            // Left running, it would occupy the GPU, and a gateway might treat it as healthy. A previously accepted
            // server may still be streaming responses, since a model switch waits for them.
            if error.kind != ErrorKind::Stopped
                && !state.is_accepted
                && let Err(error) = server.stop(process::NO_GRACE_PERIOD, self.stop)
            {
                tracing::warn!("{error}");
            }
            error
        })
    }

    fn prepare_models(&mut self, setup: &mut Setup, machine: &Machine, old_port: Option<u16>) -> Result<(), UpError> {
        // Before the download, to reject an unservable model early. A running server's files must stay accurate.
        if old_port.is_none() {
            self.begin_step(Step::Write)?;
            self.write_report(setup, machine, None)?;
        } else {
            self.compute_plan(setup, machine)?;
        }
        self.fetch_models(setup, false)?;
        validate_models(setup, machine.find_vllm_directory().is_some()).map_err(Step::Config.wrap_error())?;
        if old_port.is_some() || setup.models.iter().any(|model| model.fetched.is_some()) {
            self.begin_step(Step::Write)?;
            self.write_report(setup, machine, old_port)?;
        }
        Ok(())
    }

    fn spawn_server(&self, setup: &Setup, machine: &Machine, state: &State) -> Result<Server, String> {
        self.directory.save_key(&setup.key)?;
        let mut arguments = self.options.command.clone();
        arguments.extend(["serve".into(), Server::from_state(state).get_marker_argument()]);
        arguments.extend(setup.build_arguments(self.options, self.directory)?);
        let invocation =
            Invocation { arguments, variables: machine.build_environment(self.directory)?, working_directory: None };
        Server::start(&invocation, self.directory, state)
    }

    fn verify_server(
        &mut self,
        setup: &Setup,
        machine: &Machine,
        state: &mut State,
        server: &mut Server,
    ) -> Result<ReadyServer, UpError> {
        self.begin_step(Step::Wait)?;
        // Once accepted, its operator may have switched it to any model, including one on the CPU.
        let needs_gpu = !state.is_accepted && !self.options.allow_cpu && machine.has_gpu();
        let ready = self.wait_until_ready(&setup.key, server, needs_gpu.then_some(machine))?;
        if needs_gpu {
            self.begin_step(Step::Check)?;
            machine.check_gpu_usage(&ready, &state.free_mib)?;
        }
        if !state.is_accepted {
            state.is_accepted = true;
            self.directory.save_state(state).map_err(Step::Check.wrap_error())?;
        }
        Ok(ready)
    }

    fn begin_step(&mut self, step: Step) -> Result<(), UpError> {
        if self.stop.is_stopped() {
            return Err(step.create_stopped_error());
        }
        (self.progress)(Progress::Step { step });
        Ok(())
    }
}
