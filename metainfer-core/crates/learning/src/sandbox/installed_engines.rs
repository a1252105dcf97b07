//! Locates installed open-source inference engines, so that the sandbox can hide them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use itertools::Itertools;
use metainfer_util::sync::lock_ignoring_poison;
use walkdir::WalkDir;

use crate::process::Process;

const PACKAGES: [&str; 9] =
    ["transformers", "vllm", "sglang", "llama_cpp", "tensorrt_llm", "lmdeploy", "exllamav2", "ctranslate2", "mlx_lm"];
/// Engine executables. MetaInfer is also a Python package.
const PROGRAMS: [&str; 7] =
    [METAINFER, "llama-server", "llama-cli", "ollama", "koboldcpp", "mistralrs-server", "text-generation-launcher"];
const METAINFER: &str = "metainfer";
const QUERY_TIMEOUT: Duration = Duration::from_secs(30);
/// Does not import the packages. Lists every copy on `sys.path`, and editable installs, which are not on it.
const FIND_PACKAGES_SCRIPT: &str = "import sys; sys.path[:] = filter(None, sys.path)
import os
from importlib.util import find_spec
for name in sys.argv[1:]:
    installed = getattr(find_spec(name), 'submodule_search_locations', None) or []
    for directory in [*installed, *(os.path.join(entry, name) for entry in sys.path)]:
        sys.stdout.buffer.write(os.fsencode(directory) + b'\\n')";

/// The workspace's `knowledge/` and the targets of the links in it, and the engines (transformers, vllm, sglang,
/// llama_cpp...) of these Pythons and of those on `PATH`. `include_programs` adds MetaInfer and engine executables.
pub(crate) fn find_installed_engines(
    workspace: Option<&Path>,
    pythons: &[PathBuf],
    include_programs: bool,
) -> Vec<PathBuf> {
    let knowledge = workspace.map(|directory| directory.join("knowledge"));
    // Deeper links belong to an engine's own checkout, and may lead anywhere.
    let entries = knowledge.iter().flat_map(|directory| WalkDir::new(directory).max_depth(2)).flatten();
    let links = entries.filter(|entry| entry.depth() == 0 || entry.path_is_symlink()).map(|entry| entry.into_path());
    let on_path =
        metainfer_knowledge::python::NAMES.into_iter().flat_map(|name| which::which_all(name).into_iter().flatten());
    // A virtual environment is identified by the location of the interpreter's symlink, not by its target.
    let identify =
        |python: &PathBuf| (python.parent().and_then(|bin| bin.canonicalize().ok()), python.canonicalize().ok());
    let pythons = pythons.iter().cloned().chain(on_path).unique_by(identify);
    let packages = pythons.flat_map(|python| find_packages(&python, include_programs));
    let programs = PROGRAMS.into_iter().filter(|_| include_programs).flat_map(find_executables);
    links.chain(packages).chain(programs).flat_map(fs::canonicalize).sorted().dedup().collect()
}

/// Executables called `name` on `PATH`, and the current executable if it has that name.
fn find_executables(name: &'static str) -> impl Iterator<Item = PathBuf> {
    let running = std::env::current_exe().ok().filter(|path| path.ends_with(name));
    let found = which::which_all(name).into_iter().flatten().chain(running).flat_map(fs::canonicalize);
    // A version manager links every tool's name to its one program, which a server may need.
    found.filter(move |resolved| resolved.to_string_lossy().contains(name))
}

/// Empty for a Python that fails to run, since nothing can import from it either.
fn find_packages(python: &Path, include_metainfer: bool) -> Vec<PathBuf> {
    // Cached, because benchmarks start a server dozens of times. The list includes paths of packages installed later.
    static CACHE: Mutex<BTreeMap<(PathBuf, bool), Vec<PathBuf>>> = Mutex::new(BTreeMap::new());
    let (lock_cache, key) = (|| lock_ignoring_poison(&CACHE), (python.to_owned(), include_metainfer));
    if let Some(paths) = lock_cache().get(&key) {
        return paths.clone();
    }
    let mut command = Command::new(python);
    command.args(["-c", FIND_PACKAGES_SCRIPT]).args(PACKAGES).args(include_metainfer.then_some(METAINFER));
    let Ok((_process, _input, output)) = Process::spawn_piped(command) else { return Vec::new() };
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || sender.send(std::io::read_to_string(output)));
    let Ok(Ok(listed)) = receiver.recv_timeout(QUERY_TIMEOUT) else {
        tracing::warn!("{} did not list its package paths, so they are not hidden", python.display());
        return Vec::new();
    };
    let paths: Vec<_> = listed.lines().map(PathBuf::from).filter(|path| path.is_absolute()).collect();
    lock_cache().extend((!paths.is_empty()).then(|| (key, paths.clone())));
    paths
}
