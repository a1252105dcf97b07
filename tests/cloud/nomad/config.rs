//! Parsing and validation of the nomad's config.

use std::time::Duration;

use metainfer_core::cloud::nomad::{Config, NomadError};

const VALID_CONFIG: &str = "provider = \"CompShare\"\nmax_price = 2\nbinary = \"m\"\nserver_config = \"s\"\nidle_minutes = 1.5\n\n\
                    [wanted]\ngpus = [\"4090\"]\n";

fn parse_config(text: &str) -> Result<Config, NomadError> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("nomad.toml"), text).unwrap();
    Config::from_file(directory.path().join("nomad.toml"))
}

#[test]
fn parses_bom_and_crlf() {
    let config = parse_config(&format!("\u{feff}{}", VALID_CONFIG.replace('\n', "\r\n"))).unwrap();
    assert_eq!((config.rules.max_price, config.rules.idle_timeout), (2.0, Some(Duration::from_secs(90))));
    assert!(!config.rules.delete_first && !config.rules.allow_unknown_price);
    assert!(config.state_dir.is_absolute() && config.state_dir.ends_with("nomad.state"));
    assert_eq!(config.wanted.gpus, ["4090"]);
}

#[test]
fn parses_example_config() {
    let config = Config::from_file(concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/nomad.toml")).unwrap();
    assert!(!config.wanted.gpus.is_empty());
}

#[test]
fn errors_name_the_line_and_omit_the_value() {
    for (from, to, expected) in [
        ("max_price", "max_prise", "line 2: unknown key `max_prise`"),
        ("gpus", "gpu", "line 8: unknown key `gpu`"),
        ("max_price = 2", "", "line 1: a `provider` needs `max_price`"),
        ("= 2", "= \"hunter2\"", "line 2: it must be a number"),
        ("= 2", "= nan", "line 2: it must be a number from"),
        ("[\"4090\"]", "\"hunter2\"", "line 8: it must be a list"),
        ("[\"4090\"]", "[4090]", "line 8: it must be text in quotes"),
        ("\"m\"", "“hunter2”", "line 3"),
        ("CompShare", "hunter2", "line 1: `provider` must be"),
        ("provider = \"CompShare\"", "", "line 2: `max_price` needs a `provider`"),
        ("binary = \"m\"", "", "`binary` is missing"),
        ("\"m\"", "\"~/m\"", "line 3: `~` is not expanded"),
        ("idle_minutes = 1.5", "password = \"hunter2\"", "line 5: unknown key `password`"),
        ("idle_minutes = 1.5", "pass_env = [\"KEY=hunter2\"]", "line 5: `pass_env` takes the names"),
        ("idle_minutes = 1.5", "version = 2\nnew = 1", "line 5: `version` is 2"),
    ] {
        let error = parse_config(&VALID_CONFIG.replace(from, to)).unwrap_err().to_string();
        assert!(error.contains(expected) && error.contains("nomad.toml") && !error.contains("hunter2"), "{error}");
    }
}
