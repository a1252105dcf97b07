//! Performs actions on a rented machine: uploading files, running `up`, and opening the tunnel to its server.

use std::collections::BTreeSet;
use std::net::{Ipv4Addr, TcpListener};
use std::time::Duration;

use metainfer_server::endpoint::{Address, Endpoint, EndpointError, RefreshOptions};
use metainfer_server::paths::METRICS;
use metainfer_server::remote::Remote;
use metainfer_server::{ApiKey, endpoint};
use metainfer_util::StopFlag;
use metainfer_util::secrets::Redactor;
use serde_json::Value;
use tokio::runtime::Runtime;

use super::commands::Nomad;
use super::{Fault, Place};
use crate::Password;
use crate::ssh::{CommandOutput, PASSWORD_VARIABLE, Ssh, SshError, SshOptions, SshTarget, Tunnel, TunnelOptions};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(3600);
/// `up` has its own stall timeout, so this only bounds a very slow download.
const UP_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_MESSAGE_CHARS: usize = 1500;

/// A tunnel, and the API key of the remote server.
pub(super) struct ServerConnection {
    tunnel: Tunnel,
    key: ApiKey,
}

pub(super) struct ActionExecutor<'a> {
    nomad: &'a Nomad,
    runtime: Runtime,
    /// Every key and password seen so far, for redacting remote output.
    secrets: BTreeSet<String>,
}

impl From<SshError> for Fault {
    fn from(error: SshError) -> Self {
        match error {
            SshError::Upload { .. } => Self::Broken(error.to_string()),
            SshError::Invalid(_) | SshError::NotInstalled | SshError::Local { .. } | SshError::Stopped => {
                Self::Elsewhere(error.to_string())
            }
            _ => Self::Unreachable(error.to_string()),
        }
    }
}

impl<'a> ActionExecutor<'a> {
    pub fn new(nomad: &'a Nomad) -> std::io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let published_key = Endpoint::read(&nomad.config.endpoint_file).ok().and_then(|endpoint| endpoint.key);
        let secrets = nomad.variables.values().map(|value| value.expose().trim().to_owned());
        Ok(Self { nomad, runtime, secrets: secrets.chain(published_key.map(|key| key.secret().to_owned())).collect() })
    }

    /// Redacts `text` and joins its lines. Long text loses its middle, since the end of a log is the most informative.
    pub fn sanitize_message(&self, text: &str) -> String {
        let text = Redactor::new(self.secrets.iter().filter(|secret| secret.len() >= 4), "[hidden]").redact(text);
        let mut characters: Vec<_> = text.trim().replace('\n', " | ").replace(char::is_control, " ").chars().collect();
        if characters.len() > MAX_MESSAGE_CHARS {
            characters.splice(MAX_MESSAGE_CHARS / 2..characters.len() - MAX_MESSAGE_CHARS / 2, " ... ".chars());
        }
        characters.into_iter().collect()
    }

    fn create_ssh_client(&mut self, target: &Place) -> Result<Ssh, Fault> {
        let config = &self.nomad.config;
        let mut options = SshOptions::new(config.state_dir.join("ssh"));
        options.key.clone_from(&config.ssh_key);
        let (ssh_command, password) = match target {
            Place::Line(ssh_command) => (ssh_command.clone(), None),
            Place::Instance(id) => {
                let provider = self.nomad.get_provider().map_err(|error| Fault::Elsewhere(error.message))?;
                let access = provider.access(id).map_err(|error| match error.is_account_wide() {
                    true => Fault::Elsewhere(error.message),
                    false => Fault::Unreachable(error.message),
                })?;
                options.instance = Some(id.clone());
                (access.line, access.password)
            }
        };
        options.password = password.map_or_else(|| self.read_configured_password(), |password| Ok(Some(password)))?;
        self.secrets.extend(options.password.as_ref().map(|password| password.expose().to_owned()));
        Ok(Ssh::new(ssh_command.parse::<SshTarget>()?, options)?)
    }

