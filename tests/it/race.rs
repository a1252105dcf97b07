//! The race, on real repositories. Hooks on the remote make pushes collide and lose their responses.

#[path = "../../benches/race/contest.rs"]
mod contest;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use contest::{RECIPE, VICTORIES, claim, git};
use metainfer_core::knowledge::{Change, KnowledgeError, Note, Origin, Workspace, Writer};
use metainfer_core::model::Recipe;
use metainfer_core::race::{self, Claim, Race, RaceError, RaceKind, Target, Verdict, Victory};
use metainfer_core::{StopFlag, coverage};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A remote, two machines, and each one's view of the same race.
struct RaceFleet {
    directory: TempDir,
    remote: PathBuf,
    /// The remote's head after both machines have joined.
    base: String,
    machines: [Workspace; 2],
    ours: Race,
    theirs: Race,
}

impl RaceFleet {
    fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let remote = directory.path().join("remote.git");
        contest::init(&remote);
        let machines = ["us", "them"].map(|machine| contest::join(&remote, machine));
        let [ours, theirs] = [0, 1].map(|index| {
            let label = format!("模型 {index}");
            let model = directory.path().join(&label);
            contest::write_model(&model, "llama", 0);
            Race::new(&machines[index], &Target::of_model(model, &label, RaceKind::Recipe).unwrap())
        });
        Self { base: git(&remote, &["rev-parse", "HEAD"]), directory, remote, machines, ours, theirs }
    }

    fn create_peer_race(&self, model_type: &str, number: usize, label: &str, kind: RaceKind) -> Race {
        let model = self.directory.path().join("other");
        contest::write_model(&model, model_type, number);
        Race::new(&self.machines[1], &Target::of_model(model, label, kind).unwrap())
    }

    fn head(&self) -> String {
        git(&self.remote, &["rev-parse", "HEAD"])
    }

    fn count_commits_since(&self, base: &str) -> usize {
        git(&self.remote, &["rev-list", &format!("{base}..HEAD")]).lines().count()
    }

    fn install_hook(&self, name: &str, script: &str) {
        write_program(&self.remote.join("hooks").join(name), &format!("cat >/dev/null\n{script}"));
    }

    /// Defers the commits that `peer` pushes, and applies them during the next push.
    fn during_next_push<T>(&self, peer: impl FnOnce() -> T) -> T {
        let (base, result, after) = (self.head(), peer(), self.head());
        git(&self.remote, &["update-ref", "HEAD", &base]);
        self.install_hook("pre-receive", &format!("rm \"$0\"; unset GIT_QUARANTINE_PATH; git update-ref HEAD {after}"));
        result
    }

    /// On the next push, the remote updates the branch, runs `script`, and is killed before it responds.
    fn drop_next_push_response(&self, script: &str) {
        let script = format!("[ $1 = committed ] || exit 0; rm \"$0\"; {script}; kill -9 $PPID");
        self.install_hook("reference-transaction", &script);
    }

    fn has_hook(&self, name: &str) -> bool {
        self.remote.join("hooks").join(name).exists()
    }

    fn offline_path(&self) -> PathBuf {
        self.directory.path().join("away.git")
    }

    /// Commits and pushes a file with plain git.
    fn commit_file(&self, path: &str, text: &str) {
        let clone = tempfile::tempdir().unwrap();
        git(clone.path(), &["clone", self.remote.to_str().unwrap(), "."]);
        write_file(clone.path().join(path), text);
        for arguments in [&["add", "--all"][..], &["commit", "--message", "Edit"], &["push"]] {
            git(clone.path(), arguments);
        }
    }

    fn publish_draft(&self) -> Note {
        let note = Note::draft(&Origin::new("them", "evo-001"), "llama", "草稿", "尚未验证。");
        let change = Change::new("Add a draft").note(&note).file(note.path.replace(".md", ".toml"), RECIPE);
        self.machines[1].publish(Writer::Learner, change).unwrap();
        note
    }

    fn is_served(&self, victory: &Victory) -> bool {
        self.machines[0].sync().unwrap();
        let active = race::victories(&self.machines[0], None).unwrap();
        // Every victory here has the text of the shipped recipe, so only their number shows which are served.
        let (recipe, served) = (Recipe::parse(RECIPE).unwrap(), coverage::recipes(&self.machines[0]).unwrap());
        let recipe_count = active.iter().filter(|record| record.recipe_path.is_some()).count();
        assert_eq!(served.iter().filter(|other| **other == recipe).count(), 1 + recipe_count);
        active.iter().any(|record| record.recipe_path == victory.recipe_path)
    }
}

