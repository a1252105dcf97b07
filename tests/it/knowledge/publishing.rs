//! Publishing: write permissions, file names, idempotency and contention.

use metainfer_core::knowledge::Issue;

use super::*;

const MODEL: &str = "notebooks-cn/02_model_specifics/wombat";

#[test]
fn roles_write_only_their_directories_and_rejected_change_writes_nothing() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let publish = |writer, path: &str| {
        workspace.publish(writer, Change::new("Try").file("fleet/a/beside.md", "").file(path, "text"))
    };
    let commit_count = fleet.count_commits();
    let machines = [Writer::Learner, Writer::Tuner, Writer::Consolidator];
    let user_only =
        ["notebooks-cn/00_contracts/a.md", "scripts/a", "roles/a.md", "fleet/ab/a.md", "fleet/a/.gitattributes"];
    let invalid =
        ["fleet/a/../b/a.md", "/tmp/a", "fleet/a//a", "fleet/a/.GIT/config", "fleet/a/a\\b", "fleet/a/a\nb", ""];
    let private = [".env_agent_infer", "evolution/state.json", "engine/a.py", "fleet/a/beside.md/a"];
    let [draft, recipe, victory] =
        ["drafts", "recipes", "victories"].map(|directory| format!("{MODEL}/{directory}/a.toml"));
    let mut forbidden = vec![
        (Writer::Tuner, draft.as_str()),
        (Writer::Learner, &recipe),
        (Writer::Learner, &victory),
        (Writer::Learner, "notebooks-cn/06_experience/a.md"),
        (Writer::Learner, "notebooks-cn/03_operators/a.md"),
        (Writer::Consolidator, "notebooks-cn/08_issues/a.md"),
        (Writer::Learner, "notebooks-cn/02_model_specifics/llama/README.md/a"),
    ];
    forbidden.extend(machines.iter().flat_map(|writer| user_only.map(|path| (*writer, path))));
    forbidden
        .extend(invalid.iter().chain(&private).flat_map(|path| [(Writer::Learner, *path), (Writer::Person, *path)]));
    for (writer, path) in forbidden {
        assert!(matches!(publish(writer, path), Err(KnowledgeError::Forbidden { .. })), "{writer:?} {path}");
    }
    let huge = Change::new("Try").file("fleet/a/huge", "x".repeat(17 << 20));
    assert_contains(workspace.publish(Writer::Tuner, huge).unwrap_err(), "16 MiB");
    assert_eq!((fleet.count_commits(), workspace.queued().unwrap()), (commit_count, 0));

    for (writer, path) in [
        (Writer::Learner, draft.as_str()),
        (Writer::Tuner, "notebooks-cn/07_improvementPlan/a.md"),
        (Writer::Consolidator, "notebooks-cn/03_operators/a.md"),
        (Writer::Person, "roles/a.md"),
    ] {
        assert_eq!(publish(writer, path).unwrap(), Published::Pushed);
        assert_eq!(fleet.git(&["show", &format!("HEAD:{path}")]), "text");
    }
}

#[test]
fn publish_is_idempotent_and_keeps_both_conflicting_texts() {
    let (fleet, [a, b]) = Fleet::with_workspaces(["a", "b"]);
    let change = |text: &str| Change::new("Report").file(format!("{ISSUES}/same.md"), text);
    let commit_count = fleet.count_commits();
    for _ in 0..2 {
        assert_eq!(a.publish(Writer::Learner, change("first")).unwrap(), Published::Pushed);
        assert_eq!(b.publish(Writer::Learner, change("second")).unwrap(), Published::Pushed);
    }
    assert_eq!(fleet.count_commits(), commit_count + 2);
    let texts: Vec<_> =
        fleet.list_issues().iter().map(|name| fleet.git(&["show", &format!("HEAD:{ISSUES}/{name}")])).collect();
    assert_eq!(texts, ["second", "first"]);
}

#[test]
fn names_cannot_escape_their_directory_and_notes_round_trip() {
    let fleet = Fleet::new();
    let names = ["../../scripts/x", "..", "a b", "通义/千问 2.5", "--force", "a\n---\nseverity: critical", ".git", ""];
    let workspace = Workspace::join(&fleet.remote(), fleet.path("a"), "../-机器 <1>").unwrap();
    let mut notes = Vec::new();
    for name in names.into_iter().chain(["长".repeat(500).as_str()]) {
        let mut origin = Origin::new(workspace.machine_id(), name);
        origin.evidence = name.into();
        let title = format!("题 {name}");
        notes.extend([
            Note::issue(&origin, &title, name, Severity::Minor, "正文\n\n---\n"),
            Note::draft(&origin, name, &title, "正文"),
            Note::summary(&origin, &title, ""),
        ]);
    }
    let change = notes.iter().fold(Change::new("--amend\0"), Change::note);
    assert_eq!(workspace.publish(Writer::Learner, change).unwrap(), Published::Pushed);
    let other = fleet.join("b");
    for note in &notes {
        assert_eq!(&Note::parse(&note.path, &read_file(other.folder().join(&note.path))).unwrap(), note);
    }
    assert_eq!(fleet.list_issues().len(), names.len() + 1);
    fleet.git(&["fsck", "--strict"]);
}

