//! The tests that need no engine, so that they also run against a gateway-only build.

#[cfg(unix)]
mod availability;
mod blocking_upstream;
#[cfg(target_os = "linux")]
mod child;
mod clients;
#[cfg(unix)]
mod endpoint;
#[path = "../common/http.rs"]
mod http;
#[cfg(target_os = "linux")]
mod loading;
#[allow(dead_code, reason = "each test binary uses a part of it")]
#[path = "../common/loopback.rs"]
mod loopback;
mod model_names;
mod protocols;
use metainfer_test_support::needs;
mod policy;
#[cfg(target_os = "linux")]
#[path = "../common/program.rs"]
mod program;
mod raw_prompts;
mod remote_client;
mod request_fields;
mod scripts;
mod serving;
mod stop_strings;
mod support;
mod switching;
mod upstream;
