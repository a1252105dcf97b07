//! Adopted instances are never deleted, and an instance that cannot serve is not billed indefinitely.

use metainfer_core::cloud::nomad::{Action, Event, Fault, Place, State, Status};
use metainfer_core::cloud::provider::State::{Running, Stopped};
use serde_json::json;

use super::simulated_cloud::{DAY, Defect, Machine};
use super::simulation::{Crash, Host};

const HOUR: u64 = 3600;

fn adopt_instance(host: &mut Host) -> String {
    let machine = host.cloud.add("training run", 0, Running, true);
    (machine.is_adopted, machine.has_models) = (true, true);
    let id = machine.id.clone();
    host.event = Event::On(Some(Place::Instance(id.clone())));
    id
}

fn get_machine<'a>(host: &'a mut Host, id: &str) -> &'a mut Machine {
    host.cloud.machines.iter_mut().find(|machine| machine.id == id).expect("the instance exists")
}

/// Steps for `seconds` and returns the instance-seconds that were billed. `intercept` may replace each reply.
fn run_for(host: &mut Host, seconds: u64, intercept: impl Fn(&mut Host, &Action)) -> u64 {
    let (end, mut billed_seconds) = (host.cloud.now + seconds, 0);
    while host.cloud.now < end {
        let billed_count = host.cloud.managed().filter(|machine| machine.state != Stopped).count() as u64;
        let start = host.cloud.now;
        let action = host.step();
        billed_seconds += billed_count * (host.cloud.now - start);
        intercept(host, &action);
    }
    billed_seconds
}

fn reject_config(host: &mut Host, action: &Action) {
    if let Action::SetUp(_) = action {
        (host.event, host.cloud.tunnel) = (Event::Done(Err(Fault::Elsewhere("unknown key".into()))), None);
    }
}

#[test]
fn failed_adopted_instance_is_stopped_before_replacement_setup_then_released() {
    let mut host = Host::new(1);
    let id = adopt_instance(&mut host);
    get_machine(&mut host, &id).defect = Some(Defect::Broken);
    host.recover();
    assert_eq!(get_machine(&mut host, &id).state, Stopped);
    let replacement = Place::Instance(host.cloud.serving().unwrap().id.clone());
    let find_index = |expected: Action| host.history.iter().position(|action| *action == expected).unwrap();
    assert!(find_index(Action::Stop(id.clone())) < find_index(Action::SetUp(replacement)));

    let machine = get_machine(&mut host, &id);
    (machine.state, machine.is_managed) = (Running, false);
    host.history.clear();
    run_for(&mut host, HOUR, |_, _| {});
    assert!(!host.history.contains(&Action::Stop(id)));
}

#[test]
fn delete_first_skips_adopted_instance() {
    let mut host = Host::new(1);
    (host.cloud.has_quota, host.cloud.rules.delete_first) = (true, true);
    let id = adopt_instance(&mut host);
    host.recover();
    host.lose_gpu();
    run_for(&mut host, HOUR, |_, _| {});
    assert_eq!(get_machine(&mut host, &id).state, Stopped);
    host.assert_problem("is never deleted");
}

#[test]
fn instance_of_unknown_origin_is_not_deleted() {
    let mut host = Host::new(1);
    let id = adopt_instance(&mut host);
    host.recover();
    let mut stored = json!(host.state);
    stored.as_object_mut().unwrap().remove("released").unwrap();
    for key in ["is_owned", "deadline_at", "missed_deadlines", "suspended_until"] {
        stored["instances"][0].as_object_mut().unwrap().remove(key).unwrap();
    }
    (host.state, host.event) = (serde_json::from_value::<State>(stored).unwrap(), Event::Start);
    host.lose_gpu();
    host.recover();
    assert_ne!(host.cloud.serving().unwrap().id, id);
    assert_eq!(get_machine(&mut host, &id).state, Stopped);
}

#[test]
fn failing_instance_stops_at_deadline_and_retries_with_backoff() {
    for defect in [Defect::Broken, Defect::Unreachable] {
        let mut host = Host::new(1);
        host.cloud.rules.moves_per_day = 0;
        let id = adopt_instance(&mut host);
        get_machine(&mut host, &id).defect = Some(defect);
        run_for(&mut host, 10 * 60, |_, _| {});
        assert_eq!(get_machine(&mut host, &id).state, Running);
        run_for(&mut host, 30 * 60, |_, _| {});
        assert_eq!((get_machine(&mut host, &id).state, host.state.status()), (Stopped, Status::Stuck));

        // A restart of the host does not end the suspension.
        host.step_with(Some(Crash::AfterAction), |_, _| {});
        assert_eq!(run_for(&mut host, 30 * 60, |_, _| {}), 0);
        let billed_seconds = run_for(&mut host, DAY, |_, _| {});
        assert!((HOUR..3 * HOUR).contains(&billed_seconds), "{defect:?}: {billed_seconds}");

        get_machine(&mut host, &id).defect = None;
        host.event = Event::On(None);
        assert_eq!(host.settle(), Status::Serving);
    }
}

#[test]
fn rejected_config_stops_both_instances_and_creates_no_third() {
    let mut host = Host::new_serving();
    adopt_instance(&mut host);
    run_for(&mut host, 80 * 60, reject_config);
    assert_eq!(host.cloud.list_states(), [Stopped, Stopped]);
    host.assert_problem("unknown key");
}
