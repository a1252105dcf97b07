//! `metainfer fetch`, against a real S3 server and a mock of COS.

mod directories;
mod faults;
pub mod mock_cos;
mod seaweed;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use self::mock_cos::MockCos;

const KEY_ID: &str = "AKIDofthetests";
const SECRET: &str = "a/secret+of-the-tests";
const WEIGHTS: &str = "model.safetensors";
/// The minimum size of one range request.
const PART_SIZE: usize = 4 << 20;

type Files = BTreeMap<String, Vec<u8>>;

/// A model with `size` bytes of weights, in which every block is distinct.
pub fn create_model(size: usize) -> Files {
    let mut block = vec![0; 65_521];
    fastrand::Rng::with_seed(8).fill(&mut block);
    let mut weights = block.repeat(size / block.len() + 1);
    weights.truncate(size);
    weights.chunks_mut(block.len()).enumerate().for_each(|(index, chunk)| chunk[0] = index as u8);
    let texts = [("config.json", r#"{"model_type": "tiny"}"#), ("说明/a b+c&d%20.md", "hello"), ("empty", "")];
    let texts = texts.map(|(name, text)| (name.to_owned(), text.into()));
    texts.into_iter().chain([(WEIGHTS.to_owned(), weights)]).collect()
}

/// A store that holds [`create_model`] of `size`, its user, and the model's files.
pub fn start_store(size: usize) -> (MockCos, User, Files) {
    let files = create_model(size);
    let cos = MockCos::with_files(&files);
    let user = cos.user();
    (cos, user, files)
}

/// Every file under `directory` except the manifest.
fn read_files(directory: &Path) -> Files {
    let files = walkdir::WalkDir::new(directory).into_iter().flatten().filter(|entry| entry.file_type().is_file());
    let read_entry =
        |path: PathBuf| (path.strip_prefix(directory).unwrap().display().to_string(), fs::read(&path).unwrap());
    files.map(|entry| read_entry(entry.into_path())).filter(|(name, _)| name != ".metainfer-fetch.json").collect()
}

fn contains(bytes: &[u8], text: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(text)
}

/// A home directory, an object store's environment variables and a model URL.
pub struct User {
    home: TempDir,
    pub variables: BTreeMap<&'static str, String>,
    pub url: String,
}

impl User {
    fn new<const N: usize>(url: &str, variables: [(&'static str, &str); N]) -> Self {
        let variables = variables.into_iter().map(|(name, value)| (name, value.to_owned())).collect();
        Self { home: tempfile::Builder::new().prefix("模型 home").tempdir().unwrap(), variables, url: url.into() }
    }

    fn output_dir(&self) -> PathBuf {
        self.home.path().join("models/tiny")
    }

    fn base_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.variables).env("HOME", self.home.path()).current_dir(self.home.path());
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    fn cache_command(&self) -> Command {
        let mut command = self.base_command(env!("CARGO_BIN_EXE_metainfer"));
        command.args(["fetch", &self.url, "--json", "--verbose"]);
        command
    }

    fn command(&self) -> Command {
        let mut command = self.cache_command();
        command.args(["--out", "models/tiny/"]);
        command
    }

    #[track_caller]
    fn assert_fetches(&self, files: &Files) -> Value {
        let fetched = parse_output(self.command().output().unwrap(), 0);
        let output_directory = self.output_dir();
        assert!(read_files(&output_directory) == *files, "it has {:?}", read_files(&output_directory).keys());
        assert_eq!(fs::read_dir(output_directory.parent().unwrap()).unwrap().count(), 1, "the staging area remains");
        fetched
    }

    #[track_caller]
    fn assert_error(&self, parts: &[&str]) {
        let error = parse_output(self.command().output().unwrap(), 1)["error"].to_string();
        assert!(parts.iter().all(|part| error.contains(part)), "{parts:?} in: {error}");
    }

    /// Asserts that the fetch fails and creates no output directory.
    #[track_caller]
    fn assert_fails(&self, parts: &[&str]) {
        self.assert_error(parts);
        assert!(!self.output_dir().exists());
    }

    /// The bytes that a killed fetch would not have to download again.
    fn journaled_bytes(&self) -> u64 {
        let parts = fs::read_dir(self.output_dir().with_file_name(".tiny.fetch/parts")).into_iter().flatten().flatten();
        let paths = parts.map(|entry| entry.path()).filter(|path| path.extension() == Some("journal".as_ref()));
        let journals = paths.filter_map(|path| serde_json::from_slice::<Value>(&fs::read(path).ok()?).ok());
        let counts = journals.flat_map(|journal| journal["arrived"].as_array().unwrap().clone());
        counts.map(|bytes| bytes.as_u64().unwrap()).sum()
    }
}

/// Asserts the exit `status` and that no credential was printed, and parses stdout as JSON.
#[track_caller]
fn parse_output(output: Output, status: i32) -> Value {
    assert_eq!(output.status.code(), Some(status), "{}", String::from_utf8_lossy(&output.stderr));
    for secret in [KEY_ID, SECRET, "Signature="] {
        assert!(!contains(&output.stdout, secret) && !contains(&output.stderr, secret));
    }
    serde_json::from_slice(&output.stdout).unwrap()
}

fn get_check_kind<'a>(fetched: &'a Value, name: &str) -> &'a Value {
    &fetched["files"].as_array().unwrap().iter().find(|file| file["name"] == name).unwrap()["checked"]
}
