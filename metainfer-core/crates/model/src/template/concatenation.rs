//! Rewrites `a ~ b` as `(a)|string ~ (b)|string`, since MiniJinja has no hook for how `~` converts values to text.

use std::ops::Range;

/// The words that bind less tightly than `~`.
const KEYWORDS: [&str; 6] = ["if", "else", "and", "or", "not", "in"];

/// The expression being scanned at one depth of brackets.
#[derive(Default)]
struct Operand {
    span: Option<Range<usize>>,
    follows_tilde: bool,
    /// The last token was an operator that binds more tightly than `~`.
    is_incomplete: bool,
}

impl Operand {
    fn extend(&mut self, token: Range<usize>, is_operator: bool) {
        self.span = Some(self.span.take().map_or(token.start, |span| span.start)..token.end);
        self.is_incomplete = is_operator;
    }

    fn finish(&mut self, precedes_tilde: bool, operands: &mut Vec<Range<usize>>) {
        operands.extend(self.span.take().filter(|_| self.follows_tilde || precedes_tilde));
        *self = Self { follows_tilde: precedes_tilde, ..Self::default() };
    }
}

pub(super) fn stringify_operands(source: &str) -> String {
    let (mut operands, mut offset) = (Vec::new(), 0);
    while let Some(found) = source[offset..].find('{') {
        let start = offset + found;
        let skip_past =
            |end: &str| source[start + 2..].find(end).map_or(source.len(), |index| start + 2 + index + end.len());
        offset = match source.as_bytes().get(start + 1) {
            Some(b'#') => skip_past("#}"),
            Some(b'%') if source[start + 2..].trim_start_matches(['-', '+']).trim_start().starts_with("raw") => {
                skip_past("endraw")
            }
            Some(&kind @ (b'%' | b'{')) => scan_tag(source, start + 2, kind == b'%', &mut operands),
            _ => start + 1,
        };
    }
    let insertions = operands.into_iter().flat_map(|span| [(span.start, "("), (span.end, ")|string")]);
    let mut insertions: Vec<_> = insertions.collect();
    insertions.sort_unstable();
    let (mut rewritten, mut copied_bytes) = (String::new(), 0);
    for (offset, text) in insertions {
        rewritten.extend([&source[copied_bytes..offset], text]);
        copied_bytes = offset;
    }
    rewritten + &source[copied_bytes..]
}

/// Collects the operands of `~` in the tag whose content starts at `offset`. Returns the offset after the tag.
fn scan_tag(source: &str, mut offset: usize, is_statement: bool, operands: &mut Vec<Range<usize>>) -> usize {
    let (mut operand, mut outer_operands) = (Operand::default(), Vec::new());
    let (closing, mut expects_statement_name) = (if is_statement { "%}" } else { "}}" }, is_statement);
    offset += usize::from(source[offset..].starts_with(['-', '+']));
    while let Some(first) = source[offset..].chars().next() {
        let rest = &source[offset..];
        if outer_operands.is_empty() && rest.starts_with(closing) {
            operand.finish(false, operands);
            return offset + closing.len();
        }
        let span = offset..offset + measure_token(rest, first);
        let token = &source[span.clone()];
        offset = span.end;
        match token {
            _ if first.is_whitespace() => {}
            _ if std::mem::take(&mut expects_statement_name) => {}
            "(" | "[" | "{" => {
                operand.extend(span, false);
                outer_operands.push(std::mem::take(&mut operand));
            }
            ")" | "]" | "}" => {
                operand.finish(false, operands);
                operand = outer_operands.pop().unwrap_or_default();
                operand.extend(span, false);
            }
            "." | "|" | "*" | "/" | "%" | "is" => operand.extend(span, true),
            "-" | "+" if operand.span.is_none() || operand.is_incomplete => operand.extend(span, true),
            "not" if operand.is_incomplete => operand.extend(span, true),
            "~" | "-" | "+" | "," | ":" | "=" | "!" | "<" | ">" => operand.finish(token == "~", operands),
            _ if KEYWORDS.contains(&token) && !operand.is_incomplete => operand.finish(false, operands),
            _ => operand.extend(span, false),
        }
    }
    offset
}

/// The length of the string, number, name or single character that `text` starts with.
fn measure_token(text: &str, first: char) -> usize {
    let is_word = |character: char| character.is_alphanumeric() || character == '_';
    let (mut previous, mut is_escaped) = (first, false);
    let mut characters = text.char_indices().skip(1);
    let end = match first {
        '"' | '\'' => characters.find_map(|(index, character)| {
            let is_end = character == first && !is_escaped;
            is_escaped = character == '\\' && !is_escaped;
            is_end.then_some(index + 1)
        }),
        _ if is_word(first) => characters.find_map(|(index, character)| {
            let is_exponent_sign = first.is_ascii_digit() && "eE".contains(previous) && "+-".contains(character);
            previous = character;
            (!is_word(character) && !is_exponent_sign).then_some(index)
        }),
        _ => Some(first.len_utf8()),
    };
    end.unwrap_or(text.len())
}

#[cfg(test)]
mod tests {
    use super::stringify_operands;

    #[test]
    fn operands_end_where_an_operator_of_lower_precedence_starts() {
        // `«` and `»` stand for the inserted text.
        for expected in [
            "{{- «a» ~ «b.c[1]|f('~')» -}} d ~ e {# {{ a ~ b }} #}",
            "{% set x = a + «-b * -2» ~ «1.5e-7» if «c is not none» ~ «'\\'}}'» else {'k': {«d» ~ «e»: 1}} %}",
            "{% if not «f(«a» ~ «b», k=«c» ~ «(d + e)»)» ~ «g.in» in h %}{% elif «'é'» ~ «b % 2» != c +%}",
            "{% raw %}{{ a ~ b }}{% endraw %}{ {{ «a»~«b» }}{{ 'open",
        ] {
            let source = expected.replace(['«', '»'], "");
            assert_eq!(stringify_operands(&source), expected.replace('«', "(").replace('»', ")|string"));
        }
    }
}
