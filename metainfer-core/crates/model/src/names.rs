//! File names in a model directory. Builds without the engine also need them, for downloads.

pub const GENERATION_CONFIG_FILE: &str = "generation_config.json";
pub const TEMPLATE_FILE: &str = "chat_template.jinja";
pub const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";
pub const TOKENIZER_CONFIG_FILE: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS_FILE: &str = "special_tokens_map.json";
pub const ADDED_TOKENS_FILE: &str = "added_tokens.json";
pub const TOKENIZER_FILE: &str = "tokenizer.json";
pub const MISSING_TOKENIZER_MESSAGE: &str = "it has no tokenizer.json; copy the base model's, or write one with \
    transformers: `AutoTokenizer.from_pretrained(MODEL).save_pretrained(DIRECTORY)`";
