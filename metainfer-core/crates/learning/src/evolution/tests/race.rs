//! Crashes, peers, failures and an intermittently unreachable remote.

use std::fs;
use std::time::{Duration, Instant};

use metainfer_knowledge::{Issue, coverage};

use super::{Fleet, create_recipe, fail_with_quota_error, implement_correctly};
use crate::evolution::{Brief, LearnError, Outcome, Progress, Work, status};

fn wait_until_stopped(brief: &Brief) -> Result<Work, LearnError> {
    let start_time = Instant::now();
    while !brief.stop.is_stopped() {
        assert!(start_time.elapsed() < Duration::from_secs(60), "the round was never stopped");
        std::thread::sleep(Duration::from_millis(5));
    }
    Err(LearnError::Stopped)
}

#[cfg(unix)]
#[test]
fn learner_killed_at_every_step_neither_loses_nor_repeats_work() {
    use std::os::unix::process::ExitStatusExt;
    const FLEET: &str = "METAINFER_TEST_FLEET";

    // The test re-executes itself as the learner, which is killed once at each step.
    if let Some(directory) = std::env::var_os(FLEET) {
        let learner = Fleet(directory.into()).learner("one");
        let implement = |brief: &Brief| {
            if brief.round.number == 1 { create_recipe("wrong", brief) } else { implement_correctly(brief) }
        };
        let ending = learner.run(implement, |step| {
            if fs::File::create_new(learner.path(&metainfer_knowledge::to_safe_name(&step.to_string()))).is_ok() {
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
            }
        });
        return assert_eq!(ending.map(|ending| (ending.outcome, ending.rounds)).unwrap(), (Outcome::Won, 3));
    }

    let (_directory, fleet) = Fleet::new();
    let learner = fleet.learner("one");
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.arg("learner_killed_at_every_step").env(FLEET, &fleet.0);
    let mut runs = std::iter::repeat_with(|| child.output().unwrap()).enumerate().take(100);
    let (kills, last) = runs.find(|(_, output)| output.status.signal() != Some(9)).unwrap();
    assert!(last.status.success() && kills >= 22, "after {kills} kills: {}", String::from_utf8_lossy(&last.stdout));

    assert_eq!(learner.read_calls(), "implement gates implement gates consolidate implement gates");
    assert_eq!(learner.read_log(), "evo-001 RETRY, evo-002 ADVANCE, evo-003 DONE");
    let counts = ["08_issues/one", "wombat/drafts/", "wombat/recipes/", "fleet/one/evo-"]
        .map(|part| fleet.list_files(part).len());
    assert_eq!(counts, [1, 2, 1, 3]);
    // The start, the join, an issue, a draft, the victory and three summaries.
    assert_eq!(fleet.git(&["rev-list", "--count", "HEAD"]).trim(), "8");
    fleet.git(&["fsck", "--strict"]);
}

#[test]
fn three_failures_end_the_race_with_issues_that_leak_no_held_out_case() {
    let (_directory, fleet) = Fleet::new();
    let learner = fleet.learner("one");
    let ending = learner.run(|brief| create_recipe("wrong", brief), drop).unwrap();
    assert_eq!((ending.outcome, ending.rounds, ending.winner), (Outcome::GaveUp, 3, None));
    assert!(ending.reason.unwrap().contains("L1 correctness, long: a long prompt"));

    let snapshot = fleet.learner("reader").workspace.snapshot().unwrap();
    let [issue] = &Issue::group(snapshot.notes("").unwrap())[..] else { panic!("one root cause is one issue") };
    assert_eq!((issue.root_cause.as_str(), issue.notes.len()), ("wombat：L1 correctness 的 long 未通过", 3));
    assert!(issue.notes[0].body.contains("a long prompt") && issue.notes[0].get("hardware").is_some());
    assert!(!fleet.git(&["log", "--patch"]).contains("held-out token"));
    assert_eq!(fleet.list_files("wombat/"), [""; 0]);

    // A machine that lost its disk restarts with round numbers that the remote has not seen.
    fs::remove_dir_all(learner.workspace.folder()).unwrap();
    let learner = fleet.learner("one");
    assert_eq!(learner.run(implement_correctly, drop).unwrap().outcome, Outcome::Won);
    assert_eq!(learner.read_log(), "evo-004 ADVANCE, evo-005 DONE");
    assert!(!fleet.git(&["log", "--patch"]).contains("held-out token"));
}

#[test]
fn recipe_that_does_not_cover_the_model_never_reaches_the_gates() {
    let (_directory, fleet) = Fleet::new();
    let mut learner = fleet.learner("one");
    learner.options.caps.failures = 2;
    let mut texts = ["not TOML".into(), metainfer_model::recipe::get_shipped_recipes()[0].to_toml()].into_iter();
    let ending = learner.run(|_| Ok(Work::Recipe { toml: texts.next().unwrap(), account: String::new() }), drop);
    assert_eq!((ending.unwrap().outcome, learner.read_calls().as_str()), (Outcome::GaveUp, "implement implement"));
}