#[track_caller]
fn win(race: &Race, claim: &Claim) -> Victory {
    match race.claim(claim).unwrap() {
        Verdict::Won(victory) => victory,
        other => panic!("{other:?}"),
    }
}

fn server_claim(id: &str) -> Claim {
    let mut claim = Claim::new(id);
    claim.source =
        serde_json::from_value(json!({"files": {"serve.sh": {"executable": true, "text": "ours"}}})).unwrap();
    claim
}

#[test]
fn concurrent_claims_have_one_winner_and_lose_no_note() {
    if !contest::run_as_contestant() {
        let this_test = ["--exact", "race::concurrent_claims_have_one_winner_and_lose_no_note", "--nocapture"];
        let (winners, claims) = contest::run(tempfile::tempdir().unwrap().path(), 6, 4, &this_test);
        assert_eq!((winners.len(), claims.len()), (4, 24));
    }
}

#[test]
fn victory_is_one_commit_and_identical_on_every_machine() {
    let (fleet, mut first) = (RaceFleet::new(), claim("first"));
    (first.evidence, first.regression, first.round) = (json!({"passed": true}), json!([1, 2]), "evo-002".into());
    assert_eq!(fleet.ours.winner().unwrap(), None);
    let victory = win(&fleet.theirs, &first);
    assert_eq!([&victory.machine, &victory.claim, &victory.round], ["them", "first", "evo-002"]);
    assert_eq!((&victory.evidence, &victory.regression), (&first.evidence, &first.regression));
    assert_eq!(victory.knowledge_commit, fleet.base);

    assert_eq!(fleet.ours.winner().unwrap().as_ref(), Some(&victory));
    assert!(fleet.is_served(&victory));
    // The same id from another machine is another claim.
    assert_eq!(fleet.ours.claim(&first).unwrap(), Verdict::Lost(victory.clone()));
    assert_eq!(fleet.theirs.claim(&claim("second")).unwrap(), Verdict::Lost(victory.clone()));
    assert_eq!(win(&fleet.theirs, &first), victory);
    assert_eq!(race::victories(&fleet.machines[0], Some("llama")).unwrap(), [victory]);
    assert_eq!(fleet.count_commits_since(&fleet.base), 1);
}

#[test]
fn claim_loses_to_concurrent_claim() {
    let fleet = RaceFleet::new();
    let victory = fleet.during_next_push(|| win(&fleet.theirs, &claim("theirs")));
    assert_eq!(fleet.ours.claim(&claim("ours")).unwrap(), Verdict::Lost(victory.clone()));
    assert_eq!(fleet.count_commits_since(&victory.knowledge_commit), 1);
}

#[test]
fn claim_is_rebuilt_on_concurrent_note() {
    let fleet = RaceFleet::new();
    let note_commit = fleet.during_next_push(|| (fleet.publish_draft(), fleet.head()).1);
    assert_eq!(win(&fleet.ours, &claim("ours")).knowledge_commit, note_commit);
    assert_eq!(git(&fleet.remote, &["rev-parse", "HEAD^"]), note_commit);
}

