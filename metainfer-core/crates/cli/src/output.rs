//! Results go to stdout and everything else to stderr. Unlike `println!`, nothing here panics on a closed pipe.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Result, anyhow};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::{Value, json};

/// The counter of a download's progress bar.
pub const BYTE_COUNTER: &str = "{bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";

#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

/// The command's exit status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Success = 0,
    Failure = 1,
    UsageError = 2,
    /// A loop reached a limit, or a gate failed.
    Rejected = 3,
}

/// The reader closed the pipe, as in `metainfer chat ... | head -1`.
#[derive(Debug, thiserror::Error)]
#[error("stdout was closed")]
struct StdoutClosed;

impl Output {
    /// Prints `document` with `--json`, otherwise `text`.
    pub fn emit(self, document: &Value, text: impl Display) -> Result<()> {
        if self.json { print(format_args!("{document}\n")) } else { print(format_args!("{text}\n")) }
    }

    /// Prints the result and returns `exit`. A closed stdout must not turn a failure into a success.
    pub fn finish(self, document: &Value, text: impl Display, exit: Exit) -> Result<Exit> {
        let printed = self.emit(document, text);
        if exit == Exit::Success { printed.map(|()| exit) } else { Ok(exit) }
    }

    /// Prints the result of a long-running command, which continues even if stdout is closed.
    pub fn emit_startup(self, document: &Value, text: impl Display) {
        let _ = self.emit(document, text);
    }

    /// Omits the source chain, since each error message already includes its cause.
    pub fn report_error(self, error: &anyhow::Error) -> Exit {
        if error.is::<StdoutClosed>() {
            return Exit::Success;
        }
        log(format_args!("error: {error}"));
        if self.json {
            let _ = print(format_args!("{}\n", json!({"error": error.to_string()})));
        }
        Exit::Failure
    }
}

/// Writes to stdout and flushes it.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}").and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => StdoutClosed.into(),
        _ => anyhow!("cannot write to stdout: {error}"),
    })
}

/// Writes a line to stderr, ignoring write errors.
pub fn log(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prevents terminal escape injection by text from other machines.
pub fn sanitize(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "\u{fffd}")
}

/// Formats a count, as in "1 round" and "2 rounds".
pub fn pluralize<N: Display>(count: N, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}

/// The bar is cleared when dropped, and hidden unless stderr is a terminal.
pub fn new_progress_bar(label: String, counter: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {counter}"));
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    ProgressBar::no_length().with_style(style).with_message(label).with_finish(ProgressFinish::AndClear)
}
