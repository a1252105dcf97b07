//! Waits until a server is ready, with a stall timeout.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread::sleep;
use std::time::{Duration, Instant};

use metainfer_server::ApiKey;
use metainfer_server::paths::{CURRENT, HEALTH};
use metainfer_util::http::create_config_builder;
use serde_json::Value;

use super::machine::Machine;
use super::process::{POLL_INTERVAL, ResourceUsage, Server};
use super::{ErrorKind, Progress, Step, UpError, UpRun};

/// Smaller changes also occur in an idle process.
const SIGNIFICANT_BYTES: u64 = 4 << 20;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// One failed probe is not an outage.
const MAX_PROBE_ATTEMPTS: usize = 3;
/// The prefix of the engine's CPU fallback warning.
const CPU_FALLBACK_PREFIX: &str = "WARN using the CPU: ";

pub(super) struct ReadyServer {
    /// The bound address.
    pub address: SocketAddr,
    pub pid: u32,
    pub health: Value,
    pub backend: String,
}

pub(super) fn format_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("http://{address}")
}

/// Distinguishes an advancing load from a hung one. CPU time does not count, since a hang may spin.
#[derive(Default)]
struct ProgressDetector {
    peak: ResourceUsage,
    seen_lines: HashSet<String>,
}

impl ProgressDetector {
    fn has_advanced(&mut self, lines: &[String], usage: ResourceUsage) -> bool {
        let mut has_advanced = false;
        for (current, peak) in [(usage.memory, &mut self.peak.memory), (usage.disk, &mut self.peak.disk)] {
            if current >= *peak + SIGNIFICANT_BYTES {
                (*peak, has_advanced) = (current, true);
            }
        }
        for line in lines {
            let without_time = line.split_once(" child: ").map_or(line.as_str(), |(_, message)| message);
            has_advanced |= self.seen_lines.insert(without_time.to_owned());
        }
        has_advanced
    }
}

impl UpRun<'_> {
    /// Whether the server has finished its first load, but is now neither ready nor loading.
    pub(super) fn is_unhealthy(&self, key: &ApiKey) -> bool {
        let Some(address) = self.directory.read_address() else { return false };
        let is_healthy = |attempt| {
            sleep(PROBE_INTERVAL * attempt as u32);
            let health = self.get_json(address, HEALTH, key).unwrap_or_default();
            health["ready"] == true || health["status"] == "loading"
        };
        !(0..MAX_PROBE_ATTEMPTS).any(|attempt| self.stop.is_stopped() || is_healthy(attempt))
    }

    /// With `machine`, fails as soon as the log reports a CPU fallback, without waiting for the load.
    pub(super) fn wait_until_ready(
        &mut self,
        key: &ApiKey,
        server: &mut Server,
        machine: Option<&Machine>,
    ) -> Result<ReadyServer, UpError> {
        let (mut detector, mut last_progress_at) = (ProgressDetector::default(), Instant::now());
        // An accepted server's log may be long, and its old lines are irrelevant.
        let mut offset = if self.directory.read_address().is_some() { self.directory.get_log_length() } else { 0 };
        loop {
            let usage = server.measure_usage().map_err(|exit_description| {
                let default_reason = format!("the server {exit_description} before it was ready");
                let reason = self.directory.read_last_error().unwrap_or(default_reason);
                Step::Wait.create_failure(key.hidden_in(&reason))
            })?;
            let lines = self.directory.read_log_lines(&mut offset, key);
            for line in &lines {
                (self.progress)(Progress::Log { line: line.clone() });
                if let (Some(machine), Some((_, reason))) = (machine, line.split_once(CPU_FALLBACK_PREFIX)) {
                    return Err(machine.create_unused_gpu_error(reason));
                }
            }
            // Only the address that the server reported is probed, so another process on the port never gets the key.
            let address = self.directory.read_address();
            let health = address.map(|address| self.get_json(address, HEALTH, key));
            if let (Some(address), Some(Ok(health))) = (address, &health)
                && health["ready"] == true
                && let (Ok(current), Some(pid)) = (self.get_json(address, CURRENT, key), server.find_pid())
            {
                let backend = current["backend"].as_str().unwrap_or_default().to_owned();
                return Ok(ReadyServer { address, pid, health: health.clone(), backend });
            }

            // A child in a restart loop is also busy, but is not loading.
            let is_loading =
                health.as_ref().is_none_or(|result| result.as_ref().is_ok_and(|health| health["status"] == "loading"));
            if detector.has_advanced(&lines, usage) && is_loading {
                last_progress_at = Instant::now();
            }
            if last_progress_at.elapsed() > self.options.patience {
                let problem = health
                    .and_then(|result| result.map_or_else(Some, |health| health["problem"].as_str().map(Into::into)));
                let problem = problem.map(|problem| format!(": {problem}")).unwrap_or_default();
                let timeout = self.options.patience;
                let reason = format!("the server is not ready, and made no progress for {timeout:?} (--stall-timeout)");
                return Err(Step::Wait.create_error(ErrorKind::Stalled, key.hidden_in(&(reason + &problem))));
            }
            let sleep_start = Instant::now();
            while sleep_start.elapsed() < PROBE_INTERVAL && self.directory.read_address() == address {
                if self.stop.is_stopped() {
                    return Err(Step::Wait.create_stopped_error());
                }
                sleep(POLL_INTERVAL);
            }
        }
    }

    fn get_json(&self, address: SocketAddr, route: &str, key: &ApiKey) -> Result<Value, String> {
        let timeout = Some(PROBE_TIMEOUT.min(self.options.patience));
        // No proxy is used: rented machines often set one for downloads, which cannot reach local ports.
        let agent = create_config_builder().http_status_as_error(true).timeout_global(timeout).build().new_agent();
        let request =
            agent.get(format_url(address) + route).header("authorization", format!("Bearer {}", key.secret()));
        let text = request.call().and_then(|mut response| response.body_mut().read_to_string());
        serde_json::from_str(&text.map_err(|error| format!("{route}: {error}"))?).map_err(|error| error.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_new_log_lines_memory_growth_and_disk_io_count_as_progress() {
        let mut detector = ProgressDetector::default();
        let mut observe = |line: &str, memory_mib: u64, disk_mib: u64| {
            let lines: Vec<_> = line.lines().map(str::to_owned).collect();
            detector.has_advanced(&lines, ResourceUsage { memory: memory_mib << 20, disk: disk_mib << 20 })
        };
        assert!(observe("", 100, 0) && !observe("", 101, 1) && !observe("", 50, 1) && !observe("", 100, 1));
        assert!(observe("", 104, 1) && observe("", 104, 5));
        assert!(observe("01:00 INFO child: shard 1", 0, 0) && observe("01:01 INFO child: shard 2", 0, 0));
        assert!(!observe("01:02 INFO child: shard 2", 0, 0));
    }
}
