//! Parses and validates a [`Config`]: the top-level keys, and value readers shared with model tables.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_gpu::DetectOptions;
use toml::Spanned;

use super::document::{Document, Key, ParseError};
use super::file::{File, Table};
use super::{Config, ConfigError, Model};
use crate::options::normalize_origin;
use crate::protocol::normalize_model_name;
use crate::{ApiKey, ServerOptions};

const VERSION: u64 = 1;
const MAX_SECONDS: f64 = 1e7;

pub(super) type Result<T> = std::result::Result<T, ConfigError>;

pub(super) struct Reader<'a> {
    document: Document,
    pub directory: PathBuf,
    pub variables: &'a dyn Fn(&str) -> Option<String>,
    /// Overrides the file's `api_key_env`.
    key: Option<ApiKey>,
    server: ServerOptions,
    pub gpus: DetectOptions,
    #[cfg(feature = "fetch")]
    pub hub: metainfer_download::HubOptions,
    #[cfg(feature = "engine")]
    pub engine: metainfer_engine::EngineOptions,
}

impl<'a> Reader<'a> {
    pub fn new(text: &str, directory: &Path, variables: &'a dyn Fn(&str) -> Option<String>) -> Self {
        Self {
            document: Document::new(text),
            // An empty path is the current directory, and cannot be made absolute by itself.
            directory: std::path::absolute(Path::new(".").join(directory)).unwrap_or_else(|_| directory.to_owned()),
            variables,
            key: None,
            server: ServerOptions::default(),
            gpus: DetectOptions::default(),
            #[cfg(feature = "fetch")]
            hub: metainfer_download::HubOptions::default(),
            #[cfg(feature = "engine")]
            engine: metainfer_engine::EngineOptions::default(),
        }
    }

