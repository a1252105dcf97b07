//! Creating repositories and workspaces, and adopting existing ones.

use metainfer_core::model::Recipe;

use super::*;

#[test]
fn init_adds_shipped_knowledge_and_rejects_existing_repository() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    assert!(coverage::recipes(&workspace).unwrap().contains(&Recipe::parse(LLAMA_RECIPE).unwrap()));
    assert_eq!(read_file(workspace.folder().join(LLAMA_RECIPE_PATH)), LLAMA_RECIPE);
    assert_eq!(git(workspace.folder(), &["status", "--short", "--branch"]), "## main...origin/main");
    assert_eq!(fleet.git(&["config", "core.sharedRepository"]), "1");

    let commit_count = fleet.count_commits();
    assert_contains(knowledge::init(&fleet.remote(), &InitOptions::default()).unwrap_err(), "already holds");
    fleet.join("a");
    assert_eq!(fleet.count_commits(), commit_count);
}

#[test]
fn init_from_project_excludes_private_state_and_project_can_join() {
    let fleet = Fleet::empty();
    let (project, llama) = (fleet.path("project"), "notebooks-cn/02_model_specifics/llama/README.md");
    let private = [".env_agent_infer", "evolution/state.json", "engine/main.py", "run.log"];
    for name in private.iter().chain(&["CLAUDE.md", ".claude/a.md", "evolution/EVOLUTION.md", "-rf 笔记.md", llama]) {
        write_file(project.join(name), "ours");
    }
    write_file(project.join(".gitignore"), "*.log\r\nweights");
    write_program(&project.join("scripts/check.sh"), "true");
    fs::File::create(project.join("model.bin")).unwrap().set_len(1 << 30).unwrap();
    assert_contains(run_failing(fleet.metainfer(&["init", "remote.git", "--from", "project"])), "model.bin");
    assert!(!fleet.path("remote.git").exists());
    fs::rename(project.join("model.bin"), project.join("weights")).unwrap();
    run_for_stdout(fleet.metainfer(&["init", "remote.git", "--from", "project"]));

    let other = fleet.join("other");
    for name in ["CLAUDE.md", ".claude/a.md", "evolution/EVOLUTION.md", "-rf 笔记.md", llama] {
        assert_eq!(read_file(other.folder().join(name)), "ours");
    }
    assert!(private.iter().all(|name| !other.folder().join(name).exists()));
    assert!(fleet.git(&["ls-tree", "HEAD", "scripts/check.sh"]).starts_with("100755"));

    write_file(project.join("CLAUDE.md"), "edited since");
    fleet.join("project");
    assert_eq!(git(&project, &["status", "--short"]), " M .gitignore\n M CLAUDE.md");
    assert_eq!(read_file(project.join("CLAUDE.md")), "edited since");
}

#[test]
fn existing_repository_with_plain_notes_works_with_any_branch_name() {
    // In the second, the remote's HEAD names a branch that was never pushed.
    for (branch, head) in [("团队/主干", "团队/主干"), ("trunk", "master")] {
        let fleet = Fleet::empty();
        git(fleet.0.path(), &["init", "--bare", "--initial-branch", head, "remote.git"]);
        git(fleet.0.path(), &["init", "--initial-branch", branch, "old"]);
        let old = fleet.path("old");
        write_file(old.join(ISSUES).join("旧问题.md"), "\u{feff}# 显存不足\r\n\r\n减小批量。\r\n");
        write_file(old.join("notebooks-cn/00_overview/rule.md"), "---\n\n只是一条横线\n\n---\n");
        write_file(old.join("notebooks-cn/00_overview/gbk.md"), b"# \xcf\xd4\xb4\xe6");
        for step in [&["add", "."][..], &["commit", "-m", "Old"], &["remote", "add", "origin", &fleet.remote()]] {
            git(&old, step);
        }
        git(&old, &["push", "origin", branch]);
        write_file(old.join("evolution/state.json"), "{}");

        let (adopted, new) = (fleet.join("old"), fleet.join("new"));
        assert_eq!(publish_issue(&new, "new.md"), Published::Pushed);
        assert_eq!(adopted.sync().unwrap().work_tree_behind, None);
        assert_eq!(read_file(old.join(ISSUES).join("new.md")), "# new.md\n");
        assert_eq!(git(&old, &["status", "--short"]), "");
        assert_eq!(fleet.git(&["for-each-ref", "--format=%(refname)"]), format!("refs/heads/{branch}"));

        let notes = new.snapshot().unwrap().notes("notebooks-cn").unwrap();
        let actual: Vec<_> = notes.iter().map(|note| (note.title.as_str(), note.body.as_str())).collect();
        assert_eq!(actual, [("rule", "---\n\n只是一条横线\n\n---"), ("new.md", ""), ("显存不足", "减小批量。")]);
        let show = fleet.metainfer(&["knowledge", "show", "gbk.md", "--workspace", "new"]);
        assert_contains(run_failing(show), "UTF-8");
    }
}

