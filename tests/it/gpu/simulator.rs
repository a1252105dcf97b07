//! Runs `metainfer` on the CUDA simulator, and the same checkpoint on the CPU's reference kernels.

use std::fs;
use std::process::Stdio;

use super::*;

pub const SCRIPT_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/simulate-cuda");
/// The simulator finds a compiled kernel by its source text, which is stable only once the engine has cached it.
const CACHE_DIRECTORY: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/simulator-cache");

/// Environment variables, by name and value.
pub type Variables<'a> = &'a [(&'a str, &'a str)];

/// Wraps `inner` in the simulator's script. `variables` override the environment of `inner`.
pub fn create_simulated_command(inner: &Command, variables: Variables<'_>) -> Command {
    let mut command = Command::new(SCRIPT_PATH);
    command.arg(inner.get_program()).args(inner.get_args()).args(["--packed-cache", CACHE_DIRECTORY]);
    for (name, value) in inner.get_envs() {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
    command.env_remove("CUDA_VISIBLE_DEVICES").env_remove("METAINFER_GPU_DISABLE").envs(variables.iter().copied());
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    command
}

/// A `metainfer serve` process, whose stderr and driver calls are written to files.
pub struct Server {
    _process: Process,
    pub client: Client,
    log_directory: TempDir,
}

/// The tokens of one choice, with their log-probabilities.
#[derive(Debug, Default)]
pub struct ScoredTokens {
    pub ids: Vec<u32>,
    pub logprobs: Vec<f64>,
}

impl ScoredTokens {
    /// Appends the tokens of a choice or of a stream's chunk. The first token of an echoed prompt gets NaN.
    pub fn append_choice(&mut self, choice: &Value) {
        let list_field = |name: &str| choice["logprobs"][name].as_array().into_iter().flatten();
        let parse_id = |name: &Value| name.as_str().unwrap().strip_prefix("token_id:").unwrap().parse::<u32>().unwrap();
        self.ids.extend(list_field("tokens").map(parse_id));
        self.logprobs.extend(list_field("token_logprobs").map(|value| value.as_f64().unwrap_or(f64::NAN)));
    }

    pub fn parse_choices(response: &Value) -> Vec<Self> {
        let parse_choice = |choice| {
            let mut tokens = Self::default();
            tokens.append_choice(choice);
            tokens
        };
        response["choices"].as_array().unwrap().iter().map(parse_choice).collect()
    }

    #[track_caller]
    pub fn assert_matches(&self, expected: &Self, tolerance: f64, case: &str) {
        assert!(!self.ids.is_empty() && self.ids.len() == self.logprobs.len(), "{case}: {self:?}");
        assert_eq!(self.ids, expected.ids, "{case}");
        for (index, (actual, expected)) in self.logprobs.iter().zip(&expected.logprobs).enumerate() {
            let is_close = (actual - expected).abs() <= tolerance;
            assert!(is_close, "{case}: token {index} has log-probability {actual}, expected {expected}");
        }
    }
}

/// A greedy completion request with log-probabilities, unless `fields` say otherwise.
pub fn create_request(prompt: Value, fields: Value) -> Value {
    let defaults = json!({
        "prompt": prompt, "max_tokens": 6, "temperature": 0, "ignore_eos": true, "logprobs": 1,
        "return_tokens_as_token_ids": true,
    });
    merge_json(defaults, fields)
}

pub fn create_prompt(seed: u64, length: usize, vocabulary_size: u32) -> Vec<u32> {
    let mut generator = fastrand::Rng::with_seed(seed);
    (0..length).map(|_| generator.u32(..vocabulary_size)).collect()
}

impl Server {
    pub fn start_simulated(model: &Path, flags: &[&str], variables: Variables<'_>) -> Self {
        let mut command = metainfer("serve", model);
        Self::start(create_simulated_command(command.args(["--device", "cuda"]).args(flags), variables))
    }

    /// Without prefix reuse or speculation, so that its outputs do not depend on either.
    pub fn start_reference(model: &Path, precision: &str) -> Self {
        let mut command = metainfer("serve", model);
        command.args(["--device", "cpu", "--kernels", "reference", "--threads", "1", "--precision", precision]);
        command.args(["--no-prefix-reuse", "--speculate", "0", "--packed-cache", "off"]);
        Self::start(command)
    }

    fn start(mut command: Command) -> Self {
        let log_directory = tempfile::tempdir().unwrap();
        command.stderr(fs::File::create(log_directory.path().join("stderr")).unwrap());
        let (process, client) = Process::serve(command.env("CUDA_SIMULATOR_LOG", log_directory.path().join("calls")));
        Self { _process: process, client, log_directory }
    }

    #[track_caller]
    pub fn post_completion(&self, request: &Value) -> Value {
        self.client.post("/v1/completions", request).json()
    }

    /// The log-probabilities of `ids` as a continuation of `prompt`.
    pub fn score_tokens(&self, prompt: &[u32], ids: &[u32]) -> ScoredTokens {
        let request = create_request(json!([prompt, ids].concat()), json!({"echo": true, "max_tokens": 0}));
        let mut all = ScoredTokens::parse_choices(&self.post_completion(&request)).remove(0);
        ScoredTokens { ids: all.ids.split_off(prompt.len()), logprobs: all.logprobs.split_off(prompt.len()) }
    }

    /// Completes `prompt`, and compares the result with the reference kernels on `model` at `precision`.
    #[track_caller]
    pub fn assert_matches_reference(&self, model: &Path, precision: &str, prompt: &[u32], tolerance: f64, case: &str) {
        let actual = ScoredTokens::parse_choices(&self.post_completion(&create_request(json!(prompt), json!({}))));
        let expected = Self::start_reference(model, precision).score_tokens(prompt, &actual[0].ids);
        actual[0].assert_matches(&expected, tolerance, case);
    }

    pub fn get_metric(&self, name: &str) -> usize {
        let metrics = self.client.get("/metrics").body;
        let line = metrics.lines().find(|line| line.split(['{', ' ']).next() == Some(name)).expect(&metrics);
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// How many driver calls in the simulator's log start with `prefix`.
    pub fn count_calls(&self, prefix: &str) -> usize {
        let calls = read_file(self.log_directory.path().join("calls"));
        calls.lines().filter(|call| call.starts_with(prefix)).count()
    }

    pub fn read_stderr(&self) -> String {
        read_file(self.log_directory.path().join("stderr"))
    }

    /// The self-check replaces a faulty kernel, so correct output alone does not show that the fast kernels work.
    #[track_caller]
    pub fn assert_no_warnings(&self) {
        let stderr = self.read_stderr();
        assert!(!["WARN", "self-check", "CUDA simulator"].iter().any(|text| stderr.contains(text)), "{stderr}");
    }
}
