//! Machines that each push a note at the same moment, which is the worst case for one remote.
//! A machine is a thread with a workspace of its own, and runs its own git processes.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use metainfer_core::knowledge::{Change, Note, Origin, Published, Workspace, Writer};

use crate::contest::{git, init, join};

/// Returns how long each note waited, and panics unless git finds each on the remote, once and as it was written.
pub fn run(directory: &Path, machines: usize, rounds: usize) -> Vec<Duration> {
    let remote = directory.join("remote.git");
    fs::create_dir_all(directory).unwrap();
    init(&remote);
    let fleet: Vec<_> = (0..machines).map(|number| join(&remote, &format!("machine-{number}"))).collect();
    let mut pushed = Vec::new();
    for round in 0..rounds {
        thread::scope(|scope| {
            let threads: Vec<_> = fleet.iter().map(|machine| scope.spawn(move || push(machine, round))).collect();
            pushed.extend(threads.into_iter().map(|thread| thread.join().unwrap()));
        });
    }

    // Each line is `HEAD:PATH:TEXT`.
    let found = git(&remote, &["-c", "core.quotePath=false", "grep", "^Written by", "HEAD", "--", "fleet"]);
    let expected: BTreeSet<_> = pushed.iter().map(|(line, _)| line.as_str()).collect();
    assert_eq!((found.lines().collect::<BTreeSet<_>>(), expected.len()), (expected.clone(), machines * rounds));
    assert_eq!(git(&remote, &["fsck", "--full", "--strict", "--no-dangling"]), "");
    pushed.into_iter().map(|(_, wait)| wait).collect()
}

fn push(machine: &Workspace, round: usize) -> (String, Duration) {
    let body = format!("Written by {} in round {round}.", machine.machine_id());
    let note = Note::summary(&Origin::new(machine.machine_id(), format!("evo-{round:03}")), "本轮小结", &body);
    let start = Instant::now();
    assert_eq!(machine.publish(Writer::Learner, Change::new("Sum up a round").note(&note)).unwrap(), Published::Pushed);
    (format!("HEAD:{}:{body}", note.path), start.elapsed())
}
