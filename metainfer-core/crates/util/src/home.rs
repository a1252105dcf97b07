//! The user's home directory in paths, and MetaInfer's own. Only the `from_env` constructors read the environment.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

const DEFAULT_DIRECTORY: &str = ".metainfer";
pub const VARIABLE: &str = "METAINFER_HOME";

/// Service files, `.env` files and configs leave `~` unexpanded.
pub fn expanded(path: PathBuf, user_home: Option<&Path>) -> PathBuf {
    let inside = user_home.zip(path.strip_prefix("~").ok()).map(|(home, rest)| home.join(rest));
    inside.unwrap_or(path)
}

/// The path in a variable's value, unless that is unset or empty.
pub fn path_in(value: Option<&OsString>, user_home: Option<&Path>) -> Option<PathBuf> {
    Some(expanded(value.filter(|value| !value.is_empty())?.into(), user_home))
}

/// The directory that [`VARIABLE`]'s value names, or else `~/.metainfer`.
pub fn own(value: Option<&OsString>, user_home: Option<&Path>) -> Option<PathBuf> {
    path_in(value, user_home).or_else(|| Some(user_home?.join(DEFAULT_DIRECTORY)))
}

/// A directory in [`own`]. A user with no home has it under the current directory.
pub fn get_directory_from_env(name: &str) -> PathBuf {
    let directory = own(env::var_os(VARIABLE).as_ref(), env::home_dir().as_deref());
    directory.unwrap_or_else(|| DEFAULT_DIRECTORY.into()).join(name)
}
