//! Bounds how long a machine is paid for while it cannot serve.

use std::time::Duration;

use metainfer_util::backoff::compute_delay;

use super::state::{DesiredState, ManagedInstance};
use super::transition::{DAY_MILLIS, Transition};
use super::{Action, Fault, Place};

/// The first suspension, as a multiple of `Rules::boot`. Each further one is twice as long, up to a day.
const FIRST_SUSPENSION_BOOTS: u32 = 4;

impl Transition<'_> {
    /// Starts the instance's deadline, unless it has one.
    pub(super) fn start_deadline(&mut self, id: &str) {
        let deadline_at = self.get_time_after(self.rules.deadline);
        if let Some(managed) = self.state.find_instance(id) {
            managed.deadline_at.get_or_insert(deadline_at);
        }
    }

    /// Leaves time for one more attempt, as the deadline may have passed while the instance or the host was off.
    pub(super) fn extend_deadline(&mut self, index: usize, minimum: Duration) {
        let earliest = self.get_time_after(minimum.min(self.rules.deadline));
        let managed = &mut self.state.instances[index];
        managed.deadline_at = managed.deadline_at.map(|deadline_at| deadline_at.max(earliest));
    }

    /// Records a failed setup. Returns the action that powers off a machine with no API whose deadline has passed.
    pub(super) fn record_setup_failure(&mut self, target: &Place, fault: &Fault) -> Option<Action> {
        match target {
            Place::Instance(id) => self.start_deadline(id),
            // `off_command` needs a login, and the nomad cannot undo it, so a network outage must not count.
            Place::Line(_) if !self.rules.has_off_command || matches!(fault, Fault::Unreachable(_)) => {}
            Place::Line(_) => {
                let deadline_at = self.get_time_after(self.rules.deadline);
                if self.now >= *self.state.manual_host.as_mut()?.deadline_at.get_or_insert(deadline_at) {
                    let action = self.turn_off(DesiredState::Off);
                    self.state.problem = Some(format!("the machine did not serve within `deadline_seconds`: {fault}"));
                    return Some(action);
                }
            }
        }
        None
    }

    pub(super) fn is_suspended(&self, managed: &ManagedInstance) -> bool {
        self.now < managed.suspended_until
    }

    /// Suspends each billed instance whose deadline has passed, with exponential backoff.
    pub(super) fn suspend_overdue_instances(&mut self) {
        for index in 0..self.state.instances.len() {
            let managed = &self.state.instances[index];
            let is_overdue = managed.deadline_at.is_some_and(|deadline_at| self.now >= deadline_at);
            if managed.is_off() || self.is_suspended(managed) || !is_overdue {
                continue;
            }
            let initial_delay = self.rules.boot.saturating_mul(FIRST_SUSPENSION_BOOTS);
            let backoff =
                compute_delay(initial_delay, Duration::from_millis(DAY_MILLIS), managed.missed_deadlines.min(16));
            let (id, suspended_until) = (managed.get_label(), self.get_time_after(backoff));
            let summary = format!("{id} did not serve, and is stopped for {backoff:?} or until `nomad go`");
            let cause = self.state.problem.take().map(|cause| format!("; {cause}")).unwrap_or_default();
            self.state.problem = Some(summary + &cause);
            let managed = &mut self.state.instances[index];
            (managed.deadline_at, managed.suspended_until) = (None, suspended_until);
            managed.missed_deadlines = managed.missed_deadlines.saturating_add(1);
        }
    }
}
