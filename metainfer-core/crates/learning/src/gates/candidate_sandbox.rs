//! Environment of a directory candidate: a copy of its source, a private home directory, no credentials, and a sandbox.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

use metainfer_engine::Device;
use metainfer_knowledge::python::find_interpreter;
use tempfile::TempDir;
use walkdir::{DirEntry, WalkDir};

use super::GateOptions;
use super::candidate::format_spawn_error;
use crate::sandbox::credentials::{find_credentials, is_toolchain_variable};
use crate::sandbox::{self, Confinement};

pub(super) const SERVE_SCRIPT: &str = "serve.sh";
const MAX_FILES: usize = 100_000;
const MAX_BYTES: u64 = 4 << 30;

/// Tools that locate their files through `HOME`, which is overridden.
const TOOL_HOME_DIRECTORIES: [(&str, &str); 3] =
    [("PYTHONUSERBASE", ".local"), ("CARGO_HOME", ".cargo"), ("RUSTUP_HOME", ".rustup")];

/// Relative to a workspace. Winner records store the expected outputs of L2 there.
const NOTE_DIRECTORIES: [&str; 2] = ["notebooks-cn", "knowledge"];

/// Dropping it removes all that the candidate wrote.
pub(super) struct CandidateSandbox {
    root: TempDir,
    /// The interpreter in the script's shebang line, and its argument.
    interpreter_command: (String, Option<String>),
}

impl CandidateSandbox {
    pub(super) fn new(directory: &Path, hidden: &[PathBuf]) -> Result<Self, String> {
        let script = directory.join(SERVE_SCRIPT);
        let interpreter_command = read_shebang(&script).map_err(|cause| format_spawn_error(&script, &cause))?;
        let make = || -> io::Result<Self> {
            let sandbox =
                Self { root: tempfile::Builder::new().prefix("metainfer-candidate-").tempdir()?, interpreter_command };
            fs::create_dir(sandbox.get_home_directory())?;
            copy_directory(&directory.canonicalize()?, &sandbox.get_source_directory(), hidden)?;
            Ok(sandbox)
        };
        make().map_err(|cause| format!("cannot copy {}: {cause}", directory.display()))
    }

    fn get_source_directory(&self) -> PathBuf {
        self.root.path().join("engine")
    }

    fn get_home_directory(&self) -> PathBuf {
        self.root.path().join("home")
    }

    /// The `serve.sh PORT` command and its confinement.
    pub(super) fn build_command(&self, model: &Path, port: u16, options: &GateOptions) -> (Command, Confinement) {
        let ((interpreter, argument), source) = (&self.interpreter_command, self.get_source_directory());
        let mut command = Command::new(interpreter);
        command.args(argument).arg(source.join(SERVE_SCRIPT)).arg(port.to_string()).current_dir(source);
        for (name, _) in env::vars_os().filter(|(name, _)| !is_toolchain_variable(&name.to_string_lossy())) {
            command.env_remove(name);
        }
        let home = env::home_dir();
        for (name, relative_path) in TOOL_HOME_DIRECTORIES.into_iter().filter(|(name, _)| env::var_os(name).is_none()) {
            command.envs(home.iter().map(|home| (name, home.join(relative_path))));
        }
        command.env("HOME", self.get_home_directory()).env("MODEL_DIR", model).env("METAINFER_PACKED_CACHE", "off");
        command.envs(options.engine.threads.map(|threads| ("OMP_NUM_THREADS", threads.to_string())));
        let visible_gpus = select_visible_gpus(options.engine.device, env::var("CUDA_VISIBLE_DEVICES").ok().as_deref());
        command.envs(visible_gpus.map(|gpu_list| ("CUDA_VISIBLE_DEVICES", gpu_list)));

        let python = options.python.clone().or_else(|| env::var_os("PYTHON_PATH").map(PathBuf::from));
        let python = python.and_then(|python| std::path::absolute(which::which(find_interpreter(&python)).ok()?).ok());
        command.envs(python.iter().map(|python| ("PYTHON", python)));
        command.envs(python.as_deref().and_then(prepend_to_path).map(|path| ("PATH", path)));

        let secrets = find_credentials(home.as_deref());
        let engines =
            sandbox::find_installed_engines(options.workspace.as_deref(), python.as_slice(), options.stands_alone);
        let relative_paths = NOTE_DIRECTORIES.into_iter().chain(sandbox::PRIVATE_WORKSPACE_PATHS);
        let notes =
            relative_paths.filter_map(|relative_path| Some(options.workspace.as_ref()?.join(relative_path))).collect();
        let confinement = Confinement {
            writable: vec![self.root.path().into()],
            hidden: [options.hidden.clone(), secrets, engines, notes].concat(),
            readable: vec![model.into()],
            offline: true,
        };
        (command, confinement)
    }
}

