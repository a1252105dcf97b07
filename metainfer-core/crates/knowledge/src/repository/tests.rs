//! What only the loops use of a workspace and a source. The rest is tested from outside, in `tests/it/knowledge/`.

use std::process::Command;

use serde_json::{Map, json};

use super::{Change, KnowledgeError, Source, Workspace, WorkspaceOptions, Writer};

fn workspace() -> (tempfile::TempDir, Workspace) {
    let home = tempfile::tempdir().unwrap();
    let workspace = WorkspaceOptions { home: Some(home.path().into()), ..WorkspaceOptions::default() }.open().unwrap();
    (home, workspace)
}

#[test]
fn workspace_lock_is_exclusive_per_purpose() {
    let (_home, first) = workspace();
    let (second, guard) = (Workspace::open(first.folder()).unwrap(), first.lock("learn").unwrap());
    assert!(matches!(second.lock("learn"), Err(KnowledgeError::Busy { .. })));
    drop(second.lock("tune").unwrap());
    drop(guard);
    drop(second.lock("learn").unwrap());
}

#[test]
fn file_unless_present_keeps_the_first_version() {
    let (_home, workspace) = workspace();
    for text in ["first", "second"] {
        workspace.publish(Writer::Person, Change::new("Add").file_unless_present("new/README.md", text)).unwrap();
    }
    let notes = workspace.snapshot().unwrap().notes("new").unwrap();
    assert!(notes.iter().map(|note| &note.body).eq(["first"]));
}

#[test]
fn git_applies_the_diff_of_two_sources() {
    let source = |files: &[(&str, &str)]| -> Source {
        let file = |&(name, text): &(&str, &str)| (name.to_owned(), json!({"executable": false, "text": text}));
        serde_json::from_value(json!({"files": files.iter().map(file).collect::<Map<_, _>>()})).unwrap()
    };
    let old = source(&[("same", "1\n"), ("gone", "1\n"), ("a b", "1\n2"), ("serve.sh", "1\n")]);
    let new = source(&[("same", "1\n"), ("src/新", "1\r\n"), ("empty", ""), ("a b", "1\n3\n"), ("serve.sh", "1\n")]);
    let (new, directory) = (new.with_executable("serve.sh"), tempfile::tempdir().unwrap());
    assert_eq!(old.diff(&old), "");
    old.write(&directory).unwrap();
    std::fs::write(directory.path().join(".patch"), old.diff(&new)).unwrap();
    let applied = Command::new("git").args(["apply", ".patch"]).current_dir(&directory).output().unwrap();
    assert_eq!(Source::read(&directory).unwrap(), new, "{}", String::from_utf8_lossy(&applied.stderr));
}
