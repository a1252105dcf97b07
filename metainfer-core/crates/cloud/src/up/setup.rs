//! The server's configuration, validated before anything changes, and the `serve` arguments for it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{Context, SHA256};
use base64::Engine as _;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use metainfer_server::config::Runner;
use metainfer_server::{ApiKey, Config, ConfigError, Gateway, SystemPolicy};

use super::directory::{CONFIG_SNAPSHOT_FILE, GENERATED_CONFIG_FILE, ServerDirectory, describe_io_error};
use super::{Source, UpOptions, program};

const DEFAULT_PORT: u16 = 6006;

pub(super) struct Setup {
    /// The effective config of the server.
    pub config: Config,
    pub key: ApiKey,
    /// One per model of `config`.
    pub models: Vec<ModelFiles>,
    /// The single model fits only across several GPUs.
    pub needs_vllm: bool,
    /// The policy that later runs in this directory inherit.
    pub saved_policy: Option<SystemPolicy>,
    /// `None` for `Source::Model`.
    file: Option<PathBuf>,
    text: String,
}

/// Where a model's files are.
pub(super) struct ModelFiles {
    /// A path, an id or a URL.
    pub source: Option<String>,
    pub fetched: Option<PathBuf>,
    /// Why the source could not be checked for newer files.
    pub update_error: Option<String>,
}

impl ModelFiles {
    pub fn get_location(&self) -> Option<String> {
        self.fetched.as_ref().map(|path| path.to_string_lossy().into_owned()).or_else(|| self.source.clone())
    }
}

impl Setup {
    pub fn read(source: &Source, options: &UpOptions, directory: &ServerDirectory) -> Result<Self, String> {
        let (file, text, single_model) = match source {
            Source::Config(file) => {
                let text = metainfer_util::text::read(file).map_err(describe_io_error("read", file))?;
                if !file.is_file() {
                    return Err(format!("{} must be a regular file, since the server reads it again", file.display()));
                }
                // Canonicalizes the directory, so that the fingerprint does not depend on how the path was spelled.
                let path = std::path::absolute(file).map_err(describe_io_error("find", file))?;
                let parent = path.parent().unwrap_or(&path).canonicalize().map_err(describe_io_error("find", file))?;
                (Some(parent.join(path.file_name().unwrap_or_default())), text, None)
            }
            Source::Model(_) if !cfg!(feature = "engine") => {
                let hint = "pass a config whose models run in other servers";
                return Err(format!("this build has no engine and takes no MODEL: {hint}"));
            }
            Source::Model(model) => {
                let (text, model) = generate_model_config(model)?;
                (None, text, Some(model))
            }
        };
        // `Config::from_text` reports syntax errors below.
        let top_level: toml::Table = text.parse().unwrap_or_default();
        let key_variable = top_level.get("api_key_env").and_then(toml::Value::as_str).map(str::trim);
        let key = select_key(options, key_variable, directory)?;
        let variables = |name: &str| {
            if Some(name) == key_variable { Some(key.secret().to_owned()) } else { options.get_variable(name) }
        };
        let base_directory = file.as_deref().and_then(Path::parent).unwrap_or(&directory.path);
        let config = Config::from_text(&text, base_directory, variables);
        let mut config = config.map_err(|error| ConfigError { file: file.clone(), ..error }.to_string())?;

        let (server, names_policy) = (&mut config.server, top_level.contains_key("system"));
        server.api_key = Some(key.clone());
        server.host = options.host.as_deref().unwrap_or(&server.host).trim().to_owned();
        server.port = options.port.unwrap_or(if top_level.contains_key("listen") { server.port } else { DEFAULT_PORT });
        let saved_policy = options.system.or(directory.read_saved_policy()?.filter(|_| !names_policy));
        server.system = saved_policy.unwrap_or(server.system);
        for model in &mut config.models {
            model.system.take_if(|_| options.system.is_some());
        }
        let sources = config.models.iter().map(|model| single_model.clone().or_else(|| model.location()));
        let models: Vec<_> = sources.map(|source| ModelFiles { source, fetched: None, update_error: None }).collect();
        // A URL with a key or signature must not be written to the files for scripts.
        for source in models.iter().flat_map(|files| &files.source) {
            metainfer_download::check_url(source).map_err(|error| error.to_string())?;
        }
        Ok(Self { config, key, models, needs_vllm: false, saved_policy, file, text })
    }

