//! Evaluates a recipe's rules for one config and, inside a layer, one layer index.

use serde_json::Value as Json;

use super::rule::{NULL_LITERAL, Rule};
use super::value::{FieldType, NonNegative, Value};
use super::{Config, Recipe, RecipeError, Result, keys};

/// The inputs of rule evaluation.
#[derive(Clone, Copy)]
pub(super) struct Scope<'a> {
    pub(super) recipe: &'a Recipe,
    pub(super) config: &'a Config,
    pub(super) layer: Option<usize>,
}

/// The result of evaluating a rule.
struct Evaluated {
    value: Json,
    /// The value is an arithmetic result, so it may be rounded down.
    is_computed: bool,
    /// The config entries that it depends on, as `key = value`, for error messages.
    sources: Vec<String>,
}

impl Evaluated {
    fn from_constant(value: impl Into<Json>) -> Self {
        Self { value: value.into(), is_computed: false, sources: Vec::new() }
    }

    fn read<T: FieldType>(&self) -> Result<T> {
        let rounded =
            self.value.as_f64().filter(|_| self.is_computed && T::IS_INTEGER).map(|number| number.floor().into());
        T::read(rounded.as_ref().unwrap_or(&self.value)).ok_or_else(|| self.create_type_error(&T::expected()))
    }

    fn read_nullable<T: FieldType>(&self) -> Result<Option<T>> {
        (!self.value.is_null()).then(|| self.read()).transpose()
    }

    fn create_type_error(&self, expected: &str) -> RecipeError {
        let (value, sources) = (&self.value, self.sources.join(" and "));
        if sources.is_empty() {
            RecipeError::Invalid(format!("a rule evaluates to {value}; expected {expected}"))
        } else if self.is_computed {
            RecipeError::Config(format!("{value} follows from {sources}; expected {expected}"))
        } else {
            RecipeError::Config(format!("it has {sources}; expected {expected}"))
        }
    }
}

