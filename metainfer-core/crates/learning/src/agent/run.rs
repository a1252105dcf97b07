//! Runs one agent call: writes the prompt, spawns the agent in its sandbox, monitors it, and classifies the result.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, io};

use metainfer_util::stop::POLL;
use metainfer_util::sync::lock_ignoring_poison;

use super::cost::CostRecord;
use super::presets::Preset;
use super::transcript::Transcript;
use super::working_directory::DirectoryListing;
use super::{AgentError, AgentOptions, Call, Reply, access};
use crate::process::Process;

/// Agents report a response's cost before they write its files, so termination is delayed to keep the paid output.
const SPEND_LIMIT_GRACE_PERIOD: Duration = Duration::from_secs(10);

/// Runs the agent once. All its processes have exited when this returns.
pub(crate) fn invoke(options: &AgentOptions, call: &Call<'_>) -> Result<Reply, AgentError> {
    if call.stop.is_stopped() {
        return Err(AgentError::Stopped);
    }
    let mut cost_record = CostRecord::open(call.cost_record)?;
    let budget = call.budget.map(|budget| budget - cost_record.get_total());
    if budget.is_some_and(|budget| budget <= 0.0) {
        let error = Some("the agent was not called, because the spend limit was reached".into());
        return Ok(Reply { cost_usd: cost_record.get_total(), error });
    }
    let sandbox = options.sandbox.check().map_err(AgentError::Sandbox)?;
    // The agent has a different working directory.
    let make_absolute = |path: &Path| std::path::absolute(path).unwrap_or_else(|_| path.into());
    let readable: Vec<_> = call.readable.iter().map(|path| make_absolute(path)).collect();
    let (working_directory, model) = (&make_absolute(call.working_directory), &make_absolute(call.model));
    let call = &Call { working_directory, model, readable: &readable, budget, ..*call };
    fs::create_dir_all(working_directory).map_err(AgentError::from_write_error(working_directory))?;

    let prompt = build_prompt(call)? + options.agent.get_preset().map_or("", Preset::get_prompt_suffix);
    let temporary_directory =
        tempfile::tempdir().map_err(AgentError::from_write_error(Path::new("a temporary directory")))?;
    let prompt_file = temporary_directory.path().join("prompt.md");
    fs::write(&prompt_file, &prompt).map_err(AgentError::from_write_error(&prompt_file))?;
    let mut confinement = access::build_confinement(options, call)?;
    confinement.writable.push(temporary_directory.path().into());
    let mut command = build_command(options, call, &prompt, &prompt_file)?;
    // The default cache directories are read-only in the sandbox.
    let cache_variables = ["XDG_CACHE_HOME", "CLAUDE_CODE_TMPDIR", "TRITON_CACHE_DIR"];
    command.envs(cache_variables.map(|name| (name, temporary_directory.path())));

    let transcript = Transcript::open(options, call, &prompt).map_err(AgentError::from_write_error(call.transcript))?;
    let (transcript, before) = (Arc::new(Mutex::new(transcript)), DirectoryListing::scan(call.working_directory));
    let input = (!options.agent.takes_prompt_as_argument()).then_some(&*prompt_file);
    let shared_transcript = transcript.clone();
    let listener = Box::new(move |output: &[u8]| lock_ignoring_poison(&shared_transcript).append_output(output));
    let started = sandbox.start(command, &confinement, input, listener);
    let mut process = started.map_err(|cause| create_spawn_error(options, &cause))?;
    let exit = monitor(&mut process, &transcript, &mut cost_record, options, call);
    // Kills the agent and drains its output.
    process.kill_and_describe();

    let (mut transcript, after) = (lock_ignoring_poison(&transcript), DirectoryListing::scan(call.working_directory));
    transcript.process_line();
    cost_record.update(transcript.parser.get_cost())?;
    after.redact_secrets(&transcript.secrets)?;
    let outcome = classify_exit(exit, &transcript, options, after != before);
    let summary =
        outcome.as_ref().map_or_else(ToString::to_string, |error| error.clone().unwrap_or("the agent finished".into()));
    transcript.write(&format!("\n--- {summary} ---\n"));
    transcript.flush();
    transcript.write_error.take().map_or(Ok(()), Err).map_err(AgentError::from_write_error(call.transcript))?;
    outcome.map(|error| Reply { cost_usd: cost_record.get_total(), error })
}