    /// Reports the errors that `serve` would report before loading anything, such as a port in use.
    pub fn check_startup(&self, old_port: Option<u16>) -> Result<(), String> {
        let mut config = self.config.clone();
        if old_port == Some(config.server.port) {
            config.server.port = 0;
        }
        Gateway::bind(&config).map(drop).map_err(|error| error.to_string())
    }

    /// A digest of everything that requires a restart when it changes.
    pub fn compute_fingerprint(&self, options: &UpOptions) -> Result<String, String> {
        let mut digest = Context::new(&SHA256);
        program::update_digest(options, &mut digest)?;
        let upstream_keys = self.config.models.iter().filter_map(|model| model.key.as_ref());
        let keys: Vec<_> = upstream_keys.chain([&self.key]).map(ApiKey::secret).collect();
        let gpu_variables = ["CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"].map(|name| options.get_variable(name));
        let policies: Vec<_> =
            self.config.models.iter().map(|model| model.policy(&self.config.server).system).collect();
        let settings =
            (&self.text, &self.file, self.build_flags(options), policies, keys, gpu_variables, options.allow_cpu);
        digest.update(&serde_json::to_vec(&settings).map_err(|error| error.to_string())?);
        Ok(BASE64_URL_SAFE_NO_PAD.encode(digest.finish()))
    }

    /// Returns the arguments after `serve`.
    pub fn build_arguments(&self, options: &UpOptions, directory: &ServerDirectory) -> Result<Vec<OsString>, String> {
        let file = match &self.file {
            Some(file) => file.clone(),
            None if self.needs_vllm => {
                directory.replace(GENERATED_CONFIG_FILE, &format!("{}engine = \"vllm\"", self.text))?
            }
            None => directory.replace(GENERATED_CONFIG_FILE, &self.text)?,
        };
        let mut arguments = vec!["--json".into(), "--config".into(), file.into()];
        if self.file.is_some() {
            arguments.extend(["--up-snapshot".into(), directory.replace(CONFIG_SNAPSHOT_FILE, &self.text)?.into()]);
        }
        let policy_flag = if options.system.is_some() { "--system" } else { "--up-system" };
        arguments.extend(self.saved_policy.map(|policy| format!("{policy_flag}={policy}").into()));
        arguments.extend(self.build_flags(options).into_iter().map(OsString::from));
        for (index, (model, files)) in self.config.models.iter().zip(&self.models).enumerate() {
            // A child keeps the hub id, as under `serve`: it shares the cache, and may need files that were not
            // fetched.
            let is_url = files.source.as_ref().is_some_and(|source| source.contains("://"));
            let is_child = model.runner != Runner::BuiltIn || self.needs_vllm && self.file.is_none();
            if let Some(path) = files.fetched.as_ref().filter(|_| is_url || !is_child) {
                let path = std::path::absolute(path).map_err(describe_io_error("find", path))?;
                arguments.push(format!("--up-path={index}={}", path.display()).into());
            }
        }
        Ok(arguments)
    }

    #[cfg_attr(not(feature = "engine"), allow(unused_mut, unused_variables))]
    fn build_flags(&self, options: &UpOptions) -> Vec<String> {
        let server = &self.config.server;
        let mut flags = vec![format!("--host={}", server.host), format!("--port={}", server.port)];
        #[cfg(feature = "engine")]
        {
            flags.extend(options.precision.map(|precision| format!("--precision={precision}")));
            flags.extend(options.device.map(|device| format!("--device={device}")));
            flags.extend(options.threads.map(|threads| format!("--threads={threads}")));
            flags.extend(options.max_batch.map(|requests| format!("--max-batch={requests}")));
            flags.extend(options.max_seq.map(|tokens| format!("--max-seq={tokens}")));
        }
        flags
    }
}

