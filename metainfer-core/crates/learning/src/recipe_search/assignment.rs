//! Assigns modules to recipe slots, subject to their shapes. Names only affect the order of the candidates.

use itertools::Itertools;
use serde_json::Value;

use super::layout::Module;
use super::plan::{Edit, Plan, set};
use super::target::SearchTarget;

/// Maximum number of shape-compatible assignments to try.
const MAX_ARRANGEMENTS: usize = 96;

/// Modules, each with the table of the recipe that names it.
pub(super) type Assignment<'a> = Vec<(String, &'a Module)>;

/// A table of the recipe, and the outputs and inputs of the matrix that it takes.
pub(super) type MatrixSlot = (String, [usize; 2]);

/// One assignment of a block's modules.
pub(super) struct Placement {
    pub(super) names: Edit,
    /// The block's sizes. Each has its options, most likely first.
    pub(super) sizes: Vec<Vec<Edit>>,
}

impl Placement {
    /// The placement for an absent block.
    pub(super) fn empty() -> Vec<Self> {
        vec![Self { names: Edit::new(), sizes: Vec::new() }]
    }

    /// With the first rule for each size, unless some size has none.
    pub(super) fn into_default_edit(self) -> Option<Edit> {
        let sizes = self.sizes.into_iter().map(|options| options.into_iter().next());
        sizes.chain([Some(self.names)]).collect::<Option<Vec<Edit>>>().map(|edits| edits.concat())
    }
}

/// One edit per rule, each setting `slot`.
pub(super) fn build_edits(slot: &str, rules: impl IntoIterator<Item = Value>) -> Vec<Edit> {
    rules.into_iter().map(|rule| vec![set(slot, rule)]).collect()
}

/// Every one-to-one assignment of `modules` to `tables`.
pub(super) fn enumerate_assignments<'a>(tables: &[&str], modules: &[&'a Module]) -> Vec<Assignment<'a>> {
    if tables.len() != modules.len() {
        return Vec::new();
    }
    let assign = |order: Vec<&'a Module>| tables.iter().map(|&table| table.to_owned()).zip(order).collect();
    modules.iter().copied().permutations(modules.len()).map(assign).collect()
}

/// Every one-to-one assignment of `modules` to `slots` in which the shapes match.
pub(super) fn enumerate_matrix_assignments<'a>(
    slots: &[MatrixSlot],
    modules: &[&'a Module],
    transposed: bool,
) -> Vec<Assignment<'a>> {
    let Some(((table, [outputs, inputs]), later)) = slots.split_first() else {
        return if modules.is_empty() { vec![Vec::new()] } else { Vec::new() };
    };
    let shape = if transposed { [*inputs, *outputs] } else { [*outputs, *inputs] };
    let mut found = Vec::new();
    for (index, module) in modules.iter().enumerate() {
        if module.shape == shape && module.bias.is_none_or(|length| length == *outputs) {
            let rests =
                enumerate_matrix_assignments(later, &[&modules[..index], &modules[index + 1..]].concat(), transposed);
            found.extend(rests.into_iter().map(|rest| [vec![(table.clone(), *module)], rest].concat()));
        }
    }
    found
}

/// Sets the names of the assigned modules, and clears the remaining `tables`.
pub(super) fn build_name_edit(tables: impl IntoIterator<Item = impl AsRef<str>>, assignment: &Assignment<'_>) -> Edit {
    let mut edit = Edit::new();
    for table in tables {
        let table = table.as_ref();
        let module = assignment.iter().find(|(role, _)| role == table).map(|(_, module)| module);
        edit.push(set(&format!("{table}.name"), module.map(|module| module.name.clone())));
        edit.push(set(&format!("{table}.bias"), module.is_some_and(|module| module.bias.is_some())));
    }
    edit
}

/// Sets the default order of a fused matrix's `parts`, unless the plan already orders them.
pub(super) fn build_default_parts_edit(plan: &Plan, table: &str, parts: &[&str]) -> Edit {
    let slot = format!("{table}.parts");
    let is_kept =
        |kept: &Vec<Value>| kept.len() == parts.len() && parts.iter().all(|&part| kept.contains(&part.into()));
    if plan.get(&slot).as_array().is_some_and(is_kept) { Edit::new() } else { vec![set(&slot, parts)] }
}

impl SearchTarget<'_> {
    /// Sorts by agreement with `plan`, then by name similarity to known recipes.
    pub(super) fn rank_assignments<'a, T>(
        &self,
        plan: &Plan,
        mut options: Vec<(Assignment<'a>, T)>,
    ) -> Vec<(Assignment<'a>, T)> {
        let score = |(table, module): &(String, &Module)| {
            let slot = format!("{table}.name");
            let is_kept = [plan.get(&slot), plan.get(table)].contains(&&module.name.as_str().into());
            if is_kept { 4.0 } else { self.context.compute_name_similarity(&slot, &module.name) }
        };
        options.sort_by_cached_key(|(assignment, _)| -(assignment.iter().map(score).sum::<f64>() * 1e6) as i64);
        options.truncate(MAX_ARRANGEMENTS);
        options
    }
}
