use super::*;
use crate::SystemPolicy;

const EXAMPLE: &str = include_str!("../../../../../examples/metainfer.toml");
const REMOTE: &str = "[models.a]\nurl = \"http://127.0.0.1:1\"\n";

fn read(text: &str) -> Result<Config, ConfigError> {
    let variables = |name: &str| match name {
        "METAINFER_API_KEY" | "SPARE_KEY" => Some(format!("secret-of-{name}")),
        "SPACED" => Some("secret words".to_owned()),
        "HOME" => Some("/home/somebody".to_owned()),
        _ => None,
    };
    Config::from_text(text, "/etc/模型", variables)
}

#[test]
#[cfg(feature = "engine")]
fn example_parses_in_model_order_and_redacts_keys() {
    let config = read(EXAMPLE).unwrap();
    assert_eq!(config.model_names().collect::<Vec<_>>(), ["mother", "coder", "big", "rented", "spare"]);
    assert_eq!(config.server.api_key.as_ref().unwrap().secret(), "secret-of-METAINFER_API_KEY");
    assert_eq!(config.models[0].settings.options.precision, metainfer_engine::Precision::Int8);
    assert_eq!(config.models[0].settings.chosen, ["precision"]);
    assert_eq!(config.models[3].fallback, Some(4));
    assert!(!format!("{config:?}").contains("secret"));
}

#[test]
fn error_names_key_and_line_without_secrets() {
    for (text, line, cause) in [
        ("\n# a comment\ndefualt_model = \"a\"\nREMOTE", 3, "unknown key `defualt_model`"),
        ("REMOTE\nfalback = \"b\"", 4, "unknown key `falback`"),
        ("REMOTE\napi_key = \"secret\"", 4, "name that in `api_key_env`"),
        ("version = 2\nnew_key = 1\nREMOTE", 1, "line 1: `version` is 2"),
        ("listen = \"8000\"\nREMOTE", 1, "`listen`: it must be a host and a port"),
        ("[models.a]\ncommand = 'vllm --api-key sk'", 2, "`command`: it must be a list"),
        ("stop = [\n7]\nREMOTE", 2, "line 2: it must be text in quotes"),
        ("[models.a]\nurl = 'secret.example'", 2, "line 2: `url` must start with http://"),
        ("[models.a]\ncommand = ['x', '{path}']", 2, "line 2: `command` uses {path}"),
        ("on_demand = \"yes\"\nREMOTE", 1, "`on_demand`: it must be true or false"),
        ("max_body_mib = -1\nREMOTE", 1, "`max_body_mib`: it must be a whole number"),
        ("[models]\na = \"https://me:secret@gpu.example\"", 2, "`a`: it must be a model's table"),
        ("system = \"drop\"\nREMOTE", 1, "`system`: unknown variant `drop`"),
        ("cors = [\n\"*\",\n\"portal.example\"]\nREMOTE", 3, "nor an origin"),
        ("max_connections = 0\nREMOTE", 1, "`max_connections`: it must be more than 0"),
        ("heartbeat_seconds = nan\nREMOTE", 1, "`heartbeat_seconds`: it must be from"),
        ("default_model = \"b\"\nREMOTE", 1, "there is no model `b`; there are: a"),
        ("api_key_env = \"UNSET\"\nREMOTE", 1, "UNSET is not set"),
        ("api_key_env = \"sk-secret\"\nREMOTE", 1, "not the key"),
        ("api_key_env = \"SPACED\"\nREMOTE", 1, "no spaces"),
        ("api_key_env = secret\nREMOTE", 1, "`api_key_env`: "),
        ("REMOTE\nfallback = \" A \"", 4, "its own fallback"),
        ("REMOTE\ncommand = [\"x\"]", 4, "`command` and `url` cannot both"),
        ("REMOTE\nprecision = \"int8\"", 4, "`precision` is only for the built-in engine"),
        ("REMOTE\nexclusive = true", 4, "runs on this machine"),
        ("REMOTE\n[models.A]\nurl = \"http://127.0.0.1:2\"", 4, "are one name"),
        ("REMOTE\n[models.b]", 4, "`b` needs `path`"),
        ("[models.a]\nurl = \"ftp://x\"", 2, "`url` is not a URL"),
        ("[models.a]\ncommand = []", 2, "`command` is empty"),
        ("[models.qwen2.5]\nurl = \"http://127.0.0.1:1\"", 1, "needs quotes"),
    ] {
        let error = read(&text.replace("REMOTE", REMOTE)).unwrap_err();
        let message = error.to_string();
        assert!(
            error.line == Some(line) && message.contains(cause) && !message.contains("secret"),
            "{text}\n{message}"
        );
        assert!(message.starts_with(&format!("the config, line {line}: ")), "{message}");
    }
    assert!(read("").unwrap_err().to_string().contains("no model"));
}

