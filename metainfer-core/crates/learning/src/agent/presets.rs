//! Command-line flags and settings that run each known agent program unattended.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{AgentOptions, Call, working_directory};
use crate::sandbox::Sandbox;

/// Maximum size of the read-only files passed to aider. Leaves room for the response in a 128,000-token context.
const MAX_READ_ONLY_BYTES: u64 = 200_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumString)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Preset {
    Claude,
    Codex,
    Aider,
    Qwen,
}

impl AgentOptions {
    /// The directory with a preset's credentials, which the program refreshes while running.
    pub(super) fn get_config_directory(&self) -> Option<PathBuf> {
        let (configured, default_name) = match self.agent.get_preset()? {
            Preset::Claude => (self.get_variable("CLAUDE_CONFIG_DIR"), ".claude"),
            Preset::Codex => (self.get_variable("CODEX_HOME"), ".codex"),
            Preset::Aider => (None, ".aider"),
            Preset::Qwen => (self.get_variable("QWEN_HOME"), ".qwen"),
        };
        configured.map(PathBuf::from).or_else(|| Some(Path::new(self.get_variable("HOME")?).join(default_name)))
    }
}

impl Preset {
    pub(super) fn get_install_command(self) -> &'static str {
        match self {
            Self::Claude => "npm install -g @anthropic-ai/claude-code",
            Self::Codex => "npm install -g @openai/codex",
            Self::Aider => "pipx install aider-chat",
            Self::Qwen => "npm install -g @qwen-code/qwen-code",
        }
    }

    /// Text appended to the prompt.
    pub(super) fn get_prompt_suffix(self) -> &'static str {
        match self {
            // aider picks a code fence that none of its files contains, and silently drops output in any other fence.
            Self::Aider => {
                "\nFence each file exactly as your instructions show, which may be with four backticks. A file in any \
                 other fence is lost.\n"
            }
            _ => "",
        }
    }

    /// The settings, instructions and hooks in its directory. The name of a subdirectory ends in `/`.
    pub(super) fn list_settings(self, options: &AgentOptions) -> impl Iterator<Item = &'static str> {
        let names = match self {
            Self::Claude => {
                "settings.json settings.local.json CLAUDE.md hooks/ commands/ agents/ skills/ plugins/ rules/"
            }
            Self::Codex => "config.toml hooks.json AGENTS.md hooks/ prompts/ skills/ plugins/ rules/",
            Self::Qwen => "settings.json QWEN.md hooks/ commands/ agents/ skills/ extensions/",
            Self::Aider => "",
        };
        // It lists the commands of MCP servers. Without the variable it is in the read-only home directory.
        let has_state_file = self == Self::Claude && options.get_variable("CLAUDE_CONFIG_DIR").is_some();
        names.split_whitespace().chain(has_state_file.then_some(".claude.json"))
    }

    /// Sessions and memory are disabled, since they would leak the implementer's context to the verifier.
    /// All but aider read the prompt from stdin.
    pub(super) fn configure(self, command: &mut Command, sandbox: Sandbox, call: &Call<'_>, prompt_file: &Path) {
        match self {
            Self::Claude => configure_claude(command, call),
            Self::Codex => configure_codex(command, sandbox, call),
            Self::Aider => configure_aider(command, call, prompt_file),
            Self::Qwen => configure_qwen(command, call),
        }
    }
}

fn configure_claude(command: &mut Command, call: &Call<'_>) {
    // Without partial messages, writing one long file would trigger the idle timeout.
    command.args(["-p", "--output-format", "stream-json", "--verbose", "--include-partial-messages"]);
    command.args(["--permission-mode", "acceptEdits", "--no-session-persistence"]);
    command.env("CLAUDE_CODE_DISABLE_AUTO_MEMORY", "1").env("DISABLE_AUTOUPDATER", "1");
    command.args(["--allowedTools", "Read,Glob,Grep"]).args(call.role.needs_shell().then_some("Bash"));
    command.args((!call.can_search_web()).then_some("--disallowedTools")).arg("WebSearch,WebFetch");
    if let Some(budget) = call.budget {
        command.args(["--max-budget-usd", &format!("{:.2}", budget.max(0.01))]);
    }
}

fn configure_codex(command: &mut Command, sandbox: Sandbox, call: &Call<'_>) {
    command.args(["exec", "--json", "--skip-git-repo-check", "--ephemeral"]);
    // codex's own sandbox cannot be nested in another, and would block GPU access.
    match sandbox {
        Sandbox::Off => command.args(["--sandbox", "workspace-write"]),
        _ => command.arg("--dangerously-bypass-approvals-and-sandbox"),
    };
    command.args(["--config", if call.can_search_web() { "web_search=\"live\"" } else { "web_search=\"disabled\"" }]);
}

fn configure_qwen(command: &mut Command, call: &Call<'_>) {
    command.args(["--output-format", "stream-json", "--include-partial-messages", "--chat-recording=false"]);
    // Unattended, it has a shell only in this mode.
    command.args(["--approval-mode", if call.role.needs_shell() { "yolo" } else { "auto-edit" }]);
    // qwen asks for confirmation before it reads outside these directories.
    let readable_paths = call.readable.iter().map(PathBuf::as_path).chain([call.workspace.folder(), call.model]);
    for directory in readable_paths.filter(|directory| directory.is_dir()) {
        command.arg("--include-directories").arg(directory);
    }
    if call.can_search_web() {
        command.args(["--allowed-tools", "web_fetch"]);
    } else {
        command.args(["--exclude-tools", "web_fetch,web_search"]);
    }
}

fn configure_aider(command: &mut Command, call: &Call<'_>, prompt_file: &Path) {
    command.arg("--message-file").arg(prompt_file).args(["--yes-always", "--no-auto-commits", "--no-git"]);
    command.args(["--no-pretty", "--no-fancy-input", "--no-auto-lint", "--no-suggest-shell-commands"]);
    // With `--yes-always`, aider would upgrade itself, open web pages and fetch every URL in the prompt.
    command.args(["--no-check-update", "--no-analytics", "--no-show-release-notes", "--no-show-model-warnings"]);
    command.args(["--no-detect-urls", "--chat-history-file", "/dev/null", "--input-history-file", "/dev/null"]);
    command.envs([("BROWSER", "true"), ("COLUMNS", "1000"), ("PYTHONUNBUFFERED", "1")]);
    // aider has no tools, and reads only the files that are passed as arguments.
    for file in working_directory::list_text_files(&[call.working_directory.into()], 4 * MAX_READ_ONLY_BYTES) {
        command.arg("--file").arg(file);
    }
    let contracts = call.workspace.folder().join("notebooks-cn/00_contracts");
    for file in working_directory::list_text_files(&[&[contracts], call.readable].concat(), MAX_READ_ONLY_BYTES) {
        command.arg("--read").arg(file);
    }
}
