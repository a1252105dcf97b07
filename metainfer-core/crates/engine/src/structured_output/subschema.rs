//! One schema object after parsing.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use llguidance::derivre::RegexAst;
use serde_json::Value;

use super::number::NumberConstraints;
use super::pattern::StringRegex;

/// An index into the subschemas of one document.
pub(super) type SchemaId = usize;
/// The schema `true`.
pub(super) const ANY: SchemaId = 0;
/// The schema `false`.
pub(super) const NEVER: SchemaId = 1;

/// JSON's types as bit flags.
pub(super) mod types {
    use serde_json::Value;

    pub const NULL: u8 = 1;
    pub const BOOLEAN: u8 = 1 << 1;
    pub const INTEGER: u8 = 1 << 2;
    /// The numbers that are not integers. It is set only together with `INTEGER`.
    pub const FRACTION: u8 = 1 << 3;
    pub const STRING: u8 = 1 << 4;
    pub const ARRAY: u8 = 1 << 5;
    pub const OBJECT: u8 = 1 << 6;
    pub const ALL: u8 = (1 << 7) - 1;

    /// Parses the value of `type`.
    pub fn parse(value: &Value) -> Result<u8, String> {
        let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        let mut types = 0;
        for (index, name) in names.iter().enumerate() {
            if names[..index].contains(name) {
                return Err("`type` must list each type once".to_owned());
            }
            types |= match name.as_str() {
                Some("null") => NULL,
                Some("boolean") => BOOLEAN,
                Some("integer") => INTEGER,
                Some("number") => INTEGER | FRACTION,
                Some("string") => STRING,
                Some("array") => ARRAY,
                Some("object") => OBJECT,
                _ => return Err(format!("`type` must name a JSON type, not {:.100}", name.to_string())),
            };
        }
        Ok(types)
    }

    pub fn get_type(value: &Value) -> u8 {
        match value {
            Value::Null => NULL,
            Value::Bool(_) => BOOLEAN,
            Value::Number(number) if number.is_f64() => INTEGER | FRACTION,
            Value::Number(_) => INTEGER,
            Value::String(_) => STRING,
            Value::Array(_) => ARRAY,
            Value::Object(_) => OBJECT,
        }
    }
}

/// A condition of a subschema. A value must satisfy all of them.
#[derive(PartialEq, Eq)]
pub(super) enum Part {
    /// The other fields of the [`Subschema`].
    Constraints,
    /// An entry of `allOf`, or the target of `$ref`.
    All(SchemaId),
    AnyOf(Vec<SchemaId>),
    OneOf(Vec<SchemaId>),
}

/// Inclusive bounds on a length.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct CountRange {
    pub min: usize,
    pub max: Option<usize>,
}

impl CountRange {
    pub fn intersect(self, other: Self) -> Self {
        Self { min: self.min.max(other.min), max: self.max.into_iter().chain(other.max).min() }
    }

    pub fn contains(self, count: usize) -> bool {
        count >= self.min && self.is_within_max(count)
    }

    pub fn is_within_max(self, count: usize) -> bool {
        self.max.is_none_or(|max| count <= max)
    }

    /// The quantifier, in Lark or a regex, for what remains after `count` repetitions.
    pub fn format_remainder(self, count: usize) -> String {
        let max = self.max.map_or_else(String::new, |max| (max - count).to_string());
        format!("{{{},{max}}}", self.min.saturating_sub(count))
    }
}

pub(super) struct PatternProperty {
    pub subset: RegexAst,
    pub superset: RegexAst,
    pub id: SchemaId,
}

/// The scalars of `enum` or `const`. Equal numbers have one representation.
pub(super) struct Constants {
    pub ordered: Vec<Value>,
    pub set: HashSet<Value>,
}

/// The default has no constraints, since the default [`SchemaId`] is [`ANY`].
#[derive(Default)]
pub(super) struct Subschema {
    pub parts: Vec<Part>,
    pub types: Option<u8>,
    pub constants: Option<Constants>,
    pub numbers: NumberConstraints,
    pub length: CountRange,
    pub pattern: Option<Rc<StringRegex>>,
    pub format: Option<Rc<StringRegex>>,
    pub prefix_items: Vec<SchemaId>,
    pub items: SchemaId,
    pub item_count: CountRange,
    pub properties: HashMap<String, SchemaId>,
    pub property_order: Vec<String>,
    pub required: Vec<String>,
    pub pattern_properties: Vec<PatternProperty>,
    pub additional_properties: SchemaId,
    pub property_names: SchemaId,
    pub property_count: CountRange,
}

impl Subschema {
    pub fn with_types(types: u8) -> Self {
        Self { parts: vec![Part::Constraints], types: Some(types), ..Self::default() }
    }

    pub fn with_constants(ordered: Vec<Value>) -> Self {
        let types = ordered.iter().fold(0, |types, constant| types | types::get_type(constant));
        let set = ordered.iter().cloned().collect();
        Self { constants: Some(Constants { ordered, set }), ..Self::with_types(types) }
    }

    pub fn insert_property(&mut self, name: &str, id: SchemaId) {
        if self.properties.insert(name.to_owned(), id).is_none() {
            self.property_order.push(name.to_owned());
        }
    }

    pub fn get_item_schema(&self, index: usize) -> SchemaId {
        self.prefix_items.get(index).copied().unwrap_or(self.items)
    }
}