#[test]
fn push_with_lost_response_is_read_back_as_won() {
    let fleet = RaceFleet::new();
    fleet.drop_next_push_response("true");
    let victory = win(&fleet.ours, &claim("ours"));
    assert!(!fleet.has_hook("reference-transaction"));
    assert_eq!((fleet.theirs.winner().unwrap(), fleet.count_commits_since(&fleet.base)), (Some(victory), 1));
}

#[test]
fn interrupted_push_is_retried() {
    let fleet = RaceFleet::new();
    fleet.install_hook("pre-receive", "rm \"$0\"; kill -9 $PPID");
    win(&fleet.ours, &claim("ours"));
    assert_eq!((fleet.has_hook("pre-receive"), fleet.count_commits_since(&fleet.base)), (false, 1));
}

#[test]
fn claim_is_idempotent_when_remote_disappears_after_commit() {
    let fleet = RaceFleet::new();
    fleet.drop_next_push_response("mv ../remote.git ../away.git");
    assert!(fleet.ours.claim(&claim("ours")).unwrap_err().is_temporary());
    fs::rename(fleet.offline_path(), &fleet.remote).unwrap();
    assert_eq!(fleet.count_commits_since(&fleet.base), 1);
    win(&fleet.ours, &claim("ours"));
    assert_eq!(fleet.count_commits_since(&fleet.base), 1);
}

#[test]
fn unreachable_remote_is_an_error_not_an_open_race() {
    let (fleet, stop) = (RaceFleet::new(), StopFlag::default());
    assert_eq!(fleet.ours.winner().unwrap(), None);
    let victory = win(&fleet.theirs, &claim("theirs"));
    fs::rename(&fleet.remote, fleet.offline_path()).unwrap();
    for error in [fleet.ours.winner().unwrap_err(), fleet.ours.claim(&claim("ours")).unwrap_err()] {
        assert!(matches!(error, RaceError::Knowledge(KnowledgeError::Unreachable { .. })), "{error}");
    }
    let watch = fleet.ours.watch(POLL_INTERVAL, stop.clone()).unwrap();
    wait_until("the watch reports the error", || watch.problem().is_some());
    assert!(!stop.is_stopped());

    fs::rename(fleet.offline_path(), &fleet.remote).unwrap();
    wait_until("the stop flag is set", || stop.is_stopped());
    assert_eq!((watch.winner(), watch.problem()), (Some(victory.clone()), None));
    // The failed claim must not remain queued.
    fleet.machines[0].sync().unwrap();
    assert_eq!(fleet.count_commits_since(&victory.knowledge_commit), 1);
}

#[test]
fn stale_remote_lock_delays_claim_and_is_not_removed() {
    let fleet = RaceFleet::new();
    let lock = fleet.remote.join(git(&fleet.remote, &["symbolic-ref", "HEAD"]) + ".lock");
    write_file(&lock, "");
    assert!(fleet.ours.claim(&claim("ours")).unwrap_err().is_temporary());
    fs::remove_file(lock).unwrap();
    win(&fleet.ours, &claim("ours"));
}

#[test]
fn drafts_and_other_races_do_not_end_a_race() {
    let (fleet, stop) = (RaceFleet::new(), StopFlag::default());
    let watch = fleet.ours.watch(POLL_INTERVAL, stop.clone()).unwrap();
    fleet.publish_draft();
    fleet.commit_file(&format!("{VICTORIES}/notes.json"), "[]");
    win(&fleet.create_peer_race("llama", 1, "模型 0", RaceKind::Recipe), &claim("another size"));
    win(&fleet.create_peer_race("llama", 0, "模型 0", RaceKind::Server), &server_claim("a server"));
    win(&fleet.create_peer_race("other", 0, "模型 0", RaceKind::Server), &server_claim("another type"));
    assert_eq!(fleet.ours.winner().unwrap(), None);
    assert!(!stop.is_stopped());

    let victory = win(&fleet.theirs, &claim("this one"));
    wait_until("the stop flag is set", || stop.is_stopped());
    assert_eq!(watch.winner(), Some(victory));
    let claims =
        |model_type| race::victories(&fleet.machines[0], model_type).unwrap().into_iter().map(|victory| victory.claim);
    assert!(claims(None).eq(["this one", "another type", "a server", "another size"]));
    assert!(claims(Some("other")).eq(["another type"]));
}

