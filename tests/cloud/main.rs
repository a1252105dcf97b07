//! Fetching, `up`, tunnels, providers and the nomad, all on loopback.

#![cfg(target_os = "linux")]

mod fetch;
#[allow(dead_code, reason = "each test binary uses a part of it")]
#[path = "../common/http.rs"]
mod http;
#[path = "../common/loopback.rs"]
mod loopback;
mod nomad;
#[path = "../common/program.rs"]
mod program;
mod providers;
mod sshd;
mod tunnel;
mod up;

use metainfer_test_support::needs;

/// A JSON value is matched in its serialized form.
#[track_caller]
fn assert_contains(text: impl ToString, part: &str) {
    assert!(text.to_string().contains(part), "{part:?} is not in: {}", text.to_string());
}
