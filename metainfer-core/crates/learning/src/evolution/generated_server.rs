//! Runs an agent-generated server for serving, outside the gates.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;

use metainfer_knowledge::Source;
use metainfer_util::StopFlag;

use super::LearnError;
use crate::gates::{Candidate, GateOptions, RunningCandidate};
use crate::loops::files;

/// A [`Source`] running on loopback, in the same sandbox as under the gates. Dropping it kills all its processes.
pub struct WrittenServer {
    address: SocketAddr,
    _running: RunningCandidate,
}

impl WrittenServer {
    /// Starts `source` on the model directory `model`, and blocks until it responds.
    ///
    /// `approved` is the [digest](Source::digest) of the source that the machine's owner reviewed. If it differs,
    /// nothing runs.
    pub fn start(
        source: &Source,
        approved: &str,
        model: impl AsRef<Path>,
        options: &GateOptions,
        stop: &StopFlag,
    ) -> Result<Self, LearnError> {
        let digest = source.digest();
        if !approved.trim().eq_ignore_ascii_case(&digest) {
            return Err(LearnError::NotApproved { digest });
        }
        let directory = files::create_temporary_directory()?;
        source.write(directory.path())?;
        let running =
            RunningCandidate::start(model.as_ref(), &Candidate::Folder(directory.path().into()), options, stop);
        let running = running.map_err(|failure| LearnError::Invalid(failure.to_string()))?;
        let url = running.client.to_string();
        let address = url.split('/').nth(2).and_then(|address| address.parse().ok());
        let address =
            address.ok_or_else(|| LearnError::Invalid(format!("server URL {url} contains no socket address")))?;
        Ok(Self { address, _running: running })
    }

    /// The listening address. The server requires no API key.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// False once connections to the address are refused.
    pub fn is_listening(&self) -> bool {
        let connected = TcpStream::connect_timeout(&self.address, std::time::Duration::from_secs(1));
        !connected.is_err_and(|error| error.kind() == std::io::ErrorKind::ConnectionRefused)
    }
}
