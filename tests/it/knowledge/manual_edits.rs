//! Manual edits in a workspace, and shared scripts.

use std::os::unix::fs::PermissionsExt;

use super::*;

const NOTE: &str = "notebooks-cn/02_model_specifics/llama/README.md";

#[test]
fn uncommitted_edits_and_unpushed_commits_are_neither_lost_nor_published() {
    let (fleet, [a, b]) = Fleet::with_workspaces(["a", "b"]);
    let (edited, staged) = (a.folder().join(NOTE), format!("{ISSUES}/staged.md"));
    let shipped = fleet.git(&["show", &format!("HEAD:{NOTE}")]);
    write_file(&edited, "half a thought");
    write_file(a.folder().join(&staged), "staged");
    write_file(a.folder().join(ISSUES).join("untracked.md"), "untracked");
    git(a.folder(), &["add", &staged]);
    git(a.folder(), &["config", "merge.autoStash", "true"]);
    let status = git(a.folder(), &["status", "--short"]);

    publish_issue(&a, "a.md");
    assert_eq!(a.sync().unwrap().work_tree_behind, None);
    assert!(a.folder().join(ISSUES).join("a.md").exists());
    assert_eq!(git(a.folder(), &["status", "--short"]), status);
    assert_eq!(fleet.git(&["show", &format!("HEAD:{NOTE}")]), shipped);

    write_file(b.folder().join(NOTE), "another person's");
    push_edits(&b);
    assert_contains(a.sync().unwrap().work_tree_behind.unwrap(), NOTE);
    assert_eq!(read_file(&edited), "half a thought");
    assert_eq!(git(a.folder(), &["status", "--short"]), status);
    assert_eq!(a.snapshot().unwrap().read_text(NOTE).unwrap().unwrap(), "another person's");

    git(a.folder(), &["commit", "--all", "-m", "Not ready"]);
    publish_issue(&a, "b.md");
    assert_contains(a.sync().unwrap().work_tree_behind.unwrap(), "commits that the remote lacks");
    assert_eq!(git(a.folder(), &["log", "-1", "--format=%s"]), "Not ready");
    git(a.folder(), &["checkout", "-b", "experiment"]);
    assert_contains(a.sync().unwrap().work_tree_behind.unwrap(), "not on the branch main");
    assert_eq!(fleet.list_issues(), ["a.md", "b.md"]);
}

#[test]
fn pull_does_not_overwrite_private_state_committed_by_a_peer() {
    let (fleet, [a, b]) = Fleet::with_workspaces(["a", "b"]);
    write_file(a.folder().join("evolution/state.json"), "mine");
    write_file(b.folder().join("evolution/state.json"), "theirs");
    git(b.folder(), &["add", "--force", "evolution/state.json"]);
    push_edits(&b);
    assert_contains(a.sync().unwrap().work_tree_behind.unwrap(), "state.json");
    assert_eq!(read_file(a.folder().join("evolution/state.json")), "mine");
    assert_contains(run_failing(fleet.metainfer(&["doctor", "--workspace", "a"])), "tracks evolution/state.json");
}

#[test]
fn workspace_hooks_never_run() {
    let fleet = Fleet::new();
    let (workspace, marker) = (fleet.join("a"), fleet.path("ran"));
    for hook in ["pre-push", "post-merge", "reference-transaction", "post-index-change"] {
        write_program(&workspace.folder().join(".git/hooks").join(hook), &format!("touch '{}'", marker.display()));
    }
    publish_issue(&workspace, "a.md");
    assert_eq!(workspace.sync().unwrap().work_tree_behind, None);
    assert!(!marker.exists());
    git(workspace.folder(), &["branch", "by-a-person"]);
    assert!(marker.exists());
}

#[test]
fn scripts_are_exported_only_at_locally_approved_hash() {
    let (fleet, [a, b]) = Fleet::with_workspaces(["a", "b"]);
    assert!(a.scripts().unwrap().is_none() && a.export_scripts(fleet.path("out")).unwrap().is_empty());
    let push_script = |body| {
        write_program(&b.folder().join("scripts/check.sh"), body);
        push_edits(&b);
        a.sync().unwrap();
        assert!(matches!(a.export_scripts(fleet.path("refused")), Err(KnowledgeError::ScriptsNotApproved { .. })));
    };
    push_script("echo first");
    let output = run_for_json(fleet.metainfer(&["knowledge", "approve", "--workspace", "a"]));
    let hash = output["hash"].as_str().unwrap();
    assert_eq!((hash, &output["approved"]), (fleet.git(&["rev-parse", "HEAD:scripts"]).as_str(), &false.into()));
    run_for_stdout(fleet.metainfer(&["knowledge", "approve", hash, "--workspace", "a"]));

    write_program(&a.folder().join("scripts/check.sh"), "echo an agent's");
    let exported = a.export_scripts(fleet.path("out")).unwrap();
    assert_eq!(exported, [fleet.path("out/scripts/check.sh")]);
    assert_eq!(run_for_stdout(Command::new("sh").arg(&exported[0])), "first\n");
    assert_ne!(exported[0].metadata().unwrap().permissions().mode() & 0o100, 0);
    b.sync().unwrap();
    assert!(!b.scripts().unwrap().unwrap().approved);

    push_script("echo second");
    assert_contains(a.approve_scripts(hash).unwrap_err(), "read it again");
    assert!(!fleet.path("refused").exists());

    std::os::unix::fs::symlink("../engine/run", b.folder().join("scripts/link")).unwrap();
    push_script("echo third");
    a.approve_scripts(&a.scripts().unwrap().unwrap().hash).unwrap();
    assert_contains(a.export_scripts(fleet.path("linked")).unwrap_err(), "a link");
}
