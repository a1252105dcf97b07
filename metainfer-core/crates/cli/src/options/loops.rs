//! The options of `verify`, `learn` and `tune`.

use std::num::{NonZeroU32, NonZeroUsize};

use anyhow::{Result, bail};
use clap::Args;
use metainfer_learning::agent::{Agent, AgentOptions};
use metainfer_learning::evolution::{Caps, LearnOptions};
use metainfer_learning::gates::{Candidate, GateOptions};
use metainfer_learning::reference::{ReferenceOptions, Source};
use metainfer_learning::sandbox::Sandbox;
use metainfer_learning::tuning::{Goal, Settings, TuneOptions, Workload};
use metainfer_server::ServerOptions;
use serde::Deserialize;

use super::format_default;
use super::values::{FilePath, Fraction, Positive, PositiveSeconds, Seconds, parse_string, set_field, set_fields};

/// The reference and the sandbox, which the gates and both loops need.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct VerificationOverrides {
    /// A Python with torch and transformers, or its directory. Candidate servers also use it [default: PYTHON_PATH]
    #[arg(long, value_name = "PATH")]
    python: Option<FilePath>,
    /// A recording from `metainfer reference`, instead of Python. To verify a server, it may be another server's URL
    #[arg(long, value_name = "FILE|URL")]
    pub(crate) reference: Option<FilePath>,
    /// The sandbox for agents and candidates: auto, bubblewrap, landlock or off
    #[arg(long, value_name = "KIND", default_value = format_default(Sandbox::default()))]
    #[serde(default, deserialize_with = "parse_string")]
    pub sandbox: Option<Sandbox>,
}

impl VerificationOverrides {
    /// Applies the reference options to the environment's defaults.
    pub fn resolve_reference(&self) -> ReferenceOptions {
        let mut options = ReferenceOptions::from_env();
        set_field(&mut options.python, self.python.clone());
        options.source = self.reference.as_ref().map(|reference| Source::new(&reference.0));
        options
    }
}

/// The candidate that the gates verify, and their timeouts.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct GateOverrides {
    /// Verify the server that this directory's serve.sh starts, instead of the built-in engine
    #[arg(long, value_name = "DIR", conflicts_with = "url")]
    candidate: Option<FilePath>,
    /// Verify a running server. Its API key is read from METAINFER_API_KEY
    #[arg(long)]
    url: Option<String>,
    /// The timeout for the candidate to load its model
    #[arg(long = "start-timeout", value_name = "SECONDS")]
    #[arg(default_value = format_default(GateOptions::default().start_timeout.as_secs()))]
    start_timeout_seconds: Option<PositiveSeconds>,
    /// The timeout for each request or script
    #[arg(long = "request-timeout", value_name = "SECONDS")]
    #[arg(default_value = format_default(GateOptions::default().request_timeout.as_secs()))]
    request_timeout_seconds: Option<PositiveSeconds>,
}

impl GateOverrides {
    /// Applies the options to the environment's defaults. Fails if both `candidate` and `url` are set.
    pub fn resolve(self, verification: &VerificationOverrides) -> Result<(Candidate, GateOptions)> {
        let candidate = match (self.candidate, self.url) {
            (None, None) => Candidate::BuiltIn { recipes: Vec::new() },
            (Some(directory), None) => Candidate::Folder(directory.0),
            (None, Some(url)) => Candidate::Url(url),
            (Some(_), Some(_)) => bail!("`candidate` and `url` are mutually exclusive"),
        };
        let mut options = GateOptions::default();
        options.api_key = ServerOptions::from_env().api_key;
        set_field(&mut options.sandbox, verification.sandbox);
        set_field(&mut options.start_timeout, self.start_timeout_seconds);
        set_field(&mut options.request_timeout, self.request_timeout_seconds);
        Ok((candidate, options))
    }
}

