//! Parses a regular expression in JSON Schema's dialect, ECMA-262, by rewriting it for `regex_syntax`.
//! Validators in JavaScript, Python and Rust disagree on `\d`, `\w`, `\s` and `.`, so each has two readings here.

use regex_syntax::ParserBuilder;
use regex_syntax::hir::Hir;

const MAX_BYTES: usize = 64 << 10;
const MAX_NESTING: u32 = 64;
const MAX_ASSERTIONS: usize = 64;
/// A Unicode class has up to a thousand ranges, and parsing cannot be interrupted.
const MAX_CLASSES: usize = 2048;
/// Case folding visits every character of a class.
const CASE_FOLDING_WEIGHT: usize = 32;
/// `regex_syntax` has no look-ahead, so it becomes a capture group whose name has this prefix. No other group captures.
pub(super) const POSITIVE_LOOKAHEAD: &str = "positive";
const NEGATIVE_LOOKAHEAD: &str = "negative";
const ALL_CHARACTERS: &str = r"[\x00-\x{10FFFF}]";

/// Which texts a regular expression matches where validators disagree.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Approximation {
    /// Those that all of them match.
    Subset,
    /// Those that any of them matches.
    Superset,
}

impl Approximation {
    pub fn invert_if(self, is_negated: bool) -> Self {
        if (self == Self::Subset) == is_negated { Self::Superset } else { Self::Subset }
    }
}

pub(super) fn parse_regex(source: &str, approximation: Approximation) -> Result<Hir, String> {
    if source.len() > MAX_BYTES {
        return Err(format!("the regex has {} bytes, and the limit is {MAX_BYTES}", source.len()));
    }
    let mut rewriter = Rewriter { input: source, approximations: vec![approximation], ..Rewriter::default() };
    while let Some(character) = rewriter.read_character() {
        rewriter.rewrite_token(character);
    }
    let max_classes = if rewriter.ignores_case { MAX_CLASSES / CASE_FOLDING_WEIGHT } else { MAX_CLASSES };
    if rewriter.class_count > max_classes {
        return Err(format!("the regex has more than {max_classes} character classes"));
    }
    if rewriter.assertion_count > MAX_ASSERTIONS {
        return Err(format!("the regex has more than {MAX_ASSERTIONS} anchors and look-aheads"));
    }
    ParserBuilder::new().nest_limit(MAX_NESTING).build().parse(&rewriter.output).map_err(|error| match error {
        regex_syntax::Error::Parse(error) => format!("the regex is invalid or unsupported: {}", error.kind()),
        regex_syntax::Error::Translate(error) => format!("the regex is invalid or unsupported: {}", error.kind()),
        _ => "the regex is invalid or unsupported".to_owned(),
    })
}

#[derive(Default)]
struct Rewriter<'a> {
    input: &'a str,
    output: String,
    /// One for the entire expression, and one for each open group.
    approximations: Vec<Approximation>,
    /// Whether the inline flags `i` and `s` have occurred so far.
    ignores_case: bool,
    dot_matches_newline: bool,
    class_count: usize,
    assertion_count: usize,
}

