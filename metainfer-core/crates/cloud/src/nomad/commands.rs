//! [`Nomad`]: its commands, and the coordination of several processes that share one state directory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use metainfer_download::HubOptions;
use metainfer_util::StopFlag;
use metainfer_util::file_lock::FileLock;
use metainfer_util::sync::lock_ignoring_poison;

use super::config::ProviderKind;
use super::driver::{self, Driver, Mode};
use super::executor::ServerConnection;
use super::state::{CallKind, DesiredState, ManualHost};
use super::store::{Lock, OperatorCommand, Store};
use super::{Action, Config, Event, NomadError, Place, Progress, Report, State, Status, models};
use crate::provider::{AutoDl, CompShare, ErrorKind, Provider};
use crate::ssh::PASSWORD_VARIABLE;
use crate::{Password, provider};

/// How often the command file, the locks and the stop flag are polled.
pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Keeps one GPU serving. Its calls block, and any number of nomads may share a state: only one acts at a time.
///
/// The tunnel belongs to the nomad that opened it, and closes when that is dropped.
pub struct Nomad {
    pub(super) config: Config,
    pub(super) store: Store,
    pub(super) variables: BTreeMap<String, Password>,
    pub(super) hub: HubOptions,
    /// A missing API key is an error only for the nomad that acts, not for one that submits a command to it.
    provider: Result<Arc<dyn Provider>, provider::Error>,
    connection: Mutex<Option<ServerConnection>>,
}

impl Nomad {
    /// Reads no environment variables, so the nomad has no provider and no variables yet.
    pub fn new(config: Config) -> Self {
        let reason = match config.provider_kind {
            None => "the config has no `provider`, so give an SSH line: metainfer nomad go \"ssh -p PORT user@host\"",
            Some(_) => "the provider must come from the program that runs the nomad, through `with_provider`",
        };
        Self {
            store: Store(config.state_dir.clone()),
            config,
            variables: BTreeMap::new(),
            hub: HubOptions::default(),
            provider: Err(provider::Error::new(ErrorKind::Invalid, reason)),
            connection: Mutex::default(),
        }
    }

    /// Reads the provider's keys, the variables of `pass_env`, `METAINFER_SSH_PASSWORD`, and what `fetch` reads.
    pub fn from_env(config: Config) -> Self {
        let mut nomad = Self { hub: HubOptions::from_env(), ..Self::new(config) };
        nomad.provider = match nomad.config.provider_kind {
            Some(ProviderKind::CompShare) => CompShare::from_env().map(|provider| Arc::new(provider) as _),
            Some(ProviderKind::AutoDl) => AutoDl::from_env().map(|provider| Arc::new(provider) as _),
            Some(ProviderKind::Custom) | None => nomad.provider,
        };
        for name in nomad.config.pass_env.iter().map(String::as_str).chain([PASSWORD_VARIABLE]) {
            let value = std::env::var_os(name).map(|value| Password::new(value.to_string_lossy()));
            nomad.variables.extend(value.map(|value| (name.to_owned(), value)));
        }
        nomad
    }

    /// Replaces the provider that the config names. It has no effect if the config names none.
    #[must_use]
    pub fn with_provider(self, provider: Arc<dyn Provider>) -> Self {
        if self.config.provider_kind.is_some() { Self { provider: Ok(provider), ..self } } else { self }
    }

    /// Sets the hub and object-store options used to verify the models' copies before an instance is deleted.
    #[must_use]
    pub fn with_hub(self, hub: HubOptions) -> Self {
        Self { hub, ..self }
    }

