//! Changes the `model` of a JSON document without building it, since that is done for every token.

use std::ops::Range;

/// Appends `document` to `out`, with the JSON string `name` as the value of its top-level `model`, if it has one.
pub(crate) fn push_renamed(out: &mut String, document: &str, name: &str) {
    match find_model_value(document.as_bytes()) {
        Some(value) => out.extend([&document[..value.start], name, &document[value.end..]]),
        None => out.push_str(document),
    }
}

/// Its ends are beside ASCII bytes, so they never split a character.
fn find_model_value(text: &[u8]) -> Option<Range<usize>> {
    let (mut offset, mut depth) = (0, 0_usize);
    loop {
        match text.get(offset)? {
            b'{' | b'[' => depth += 1,
            b'}' | b']' => depth = depth.checked_sub(1)?,
            b'"' => {
                let end = find_string_end(text, offset)?;
                if depth == 1
                    && &text[offset..end] == br#""model""#
                    && let Some(value) = text[end..].trim_ascii_start().strip_prefix(b":")
                {
                    let start = text.len() - value.trim_ascii_start().len();
                    return match &text[start..] {
                        [b'"', ..] => Some(start..find_string_end(text, start)?),
                        [b'n', b'u', b'l', b'l', ..] => Some(start..start + 4),
                        _ => None,
                    };
                }
                offset = end - 1;
            }
            _ => {}
        }
        offset += 1;
    }
}

/// Just past the quote that closes the one at `start`.
fn find_string_end(text: &[u8], start: usize) -> Option<usize> {
    let mut offset = start + 1;
    loop {
        match text.get(offset)? {
            b'"' => return Some(offset + 1),
            b'\\' => offset += 2,
            _ => offset += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;
    use serde_json::{Value, json};

    use super::*;

    const STRINGS: [&str; 8] = ["model", "\"model\":\"x\"", "\\", "}", "[", "模型", "", "id"];

    fn renamed(document: &str) -> String {
        let mut out = String::new();
        push_renamed(&mut out, document, r#""ours""#);
        out
    }

    fn object(random: &mut Rng, depth: u32) -> Value {
        (0..random.usize(..5)).map(|_| (random.choice(STRINGS).unwrap(), value(random, depth))).collect()
    }

    fn value(random: &mut Rng, depth: u32) -> Value {
        match random.u32(..if depth == 0 { 3 } else { 5 }) {
            0 => Value::Null,
            1 => json!(7),
            2 => json!(random.choice(STRINGS)),
            3 => (0..random.usize(..3)).map(|_| value(random, depth - 1)).collect(),
            _ => object(random, depth - 1),
        }
    }

    #[test]
    fn rename_matches_parser_and_preserves_other_bytes() {
        let (mut random, mut changed) = (Rng::with_seed(7), 0);
        for _ in 0..3000 {
            let document = object(&mut random, 3);
            let mut expected = document.clone();
            if let Some(model) = expected.get_mut("model").filter(|model| model.is_string() || model.is_null()) {
                (*model, changed) = (json!("ours"), changed + 1);
            }
            assert_eq!(renamed(&document.to_string()), expected.to_string());
            assert_eq!(renamed(&format!("{document:#}")), format!("{expected:#}"));
        }
        assert!(changed > 100);
    }

    #[test]
    fn document_truncated_within_model_is_unchanged() {
        let document = r#"{"a":["\\模"],"model" : "/models/模型""#;
        for (length, _) in document.char_indices() {
            assert_eq!(renamed(&document[..length]), &document[..length]);
        }
        assert!(renamed(document).ends_with(r#""model" : "ours""#));
    }
}
