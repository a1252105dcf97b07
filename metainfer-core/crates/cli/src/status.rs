//! `metainfer status`: this machine's race and tuning, the victories, and each machine's last round.

use anyhow::Result;
use clap::Args;
use metainfer_knowledge::Note;
use metainfer_knowledge::race::Victory;
use metainfer_learning::evolution::{Outcome, State};
use metainfer_learning::{setup, tuning};
use serde_json::json;

use crate::output::{Output, pluralize, sanitize};
use crate::workspace::WorkspaceArg;

#[derive(Args)]
pub struct Status {
    /// Show the last pulled state without contacting the remote
    #[arg(long)]
    offline: bool,
    #[command(flatten)]
    workspace: WorkspaceArg,
}

impl Status {
    pub fn run(self, output: Output) -> Result<()> {
        let report = setup::Status::collect(&self.workspace.open()?, !self.offline)?;
        let setup::Status { race, tuning, machine, workspace, remote, remote_error, queued } = &report;
        let mut lines =
            vec![format!("machine    {machine}"), format!("workspace  {workspace}"), format!("remote     {remote}")];
        lines.extend(remote_error.iter().map(|error| format!("           the status may be stale: {error}")));
        lines.extend((*queued > 0).then(|| format!("queued     {queued} to push")));
        lines.extend(
            race.learning.iter().map(|state| format!("learning   {}", describe_learning(state, &race.victories))),
        );
        lines.extend(describe_tuning(tuning));
        if !race.victories.is_empty() {
            lines.push("\nVictories".into());
        }
        for victory in &race.victories {
            let Victory { label, model_type, machine, time, target, .. } = victory;
            lines.push(format!("  {label} ({model_type}) by {machine}, {time}, {target}"));
        }
        if !race.fleet.is_empty() || !tuning.fleet.is_empty() {
            lines.push("\nLast round of each machine".into());
        }
        lines.extend(race.fleet.iter().chain(&tuning.fleet).map(describe_round));
        output.emit(&json!(report), sanitize(&lines.join("\n")))
    }
}

fn describe_learning(state: &State, victories: &[Victory]) -> String {
    let victory = victories.iter().find(|victory| state.target.as_ref() == Some(&victory.target));
    let failures = pluralize(state.consecutive_failures_with_opensource, "failure");
    let progress = match (state.outcome, &state.winner) {
        (Some(Outcome::Won), _) => "won".into(),
        (Some(_), Some(winner)) => format!("lost to {winner}"),
        (Some(_), None) => format!("gave up: {}", state.diagnosis_notes),
        (None, _) => match victory {
            Some(victory) => format!("unfinished here, and {} has won", victory.machine),
            None => format!("{}, {failures} in a row", state.phase),
        },
    };
    format!("{}, evo-{:03}, {progress}", state.target_model, state.evo_round)
}

fn describe_tuning(status: &tuning::Status) -> Vec<String> {
    let Some(state) = &status.state else { return Vec::new() };
    let progress = match state.is_waiting() {
        true => "nothing left to try".into(),
        false => format!("{} in a row", pluralize(state.consecutive_rollbacks, "rollback")),
    };
    let (model, round) = (&state.target_model, tuning::Round(state.iteration_count));
    let mut lines = vec![format!("tuning     {model} for {}, {round}, {progress}", state.goal)];
    let origin = state
        .baseline_round()
        .map_or("the starting point".into(), |round| format!("{:+.1}%, from {round}", state.total_gain * 100.0));
    lines.extend(state.kpi().map(|kpi| format!("baseline   {kpi} ({origin})")));
    lines.extend(status.server.iter().map(|directory| format!("server     {}", directory.display())));
    lines
}

fn describe_round(summary: &Note) -> String {
    let keys = ["machine", "round", "model", "phase", "verdict", "reason"];
    match keys.map(|key| summary.get(key)) {
        [Some(machine), Some(round), Some(model), Some(phase), Some(verdict), Some(reason)] => {
            format!("  {machine}  {model}  {round} {phase}  {verdict}: {reason}")
        }
        _ => format!("  {}  {}", summary.path, summary.title),
    }
}
