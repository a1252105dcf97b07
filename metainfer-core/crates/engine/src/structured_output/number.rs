//! The numbers that a schema's bounds and `multipleOf` allow. Integers are exact. A numeral with a fraction also stays
//! in bounds when a validator rounds it to a double.

use std::cmp::Ordering;
use std::ops::RangeInclusive;

use llguidance::derivre::RegexAst;
use serde_json::{Number, Value, json};

use super::decimal::{Decimal, Interval, SATURATION};

/// These limits on digits keep every number within the range of a double, which parsers require.
const INTEGER_SYNTAX: &str = "0|[1-9][0-9]{0,99}";
const EXPONENT_SYNTAX: &str = "[eE][+-]?[01]?[0-9]{1,2}";
const MAX_BOUND: f64 = 1e99;
const MAX_SAFE_INTEGER: f64 = ((1_u64 << 53) - 1) as f64;
/// The least distance from an exclusive bound. The double after zero has 324 digits.
const MIN_DISTANCE: f64 = 1e-30;
const MAX_ENUMERATED_MULTIPLES: i128 = 1000;
/// llguidance tracks the remainder in its lexer's states.
const MAX_TRACKED_COEFFICIENT: i128 = 4096;
const MAX_TRACKED_SCALE: u32 = 8;
/// llguidance reads bounds as doubles, which hold 15 decimal digits.
const MAX_TRACKED_BOUND: i128 = 10_i128.pow(15) - 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Numeric {
    Integer(i128),
    /// It has a fraction, or is beyond 64 bits.
    Float(f64),
}

impl Numeric {
    /// `None` beyond 64 bits, where `serde_json` has rounded any integer to a double.
    pub fn from_exact(number: &Number) -> Option<Self> {
        let from_float = || number.as_f64().filter(|&float| is_within_64_bits(float)).map(Self::from_float);
        number.as_i128().map(Self::Integer).or_else(from_float)
    }

    fn from_float(float: f64) -> Self {
        if float.fract() == 0.0 && is_within_64_bits(float) { Self::Integer(float as i128) } else { Self::Float(float) }
    }

    fn to_float(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    fn to_decimal(self) -> Decimal {
        match self {
            Self::Integer(integer) => Decimal::new(integer),
            Self::Float(float) => Decimal::new(float),
        }
    }

    pub fn to_value(self) -> Value {
        match self {
            Self::Integer(integer) => Number::from_i128(integer).into(),
            Self::Float(float) => float.into(),
        }
    }
}

fn is_within_64_bits(float: f64) -> bool {
    float > i64::MIN as f64 && float < u64::MAX as f64
}

#[derive(Clone, Copy)]
pub(super) struct Bound {
    value: Numeric,
    is_upper: bool,
    is_exclusive: bool,
}

impl Bound {
    /// A bound that may have been rounded is tightened by more than the rounding error.
    pub fn new(number: &Number, is_upper: bool, is_exclusive: bool) -> Self {
        let tighten = || Numeric::from_float(step_inward(number.as_f64().unwrap_or_default(), is_upper));
        Self { value: Numeric::from_exact(number).unwrap_or_else(tighten), is_upper, is_exclusive }
    }

    pub fn get_keyword(self) -> &'static str {
        match (self.is_exclusive, self.is_upper) {
            (false, false) => "minimum",
            (false, true) => "maximum",
            (true, false) => "exclusiveMinimum",
            (true, true) => "exclusiveMaximum",
        }
    }

    fn allows(self, number: Numeric) -> bool {
        match number.to_decimal().cmp(&self.value.to_decimal()) {
            Ordering::Equal => !self.is_exclusive,
            order => order.is_lt() == self.is_upper,
        }
    }

    fn to_inclusive_integer(self) -> Decimal {
        let step = i128::from(self.is_exclusive);
        match self.value {
            Numeric::Integer(integer) => Decimal::new(if self.is_upper { integer - step } else { integer + step }),
            Numeric::Float(float) => Decimal::new(if self.is_upper { float.floor() } else { float.ceil() }),
        }
    }

    fn to_inclusive_float(self) -> Decimal {
        let float = self.value.to_float();
        Decimal::new(match (self.is_exclusive, self.is_upper) {
            _ if float.abs() > MAX_SAFE_INTEGER => step_inward(float, self.is_upper),
            (true, true) => float.next_down().min(float - MIN_DISTANCE),
            (true, false) => float.next_up().max(float + MIN_DISTANCE),
            (false, _) => float,
        })
    }
}

