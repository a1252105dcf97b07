//! Detects stop strings in streamed text, buffering any suffix that is a prefix of one.

use crate::RequestError;
use crate::output_processor::sections::Section;

const MAX_STRINGS: usize = 64;
const MAX_BYTES: usize = 1024;

pub(crate) struct StopFilter {
    strings: Vec<String>,
    pending: String,
}

impl StopFilter {
    pub fn new(strings: &[String]) -> Result<Self, RequestError> {
        if strings.len() > MAX_STRINGS {
            let reason = format!("it may have {MAX_STRINGS} strings, not {}", strings.len());
            return Err(RequestError::invalid("stop", reason));
        }
        if let Some(string) = strings.iter().find(|string| !(1..=MAX_BYTES).contains(&string.len())) {
            let reason = format!("a string must have 1 to {MAX_BYTES} bytes, not {}", string.len());
            return Err(RequestError::invalid("stop", reason));
        }
        Ok(Self { strings: strings.to_vec(), pending: String::new() })
    }

    /// Returns the text that is now safe to send, and the stop string that follows it, if one does.
    /// Without `can_stop`, a stop string that ends in `text` is ordinary text.
    pub fn push(&mut self, text: &str, section: Section, can_stop: bool) -> (String, Option<String>) {
        let searched_length = self.pending.len();
        self.pending.push_str(text);
        let (pending, strings) =
            (&self.pending, self.strings.iter().filter(|string| section.applies_stop_string(string)));
        let found = strings.clone().filter(|_| can_stop).filter_map(|string| {
            let offset = pending.ceil_char_boundary((searched_length + 1).saturating_sub(string.len()));
            Some((offset + pending[offset..].find(string)?, string))
        });
        // The match that ends first, so that the result does not depend on token boundaries.
        if let Some((start, string)) = found.min_by_key(|&(start, string)| (start + string.len(), start)) {
            self.pending.truncate(start);
            return (std::mem::take(&mut self.pending), Some(string.clone()));
        }
        let could_begin = |&start: &usize| strings.clone().any(|string| string.starts_with(&pending[start..]));
        let safe = pending.char_indices().map(|(start, _)| start).find(could_begin).unwrap_or(pending.len());
        (self.pending.drain(..safe).collect(), None)
    }

    /// The stop string that is exactly `text`.
    pub fn find_exact_match(&self, text: &str) -> Option<String> {
        self.strings.iter().find(|string| *string == text).cloned()
    }

    /// Flushes the buffered text at the end of the completion.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.pending)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_buffered_only_while_it_is_a_stop_string_prefix() {
        let mut filter = StopFilter::new(&["\n用户:".into()]).unwrap();
        assert_eq!(filter.push("好\n", Section::Content, true), ("好".into(), None));
        assert_eq!(filter.push("用", Section::Content, true), (String::new(), None));
        assert_eq!(filter.push("法\n用户", Section::Content, true), ("\n用法".into(), None));
        assert_eq!(filter.push(": hi", Section::Content, true), (String::new(), Some("\n用户:".into())));
    }

    #[test]
    fn output_is_independent_of_chunk_boundaries() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut word = |lengths| -> String {
                (0..random.usize(lengths)).map(|_| ['a', 'b', 'é'][random.usize(..3)]).collect()
            };
            let strings = [word(2..5), word(3..6)];
            let pieces: Vec<String> = (0..6).map(|_| word(0..5)).collect();

            let mut expected = String::new();
            for character in pieces.concat().chars() {
                expected.push(character);
                if let Some(length) = strings.iter().filter(|stop| expected.ends_with(*stop)).map(String::len).max() {
                    expected.truncate(expected.len() - length);
                    break;
                }
            }

            let (mut filter, mut sent) = (StopFilter::new(&strings).unwrap(), String::new());
            for piece in &pieces {
                let (text, stop) = filter.push(piece, Section::Content, true);
                sent += &text;
                if stop.is_some() {
                    break;
                }
            }
            assert_eq!(sent + &filter.finish(), expected, "{strings:?} in {pieces:?}");
        }
    }

    #[test]
    fn rejects_empty_overlong_and_too_many_stop_strings() {
        for strings in [vec![String::new()], vec!["x".repeat(MAX_BYTES + 1)], vec!["x".into(); MAX_STRINGS + 1]] {
            assert!(matches!(StopFilter::new(&strings), Err(RequestError::Invalid { field: "stop", .. })));
        }
    }
}
