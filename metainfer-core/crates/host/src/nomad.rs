//! The nomad, whose tunnel stays open for as long as the caller holds its handle.

use std::collections::BTreeMap;
use std::sync::{PoisonError, RwLock};

use metainfer_cloud::nomad::{Config, Event, Nomad, NomadError, Place, Progress, Report};
use metainfer_util::StopFlag;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use serde_json::json;

use super::machine::WithSummary;
use super::options::HubOptions;
use super::runtime::handle::Resource;
use super::runtime::operation::{Created, operations};
use super::values::FilePath;
use super::{Error, Job, Result};

operations! {
    "nomad.open": Detachable => open_nomad,
    "nomad.run"(): Graceful => |job| with_nomad(job, |nomad, stop, report| nomad.run(stop, report)),
    "nomad.keep"(): Graceful => |job| with_nomad(job, |nomad, stop, report| nomad.keep(stop, report)),
    "nomad.go": Graceful => start_instance,
    "nomad.off"(): Graceful => |job| with_nomad(job, |nomad, stop, report| nomad.off(stop, report)).map(WithSummary::new),
    "nomad.report"(): Detachable => |job| with_nomad(job, |nomad, _, _| nomad.report()).map(WithSummary::new),
    "nomad.dry_run": Detachable => list_planned_steps,
}

struct OpenNomad {
    /// Each running call holds a read lock.
    nomad: RwLock<Option<Nomad>>,
    closing: StopFlag,
}

impl Resource for OpenNomad {
    fn name() -> &'static str {
        "nomad"
    }

    fn close(&self) {
        self.closing.stop();
        self.nomad.write().unwrap_or_else(PoisonError::into_inner).take();
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct NomadOptions {
    #[schemars(skip)]
    config: FilePath,
    #[serde(rename = "...hub")]
    hub: HubOptions,
    /// Values for the variables of `pass_env` and for METAINFER_SSH_PASSWORD, which override the environment.
    #[serde(default, deserialize_with = "parse_variables")]
    variables: BTreeMap<String, String>,
}

/// Its error quotes no value, since the variables hold secrets.
fn parse_variables<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, String>, D::Error> {
    BTreeMap::deserialize(deserializer).map_err(|_| de::Error::custom("expected an object of strings"))
}

fn open_nomad(_: &Job, options: NomadOptions) -> Result<Created<(), OpenNomad>> {
    let nomad = Nomad::from_env(Config::from_file(options.config.0)?).with_hub(options.hub.resolve());
    let nomad = options.variables.iter().fold(nomad, |nomad, (name, value)| nomad.with_variable(name, value));
    Ok(Created((), OpenNomad { nomad: RwLock::new(Some(nomad)), closing: StopFlag::default() }))
}

/// Closing the nomad also cancels `call`.
fn with_nomad<T>(
    job: &Job,
    call: impl FnOnce(&Nomad, &StopFlag, &dyn Fn(Progress)) -> Result<T, NomadError>,
) -> Result<T> {
    let open = job.get_resource::<OpenNomad>()?;
    let nomad = open.nomad.read().unwrap_or_else(PoisonError::into_inner);
    let (nomad, stop) = (nomad.as_ref().ok_or_else(Error::cancelled)?, job.stop_flag());
    let report = |progress: Progress| job.report_progress("nomad", &progress, json!({"status": progress.status}));
    Ok(stop.raise_when(|| open.closing.is_stopped(), || call(nomad, stop, &report))?)
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct GoOptions {
    /// An existing instance of the account to adopt. The nomad stops it once another replaces it, and never deletes it.
    instance: Option<String>,
}

/// The machine to serve on.
#[derive(Deserialize, JsonSchema)]
pub(super) struct TargetMachine {
    /// The SSH command of a machine that has no provider API.
    #[serde(rename = "line")]
    ssh_command: Option<String>,
    #[serde(rename = "...options")]
    options: GoOptions,
}

impl TargetMachine {
    fn resolve(self) -> Result<Option<Place>> {
        match (self.ssh_command, self.options.instance) {
            (Some(_), Some(_)) => Err(Error::invalid("`line` and `instance` are mutually exclusive")),
            (ssh_command, instance) => Ok(ssh_command.map(Place::Line).or(instance.map(Place::Instance))),
        }
    }
}

fn start_instance(job: &Job, target: TargetMachine) -> Result<WithSummary<Report>> {
    let target = target.resolve()?;
    with_nomad(job, |nomad, stop, report| nomad.go(target, stop, report)).map(WithSummary::new)
}

#[derive(Deserialize, JsonSchema)]
struct DryRunArguments {
    command: String,
    #[serde(rename = "...target")]
    target: TargetMachine,
}

fn list_planned_steps(job: &Job, arguments: DryRunArguments) -> Result<Vec<String>> {
    let event = match (arguments.command.as_str(), arguments.target.resolve()?) {
        ("run", None) => Event::Start,
        ("go", target) => Event::On(target),
        ("off", None) => Event::Off,
        _ => return Err(Error::invalid_option("command", "expected run, go or off, of which only go takes a machine")),
    };
    with_nomad(job, |nomad, _, _| nomad.dry_run(event))
}
