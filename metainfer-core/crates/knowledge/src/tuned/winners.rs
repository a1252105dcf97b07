//! The settings that tuning kept, stored for every machine with the same model shape and hardware.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::path::Path;

use chrono::{SecondsFormat, Utc};
use metainfer_compute::InstructionSet;
use metainfer_engine::sizing::get_default_thread_count;
use metainfer_engine::{Device, EngineOptions};
use metainfer_gpu::Gpus;
use metainfer_util::stored;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use super::kpi::{Goal, Kpi};
use super::settings::{Parameter, Settings};
use super::weights;
use crate::layout::PLANS;
use crate::race::{RaceError, RaceKind, Target};
use crate::{Workspace, to_safe_name};

const FORMAT: u64 = 1;

/// Settings that won a round of tuning.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Tuned {
    /// What won.
    pub settings: Settings,
    /// Where.
    pub machine: String,
    /// Such as `iter-007`.
    pub round: String,
    /// When, as RFC 3339 in UTC.
    pub time: String,
    /// What they were tuned for.
    pub goal: Goal,
    /// The id of the workload that they were tuned on.
    pub workload: String,
    /// What they reached there.
    pub kpi: Kpi,
    /// SHA-256 of the weights that were tuned, if `settings` have a `precision`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weights: Option<String>,
}

/// What decides which settings are fast, in words.
#[doc(hidden)]
pub fn describe_hardware(options: &EngineOptions) -> String {
    let system = System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    let cpu = system.cpus().first().map_or(std::env::consts::ARCH, |cpu| cpu.brand().trim());
    let list_gpus = || Gpus::detect(&options.gpus).cards.into_iter().map(|gpu| gpu.name);
    let mut parts =
        vec![format!("{cpu}, {} cores, {}", get_default_thread_count(), InstructionSet::detect_best().name())];
    match options.device {
        Device::Cpu => {}
        Device::Wgpu => parts.push("wgpu".into()),
        Device::Cuda(index) => parts.extend(list_gpus().nth(index)),
        Device::Auto => parts.extend(list_gpus()),
    }
    parts.join(", ")
}

fn get_settings_root() -> String {
    format!("{PLANS}/settings")
}

/// Where in the repository the records lie for the model in this directory, on this hardware.
/// It is no promise: the tests of the command plant records there.
#[doc(hidden)]
pub fn get_records_directory(model: &Path, options: &EngineOptions) -> Result<String, RaceError> {
    let target = Target::of_model(model, "", RaceKind::Recipe)?;
    Ok(format!("{}/{}/{}", get_settings_root(), target.id(), to_safe_name(&describe_hardware(options))))
}

/// The path and the text of the file that an ADVANCE in `round` publishes.
#[expect(clippy::too_many_arguments, reason = "each is a field of the record")]
#[doc(hidden)]
pub fn encode_record(
    workspace: &Workspace,
    model: &Path,
    options: &EngineOptions,
    round: &str,
    settings: &Settings,
    goal: Goal,
    workload_id: String,
    kpi: Kpi,
) -> Result<(String, String), RaceError> {
    let (machine, now, hardware) = (workspace.machine_id(), Utc::now(), describe_hardware(options));
    // With the time, since a machine that starts afresh numbers its rounds from 1 again.
    let name = format!("{}+{}+{}", to_safe_name(machine), to_safe_name(round), now.timestamp_millis());
    let mut document = json!(Tuned {
        settings: settings.clone(),
        machine: machine.into(),
        round: round.into(),
        time: now.to_rfc3339_opts(SecondsFormat::Millis, true),
        goal,
        workload: workload_id,
        kpi,
        weights: has_precision(settings).then(|| weights::compute_digest(workspace, model)).transpose()?,
    });
    (document["format"], document["hardware"]) = (json!(FORMAT), json!(hardware));
    Ok((format!("{}/{name}.json", get_records_directory(model, options)?), format!("{document:#}\n")))
}

fn parse(text: &str) -> Result<Tuned, Box<dyn std::error::Error>> {
    let mut tuned: Tuned = stored::decode(text.as_bytes(), FORMAT)?;
    // They are shown on a terminal.
    [&mut tuned.machine, &mut tuned.round].into_iter().for_each(|name| name.retain(|c| !c.is_control()));
    let threads = tuned.settings.0.get(&Parameter::Threads).and_then(Value::as_u64).unwrap_or(1);
    if threads > std::thread::available_parallelism().map_or(1, usize::from) as u64 {
        return Err(format!("it asks for {threads} threads, which is more than this machine has").into());
    }
    tuned.settings.apply(&mut EngineOptions::default())?;
    Ok(tuned)
}

