//! A call in the XML syntax. It is not real XML: nothing is escaped, and only the schema distinguishes `1` from `"1"`.

use serde_json::{Map, Value};

use super::boundary::{ParameterValue, ValueScanner};
use super::scan::ParseError::{self, Incomplete, Malformed};
use super::scan::{Scanner, Tag, find_tags};
use super::types::{DeclaredParameters, get_list};
use super::{Enforcement, InputState, ToolCall, ToolSet, coerce};

/// The function element at `scanner`. Without `is_tagged`, it must name an offered tool.
pub(super) fn parse_call(
    scanner: &mut Scanner,
    tools: &ToolSet,
    is_tagged: bool,
    state: InputState,
) -> Result<ToolCall, ParseError> {
    let Tag::FunctionStart(name) = scanner.read_tag()? else { return Err(Malformed) };
    if !is_tagged && !tools.parameters.contains_key(name) {
        return Err(Malformed);
    }
    scanner.skip_tags(|tag| tag == Tag::FunctionStart(name));
    let schema = tools.get_schema(name);
    let declared = DeclaredParameters::from_schema(schema);
    let is_constrained = tools.enforcement != Enforcement::None;
    let mut values = Vec::new();
    loop {
        let mut after = *scanner;
        match after.read_tag()? {
            Tag::ParameterStart(key) => {
                let text = after.0;
                let value_scanner = ValueScanner { text, key, schema, declared: &declared, previous: &values, state };
                let value = match is_constrained {
                    true => value_scanner.find_constrained_value()?,
                    false => value_scanner.find_value()?,
                };
                // Two calls whose tags between them are missing would otherwise merge.
                if values.iter().any(|previous| previous.key == key && previous.text != value.text) {
                    return Err(Malformed);
                }
                scanner.0 = value.rest;
                values.push(value);
            }
            Tag::FunctionEnd => break,
            Tag::CallEnd => match after.peek_tag() {
                Err(Incomplete) if state == InputState::Partial => return Err(Incomplete),
                Ok(Tag::ParameterStart(_)) => return Err(Malformed),
                _ => break,
            },
            Tag::CallStart if !values.is_empty() => break,
            _ => return Err(Malformed),
        }
    }
    if !is_constrained && is_ambiguous(schema, &declared, &values) {
        return Err(Malformed);
    }
    let read_argument =
        |value: &ParameterValue| Some((value.key.to_owned(), coerce::read_unquoted(schema, value.key, value.text)?));
    Ok(ToolCall::new(name, &values.iter().filter_map(read_argument).collect::<Map<_, _>>().into()))
}

/// Whether text inside a value could also be a missing argument. Neither interpretation is then safe to execute.
fn is_ambiguous(schema: &Value, declared: &DeclaredParameters, values: &[ParameterValue]) -> bool {
    let is_absent = |name: &str| values.iter().all(|value| value.key != name);
    let list_absent = || declared.names.iter().copied().filter(|name| is_absent(name));
    let may_be_argument = |orphan: &&str| {
        let first_line = orphan.trim_start().lines().next().unwrap_or_default();
        let has_broken_tag = |name| first_line.contains(['<', '>']) && first_line.contains(name);
        // Once markup has needed a repair, another unmatched tag cannot be assumed to be text.
        values.iter().any(|value| !value.is_closed)
            || declared.is_open
            || list_absent().any(|name| has_broken_tag(name) || coerce::matches_type(schema, name, orphan))
    };
    let is_required = |name: &str| get_list(schema, "required").any(|required| required == name);
    values.iter().any(|value| {
        let mut tags = find_tags(value.text).map(|(_, tag)| tag).peekable();
        tags.peek().is_some() && !coerce::matches_type(schema, value.key, value.text)
            || tags.any(|tag| matches!(tag, Tag::ParameterStart(name) if is_required(name) && is_absent(name)))
            || value.trailing_key.is_some_and(|key| list_absent().any(|name| name == key))
            || value.orphans.iter().any(may_be_argument)
            || has_unmatched_opening_tag(value.text, list_absent())
            || has_unmatched_bare_tag(value, list_absent())
    })
}

/// Whether `text` has more `<parameter=...>` than `</parameter>`, and one of them is laid out as markup: on a line of
/// its own, or between two words and with one of `absent_names`.
fn has_unmatched_opening_tag<'a>(text: &str, absent_names: impl Iterator<Item = &'a str> + Clone) -> bool {
    let mut open_tags = Vec::new();
    for (range, tag) in find_tags(text) {
        match tag {
            Tag::ParameterStart(name) => open_tags.push((&text[..range.start], name, &text[range.end..])),
            Tag::ParameterEnd => drop(open_tags.pop()),
            _ => {}
        }
    }
    let is_word_character = |character: char| !character.is_whitespace() && !"`'\"".contains(character);
    open_tags.into_iter().any(|(before, name, after)| {
        before.ends_with('\n') && after.starts_with(['\n', '\r'])
            || before.ends_with(is_word_character)
                && after.starts_with(is_word_character)
                && absent_names.clone().any(|absent_name| absent_name == name)
    })
}

/// Whether a line of `value` is an unmatched `</KEY>` of its own key or `<NAME>` of one of `absent_names`. Models fall
/// back to such tags.
fn has_unmatched_bare_tag<'a>(value: &ParameterValue, mut absent_names: impl Iterator<Item = &'a str>) -> bool {
    let ParameterValue { key, text, .. } = value;
    let is_unmatched =
        |tag: String, counterpart: String| text.lines().skip(1).any(|line| line == tag) && !text.contains(&counterpart);
    text.contains("\n<")
        && (is_unmatched(format!("</{key}>"), format!("<{key}"))
            || absent_names.any(|name| is_unmatched(format!("<{name}>"), format!("</{name}>"))))
}