/// By two doubles: one for the rounding of the bound, and one for printing it with the fewest digits.
fn step_inward(float: f64, is_upper: bool) -> f64 {
    let step = if is_upper { f64::next_down } else { f64::next_up };
    step(step(float)).clamp(f64::MIN, f64::MAX)
}

/// A `multipleOf` of `coefficient / 10^scale`.
#[derive(Clone, Copy)]
pub(super) struct Divisor {
    coefficient: i128,
    scale: u32,
}

impl Divisor {
    const ONE: Self = Self { coefficient: 1, scale: 0 };

    /// `number` is positive. `None` if it has too many digits.
    pub fn new(number: &Number) -> Option<Self> {
        let decimal = Numeric::from_exact(number)?.to_decimal();
        let scale = Some(decimal.get_scale()).filter(|&scale| scale <= 15)?;
        Some(Self { coefficient: decimal.scale(scale).0, scale })
    }

    fn divides(self, number: Numeric) -> bool {
        let (floor, ceiling) = number.to_decimal().scale(self.scale);
        floor == ceiling && floor % self.coefficient == 0
    }

    fn compute_least_common_multiple(self, other: Self) -> Option<Self> {
        let mut scale = self.scale.max(other.scale);
        let [left, right] = [self, other].map(|term| term.coefficient.checked_mul(10_i128.pow(scale - term.scale)));
        let (mut common_divisor, mut remainder) = (left?, right?);
        while remainder != 0 {
            (common_divisor, remainder) = (remainder, common_divisor % remainder);
        }
        let mut coefficient = (left? / common_divisor).checked_mul(right?).filter(|&product| product < SATURATION)?;
        while scale > 0 && coefficient % 10 == 0 {
            (coefficient, scale) = (coefficient / 10, scale - 1);
        }
        Some(Self { coefficient, scale })
    }

    /// The factors of the multiples between two scaled bounds.
    fn compute_factors(self, min: i128, max: i128) -> RangeInclusive<i128> {
        -(-min).div_euclid(self.coefficient)..=max.div_euclid(self.coefficient)
    }

    fn format_multiple(self, factor: i128) -> String {
        let (magnitude, unit) = ((factor * self.coefficient).abs(), 10_i128.pow(self.scale));
        let (sign, width) = (if factor < 0 { "-" } else { "" }, self.scale as usize);
        let text = format!("{sign}{}.{:0width$}", magnitude / unit, magnitude % unit);
        text.trim_end_matches('0').trim_end_matches('.').to_owned()
    }

    fn enumerate_multiples(self, factors: RangeInclusive<i128>, allows_fractions: bool) -> Option<RegexAst> {
        let branches = factors.map(|factor| match self.format_multiple(factor) {
            text if text.contains('.') => text.replace('.', r"\.") + "0*",
            text if allows_fractions && text.len() <= f64::DIGITS as usize => text + r"(?:\.0+)?",
            text => text,
        });
        branches.reduce(|union, branch| union + "|" + &branch).map(RegexAst::Regex)
    }

    /// The unsigned multiples, if their last digits identify them.
    fn build_suffix_regex(self) -> Option<RegexAst> {
        let zero_count = (0..).take_while(|&count| self.coefficient % 10_i128.pow(count + 1) == 0).count();
        let base = self.coefficient / 10_i128.pow(zero_count as u32);
        let width = (1..=3).find(|&width| self.scale == 0 && 10_i128.pow(width) % base == 0)?;
        let suffixes: Vec<_> = (0..10_i128.pow(width)).step_by(base as usize).collect();
        let padded: Vec<_> = suffixes.iter().map(|suffix| format!("{suffix:00$}", width as usize)).collect();
        let short: String = suffixes[1..].iter().map(|suffix| format!("|{suffix}")).collect();
        Some(RegexAst::Regex(format!("0|(?:[1-9][0-9]{{0,62}}(?:{}){short})0{{{zero_count}}}", padded.join("|"))))
    }

