//! Unreachable, hung or locked remotes, lost responses, and killed processes.

use std::io::Read;
use std::net::TcpListener;
use std::time::Duration;

use metainfer_core::StopFlag;

use super::*;

#[test]
fn unreachable_remote_queues_changes_without_loss() {
    let (fleet, [a, b]) = Fleet::with_workspaces(["a", "b"]);
    fleet.run_offline(|| {
        assert_eq!(["2.md", "1.md", "2.md"].map(|name| publish_issue(&a, name)), [Published::Queued; 3]);
        assert!(matches!(a.sync(), Err(KnowledgeError::Unreachable { .. })));
        assert!(!coverage::recipes(&a).unwrap().is_empty());
    });
    publish_issue(&b, "3.md");
    let synced = Workspace::open(a.folder()).unwrap().sync().unwrap();
    assert_eq!((synced.pulled, synced.pushed, a.queued().unwrap()), (true, 2, 0));
    assert_eq!(fleet.git(&["log", "-3", "--format=%an %s"]), "a Report 1.md\na Report 2.md\nb Report 3.md");
}

#[test]
fn hung_remote_times_out_or_stops_and_leaves_no_git_process() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    git(workspace.folder(), &["remote", "set-url", "origin", &format!("git://{}/a", listener.local_addr().unwrap())]);

    let stop = StopFlag::default();
    std::thread::scope(|scope| {
        let syncing = scope.spawn(|| workspace.interruptible(&stop).sync());
        let (mut connection, _) = listener.accept().unwrap();
        stop.stop();
        assert!(matches!(syncing.join().unwrap(), Err(KnowledgeError::Stopped)));
        connection.set_read_timeout(Some(DEFAULT_TIMEOUT)).unwrap();
        connection.read_to_end(&mut Vec::new()).expect("git has hung up");
    });

    let mut options = WorkspaceOptions::default();
    (options.folder, options.timeout) = (Some(fleet.path("a")), Duration::from_millis(300));
    let short_timeout = options.open().unwrap();
    assert_contains(short_timeout.sync().unwrap_err(), "no output within the timeout");
    assert_eq!(publish_issue(&short_timeout, "a.md"), Published::Queued);
    git(workspace.folder(), &["remote", "set-url", "origin", &fleet.remote()]);
    workspace.sync().unwrap();
    assert_eq!(fleet.list_issues(), ["a.md"]);
}

#[test]
fn stale_remote_lock_is_reported_and_never_removed() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let lock = fleet.path("remote.git/refs/heads/main.lock");
    fs::File::create(&lock).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    fleet.run_offline(|| publish_issue(&workspace, "a.md"));
    let error = workspace.sync().unwrap_err();
    assert!(matches!(error, KnowledgeError::Unreachable { .. }));
    assert_contains(error, "refs/heads/main.lock; if no git");
    assert!(workspace.doctor().iter().any(|check| check.name == "locks" && check.status == CheckStatus::Failed));
    fs::remove_file(lock).unwrap();
    workspace.sync().unwrap();
    assert_eq!(fleet.list_issues(), ["a.md"]);
}

#[test]
fn stale_workspace_locks_block_only_the_work_tree() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    for lock in ["index.lock", "packed-refs.lock", "refs/metainfer/known.lock", "refs/remotes/origin/main.lock"] {
        write_file(workspace.folder().join(".git").join(lock), "");
    }
    assert_eq!(publish_issue(&workspace, "a.md"), Published::Pushed);
    let synced = workspace.sync().unwrap();
    assert_eq!(synced.commit, fleet.git(&["rev-parse", "HEAD"]));
    assert_contains(synced.work_tree_behind.unwrap(), "index.lock");
}

#[test]
fn fetch_ignores_unreadable_ref_of_another_fetch() {
    let (fleet, [workspace, other]) = Fleet::with_workspaces(["a", "b"]);
    publish_issue(&other, "b.md");
    // To git, an empty ref is the same as one that was removed after it had been listed.
    write_file(workspace.folder().join(".git/refs/metainfer/incoming-other"), "");
    assert_eq!(publish_issue(&workspace, "a.md"), Published::Pushed);
    assert_eq!(fleet.list_issues(), ["a.md", "b.md"]);
}

