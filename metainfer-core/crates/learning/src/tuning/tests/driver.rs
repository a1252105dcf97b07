//! The driver: persisted files, pushed notes, and recovery after restarts.

use std::collections::BTreeSet;
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use metainfer_knowledge::Source;
use serde_json::{Value, json};

use super::{Fleet, MockProposer, create_kpi, create_server};
use crate::testing::write_file;
use crate::tuning::store::Store;
use crate::tuning::{Build, End, Progress, TuneError, Verdict};

/// A large gain, wrong outputs, and a small gain.
const ROUND_SPEEDS: [(u32, u32); 3] = [(1, 200), (2, 0), (3, 206)];

#[test]
fn advances_push_patches_and_chinese_notes_that_leak_no_held_out_case() {
    let fleet = Fleet::new();
    let tuner = fleet.join("a");
    let ending = tuner.run(&mut MockProposer::from_speeds(&ROUND_SPEEDS)).unwrap();
    assert_eq!((ending.end, ending.rounds, ending.baseline_kpi), (End::NothingLeft, 3, create_kpi(206.0)));
    assert_eq!(Build::Server(Source::read(ending.server.unwrap()).unwrap()), create_server(206));
    assert_eq!(tuner.read_log(), ["iter-001 ADVANCE", "iter-002 ROLLBACK", "iter-003 ADVANCE"]);

    let pushed = tuner.read_pushed_files();
    let find_files = |directory: &str, suffix: &str| -> Vec<&String> {
        let matching = pushed.iter().filter(|(path, _)| path.contains(directory) && path.ends_with(suffix));
        matching.map(|(_, text)| text).collect()
    };
    let files = [find_files("fleet/a/", ".md"), find_files("07_", ".md"), find_files("07_", ".patch")];
    assert_eq!(files.map(|files| files.len()), [3, 1, 2]);
    assert!(find_files("07_", "iter-003.patch")[0].contains("-200\n+206\n"));
    let [experience] = find_files("06_", ".md")[..] else { panic!("expected one experience note") };
    assert!(experience.contains("## Δ from iter-001\n\n心得") && experience.contains("吞吐 200.0"));
    let [issue] = find_files("08_", ".md")[..] else { panic!("expected one issue") };
    assert!(issue.contains("critical") && issue.contains("输出与参考不符"), "{issue}");
    assert!(pushed.values().all(|text| !text.contains("held-out token") && !text.contains('\u{1b}')));
}

#[test]
fn tuner_killed_at_every_step_neither_loses_nor_repeats_work() {
    let outcome = |should_crash: bool| {
        let (fleet, mut proposer, mut seen) =
            (Fleet::new(), MockProposer::from_speeds(&ROUND_SPEEDS[..2]), BTreeSet::new());
        let (tuner, mut crash_count) = (fleet.join("a"), 0);
        // Each run crashes at the first step that no earlier run reached.
        let mut crash_once = |step: Progress| {
            if seen.insert(json!(step).to_string()) && should_crash {
                resume_unwind(Box::new(()));
            }
        };
        let ending = loop {
            match catch_unwind(AssertUnwindSafe(|| tuner.run_with_progress(&mut proposer, &mut crash_once))) {
                Ok(ending) => break ending.unwrap(),
                Err(_) => crash_count += 1,
            }
            assert!(crash_count < 50);
        };
        let result = (ending.baseline_kpi, ending.spend, ending.history.len(), ending.server.unwrap().is_dir());
        let pushed_paths: Vec<_> = tuner.read_pushed_files().into_keys().collect();
        (crash_count, (result, proposer.calls, proposer.reviews, tuner.read_log(), pushed_paths))
    };
    let ((_, undisturbed), (crash_count, resumed)) = (outcome(false), outcome(true));
    assert!(crash_count >= 15 && undisturbed.1.len() == 4, "{crash_count} {undisturbed:?}");
    assert_eq!(resumed, undisturbed);
}

