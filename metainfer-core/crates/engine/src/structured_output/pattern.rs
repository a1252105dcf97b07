//! Translates a caller's regular expression for llguidance's lexer, which has intersection and complement but neither
//! anchors nor look-ahead. Each part is translated together with its continuation: what must match after it.

use llguidance::derivre::RegexAst;
use regex_syntax::hir::{Class, ClassUnicode, ClassUnicodeRange, Hir, HirKind, Look};

use super::Budget;
use super::automaton::{Automaton, count_bytes};
use super::dialect::{Approximation, POSITIVE_LOOKAHEAD, parse_regex};

/// One character in a JSON string. Each has one spelling, `serde_json`'s, so distinct texts are distinct strings.
pub(super) const JSON_CHARACTER: &str = r#"(?:[^"\\\x00-\x1F]|\\(?:["\\bfnrt]|u000[0-7bef]|u001[0-9a-f]))"#;
/// With this bound, a repetition that needs exponentially many states still exceeds the limit on states.
const MAX_ABSTRACT_REPETITIONS: u32 = 14;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    /// As between the quotes of a JSON string.
    Json,
    Raw,
    /// For counting states: repetitions are short, and one character represents all that are not ASCII.
    Abstract,
}

/// Whether a part of an expression is matched at the start of the text.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    Start,
    AfterStart,
    Unknown,
}

/// A set of strings in both of the ways that a model writes them.
pub(super) struct StringRegex {
    /// With quotes and escapes.
    pub json: RegexAst,
    /// As an argument of a call in the XML style.
    pub unquoted: RegexAst,
}

/// The strings that contain a match of `source`.
pub(super) fn compile_pattern(
    source: &str,
    approximation: Approximation,
    budget: &mut Budget,
) -> Result<StringRegex, String> {
    let hir = parse_regex(source, approximation)?;
    let abstraction = Translator { encoding: Encoding::Abstract, budget }.translate_search(&hir, approximation)?;
    Automaton::new(&abstraction, budget)?.check_state_count(budget)?;
    translate_string(budget, |translator| translator.translate_search(&hir, approximation))
}

/// The strings that match `source` in full. It is a constant of this program, so its cost is not checked.
pub(super) fn compile_format(source: &str, budget: &mut Budget) -> Result<StringRegex, String> {
    let hir = parse_regex(source, Approximation::Subset)?;
    translate_string(budget, |translator| translator.translate_full_match(&hir))
}

/// The texts that match `source` in full.
pub(super) fn compile_regex(source: &str, budget: &mut Budget) -> Result<RegexAst, String> {
    let hir = parse_regex(source, Approximation::Subset)?;
    // llguidance does not limit the work for the first byte of a lexeme, which in a JSON string is only the quote.
    if hir.properties().explicit_captures_len() > 0 {
        return Err("the regex has a look-ahead, which is not supported".to_owned());
    }
    let abstraction = Translator { encoding: Encoding::Abstract, budget }.translate_full_match(&hir)?;
    Automaton::new(&abstraction, budget)?.check_state_count(budget)?;
    let regex = Translator { encoding: Encoding::Raw, budget }.translate_full_match(&hir)?;
    if Automaton::new(&regex, budget)?.is_empty(budget)? { Err("the regex matches no text".into()) } else { Ok(regex) }
}

fn translate_string(
    budget: &mut Budget,
    translate: impl Fn(&mut Translator) -> Result<RegexAst, String>,
) -> Result<StringRegex, String> {
    let content = translate(&mut Translator { encoding: Encoding::Json, budget })?;
    // It is no larger than the JSON form, which has been charged.
    let unquoted = translate(&mut Translator { encoding: Encoding::Raw, budget: &mut Budget::default() })?;
    let quote = RegexAst::Literal("\"".to_owned());
    Ok(StringRegex { json: RegexAst::Concat(vec![quote.clone(), content, quote]), unquoted })
}

struct Translator<'a> {
    encoding: Encoding,
    budget: &'a mut Budget,
}

