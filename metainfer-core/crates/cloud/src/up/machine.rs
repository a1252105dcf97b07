//! The local GPUs: the environment that a server needs to use them, and the check that it does.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use metainfer_gpu::{DetectOptions, Gpus, Memory};

use super::directory::ServerDirectory;
use super::setup::Setup;
use super::toolkit::{self, Toolkit};
use super::wait::ReadyServer;
use super::{Step, UpError, UpOptions};

/// A CUDA context alone uses more.
const MIN_USAGE_MIB: u64 = 64;
/// The driver reserves up to this much on an idle GPU.
const RESERVED_MIB: u64 = 1024;
const CUDA_LINKS_DIRECTORY: &str = "cuda-links";

pub(super) struct Machine {
    pub gpus: Gpus,
    detect: DetectOptions,
    variables: BTreeMap<OsString, OsString>,
    /// Where Python and CUDA may be installed.
    prefixes: Vec<PathBuf>,
    /// `None` if there is no GPU or no local model.
    toolkit: Option<Result<Toolkit, String>>,
}

impl Machine {
    pub fn detect(options: &UpOptions, setup: &Setup) -> Result<Self, UpError> {
        let detect = DetectOptions::from_variables(|name| options.get_variable(name));
        let gpus = Gpus::detect(&detect);
        if let Some(reason) = gpus.absence.as_ref().filter(|_| gpus.has_driver_error && !options.allow_cpu) {
            return Err(Step::Detect.create_failure(format!("{reason}. Pass --allow-cpu to continue without the GPU")));
        }
        let prefixes = toolkit::list_prefixes(options, Path::new("/"));
        let is_needed = !gpus.cards.is_empty() && setup.models.iter().any(|model| model.source.is_some());
        let toolkit = is_needed.then(|| Toolkit::find(&prefixes, &gpus));
        Ok(Self { gpus, detect, variables: options.variables.clone(), prefixes, toolkit })
    }

    pub fn has_gpu(&self) -> bool {
        !self.gpus.cards.is_empty()
    }

    pub fn query_free_mib(&self) -> Vec<Option<u64>> {
        self.query_memory().into_iter().map(|memory| Some(memory?.free_mib)).collect()
    }

    fn query_memory(&self) -> Vec<Option<Memory>> {
        Gpus::detect(&self.detect).cards.into_iter().map(|gpu| gpu.memory).collect()
    }

    /// The server's environment, plus the library and program paths that a non-interactive SSH session lacks.
    pub fn build_environment(&self, directory: &ServerDirectory) -> Result<BTreeMap<OsString, OsString>, String> {
        let mut variables = self.variables.clone();
        let join_paths = |directories: Vec<PathBuf>| {
            std::env::join_paths(directories).map_err(|error| format!("{}: {error}", directory.path.display()))
        };
        if let Some(Ok(toolkit)) = &self.toolkit {
            let libraries = toolkit.link(&directory.path.join(CUDA_LINKS_DIRECTORY))?;
            if let Some(root) = &toolkit.nvcc_root {
                variables.insert("CUDA_PATH".into(), root.into());
            }
            if let Some(warning) = toolkit.get_cublas_warning() {
                tracing::warn!("{warning}");
            }
            let library_path = [libraries, self.split_variable("LD_LIBRARY_PATH")].concat();
            variables.insert("LD_LIBRARY_PATH".into(), join_paths(library_path)?);
        }
        let path = self.split_variable("PATH");
        if let Some(programs) = self.find_vllm_directory().filter(|programs| !path.contains(programs)) {
            variables.insert("PATH".into(), join_paths([path, vec![programs]].concat())?);
        }
        Ok(variables)
    }

    fn split_variable(&self, name: &str) -> Vec<PathBuf> {
        let list = self.variables.get(OsStr::new(name)).filter(|list| !list.is_empty());
        list.into_iter().flat_map(std::env::split_paths).collect()
    }

    /// The directory in which the server will find `vllm`.
    pub fn find_vllm_directory(&self) -> Option<PathBuf> {
        let installed = self.prefixes.iter().map(|prefix| prefix.join("bin"));
        self.split_variable("PATH").into_iter().chain(installed).find(|programs| programs.join("vllm").is_file())
    }

    /// The built-in engine reports its device. For other backends, GPU memory usage is the only evidence.
    pub fn check_gpu_usage(&self, ready: &ReadyServer, free_mib_before: &[Option<u64>]) -> Result<(), UpError> {
        if ready.backend == "metainfer" && ready.health["spare"].is_null() {
            let is_on_gpu = ready.health["gpu"]["name"].is_string();
            return if is_on_gpu { Ok(()) } else { Err(self.create_unused_gpu_error("the model runs on the CPU")) };
        }
        if are_idle(&self.query_memory(), free_mib_before) {
            return Err(self.create_unused_gpu_error("the model is ready, and has allocated none of its memory"));
        }
        Ok(())
    }

    pub fn create_unused_gpu_error(&self, reason: &str) -> UpError {
        let gpu = self.gpus.find_largest().map_or("the GPU", |gpu| &gpu.name);
        let toolkit_hint = self.toolkit.as_ref().and_then(|found| found.as_ref().err());
        let toolkit_hint = toolkit_hint.map(|reason| format!(". The built-in engine needs NVRTC, and {reason}"));
        let (reason, toolkit_hint) = (reason.trim_end_matches('.'), toolkit_hint.unwrap_or_default());
        let message = format!("{gpu} is there and unused: {reason}{toolkit_hint}. Pass --allow-cpu to accept this");
        Step::Check.create_failure(message)
    }
}

/// Process ids do not help, since a container's differ from the driver's. If unsure, a GPU counts as used.
fn are_idle(current: &[Option<Memory>], free_mib_before: &[Option<u64>]) -> bool {
    let is_idle = |(current, before): (&Option<Memory>, &Option<u64>)| {
        current.zip(*before).is_some_and(|(Memory { total_mib, free_mib, unified, .. }, before)| {
            !unified && free_mib + MIN_USAGE_MIB > before && free_mib + RESERVED_MIB > total_mib
        })
    };
    !current.is_empty() && current.len() == free_mib_before.len() && current.iter().zip(free_mib_before).all(is_idle)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_idle_only_if_none_has_new_or_above_reserved_usage() {
        let gpu = |free_mib| Some(Memory { total_mib: 24_564, free_mib, unified: false });
        assert!(are_idle(&[gpu(24_090), gpu(24_100)], &[Some(24_100); 2]));
        assert!(!are_idle(&[gpu(24_100), gpu(23_800)], &[Some(24_100); 2]));
        assert!(!are_idle(&[gpu(9_000)], &[Some(9_000)]));
        assert!(!are_idle(&[None], &[None]));
    }
}