impl Scope<'_> {
    /// A field that cannot be null.
    pub(super) fn eval_required<T: FieldType>(&self, field: &Value<T>) -> Result<T> {
        self.evaluate(&field.rule)?.read()
    }

    /// A field that is present but may be null.
    pub(super) fn eval_nullable<T: FieldType>(&self, field: &Value<T>) -> Result<Option<T>> {
        self.evaluate(&field.rule)?.read_nullable()
    }

    /// A field that may be absent or null.
    pub(super) fn eval_optional<T: FieldType>(&self, field: &Option<Value<T>>) -> Result<Option<T>> {
        field.as_ref().map_or(Ok(None), |field| self.eval_nullable(field))
    }

    /// A flag that is false if it is absent or null.
    pub(super) fn eval_flag(&self, field: &Option<Value<bool>>) -> Result<bool> {
        Ok(self.eval_optional(field)?.unwrap_or(false))
    }

    /// A module's own option, falling back to the shared one.
    pub(super) fn eval_inherited<T: FieldType>(
        &self,
        own: &Option<Value<T>>,
        shared: &Option<Value<T>>,
    ) -> Result<Option<T>> {
        self.eval_optional(own)?.map_or_else(|| self.eval_optional(shared), |value| Ok(Some(value)))
    }

    fn evaluate(&self, rule: &Rule) -> Result<Evaluated> {
        Ok(match rule {
            Rule::Constant(value) => Evaluated::from_constant(value.clone()),
            Rule::Key { path, is_per_layer } => self.eval_key(path, *is_per_layer)?,
            Rule::First(rules) => {
                let mut evaluated = Evaluated::from_constant(Json::Null);
                for rule in rules {
                    evaluated = self.evaluate(rule)?;
                    if !evaluated.value.is_null() {
                        break;
                    }
                }
                evaluated
            }
            Rule::Reciprocal(rule) => self.eval_arithmetic([&**rule], |numbers| numbers[0].recip())?,
            Rule::Root(rule) => self.eval_arithmetic([&**rule], |numbers| numbers[0].sqrt())?,
            Rule::InverseRoot(rule) => self.eval_arithmetic([&**rule], |numbers| numbers[0].sqrt().recip())?,
            Rule::Product(rules) => self.eval_arithmetic(rules, |numbers| numbers.iter().product())?,
            Rule::Quotient(numerator, denominator) => {
                self.eval_arithmetic([&**numerator, &**denominator], |numbers| numbers[0] / numbers[1])?
            }
            Rule::If { condition, then, otherwise } => match (self.eval_condition(condition)?, otherwise) {
                (true, _) => self.evaluate(then)?,
                (false, Some(otherwise)) => self.evaluate(otherwise)?,
                (false, None) => Evaluated::from_constant(Json::Null),
            },
            Rule::Match { subject, cases, otherwise } => {
                let subject = self.evaluate(subject)?;
                let label = match &subject.value {
                    Json::Null => NULL_LITERAL.into(),
                    Json::String(word) => word.clone(),
                    other => other.to_string(),
                };
                let labels = || cases.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
                let case = cases.get(&label).or(otherwise.as_deref());
                self.evaluate(case.ok_or_else(|| subject.create_type_error(&format!("one of {}", labels())))?)?
            }
            Rule::All(rules) => Evaluated::from_constant(
                rules.iter().try_fold(true, |all, rule| if all { self.eval_condition(rule) } else { Ok(false) })?,
            ),
            Rule::Not(rule) => Evaluated::from_constant(!self.eval_condition(rule)?),
            Rule::LayersFrom(first) => {
                Evaluated::from_constant(self.require_layer()? >= self.evaluate(first)?.read::<NonNegative>()?.0)
            }
            Rule::LayersTo(last) => {
                Evaluated::from_constant(self.require_layer()? <= self.evaluate(last)?.read::<NonNegative>()?.0)
            }
            Rule::LayersEvery { period, at } => {
                let period: usize = self.evaluate(period)?.read()?;
                let at = at.as_ref().map(|at| self.evaluate(at)?.read::<NonNegative>()).transpose()?;
                Evaluated::from_constant(self.require_layer()? % period == at.map_or(period - 1, |at| at.0))
            }
            Rule::LayersIn(list) => {
                let (list, layer) = (self.evaluate(list)?, self.require_layer()?);
                Evaluated::from_constant(match &list.value {
                    Json::Null => false,
                    Json::Array(items) if items.iter().all(Json::is_u64) => items.iter().any(|item| *item == layer),
                    _ => return Err(list.create_type_error("a list of layer indexes")),
                })
            }
        })
    }

    fn eval_key(&self, path: &str, is_per_layer: bool) -> Result<Evaluated> {
        let entry = |key: &str, value: &Json| Evaluated {
            value: value.clone(),
            is_computed: false,
            sources: vec![format!("{key} = {}", format_truncated(value))],
        };
        let value = keys::get_config_value(self.recipe, self.config, path);
        if !is_per_layer || value.is_null() {
            return Ok(entry(path, value));
        }
        let layer = self.require_layer()?;
        match value.get(layer) {
            Some(item) => Ok(entry(&format!("{path}[{layer}]"), item)),
            None => Err(entry(path, value).create_type_error("a list with an entry for every layer")),
        }
    }

    /// Null if any operand is null.
    fn eval_arithmetic<'r>(
        &self,
        operands: impl IntoIterator<Item = &'r Rule>,
        operation: fn(&[f64]) -> f64,
    ) -> Result<Evaluated> {
        let (mut numbers, mut sources) = (Vec::new(), Vec::new());
        for operand in operands {
            let evaluated = self.evaluate(operand)?;
            let Some(number) = evaluated.read_nullable()? else { return Ok(evaluated) };
            numbers.push(number);
            sources.extend(evaluated.sources);
        }
        let result = operation(&numbers);
        if result.is_finite() {
            Ok(Evaluated { value: result.into(), is_computed: true, sources })
        } else {
            Err(Evaluated { value: result.to_string().into(), is_computed: true, sources }
                .create_type_error("a finite number"))
        }
    }

    pub(super) fn eval_condition(&self, condition: &Rule) -> Result<bool> {
        Ok(self.evaluate(condition)?.read_nullable()?.unwrap_or(false))
    }

    fn require_layer(&self) -> Result<usize> {
        self.layer.ok_or_else(|| RecipeError::Invalid("a rule outside the layers depends on the layer".into()))
    }
}

/// `value` as JSON, truncated for error messages.
pub(super) fn format_truncated(value: &Json) -> String {
    let text = value.to_string();
    text.char_indices().nth(80).map(|(end, _)| format!("{}...", &text[..end])).unwrap_or(text)
}