#[test]
fn dropped_watch_does_not_set_stop_flag() {
    let (fleet, dropped, kept) = (RaceFleet::new(), StopFlag::default(), StopFlag::default());
    drop(fleet.ours.watch(POLL_INTERVAL, dropped.clone()).unwrap());
    drop(fleet.ours.watch(Duration::MAX, dropped.clone()).unwrap());
    win(&fleet.theirs, &claim("theirs"));
    let _watch = fleet.ours.watch(Duration::MAX, kept.clone()).unwrap();
    wait_until("the stop flag is set", || kept.is_stopped());
    assert!(!dropped.is_stopped());
}

#[test]
fn revoking_reopens_the_race_and_withdraws_the_recipe() {
    let fleet = RaceFleet::new();
    let wrong = win(&fleet.theirs, &claim("wrong"));
    assert_contains(fleet.ours.revoke(" ").unwrap_err(), "reason");
    fleet.drop_next_push_response("true");
    let revocation = fleet.ours.revoke("窗口差一").unwrap();
    assert_eq!([&revocation.victory, &revocation.machine, &revocation.reason], [&wrong.name, "us", "窗口差一"]);
    assert_eq!((fleet.theirs.winner().unwrap(), fleet.is_served(&wrong)), (None, false));
    assert_eq!(race::victories(&fleet.machines[0], None).unwrap(), []);
    assert_eq!(fleet.theirs.claim(&claim("wrong")).unwrap(), Verdict::Revoked);

    let right = win(&fleet.theirs, &claim("right"));
    assert_eq!(race::revoke(&fleet.machines[1], &wrong.name, "again").unwrap(), revocation);
    assert_eq!((fleet.is_served(&wrong), fleet.is_served(&right)), (false, true));
    assert_eq!(fleet.ours.winner().unwrap(), Some(right));
}

#[test]
fn concurrent_revocation_does_not_revoke_next_winner() {
    let fleet = RaceFleet::new();
    win(&fleet.theirs, &claim("wrong"));
    let (first, next) =
        fleet.during_next_push(|| (fleet.theirs.revoke("first").unwrap(), win(&fleet.theirs, &claim("next"))));
    assert_eq!(fleet.ours.revoke("second").unwrap(), first);
    assert_eq!(fleet.ours.winner().unwrap(), Some(next));
}

