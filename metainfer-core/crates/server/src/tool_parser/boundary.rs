//! Finds where a value ends in the XML syntax, in which a tag inside a value may be quoted text or malformed markup.
//!
//! Balanced elements inside a value are quoted. An unbalanced tag is markup if the layout and the schema indicate it.
//! Where the two interpretations cannot be distinguished, the call is malformed.

use std::ops::Range;

use serde_json::Value;

use super::scan::ParseError::{self, Incomplete, Malformed};
use super::scan::{Scanner, Tag, find_tags};
use super::types::DeclaredParameters;
use super::{InputState, coerce, literal};

const MAX_QUOTE_DEPTH: usize = 16;

pub(super) struct ParameterValue<'a> {
    pub key: &'a str,
    pub text: &'a str,
    /// What follows the value and its closing tag.
    pub rest: &'a str,
    /// The parts of `text` after an unmatched `</parameter>`. Each may be an argument that lost its opening tag.
    pub orphans: Vec<&'a str>,
    /// The key of an element that ends `text`. It may be an argument before which `</parameter>` belongs.
    pub trailing_key: Option<&'a str>,
    pub is_closed: bool,
}

pub(super) struct ValueScanner<'a, 'b> {
    /// All the output after the opening tag.
    pub text: &'a str,
    pub key: &'a str,
    pub schema: &'b Value,
    pub declared: &'b DeclaredParameters<'b>,
    /// The call's already parsed values.
    pub previous: &'b [ParameterValue<'a>],
    pub state: InputState,
}