#[test]
fn only_a_peers_victory_for_the_same_target_cancels_a_round() {
    let (_directory, fleet) = Fleet::new();
    let (slow, fast, mut other) = (fleet.learner("slow"), fleet.learner("fast"), fleet.learner("other"));
    other.model = fleet.0.join("numbat");
    let let_peers_finish = |brief: &Brief| {
        assert_eq!(other.run(implement_correctly, drop).unwrap().outcome, Outcome::Won);
        let won = fast.run(implement_correctly, |step| {
            if let Progress::Claiming(_) = step {
                assert!(!brief.stop.is_stopped());
                let served = coverage::recipes(&fast.workspace).unwrap();
                assert!(coverage::find_covering_recipe(&fast.model, &served).unwrap().is_err(), "a draft is served");
            }
        });
        assert_eq!(won.unwrap().outcome, Outcome::Won);
        wait_until_stopped(brief)
    };
    let ending = slow.run(let_peers_finish, drop).unwrap();
    assert_eq!((ending.outcome, ending.winner.as_deref(), ending.rounds), (Outcome::Lost, Some("fast"), 1));
    assert_eq!((ending.model_type.as_str(), ending.recipe.as_deref()), ("wombat", Some("right")));
    assert_eq!(Vec::from_iter(ending.recipe_path), fleet.list_files("wombat/recipes/"));
    assert_eq!((slow.read_calls().as_str(), slow.read_log().as_str()), ("implement", "evo-001 DONE"));
    let status = status(&slow.workspace).unwrap();
    assert_eq!((status.victories.len(), status.fleet.len()), (2, 3));
}

#[test]
fn unreachable_remote_delays_verification_and_the_claim() {
    let (_directory, fleet) = Fleet::new();
    let (learner, moved_remote, mut waits) = (fleet.learner("one"), fleet.0.join("away"), 0);
    let ending = learner.run(implement_correctly, |step| match step {
        Progress::Built(_) => fs::rename(fleet.remote(), &moved_remote).unwrap(),
        Progress::Published { kind: "draft", pushed, .. } => assert!(!pushed),
        Progress::Waiting(_) => {
            waits += 1;
            fs::rename(&moved_remote, fleet.remote()).unwrap();
        }
        _ => {}
    });
    assert_eq!((ending.unwrap().outcome, waits), (Outcome::Won, 2));
    assert_eq!((fleet.list_files("wombat/drafts/").len(), fleet.list_files("fleet/one/evo-").len()), (2, 2));
}

#[test]
fn unreachable_remote_is_not_treated_as_an_open_race() {
    let (_directory, fleet) = Fleet::new();
    let (mut late, moved_remote) = (fleet.learner("late"), fleet.0.join("away"));
    fleet.learner("early").run(implement_correctly, drop).unwrap();
    fs::rename(fleet.remote(), &moved_remote).unwrap();
    late.options.patience = Duration::ZERO;
    assert!(late.run(fail_with_quota_error, drop).unwrap_err().to_string().contains("cannot reach"));
    fs::rename(&moved_remote, fleet.remote()).unwrap();
    let ending = late.run(fail_with_quota_error, drop).unwrap();
    assert_eq!((ending.outcome, ending.rounds), (Outcome::Lost, 0));
}

#[cfg(unix)]
#[test]
fn claim_with_a_lost_response_is_read_back() {
    use std::os::unix::fs::PermissionsExt;
    let (_directory, fleet) = Fleet::new();
    let (learner, hook) = (fleet.learner("one"), fleet.remote().join("hooks/reference-transaction"));
    let ending = learner.run(implement_correctly, |step| {
        if let Progress::Claiming(_) = step {
            // Runs once: the remote's git is killed after it updates the branch and before it responds.
            fs::create_dir_all(hook.parent().unwrap()).unwrap();
            fs::write(&hook, "#!/bin/sh\n[ \"$1\" = committed ] || exit 0\nrm \"$0\"\nkill -KILL $PPID\n").unwrap();
            fs::set_permissions(&hook, fs::Permissions::from_mode(0o755)).unwrap();
        }
    });
    assert!(!hook.exists(), "the response was not lost");
    assert_eq!((ending.unwrap().outcome, fleet.list_files("wombat/recipes/").len()), (Outcome::Won, 1));
}

#[test]
fn stop_or_role_error_pauses_the_round_without_counting_it() {
    let (_directory, fleet) = Fleet::new();
    let learner = fleet.learner("one");
    let stopping = |brief: &Brief| {
        learner.stop.stop();
        wait_until_stopped(brief)
    };
    assert!(matches!(learner.run(stopping, drop), Err(LearnError::Stopped)));
    let learner = fleet.learner("one");
    assert_eq!(learner.run(fail_with_quota_error, drop).unwrap_err().to_string(), "the quota has run out");
    assert_eq!(learner.run(implement_correctly, drop).unwrap().rounds, 2);
    assert_eq!(learner.read_log(), "evo-001 PAUSE, evo-001 PAUSE, evo-001 ADVANCE, evo-002 DONE");
}

#[test]
fn time_limit_cancels_a_round() {
    let (_directory, fleet) = Fleet::new();
    let mut learner = fleet.learner("one");
    learner.options.caps.time = Duration::from_millis(50);
    let ending = learner.run(wait_until_stopped, drop).unwrap();
    assert_eq!((ending.outcome, ending.rounds, fleet.list_files("08_issues/one").len()), (Outcome::GaveUp, 1, 1));
    assert!(ending.reason.unwrap().contains("time limit"));
}
