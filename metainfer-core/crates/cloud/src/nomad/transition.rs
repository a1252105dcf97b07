//! The nomad's event handlers, which read no clock and do no I/O. `decide` selects the next action from a listing.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use metainfer_util::backoff::compute_delay;

use super::state::{CallKind, DesiredState, FailureReason, ManagedInstance, ManualHost, PendingCall, Search, Serving};
use super::{Action, Event, Fault, Place, Rules, State, Status, UnexpectedEvent};
use crate::provider;
use crate::provider::{ErrorKind, Instance, Offer};

pub(super) const DAY_MILLIS: u64 = 24 * 3600 * 1000;
/// The number of consecutive failures after which a failure is treated as persistent.
pub(super) const MAX_ATTEMPTS: u32 = 3;
/// While serving, the instances are listed once per this many probes.
const PROBES_PER_LIST: u64 = 30;

/// Capped at a million days, so that sums of them cannot overflow.
pub(super) fn to_millis(duration: Duration) -> u64 {
    duration.as_millis().min(u128::from(1_000_000 * DAY_MILLIS)) as u64
}

impl State {
    /// Returns the next state and its actions. The first event must be [`Event::Start`], also after a crash.
    ///
    /// Store the state before performing the actions: it is the journal used to recover an instance after a crash.
    pub fn step(&self, rules: &Rules, event: Event, now: SystemTime) -> Result<(Self, Vec<Action>), UnexpectedEvent> {
        let mut state = self.clone();
        let host_clock = to_millis(now.duration_since(UNIX_EPOCH).unwrap_or_default());
        state.clock += host_clock.saturating_sub(state.host_clock.unwrap_or(host_clock));
        state.host_clock = Some(host_clock);

        let mut transition = Transition { now: state.clock, state, rules };
        let action = transition.handle_event(event)?;
        let Transition { mut state, .. } = transition;
        state.pending_action = Some(action.clone());
        let disconnect = (self.desired_state == DesiredState::On && state.desired_state != DesiredState::On)
            .then_some(Action::Disconnect);
        Ok((state, disconnect.into_iter().chain([action]).collect()))
    }
}

pub(super) struct Transition<'a> {
    pub state: State,
    pub rules: &'a Rules,
    pub now: u64,
}

