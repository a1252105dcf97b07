//! An in-memory cloud that executes the state machine's actions and panics on an invariant violation. Invariants are
//! checked against the cloud's actual state, never the state machine's view of it.

use std::time::Duration;

use fastrand::Rng;
use metainfer_core::cloud::nomad::{Action, Event, Fault, Place, Rules};
use metainfer_core::cloud::provider::State::{Failed, Running, Starting, Stopped, Stopping};
use metainfer_core::cloud::provider::{Error, ErrorKind, Instance, Offer, State};

pub const MAX_PRICE: f64 = 2.0;
pub const DAY: u64 = 86_400;
pub const ZONES: [&str; 3] = ["a", "b", "c"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Defect {
    Broken,
    Unreachable,
}

#[derive(Debug)]
pub struct Machine {
    pub id: String,
    pub name: String,
    pub zone: usize,
    pub price: f64,
    pub is_managed: bool,
    /// It was passed to `go --instance`.
    pub is_adopted: bool,
    pub state: State,
    /// Scheduled `(time, state)` transitions. `None` is deletion.
    pub transitions: Vec<(u64, Option<State>)>,
    pub listed_from: u64,
    /// It was listed late or a call on it failed, so the billing invariants exempt it.
    pub may_run_unnoticed: bool,
    pub skips_listing: Option<bool>,
    pub defect: Option<Defect>,
    pub has_server: bool,
    pub has_models: bool,
    /// Whether a start, or `up`, has failed since it last served.
    pub start_failed: bool,
    pub setup_failed: bool,
}

impl Machine {
    pub fn will_run(&self) -> bool {
        self.transitions.iter().any(|(_, state)| *state == Some(Running))
    }

    pub fn is_healthy(&self) -> bool {
        self.state == Running && self.has_server && self.defect.is_none()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Zone {
    pub has_stock: bool,
    pub has_image: bool,
    pub price: f64,
}

#[derive(Debug)]
pub struct SimulatedCloud {
    pub rng: Rng,
    pub rules: Rules,
    /// In seconds.
    pub now: u64,
    pub machines: Vec<Machine>,
    pub zones: [Zone; 3],
    /// Whether offers report price, stock and image availability.
    pub has_details: bool,
    /// Whether the account is limited to one instance.
    pub has_quota: bool,
    pub in_arrears: bool,
    pub has_copies: bool,
    /// The probability that a call is lost or rejected, or that a new machine is defective.
    pub failure_rate: f64,
    pub response_count: Option<u64>,
    pub tunnel: Option<String>,
    pub endpoint: Option<String>,
    /// Set by `nomad off` or the idle timeout.
    pub must_be_stopped: bool,
    pub created_at: Vec<u64>,
    pub deleted_first: u32,
    just_probed: Option<String>,
    copies_seen: bool,
    limit_seen: bool,
}

fn provider_error<T>(kind: ErrorKind) -> Result<T, Error> {
    Err(Error::new(kind, format!("{kind:?}")))
}

impl SimulatedCloud {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            rules: Rules::new(MAX_PRICE),
            now: 1_800_000_000,
            machines: Vec::new(),
            zones: [Zone { has_stock: true, has_image: true, price: 1.5 }; 3],
            has_details: true,
            has_quota: false,
            in_arrears: false,
            has_copies: true,
            failure_rate: 0.0,
            response_count: None,
            tunnel: None,
            endpoint: None,
            must_be_stopped: false,
            created_at: Vec::new(),
            deleted_first: 0,
            just_probed: None,
            copies_seen: false,
            limit_seen: false,
        }
    }

    pub fn add(&mut self, name: &str, zone: usize, state: State, is_managed: bool) -> &mut Machine {
        self.machines.push(Machine {
            id: format!("i-{:x}", self.rng.u64(..)),
            name: name.to_owned(),
            zone,
            price: self.zones[zone].price,
            is_managed,
            is_adopted: false,
            state,
            transitions: Vec::new(),
            listed_from: 0,
            may_run_unnoticed: false,
            skips_listing: None,
            defect: None,
            has_server: false,
            has_models: false,
            start_failed: false,
            setup_failed: false,
        });
        self.machines.last_mut().unwrap()
    }

    pub fn managed(&self) -> impl Iterator<Item = &Machine> {
        self.machines.iter().filter(|machine| machine.is_managed)
    }

    pub fn list_states(&self) -> Vec<State> {
        self.managed().map(|machine| machine.state).collect()
    }

    /// The machine that currently serves requests.
    pub fn serving(&self) -> Option<&Machine> {
        self.managed().find(|machine| {
            machine.is_healthy() && Some(&machine.id) == self.endpoint.as_ref() && self.tunnel == self.endpoint
        })
    }

    pub fn advance(&mut self, time: Duration) {
        self.now += time.as_secs();
        let now = self.now;
        self.machines.retain_mut(|machine| {
            while machine.transitions.first().is_some_and(|(at, _)| *at <= now) {
                let Some(state) = machine.transitions.remove(0).1 else { return false };
                (machine.state, machine.has_server) = (state, false);
            }
            true
        });
    }

    fn should_fail(&mut self) -> bool {
        self.rng.f64() < self.failure_rate
    }

    fn find(&self, id: &str) -> Option<usize> {
        let index = self.machines.iter().position(|machine| machine.id == id)?;
        assert!(self.machines[index].is_managed, "an unmanaged instance was modified");
        Some(index)
    }

    pub fn perform(&mut self, action: &Action) -> Event {
        match action {
            Action::Wait(pause) => {
                self.just_probed = None;
                self.advance(*pause);
                Event::Tick
            }
            Action::List => Event::Listed(self.list()),
            Action::FindOffers { .. } if self.should_fail() => Event::Offers(provider_error(ErrorKind::Unavailable)),
            Action::FindOffers { stock_image, .. } => Event::Offers(Ok(self.offers(*stock_image))),
            Action::Create { name, offer, .. } => {
                let zone = ZONES.iter().position(|zone| *zone == offer.zone).unwrap();
                let allows_unknown_price = !self.has_details && self.rules.allow_unknown_price;
                let is_affordable = self.zones[zone].price <= MAX_PRICE;
                assert!(is_affordable || allows_unknown_price, "an instance was created above `max_price`");
                assert!(!self.must_be_stopped, "an instance was made while off");
                Event::Created(self.send(|cloud| cloud.create(name, zone, offer.own_image)))
            }
            Action::Start(id) => self.change(id, Self::start),
            Action::Stop(id) => self.change(id, Self::stop),
            Action::Delete(id) => self.change(id, Self::delete),
            Action::CheckModels => {
                self.copies_seen = self.has_copies;
                Event::Done(if self.has_copies { Ok(()) } else { Err(Fault::Elsewhere("no copy".into())) })
            }
            Action::SetUp(Place::Instance(id)) => Event::Done(self.set_up(id)),
            Action::Publish(Place::Instance(id)) => match self.find(id).map(|index| &mut self.machines[index]) {
                Some(machine) if machine.is_healthy() => {
                    self.endpoint = Some(id.clone());
                    Event::Done(Ok(()))
                }
                machine => {
                    machine.into_iter().for_each(|machine| machine.setup_failed = true);
                    Event::Done(Err(Fault::Unreachable("gone".into())))
                }
            },
            Action::Probe => {
                let is_lost = self.should_fail();
                self.just_probed = self.serving().filter(|_| !is_lost).map(|machine| machine.id.clone());
                let Some(index) = self.just_probed.as_ref().and_then(|id| self.find(id)) else {
                    return Event::Missed("timeout".into());
                };
                let machine = &mut self.machines[index];
                (machine.has_models, machine.start_failed, machine.setup_failed) = (true, false, false);
                self.limit_seen = false;
                Event::Healthy(self.response_count)
            }
            other => panic!("unexpected action: {other}"),
        }
    }

    fn list(&mut self) -> Result<Vec<Instance>, Error> {
        if self.should_fail() {
            return provider_error(ErrorKind::Unavailable);
        }
        let mut list = Vec::new();
        for machine in self.machines.iter_mut().filter(|machine| machine.listed_from <= self.now) {
            if machine.skips_listing == Some(true) {
                machine.skips_listing = Some(false);
                continue;
            }
            // As at AutoDL, listings and offers name zones and GPUs differently.
            let zone = ZONES[machine.zone].to_uppercase();
            let mut instance = Instance::new(&machine.id, &machine.name, machine.state, zone);
            (instance.gpu, instance.price) = (Some("RTX 4090".into()), Some(machine.price));
            list.push(instance);
        }
        Ok(list)
    }

    fn offers(&self, stock_image: bool) -> Vec<Offer> {
        let offer = |(name, zone): (&str, &Zone)| {
            let own_image = !stock_image && (zone.has_image || !self.has_details);
            let mut offer = Offer::new(name, "4090", if own_image { "own" } else { "stock" });
            offer.own_image = own_image;
            (offer.price, offer.in_stock) =
                (self.has_details.then_some(zone.price), self.has_details.then_some(zone.has_stock));
            offer
        };
        ZONES.into_iter().zip(&self.zones).map(offer).collect()
    }

    /// The request may be rejected or lost, and the reply may be lost.
    fn send<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<T, Error> {
        match self.should_fail().then(|| self.rng.u8(..4)) {
            None => call(self),
            Some(0) => provider_error(ErrorKind::Unavailable),
            Some(1) => provider_error(ErrorKind::Lost),
            Some(_) => {
                let _ = call(self);
                provider_error(ErrorKind::Lost)
            }
        }
    }

    fn change(&mut self, id: &str, call: fn(&mut Self, usize) -> Result<(), Error>) -> Event {
        let Some(index) = self.find(id) else { return Event::Called(provider_error(ErrorKind::NotFound)) };
        let reply = self.send(|cloud| call(cloud, index));
        self.machines[index].may_run_unnoticed |= reply.is_err();
        Event::Called(reply)
    }

    /// Schedules a transition, which the listing reflects only after a delay.
    fn schedule(&mut self, index: usize, from: &[State], intermediate: State, to: Option<State>) -> Result<(), Error> {
        let (machine, begin) = (&mut self.machines[index], self.now + self.rng.u64(..8));
        if !from.contains(&machine.state) || !machine.transitions.is_empty() {
            return provider_error(ErrorKind::WrongState);
        }
        machine.transitions = vec![(begin, Some(intermediate)), (begin + self.rng.u64(..8), to)];
        Ok(())
    }

    fn create(&mut self, name: &str, zone: usize, own_image: bool) -> Result<String, Error> {
        if self.in_arrears {
            return provider_error(ErrorKind::Arrears);
        } else if self.has_quota && self.managed().count() > 0 {
            self.limit_seen = true;
            return provider_error(ErrorKind::InstanceLimit);
        } else if !self.zones[zone].has_stock {
            return provider_error(ErrorKind::NoStock);
        } else if own_image && !self.zones[zone].has_image {
            return provider_error(ErrorKind::MissingImage);
        }
        self.created_at.push(self.now);
        let today = self.created_at.iter().filter(|&&at| self.now < at + DAY).count();
        assert!(today <= self.rules.moves_per_day as usize, "too many moves in a day");
        let (now, lag, fault) = (self.now, self.rng.u64(..8), self.should_fail().then(|| self.rng.u8(..5)));
        let machine = self.add(name, zone, Starting, true);
        (machine.listed_from, machine.transitions) = (now + lag, vec![(now + 10, Some(Running))]);
        match fault {
            None => {}
            Some(0) => machine.defect = Some(Defect::Broken),
            Some(1) => machine.defect = Some(Defect::Unreachable),
            Some(2) => machine.transitions = vec![(now + 10, Some(Failed))],
            Some(3) => machine.transitions.clear(),
            Some(_) => (machine.listed_from, machine.may_run_unnoticed) = (now + 1000, true),
        }
        Ok(machine.id.clone())
    }

    fn start(&mut self, index: usize) -> Result<(), Error> {
        let machine = &mut self.machines[index];
        assert!(machine.price <= MAX_PRICE, "an instance was started above `max_price`");
        assert!(!self.must_be_stopped, "an instance was started while off");
        if self.in_arrears {
            return provider_error(ErrorKind::Arrears);
        } else if !self.zones[machine.zone].has_stock {
            machine.start_failed = true;
            return provider_error(ErrorKind::NoStock);
        }
        self.schedule(index, &[Stopped], Starting, Some(Running))
            .inspect_err(|_| self.machines[index].start_failed = true)
    }

    fn stop(&mut self, index: usize) -> Result<(), Error> {
        let machine = &self.machines[index];
        let has_cause = self.must_be_stopped || machine.price > MAX_PRICE || machine.setup_failed;
        let is_serving = self.serving().is_some_and(|serving| serving.id == machine.id);
        assert!(has_cause || !is_serving, "the serving instance was stopped");
        self.schedule(index, &[Running, Starting], Stopping, Some(Stopped))
    }

    fn delete(&mut self, index: usize) -> Result<(), Error> {
        let machine = &self.machines[index];
        assert!(!machine.is_adopted, "an adopted instance was deleted");
        if machine.has_models {
            assert!(self.copies_seen, "a model's only copy was deleted");
            if self.just_probed.as_ref().is_none_or(|id| *id == machine.id) {
                assert!(machine.start_failed || machine.price > MAX_PRICE, "the last working instance was deleted");
                assert!(self.rules.delete_first, "it deleted first without permission");
                assert!(self.limit_seen, "it deleted first without need");
                self.deleted_first += 1;
            }
        }
        self.schedule(index, &[Stopped, Failed], State::Other, None)
    }

    fn set_up(&mut self, id: &str) -> Result<(), Fault> {
        self.just_probed = None;
        let (should_fail, Some(index)) = (self.should_fail(), self.find(id)) else {
            return Err(Fault::Unreachable("gone".into()));
        };
        let machine = &mut self.machines[index];
        assert!(machine.price <= MAX_PRICE, "an instance was used above `max_price`");
        if should_fail || machine.state != Running || machine.defect == Some(Defect::Unreachable) {
            machine.setup_failed = true;
            return Err(Fault::Unreachable("no route".into()));
        } else if machine.defect == Some(Defect::Broken) {
            (machine.setup_failed, machine.start_failed) = (true, true);
            return Err(Fault::Broken("no GPU".into()));
        }
        (machine.has_server, self.tunnel) = (true, Some(id.to_owned()));
        Ok(())
    }
}
