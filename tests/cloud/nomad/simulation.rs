//! Randomized simulation of the state machine, with host crashes and injected cloud faults.

use std::collections::HashSet;
use std::mem::{Discriminant, discriminant};
use std::time::{Duration, UNIX_EPOCH};

use metainfer_core::cloud::nomad::{Action, Event, Place, State, Status};
use metainfer_core::cloud::provider::State::{Failed, Running, Stopped};

use super::simulated_cloud::{Defect, MAX_PRICE, Machine, SimulatedCloud};

/// The point in a step at which the host crashes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Crash {
    BeforeSave,
    BeforeAction,
    AfterAction,
}

pub const CRASHES: [Crash; 3] = [Crash::BeforeSave, Crash::BeforeAction, Crash::AfterAction];

pub struct Host {
    pub cloud: SimulatedCloud,
    pub state: State,
    pub event: Event,
    pub history: Vec<Action>,
}

impl Host {
    /// The account has unmanaged instances, whose names equal or resemble the nomad's.
    pub fn new(seed: u64) -> Self {
        let mut cloud = SimulatedCloud::new(seed);
        let names = ["metainfer-0000002a-1", "metainfer-0000002b-2", "metainfer-0000002a-x"];
        for name in names.into_iter().take(1 + seed as usize % 3) {
            let state = if cloud.rng.bool() { Running } else { Stopped };
            cloud.add(name, 0, state, false);
        }
        Self { cloud, state: State::new(0x2a), event: Event::Start, history: Vec::new() }
    }

    /// A host that has one serving instance, and an empty history.
    pub fn new_serving() -> Self {
        let mut host = Self::new(1);
        host.recover();
        host.history.clear();
        host
    }

    pub fn step(&mut self) -> Action {
        self.step_with(None, |_, _| {})
    }

    /// Runs one step and returns its action.
    pub fn step_with(
        &mut self,
        crash: Option<Crash>,
        before_action: impl FnOnce(&mut SimulatedCloud, &Action),
    ) -> Action {
        let event = std::mem::replace(&mut self.event, Event::Start);
        let (wakes, has_listed) = (matches!(event, Event::On(_)), matches!(event, Event::Listed(Ok(_))));
        let wakes = wakes || event == Event::Demand && self.state.status() == Status::Asleep;
        let now = UNIX_EPOCH + Duration::from_secs(self.cloud.now);
        let (state, mut actions) = self.state.step(&self.cloud.rules, event, now).unwrap();
        let action = actions.pop().unwrap();
        if crash != Some(Crash::BeforeSave) {
            self.state = state;
            if actions.contains(&Action::Disconnect) {
                (self.cloud.tunnel, self.cloud.must_be_stopped) = (None, true);
            }
            self.cloud.must_be_stopped &= !wakes;
            if has_listed && matches!(action, Action::Wait(_)) {
                self.assert_billing_invariants();
            }
            before_action(&mut self.cloud, &action);
            if crash != Some(Crash::BeforeAction) {
                self.event = self.cloud.perform(&action);
                self.history.push(action.clone());
            }
        }
        if crash.is_some() {
            (self.event, self.cloud.tunnel) = (Event::Start, None);
        }
        action
    }

    fn assert_billing_invariants(&self) {
        let status = self.state.status();
        let is_known = |machine: &&Machine| !machine.may_run_unnoticed && machine.skips_listing.is_none();
        let known = self.cloud.managed().filter(is_known).filter(|_| status != Status::Busy);
        let billed: Vec<_> =
            known.filter(|machine| !matches!(machine.state, Stopped | Failed) || machine.will_run()).collect();
        let is_overpriced = |machine: &&Machine| machine.price > MAX_PRICE && machine.state == Running;
        assert!(!billed.iter().any(is_overpriced), "an instance runs above `max_price`");
        let max_count = if matches!(status, Status::Off | Status::Asleep) { 0 } else { 1 };
        assert!(billed.len() <= max_count, "an instance was leaked: it pays for {} while {status:?}", billed.len());
    }

    /// Steps until the machine waits with a status other than busy.
    pub fn settle(&mut self) -> Status {
        for _ in 0..1000 {
            if matches!(self.step(), Action::Wait(_)) && self.state.status() != Status::Busy {
                return self.state.status();
            }
        }
        panic!("it never settles: {:?}", self.state);
    }

