//! A supervised SSH port forward, which stays open for as long as the caller holds its handle.

use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use metainfer_cli::options::TunnelOverrides;
use metainfer_cloud::Password;
use metainfer_cloud::ssh::{Ssh, SshTarget, Tunnel};
use metainfer_util::sync::lock_ignoring_poison;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::runtime::handle::Resource;
use super::runtime::operation::{Created, operations};
use super::server::Address;
use super::values::{PositiveSeconds, Secret, set_field};
use super::{Error, Job, Result, error};

operations! {
    "tunnel.open": Graceful => open_tunnel,
    "tunnel.state"(): NonBlocking => get_state,
}

const DEFAULT_LOGIN_TIMEOUT: Duration = Duration::from_secs(60);

struct OpenTunnel(Mutex<Option<Tunnel>>);

impl Resource for OpenTunnel {
    fn name() -> &'static str {
        "tunnel"
    }

    fn close(&self) {
        // Dropped outside the lock, since dropping waits for its `ssh` process.
        let tunnel = self.lock().take();
        drop(tunnel);
    }
}

impl OpenTunnel {
    fn lock(&self) -> MutexGuard<'_, Option<Tunnel>> {
        lock_ignoring_poison(&self.0)
    }
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct TunnelOptions {
    #[serde(rename = "line")]
    #[schemars(skip)]
    ssh_command: String,
    /// The local address to listen on.
    host: Option<IpAddr>,
    /// The local port to listen on.
    port: Option<u16>,
    #[serde(rename = "...overrides")]
    overrides: TunnelOverrides,
    password: Option<Secret>,
    /// The timeout of the first login.
    timeout_seconds: Option<PositiveSeconds>,
}

fn open_tunnel(job: &Job, options: TunnelOptions) -> Result<Created<Address, OpenTunnel>> {
    let target: SshTarget = options.ssh_command.parse()?;
    let (mut forward, mut login) = options.overrides.resolve(&target);
    forward.listen.set_ip(options.host.unwrap_or(forward.listen.ip()));
    forward.listen.set_port(options.port.unwrap_or(forward.listen.port()));
    set_field(&mut login.password, options.password.map(|password| Password::new(password.0)));
    let tunnel = Ssh::new(target, login)?.tunnel(&forward, |_| {})?;
    tunnel.wait_until_up(options.timeout_seconds.map_or(DEFAULT_LOGIN_TIMEOUT, Into::into), job.stop_flag())?;
    Ok(Created(tunnel.local_addr().into(), OpenTunnel(Mutex::new(Some(tunnel)))))
}

/// Unlike the library's enum, this has `reason` in every state.
#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(description = "The state of an SSH tunnel.")]
pub(super) struct TunnelState {
    /// A tunnel that is `down` keeps reconnecting, and one that has `failed` does not.
    #[schemars(extend("enum" = ["connecting", "up", "down", "failed"]))]
    state: String,
    reason: Option<String>,
}

fn get_state(job: &Job) -> Result<TunnelState> {
    let state = job.get_resource::<OpenTunnel>()?.lock().as_ref().map(Tunnel::state);
    let state = state.ok_or_else(|| Error::new(error::CLOSED, "the tunnel has been closed"))?;
    serde_json::from_value(json!(state)).map_err(|cause| Error::new(error::IO, cause))
}
