//! The allow-list for an agent's environment: the session's variables, and those of its own model provider.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use metainfer_util::variables::{MODEL_PROVIDER_VARIABLES, matches_variable};
use serde_json::Value;

use super::AgentOptions;
use super::presets::Preset;
use crate::sandbox::credentials::is_session_variable;

const CLAUDE_VARIABLES: &str = "ANTHROPIC_* CLAUDE_* API_TIMEOUT_MS MAX_THINKING_TOKENS BASH_DEFAULT_TIMEOUT_MS \
    BASH_MAX_TIMEOUT_MS DISABLE_TELEMETRY DISABLE_ERROR_REPORTING DISABLE_PROMPT_CACHING";
const CODEX_VARIABLES: &str = "OPENAI_* CODEX_* AZURE_OPENAI_*";
const QWEN_VARIABLES: &str = "OPENAI_* QWEN_* DASHSCOPE_* BAILIAN_*";
/// Selecting one of these backends makes that cloud's credentials claude's own: the switch, the variables, the files.
const CLAUDE_BACKENDS: [(&str, &str, &str); 2] = [
    ("CLAUDE_CODE_USE_BEDROCK", "AWS_*", ".aws"),
    ("CLAUDE_CODE_USE_VERTEX", "CLOUD_ML_REGION VERTEX_* GOOGLE_* GCLOUD_PROJECT", ".config/gcloud"),
];

/// Removes the variables that are not allow-listed from `options.variables`.
pub(super) fn apply_allow_list(options: &mut AgentOptions) {
    let preset = options.agent.get_preset();
    // These two read `~/.env` themselves, but the sandbox hides it, as it may hold any other key too.
    if let (Some(Preset::Aider | Preset::Qwen), Some(home)) = (preset, options.get_variable("HOME")) {
        let mut variables = read_dotenv(&Path::new(home).join(".env"));
        variables.append(&mut options.variables);
        options.variables = variables;
    }
    let mut patterns = vec![match preset {
        Some(Preset::Claude) => CLAUDE_VARIABLES,
        Some(Preset::Codex) => CODEX_VARIABLES,
        Some(Preset::Qwen) => QWEN_VARIABLES,
        Some(Preset::Aider) | None => MODEL_PROVIDER_VARIABLES,
    }];
    patterns.extend(list_backends(options).map(|(_, variables, _)| variables));
    let configured_names = list_configured_names(options);
    options.variables.retain(|name, _| {
        is_session_variable(name)
            || configured_names.contains(name)
            || patterns.iter().any(|patterns| matches_variable(patterns, name))
    });
}

/// The credential paths of the selected backend, relative to the home directory.
pub(super) fn list_backend_paths(options: &AgentOptions) -> impl Iterator<Item = &'static str> {
    list_backends(options).map(|(.., path)| path)
}

fn list_backends(options: &AgentOptions) -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    let is_selected = |switch| options.get_variable(switch).is_some_and(|value| !["0", "false"].contains(&value));
    let backends = CLAUDE_BACKENDS.into_iter().filter(|_| options.agent.get_preset() == Some(Preset::Claude));
    backends.filter(move |(switch, ..)| is_selected(switch))
}

/// The variables that the agent's config file names as its providers' keys.
fn list_configured_names(options: &AgentOptions) -> Vec<String> {
    let read_config = |name| fs::read_to_string(options.get_config_directory()?.join(name)).ok();
    let config = match options.agent.get_preset() {
        Some(Preset::Codex) => read_config("config.toml").and_then(|text| toml::from_str(&text).ok()),
        Some(Preset::Qwen) => read_config("settings.json").and_then(|text| serde_json::from_str(&text).ok()),
        _ => None,
    };
    let (mut pending, mut names): (Vec<Value>, _) = (config.into_iter().collect(), Vec::new());
    while let Some(value) = pending.pop() {
        match value {
            Value::Array(items) => pending.extend(items),
            Value::Object(fields) => {
                names.extend(["env_key", "envKey"].iter().filter_map(|key| Some(fields.get(*key)?.as_str()?.into())));
                pending.extend(fields.into_values());
            }
            _ => {}
        }
    }
    names
}

fn read_dotenv(path: &Path) -> BTreeMap<String, String> {
    let parse_line = |line: &str| {
        let (name, value) = line.trim().trim_start_matches("export ").split_once('=')?;
        Some((name.trim().to_owned(), shlex::split(value)?.join(" ")))
    };
    metainfer_util::text::read(path).unwrap_or_default().lines().filter_map(parse_line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRETS: &str = "COS_SECRET_KEY COMPSHARE_PRIVATE_KEY AUTODL_TOKEN METAINFER_SSH_PASSWORD METAINFER_API_KEY \
        HF_TOKEN AWS_SECRET_ACCESS_KEY SSH_AUTH_SOCK DATABASE_URL NVIDIA_API_KEY";

    /// The names that `command` keeps besides `HOME`, of `SECRETS` and `names`.
    fn filter_names(command: &str, home: &Path, names: &str) -> String {
        let mut options = AgentOptions::new(command.parse().unwrap());
        options.variables.extend(SECRETS.split(' ').chain(names.split(' ')).map(|name| (name.into(), "1".into())));
        options.variables.insert("HOME".into(), home.to_str().unwrap().into());
        apply_allow_list(&mut options);
        options.variables.into_keys().filter(|name| name != "HOME").collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn each_agent_gets_only_its_own_providers_variables() {
        let home = tempfile::tempdir().unwrap();
        for (command, expected) in [
            ("claude", "ANTHROPIC_API_KEY PATH"),
            ("codex", "OPENAI_API_KEY PATH"),
            ("qwen", "DASHSCOPE_API_KEY OPENAI_API_KEY PATH"),
            ("aider", "ANTHROPIC_API_KEY DASHSCOPE_API_KEY OPENAI_API_KEY PATH"),
            ("./custom", "ANTHROPIC_API_KEY DASHSCOPE_API_KEY OPENAI_API_KEY PATH"),
        ] {
            let names = "ANTHROPIC_API_KEY DASHSCOPE_API_KEY OPENAI_API_KEY PATH";
            assert_eq!(filter_names(command, home.path(), names), expected, "{command}");
        }
        let names = filter_names("claude", home.path(), "CLAUDE_CODE_USE_BEDROCK");
        assert_eq!(names, "AWS_SECRET_ACCESS_KEY CLAUDE_CODE_USE_BEDROCK");
    }

    #[test]
    fn config_files_add_the_keys_of_the_agents_providers() {
        let home = tempfile::tempdir().unwrap();
        for (path, text) in [
            (".codex/config.toml", "[model_providers.relay]\nenv_key = 'RELAY_KEY'"),
            (".qwen/settings.json", r#"{"modelProviders": {"openai": [{"envKey": "RELAY_KEY"}]}}"#),
            (".env", "export DEEPSEEK_API_KEY=\"key\" # comment\nTENCENTCLOUD_SECRET_KEY=secret\n"),
        ] {
            crate::testing::write_file(home.path().join(path), text);
        }
        let names = ["codex", "qwen", "aider", "claude"].map(|command| filter_names(command, home.path(), "RELAY_KEY"));
        assert_eq!(names, ["RELAY_KEY", "RELAY_KEY", "DEEPSEEK_API_KEY", ""]);
        assert_eq!(read_dotenv(&home.path().join(".env"))["DEEPSEEK_API_KEY"], "key");
    }
}
