//! Performs the state machine's actions, writing the journal before each. The caller must hold `Lock::Act`.

use std::time::{Duration, Instant, SystemTime};

use metainfer_util::StopFlag;

use super::commands::{Nomad, POLL_INTERVAL};
use super::executor::ActionExecutor;
use super::state::{DesiredState, ManagedInstance};
use super::store::{Journal, Lock};
use super::wake::WakeListener;
use super::{Action, Event, Fault, NomadError, Place, Progress, Rules, State, Status, models};
use crate::provider;
use crate::provider::Disk;

/// Which command is driving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Nothing drives the machine afterwards, so an interruption stops the instances that this call started.
    Run,
    /// The caller starts a keeper afterwards, which enforces the deadline.
    RunBeforeKeep,
    /// As `Run`, and a failure stops them too.
    Go,
    /// The caller starts a keeper afterwards, which enforces the deadline.
    GoBeforeKeep,
    Off,
    Keep,
}

pub(super) struct Driver<'a> {
    nomad: &'a Nomad,
    mode: Mode,
    rules: Rules,
    journal: Journal,
    executor: ActionExecutor<'a>,
    wake_listener: Option<Result<WakeListener, String>>,
    /// The ids of the instances that this call started, and the names of those that it created.
    started_instances: Vec<String>,
    stop: &'a StopFlag,
    progress: &'a mut dyn FnMut(Progress),
}

impl<'a> Driver<'a> {
    pub fn new(
        nomad: &'a Nomad,
        mode: Mode,
        stop: &'a StopFlag,
        progress: &'a mut dyn FnMut(Progress),
    ) -> Result<Self, NomadError> {
        let rules = Rules { may_rent: !matches!(mode, Mode::Off | Mode::Keep), ..nomad.config.rules.clone() };
        let executor =
            ActionExecutor::new(nomad).map_err(|cause| NomadError::Io { action: "start a runtime".into(), cause })?;
        let (journal, started_instances) = (nomad.load_journal()?, Vec::new());
        Ok(Self { nomad, mode, rules, journal, executor, wake_listener: None, started_instances, stop, progress })
    }

    /// Runs until the mode's work is done, or an exit is requested.
    pub fn drive(mut self) -> Result<State, NomadError> {
        let mut event = Event::Start;
        loop {
            let before = self.journal.clone();
            let has_dismiss_failed =
                matches!((&before.state.pending_action, &event), (Some(Action::Dismiss(_)), Event::Done(Err(_))));
            let mut actions = self.step(event)?;
            let command = self.nomad.store.read_new_command(self.journal.command_id)?;
            let is_superseded = self.mode == Mode::Off && command.as_ref().is_some_and(|command| command.is_on);
            let must_exit = is_superseded || must_exit(self.nomad, self.mode, self.stop);
            if (must_exit || command.is_some()) && actions.pop().as_ref().is_some_and(is_mutating_call) {
                // The call will not be sent, so the journal must not record it as pending.
                self.journal = before.clone();
            }
            if must_exit {
                if has_dismiss_failed {
                    // The exit interrupted the power-off, so the machine is billed until the next nomad repeats it.
                    self.journal = before;
                }
                if matches!(self.mode, Mode::Run | Mode::Go) {
                    self.stop_started_instances()?;
                }
                if self.journal.state.desired_state == DesiredState::On {
                    self.journal.state.status = Status::Busy;
                }
                self.nomad.store.write_journal(&self.journal)?;
                return if is_superseded { Err(NomadError::Overruled) } else { Ok(self.journal.state) };
            }
            if let Some(command) = command {
                let matches_provider =
                    |target: &Place| matches!(target, Place::Instance(_)) == self.journal.provider.is_some();
                let event = if command.is_on { Event::On(command.target.filter(matches_provider)) } else { Event::Off };
                actions.extend(self.step(event)?);
                self.journal.command_id = Some(command.id);
            }
            self.record_transition(&before)?;
            if actions.contains(&Action::Disconnect) {
                *self.nomad.lock_connection() = None;
            }
            match actions.pop() {
                Some(Action::Wait(_)) if (self.mode, self.journal.state.status) == (Mode::Go, Status::Stuck) => {
                    return self.finish_failed_go();
                }
                Some(Action::Wait(_)) if self.is_done() => return Ok(self.journal.state),
                action => event = self.perform(action.unwrap_or(Action::List)),
            }
        }
    }

    fn step(&mut self, event: Event) -> Result<Vec<Action>, NomadError> {
        let (state, actions) = self.journal.state.step(&self.rules, event, SystemTime::now())?;
        self.journal.state = state;
        Ok(actions)
    }

