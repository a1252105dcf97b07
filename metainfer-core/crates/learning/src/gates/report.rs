//! Gate reports. Publishable summaries are kept separate from details that would leak a held-out case.

use std::fmt;

use itertools::Itertools;
use metainfer_util::stored;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::reference::client::ClientError;

pub(super) const FORMAT: u64 = 1;
pub(super) const WRONG_TOKEN_COUNT: &str = "the completion does not have the requested number of tokens";

/// One of the four gates.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::Display)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub enum Gate {
    /// The protocol, and the team's own scripts.
    #[serde(rename = "L0")]
    #[strum(to_string = "L0 contracts")]
    Contracts,
    /// Tokens and log-probabilities against the reference.
    #[serde(rename = "L1")]
    #[strum(to_string = "L1 correctness")]
    Correctness,
    /// Cases that passed before.
    #[serde(rename = "L2")]
    #[strum(to_string = "L2 regression")]
    Regression,
    /// Tensors, config keys, paths, and independence of the reference.
    #[serde(rename = "L3")]
    #[strum(to_string = "L3 review")]
    Review,
}

/// The outcome of a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// The check passed.
    Passed,
    /// The check failed, or could not run.
    Failed,
    /// The check does not apply, such as chat for a base model.
    NotApplicable,
}

/// One check of a gate.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Check {
    /// Such as `stream` or `batched`.
    pub name: String,
    /// The outcome.
    pub outcome: Outcome,
    /// The result. It names at most the kind of a held-out case, and never quotes candidate output.
    pub summary: String,
    /// Human-readable details: the case, the token, and the expected and actual output.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

/// The verdict of one gate. `Display` gives its name, its verdict and a line for each check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct GateResult {
    /// The gate.
    pub gate: Gate,
    /// Whether no check failed.
    pub passed: bool,
    /// In the order in which they ran.
    pub checks: Vec<Check>,
}

/// The verdict of all gates. It contains held-out outputs: publish only its [`redacted`](Self::redacted) form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[non_exhaustive]
pub struct Report {
    #[serde(deserialize_with = "deserialize_format")]
    pub(super) format: u64,
    /// Whether every gate passed.
    pub passed: bool,
    /// Whether it passed with a recipe compared against transformers at f32, on the real weights or on proxy models.
    pub proves_recipe: bool,
    /// The kind of candidate, with no path or address.
    pub candidate: String,
    /// The name of the verified recipe.
    pub recipe: Option<String>,
    /// The kind of reference.
    pub reference: String,
    /// The precision at which the real weights were verified.
    pub precision: String,
    /// L0 to L3.
    pub gates: Vec<GateResult>,
    #[serde(default, skip_serializing_if = "Value::is_null")]
    pub(super) regression: Value,
}

fn deserialize_format<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let format = u64::deserialize(deserializer)?;
    stored::check_format(Some(format), FORMAT).map(|()| format).map_err(serde::de::Error::custom)
}

impl Report {
    /// Every check that failed, with its gate.
    pub fn failures(&self) -> impl Iterator<Item = (Gate, &Check)> {
        let checks = self.gates.iter().flat_map(|result| result.checks.iter().map(|check| (result.gate, check)));
        checks.filter(|(_, check)| check.outcome == Outcome::Failed)
    }

    /// Adds the spec reviewer's finding to L3. It can fail a report, but never pass one that has failed.
    /// `reason` becomes the check's [`detail`](Check::detail).
    #[must_use]
    pub(crate) fn with_review(mut self, is_approved: bool, reason: &str) -> Self {
        let result = match is_approved {
            true => Ok("the spec reviewer agrees".into()),
            false => Err(CheckFailure::new("the spec reviewer disagrees", reason)),
        };
        if let Some(review) = self.gates.iter_mut().find(|result| result.gate == Gate::Review) {
            review.checks.push(Check::from_result("spec review", result));
            review.passed &= is_approved;
        }
        if is_approved { self } else { Self { passed: false, proves_recipe: false, regression: Value::Null, ..self } }
    }

    /// The form to push or to show an agent: with no detail and no regression data.
    pub fn redacted(&self) -> Self {
        let mut report = Self { regression: Value::Null, ..self.clone() };
        report.gates.iter_mut().flat_map(|result| &mut result.checks).for_each(|check| check.detail = None);
        report
    }

    /// The data to store with a winner record, for [`GateOptions::regression`](super::GateOptions::regression): the
    /// proxy models that passed with their outputs, and cases on the real weights if newly generated. Null unless the
    /// gates passed.
    pub fn regression(&self) -> Value {
        self.regression.clone()
    }

    /// Each gate's verdict, for a note.
    pub(crate) fn format_gates_for_note(&self) -> String {
        let format_verdict = |passed| if passed { "通过" } else { "未通过" };
        self.gates.iter().map(|result| format!("{} {}", result.gate, format_verdict(result.passed))).join("，")
    }

