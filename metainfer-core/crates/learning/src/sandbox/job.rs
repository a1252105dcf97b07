//! A command and its confinement, resolved for both sandbox backends.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, PipeWriter, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Confinement;

pub(super) const SHARED_MEMORY: &str = "/dev/shm";
/// Name prefixes of accelerator devices under `/dev`. Disks are excluded, since root could read any file through them.
const ACCELERATORS: [&str; 13] = [
    "nvidia",
    "dri",
    "kfd",
    "mkfd",
    "dxg",
    "accel",
    "infiniband",
    "gdrdrv",
    "davinci",
    "devmm_svm",
    "hisi_hdc",
    "mxcd",
    "cambricon",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Access {
    Hidden,
    Read,
    Write,
}

/// Real paths at which the access changes, parents first. The root is read-only.
pub(super) struct AccessTree(pub BTreeMap<PathBuf, Access>);

impl AccessTree {
    fn new(confinement: &Confinement, temp_directory: &Path, has_private_shm: bool) -> Self {
        let mut requested = BTreeMap::new();
        requested.extend(confinement.hidden.iter().map(|path| (resolve_symlinks(path), Access::Hidden)));
        requested.extend(confinement.readable.iter().map(|path| (resolve_symlinks(path), Access::Read)));
        let writable = confinement.writable.iter().map(PathBuf::as_path).chain([temp_directory]);
        requested.extend(writable.map(|path| (resolve_symlinks(path), Access::Write)));
        let shm_access = if has_private_shm { Access::Hidden } else { Access::Write };
        requested.insert(resolve_symlinks(SHARED_MEMORY.as_ref()), shm_access);
        let mut tree = Self(BTreeMap::new());
        for (path, access) in requested {
            if access != tree.access(&path) {
                tree.0.insert(path, access);
            }
        }
        tree
    }

    pub(super) fn access(&self, path: &Path) -> Access {
        path.ancestors().find_map(|path| self.0.get(path)).copied().unwrap_or(Access::Read)
    }
}

/// Resolves the links in as much of a path as exists.
fn resolve_symlinks(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    fs::canonicalize(&path).unwrap_or_else(|_| match path.parent().zip(path.file_name()) {
        Some((parent, name)) => resolve_symlinks(parent).join(name),
        None => path,
    })
}

pub(super) fn list_accelerator_devices() -> impl Iterator<Item = PathBuf> {
    let is_accelerator = |name: &OsStr| ACCELERATORS.iter().any(|start| name.as_bytes().starts_with(start.as_bytes()));
    let devices = fs::read_dir("/dev").into_iter().flatten().flatten();
    devices.filter(move |device| is_accelerator(&device.file_name())).map(|device| device.path())
}

pub(super) struct Job {
    command: Command,
    program: PathBuf,
    input: PathBuf,
    output: PipeWriter,
    pub directory: PathBuf,
    pub tree: AccessTree,
    pub offline: bool,
}

impl Job {
    pub(super) fn new(
        command: Command,
        confinement: &Confinement,
        temp_directory: &Path,
        has_private_shm: bool,
        input: Option<&Path>,
        output: PipeWriter,
    ) -> io::Result<Self> {
        let directory = fs::canonicalize(command.get_current_dir().unwrap_or(Path::new(".")))?;
        let (program, input) =
            (resolve_program(&command, &directory)?, resolve_symlinks(input.unwrap_or(Path::new("/dev/null"))));
        let (tree, offline) = (AccessTree::new(confinement, temp_directory, has_private_shm), confinement.offline);
        Ok(Self { command, program, input, output, directory, tree, offline })
    }

    /// Completes `shell`, a command line that ends in a shell. In `script`, `$0` is the input file and `$@` is the job.
    pub(super) fn wrap_in_shell(mut self, mut shell: Command, script: &str) -> io::Result<Command> {
        shell.args(["-c", script]).args([&self.input, &self.program]).args(self.command.get_args());
        // `Command` reveals that its environment was cleared only by not recording a removal.
        const PROBE: &str = "METAINFER_UNSET";
        if !self.command.env_remove(PROBE).get_envs().any(|(name, _)| name == PROBE) {
            shell.env_clear();
        }
        for (name, value) in self.command.get_envs() {
            match value {
                Some(value) => shell.env(name, value),
                None => shell.env_remove(name),
            };
        }
        shell.current_dir(&self.directory).stdout(self.output.try_clone()?).stderr(self.output);
        Ok(shell)
    }
}

/// Returns the error that spawning the program directly would. Through a shell, it would be only an exit status.
fn resolve_program(command: &Command, directory: &Path) -> io::Result<PathBuf> {
    let name = command.get_program();
    let program = match command.get_envs().find(|(variable, _)| *variable == "PATH") {
        _ if name.as_bytes().contains(&b'/') => Ok(directory.join(name)),
        Some((_, Some(path))) => which::which_in(name, Some(path), directory),
        _ => which::which(name),
    };
    let program = program.map_err(|_| io::Error::from_raw_os_error(libc::ENOENT))?;
    let metadata = fs::metadata(&program)?;
    if !metadata.is_file() || metadata.permissions().mode() & 0o111 == 0 {
        return Err(io::Error::from_raw_os_error(libc::EACCES));
    }
    let mut start = Vec::new();
    File::open(&program)?.take(256).read_to_end(&mut start)?;
    let line = start.strip_prefix(b"#!").and_then(|rest| rest.split(|byte| *byte == b'\n').next());
    if let Some(name) = line.and_then(|line| line.split(|byte| b" \t".contains(byte)).find(|word| !word.is_empty())) {
        fs::metadata(directory.join(OsStr::from_bytes(name)))?;
    }
    Ok(program)
}
