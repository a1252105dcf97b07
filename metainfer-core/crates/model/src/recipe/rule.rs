//! The syntax of recipe values. Every field holds one [`Rule`]. The rule set is closed and has no variables or loops,
//! so evaluation runs no code and always terminates.

use std::collections::BTreeMap;

use serde_json::{Map, Value as Json, json};

/// TOML has no null, so a recipe writes this string.
pub(super) const NULL_LITERAL: &str = "none";

pub(super) const LAYER_INDEX_SUFFIX: &str = "[layer]";

/// An expression over the config and the layer index.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Rule {
    /// A number, boolean, string or null.
    Constant(Json),
    /// `"$key"`, or `"$key[layer]"` for the layer's entry in a list.
    Key {
        path: String,
        is_per_layer: bool,
    },
    /// The first that is not null.
    First(Vec<Rule>),
    Reciprocal(Box<Rule>),
    Root(Box<Rule>),
    InverseRoot(Box<Rule>),
    Product(Vec<Rule>),
    Quotient(Box<Rule>, Box<Rule>),
    If {
        condition: Box<Rule>,
        then: Box<Rule>,
        otherwise: Option<Box<Rule>>,
    },
    /// Without `otherwise`, an unmatched subject is an error, so that an unknown layer type is never treated as a known
    /// one.
    Match {
        subject: Box<Rule>,
        cases: BTreeMap<String, Rule>,
        otherwise: Option<Box<Rule>>,
    },
    All(Vec<Rule>),
    Not(Box<Rule>),
    /// Whether the layer index is at least this value.
    LayersFrom(Box<Rule>),
    /// Whether the layer index is at most this value.
    LayersTo(Box<Rule>),
    /// Whether `layer % period == at`. `at` defaults to `period - 1`.
    LayersEvery {
        period: Box<Rule>,
        at: Option<Box<Rule>>,
    },
    /// Whether the layer's index is in this list.
    LayersIn(Box<Rule>),
}

impl Rule {
    pub(super) fn from_json(json: &Json) -> Result<Self, String> {
        match json {
            Json::String(word) if word == NULL_LITERAL => Ok(Self::Constant(Json::Null)),
            Json::String(word) if word.starts_with('$') => Self::parse_key(&word[1..]),
            Json::String(_) | Json::Number(_) | Json::Bool(_) => Ok(Self::Constant(json.clone())),
            Json::Object(table) => Self::parse_table(table),
            // TOML's `nan` and `inf` arrive as null.
            Json::Null => Err("a number must be finite".into()),
            Json::Array(_) => Err(format!("expected one value, not the list {json}")),
        }
    }

    fn parse_key(key: &str) -> Result<Self, String> {
        let path = key.strip_suffix(LAYER_INDEX_SUFFIX).unwrap_or(key);
        let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        if !path.split('.').all(is_word) {
            return Err(format!("`${key}` is not of the form `$key`, `$table.key` or `$key{LAYER_INDEX_SUFFIX}`"));
        }
        Ok(Self::Key { path: path.into(), is_per_layer: path != key })
    }

