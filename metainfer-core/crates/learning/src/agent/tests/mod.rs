//! Single agent calls, with shell scripts as agents.

mod programs;

use std::os::unix::fs::symlink;
use std::process::Command;
use std::{fmt, fs};

use strum::VariantArray;
use tempfile::TempDir;

use super::*;
use crate::sandbox::tests::{SPAWN_ORPHANS_SCRIPT, has_orphans, list_available_sandboxes, wait_until};
use crate::testing::{TestRemote, write_file};

const KEY: &str = "a-key-of-the-provider-0123";

struct Fixture {
    root: TempDir,
    workspace: Workspace,
    options: AgentOptions,
    role: Role,
    task: String,
    open_source: bool,
    budget: Option<f64>,
    stop: StopFlag,
}

impl Fixture {
    fn new(sandbox: Sandbox) -> Self {
        eprintln!("in {sandbox}");
        let root = tempfile::Builder::new().prefix("代理 ").tempdir().unwrap();
        let workspace = TestRemote::create(root.path()).join("w", "one");
        let mut options = AgentOptions::new("true".parse().unwrap());
        options.sandbox = sandbox;
        let path = |name| root.path().join(name).to_str().unwrap().to_owned();
        let variables = [("R", path("")), ("HOME", path("home")), ("PATH", std::env::var("PATH").unwrap())];
        options.variables.extend(variables.map(|(name, value)| (name.into(), value)));
        let (role, task, stop) = (Role::Implementer, "Do the task.".into(), StopFlag::default());
        let fixture = Self { root, workspace, options, role, task, open_source: false, budget: None, stop };
        for file in ["model/config.json", "held-out.json", "home/.ssh/id", "w/iterations/brief/plan.md"] {
            fixture.write(file, "text");
        }
        fixture
    }

    fn for_each_sandbox() -> impl Iterator<Item = Self> {
        list_available_sandboxes().into_iter().map(Self::new)
    }

