//! A model's config: its runner and its overrides.

use std::path::{Path, PathBuf};
use std::time::Duration;

use metainfer_gpu::DetectOptions;
use toml::Spanned;

use super::file::{EngineName, Table, get_value, present_keys};
use super::reader::{Reader, Result, is_variable_name};
use crate::policy::Policy;
use crate::remote::address::Address;

/// In a command, stands for the model's directory.
pub(crate) const PATH_PLACEHOLDER: &str = "{path}";

pub(crate) fn uses_path(argv: &[String]) -> bool {
    argv.iter().any(|argument| argument.contains(PATH_PLACEHOLDER))
}
use crate::{ApiKey, ServerOptions, SystemPolicy};

/// A first start of vLLM downloads weights and compiles kernels.
const START_TIMEOUT: Duration = Duration::from_secs(900);
/// A non-streaming response sends no data until it is complete.
const READ_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Default, PartialEq, Eq)]
pub enum Runner {
    /// An engine that the caller loads and owns.
    #[default]
    CallerOwned,
    BuiltIn,
    Command(Vec<String>),
    /// `program` is `None` if vLLM is not installed.
    Vllm {
        program: Option<PathBuf>,
        arguments: Vec<String>,
    },
    Url(Address),
    EndpointFile(PathBuf),
}

#[derive(Clone, Default)]
pub struct Model {
    pub name: String,
    pub runner: Runner,
    /// Unresolved. See [`Model::location`].
    pub path: Option<String>,
    /// The config file's directory, which is absolute. It is a child's working directory.
    pub folder: PathBuf,
    /// The index of its fallback.
    pub fallback: Option<usize>,
    /// Never loaded together with another model.
    pub exclusive: bool,
    /// `None` resolves it from the upstream's `/v1/models`, and an empty name selects the upstream's default.
    pub upstream_model: Option<String>,
    /// An endpoint file's own `bearer` takes precedence.
    pub key: Option<ApiKey>,
    /// The variables that hold keys other than its own, which its child does not inherit.
    pub hidden_variables: Vec<String>,
    /// `pass_env` and its own `api_key_env`, which its child inherits.
    pub passed_variables: Vec<String>,
    pub start_timeout: Duration,
    /// For a non-streaming response it covers the entire generation.
    pub read_timeout: Duration,
    pub system: Option<SystemPolicy>,
    pub system_prompt: Option<String>,
    pub stop: Option<Vec<String>>,
    pub max_output_tokens: Option<usize>,
    pub gpus: DetectOptions,
    /// For a child whose `path` is in an object store.
    #[cfg(feature = "fetch")]
    pub hub: metainfer_download::HubOptions,
    #[cfg(feature = "engine")]
    pub settings: super::Settings,
}

/// Resolves `path` against `directory`, unless the result does not exist and `path` may be a URL or a hub id.
pub(super) fn resolve_path(directory: &Path, path: &str) -> String {
    let joined = directory.join(path);
    // A revision may have slashes of its own, as in `refs/pr/1`.
    let repository = path.split_once('@').map_or(path, |(repository, _)| repository);
    let is_id = Path::new(path).is_relative() && !path.starts_with('.') && repository.matches('/').count() == 1;
    let is_remote = !joined.exists() && (is_id || path.contains("://"));
    if is_remote { path.into() } else { joined.to_string_lossy().into_owned() }
}

impl Model {
    /// A remote model uses no local memory, and is never loaded or unloaded.
    pub fn is_remote(&self) -> bool {
        matches!(self.runner, Runner::Url(_) | Runner::EndpointFile(_))
    }

    /// Resolved on each load, since the directory may be created while the gateway runs.
    pub fn location(&self) -> Option<String> {
        Some(resolve_path(&self.folder, self.path.as_ref()?))
    }

    pub fn policy(&self, server: &ServerOptions) -> Policy {
        Policy {
            system: self.system.unwrap_or(server.system),
            system_prompt: self.system_prompt.clone().or_else(|| server.system_prompt.clone()),
            stop: self.stop.clone().unwrap_or_else(|| server.stop.clone()),
            max_output_tokens: self.max_output_tokens.or(server.max_output_tokens),
        }
    }
}

