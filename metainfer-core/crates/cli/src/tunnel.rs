//! `metainfer tunnel`: forwards a local port to a rented machine until stopped.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use metainfer_cloud::Password;
use metainfer_cloud::ssh::{Ssh, SshError, SshTarget, TunnelState};
use serde_json::json;

use crate::options::TunnelOverrides;
use crate::output::{Exit, Output, log};
use crate::signals::stop_on_signal;

#[derive(Args)]
pub struct Tunnel {
    /// The provider's SSH command, such as "ssh -p 23456 root@gpu.example.com"
    #[arg(value_name = "LINE", required = true)]
    ssh_command: Vec<String>,
    /// Allows an unquoted SSH command.
    #[arg(short = 'p', hide = true)]
    ssh_port: Option<String>,
    /// The local port, or address and port. Port 0 selects a free port [default: LINE's -L, or 127.0.0.1:6006]
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = parse_address)]
    listen: Option<SocketAddr>,
    #[command(flatten)]
    overrides: TunnelOverrides,
    /// The environment variable that contains the password [default: METAINFER_SSH_PASSWORD, if set]
    #[arg(long, value_name = "NAME")]
    password_env: Option<String>,
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let port = text.strip_prefix("localhost:").unwrap_or(text).parse::<u16>();
    let address = port.map(|port| (Ipv4Addr::LOCALHOST, port).into()).or_else(|_| text.parse());
    address.map_err(|_| "expected a port such as 6006, or an IP address and port such as 127.0.0.1:6006".to_owned())
}

impl Tunnel {
    pub fn run(self, output: Output) -> Result<Exit> {
        let port = self.ssh_port.as_ref().map(|port| format!(" -p {port}")).unwrap_or_default();
        let target: SshTarget = (self.ssh_command.join(" ") + &port).parse()?;
        let (mut forward, mut options) = self.overrides.resolve(&target);
        forward.listen = self.listen.unwrap_or(forward.listen);
        if let Some(name) = self.password_env {
            // The error omits the argument, which may be the password itself.
            let text = std::env::var(name).map_err(|_| anyhow!("the variable named by --password-env is not set"))?;
            options.password = Some(Password::new(text));
        }
        let has_password = options.password.is_some();
        let ssh = Ssh::new(target.clone(), options)?;

        let stop = stop_on_signal()?;
        log(format_args!("Connecting with {target}"));
        let tunnel = ssh.tunnel(&forward, |state| match state {
            TunnelState::Up => log("The tunnel is up"),
            TunnelState::Down { reason, .. } => log(format_args!("The tunnel is down, and keeps trying: {reason}")),
            _ => {}
        })?;
        match tunnel.wait_until_up(Duration::MAX, &stop) {
            Ok(()) => {}
            Err(SshError::Stopped) => {
                output.emit(&json!({"state": "stopped"}), "Stopped before the tunnel was up")?;
                return Ok(Exit::Success);
            }
            Err(error @ SshError::LoginRefused { .. }) if !has_password => {
                return Err(anyhow!("{error}\nTo log in with a password, set METAINFER_SSH_PASSWORD"));
            }
            Err(error) => return Err(error.into()),
        }

        let (listen, port, host) = (tunnel.local_addr(), forward.remote_port, target.host());
        let url = format!("http://{listen}");
        let document =
            json!({"state": "up", "url": url, "listen": listen, "remote_port": port, "ssh": target.to_string()});
        output.emit_startup(&document, format_args!("Forwarding {url} to port {port} of {host}"));
        // `--json` allows only one document on stdout, and it has been written.
        Ok(tunnel
            .wait(&stop)
            .map_or_else(|error| Output { json: false }.report_error(&error.into()), |()| Exit::Success))
    }
}