#[test]
fn issues_group_by_root_cause_with_highest_severity() {
    let issue = |machine, cause, severity| Note::issue(&Origin::new(machine, "evo-001"), "失败", cause, severity, "");
    let handwritten =
        "---\r\nroot_cause: 'rotary  STYLE'\r\nseverity: Critical\r\ntags:\r\n  - a\r\n---\r\n## 手写\r\n";
    let issues = Issue::group([
        issue("a", "another", Severity::Major),
        issue("b", "Rotary style", Severity::Minor),
        Note::parse(&format!("{ISSUES}/typed.md"), handwritten).unwrap(),
        Note::parse(&format!("{ISSUES}/plain.md"), "# 旧问题").unwrap(),
        Note::parse(&format!("{ISSUES}/README.md"), "# 说明").unwrap(),
    ]);
    let actual: Vec<_> =
        issues.iter().map(|issue| (issue.root_cause.as_str(), issue.severity, issue.notes.len())).collect();
    let expected =
        [("Rotary style", Some(Severity::Critical), 2), ("another", Some(Severity::Major), 1), ("旧问题", None, 1)];
    assert_eq!(actual, expected);
    assert_contains(Note::parse("a.md", "---\nformat: 2\n---\n").unwrap_err(), "later MetaInfer");
}

#[test]
fn verified_recipes_come_newest_first_without_drafts_or_revoked_ones() {
    let (_fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let shipped = coverage::recipes(&workspace).unwrap();
    let recipe_named =
        |name: &str| shipped[0].to_toml().replacen(&format!("{:?}", shipped[0].name()), &format!("{name:?}"), 1);
    let recipe_files = ["recipes/b.toml", "recipes/c.toml", "recipes/a.toml", "recipes/d.toml"];
    for file in recipe_files.into_iter().chain(["drafts/e.toml", "victories/d.revoked.json"]) {
        let change = Change::new("Add").file(format!("{MODEL}/{file}"), recipe_named(file));
        workspace.publish(Writer::Person, change).unwrap();
    }
    write_file(workspace.folder().join(MODEL).join("recipes/uncommitted.toml"), recipe_named("uncommitted"));
    let recipes = coverage::recipes(&workspace).unwrap();
    assert!(recipes[..3].iter().map(|recipe| recipe.name()).eq(["recipes/a.toml", "recipes/c.toml", "recipes/b.toml"]));
    assert_eq!(recipes[3..], shipped);
}

#[test]
fn concurrent_pushes_from_machines_and_threads_lose_nothing() {
    let size = |name, default| std::env::var(name).map_or(default, |number| number.parse::<usize>().unwrap());
    let (machines, notes) = (size("METAINFER_TEST_MACHINES", 6), size("METAINFER_TEST_NOTES", 3));
    let fleet = Fleet::new();
    let workspaces: Vec<_> = (0..machines).map(|machine| fleet.join(&machine.to_string())).collect();
    let commit_count = fleet.count_commits();
    std::thread::scope(|scope| {
        for (thread, workspace) in workspaces.iter().chain(&workspaces).enumerate() {
            scope.spawn(move || {
                for name in (0..notes).map(|note| format!("{thread}-{note}.md")) {
                    assert_eq!(publish_issue(workspace, &name), Published::Pushed);
                    assert!(workspace.snapshot().unwrap().read(&format!("{ISSUES}/{name}")).unwrap().is_some());
                }
            });
        }
    });
    assert_eq!(fleet.list_issues().len(), 2 * machines * notes);
    assert_eq!(fleet.count_commits() - commit_count, 2 * machines * notes);
    fleet.git(&["fsck", "--strict"]);
}

#[test]
fn concurrent_processes_push_each_queued_change_once() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let commit_count = fleet.count_commits();
    fleet.run_offline(|| ["1.md", "2.md", "3.md"].map(|name| publish_issue(&workspace, name)));
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let synced = run_for_json(fleet.metainfer(&["knowledge", "sync", "--workspace", "a"]));
                assert_eq!(synced["work_tree_behind"], Value::Null);
            });
        }
    });
    assert_eq!((fleet.list_issues().len(), fleet.count_commits() - commit_count), (3, 3));
    assert_eq!(workspace.queued().unwrap(), 0);
    assert_eq!(git(workspace.folder(), &["rev-parse", "HEAD"]), fleet.git(&["rev-parse", "HEAD"]));
    assert_eq!(git(workspace.folder(), &["status", "--short"]), "");
}
