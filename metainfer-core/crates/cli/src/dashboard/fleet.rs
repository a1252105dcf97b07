//! Rounds and victories, grouped into races and tuning runs.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use metainfer_knowledge::race;
use metainfer_knowledge::race::Victory;
use serde_json::{Value, json};

use super::index::{Content, Index, REVOCATION_SUFFIX, VICTORY_SUFFIX};
use super::round::Round;
use super::{parse_time_ms, truncate};

const MAX_PROBLEMS: usize = 200;
const MAX_CHECKS: usize = 200;

#[derive(Default)]
struct Race<'a> {
    /// By machine.
    lanes: BTreeMap<&'a str, Vec<&'a Round>>,
    wins: Vec<Win<'a>>,
}

struct Win<'a> {
    /// `None` if the record cannot be read.
    record: Option<&'a Victory>,
    /// The revocation applies even if it cannot be read.
    revocation: Option<&'a Content>,
}

/// One machine's rounds on one task. It is never empty.
struct Run<'a>(Vec<&'a Round>);

/// A summary of every race and run, newest first, and the unreadable files.
pub(super) fn get_overview(index: &Index) -> Value {
    let newest_first = |mut summaries: Vec<Value>| {
        summaries.sort_by_key(|summary| Reverse(summary["began"].as_i64()));
        summaries
    };
    json!({
        "races": newest_first(group_races(index).iter().map(|(id, race)| race.summarize(id)).collect()),
        "runs": newest_first(group_runs(index).iter().map(|(id, run)| run.summarize(id)).collect()),
        "notes": index.notes().count(),
        "problems": index.problems().take(MAX_PROBLEMS).map(truncate).collect::<Vec<_>>(),
        "problem_count": index.problems().count(),
    })
}

pub(super) fn get_race(index: &Index, id: &str) -> Option<Value> {
    let race = group_races(index).remove(id)?;
    let lane = |(machine, rounds): (&&str, &Vec<&Round>)| json!({"machine": machine, "hardware": rounds[0].hardware, "rounds": rounds});
    let mut detail = race.summarize(id);
    detail["lanes"] = race.lanes.iter().map(lane).collect();
    detail["victories"] = race.wins.iter().filter_map(Win::to_json).collect();
    Some(detail)
}

pub(super) fn get_run(index: &Index, id: &str) -> Option<Value> {
    let run = group_runs(index).remove(id)?;
    let mut detail = run.summarize(id);
    detail["rounds"] = json!(run.0);
    Some(detail)
}

/// By target.
fn group_races(index: &Index) -> BTreeMap<&str, Race<'_>> {
    let mut races = BTreeMap::<_, Race>::new();
    for round in get_sorted_rounds(index, false) {
        races.entry(round.target.as_str()).or_default().lanes.entry(&round.machine).or_default().push(round);
    }
    for (path, content) in index.files() {
        let Some((target, _claim)) =
            race::parse_victory_path(path, VICTORY_SUFFIX).and_then(|name| name.rsplit_once('-'))
        else {
            continue;
        };
        let record = if let Content::Victory(victory) = content { Some(&**victory) } else { None };
        let revocation = index.get(&format!("{}{REVOCATION_SUFFIX}", path.trim_end_matches(VICTORY_SUFFIX)));
        races.entry(target).or_default().wins.push(Win { record, revocation });
    }
    races.values_mut().for_each(|race| race.wins.sort_by_key(|win| win.record.map(|record| &record.time)));
    races
}

fn group_runs(index: &Index) -> BTreeMap<String, Run<'_>> {
    let mut runs = BTreeMap::new();
    for round in get_sorted_rounds(index, true) {
        let task = if round.task.is_empty() { &round.target } else { &round.task };
        runs.entry(format!("{}/{task}", round.machine)).or_insert(Run(Vec::new())).0.push(round);
    }
    runs
}

fn get_sorted_rounds(index: &Index, is_tuning: bool) -> Vec<&Round> {
    let mut rounds: Vec<_> = index.rounds().filter(|round| round.is_tuning() == is_tuning).collect();
    rounds.sort_by_key(|round| round.sort_key());
    rounds
}

impl Race<'_> {
    fn summarize(&self, id: &str) -> Value {
        let (rounds, records) = (self.lanes.values().flatten(), self.wins.iter().filter_map(|win| win.record));
        let won_at = records.clone().filter_map(|record| parse_time_ms(&record.time));
        let times = rounds.clone().flat_map(|round| [round.began, round.time]).chain(won_at);
        let labels = records.map(|record| &record.label).chain(rounds.map(|round| &round.model));
        // As in the race protocol, the oldest unrevoked victory wins.
        let active_win = self.wins.iter().find(|win| win.revocation.is_none());
        let has_given_up = |lane: &Vec<&Round>| lane.last().is_some_and(|round| round.verdict == "PAUSE");
        let state = match active_win {
            Some(Win { record: Some(_), .. }) => "won",
            Some(_) => "unreadable",
            None if !self.wins.is_empty() => "reopened",
            None if self.lanes.values().all(has_given_up) => "abandoned",
            None => "open",
        };
        json!({
            "id": id,
            "model": truncate(labels.map(String::as_str).find(|label| !label.is_empty()).unwrap_or(id)),
            "state": state,
            "winner": active_win.and_then(|win| win.record).map(|record| truncate(&record.machine)),
            "machines": self.lanes.len(),
            "began": times.clone().min(),
            "time": times.max(),
        })
    }
}

impl Win<'_> {
    fn to_json(&self) -> Option<Value> {
        let Victory { name, machine, round, time, recipe_path, evidence, .. } = self.record?;
        fn as_slice(value: &Value) -> &[Value] {
            value.as_array().map_or(&[], Vec::as_slice)
        }
        let text = |value: &Value| truncate(value.as_str().unwrap_or_default());
        let checks = as_slice(&evidence["gates"]).iter().flat_map(|gate| {
            as_slice(&gate["checks"])
                .iter()
                .map(move |check| [&gate["gate"], &check["name"], &check["outcome"], &check["summary"]].map(text))
        });
        let reason = |file: &Content| {
            if let Content::Revocation(record) = file { truncate(&record.reason) } else { String::new() }
        };
        Some(json!({
            "name": truncate(name),
            "machine": truncate(machine),
            "round": truncate(round),
            "time": parse_time_ms(time),
            "recipe": recipe_path,
            "checks": checks.take(MAX_CHECKS).collect::<Vec<_>>(),
            "revoked": self.revocation.map(reason),
        }))
    }
}

impl Run<'_> {
    fn summarize(&self, id: &str) -> Value {
        let (first, last) = (self.0[0], self.0[self.0.len() - 1]);
        let advances = self.0.iter().filter(|round| round.verdict == "ADVANCE");
        json!({
            "id": id,
            "model": last.model,
            "machine": last.machine,
            "hardware": last.hardware,
            "goal": last.goal,
            "round_count": self.0.len(),
            "gain": advances.filter_map(|round| round.gain).map(|gain| 1.0 + gain).product::<f64>() - 1.0,
            "began": first.time,
            "time": last.time,
        })
    }
}