#[test]
fn push_with_lost_response_is_applied_once() {
    // The remote git process is killed just before or just after the ref update.
    for (hook, phase) in [("pre-receive", ""), ("reference-transaction", "committed")] {
        let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
        let (hook, commit_count) = (fleet.path("remote.git/hooks").join(hook), fleet.count_commits());
        write_program(&hook, &format!("cat >/dev/null; [ \"$1\" != '{phase}' ] || {{ rm \"$0\"; kill -KILL $PPID; }}"));
        assert_eq!(publish_issue(&workspace, "a.md"), Published::Pushed);
        assert!(!hook.exists());
        assert_eq!((fleet.list_issues(), fleet.count_commits()), (vec!["a.md".into()], commit_count + 1));
    }
}

#[test]
fn remote_rejection_is_reported_and_change_stays_queued() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    write_program(&fleet.path("remote.git/hooks/pre-receive"), "echo pushes are disabled; exit 1");
    assert_eq!(publish_issue(&workspace, "a.md"), Published::Queued);
    let error = workspace.sync().unwrap_err();
    assert!(matches!(error, KnowledgeError::Refused { .. }));
    assert_contains(error, "pushes are disabled");
    assert_eq!(workspace.queued().unwrap(), 1);
}

#[test]
fn corrupt_or_modified_queued_change_is_kept_and_blocks_no_other() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    fleet.run_offline(|| ["1.md", "2.md", "3.md"].map(|name| publish_issue(&workspace, name)));
    let outbox = workspace.folder().join(".git/metainfer/outbox");
    let entries: Vec<_> = list_file_names(&outbox).iter().map(|name| outbox.join(name)).collect();
    write_file(&entries[0], "{");
    write_file(&entries[1], read_file(&entries[1]).replace("08_issues", "00_contracts"));
    let synced = workspace.sync().unwrap();
    assert_contains(&synced.held[0], "damaged");
    assert_contains(&synced.held[1], "a learner writes only");
    assert_eq!((fleet.list_issues(), workspace.queued().unwrap()), (vec!["3.md".into()], 2));
}

/// Runs a command and kills it when git invocation number `step` exits. Returns false if it makes fewer.
fn run_and_kill_at(fleet: &Fleet, step: usize, arguments: &[&str]) -> bool {
    write_file(fleet.path("bin/calls"), "");
    let count =
        format!("echo >> \"$HOME/bin/calls\"; [ $(wc -l < \"$HOME/bin/calls\") != {step} ] || kill -KILL $PPID");
    write_program(&fleet.path("bin/git"), &format!("PATH=${{PATH#*:}}; git \"$@\"; status=$?; {count}; exit $status"));
    let path = prepend_to_path(&fleet.path("bin"));
    let output = fleet.metainfer(arguments).env("PATH", path).output().unwrap();
    assert!(matches!(output.status.code(), None | Some(0)), "{output:?}");
    !output.status.success()
}

#[test]
fn kill_at_any_publish_step_loses_and_duplicates_nothing() {
    let (fleet, [workspace]) = Fleet::with_workspaces(["a"]);
    let commit_count = fleet.count_commits();
    for step in 1.. {
        fleet.run_offline(|| publish_issue(&workspace, &format!("{step}.md")));
        let killed = run_and_kill_at(&fleet, step, &["knowledge", "sync", "--workspace", "a"]);
        assert_eq!(workspace.sync().unwrap().work_tree_behind, None);
        assert_eq!((fleet.list_issues().len(), fleet.count_commits() - commit_count), (step, step));
        assert_eq!(workspace.queued().unwrap(), 0);
        if !killed {
            return assert!(step > 3);
        }
    }
}

#[test]
fn initialization_killed_at_any_step_completes_on_next_run() {
    for step in 1.. {
        let fleet = Fleet::empty();
        let killed = run_and_kill_at(&fleet, step, &["knowledge", "list"]);
        let workspace = open_default_workspace(fleet.path("home"));
        assert_eq!(workspace.sync().unwrap().work_tree_behind, None, "step {step}");
        assert_eq!(git(workspace.folder(), &["status", "--short", "--branch"]), "## main...origin/main", "step {step}");
        assert_eq!(workspace.snapshot().unwrap().list("fleet").unwrap().len(), 1, "step {step}");
        if !killed {
            return assert!(step > 10);
        }
    }
}
