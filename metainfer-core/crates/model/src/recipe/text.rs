//! Parses and validates a recipe's TOML, and serializes a recipe as readable TOML.

use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::format::FORMAT;
use super::{Recipe, RecipeError, keys};

/// A table inside a section stays on one line if that line is no longer than this.
const MAX_LINE_LENGTH: usize = 120;

impl Recipe {
    /// The name used in messages and in `ModelInfo`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `model_type` values that the recipe covers.
    pub fn model_types(&self) -> &[String] {
        &self.model_types
    }

    /// Reads and checks a recipe's TOML.
    pub fn parse(text: &str) -> Result<Self, RecipeError> {
        #[derive(Deserialize)]
        struct Version {
            format: u64,
        }

        let invalid = |error: toml::de::Error| RecipeError::Invalid(error.to_string().trim_end().into());
        // Read the version first, because a newer format may have different fields.
        match toml::from_str::<Version>(text).map_err(invalid)?.format {
            FORMAT => {}
            0 => return Err(RecipeError::Invalid("there is no format 0".into())),
            newer => return Err(RecipeError::NewerFormat(newer)),
        }
        let recipe: Self = toml::from_str(text).map_err(invalid)?;
        if recipe.model_types.is_empty() {
            return Err(RecipeError::Invalid("`model_types` is empty".into()));
        }
        if recipe.feed_forward.is_none() && recipe.experts.is_none() {
            return Err(RecipeError::Invalid("it has neither `feed_forward` nor `experts`".into()));
        }
        keys::check_key_coverage(&recipe).map_err(RecipeError::Invalid)?;
        Ok(recipe)
    }

    /// Text that parses back to this recipe.
    pub fn to_toml(&self) -> String {
        // The `toml` serializer would put every rule in its own section.
        let mut text = String::new();
        if let Ok(Json::Object(table)) = serde_json::to_value(self) {
            write_section(&mut text, "", &table);
        }
        text
    }
}

fn write_section(text: &mut String, path: &str, table: &Map<String, Json>) {
    let mut sections = Vec::new();
    for (key, value) in list_non_null_fields(table) {
        let line = format!("{key} = {}\n", format_inline(value));
        match value {
            Json::Object(inner) if path.is_empty() => sections.push((key, inner)),
            Json::Object(inner) if line.len() > MAX_LINE_LENGTH => sections.push((format!("{path}.{key}"), inner)),
            _ => text.push_str(&line),
        }
    }
    for (path, inner) in sections {
        text.push_str(&format!("\n[{path}]\n"));
        write_section(text, &path, inner);
    }
}

fn format_inline(value: &Json) -> String {
    match value {
        Json::String(text) => quote_string(text),
        Json::Array(items) => format!("[{}]", items.iter().map(format_inline).collect::<Vec<_>>().join(", ")),
        Json::Object(table) => {
            let entries: Vec<_> =
                list_non_null_fields(table).map(|(key, value)| format!(" {key} = {}", format_inline(value))).collect();
            format!("{{{} }}", entries.join(","))
        }
        _ => value.to_string(),
    }
}

/// The non-null fields, with keys quoted as TOML requires.
fn list_non_null_fields(table: &Map<String, Json>) -> impl Iterator<Item = (String, &Json)> {
    table.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| {
        let is_bare = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c));
        (if is_bare { key.clone() } else { quote_string(key) }, value)
    })
}

/// TOML accepts JSON escapes, and also requires DEL to be escaped.
fn quote_string(text: &str) -> String {
    Json::from(text).to_string().replace('\u{7f}', "\\u007f")
}
