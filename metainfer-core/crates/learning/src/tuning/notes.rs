//! Builds a round's notes, in Chinese. Each change depends only on stored files, so pushing it again is a no-op.

use itertools::Itertools;
use metainfer_knowledge::{Change, Note, Origin, Severity};
use serde::Deserialize;
use serde_json::Value;

use super::entry::Job;
use super::store::{RoundResult, Strategy};
use super::{Decision, Finding, Goal, Kpi, Measurement, Round, Signal, Verdict};
use crate::gates::Report;
use crate::gates::timing::Comparison;
use crate::loops::add_target_fields;

/// The complete patch of an advance is published as a separate file.
const MAX_CHANGE_BYTES: usize = 20_000;

pub(super) fn create_summary(job: &Job, round: Round, decision: &Decision, result: &RoundResult) -> Change {
    let Decision { verdict, reason, direction, settings, kpi, gain, timestamp, .. } = decision;
    let kpi = kpi.as_ref().map_or("没有测量".into(), format_kpi);
    let body =
        format!("- 方向：{direction}\n- 门禁：{}\n- KPI：{kpi}\n- 结论：{verdict}，{reason}", format_gates(result));
    let mut note =
        Note::summary(&create_origin(job, round, result), &format!("{round}：调优 {}", job.target.label()), &body)
            .with("phase", "tuning")
            .with("verdict", verdict.to_string())
            .with("reason", reason)
            .with("time", timestamp)
            .with("gates", result.report.as_ref().map(Report::format_gates_field).unwrap_or_default())
            .with("task", job.task)
            .with("goal", job.options.goal.to_string())
            .with("direction", direction);
    if let Some(settings) = settings {
        note = note.with("settings", settings.to_string());
    }
    if let (Some(gain), Finding::Measured(measured)) = (gain, &result.finding) {
        note = add_run_fields(note.with("gain", format!("{gain:.5}")), measured, &result.timings);
    }
    Change::new(format!("Sum up {round}")).note(&add_target_fields(note, job.target))
}

/// Adds the metrics of every run in the deciding stage, so that a reader sees the variance.
fn add_run_fields(mut note: Note, measured: &Measurement, timings: &Value) -> Note {
    let (baseline, candidate): (Vec<_>, Vec<_>) = match Comparison::deserialize(timings) {
        Ok(comparison) => comparison.get_last_stage().iter().map(|pair| (pair.baseline, pair.candidate)).unzip(),
        Err(_) => (vec![measured.baseline], vec![measured.candidate]),
    };
    for (side, runs) in [("baseline", baseline), ("candidate", candidate)] {
        let format_metric = |get_metric: fn(&Kpi) -> f64| format!("{:.3}", runs.iter().map(get_metric).format(" "));
        note = note
            .with(&format!("{side}_throughput_tok_s"), format_metric(|run| run.throughput_tok_s))
            .with(&format!("{side}_ttft_ms"), format_metric(|run| run.ttft_ms))
            .with(&format!("{side}_tpot_ms"), format_metric(|run| run.tpot_ms));
    }
    note
}

/// The measured facts of a decided round, independent of the proposer.
pub(super) fn format_facts(job: &Job, decision: &Decision, strategy: &Strategy, result: &RoundResult) -> String {
    let Decision { verdict, reason, direction, signals, .. } = decision;
    let goal = if job.options.goal == Goal::Latency { "延迟" } else { "吞吐" };
    let signals = signals.iter().map(|&signal| get_signal_name(signal)).join("，");
    let mut text = format!(
        "- 模型：`{}`\n- 硬件：{}\n- 目标：{goal}，负载 `{}`\n- 方向：{direction}\n- 门禁：{}\n- 结论：{verdict}，{reason}\n\
         - 信号：{signals}\n",
        job.target.label(),
        job.hardware,
        job.options.workload.id(),
        format_gates(result),
    );
    if let Finding::Measured(measured) = &result.finding {
        text += &format!("- 基线：{}\n- 候选：{}\n", format_kpi(&measured.baseline), format_kpi(&measured.candidate));
    }
    let excerpt = &strategy.change[..strategy.change.floor_char_boundary(MAX_CHANGE_BYTES)];
    let truncation_notice = if excerpt.len() < strategy.change.len() { "\n\n（以下从略）" } else { "" };
    // Indented, since a patch may contain a code fence.
    let indented = excerpt.lines().map(|line| format!("    {line}")).join("\n");
    format!("{text}\n改动：\n\n{indented}{truncation_notice}")
}

/// An advance's experience and plan, or a rollback's issue.
pub(super) fn create_note(
    job: &Job,
    round: Round,
    decision: &Decision,
    result: &RoundResult,
    lesson: &str,
    facts: &str,
) -> Change {
    let (origin, label, direction) = (create_origin(job, round, result), job.target.label(), &decision.direction);
    let body = format!("## Δ from {round}\n\n{}", [lesson.trim(), facts].join("\n\n").trim_start());
    if decision.verdict == Verdict::Advance {
        let experience = Note::experience(&origin, &format!("{label}：{direction}"), &body);
        let plan = format!(
            "## Δ from {round}\n\n- 保留：{direction}（{}）。\n- 下一步：以此为基线，沿同一方向再试一步。\n\
             - 别的机器先在本机重测，再采用。\n- 依据：`{}`",
            decision.reason, experience.path
        );
        let plan = Note::plan(&origin, &format!("{label}：保留 {direction}"), &plan);
        return Change::new(format!("Record what {round} found"))
            .note(&add_target_fields(experience, job.target))
            .note(&add_target_fields(plan, job.target));
    }
    let (fault, severity) = match result.finding {
        Finding::WrongAnswers(_) => ("输出与参考不符", Severity::Critical),
        _ => ("性能下降超过 10%", Severity::Minor),
    };
    let root_cause = format!("{}：{direction} 导致{fault}", job.target.model_type());
    let issue = Note::issue(&origin, &format!("调优回滚：{fault}"), &root_cause, severity, &body);
    Change::new(format!("Report the rollback of {round}")).note(&add_target_fields(issue, job.target))
}

fn create_origin(job: &Job, round: Round, result: &RoundResult) -> Origin {
    let mut origin = Origin::new(job.workspace.machine_id(), round.to_string());
    (origin.hardware, origin.evidence) = (job.hardware.into(), format_gates(result));
    origin
}

fn format_gates(result: &RoundResult) -> String {
    result.report.as_ref().map_or("没有运行".into(), Report::format_gates_for_note)
}

fn format_kpi(kpi: &Kpi) -> String {
    format!("吞吐 {:.1} tok/s，首 token {:.1} ms，每 token {:.2} ms", kpi.throughput_tok_s, kpi.ttft_ms, kpi.tpot_ms)
}

fn get_signal_name(signal: Signal) -> &'static str {
    match signal {
        Signal::LargeGain => "显著提升",
        Signal::NewPattern => "新模式",
        Signal::Streak => "连续三次前进",
        Signal::BugFixed => "修复了缺陷",
        Signal::LargeLoss => "下降超过 10%",
        Signal::FailedGate => "门禁未通过",
        Signal::WrongAnswers => "输出错误",
    }
}
