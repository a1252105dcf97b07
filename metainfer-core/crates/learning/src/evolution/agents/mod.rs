//! [`Roles`] implemented by a coding agent.

mod calls;
mod inputs;
mod self_check;
mod tasks;

use std::fs;

use metainfer_knowledge::layout::DESIGN;
use metainfer_knowledge::race::RaceKind;
use metainfer_knowledge::{Severity, Writer};

use self::calls::{CallOutput, OUTPUT_FILE, RECIPE, SCRIPT};
use self::inputs::AgentInputs;
use super::job::Job;
use super::{Brief, Diagnosis, Phase, Progress, Result, Review, Roles, Work, notes};
use crate::agent::{AgentOptions, Role};
use crate::gates::Report;
use crate::reference::Reference;

pub(super) struct AgentRoles<'a> {
    pub(super) job: Job<'a>,
    pub(super) options: &'a AgentOptions,
    /// The reference that the gates use.
    pub(super) reference: &'a Reference,
    /// A reference that generates new prompts on each use, so that an agent may see its cases.
    pub(super) fresh: Option<&'a Reference>,
    pub(super) progress: &'a dyn Fn(Progress),
    pub(super) spend: f64,
}

impl Roles for AgentRoles<'_> {
    fn implement(&mut self, brief: &Brief) -> Result<Work> {
        let inputs = self.prepare_inputs(brief)?;
        if brief.round.phase == Phase::VerifyWithoutOpenSource {
            return self.build(brief, &inputs, Role::Verifier, "只凭已推送的笔记和模型本身重建。");
        }
        let output = self.call_for_text(brief, &inputs, Role::Explorer, &tasks::format_explore_task(brief))?;
        match output.get_file(Role::Explorer, OUTPUT_FILE) {
            Ok(plan) => {
                inputs.add("plan.md", &plan)?;
                self.build(brief, &inputs, Role::Implementer, &plan)
            }
            Err(cause) => Ok(Work::Nothing {
                cause, account: "探索者没有交出方案，这一轮没有开始实现。".into()
            }),
        }
    }

    fn review(&mut self, brief: &Brief, work: &Work, report: &Report) -> Result<Option<Review>> {
        let inputs = self.prepare_inputs(brief)?.with_work(work, Some(report))?;
        let output = self.call_for_text(brief, &inputs, Role::SpecReviewer, tasks::REVIEW)?;
        let text = output.get_file(Role::SpecReviewer, OUTPUT_FILE);
        Ok(Some(text.map_or_else(|error| Review::new(false, error), |text| parse_review(&text))))
    }

    fn consolidate(&mut self, brief: &Brief, work: &Work, report: &Report) -> Result<String> {
        let inputs = self.prepare_inputs(brief)?.with_work(work, Some(report))?;
        let output = self.call_for_text(brief, &inputs, Role::Consolidator, &tasks::format_consolidate_task(brief))?;
        let body = match output.get_file(Role::Consolidator, OUTPUT_FILE) {
            Ok(body) => body,
            // Passing work is kept. The verification round shows whether the plan suffices as a draft.
            Err(error) => {
                return Ok(format!("整理者没有交出笔记（{error}）。以下是实现之前的方案。\n\n{}", work.account()));
            }
        };
        for directory in DESIGN {
            if let Some(text) = output.files.get(&calls::get_design_note_name(directory)) {
                let change = notes::create_design_note(brief, directory, text, report);
                self.job.workspace.publish(Writer::Consolidator, change)?;
            }
        }
        Ok(body)
    }

    fn analyze(&mut self, brief: &Brief, work: &Work, cause: &str, report: Option<&Report>) -> Result<Diagnosis> {
        let fallback = Diagnosis::from_first_failure(brief, work, cause, report);
        // An agent that just timed out or produced nothing would likely do so again.
        if matches!(work, Work::Nothing { .. }) {
            return Ok(fallback);
        }
        let inputs = self.prepare_inputs(brief)?.with_work(work, report)?;
        let output = self.call_for_text(brief, &inputs, Role::IssueAnalyzer, &tasks::format_analyze_task(cause))?;
        Ok(output.get_file(Role::IssueAnalyzer, OUTPUT_FILE).map_or(fallback, |text| parse_diagnosis(&text)))
    }

    fn take_spend(&mut self) -> f64 {
        std::mem::take(&mut self.spend)
    }
}

