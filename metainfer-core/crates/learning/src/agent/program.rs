//! Parses an agent's command line.

use std::path::Path;
use std::str::FromStr;

use super::AgentError;
use super::presets::Preset;

const PROMPT: &str = "{prompt}";
const PROMPT_FILE: &str = "{prompt_file}";

/// `claude`, `codex`, `aider` or `qwen`, perhaps with more arguments (`aider --model openai/x`), or any command.
///
/// The text is split into words as a shell would, but no shell runs it. In a command, `{prompt}`, `{prompt_file}`,
/// `{role}`, `{desk}` and `{model}` are replaced. With neither of the first two, the prompt is on stdin.
///
/// It displays as the program's name alone, since an argument may be a key.
#[derive(Clone, PartialEq, Eq, derive_more::Debug, derive_more::Display)]
#[debug("Agent({self})")]
#[display("{}", Path::new(program).file_name().unwrap_or(program.as_ref()).display())]
pub struct Agent {
    pub(super) program: String,
    pub(super) arguments: Vec<String>,
}

impl Agent {
    /// The preset that matches the program's name, even if the user supplied the whole command line.
    pub(super) fn get_preset(&self) -> Option<Preset> {
        self.to_string().parse().ok()
    }

    pub(super) fn takes_prompt_as_argument(&self) -> bool {
        self.arguments.iter().any(|word| word.contains(PROMPT) || word.contains(PROMPT_FILE))
    }

    /// Substitutes `values` for `{prompt}`, `{prompt_file}`, `{role}`, `{desk}` and `{model}`, in a single pass.
    pub(super) fn expand_arguments(&self, values: [&str; 5]) -> Vec<String> {
        let names = [PROMPT, PROMPT_FILE, "{role}", "{desk}", "{model}"];
        let names = aho_corasick::AhoCorasick::new(names).expect("five short patterns fit");
        self.arguments.iter().map(|word| names.replace_all(word, &values)).collect()
    }
}

impl FromStr for Agent {
    type Err = AgentError;

    fn from_str(text: &str) -> Result<Self, AgentError> {
        let reject = |reason| Err(AgentError::Invalid(format!("the agent's command {reason}")));
        let Some(mut arguments) = shlex::split(text.trim_start_matches('\u{feff}').trim()) else {
            return reject("has a quote that is not closed");
        };
        if arguments.first().is_none_or(String::is_empty) {
            return reject("is empty; name claude, codex, aider, qwen or a program");
        }
        if arguments.iter().any(|word| ["|", "||", "&&", ";", "<", ">", ">>", "2>&1"].contains(&word.as_str())) {
            return reject("is not run by a shell; put pipes and redirections in a script");
        }
        Ok(Self { program: arguments.remove(0), arguments })
    }
}
