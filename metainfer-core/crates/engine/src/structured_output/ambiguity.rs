//! Bounds how many alternatives the parser tracks at one position. It would otherwise exceed its limits, or stall the
//! engine's thread, in the middle of a completion.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::Budget;
use super::graph::{Array, Node, NodeId, Object, ROOT};

const MAX_ALTERNATIVES: usize = 2048;
/// A counted repetition is a tree of rules, several of which are active.
const COUNTED_REPETITION_WEIGHT: usize = 16;

/// Visits every set of nodes that can describe the same value.
pub(super) fn check_ambiguity(nodes: &[Node], budget: &mut Budget) -> Result<(), String> {
    let mut pending = vec![BTreeSet::from([ROOT])];
    let mut visited = HashSet::new();
    while let Some(node_ids) = pending.pop() {
        budget.charge_steps(node_ids.len())?;
        let arrays: Vec<_> = node_ids.iter().flat_map(|&id| &nodes[id].arrays).collect();
        let objects: Vec<_> = node_ids.iter().flat_map(|&id| &nodes[id].objects).collect();
        if count_alternatives(&arrays, &objects) > MAX_ALTERNATIVES {
            return Err(format!(
                "the schema's `anyOf`, `oneOf` and optional properties allow more than {MAX_ALTERNATIVES} alternatives \
                 at one position"
            ));
        }
        for ids in list_member_nodes(&arrays, &objects, budget)? {
            let has_containers = |&id: &NodeId| !nodes[id].arrays.is_empty() || !nodes[id].objects.is_empty();
            let ids: BTreeSet<_> = ids.into_iter().filter(has_containers).collect();
            if !ids.is_empty() && visited.insert(ids.clone()) {
                pending.push(ids);
            }
        }
    }
    Ok(())
}

fn count_alternatives(arrays: &[&Array], objects: &[&Object]) -> usize {
    let array_counts = arrays.iter().map(|array| array.count.max.unwrap_or(1).min(COUNTED_REPETITION_WEIGHT));
    let object_counts = objects.iter().map(|object| {
        let optional_runs = object.properties.split_inclusive(|property| property.is_required);
        optional_runs.map(<[_]>::len).max().unwrap_or(0) + object.additional.len()
    });
    array_counts.chain(object_counts).map(|count| count.max(1)).sum()
}

/// For each index and each name, the nodes that can describe the member there.
fn list_member_nodes(arrays: &[&Array], objects: &[&Object], budget: &mut Budget) -> Result<Vec<Vec<NodeId>>, String> {
    let prefix_length = arrays.iter().map(|array| array.prefix.len()).max().unwrap_or(0);
    budget.charge_steps((prefix_length + 1) * arrays.len())?;
    let items = (0..=prefix_length).map(|index| arrays.iter().map(|array| array.get_item(index)).collect());
    let mut nodes_by_name = HashMap::<_, Vec<_>>::new();
    for object in objects {
        budget.charge_steps(object.properties.len() + object.additional.len())?;
        for property in &object.properties {
            nodes_by_name.entry(&property.name).or_default().push(property.value);
        }
    }
    let additional: BTreeSet<_> = objects.iter().flat_map(|object| &object.additional).map(|&(_, id)| id).collect();
    if objects.len() > 1 {
        // A name that one object lists may be an additional one of another.
        budget.charge_steps(nodes_by_name.len() * additional.len())?;
        nodes_by_name.values_mut().for_each(|ids| ids.extend(&additional));
    }
    Ok(items.chain(nodes_by_name.into_values()).chain([Vec::from_iter(additional)]).collect())
}
