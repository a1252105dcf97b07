//! Validates the nomad's state, files, keys and target machine before it acts.

use std::fs::{self, File};

use super::store::Journal;
use super::{Nomad, NomadError, Place, State};
use crate::provider::{Instance, Provider};
use crate::ssh::SshTarget;

impl Nomad {
    /// Returns the stored journal, or a new one. Instance ids of one provider are never used with another.
    pub(super) fn load_journal(&self) -> Result<Journal, NomadError> {
        let provider = self.get_provider().ok().map(|provider| provider.name().to_owned());
        let is_provider_unavailable = provider.is_none() && self.config.provider_kind.is_some();
        match self.store.read_journal()? {
            Some(journal) if journal.provider == provider || is_provider_unavailable => Ok(journal),
            Some(journal) if !journal.state.instances.is_empty() => Err(self.store.create_state_error(format!(
                "it has instances at {}, which the config no longer names. Delete them there and remove this file, or \
                 set another `state_dir` in the config",
                journal.provider.unwrap_or_default()
            ))),
            _ => Ok(Journal { provider, command_id: None, state: State::new(fastrand::u32(..)) }),
        }
    }

    /// Validates the target of `go`, and normalizes it for storage.
    pub(super) fn validate_target(&self, target: Option<Place>) -> Result<Option<Place>, NomadError> {
        let invalid = |reason: &str| Err(NomadError::Invalid(reason.to_owned()));
        match (target, self.config.provider_kind) {
            (Some(Place::Line(_)), Some(_)) => {
                invalid("the config has a `provider`, so give an instance's id, not a line")
            }
            (Some(Place::Instance(_)), None) => invalid("the config has no `provider`, so give an SSH line, not an id"),
            (Some(Place::Line(line)), None) => match line.parse::<SshTarget>() {
                Ok(target) => Ok(Some(Place::Line(target.to_string()))),
                Err(error) => invalid(&error.to_string()),
            },
            (Some(Place::Instance(id)), Some(_)) => {
                let list = self.get_provider().and_then(Provider::instances);
                match list.map(|list| list.into_iter().find(|instance| instance.id == id.trim())) {
                    // It would never serve, so it would be stopped and replaced immediately.
                    Ok(Some(Instance { price: Some(price), .. })) if price > self.config.rules.max_price => {
                        invalid(&format!("that instance costs {price} an hour, over `max_price`"))
                    }
                    Ok(Some(instance)) => Ok(Some(Place::Instance(instance.id))),
                    Ok(None) => invalid("the account has no instance with that id"),
                    Err(error) => invalid(&error.message),
                }
            }
            (None, None) if self.load_journal()?.state.manual_host.is_none() => {
                self.get_provider().map(|_| None).or_else(|error| invalid(&error.message))
            }
            (None, _) => Ok(None),
        }
    }

    /// Reports errors that would otherwise surface only after an instance is billed.
    pub(super) fn validate(&self, to_serve: bool) -> Result<(), NomadError> {
        let config = &self.config;
        if let (Some(_), Err(error)) = (config.provider_kind, self.get_provider()) {
            return Err(NomadError::Invalid(error.message));
        }
        self.load_journal()?;
        if !to_serve {
            return Ok(());
        }
        if let Some(index) = config.pass_env.iter().position(|name| !self.variables.contains_key(name)) {
            // The entry may be a secret entered as a name, so it is quoted only if it looks like a variable name.
            let name = Some(&config.pass_env[index]).filter(|name| name.contains('_') && **name == name.to_uppercase());
            let name = name.cloned().unwrap_or_else(|| format!("number {}", index + 1));
            return Err(NomadError::Invalid(format!("the variable {name} of `pass_env` is not set")));
        }
        let files = [("binary", Some(&config.binary)), ("ssh_key", config.ssh_key.as_ref())];
        for (key, path) in files.into_iter().filter_map(|(key, path)| Some((key, path?))) {
            let readable = fs::metadata(path).is_ok_and(|found| found.is_file()) && File::open(path).is_ok();
            if !readable {
                return Err(NomadError::Invalid(format!("`{key}` is not a readable file: {}", path.display())));
            }
        }
        if let Some(directory) = config.endpoint_file.parent().filter(|directory| !directory.as_os_str().is_empty()) {
            tempfile::tempfile_in(directory)
                .map_err(NomadError::wrap_io_error("write the endpoint file in", directory))?;
        }
        self.read_server_config().map(drop)
    }

    /// Returns the server config's text, and the config as the remote machine will parse it.
    pub(super) fn read_server_config(&self) -> Result<(String, metainfer_server::Config), NomadError> {
        let file = &self.config.server_config;
        let text = metainfer_util::text::read(file).map_err(NomadError::wrap_io_error("read", file))?;
        // On the remote machine, `up` sets the API key and the login sets `HOME`.
        let variable = |name: &str| match self.variables.get(name) {
            Some(value) => Some(value.expose().to_owned()),
            None if matches!(name, "METAINFER_API_KEY" | "HOME") => Some("/there".to_owned()),
            None => self.config.remote_env.get(name).cloned(),
        };
        let config = metainfer_server::Config::from_text(&text, &self.store.0, variable)
            .map_err(|error| NomadError::Config { file: file.clone(), line: error.line, why: error.why })?;
        Ok((text, config))
    }
}
