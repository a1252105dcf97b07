//! Reads the arguments that a config gives a child process: which flags are set, and which affect the output.

/// vLLM flags for resources, logging and the wire format. Any other may change what the model generates.
const NEUTRAL_VLLM_FLAGS: &str = "api-key async-scheduling block-size cc compilation-config cpu-offload-gb \
    data-parallel-size device-ids device-memory-utilization disable-custom-all-reduce disable-log-requests \
    disable-log-stats disable-uvicorn-access-log distributed-executor-backend download-dir dp dtype \
    enable-auto-tool-choice enable-chunked-prefill enable-expert-parallel enable-log-requests enable-prefix-caching \
    enable-prompt-tokens-details enforce-eager gpu-memory-utilization hf-token kv-cache-dtype kv-cache-memory-bytes \
    language-model-only max-logprobs max-model-len max-num-batched-tokens max-num-seqs optimization-level \
    pipeline-parallel-size pp q quantization reasoning-parser seed served-model-name speculative-config swap-space \
    tensor-parallel-size tool-call-parser tp trust-remote-code uvicorn-log-level";

/// Parts of the flags by which vLLM, SGLang and llama.cpp change what a model generates.
const OUTPUT_FLAG_PARTS: &str = "adapter chat-template control-vector generation-config grammar json-schema logit \
    lora min-p override penalty revision rope sampl system-prompt temp tokenizer-path top-k top-p yarn";

/// The flags by which vLLM, SGLang, llama.cpp, LMDeploy, TGI and MLX load adapters.
const LORA_FLAGS: &str =
    "lora-modules lora-paths lora-path lora lora-scaled lora-adapters adapters adapter-path adapter";

/// Flags without leading dashes, each with the value that follows it.
pub(super) struct Flags(Vec<(String, Option<String>)>);

impl Flags {
    /// As in vLLM's parser, `_` equals `-`, and `--flag.key` sets one key of `--flag`.
    pub fn parse(arguments: &[String]) -> Self {
        let flags = arguments.iter().enumerate().filter_map(|(index, argument)| {
            let flag = argument.strip_prefix('-')?.trim_start_matches('-');
            let (name, value) = match flag.split_once('=') {
                Some((name, value)) => (name, Some(value.to_owned())),
                None => (flag, arguments.get(index + 1).filter(|next| !next.starts_with("--")).cloned()),
            };
            let name = if argument.starts_with("-O") { "optimization-level" } else { name.split('.').next()? };
            name.starts_with(char::is_alphabetic).then(|| (name.replace('_', "-"), value))
        });
        Self(flags.collect())
    }

    /// Adds the top-level keys of a `--config` file, which the command line overrides.
    pub fn add_config_file(&mut self, yaml: &str) {
        let entries = yaml.lines().filter(|line| line.starts_with(char::is_alphabetic)).filter_map(|line| {
            let (name, value) = line.split(" #").next()?.split_once(':')?;
            Some((name.trim().replace('_', "-"), Some(value.trim().trim_matches(['"', '\'']).to_owned())))
        });
        self.0.splice(..0, entries);
    }

    /// Whether any of `names` is set or negated.
    pub fn contains(&self, names: &[&str]) -> bool {
        self.list_names().any(|name| names.contains(&name.strip_prefix("no-").unwrap_or(name)))
    }

    /// The last value given for any of `names`.
    pub fn get_value(&self, names: &[&str]) -> Option<&str> {
        self.0.iter().rfind(|(name, _)| names.contains(&name.as_str()))?.1.as_deref()
    }

    /// The first flag of `vllm_args` that is not known to leave the output unchanged.
    pub fn find_vllm_output_flag(&self) -> Option<&str> {
        let is_neutral = |name: &str| NEUTRAL_VLLM_FLAGS.split(' ').any(|neutral| neutral == name);
        self.list_names().find(|name| !is_neutral(name.strip_prefix("no-").unwrap_or(name)))
    }

    /// The first flag of an arbitrary command that is known to change the output.
    pub fn find_output_flag(&self) -> Option<&str> {
        self.list_names()
            .find(|&name| name == "tokenizer" || OUTPUT_FLAG_PARTS.split(' ').any(|part| name.contains(part)))
    }

    fn list_names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }
}

/// The paths that LoRA flags name, in `arguments` (which may be a shell's command line) or in a `--config` file.
pub(super) fn list_lora_paths(arguments: &[String], yaml: &str) -> Vec<String> {
    let is_lora_flag = |name: &str| LORA_FLAGS.split(' ').any(|flag| flag == name.replace('_', "-"));
    let shell_tokens = arguments.iter().flat_map(|argument| argument.split_whitespace());
    let (mut values, mut is_in_flag) = (Vec::new(), false);
    for token in arguments.iter().map(String::as_str).chain(["-"]).chain(shell_tokens) {
        if token.starts_with('-') {
            let (name, value) = token.split_once('=').unwrap_or((token, ""));
            is_in_flag = is_lora_flag(name.trim_start_matches('-'));
            values.extend(is_in_flag.then_some(value));
        } else if is_in_flag {
            values.push(token);
        }
    }
    let mut is_in_key = false;
    for line in yaml.lines() {
        if let Some((name, value)) = line.split_once(':').filter(|_| line.starts_with(char::is_alphabetic)) {
            is_in_key = is_lora_flag(name);
            values.extend(is_in_key.then_some(value));
        } else if is_in_key {
            values.push(line.trim_start_matches([' ', '-']));
        }
    }
    values.into_iter().flat_map(parse_lora_paths).filter(|path| !path.is_empty()).collect()
}

/// `value` is a JSON object with a `path`, or a comma-separated list of `NAME=PATH` or `PATH`.
fn parse_lora_paths(value: &str) -> Vec<String> {
    if let Ok(serde_json::Value::Object(fields)) = serde_json::from_str(value.trim().trim_matches('\'')) {
        return ["path", "lora_path"].iter().filter_map(|&key| Some(fields.get(key)?.as_str()?.to_owned())).collect();
    }
    let entries = value.split(',').map(|entry| entry.split_once('=').map_or(entry, |(_, path)| path));
    entries.map(|path| path.trim_matches([' ', '"', '\'', '[', ']']).to_owned()).collect()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in super::super) fn parse_flags(line: &str) -> Flags {
        Flags::parse(&line.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
    }

    #[test]
    fn unknown_vllm_flags_count_as_changing_the_output() {
        for (line, expected) in [
            ("--max_num_seqs=4 -tp 2 --no-enable-prefix-caching -O3 --max-model-len -1 -cc.mode=3", None),
            ("--enforce-eager --lora-modules coder=/lora", Some("lora-modules")),
            ("--hf_overrides.rope_theta 5", Some("hf-overrides")),
            ("--config serve.yaml", Some("config")),
            ("--future-flag", Some("future-flag")),
        ] {
            assert_eq!(parse_flags(line).find_vllm_output_flag(), expected, "{line}");
        }
    }

    #[test]
    fn the_command_line_overrides_the_config_file() {
        let mut flags = parse_flags("-tp 4");
        flags.add_config_file("tensor_parallel_size: 2\ntool-call-parser: 'glm45' # GLM\nnested:\n  seed: 1");
        assert_eq!(flags.get_value(&["tensor-parallel-size", "tp"]), Some("4"));
        assert_eq!(flags.get_value(&["tool-call-parser"]), Some("glm45"));
        assert!(!flags.contains(&["seed"]));
    }
}