/// A custom role prompt is read from the last pulled commit, so uncommitted edits have no effect.
fn build_prompt(call: &Call<'_>) -> Result<String, AgentError> {
    let custom_prompt =
        call.workspace.snapshot()?.read_text(&call.role.get_prompt_path())?.filter(|text| !text.trim().is_empty());
    let (workspace, working_directory, model) =
        (call.workspace.folder(), call.working_directory.display(), call.model.display());
    let open_source = match call.can_read_open_source() {
        true => format!("on: you may read the engines in {}", workspace.join("knowledge").display()),
        false => "off: do not read, install or download another engine".into(),
    };
    let prompt = format!(
        "{}\n\n## Where you are\n\n\
         Nobody reads your messages or answers questions. Only the files that you leave in your current directory count.\n\n\
         - Your current directory is {working_directory}. You can write only there and in `$TMPDIR`.\n\
         - The model is in {model}.\n\
         - The team's notes and the contracts are in {}.\n\
         - Open source is {open_source}.\n\n## Your task\n\n{}\n",
        custom_prompt.as_deref().unwrap_or(call.role.get_default_prompt()).trim(),
        workspace.join("notebooks-cn").display(),
        call.task.trim_end(),
    );
    Ok(prompt.replace('\0', ""))
}

fn build_command(
    options: &AgentOptions,
    call: &Call<'_>,
    prompt: &str,
    prompt_file: &Path,
) -> Result<Command, AgentError> {
    let (agent, name) = (&options.agent, get_program(options));
    let name = match name.strip_prefix("~/").zip(options.get_variable("HOME")) {
        Some((rest, home)) => Path::new(home).join(rest),
        None => PathBuf::from(name),
    };
    let found = match options.get_variable("PATH") {
        _ if name.components().count() > 1 => std::path::absolute(name),
        Some(path) => which::which_in(name, Some(path), ".").map_err(|_| io::ErrorKind::NotFound.into()),
        None => which::which(name).map_err(|_| io::ErrorKind::NotFound.into()),
    };
    let mut command = Command::new(found.map_err(|cause| create_spawn_error(options, &cause))?);
    command.current_dir(call.working_directory).env_clear().envs(&options.variables);
    let role = &call.role.to_string();
    command.env("METAINFER_ROLE", role).env("MODEL_DIR", call.model);
    if let Some(preset) = agent.get_preset().filter(|_| !agent.takes_prompt_as_argument()) {
        preset.configure(&mut command, options.sandbox, call, prompt_file);
    }
    let [file, working_directory, model] = [prompt_file, call.working_directory, call.model].map(Path::to_string_lossy);
    command.args(agent.expand_arguments([prompt, &file, role, &working_directory, &model]));
    Ok(command)
}

fn get_program(options: &AgentOptions) -> &str {
    options.get_variable("CLAUDE_CLI").filter(|_| options.agent.program == "claude").unwrap_or(&options.agent.program)
}

fn create_spawn_error(options: &AgentOptions, cause: &io::Error) -> AgentError {
    let hint = match (cause.kind(), options.agent.get_preset().map(Preset::get_install_command)) {
        (io::ErrorKind::NotFound, Some(command)) => format!("; install it with `{command}`"),
        (io::ErrorKind::NotFound, None) => "; check its path, and that a script's #! line does not end in CRLF".into(),
        (io::ErrorKind::PermissionDenied, _) => "; make it executable with `chmod +x`".into(),
        (io::ErrorKind::ArgumentListTooLong, _) => "; use {prompt_file} instead of {prompt}".into(),
        _ => String::new(),
    };
    let cause = if cause.kind() == io::ErrorKind::NotFound { "it was not found".into() } else { cause.to_string() };
    AgentError::NotInstalled { program: get_program(options).into(), cause: cause + &hint }
}

