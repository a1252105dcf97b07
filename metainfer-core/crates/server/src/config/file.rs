//! The TOML schema of the config file.

use std::collections::BTreeMap;

use serde::Deserialize;
use toml::Spanned;

use super::document::Key;
use crate::SystemPolicy;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct File {
    #[serde(rename = "version")]
    _version: Option<u64>,
    pub listen: Key<String>,
    pub default_model: Key<String>,
    pub on_demand: Option<bool>,
    pub system: Option<SystemPolicy>,
    pub system_prompt: Option<String>,
    pub stop: Option<Vec<String>>,
    pub max_output_tokens: Key<usize>,
    pub api_key_env: Key<String>,
    pub allow_keyless: Option<bool>,
    pub allowed_hosts: Option<Vec<String>>,
    pub cors: Option<Vec<Spanned<String>>>,
    pub max_body_mib: Key<usize>,
    pub max_buffered_mib: Key<usize>,
    pub max_connections: Key<usize>,
    pub header_timeout_seconds: Key<f64>,
    pub body_timeout_seconds: Key<f64>,
    pub heartbeat_seconds: Key<f64>,
    pub drain_timeout_seconds: Key<f64>,
    pub shutdown_grace_seconds: Key<f64>,
    #[serde(default)]
    pub models: BTreeMap<Spanned<String>, Table>,
}

/// The TOML type of each kind of engine option.
#[rustfmt::skip]
macro_rules! toml_type {
    (count) => { usize };
    (number) => { usize };
    (boolean) => { bool };
    ($other:ident) => { String };
}

macro_rules! define_table {
    ($($(#[$doc:meta])* $name:ident: $field:ty = $default:expr, $kind:ident $value:tt, arg $flag:tt;)*) => {
        /// A build without the engine takes the engine's keys too, so that one file serves both.
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields, expecting = "a model's table, such as [models.NAME]")]
        pub(super) struct Table {
            pub path: Key<String>,
            pub command: Key<Vec<String>>,
            pub url: Key<String>,
            pub endpoint_file: Key<String>,
            pub engine: Key<EngineName>,
            pub vllm_args: Key<Vec<String>>,
            pub upstream_model: Key<String>,
            pub api_key_env: Key<String>,
            pub pass_env: Key<Vec<String>>,
            pub fallback: Key<String>,
            pub exclusive: Key<bool>,
            pub start_timeout_seconds: Key<f64>,
            pub silence_timeout_seconds: Key<f64>,
            pub system: Option<SystemPolicy>,
            pub system_prompt: Option<String>,
            pub stop: Option<Vec<String>>,
            pub max_output_tokens: Key<usize>,
            $(pub $name: Key<toml_type!($kind)>,)*
            pub tuned: Key<bool>,
        }

        impl Table {
            /// The name and offset of the first of the built-in engine's keys that is present.
            pub fn find_engine_key(&self) -> Option<(&'static str, usize)> {
                present_keys!(self => $($name,)* tuned).next()
            }
        }
    };
}
metainfer_options::with_engine_options!(define_table);

#[derive(Clone, Copy, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub(super) enum EngineName {
    Metainfer,
    Vllm,
}

/// The name and offset of each listed key that is present in the table.
macro_rules! present_keys {
    ($table:expr => $($key:ident),+) => {
        [$($table.$key.as_ref().map(|value| (stringify!($key), value.span().start))),+].into_iter().flatten()
    };
}
pub(super) use present_keys;

pub(super) fn get_value<T: Clone>(key: &Key<T>) -> Option<T> {
    key.as_ref().map(|value| value.get_ref().clone())
}
