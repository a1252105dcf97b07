//! Real processes that claim the same targets at the same moment, and a check of the remote by git itself.
//! The benchmark runs it at full size, and a test at a small one.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use metainfer_core::knowledge::{self, Change, InitOptions, Note, Origin, Workspace, Writer};
use metainfer_core::race::{Claim, Race, RaceKind, Target, Verdict};
use serde_json::{Value, json};

pub const RECIPE: &str = include_str!("../../notebooks-cn/02_model_specifics/llama/recipes/llama.toml");
pub const VICTORIES: &str = "notebooks-cn/02_model_specifics/llama/victories";
const WORKSPACE: &str = "METAINFER_CONTESTANT";
/// A contestant may run inside a test harness, which writes to stdout too.
const PREFIX: &str = "contestant: ";

/// Runs git in `directory`, and returns its stdout and stderr.
pub fn git(directory: &Path, arguments: &[&str]) -> String {
    let mut command = Command::new("git");
    command.args(["-c", "user.name=Person", "-c", "user.email=person@example.com", "-c", "commit.gpgSign=false"]);
    let output = command.args(arguments).current_dir(directory).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "git {arguments:?}: {text}");
    text.trim().into()
}

pub fn init(remote: &Path) {
    knowledge::init(remote.to_str().unwrap(), &InitOptions::default()).unwrap();
}

pub fn join(remote: &Path, machine: &str) -> Workspace {
    Workspace::join(remote.to_str().unwrap(), remote.with_file_name(machine), machine).unwrap()
}

/// Writes a directory with the files that identify a target. Each `number` yields a distinct target.
pub fn write_model(directory: &Path, model_type: &str, number: usize) {
    let header = r#"{"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}"#;
    let weights = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 4]].concat();
    fs::create_dir_all(directory).unwrap();
    fs::write(directory.join("model.safetensors"), weights).unwrap();
    fs::write(directory.join("config.json"), json!({"model_type": model_type, "number": number}).to_string()).unwrap();
}

pub fn claim(id: &str) -> Claim {
    let mut claim = Claim::new(id);
    claim.recipe = Some(RECIPE.into());
    claim
}

/// If this process was started as a contestant, handles commands until stdin closes and returns true.
pub fn run_as_contestant() -> bool {
    let Some(directory) = env::var_os(WORKSPACE) else { return false };
    let workspace = Workspace::open(directory).unwrap();
    let respond = |response: Value| println!("\n{PREFIX}{response}");
    respond(json!("ready"));
    for command in io::stdin().lines() {
        let (model, round, note_first): (String, String, bool) = serde_json::from_str(&command.unwrap()).unwrap();
        let target = Target::of_model(&model, &round, RaceKind::Recipe).unwrap();
        let note = Note::summary(&Origin::new(workspace.machine_id(), &round), "本轮小结", "已提交胜利声明。");
        let publish = || workspace.publish(Writer::Learner, Change::new("Sum up a round").note(&note)).unwrap();
        if note_first {
            publish();
        }
        let start = Instant::now();
        let (won, victory) = match Race::new(&workspace, &target).claim(&claim(&Claim::unique_id())).unwrap() {
            Verdict::Won(victory) => (true, victory),
            Verdict::Lost(victory) => (false, victory),
            other => panic!("{other:?}"),
        };
        let elapsed = start.elapsed();
        if !note_first {
            publish();
        }
        respond(json!([won, victory.name, victory.machine, note.path, elapsed]));
    }
    workspace.sync().unwrap();
    true
}

struct Contestant {
    machine: String,
    process: Child,
    commands: ChildStdin,
    responses: Lines<BufReader<ChildStdout>>,
}

impl Contestant {
    fn start(remote: &Path, machine: String, arguments: &[&str]) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(arguments).env(WORKSPACE, join(remote, &machine).folder());
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (commands, responses) =
            (process.stdin.take().unwrap(), BufReader::new(process.stdout.take().unwrap()).lines());
        Self { machine, process, commands, responses }
    }

    fn read_response(&mut self) -> Value {
        let line = self.responses.find_map(|line| Some(line.unwrap().strip_prefix(PREFIX)?.to_owned()));
        serde_json::from_str(&line.unwrap_or_else(|| panic!("{} exited early", self.machine))).unwrap()
    }

    fn finish(mut self) {
        drop(self.commands);
        self.responses.for_each(drop);
        assert!(self.process.wait().unwrap().success(), "{} has failed", self.machine);
    }
}

/// Runs the contest in an empty `directory`, and panics if an invariant is violated. This program, started with `arguments`,
/// must call [`run_as_contestant`]. Returns each race's winner, and each claim's latency.
pub fn run(directory: &Path, processes: usize, races: usize, arguments: &[&str]) -> (Vec<String>, Vec<Duration>) {
    let (remote, model) = (directory.join("remote.git"), directory.join("model"));
    init(&remote);
    let start = |number| Contestant::start(&remote, format!("machine-{number}"), arguments);
    let mut contestants: Vec<_> = (0..processes).map(start).collect();
    contestants.iter_mut().for_each(|contestant| assert_eq!(contestant.read_response(), "ready"));

    let (mut winners, mut times) = (Vec::new(), Vec::new());
    let (mut victories, mut notes) = (BTreeSet::new(), BTreeSet::new());
    for race in 0..races {
        write_model(&model, "llama", race);
        contestants.rotate_left(1);
        for (index, contestant) in contestants.iter_mut().enumerate() {
            // In every other race some push their note first, so that claims collide with notes too.
            let command = json!([model, format!("evo-{race:03}"), race % 2 == 1 && index % 2 == 0]);
            contestant.commands.write_all(format!("{command}\n").as_bytes()).unwrap();
        }
        let mut records = BTreeSet::new();
        for contestant in &mut contestants {
            let (won, victory, winner, note, elapsed): (bool, String, String, String, Duration) =
                serde_json::from_value(contestant.read_response()).unwrap();
            assert_eq!(won, winner == contestant.machine);
            winners.extend(won.then_some(winner));
            records.insert(format!("{VICTORIES}/{victory}.json"));
            notes.insert(note);
            times.push(elapsed);
        }
        assert_eq!((winners.len(), records.len()), (race + 1, 1), "race {race} must have one winner, known to all");
        victories.append(&mut records);
    }
    contestants.into_iter().for_each(Contestant::finish);

    let files = git(&remote, &["ls-tree", "-r", "--name-only", "HEAD"]);
    let is_record = |path: &&str| path.starts_with(VICTORIES) && !path.ends_with(".regression.json");
    let is_note = |path: &&str| path.starts_with("fleet/") && path.ends_with(".md");
    assert_eq!((victories.len(), notes.len()), (races, races * processes));
    assert_eq!(victories, files.lines().filter(is_record).map(String::from).collect());
    assert_eq!(notes, files.lines().filter(is_note).map(String::from).collect());
    // A rejected push may leave objects behind, which is not corruption.
    assert_eq!(git(&remote, &["fsck", "--full", "--strict", "--no-dangling"]), "");
    (winners, times)
}
