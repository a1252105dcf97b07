//! What a test needs of the machine. Without it the test is skipped, but not in CI.

use std::fmt::Display;
use std::path::PathBuf;

#[track_caller]
pub fn skip(reason: impl Display) {
    assert!(std::env::var_os("CI").is_none(), "{reason}");
    eprintln!("skipped: {reason}");
}

#[track_caller]
pub fn needed<T>(found: Option<T>, reason: impl Display) -> Option<T> {
    if found.is_none() {
        skip(reason);
    }
    found
}

/// The program or directory that `scripts/test` names in this variable.
#[track_caller]
pub fn installed(variable: &str) -> Option<PathBuf> {
    needed(std::env::var_os(variable).map(PathBuf::from), format_args!("{variable} is not set; run scripts/test"))
}