#[test]
fn parses_file_saved_on_windows() {
    let text = format!("listen = \"[::1]:9\"\nheartbeat_seconds = 2\nsystem_prompt = '''\n你是\n助手'''\n{REMOTE}");
    let windows = read(&format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    assert_eq!(format!("{windows:?}"), format!("{:?}", read(&text).unwrap()));
    assert_eq!((windows.server.system_prompt.unwrap(), windows.server.port), ("你是\n助手".to_owned(), 9));
}

#[test]
fn a_models_table_overrides_the_policy_key_by_key() {
    let text = format!("system = \"replace\"\nsystem_prompt = \"P\"\nstop = [\"x:\"]\n{REMOTE}system = \"prepend\"");
    let config = read(&text).unwrap();
    let policy = config.models[0].policy(&config.server);
    assert_eq!((policy.system, policy.system_prompt.unwrap()), (SystemPolicy::Prepend, "P".to_owned()));
    assert_eq!(policy.stop, ["x:"]);
}

#[test]
fn child_inherits_only_its_own_key() {
    let text = "api_key_env = \"METAINFER_API_KEY\"\n[models.a]\ncommand = [\"x\"]\napi_key_env = \"SPARE_KEY\"\n\
                [models.b]\ncommand = [\"x\"]";
    let config = read(text).unwrap();
    assert_eq!(config.models[0].hidden_variables, ["METAINFER_API_KEY"]);
    assert_eq!(config.models[1].hidden_variables, ["SPARE_KEY", "METAINFER_API_KEY"]);
}

#[test]
#[cfg(unix)]
fn path_is_relative_to_config_directory_unless_it_is_a_hub_id() {
    let location =
        |path| read(&format!("[models.a]\ncommand = [\"x\"]\npath = {path:?}")).unwrap().models[0].location();
    for (path, expected) in [
        ("mother", "/etc/模型/mother"),
        ("/srv", "/srv"),
        ("~/m", "/home/somebody/m"),
        ("owner/name", "owner/name"),
        ("owner/name@refs/pr/1", "owner/name@refs/pr/1"),
        ("a/b/c@1", "/etc/模型/a/b/c@1"),
    ] {
        assert_eq!(location(path).unwrap(), expected);
    }
    let directory = tempfile::tempdir().unwrap();
    let config = Config::from_text("[models.a]\ncommand = [\"x\"]\npath = \"models/m\"", &directory, |_| None).unwrap();
    std::fs::create_dir_all(directory.path().join("models/m")).unwrap();
    assert_eq!(Path::new(&config.models[0].location().unwrap()), directory.path().join("models/m"));
}

#[test]
fn corrupt_file_parses_or_reports_a_valid_line() {
    let mut random = fastrand::Rng::with_seed(7);
    let characters: Vec<char> = "\"'[]{}=.,#\n\\ 0-a模\u{feff}".chars().collect();
    for _ in 0..1000 {
        let mut text: Vec<char> = EXAMPLE.chars().collect();
        for _ in 0..random.usize(1..4) {
            let start = random.usize(..text.len());
            let end = text.len().min(start + random.usize(..12));
            text.splice(start..end, random.choice(characters.iter().copied()));
        }
        let text = String::from_iter(text);
        match read(&text) {
            Ok(config) => assert!(config.default_model < config.models.len()),
            Err(error) => assert!(error.line.is_none_or(|line| line <= text.lines().count() + 1), "{error}"),
        }
    }
}