impl Reader<'_> {
    pub(super) fn read_model(&self, name: &Spanned<String>, table: &Table) -> Result<Model> {
        if name.get_ref().trim().is_empty() || name.get_ref().contains(char::is_control) {
            return Err(self.error_at(name, "a model's name must not be empty, or hold a control character"));
        }
        let mut paths = [&table.path, &table.endpoint_file].into_iter().flatten();
        if let Some(path) = paths.find(|path| path.get_ref().is_empty()) {
            return Err(self.error_at(path, "it must not be empty"));
        }
        let runner = self.read_runner(name, table)?;
        self.reject_unused_keys(&runner, table)?;
        Ok(Model {
            name: name.get_ref().trim().to_owned(),
            path: get_value(&table.path).map(|path| self.expand_home(&path)),
            folder: self.directory.clone(),
            fallback: None,
            exclusive: get_value(&table.exclusive)
                .unwrap_or(matches!(runner, Runner::Command(_) | Runner::Vllm { .. })),
            runner,
            upstream_model: get_value(&table.upstream_model),
            key: self.read_api_key(&table.api_key_env)?,
            hidden_variables: Vec::new(),
            passed_variables: self.list_passed_variables(table)?,
            start_timeout: self.read_duration(&table.start_timeout_seconds)?.unwrap_or(START_TIMEOUT),
            read_timeout: self.read_duration(&table.silence_timeout_seconds)?.unwrap_or(READ_TIMEOUT),
            system: table.system,
            system_prompt: table.system_prompt.clone(),
            stop: table.stop.clone(),
            max_output_tokens: self.read_count(&table.max_output_tokens)?,
            gpus: self.gpus.clone(),
            #[cfg(feature = "fetch")]
            hub: self.hub.clone(),
            #[cfg(feature = "engine")]
            settings: self.read_settings(table)?,
        })
    }

    fn list_passed_variables(&self, table: &Table) -> Result<Vec<String>> {
        if let Some(names) = &table.pass_env
            && !names.get_ref().iter().all(|name| is_variable_name(name))
        {
            let reason = "it takes names of variables, such as \"AWS_SECRET_ACCESS_KEY\", and no values";
            return Err(self.error_at(names, reason));
        }
        let own_key = get_value(&table.api_key_env).map(|name| name.trim().to_owned());
        let own_key = own_key.filter(|name| name != "METAINFER_API_KEY");
        Ok(get_value(&table.pass_env).into_iter().flatten().chain(own_key).collect())
    }

    fn read_runner(&self, name: &Spanned<String>, table: &Table) -> Result<Runner> {
        let mut sources: Vec<_> = present_keys!(table => command, url, endpoint_file, engine).collect();
        sources.sort_by_key(|&(_, offset)| offset);
        if let [(first, _), (second, offset), ..] = sources[..] {
            return Err(self.key_error(second, offset, format_args!("and `{first}` cannot both be in one model")));
        }
        Ok(if let Some(argv) = &table.command {
            Runner::Command(self.read_command(argv, table.path.is_some())?)
        } else if let Some(url) = &table.url {
            Runner::Url(self.read_url(url)?)
        } else if let Some(file) = get_value(&table.endpoint_file) {
            Runner::EndpointFile(self.directory.join(self.expand_home(&file)))
        } else if table.path.is_none() {
            let reason = format!("the model `{name}` needs `path`, `command`, `url` or `endpoint_file`");
            return Err(self.error_at(name, reason));
        } else if get_value(&table.engine) == Some(EngineName::Vllm) {
            let program = which::which_in("vllm", (self.variables)("PATH"), &self.directory).ok();
            Runner::Vllm { program, arguments: get_value(&table.vllm_args).unwrap_or_default() }
        } else if cfg!(feature = "engine") {
            Runner::BuiltIn
        } else {
            let reason =
                format!("this build has no engine, so the model `{name}` needs `command`, `url` or `endpoint_file`");
            return Err(self.error_at(name, reason));
        })
    }

    fn read_command(&self, command: &Spanned<Vec<String>>, has_path: bool) -> Result<Vec<String>> {
        let argv = command.get_ref();
        let predicate = match argv.first().filter(|program| !program.trim().is_empty()) {
            None => "is empty: it needs a program and its arguments",
            Some(_) if uses_path(argv) && !has_path => "uses {path}, but there is no `path`",
            Some(_) => return Ok(argv.iter().map(|argument| self.expand_home(argument)).collect()),
        };
        Err(self.key_error("command", command.span().start, predicate))
    }

    fn read_url(&self, url: &Spanned<String>) -> Result<Address> {
        let predicate = match url.get_ref().parse() {
            Ok(address) if url.get_ref().contains("//") => return Ok(address),
            Ok(_) => "must start with http:// or https://".to_owned(),
            Err(error) => format!("is not a URL: {error}"),
        };
        Err(self.key_error("url", url.span().start, predicate))
    }

    /// A key that has no effect is rejected, like an unknown one.
    fn reject_unused_keys(&self, runner: &Runner, table: &Table) -> Result<()> {
        let is_remote = matches!(runner, Runner::Url(_) | Runner::EndpointFile(_));
        let local_key = present_keys!(table => path, exclusive, start_timeout_seconds).next();
        let engine = table.find_engine_key();
        let upstream =
            present_keys!(table => upstream_model, api_key_env, start_timeout_seconds, silence_timeout_seconds).next();
        let is_child = matches!(runner, Runner::Command(_) | Runner::Vllm { .. });
        for (key, is_unused, users) in [
            (present_keys!(table => pass_env).next(), !is_child, "a model with `command` or `engine = \"vllm\"`"),
            (local_key, is_remote, "a model that runs on this machine"),
            (engine, table.path.is_none(), "the built-in engine, which needs `path`"),
            (upstream, *runner == Runner::BuiltIn, "a model with `command`, `url` or `endpoint_file`"),
            (present_keys!(table => vllm_args).next(), !matches!(runner, Runner::Vllm { .. }), "`engine = \"vllm\"`"),
        ] {
            if let Some((key, offset)) = key.filter(|_| is_unused) {
                return Err(self.key_error(key, offset, format_args!("is only for {users}")));
            }
        }
        Ok(())
    }
}