#[test]
fn quota_error_or_stop_pauses_the_round_and_the_spend_limit_survives_a_restart() {
    let (fleet, mut proposer) = (Fleet::new(), MockProposer::from_speeds(&[(1, 100), (2, 99), (3, 200)]));
    let mut tuner = fleet.join("a");
    tuner.options.max_spend = 2.0;
    proposer.is_out_of_quota = true;
    assert!(matches!(tuner.run(&mut proposer), Err(TuneError::Proposer(_))));
    proposer.is_out_of_quota = false;
    let mut stop = |step| {
        if let Progress::Timing(_) = step {
            tuner.stop.stop();
        }
    };
    assert_eq!(tuner.run_with_progress(&mut proposer, &mut stop).unwrap().end, End::Stopped);
    tuner.stop = Default::default();
    for _ in 0..2 {
        let ending = tuner.run(&mut proposer).unwrap();
        assert_eq!((ending.end, ending.spend), (End::Spend, 2.0));
        assert_eq!(ending.history[0].reason, "it changes nothing");
    }
    assert_eq!(tuner.read_log(), ["iter-001 PAUSE", "iter-001 ROLLBACK", "iter-002 PAUSE", "iter-002 ROLLBACK"]);
    assert_eq!(proposer.calls, ["propose iter-001", "propose iter-002"]);
}

#[test]
fn peer_code_runs_only_if_trusted_and_is_measured_locally() {
    let fleet = Fleet::new();
    let (first, mut second) = (fleet.join("a"), fleet.join("b"));
    first.run(&mut MockProposer::from_speeds(&ROUND_SPEEDS)).unwrap();
    second.speed_factor = 0.5;
    assert_eq!(second.run(&mut MockProposer::default()).unwrap().rounds, 0);
    second.options.trust_fleet_code = true;
    let ending = second.run(&mut MockProposer::default()).unwrap();
    assert_eq!((ending.rounds, ending.baseline_kpi), (1, create_kpi(103.0)));
    assert_eq!(ending.history[0].direction, "the server of a, iter-003");

    // A peer's server that is not faster locally is tried only once.
    let mut third = fleet.join("c");
    (third.start, third.options.trust_fleet_code) = (create_server(300), true);
    let ending = third.run(&mut MockProposer::default()).unwrap();
    assert_eq!((ending.rounds, ending.baseline_kpi), (1, create_kpi(300.0)));
}

#[test]
fn exhausted_tuner_waits_until_a_peer_pushes_settings() {
    let fleet = Fleet::new();
    let [mut waiter, mut finder] = ["a", "b"].map(|machine| fleet.join(machine));
    (waiter.start, finder.start) = (Build::Settings(Default::default()), Build::Settings(Default::default()));
    (waiter.options.rounds, waiter.options.poll_interval, waiter.speed_factor) = (None, Duration::from_millis(10), 2.0);
    let faster = Build::Settings("prefill_chunk=512".parse().unwrap());
    let mut proposer = MockProposer { offers: [(1, faster.clone())].into(), ..MockProposer::default() };
    let mut react = |step| match step {
        Progress::Waiting => drop(finder.run(&mut proposer).unwrap()),
        Progress::Decided(_) => waiter.stop.stop(),
        _ => {}
    };
    let ending = waiter.run_with_progress(&mut MockProposer::default(), &mut react).unwrap();
    assert_eq!((ending.end, ending.baseline_kpi), (End::Stopped, create_kpi(1024.0)));
    assert_eq!(ending.settings.as_ref(), faster.settings());
}

#[test]
fn tasks_in_one_workspace_keep_their_state_and_use_distinct_rounds() {
    let fleet = Fleet::new();
    let mut tuner = fleet.join("a");
    (tuner.options.rounds, tuner.options.from) = (Some(1), Some("a directory".into()));
    tuner.run(&mut MockProposer::from_speeds(&[(1, 200)])).unwrap();
    tuner.run(&mut MockProposer { is_out_of_quota: true, ..MockProposer::default() }).unwrap_err();
    tuner.task = "other";
    let other = tuner.run(&mut MockProposer::from_speeds(&[(3, 150)])).unwrap();
    assert_eq!((other.baseline_iter_id.as_deref(), other.history.len()), (Some("iter-003"), 1));
    tuner.task = "task";
    let resumed = tuner.run(&mut MockProposer::from_speeds(&[(2, 180)])).unwrap();
    assert_eq!((resumed.baseline_kpi, resumed.history[1].verdict), (create_kpi(200.0), Verdict::Rollback));
}

