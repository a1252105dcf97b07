//! The nomad's persistent state. It contains no key or password, and its times are milliseconds on `State::clock`.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::Action;
use crate::provider;
use crate::provider::Offer;

pub(super) const FORMAT: u32 = 1;

/// The nomad's complete state. A host stores it after each [`step`](Self::step), before performing the actions.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct State {
    #[serde(deserialize_with = "deserialize_format")]
    format: u32,
    pub(super) tag: String,
    /// The number of instance names used so far.
    pub(super) serial: u64,
    /// Monotonic, even if the host's clock goes backwards.
    pub(super) clock: u64,
    pub(super) host_clock: Option<u64>,
    #[serde(rename = "wish")]
    pub(super) desired_state: DesiredState,
    pub(super) status: Status,
    pub(super) problem: Option<String>,
    /// The action whose result event has not arrived yet.
    #[serde(rename = "intent")]
    pub(super) pending_action: Option<Action>,
    /// The only instances that the nomad may modify.
    pub(super) instances: Vec<ManagedInstance>,
    /// The id of the instance that served last, or was adopted last.
    pub(super) current: Option<String>,
    #[serde(rename = "pasted")]
    pub(super) manual_host: Option<ManualHost>,
    pub(super) serving: Option<Serving>,
    pub(super) search: Search,
    /// The time of each create request in the last 24 hours.
    #[serde(rename = "moves")]
    pub(super) creation_times: Vec<u64>,
    #[serde(rename = "letdowns")]
    pub(super) failed_offers: Vec<FailedOffer>,
    /// Counts only failures that are not attributable to an instance.
    #[serde(rename = "setbacks")]
    pub(super) consecutive_failures: u32,
    pub(super) models_checked_at: Option<u64>,
    /// The ids of adopted instances that were replaced and are still stopped. They are reported, and never touched.
    #[serde(default)]
    pub(super) released: Vec<String>,
}

/// The nomad's overall status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Status {
    /// In transition to another status.
    Busy,
    /// The endpoint is serving, and no cleanup is due.
    Serving,
    /// Every permitted action has failed. It will retry later.
    Stuck,
    /// Turned off by the operator. Nothing is running.
    Off,
    /// Stopped after the idle timeout. Nothing runs until a request arrives.
    Asleep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum DesiredState {
    On,
    Off,
    Asleep,
}

/// An instance that the nomad created, may have created, or adopted.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ManagedInstance {
    pub name: String,
    /// `None` until the create response arrives, or a listing contains `name`.
    pub id: Option<String>,
    pub zone: String,
    pub gpu: Option<String>,
    pub price: Option<f64>,
    /// It has served or was adopted, so its disk may hold the only copy of a model.
    #[serde(rename = "precious")]
    pub may_hold_unique_data: bool,
    /// The nomad created it, and it was never passed to `go --instance`. False where the origin was not recorded.
    #[serde(default)]
    pub is_owned: bool,
    /// When it is stopped, unless its server passes a probe first. The first failure sets it.
    #[serde(default)]
    pub deadline_at: Option<u64>,
    /// Deadlines missed since it last served.
    #[serde(default)]
    pub missed_deadlines: u32,
    /// Until when it stays stopped after a missed deadline. A restart of the host does not reset this.
    #[serde(default)]
    pub suspended_until: u64,
    /// `None` if it was missing from the last listing.
    #[serde(rename = "seen")]
    pub observed_state: Option<provider::State>,
    /// When `observed_state` last changed.
    #[serde(rename = "seen_since")]
    pub observed_since: u64,
    #[serde(rename = "asked")]
    pub pending_call: Option<PendingCall>,
    /// Start requests that the provider did not reject, since the instance was last observed running.
    #[serde(rename = "starts")]
    pub start_count: u32,
    #[serde(rename = "failures")]
    pub failure_count: u32,
    pub failing_since: u64,
    #[serde(rename = "unfit")]
    pub failure_reason: Option<FailureReason>,
    /// It is being deleted to free quota for a new instance.
    #[serde(rename = "doomed")]
    pub pending_deletion: bool,
    /// Until when it is neither started nor set up.
    pub retry_at: u64,
    /// Until when it is neither stopped nor deleted, after `cleanup_failure_count` failures.
    #[serde(rename = "clear_at")]
    pub cleanup_at: u64,
    #[serde(rename = "refusals")]
    pub cleanup_failure_count: u32,
}

/// A provider call whose effect no listing has shown yet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct PendingCall {
    pub call: CallKind,
    pub at: u64,
    pub accepted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum CallKind {
    Create,
    Start,
    Stop,
    Delete,
}

/// Why an instance needs a replacement.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum FailureReason {
    /// The provider fails to start it.
    NoStart,
    /// The server fails to start on it.
    Broken,
    /// It is unreachable, possibly because of the local network.
    Unreachable,
}

/// A host with no provider API, specified by its SSH command.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct ManualHost {
    #[serde(rename = "line")]
    pub ssh_command: String,
    pub dismissed: bool,
    /// When `off_command` runs, unless its server is published first.
    #[serde(default)]
    pub deadline_at: Option<u64>,
    /// Set while `off_command` is being retried: when the retries end, unless a login succeeds first.
    #[serde(default)]
    pub off_retry_until: Option<u64>,
}

/// The endpoint has been published since the host started, and there has been no outage since.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Serving {
    #[serde(rename = "misses")]
    pub failed_probe_count: u32,
    pub list_at: u64,
    #[serde(rename = "answers")]
    pub response_count: Option<u64>,
    #[serde(rename = "used_at")]
    pub last_used_at: u64,
}