/// The coding agent and the remote timeout of either loop.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct LoopOverrides {
    /// How long to retry an unreachable remote
    #[arg(long = "remote-timeout", value_name = "SECONDS")]
    #[arg(default_value = format_default(LearnOptions::default().patience.as_secs()))]
    remote_timeout_seconds: Option<Seconds>,
    /// The coding agent: claude, codex, aider or qwen, with optional arguments, or a command in which {prompt} or
    /// {prompt_file} is replaced
    #[arg(long, value_name = "NAME|COMMAND")]
    #[serde(default, deserialize_with = "parse_string")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<String>"))]
    agent: Option<Agent>,
    /// The timeout for each agent invocation
    #[arg(help = "The timeout for each agent invocation [default: 30]")]
    #[arg(long = "agent-minutes", value_name = "MINUTES", value_parser = parse_minutes, requires = "agent")]
    call_timeout_seconds: Option<PositiveSeconds>,
    /// The idle timeout for the agent's output
    #[arg(help = "The idle timeout for the agent's output [default: 10]")]
    #[arg(long = "silence-minutes", value_name = "MINUTES", value_parser = parse_minutes, requires = "agent")]
    silence_timeout_seconds: Option<PositiveSeconds>,
    /// An additional path that the agent may write, such as its credentials directory. May be repeated
    #[arg(long, value_name = "PATH", requires = "agent")]
    agent_state: Option<Vec<FilePath>>,
    /// An environment variable to pass to the agent, in addition to its provider's. May be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', requires = "agent")]
    pub(crate) agent_env: Option<Vec<String>>,
}

impl LoopOverrides {
    fn resolve_agent(&self, verification: &VerificationOverrides) -> Result<Option<AgentOptions>> {
        let Some(mut options) = self.agent.clone().map(AgentOptions::from_env) else {
            let dependents = [
                self.agent_state.as_ref().map(|_| "agent_state"),
                self.agent_env.as_ref().map(|_| "agent_env"),
                self.call_timeout_seconds.map(|_| "call_timeout_seconds"),
                self.silence_timeout_seconds.map(|_| "silence_timeout_seconds"),
            ];
            let name = dependents.into_iter().flatten().next();
            return name.map_or(Ok(None), |name| bail!("invalid `{name}`: it requires `agent`"));
        };
        self.agent_env.iter().flatten().try_for_each(|name| options.inherit_variable(name))?;
        options.state = self.agent_state.iter().flatten().map(|path| path.0.clone()).collect();
        set_field(&mut options.sandbox, verification.sandbox);
        set_field(&mut options.call_timeout, self.call_timeout_seconds);
        set_field(&mut options.silence_timeout, self.silence_timeout_seconds);
        Ok(Some(options))
    }
}

/// The limits at which the learning loop gives up.
#[derive(Args, Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct LimitOverrides {
    #[arg(skip)]
    failures: Option<NonZeroU32>,
    /// The maximum number of rounds
    #[arg(long = "max-rounds", value_name = "N", default_value = format_default(Caps::default().rounds))]
    rounds: Option<NonZeroU32>,
    /// The limit on the total time spent in rounds
    #[arg(long = "max-minutes", value_name = "N", value_parser = parse_minutes)]
    #[arg(default_value = format_default(Caps::default().time.as_secs() / 60))]
    time_seconds: Option<PositiveSeconds>,
    /// The limit on the cost in US dollars
    #[arg(help = "The limit on the agent's cost, divided among the learners", requires = "agent")]
    #[arg(long = "max-spend", value_name = "DOLLARS", value_parser = parse_dollars)]
    #[arg(default_value = format_default(Caps::default().spend))]
    spend: Option<Positive>,
}

impl LimitOverrides {
    /// Applies the options to the library's defaults.
    pub fn resolve(&self) -> Caps {
        let mut limits = Caps::default();
        set_fields!(self, limits => failures, rounds, spend);
        set_field(&mut limits.time, self.time_seconds);
        limits
    }
}

/// The options of the learning loop alone.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct LearnOverrides {
    /// Verify the model on its real weights even if a recipe covers it
    #[arg(long)]
    #[serde(default)]
    again: bool,
    /// The maximum number of agent retries per round after a failed self-test
    #[arg(long, value_name = "N", default_value = format_default(LearnOptions::default().repairs), requires = "agent")]
    repairs: Option<u32>,
    #[command(flatten)]
    #[serde(default)]
    caps: LimitOverrides,
    /// How often to check whether another machine has won
    #[arg(skip)]
    watch_interval_seconds: Option<PositiveSeconds>,
}