/// The copy is run through its interpreter: executing a just-written file fails (ETXTBSY) if another thread forks.
fn read_shebang(script: &Path) -> io::Result<(String, Option<String>)> {
    if !script.metadata()?.is_file() || which::which(std::path::absolute(script)?).is_err() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut head = Vec::new();
    fs::File::open(script)?.take(256).read_to_end(&mut head)?;
    let head = String::from_utf8_lossy(&head);
    let line = head.split('\n').next().filter(|line| !line.ends_with('\r')).and_then(|line| line.strip_prefix("#!"));
    let line = line.ok_or_else(|| io::Error::other("it must start with #!, and have no byte order mark or CRLF"))?;
    Ok(match line.trim().split_once([' ', '\t']) {
        Some((program, argument)) => (program.into(), Some(argument.trim().into())),
        None => (line.trim().into(), None),
    })
}

/// `CUDA_VISIBLE_DEVICES` for `device`, whose index is relative to `visible`.
fn select_visible_gpus(device: Device, visible: Option<&str>) -> Option<String> {
    match (device, visible) {
        (Device::Cpu, _) => Some(String::new()),
        (Device::Cuda(index), Some(visible)) => Some(visible.split(',').nth(index).unwrap_or_default().trim().into()),
        (Device::Cuda(index), None) => Some(index.to_string()),
        (Device::Auto | Device::Wgpu, _) => None,
    }
}

fn prepend_to_path(program: &Path) -> Option<OsString> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::join_paths([program.parent()?.to_owned()].into_iter().chain(env::split_paths(&path))).ok()
}

/// Symlinks are copied as symlinks, so that the sandbox controls access to their targets.
fn copy_directory(from: &Path, to: &Path, hidden: &[PathBuf]) -> io::Result<()> {
    let hidden: Vec<_> = hidden.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let should_copy = |entry: &DirEntry| {
        entry.depth() == 0 || (entry.file_name() != ".git" && !hidden.iter().any(|path| path == entry.path()))
    };
    let entries = WalkDir::new(from).into_iter().filter_entry(should_copy).take(MAX_FILES + 1);
    let entries = entries.collect::<Result<Vec<_>, _>>()?;
    let bytes: u64 = entries.iter().filter_map(|entry| entry.metadata().ok()).map(|metadata| metadata.len()).sum();
    if entries.len() > MAX_FILES || bytes > MAX_BYTES {
        return Err(io::Error::other(format!("it has over {MAX_FILES} files or {} GiB", MAX_BYTES >> 30)));
    }
    for entry in entries {
        let target = to.join(entry.path().strip_prefix(from).map_err(io::Error::other)?);
        match entry.file_type() {
            kind if kind.is_dir() => fs::create_dir_all(target)?,
            kind if kind.is_file() => {
                fs::copy(entry.path(), &target)?;
                // Build tools depend on modification times.
                fs::File::open(target)?.set_modified(entry.metadata()?.modified()?)?;
            }
            #[cfg(unix)]
            kind if kind.is_symlink() => std::os::unix::fs::symlink(fs::read_link(entry.path())?, target)?,
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpu_index_is_relative_to_visible_devices() {
        assert_eq!(select_visible_gpus(Device::Cuda(1), Some("4, GPU-8a")).as_deref(), Some("GPU-8a"));
        assert_eq!(select_visible_gpus(Device::Cuda(1), None).as_deref(), Some("1"));
        assert_eq!(select_visible_gpus(Device::Cpu, Some("4")).as_deref(), Some(""));
        assert_eq!(select_visible_gpus(Device::Auto, Some("4")), None);
    }
}