#[test]
fn manually_written_state_is_resumed_and_damaged_state_is_reported_and_kept() {
    let fleet = Fleet::new();
    let tuner = fleet.join("a");
    let path = tuner.get_path("master/state.json");
    for (text, cause) in
        [("{\"iteration_count\": ", "is damaged"), ("[]", "is damaged"), ("{\"format\": 9}", "upgrade")]
    {
        write_file(&path, text);
        let error = tuner.run(&mut MockProposer::default()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("state.json"), "{error}");
        assert_eq!(fs::read_to_string(&path).unwrap(), text);
    }
    let mut state = json!({"baseline_iter_id": null, "iteration_count": 0, "baseline_kpi": null, "history": [],
        "failed_directions": [], "consecutive_rollbacks": 0, "diagnosis_notes": ""});
    fs::write(&path, state.to_string()).unwrap();
    assert_eq!(tuner.run(&mut MockProposer::default()).unwrap().baseline_kpi, create_kpi(100.0));

    let used = json!({"baseline_iter_id": "iter-005", "iteration_count": 7, "baseline_kpi": {"qps": 123},
        "history": [{"iter": 7}], "failed_directions": [{"name": "融合"}], "owner": "我"});
    state.as_object_mut().unwrap().extend(used.as_object().unwrap().clone());
    fs::write(&path, format!("\u{feff}{state:#}").replace('\n', "\r\n")).unwrap();
    assert_eq!(tuner.run(&mut MockProposer::from_speeds(&[(8, 200)])).unwrap().baseline_iter_id.unwrap(), "iter-008");
    let after: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!([&after["owner"], &after["history"][0]], [&used["owner"], &used["history"][0]]);
    assert_eq!(after["failed_directions"], used["failed_directions"]);
    let kept =
        fs::read_dir(tuner.get_path("master/results")).unwrap().map(|entry| fs::read_to_string(entry.unwrap().path()));
    assert_eq!(kept.filter(|text| text.as_ref().unwrap().contains("\"qps\": 123")).count(), 1);
}

#[test]
fn reviewer_objection_rolls_back_a_faster_candidate() {
    let fleet = Fleet::new();
    let ending = fleet.join("a").run(&mut MockProposer::from_speeds(&[(1, 666)])).unwrap();
    assert_eq!(ending.baseline_kpi, create_kpi(100.0));
    assert_eq!(ending.history[0].reason, "L3 review: FAIL it replays answers");
}

#[test]
fn baseline_that_fails_the_gates_is_an_error() {
    let fleet = Fleet::new();
    let mut tuner = fleet.join("a");
    tuner.start = create_server(0);
    let error = tuner.run(&mut MockProposer::from_speeds(&ROUND_SPEEDS)).unwrap_err();
    assert!(matches!(&error, TuneError::Baseline(reason) if reason.contains("L1 correctness: FAILED")), "{error}");
    assert!(tuner.read_pushed_files().is_empty());
}

#[test]
fn tuning_continues_offline_and_pushes_its_notes_later() {
    let fleet = Fleet::new();
    let (mut tuner, moved_remote) = (fleet.join("a"), fleet.remote.get_path().with_extension("away"));
    tuner.options.patience = Duration::ZERO;
    fs::rename(fleet.remote.get_path(), &moved_remote).unwrap();
    assert_eq!(tuner.run(&mut MockProposer::from_speeds(&ROUND_SPEEDS[..1])).unwrap().baseline_kpi, create_kpi(200.0));
    fs::rename(moved_remote, fleet.remote.get_path()).unwrap();
    tuner.run(&mut MockProposer::default()).unwrap();
    assert_eq!(tuner.read_pushed_files().len(), 5);
}

#[test]
fn large_log_is_rotated_and_an_evicted_round_leaves_no_file() {
    let fleet = Fleet::new();
    let tuner = fleet.join("a");
    fs::create_dir_all(tuner.get_path("iterations/iter-000/implementer")).unwrap();
    write_file(tuner.get_path("master/decision-log.jsonl"), "{}\n".repeat(400_000));
    tuner.run(&mut MockProposer::from_speeds(&[(1, 0)])).unwrap();
    assert_eq!(tuner.read_log(), ["iter-001 ROLLBACK"]);
    assert!(tuner.get_path("master/decision-log.jsonl.1").exists());
    let store = Store::new(tuner.workspace.folder());
    assert_eq!(store.find_last_round(), 1);
    for round in [0, 1, 1] {
        store.remove_round_files(crate::tuning::Round(round)).unwrap();
    }
    assert_eq!((store.find_last_round(), tuner.get_path("iterations/iter-000").exists()), (0, false));
}
