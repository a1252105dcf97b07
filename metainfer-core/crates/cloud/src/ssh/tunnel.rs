//! Supervised port forwarding: a thread restarts `ssh -N -L` whenever it exits.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use metainfer_util::StopFlag;
use metainfer_util::sync::lock_ignoring_poison;
use serde::Serialize;

use super::client::poll_until;
use super::{Ssh, SshError, SshTarget};

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(250);
/// Including the login, a tunnel reconnects within 10 s of its server's recovery.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(3);
/// Hosts ban an address whose logins fail often.
const MAX_LOGIN_REFUSED_DELAY: Duration = Duration::from_secs(120);
/// A connection that lasted this long resets the backoff.
const STABLE_CONNECTION_DURATION: Duration = Duration::from_secs(5);
/// Rate limit of the warning about refused connections, which ssh reports once per connection.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The endpoints of a tunnel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TunnelOptions {
    /// The local address, by default 127.0.0.1:6006. Port 0 selects a free port, which the tunnel then keeps.
    pub listen: SocketAddr,
    /// The port on the remote loopback interface, by default 6006.
    pub remote_port: u16,
}

impl Default for TunnelOptions {
    fn default() -> Self {
        Self::from_ports(6006, 6006)
    }
}

impl TunnelOptions {
    /// The ports of the target's `-L`, or the defaults. The local address is always loopback.
    pub fn for_target(target: &SshTarget) -> Self {
        target.forward.map_or_else(Self::default, |(local, remote)| Self::from_ports(local, remote))
    }

    fn from_ports(local_port: u16, remote_port: u16) -> Self {
        Self { listen: (Ipv4Addr::LOCALHOST, local_port).into(), remote_port }
    }
}

/// The state of a tunnel.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
#[non_exhaustive]
pub enum TunnelState {
    /// The first login is in progress.
    Connecting,
    /// Logged in and listening. The remote server may still be down.
    Up,
    /// Disconnected, and reconnecting.
    #[non_exhaustive]
    Down {
        /// The last attempt's error.
        reason: String,
    },
    /// Failed permanently: the host key changed, or the first login was refused.
    #[non_exhaustive]
    Failed {
        /// The error message.
        reason: String,
    },
}

/// The state, and the error that caused it.
type SharedState = Arc<Mutex<(TunnelState, Option<SshError>)>>;

/// A running tunnel. Dropping it kills its `ssh` and frees the port, after any call of `on_state` has returned.
#[derive(Debug)]
pub struct Tunnel {
    address: SocketAddr,
    shared: SharedState,
    closing: StopFlag,
    thread: Option<JoinHandle<()>>,
}

impl Ssh {
    /// Starts a supervised tunnel without blocking. `on_state` is called for each change, on the tunnel's thread.
    pub fn tunnel(
        &self,
        options: &TunnelOptions,
        on_state: impl FnMut(&TunnelState) + Send + 'static,
    ) -> Result<Tunnel, SshError> {
        let TunnelOptions { listen, remote_port } = *options;
        if remote_port == 0 {
            return Err(SshError::Invalid("the remote port cannot be 0".into()));
        }
        let address = TcpListener::bind(listen).and_then(|listener| listener.local_addr());
        let address = address.map_err(SshError::wrap_io_error(format!("listen on {listen}")))?;
        let (shared, closing) = (Arc::new(Mutex::new((TunnelState::Connecting, None))), StopFlag::default());
        let (ssh, on_state) = (self.clone(), Box::new(on_state));
        let supervisor =
            Supervisor { ssh, address, remote_port, shared: shared.clone(), closing: closing.clone(), on_state };
        let thread = std::thread::Builder::new().name("metainfer-tunnel".into()).spawn(|| supervisor.run());
        let thread = Some(thread.map_err(SshError::wrap_io_error("start a thread"))?);
        Ok(Tunnel { address, shared, closing, thread })
    }
}

impl Tunnel {
    /// The local listening address.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// The current state.
    pub fn state(&self) -> TunnelState {
        lock_ignoring_poison(&self.shared).0.clone()
    }

    /// Waits until the tunnel is up. On timeout, returns the last attempt's error.
    pub fn wait_until_up(&self, timeout: Duration, stop: &StopFlag) -> Result<(), SshError> {
        let check =
            || self.get_permanent_error().map(Err).or_else(|| (self.state() == TunnelState::Up).then_some(Ok(())));
        poll_until(timeout, stop, check).map_err(|error| match error {
            SshError::TimedOut(_) => lock_ignoring_poison(&self.shared).1.clone().unwrap_or(error),
            other => other,
        })?
    }

    /// Waits until `stop` is set or the tunnel fails permanently, and closes it.
    pub fn wait(self, stop: &StopFlag) -> Result<(), SshError> {
        poll_until(Duration::MAX, stop, || self.get_permanent_error()).map_or(Ok(()), Err)
    }

