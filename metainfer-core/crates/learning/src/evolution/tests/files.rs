//! State files: manually written, damaged, and shared by two races.

use std::fs;

use metainfer_knowledge::{Change, Writer};
use serde_json::Value;

use super::{Fleet, fail_with_quota_error, implement_correctly};
use crate::evolution::{Brief, Outcome, Phase, status};
use crate::testing::write_file;

const EXISTING_STATE: &str = r#"{"target_model": "wombat", "evo_round": 0, "open_source_switch": false,
 "phase": "attempt_without_opensource", "entry_reason": "coverage_fail", "stage": "evolution",
 "history": [], "knowledge_snapshot": null, "consecutive_failures_with_opensource": 0, "diagnosis_notes": ""}"#;

#[test]
fn existing_state_is_resumed_and_user_data_is_preserved() {
    let (_directory, fleet) = Fleet::new();
    let learner = fleet.learner("one");
    let own = EXISTING_STATE.replace(r#""history": []"#, r#""history": [{"note": "手记"}], "owner": "李""#);
    write_file(learner.path("evolution/state.json"), format!("\u{feff}{}", own.replace('\n', "\r\n")));
    write_file(learner.path("evolution/decision-log.jsonl"), "a line with no end");
    write_file(learner.path("engine/server.py"), "mine");
    let implement = |brief: &Brief| {
        assert_eq!(brief.round.phase == Phase::AttemptWithOpenSource, brief.round.number == 1);
        assert_eq!(fs::read_dir(&brief.engine).unwrap().count(), 0);
        fs::write(brief.engine.join("scratch"), "").unwrap();
        implement_correctly(brief)
    };
    assert_eq!(learner.run(implement, drop).unwrap().outcome, Outcome::Won);

    let read = |name| fs::read_to_string(learner.path(name)).unwrap();
    let state: Value = serde_json::from_str(&read("evolution/state.json")).unwrap();
    assert_eq!([&state["owner"], &state["stage"], &state["history"][0]["note"]], ["李", "evolution", "手记"]);
    assert!(read("evolution/decision-log.jsonl").starts_with("a line with no end\n{\"evo_id\":\"evo-001\""));
    assert!(read("evolution/decision-log.jsonl").lines().skip(1).all(|line| line.ends_with(r#","format":1}"#)));
    assert_eq!(read("iterations/before-evo-001/server.py"), "mine");
}

#[test]
fn damaged_or_newer_state_is_reported_and_not_modified() {
    let (_directory, fleet) = Fleet::new();
    let learner = fleet.learner("one");
    let (unknown_phase, newer) =
        (EXISTING_STATE.replace("attempt_without", "x"), EXISTING_STATE.replace("{", "{\"format\": 2,"));
    let cases: [(&[u8], _); 5] = [
        (&EXISTING_STATE.as_bytes()[..40], "line 1 column 40"),
        (b"", "EOF"),
        (b"\xff\xfe{\0", "UTF-8"),
        (unknown_phase.as_bytes(), "x_opensource"),
        (newer.as_bytes(), "upgrade"),
    ];
    for (bytes, cause) in cases {
        write_file(learner.path("evolution/state.json"), bytes);
        for error in [learner.run(implement_correctly, drop).unwrap_err(), status(&learner.workspace).unwrap_err()] {
            assert!(error.to_string().contains("state.json") && error.to_string().contains(cause), "{error}");
        }
        assert_eq!(fs::read(learner.path("evolution/state.json")).unwrap(), bytes);
    }
}

#[test]
fn unfinished_race_is_suspended_while_another_model_is_learned() {
    let (_directory, fleet) = Fleet::new();
    let (first, mut second) = (fleet.learner("one"), fleet.learner("one"));
    second.model = fleet.0.join("numbat");
    let implement_first_round =
        |brief: &Brief| if brief.round.number == 1 { implement_correctly(brief) } else { fail_with_quota_error(brief) };
    first.run(implement_first_round, drop).unwrap_err();
    assert_eq!(second.run(implement_correctly, drop).unwrap().outcome, Outcome::Won);
    let ending = first.run(implement_correctly, drop).unwrap();
    assert_eq!((ending.outcome, ending.rounds), (Outcome::Won, 2));
    assert_eq!(first.read_log(), "evo-001 ADVANCE, evo-002 PAUSE, evo-003 ADVANCE, evo-004 DONE, evo-002 DONE");
}

#[test]
fn summary_from_a_later_release_is_skipped() {
    let (_directory, fleet) = Fleet::new();
    let learner = fleet.learner("one");
    let change = Change::new("Sum up")
        .file("fleet/later/evo-001.md", "---\nformat: 2\n---\n")
        .file("fleet/two/evo-999.md", "# Before")
        .file("fleet/two/evo-1000.md", "# Last")
        .file("fleet/two/iter-2000.md", "# Tuning");
    learner.workspace.publish(Writer::Person, change).unwrap();
    let titles: Vec<_> = status(&learner.workspace).unwrap().fleet.into_iter().map(|note| note.title).collect();
    assert_eq!(titles, ["Last"]);
}