    /// Advances time until one instance serves and every other is adopted and stopped.
    pub fn recover(&mut self) {
        for round in 0..20 {
            let is_serving = self.settle() == Status::Serving && self.cloud.serving().is_some();
            let is_kept = |machine: &&Machine| machine.is_adopted && machine.state == Stopped;
            if is_serving && self.cloud.managed().filter(|machine| !is_kept(machine)).count() == 1 {
                return;
            }
            self.cloud.advance(Duration::from_secs(if round < 4 { 1200 } else { 6 * 3600 }));
        }
        assert!(self.cloud.serving().is_some(), "it did not get back to serving: {:?}", self.state.problem());
        panic!("an instance was leaked: {:?}", self.cloud.managed().collect::<Vec<_>>());
    }

    #[track_caller]
    pub fn assert_problem(&self, part: &str) {
        crate::assert_contains(self.state.problem().unwrap(), part);
    }

    /// Stops the managed instances and leaves their zones out of stock.
    pub fn lose_gpu(&mut self) {
        for machine in self.cloud.machines.iter_mut().filter(|machine| machine.is_managed) {
            (machine.state, self.cloud.zones[machine.zone].has_stock) = (Stopped, false);
        }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let last = self.history.iter().rev().take(40).rev();
            last.for_each(|action| eprintln!("{action}"));
            eprintln!("{:?}\n{:?}", self.cloud, self.state);
        }
    }
}

fn inject_fault(cloud: &mut SimulatedCloud, next: &Action) {
    let (zone, kind, random_bool) = (cloud.rng.usize(..3), cloud.rng.u8(..50), cloud.rng.bool());
    // No client can handle a price change between the offer and the create call.
    let may_reprice = matches!(next, Action::Wait(_) | Action::List);
    match kind {
        0..=2 => cloud.zones[zone].has_stock = random_bool,
        3 => cloud.in_arrears = !cloud.in_arrears && random_bool,
        4 => cloud.has_copies = random_bool,
        5 if may_reprice => cloud.zones[zone].price = if random_bool { 2.01 } else { MAX_PRICE },
        _ => {}
    }
    let count = cloud.managed().count();
    let index = cloud.rng.usize(..count.max(1));
    let Some(machine) = cloud.machines.iter_mut().filter(|machine| machine.is_managed).nth(index) else { return };
    let is_stable = machine.state == Running && machine.transitions.is_empty();
    match kind {
        6..=8 if is_stable && machine.has_models => {
            (machine.state, cloud.zones[machine.zone].has_stock) = (Stopped, false)
        }
        9 => machine.has_server = false,
        10 if random_bool => machine.defect = Some(if zone == 0 { Defect::Unreachable } else { Defect::Broken }),
        11 => machine.skips_listing = machine.skips_listing.or(Some(true)),
        12 if may_reprice && zone == 0 => machine.price = 3.0,
        13 if machine.state == Stopped && zone == 0 => machine.transitions = vec![(cloud.now, None)],
        _ => {}
    }
}

#[derive(Default)]
struct Stats {
    crashes: HashSet<(Discriminant<Action>, Crash)>,
    moves: usize,
    deleted_first: u32,
}