    pub fn from_env(text: &str, directory: &Path, key: Option<ApiKey>) -> Self {
        Self {
            key,
            server: ServerOptions::from_env(),
            gpus: DetectOptions::from_env(),
            #[cfg(feature = "fetch")]
            hub: metainfer_download::HubOptions::from_env(),
            #[cfg(feature = "engine")]
            engine: metainfer_engine::EngineOptions::from_env(),
            ..Self::new(text, directory, &|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
        }
    }

    pub fn read(&self) -> Result<Config> {
        let file: File = self.document.read(VERSION, get_key_hint).map_err(|error| self.locate_error(error))?;
        let mut tables: Vec<_> = file.models.iter().collect();
        tables.sort_by_key(|(name, _)| name.span().start);
        let mut config = Config::new(self.read_server(&file)?, self.read_models(&tables)?);
        let variables = tables.iter().map(|(_, table)| &table.api_key_env).chain([&file.api_key_env]).flatten();
        for (model, (_, table)) in config.models.iter_mut().zip(&tables) {
            let others = variables.clone().filter(|&name| Some(name) != table.api_key_env.as_ref());
            model.hidden_variables = others.map(|name| name.get_ref().trim().to_owned()).collect();
        }
        config.on_demand = file.on_demand.unwrap_or(config.on_demand);
        config.drain_timeout = self.read_duration(&file.drain_timeout_seconds)?.unwrap_or(config.drain_timeout);
        if let Some(name) = &file.default_model {
            config.default_model = self.find_model(&config.models, name)?;
        }
        Ok(config)
    }

    fn read_server(&self, file: &File) -> Result<ServerOptions> {
        let mut server = self.server.clone();
        if let Some(listen) = &file.listen {
            let parts = listen.get_ref().trim().rsplit_once(':').filter(|(host, _)| !host.is_empty());
            (server.host, server.port) = parts
                .and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)))
                .filter(|(host, _)| !host.contains('/'))
                .ok_or_else(|| self.error_at(listen, "it must be a host and a port, such as \"127.0.0.1:8000\""))?;
        }
        server.api_key = match &self.key {
            Some(key) => Some(key.clone()),
            None => self.read_api_key(&file.api_key_env)?.or(server.api_key),
        };
        server.allow_keyless = file.allow_keyless.unwrap_or_default();
        server.allowed_hosts = file.allowed_hosts.clone().unwrap_or_default();
        for origin in file.cors.iter().flatten() {
            server.cors.push(normalize_origin(origin.get_ref()).map_err(|error| self.error_at(origin, error))?);
        }
        server.system = file.system.unwrap_or_default();
        server.system_prompt = file.system_prompt.clone();
        server.stop = file.stop.clone().unwrap_or_default();
        server.max_output_tokens = self.read_count(&file.max_output_tokens)?;

        let bytes = |key| Ok(self.read_count(key)?.map(|mib| mib.saturating_mul(1 << 20)));
        server.max_body_bytes = bytes(&file.max_body_mib)?.unwrap_or(server.max_body_bytes);
        server.max_buffered_bytes = bytes(&file.max_buffered_mib)?.unwrap_or(server.max_buffered_bytes);
        server.max_connections = self.read_count(&file.max_connections)?.unwrap_or(server.max_connections);
        server.header_timeout = self.read_duration(&file.header_timeout_seconds)?.unwrap_or(server.header_timeout);
        server.body_timeout = self.read_duration(&file.body_timeout_seconds)?.unwrap_or(server.body_timeout);
        server.heartbeat = self.read_duration(&file.heartbeat_seconds)?.unwrap_or(server.heartbeat);
        server.shutdown_grace = self.read_seconds(&file.shutdown_grace_seconds, 0.0)?.unwrap_or(server.shutdown_grace);
        Ok(server)
    }

    fn read_models(&self, tables: &[(&Spanned<String>, &Table)]) -> Result<Vec<Model>> {
        let mut models: Vec<Model> = Vec::new();
        for (name, table) in tables {
            let model = self.read_model(name, table)?;
            if let Some(index) = find_model_index(&models, &model.name) {
                let reason = format!(
                    "`{}` and `{}` are one name, as letter case does not count",
                    models[index].name, model.name
                );
                return Err(self.error_at(name, reason));
            }
            models.push(model);
        }
        for (index, (_, table)) in tables.iter().enumerate() {
            let Some(name) = &table.fallback else { continue };
            let fallback_index = self.find_model(&models, name)?;
            if fallback_index == index {
                return Err(self.error_at(name, "a model cannot be its own fallback"));
            }
            models[index].fallback = Some(fallback_index);
        }
        if models.is_empty() {
            let reason = "it has no model: add a table such as [models.NAME], with `path` or `url`";
            return Err(ConfigError::new(None, reason.to_owned()));
        }
        Ok(models)
    }

    fn find_model(&self, models: &[Model], name: &Spanned<String>) -> Result<usize> {
        find_model_index(models, name.get_ref()).ok_or_else(|| {
            let names: Vec<_> = models.iter().map(|model| model.name.as_str()).collect();
            self.error_at(name, format!("there is no model `{name}`; there are: {}", names.join(", ")))
        })
    }

    /// An unset variable is an error, since the server would otherwise run without authentication.
    pub fn read_api_key(&self, key: &Key<String>) -> Result<Option<ApiKey>> {
        let Some(variable) = key else { return Ok(None) };
        let name = variable.get_ref().trim();
        let is_name = is_variable_name(name);
        let found = is_name.then(|| (self.variables)(name)).flatten().map(|key| ApiKey::new(&key));
        let reason = match found {
            Some(key) if key.is_sendable() => return Ok(Some(key)),
            Some(key) if !key.secret().is_empty() => format!("the key in {name} must be ASCII, with no spaces"),
            _ if is_name && name == name.to_ascii_uppercase() => format!("the variable {name} is not set, or empty"),
            // `name` may be the key itself, so it is not quoted.
            _ => "it names no variable that is set; it takes a name such as SPARE_KEY, not the key".to_owned(),
        };
        Err(self.error_at(variable, reason))
    }

    pub fn read_count(&self, key: &Key<usize>) -> Result<Option<usize>> {
        match key {
            Some(count) if *count.get_ref() == 0 => Err(self.error_at(count, "it must be more than 0")),
            _ => Ok(super::file::get_value(key)),
        }
    }

    pub fn read_duration(&self, key: &Key<f64>) -> Result<Option<Duration>> {
        self.read_seconds(key, 0.001)
    }

    fn read_seconds(&self, key: &Key<f64>, min: f64) -> Result<Option<Duration>> {
        let read = |seconds: &Spanned<f64>| match *seconds.get_ref() {
            value if (min..=MAX_SECONDS).contains(&value) => Ok(Duration::from_secs_f64(value)),
            _ => Err(self.error_at(seconds, format!("it must be from {min} to {MAX_SECONDS} seconds"))),
        };
        key.as_ref().map(read).transpose()
    }

    /// Expands a leading `~/` to `HOME`.
    pub fn expand_home(&self, path: &str) -> String {
        match (path.strip_prefix("~/"), (self.variables)("HOME")) {
            (Some(rest), Some(home)) => format!("{home}/{rest}"),
            _ => path.to_owned(),
        }
    }

    pub fn error_at<T>(&self, value: &Spanned<T>, reason: impl Display) -> ConfigError {
        self.locate_error(ParseError { offset: Some(value.span().start), key: None, reason: reason.to_string() })
    }

    /// For a message whose subject is `key`.
    pub fn key_error(&self, key: &'static str, offset: usize, predicate: impl Display) -> ConfigError {
        self.locate_error(ParseError { offset: Some(offset), key: Some(key), reason: format!("`{key}` {predicate}") })
    }

    /// Adds the line number, and the key whose value the error is in.
    fn locate_error(&self, ParseError { offset, key, reason }: ParseError) -> ConfigError {
        let Some((number, line)) = offset.map(|offset| self.document.line_at(offset)) else {
            return ConfigError::new(None, reason);
        };
        let is_key =
            |word: &&str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
        let reason = match line.split_once('=').map(|(name, _)| name.trim()).filter(is_key) {
            Some(name) if Some(name) != key => format!("`{name}`: {reason}"),
            _ => reason,
        };
        ConfigError::new(Some(number), reason)
    }
}

fn find_model_index(models: &[Model], name: &str) -> Option<usize> {
    models.iter().position(|model| normalize_model_name(&model.name) == normalize_model_name(name))
}

pub(super) fn is_variable_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

fn get_key_hint(unknown_key: &str) -> Option<&'static str> {
    if unknown_key.starts_with(|first: char| first.is_ascii_digit()) {
        return Some("a model's name with a dot needs quotes, as in [models.\"qwen2.5\"]");
    }
    (unknown_key == "api_key").then_some("keep the key in a variable, and name that in `api_key_env`")
}
