//! The seven roles.

use serde::{Deserialize, Serialize};

/// The agent's role in one call. Each role has a prompt, `roles/<name>.md`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[cfg_attr(test, derive(strum::VariantArray))]
#[strum(serialize_all = "snake_case")]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Analyzes a model or an engine's performance, and writes a plan.
    Explorer,
    /// Writes a recipe, a server or settings.
    Implementer,
    /// Checks a candidate against the contracts.
    SpecReviewer,
    /// Reimplements the candidate from the notes alone.
    Verifier,
    /// Documents a round that passed.
    Consolidator,
    /// Finds the root cause of a failure.
    IssueAnalyzer,
    /// Summarizes a tuning experiment.
    Summarizer,
}

impl Role {
    /// The path of the role's prompt in a knowledge repository.
    pub(super) fn get_prompt_path(self) -> String {
        format!("roles/{self}.md")
    }

    pub(super) fn get_default_prompt(self) -> &'static str {
        match self {
            Self::Explorer => include_str!("../../roles/explorer.md"),
            Self::Implementer => include_str!("../../roles/implementer.md"),
            Self::SpecReviewer => include_str!("../../roles/spec_reviewer.md"),
            Self::Verifier => include_str!("../../roles/verifier.md"),
            Self::Consolidator => include_str!("../../roles/consolidator.md"),
            Self::IssueAnalyzer => include_str!("../../roles/issue_analyzer.md"),
            Self::Summarizer => include_str!("../../roles/summarizer.md"),
        }
    }

    pub(super) fn needs_shell(self) -> bool {
        matches!(self, Self::Implementer | Self::Verifier)
    }
}
