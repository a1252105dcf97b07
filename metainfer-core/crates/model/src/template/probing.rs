//! Finds what a template supports by rendering short conversations, since a template is a program.

use serde_json::{Map, Value, json};

use super::{ChatTemplate, RenderedChat};
use crate::{ModelError, ReasoningEffort, Tokenizer};

const EFFORT_VARIABLES: [&str; 2] = ["reasoning_effort", "reasoning_strength"];
/// A text that no template contains.
const PROBE_TEXT: &str = "metainfer-probe";

impl ChatTemplate {
    /// The variable that the template reads its reasoning effort from, with the level nearest to `effort` that it
    /// accepts. `None` if it has no levels.
    pub fn find_effort_variable(
        &self,
        tokenizer: &Tokenizer,
        effort: ReasoningEffort,
    ) -> Option<(&'static str, ReasoningEffort)> {
        let source = self.get_tool_template_source();
        let name = EFFORT_VARIABLES.into_iter().find(|name| source.contains(name))?;
        let messages = [json!({"role": "user", "content": "?"})];
        let render_level = |level: &str| {
            let variables = Map::from_iter([("enable_thinking".into(), true.into()), (name.into(), level.into())]);
            self.render(tokenizer, &messages, &variables).ok().map(|chat| chat.0)
        };
        // Some templates raise no error, and treat an unknown level as their default, which they name in quotes.
        let unknown_level_prompt = render_level(PROBE_TEXT);
        let is_accepted = |level: &ReasoningEffort| {
            let is_named = || ['\'', '"'].iter().any(|quote| source.contains(&format!("{quote}{level}{quote}")));
            let prompt = render_level(level.as_str());
            prompt.is_some() && (prompt != unknown_level_prompt || is_named())
        };
        effort.list_nearest().into_iter().find(is_accepted).map(|level| (name, level))
    }

    /// False if the template rejects or drops a system message that is not first.
    pub fn renders_late_system_message(&self, tokenizer: &Tokenizer) -> bool {
        let turns = [("system", "?"), ("user", "?"), ("assistant", "?"), ("system", PROBE_TEXT), ("user", "?")];
        let messages: [Value; 5] = turns.map(|(role, content)| json!({"role": role, "content": content}));
        self.render(tokenizer, &messages, &Map::new()).is_ok_and(|chat| chat.0.contains(PROBE_TEXT))
    }
}

impl RenderedChat {
    /// The prompt up to `marker`, which was appended to the last message with a space after it.
    pub fn truncate_at_marker(mut self, marker: &str) -> Result<Self, ModelError> {
        let Some((before, after)) = self.0.split_once(marker) else {
            let message = "`continue_final_message` is set, but the model's chat template omits the last message";
            return Err(ModelError::Template(message.to_owned()));
        };
        let length = if after.starts_with(' ') { before.len() } else { before.trim_end().len() };
        self.0.truncate(length);
        Ok(self)
    }
}
