//! SSH login options.

use std::path::PathBuf;

use metainfer_util::home;

use crate::Password;

/// Read from the user's environment, and set in that of `ssh`.
pub(crate) const PASSWORD_VARIABLE: &str = "METAINFER_SSH_PASSWORD";

/// SSH login options. With no key and no password, ssh's default keys and agent are tried.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SshOptions {
    /// The directory of pinned host keys, one file per instance. It is created if missing.
    pub folder: PathBuf,
    /// The name that the host key is pinned under, such as a provider's instance id. By default, the host and port.
    pub instance: Option<String>,
    /// A private key file. It overrides the target's `-i`.
    pub key: Option<PathBuf>,
    /// The password, tried after the key. A trailing line ending is removed.
    pub password: Option<Password>,
}

impl SshOptions {
    /// No key, no password and no instance name.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), instance: None, key: None, password: None }
    }

    /// Pins host keys in `ssh` under `METAINFER_HOME` (default `~/.metainfer`), and reads `METAINFER_SSH_PASSWORD`.
    pub fn from_env() -> Self {
        let password = std::env::var_os(PASSWORD_VARIABLE).filter(|value| !value.is_empty());
        let password = password.map(|text| Password::new(text.to_string_lossy()));
        Self { password, ..Self::new(home::get_directory_from_env("ssh")) }
    }
}
