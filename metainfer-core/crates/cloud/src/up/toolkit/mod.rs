//! Finds NVRTC and cuBLAS, in a toolkit or where pip and conda put them, and links them for the library path.
//! A command run over SSH has no environment activated, so common locations are searched.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use metainfer_gpu::Gpus;
use metainfer_server::CUBLAS_LINKS_DIRECTORY;

use super::UpOptions;
use super::directory::{describe_io_error, list_children};

const BUILTINS_PREFIX: &str = "libnvrtc-builtins.so.";

type Version = (u32, u32);

#[derive(Debug)]
pub(super) struct Toolkit {
    version: Version,
    /// The directory that contains NVRTC.
    libraries: PathBuf,
    /// cuBLAS of the same installation and major version.
    cublas: Option<PathBuf>,
    /// The installation's root if it has nvcc, which a child such as vLLM looks for under `CUDA_PATH`.
    pub nvcc_root: Option<PathBuf>,
}

/// Installation prefixes that may contain `lib` and `include` or `bin`, the most likely first.
pub(super) fn list_prefixes(options: &UpOptions, root: &Path) -> Vec<PathBuf> {
    let get_path_variable = |name| options.get_variable(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let mut found: Vec<_> =
        ["CUDA_PATH", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(get_path_variable).collect();
    // The Python package's own environment, and those on PATH.
    let programs = options.command.first().and_then(|program| Path::new(program).parent()).map(Path::to_owned);
    let path = options.get_variable("PATH").unwrap_or_default();
    let program_directories = programs.into_iter().chain(std::env::split_paths(&path));
    found.extend(program_directories.filter_map(|directory| Some(directory.parent()?.into())));

    let mut installs = vec![root.join("usr/local/cuda")];
    if let Some(home) = get_path_variable("HOME") {
        // Conda also lists environments on other disks here.
        let listed = fs::read_to_string(home.join(".conda/environments.txt")).unwrap_or_default();
        installs.extend(listed.lines().map(|line| PathBuf::from(line.trim())));
        installs.extend(list_children(&home));
        installs.extend([".pyenv/versions", ".virtualenvs"].iter().flat_map(|name| list_children(&home.join(name))));
    }
    installs.extend(["opt", "usr/local", "venv"].iter().flat_map(|name| list_children(&root.join(name))));
    installs.extend(["usr/local", "usr"].map(|name| root.join(name)));
    for install in installs {
        let environments = list_children(&install.join("envs"));
        found.extend([install].into_iter().chain(environments));
    }
    let mut seen = HashSet::new();
    found.retain(|prefix| prefix.is_absolute() && prefix.is_dir() && seen.insert(prefix.clone()));
    found
}

impl Toolkit {
    /// Returns the first toolkit compatible with `gpus`, preferring one with cuBLAS. The error lists why each candidate
    /// was rejected, and a hint.
    pub fn find(prefixes: &[PathBuf], gpus: &Gpus) -> Result<Self, String> {
        let full_toolkits = prefixes.iter().filter_map(|prefix| Self::find_in_prefix(prefix));
        let wheels =
            prefixes.iter().flat_map(|prefix| list_site_packages(prefix)).flat_map(|site| Self::find_in_wheels(&site));
        let driver = gpus.cuda.as_deref().and_then(parse_version);
        let (mut rejections, mut without_cublas) = (Vec::new(), None);
        for toolkit in full_toolkits.chain(wheels) {
            match toolkit.find_incompatibility(driver, gpus) {
                Some(reason) => rejections.push(format!("{} {reason}", toolkit.libraries.display())),
                None if toolkit.cublas.is_some() => return Ok(toolkit),
                None => without_cublas = without_cublas.or(Some(toolkit)),
            }
        }
        without_cublas.ok_or_else(|| {
            let found = if rejections.is_empty() { "none was found".to_owned() } else { rejections.join(", and ") };
            let hint = match driver {
                Some((..12, _)) => "update the driver to one for CUDA 12".to_owned(),
                _ => {
                    let minor = driver.filter(|&(major, _)| major == 12).map_or(9, |(_, minor)| minor);
                    let wheels = ["cuda-nvrtc", "cublas"].map(|name| format!("'nvidia-{name}-cu12<12.{}'", minor + 1));
                    format!("run: pip install {}", wheels.join(" "))
                }
            };
            format!("{found}; {hint}")
        })
    }

    /// The message to show if the installation has no cuBLAS.
    pub fn get_cublas_warning(&self) -> Option<String> {
        let package = if self.version.0 == 12 { "nvidia-cublas-cu12" } else { "nvidia-cublas" };
        let problem = format!("cuBLAS was not found with NVRTC in {}", self.libraries.display());
        self.cublas.is_none().then(|| format!("{problem}, so prefill may be slower; run: pip install {package}"))
    }

    fn find_in_prefix(prefix: &Path) -> Option<Self> {
        let libraries =
            ["lib64", "lib", &format!("lib/{}-linux-gnu", std::env::consts::ARCH)].map(|name| prefix.join(name));
        let toolkit = libraries.iter().find_map(|directory| Self::from_directories(directory, directory))?;
        Some(Self { nvcc_root: prefix.join("bin/nvcc").is_file().then(|| prefix.to_owned()), ..toolkit })
    }

    /// CUDA 12 has one directory per wheel, and CUDA 13 one for all.
    fn find_in_wheels(site: &Path) -> Vec<Self> {
        let layouts = [["cuda_nvrtc", "cublas"], ["cu13", "cu13"]];
        let directories = layouts.map(|names| names.map(|name| site.join(format!("nvidia/{name}/lib"))));
        directories.iter().filter_map(|[nvrtc, cublas]| Self::from_directories(nvrtc, cublas)).collect()
    }

    /// Only the file name of `libnvrtc-builtins` contains the minor version.
    fn from_directories(nvrtc_directory: &Path, cublas_directory: &Path) -> Option<Self> {
        let names = fs::read_dir(nvrtc_directory).ok()?.flatten().map(|entry| entry.file_name());
        let version = names.filter_map(|name| parse_version(name.to_str()?.strip_prefix(BUILTINS_PREFIX)?)).max()?;
        let cublas = Some(cublas_directory.join(format!("libcublas.so.{}", version.0))).filter(|path| path.is_file());
        Some(Self { version, libraries: nvrtc_directory.to_owned(), cublas, nvcc_root: None })
            .filter(|toolkit| toolkit.get_nvrtc_path().is_file())
    }

    fn get_nvrtc_path(&self) -> PathBuf {
        // CUDA 11 kept one name from 11.2 on.
        let name = if self.version.0 == 11 { "11.2".to_owned() } else { self.version.0.to_string() };
        self.libraries.join(format!("libnvrtc.so.{name}"))
    }

    fn find_incompatibility(&self, driver: Option<Version>, gpus: &Gpus) -> Option<String> {
        let (major, minor) = self.version;
        let has_legacy_gpu =
            gpus.cards.iter().any(|gpu| gpu.compute_capability.is_some_and(|capability| capability < (7, 5)));
        let reason = if major < 12 {
            "which is older than 12.0".to_owned()
        } else if let Some((major, minor)) = driver.filter(|&driver| driver < self.version) {
            format!("which is newer than the driver's {major}.{minor}")
        } else if major > 12 && has_legacy_gpu {
            "which no longer supports this GPU".to_owned()
        } else {
            return None;
        };
        Some(format!("has NVRTC {major}.{minor}, {reason}"))
    }

    /// Recreates `directory`, and returns its subdirectories that belong on the library path.
    pub fn link(&self, directory: &Path) -> Result<Vec<PathBuf>, String> {
        let (nvrtc_links, cublas_links) = (directory.join("lib"), directory.join(CUBLAS_LINKS_DIRECTORY));
        let create_links = || {
            if directory.exists() {
                fs::remove_dir_all(directory)?;
            }
            // The engine tries unversioned names first, and those do not shadow another program's own libraries.
            fs::create_dir_all(&nvrtc_links)?;
            symlink(&self.get_nvrtc_path(), &nvrtc_links.join("libnvrtc.so"))?;
            let builtins = format!("{BUILTINS_PREFIX}{}.{}", self.version.0, self.version.1);
            symlink(&self.libraries.join(&builtins), &nvrtc_links.join(builtins))?;
            let Some(cublas) = &self.cublas else { return Ok(vec![nvrtc_links]) };
            fs::create_dir(&cublas_links)?;
            symlink(cublas, &cublas_links.join("libcublas.so"))?;
            // The dynamic loader looks for this dependency beside the link, not beside its target.
            let dependency = format!("libcublasLt.so.{}", self.version.0);
            symlink(&cublas.with_file_name(&dependency), &cublas_links.join(dependency))?;
            Ok(vec![nvrtc_links, cublas_links])
        };
        create_links().map_err(describe_io_error("link CUDA into", directory))
    }
}

fn list_site_packages(prefix: &Path) -> Vec<PathBuf> {
    let is_python =
        |path: &PathBuf| path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"python3"));
    let pythons = list_children(&prefix.join("lib")).into_iter().filter(is_python);
    pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name))).collect()
}

fn parse_version(text: &str) -> Option<Version> {
    let mut parts = text.split('.').map(str::parse);
    Some((parts.next()?.ok()?, parts.next()?.ok()?))
}

fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, link);
    #[cfg(not(unix))]
    fs::hard_link(target, link)
}

#[cfg(all(test, unix))]
mod tests;