/// One pass over the offers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Search {
    pub not_before: u64,
    pub tried: Vec<Offer>,
    pub image_missing: bool,
    pub stock_image: bool,
}

/// An offer whose instance could not serve.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct FailedOffer {
    pub zone: String,
    pub gpu: Option<String>,
    pub price: Option<f64>,
    pub at: u64,
}

impl State {
    /// The initial state: no instances, and a GPU requested.
    ///
    /// Instances are named `metainfer-TAG-N` and adopted by name, so `tag` must be unique among the account's nomads.
    /// Use a random one.
    pub fn new(tag: u32) -> Self {
        Self {
            format: FORMAT,
            tag: format!("{tag:08x}"),
            serial: 0,
            clock: 0,
            host_clock: None,
            desired_state: DesiredState::On,
            status: Status::Busy,
            problem: None,
            pending_action: None,
            instances: Vec::new(),
            current: None,
            manual_host: None,
            serving: None,
            search: Search::default(),
            creation_times: Vec::new(),
            failed_offers: Vec::new(),
            consecutive_failures: 0,
            models_checked_at: None,
            released: Vec::new(),
        }
    }

    /// The overall status.
    pub fn status(&self) -> Status {
        self.status
    }

    /// The last unresolved error.
    pub fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    /// The managed instances as of the last listing, including any just requested, whose `id` may be its name.
    pub fn instances(&self) -> Vec<provider::Instance> {
        let listed = |managed: &ManagedInstance| {
            let state =
                managed.observed_state.or(managed.is_pending(CallKind::Create).then_some(provider::State::Other))?;
            let instance = provider::Instance::new(managed.get_label(), &managed.name, state, &managed.zone);
            Some(provider::Instance { gpu: managed.gpu.clone(), price: managed.price, ..instance })
        };
        self.instances.iter().filter_map(listed).collect()
    }

    /// Whether a machine that the nomad can stop may be billed right now.
    pub(super) fn has_billed_machine(&self) -> bool {
        self.instances.iter().any(ManagedInstance::is_billed)
            || self.manual_host.as_ref().is_some_and(|host| host.deadline_at.or(host.off_retry_until).is_some())
    }

    pub(super) fn find_instance(&mut self, id: &str) -> Option<&mut ManagedInstance> {
        self.instances.iter_mut().find(|managed| managed.has_id(id))
    }
}

impl ManagedInstance {
    pub(super) fn has_id(&self, id: &str) -> bool {
        self.id.as_deref() == Some(id)
    }

    pub(super) fn get_label(&self) -> &str {
        self.id.as_deref().unwrap_or(&self.name)
    }

    /// Whether `labels` holds its id or, for an instance that the nomad created, its name.
    pub(super) fn matches_any_label(&self, labels: &[String]) -> bool {
        labels.iter().any(|label| self.has_id(label) || self.is_owned && self.name == *label)
    }

    pub(super) fn is_pending(&self, call: CallKind) -> bool {
        self.pending_call.is_some_and(|pending_call| pending_call.call == call)
    }

    pub(super) fn is_billed(&self) -> bool {
        !self.is_off() || self.pending_call.is_some()
    }

    /// Adoption sets `may_hold_unique_data`, so an instance without it was created by the nomad.
    pub(super) fn is_deletable(&self) -> bool {
        self.is_owned || !self.may_hold_unique_data
    }

    /// Clears the deadline and its backoff.
    pub(super) fn reset_deadline(&mut self) {
        (self.deadline_at, self.missed_deadlines, self.suspended_until) = (None, 0, 0);
    }

    pub(super) fn is_off(&self) -> bool {
        matches!(self.observed_state, None | Some(provider::State::Stopped | provider::State::Failed))
    }
}

fn deserialize_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u32, D::Error> {
    match u32::deserialize(deserializer)? {
        format @ ..=FORMAT => Ok(format),
        format => Err(D::Error::custom(format!("it has format {format}, which needs a newer MetaInfer"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_keys_survive_a_round_trip() {
        let instance = serde_json::json!({
            "name": "n", "id": "i", "zone": "z", "gpu": "4090", "price": 1.5, "precious": true, "is_owned": true,
            "deadline_at": 1, "missed_deadlines": 2, "suspended_until": 3, "seen": "running", "seen_since": 4,
            "asked": {"call": "start", "at": 5, "accepted": true}, "starts": 6, "failures": 7, "failing_since": 8,
            "unfit": "no_start", "doomed": true, "retry_at": 9, "clear_at": 10, "refusals": 11,
        });
        let stored = serde_json::json!({
            "format": 1, "tag": "t", "serial": 1, "clock": 2, "host_clock": 3, "wish": "on", "status": "busy",
            "problem": "p", "intent": "list", "instances": [instance], "current": "i",
            "pasted": {"line": "ssh u@h", "dismissed": true, "deadline_at": 4, "off_retry_until": 5},
            "serving": {"misses": 1, "list_at": 2, "answers": 3, "used_at": 4},
            "search": {"not_before": 1, "tried": [], "image_missing": true, "stock_image": true},
            "moves": [1], "letdowns": [{"zone": "z", "gpu": "4090", "price": 1.5, "at": 1}], "setbacks": 2,
            "models_checked_at": 3, "released": ["r"],
        });
        assert_eq!(serde_json::to_value(State::deserialize(&stored).unwrap()).unwrap(), stored);
    }
}
