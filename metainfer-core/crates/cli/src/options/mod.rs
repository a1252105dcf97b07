//! Groups of options, each defined once for the command line and both bindings, with one conversion to the library's.
//!
//! A field's name is the bindings' key, and its doc comment is both the flag's help and the key's documentation.
//! `#[arg(skip)]` marks a key that has no flag. A serde name that starts with `...` marks a nested group whose keys are
//! read from the same object: see `arguments` in metainfer-host.

mod cloud;
#[cfg(feature = "learn")]
mod loops;
#[cfg(feature = "engine")]
mod measure;
mod server;
pub mod values;

pub use self::cloud::{DirectoryOverride, RefreshOverrides, TunnelOverrides, UpOverrides};
#[cfg(feature = "learn")]
pub use self::loops::{
    GateOverrides, LearnOverrides, LimitOverrides, LoopOverrides, TuneOverrides, VerificationOverrides,
};
#[cfg(feature = "engine")]
pub use self::measure::{BenchOverrides, PerplexityOverrides};
pub use self::server::ServerOverrides;

/// Formats a library default for `default_value`, since `default_value_t` does not accept an `Option` field.
fn format_default(value: impl ToString) -> &'static str {
    value.to_string().leak()
}

#[cfg(all(test, feature = "learn"))]
mod tests {
    use std::time::Duration;

    use clap::{Args, Command};
    use metainfer_server::ServerOptions;
    use serde::de::DeserializeOwned;
    use serde_json::{Value, json};

    use super::*;

    /// The same options as flags and as a binding's keys.
    fn parse_both<T: Args + DeserializeOwned>(flags: &str, keys: Value) -> [T; 2] {
        let command = T::augment_args(Command::new("").no_binary_name(true).arg(clap::Arg::new("agent").long("agent")));
        let matches = command.try_get_matches_from(flags.split(' ')).unwrap();
        [T::from_arg_matches(&matches).unwrap(), serde_json::from_value(keys).unwrap()]
    }

    #[test]
    fn flags_in_mib_and_minutes_equal_keys_in_bytes_and_seconds() {
        for overrides in parse_both::<ServerOverrides>("--max-body-mib=2", json!({"max_body_bytes": 2 << 20})) {
            let mut options = ServerOptions::default();
            options.allow_keyless = true;
            overrides.apply(&mut options);
            assert_eq!((options.max_body_bytes, options.allow_keyless), (2 << 20, true));
        }
        let [flags, keys] = parse_both::<LimitOverrides>("--max-minutes=2", json!({"time_seconds": 120}));
        assert_eq!((flags.resolve(), flags.resolve().time), (keys.resolve(), Duration::from_secs(120)));
    }
}