#[test]
fn unreadable_record_is_an_error_until_revoked() {
    let fleet = RaceFleet::new();
    let victory = win(&fleet.theirs, &claim("theirs"));
    let path = format!("{VICTORIES}/{}.json", victory.name);
    let text = git(&fleet.remote, &["show", &format!("HEAD:{path}")]);
    fleet.commit_file(&path, &format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(fleet.ours.winner().unwrap().as_ref(), Some(&victory));

    for (text, hint) in [(text.replace("\"format\": 1", "\"format\": 2"), "upgrade"), ("{".into(), "revoke")] {
        fleet.commit_file(&path, &text);
        for error in [fleet.ours.winner().unwrap_err(), fleet.ours.claim(&claim("ours")).unwrap_err()] {
            assert_contains_all(error, &[&path, hint]);
        }
    }
    fleet.ours.revoke("damaged").unwrap();
    win(&fleet.ours, &claim("ours"));
}

#[test]
fn invalid_claim_is_not_pushed() {
    let fleet = RaceFleet::new();
    let (mut malformed, mut deep) = (claim("malformed"), claim("deep"));
    malformed.recipe = Some("format =".into());
    deep.evidence = (0..200).fold(Value::Null, |inner, _| json!([inner]));
    let other = fleet.create_peer_race("other", 0, "", RaceKind::Recipe);
    let server = fleet.create_peer_race("llama", 0, "", RaceKind::Server);
    for (race, claim, cause) in [
        (&fleet.ours, claim(""), "no id"),
        (&fleet.ours, Claim::new("empty"), "no recipe"),
        (&fleet.ours, malformed, "recipe"),
        (&fleet.ours, deep, "nest"),
        (&other, claim("misplaced"), "does not list `other`"),
        (&server, claim("misplaced"), "takes no recipe"),
        (&server, Claim::new("empty"), "no source"),
        (&fleet.ours, server_claim("misplaced"), "takes no source"),
    ] {
        let error = race.claim(&claim).unwrap_err();
        assert!(matches!(&error, RaceError::Invalid(reason) if reason.contains(cause)), "{error}");
    }
    assert_eq!(fleet.head(), fleet.base);
}

#[test]
fn winning_server_is_readable_until_modified_or_revoked() {
    let fleet = RaceFleet::new();
    let (race, claim) = (fleet.create_peer_race("llama", 0, "", RaceKind::Server), server_claim("1"));
    let target = Target::of_model(fleet.directory.path().join("other"), "", RaceKind::Server).unwrap();
    let read_winner = || fleet.machines[0].sync().map(|_| race::winning_server(&fleet.machines[0], &target)).unwrap();
    let victory = win(&race, &claim);
    assert_eq!(read_winner().unwrap(), Some((victory.clone(), claim.source.unwrap())));

    let altered = json!({"format": 1, "files": {"serve.sh": {"executable": true, "text": "another"}}});
    fleet.commit_file(&format!("{VICTORIES}/{}.source.json", victory.name), &altered.to_string());
    assert_contains(read_winner().unwrap_err(), "not the source that won");
    race.revoke("altered").unwrap();
    assert_eq!(read_winner().unwrap(), None);
}

#[test]
fn special_characters_in_names_are_escaped() {
    let fleet = RaceFleet::new();
    for name in ["../../00_contracts", "--force", "通义 千问/v1.", ".git", "a\n\0b"] {
        let race = fleet.create_peer_race(name, 0, name, RaceKind::Server);
        let victory = win(&race, &server_claim(name));
        assert_eq!([&victory.model_type, &victory.label, &victory.claim], [name; 3]);
        assert_eq!(race.winner().unwrap().as_ref(), Some(&victory));
        assert_eq!(race::revoke(&fleet.machines[0], name, name).unwrap().victory, victory.name);
    }
    for path in git(&fleet.remote, &["diff", "--name-only", "-z", &fleet.base, "HEAD"]).split_terminator('\0') {
        let parts: Vec<_> = path.split('/').collect();
        assert!(matches!(parts[..], ["notebooks-cn", "02_model_specifics", _, "victories", _]), "{path}");
    }
    assert_eq!(git(&fleet.remote, &["fsck", "--strict", "--no-dangling"]), "");
}

#[test]
fn revoke_command_lists_victories_for_unknown_or_ambiguous_name() {
    let fleet = RaceFleet::new();
    let [small, large] =
        [1, 2].map(|size| win(&fleet.create_peer_race("llama", size, "same", RaceKind::Recipe), &claim("c")));
    let revoke = |name: &str| {
        let mut command = metainfer_in(&fleet.offline_path(), &[&"knowledge", &"revoke", &name, &"--reason", &"wrong"]);
        command.arg("--workspace").arg(fleet.machines[0].folder());
        command
    };
    for name in ["unknown", "same"] {
        assert_contains_all(run_for_error(revoke(name)), &[&small.name, &large.name]);
    }
    assert_eq!(run_for_json(revoke(&small.name))["victory"], small.name);
    assert_eq!((fleet.is_served(&small), fleet.is_served(&large)), (false, true));
}
