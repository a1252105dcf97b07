//! Decodes user-edited text files, and diagnoses full-width punctuation that an input method has substituted for ASCII.

use std::io::{self, ErrorKind};
use std::path::Path;

/// UTF-8, without its byte-order mark.
pub fn decode(bytes: &[u8]) -> io::Result<&str> {
    str::from_utf8(bytes).map(|text| text.trim_start_matches('\u{feff}')).map_err(|error| {
        let line = bytes[..error.valid_up_to()].split(|&byte| byte == b'\n').count();
        io::Error::new(ErrorKind::InvalidData, format!("line {line} is not UTF-8 text; save it as UTF-8"))
    })
}

/// [`decode`] of a whole file.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    decode(&std::fs::read(path)?).map(str::to_owned)
}

/// The ASCII character that `typed` resembles.
fn to_ascii(typed: char) -> Option<char> {
    match typed {
        '“' | '”' => Some('"'),
        '‘' | '’' => Some('\''),
        '【' => Some('['),
        '】' => Some(']'),
        '。' => Some('.'),
        '、' => Some(','),
        '\u{a0}' | '\u{3000}' => Some(' '),
        '！'..='～' => char::from_u32(u32::from(typed) - u32::from('！') + u32::from('!')),
        _ => None,
    }
}

/// Advice on the first character outside the strings and the comment of `line` that only looks like ASCII.
/// It quotes nothing else, as the line may hold a key.
pub fn find_confusable_character(line: &str) -> Option<String> {
    let advice = |typed| match to_ascii(typed)? {
        ' ' => Some(format!("U+{:04X} only looks like a space; type a plain one", u32::from(typed))),
        meant => Some(format!("`{typed}` only looks like `{meant}`; type that in its place")),
    };
    let (mut letters, mut open, mut false_end) = (line.chars(), None, None);
    while let Some(letter) = letters.next() {
        match (open, letter) {
            (None, '#') => break,
            (None, '"' | '\'') => (open, false_end) = (Some(letter), None),
            (None, _) if to_ascii(letter).is_some() => return advice(letter),
            (Some('"'), '\\') => drop(letters.next()),
            (Some(_), _) if open == Some(letter) => open = None,
            (Some(_), _) if open == to_ascii(letter) => false_end = Some(letter),
            _ => {}
        }
    }
    open.and(false_end).and_then(advice)
}

/// What is wrong with the JSON in `text`.
pub fn describe_json_error(text: &str, error: &serde_json::Error) -> String {
    // A line end inside a string is counted as column 0 of the next line.
    let line = text.lines().nth(error.line().saturating_sub(if error.column() == 0 { 2 } else { 1 }));
    let advice = line.filter(|_| !error.is_data()).and_then(find_confusable_character);
    advice.map_or_else(|| error.to_string(), |advice| format!("{error}: {advice}"))
}

/// [`find_confusable_character`] for the line of a TOML error.
pub fn find_toml_confusable(text: &str, error: &toml::de::Error) -> Option<String> {
    let start = text.get(..error.span()?.start)?.rfind('\n').map_or(0, |end| end + 1);
    find_confusable_character(text[start..].lines().next()?)
}

/// `word` as one word of a shell command that is shown to the user.
pub fn quote_word(word: &str) -> std::borrow::Cow<'_, str> {
    shlex::Quoter::new().allow_nul(true).quote(word).unwrap_or(word.into())
}

/// The first `max_chars` characters of `text`, followed by `...` if it has more.
pub fn truncate(text: &str, max_chars: usize) -> String {
    match text.char_indices().nth(max_chars) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

/// [`truncate`], with a space in place of each line break or other control character.
pub fn truncate_to_line(text: &str, max_chars: usize) -> String {
    truncate(text, max_chars).replace(char::is_control, " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn truncation_counts_characters_and_marks_omitted_text() {
        assert_eq!(truncate("模型", 2), "模型");
        assert_eq!(truncate("模型名", 2), "模型...");
        assert_eq!(truncate_to_line("a\nbc", 3), "a b...");
    }

    #[test]
    fn a_byte_order_mark_is_dropped_and_another_encoding_is_refused_by_line() {
        assert_eq!(decode("\u{feff}模型\r\n".as_bytes()).unwrap(), "模型\r\n");
        let (gbk, utf_16) = (b"a = 1\r\n# \xc4\xa3\xd0\xcd\r\n", b"\xff\xfea\0");
        assert_eq!(decode(gbk).unwrap_err().to_string(), "line 2 is not UTF-8 text; save it as UTF-8");
        assert_eq!(decode(utf_16).unwrap_err().to_string(), "line 1 is not UTF-8 text; save it as UTF-8");
    }

    #[test]
    fn full_width_punctuation_is_named_only_where_it_stands_for_syntax() {
        for (line, advice) in [
            ("path = “模型”", "`“` only looks like `\"`"),
            ("path = \"模型”", "`”` only looks like `\"`"),
            ("stop = [\"，\"，\"。\"]", "`，` only looks like `,`"),
            ("【models.a】", "`【` only looks like `[`"),
            ("threads\u{3000}= 2", "U+3000 only looks like a space"),
            ("threads = ２", "`２` only looks like `2`"),
        ] {
            assert!(find_confusable_character(line).unwrap().starts_with(advice), "{line}");
        }
        for line in ["prompt = \"你好，“朋友”。\\\"：\" # 注释：甲", "path = '模型（新）'", "path = \"open"]
        {
            assert_eq!(find_confusable_character(line), None, "{line}");
        }
    }

    #[test]
    fn a_json_error_names_the_confusable_character_on_its_line() {
        for (text, advice) in [("{\n\"a\"：1\n}", "`：`"), ("{\n\"a\": \"b”\n}", "`”`")] {
            let error = serde_json::from_str::<serde_json::Value>(text).unwrap_err();
            assert!(describe_json_error(text, &error).contains(advice), "{error}");
        }
    }
}