    /// For llguidance's own compiler. `min` and `max` are scaled.
    fn build_schema(self, min: i128, max: i128) -> Option<Value> {
        let factors = self.compute_factors(min.max(-MAX_TRACKED_BOUND), max.min(MAX_TRACKED_BOUND));
        if self.coefficient > MAX_TRACKED_COEFFICIENT || self.scale > MAX_TRACKED_SCALE || factors.is_empty() {
            return None;
        }
        let parse_multiple = |factor| self.format_multiple(factor).parse::<f64>().ok();
        // llguidance finds the scale by multiplying with ten, which rounding can derail.
        let is_read_exactly =
            |&step: &f64| (0..self.scale).fold(step, |step, _| step * 10.0) == self.coefficient as f64;
        let step = parse_multiple(1).filter(is_read_exactly)?;
        let mut schema = json!({"type": if self.scale == 0 { "integer" } else { "number" }, "multipleOf": step});
        for (keyword, bound, factor) in [("minimum", min, factors.start()), ("maximum", max, factors.end())] {
            if bound.abs() < SATURATION || self.scale > 0 {
                schema[keyword] = parse_multiple(*factor).into();
            }
        }
        Some(schema)
    }
}

pub(super) enum NumberSet {
    /// The union of these.
    Regexes(Vec<RegexAst>),
    /// A schema for llguidance's own compiler, the only way to its test for divisibility.
    Schema(Value),
}

#[derive(Clone, Default)]
pub(super) struct NumberConstraints {
    pub bounds: Vec<Bound>,
    pub divisors: Vec<Divisor>,
}

impl NumberConstraints {
    pub fn allows(&self, number: Numeric) -> bool {
        self.bounds.iter().all(|bound| bound.allows(number))
            && self.divisors.iter().all(|divisor| divisor.divides(number))
    }

    fn compute_interval(&self, convert: fn(Bound) -> Decimal) -> Interval {
        let select =
            |is_upper| self.bounds.iter().copied().filter(move |bound| bound.is_upper == is_upper).map(convert);
        let limit = |sign: f64| Decimal::new(sign * MAX_BOUND);
        let min = select(false).max().map(|min| min.max(limit(-1.0)));
        let max = select(true).min().map(|max| max.min(limit(1.0)));
        let is_out_of_range = min > Some(limit(1.0)) || max.as_ref().is_some_and(|max| *max < limit(-1.0));
        if is_out_of_range { Interval { min: Some(limit(1.0)), max: Some(limit(-1.0)) } } else { Interval { min, max } }
    }

    /// Ignores `multipleOf`.
    pub fn build_range(&self, allows_fractions: bool) -> NumberSet {
        if self.bounds.is_empty() && allows_fractions {
            let number = format!(r"-?(?:{INTEGER_SYNTAX})(?:\.[0-9]+)?(?:{EXPONENT_SYNTAX})?");
            return NumberSet::Regexes(vec![RegexAst::Regex(number)]);
        }
        let integers = self.compute_interval(Bound::to_inclusive_integer);
        let mut regexes = integers.build_regexes(&RegexAst::Regex(INTEGER_SYNTAX.to_owned()));
        if allows_fractions {
            let syntax = RegexAst::Regex(format!(r"(?:{INTEGER_SYNTAX})\.[0-9]+"));
            regexes.extend(self.compute_interval(Bound::to_inclusive_float).build_regexes(&syntax));
        }
        NumberSet::Regexes(regexes)
    }

    /// `None` if `multipleOf` cannot be enforced.
    pub fn build_set(&self, allows_fractions: bool) -> Option<NumberSet> {
        let Some(&first) = self.divisors.first() else { return Some(self.build_range(allows_fractions)) };
        let mut divisors = self.divisors.iter().copied().chain((!allows_fractions).then_some(Divisor::ONE));
        let divisor = divisors.try_fold(first, Divisor::compute_least_common_multiple)?;
        let convert = if divisor.scale == 0 { Bound::to_inclusive_integer } else { Bound::to_inclusive_float };
        let interval = self.compute_interval(convert);
        let min = interval.min.as_ref().map_or(-SATURATION, |min| min.scale(divisor.scale).1);
        let max = interval.max.as_ref().map_or(SATURATION, |max| max.scale(divisor.scale).0);
        if min >= SATURATION || max <= -SATURATION {
            return None;
        }
        let factors = divisor.compute_factors(min, max);
        if factors.end() - factors.start() <= MAX_ENUMERATED_MULTIPLES {
            Some(NumberSet::Regexes(divisor.enumerate_multiples(factors, allows_fractions).into_iter().collect()))
        } else if let Some(syntax) = divisor.build_suffix_regex() {
            Some(NumberSet::Regexes(interval.build_regexes(&syntax)))
        } else {
            // A saturated bound must still be stated.
            let min = if interval.min.is_some() { min.max(-MAX_TRACKED_BOUND) } else { min };
            let max = if interval.max.is_some() { max.min(MAX_TRACKED_BOUND) } else { max };
            divisor.build_schema(min, max).map(NumberSet::Schema)
        }
    }
}