#[test]
fn default_workspace_is_created_once_under_concurrency_and_is_relocatable() {
    let fleet = Fleet::empty();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| run_for_stdout(fleet.metainfer(&["knowledge", "sync"])));
        }
    });
    assert_eq!(git(&fleet.path("home/knowledge.git"), &["rev-list", "--count", "HEAD"]), "2");
    fs::rename(fleet.path("home"), fleet.path("moved")).unwrap();
    let workspace = open_default_workspace(fleet.path("moved"));
    assert_eq!(publish_issue(&workspace, "a.md"), Published::Pushed);
    let second = Workspace::join(workspace.remote(), fleet.path("second"), "second").unwrap();
    assert!(second.folder().join(ISSUES).join("a.md").exists());

    let mut options = WorkspaceOptions::default();
    options.home = Some(fleet.path("home"));
    assert!(options.open_existing().unwrap().is_none() && !fleet.path("home").exists());
}

#[test]
fn invalid_remote_or_workspace_is_rejected_and_unmodified() {
    let (fleet, other) = (Fleet::new(), Fleet::new());
    let join = |remote: &str, directory, id| Workspace::join(remote, fleet.path(directory), id).unwrap_err();
    assert!(matches!(join(&format!("{}.gone", fleet.remote()), "a", "a"), KnowledgeError::Unreachable { .. }));
    assert_contains(join(&fleet.remote(), "a", " "), "machine id");
    git(fleet.0.path(), &["init", "--bare", "empty.git"]);
    assert_contains(join(fleet.path("empty.git").to_str().unwrap(), "a", "a"), "metainfer init");
    assert!(!fleet.path("a").exists());
    assert_contains(Workspace::open(fleet.path("a")).unwrap_err(), "metainfer join");
    assert_contains(join(&fleet.remote(), "remote.git", "a"), "bare repository");
    fleet.join("a");
    assert_contains(join(&other.remote(), "a", "a"), "is a clone of");
    assert_contains(run_failing(fleet.metainfer(&["init", "a"])), "already holds");
    write_file(fleet.path("papers/draft.txt"), "mine");
    assert_contains(run_failing(fleet.metainfer(&["init", "papers"])), "--from");
    assert_eq!(fs::read_dir(fleet.path("papers")).unwrap().count(), 1);
    let output = run_failing(fleet.metainfer(&["init", "b.git"]).env("PATH", fleet.path("papers")));
    assert_contains(output, "`git` program");

    write_file(fleet.path("a/.git/metainfer/workspace.json"), r#"{"format": 2}"#);
    assert_contains(Workspace::open(fleet.path("a")).unwrap_err(), "later MetaInfer");
}

#[test]
fn leading_dash_in_remote_directory_or_machine_id_is_not_an_option() {
    let fleet = Fleet::empty();
    run_for_stdout(fleet.metainfer(&["init", "--", "--bare"]));
    let joined = run_for_json(fleet.metainfer(&["join", "./--bare", "./-w", "--machine-id", "--force/.. 一"]));
    assert_eq!(joined["machine_id"], "--force/.. 一");
    run_for_stdout(fleet.metainfer(&["join", "--machine-id=b", "--", "--bare", "-b"]));
    assert_eq!(fs::read_dir(fleet.path("-b/fleet")).unwrap().count(), 2);
    assert_contains(run_failing(fleet.metainfer(&["join", "--machine-id=c", "--", "-oX=y:path", "c"])), "dash");
    git(&fleet.path("--bare"), &["fsck", "--strict"]);
}