/// The records for this model and hardware at the last commit that was fetched, newest first. Nothing depends on them,
/// so whatever cannot be read is left out with a warning.
fn read_records(workspace: &Workspace, model: &Path, options: &EngineOptions) -> Vec<Tuned> {
    let read_all = || -> Result<Vec<Tuned>, RaceError> {
        let snapshot = workspace.snapshot()?;
        let read = |path: &String| parse(&snapshot.read_text(path)?.unwrap_or_default());
        let paths = snapshot.list(&get_records_directory(model, options)?)?;
        let usable = |path| read(path).inspect_err(|error| tracing::warn!("leaving out {path}: {error}")).ok();
        Ok(paths.iter().filter_map(usable).collect())
    };
    let mut records =
        read_all().inspect_err(|error| tracing::warn!("going on without tuned settings: {error}")).unwrap_or_default();
    records.sort_by_cached_key(|tuned| Reverse(tuned.time.clone()));
    records
}

/// Each other machine's latest settings, newest first. They are proposals, to be checked and timed here.
#[doc(hidden)]
pub fn list_peer_settings(workspace: &Workspace, model: &Path, options: &EngineOptions) -> Vec<Settings> {
    let mut seen = std::collections::HashSet::from([workspace.machine_id().to_owned()]);
    let latest = read_records(workspace, model, options).into_iter().filter(|tuned| seen.insert(tuned.machine.clone()));
    latest.map(|tuned| tuned.settings).collect()
}

/// Whether any model has been tuned, which avoids fetching a model that has no records.
pub(crate) fn has_records(workspace: &Workspace) -> bool {
    let models = workspace.snapshot().and_then(|snapshot| snapshot.list_directories(&get_settings_root()));
    models.is_ok_and(|models| !models.is_empty())
}

/// The settings to serve the model in this directory with, on the device that `options` choose: this machine's latest, or
/// else the latest from the same hardware. A `precision` is kept only for the very weights whose quality was measured,
/// and only from this machine, since a budget of quality is its owner's to give.
pub fn best(workspace: &Workspace, model: impl AsRef<Path>, options: &EngineOptions) -> Option<Tuned> {
    let records = read_records(workspace, model.as_ref(), options);
    let own: Vec<_> = records.iter().filter(|tuned| tuned.machine == workspace.machine_id()).collect();
    let digest = LazyCell::new(|| weights::compute_digest(workspace, model.as_ref()).ok());
    let is_applicable =
        |tuned: &&Tuned| !has_precision(&tuned.settings) || tuned.weights.is_some() && tuned.weights == *digest;
    own.iter().copied().find(is_applicable).cloned().or_else(|| {
        let tuned = own.first().copied().or(records.first())?.clone();
        Some(Tuned { settings: tuned.settings.without(&["precision"]), weights: None, ..tuned })
    })
}

fn has_precision(settings: &Settings) -> bool {
    settings.0.contains_key(&Parameter::Precision)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use metainfer_test_support::fixture;

    use super::*;
    use crate::{Change, WorkspaceOptions, Writer};

    #[test]
    fn a_tuned_precision_applies_only_to_the_weights_that_were_measured() {
        let (home, copy, base) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap(), fixture("llama"));
        let workspace = WorkspaceOptions { home: Some(home.path().into()), ..Default::default() }.open().unwrap();
        let mut options = EngineOptions::default();
        options.device = Device::Cpu;
        let settings = "page_size=64,precision=int8".parse().unwrap();
        let kpi = Kpi { throughput_tok_s: 1.0, ttft_ms: 1.0, tpot_ms: 1.0 };
        let (path, text) =
            encode_record(&workspace, &base, &options, "iter-001", &settings, Goal::Throughput, "default".into(), kpi)
                .unwrap();
        workspace.publish(Writer::Tuner, Change::new("Keep settings").file(path, text)).unwrap();
        let get_settings = |model: &Path| best(&workspace, model, &options).unwrap().settings.to_string();

        for name in ["config.json", "model.safetensors"] {
            fs::write(copy.path().join(name), fs::read(base.join(name)).unwrap()).unwrap();
        }
        assert_eq!([get_settings(&base), get_settings(copy.path())], ["page_size=64,precision=int8"; 2]);

        let mut bytes = fs::read(copy.path().join("model.safetensors")).unwrap();
        let index = bytes.len() - 1001;
        bytes[index] ^= 1;
        fs::write(copy.path().join("model.safetensors"), bytes).unwrap();
        assert_eq!(get_settings(copy.path()), "page_size=64");
    }
}
