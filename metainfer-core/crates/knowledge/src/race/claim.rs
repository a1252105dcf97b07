//! Claiming a victory: one commit that adds the record and the recipe or source to a base on which the race is open.

use metainfer_model::Recipe;
use serde_json::Value;

use super::layout::{self, VictoryPaths};
use super::swap::{self, Step};
use super::victory::{self, Regression};
use super::{RaceError, RaceKind, Target, Victory};
use crate::{Change, Snapshot, Source, Workspace, Writer, generate_random_name};

/// JSON is read to a depth of 128, and a record that nobody can read would block its race.
const MAX_JSON_DEPTH: usize = 100;

/// What a learner puts forward once it has passed the gates.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Claim {
    /// Tells this claim from the machine's others. Store it before claiming, so that a repeat can be read back.
    pub id: String,
    /// The verified recipe, as TOML. A recipe race needs one, and a server race takes none.
    pub recipe: Option<String>,
    /// The verified server. A server race needs one, and a recipe race takes none.
    pub source: Option<Source>,
    /// What the gates found. Everyone who reads the repository sees it.
    pub evidence: Value,
    /// What later winners for this `model_type` must still pass. Null for nothing.
    pub regression: Value,
    /// The round that passed, such as `evo-002`.
    pub round: String,
}

impl Claim {
    /// A claim with nothing but its id.
    pub fn new(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            recipe: None,
            source: None,
            evidence: Value::Null,
            regression: Value::Null,
            round: String::new(),
        }
    }

    /// A new id, from the system's randomness.
    pub fn unique_id() -> String {
        generate_random_name()
    }

    /// A victory stops every peer, so one that could serve nobody is refused here.
    fn check(&self, target: &Target) -> Result<(), String> {
        if self.id.is_empty() {
            return Err("it has no id".into());
        }
        if exceeds_depth(&self.evidence, MAX_JSON_DEPTH) || exceeds_depth(&self.regression, MAX_JSON_DEPTH) {
            return Err(format!("its evidence and regression data may nest {MAX_JSON_DEPTH} levels at most"));
        }
        match (target.kind(), &self.recipe) {
            (RaceKind::Server, None) => match self.source.as_ref().and_then(|source| source.text("serve.sh")) {
                Some(_) => Ok(()),
                None => Err("it has no source with a serve.sh".into()),
            },
            (RaceKind::Recipe, _) if self.source.is_some() => Err("a recipe race takes no source".into()),
            (RaceKind::Server, Some(_)) => Err("a server race takes no recipe".into()),
            (RaceKind::Recipe, None) => Err("it has no recipe".into()),
            (RaceKind::Recipe, Some(text)) => {
                let recipe = Recipe::parse(text).map_err(|error| error.to_string())?;
                let listed = recipe.model_types().iter().any(|listed| listed == target.model_type());
                listed.then_some(()).ok_or_else(|| format!("its recipe does not list `{}`", target.model_type()))
            }
        }
    }
}

/// How a claim ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// This claim is the victory, whether it landed now or on an earlier try.
    Won(Victory),
    /// Another claim is.
    Lost(Victory),
    /// This claim won on an earlier try and has been revoked since. The race is open, to a new claim.
    Revoked,
}

pub(super) fn submit(workspace: &Workspace, target: &Target, claim: &Claim) -> Result<Verdict, RaceError> {
    claim.check(target).map_err(|reason| RaceError::Invalid(format!("the claim was not made: {reason}")))?;
    let paths = VictoryPaths::of_claim(target, workspace.machine_id(), &claim.id);
    swap::compare_and_swap(workspace, Writer::Learner, |base| {
        if let Some(verdict) = find_verdict(base, target, &paths)? {
            return Ok(Step::Done(verdict));
        }
        let victory = Victory {
            name: paths.name.clone(),
            target: target.id().into(),
            kind: target.kind(),
            model_type: target.model_type().into(),
            label: target.label().into(),
            machine: workspace.machine_id().into(),
            claim: claim.id.clone(),
            round: claim.round.clone(),
            time: layout::format_now(),
            knowledge_commit: base.id().into(),
            recipe_path: claim.recipe.as_ref().map(|_| paths.recipe()),
            source_digest: claim.source.as_ref().map(Source::digest),
            evidence: claim.evidence.clone(),
            regression: claim.regression.clone(),
        };
        let mut change = Change::new(format!("Win {} for {}", target.id(), target.label().escape_debug()))
            .file(paths.record(), layout::encode(&victory)?)
            .file(paths.regression(), layout::encode(&Regression { regression: &claim.regression })?);
        if let Some(recipe) = &claim.recipe {
            change = change.file(paths.recipe(), recipe);
        }
        if let Some(source) = &claim.source {
            change = change.file(paths.source(), layout::encode(source)?);
        }
        Ok(Step::Push(change, Verdict::Won(victory)))
    })
}

/// How the claim at `paths` has ended, or `None` if it can still be made.
fn find_verdict(snapshot: &Snapshot, target: &Target, paths: &VictoryPaths) -> Result<Option<Verdict>, RaceError> {
    Ok(match victory::find_standing_victory(snapshot, target)? {
        Some(victory) if victory.name == paths.name => Some(Verdict::Won(victory)),
        Some(victory) => Some(Verdict::Lost(victory)),
        None => snapshot.read(&paths.revocation())?.map(|_| Verdict::Revoked),
    })
}

fn exceeds_depth(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(|item| exceeds_depth(item, levels - 1)),
        Value::Object(table) => levels == 0 || table.values().any(|item| exceeds_depth(item, levels - 1)),
        _ => false,
    }
}