impl AgentRoles<'_> {
    /// Calls a role that writes prose, in its own working directory.
    fn call_for_text(&mut self, brief: &Brief, inputs: &AgentInputs, role: Role, task: &str) -> Result<CallOutput> {
        self.load_cached_output(brief, role, 1)?.map_or_else(|| self.call(brief, inputs, role, 1, task), Ok)
    }

    /// Calls the implementer or the verifier in `engine/`. Work that fails the self-check is returned for repair, since
    /// not every agent can run the check itself.
    fn build(&mut self, brief: &Brief, inputs: &AgentInputs, role: Role, explanation: &str) -> Result<Work> {
        let first = match self.load_cached_output(brief, role, 1)? {
            Some(output) => output,
            None => {
                self.add_public_cases(brief, inputs)?;
                self.call(brief, inputs, role, 1, &tasks::format_build_task(brief, role, false))?
            }
        };
        let mut work = match first.to_work(role, brief.target.kind(), explanation) {
            Ok(work) => work,
            Err(cause) => {
                let explanation = format!("没有得到可供判定的成果。\n\n{explanation}");
                return Ok(Work::Nothing { cause, account: explanation });
            }
        };
        for turn in (2..).take(self.job.options.repairs as usize) {
            let output = match self.load_cached_output(brief, role, turn)? {
                Some(output) => output,
                None => {
                    let Err(findings) = self.run_self_check(brief, &work, &brief.stop)? else { break };
                    inputs.add("findings.txt", &findings)?;
                    // A restart has emptied the working directory.
                    if fs::read_dir(&brief.engine).is_ok_and(|mut entries| entries.next().is_none()) {
                        inputs::write_work(&work, &brief.engine)?;
                    }
                    self.call(brief, inputs, role, turn, &tasks::format_build_task(brief, role, true))?
                }
            };
            // After an unusable repair the previous work goes to the gates, so that the round's issue names its defect.
            let repaired = output.to_work(role, brief.target.kind(), explanation).ok();
            let Some(repaired) = repaired.filter(|repaired| *repaired != work) else { break };
            work = repaired;
        }
        Ok(work)
    }
}

impl CallOutput {
    /// The content of the required output file `name`, or an error message.
    fn get_file(&self, role: Role, name: &str) -> Result<String, String> {
        match (&self.error, self.files.get(name)) {
            (Some(error), _) => Err(format!("{role}: {error}")),
            (None, Some(text)) => Ok(text.clone()),
            (None, None) => Err(format!("{role}: the agent wrote no {name}")),
        }
    }

    fn to_work(&self, role: Role, kind: RaceKind, explanation: &str) -> Result<Work, String> {
        match (kind, &self.source) {
            (RaceKind::Recipe, _) => {
                Ok(Work::Recipe { toml: self.get_file(role, RECIPE)?, account: explanation.into() })
            }
            (RaceKind::Server, Some(source)) if source.text(SCRIPT).is_some() => {
                Ok(Work::Server { source: source.clone(), account: explanation.into() })
            }
            (RaceKind::Server, _) => Err(self.get_file(role, SCRIPT).err().unwrap_or_default()),
        }
    }
}

/// Splits `text` into its first line, without Markdown markup, and the rest.
fn split_heading(text: &str) -> (&str, &str) {
    let (first, rest) = text.trim_start().split_once('\n').unwrap_or((text, ""));
    (first.trim_matches(|c: char| c.is_whitespace() || "#*`".contains(c)), rest.trim())
}

/// Parses a spec reviewer's output.
pub(crate) fn parse_review(text: &str) -> Review {
    let (first, rest) = split_heading(text);
    let (word, remark) = first.split_once(|c: char| !c.is_alphanumeric()).unwrap_or((first, ""));
    let reason = [remark, rest].into_iter().flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    match word.to_ascii_uppercase().as_str() {
        verdict @ ("PASS" | "FAIL") => Review::new(verdict == "PASS", format!("{reason:.1000}")),
        _ => Review::new(false, "its output does not start with PASS or FAIL"),
    }
}

fn parse_diagnosis(text: &str) -> Diagnosis {
    let (root_cause, rest) = split_heading(text);
    let (second, below) = split_heading(rest);
    let stated = second.rsplit([':', '：', ' ']).next().unwrap_or_default();
    let root_cause = format!("{root_cause:.200}");
    match Severity::parse(stated) {
        Some(severity) => Diagnosis { severity, ..Diagnosis::new(root_cause, below) },
        None => Diagnosis::new(root_cause, rest),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn review_passes_only_if_its_first_word_is_pass() {
        for text in ["PASS", "\n**PASS**\n\n没有问题。", "# Pass: 符合契约"] {
            assert!(parse_review(text).agrees, "{text}");
        }
        for text in ["FAIL\nPASS", "PASSABLE", "It would PASS"] {
            assert!(!parse_review(text).agrees, "{text}");
        }
        assert_eq!(parse_review("FAIL: 答案\n是写死的").why, "答案 是写死的");
    }

    #[test]
    fn diagnosis_has_a_root_cause_and_an_optional_severity() {
        let stated = parse_diagnosis("# 旋转方式不对\n\nseverity: critical\n\n证据");
        assert_eq!((&*stated.root_cause, stated.severity, &*stated.body), ("旋转方式不对", Severity::Critical, "证据"));
        assert_eq!(parse_diagnosis("旋转方式不对\n证据"), Diagnosis::new("旋转方式不对", "证据"));
    }
}
