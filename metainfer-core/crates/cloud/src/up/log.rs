//! Reads the server's log as complete lines, with the key redacted.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};

use metainfer_server::ApiKey;
use metainfer_server::receipt::one_line;

use super::directory::{LOG_FILE, ServerDirectory};

const TAIL_BYTES: u64 = 256 << 10;
const TAIL_LINES: usize = 30;

impl ServerDirectory {
    /// Returns the complete lines from `offset`, and advances it past them.
    pub fn read_log_lines(&self, offset: &mut u64, key: &ApiKey) -> Vec<String> {
        let mut bytes = self.read_log_from(*offset);
        bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1));
        *offset += bytes.len() as u64;
        sanitize_log(&bytes, key)
    }

    pub fn get_log_length(&self) -> u64 {
        fs::metadata(self.path.join(LOG_FILE)).map_or(0, |log| log.len())
    }

    pub fn read_log_tail(&self, key: &ApiKey) -> String {
        let start = self.get_log_length().saturating_sub(TAIL_BYTES);
        let lines = sanitize_log(&self.read_log_from(start), key);
        // A truncated first line may begin in the middle of a key.
        let first = lines.len().saturating_sub(TAIL_LINES).max(usize::from(start > 0));
        lines.get(first..).unwrap_or_default().join("\n")
    }

    fn read_log_from(&self, offset: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        let _ = File::open(self.path.join(LOG_FILE))
            .and_then(|mut log| log.seek(SeekFrom::Start(offset)).and_then(|_| log.read_to_end(&mut bytes)));
        bytes
    }
}

/// Drops the child's log lines for readiness probes, which are not progress and would drown out the rest.
fn sanitize_log(log: &[u8], key: &ApiKey) -> Vec<String> {
    let text = key.hidden_in(&String::from_utf8_lossy(log));
    let is_probe = |line: &str| line.contains("GET /v1/health") || line.contains("GET /v1/models");
    text.lines().filter(|line| !line.trim().is_empty() && !is_probe(line)).map(one_line).collect()
}
