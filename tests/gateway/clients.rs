//! Real clients and coding tools, through the gateway to a mock upstream, all on loopback.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::http::Process;
use crate::needs::installed;
use crate::scripts::{Turn, get_contents, start_weather_model};
use crate::support::{Gateway, MockUpstream, RecordedRequest, format_table, text_response};

const KEY: &str = "key-of-the-gateway";
const PROGRAMS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");
/// Only turns a hang into a failure. Aider is slow to start on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(300);

/// A home directory, a project directory and a gateway that requires an API key.
struct User {
    gateway: Gateway,
    home: TempDir,
}

impl User {
    fn new(upstream: &MockUpstream, settings: &str) -> Self {
        let config = format!("{settings}\n{}", format_table("mother", &upstream.url));
        let gateway = Gateway::start_with_env(&config, &[("METAINFER_API_KEY", KEY)]);
        let user = Self { gateway, home: tempfile::tempdir().unwrap() };
        fs::create_dir(user.path("project")).unwrap();
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let (mut command, url) = (Command::new(program.as_ref()), self.gateway.url());
        command.current_dir(self.path("project")).stdin(Stdio::null()).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.home.path()).env("PYTHONUTF8", "1");
        // Proxies all other traffic to the gateway, so that it stays on this machine.
        command.env("HTTPS_PROXY", &url).env("NO_PROXY", "127.0.0.1");
        command.env("OPENAI_BASE_URL", format!("{url}/v1")).env("OPENAI_API_KEY", KEY);
        command.env("ANTHROPIC_BASE_URL", &url).env("ANTHROPIC_API_KEY", KEY);
        command
    }

    /// Asserts that `command` succeeds and returns its stdout.
    #[track_caller]
    fn run(&self, command: &mut Command) -> String {
        command.stdout(File::create(self.path("out")).unwrap()).stderr(File::create(self.path("err")).unwrap());
        let (mut process, start) = (Process(command.spawn().unwrap()), Instant::now());
        while process.0.try_wait().unwrap().is_none() && start.elapsed() < TIMEOUT {
            std::thread::sleep(Duration::from_millis(10));
        }
        let [stdout, stderr] = ["out", "err"].map(|name| fs::read_to_string(self.path(name)).unwrap());
        let status = process.0.try_wait().unwrap();
        let log = self.gateway.log();
        assert!(status.is_some_and(|status| status.success()), "{status:?}\n{stdout}\n{stderr}\n{log}");
        stdout
    }

    #[track_caller]
    fn git(&self, args: &[&str]) -> String {
        self.run(self.command("git").args(args))
    }
}

fn run_python(file: &str) {
    let Some(python) = installed("METAINFER_TEST_PYTHON") else { return };
    let upstream = start_weather_model();
    let user = User::new(&upstream, "");
    user.run(user.command(python).arg(format!("{PROGRAMS}/{file}")));
    assert!(!upstream.requests().is_empty());
}

#[test]
fn the_openai_python_client_uses_chat_tools_and_responses() {
    run_python("openai_gateway.py");
}

#[test]
fn the_anthropic_python_client_uses_messages() {
    run_python("anthropic_gateway.py");
}

#[test]
fn the_openai_node_client_uses_chat_tools_and_responses() {
    let Some(programs) = installed("METAINFER_TEST_AGENTS") else { return };
    let upstream = start_weather_model();
    let user = User::new(&upstream, "");
    user.run(user.command("node").arg(format!("{PROGRAMS}/openai_gateway.cjs")).env("NODE_PATH", programs.join("..")));
    assert!(!upstream.requests().is_empty());
}

