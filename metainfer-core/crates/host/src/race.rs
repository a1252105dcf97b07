//! The race for one target, and the winner records of all races.

use std::time::Duration;

use metainfer_knowledge::race::{self, Claim, Race, RaceKind, Target, Victory};
use metainfer_knowledge::{Source, Workspace};
use metainfer_util::StopFlag;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::knowledge::get_workspace;
use super::options::{FetchOptions, WithModel};
use super::runtime::handle::Resource;
use super::runtime::job::POLL_INTERVAL;
use super::runtime::operation::{Created, operations};
use super::values::{FilePath, PositiveSeconds, set_fields};
use super::{Error, Job, Result};

const DEFAULT_WATCH_INTERVAL: Duration = Duration::from_secs(1);

operations! {
    "race.new": Detachable => create_race,
    "race.winner"(): Graceful => |job| Ok(get_race(job)?.winner()?),
    "race.claim": Graceful => claim_win,
    "race.watch"(interval_seconds: Option<PositiveSeconds>): Graceful =>
        |job| wait_for_winner(job, interval_seconds.map_or(DEFAULT_WATCH_INTERVAL, Into::into)),
    "race.revoke"(reason: String): Graceful => |job| Ok(get_race(job)?.revoke(&reason)?),
    "workspace.victories"(model_type: Option<String>): Detachable =>
        |job| Ok(race::victories(&get_workspace(job)?, model_type.as_deref())?),
    "workspace.revoke"(victory: String, reason: String): Graceful =>
        |job| Ok(race::revoke(&get_workspace(job)?, &victory, &reason)?),
}

/// Each job builds its own [`Race`] from these, so that cancelling a job stops only its own git commands.
struct RaceContext(Workspace, Target);

impl Resource for RaceContext {
    fn name() -> &'static str {
        "race"
    }
}

fn get_race(job: &Job) -> Result<Race> {
    let RaceContext(workspace, target) = &*job.get_resource()?;
    Ok(Race::new(&workspace.interruptible(job.stop_flag()), target))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct RaceOptions {
    /// The model's display name.
    label: Option<String>,
    kind: Option<RaceKind>,
    #[serde(rename = "...fetch")]
    fetch: FetchOptions,
}

fn create_race(
    job: &Job,
    WithModel { model, options }: WithModel<RaceOptions>,
) -> Result<Created<Target, RaceContext>> {
    let workspace = Workspace::clone(&*job.get_resource()?);
    let directory = job.locate_model(&model, &options.fetch.hub.resolve())?;
    let (label, kind) = (options.label.unwrap_or(model), options.kind.unwrap_or(RaceKind::Recipe));
    let target = Target::of_model(directory, &label, kind)?;
    Ok(Created(target.clone(), RaceContext(workspace, target)))
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct ClaimOptions {
    /// An idempotency key. Store it first, to retry the claim after a crash.
    id: Option<String>,
    /// A recipe, as TOML text.
    recipe: Option<String>,
    /// The directory of a server's source.
    source: Option<FilePath>,
    evidence: Option<Value>,
    /// The field of this name in the gates' report.
    regression: Option<Value>,
    round: Option<String>,
}

/// Reads the server source in the directory that the option `name` specifies.
pub(super) fn read_source(name: &str, directory: Option<FilePath>) -> Result<Option<Source>> {
    directory.map(|directory| Source::read(directory.0).map_err(|error| Error::invalid_option(name, error))).transpose()
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Verdict {
    #[schemars(extend("enum" = ["won", "lost", "revoked"]))]
    verdict: &'static str,
    #[serde(rename = "victory")]
    winner: Option<Victory>,
}

fn claim_win(job: &Job, options: ClaimOptions) -> Result<Verdict> {
    let mut claim = Claim::new(Claim::unique_id());
    set_fields!(options, claim => id, recipe, evidence, regression, round);
    claim.source = read_source("source", options.source)?;
    Ok(match get_race(job)?.claim(&claim)? {
        race::Verdict::Won(winner) => Verdict { verdict: "won", winner: Some(winner) },
        race::Verdict::Lost(winner) => Verdict { verdict: "lost", winner: Some(winner) },
        race::Verdict::Revoked => Verdict { verdict: "revoked", winner: None },
    })
}

fn wait_for_winner(job: &Job, interval: Duration) -> Result<Victory> {
    let watch = get_race(job)?.watch(interval, StopFlag::default())?;
    while !job.stop_flag().is_stopped() {
        if let Some(winner) = watch.winner() {
            return Ok(winner.to_owned());
        }
        // Fails once the race has been closed.
        job.get_resource::<RaceContext>()?;
        std::thread::sleep(POLL_INTERVAL);
    }
    Err(Error::cancelled())
}
