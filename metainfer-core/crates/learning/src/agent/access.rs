//! File access rules for one agent call.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use super::presets::Preset;
use super::{AgentError, AgentOptions, Call, environment};
use crate::sandbox::credentials::{find_credentials, owns_other_credentials};
use crate::sandbox::{Confinement, PRIVATE_WORKSPACE_PATHS, Sandbox, find_installed_engines};

/// In the home directory: settings without which git and the version managers' shims fail.
const TOOL_SETTINGS: &str = ".gitconfig .config/git/config .config/git/ignore .tool-versions .python-version \
    .node-version .nvmrc .config/mise .config/nvm .config/yarn";
/// In a preset's directory: the extensions of further settings, and of the scripts that hooks run.
const SETTINGS_EXTENSIONS: [&str; 8] = ["env", "toml", "md", "sh", "py", "js", "mjs", "ts"];

pub(super) fn build_confinement(options: &AgentOptions, call: &Call<'_>) -> Result<Confinement, AgentError> {
    let (workspace, home) = (call.workspace.folder(), options.get_variable("HOME").map(Path::new));
    let mut hidden = [call.hidden, &PRIVATE_WORKSPACE_PATHS.map(|name| workspace.join(name))].concat();
    // The agent's own settings, such as `.aider.conf.yml` and `.config/NAME`, stay visible.
    let (program, own_prefix) = (options.agent.to_string(), format!(".{}.", options.agent));
    let has_own_settings = !owns_other_credentials(&program);
    let is_own = |path: &PathBuf| {
        let is_named = path.file_name().is_some_and(|name| format!("{}.", name.display()).starts_with(&own_prefix));
        has_own_settings && is_named && path.parent() == home
    };
    hidden.extend(find_credentials(home).into_iter().filter(|path| !is_own(path)));
    if !call.can_read_open_source() {
        let python = call.workspace.environment()?.python();
        hidden.extend(find_installed_engines(Some(workspace), python.as_slice(), false));
    }

    // A sandbox can only grant access to paths that exist when it starts.
    if let Some(missing) = options.state.iter().find(|path| !path.exists()) {
        return Err(AgentError::Invalid(format!("agent state path {} does not exist", missing.display())));
    }
    let mut writable: Vec<PathBuf> = [&[call.working_directory.into()], &options.state[..]].concat();
    let mut readable = [call.readable, &[call.model.into()]].concat();
    if let Some((preset, directory)) = options.agent.get_preset().zip(options.get_config_directory()) {
        // The agent cannot create this directory from inside the sandbox.
        fs::create_dir_all(&directory).map_err(AgentError::from_write_error(&directory))?;
        // Landlock would then deny creating any file in the directory, which renewing a login needs.
        if options.sandbox.check().is_ok_and(|sandbox| sandbox == Sandbox::Bubblewrap) {
            readable.extend(prepare_read_only_settings(preset, &directory, options)?);
        }
        writable.push(directory);
    }
    let settings = TOOL_SETTINGS.split(' ').chain(environment::list_backend_paths(options));
    let config_directory = options.get_variable("XDG_CONFIG_HOME").map(Path::new);
    for path in settings.map(PathBuf::from).chain(has_own_settings.then(|| Path::new(".config").join(program))) {
        let relocated = config_directory.zip(path.strip_prefix(".config").ok()).map(|(base, rest)| base.join(rest));
        readable.extend(home.map(|home| home.join(&path)).into_iter().chain(relocated).filter(|path| path.exists()));
    }
    if options.state.iter().filter_map(|path| path.canonicalize().ok()).any(|path| workspace.starts_with(path)) {
        readable.push(workspace.into());
    }
    Ok(Confinement { writable, hidden, readable, offline: false })
}

/// The paths in `directory` that the program would execute or obey in a later run outside the sandbox. Missing ones
/// are created empty, because only an existing path can be mounted read-only.
fn prepare_read_only_settings(
    preset: Preset,
    directory: &Path,
    options: &AgentOptions,
) -> Result<Vec<PathBuf>, AgentError> {
    let mut paths = Vec::new();
    for name in preset.list_settings(options) {
        let path = directory.join(name.trim_end_matches('/'));
        let content = if name.ends_with(".json") { "{}\n" } else { "" };
        let created = match name.ends_with('/') {
            true => fs::create_dir(&path),
            false => File::create_new(&path).and_then(|mut file| file.write_all(content.as_bytes())),
        };
        // The agent cannot create the path in a read-only directory either.
        let harmless_errors = [ErrorKind::AlreadyExists, ErrorKind::PermissionDenied, ErrorKind::ReadOnlyFilesystem];
        if created.as_ref().is_err_and(|error| !harmless_errors.contains(&error.kind())) {
            created.map_err(AgentError::from_write_error(&path))?;
        }
        paths.push(path);
    }
    let is_setting = |path: &PathBuf| {
        let extension = path.to_str().and_then(|path| path.rsplit('.').next());
        extension.is_some_and(|extension| SETTINGS_EXTENSIONS.contains(&extension))
    };
    paths.extend(fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path()).filter(is_setting));
    Ok(paths)
}
