//! Classifies environment variables by name, to decide which ones a child process inherits.

/// The variables of model providers, any of which aider or a custom agent may use.
pub const MODEL_PROVIDER_VARIABLES: &str = "ANTHROPIC_* CLAUDE_* OPENAI_* CODEX_* QWEN_* DASHSCOPE_* BAILIAN_* AIDER_* \
    LITELLM_* DEEPSEEK_* OPENROUTER_* GEMINI_* MISTRAL_* GROQ_* XAI_* COHERE_* MOONSHOT_* MINIMAX_* ZAI_* CEREBRAS_* \
    FIREWORKS_* TOGETHERAI_* DEEPINFRA_* OLLAMA_* LM_STUDIO_* AZURE_OPENAI_* AZURE_API_*";
/// A prefix may match a name such as `NVIDIA_API_KEY`.
const SECRET_WORDS: [&str; 5] = ["KEY", "TOKEN", "SECRET", "PASS", "AUTH"];

/// Whether `name` is among the space-separated `patterns`, in which a trailing `*` matches any suffix.
pub fn matches_variable(patterns: &str, name: &str) -> bool {
    let matches = |pattern: &str| pattern.strip_suffix('*').map_or(name == pattern, |prefix| name.starts_with(prefix));
    patterns.split(' ').any(matches)
}

/// Whether `name` suggests that the value is a credential.
pub fn has_secret_word(name: &str) -> bool {
    SECRET_WORDS.iter().any(|word| name.contains(word))
}