fn simulate(seed: u64, stats: &mut Stats) {
    let mut host = Host::new(seed);
    let mut rng = host.cloud.rng.fork();
    let cloud = &mut host.cloud;
    (cloud.has_details, cloud.has_quota) = (rng.u8(..4) > 0, rng.u8(..3) == 0);
    (cloud.rules.delete_first, cloud.rules.moves_per_day) = (rng.bool(), rng.u32(1..6));
    cloud.rules.allow_unknown_price = !cloud.has_details || rng.bool();
    cloud.rules.idle_timeout = (rng.u8(..8) == 0).then_some(Duration::from_secs(30));
    (cloud.rules.settle, cloud.rules.boot) = (Duration::from_secs(30), Duration::from_secs(100));
    (cloud.rules.poll, cloud.failure_rate, cloud.response_count) =
        (Duration::from_secs(8), [0.0, 0.1, 0.3][rng.usize(..3)], Some(0));
    for zone in &mut cloud.zones {
        (zone.has_image, zone.price) = (rng.bool(), [1.5, MAX_PRICE, 2.5][rng.usize(..3)]);
    }
    if rng.bool() {
        let adopted = cloud.add("yesterday", 0, if rng.bool() { Running } else { Stopped }, true);
        (adopted.has_models, adopted.is_adopted) = (true, true);
        host.event = Event::On(Some(Place::Instance(adopted.id.clone())));
        host.cloud.zones[0].has_stock = rng.bool();
        host.step();
    }

    let crash_rate = [0.0, 0.03, 0.15][rng.usize(..3)];
    for _ in 0..rng.usize(20..140) {
        match rng.u8(..150) {
            0 => host.event = Event::Off,
            1 | 2 => host.event = Event::On(None),
            3 if !matches!(host.state.status(), Status::Busy | Status::Stuck) => host.event = Event::Demand,
            _ => {}
        }
        let crash = (rng.f64() < crash_rate).then(|| CRASHES[rng.usize(..3)]);
        let action = host.step_with(crash, inject_fault);
        if let Some(crash) = crash {
            stats.crashes.insert((discriminant(&action), crash));
            host.cloud.advance(Duration::from_secs([0, 5, 600][rng.usize(..3)]));
            if rng.u8(..16) == 0 {
                host.state = serde_json::from_str(&serde_json::to_string(&host.state).unwrap()).unwrap();
            }
        }
    }

    // Fault injection ends. Without a quota, defects remain and only one zone is made available.
    let cloud = &mut host.cloud;
    (cloud.failure_rate, cloud.in_arrears, cloud.has_copies, cloud.response_count) = (0.0, false, true, None);
    host.step_with(Some(Crash::AfterAction), |_, _| {});
    let cloud = &mut host.cloud;
    (cloud.zones[2].has_stock, cloud.zones[2].price) = (true, 1.5);
    cloud.machines.iter_mut().for_each(|machine| machine.skips_listing = machine.skips_listing.and(Some(false)));
    cloud.rules.moves_per_day = cloud.rules.moves_per_day.max(3);
    for machine in cloud.machines.iter_mut().filter(|machine| machine.is_managed && cloud.has_quota) {
        let is_deletable = cloud.rules.delete_first && !machine.is_adopted;
        machine.defect = machine.defect.filter(|defect| *defect == Defect::Broken && is_deletable);
        if !is_deletable {
            (machine.price, cloud.zones[machine.zone].has_stock) = (1.5, true);
        }
    }
    if rng.u8(..8) == 0 {
        host.event = Event::Off;
        host.settle();
        host.cloud.advance(Duration::from_secs(1200));
        host.event = Event::Start;
        assert_eq!(host.settle(), Status::Off);
        let is_off = |machine: &Machine| matches!(machine.state, Stopped | Failed);
        assert!(host.cloud.managed().all(is_off), "an instance was leaked while off");
    }
    if host.cloud.must_be_stopped {
        host.event = Event::On(None);
    }
    host.recover();
    stats.moves += host.cloud.created_at.len().saturating_sub(1);
    stats.deleted_first += host.cloud.deleted_first;
}

#[test]
fn random_faults_keep_invariants_and_converge_to_one_serving_instance() {
    let mut stats = Stats::default();
    for seed in 0..10_000 {
        let run = std::panic::AssertUnwindSafe(|| simulate(seed, &mut stats));
        assert!(std::panic::catch_unwind(run).is_ok(), "with the seed {seed}");
    }
    println!("{} further instances were made, and {} deleted first", stats.moves, stats.deleted_first);
    // Wait, List, FindOffers, Create, Start, Stop, Delete, CheckModels, SetUp, Publish and Probe.
    assert_eq!(stats.crashes.len(), 11 * CRASHES.len());
    assert!(stats.moves > 2000 && stats.deleted_first > 100, "too few faults were injected");
}

#[test]
fn migration_survives_crash_at_every_step() {
    for (has_quota, crash) in [false, true].into_iter().flat_map(|one| CRASHES.map(|crash| (one, crash))) {
        for at in 0.. {
            let mut host = Host::new(7);
            (host.cloud.has_quota, host.cloud.rules.delete_first) = (has_quota, has_quota);
            host.recover();
            host.lose_gpu();
            (0..at).for_each(|_| drop(host.step()));
            if host.cloud.serving().is_some() && host.state.status() == Status::Serving {
                assert!(at > 20);
                break;
            }
            host.step_with(Some(crash), |_, _| {});
            host.recover();
            assert_eq!(host.cloud.created_at.len(), 2, "after a crash {crash:?} at step {at}");
        }
    }
}
