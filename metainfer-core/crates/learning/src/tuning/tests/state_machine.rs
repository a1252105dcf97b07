//! The state machine, without a driver.

use std::time::UNIX_EPOCH;

use serde_json::json;

use super::create_kpi;
use crate::tuning::state_machine::MAX_HISTORY_LENGTH;
use crate::tuning::{Action, Decision, Event, Finding, Goal, Kind, Measurement, Round, Signal, State, Trial, Verdict};

struct Stepper {
    state: State,
    actions: Vec<Action>,
}

impl Stepper {
    fn new(goal: Goal) -> Self {
        let mut stepper = Self { state: State::new("model", goal), actions: Vec::new() };
        assert_eq!(stepper.step(Event::Start), [Action::Establish]);
        stepper.step(Event::Established(create_kpi(100.0)));
        stepper.pull("");
        stepper
    }

    fn step(&mut self, event: Event) -> Vec<Action> {
        (self.state, self.actions) = self.state.step(event, UNIX_EPOCH).unwrap();
        self.actions.clone()
    }

    fn pull(&mut self, knowledge: &str) -> Vec<Action> {
        self.step(Event::Pulled { knowledge: knowledge.into(), last_round: 0 })
    }

    /// Runs a whole round, and returns its decision and actions.
    fn run_round(&mut self, direction: &str, finding: Finding) -> (Decision, Vec<Action>) {
        let actions = self.step(Event::Tried(Trial::new(direction, finding)));
        if actions.last() != Some(&Action::Pull) {
            self.step(Event::Written(0.0));
        }
        self.pull("");
        let Action::Log(decision) = actions[0].clone() else { panic!("{actions:?}") };
        (decision, actions)
    }
}

fn create_finding(gain: f64, is_significant: bool) -> Finding {
    Finding::Measured(Measurement::new(create_kpi(100.0), create_kpi(100.0 * (1.0 + gain)), gain, is_significant))
}

#[test]
fn only_a_significant_gain_of_two_percent_with_valid_kpis_advances() {
    let missing = Finding::Measured(Measurement::new(create_kpi(100.0), create_kpi(f64::NAN), 0.5, true));
    let measured = [(0.019, true), (0.5, false), (-0.3, true), (f64::NAN, true)];
    let unmeasured = [missing, Finding::FailedGate("L0".into()), Finding::Unusable("none".into())];
    for finding in [&measured.map(|(gain, shown)| create_finding(gain, shown))[..], &unmeasured].concat() {
        let mut stepper = Stepper::new(Goal::Throughput);
        assert_eq!(stepper.run_round("idea", finding.clone()).0.verdict, Verdict::Rollback, "{finding:?}");
        assert_eq!((stepper.state.baseline_round(), stepper.state.kpi()), (None, Some(create_kpi(100.0))));
    }
    let mut stepper = Stepper::new(Goal::Throughput);
    assert!(stepper.run_round("idea", create_finding(0.02, true)).1.contains(&Action::PublishWinner(Round(1))));
    assert_eq!((stepper.state.baseline_round(), stepper.state.kpi()), (Some(Round(1)), Some(create_kpi(102.0))));
}

#[test]
fn notes_are_published_for_advances_with_two_signals_and_for_wrong_or_much_slower_candidates() {
    use Signal::{BugFixed, FailedGate, LargeGain, LargeLoss, NewPattern, Streak, WrongAnswers};
    let mut stepper = Stepper::new(Goal::Throughput);
    let rounds: [(_, _, &[Signal], _); 9] = [
        ("a", create_finding(0.03, true), &[NewPattern], "nothing"),
        ("a", create_finding(0.06, true), &[LargeGain], "nothing"),
        ("a", create_finding(0.06, true), &[LargeGain, Streak], "experience"),
        ("b", Finding::FailedGate("L0".into()), &[FailedGate], "nothing"),
        ("b", create_finding(0.03, true), &[NewPattern, BugFixed], "experience"),
        ("c", create_finding(-0.09, false), &[], "nothing"),
        ("c", create_finding(-0.11, true), &[LargeLoss], "issue"),
        ("e", create_finding(-0.30, false), &[], "nothing"),
        ("d", Finding::WrongAnswers("L1".into()), &[FailedGate, WrongAnswers], "issue"),
    ];
    for (direction, finding, signals, expected) in rounds {
        let (decision, actions) = stepper.run_round(direction, finding);
        let written = match actions.last() {
            Some(Action::PublishExperience(..)) => "experience",
            Some(Action::PublishIssue(..)) => "issue",
            _ => "nothing",
        };
        assert_eq!((&decision.signals[..], written), (signals, expected), "{}", decision.iter_id);
    }
    assert_eq!(stepper.state.failed_directions, [json!("c")]);
    for (gain, is_large) in [(0.10, false), (0.12, true)] {
        let signals = Stepper::new(Goal::Latency).run_round("a", create_finding(gain, true)).0.signals;
        assert_eq!(signals.contains(&LargeGain), is_large);
    }
}

