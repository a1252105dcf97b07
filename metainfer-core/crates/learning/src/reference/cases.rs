//! Prompts with their expected outputs. They are stored in recordings and winner records.

use serde::{Deserialize, Serialize};

use super::proxy_models::ProxyModel;

/// Greedy steps after each prompt.
pub(crate) const STEP_COUNT: usize = 8;
/// Top log-probabilities kept per step. This is the limit of OpenAI's completions API.
pub(crate) const TOP_LOGPROBS: usize = 5;

/// The most likely tokens with their log-probabilities. The first is the one that was chosen.
pub(crate) type Step = Vec<(u32, f32)>;

/// The only property of a held-out case that may be published.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CaseKind {
    #[display("a short prompt")]
    Short,
    #[display("a long prompt")]
    Long,
    #[display("a prompt past the attention window")]
    PastWindow,
    /// Sent only in a batch, so that no cache can hold its output.
    #[display("a short prompt")]
    BatchOnly,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Case {
    pub(crate) kind: CaseKind,
    pub(crate) prompt: Vec<u32>,
    pub(crate) steps: Vec<Step>,
}

impl Case {
    /// The prompt, followed by the reference's tokens before `step`.
    pub(crate) fn build_context(&self, step: usize) -> Vec<u32> {
        self.prompt.iter().copied().chain(self.steps[..step].iter().map(|step| step[0].0)).collect()
    }
    /// False only for a corrupt file.
    pub(crate) fn is_valid(&self) -> bool {
        let is_step = |step: &Step| !step.is_empty() && step.iter().all(|(_, logprob)| logprob.is_finite());
        !self.prompt.is_empty() && !self.steps.is_empty() && self.steps.iter().all(is_step)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ProxyModelCases {
    #[serde(rename = "twin")]
    pub(crate) proxy_model: ProxyModel,
    pub(crate) cases: Vec<Case>,
}

/// Evaluation data that is hidden from the recipe search and from agents.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HeldOutCases {
    /// On the real weights.
    pub(crate) cases: Vec<Case>,
    /// Whether `cases` were computed with everything in f32. The proxy models' always are.
    pub(crate) is_exact: bool,
    /// An attention window that no case on the real weights exceeds, because that would take too long.
    #[serde(rename = "unreached_window")]
    pub(crate) untested_window: Option<usize>,
    #[serde(rename = "twins")]
    pub(crate) proxy_models: Vec<ProxyModelCases>,
}
