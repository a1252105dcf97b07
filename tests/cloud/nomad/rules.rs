//! The state machine's rules, one at a time.

use std::time::{Duration, UNIX_EPOCH};

use metainfer_core::cloud::nomad::{Action, Event, Rules, State, Status};
use metainfer_core::cloud::provider::State::{Running, Stopped};
use metainfer_core::cloud::provider::{Error, ErrorKind};

use super::simulated_cloud::{DAY, Defect};
use super::simulation::Host;

/// Drains the history and returns each action's first word, omitting `Wait`, `List` and `Probe`.
fn take_actions(host: &mut Host) -> String {
    let is_significant = |action: &Action| !matches!(action, Action::Wait(_) | Action::List | Action::Probe);
    let actions = host.history.drain(..).filter(is_significant).map(|action| action.to_string());
    actions.map(|action| action.split(' ').next().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
}

/// Steps past the tolerated probe failures.
fn settle_after_outage(host: &mut Host) -> Status {
    host.settle();
    host.settle();
    host.settle()
}

fn inject_defect(host: &mut Host, defect: Defect) {
    host.cloud.machines.last_mut().unwrap().defect = Some(defect);
}

/// Runs 1000 steps, calling `intercept` after each action.
fn run_steps(host: &mut Host, intercept: impl Fn(&mut Host, Action)) {
    for _ in 0..1000 {
        let action = host.step();
        intercept(host, action);
    }
}

/// Offers report no price, stock or image availability, as at AutoDL.
fn create_host_without_offer_details() -> Host {
    let mut host = Host::new(1);
    (host.cloud.has_details, host.cloud.rules.allow_unknown_price) = (false, true);
    host
}

fn lost_reply<T>() -> Result<T, Error> {
    Err(Error::new(ErrorKind::Lost, "an unknown code"))
}

#[test]
fn old_instance_is_restarted_first_and_deleted_last() {
    let mut host = Host::new_serving();
    host.lose_gpu();
    assert_eq!(settle_after_outage(&mut host), Status::Serving);
    assert_eq!(take_actions(&mut host), "start look create set point check delete");
}

#[test]
fn tolerates_two_missed_probes_then_restarts_server() {
    let mut host = Host::new_serving();
    host.cloud.machines.last_mut().unwrap().has_server = false;
    assert_eq!([host.settle(), host.settle()], [Status::Serving; 2]);
    assert_eq!(take_actions(&mut host), "");
    assert_eq!(host.settle(), Status::Serving);
    assert_eq!(take_actions(&mut host), "set point");
}

#[test]
fn falls_back_to_stock_image() {
    let mut host = create_host_without_offer_details();
    host.cloud.zones.iter_mut().for_each(|zone| zone.has_image = false);
    assert_eq!(host.settle(), Status::Serving);
    assert_eq!(host.cloud.created_at.len(), 1);
}

#[test]
fn reports_the_blocking_limit() {
    type Change = fn(&mut Host);
    let limits: [(Change, &str); 7] = [
        (|host| host.cloud.zones.iter_mut().for_each(|zone| zone.price = 2.5), "`max_price`"),
        (|host| host.cloud.zones.iter_mut().for_each(|zone| zone.has_stock = false), "no zone has stock"),
        (|host| host.cloud.has_details = false, "`allow_unknown_price`"),
        (|host| host.cloud.rules.moves_per_day = 1, "`moves_per_day`"),
        (|host| host.cloud.has_quota = true, "`delete_first`"),
        (|host| host.cloud.in_arrears = true, "Arrears"),
        (
            |host| (host.cloud.has_quota, host.cloud.rules.delete_first, host.cloud.has_copies) = (true, true, false),
            "only copy",
        ),
    ];
    for (change, name) in limits {
        let mut host = Host::new_serving();
        host.lose_gpu();
        change(&mut host);
        assert_eq!(settle_after_outage(&mut host), Status::Stuck, "{name}");
        host.assert_problem(name);
        assert_eq!((host.cloud.managed().count(), host.cloud.created_at.len()), (1, 1));
    }
}

#[test]
fn old_instance_is_kept_until_models_are_copied() {
    let mut host = Host::new_serving();
    host.cloud.has_copies = false;
    host.lose_gpu();
    assert_eq!(settle_after_outage(&mut host), Status::Serving);
    assert_eq!(host.cloud.list_states(), [Stopped, Running]);
    host.assert_problem("only copy");
    host.cloud.has_copies = true;
    host.recover();
}

#[test]
fn unreachable_instance_is_restarted_and_never_deleted_first() {
    let mut host = Host::new_serving();
    (host.cloud.has_quota, host.cloud.rules.delete_first) = (true, true);
    inject_defect(&mut host, Defect::Unreachable);
    (0..40).for_each(|_| assert_ne!(host.settle(), Status::Off));
    let actions = take_actions(&mut host);
    assert!(actions.contains("stop start") && !actions.contains("delete"), "{actions}");
}

#[test]
fn zone_of_failed_instance_is_skipped() {
    let mut host = Host::new(1);
    while host.cloud.created_at.is_empty() {
        host.step();
    }
    inject_defect(&mut host, Defect::Broken);
    assert_eq!(host.settle(), Status::Serving);
    assert_eq!(host.cloud.managed().map(|machine| machine.zone).collect::<Vec<_>>(), [1]);
}

#[test]
fn overpriced_zone_is_not_retried_for_a_day() {
    for reply in [Ok(()), lost_reply()] {
        let mut host = create_host_without_offer_details();
        host.cloud.rules.moves_per_day = 9;
        host.cloud.zones.iter_mut().for_each(|zone| zone.price = 2.5);
        run_steps(&mut host, |host, action| {
            if let Action::Stop(_) = action {
                host.event = Event::Called(reply.clone());
            }
        });
        assert_eq!((host.cloud.created_at.len(), host.cloud.managed().count()), (3, 0), "{reply:?}");
    }
}

#[test]
fn instance_that_never_starts_is_replaced_and_never_deleted_first() {
    for (reply, has_quota) in [(Ok(()), false), (lost_reply(), false), (lost_reply(), true)] {
        let mut host = Host::new_serving();
        (host.cloud.has_quota, host.cloud.rules.delete_first) = (has_quota, true);
        host.cloud.machines.last_mut().unwrap().state = Stopped;
        run_steps(&mut host, |host, action| {
            if let Action::Start(_) = action {
                host.cloud.machines.iter_mut().for_each(|machine| machine.transitions.clear());
                host.event = Event::Called(reply.clone());
            }
        });
        let actions = take_actions(&mut host);
        assert!(actions.starts_with("start start start look create"), "{actions}");
        assert_eq!(actions.ends_with("create set point check delete"), !has_quota, "{actions}");
        assert_eq!(actions.contains("delete"), !has_quota, "{actions}");
    }
}

#[test]
fn unknown_create_error_does_not_exhaust_moves_per_day() {
    let mut host = create_host_without_offer_details();
    host.cloud.zones[0].has_stock = false;
    run_steps(&mut host, |host, _| {
        if let Event::Created(reply @ Err(_)) = &mut host.event {
            *reply = lost_reply();
        }
    });
    assert_eq!(take_actions(&mut host), "look create look create set point");
}

#[test]
fn idle_instance_wakes_on_demand_unless_off() {
    let mut host = Host::new_serving();
    host.cloud.rules.idle_timeout = Some(Duration::from_secs(25));
    for response_count in [None, None, None, None, Some(1), Some(2), Some(2), Some(2)] {
        host.cloud.response_count = response_count;
        assert_eq!(host.settle(), Status::Serving);
    }
    assert_eq!(host.settle(), Status::Asleep);
    host.event = Event::Demand;
    assert_eq!(host.settle(), Status::Serving);
    assert_eq!(take_actions(&mut host), "stop start set point");

    for event in [Event::Off, Event::Demand, Event::Start, Event::Tick] {
        host.event = event;
        assert_eq!(host.settle(), Status::Off);
    }
    assert_eq!(take_actions(&mut host), "stop");
}

#[test]
fn backward_clock_jump_causes_no_delay() {
    let mut host = Host::new_serving();
    host.lose_gpu();
    host.cloud.zones.iter_mut().for_each(|zone| zone.has_stock = false);
    assert_eq!(settle_after_outage(&mut host), Status::Stuck);
    host.cloud.zones[1].has_stock = true;
    host.cloud.now -= DAY;
    assert_eq!(settle_after_outage(&mut host), Status::Serving);
}

#[test]
fn rejects_newer_state_and_unexpected_event() {
    let mut stored = serde_json::to_value(State::new(1)).unwrap();
    stored["format"] = 2.into();
    assert!(serde_json::from_value::<State>(stored).unwrap_err().to_string().contains("newer"));
    assert!(State::new(1).step(&Rules::new(1.0), Event::Called(Ok(())), UNIX_EPOCH).is_err());
}

#[test]
fn instance_published_before_crash_is_kept_until_models_are_copied() {
    let mut host = Host::new(1);
    host.cloud.has_copies = false;
    while !matches!(host.step(), Action::Publish(_)) {}
    // The endpoint was written, but the result of `Publish` was never stored.
    (host.event, host.cloud.tunnel) = (Event::Start, None);
    host.lose_gpu();
    assert_eq!(settle_after_outage(&mut host), Status::Serving);
    assert_eq!(host.cloud.list_states(), [Stopped, Running]);
    host.assert_problem("only copy");
}
