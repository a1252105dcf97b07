//! Which of the user's environment variables and files an untrusted program may see.

use std::path::{Path, PathBuf};
use std::{env, fs};

use metainfer_util::home;
use metainfer_util::variables::{has_secret_word, matches_variable};

/// The locale, toolchain paths and hardware settings. A trailing `*` matches any suffix.
const TOOLCHAIN_VARIABLES: &str = "PATH LANG TZ USER LOGNAME LD_LIBRARY_PATH LIBRARY_PATH CPATH PKG_CONFIG_PATH CC CXX \
    VIRTUAL_ENV CONDA_PREFIX PYENV_VERSION PYTHONUSERBASE CARGO_HOME RUSTUP_HOME RUSTUP_TOOLCHAIN GOROOT JAVA_HOME \
    TORCH_CUDA_ARCH_LIST LC_* CUDA_* NVIDIA_* NCCL_* HIP_* HSA_* ROCM_* ROCR_* VK_* OMP_* MKL_* OPENBLAS_* PYTORCH_*";
/// What a program needs besides, if it runs in the user's home directory and has the network.
const SESSION_VARIABLES: &str = "HOME SHELL TERM TMPDIR XDG_CONFIG_HOME XDG_DATA_HOME XDG_STATE_HOME PYTHON_PATH \
    PYTHONPATH PYTHONHOME PYENV_ROOT NODE_OPTIONS NODE_PATH NVM_DIR VOLTA_HOME ASDF_DIR ASDF_DATA_DIR SSL_CERT_FILE \
    SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE HTTP_PROXY HTTPS_PROXY ALL_PROXY NO_PROXY \
    http_proxy https_proxy all_proxy no_proxy";
/// Relative to the home directory, in addition to every dotfile there.
const HOME_CREDENTIALS: &str = ".ssh .gnupg .aws .azure .kube .docker .config .claude .codex .qwen .aider .gemini \
    .password-store .huggingface .local/share/keyrings .cargo/credentials .cargo/credentials.toml \
    .cache/huggingface/token .cache/huggingface/stored_tokens .modelscope/credentials .aliyun .tccli .tencentcloud \
    .ucloud .metainfer/up/key";
/// The names in `HOME_CREDENTIALS` that belong to coding agents.
const AGENT_NAMES: [&str; 5] = ["claude", "codex", "qwen", "aider", "gemini"];
/// Further programs that are no agents, and whose `~/.NAME`, `~/.NAME.*` or `~/.config/NAME` may hold credentials.
const CREDENTIAL_OWNERS: &str = "env dotenv direnv envrc netrc npmrc pypirc pgpass my s3cfg boto cos coscli git gh \
    glab hub hf gcloud gsutil az oci doctl heroku fly flyctl modal runpod vastai sky ssh sshpass mosh podman \
    containers nerdctl singularity apptainer enroot lxc incus helm kubectl rclone mc op sops age vault doppler \
    infisical terraform pulumi ansible wandb kaggle ngrok cloudflared frp npm pnpm yarn bun deno pip pipx uv pypoetry \
    conda mamba nix gem gradle fish zsh bash systemd compshare autodl";
/// A variable that relocates credentials, and their path relative to its value.
const RELOCATED_CREDENTIALS: [(&str, &str); 9] = [
    ("HF_HOME", "token"),
    ("HF_HOME", "stored_tokens"),
    ("HF_TOKEN_PATH", ""),
    ("XDG_CACHE_HOME", "huggingface/token"),
    ("XDG_CACHE_HOME", "huggingface/stored_tokens"),
    ("XDG_CONFIG_HOME", ""),
    ("AWS_SHARED_CREDENTIALS_FILE", ""),
    ("KUBECONFIG", ""),
    (home::VARIABLE, "up/key"),
];
/// The systemd units' environment files, and the usual key files of the working directory.
const OTHER_CREDENTIALS: [&str; 5] = [
    "/etc/metainfer/nomad.env",
    "/etc/metainfer/gateway.env",
    "/etc/metainfer/tunnel.env",
    ".env",
    "inference-endpoint.json",
];

/// Whether a candidate server inherits this variable.
pub(crate) fn is_toolchain_variable(name: &str) -> bool {
    matches_variable(TOOLCHAIN_VARIABLES, name) && !has_secret_word(name)
}

/// Whether agents and the team's scripts inherit this variable.
pub(crate) fn is_session_variable(name: &str) -> bool {
    is_toolchain_variable(name) || matches_variable(SESSION_VARIABLES, name)
}

/// Whether the settings named after `program` hold credentials that are not a coding agent's own.
pub(crate) fn owns_other_credentials(program: &str) -> bool {
    let directories = HOME_CREDENTIALS.split(' ').filter_map(|path| path.split('/').next()?.strip_prefix('.'));
    let mut names = directories.filter(|name| !AGENT_NAMES.contains(name)).chain(CREDENTIAL_OWNERS.split(' '));
    let stem = program.split('.').next().unwrap_or_default();
    stem.is_empty() || names.any(|name| name == stem)
}

/// The existing files and directories that may hold credentials. Keys also end up in `.bashrc` and shell histories.
pub(crate) fn find_credentials(user_home: Option<&Path>) -> Vec<PathBuf> {
    let entries = user_home.into_iter().flat_map(fs::read_dir).flatten().flatten();
    let dotfiles = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"."));
    let files = dotfiles.map(|entry| entry.path()).chain(OTHER_CREDENTIALS.map(PathBuf::from));
    let in_home = user_home.into_iter().flat_map(|home| HOME_CREDENTIALS.split(' ').map(|path| home.join(path)));
    let relocated = RELOCATED_CREDENTIALS.into_iter().filter_map(|(name, relative_path)| {
        let base = home::path_in(env::var_os(name).as_ref(), user_home)?;
        Some(if relative_path.is_empty() { base } else { base.join(relative_path) })
    });
    let known = in_home.chain(relocated).filter(|path| path.is_file() || path.is_dir() && Some(&**path) != user_home);
    files.filter(|path| path.is_file()).chain(known).collect()
}