/// Makes Aider edit, commit and push, and returns the system message of the edit request.
fn run_aider(policy: &str) -> Option<String> {
    let aider = installed("METAINFER_TEST_AIDER")?;
    let upstream = MockUpstream::start("qwen", |received| match received.body.to_string().contains("diff --git") {
        true => text_response(received, "Greet in Chinese"),
        false => text_response(received, "Here it is.\n\ngreet.py\n```\nprint(\"你好, user\")\n```\n"),
    });
    let user = User::new(&upstream, &format!("system = '{policy}'\nsystem_prompt = 'You are Mother.'"));
    user.write(".gitconfig", "[user]\nname = Ann\nemail = ann@example.com\n[init]\ndefaultBranch = main\n");
    user.write("project/greet.py", "print(\"hello\")\n");
    user.git(&["init", "--bare", "../remote.git"]);
    user.git(&["init"]);
    user.git(&["remote", "add", "origin", "../remote.git"]);
    user.git(&["add", "greet.py"]);
    user.git(&["commit", "--message", "Greet"]);
    // Aider downloads a price list unless it has a fresh one cached.
    let prices = json!({"openai/mother": {"max_input_tokens": 32768, "litellm_provider": "openai", "mode": "chat"}});
    for file in [".aider.model.metadata.json", ".aider/caches/model_prices_and_context_window.json"] {
        user.write(file, &prices.to_string());
    }
    user.write("commands", "/code Greet in Chinese.\n/git push origin main\n/exit\n");

    let mut command = user.command(aider);
    command.env("OPENAI_API_BASE", format!("{}/v1", user.gateway.url())).env("LITELLM_LOCAL_MODEL_COST_MAP", "True");
    command.args(["--model", "openai/mother", "--load", "../commands", "--yes-always", "--map-tokens", "0"]);
    command.args(["--no-check-update", "--no-analytics", "--no-show-release-notes", "--no-show-model-warnings"]);
    command.args(["--no-pretty", "--no-fancy-input", "--no-auto-lint", "--no-gitignore", "greet.py"]);
    let transcript = user.run(&mut command);

    assert_eq!(user.git(&["-C", "../remote.git", "log", "--format=%s"]), "Greet in Chinese\nGreet\n", "{transcript}");
    assert_eq!(user.git(&["-C", "../remote.git", "show", "main:greet.py"]), "print(\"你好, user\")\n");
    Some(get_contents(&upstream.requests()[0], "system").join("|"))
}

const AIDER_SYSTEM_PROMPT: &str = "Act as an expert software developer";

#[test]
fn aider_edits_commits_and_pushes_under_keep() {
    let Some(system) = run_aider("keep") else { return };
    assert!(system.starts_with(AIDER_SYSTEM_PROMPT) && !system.contains("Mother"), "{system}");
}

#[test]
fn aider_edits_commits_and_pushes_under_strip() {
    let Some(system) = run_aider("strip") else { return };
    assert_eq!(system, "");
}

#[test]
fn aider_edits_commits_and_pushes_under_replace() {
    let Some(system) = run_aider("replace") else { return };
    assert_eq!(system, "You are Mother.");
}

#[test]
fn aider_edits_commits_and_pushes_under_prepend() {
    let Some(system) = run_aider("prepend") else { return };
    assert!(system.starts_with(&format!("You are Mother.\n\n{AIDER_SYSTEM_PROMPT}")), "{system}");
}

