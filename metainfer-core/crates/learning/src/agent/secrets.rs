//! Redacts an agent's secrets from transcripts, errors and output files.

use std::fs;

use metainfer_util::secrets::Redactor;
use serde_json::Value;

use super::AgentOptions;

const PLACEHOLDER: &str = "[secret]";
const SECRET_WORDS: [&str; 7] = ["KEY", "APIKEY", "TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASS"];
const KEY_PREFIXES: [&str; 2] = ["sk-", "eyJ"];
/// Credential files in the presets' config directories.
const LOGIN_FILES: [&str; 4] = [".credentials.json", "auth.json", "oauth_creds.json", "settings.json"];
/// A shorter value is a dummy, such as `EMPTY`.
const MIN_SECRET_BYTES: usize = 8;
/// A shorter value may be an ordinary word, and replacing it would break a program.
const MIN_SECRET_BYTES_IN_FILES: usize = 16;

pub(super) struct Secrets {
    text_redactor: Redactor,
    file_redactor: Redactor,
}

impl Secrets {
    /// Collects secrets from the agent's environment variables, arguments and credential files.
    pub(super) fn collect(options: &AgentOptions) -> Self {
        let mut found = Vec::new();
        for (name, value) in &options.variables {
            found.extend(is_secret(name).then(|| value.clone()));
            // The password in a URL, such as a proxy's.
            let login = value.split_once("://").and_then(|(_, rest)| rest.split('/').next()?.rsplit_once('@'));
            found.extend(login.and_then(|(login, _)| Some(login.split_once(':')?.1.to_owned())));
        }
        let words: Vec<_> = options.agent.arguments.iter().map(String::as_str).collect();
        let flags = words.windows(2).filter(|pair| pair[0].starts_with('-')).map(|pair| (pair[0], pair[1]));
        let assignments = words.iter().filter_map(|word| word.split_once('='));
        for (_, value) in flags.chain(assignments).filter(|(name, _)| is_secret(name)) {
            found.push(value.into());
            // aider takes `--api-key provider=key`.
            found.extend(value.split_once('=').map(|(_, key)| key.into()));
        }
        let login_files = options.get_config_directory().map(|directory| LOGIN_FILES.map(|name| directory.join(name)));
        for file in login_files.iter().flatten().filter(|path| path.is_file()) {
            let login = fs::read(file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
            collect_json_secrets("", &login.unwrap_or_default(), &mut found);
        }
        let is_plausible = |value: &&str| value.len() >= MIN_SECRET_BYTES && !value.starts_with('/');
        let found = found.iter().map(|value| value.trim()).filter(is_plausible);
        // Most programs print JSON, so the escaped form is matched too.
        let variants: Vec<String> =
            found.flat_map(|value| [value.into(), Value::from(value).to_string().trim_matches('"').into()]).collect();
        let long_variants = variants.iter().filter(|variant| variant.len() >= MIN_SECRET_BYTES_IN_FILES);
        Self {
            text_redactor: Redactor::new(&variants, PLACEHOLDER),
            file_redactor: Redactor::new(long_variants, PLACEHOLDER),
        }
    }

    /// Also redacts strings shaped like API keys, since credentials may have been refreshed during the call.
    pub(super) fn redact(&self, text: &str) -> String {
        let redacted = self.text_redactor.redact(text);
        if !KEY_PREFIXES.iter().any(|prefix| redacted.contains(prefix)) {
            return redacted;
        }
        let is_delimiter = |c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c);
        let segments = redacted.split_inclusive(is_delimiter).flat_map(|segment| {
            let (word, delimiter) = segment.split_at(segment.trim_end_matches(is_delimiter).len());
            let is_key = KEY_PREFIXES.iter().any(|prefix| word.starts_with(prefix)) && word.len() >= 32;
            [if is_key { PLACEHOLDER } else { word }, delimiter]
        });
        segments.collect()
    }

    /// `None` if `bytes` contain no secret.
    pub(super) fn redact_file(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.file_redactor.redact_bytes(bytes)
    }
}

/// As in `OPENAI_API_KEY`, `--api-key`, `accessToken` and `AWS_ACCESS_KEY_ID`, but not `TOKENIZERS_PARALLELISM`.
fn is_secret(name: &str) -> bool {
    name.to_ascii_uppercase().split(['_', '-']).any(|part| SECRET_WORDS.iter().any(|word| part.ends_with(word)))
}

fn collect_json_secrets(name: &str, value: &Value, found: &mut Vec<String>) {
    match value {
        Value::String(text) if is_secret(name) => found.push(text.clone()),
        Value::Object(fields) => fields.iter().for_each(|(name, value)| collect_json_secrets(name, value, found)),
        _ => {}
    }
}