    /// Sets a variable of `pass_env`, or `METAINFER_SSH_PASSWORD`.
    #[must_use]
    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.variables.insert(name.to_owned(), Password::new(value));
        self
    }

    /// Keeps a GPU serving, or off after [`off`](Self::off), until `stop` is set.
    ///
    /// Before it returns, it stops each instance that this call started or created and that is not serving.
    pub fn run(&self, stop: &StopFlag, mut progress: impl FnMut(Progress)) -> Result<(), NomadError> {
        self.validate(true)?;
        let _claim = self.acquire_lock_with_retries(Lock::Claim)?;
        self.run_driver(Mode::Run, stop, &mut progress).map(drop)
    }

    /// As [`run`](Self::run), but every instance is left as it is. The caller must check [`Self::needs_keeper`].
    #[doc(hidden)]
    pub fn run_before_keep(&self, stop: &StopFlag, mut progress: impl FnMut(Progress)) -> Result<(), NomadError> {
        self.validate(true)?;
        let _claim = self.acquire_lock_with_retries(Lock::Claim)?;
        self.run_driver(Mode::RunBeforeKeep, stop, &mut progress).map(drop)
    }

    /// Brings a GPU up once, and returns when it is [`Status::Serving`] or [`Status::Stuck`].
    ///
    /// `place` is a machine to adopt. An adopted instance is stopped when another replaces it, and never deleted. If a
    /// [`run`](Self::run) is active, that does the work and owns the tunnel. Otherwise nothing would enforce the
    /// deadline after this call, so on a failure or when `stop` is set it stops the instances that it started or
    /// created. One that was already running is left running, and the report's `problem` says that it is billed.
    pub fn go(
        &self,
        place: Option<Place>,
        stop: &StopFlag,
        progress: impl FnMut(Progress),
    ) -> Result<Report, NomadError> {
        self.start_machine(place, Mode::Go, stop, progress)
    }

    /// As [`go`](Self::go), but an instance that fails is left running. The caller must check [`Self::needs_keeper`].
    #[doc(hidden)]
    pub fn go_before_keep(
        &self,
        target: Option<Place>,
        stop: &StopFlag,
        progress: impl FnMut(Progress),
    ) -> Result<Report, NomadError> {
        self.start_machine(target, Mode::GoBeforeKeep, stop, progress)
    }

    fn start_machine(
        &self,
        target: Option<Place>,
        mode: Mode,
        stop: &StopFlag,
        mut progress: impl FnMut(Progress),
    ) -> Result<Report, NomadError> {
        let command = OperatorCommand { id: fastrand::u64(..), is_on: true, target: self.validate_target(target)? };
        self.submit_command(command, mode, stop, &mut progress).map(|state| self.create_report(&state))
    }

    /// Whether a machine is billed without serving, no other nomad is active, and a keeper could run. The keeper then
    /// stops the machine at its deadline, or retries the stop. `was_interrupted`: the stop flag ended the last call.
    #[doc(hidden)]
    pub fn needs_keeper(&self, was_interrupted: bool) -> Result<bool, NomadError> {
        let state = self.load_journal()?.state;
        // A machine with no API has no deadline until its first setup has failed.
        let may_be_on = |host: &ManualHost| state.desired_state == DesiredState::On || !host.dismissed;
        let has_unfinished_machine =
            was_interrupted && self.config.rules.has_off_command && state.manual_host.as_ref().is_some_and(may_be_on);
        Ok(state.serving.is_none()
            && (state.has_billed_machine() || has_unfinished_machine)
            && !self.store.is_held(Lock::Act)
            && self.validate(true).is_ok())
    }

    /// Stops the GPU, which then stays off until [`go`](Self::go). Returns when it is [`Status::Off`] or
    /// [`Status::Stuck`]. If it knows no machine to stop, the report's `problem` says so.
    pub fn off(&self, stop: &StopFlag, mut progress: impl FnMut(Progress)) -> Result<Report, NomadError> {
        let before = self.store.read_journal()?.map(|journal| journal.state.instances()).unwrap_or_default();
        let command = OperatorCommand { id: fastrand::u64(..), is_on: false, target: None };
        let state = self.submit_command(command, Mode::Off, stop, &mut progress)?;
        // An instance that is only missing from the provider's list stays in the state.
        let was_any_deleted = before.iter().any(|instance| {
            let entry = state.instances.iter().find(|managed| managed.get_label() == instance.id);
            entry.is_none_or(|managed| managed.is_pending(CallKind::Delete))
        });
        let mut report = self.create_report(&state);
        if report.instances.is_empty() && report.line.is_none() && !was_any_deleted {
            report.problem.get_or_insert_with(|| {
                let directory = self.config.state_dir.display();
                format!("nothing was stopped: the state in {directory} names no machine that exists")
            });
        }
        Ok(report)
    }

    /// Maintains the tunnel and the server of a running machine, and never starts or creates one.
    ///
    /// Returns when the machine is off, when another nomad takes over, or when `stop` is set.
    pub fn keep(&self, stop: &StopFlag, mut progress: impl FnMut(Progress)) -> Result<(), NomadError> {
        self.validate(true)?;
        self.run_driver(Mode::Keep, stop, &mut progress).map(drop)
    }

    /// Reports the stored state, without contacting the provider or the server.
    pub fn report(&self) -> Result<Report, NomadError> {
        Ok(self.create_report(&self.load_journal()?.state))
    }

    fn create_report(&self, state: &State) -> Report {
        Report::new(state, &self.config, self.lock_connection().is_some())
    }

    /// A dry run: what it would do after [`Event::Start`] (`run`), [`Event::On`] (`go`) or [`Event::Off`].
    ///
    /// It sends only read-only requests, and writes nothing. It ends at the first step whose outcome is unknown.
    pub fn dry_run(&self, event: Event) -> Result<Vec<String>, NomadError> {
        let mut journal = self.load_journal()?;
        let mut event = match event {
            Event::On(target) => Event::On(self.validate_target(target)?),
            Event::Start => match self.store.read_new_command(journal.command_id)? {
                Some(OperatorCommand { is_on: true, target, .. }) => Event::On(target),
                Some(_) => Event::Off,
                None => Event::Start,
            },
            event => event,
        };
        self.validate(event != Event::Off)?;
        let (mut steps, mut condition, now) = (Vec::new(), "", SystemTime::now());
        (journal.state.serving, journal.state.status) = (None, Status::Busy);
        loop {
            let (state, mut actions) = journal.state.step(&self.config.rules, event, now)?;
            journal.state = state;
            let action = actions.pop().unwrap_or(Action::List);
            if driver::is_mutating_call(&action) || matches!(action, Action::SetUp(_) | Action::Dismiss(_)) {
                steps.push(format!("{}{action}", std::mem::take(&mut condition)));
            }
            event = match action {
                Action::List => driver::list_instances(self),
                Action::FindOffers { stock_image } => driver::query_offers(self, stock_image),
                Action::CheckModels => Event::Done(models::check_copies(self, &StopFlag::default())),
                Action::Start(_) => {
                    condition = "if it has no stock, ";
                    Event::Called(Err(provider::Error::new(ErrorKind::NoStock, "no stock")))
                }
                // The next listing shows no change, so the state machine proceeds to the next instance.
                Action::Stop(_) | Action::Delete(_) => Event::Start,
                Action::Wait(_) => {
                    let problem = journal.state.problem.filter(|_| journal.state.status == Status::Stuck);
                    steps.extend(problem.map(|problem| format!("{condition}wait: {problem}")));
                    return Ok(steps);
                }
                _ => return Ok(steps),
            };
            if let Event::Listed(Err(error)) | Event::Offers(Err(error)) = event {
                return Err(NomadError::Invalid(error.message));
            }
        }
    }

    fn submit_command(
        &self,
        mut command: OperatorCommand,
        mode: Mode,
        stop: &StopFlag,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<State, NomadError> {
        let mut validation_error = self.validate(command.is_on).err();
        // An `off` is written even if no nomad can act on it now, so that the next one does.
        if let Some(error) = validation_error.take_if(|_| command.is_on && !self.store.is_held(Lock::Act)) {
            return Err(error);
        }
        self.store.write_command(&command)?;
        let mut last_reported = None;
        let state = loop {
            if let Some(journal) = self.store.read_journal()?.filter(|journal| journal.command_id == Some(command.id)) {
                let state = journal.state;
                if state.status != Status::Busy {
                    break state;
                }
                let is_notable = |action: &Action| !matches!(action, Action::Wait(_) | Action::List | Action::Probe);
                let notable_action = state.pending_action.filter(is_notable);
                if let Some(action) = notable_action.filter(|action| last_reported.as_ref() != Some(action)) {
                    progress(Progress { status: state.status, message: action.to_string() });
                    last_reported = Some(action);
                }
            }
            match self.store.read_command()? {
                Some(later) if later.is_on != command.is_on => return Err(NomadError::Overruled),
                Some(later) if later.id != command.id => command = later,
                _ if stop.is_stopped() => return Err(NomadError::Stopped),
                _ => {}
            }
            if let Some(error) = validation_error.take_if(|_| !self.store.is_held(Lock::Act)) {
                return Err(error);
            }
            if validation_error.is_none()
                && let Some(_claim) = self.store.acquire(Lock::Claim, || false)?
            {
                break self.run_driver(mode, stop, progress)?;
            }
            sleep(POLL_INTERVAL);
        };
        if state.status == Status::Busy {
            return Err(NomadError::Stopped);
        }
        // A missed deadline also turns a machine off, under the same command.
        let is_superseded = command.is_on == (state.desired_state == DesiredState::Off)
            && self.store.read_command()?.is_some_and(|last| last.is_on != command.is_on);
        if is_superseded { Err(NomadError::Overruled) } else { Ok(state) }
    }

    fn run_driver(&self, mode: Mode, stop: &StopFlag, progress: &mut dyn FnMut(Progress)) -> Result<State, NomadError> {
        let _lock = match mode {
            Mode::Keep => self.acquire_lock_with_retries(Lock::Act)?,
            // This process holds `Lock::Claim`, so the holder can only be a keeper that is exiting.
            _ => self.store.acquire(Lock::Act, || !stop.is_stopped())?.ok_or(NomadError::Stopped)?,
        };
        let result = Driver::new(self, mode, stop, progress).and_then(Driver::drive);
        let is_serving = result.as_ref().is_ok_and(|state| state.status == Status::Serving);
        if !(matches!(mode, Mode::Go | Mode::GoBeforeKeep) && is_serving) {
            *self.lock_connection() = None;
        }
        result
    }

    fn acquire_lock_with_retries(&self, lock: Lock) -> Result<FileLock, NomadError> {
        let mut retries = 0..10;
        self.store.acquire(lock, || retries.next().is_some())?.ok_or_else(|| NomadError::Busy(self.store.0.clone()))
    }

    pub(super) fn get_provider(&self) -> Result<&dyn Provider, provider::Error> {
        self.provider.as_deref().map_err(Clone::clone)
    }

    pub(super) fn lock_connection(&self) -> MutexGuard<'_, Option<ServerConnection>> {
        lock_ignoring_poison(&self.connection)
    }
}

impl std::fmt::Debug for Nomad {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Nomad").field("config", &self.config).finish_non_exhaustive()
    }
}