impl Rewriter<'_> {
    fn read_character(&mut self) -> Option<char> {
        let character = self.input.chars().next()?;
        self.input = &self.input[character.len_utf8()..];
        Some(character)
    }

    fn skip_prefix(&mut self, prefix: &str) -> bool {
        self.input.strip_prefix(prefix).map(|remainder| self.input = remainder).is_some()
    }

    fn rewrite_token(&mut self, character: char) {
        let approximation = self.approximations.last().copied().unwrap_or(Approximation::Subset);
        self.assertion_count += usize::from(matches!(character, '^' | '$'));
        self.class_count += usize::from(character == '.');
        match character {
            '\\' => self.rewrite_escape(approximation, false),
            '[' => self.rewrite_class(approximation),
            '(' => self.rewrite_group(approximation),
            ')' => {
                self.approximations.pop();
                self.output.push(')');
            }
            '.' if approximation == Approximation::Subset && !self.dot_matches_newline => {
                self.output += r"[^\n\r\u2028\u2029]";
            }
            '{' if !self.input.starts_with(|next: char| next.is_ascii_digit() || next == ',') => self.output += r"\{",
            _ => self.output.push(character),
        }
    }

    fn rewrite_group(&mut self, approximation: Approximation) {
        let is_negative = self.skip_prefix("?!");
        self.approximations.push(approximation.invert_if(is_negative));
        if is_negative || self.skip_prefix("?=") {
            self.assertion_count += 1;
            let prefix = if is_negative { NEGATIVE_LOOKAHEAD } else { POSITIVE_LOOKAHEAD };
            self.output += &format!("(?P<{prefix}{}>", self.assertion_count);
        } else if self.input.starts_with("?<=") || self.input.starts_with("?<!") {
            // The parser reports look-behind as unsupported.
            self.output.push('(');
        } else if self.skip_prefix("?<") || self.skip_prefix("?P<") {
            self.input = self.input.split_once('>').map_or("", |(_name, remainder)| remainder);
            self.output += "(?:";
        } else if self.skip_prefix("?") {
            let flags = self.input.split([':', ')', '(']).next().unwrap_or_default();
            self.ignores_case |= flags.contains('i');
            self.dot_matches_newline |= flags.contains('s');
            self.output += "(?";
        } else {
            self.output += "(?:";
        }
    }

    fn rewrite_class(&mut self, approximation: Approximation) {
        self.class_count += 1;
        let universal_classes = ["^]", r"\s\S]", r"\S\s]", r"\w\W]", r"\W\w]", r"\d\D]", r"\D\d]"];
        if universal_classes.iter().any(|class| self.skip_prefix(class)) {
            return self.output += ALL_CHARACTERS;
        }
        let is_negated = self.skip_prefix("^");
        self.output += if is_negated { "[^" } else { "[" };
        let (mut can_start_range, mut is_range_end) = (false, false);
        while let Some(character) = self.read_character() {
            let has_range_end = !self.input.starts_with(']') && !starts_with_class_escape(self.input);
            let is_range = character == '-' && can_start_range && has_range_end;
            let is_class_escape = character == '\\' && self.input.starts_with(is_class_letter);
            (can_start_range, is_range_end) = (!is_range && !is_range_end && !is_class_escape, is_range);
            match character {
                ']' => return self.output.push(']'),
                '\\' => self.rewrite_escape(approximation.invert_if(is_negated), true),
                '-' if is_range => self.output.push('-'),
                // Rust has nested classes and set operators, where ECMA-262 has these literals.
                '-' | '[' | '&' | '~' => self.output.extend(['\\', character]),
                _ => self.output.push(character),
            }
        }
    }

    fn rewrite_escape(&mut self, approximation: Approximation, is_in_class: bool) {
        let Some(character) = self.read_character() else { return self.output.push('\\') };
        self.class_count += usize::from(is_class_letter(character));
        let is_negated = character.is_ascii_uppercase();
        let ranges = match (character.to_ascii_lowercase(), approximation.invert_if(is_negated)) {
            ('d', Approximation::Subset) => "0-9",
            ('d', Approximation::Superset) => r"\d",
            ('w', Approximation::Subset) => "0-9A-Za-z_",
            ('w', Approximation::Superset) => r"\w\p{N}",
            ('s', Approximation::Subset) => r"\s--\x85",
            ('s', Approximation::Superset) => r"\s\x1C-\x1F\uFEFF",
            _ => return self.rewrite_literal_escape(character, is_in_class),
        };
        self.output += &format!("[{}{ranges}]", if is_negated { "^" } else { "" });
    }

    fn rewrite_literal_escape(&mut self, character: char, is_in_class: bool) {
        self.assertion_count += usize::from(matches!(character, 'A' | 'z' | 'Z'));
        match character {
            '0' if !self.input.starts_with(|next: char| next.is_ascii_digit()) => self.output += r"\x00",
            'b' if is_in_class => self.output += r"\x08",
            'Z' => self.output += r"\z",
            // Rust reads these two as word boundaries.
            '<' | '>' => self.output.push(character),
            _ if !character.is_ascii() => self.output.push(character),
            'p' | 'P' | 'u' | 'x' if self.input.starts_with('{') => {
                let (argument, remainder) = self.input.split_at(self.input.find('}').unwrap_or(self.input.len()));
                self.output += &format!("\\{character}{argument}");
                self.input = remainder;
            }
            _ => self.output.extend(['\\', character]),
        }
    }
}

fn is_class_letter(character: char) -> bool {
    "dDwWsSpP".contains(character)
}

fn starts_with_class_escape(text: &str) -> bool {
    text.strip_prefix('\\').is_some_and(|escape| escape.starts_with(is_class_letter))
}
