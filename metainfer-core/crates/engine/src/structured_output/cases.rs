//! Multiplies out `allOf`, `anyOf`, `oneOf` and `$ref` into cases, each a conjunction of plain constraints.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use llguidance::derivre::RegexAst;
use serde_json::Value;

use super::automaton::Automaton;
use super::parser::MAX_REFERENCE_DEPTH;
use super::subschema::{ANY, CountRange, NEVER, Part, SchemaId, Subschema, types};
use super::{Budget, Unsupported};

/// How deep two options of `oneOf` are compared. A shallow pass comes first, since most differ in a discriminator.
const DISJOINTNESS_DEPTHS: [usize; 2] = [1, 4];
/// The steps that the memory of one case is charged as.
const CASE_STEPS: usize = 2;

#[derive(Clone)]
pub(super) struct Case<'a> {
    pub types: u8,
    /// Only their own constraints apply, not their parts.
    pub subschemas: Vec<&'a Subschema>,
    /// The options of each `oneOf` that follow the selected one.
    alternatives: Vec<&'a [SchemaId]>,
}

impl Case<'_> {
    const UNCONSTRAINED: Self = Self { types: types::ALL, subschemas: Vec::new(), alternatives: Vec::new() };

    pub fn intersect_ranges(&self, get_range: fn(&Subschema) -> CountRange) -> CountRange {
        self.subschemas.iter().map(|subschema| get_range(subschema)).fold(CountRange::default(), CountRange::intersect)
    }

    pub fn get_item_schemas(&self, index: usize) -> Vec<SchemaId> {
        self.subschemas.iter().map(|subschema| subschema.get_item_schema(index)).collect()
    }

    pub fn get_prefix_length(&self) -> usize {
        self.subschemas.iter().map(|subschema| subschema.prefix_items.len()).max().unwrap_or(0)
    }
}

pub(super) struct Resolver<'a> {
    pub unsupported: Unsupported,
    pub budget: &'a mut Budget,
    subschemas: &'a [Subschema],
    cases: HashMap<SchemaId, Rc<[Case<'a>]>>,
    in_progress: HashSet<SchemaId>,
    /// By the address of a regex in `subschemas`.
    automata: HashMap<*const RegexAst, Automaton>,
}

impl<'a> Resolver<'a> {
    pub fn new(subschemas: &'a [Subschema], unsupported: Unsupported, budget: &'a mut Budget) -> Self {
        let (cases, in_progress, automata) = Default::default();
        Self { unsupported, budget, subschemas, cases, in_progress, automata }
    }

