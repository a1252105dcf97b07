//! Parses the delimiters around calls of either syntax: `<tool_call>` tags, a code fence, `<tools>` tags, or none.

use super::boundary::continues_value;
use super::scan::ParseError::{self, Incomplete, Malformed};
use super::scan::{Scanner, Tag, find_tags};
use super::{CALL_START, InputState, ToolCall, ToolSet, json, xml};

/// The calls in the `<tool_call>` element that `text` starts with, and its length. One of its two tags may be missing.
pub(super) fn parse_tagged(
    text: &str,
    tools: &ToolSet,
    state: InputState,
) -> Result<(Vec<ToolCall>, usize), ParseError> {
    let mut scanner = Scanner(text);
    let is_tagged = scanner.skip_tags(|tag| tag == Tag::CallStart) > 0;
    let (calls, is_xml) = parse_sequence(&mut scanner, tools, is_tagged, state)?;
    match scanner.peek_tag() {
        Ok(Tag::CallEnd) if is_tagged => drop(scanner.read_tag()),
        // Without its opening tag, a call followed by prose is an example.
        Ok(Tag::CallEnd) => {
            scanner.skip_tags(|tag| tag == Tag::CallEnd);
            match scanner.peek_tag() {
                Ok(Tag::CallStart | Tag::FunctionStart(_)) => {}
                Err(Incomplete) if state == InputState::Partial => return Err(Incomplete),
                _ if scanner.is_blank() => {}
                _ => return Err(Malformed),
            }
        }
        Err(Incomplete) if state == InputState::Partial => return Err(Incomplete),
        _ if !is_tagged => return Err(Malformed),
        Ok(Tag::CallStart) => {}
        Err(Incomplete) => scanner.0 = "",
        Err(Malformed) if is_xml && state == InputState::Partial => return Err(Incomplete),
        Err(Malformed) if is_xml && !continues_value(scanner.0) => {}
        _ => return Err(Malformed),
    }
    Ok((calls, text.len() - scanner.0.len()))
}

/// The calls of `text`, if it is the end of a finished message and holds only calls of offered tools.
pub(super) fn parse_whole_message(text: &str, tools: &ToolSet, state: InputState) -> Result<Vec<ToolCall>, ParseError> {
    let (mut scanner, mut calls) = (Scanner(text), Vec::new());
    while calls.is_empty() || !scanner.is_blank() {
        let closing = match scanner.expect_any(&["```json", "```xml", "```tool_call", "```", "<tools>"]) {
            Ok("<tools>") => Some("</tools>"),
            Ok(_) if ["json", "xml", "tool_call"].iter().any(|language| language.starts_with(scanner.0)) => {
                return Err(Incomplete);
            }
            Ok(_) => Some("```"),
            Err(Incomplete) => return Err(Incomplete),
            Err(Malformed) => None,
        };
        loop {
            scanner.skip_tags(|tag| tag == Tag::CallStart);
            calls.extend(parse_sequence(&mut scanner, tools, false, state)?.0);
            scanner.skip_tags(|tag| tag == Tag::CallEnd);
            match scanner.peek_tag() {
                Ok(Tag::CallStart) => {}
                Err(Incomplete) if state == InputState::Partial => return Err(Incomplete),
                _ => break,
            }
        }
        closing.map(|closing| scanner.expect(closing)).transpose()?;
    }
    match state {
        InputState::Complete if calls.iter().all(|call| tools.parameters.contains_key(&call.name)) => Ok(calls),
        InputState::Partial => Err(Incomplete),
        _ => Err(Malformed),
    }
}

/// Parses consecutive calls, and returns whether they use the XML syntax. Models confuse the two syntaxes, so both
/// are accepted regardless of the template.
fn parse_sequence(
    scanner: &mut Scanner,
    tools: &ToolSet,
    is_tagged: bool,
    state: InputState,
) -> Result<(Vec<ToolCall>, bool), ParseError> {
    let (mut calls, is_xml) = (Vec::new(), scanner.0.trim_start().starts_with('<'));
    loop {
        let has_next = if is_xml {
            calls.push(xml::parse_call(scanner, tools, is_tagged, state)?);
            scanner.skip_tags(|tag| matches!(tag, Tag::FunctionEnd | Tag::ParameterEnd));
            matches!(scanner.peek_tag(), Ok(Tag::FunctionStart(_)))
        } else {
            calls.extend(json::parse_calls(scanner, tools, is_tagged)?);
            scanner.expect(",").is_ok() || scanner.0.trim_start().starts_with('{')
        };
        if !has_next {
            return Ok((calls, is_xml));
        }
    }
}

/// The content length in bytes of `text`, which starts with a rejected call or a mention of a tag. A rejected call is
/// content up to its matching closing tag, since its arguments may quote a call that must not be executed.
pub(super) fn measure_rejected(text: &str, state: InputState) -> Option<usize> {
    let (mut scanner, is_tagged) = (Scanner(text), text.starts_with(CALL_START));
    let opening = scanner.read_tag();
    let body = opening.and_then(|_| scanner.expect_any(&["<", "{", "["]));
    match body {
        Err(Incomplete) if state == InputState::Partial => return None,
        Err(_) => return Some('<'.len_utf8()),
        Ok(_) => {}
    }
    let mut depth = 0_usize;
    for (range, tag) in find_tags(text) {
        match (tag, is_tagged) {
            (Tag::CallStart, true) | (Tag::FunctionStart(_), false) => depth += 1,
            (Tag::CallEnd, true) | (Tag::FunctionEnd, false) if depth == 1 => return Some(range.end),
            (Tag::CallEnd, true) | (Tag::FunctionEnd, false) => depth -= 1,
            _ => {}
        }
    }
    (state != InputState::Partial).then_some(text.len())
}
