//! The state machine, without I/O or a clock.

use std::time::{Duration, UNIX_EPOCH};

use crate::evolution::{Action, Caps, Cost, EntryReason, Event, Outcome, Phase, State};

const COST: Cost = Cost { seconds: 10.0, spend: 2.0 };

/// Simulates a race whose attempts cycle through the results in `passes`, and lists the actions.
fn simulate(mut state: State, caps: &Caps, passes: &[bool]) -> (State, Vec<String>) {
    let (mut event, mut passes, mut trace) = (Event::Start, passes.iter().cycle(), Vec::new());
    loop {
        let (next, actions) = state.step(event, caps, UNIX_EPOCH).unwrap();
        state = serde_json::from_str(&serde_json::to_string(&next).unwrap()).unwrap();
        assert_eq!(state.step(Event::Start, caps, UNIX_EPOCH).unwrap(), (next, actions.clone()), "a restart differs");
        trace.extend(actions.iter().filter_map(|action| match action {
            Action::Attempt(round) => Some(format!("{round} {}", round.phase)),
            Action::PublishDraft(_) => Some("draft".into()),
            Action::PublishIssue(_) => Some("issue".into()),
            Action::Claim(_) => Some("claim".into()),
            Action::Log(decision) => Some(decision.verdict.to_string()),
            _ => None,
        }));
        event = match actions.last() {
            None => return (state, trace),
            Some(Action::Pull) => Event::Open { knowledge: "commit".into(), last_round: 0 },
            Some(Action::Attempt(_)) if passes.next() == Some(&true) => Event::Passed(COST),
            Some(Action::Attempt(_)) => Event::Failed("wrong".into(), COST),
            Some(Action::Claim(_)) => Event::Won("me".into()),
            Some(_) => Event::Finished,
        };
    }
}

fn create_initial_state() -> State {
    State::new("model", EntryReason::CoverageFail)
}

fn apply_events(state: State, events: impl IntoIterator<Item = Event>) -> (State, Vec<Action>) {
    let step = |(state, _): (State, _), event| state.step(event, &Caps::default(), UNIX_EPOCH).unwrap();
    events.into_iter().fold((state, Vec::new()), step)
}

fn create_open_event(last_round: u32) -> Event {
    Event::Open { knowledge: "commit".into(), last_round }
}

#[test]
fn pass_with_open_source_is_a_draft_until_verified() {
    let (state, trace) = simulate(create_initial_state(), &Caps::default(), &[true]);
    let (attempt, verify) = ("evo-001 attempt_with_opensource", "evo-002 verify_without_opensource");
    assert_eq!(trace, [attempt, "draft", "ADVANCE", verify, "claim", "DONE"]);
    assert_eq!((state.outcome, state.rounds, state.history.len()), (Some(Outcome::Won), 2, 2));
    assert!(state.is_finished());
}

#[test]
fn manual_start_can_win_in_one_round_and_its_failure_is_not_counted() {
    let manual = || State::new("model", EntryReason::Manual);
    let first = "evo-001 attempt_without_opensource";
    assert_eq!(simulate(manual(), &Caps::default(), &[true]).1, [first, "claim", "DONE"]);
    let (state, trace) = simulate(manual(), &Caps::default(), &[false]);
    assert_eq!(trace[..5], [first, "ADVANCE", "evo-002 attempt_with_opensource", "issue", "RETRY"]);
    assert_eq!((state.outcome, state.rounds), (Some(Outcome::GaveUp), 4));
    assert_eq!(trace[trace.len() - 2..], ["issue", "PAUSE"]);
}

#[test]
fn only_consecutive_failures_with_open_source_count() {
    let (state, trace) =
        simulate(create_initial_state(), &Caps::default(), &[false, false, true, false, false, false, true, true]);
    assert_eq!((state.outcome, state.rounds), (Some(Outcome::Won), 8));
    assert_eq!(trace.iter().filter(|action| *action == "issue").count(), 5);
}

#[test]
fn each_limit_ends_a_cycle_of_passes_and_failures() {
    let defaults = Caps::default();
    let time = Caps { time: Duration::from_secs(45), ..defaults };
    for (caps, rounds, limit) in
        [(defaults, 12, "round limit"), (time, 5, "time"), (Caps { spend: 6.0, ..defaults }, 3, "spend")]
    {
        let (state, _) = simulate(create_initial_state(), &caps, &[true, false]);
        assert_eq!((state.outcome, state.rounds), (Some(Outcome::GaveUp), rounds));
        assert!(state.diagnosis_notes.contains(limit) && state.diagnosis_notes.ends_with("wrong"), "{state:?}");
    }
}

#[test]
fn the_entry_reason_overrides_the_phase_only_before_the_first_round() {
    let mut state = create_initial_state();
    state.phase = Phase::VerifyWithoutOpenSource;
    assert_eq!(simulate(state.clone(), &Caps::default(), &[true]).1[0], "evo-001 attempt_with_opensource");
    state.evo_round = 4;
    assert_eq!(simulate(state, &Caps::default(), &[true]).1[0], "evo-005 verify_without_opensource");
}

#[test]
fn peer_victory_ends_the_race_before_during_or_after_an_attempt() {
    let events = [Event::Start, create_open_event(0), Event::Passed(COST)];
    for reached in 1..=events.len() {
        let events = events[..reached].iter().cloned().chain([Event::Lost("peer".into())]);
        let (state, actions) = apply_events(State::new("model", EntryReason::Manual), events);
        assert_eq!(actions.last(), Some(&Action::Finish(Outcome::Lost)));
        assert_eq!(state.winner.as_deref(), Some("peer"));
    }
}

#[test]
fn revoked_claim_retries_with_open_source_and_an_unused_round_number() {
    let events = [Event::Start, create_open_event(0), Event::Passed(COST), Event::Revoked, create_open_event(7)];
    let (state, _) = apply_events(State::new("model", EntryReason::Manual), events);
    assert_eq!((state.evo_round, state.phase, state.open_source_switch), (8, Phase::AttemptWithOpenSource, true));
}

#[test]
fn pause_preserves_the_state_and_a_victory_requires_a_claim() {
    let (attempting, _) = apply_events(create_initial_state(), [Event::Start, create_open_event(0)]);
    let (paused, actions) = apply_events(attempting.clone(), [Event::Pause("no quota".into())]);
    assert_eq!(paused, attempting);
    assert!(matches!(&actions[..], [Action::Log(line)] if line.timestamp == "1970-01-01T00:00:00Z"));
    let error = attempting.step(Event::Won("me".into()), &Caps::default(), UNIX_EPOCH).unwrap_err();
    assert!(error.to_string().contains("expected the result of Attempt"), "{error}");
}