/// Returns the config text for one model, and its source with any local path made absolute.
fn generate_model_config(source: &str) -> Result<(String, String), String> {
    let exists = |model: &str| Path::new(model).exists();
    let mut model = if exists(source) { source } else { source.trim() }.to_owned();
    if exists(&model) {
        let path = std::path::absolute(&model).map_err(describe_io_error("find", Path::new(&model)))?;
        let path: PathBuf = path.components().collect();
        model = path.to_str().ok_or_else(|| format!("the path {} is not UTF-8", path.display()))?.to_owned();
    } else if model.is_empty() {
        return Err("the model's name is empty".to_owned());
    }
    let last = Path::new(&model).file_name().and_then(|name| name.to_str()).filter(|name| !name.trim().is_empty());
    let (name, path) = (serde_json::Value::from(last.unwrap_or("model")), toml::Value::from(model.as_str()));
    Ok((format!("# Written by `metainfer up` at each start.\nversion = 1\n\n[models.{name}]\npath = {path}\n"), model))
}

fn select_key(options: &UpOptions, variable: Option<&str>, directory: &ServerDirectory) -> Result<ApiKey, String> {
    let stored_key = directory.read_key()?;
    let environment_keys =
        variable.into_iter().chain(["METAINFER_API_KEY"]).filter_map(|name| options.get_variable(name));
    let mut environment_keys = environment_keys.map(|key| ApiKey::new(&key)).filter(|key| !key.secret().is_empty());
    match options.key.clone().or_else(|| environment_keys.next()).or(stored_key) {
        Some(key) if key.is_sendable() => Ok(key),
        Some(_) => Err("the key must be one or more ASCII characters, with no spaces and on one line".to_owned()),
        None => {
            let mut random = [0; 24];
            aws_lc_rs::rand::fill(&mut random)
                .map_err(|_| "cannot generate a key: the system's random source failed")?;
            Ok(ApiKey::new(&format!("sk-{}", BASE64_URL_SAFE_NO_PAD.encode(random))))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn defaults_to_loopback_port_6006_and_a_random_key() {
        let home = tempfile::tempdir().unwrap();
        let (file, directory) = (home.path().join("metainfer.toml"), ServerDirectory::create(home.path()).unwrap());
        std::fs::write(&file, "[models.child]\ncommand = [\"true\"]").unwrap();
        let options = UpOptions::new(home.path());
        let [one, other] = [(); 2].map(|()| Setup::read(&Source::Config(file.clone()), &options, &directory).unwrap());
        assert_eq!(one.build_flags(&options)[..2], ["--host=127.0.0.1", "--port=6006"]);
        assert_ne!(one.key.secret(), other.key.secret());
    }

    #[test]
    fn generated_config_uses_the_last_path_component_and_escapes_it() {
        for (source, name, path) in [
            (" Qwen/Qwen2.5-0.5B\r\n", "Qwen2.5-0.5B", "Qwen/Qwen2.5-0.5B"),
            ("cos://bucket-125/models/母体/", "母体", "cos://bucket-125/models/母体/"),
            ("/no/it's \"a\\b\"]", "it's \"a\\b\"]", "/no/it's \"a\\b\"]"),
        ] {
            let (text, model) = generate_model_config(source).unwrap();
            assert_eq!(text.parse::<toml::Table>().unwrap()["models"][name]["path"].as_str(), Some(path), "{text}");
            assert_eq!(model, path);
        }
        assert_eq!(generate_model_config("./src/").unwrap().1, concat!(env!("CARGO_MANIFEST_DIR"), "/src"));
        assert!(generate_model_config(" ").unwrap_err().contains("empty"));
    }
}
