//! Removes secrets from logs, error messages and files.

use std::ops::Range;

use aho_corasick::AhoCorasick;

/// Replaces known secrets with a placeholder. Matches that overlap or are adjacent share one placeholder.
#[derive(Clone)]
pub struct Redactor {
    patterns: AhoCorasick,
    placeholder: &'static str,
}

impl Redactor {
    /// Empty secrets are ignored.
    pub fn new(secrets: impl IntoIterator<Item = impl AsRef<[u8]>>, placeholder: &'static str) -> Self {
        let patterns = AhoCorasick::new(secrets.into_iter().filter(|secret| !secret.as_ref().is_empty()));
        Self { patterns: patterns.expect("secrets are far below the automaton's size limit"), placeholder }
    }

    /// Also matches any `fragment_length` consecutive bytes of a secret, since servers truncate what they echo.
    pub fn with_fragments<'a>(
        secrets: impl IntoIterator<Item = &'a str>,
        fragment_length: usize,
        placeholder: &'static str,
    ) -> Self {
        let split = |secret: &'a str| secret.as_bytes().windows(secret.len().min(fragment_length).max(1));
        Self::new(secrets.into_iter().flat_map(split), placeholder)
    }

    pub fn redact(&self, text: &str) -> String {
        self.redact_prefix(text, text.len())
    }

    /// Redacts the characters that start in the first `max_bytes` of `text`, including a secret that crosses the limit.
    pub fn redact_prefix(&self, text: &str, max_bytes: usize) -> String {
        let end = text.ceil_char_boundary(max_bytes);
        let (mut redacted, mut offset) = (String::new(), 0);
        for range in self.find_ranges(text.as_bytes()).into_iter().take_while(|range| range.start < end) {
            // A fragment may start or end inside a character.
            redacted.extend([&text[offset..text.floor_char_boundary(range.start).max(offset)], self.placeholder]);
            offset = text.ceil_char_boundary(range.end);
        }
        redacted + &text[offset.min(end)..end]
    }

    /// `None` if `bytes` contain no secret.
    pub fn redact_bytes(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        let (mut redacted, mut offset) = (Vec::new(), 0);
        for range in self.find_ranges(bytes) {
            redacted.extend_from_slice(&bytes[offset..range.start]);
            redacted.extend_from_slice(self.placeholder.as_bytes());
            offset = range.end;
        }
        (offset > 0).then(|| [&redacted, &bytes[offset..]].concat())
    }

    /// Sorted, disjoint ranges that cover every match.
    fn find_ranges(&self, bytes: &[u8]) -> Vec<Range<usize>> {
        let mut ranges: Vec<Range<usize>> = Vec::new();
        // Matches arrive ordered by their end, so one can absorb several earlier ranges.
        for found in self.patterns.find_overlapping_iter(bytes) {
            let mut range = found.range();
            while let Some(previous) = ranges.pop_if(|previous| previous.end >= range.start) {
                range.start = range.start.min(previous.start);
            }
            ranges.push(range);
        }
        ranges
    }
}

/// Removes the user and password. `url` need not be valid: an unescaped password may contain `/` or `@`.
pub fn remove_userinfo(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |index| index + "://".len()));
    [scheme, rest.rsplit_once('@').map_or(rest, |(_, host)| host)].concat()
}

/// Removes the user, password, query and fragment. Only the scheme remains if an `@` follows a `?` or `#`, since the
/// text before that may be a password, and the text after it a query.
pub fn remove_userinfo_and_query(url: &str) -> String {
    let (base, query) = url.split_once(['?', '#']).unwrap_or((url, ""));
    remove_userinfo(&if query.contains('@') { format!("{base}@...") } else { base.to_owned() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_and_overlapping_secrets_are_fully_redacted() {
        let redactor = Redactor::new(["", "bc", "ef", "abcdefg", "fgh"], "[key]");
        assert_eq!(redactor.redact("密 abcdefgh, bc."), "密 [key], [key].");
        assert_eq!(redactor.redact_bytes(b"\xffbc\xfe").unwrap(), b"\xff[key]\xfe");
        assert_eq!(redactor.redact_bytes(b"public"), None);
        assert_eq!(Redactor::new([""], "[key]").redact("public"), "public");
    }

    #[test]
    fn fragments_are_redacted_across_the_limit_and_inside_characters() {
        let redactor = Redactor::with_fragments(["0123456789abcdef", "pin", "", "密码密码"], 8, "[hidden]");
        assert_eq!(redactor.redact("123456789a 0123456 pin 密码寇"), "[hidden] 0123456 [hidden] [hidden]");
        assert_eq!(redactor.redact_prefix("key 0123456789 pin", 6), "key [hidden]");
        assert_eq!(redactor.redact_prefix("你好 pin", 4), "你好");
    }

    #[test]
    fn url_credentials_are_removed() {
        assert_eq!(remove_userinfo("https://user:a@b/c@host/x?y"), "https://host/x?y");
        assert_eq!(remove_userinfo_and_query("user:secret@host/x?key=secret"), "host/x");
        for url in ["s3://me:secret?secret@bucket/x", "s3://me:secret#1@bucket", "s3://bucket/x?key=me@secret"] {
            assert_eq!(remove_userinfo_and_query(url), "s3://...");
        }
    }
}
