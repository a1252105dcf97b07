//! Carries the numbers of tool-call arguments through a `serde_json::Value` with every digit.
//!
//! `Value` rounds to 64 bits, and serde_json's `arbitrary_precision` would change how every dependency deserializes.
//! So such a number travels as a string with a marker prefix, and [`unmark`] turns it back in the serialized text.

use std::borrow::Cow;
use std::sync::LazyLock;

use serde_json::Value;

/// Random, so that no user's string starts with it.
static MARKER: LazyLock<String> = LazyLock::new(|| format!("{:016x}#", fastrand::u64(..)));
/// serde_json refuses deeper documents.
const MAX_DEPTH: usize = 128;

/// The keys that lead to an object of arguments, without the array indices between them.
pub type KeyPath = &'static [&'static str];

/// The value of `digits`, which must be a JSON number.
pub fn to_value(digits: &str) -> Value {
    parse_losslessly(digits).unwrap_or_else(|| format!("{}{digits}", *MARKER).into())
}

/// The digits of a marked number, given the string that carries it.
pub fn get_digits(text: &str) -> Option<&str> {
    text.strip_prefix(&**MARKER).filter(|digits| is_json_number(digits))
}

/// The document `json` with each number inside one of `paths` marked, if parsing and printing would change it.
pub fn mark<'a>(json: &'a str, paths: &[KeyPath]) -> Cow<'a, str> {
    let bytes = json.as_bytes();
    let (mut marked, mut copied_length, mut index) = (String::new(), 0, 0);
    // The current key of each open object.
    let (mut keys, mut last_string) = (Vec::new(), "");
    while let Some(&byte) = bytes.get(index) {
        let start = index;
        index += 1;
        match byte {
            b'"' => {
                let Some(end) = find_closing_quote(json, index) else { break };
                (last_string, index) = (&json[index..end], end + 1);
            }
            b'{' if keys.len() == MAX_DEPTH => break,
            b'{' => keys.push(""),
            b'}' => drop(keys.pop()),
            b':' => keys.last_mut().into_iter().for_each(|key| *key = last_string),
            b'-' | b'0'..=b'9' if paths.iter().any(|path| keys.len() > path.len() && keys.starts_with(path)) => {
                index += bytes[index..].iter().take_while(|byte| b"0123456789+-.eE".contains(byte)).count();
                let digits = &json[start..index];
                if is_json_number(digits) && parse_losslessly(digits).is_none() {
                    marked.extend([&json[copied_length..start], "\"", MARKER.as_str(), digits, "\""]);
                    copied_length = index;
                }
            }
            _ => {}
        }
    }
    if copied_length == 0 { json.into() } else { (marked + &json[copied_length..]).into() }
}

/// The serialized document `json` with its marked numbers as numbers again.
pub fn unmark(json: String) -> String {
    if !json.contains(&**MARKER) {
        return json;
    }
    let opening = format!("\"{}", *MARKER);
    let mut pieces = json.split(&opening);
    let mut unmarked = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.split_once('"').filter(|(digits, _)| is_json_number(digits)) {
            Some((digits, rest)) => unmarked.extend([digits, rest]),
            None => unmarked.extend([opening.as_str(), piece]),
        }
    }
    unmarked
}

pub fn is_json_number(text: &str) -> bool {
    let is_digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
    let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, "0"));
    is_digits(integer)
        && (integer == "0" || !integer.starts_with('0'))
        && is_digits(fraction)
        && is_digits(exponent.strip_prefix(['+', '-']).unwrap_or(exponent))
}

/// The number, if both serde_json and a chat template print it as `digits`. They differ on when to use an exponent.
fn parse_losslessly(digits: &str) -> Option<Value> {
    let number: serde_json::Number = digits.parse().ok()?;
    let is_lossless =
        !number.is_f64() || !digits.contains(['e', 'E']) && !digits.contains("0.0000") && number.to_string() == digits;
    is_lossless.then(|| number.into())
}

fn find_closing_quote(json: &str, start: usize) -> Option<usize> {
    let mut quotes = json[start..].match_indices('"').map(|(offset, _)| start + offset);
    quotes.find(|&index| json[..index].bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marked_numbers_survive_parsing_and_serializing() {
        for digits in ["100000000000000000123", "-9223372036854775809", "3.10", "1E+5", "1e999", "-0", "0.00001"] {
            let json = format!(r#"{{"a":[{{"b":{{"x\\":[{digits},"\"1.50"],"y":2.5}}}}],"b":{{"x":7}}}}"#);
            let value: Value = serde_json::from_str(&mark(&json, &[&["a", "b"]])).unwrap();
            assert_eq!(value["a"][0]["b"]["x\\"][0].as_str().and_then(get_digits), Some(digits));
            assert_eq!(value["a"][0]["b"]["y"], 2.5);
            assert_eq!(unmark(value.to_string()), json);
        }
    }

    #[test]
    fn numbers_outside_the_paths_and_invalid_numbers_are_not_marked() {
        for json in [r#"{"a": 1.50, "c": {"a": {"x": 1.50}}}"#, r#"{"a": {"x": 01.50, "y": 1.e5, "z": "1.50"#] {
            assert_eq!(mark(json, &[&["a"]]), json);
        }
    }
}
