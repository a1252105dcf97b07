//! The lexer for text that may be incomplete. No result except `Incomplete` changes when more text arrives.

use std::ops::Range;

const MAX_NAME_CHARACTERS: usize = 300;

/// The reason that parsing failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ParseError {
    /// More text may change the result.
    Incomplete,
    Malformed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag<'a> {
    CallStart,
    CallEnd,
    FunctionStart(&'a str),
    FunctionEnd,
    ParameterStart(&'a str),
    ParameterEnd,
}

impl Tag<'_> {
    pub fn is_closing(self) -> bool {
        matches!(self, Self::CallEnd | Self::FunctionEnd | Self::ParameterEnd)
    }
}

/// The remaining input.
#[derive(Clone, Copy)]
pub(super) struct Scanner<'a>(pub &'a str);

impl<'a> Scanner<'a> {
    /// Consumes whitespace and `token`, or else nothing.
    pub fn expect(&mut self, token: &str) -> Result<(), ParseError> {
        let text = self.0.trim_start();
        let error = if token.starts_with(text) { ParseError::Incomplete } else { ParseError::Malformed };
        self.0 = text.strip_prefix(token).ok_or(error)?;
        Ok(())
    }

    /// Like `expect`, for the first of `tokens` that matches.
    pub fn expect_any<'t>(&mut self, tokens: &[&'t str]) -> Result<&'t str, ParseError> {
        let mut error = ParseError::Malformed;
        for token in tokens {
            match self.expect(token) {
                Ok(()) => return Ok(token),
                Err(ParseError::Incomplete) => error = ParseError::Incomplete,
                Err(ParseError::Malformed) => {}
            }
        }
        Err(error)
    }

    /// Consumes whitespace and a tag, or else nothing.
    pub fn read_tag(&mut self) -> Result<Tag<'a>, ParseError> {
        let mut scanner = *self;
        let tokens = [
            "</parameter>",
            "<parameter=",
            "</function>",
            "<function=",
            "</tool_call>",
            "<tool_call>",
            "<parameter name=",
        ];
        let tag = match scanner.expect_any(&tokens)? {
            "<tool_call>" => Tag::CallStart,
            "</tool_call>" => Tag::CallEnd,
            "<function=" => Tag::FunctionStart(scanner.read_name()?),
            "</function>" => Tag::FunctionEnd,
            "</parameter>" => Tag::ParameterEnd,
            _ => Tag::ParameterStart(scanner.read_name()?),
        };
        *self = scanner;
        Ok(tag)
    }

    pub fn peek_tag(mut self) -> Result<Tag<'a>, ParseError> {
        self.read_tag()
    }

    /// Consumes consecutive tags that satisfy `predicate`, and returns how many.
    pub fn skip_tags(&mut self, predicate: impl Fn(Tag) -> bool) -> usize {
        let mut count = 0;
        while self.peek_tag().is_ok_and(&predicate) && self.read_tag().is_ok() {
            count += 1;
        }
        count
    }

    pub fn is_blank(self) -> bool {
        self.0.trim_start().is_empty()
    }

    /// The rest of a tag such as `<function=name>`. Models also quote the name, or end the line without the `>`.
    fn read_name(&mut self) -> Result<&'a str, ParseError> {
        let mut characters = self.0.char_indices().enumerate();
        let end =
            characters.find(|&(count, (_, character))| count == MAX_NAME_CHARACTERS || "<>\n".contains(character));
        let (_, (end, _)) = end.ok_or(ParseError::Incomplete)?;
        let (name, rest) = (self.0[..end].trim(), &self.0[end..]);
        let name = ['"', '\''].iter().find_map(|&quote| name.strip_prefix(quote)?.strip_suffix(quote)).unwrap_or(name);
        let is_identifier = name.chars().all(|character| character.is_alphanumeric() || "_-.".contains(character));
        self.0 = match rest.strip_prefix('>') {
            _ if name.is_empty() || name.contains('"') => return Err(ParseError::Malformed),
            Some(rest) => rest,
            None if is_identifier && rest.starts_with('\n') => rest,
            None => return Err(ParseError::Malformed),
        };
        Ok(name)
    }
}

/// Every complete tag of `text`, with its byte range.
pub(super) fn find_tags(text: &str) -> impl Iterator<Item = (Range<usize>, Tag<'_>)> {
    text.match_indices('<').filter_map(move |(start, _)| {
        let mut scanner = Scanner(&text[start..]);
        let tag = scanner.read_tag().ok()?;
        Some((start..text.len() - scanner.0.len(), tag))
    })
}

/// The offset of the first full or partial match of `markers`, and whether it is full. Each marker begins with `<`.
pub(super) fn find_marker(text: &str, markers: &[&str]) -> (usize, bool) {
    let found = text.match_indices('<').find_map(|(start, _)| {
        let result = Scanner(&text[start..]).expect_any(markers);
        (result != Err(ParseError::Malformed)).then_some((start, result.is_ok()))
    });
    found.unwrap_or((text.len(), false))
}
