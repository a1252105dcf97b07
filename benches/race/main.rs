//! Measures the race on a local remote. The figures are in `docs/reference/performance.md`.
//!
//!     cargo bench --bench race -- contest [PROCESSES] [RACES]
//!     cargo bench --bench race -- look [NOTES]
//!     cargo bench --bench race -- push [MACHINES] [ROUNDS]

mod contest;
mod push;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use metainfer_core::knowledge::{Change, Note, Origin, Severity, Workspace, Writer};
use metainfer_core::race::{Race, RaceKind, Target};

const POLL_COUNT: usize = 100;

fn main() -> ExitCode {
    if contest::run_as_contestant() {
        return ExitCode::SUCCESS;
    }
    let arguments: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let number = |index: usize, default| arguments.get(index).map_or(default, |text| text.parse().expect("a number"));
    let directory = tempfile::tempdir().unwrap();
    match arguments.first().map(String::as_str) {
        Some("contest") => measure_contest(directory.path(), number(1, 16), number(2, 100)),
        Some("look") | None => measure_polling(directory.path(), number(1, 10_000)),
        Some("push") => measure_pushes(directory.path(), number(1, 32), number(2, 5)),
        Some(_) => {
            eprintln!("usage: race contest [PROCESSES] [RACES] | race look [NOTES] | race push [MACHINES] [ROUNDS]");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}

fn measure_contest(directory: &Path, processes: usize, races: usize) {
    let start = Instant::now();
    let (winners, times) = contest::run(directory, processes, races, &[]);
    let machines = winners.iter().collect::<BTreeSet<_>>().len();
    println!(
        "{races} races of {processes} processes in {:.0?}: one winner each, {machines} machines won",
        start.elapsed()
    );
    println!("all {} notes are on the remote, and git fsck is clean", races * processes);
    report("a claim", times);
}

/// Doubles the fleet up to `max_machines` machines.
fn measure_pushes(directory: &Path, max_machines: usize, rounds: usize) {
    for machines in (0..=max_machines.ilog2()).map(|power| 1 << power) {
        let latencies = push::run(&directory.join(machines.to_string()), machines, rounds);
        report(&format!("{machines} at once, and none lost"), latencies);
    }
}

/// Times `Race::winner` in each state that a watcher meets.
fn measure_polling(directory: &Path, notes: usize) {
    let (remote, model) = (directory.join("remote.git"), directory.join("model"));
    contest::init(&remote);
    let peer = contest::join(&remote, "peer");
    let numbers: Vec<_> = (0..notes).collect();
    numbers.chunks(100).for_each(|numbers| publish(&peer, numbers));
    let watcher = contest::join(&remote, "watcher");

    let races = |number| {
        contest::write_model(&model, "llama", number);
        let target = Target::of_model(&model, "model", RaceKind::Recipe).unwrap();
        (Race::new(&watcher, &target), Race::new(&peer, &target))
    };
    let time_poll = |race: &Race, is_won: bool| {
        let start = Instant::now();
        assert_eq!(race.winner().unwrap().is_some(), is_won);
        start.elapsed()
    };
    let (open, _) = races(0);
    let after_note = |number| {
        publish(&peer, &[notes + number]);
        time_poll(&open, false)
    };
    let after_victory = |number| {
        let (watched, peer_race) = races(number);
        peer_race.claim(&contest::claim("claim")).unwrap();
        time_poll(&watched, true)
    };
    println!("looking for a winner among {notes} notes");
    report("nothing is new", (0..POLL_COUNT).map(|_| time_poll(&open, false)).collect());
    report("a note is new", (0..POLL_COUNT).map(after_note).collect());
    report("the victory is new", (1..=POLL_COUNT).map(after_victory).collect());
}

/// One commit. Half of the notes are issues, and half are drafts in the target's model directory.
fn publish(workspace: &Workspace, numbers: &[usize]) {
    let note = |number: &usize| {
        let origin = Origin::new(workspace.machine_id(), format!("evo-{number:05}"));
        let body = format!("第 {number} 次尝试：第一层注意力的输出与参考实现不一致。\n").repeat(12);
        match number % 2 {
            0 => Note::issue(&origin, "注意力不一致", "旋转的配对方式", Severity::Minor, &body),
            _ => Note::draft(&origin, "llama", "草稿", &body),
        }
    };
    let change = numbers.iter().map(note).fold(Change::new("Add notes"), |change, note| change.note(&note));
    workspace.publish(Writer::Learner, change).unwrap();
}

fn report(label: &str, mut times: Vec<Duration>) {
    times.sort();
    let [median, high, worst] = [50, 95, 100].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
    println!("{label}: median {median:.0?}, 95th percentile {high:.0?}, worst {worst:.0?} of {}", times.len());
}