    fn get_permanent_error(&self) -> Option<SshError> {
        match &*lock_ignoring_poison(&self.shared) {
            (TunnelState::Failed { .. }, error) => error.clone(),
            _ => None,
        }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.closing.stop();
        // The caller may be `on_state`, on the tunnel's own thread.
        if let Some(thread) = self.thread.take().filter(|handle| handle.thread().id() != std::thread::current().id()) {
            let _ = thread.join();
        }
    }
}

struct Supervisor {
    ssh: Ssh,
    address: SocketAddr,
    remote_port: u16,
    shared: SharedState,
    closing: StopFlag,
    on_state: Box<dyn FnMut(&TunnelState) + Send>,
}

impl Supervisor {
    fn run(mut self) {
        let (mut delay, mut was_up) = (Duration::ZERO, false);
        while !self.closing.is_stopped() {
            let mut up_since = None;
            let error = self.run_attempt(&mut up_since).unwrap_or_else(|error| error);
            if self.closing.is_stopped() {
                return;
            }
            was_up |= up_since.is_some();
            // A booting machine may temporarily refuse credentials that it accepted before.
            let is_permanent = matches!(error, SshError::HostKeyChanged { .. }) || !(was_up || error.is_transient());
            let reason = error.to_string();
            if is_permanent {
                return self.set_state(TunnelState::Failed { reason }, Some(error));
            }
            let is_refused = matches!(error, SshError::LoginRefused { .. });
            delay = compute_next_delay(delay, up_since.map(|since| since.elapsed()), is_refused);
            self.set_state(TunnelState::Down { reason }, Some(error));
            self.closing.sleep(delay);
        }
    }

    /// Runs one `ssh` until it exits, and returns the cause.
    fn run_attempt(&mut self, up_since: &mut Option<Instant>) -> Result<SshError, SshError> {
        let forward = format!("{}:127.0.0.1:{}", self.address, self.remote_port);
        let mut process = self.ssh.spawn(&["-N", "-L", &forward], None, self.create_rejection_logger())?;
        poll_until(Duration::MAX, &self.closing.clone(), || {
            let status = process.poll_exit_status();
            if status.is_none() && up_since.is_none() && process.has_logged_in() {
                *up_since = Some(Instant::now());
                self.set_state(TunnelState::Up, None);
            }
            status
        })?;
        Ok(self.ssh.classify_failure(&process))
    }

    /// Returns a stderr callback that warns when the remote port refuses connections, which is not a tunnel failure.
    fn create_rejection_logger(&self) -> impl FnMut(&str) + Send + use<> {
        let (ssh, port, mut last) = (self.ssh.clone(), self.remote_port, None::<Instant>);
        move |line| {
            let Some((_, reason)) = line.split_once("open failed: ") else { return };
            if last.is_none_or(|last| last.elapsed() > WARNING_INTERVAL) {
                last = Some(Instant::now());
                let reason = ssh.format_excerpt(reason);
                tracing::warn!("the tunnel is up, but port {port} of the remote cannot be reached: {reason}");
            }
        }
    }

    fn set_state(&mut self, state: TunnelState, error: Option<SshError>) {
        let (old, _) = std::mem::replace(&mut *lock_ignoring_poison(&self.shared), (state.clone(), error));
        if old != state {
            // A panic in the callback must not close the tunnel.
            let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| (self.on_state)(&state)));
        }
    }
}

fn compute_next_delay(last: Duration, was_up_for: Option<Duration>, is_refused: bool) -> Duration {
    if was_up_for.is_some_and(|time| time >= STABLE_CONNECTION_DURATION) {
        return INITIAL_RETRY_DELAY;
    }
    (last * 2).clamp(INITIAL_RETRY_DELAY, if is_refused { MAX_LOGIN_REFUSED_DELAY } else { MAX_RETRY_DELAY })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_delay_doubles_with_a_higher_maximum_for_refused_logins() {
        let compute_delays = |is_refused| {
            let all =
                std::iter::successors(Some(Duration::ZERO), |&last| Some(compute_next_delay(last, None, is_refused)));
            all.skip(1).take(11).map(|delay| delay.as_secs_f64()).collect::<Vec<_>>()
        };
        assert_eq!(compute_delays(false), [0.25, 0.5, 1., 2., 3., 3., 3., 3., 3., 3., 3.]);
        assert_eq!(compute_delays(true), [0.25, 0.5, 1., 2., 4., 8., 16., 32., 64., 120., 120.]);
        assert_eq!(compute_next_delay(MAX_LOGIN_REFUSED_DELAY, None, false), MAX_RETRY_DELAY);
        assert_eq!(compute_next_delay(MAX_RETRY_DELAY, Some(STABLE_CONNECTION_DURATION), false), INITIAL_RETRY_DELAY);
        assert_eq!(compute_next_delay(MAX_RETRY_DELAY, Some(INITIAL_RETRY_DELAY), false), MAX_RETRY_DELAY);
    }
}
