//! Formats the lines of a Chinese receipt, whose values come from a server or a cloud provider.

use std::fmt;

const MAX_LINE_LENGTH: usize = 2000;

/// Replaces control characters, so that untrusted text cannot add lines or move a terminal's cursor.
pub fn one_line(text: &str) -> String {
    text.chars().map(|character| if character.is_control() { ' ' } else { character }).take(MAX_LINE_LENGTH).collect()
}

/// Starts a new line for each label that has a value.
pub fn write_lines<'a>(
    formatter: &mut fmt::Formatter<'_>,
    lines: impl IntoIterator<Item = (&'a str, Option<String>)>,
) -> fmt::Result {
    let mut filled = lines.into_iter().filter_map(|(label, value)| Some((label, value?)));
    filled.try_for_each(|(label, value)| write!(formatter, "\n{label}：{}", one_line(&value)))
}