/// A model that reasons and makes one of `calls` per turn, then echoes the last tool result.
fn agent_model(calls: Vec<(&'static str, Value)>) -> MockUpstream {
    MockUpstream::start("qwen", move |received| {
        let results = get_contents(received, "tool");
        match calls.get(results.len()) {
            Some((name, arguments)) => {
                let calls = [(*name, &*arguments.to_string())];
                Turn { reasoning: "A tool will tell.", calls: &calls, ..Turn::default() }.respond(received)
            }
            None => text_response(received, &format!("The tool said: {}", results.last().unwrap())),
        }
    })
}

/// Asserts that the last request is valid for Qwen's templates and includes the earlier reasoning and tool calls.
fn assert_valid_history(upstream: &MockUpstream) {
    let received = upstream.requests().pop().unwrap();
    let messages = received.body["messages"].as_array().unwrap();
    assert!(messages[0]["role"] == "system" && get_contents(&received, "system").len() == 1);
    let turn = messages.iter().position(|message| message["role"] == "assistant").unwrap();
    assert_eq!(messages[turn]["reasoning_content"], "A tool will tell.");
    assert_eq!(messages[turn]["tool_calls"][0]["id"].as_str().unwrap(), messages[turn + 1]["tool_call_id"]);
}

fn run_codex(programs: &Path, upstream: &MockUpstream, model: &str) -> (User, String) {
    let user = User::new(upstream, "");
    let config = format!(
        "model = '{model}'\nmodel_provider = 'metainfer'\ncheck_for_update_on_startup = false\n\
         analytics.enabled = false\nfeatures.plugins = false\n[model_providers.metainfer]\nname = 'MetaInfer'\n\
         base_url = '{}/v1'\nenv_key = 'OPENAI_API_KEY'\nrequest_max_retries = 0\nstream_max_retries = 0\n",
        user.gateway.url()
    );
    user.write(".codex/config.toml", &config);
    user.write("project/note", "猫 is home");
    let mut command = user.command(programs.join("codex"));
    // Its sandbox cannot start in every container, and the only commands are this file's.
    let stdout = user.run(command.args(["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "Work."]));
    assert_valid_history(upstream);
    (user, stdout)
}

#[test]
fn codex_calls_a_tool_in_a_namespace_and_runs_a_command() {
    let Some(programs) = installed("METAINFER_TEST_AGENTS") else { return };
    let upstream =
        agent_model(vec![("goals__get_goal", json!({})), ("exec_command", json!({"cmd": "cat note", "login": false}))]);
    let (_, stdout) = run_codex(&programs, &upstream, "mother");
    assert!(stdout.starts_with("The tool said: ") && stdout.contains("猫 is home"), "{stdout}");
    let last = upstream.requests().pop().unwrap();
    assert!(get_contents(&last, "tool")[0].contains(r#""goal":null"#), "{:?}", get_contents(&last, "tool"));
}

#[test]
fn codex_applies_a_patch_through_its_custom_tool() {
    let Some(programs) = installed("METAINFER_TEST_AGENTS") else { return };
    let patch = "*** Begin Patch\n*** Add File: new.txt\n+say \"猫\"\n*** End Patch\n";
    // Codex offers this tool only to a model whose name it knows.
    let (user, stdout) = run_codex(&programs, &agent_model(vec![("apply_patch", json!({"input": patch}))]), "gpt-5.5");
    assert_eq!(fs::read_to_string(user.path("project/new.txt")).expect(&stdout), "say \"猫\"\n");
}

#[test]
fn claude_code_loads_a_deferred_tool_and_runs_a_command() {
    let Some(programs) = installed("METAINFER_TEST_AGENTS") else { return };
    let upstream = agent_model(vec![
        ("ToolSearch", json!({"query": "select:NotebookEdit", "max_results": 1})),
        ("Bash", json!({"command": "cat note"})),
    ]);
    let user = User::new(&upstream, "");
    user.write("project/note", "猫 is home");
    let mut command = user.command(programs.join("claude"));
    command.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1").env("CLAUDE_CODE_MAX_RETRIES", "0");
    command.env("ANTHROPIC_MODEL", "mother").env("ENABLE_TOOL_SEARCH", "true");
    command.args(["--print", "Work.", "--permission-mode", "acceptEdits", "--allowedTools", "Bash(cat note)"]);
    let stdout = user.run(&mut command);

    assert!(stdout.starts_with("The tool said: 猫 is home"), "{stdout}");
    assert_valid_history(&upstream);
    let is_offered =
        |received: RecordedRequest| received.body["tools"].to_string().contains(r#""name":"NotebookEdit""#);
    let offers = upstream.requests().into_iter().map(is_offered);
    assert_eq!(offers.collect::<Vec<_>>(), [false, true, true]);
}