    /// The cases of a value that satisfies all of `ids`.
    pub fn resolve(&mut self, ids: &[SchemaId]) -> Result<Vec<Case<'a>>, String> {
        let cases = self.intersect_all(Case::UNCONSTRAINED, ids)?;
        if self.unsupported == Unsupported::Reject {
            cases.iter().try_for_each(|case| self.check_exclusive(case))?;
        }
        Ok(cases)
    }

    fn intersect_all(&mut self, case: Case<'a>, ids: &[SchemaId]) -> Result<Vec<Case<'a>>, String> {
        ids.iter().try_fold(vec![case], |cases, &id| {
            let factor = self.expand(id)?;
            self.multiply(&cases, &factor)
        })
    }

    fn expand(&mut self, id: SchemaId) -> Result<Rc<[Case<'a>]>, String> {
        if let Some(cases) = self.cases.get(&id) {
            return Ok(cases.clone());
        }
        if !self.in_progress.insert(id) {
            return Err("a `$ref` refers to itself without an object or an array in between".to_owned());
        }
        if self.in_progress.len() > 2 * MAX_REFERENCE_DEPTH {
            return Err(format!("the schema has more than {MAX_REFERENCE_DEPTH} levels of nesting through `$ref`"));
        }
        let subschema = &self.subschemas[id];
        let mut cases = vec![Case::UNCONSTRAINED];
        for part in &subschema.parts {
            let factor = match part {
                Part::Constraints => {
                    let types = subschema.types.unwrap_or(types::ALL);
                    [Case { types, subschemas: vec![subschema], ..Case::UNCONSTRAINED }].into()
                }
                Part::All(id) => self.expand(*id)?,
                Part::AnyOf(options) | Part::OneOf(options) => {
                    let mut union = Vec::new();
                    for (index, &option) in options.iter().enumerate() {
                        let alternatives = matches!(part, Part::OneOf(_)).then_some(&options[index + 1..]);
                        let selection = Case { alternatives: Vec::from_iter(alternatives), ..Case::UNCONSTRAINED };
                        let option_cases = self.expand(option)?;
                        union.extend(self.multiply(&[selection], &option_cases)?);
                    }
                    union.into()
                }
            };
            cases = self.multiply(&cases, &factor)?;
        }
        self.in_progress.remove(&id);
        Ok(self.cases.entry(id).or_insert(cases.into()).clone())
    }

    fn multiply(&mut self, left_cases: &[Case<'a>], right_cases: &[Case<'a>]) -> Result<Vec<Case<'a>>, String> {
        let mut product = Vec::new();
        for left in left_cases {
            self.budget.charge_steps(right_cases.len())?;
            for right in right_cases.iter().filter(|right| left.types & right.types != 0) {
                let size = left.subschemas.len() + right.subschemas.len();
                let alternatives = [&left.alternatives[..], &right.alternatives].concat();
                self.budget.charge_steps(CASE_STEPS + size + size * size / 64 + alternatives.len())?;
                let is_new = |new: &&Subschema| !left.subschemas.iter().any(|known| std::ptr::eq(*known, *new));
                let subschemas = left.subschemas.iter().copied().chain(right.subschemas.iter().copied().filter(is_new));
                product.push(Case { types: left.types & right.types, subschemas: subschemas.collect(), alternatives });
            }
        }
        Ok(product)
    }

    /// A grammar can only express a union, which equals `oneOf` if the options are disjoint.
    fn check_exclusive(&mut self, case: &Case<'a>) -> Result<(), String> {
        'alternatives: for &alternative in case.alternatives.iter().copied().flatten() {
            let intersection = self.intersect_all(Case { alternatives: Vec::new(), ..case.clone() }, &[alternative])?;
            for depth in DISJOINTNESS_DEPTHS {
                if self.are_unsatisfiable(&intersection, depth)? {
                    continue 'alternatives;
                }
            }
            self.unsupported
                .report("oneOf", "its options may overlap; use `anyOf`, or give each a required `const`")?;
        }
        Ok(())
    }

    /// True only if that is proven within `depth` levels of nesting.
    fn are_unsatisfiable(&mut self, cases: &[Case<'a>], depth: usize) -> Result<bool, String> {
        for case in cases {
            let mut is_unsatisfiable = self.build_scalars(case, false)?.is_empty();
            if is_unsatisfiable && case.types & types::ARRAY != 0 {
                let count = case.intersect_ranges(|subschema| subschema.item_count);
                let indexes = 0..count.min.min(case.get_prefix_length() + 1);
                is_unsatisfiable = !count.contains(count.min)
                    || self.has_unsatisfiable_member(indexes, depth, |_, index| Ok(case.get_item_schemas(index)))?;
            }
            if is_unsatisfiable && case.types & types::OBJECT != 0 {
                let names = case.subschemas.iter().flat_map(|subschema| &subschema.required);
                let get_schemas = |resolver: &mut Self, name: &String| resolver.get_property_schemas(case, name);
                is_unsatisfiable = self.has_unsatisfiable_member(names, depth, get_schemas)?;
            }
            if !is_unsatisfiable {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn has_unsatisfiable_member<K>(
        &mut self,
        keys: impl Iterator<Item = K>,
        depth: usize,
        get_schemas: impl Fn(&mut Self, K) -> Result<Vec<SchemaId>, String>,
    ) -> Result<bool, String> {
        for key in keys.take_while(|_| depth > 0) {
            let ids = get_schemas(self, key)?;
            // What only one option constrains does not separate it from another.
            if ids.len() < 2 && !ids.contains(&NEVER) {
                continue;
            }
            let cases = self.intersect_all(Case::UNCONSTRAINED, &ids)?;
            if self.are_unsatisfiable(&cases, depth - 1)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The schemas that the value of the property `name` must satisfy.
    pub fn get_property_schemas(&mut self, case: &Case<'a>, name: &str) -> Result<Vec<SchemaId>, String> {
        self.budget.charge_steps((1 + case.subschemas.len()) * (1 + name.len() / 64))?;
        let mut ids = Vec::new();
        for subschema in &case.subschemas {
            let listed = subschema.properties.get(name);
            ids.extend(listed);
            let mut is_additional = listed.is_none();
            for pattern in &subschema.pattern_properties {
                if self.is_match(&pattern.superset, name)? {
                    ids.push(pattern.id);
                    is_additional &= !self.is_match(&pattern.subset, name)?;
                }
            }
            ids.extend(is_additional.then_some(subschema.additional_properties));
        }
        ids.retain(|&id| id != ANY);
        Ok(ids)
    }

    /// Whether `regex` matches `text` as a JSON string.
    pub fn is_match(&mut self, regex: &'a RegexAst, text: &str) -> Result<bool, String> {
        let automaton = match self.automata.entry(regex) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(Automaton::new(regex, self.budget)?),
        };
        automaton.is_match(&Value::from(text).to_string(), self.budget)
    }
}
