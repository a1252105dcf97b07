//! Atomic replacement of a remote file in one login. The remote host needs only `sh` and coreutils.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;
use std::time::Duration;

use metainfer_util::StopFlag;
use sha2::{Digest, Sha256};

use super::{Ssh, SshError};

/// Arguments: the path and the mode. Stdin: a line with the SHA-256, then the content; on a command line, the hash of a
/// short secret could be brute-forced. A dropped connection looks like EOF, hence the second check.
const UPLOAD_SCRIPT: &str = r#"set -eu
read -r expected
has() { sum=$(sha256sum <"$1") && [ "${sum%% *}" = "$expected" ]; }
if [ -d "$1" ]; then echo "it is a directory" >&2; exit 1; fi
if [ -f "$1" ] && has "$1"; then chmod "$2" "$1"; echo unchanged; exit; fi
mkdir -p "${1%/*}/"
part=$(mktemp "${1%/*}/.metainfer-upload.XXXXXX")
trap 'rm -f "$part"' EXIT
trap 'exit 1' HUP PIPE TERM
cat >"$part"
has "$part" || { echo "checksum mismatch between the received data and the source" >&2; exit 1; }
chmod "$2" "$part"
mv -f "$part" "$1"
echo sent"#;

/// The result of an upload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Uploaded {
    /// The file was written.
    Sent,
    /// The remote file already had this content, so only its mode was set.
    Unchanged,
}

impl Ssh {
    /// Atomically replaces `remote` (absolute, or relative to the home directory) if it differs, creating its parents.
    /// Only its owner can read it until it has `mode`, such as `0o600`.
    pub fn upload(
        &self,
        bytes: &[u8],
        remote: &str,
        mode: u32,
        timeout: Duration,
        stop: &StopFlag,
    ) -> Result<Uploaded, SshError> {
        self.send_content(&format!("{:x}", Sha256::digest(bytes)), bytes, remote, mode, timeout, stop)
    }

    /// As [`upload`](Self::upload), from a file, in constant memory.
    pub fn upload_file(
        &self,
        file: &Path,
        remote: &str,
        mode: u32,
        timeout: Duration,
        stop: &StopFlag,
    ) -> Result<Uploaded, SshError> {
        let read = || -> io::Result<_> {
            let (mut reader, mut hash) = (BufReader::with_capacity(1 << 18, File::open(file)?), Sha256::new());
            while !stop.is_stopped() && !reader.fill_buf()?.is_empty() {
                hash.update(reader.buffer());
                reader.consume(reader.buffer().len());
            }
            reader.rewind()?;
            Ok((reader, hash.finalize()))
        };
        // After a stop the hash is partial, and `send_content` returns before connecting.
        let (reader, hash) = read().map_err(SshError::wrap_io_error(format!("read {}", file.display())))?;
        self.send_content(&format!("{hash:x}"), reader, remote, mode, timeout, stop)
    }

    fn send_content(
        &self,
        hash: &str,
        content: impl Read + Send,
        remote: &str,
        mode: u32,
        timeout: Duration,
        stop: &StopFlag,
    ) -> Result<Uploaded, SshError> {
        if mode > 0o777 {
            return Err(SshError::Invalid(format!("{mode:#o} is not a mode from 0 to 0o777")));
        }
        if matches!(remote, "" | "~") || remote.ends_with('/') {
            return Err(SshError::Invalid(format!("the remote path {remote:?} names no file")));
        }
        // The `./` prefix prevents a name from being parsed as an option.
        let from_home = || format!("./{}", remote.strip_prefix("~/").unwrap_or(remote));
        let path = if remote.starts_with('/') { remote.to_owned() } else { from_home() };
        let input = Cursor::new(format!("{hash}\n")).chain(content);
        let output =
            self.run_with_input(&["sh", "-c", UPLOAD_SCRIPT, "sh", &path, &format!("{mode:o}")], input, timeout, stop)?;
        match (output.status, output.stdout.trim()) {
            (0, "sent") => Ok(Uploaded::Sent),
            (0, "unchanged") => Ok(Uploaded::Unchanged),
            (_, stdout) => {
                let excerpt = self.format_excerpt(&format!("{stdout}\n{}", output.stderr));
                Err(SshError::Upload { path: remote.to_owned(), said: excerpt })
            }
        }
    }
}
