//! Every integration test that needs the engine, in one binary so that it is linked once.

#[cfg(target_os = "linux")]
mod agents;
mod clients;
mod command;
mod dashboard;
mod engine;
mod gates;
mod gpu;
#[cfg(all(unix, feature = "host"))]
mod host;
#[path = "../common/http.rs"]
mod http;
#[cfg(unix)]
mod knowledge;
mod learning;
#[cfg(target_os = "linux")]
mod llama_cpp;
#[path = "../common/loopback.rs"]
mod loopback;
mod preparation;
#[cfg(unix)]
#[path = "../common/program.rs"]
mod program;
#[cfg(unix)]
mod race;
mod reference;
#[cfg(unix)]
mod release;
mod request_fields;
mod server;
mod server_limits;
mod support;
mod switching;
mod timing;
mod tools;
mod tuning;