    /// The file is read at each login, so that a running nomad can adopt a machine with another password.
    fn read_configured_password(&self) -> Result<Option<Password>, Fault> {
        let Some(file) = &self.nomad.config.password_file else {
            let password = self.nomad.variables.get(PASSWORD_VARIABLE);
            return Ok(password.filter(|password| !password.expose().is_empty()).cloned());
        };
        let text = metainfer_util::text::read(file)
            .map_err(|error| Fault::Elsewhere(format!("cannot read `password_file`: {error}")))?;
        Ok(text.lines().next().filter(|line| !line.is_empty()).map(Password::new))
    }

    fn get_upload_path(&self, name: &str) -> String {
        format!("{}/sent/{name}", self.nomad.config.remote_dir)
    }

    pub fn set_up(&mut self, target: &Place, stop: &StopFlag) -> Result<(), Fault> {
        let config = &self.nomad.config;
        let (text, _) = self.nomad.read_server_config().map_err(|error| Fault::Elsewhere(error.to_string()))?;
        let ssh = self.create_ssh_client(target)?;
        let (binary, server_config) = (self.get_upload_path("metainfer"), self.get_upload_path("metainfer.toml"));
        ssh.upload_file(&config.binary, &binary, 0o755, UPLOAD_TIMEOUT, stop)?;
        ssh.upload(text.as_bytes(), &server_config, 0o600, COMMAND_TIMEOUT, stop)?;

        // The variables are sent on stdin, so they appear on no command line and no disk.
        let passed = self.nomad.variables.iter().filter(|(name, _)| config.pass_env.contains(name));
        let plain = config.remote_env.iter().map(|(name, value)| (name, value.as_str()));
        let has_nul = |_| Fault::Elsewhere("a variable or an element of `up_args` contains a NUL character".to_owned());
        let mut script = String::new();
        for (name, value) in passed.map(|(name, value)| (name, value.expose())).chain(plain) {
            script += &format!("export {name}={}\n", shlex::try_quote(value).map_err(has_nul)?);
        }
        let arguments = [&binary, "up", "--json", "--config", &server_config, "--dir", &config.remote_dir];
        let arguments = shlex::try_join(arguments.into_iter().chain(config.up_args.iter().map(String::as_str)));
        script += &format!("exec {} </dev/null\n", arguments.map_err(has_nul)?);
        let (remote_port, key_file) = parse_up_output(&ssh.run(&["sh", "-s"], script.as_bytes(), UP_TIMEOUT, stop)?)?;

        let key = ssh.run(&["cat", "--", &key_file], b"", COMMAND_TIMEOUT, stop)?;
        if key.status != 0 {
            return Err(Fault::Broken(format!("cannot read the server's key: {}", key.stderr)));
        }
        let key = ApiKey::new(&key.stdout);
        self.secrets.insert(key.secret().to_owned());

        *self.nomad.lock_connection() = None;
        let mut options = TunnelOptions { remote_port, ..TunnelOptions::default() };
        options.listen.set_port(config.local_port.or_else(|| self.find_reusable_port()).unwrap_or(0));
        let tunnel = ssh.tunnel(&options, |state| tracing::info!("the tunnel is {state:?}"))?;
        tunnel.wait_until_up(COMMAND_TIMEOUT, stop)?;
        *self.nomad.lock_connection() = Some(ServerConnection { tunnel, key });
        Ok(())
    }

    /// Reuses the published port if it is free, for a gateway that reads the endpoint file only at startup.
    fn find_reusable_port(&self) -> Option<u16> {
        let address = Endpoint::read(&self.nomad.config.endpoint_file).ok()?.address;
        let is_free = address.host() == "127.0.0.1" && TcpListener::bind((Ipv4Addr::LOCALHOST, address.port())).is_ok();
        is_free.then(|| address.port())
    }

    fn get_server_endpoint(&self) -> Result<(Address, ApiKey), String> {
        let connection = self.nomad.lock_connection();
        let ServerConnection { tunnel, key } = connection.as_ref().ok_or("there is no tunnel")?;
        Ok((Address::loopback(tunnel.local_addr().port()), key.clone()))
    }