impl LearnOverrides {
    /// Applies the options to the environment's defaults. Fails only for an invalid option.
    pub fn resolve(&self, shared: &LoopOverrides, verification: &VerificationOverrides) -> Result<LearnOptions> {
        let mut options = LearnOptions::from_env();
        set_field(&mut options.repairs, self.repairs);
        set_field(&mut options.watch_interval, self.watch_interval_seconds);
        set_field(&mut options.patience, shared.remote_timeout_seconds);
        (options.again, options.caps) = (self.again, self.caps.resolve());
        (options.agent, options.reference) = (shared.resolve_agent(verification)?, verification.resolve_reference());
        Ok(options)
    }
}

/// The options of the tuning loop alone.
#[derive(Args, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct TuneOverrides {
    /// Stop after this many more rounds; 0 only measures the baseline [default: run until stopped]
    #[arg(long, value_name = "N")]
    rounds: Option<u32>,
    /// Your own requests, as a file of OpenAI request bodies in JSON lines [default: a short mix]
    #[arg(long, value_name = "FILE")]
    workload: Option<FilePath>,
    /// The number of concurrent requests [default: 4]
    #[arg(long, value_name = "N")]
    concurrency: Option<NonZeroUsize>,
    /// The metric to optimize: throughput or latency
    #[arg(long, default_value = format_default(Goal::default()))]
    goal: Option<Goal>,
    /// The allowed relative increase in perplexity, such as 0.02
    #[arg(help = "Allow precision changes that raise perplexity by at most this fraction: 0.02 or 2%")]
    #[arg(long, value_name = "SHARE", value_parser = parse_fraction, conflicts_with = "server")]
    quality_budget: Option<Fraction>,
    /// The settings to start from. Their names are snake_case in every language
    #[arg(help = "The settings to start from, such as threads=4,prefill_chunk=64")]
    #[arg(long, value_name = "NAME=VALUE,...", conflicts_with = "server")]
    settings: Option<Settings>,
    /// Optimize a generated server's code instead of the built-in engine's settings
    #[arg(long = "engine", requires = "agent")]
    #[serde(default)]
    server: bool,
    /// Start from the server in this directory, which is not modified [default: the server that won the race]
    #[arg(long, value_name = "DIR", requires = "server")]
    from: Option<FilePath>,
    /// Run servers that other machines of the fleet have published
    #[arg(long, requires = "server")]
    #[serde(default)]
    trust_fleet_code: bool,
    /// Stop once the agent has cost this many US dollars on this task, earlier runs included
    #[arg(long, value_name = "DOLLARS", value_parser = parse_dollars)]
    #[arg(default_value = format_default(TuneOptions::default().max_spend))]
    max_spend: Option<Positive>,
    #[arg(skip)]
    poll_interval_seconds: Option<PositiveSeconds>,
}

impl TuneOverrides {
    /// Applies the options to the environment's defaults. Fails only for an invalid option.
    pub fn resolve(self, shared: &LoopOverrides, verification: &VerificationOverrides) -> Result<TuneOptions> {
        let mut options = TuneOptions::from_env();
        let workload = self.workload.map(|file| Workload::read(file.0)).transpose()?.unwrap_or_default();
        options.workload = self.concurrency.into_iter().fold(workload, Workload::at_once);
        set_fields!(self, options => rounds, goal, settings, max_spend, from);
        set_field(&mut options.quality_budget, self.quality_budget.map(f64::from));
        set_field(&mut options.poll_interval, self.poll_interval_seconds);
        set_field(&mut options.patience, shared.remote_timeout_seconds);
        set_field(&mut options.sandbox, verification.sandbox);
        (options.server, options.trust_fleet_code) = (self.server, self.trust_fleet_code);
        (options.agent, options.reference) = (shared.resolve_agent(verification)?, verification.resolve_reference());
        Ok(options)
    }
}

fn parse_minutes(text: &str) -> Result<PositiveSeconds, &'static str> {
    let seconds = text.parse().ok().and_then(|minutes: f64| (minutes * 60.0).try_into().ok());
    seconds.ok_or("expected a number of minutes above 0")
}

fn parse_dollars(text: &str) -> Result<Positive, &'static str> {
    text.trim_start_matches('$').parse().map_err(|_| "expected a number of US dollars above 0")
}

fn parse_fraction(text: &str) -> Result<Fraction, &'static str> {
    let (number, divisor) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    let fraction = number.trim().parse().ok().and_then(|number: f64| (number / divisor).try_into().ok());
    fraction.ok_or("expected a fraction below 1, such as 0.02 or 2%")
}