    /// The machine-readable form, such as `L0=passed L1=failed`.
    pub(crate) fn format_gates_field(&self) -> String {
        let format_outcome = |passed| if passed { "passed" } else { "failed" };
        self.gates.iter().map(|result| format!("{:.2}={}", result.gate, format_outcome(result.passed))).join(" ")
    }
}

impl GateResult {
    pub(super) fn new(gate: Gate, checks: Vec<Check>) -> Self {
        Self { gate, passed: checks.iter().all(|check| check.outcome != Outcome::Failed), checks }
    }

    /// The gate's name and its verdict.
    pub(crate) fn format_heading(&self) -> String {
        format!("{}: {}", self.gate, format_verdict(self.passed))
    }
}

fn format_verdict(passed: bool) -> &'static str {
    if passed { "passed" } else { "FAILED" }
}

impl fmt::Display for GateResult {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.format_heading())?;
        for Check { name, outcome, summary, detail } in &self.checks {
            let mark = match outcome {
                Outcome::Passed => "ok",
                Outcome::Failed => "FAIL",
                Outcome::NotApplicable => "n/a",
            };
            write!(formatter, "\n  {mark:<4} {name}: {summary}")?;
            detail.iter().flat_map(|text| text.lines()).try_for_each(|line| write!(formatter, "\n       {line}"))?;
        }
        Ok(())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.gates.iter().try_for_each(|result| writeln!(formatter, "{result}"))?;
        let Self { candidate, precision, reference, .. } = self;
        write!(formatter, "{}: {candidate} at {precision}, against {reference}", format_verdict(self.passed))?;
        match &self.recipe {
            Some(recipe) if self.proves_recipe => write!(formatter, "; the recipe `{recipe}` is proved"),
            Some(recipe) if self.passed => write!(formatter, "; this does not prove the recipe `{recipe}`"),
            _ => Ok(()),
        }
    }
}

/// Why a check failed, as [`Check::summary`] and [`Check::detail`].
#[derive(Clone, Debug, derive_more::Display)]
#[display("{}", [summary].into_iter().chain(detail).join(": "))]
pub(crate) struct CheckFailure {
    pub(super) summary: String,
    pub(super) detail: Option<String>,
}

impl CheckFailure {
    pub(super) fn new(summary: impl ToString, detail: impl ToString) -> Self {
        Self { summary: summary.to_string(), detail: Some(detail.to_string()) }
    }

    pub(super) fn from_summary(summary: impl ToString) -> Self {
        Self { summary: summary.to_string(), detail: None }
    }

    /// Prefixes the summary with `context`, such as `on a proxy model`.
    pub(super) fn with_context(self, context: impl fmt::Display) -> Self {
        Self { summary: format!("{context}, {}", self.summary), ..self }
    }
}

impl From<ClientError> for CheckFailure {
    fn from(error: ClientError) -> Self {
        Self::new(error.summarize(), error)
    }
}

/// The summary of a passed check, or its failure.
pub(super) type CheckResult = Result<String, CheckFailure>;

impl Check {
    pub(super) fn from_result(name: &str, result: CheckResult) -> Self {
        match result {
            Ok(summary) => Self { name: name.into(), outcome: Outcome::Passed, summary, detail: None },
            Err(CheckFailure { summary, detail }) => {
                Self { name: name.into(), outcome: Outcome::Failed, summary, detail }
            }
        }
    }

    pub(super) fn not_applicable(name: &str, reason: impl ToString) -> Self {
        Self { name: name.into(), outcome: Outcome::NotApplicable, summary: reason.to_string(), detail: None }
    }

    pub(super) fn from_unmet_precondition(name: &str, reason: &str) -> Self {
        Self::from_result(name, Err(CheckFailure::from_summary(format!("it could not run, since {reason}"))))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn spec_review_can_fail_but_not_pass_a_report() {
        let passed = json!({"format": 1, "passed": true, "proves_recipe": true, "candidate": "", "reference": "",
            "precision": "f32", "gates": [{"gate": "L3", "passed": true, "checks": []}], "regression": [1]});
        let passed: Report = serde_json::from_value(passed).unwrap();
        assert!(passed.clone().with_review(true, "").proves_recipe);
        let failed = passed.with_review(false, "it skips a norm");
        let failures: Vec<_> = failed.failures().map(|(gate, check)| (gate, check.detail.as_deref())).collect();
        assert_eq!(failures, [(Gate::Review, Some("it skips a norm"))]);
        let again = failed.with_review(true, "");
        assert!(!again.passed && !again.gates[0].passed && !again.proves_recipe && again.regression().is_null());
    }
}
