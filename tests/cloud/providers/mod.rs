//! The provider clients, against mocks on loopback and compared with CompShare's SDK.

mod autodl;
pub mod compshare;
mod failures;
mod sdk;
mod secrets;
pub mod server;

use metainfer_core::cloud::provider::{Error, ErrorKind, Instance, State, Wanted};

fn parse_spec(toml: &str) -> Wanted {
    toml::from_str(toml).unwrap()
}

fn list_states(instances: &[Instance]) -> Vec<State> {
    instances.iter().map(|instance| instance.state).collect()
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, cause: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind, kind, "{error}");
    crate::assert_contains(error, cause);
}
