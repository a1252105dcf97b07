//! The directory layout of the knowledge repository. Paths are from its root, with `/`.

pub const MODELS: &str = "notebooks-cn/02_model_specifics";
pub const FLEET: &str = "fleet";
pub const EXPERIENCE: &str = "notebooks-cn/06_experience";
pub const PLANS: &str = "notebooks-cn/07_improvementPlan";
pub const ISSUES: &str = "notebooks-cn/08_issues";
pub(super) const SCRIPTS: &str = "scripts";
pub const DESIGN: [&str; 5] = [
    "notebooks-cn/00_overview",
    "notebooks-cn/01_framework_design",
    "notebooks-cn/03_operators",
    "notebooks-cn/04_parallel_strategies",
    "notebooks-cn/05_inference_service",
];

/// What stays on its machine. A `*` also covers the temporary and damaged copies beside a file.
pub(super) const PRIVATE: [&str; 13] = [
    "evolution/state.json*",
    "evolution/decision-log.jsonl*",
    "evolution/strategies",
    "evolution/results",
    "master/state.json*",
    "master/decision-log.jsonl*",
    "master/strategies",
    "master/results",
    "engine",
    "iterations",
    "phase_report",
    "knowledge",
    ".env_agent_infer",
];

pub(super) fn is_under(path: &str, directory: &str) -> bool {
    path.strip_prefix(directory).is_some_and(|rest| rest.starts_with('/'))
}

pub(super) fn is_private(path: &str) -> bool {
    PRIVATE.iter().any(|private| match private.strip_suffix('*') {
        Some(start) => path.starts_with(start),
        None => path == *private || is_under(path, private),
    })
}

/// The text of an ignore file, with the private paths that it lacks added.
pub(super) fn add_private_ignore_rules(rules: &[u8]) -> Vec<u8> {
    let present = String::from_utf8_lossy(rules);
    let required = PRIVATE.iter().map(|private| format!("/{private}"));
    let missing: Vec<_> = required.filter(|rule| !present.lines().any(|line| line == rule)).collect();
    if missing.is_empty() {
        return rules.into();
    }
    let gap = if rules.is_empty() { "" } else { "\n" };
    [rules, format!("{gap}# Private to each machine.\n{}\n", missing.join("\n")).as_bytes()].concat()
}

/// Splits `<MODELS>/<model_type>/<directory>/<rest>`.
pub(super) fn split_model_path(path: &str) -> Option<(&str, &str, &str)> {
    let mut parts = path.strip_prefix(MODELS)?.strip_prefix('/')?.splitn(3, '/');
    Some((parts.next()?, parts.next()?, parts.next()?))
}
