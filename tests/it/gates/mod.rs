//! The gates and their references, without Python: a recording of the tiny model replaces transformers.

mod cheats;
mod command;
#[cfg(target_os = "linux")]
pub(crate) mod directories;
mod proxy;
mod recipes;
mod references;
mod servers;
#[cfg(target_os = "linux")]
pub(crate) mod valid_servers;

use std::fs;
use std::path::Path;

use metainfer_core::gates::{self, Candidate, Check, Gate, GateOptions, Outcome, Report};
use metainfer_core::reference::{Reference, ReferenceError, ReferenceOptions, Source};
use metainfer_core::{EngineOptions, Precision, StopFlag};
use serde_json::{Value, json};

use crate::support::*;

pub(crate) const BUILT_IN: Candidate = Candidate::BuiltIn { recipes: Vec::new() };

fn read_recording() -> Value {
    read_json(RECORDING_PATH)
}

fn find_reference(model: impl AsRef<Path>, source: impl AsRef<std::ffi::OsStr>) -> Result<Reference, ReferenceError> {
    let mut options = ReferenceOptions::default();
    options.source = Some(Source::new(source));
    Reference::find(model, &options)
}

fn load_recording() -> Reference {
    find_reference(TINY_MODEL, RECORDING_PATH).unwrap()
}

pub(crate) fn create_gate_options() -> GateOptions {
    let mut options = GateOptions::default();
    options.engine.threads = Some(1);
    (options.start_timeout, options.request_timeout) = (DEFAULT_TIMEOUT, DEFAULT_TIMEOUT);
    options
}

fn use_f32(options: &mut GateOptions) {
    options.engine.precision = Precision::F32;
}

fn run_gates_on(
    reference: &Reference,
    model: impl AsRef<Path>,
    candidate: &Candidate,
    configure: impl FnOnce(&mut GateOptions),
) -> Report {
    let mut options = create_gate_options();
    configure(&mut options);
    gates::run(model, candidate, reference, &options, &StopFlag::default(), |_| {}).unwrap()
}

/// Runs the gates on the tiny model, against its recording.
fn run_gates(candidate: &Candidate, configure: impl FnOnce(&mut GateOptions)) -> Report {
    run_gates_on(&load_recording(), TINY_MODEL, candidate, configure)
}

#[track_caller]
fn get_check<'a>(report: &'a Report, name: &str) -> &'a Check {
    let mut checks = report.gates.iter().flat_map(|result| &result.checks);
    checks.find(|check| check.name == name).unwrap_or_else(|| panic!("no check `{name}` in\n{report}"))
}

#[track_caller]
fn assert_passes(report: &Report, name: &str) {
    assert_eq!(get_check(report, name).outcome, Outcome::Passed, "{report}");
}

/// Returns the detail of the matching failure.
#[track_caller]
fn assert_fails<'a>(report: &'a Report, gate: Gate, name: &str, reason: &str) -> &'a str {
    let failure = report
        .failures()
        .find(|(failed_gate, check)| *failed_gate == gate && check.name == name && check.summary.contains(reason));
    assert!(failure.is_some(), "expected `{name}` to fail with `{reason}`:\n{report}");
    assert!(!report.passed && !report.proves_recipe && report.regression().is_null());
    failure.unwrap().1.detail.as_deref().unwrap_or_default()
}