    fn parse_table(table: &Map<String, Json>) -> Result<Self, String> {
        let parse_operand = |name: &str| Self::from_json(&table[name]).map(Box::new);
        let parse_optional = |name: &str| table.contains_key(name).then(|| parse_operand(name)).transpose();
        let parse_operands = |name: &str| match table[name].as_array() {
            Some(items) if items.len() >= 2 => items.iter().map(Self::from_json).collect::<Result<Vec<_>, _>>(),
            _ => Err(format!("`{name}` takes a list of two or more values")),
        };
        let mut names: Vec<&str> = table.keys().map(String::as_str).collect();
        names.sort_unstable();
        Ok(match names[..] {
            ["first"] => Self::First(parse_operands("first")?),
            ["reciprocal"] => Self::Reciprocal(parse_operand("reciprocal")?),
            ["root"] => Self::Root(parse_operand("root")?),
            ["inverse_root"] => Self::InverseRoot(parse_operand("inverse_root")?),
            ["product"] => Self::Product(parse_operands("product")?),
            ["quotient"] => match table["quotient"].as_array().map(Vec::as_slice) {
                Some([numerator, denominator]) => {
                    Self::Quotient(Self::from_json(numerator)?.into(), Self::from_json(denominator)?.into())
                }
                _ => return Err("`quotient` takes a list of two values".into()),
            },
            ["if", "then"] | ["else", "if", "then"] => Self::If {
                condition: parse_operand("if")?,
                then: parse_operand("then")?,
                otherwise: parse_optional("else")?,
            },
            ["cases", "match"] | ["cases", "else", "match"] => {
                let cases = table["cases"].as_object().ok_or("`cases` must be a table")?;
                let cases = cases.iter().map(|(label, case)| Ok((label.clone(), Self::from_json(case)?)));
                let cases = cases.collect::<Result<_, String>>()?;
                Self::Match { subject: parse_operand("match")?, cases, otherwise: parse_optional("else")? }
            }
            ["all"] => Self::All(parse_operands("all")?),
            ["not"] => Self::Not(parse_operand("not")?),
            ["layers_from"] => Self::LayersFrom(parse_operand("layers_from")?),
            ["layers_to"] => Self::LayersTo(parse_operand("layers_to")?),
            ["layers_every"] | ["at", "layers_every"] => {
                Self::LayersEvery { period: parse_operand("layers_every")?, at: parse_optional("at")? }
            }
            ["layers_in"] => Self::LayersIn(parse_operand("layers_in")?),
            _ => {
                return Err(format!(
                    "a table of `{}` is not a rule; the rules are first, reciprocal, root, inverse_root, product, \
                     quotient, if/then/else, match/cases/else, all, not, layers_from, layers_to, layers_every/at and \
                     layers_in",
                    names.join("`, `")
                ));
            }
        })
    }

    /// The inverse of [`Rule::from_json`].
    pub(super) fn to_json(&self) -> Json {
        let list = |rules: &[Self]| rules.iter().map(Self::to_json).collect::<Json>();
        let with = |mut table: Json, name: &str, rule: &Option<Box<Self>>| {
            if let Some(rule) = rule {
                table[name] = rule.to_json();
            }
            table
        };
        match self {
            Self::Constant(Json::Null) => NULL_LITERAL.into(),
            Self::Constant(value) => value.clone(),
            Self::Key { path, is_per_layer } => {
                format!("${path}{}", if *is_per_layer { LAYER_INDEX_SUFFIX } else { "" }).into()
            }
            Self::First(rules) => json!({"first": list(rules)}),
            Self::Reciprocal(rule) => json!({"reciprocal": rule.to_json()}),
            Self::Root(rule) => json!({"root": rule.to_json()}),
            Self::InverseRoot(rule) => json!({"inverse_root": rule.to_json()}),
            Self::Product(rules) => json!({"product": list(rules)}),
            Self::Quotient(numerator, denominator) => json!({"quotient": [numerator.to_json(), denominator.to_json()]}),
            Self::If { condition, then, otherwise } => {
                with(json!({"if": condition.to_json(), "then": then.to_json()}), "else", otherwise)
            }
            Self::Match { subject, cases, otherwise } => {
                let cases: Json = cases.iter().map(|(label, case)| (label, case.to_json())).collect();
                with(json!({"match": subject.to_json(), "cases": cases}), "else", otherwise)
            }
            Self::All(rules) => json!({"all": list(rules)}),
            Self::Not(rule) => json!({"not": rule.to_json()}),
            Self::LayersFrom(rule) => json!({"layers_from": rule.to_json()}),
            Self::LayersTo(rule) => json!({"layers_to": rule.to_json()}),
            Self::LayersEvery { period, at } => with(json!({"layers_every": period.to_json()}), "at", at),
            Self::LayersIn(rule) => json!({"layers_in": rule.to_json()}),
        }
    }

    /// The literals that this rule can return unchanged.
    pub(super) fn list_constants(&self) -> Vec<&Json> {
        match self {
            Self::Constant(value) => vec![value],
            Self::First(rules) => rules.iter().flat_map(Self::list_constants).collect(),
            Self::If { then, otherwise, .. } => {
                [then].into_iter().chain(otherwise).flat_map(|rule| rule.list_constants()).collect()
            }
            Self::Match { cases, otherwise, .. } => {
                cases.values().chain(otherwise.as_deref()).flat_map(Self::list_constants).collect()
            }
            _ => Vec::new(),
        }
    }
}
