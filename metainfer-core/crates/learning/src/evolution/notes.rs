//! Builds a round's notes, in Chinese. Each change depends only on stored files, so pushing it again is a no-op.

use metainfer_compute::InstructionSet;
use metainfer_knowledge::layout::MODELS;
use metainfer_knowledge::{Change, Note, Origin, to_safe_name};

use super::job::Job;
use super::{Brief, Decision, Diagnosis, Round, State, Work};
use crate::gates::{self, Report};
use crate::loops::add_target_fields;

/// A server's draft contains no source, since the verification round must not see it.
pub(super) fn create_draft(brief: &Brief, work: &Work, body: &str, report: &Report) -> Change {
    let (model_type, label) = (brief.target.model_type(), brief.target.label());
    let (kind, location) = match work {
        Work::Server { .. } => ("推理服务", "源码不随草稿发布"),
        _ => ("配方", "配方是同名的 `.toml` 文件"),
    };
    let body = format!(
        "模型 `{label}` 的{kind}草稿，{location}。它在允许参考开源实现时通过了门禁；\
         关掉开源再验证通过之前，不会用于推理服务。\n\n{body}\n\n{}",
        format_gates_table(report)
    );
    let origin = create_origin(&brief.machine, brief.round, Some(report));
    let note =
        add_target_fields(Note::draft(&origin, model_type, &format!("{model_type} {kind}草稿"), &body), &brief.target);
    let readme = format!(
        "# {model_type}\n\n`model_type` 为 `{model_type}` 的模型，由学习循环得出。\n\n\
         - `recipes/`：已验证的配方，推理服务只用这些。\n\
         - `drafts/`：草稿及其来历，包括配方读取和固定了哪些配置键。\n\
         - `victories/`：每场竞赛的胜者和门禁证据，以及获胜的推理服务的源码。\n"
    );
    let mut change = Change::new(format!("Draft a {} for {model_type}", brief.target.kind())).note(&note);
    if let Work::Recipe { toml, .. } = work {
        change = change.file(note.get_sibling_path("toml"), toml);
    }
    change.file_unless_present(format!("{MODELS}/{}/README.md", to_safe_name(model_type)), readme)
}

/// A model-independent finding, stored in one of the engine design directories.
pub(super) fn create_design_note(brief: &Brief, directory: &str, body: &str, report: &Report) -> Change {
    let origin = create_origin(&brief.machine, brief.round, Some(report));
    let note = Note::under(directory, &origin, &format!("学习 {} 时的发现", brief.target.model_type()), body);
    Change::new(format!("Add what {} taught", brief.target.model_type())).note(&note)
}

pub(super) fn create_issue(brief: &Brief, cause: &str, diagnosis: &Diagnosis, report: Option<&Report>) -> Change {
    let Brief { round, target, .. } = brief;
    let evidence = report.map_or("## 门禁\n\n没有可供判定的结果。".into(), format_gates_table);
    let (label, phase, analysis) = (target.label(), round.phase, &diagnosis.body);
    let body = format!("学习模型 `{label}` 时，{round}（`{phase}`）失败：{cause}\n\n{analysis}\n\n{evidence}");
    let title = format!("{} 未能学会", target.model_type());
    let origin = create_origin(&brief.machine, *round, report);
    let note =
        add_target_fields(Note::issue(&origin, &title, &diagnosis.root_cause, diagnosis.severity, &body), target);
    Change::new(format!("Report a failure to learn {}", target.model_type())).note(&note)
}

pub(super) fn create_summary(
    job: &Job,
    round: Round,
    state: &State,
    decision: &Decision,
    report: Option<&Report>,
) -> Change {
    let Decision { phase, verdict, timestamp, reason, .. } = decision;
    let gates = report.map_or("没有结论".into(), Report::format_gates_for_note);
    let body = format!("- 阶段：`{phase}`\n- 门禁：{gates}\n- 结论：{verdict}，{reason}");
    let origin = create_origin(job.workspace.machine_id(), round, report);
    let note = Note::summary(&origin, &format!("{round}：学习 {}", job.target.label()), &body)
        .with("phase", phase.to_string())
        .with("verdict", verdict.to_string())
        .with("reason", reason)
        .with("began", state.round_began.as_ref().unwrap_or(timestamp))
        .with("time", timestamp)
        .with("gates", report.map(Report::format_gates_field).unwrap_or_default());
    Change::new(format!("Sum up {round}")).note(&add_target_fields(note, job.target))
}

fn create_origin(machine: &str, round: Round, report: Option<&Report>) -> Origin {
    let mut origin = Origin::new(machine, round.to_string());
    origin.hardware = format!("{} CPU，{}", std::env::consts::ARCH, InstructionSet::detect_best().name());
    origin.evidence = report.map(Report::format_gates_for_note).unwrap_or_default();
    origin
}

/// Includes each check's summary but not its detail, which would leak held-out cases.
fn format_gates_table(report: &Report) -> String {
    let mut table = format!(
        "## 门禁\n\n精度 {}，参考为 {}。\n\n| 门禁 | 检查 | 结果 | 说明 |\n|---|---|---|---|",
        report.precision, report.reference
    );
    for result in &report.gates {
        for check in &result.checks {
            let outcome = match check.outcome {
                gates::Outcome::Passed => "通过",
                gates::Outcome::Failed => "**未通过**",
                gates::Outcome::NotApplicable => "不适用",
            };
            let summary = check.summary.replace('|', "\\|").replace('\n', " ");
            table += &format!("\n| {} | {} | {outcome} | {summary} |", result.gate, check.name);
        }
    }
    table
}
