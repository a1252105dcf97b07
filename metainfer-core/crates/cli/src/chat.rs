//! `metainfer chat`: one response to a prompt or piped text, or a conversation in the terminal.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use metainfer_engine::{Engine, Finish, FinishReason, Generation, Message, Request};
use metainfer_util::text;
use serde_json::json;
use tokio::sync::mpsc;

use crate::model::Model;
use crate::output::{Output, log, print};
use crate::signals::{Signals, StopSignal, create_runtime};

/// Exceeds any context length, and turns an unbounded pipe into an error.
const MAX_PIPED_BYTES: u64 = 16 << 20;

#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    model: Model,
    /// The prompt. Without it, piped text is the prompt, and a terminal starts a conversation
    #[arg(help_heading = None)]
    prompt: Option<String>,
    #[command(flatten)]
    flags: GenerationFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Generation")]
struct GenerationFlags {
    /// Read each line of stdin as a turn, even if it is not a terminal
    #[arg(long, short, conflicts_with_all = ["prompt", "json"])]
    interactive: bool,
    /// The system message
    #[arg(long, value_name = "TEXT")]
    system_prompt: Option<String>,
    /// The maximum number of tokens to generate [default: the remaining context]
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<usize>,
    /// The sampling temperature; 0 is greedy decoding [default: the model's own]
    #[arg(long, value_name = "T")]
    temperature: Option<f32>,
    /// Sample from the K most probable tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Sample from the smallest set of tokens whose cumulative probability reaches P
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// The random seed for sampling
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// A stop string. May be repeated
    #[arg(long, value_name = "TEXT")]
    stop: Vec<String>,
}

impl Chat {
    pub fn run(self, output: Output) -> Result<()> {
        let Self { model, prompt, flags } = self;
        let prompt = match prompt {
            None if flags.interactive || io::stdin().is_terminal() => None,
            None => Some(read_piped_prompt()?),
            argument => argument,
        };
        ensure!(prompt.is_some() || !output.json, "--json needs a PROMPT or piped text, as it writes one response");
        let engine = model.load(&model.flags.resolve())?;
        let mut history: Vec<_> = flags.system_prompt.iter().map(Message::system).collect();
        let Some(prompt) = prompt else {
            return create_runtime()?.block_on(run_conversation(&engine, &flags, history));
        };
        history.push(Message::user(prompt));
        print_completion(engine.generate(flags.build_request(&history))?, output)
    }
}

impl GenerationFlags {
    fn build_request(&self, history: &[Message]) -> Request {
        let mut request = Request::chat(history.iter().cloned());
        request.max_tokens = self.max_tokens;
        request.stop = self.stop.clone();
        request.sampling.temperature = self.temperature;
        request.sampling.top_k = self.top_k;
        request.sampling.top_p = self.top_p;
        request.sampling.seed = self.seed;
        request
    }
}

fn read_piped_prompt() -> Result<String> {
    let mut bytes = Vec::new();
    io::stdin().take(MAX_PIPED_BYTES + 1).read_to_end(&mut bytes).map_err(to_stdin_error)?;
    ensure!(bytes.len() as u64 <= MAX_PIPED_BYTES, "stdin exceeds the limit of {MAX_PIPED_BYTES} bytes");
    let prompt = text::decode(&bytes).map_err(to_stdin_error)?.trim_end().replace("\r\n", "\n");
    ensure!(!prompt.is_empty(), "the prompt is missing: stdin is empty, and no PROMPT was given");
    Ok(prompt)
}

fn to_stdin_error(error: io::Error) -> anyhow::Error {
    anyhow!("cannot read stdin: {error}")
}

fn print_completion(generation: Generation, output: Output) -> Result<()> {
    if !output.json {
        for chunk in generation {
            print(chunk?.text)?;
        }
        return print("\n");
    }
    let completion = generation.wait()?;
    let Finish { reason, usage, .. } = completion.finish;
    let document = json!({
        "text": completion.text,
        "finish_reason": if reason == FinishReason::Length { "length" } else { "stop" },
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
    });
    output.emit(&document, "")
}

async fn run_conversation(engine: &Engine, flags: &GenerationFlags, initial_messages: Vec<Message>) -> Result<()> {
    let mut signals = Signals::install()?;
    let mut lines = spawn_stdin_reader();
    let mut history = initial_messages.clone();
    let is_terminal = io::stdin().is_terminal();
    if is_terminal {
        log("Ctrl-C interrupts a response. /clear resets the history. /exit or Ctrl-D exits.");
    }
    loop {
        if is_terminal {
            let _ = write!(io::stderr(), "> ");
        }
        let line = tokio::select! {
            line = lines.recv() => line,
            _ = signals.next() => None,
        };
        let Some(line) = line else { return Ok(()) };
        match text::decode(&line.map_err(to_stdin_error)?).map_err(to_stdin_error)?.trim_end() {
            "" => continue,
            "/exit" => return Ok(()),
            "/clear" => {
                history.clone_from(&initial_messages);
                continue;
            }
            message => history.push(Message::user(message)),
        }
        let generation = match engine.generate(flags.build_request(&history)) {
            // An interactive user can shorten the message or clear the history. A script must fail instead.
            Err(error) if is_terminal => {
                log(format_args!("error: {error}"));
                history.pop();
                continue;
            }
            started => started?,
        };
        let mut response = String::new();
        let stop = tokio::select! {
            result = stream_response(generation, &mut response) => result.map(|()| None)?,
            stop = signals.next() => Some(stop),
        };
        print("\n")?;
        if stop.is_some_and(|stop| stop == StopSignal::Terminate || !is_terminal) {
            return Ok(());
        }
        history.push(Message::assistant(response));
    }
}

async fn stream_response(mut generation: Generation, response: &mut String) -> Result<()> {
    while let Some(chunk) = generation.next_chunk().await {
        let text = chunk?.text;
        print(&text)?;
        response.push_str(&text);
    }
    Ok(())
}

/// Reading stdin cannot be interrupted, so it runs on a detached thread.
fn spawn_stdin_reader() -> mpsc::Receiver<io::Result<Vec<u8>>> {
    let (sender, lines) = mpsc::channel(1);
    std::thread::spawn(move || io::stdin().lock().split(b'\n').try_for_each(|line| sender.blocking_send(line)));
    lines
}