impl Transition<'_> {
    fn handle_event(&mut self, event: Event) -> Result<Action, UnexpectedEvent> {
        Ok(match (self.state.pending_action.take(), event) {
            (_, Event::Start) => {
                self.state.serving = None;
                (0..self.state.instances.len()).for_each(|index| self.extend_deadline(index, self.rules.settle));
                self.reset_and_observe()
            }
            (_, Event::On(target)) => self.turn_on(target),
            (_, Event::Off) => self.turn_off(DesiredState::Off),
            (_, Event::Demand) if self.state.desired_state == DesiredState::Asleep => self.turn_on(None),
            (_, Event::Demand) | (Some(Action::Wait(_)), Event::Tick) => self.observe(),
            (Some(Action::List), Event::Listed(Ok(list))) => {
                self.apply_listing(&list);
                self.select_action()
            }
            (Some(Action::FindOffers { .. }), Event::Offers(Ok(offers))) => self.select_offer(offers),
            (Some(Action::List), Event::Listed(Err(error)))
            | (Some(Action::FindOffers { .. }), Event::Offers(Err(error))) => self.handle_provider_error(error),
            (Some(Action::Create { name, offer }), Event::Created(result)) => self.handle_create(&name, offer, result),
            (Some(Action::Start(id)), Event::Called(result)) => self.handle_start(self.find_index(&id)?, result),
            (Some(Action::Stop(id) | Action::Delete(id)), Event::Called(result)) => {
                self.handle_cleanup(self.find_index(&id)?, result)
            }
            (Some(Action::CheckModels), Event::Done(result)) => self.handle_model_check(result),
            (Some(Action::SetUp(target)), Event::Done(Ok(()))) => self.begin_publish(target)?,
            (Some(Action::Publish(target)), Event::Done(Ok(()))) => self.handle_published(target)?,
            (Some(Action::SetUp(target) | Action::Publish(target)), Event::Done(Err(fault))) => {
                match (self.record_setup_failure(&target, &fault), target, &fault) {
                    (Some(power_off), ..) => power_off,
                    (_, Place::Instance(id), Fault::Unreachable(_) | Fault::Broken(_)) => {
                        self.handle_setup_fault(self.find_index(&id)?, fault)
                    }
                    _ => self.record_failure(fault.to_string(), false),
                }
            }
            (Some(Action::Probe), Event::Healthy(response_count)) => self.handle_healthy_probe(response_count),
            (Some(Action::Probe), Event::Missed(reason)) => self.handle_failed_probe(reason),
            (Some(Action::Dismiss(_)), Event::Done(result)) => self.record_dismissal(result),
            _ => return Err(UnexpectedEvent),
        })
    }

    fn find_index(&self, id: &str) -> Result<usize, UnexpectedEvent> {
        self.state.instances.iter().position(|managed| managed.has_id(id)).ok_or(UnexpectedEvent)
    }

    pub(super) fn get_time_after(&self, duration: Duration) -> u64 {
        self.now + to_millis(duration)
    }

    pub(super) fn has_elapsed(&self, duration: Duration, since: u64) -> bool {
        self.now >= since + to_millis(duration)
    }

    /// Earlier conclusions may be stale, so this resets every backoff and cached check.
    fn reset_and_observe(&mut self) -> Action {
        let state = &mut self.state;
        (state.status, state.consecutive_failures, state.search) = (Status::Busy, 0, Search::default());
        (state.problem, state.models_checked_at) = (None, None);
        for managed in &mut state.instances {
            (managed.retry_at, managed.cleanup_at, managed.cleanup_failure_count, managed.pending_deletion) =
                (0, 0, 0, false);
        }
        self.observe()
    }

    fn turn_on(&mut self, target: Option<Place>) -> Action {
        let state = &mut self.state;
        state.desired_state = DesiredState::On;
        state.manual_host.iter_mut().for_each(|host| (host.deadline_at, host.off_retry_until) = (None, None));
        state.instances.iter_mut().for_each(ManagedInstance::reset_deadline);
        match target {
            Some(Place::Line(ssh_command)) => {
                (state.manual_host, state.serving) = (Some(ManualHost { ssh_command, ..Default::default() }), None);
            }
            Some(Place::Instance(id)) => {
                state.released.retain(|released| *released != id);
                let is_new = state.current.as_ref() != Some(&id);
                if let Some(managed) = state.find_instance(&id) {
                    managed.is_owned = false;
                    managed.may_hold_unique_data |= is_new;
                } else if is_new {
                    let adopted =
                        ManagedInstance { id: Some(id.clone()), observed_since: self.now, ..Default::default() };
                    state.instances.push(ManagedInstance { may_hold_unique_data: true, ..adopted });
                }
                if is_new {
                    (state.current, state.serving, state.manual_host) = (Some(id), None, None);
                }
            }
            None => {}
        }
        // The operator may have fixed the config or the password, so the attempt counters are reset.
        for managed in state.instances.iter_mut().filter(|managed| managed.may_hold_unique_data) {
            (managed.failure_reason, managed.failure_count, managed.start_count) = (None, 0, 0);
        }
        state.serving.iter_mut().for_each(|serving| (serving.last_used_at, serving.list_at) = (self.now, 0));
        self.reset_and_observe()
    }

    pub(super) fn turn_off(&mut self, desired_state: DesiredState) -> Action {
        (self.state.desired_state, self.state.serving) = (desired_state, None);
        if let Some(manual_host) = &mut self.state.manual_host {
            (manual_host.dismissed, manual_host.deadline_at, manual_host.off_retry_until) = (false, None, None);
        }
        self.reset_and_observe()
    }

    /// Retries a failed `off_command` with backoff. A machine that refuses logins for `Rules::deadline` is probably
    /// off, and the retries end, since they would power it off again when its user next starts it.
    fn record_dismissal(&mut self, result: Result<(), Fault>) -> Action {
        let next_limit = self.get_time_after(self.rules.deadline);
        let Some(manual_host) = &mut self.state.manual_host else { return self.observe() };
        let previous_limit = manual_host.off_retry_until.take();
        match result {
            Err(fault) => {
                let limit = previous_limit.filter(|_| !matches!(fault, Fault::Broken(_))).unwrap_or(next_limit);
                if self.rules.has_off_command && self.now < limit {
                    manual_host.off_retry_until = Some(limit);
                    let reason = format!("the machine was not powered off, and may be billed: {fault}");
                    return self.record_failure(reason, false);
                }
                self.state.problem = Some(fault.to_string());
            }
            Ok(()) if previous_limit.is_some() => self.state.problem = None,
            Ok(()) => {}
        }
        manual_host.dismissed = true;
        self.observe()
    }

    /// Every decision starts from a fresh observation: a probe while serving, otherwise a listing.
    fn observe(&mut self) -> Action {
        match &self.state.manual_host {
            _ if self.state.serving.is_some() => Action::Probe,
            None => Action::List,
            Some(manual_host) if self.state.desired_state == DesiredState::On => {
                Action::SetUp(Place::Line(manual_host.ssh_command.clone()))
            }
            Some(manual_host) if !manual_host.dismissed => Action::Dismiss(manual_host.ssh_command.clone()),
            Some(_) => self.enter_idle(),
        }
    }

    pub(super) fn enter_wait(&mut self, status: Status, duration: Duration) -> Action {
        self.state.status = status;
        Action::Wait(duration)
    }

    pub(super) fn enter_idle(&mut self) -> Action {
        self.state.consecutive_failures = 0;
        let status = if self.state.desired_state == DesiredState::Asleep { Status::Asleep } else { Status::Off };
        self.enter_wait(status, self.rules.retry.saturating_mul(5))
    }

    /// Enters `Status::Serving`, and schedules the next listing.
    pub(super) fn enter_serving(&mut self) -> Action {
        let list_at = self.now + PROBES_PER_LIST * to_millis(self.rules.probe);
        self.state.serving.iter_mut().for_each(|serving| serving.list_at = list_at);
        self.enter_wait(Status::Serving, self.rules.probe)
    }

    fn compute_backoff(&self, failure_count: u32) -> Duration {
        compute_delay(self.rules.poll, self.rules.retry.saturating_mul(5), failure_count.min(16))
    }

    fn record_failure(&mut self, reason: String, is_permanent: bool) -> Action {
        self.state.problem = Some(reason);
        if self.state.serving.is_some() {
            // A provider API failure is not an outage of the server.
            return self.enter_serving();
        }
        let duration = self.compute_backoff(self.state.consecutive_failures);
        self.state.consecutive_failures = self.state.consecutive_failures.saturating_add(1);
        let is_stuck = is_permanent || self.state.consecutive_failures >= MAX_ATTEMPTS;
        self.enter_wait(if is_stuck { Status::Stuck } else { Status::Busy }, duration)
    }

    fn handle_provider_error(&mut self, error: provider::Error) -> Action {
        let is_permanent = matches!(error.kind, ErrorKind::Arrears | ErrorKind::BadKey | ErrorKind::Invalid);
        self.record_failure(error.message, is_permanent)
    }

    fn apply_listing(&mut self, list: &[Instance]) {
        use provider::State::{Failed, Running, Stopped};

        for index in 0..self.state.instances.len() {
            let is_taken =
                |instance: &Instance| self.state.instances.iter().any(|managed| managed.has_id(&instance.id));
            let managed = &self.state.instances[index];
            let listed = match &managed.id {
                Some(id) => list.iter().find(|instance| instance.id == *id),
                None => list.iter().find(|instance| instance.name == managed.name && !is_taken(instance)),
            };
            let observed_state = listed.map(|instance| instance.state);
            let pending_call = managed.pending_call.filter(|pending_call| {
                let is_reflected = match pending_call.call {
                    CallKind::Create => observed_state.is_some(),
                    CallKind::Start => observed_state.is_some_and(|observed_state| observed_state != Stopped),
                    CallKind::Stop => matches!(observed_state, Some(Stopped | Failed)),
                    CallKind::Delete => observed_state.is_none() && !pending_call.accepted,
                };
                !is_reflected && !self.has_elapsed(self.rules.settle, pending_call.at)
            });
            // The create request may have been rejected with an unrecognized error, and would be again.
            if managed.id.is_none() && listed.is_none() && managed.pending_call.is_some() && pending_call.is_none() {
                self.record_failed_offer(index);
            }
            let managed = &mut self.state.instances[index];
            if managed.observed_state != observed_state {
                (managed.observed_state, managed.observed_since) = (observed_state, self.now);
            }
            managed.pending_call = pending_call;
            if let Some(instance) = listed {
                managed.id.get_or_insert_with(|| instance.id.clone());
                managed.name.clone_from(&instance.name);
                // A listing may spell these differently from the offer, with which they are compared later.
                if managed.zone.is_empty() {
                    managed.zone.clone_from(&instance.zone);
                }
                managed.gpu = managed.gpu.take().or_else(|| instance.gpu.clone());
                managed.price = instance.price.or(managed.price);
            }
            if observed_state == Some(Running)
                && (std::mem::take(&mut managed.start_count) >= MAX_ATTEMPTS
                    || managed.failure_reason == Some(FailureReason::NoStart))
            {
                (managed.failure_reason, managed.retry_at, managed.failure_count) = (None, 0, 0);
            }
        }
        // A missing instance may reappear, so it is tracked for longer than providers retain a stopped one.
        let now = self.now;
        self.state.instances.retain(|managed| {
            let is_deleted = managed.is_pending(CallKind::Delete);
            managed.observed_state.is_some() || !is_deleted && now < managed.observed_since + 8 * DAY_MILLIS
        });
        self.state.released.retain(|id| list.iter().any(|instance| instance.id == *id && instance.state == Stopped));
        self.state.creation_times.retain(|at| now < at + DAY_MILLIS);
        self.state.failed_offers.retain(|failed_offer| now < failed_offer.at + DAY_MILLIS);
        while list.iter().any(|instance| instance.name == self.get_next_name()) {
            self.state.serial += 1;
        }
    }

    pub(super) fn get_next_name(&self) -> String {
        format!("metainfer-{}-{}", self.state.tag, self.state.serial + 1)
    }

    pub(super) fn new_pending_call(&self, call: CallKind) -> Option<PendingCall> {
        Some(PendingCall { call, at: self.now, accepted: false })
    }

    fn handle_accepted_call(&mut self, index: usize) -> Action {
        let managed = &mut self.state.instances[index];
        managed.pending_call = managed.pending_call.map(|call| PendingCall { accepted: true, at: self.now, ..call });
        (managed.cleanup_failure_count, self.state.consecutive_failures) = (0, 0);
        self.enter_wait(Status::Busy, self.rules.poll)
    }

    fn handle_create(&mut self, name: &str, offer: Offer, response: Result<String, provider::Error>) -> Action {
        let Some(index) = self.state.instances.iter().position(|managed| managed.id.is_none() && managed.name == name)
        else {
            return self.observe();
        };
        let error = match response {
            Ok(id) => {
                (self.state.instances[index].id, self.state.search) = (Some(id), Search::default());
                return self.handle_accepted_call(index);
            }
            Err(error) if error.may_have_happened() => return self.handle_provider_error(error),
            Err(error) => error,
        };
        self.state.instances.remove(index);
        self.state.creation_times.pop();
        match error.kind {
            _ if error.is_account_wide() => self.handle_provider_error(error),
            ErrorKind::InstanceLimit => self.handle_instance_limit(&error.message),
            kind => {
                self.state.problem = Some(format!("no {} in {}: {error}", offer.gpu, offer.zone));
                self.state.search.image_missing |= kind == ErrorKind::MissingImage && offer.own_image;
                self.state.search.tried.push(offer);
                Action::FindOffers { stock_image: self.state.search.stock_image }
            }
        }
    }

    fn handle_start(&mut self, index: usize, response: Result<(), provider::Error>) -> Action {
        let (poll, retry) = (self.get_time_after(self.rules.poll), self.get_time_after(self.rules.retry));
        let managed = &mut self.state.instances[index];
        if response.as_ref().err().is_none_or(provider::Error::may_have_happened) {
            (managed.failure_reason, managed.failure_count, managed.cleanup_at) = (None, 0, 0);
            managed.start_count = managed.start_count.saturating_add(1);
        }
        let error = match response {
            Ok(()) => return self.handle_accepted_call(index),
            Err(error) if error.may_have_happened() => return self.handle_provider_error(error),
            Err(error) => error,
        };
        managed.pending_call = None;
        if error.is_account_wide() {
            return self.handle_provider_error(error);
        }
        managed.failure_count = managed.failure_count.saturating_add(1);
        if error.kind == ErrorKind::NoStock || managed.failure_count >= MAX_ATTEMPTS {
            (managed.failure_reason, managed.retry_at) = (Some(FailureReason::NoStart), retry);
        } else {
            managed.retry_at = poll;
        }
        self.state.problem = Some(format!("{} failed to start: {error}", managed.get_label()));
        self.observe()
    }

    fn handle_cleanup(&mut self, index: usize, response: Result<(), provider::Error>) -> Action {
        let Err(error) = response else { return self.handle_accepted_call(index) };
        let cleanup_at = self.get_time_after(self.compute_backoff(self.state.instances[index].cleanup_failure_count));
        let managed = &mut self.state.instances[index];
        managed.pending_call = managed.pending_call.filter(|_| error.may_have_happened());
        (managed.cleanup_at, managed.cleanup_failure_count) =
            (cleanup_at, managed.cleanup_failure_count.saturating_add(1));
        managed.pending_deletion &= managed.cleanup_failure_count < MAX_ATTEMPTS;
        self.state.problem = Some(format!("{} was not stopped or deleted: {error}", managed.get_label()));
        self.observe()
    }

    fn handle_model_check(&mut self, result: Result<(), Fault>) -> Action {
        let Err(fault) = result else {
            self.state.models_checked_at = Some(self.now);
            return self.observe();
        };
        let later = self.get_time_after(self.rules.boot);
        let instances = self.state.instances.iter_mut();
        for managed in instances.filter(|managed| managed.may_hold_unique_data && managed.is_off()) {
            (managed.pending_deletion, managed.cleanup_at, managed.cleanup_failure_count) =
                (false, later, MAX_ATTEMPTS);
        }
        self.state.problem = Some(format!("the old instance is kept, since it may hold a model's only copy: {fault}"));
        self.observe()
    }

    fn handle_setup_fault(&mut self, index: usize, fault: Fault) -> Action {
        let (poll, retry) = (self.get_time_after(self.rules.poll), self.get_time_after(self.rules.retry));
        let managed = &mut self.state.instances[index];
        if managed.failure_count == 0 {
            managed.failing_since = self.now;
        }
        (managed.failure_count, managed.retry_at) = (managed.failure_count.saturating_add(1), poll);
        let is_broken = matches!(fault, Fault::Broken(_));
        let has_timed_out = self.now >= managed.failing_since + to_millis(self.rules.settle);
        if managed.failure_count >= MAX_ATTEMPTS && (is_broken || has_timed_out) {
            managed.failure_reason = Some(if is_broken { FailureReason::Broken } else { FailureReason::Unreachable });
            managed.retry_at = retry;
        }
        self.state.problem = Some(format!("{} was not set up: {fault}", managed.get_label()));
        self.observe()
    }

    /// Clients can reach the instance before the result of `Publish` is stored, so it counts as having served from now.
    fn begin_publish(&mut self, target: Place) -> Result<Action, UnexpectedEvent> {
        if let Place::Instance(id) = &target {
            self.state.find_instance(id).ok_or(UnexpectedEvent)?.may_hold_unique_data = true;
        }
        Ok(Action::Publish(target))
    }

    fn handle_published(&mut self, target: Place) -> Result<Action, UnexpectedEvent> {
        if let Place::Instance(id) = target {
            let managed = self.state.find_instance(&id).ok_or(UnexpectedEvent)?;
            (managed.failure_reason, managed.failure_count) = (None, 0);
            self.state.current = Some(id);
        }
        self.state.manual_host.iter_mut().for_each(|manual_host| manual_host.deadline_at = None);
        self.state.serving =
            Some(Serving { failed_probe_count: 0, list_at: 0, response_count: None, last_used_at: self.now });
        Ok(self.reset_and_observe())
    }

    fn handle_healthy_probe(&mut self, response_count: Option<u64>) -> Action {
        let Some(serving) = &mut self.state.serving else { return self.observe() };
        let current = self.state.instances.iter_mut().find(|managed| managed.id == self.state.current);
        current.into_iter().for_each(ManagedInstance::reset_deadline);
        if response_count.is_none() || response_count != serving.response_count {
            (serving.response_count, serving.last_used_at) = (response_count, self.now);
        }
        if std::mem::take(&mut serving.failed_probe_count) > 0 {
            self.state.problem = None;
        }
        let Serving { last_used_at, list_at, .. } = *serving;
        if self.rules.idle_timeout.is_some_and(|timeout| self.has_elapsed(timeout, last_used_at)) {
            self.turn_off(DesiredState::Asleep)
        } else if self.now >= list_at && self.state.manual_host.is_none() {
            Action::List
        } else {
            self.enter_wait(Status::Serving, self.rules.probe)
        }
    }

    fn handle_failed_probe(&mut self, reason: String) -> Action {
        self.state.problem = Some(format!("the server failed a health probe: {reason}"));
        match &mut self.state.serving {
            Some(serving) if serving.failed_probe_count + 1 < MAX_ATTEMPTS => {
                serving.failed_probe_count += 1;
                Action::Wait(self.rules.probe)
            }
            _ => {
                (self.state.serving, self.state.status) = (None, Status::Busy);
                if let Some(id) = self.state.current.clone() {
                    self.start_deadline(&id);
                }
                self.observe()
            }
        }
    }
}
