//! Recovery of a workspace after a power failure or a full disk.

use metainfer_core::knowledge::Check;

use super::*;

/// git makes object files read-only.
fn truncate_file(path: &Path) {
    fs::remove_file(path).unwrap();
    write_file(path, "");
}

fn get_object_path(workspace: &Workspace, revision: &str) -> PathBuf {
    let id = git(workspace.folder(), &["rev-parse", revision]);
    workspace.folder().join(".git/objects").join(&id[..2]).join(&id[2..])
}

fn run_check(workspace: &Workspace, name: &str) -> Check {
    workspace.doctor().into_iter().find(|check| check.name == name).unwrap()
}

#[test]
fn truncated_file_is_repaired_from_remote_on_read_or_sync() {
    let (fleet, note) = (Fleet::new(), format!("{ISSUES}/a.md"));
    let workspace = fleet.join("a");
    let git_directory = workspace.folder().join(".git");
    let recipe_count = coverage::recipes(&workspace).unwrap().len();
    publish_issue(&workspace, "a.md");
    workspace.sync().unwrap();
    let assert_intact = || {
        assert_eq!(workspace.snapshot().unwrap().read_text(&note).unwrap().unwrap(), "# a.md\n");
        assert_eq!(coverage::recipes(&workspace).unwrap().len(), recipe_count);
        assert_eq!(workspace.sync().unwrap().work_tree_behind, None);
        git(workspace.folder(), &["fsck", "--full"]);
        assert_eq!(git(workspace.folder(), &["status", "--short", "--branch"]), "## main...origin/main");
    };

    // A blob, a tree and a commit. Each repair packs everything, so each case publishes new loose objects.
    for (index, revision) in [format!("HEAD:{ISSUES}/0.md"), "HEAD^{tree}".into(), "HEAD".into()].iter().enumerate() {
        publish_issue(&workspace, &format!("{index}.md"));
        workspace.sync().unwrap();
        truncate_file(&get_object_path(&workspace, revision));
        if index == 0 {
            assert_eq!(workspace.snapshot().unwrap().notes(ISSUES).unwrap().len(), 3);
        }
        assert_intact();
    }
    for name in ["refs/metainfer/known", "refs/heads/main"] {
        truncate_file(&git_directory.join(name));
        assert_intact();
    }
    for entry in fs::read_dir(git_directory.join("objects/pack")).unwrap() {
        truncate_file(&entry.unwrap().path());
    }
    truncate_file(&git_directory.join("index"));
    assert_intact();
}

#[test]
fn doctor_reports_corrupt_object_and_repairs_it_when_online() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let path = get_object_path(&workspace, "HEAD");
    truncate_file(&path);
    let offline_check = fleet.run_offline(|| run_check(&workspace, "objects"));
    assert_eq!(offline_check.status, CheckStatus::Failed);
    assert_contains(offline_check.detail, &format!("{} is empty", path.display()));

    let checks = workspace.doctor();
    assert!(checks.iter().all(|check| check.status != CheckStatus::Failed), "{checks:?}");
    assert_contains(&checks.iter().find(|check| check.name == "objects").unwrap().detail, "was repaired");
}

#[test]
fn pull_recovers_after_full_disk_and_keeps_user_edit() {
    let (fleet, [workspace, peer]) = Fleet::with_workspaces(["a", "b"]);
    let (added, changed, large_text) = (format!("{ISSUES}/large.md"), "roles/verifier.md", "line\n".repeat(100_000));
    for path in [&added, changed] {
        write_file(peer.folder().join(path), &large_text);
    }
    write_file(peer.folder().join(ISSUES).join("complete.md"), "complete");
    push_edits(&peer);
    write_file(workspace.folder().join("roles/explorer.md"), "an edit");

    // A file size limit fails the writes of the checkout part way, as a full disk does.
    let limit = r#"case "$*" in *--ff-only*) trap '' XFSZ; ulimit -f 200;; esac"#;
    write_program(&fleet.path("bin/git"), &format!("PATH=${{PATH#*:}}; {limit}; exec git \"$@\""));
    let path = prepend_to_path(&fleet.path("bin"));
    let failed_sync = run_for_json(fleet.metainfer(&["knowledge", "sync", "--workspace", "a"]).env("PATH", path));
    assert!(failed_sync["work_tree_behind"].is_string(), "{failed_sync}");
    assert_eq!(run_check(&workspace, "work_tree").status, CheckStatus::Failed);

    assert_eq!(workspace.sync().unwrap().work_tree_behind, None);
    assert!([&added, changed].iter().all(|path| read_file(workspace.folder().join(path)) == large_text));
    assert_eq!(git(workspace.folder(), &["status", "--short"]), " M roles/explorer.md");
    assert!(large_text.starts_with(&read_quarantined_file(&workspace, changed)));
}