impl<'a> ValueScanner<'a, '_> {
    /// Under a grammar no tag is malformed, and each closing tag ends its line.
    pub fn find_constrained_value(&self) -> Result<ParameterValue<'a>, ParseError> {
        let mut tags = find_tags(self.text);
        let closing = tags.find(|(range, tag)| *tag == Tag::ParameterEnd && self.text[range.end..].starts_with('\n'));
        closing.map(|(range, _)| self.slice_value(0..range.start, range.end)).ok_or(Incomplete)
    }

    pub fn find_value(&self) -> Result<ParameterValue<'a>, ParseError> {
        let (range, tag) = find_tags(self.text).next().ok_or(Incomplete)?;
        if tag == Tag::ParameterEnd && self.is_terminator(&range)? {
            return Ok(self.slice_value(0..range.start, range.end));
        }
        // Any other tag needs unbounded lookahead.
        if self.state == InputState::Partial {
            return Err(Incomplete);
        }
        self.find_balanced_value()?.map_or_else(|| self.find_unbalanced_value(), Ok)
    }

    /// The value, if it quotes parameter elements and each of them is closed.
    fn find_balanced_value(&self) -> Result<Option<ParameterValue<'a>>, ParseError> {
        let (mut open_tags, mut last_quote, mut has_swapped_tags) = (Vec::new(), None, false);
        for (range, tag) in self.find_unquoted_tags() {
            match tag {
                Some(Tag::ParameterStart(key)) => open_tags.push((range, key)),
                Some(Tag::ParameterEnd) => match open_tags.pop() {
                    Some((opening, key)) if self.has_same_layout(&opening, &range) => {
                        has_swapped_tags |= self.is_sibling(key)
                            && self.is_in_markup_position(&opening)
                            && self.text[opening.end..range.start].trim().is_empty();
                        last_quote = Some((opening, range.end, key));
                    }
                    None if has_swapped_tags => return Err(Malformed),
                    None if last_quote.is_some() && self.is_terminator(&range)? => {
                        let trailing = last_quote.filter(|(opening, end, _)| {
                            self.is_in_markup_position(opening)
                                && !self.text[..opening.start].trim().is_empty()
                                && self.text[*end..range.start].trim().is_empty()
                        });
                        let trailing_key = trailing.map(|(_, _, key)| key);
                        return Ok(Some(ParameterValue {
                            trailing_key,
                            ..self.slice_value(0..range.start, range.end)
                        }));
                    }
                    _ => break,
                },
                Some(Tag::CallEnd | Tag::FunctionStart(_)) => break,
                _ => {}
            }
        }
        Ok(None)
    }

    fn find_unbalanced_value(&self) -> Result<ParameterValue<'a>, ParseError> {
        // Where the closing tags of the call start, if this value's own closing tag turns out to be missing.
        let mut call_end: Option<usize> = None;
        let (mut closing_tags_end, mut repeated_tags_end) = (0, 0);
        let (mut start, mut has_later_call, mut orphan_tags) = (0, false, Vec::<Range<usize>>::new());
        let end_call = |start, end: Option<usize>| {
            let end = end.filter(|&end| self.is_call_end(end)).ok_or(Malformed)?;
            Ok(self.slice_unclosed_value(start..end))
        };
        let mut tags = self.find_unquoted_tags();
        let mut value = loop {
            let Some((range, tag)) = tags.next() else {
                // A truncated value may have continued after tags that it quotes.
                if call_end.is_none() || self.state == InputState::Truncated && !has_later_call {
                    return Err(Incomplete);
                }
                break end_call(start, call_end)?;
            };
            let continues_call_end =
                call_end.is_some() && self.text[closing_tags_end..range.start].trim_start().is_empty();
            if continues_call_end && tag.is_some_and(Tag::is_closing) {
                closing_tags_end = range.end;
            }
            let mut after = Scanner(&self.text[range.end..]);
            match tag {
                None => has_later_call = call_end.is_some(),
                Some(Tag::ParameterEnd) if continues_call_end && after.peek_tag() == Ok(Tag::CallEnd) => {}
                Some(Tag::ParameterEnd) if range.start >= repeated_tags_end => {
                    let has_opening_tag = self.text[start..range.start].contains("<parameter");
                    let may_be_markup = self.is_in_markup_position(&range) && !has_opening_tag;
                    let mut last = range.clone();
                    if may_be_markup && after.skip_tags(|tag| tag == Tag::ParameterEnd) > 0 {
                        last.end = self.text.len() - after.0.len();
                    }
                    repeated_tags_end = last.end;
                    if self.is_terminator(&last)? {
                        break self.slice_value(start..range.start, last.end);
                    }
                    if may_be_markup && (!self.has_block_layout() || self.is_line_end(range.end)) {
                        orphan_tags.push(range);
                    }
                }
                Some(Tag::ParameterStart(key))
                    if key == self.key && self.text[start..range.start].trim().is_empty() =>
                {
                    start = range.end;
                }
                Some(Tag::ParameterStart(key)) => {
                    let is_markup = self.is_in_markup_position(&range);
                    if is_markup && (call_end.is_some() || key == self.key) {
                        return Err(Malformed);
                    }
                    if self.starts_next_argument(&range, key) {
                        break self.slice_unclosed_value(start..range.start);
                    }
                }
                Some(Tag::FunctionStart(_)) => {
                    let has_body = matches!(after.peek_tag(), Ok(Tag::ParameterStart(_)) | Err(Incomplete));
                    if has_body && (call_end.is_some() || self.is_in_markup_position(&range)) {
                        break end_call(start, call_end)?;
                    }
                }
                Some(Tag::CallStart) if after.expect_any(&["{", "["]).is_ok() => has_later_call = call_end.is_some(),
                Some(Tag::FunctionEnd | Tag::CallEnd) if !continues_call_end => {
                    let is_pair = tag == Some(Tag::FunctionEnd) && after.peek_tag() == Ok(Tag::CallEnd);
                    if is_pair || self.is_in_markup_position(&range) {
                        if has_later_call {
                            return Err(Malformed);
                        }
                        (call_end, closing_tags_end) = (Some(range.start), range.end);
                    }
                }
                Some(_) => {}
            }
        };
        let end = self.text.len() - value.rest.len();
        let orphans = orphan_tags
            .iter()
            .filter_map(|tag| self.text.get(tag.end..end)?.split("</parameter>").find(|part| !part.trim().is_empty()));
        value.orphans = orphans.collect();
        Ok(value)
    }

    /// Whether the `</parameter>` at `range` is followed by the rest of a call, and not by more of a value.
    fn is_terminator(&self, range: &Range<usize>) -> Result<bool, ParseError> {
        let is_markup = self.is_in_markup_position(range);
        let mut after = Scanner(&self.text[range.end..]);
        match after.read_tag() {
            Ok(Tag::ParameterStart(key)) => Ok(is_markup || self.is_line_end(range.end) || self.is_sibling(key)),
            Ok(Tag::FunctionEnd) if is_markup && after.peek_tag() == Ok(Tag::CallEnd) => Ok(true),
            Ok(_) | Err(Incomplete) if self.state == InputState::Partial => Err(Incomplete),
            Ok(Tag::FunctionEnd | Tag::CallEnd) => {
                after.skip_tags(|tag| matches!(tag, Tag::FunctionEnd | Tag::CallEnd));
                Ok(!continues_value(after.0))
            }
            Ok(Tag::CallStart) => Ok(is_markup && matches!(after.peek_tag(), Ok(Tag::FunctionStart(_)))),
            _ => Ok(false),
        }
    }

    /// Whether the closing tags at `index` can end a call. A `</function>` in the middle of a text cannot.
    fn is_call_end(&self, index: usize) -> bool {
        let mut scanner = Scanner(&self.text[index..]);
        scanner.skip_tags(|tag| matches!(tag, Tag::FunctionEnd | Tag::ParameterEnd));
        scanner.is_blank() || matches!(scanner.peek_tag(), Ok(Tag::CallEnd | Tag::CallStart | Tag::FunctionStart(_)))
    }

    /// Whether the opening tag at `range` starts an argument, although this value is not closed.
    fn starts_next_argument(&self, range: &Range<usize>, key: &str) -> bool {
        let starts_line = self.text[..range.start].trim_end_matches([' ', '\t']).ends_with('\n');
        let (ends_line, rest) = (self.is_line_end(range.end), &self.text[range.end..]);
        let has_valid_type = || {
            let text = find_tags(rest).next().map_or(rest, |(next, _)| &rest[..next.start]);
            !text.trim().is_empty() && coerce::matches_type(self.schema, key, text)
        };
        self.is_sibling(key)
            && (starts_line && ends_line || (starts_line || ends_line || !self.has_block_layout()) && has_valid_type())
    }

    /// Whether `key` could be the call's next argument.
    fn is_sibling(&self, key: &str) -> bool {
        key != self.key
            && self.previous.iter().all(|previous| previous.key != key)
            && (self.declared.is_open || self.declared.names.contains(&key))
    }

    /// The tags of the text. A complete call of either syntax, with the `</tool_call>` after it, is one `None`.
    fn find_unquoted_tags(&self) -> impl Iterator<Item = (Range<usize>, Option<Tag<'a>>)> {
        let mut quote_end = 0;
        find_tags(self.text).filter_map(move |(range, tag)| {
            if range.start < quote_end {
                return None;
            }
            let call_end = match tag {
                Tag::FunctionStart(_) => self.find_function_end(range.start),
                Tag::CallStart => self.find_json_call_end(range.end),
                _ => None,
            };
            if let Some(end) = call_end {
                quote_end = end;
                return Some((range.start..end, None));
            }
            Some((range, Some(tag)))
        })
    }

    fn find_json_call_end(&self, start: usize) -> Option<usize> {
        let mut scanner = Scanner(&self.text[start..]);
        literal::parse_value(&mut scanner, 0).ok().filter(|value| value.is_object() || value.is_array())?;
        scanner.skip_tags(|tag| tag == Tag::CallEnd);
        Some(self.text.len() - scanner.0.len())
    }

    fn find_function_end(&self, start: usize) -> Option<usize> {
        let mut open_tags = Vec::new();
        for (range, tag) in find_tags(&self.text[start..]) {
            let range = start + range.start..start + range.end;
            match (tag, open_tags.last()) {
                _ if open_tags.len() > MAX_QUOTE_DEPTH => return None,
                (Tag::FunctionStart(_) | Tag::ParameterStart(_), _) => open_tags.push((range.clone(), tag)),
                (Tag::ParameterEnd, Some((opening, Tag::ParameterStart(_))))
                    if self.has_same_layout(opening, &range) =>
                {
                    open_tags.pop();
                }
                (Tag::FunctionEnd, Some((_, Tag::FunctionStart(_)))) => drop(open_tags.pop()),
                (Tag::CallStart | Tag::CallEnd, Some((_, Tag::ParameterStart(_)))) => {}
                _ => return None,
            }
            if open_tags.is_empty() {
                let mut after = Scanner(&self.text[range.end..]);
                after.skip_tags(|tag| tag == Tag::CallEnd);
                return Some(self.text.len() - after.0.len());
            }
        }
        None
    }

    /// Templates put each tag on a line of its own. Models sometimes write a value on the line of its tags.
    fn has_block_layout(&self) -> bool {
        self.is_line_end(0)
    }

    fn is_in_markup_position(&self, tag: &Range<usize>) -> bool {
        !self.has_block_layout() || self.text[..tag.start].ends_with('\n')
    }

    /// A tag in the middle of a sentence does not pair with one on a line of its own.
    fn has_same_layout(&self, opening: &Range<usize>, closing: &Range<usize>) -> bool {
        let starts_line = |tag: &Range<usize>| self.text[..tag.start].ends_with('\n');
        let is_empty = self.text[opening.end..closing.start].trim().is_empty();
        match starts_line(closing) {
            true => starts_line(opening) || self.is_line_end(opening.end) && !is_empty,
            false => !(starts_line(opening) && self.is_line_end(opening.end)),
        }
    }

    fn is_line_end(&self, index: usize) -> bool {
        self.text[index..].starts_with('\n') || self.text[index..].starts_with("\r\n")
    }

    /// One newline on each side is layout. Any more belong to the value, which may be a file.
    fn slice_value(&self, range: Range<usize>, rest_start: usize) -> ParameterValue<'a> {
        let text = &self.text[range];
        let line_end = if text.starts_with("\r\n") { "\r\n" } else { "\n" };
        let text = text.strip_prefix(line_end).unwrap_or(text);
        let text = text.strip_suffix(line_end).unwrap_or(text);
        let rest = &self.text[rest_start..];
        ParameterValue { key: self.key, text, rest, orphans: Vec::new(), trailing_key: None, is_closed: true }
    }

    /// A value without `</parameter>` may end in a misspelling of it, such as `</parameter/>`, or in `</KEY>`.
    fn slice_unclosed_value(&self, range: Range<usize>) -> ParameterValue<'a> {
        let text = self.text[range.clone()].trim_end();
        let misspelled = text.rsplit_once("</").filter(|(before, tag)| {
            let name = tag.trim_end_matches(['>', '/', ' ']);
            let is_word = name.chars().all(|character| character.is_alphanumeric() || "_-.=".contains(character));
            is_word && (name.starts_with("param") || name == self.key) && !before.contains(&format!("<{name}"))
        });
        let end = misspelled.map_or(range.end, |(before, _)| range.start + before.len());
        ParameterValue { is_closed: false, ..self.slice_value(range.start..end, range.end) }
    }
}

/// Whether the next tag in `text` closes a value, which shows that `text` starts inside one.
pub(super) fn continues_value(text: &str) -> bool {
    find_tags(text).next().is_some_and(|(range, tag)| {
        tag == Tag::ParameterEnd && Scanner(&text[range.end..]).peek_tag() != Ok(Tag::CallEnd)
    })
}
