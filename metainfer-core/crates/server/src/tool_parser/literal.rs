//! Parses a JSON value or a Python literal. Templates print earlier calls as Python does, and models imitate them.
//! Numbers keep their digits, as [`exact_number`] values.

use metainfer_util::exact_number;
use serde_json::{Map, Value};

use super::scan::ParseError::{self, Incomplete, Malformed};
use super::scan::Scanner;

/// Below serde_json's limit of 128, so that a call still parses when it returns inside a request.
const MAX_DEPTH: usize = 100;

/// The literal that is all of `text`.
pub(super) fn parse_complete(text: &str) -> Option<Value> {
    let mut scanner = Scanner(text);
    parse_value(&mut scanner, 0).ok().filter(|_| scanner.is_blank())
}

pub(super) fn parse_value(scanner: &mut Scanner, depth: usize) -> Result<Value, ParseError> {
    scanner.0 = scanner.0.trim_start();
    match scanner.0.chars().next().ok_or(Incomplete)? {
        _ if depth > MAX_DEPTH => Err(Malformed),
        '{' => parse_object(scanner, depth),
        '[' => parse_list(scanner, depth, "]"),
        '(' => parse_list(scanner, depth, ")"),
        '"' | '\'' => parse_string(scanner).map(Value::from),
        '-' | '0'..='9' => parse_number(scanner, depth).map(exact_number::to_value),
        _ => Ok(match scanner.expect_any(&["true", "True", "false", "False", "null", "None"])? {
            "true" | "True" => true.into(),
            "false" | "False" => false.into(),
            _ => Value::Null,
        }),
    }
}

fn parse_object(scanner: &mut Scanner, depth: usize) -> Result<Value, ParseError> {
    scanner.expect("{")?;
    let mut object = Map::new();
    while scanner.expect("}").is_err() {
        let key = match scanner.0.trim_start().starts_with(|character: char| character.is_ascii_digit()) {
            true => parse_number(scanner, depth + 1)?.to_owned(),
            false => parse_string(scanner)?,
        };
        scanner.expect(":")?;
        let value = parse_value(scanner, depth + 1)?;
        // Two objects whose `}, {` is missing would otherwise merge.
        if object.get(&key).is_some_and(|previous| *previous != value) {
            return Err(Malformed);
        }
        object.insert(key, value);
        if scanner.expect_any(&[",", "}"])? == "}" {
            break;
        }
    }
    Ok(object.into())
}

fn parse_list(scanner: &mut Scanner, depth: usize, closing: &str) -> Result<Value, ParseError> {
    scanner.expect_any(&["[", "("])?;
    let mut items = Vec::new();
    while scanner.expect(closing).is_err() {
        items.push(parse_value(scanner, depth + 1)?);
        match scanner.expect_any(&[",", closing])? {
            "," => {}
            // `(1)` is not a tuple.
            ")" if items.len() == 1 => return Err(Malformed),
            _ => break,
        }
    }
    Ok(items.into())
}

fn parse_number<'a>(scanner: &mut Scanner<'a>, depth: usize) -> Result<&'a str, ParseError> {
    let text = scanner.0.trim_start();
    let rest = text.trim_start_matches(|character| "0123456789+-.eE".contains(character));
    if rest.is_empty() && depth > 0 {
        return Err(Incomplete);
    }
    scanner.0 = rest;
    Some(&text[..text.len() - rest.len()]).filter(|digits| exact_number::is_json_number(digits)).ok_or(Malformed)
}

/// Unescaped newlines and tabs are accepted, since models write them.
fn parse_string(scanner: &mut Scanner) -> Result<String, ParseError> {
    let is_python = scanner.expect_any(&["\"", "'"])? == "'";
    let quote = if is_python { '\'' } else { '"' };
    let mut text = String::new();
    loop {
        let (plain, rest) = scanner.0.split_at(scanner.0.find([quote, '\\']).ok_or(Incomplete)?);
        // A string that lost its closing quote would otherwise end at a quote of the next call.
        if plain.contains("\n<tool_call>") {
            return Err(Malformed);
        }
        text += plain;
        scanner.0 = &rest[1..];
        if rest.starts_with(quote) {
            return Ok(text);
        }
        let escaped = scanner.0.chars().next().ok_or(Incomplete)?;
        scanner.0 = &scanner.0[escaped.len_utf8()..];
        let character = match escaped {
            '"' | '\'' | '\\' => escaped,
            'b' => '\u{8}',
            'f' => '\u{c}',
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'u' => parse_utf16_escape(scanner)?,
            '/' if !is_python => '/',
            // The backslashes were not escaped, so in `"C:\new\dir"` the `\n` is not a newline either.
            _ if !is_python => return Err(Malformed),
            'a' => '\u{7}',
            'v' => '\u{b}',
            'x' => char::from_u32(parse_hex(scanner, 2)?).ok_or(Malformed)?,
            'U' => char::from_u32(parse_hex(scanner, 8)?).ok_or(Malformed)?,
            '0'..='7' | 'N' | '\n' => return Err(Malformed),
            _ => {
                text.push('\\');
                escaped
            }
        };
        text.push(character);
    }
}

fn parse_utf16_escape(scanner: &mut Scanner) -> Result<char, ParseError> {
    let mut units = vec![parse_hex(scanner, 4)? as u16];
    if (0xd800..0xdc00).contains(&units[0]) {
        scanner.expect("\\u")?;
        units.push(parse_hex(scanner, 4)? as u16);
    }
    char::decode_utf16(units).next().and_then(Result::ok).ok_or(Malformed)
}

fn parse_hex(scanner: &mut Scanner, digit_count: usize) -> Result<u32, ParseError> {
    let mut code = 0;
    for index in 0..digit_count {
        let byte = *scanner.0.as_bytes().get(index).ok_or(Incomplete)?;
        code = code << 4 | char::from(byte).to_digit(16).ok_or(Malformed)?;
    }
    scanner.0 = &scanner.0[digit_count..];
    Ok(code)
}