fn read_quarantined_file(workspace: &Workspace, name: &str) -> String {
    let directories = fs::read_dir(workspace.folder().join(".git/metainfer/damaged")).unwrap();
    directories.filter_map(|entry| fs::read_to_string(entry.unwrap().path().join(name)).ok()).next().unwrap()
}

/// Returns the id of the new commit.
fn commit_file(workspace: &Workspace, name: &str) -> String {
    write_file(workspace.folder().join(name), name);
    git(workspace.folder(), &["add", name]);
    git(workspace.folder(), &["commit", "-m", name]);
    git(workspace.folder(), &["rev-parse", "HEAD"])
}

#[test]
fn an_uncommitted_edit_that_is_a_prefix_of_the_incoming_version_is_kept() {
    let (_fleet, [workspace, peer]) = Fleet::with_workspaces(["a", "b"]);
    let names = ["roles/implementer.md", "roles/verifier.md"];
    for name in names {
        write_file(peer.folder().join(name), read_file(peer.folder().join(name)) + "another line\n");
    }
    push_edits(&peer);

    // The second edit follows a refused pull.
    for name in names {
        let path = workspace.folder().join(name);
        let prefix: String = read_file(&path).split_inclusive('\n').take(2).collect();
        write_file(&path, &prefix);
        assert_eq!(run_check(&workspace, "work_tree").status, CheckStatus::Ok);
        assert_contains(workspace.sync().unwrap().work_tree_behind.unwrap(), name);
        assert_eq!(read_file(&path), prefix);
    }
    git(workspace.folder(), &["checkout", "-b", "topic"]);
    commit_file(&workspace, "topic.md");
    assert_eq!(run_check(&workspace, "work_tree").status, CheckStatus::Ok);
}

#[test]
fn truncated_pack_index_or_ref_loses_no_unpushed_commit_or_stash() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let (directory, git_directory) = (workspace.folder(), workspace.folder().join(".git"));
    commit_file(&workspace, "packed.md");
    write_file(directory.join("packed.md"), "stashed");
    git(directory, &["stash"]);
    git(directory, &["repack", "-a", "-d"]);
    let commit = commit_file(&workspace, "loose.md");
    let assert_intact = || {
        assert_eq!(git(directory, &["rev-parse", "main"]), commit);
        assert_eq!(git(directory, &["show", "stash:packed.md"]), "stashed");
        assert_eq!(git(directory, &["status", "--short"]), "");
        git(directory, &["fsck", "--full"]);
    };

    let paths = fs::read_dir(git_directory.join("objects/pack")).unwrap().map(|entry| entry.unwrap().path());
    let index = paths.into_iter().find(|path| path.extension().unwrap() == "idx").unwrap();
    truncate_file(&index);
    assert_eq!(fleet.run_offline(|| run_check(&workspace, "objects")).status, CheckStatus::Warning);
    assert_intact();

    for name in ["refs/heads/main", "refs/stash"] {
        truncate_file(&git_directory.join(name));
    }
    assert_contains(workspace.sync().unwrap().work_tree_behind.unwrap(), "commits that the remote lacks");
    assert_intact();
}

#[test]
fn ref_with_corrupt_unpushed_commit_resets_to_last_readable_reflog_entry() {
    for (checkout_arguments, name, revision) in [
        (&["checkout", "main"][..], "refs/heads/main", "HEAD"),
        (&["checkout", "main"], "refs/heads/main", "HEAD:lost.md"),
        (&["checkout", "-b", "my/topic"], "refs/heads/my/topic", "HEAD^{tree}"),
        (&["checkout", "--detach"], "HEAD", "HEAD"),
    ] {
        let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
        let directory = workspace.folder();
        git(directory, checkout_arguments);
        let (readable_commit, lost_commit) = (commit_file(&workspace, "kept.md"), commit_file(&workspace, "lost.md"));
        git(directory, &["pack-refs", "--all"]);
        truncate_file(&get_object_path(&workspace, revision));

        let (_, stderr) = expect_exit(fleet.metainfer(&["knowledge", "sync", "--workspace", "a"]), 0);
        assert_contains(stderr, &format!("{name} was at {lost_commit}"));
        assert_eq!(git(directory, &["rev-parse", "HEAD"]), readable_commit);
        assert_eq!(read_quarantined_file(&workspace, name).trim(), lost_commit);
        assert_eq!(read_file(directory.join("lost.md")), "lost.md");
        for check in workspace.doctor() {
            let is_relevant = ["objects", "remote", "work_tree"].contains(&check.name);
            assert!(!is_relevant || check.status == CheckStatus::Ok, "{check:?}");
        }
        commit_file(&workspace, "lost.md");
        git(directory, &["gc"]);
    }
}