    pub fn publish(&self) -> Result<(), Fault> {
        let (address, key) = self.get_server_endpoint().map_err(Fault::Elsewhere)?;
        let mut options = RefreshOptions::default();
        options.file = self.nomad.config.endpoint_file.clone();
        options.confirm = endpoint::PHRASE.to_owned();
        options.key = Some(key);
        self.runtime.block_on(endpoint::refresh(&address, &options)).map(drop).map_err(|error| match error {
            EndpointError::Unreachable(reason) => Fault::Unreachable(reason),
            EndpointError::NotReady(reason) | EndpointError::Key(reason) => Fault::Broken(reason),
            _ => Fault::Elsewhere(error.to_string()),
        })
    }

    /// Returns the server's total response count, if `idle_timeout` is set and no request is running or queued.
    pub fn probe(&self) -> Result<Option<u64>, String> {
        let (address, key) = self.get_server_endpoint()?;
        let server = Remote::new(address, Some(key))?;
        self.runtime.block_on(async {
            server.probe(PROBE_TIMEOUT).await.map_err(|unready| format!("{} {unready}", server.address))?;
            let count = async {
                self.nomad.config.rules.idle_timeout?;
                let response =
                    server.get(METRICS, PROBE_TIMEOUT).await.ok().filter(|response| response.status == 200)?;
                parse_idle_response_count(&String::from_utf8_lossy(&response.whole(4 << 20).await.ok()?))
            };
            Ok(count.await)
        })
    }

    pub fn dismiss(&mut self, ssh_command: &str, stop: &StopFlag) -> Result<(), Fault> {
        let (ssh, config) = (self.create_ssh_client(&Place::Line(ssh_command.to_owned()))?, &self.nomad.config);
        let check_status = |description: &str, output: CommandOutput| match output.status {
            0 => Ok(()),
            status => Err(Fault::Broken(format!("{description} exited with status {status}: {}", output.stderr))),
        };
        let binary = self.get_upload_path("metainfer");
        let down = ssh.run(&[&binary, "down", "--dir", &config.remote_dir], b"", 5 * COMMAND_TIMEOUT, stop);
        if config.off_command.is_empty() {
            return check_status("`down`", down?);
        }
        match ssh.run(&config.off_command, b"", COMMAND_TIMEOUT, stop) {
            // A machine that powers off may close the connection first.
            Err(SshError::Lost { .. }) => Ok(()),
            output => check_status("`off_command`", output?),
        }
    }
}

/// Returns the server's port and the path of its key file.
fn parse_up_output(output: &CommandOutput) -> Result<(u16, String), Fault> {
    let document: Value = serde_json::from_str(&output.stdout).unwrap_or_default();
    let text = |field: &str| document[field].as_str().unwrap_or_default();
    match (output.status, document["port"].as_u64().and_then(|port| port.try_into().ok())) {
        (0, Some(port)) => Ok((port, text("key_file").to_owned())),
        (2, _) => {
            Err(Fault::Elsewhere(format!("`up` was not understood; check `binary` and `up_args`: {}", output.stderr)))
        }
        (126, _) => Err(Fault::Elsewhere(format!("`binary` does not run there: {}", output.stderr))),
        (status, _) if text("error").is_empty() => {
            Err(Fault::Broken(format!("`up` exited with status {status} and no result: {}", output.stderr)))
        }
        _ => {
            let reason = format!("`up` failed at the step `{}`: {}\n{}", text("step"), text("error"), text("log_tail"));
            Err(if text("step") == "config" { Fault::Elsewhere(reason) } else { Fault::Broken(reason) })
        }
    }
}

fn parse_idle_response_count(metrics: &str) -> Option<u64> {
    let total = |name: &str| -> u64 {
        let samples = metrics.lines().filter(|line| line.starts_with(name));
        samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>() as u64
    };
    let is_busy = total("metainfer_requests_running") + total("metainfer_requests_waiting") > 0;
    (!is_busy).then(|| total("metainfer_answers_total"))
}
