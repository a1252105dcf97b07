//! The nulls, booleans, numbers and strings that one case allows.

use llguidance::derivre::RegexAst;
use serde_json::Value;

use super::automaton::{Automaton, check_period, count_bytes};
use super::cases::{Case, Resolver};
use super::number::{NumberConstraints, NumberSet, Numeric};
use super::pattern::{JSON_CHARACTER, StringRegex};
use super::subschema::{CountRange, Subschema, types};

/// The steps that converting one bound to decimal digits is charged as.
const BOUND_STEPS: usize = 8;

/// A set of scalars that is not empty. `keyword` is one that constrains it, other than `type`.
#[derive(Clone)]
pub(super) enum Scalar {
    Constant(Value),
    Numbers {
        regex: RegexAst,
        keyword: Option<&'static str>,
    },
    /// See [`NumberSet::Schema`].
    Multiples(Value),
    Strings {
        regex: RegexAst,
        /// See [`StringRegex::unquoted`].
        unquoted: RegexAst,
        keyword: Option<&'static str>,
    },
}

impl<'a> Resolver<'a> {
    /// Validators do not assert `format` by default, so it must not be what separates the options of `oneOf`.
    pub fn build_scalars(&mut self, case: &Case<'a>, asserts_format: bool) -> Result<Vec<Scalar>, String> {
        let mut numbers = NumberConstraints::default();
        for subschema in &case.subschemas {
            numbers.bounds.extend(&subschema.numbers.bounds);
            numbers.divisors.extend(&subschema.numbers.divisors);
        }
        let mut scalars = Vec::new();
        let constants = case.subschemas.iter().filter_map(|subschema| subschema.constants.as_ref());
        if let Some(constants) = constants.min_by_key(|constants| constants.ordered.len()) {
            for constant in &constants.ordered {
                if self.allows_constant(case, &numbers, constant, asserts_format)? {
                    scalars.push(Scalar::Constant(constant.clone()));
                }
            }
            return Ok(scalars);
        }
        let keywords = [Value::Null, true.into(), false.into()].into_iter();
        scalars.extend(keywords.filter(|value| case.types & types::get_type(value) != 0).map(Scalar::Constant));
        if case.types & types::INTEGER != 0 {
            scalars.extend(self.build_numbers(&numbers, case.types & types::FRACTION != 0)?);
        }
        if case.types & types::STRING != 0 {
            scalars.extend(self.build_strings(case, asserts_format)?);
        }
        for scalar in &scalars {
            if let Scalar::Numbers { regex, .. } | Scalar::Strings { regex, .. } = scalar {
                self.budget.charge_steps(count_bytes(regex) / 8)?;
            }
        }
        Ok(scalars)
    }

    /// Whether the string `name` satisfies one of `cases`.
    pub fn allows_name(&mut self, cases: &[Case<'a>], name: &str) -> Result<bool, String> {
        for case in cases {
            if self.allows_constant(case, &NumberConstraints::default(), &name.into(), true)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn allows_constant(
        &mut self,
        case: &Case<'a>,
        numbers: &NumberConstraints,
        constant: &Value,
        asserts_format: bool,
    ) -> Result<bool, String> {
        let text = constant.as_str().unwrap_or_default();
        self.budget
            .charge_steps((1 + case.subschemas.len()) * (1 + text.len() / 16) + BOUND_STEPS * numbers.bounds.len())?;
        let mut constants = case.subschemas.iter().filter_map(|subschema| subschema.constants.as_ref());
        let constant_types = types::get_type(constant);
        if case.types & constant_types != constant_types || constants.any(|listed| !listed.set.contains(constant)) {
            return Ok(false);
        }
        if !constant.is_string() {
            return Ok(constant.as_number().and_then(Numeric::from_exact).is_none_or(|number| numbers.allows(number)));
        }
        for &subschema in &case.subschemas {
            for regex in subschema.pattern.iter().chain(subschema.format.iter().filter(|_| asserts_format)) {
                if !self.is_match(&regex.json, text)? {
                    return Ok(false);
                }
            }
        }
        Ok(case.intersect_ranges(|subschema| subschema.length).contains(text.chars().count()))
    }

    fn build_numbers(&mut self, numbers: &NumberConstraints, allows_fractions: bool) -> Result<Vec<Scalar>, String> {
        self.budget.charge_steps(BOUND_STEPS * (numbers.bounds.len() + numbers.divisors.len()))?;
        let set = numbers.build_set(allows_fractions);
        if set.is_none() {
            self.unsupported.report("multipleOf", "its value has too many digits for a range this wide")?;
        }
        let bound_keyword = numbers.bounds.first().map(|bound| bound.get_keyword());
        let keyword = bound_keyword.or(numbers.divisors.first().map(|_| "multipleOf"));
        Ok(match set.unwrap_or_else(|| numbers.build_range(allows_fractions)) {
            NumberSet::Regexes(regexes) => {
                regexes.into_iter().map(|regex| Scalar::Numbers { regex, keyword }).collect()
            }
            NumberSet::Schema(schema) => vec![Scalar::Multiples(schema)],
        })
    }

    fn build_strings(&mut self, case: &Case<'a>, asserts_format: bool) -> Result<Option<Scalar>, String> {
        let length = case.intersect_ranges(|subschema| subschema.length);
        if !length.contains(length.min) {
            return Ok(None);
        }
        let unquoted = RegexAst::Regex(format!("(?s:.){}", length.format_remainder(0)));
        let length_regex = StringRegex { json: build_string_regex(length), unquoted };
        let length_keyword = length.max.map(|_| "maxLength").or((length.min > 0).then_some("minLength"));
        let collect = |get_regex: fn(&'a Subschema) -> Option<&'a StringRegex>| -> Vec<_> {
            case.subschemas.iter().copied().filter_map(get_regex).collect()
        };
        let patterns = collect(|subschema| subschema.pattern.as_deref());
        let formats = if asserts_format { collect(|subschema| subschema.format.as_deref()) } else { Vec::new() };
        if !patterns.is_empty() || !formats.is_empty() {
            let keyword = if patterns.is_empty() { "format" } else { "pattern" };
            let regexes = patterns.iter().chain(&formats).copied().chain(length_keyword.map(|_| &length_regex));
            self.budget.charge_steps(regexes.clone().map(|regex| count_bytes(&regex.json)).sum::<usize>() / 64)?;
            let regex = RegexAst::And(regexes.clone().map(|regex| regex.json.clone()).collect());
            let unquoted = RegexAst::And(regexes.map(|regex| regex.unquoted.clone()).collect());
            let period = if patterns.is_empty() { Ok(1) } else { check_period(&regex) };
            match period.and_then(|_| self.is_empty(&regex)) {
                Ok(false) => return Ok(Some(Scalar::Strings { regex, unquoted, keyword: Some(keyword) })),
                // zod writes both for a local time, and its pattern contradicts RFC 3339.
                _ if !patterns.is_empty() && !formats.is_empty() => return self.build_strings(case, false),
                Ok(true) => return Ok(None),
                Err(reason) => self.unsupported.report(keyword, &reason)?,
            }
        }
        let StringRegex { json: regex, unquoted } = length_regex;
        Ok(Some(Scalar::Strings { regex, unquoted, keyword: length_keyword }))
    }

    pub fn is_empty(&mut self, regex: &RegexAst) -> Result<bool, String> {
        Automaton::new(regex, self.budget)?.is_empty(self.budget)
    }
}

pub(super) fn build_string_regex(length: CountRange) -> RegexAst {
    RegexAst::Regex(format!("\"{JSON_CHARACTER}{}\"", length.format_remainder(0)))
}