#[test]
fn five_rollbacks_change_the_kind_and_exhaustion_waits_for_new_knowledge() {
    let mut stepper = Stepper::new(Goal::Throughput);
    let kinds: Vec<_> = (0..6).map(|_| stepper.run_round("idea", create_finding(0.0, false)).0.kind).collect();
    assert_eq!(kinds, [[Kind::Parameter; 5].as_slice(), &[Kind::NewParameter]].concat());
    for kind in [Kind::Algorithm, Kind::Architecture, Kind::Parameter] {
        assert_eq!(stepper.step(Event::NothingToTry), [Action::Attempt(Round(7), kind)]);
    }
    assert_eq!(stepper.step(Event::NothingToTry), [Action::Wait]);
    assert_eq!(stepper.pull(""), [Action::Wait]);
    assert_eq!(stepper.pull("news"), [Action::Attempt(Round(7), Kind::NewParameter)]);
}

#[test]
fn proposer_that_always_fails_is_not_called_indefinitely() {
    let mut stepper = Stepper::new(Goal::Throughput);
    for _ in 0..20 {
        assert!(!stepper.state.is_waiting());
        stepper.run_round("", Finding::Unusable("it did nothing".into()));
    }
    assert!(stepper.state.is_waiting() && stepper.state.failed_directions.is_empty());
    assert_eq!(stepper.step(Event::Start), [Action::Pull]);
    assert!(matches!(stepper.pull("")[..], [Action::Attempt(Round(21), _)]));
}

#[test]
fn unexpected_event_is_rejected() {
    let error = Stepper::new(Goal::Throughput).state.step(Event::Written(0.0), UNIX_EPOCH).unwrap_err();
    assert!(error.to_string().contains("expected the result of Attempt"), "{error}");
}

#[test]
fn random_events_preserve_the_baseline_restart_and_size_invariants() {
    for seed in 0..2 {
        let (mut random, mut stepper) = (fastrand::Rng::with_seed(seed), Stepper::new(Goal::Throughput));
        let (mut rollbacks, mut forgotten) = (Vec::new(), Vec::new());
        while stepper.state.iteration_count < 600 {
            let before = stepper.state.clone();
            let (gain, is_significant) = (random.f64() * 0.4 - 0.2, random.bool());
            let (event, should_advance) = match (stepper.actions.last().unwrap(), random.u8(..10)) {
                (Action::Attempt(..), 0) => (Event::NothingToTry, false),
                (Action::Attempt(..), choice) => {
                    let finding = if choice == 1 {
                        Finding::WrongAnswers("L1".into())
                    } else {
                        create_finding(gain, is_significant)
                    };
                    let mut trial = Trial::new(format!("idea {}", random.u16(..400)), finding);
                    trial.rival = random.bool().then(|| random.u64(..).to_string());
                    (Event::Tried(trial), choice != 1 && is_significant && gain >= 0.02)
                }
                (Action::Pull | Action::Wait, knowledge) => {
                    (Event::Pulled { knowledge: knowledge.to_string(), last_round: 0 }, false)
                }
                _ => (Event::Written(0.01), false),
            };
            let is_round = matches!(event, Event::Tried(_));
            let actions = stepper.step(event);
            let state = &stepper.state;
            assert_eq!(state.iteration_count, before.iteration_count + u32::from(is_round));
            if should_advance {
                assert!(state.total_gain > before.total_gain);
                assert_eq!(state.baseline_round(), Some(Round(state.iteration_count)));
            } else {
                let baseline = |state: &State| (state.baseline_round(), state.kpi(), state.total_gain);
                assert_eq!(baseline(state), baseline(&before));
                rollbacks.extend(is_round.then_some(Round(state.iteration_count)));
            }
            let get_removed_round = |action: &Action| if let Action::Forget(old) = action { Some(*old) } else { None };
            forgotten.extend(actions.iter().filter_map(get_removed_round));
            if random.u8(..20) == 0 && !state.is_waiting() {
                let (paused, _) = state.step(Event::Pause("stop".into()), UNIX_EPOCH).unwrap();
                let loaded: State = serde_json::from_value(json!(paused)).unwrap();
                assert_eq!(loaded.step(Event::Start, UNIX_EPOCH).unwrap(), (state.clone(), actions));
            }
        }
        let (state, memory) = (&stepper.state, &stepper.state.memory);
        let lengths = [state.failed_directions.len(), memory.failed_once.len(), memory.won.len()];
        assert!(lengths.iter().all(|&length| length <= MAX_HISTORY_LENGTH));
        assert_eq!([state.history.len(), memory.tried_peer_digests.len()], [MAX_HISTORY_LENGTH; 2]);
        rollbacks.retain(|round| round.0 <= 400);
        assert_eq!(forgotten, rollbacks);
    }
}
