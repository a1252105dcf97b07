//! A round of either loop, from the front matter of its summary under `fleet/`.

use std::collections::BTreeMap;

use metainfer_knowledge::Note;
use metainfer_knowledge::layout::FLEET;
use serde::Serialize;

use super::{parse_time_ms, truncate};

const METRICS: [&str; 3] = ["throughput_tok_s", "ttft_ms", "tpot_ms"];
/// Exceeds any real measurement, and keeps the page's arithmetic finite.
const MAX_METRIC_VALUE: f64 = 1e12;

/// Times are in milliseconds since the Unix epoch, by the machine's own clock. Missing text fields are empty.
#[derive(Serialize)]
pub(super) struct Round {
    pub path: String,
    pub machine: String,
    pub name: String,
    #[serde(skip)]
    pub model: String,
    #[serde(skip)]
    pub target: String,
    #[serde(skip)]
    pub hardware: String,
    #[serde(skip)]
    pub task: String,
    #[serde(skip)]
    pub goal: String,
    pub phase: String,
    pub verdict: String,
    reason: String,
    pub began: i64,
    pub time: i64,
    /// Each gate that ran, and whether it passed.
    gates: Vec<(String, bool)>,
    direction: String,
    settings: String,
    pub gain: Option<f64>,
    /// Empty unless the round was timed.
    figures: BTreeMap<&'static str, MetricComparison>,
}

#[derive(Serialize)]
struct MetricComparison {
    baseline: SampleStats,
    candidate: SampleStats,
}

#[derive(Serialize)]
struct SampleStats {
    low: f64,
    median: f64,
    high: f64,
    runs: usize,
}

impl Round {
    /// `None` for any other note, such as a summary that a person or a script wrote.
    pub fn from_note(note: &Note) -> Result<Option<Self>, String> {
        if note.path.split('/').next() != Some(FLEET) {
            return Ok(None);
        } else if note.body.starts_with("---\nformat:") {
            return Err("its front matter is damaged".into());
        } else if note.get("target").is_none() || note.get("verdict").is_none() {
            return Ok(None);
        }
        let text = |key| truncate(note.get(key).unwrap_or_default());
        let time = parse_required(note, "time", parse_time_ms)?;
        let mut figures = BTreeMap::new();
        for metric in METRICS {
            if let Some(candidate) = parse_optional(note, &format!("candidate_{metric}"), parse_samples)? {
                let baseline = parse_required(note, &format!("baseline_{metric}"), parse_samples)?;
                figures.insert(metric, MetricComparison { baseline, candidate });
            }
        }
        Ok(Some(Self {
            path: note.path.clone(),
            machine: parse_required(note, "machine", |text| Some(truncate(text)))?,
            name: parse_required(note, "round", |text| Some(truncate(text)))?,
            model: text("model"),
            target: text("target"),
            hardware: text("hardware"),
            task: text("task"),
            goal: text("goal"),
            phase: text("phase"),
            verdict: text("verdict"),
            reason: text("reason"),
            began: parse_optional(note, "began", parse_time_ms)?.unwrap_or(time).min(time),
            time,
            gates: parse_optional(note, "gates", parse_gates)?.unwrap_or_default(),
            direction: text("direction"),
            settings: text("settings"),
            gain: parse_optional(note, "gain", parse_number)?,
            figures,
        }))
    }

    pub fn is_tuning(&self) -> bool {
        self.phase == "tuning"
    }

    /// Orders one machine's rounds by number, which is monotonic unlike its clock. `iter-1000` follows `iter-999`.
    pub fn sort_key(&self) -> (usize, &str, i64) {
        (self.name.len(), &self.name, self.time)
    }
}

fn parse_optional<T>(note: &Note, key: &str, parse: fn(&str) -> Option<T>) -> Result<Option<T>, String> {
    note.get(key).map(|text| parse(text).ok_or_else(|| format!("invalid field `{key}`"))).transpose()
}

fn parse_required<T>(note: &Note, key: &str, parse: fn(&str) -> Option<T>) -> Result<T, String> {
    parse_optional(note, key, parse)?.ok_or_else(|| format!("missing field `{key}`"))
}

fn parse_gates(text: &str) -> Option<Vec<(String, bool)>> {
    let gate = |word: &str| match word.split_once('=')? {
        (name, outcome @ ("passed" | "failed")) if name.len() <= 8 => Some((name.into(), outcome == "passed")),
        _ => None,
    };
    text.split_whitespace().take(16).map(gate).collect()
}

fn parse_number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.abs() < MAX_METRIC_VALUE)
}

fn parse_samples(text: &str) -> Option<SampleStats> {
    let mut values = text.split_whitespace().map(parse_number).collect::<Option<Vec<_>>>()?;
    values.sort_by(f64::total_cmp);
    let (low, high, runs) = (*values.first()?, *values.last()?, values.len());
    Some(SampleStats { low, median: values[(runs - 1) / 2].midpoint(values[runs / 2]), high, runs })
}

#[cfg(test)]
mod tests {
    use metainfer_knowledge::Origin;
    use serde_json::json;

    use super::*;

    fn create_summary() -> Note {
        let note = Note::summary(&Origin::new("a", "iter-001"), "", "").with("time", "1970-01-01T08:00:02+08:00");
        note.with("target", "recipe-0").with("verdict", "ADVANCE")
    }

    #[test]
    fn samples_are_summarized_as_range_and_median() {
        let note = create_summary().with("candidate_ttft_ms", "9 1 4 2").with("baseline_ttft_ms", "3");
        let round = json!(Round::from_note(&note.with("gates", "L0=passed L1=failed")).unwrap());
        let candidate = json!({"low": 1.0, "median": 3.0, "high": 9.0, "runs": 4});
        assert_eq!(round["figures"]["ttft_ms"]["candidate"], candidate);
        assert_eq!(round["gates"], json!([["L0", true], ["L1", false]]));
        assert_eq!([&round["began"], &round["time"]], [2000, 2000]);
    }

    #[test]
    fn rejects_invalid_fields_and_ignores_plain_summaries() {
        for (key, value) in [("time", "noon"), ("gain", "NaN"), ("gates", "L0"), ("candidate_tpot_ms", "")] {
            assert_eq!(
                Round::from_note(&create_summary().with(key, value)).err(),
                Some(format!("invalid field `{key}`"))
            );
        }
        let read = |text: &str| Round::from_note(&Note::parse("fleet/a/evo-001.md", text).unwrap());
        assert!(read(&create_summary().to_markdown()[..40]).is_err());
        assert!(read("# 第一轮\n\n通过。").unwrap().is_none());
    }
}
