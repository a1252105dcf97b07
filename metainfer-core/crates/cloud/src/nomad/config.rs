//! The nomad's TOML config. Errors name the line but never quote a value, which might be a secret.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_server::config::document::{Document, Key};
use serde::Deserialize;
use toml::Spanned;

use super::{NomadError, Rules};
use crate::provider::Wanted;

const VERSION: u64 = 1;

/// A validated config file. It contains no key or password.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The price limit and other limits.
    pub rules: Rules,
    /// The instance requirements.
    pub wanted: Wanted,
    /// The file from which the gateway host reads the GPU server's address.
    pub endpoint_file: PathBuf,
    /// The directory of the state, the locks and the pinned host keys.
    pub state_dir: PathBuf,
    pub(super) provider_kind: Option<ProviderKind>,
    pub(super) models_in_image: bool,
    pub(super) binary: PathBuf,
    pub(super) server_config: PathBuf,
    pub(super) pass_env: Vec<String>,
    pub(super) remote_env: BTreeMap<String, String>,
    pub(super) up_args: Vec<String>,
    pub(super) remote_dir: String,
    pub(super) local_port: Option<u16>,
    pub(super) ssh_key: Option<PathBuf>,
    pub(super) password_file: Option<PathBuf>,
    pub(super) off_command: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ProviderKind {
    CompShare,
    AutoDl,
    /// Supplied by the host program through `Nomad::with_provider`.
    Custom,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RawConfig {
    #[serde(rename = "version")]
    _version: Option<u64>,
    provider: Key<String>,
    max_price: Key<f64>,
    allow_unknown_price: Option<bool>,
    moves_per_day: Option<u32>,
    delete_first: Option<bool>,
    models_in_image: Option<bool>,
    idle_minutes: Key<f64>,
    binary: Key<String>,
    server_config: Key<String>,
    endpoint_file: Key<String>,
    state_dir: Key<String>,
    #[serde(default)]
    pass_env: Vec<Spanned<String>>,
    #[serde(default)]
    remote_env: BTreeMap<Spanned<String>, String>,
    #[serde(default)]
    up_args: Vec<String>,
    remote_dir: Key<String>,
    local_port: Option<u16>,
    ssh_key: Key<String>,
    password_file: Key<String>,
    off_command: Key<Vec<String>>,
    wanted: Key<Wanted>,
    #[serde(default)]
    timing: Timing,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Timing {
    probe_seconds: Key<f64>,
    poll_seconds: Key<f64>,
    retry_seconds: Key<f64>,
    settle_seconds: Key<f64>,
    boot_seconds: Key<f64>,
    deadline_seconds: Key<f64>,
}

impl Config {
    /// Reads a TOML file. Its relative paths are resolved against its directory.
    pub fn from_file(file: impl AsRef<Path>) -> Result<Self, NomadError> {
        let file = file.as_ref();
        let unreadable =
            |cause| NomadError::Config { file: file.into(), line: None, why: format!("cannot read it: {cause}") };
        let text = metainfer_util::text::read(file).map_err(unreadable)?;
        // Resolves symlinks, so that one config has one state directory.
        let canonical_path = std::fs::canonicalize(file).map_err(unreadable)?;
        let directory = canonical_path.parent().unwrap_or(&canonical_path);
        ConfigReader { file, directory, document: Document::new(&text) }.read(canonical_path.with_extension("state"))
    }
}

struct ConfigReader<'a> {
    file: &'a Path,
    directory: &'a Path,
    document: Document,
}

impl ConfigReader<'_> {
    fn read(&self, state_dir: PathBuf) -> Result<Config, NomadError> {
        let hint = |key: &str| (key == "password").then_some("keep it in a file, and name that in `password_file`");
        let file: RawConfig =
            self.document.read(VERSION, hint).map_err(|error| self.create_error(error.offset, error.reason))?;
        let provider_kind = self.parse_provider_kind(&file)?;
        if let Some(name) = file.pass_env.iter().find(|name| !is_variable_name(name.get_ref())) {
            return Err(self.create_error_at(name, "`pass_env` takes the names of variables, and not their values"));
        }
        if let Some(name) = file.remote_env.keys().find(|name| !is_variable_name(name.get_ref())) {
            return Err(self.create_error_at(name, "a variable's name has only letters, digits and `_`"));
        }
        let required = |name: &str, key: &Key<String>, description: &str| {
            let reason = format!("`{name}` is missing: {description}");
            self.resolve_path(key)?.ok_or_else(|| self.create_error(None, reason))
        };
        let remote_dir = file.remote_dir.as_ref().map_or(".metainfer/up", |dir| dir.get_ref().trim_start_matches("~/"));
        let default_endpoint_file = self.directory.join("inference-endpoint.json");
        Ok(Config {
            rules: self.parse_rules(&file)?,
            wanted: file.wanted.clone().map(Spanned::into_inner).unwrap_or_default(),
            endpoint_file: self.resolve_path(&file.endpoint_file)?.unwrap_or(default_endpoint_file),
            state_dir: self.resolve_path(&file.state_dir)?.unwrap_or(state_dir),
            provider_kind,
            models_in_image: file.models_in_image.unwrap_or(false),
            binary: required("binary", &file.binary, "the `metainfer` to upload to the GPU's machine")?,
            server_config: required("server_config", &file.server_config, "the remote server's config")?,
            pass_env: file.pass_env.iter().map(|name| name.get_ref().clone()).collect(),
            remote_env: file.remote_env.into_iter().map(|(name, value)| (name.into_inner(), value)).collect(),
            remote_dir: if remote_dir.starts_with('/') { remote_dir.to_owned() } else { format!("./{remote_dir}") },
            local_port: file.local_port.filter(|&port| port != 0),
            ssh_key: self.resolve_path(&file.ssh_key)?,
            password_file: self.resolve_path(&file.password_file)?,
            off_command: file.off_command.map(Spanned::into_inner).unwrap_or_default(),
            up_args: file.up_args,
        })
    }

    fn parse_provider_kind(&self, file: &RawConfig) -> Result<Option<ProviderKind>, NomadError> {
        let Some(name) = &file.provider else {
            return match (&file.max_price, &file.wanted, &file.idle_minutes) {
                (Some(price), ..) => Err(self.create_error_at(price, "`max_price` needs a `provider`")),
                (_, Some(table), _) => Err(self.create_error_at(table, "[wanted] needs a `provider`")),
                (.., Some(idle)) if file.off_command.is_none() => {
                    let reason = "`idle_minutes` needs a `provider` or an `off_command`, or it would save nothing";
                    Err(self.create_error_at(idle, reason))
                }
                _ => Ok(None),
            };
        };
        let provider_kind = match name.get_ref().trim().to_lowercase().as_str() {
            "compshare" => ProviderKind::CompShare,
            "autodl" => ProviderKind::AutoDl,
            "custom" => ProviderKind::Custom,
            _ => {
                let reason = "`provider` must be \"compshare\" or \"autodl\", or left out for an SSH line";
                return Err(self.create_error_at(name, reason));
            }
        };
        if let Some(command) = &file.off_command {
            Err(self.create_error_at(command, "`off_command` is for a machine with no `provider`"))
        } else if file.max_price.is_none() {
            Err(self.create_error_at(name, "a `provider` needs `max_price`, the maximum hourly price"))
        } else if file.wanted.as_ref().is_none_or(|table| table.get_ref().gpus.is_empty()) {
            Err(self.create_error_at(name, "a `provider` needs `gpus` under [wanted], as in gpus = [\"4090\"]"))
        } else {
            Ok(Some(provider_kind))
        }
    }

    fn parse_rules(&self, file: &RawConfig) -> Result<Rules, NomadError> {
        let defaults = Rules::new(self.parse_number(&file.max_price)?.unwrap_or(0.0));
        let seconds =
            |key, default| Ok::<_, NomadError>(self.parse_number(key)?.map_or(default, Duration::from_secs_f64));
        Ok(Rules {
            allow_unknown_price: file.allow_unknown_price.unwrap_or(defaults.allow_unknown_price),
            moves_per_day: file.moves_per_day.unwrap_or(defaults.moves_per_day),
            delete_first: file.delete_first.unwrap_or(defaults.delete_first),
            idle_timeout: self.parse_number(&file.idle_minutes)?.map(|minutes| Duration::from_secs_f64(minutes * 60.0)),
            probe: seconds(&file.timing.probe_seconds, defaults.probe)?,
            poll: seconds(&file.timing.poll_seconds, defaults.poll)?,
            retry: seconds(&file.timing.retry_seconds, defaults.retry)?,
            settle: seconds(&file.timing.settle_seconds, defaults.settle)?,
            boot: seconds(&file.timing.boot_seconds, defaults.boot)?,
            deadline: seconds(&file.timing.deadline_seconds, defaults.deadline)?,
            has_off_command: file.off_command.as_ref().is_some_and(|command| !command.get_ref().is_empty()),
            ..defaults
        })
    }

    fn parse_number(&self, key: &Key<f64>) -> Result<Option<f64>, NomadError> {
        match key {
            Some(number) if !(0.01..=1e6).contains(number.get_ref()) => {
                Err(self.create_error_at(number, "it must be a number from 0.01 to 1000000"))
            }
            _ => Ok(key.as_ref().map(|number| *number.get_ref())),
        }
    }

    fn resolve_path(&self, key: &Key<String>) -> Result<Option<PathBuf>, NomadError> {
        match key {
            Some(path) if path.get_ref().trim().is_empty() => Err(self.create_error_at(path, "it must not be empty")),
            // A service and its operator have different home directories, but must resolve the same state.
            Some(path) if path.get_ref().starts_with("~/") => {
                Err(self.create_error_at(path, "`~` is not expanded; use an absolute path"))
            }
            _ => Ok(key.as_ref().map(|path| self.directory.join(path.get_ref()))),
        }
    }

    fn create_error_at<T>(&self, value: &Spanned<T>, reason: impl Into<String>) -> NomadError {
        self.create_error(Some(value.span().start), reason.into())
    }

    fn create_error(&self, offset: Option<usize>, reason: String) -> NomadError {
        let line = offset.map(|offset| self.document.line_at(offset).0);
        NomadError::Config { file: self.file.to_owned(), line, why: reason }
    }
}

fn is_variable_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}