    fn record_transition(&mut self, before: &Journal) -> Result<(), NomadError> {
        let (old, new) = (&before.state, &self.journal.state);
        // A routine probe changes nothing that a restart needs, so the journal is not rewritten.
        let is_routine = matches!(
            (&old.pending_action, &new.pending_action),
            (_, Some(Action::Probe)) | (Some(Action::Probe), Some(Action::Wait(_)))
        );
        if !is_routine
            || (before.command_id, old.status, &old.problem) != (self.journal.command_id, new.status, &new.problem)
        {
            self.nomad.store.write_journal(&self.journal)?;
        }
        let mut report = |message: String| (self.progress)(Progress { status: new.status, message });
        if let Some(problem) = new.problem.as_ref().filter(|_| new.problem != old.problem) {
            report(problem.clone());
        }
        for id in new.released.iter().filter(|id| !old.released.contains(id)) {
            report(format!("{id} was replaced, and is stopped and kept; CompShare reclaims it after 7 days stopped"));
        }
        match (&new.pending_action, new.status) {
            (Some(Action::List | Action::Probe), _) | (None, _) => {}
            (Some(Action::Wait(_)), status) if status == old.status => {}
            (Some(Action::Wait(_)), Status::Busy) => {}
            (Some(Action::Wait(_)), Status::Serving) => report("serving".into()),
            (Some(Action::Wait(_)), Status::Stuck) => report("no action is possible now; will retry later".into()),
            (Some(Action::Wait(_)), Status::Off) => report("off until `nomad go`".into()),
            (Some(Action::Wait(_)), Status::Asleep) => report("asleep after the idle timeout".into()),
            (Some(action), _) => report(action.to_string()),
        }
        Ok(())
    }

    /// Stops the instances that this call started or created, except the one that serves. Any other may be running
    /// the user's own job. This ignores the stop flag, as a cloud cannot stop an instance until it has booted.
    fn stop_started_instances(&mut self) -> Result<(), NomadError> {
        let state = &self.journal.state;
        let is_serving = |managed: &ManagedInstance| state.serving.is_some() && managed.id == state.current;
        let started = state.instances.iter().filter(|managed| managed.matches_any_label(&self.started_instances));
        let billed = started.filter(|managed| managed.is_billed() && !is_serving(managed));
        self.rules.instances_to_stop = billed.map(|managed| managed.get_label().to_owned()).collect();
        if self.rules.instances_to_stop.is_empty() {
            return Ok(());
        }
        let mut event = Event::Start;
        loop {
            let before = self.journal.clone();
            let action = self.step(event)?.pop().unwrap_or(Action::List);
            self.record_transition(&before)?;
            event = match action {
                Action::Wait(_) if self.journal.state.status != Status::Busy => return Ok(()),
                Action::Wait(duration) => {
                    std::thread::sleep(duration);
                    Event::Tick
                }
                action => self.perform(action),
            };
        }
    }

    /// Stops what this call started, and adds each machine that is still billed to the problem.
    fn finish_failed_go(mut self) -> Result<State, NomadError> {
        let cause = self.journal.state.problem.clone();
        self.stop_started_instances()?;
        let state = &mut self.journal.state;
        let stop_error = state.problem.take().filter(|problem| Some(problem) != cause.as_ref());
        let billing_problem = state.has_billed_machine().then(|| {
            let labels = state.instances.iter().filter(|managed| managed.is_billed()).map(ManagedInstance::get_label);
            let labels: Vec<_> = labels.chain(state.manual_host.as_ref().map(|host| &*host.ssh_command)).collect();
            let hint = "call `off` to stop now, or `keep` to enforce `deadline_seconds`";
            format!("still running and billed: {}; {hint}", labels.join(", "))
        });
        state.problem =
            [cause, stop_error, billing_problem].into_iter().flatten().reduce(|text, part| text + "; " + &part);
        self.nomad.store.write_journal(&self.journal)?;
        Ok(self.journal.state)
    }

    fn is_done(&self) -> bool {
        let state = &self.journal.state;
        match (self.mode, state.status) {
            (Mode::Run | Mode::RunBeforeKeep, _) | (_, Status::Busy) | (Mode::Keep, Status::Serving) => false,
            (Mode::Keep, Status::Stuck) => state.manual_host.is_none() && !state.has_billed_machine(),
            _ => true,
        }
    }

