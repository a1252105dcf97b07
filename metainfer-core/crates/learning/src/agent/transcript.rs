//! Writes an agent's output to the transcript file, with secrets redacted and size limits enforced.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::time::Instant;

use super::output_parser::OutputParser;
use super::secrets::Secrets;
use super::{AgentOptions, Call};

const MAX_LINE_BYTES: usize = 4 << 20;
/// Each line is scanned for secrets, so short lines would take minutes to reach the byte limit.
const MAX_LINES: u64 = 500_000;

pub(super) struct Transcript {
    transcript: BufWriter<File>,
    pub write_error: Option<io::Error>,
    pub secrets: Secrets,
    pub parser: OutputParser,
    /// Incomplete last line. Only whole lines are redacted, since a secret may span two reads.
    partial_line: Vec<u8>,
    byte_count: u64,
    line_count: u64,
    max_bytes: u64,
    pub last_output_time: Instant,
}

impl Transcript {
    pub(super) fn open(options: &AgentOptions, call: &Call<'_>, prompt: &str) -> io::Result<Self> {
        call.transcript.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut transcript = Self {
            transcript: BufWriter::new(File::options().create(true).append(true).open(call.transcript)?),
            write_error: None,
            secrets: Secrets::collect(options),
            parser: OutputParser::default(),
            partial_line: Vec::new(),
            byte_count: 0,
            line_count: 0,
            max_bytes: options.output_limit,
            last_output_time: Instant::now(),
        };
        let header = format!("--- prompt ---\n{prompt}\n--- output of {} ---\n", options.agent);
        transcript.write(&transcript.secrets.redact(&header));
        transcript.flush();
        Ok(transcript)
    }

    pub(super) fn append_output(&mut self, output: &[u8]) {
        self.last_output_time = Instant::now();
        for chunk in output.split_inclusive(|byte| *byte == b'\n') {
            self.partial_line.extend(chunk);
            if chunk.ends_with(b"\n") || self.partial_line.len() > MAX_LINE_BYTES {
                self.process_line();
            }
        }
        self.flush();
    }

    pub(super) fn process_line(&mut self) {
        let bytes = std::mem::take(&mut self.partial_line);
        if self.find_exceeded_limit().is_some() {
            return;
        }
        let line = self.secrets.redact(&String::from_utf8_lossy(&bytes));
        if self.parser.parse_line(&line) {
            self.byte_count += bytes.len() as u64;
            self.line_count += 1;
            if self.find_exceeded_limit().is_none() {
                self.write(&line);
            }
        }
    }

    pub(super) fn find_exceeded_limit(&self) -> Option<String> {
        let byte_limit = (self.byte_count > self.max_bytes).then(|| format!("{} bytes", self.max_bytes));
        byte_limit.or_else(|| (self.line_count > MAX_LINES).then(|| format!("{MAX_LINES} lines")))
    }

    /// Flushed after each read, since users follow the transcript while the agent runs.
    pub(super) fn flush(&mut self) {
        self.write_error = self.write_error.take().or(self.transcript.flush().err());
    }

    pub(super) fn write(&mut self, text: &str) {
        if let Err(error) = self.transcript.write_all(text.as_bytes()) {
            self.write_error = Some(error);
        }
    }
}
