//! L2: what earlier victories passed must still pass. Each victory carries its own cases.

use metainfer_util::stored;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::compare::{Judge, Tally};
use super::correctness::{TwinJudge, together};
use super::report::{Check, Failure, Finding};
use crate::reference::cases::{Case, Kind, TwinCases};
use crate::reference::subject::Subject;

const FORMAT: u64 = 1;
/// A victory's cases are a handful, and each is sent on a thread of its own.
const MAX_CASES: usize = 64;

/// What a victory keeps.
#[derive(Serialize, Deserialize)]
pub(super) struct Kept {
    format: u64,
    /// The fingerprints of the model that answered `cases`.
    weights: String,
    config: String,
    cases: Vec<Case>,
    twins: Vec<TwinCases>,
}

impl Kept {
    pub(super) fn new(subject: &Subject, cases: &[Case], twins: &[&TwinCases]) -> Self {
        Self {
            format: FORMAT,
            weights: subject.fingerprint.clone(),
            config: digest(subject),
            cases: cases.iter().filter(|case| matches!(case.kind, Kind::Short | Kind::BatchOnly)).cloned().collect(),
            twins: twins.iter().copied().cloned().collect(),
        }
    }

    pub(super) fn read_all(values: &[Value]) -> Result<Vec<Self>, Failure> {
        let unreadable = |why| Failure::new("an earlier victory's cases cannot be read", why);
        values.iter().filter(|value| !value.is_null()).map(|value| Self::read(value).map_err(unreadable)).collect()
    }

    fn read(value: &Value) -> Result<Self, String> {
        stored::check_format(value["format"].as_u64(), FORMAT).map_err(|later| later.to_string())?;
        let kept = Self::deserialize(value).map_err(|error| error.to_string())?;
        let is_whole = |cases: &Vec<Case>| cases.len() <= MAX_CASES && cases.iter().all(Case::is_whole);
        if !kept.twins.iter().map(|twin| &twin.cases).chain([&kept.cases]).all(is_whole) {
            return Err("they are damaged".into());
        }
        Ok(kept)
    }
}

fn digest(subject: &Subject) -> String {
    format!("{:x}", Sha256::digest(Value::from(subject.config.values().clone()).to_string()))
}

/// The cases that were answered by this very model.
pub(super) fn earlier_cases(judge: Option<&Judge>, subject: &Subject, kept: &[Kept]) -> Check {
    const NAME: &str = "earlier cases";
    let config = digest(subject);
    let is_of_this_model = |kept: &&Kept| kept.weights == subject.fingerprint && kept.config == config;
    let lists: Vec<_> =
        kept.iter().filter(is_of_this_model).map(|kept| &kept.cases).filter(|it| !it.is_empty()).collect();
    let walk = |judge: &Judge| -> Finding {
        let mut tally = Tally::default();
        for cases in &lists {
            tally.add(together(judge, cases)?);
        }
        tally.verdict(judge.standard, 1)
    };
    match judge {
        _ if lists.is_empty() => Check::not_applicable(NAME, "no victory keeps cases of these weights"),
        Some(judge) => Check::of(NAME, walk(judge)),
        None => Check::could_not_run(NAME, "the candidate did not answer"),
    }
}

pub(super) fn earlier_twins(judge: Option<&TwinJudge>, kept: &[Kept]) -> Check {
    const NAME: &str = "earlier twins";
    let twins: Vec<TwinCases> = kept.iter().flat_map(|kept| kept.twins.clone()).collect();
    match judge {
        None => Check::not_applicable(NAME, "only a recipe has to serve other sizes"),
        Some(_) if twins.is_empty() => Check::not_applicable(NAME, "this architecture has won no target before"),
        Some(judge) => Check::of(NAME, judge.judge(&twins).map(|(summary, _)| summary)),
    }
}