    /// Returns a predicate for whether the current action should be cancelled.
    fn create_interrupt_check(&self) -> impl Fn() -> bool + Send + use<'a> {
        let (nomad, mode, stop, last_command_id) = (self.nomad, self.mode, self.stop, self.journal.command_id);
        move || !matches!(nomad.store.read_new_command(last_command_id), Ok(None)) || must_exit(nomad, mode, stop)
    }

    fn perform(&mut self, action: Action) -> Event {
        if self.journal.state.desired_state != DesiredState::Asleep {
            self.wake_listener = None;
        }
        let (nomad, provider) = (self.nomad, self.nomad.get_provider());
        match action {
            Action::Wait(duration) => self.wait(duration),
            Action::Create { name, offer } => {
                let result = provider.and_then(|provider| provider.create(&name, &offer));
                self.record_start(name, result.as_ref().err());
                if let Ok(id) = &result {
                    self.record_start(id.clone(), None);
                }
                Event::Created(result)
            }
            Action::Start(id) => {
                let result = provider.and_then(|provider| provider.start(&id));
                self.record_start(id, result.as_ref().err());
                Event::Called(result)
            }
            Action::Stop(id) => Event::Called(provider.and_then(|provider| provider.stop(&id))),
            // The nomad creates no data disk, so any that exists belongs to the user.
            Action::Delete(id) => Event::Called(provider.and_then(|provider| provider.delete(&id, Disk::Keep))),
            Action::SetUp(target) => self.run_interruptible(|executor, stop| executor.set_up(&target, stop)),
            Action::Publish(_) => self.run_interruptible(|executor, _| executor.publish()),
            Action::Dismiss(line) => self.run_interruptible(|executor, stop| executor.dismiss(&line, stop)),
            Action::CheckModels => self.run_interruptible(|_, stop| models::check_copies(nomad, stop)),
            Action::Probe => match self.executor.probe() {
                Ok(response_count) => Event::Healthy(response_count),
                Err(reason) => Event::Missed(self.executor.sanitize_message(&reason)),
            },
            Action::FindOffers { stock_image } => query_offers(self.nomad, stock_image),
            Action::List | Action::Disconnect => list_instances(self.nomad),
        }
    }

    fn record_start(&mut self, label: String, error: Option<&provider::Error>) {
        if error.is_none_or(provider::Error::may_have_happened) && !self.started_instances.contains(&label) {
            self.started_instances.push(label);
        }
    }

    fn wait(&mut self, duration: Duration) -> Event {
        if self.journal.state.status == Status::Asleep && !matches!(self.wake_listener, Some(Ok(_))) {
            let wake_listener = WakeListener::bind(&self.nomad.config.endpoint_file);
            if let (Err(reason), None) = (&wake_listener, &self.wake_listener) {
                let message = format!("a request cannot wake the GPU, so only `nomad go` does: {reason}");
                (self.progress)(Progress { status: Status::Asleep, message });
            }
            self.wake_listener = Some(wake_listener);
        }
        let (start, is_interrupted) = (Instant::now(), self.create_interrupt_check());
        while start.elapsed() < duration && !is_interrupted() {
            if self.wake_listener.iter().flatten().any(WakeListener::poll_wake_request) {
                return Event::Demand;
            }
            std::thread::sleep(POLL_INTERVAL.min(duration.saturating_sub(start.elapsed())));
        }
        Event::Tick
    }

    /// Runs `task` with a stop flag that a new command sets, since a setup may take an hour and `off` must not wait.
    fn run_interruptible(&mut self, task: impl FnOnce(&mut ActionExecutor, &StopFlag) -> Result<(), Fault>) -> Event {
        let stop = StopFlag::default();
        let result = stop.raise_when(self.create_interrupt_check(), || task(&mut self.executor, &stop));
        Event::Done(result.map_err(|fault| match fault {
            Fault::Unreachable(reason) => Fault::Unreachable(self.executor.sanitize_message(&reason)),
            Fault::Broken(reason) => Fault::Broken(self.executor.sanitize_message(&reason)),
            Fault::Elsewhere(reason) => Fault::Elsewhere(self.executor.sanitize_message(&reason)),
        }))
    }
}

fn must_exit(nomad: &Nomad, mode: Mode, stop: &StopFlag) -> bool {
    stop.is_stopped() || mode == Mode::Keep && nomad.store.is_held(Lock::Claim)
}

pub(super) fn is_mutating_call(action: &Action) -> bool {
    matches!(action, Action::Create { .. } | Action::Start(_) | Action::Stop(_) | Action::Delete(_))
}

pub(super) fn list_instances(nomad: &Nomad) -> Event {
    Event::Listed(match nomad.config.provider_kind {
        None => Ok(Vec::new()),
        Some(_) => nomad.get_provider().and_then(|provider| provider.instances()),
    })
}

pub(super) fn query_offers(nomad: &Nomad, stock_image: bool) -> Event {
    let mut requirements = nomad.config.wanted.clone();
    requirements.image.take_if(|_| stock_image);
    Event::Offers(nomad.get_provider().and_then(|provider| provider.offers(&requirements)))
}
