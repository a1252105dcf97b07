//! Selects the next action from a fresh instance listing. Every decision that costs money or deletes is made here.

use self::CleanupAction::{Delete, Keep, Stop};
use super::state::{CallKind, DesiredState, FailedOffer, FailureReason, ManagedInstance, Search};
use super::transition::{MAX_ATTEMPTS, Transition};
use super::{Action, Place, Status};
use crate::provider::Offer;
use crate::provider::State::{Failed, Running, Stopped};

/// The progress of stopping or deleting instances.
enum CleanupProgress {
    Perform(Action),
    /// The provider is processing a call.
    InProgress,
    /// Calls keep failing, and will be retried later.
    Stalled,
    Done,
}

/// The cleanup to apply to an instance.
#[derive(Clone, Copy, PartialEq)]
enum CleanupAction {
    Keep,
    Stop,
    /// An instance that the nomad did not create is stopped and released instead.
    Delete,
}

impl Transition<'_> {
    pub(super) fn select_action(&mut self) -> Action {
        let current = self.state.instances.iter().find(|managed| self.is_current(managed));
        // A successful health probe overrides a listing in which the current instance is missing or in transition.
        // Other instances are deleted only when the provider reports this one as `Running`.
        let is_confirmed_running = current.is_some_and(|managed| managed.observed_state == Some(Running));
        let is_reported_off = |managed: &ManagedInstance| managed.observed_state.is_some() && managed.is_off();
        if current.is_some_and(|managed| self.exceeds_max_price(managed) || is_reported_off(managed)) {
            self.state.serving = None;
        }
        self.mark_transition_timeouts();
        self.mark_failed_starts();
        let (stop_labels, is_on) = (&self.rules.instances_to_stop, self.state.desired_state == DesiredState::On);
        let progress = if !stop_labels.is_empty() {
            self.advance_cleanup(|_, managed| if managed.matches_any_label(stop_labels) { Stop } else { Keep })
        } else if !is_on {
            self.advance_cleanup(|transition, managed| if transition.is_disposable(managed) { Delete } else { Stop })
        } else if self.state.serving.is_some() {
            // The current instance has just passed a probe, so the others can be stopped or deleted.
            let others = if is_confirmed_running { Delete } else { Stop };
            self.advance_cleanup(|transition, managed| if transition.is_current(managed) { Keep } else { others })
        } else {
            return self.acquire_instance();
        };
        match progress {
            CleanupProgress::Perform(action) => return action,
            CleanupProgress::InProgress => return self.enter_wait(Status::Busy, self.rules.poll),
            _ if !stop_labels.is_empty() => return self.enter_wait(Status::Stuck, self.rules.retry),
            CleanupProgress::Stalled if !is_on && !self.state.instances.iter().all(ManagedInstance::is_off) => {
                return self.enter_wait(Status::Stuck, self.rules.retry);
            }
            CleanupProgress::Stalled => {}
            CleanupProgress::Done => self.state.problem = None,
        }
        if is_on { self.enter_serving() } else { self.enter_idle() }
    }

    fn is_current(&self, managed: &ManagedInstance) -> bool {
        managed.id.is_some() && managed.id == self.state.current
    }

    fn is_affordable(&self, price: f64) -> bool {
        price <= self.rules.max_price
    }

    fn exceeds_max_price(&self, managed: &ManagedInstance) -> bool {
        managed.price.is_some_and(|price| !self.is_affordable(price))
    }

    fn cannot_serve(&self, managed: &ManagedInstance) -> bool {
        managed.observed_state == Some(Failed) || self.exceeds_max_price(managed)
    }

    fn must_stop(&self, managed: &ManagedInstance) -> bool {
        self.exceeds_max_price(managed) || self.is_suspended(managed)
    }

    /// It has never served and cannot serve, so deleting it loses no data.
    fn is_disposable(&self, managed: &ManagedInstance) -> bool {
        !managed.may_hold_unique_data && (managed.failure_reason.is_some() || self.cannot_serve(managed))
    }

    fn is_in_transition(&self, managed: &ManagedInstance) -> bool {
        managed.pending_call.is_some()
            || match managed.observed_state {
                // Absence from a single listing is inconclusive.
                None => !self.has_elapsed(self.rules.poll.saturating_mul(MAX_ATTEMPTS), managed.observed_since),
                Some(Running | Stopped | Failed) => false,
                Some(_) => !self.has_elapsed(self.rules.boot, managed.observed_since),
            }
    }

    fn mark_transition_timeouts(&mut self) {
        for index in 0..self.state.instances.len() {
            let managed = &self.state.instances[index];
            let is_overdue =
                !managed.is_off() && managed.observed_state != Some(Running) && !self.is_in_transition(managed);
            if is_overdue && managed.failure_reason.is_none() && self.state.serving.is_none() {
                let id = managed.get_label().to_owned();
                self.state.problem = Some(format!("{id} did not start or stop within `boot_seconds`"));
                let managed = &mut self.state.instances[index];
                (managed.failure_reason, managed.failing_since) = (Some(FailureReason::Unreachable), self.now);
                self.start_deadline(&id);
            }
        }
    }

    /// A provider may accept a start and then fail, or reject it with an unrecognized error. Neither justifies
    /// `delete_first`.
    fn mark_failed_starts(&mut self) {
        let retry_at = self.get_time_after(self.rules.retry);
        for managed in self.state.instances.iter_mut().filter(|managed| managed.start_count >= MAX_ATTEMPTS) {
            let is_settled_off = managed.observed_state == Some(Stopped) && managed.pending_call.is_none();
            if is_settled_off && managed.failure_reason.is_none() {
                self.state.problem =
                    Some(format!("{} is still off after {} starts", managed.get_label(), managed.start_count));
                (managed.failure_reason, managed.failing_since, managed.retry_at) =
                    (Some(FailureReason::Unreachable), self.now, retry_at);
            }
        }
    }

    pub(super) fn record_failed_offer(&mut self, index: usize) {
        let ManagedInstance { zone, gpu, price, .. } = self.state.instances[index].clone();
        self.state.failed_offers.retain(|failed_offer| (&failed_offer.zone, &failed_offer.gpu) != (&zone, &gpu));
        self.state.failed_offers.push(FailedOffer { zone, gpu, price, at: self.now });
    }

    fn acquire_instance(&mut self) -> Action {
        self.suspend_overdue_instances();
        // A setup can take hours, so a failed instance is stopped before its replacement is set up.
        let is_replacement = |managed: &ManagedInstance| {
            managed.observed_state == Some(Running) && managed.failure_reason.is_none() && !self.must_stop(managed)
        };
        let has_replacement = self.state.instances.iter().any(is_replacement);
        let cleanup = self.advance_cleanup(|transition, managed| {
            let is_failed_and_replaceable =
                managed.failure_reason.is_some() && (has_replacement || !transition.is_current(managed));
            if transition.is_disposable(managed) || managed.pending_deletion && transition.rules.delete_first {
                Delete
            } else if transition.must_stop(managed) || is_failed_and_replaceable {
                Stop
            } else {
                Keep
            }
        });
        if let CleanupProgress::Perform(action) = cleanup {
            return action;
        }

        // Existing instances come first: the current one, then one that is already running.
        let mut usable: Vec<_> = (0..self.state.instances.len()).collect();
        usable.retain(|&index| {
            let managed = &self.state.instances[index];
            let exists = managed.observed_state.is_some() || self.is_in_transition(managed);
            let will_be_deleted = managed.pending_deletion || self.is_disposable(managed);
            exists && !will_be_deleted && !self.cannot_serve(managed) && !self.is_suspended(managed)
        });
        usable.sort_by_key(|&index| {
            let managed = &self.state.instances[index];
            (managed.failure_reason.is_some(), !self.is_current(managed), managed.observed_state == Some(Stopped))
        });
        for &index in &usable {
            let managed = &self.state.instances[index];
            let is_due = self.now >= managed.retry_at;
            // A non-current instance on which the server failed is started only as a last resort.
            let may_start =
                self.is_current(managed) || matches!(managed.failure_reason, None | Some(FailureReason::NoStart));
            match managed.observed_state {
                _ if managed.pending_call.is_some() => return self.enter_wait(Status::Busy, self.rules.poll),
                Some(Stopped) if !self.rules.may_rent => {}
                Some(Stopped) if is_due && may_start => return self.begin_call(index, CallKind::Start),
                _ if managed.failure_reason.is_some() => {}
                Some(Running) if is_due => return self.begin_setup(index),
                _ => return self.enter_wait(Status::Busy, self.rules.poll),
            }
        }
        if matches!(cleanup, CleanupProgress::InProgress) {
            return self.enter_wait(Status::Busy, self.rules.poll);
        }

        // A failure that is not the instance's fault, such as a rejected config, would recur on a new one.
        let is_move_useless =
            self.state.instances.iter().any(|managed| self.is_suspended(managed) && managed.failure_reason.is_none());
        if !self.rules.may_rent || is_move_useless {
            self.state.problem.get_or_insert_with(|| "no instance is running".to_owned());
        } else if self.state.creation_times.len() >= self.rules.moves_per_day as usize {
            let limit_message =
                format!("`moves_per_day` is {}, and so many were made in 24 hours", self.rules.moves_per_day);
            self.state.problem = Some(match self.state.problem.take() {
                Some(last) if last.starts_with(&limit_message) => last,
                Some(last) => format!("{limit_message}; before that, {last}"),
                None => limit_message,
            });
        } else if self.now >= self.state.search.not_before {
            self.state.status = Status::Busy;
            return Action::FindOffers { stock_image: self.state.search.stock_image };
        }
        self.retry_failed_instances(&usable).unwrap_or_else(|| self.enter_wait(Status::Stuck, self.rules.retry))
    }

    /// No new instance is available, so failed instances are retried.
    fn retry_failed_instances(&mut self, usable: &[usize]) -> Option<Action> {
        for &index in usable {
            let managed = &self.state.instances[index];
            let has_failed_long = self.rules.may_rent && self.has_elapsed(self.rules.boot, managed.failing_since);
            let may_restart = has_failed_long && self.now >= managed.cleanup_at;
            match managed.observed_state {
                _ if self.is_in_transition(managed) || self.now < managed.retry_at => {}
                Some(Stopped) if has_failed_long => return Some(self.begin_call(index, CallKind::Start)),
                Some(Stopped) => {}
                // One that was not tried recently is set up before it is restarted.
                Some(Running) if !may_restart || managed.retry_at == 0 => return Some(self.begin_setup(index)),
                // A restart: the next listing shows it stopped, and it is then started.
                _ if may_restart => return Some(self.begin_call(index, CallKind::Stop)),
                _ => {}
            }
        }
        None
    }

    fn begin_setup(&mut self, index: usize) -> Action {
        self.state.status = Status::Busy;
        Action::SetUp(Place::Instance(self.state.instances[index].get_label().to_owned()))
    }

    fn begin_call(&mut self, index: usize, call: CallKind) -> Action {
        self.state.status = Status::Busy;
        self.state.instances[index].pending_call = self.new_pending_call(call);
        if call == CallKind::Start {
            self.extend_deadline(index, self.rules.boot);
        }
        let id = self.state.instances[index].get_label().to_owned();
        match call {
            CallKind::Stop => Action::Stop(id),
            CallKind::Delete => Action::Delete(id),
            CallKind::Create | CallKind::Start => Action::Start(id),
        }
    }

    /// Advances the instances by at most one call towards their cleanup actions.
    fn advance_cleanup(&mut self, select: impl Fn(&Self, &ManagedInstance) -> CleanupAction) -> CleanupProgress {
        let (mut is_in_progress, mut is_stalled) = (false, false);
        let is_checked = self.state.models_checked_at.is_some_and(|at| !self.has_elapsed(self.rules.settle, at));
        for index in 0..self.state.instances.len() {
            let managed = &self.state.instances[index];
            let cleanup_action = select(self, managed);
            let is_done = managed.observed_state.is_none() || managed.is_off() && cleanup_action == Stop;
            if cleanup_action == Keep || is_done && !self.is_in_transition(managed) {
                continue;
            }
            if self.is_in_transition(managed) || self.now < managed.cleanup_at {
                is_in_progress |= managed.cleanup_failure_count < MAX_ATTEMPTS;
                is_stalled |= managed.cleanup_failure_count >= MAX_ATTEMPTS;
            } else if !managed.is_off() {
                if let Some(price) = managed.price.filter(|_| self.exceeds_max_price(managed)) {
                    self.state.problem =
                        Some(format!("{} costs {price} an hour, over `max_price`", managed.get_label()));
                }
                return CleanupProgress::Perform(self.begin_call(index, CallKind::Stop));
            } else if !managed.is_deletable() {
                let released = self.state.instances.remove(index);
                self.state.released.extend(released.id);
                return self.advance_cleanup(select);
            } else if managed.may_hold_unique_data && !is_checked {
                return CleanupProgress::Perform(Action::CheckModels);
            } else {
                if self.is_disposable(managed) {
                    self.record_failed_offer(index);
                }
                return CleanupProgress::Perform(self.begin_call(index, CallKind::Delete));
            }
        }
        match (is_in_progress, is_stalled) {
            (true, _) => CleanupProgress::InProgress,
            (false, true) => CleanupProgress::Stalled,
            (false, false) => CleanupProgress::Done,
        }
    }

    pub(super) fn select_offer(&mut self, offers: Vec<Offer>) -> Action {
        let find_failure = |offer: &Offer| {
            let is_match = |failed: &&FailedOffer| failed.zone == offer.zone && failed.gpu.as_ref() == Some(&offer.gpu);
            self.state.failed_offers.iter().rfind(is_match)
        };
        let get_known_price = |offer: &Offer| find_failure(offer)?.price;
        let is_within_budget = |offer: &Offer| {
            offer.price.map_or(self.rules.allow_unknown_price, |price| self.is_affordable(price))
                && get_known_price(offer).is_none_or(|price| self.is_affordable(price))
        };
        let is_new = |offer: &Offer| {
            let is_same =
                |tried: &Offer| (&tried.zone, &tried.gpu, &tried.image) == (&offer.zone, &offer.gpu, &offer.image);
            !self.state.search.tried.iter().any(is_same)
        };
        let in_stock = || offers.iter().filter(|offer| offer.in_stock != Some(false));
        let eligible = in_stock().filter(|offer| is_within_budget(offer) && is_new(offer));
        // Offers that failed before sort last, so that one bad zone cannot exhaust `moves_per_day`.
        if let Some(offer) = eligible.min_by_key(|offer| find_failure(offer).map(|failed| failed.at)).cloned() {
            return self.begin_create(offer);
        }
        if self.state.search.image_missing && !self.state.search.stock_image {
            self.state.search.stock_image = true;
            return Action::FindOffers { stock_image: true };
        }
        let prices = in_stock().flat_map(|offer| [offer.price, get_known_price(offer)]);
        let cheapest = prices.flatten().filter(|&price| !self.is_affordable(price)).reduce(f64::min);
        let reason = if offers.is_empty() {
            "the provider offers none of `wanted.gpus` in `wanted.zones`".to_owned()
        } else if let Some(price) = cheapest {
            format!("nothing is in stock within `max_price`; the cheapest over it costs {price} an hour")
        } else if !self.rules.allow_unknown_price && in_stock().any(|offer| offer.price.is_none()) {
            "the provider reports no price before creation, and `allow_unknown_price` is not set".to_owned()
        } else {
            let rejection = self.state.problem.as_ref().filter(|_| !self.state.search.tried.is_empty());
            rejection.map_or_else(|| "no zone has stock".to_owned(), |last| format!("no zone has stock; {last}"))
        };
        self.end_search(reason)
    }

    fn end_search(&mut self, reason: String) -> Action {
        self.state.problem = Some(reason);
        self.state.search = Search { not_before: self.get_time_after(self.rules.retry), ..Search::default() };
        Action::List
    }

    fn begin_create(&mut self, offer: Offer) -> Action {
        let name = self.get_next_name();
        self.state.instances.push(ManagedInstance {
            name: name.clone(),
            zone: offer.zone.clone(),
            gpu: Some(offer.gpu.clone()),
            price: offer.price,
            pending_call: self.new_pending_call(CallKind::Create),
            observed_since: self.now,
            is_owned: true,
            ..ManagedInstance::default()
        });
        self.state.creation_times.push(self.now);
        self.state.serial += 1;
        Action::Create { name, offer }
    }

    /// Handles an exhausted instance quota. An instance that is only unreachable may still work, so it is not deleted.
    pub(super) fn handle_instance_limit(&mut self, rejection: &str) -> Action {
        let unusable = self.state.instances.iter().enumerate().filter(|(_, managed)| {
            let has_failed = matches!(managed.failure_reason, Some(FailureReason::NoStart | FailureReason::Broken));
            managed.observed_state.is_some() && (self.cannot_serve(managed) || has_failed)
        });
        let details = match unusable.min_by_key(|(_, managed)| !managed.is_deletable()) {
            Some((_, managed)) if !managed.is_deletable() => {
                let id = managed.get_label();
                format!(", and {id} is never deleted, as it is not recorded as created by the nomad: {rejection}")
            }
            Some(_) if !self.rules.delete_first => format!(", and `delete_first` is not set: {rejection}"),
            Some((_, managed)) if self.now < managed.cleanup_at => {
                format!(", and {} cannot be deleted, or may have a model's only copy", managed.get_label())
            }
            Some((index, _)) => {
                (self.state.instances[index].pending_deletion, self.state.search) = (true, Search::default());
                return Action::List;
            }
            None => format!(": {rejection}"),
        };
        self.end_search(format!("the account can hold no further instance{details}"))
    }
}
