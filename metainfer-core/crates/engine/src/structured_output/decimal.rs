//! Exact decimal numbers of any size, and regular expressions for the numerals between two of them.

use std::cmp::Ordering;
use std::fmt::Display;

use llguidance::derivre::RegexAst;

/// The magnitude at which [`Decimal::scale`] saturates. It leaves room for arithmetic in `i128`.
pub(super) const SATURATION: i128 = 10_i128.pow(36);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Decimal {
    is_negative: bool,
    /// Without leading zeros, or `0`.
    integer: String,
    /// Without trailing zeros.
    fraction: String,
}

impl Decimal {
    /// `number` is an integer or a finite float, which Rust displays without an exponent.
    pub fn new(number: impl Display) -> Self {
        let text = number.to_string();
        let magnitude = text.trim_start_matches('-');
        let (integer, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
        let is_negative = text.starts_with('-') && magnitude != "0";
        Self { is_negative, integer: integer.to_owned(), fraction: fraction.to_owned() }
    }

    pub fn get_scale(&self) -> u32 {
        self.fraction.len() as u32
    }

    /// The floor and the ceiling of this number times `10^scale`.
    pub fn scale(&self, scale: u32) -> (i128, i128) {
        let width = scale as usize;
        let digits = format!("{}{:0<width$.width$}", self.integer, self.fraction);
        let floor = digits.parse().unwrap_or(SATURATION).min(SATURATION);
        let ceiling = floor + i128::from(self.fraction.len() > width);
        if self.is_negative { (-ceiling, -floor) } else { (floor, ceiling) }
    }

    /// Matches the unsigned numerals that are at most or at least this magnitude, and some malformed ones.
    fn build_comparison_regex(&self, is_upper_bound: bool) -> RegexAst {
        const OPTIONAL_FRACTION: &str = r"(?:\.[0-9]*)?";
        let length = self.integer.len();
        let (mut branches, mut prefix) = (Vec::new(), String::new());
        if !is_upper_bound {
            branches.push(format!("[0-9]{{{},}}{OPTIONAL_FRACTION}", length + 1));
        } else if length > 1 {
            branches.push(format!("[0-9]{{1,{}}}{OPTIONAL_FRACTION}", length - 1));
        }
        for (index, digit) in self.integer.bytes().chain(self.fraction.bytes()).map(|byte| byte - b'0').enumerate() {
            if index >= length && is_upper_bound {
                branches.push(prefix.clone());
            }
            if index == length {
                prefix += r"\.";
            }
            let suffix = match length.checked_sub(index + 1) {
                Some(count) => format!("[0-9]{{{count}}}{OPTIONAL_FRACTION}"),
                None => "[0-9]*".to_owned(),
            };
            match (is_upper_bound, digit) {
                (true, 1..) => branches.push(format!("{prefix}[0-{}]{suffix}", digit - 1)),
                (false, ..9) => branches.push(format!("{prefix}[{}-9]{suffix}", digit + 1)),
                _ => {}
            }
            prefix.push((b'0' + digit).into());
        }
        let padding = if is_upper_bound { "0*" } else { "[0-9]*" };
        branches.push(prefix + &if self.fraction.is_empty() { format!(r"(?:\.{padding})?") } else { padding.into() });
        RegexAst::Regex(branches.join("|"))
    }
}

impl Ord for Decimal {
    fn cmp(&self, other: &Self) -> Ordering {
        let [left, right] = [self, other].map(|number| (number.integer.len(), &number.integer, &number.fraction));
        let same_sign_order = if self.is_negative { right.cmp(&left) } else { left.cmp(&right) };
        other.is_negative.cmp(&self.is_negative).then(same_sign_order)
    }
}

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Both bounds are inclusive.
pub(super) struct Interval {
    pub min: Option<Decimal>,
    pub max: Option<Decimal>,
}

impl Interval {
    /// The numerals in this interval whose magnitude matches `syntax`, which has no exponent. Empty if `min > max`.
    pub fn build_regexes(&self, syntax: &RegexAst) -> Vec<RegexAst> {
        let (min, max, zero) = (self.min.as_ref(), self.max.as_ref(), &Decimal::new(0));
        let build_magnitudes = |lower: Option<&Decimal>, upper: Option<&Decimal>| {
            let bounds = [(lower, false), (upper, true)].into_iter();
            let bounds = bounds.filter_map(|(bound, is_upper)| Some(bound?.build_comparison_regex(is_upper)));
            RegexAst::And(bounds.chain([syntax.clone()]).collect())
        };
        let mut regexes = Vec::new();
        if min.zip(max).is_some_and(|(min, max)| min > max) {
            return regexes;
        }
        if max.is_none_or(|max| max >= zero) {
            regexes.push(build_magnitudes(min.filter(|&min| min > zero), max));
        }
        if min.is_none_or(|min| min < zero) {
            let magnitudes = build_magnitudes(max.filter(|&max| max < zero), min);
            regexes.push(RegexAst::Concat(vec![RegexAst::Literal("-".to_owned()), magnitudes]));
        }
        regexes
    }
}