    /// For tests that do not depend on the sandbox.
    fn without_sandbox() -> Self {
        Self::new(Sandbox::Off)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn working_directory(&self) -> PathBuf {
        self.path("w/iterations/work")
    }

    fn write(&self, name: &str, text: &str) {
        write_file(self.path(name), text);
    }

    fn read_output(&self) -> String {
        fs::read_to_string(self.working_directory().join("answer.md")).unwrap()
    }

    fn read_transcript(&self) -> String {
        fs::read_to_string(self.path("w/iterations/call.log")).unwrap()
    }

    fn call(&self, command: &str) -> Result<Reply, AgentError> {
        let _ = (fs::remove_dir_all(self.working_directory()), fs::remove_file(self.path("w/iterations/call.log")));
        let _ = fs::remove_file(self.path("cost.json"));
        let request = Call {
            role: self.role,
            task: &self.task,
            workspace: &self.workspace,
            model: &self.path("model"),
            working_directory: &self.working_directory(),
            readable: &[self.path("w/iterations/brief")],
            hidden: &[self.path("held-out.json")],
            open_source: self.open_source,
            transcript: &self.path("w/iterations/call.log"),
            cost_record: &self.path("cost.json"),
            budget: self.budget,
            stop: &self.stop,
        };
        invoke(&AgentOptions { agent: command.parse()?, ..self.options.clone() }, &request)
    }

    fn run_script(&self, script: &str) -> Result<Reply, AgentError> {
        self.call(&shlex::try_join(["sh", "-c", script]).unwrap())
    }

    #[track_caller]
    fn run_for_error(&self, script: &str) -> String {
        self.run_script(script).unwrap().error.unwrap_or_default()
    }

    /// Returns the indices of the commands that succeed.
    fn list_permitted(&self, commands: &[impl fmt::Display]) -> Vec<usize> {
        let lines =
            commands.iter().enumerate().map(|(index, command)| format!("({command}) && echo {index} >>answer.md\n"));
        assert_eq!(self.run_for_error(&(lines.collect::<String>() + "touch answer.md")), "");
        self.read_output().lines().map(|line| line.parse().unwrap()).collect()
    }
}

#[test]
fn missing_state_path_is_reported_before_the_agent_runs() {
    let mut fixture = Fixture::without_sandbox();
    fixture.options.state.push(fixture.path("login"));
    let error = fixture.run_script(r#"touch "$R/ran""#).err().unwrap().to_string();
    assert!(error.contains("login does not exist") && !fixture.path("ran").exists(), "{error}");
}

#[test]
fn open_source_flag_controls_access_to_other_engines() {
    for mut fixture in Fixture::for_each_sandbox() {
        fixture.write("vllm/model.py", "text");
        fixture.write("w/knowledge/sglang/model.py", "text");
        symlink(fixture.path("vllm"), fixture.path("w/knowledge/vllm")).unwrap();
        let commands =
            ["w/knowledge/vllm", "vllm", "w/knowledge/sglang"].map(|path| format!(r#"cat "$R/{path}/model.py""#));
        for (role, open_source, expected) in
            [(Role::Explorer, true, &[0, 1, 2][..]), (Role::Explorer, false, &[]), (Role::Verifier, true, &[])]
        {
            (fixture.role, fixture.open_source) = (role, open_source);
            assert_eq!(fixture.list_permitted(&commands), expected, "{role} {open_source}");
        }
    }
}

#[test]
fn held_out_cases_and_results_are_hidden_and_contracts_are_read_only() {
    for mut fixture in Fixture::for_each_sandbox() {
        for file in ["w/evolution/results/evo-001.json", "w/master/results/iter-001.json", "w/engine/serve.sh"] {
            fixture.write(file, "text");
        }
        fixture.options.state.push(fixture.path("login"));
        fixture.write("login/token", "text");
        let commands_to_run = [
            r#"cat "$MODEL_DIR/config.json" ../brief/plan.md "$R"/w/notebooks-cn/00_contracts/*"#,
            r#"echo renewed >"$R/login/token""#,
            r#"cat "$R/held-out.json""#,
            r#"cat "$R/w/evolution/results/evo-001.json" || cat "$R/w/master/results/iter-001.json""#,
            r#"cat "$R/w/engine/serve.sh" || cat ../call.log || cat "$HOME/.ssh/id" || cat "$R/w/.git/HEAD""#,
            r#"echo x >>"$R/w/notebooks-cn/00_contracts/protocol.md""#,
            r#"echo x >"$R/w/notebooks-cn/00_contracts/new.md" || rm "$R/w/roles/verifier.md""#,
            r#"echo x >>"$R/w/.git/config" || echo x >"$R/remote.git/HEAD""#,
            r#"echo x >"$HOME/.profile" || echo x >"$MODEL_DIR/config.json" || echo x >../brief/plan.md"#,
        ];
        for open_source in [false, true] {
            fixture.open_source = open_source;
            assert_eq!(fixture.list_permitted(&commands_to_run), [0, 1]);
        }
    }
}

#[test]
fn timeouts_kill_the_agent_and_its_descendants() {
    for mut fixture in Fixture::for_each_sandbox() {
        assert_eq!(fixture.run_for_error(SPAWN_ORPHANS_SCRIPT), "");
        assert!(!has_orphans(&fixture.working_directory()));
        fixture.options.silence_timeout = Duration::from_millis(300);
        assert_eq!(fixture.run_for_error("sleep 600"), "the agent wrote no output within the idle timeout of 300ms");
        (fixture.options.call_timeout, fixture.options.silence_timeout) = (Duration::from_millis(300), Duration::MAX);
        assert_eq!(fixture.run_for_error("while echo busy; do sleep 0.05; done"), "the agent timed out after 300ms");
    }
}

#[test]
fn stop_flag_ends_the_call_and_leaves_no_process() {
    for fixture in Fixture::for_each_sandbox() {
        let (ready, stop) = (fixture.working_directory().join("ready"), fixture.stop.clone());
        std::thread::spawn(move || {
            wait_until(|| ready.exists());
            stop.stop();
        });
        let result = fixture.run_script(&format!("{SPAWN_ORPHANS_SCRIPT}; touch ready; sleep 600"));
        assert!(matches!(result, Err(AgentError::Stopped)));
        assert!(!has_orphans(&fixture.working_directory()));
    }
}

#[test]
fn output_limit_kills_the_agent_and_bounds_the_transcript() {
    let mut fixture = Fixture::without_sandbox();
    fixture.options.output_limit = 10_000;
    for script in ["yes", "cat /dev/zero", "touch answer.md; seq 4000"] {
        assert_eq!(fixture.run_for_error(script), "the agent exceeded the output limit of 10000 bytes");
        assert!(fixture.read_transcript().len() < 20_000);
    }
}

#[test]
fn success_without_changed_files_fails_the_round() {
    let fixture = Fixture::without_sandbox();
    assert!(fixture.run_for_error("echo All done; touch .history").contains("did nothing"));
    let error = fixture.run_for_error("touch answer.md; echo 坏了; exit 3");
    assert_eq!(error, "the agent failed with exit status: 3: 坏了");
}

#[test]
fn provider_errors_pause_the_loop_but_quoted_ones_do_not() {
    let fixture = Fixture::without_sandbox();
    let outcome = |output: &str, status: u8| {
        fixture.write("output", output);
        match fixture.run_script(&format!(r#"touch answer.md; cat "$R/output"; exit {status}"#)) {
            Ok(reply) => reply.error.map_or("fine", |_| "failed"),
            Err(AgentError::Quota(_)) => "quota",
            Err(AgentError::Login(_)) => "login",
            Err(AgentError::Unreachable(_)) => "unreachable",
            Err(error) => panic!("{error}"),
        }
    };
    for (output, status, expected) in [
        ("Error: You exceeded your current quota\r\n", 1, "quota"),
        ("Not logged in", 1, "login"),
        (r#"{"type":"result","is_error":true,"result":"You've hit your limit · resets 5pm"}"#, 1, "quota"),
        (r#"{"type":"result","is_error":true,"api_error_status":529,"result":"Busy"}"#, 1, "unreachable"),
        (r#"{"type":"result","is_error":false,"result":"[API Error: 429 Slow down]"}"#, 0, "quota"),
        ("litellm.RateLimitError: too fast\nThe API provider has rate limited you.", 0, "quota"),
        ("litellm.BadRequestError: no such field", 0, "failed"),
        ("litellm.RateLimitError: too fast\nRetrying\nDone.\nTokens: 1k sent, 5 received.", 0, "fine"),
        ("I made the server answer 429 Too Many Requests when its quota exceeded.", 0, "fine"),
        ("rate limit\nis what I\nlooked at\nbefore I crashed", 1, "failed"),
        ("cp: Disk quota exceeded", 1, "failed"),
        (r#"{"type":"result","is_error":false,"result":"Handled: quota exceeded, not logged in"}"#, 0, "fine"),
        (r#"{"type":"user","message":{"content":[{"is_error":true,"content":"quota exceeded"}]}}"#, 1, "failed"),
        ("{\"type\":\"error\",\"message\":\"rate limit\"}\n{\"type\":\"turn.completed\"}", 0, "fine"),
    ] {
        assert_eq!(outcome(output, status), expected, "{output}");
    }
}

#[test]
fn cost_is_parsed_from_the_output_and_limited() {
    let mut fixture = Fixture::without_sandbox();
    assert_eq!(fixture.run_script(r#"echo '{"type":"result","total_cost_usd":0.25}'"#).unwrap().cost_usd, 0.25);
    fixture.budget = Some(1.0);
    let reply = fixture.run_script("echo 'Tokens: 9k sent. Cost: $0.70 message, $1.50 session.'; sleep 600").unwrap();
    assert_eq!((reply.cost_usd, &*reply.error.unwrap()), (1.5, "the agent reached the spend limit"));
    fixture.budget = Some(0.0);
    assert!(fixture.run_for_error("touch answer.md").contains("not called") && !fixture.working_directory().exists());
}

#[test]
fn cost_is_estimated_from_tokens_unless_reported() {
    let fixture = Fixture::without_sandbox();
    let codex =
        r#"{"type":"turn.completed","usage":{"input_tokens":1000,"cached_input_tokens":400,"output_tokens":100}}"#;
    let qwen_usage = r#""usage":{"input_tokens":1000,"output_tokens":100,"cache_read_input_tokens":400}"#;
    let qwen = format!(r#"{{"type":"assistant","message":{{"id":"a",{qwen_usage}}}}}"#);
    let claude = r#"{"type":"assistant","message":{"id":"a","usage":{"input_tokens":500,"cache_creation_input_tokens":100,"cache_read_input_tokens":400,"output_tokens":100}}}"#;
    for (output, expected) in [
        (codex.to_owned(), 0.0057),
        (format!("{qwen}\n{}", qwen.replace("\"a\"", "\"b\"")), 0.0114),
        (format!("{qwen}\n{{\"type\":\"result\",{qwen_usage}}}"), 0.0057),
        (format!("{claude}\n{claude}"), 0.0057),
        (format!("{claude}\n{{\"type\":\"result\",\"total_cost_usd\":0.001}}"), 0.001),
        ("Tokens: 1.5k sent, 100 received.".into(), 0.01),
    ] {
        fixture.write("output", &output);
        let cost_usd = fixture.run_script(r#"cat "$R/output""#).unwrap().cost_usd;
        assert!((cost_usd - expected).abs() < 1e-9, "{cost_usd} for {output}");
    }
}

#[test]
fn credential_files_are_hidden_and_the_agents_own_settings_are_not() {
    let visible = [".gitconfig", ".sh.conf", ".config/sh/settings"];
    let hidden =
        [".cache/huggingface/token", ".aws/credentials", ".bashrc", ".cos.yaml", ".env", ".config/compshare/key"];
    for fixture in Fixture::for_each_sandbox() {
        let paths = visible.iter().chain(&hidden).chain(&[".codex/auth.json", ".metainfer/up/key"]);
        paths.clone().for_each(|path| fixture.write(&format!("home/{path}"), "text"));
        let commands: Vec<_> = paths.map(|path| format!(r#"grep -q text "$HOME/{path}""#)).collect();
        assert_eq!(fixture.list_permitted(&commands), [0, 1, 2]);
    }
}

/// Runs `script` as an agent whose program is called `name`, and returns its output.
fn run_script_as(fixture: &Fixture, name: &str, script: &str) -> String {
    let program = fixture.path(name);
    std::os::unix::fs::symlink("/bin/sh", &program).unwrap();
    let script = format!("({script}) >answer.md 2>/dev/null; echo end >>answer.md");
    fixture.call(&shlex::try_join([program.to_str().unwrap(), "-c", &script, "{prompt_file}"]).unwrap()).unwrap();
    fixture.read_output()
}

#[test]
fn a_program_name_does_not_expose_credentials_that_are_not_an_agents() {
    for fixture in Fixture::for_each_sandbox() {
        for (name, path, expected) in [
            ("env", ".env", "end\n"),
            ("ssh", ".ssh/id", "end\n"),
            ("docker", ".docker/config.json", "end\n"),
            ("gcloud", ".config/gcloud/credentials.db", "end\n"),
            ("gemini", ".gemini/settings.json", "text\nend\n"),
        ] {
            fixture.write(&format!("home/{path}"), "text\n");
            assert_eq!(run_script_as(&fixture, name, &format!(r#"cat "$HOME/{path}""#)), expected, "{name}");
        }
    }
}

#[test]
fn bubblewrap_lets_a_preset_write_its_login_but_no_settings_or_hooks() {
    for fixture in Fixture::for_each_sandbox().filter(|fixture| fixture.options.sandbox == Sandbox::Bubblewrap) {
        ["home/.claude/status.sh", "home/.claude.json"].into_iter().for_each(|path| fixture.write(path, "{}"));
        for (name, paths) in [
            ("claude", "settings.json hooks/start status.sh ../.claude.json"),
            ("codex", "config.toml hooks.json"),
            ("qwen", "settings.json extensions/a"),
        ] {
            let script = format!(r#"cd "$HOME/.{name}"; for p in {paths} login; do (echo x >$p) && echo $p; done"#);
            assert_eq!(run_script_as(&fixture, name, &script), "login\nend\n", "{name}");
        }
    }
}

#[test]
fn secrets_are_redacted_from_transcripts_errors_and_files() {
    let mut fixture = Fixture::without_sandbox();
    fixture.options.variables.insert("SOME_API_KEY".into(), KEY.into());
    fixture.options.variables.insert("HTTPS_PROXY".into(), "http://me:proxy-password@127.0.0.1:1".into());
    fixture.write("home/.codex/auth.json", r#"{"tokens": {"refresh_token": "from-the-login-file"}}"#);
    let script = r#"env; cat "$HOME/.codex/auth.json"; echo "$@" sk-0123456789abcdef0123456789abcdef
        echo "key: $SOME_API_KEY" >answer.md; printf a-key-of-; sleep 0.1; echo the-provider-0123; exit 1"#;
    fixture.write("codex", &format!("#!/bin/sh\n{script}"));
    assert!(Command::new("chmod").arg("+x").arg(fixture.path("codex")).status().unwrap().success());
    let command = format!("'{}' --api-key openai=given-as-argument", fixture.path("codex").display());
    let error = fixture.call(&command).unwrap().error.unwrap();
    assert_eq!(error, "the agent failed with exit status: 1: [secret]");
    assert_eq!(fixture.read_output(), "key: [secret]\n");
    let output = format!("{} {:?} {:?}", fixture.read_transcript(), fixture.options, command.parse::<Agent>());
    assert!(output.contains("SOME_API_KEY=[secret]") && output.contains("Do the task."), "{output}");
    for secret in [KEY, "proxy-password", "from-the-login-file", "given-as-argument", "sk-0123"] {
        assert!(!output.contains(secret), "{secret}");
    }
}

#[test]
fn prompt_is_never_interpreted_by_a_shell() {
    for mut fixture in Fixture::for_each_sandbox() {
        fixture.task = "模型 $(touch run) `touch run` \"'; {desk} {prompt}".into();
        for command in [
            r#"sh -c 'printf %s "$0" >answer.md' {prompt}"#,
            "cp {prompt_file} {desk}/answer.md",
            "\u{feff}sh -c 'cat >answer.md'\r\n",
        ] {
            assert_eq!(fixture.call(command).unwrap().error, None);
            let prompt = fixture.read_output();
            assert!(prompt.starts_with("# Implementer"), "{prompt}");
            assert!(prompt.ends_with(&format!("{}\n", fixture.task)), "{prompt}");
            assert!(!fixture.working_directory().join("run").exists());
        }
    }
}

#[test]
fn invalid_command_reports_the_cause() {
    let mut fixture = Fixture::without_sandbox();
    fixture.options.variables.insert("PATH".into(), fixture.path("home").to_str().unwrap().into());
    for (command, expected) in [
        (" ", "is empty"),
        ("agent 'open", "not closed"),
        ("agent | tee log", "not run by a shell"),
        ("codex", "npm install -g @openai/codex"),
        ("./absent {prompt}", "not found"),
    ] {
        let error = fixture.call(command).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn custom_role_prompt_applies_only_once_committed() {
    let fixture = Fixture::without_sandbox();
    for role in Role::VARIANTS {
        let prompt = fs::read_to_string(fixture.path("w").join(role.get_prompt_path())).unwrap();
        assert_eq!(prompt, role.get_default_prompt());
    }
    let git = |arguments: &[&str]| {
        let mut git = Command::new("git");
        git.current_dir(fixture.path("w")).args(["-c", "user.name=Team", "-c", "user.email=team@example.com"]);
        assert!(git.args(arguments).output().unwrap().status.success());
    };
    let first_line = || {
        fixture.run_script("head -n 1 >answer.md").unwrap();
        fixture.read_output()
    };
    fixture.write("w/roles/implementer.md", "\u{feff}我们的提示\r\n");
    assert_eq!(first_line(), "# Implementer\n");
    git(&["commit", "--all", "--message", "Our own prompt"]);
    git(&["push", "origin", "HEAD"]);
    fixture.workspace.fetch().unwrap();
    assert_eq!(first_line(), "我们的提示\n");
}