impl Translator<'_> {
    fn translate_full_match(&mut self, hir: &Hir) -> Result<RegexAst, String> {
        self.translate(hir, RegexAst::EmptyString, Position::Start, Approximation::Subset)
    }

    fn translate_search(&mut self, hir: &Hir, approximation: Approximation) -> Result<RegexAst, String> {
        let at_start = self.translate(hir, self.repeat_any_character('*'), Position::Start, approximation)?;
        if !hir.properties().look_set().contains(Look::Start) {
            return Ok(concatenate(self.repeat_any_character('*'), at_start));
        }
        match self.translate(hir, self.repeat_any_character('*'), Position::AfterStart, approximation)? {
            RegexAst::NoMatch => Ok(at_start),
            after_start => Ok(RegexAst::Or(vec![at_start, concatenate(self.repeat_any_character('+'), after_start)])),
        }
    }

    fn repeat_any_character(&self, quantifier: char) -> RegexAst {
        RegexAst::Regex(match self.encoding {
            Encoding::Json => format!("{JSON_CHARACTER}{quantifier}"),
            Encoding::Raw => format!("(?s:.){quantifier}"),
            Encoding::Abstract => format!(r"[\x00-\x80]{quantifier}"),
        })
    }

    fn translate(
        &mut self,
        hir: &Hir,
        continuation: RegexAst,
        position: Position,
        approximation: Approximation,
    ) -> Result<RegexAst, String> {
        if !has_assertion(hir) {
            return Ok(concatenate(self.translate_plain(std::slice::from_ref(hir))?, continuation));
        }
        let mut translate_branch = |branch| {
            self.budget.charge_text(count_bytes(&continuation))?;
            self.translate(branch, continuation.clone(), position, approximation)
        };
        Ok(match hir.kind() {
            HirKind::Alternation(branches) => {
                RegexAst::Or(branches.iter().map(translate_branch).collect::<Result<_, _>>()?)
            }
            HirKind::Repetition(repetition) if (repetition.min, repetition.max) == (0, Some(1)) => {
                RegexAst::Or(vec![translate_branch(&repetition.sub)?, continuation])
            }
            HirKind::Concat(parts) => self.translate_sequence(parts, continuation, position, approximation)?,
            HirKind::Look(Look::Start) if position == Position::Start => continuation,
            HirKind::Look(Look::Start) if position == Position::AfterStart => RegexAst::NoMatch,
            HirKind::Look(Look::End) => {
                // Python's `$` also matches before a final newline.
                let line_end = if self.encoding == Encoding::Json { r"(?:\\n)?" } else { r"\n?" };
                let end = match approximation {
                    Approximation::Subset => RegexAst::EmptyString,
                    Approximation::Superset => RegexAst::Regex(line_end.to_owned()),
                };
                RegexAst::And(vec![end, continuation])
            }
            HirKind::Capture(lookahead) => {
                let is_positive = lookahead.name.as_ref().is_some_and(|name| name.starts_with(POSITIVE_LOOKAHEAD));
                let (suffix, approximation) = (self.repeat_any_character('*'), approximation.invert_if(!is_positive));
                let condition = self.translate(&lookahead.sub, suffix, position, approximation)?;
                RegexAst::And(vec![continuation, if is_positive { condition } else { RegexAst::Not(condition.into()) }])
            }
            HirKind::Repetition(_) => return Err("the regex has an anchor or a look-ahead in a repetition".to_owned()),
            _ => return Err("the regex has a word boundary, a line anchor, or `^` after an optional part".to_owned()),
        })
    }

    fn translate_sequence(
        &mut self,
        parts: &[Hir],
        mut continuation: RegexAst,
        mut position: Position,
        approximation: Approximation,
    ) -> Result<RegexAst, String> {
        let mut groups = Vec::new();
        for group in parts.chunk_by(|left, right| !has_assertion(left) && !has_assertion(right)) {
            groups.push((group, position));
            let is_zero_width = matches!(group[0].kind(), HirKind::Look(_) | HirKind::Capture(_));
            if group.iter().any(|part| !has_assertion(part) && part.properties().minimum_len() != Some(0)) {
                position = Position::AfterStart;
            } else if position == Position::Start && !is_zero_width {
                position = Position::Unknown;
            }
        }
        for (group, position) in groups.into_iter().rev() {
            continuation = match group {
                [part] => self.translate(part, continuation, position, approximation)?,
                _ => concatenate(self.translate_plain(group)?, continuation),
            };
        }
        Ok(continuation)
    }

    /// For consecutive parts without assertions.
    fn translate_plain(&mut self, parts: &[Hir]) -> Result<RegexAst, String> {
        let mut output = String::new();
        parts.iter().try_for_each(|part| self.write_plain(part, &mut output))?;
        Ok(if output.is_empty() { RegexAst::EmptyString } else { RegexAst::Regex(output) })
    }

    fn write_plain(&mut self, hir: &Hir, output: &mut String) -> Result<(), String> {
        let initial_length = output.len();
        match hir.kind() {
            HirKind::Literal(literal) => {
                let text = String::from_utf8_lossy(&literal.0);
                let text = if self.encoding == Encoding::Json { escape_json(&text).into() } else { text };
                let is_abstract = self.encoding == Encoding::Abstract;
                for character in text.chars() {
                    write_character(if is_abstract { character.min('\u{80}') } else { character }, output);
                }
            }
            HirKind::Class(Class::Unicode(class)) => self.write_class(class.clone(), output),
            HirKind::Class(Class::Bytes(class)) => {
                self.write_class(class.to_unicode_class().unwrap_or_else(ClassUnicode::empty), output);
            }
            HirKind::Concat(parts) => return parts.iter().try_for_each(|part| self.write_plain(part, output)),
            HirKind::Alternation(branches) => {
                for (index, branch) in branches.iter().enumerate() {
                    *output += if index == 0 { "(?:" } else { "|" };
                    self.write_plain(branch, output)?;
                }
                output.push(')');
                return Ok(());
            }
            HirKind::Repetition(repetition) => {
                let limit = if self.encoding == Encoding::Abstract { MAX_ABSTRACT_REPETITIONS } else { u32::MAX };
                let max = repetition.max.map_or_else(String::new, |max| max.min(limit).to_string());
                *output += "(?:";
                self.write_plain(&repetition.sub, output)?;
                *output += &format!("){{{},{max}}}", repetition.min.min(limit));
                return Ok(());
            }
            HirKind::Empty | HirKind::Look(_) | HirKind::Capture(_) => {}
        }
        self.budget.charge_text(output.len() - initial_length)
    }

    fn write_class(&self, mut class: ClassUnicode, output: &mut String) {
        let create_class = |ranges: &[(char, char)]| {
            ClassUnicode::new(ranges.iter().map(|&(start, end)| ClassUnicodeRange::new(start, end)))
        };
        let mut escaped_class = ClassUnicode::empty();
        if self.encoding == Encoding::Json {
            escaped_class = create_class(&[('\0', '\x1f'), ('"', '"'), ('\\', '\\')]);
            escaped_class.intersect(&class);
            class.difference(&escaped_class);
        } else if self.encoding == Encoding::Abstract && !class.is_ascii() {
            class.difference(&create_class(&[('\u{80}', char::MAX)]));
            class.union(&create_class(&[('\u{80}', '\u{80}')]));
        }
        *output += if class.ranges().is_empty() { "(?:[a&&b" } else { "(?:[" };
        for range in class.ranges() {
            write_character(range.start(), output);
            output.push('-');
            write_character(range.end(), output);
        }
        output.push(']');
        let escaped_characters = escaped_class.iter().flat_map(|range| range.start()..=range.end());
        let mut escapes: Vec<_> = escaped_characters.map(|character| escape_json(&character.to_string())).collect();
        escapes.sort_by_key(String::len);
        for group in escapes.chunk_by(|left, right| left[..left.len() - 1] == right[..right.len() - 1]) {
            *output += &format!(r"|\{}[", &group[0][..group[0].len() - 1]);
            group.iter().filter_map(|escape| escape.chars().last()).for_each(|last| write_character(last, output));
            output.push(']');
        }
        output.push(')');
    }
}

fn has_assertion(hir: &Hir) -> bool {
    !hir.properties().look_set().is_empty() || hir.properties().explicit_captures_len() > 0
}

fn concatenate(first: RegexAst, second: RegexAst) -> RegexAst {
    match second {
        RegexAst::EmptyString => first,
        RegexAst::NoMatch => second,
        _ => RegexAst::Concat(vec![first, second]),
    }
}

fn escape_json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

fn write_character(character: char, output: &mut String) {
    if character.is_ascii() && !character.is_ascii_alphanumeric() {
        *output += &format!(r"\x{:02X}", character as u8);
    } else {
        output.push(character);
    }
}
