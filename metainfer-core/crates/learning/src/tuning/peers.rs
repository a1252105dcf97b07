//! Publishes an advance for other tuners, and reads theirs as proposals.

use std::collections::BTreeMap;

use metainfer_knowledge::layout::PLANS;
use metainfer_knowledge::{Change, Source, to_safe_name};
use metainfer_util::stored;
use serde::{Deserialize, Serialize};

use super::entry::Job;
use super::store::{RoundResult, Strategy};
use super::{Build, Finding, Measurement, Offer, Result, Round, winners};
use crate::loops::files;

const FORMAT: u64 = 1;

/// Contains the complete source, since the accompanying patch may not apply to a peer's baseline.
#[derive(Serialize, Deserialize)]
struct TunedServer {
    format: u64,
    direction: String,
    hardware: String,
    measurement: Measurement,
    source: Source,
}

fn get_servers_directory(job: &Job) -> String {
    format!("{PLANS}/servers/{}", to_safe_name(job.target.id()))
}

pub(super) fn create_winner_change(job: &Job, round: Round, strategy: Strategy, result: RoundResult) -> Result<Change> {
    let (Offer::Candidate { direction, build }, Finding::Measured(measurement)) = (strategy.offer, result.finding)
    else {
        return Err(job.get_store().create_state_error("`pending` advances a round that was not measured").into());
    };
    let change = Change::new(format!("Keep what {round} won"));
    match build {
        Build::Settings(settings) => {
            let (Job { workspace, model, options, .. }, round, kpi) = (job, &round.to_string(), measurement.candidate);
            let (engine, goal, workload) = (&options.engine, options.goal, &options.workload);
            let (path, text) =
                winners::encode_record(workspace, model, engine, round, &settings, goal, workload.id(), kpi)?;
            Ok(change.file(path, text))
        }
        Build::Server(source) => {
            let stem = format!("{}/{}+{round}", get_servers_directory(job), to_safe_name(job.workspace.machine_id()));
            let record = TunedServer { format: FORMAT, direction, hardware: job.hardware.into(), measurement, source };
            let text = format!("{:#}\n", serde_json::json!(record));
            Ok(change.file(format!("{stem}.json"), text).file(format!("{stem}.patch"), strategy.change))
        }
    }
}

/// The winners of other machines and tasks, each with a direction that names its origin.
pub(super) fn list_winners(job: &Job, baseline: &Build) -> Result<Vec<(String, Build)>> {
    if baseline.settings().is_none() {
        return list_servers(job);
    }
    let (Job { workspace, model, .. }, engine) = (job, &job.options.engine);
    // The settings that `serve` currently uses, which an advance would replace.
    let served = winners::best(workspace, model, engine).filter(|tuned| tuned.machine == workspace.machine_id());
    let settings =
        served.map(|tuned| tuned.settings).into_iter().chain(winners::list_peer_settings(workspace, model, engine));
    Ok(settings.map(Build::Settings).map(|build| (format!("an earlier winner: {build}"), build)).collect())
}

/// Each machine's latest server.
fn list_servers(job: &Job) -> Result<Vec<(String, Build)>> {
    let (snapshot, directory) = (job.workspace.snapshot()?, get_servers_directory(job));
    let paths = snapshot.list(&directory)?;
    let mut latest = BTreeMap::new();
    for path in paths.iter().filter(|path| path.ends_with(".json")) {
        let Some((machine, rest)) = path[directory.len() + 1..].split_once('+') else { continue };
        let Some(round) = Round::parse_prefix(rest) else { continue };
        let newest = latest.entry(machine).or_insert((round, path));
        *newest = (round, path).max(*newest);
    }
    let mut found = Vec::new();
    for (machine, (round, path)) in latest {
        let direction = format!("the server of {machine}, {round}");
        // Anyone can push under this machine's name, so its own code is read from the local disk.
        if machine == to_safe_name(job.workspace.machine_id())
            && let Ok(Some(Strategy { offer: Offer::Candidate { build, .. }, .. })) =
                files::read(&job.get_store().get_strategy_path(round))
        {
            // A server passed as `from` is tuned, not replaced.
            found.extend(job.options.from.is_none().then_some((direction, build)));
        } else if job.options.trust_fleet_code {
            match stored::decode::<TunedServer>(&snapshot.read(path)?.unwrap_or_default(), FORMAT) {
                Ok(record) => found.push((direction, Build::Server(record.source))),
                Err(error) => tracing::warn!("skipping {path}: {error}"),
            }
        }
    }
    Ok(found)
}
