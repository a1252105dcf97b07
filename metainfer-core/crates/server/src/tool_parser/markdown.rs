//! Tracks whether content is inside Markdown code, where a call is an example.

#[derive(Clone, Debug, Default)]
pub(super) struct CodeTracker {
    /// The backticks or tildes that opened the current code block.
    fence: Option<String>,
    line: String,
}

impl CodeTracker {
    pub fn push(&mut self, text: &str) {
        for chunk in text.split_inclusive('\n') {
            self.line += chunk;
            if chunk.ends_with('\n') {
                self.fence = self.get_fence_after_line().map(str::to_owned);
                self.line.clear();
            }
        }
    }

    pub fn is_in_code(&self) -> bool {
        let has_open_span = split_fence(&self.line).is_none() && self.line.matches('`').count() % 2 == 1;
        self.get_fence_after_line().is_some() || has_open_span
    }

    fn get_fence_after_line(&self) -> Option<&str> {
        match (self.fence.as_deref(), split_fence(&self.line)) {
            (Some(open), Some((fence, ""))) if fence.starts_with(open) => None,
            (None, Some((fence, language))) if !language.contains('`') => Some(fence),
            (open, _) => open,
        }
    }
}

/// The fence that `line` starts with, and the rest of the line.
fn split_fence(line: &str) -> Option<(&str, &str)> {
    let line = line.trim();
    let rest = line.trim_start_matches(if line.starts_with('~') { '~' } else { '`' });
    Some(line.split_at(line.len() - rest.len())).filter(|(fence, _)| fence.len() >= 3)
}