enum Exit {
    Exited(ExitStatus),
    /// The harness killed the agent for this reason.
    Killed(String),
    Stopped,
}

fn monitor(
    process: &mut Process,
    transcript: &Mutex<Transcript>,
    cost_record: &mut CostRecord,
    options: &AgentOptions,
    call: &Call<'_>,
) -> Exit {
    let (start, mut over_budget_since) = (Instant::now(), None);
    loop {
        if call.stop.is_stopped() {
            return Exit::Stopped;
        } else if let Some(status) = process.poll_exit_status() {
            return Exit::Exited(status);
        }
        let transcript = lock_ignoring_poison(transcript);
        let cost = transcript.parser.get_cost();
        // claude enforces the budget itself, at its model's real prices.
        let enforced_cost =
            if options.agent.get_preset() == Some(Preset::Claude) { transcript.parser.reported_cost } else { cost };
        if call.budget.is_some_and(|budget| enforced_cost > budget) {
            over_budget_since.get_or_insert_with(Instant::now);
        }
        if cost_record.update(cost).is_err()
            || transcript.find_exceeded_limit().is_some()
            || transcript.parser.is_waiting_for_input
            || transcript.write_error.is_some()
        {
            let reason = "was terminated because it waited for a login, or its output or cost could not be recorded";
            return Exit::Killed(reason.into());
        } else if start.elapsed() > options.call_timeout {
            return Exit::Killed(format!("timed out after {:?}", options.call_timeout));
        } else if transcript.last_output_time.elapsed() > options.silence_timeout {
            return Exit::Killed(format!("wrote no output within the idle timeout of {:?}", options.silence_timeout));
        } else if over_budget_since.is_some_and(|since| since.elapsed() > SPEND_LIMIT_GRACE_PERIOD) {
            return Exit::Killed("reached the spend limit".into());
        }
        drop(transcript);
        std::thread::sleep(POLL);
    }
}

/// Returns the error that fails the round, if any.
fn classify_exit(
    exit: Exit,
    transcript: &Transcript,
    options: &AgentOptions,
    has_changed_files: bool,
) -> Result<Option<String>, AgentError> {
    let (parser, has_failed) = (&transcript.parser, matches!(exit, Exit::Exited(status) if !status.success()));
    let detail = parser.error.as_ref().map(|error| &*error.text).or(parser.get_last_line());
    let detail = detail.map(|message| format!(": {message}")).unwrap_or_default();
    let error = match (exit, parser.get_provider_error(has_failed)) {
        (Exit::Stopped, _) => return Err(AgentError::Stopped),
        _ if let Some(limit) = transcript.find_exceeded_limit() => format!("exceeded the output limit of {limit}"),
        (_, Some(provider_error)) => return Err(provider_error),
        (Exit::Killed(reason), _) => reason,
        // For example a missing `node`, or a version that lacks a flag. Every later round would fail the same way.
        (Exit::Exited(status), _)
            if options.agent.get_preset().is_some() && matches!(status.code(), Some(2 | 126 | 127)) =>
        {
            let cause = format!("it exited with {status}{detail}");
            return Err(AgentError::NotInstalled { program: get_program(options).into(), cause });
        }
        (Exit::Exited(status), _) if has_failed => format!("failed with {status}{detail}"),
        _ if parser.error.is_some() => format!("reported an error{detail}"),
        _ if !has_changed_files => "did nothing: no file was created or modified".into(),
        _ => return Ok(None),
    };
    Ok(Some(format!("the agent {error}")))
}
