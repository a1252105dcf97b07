//! A schema as a graph whose nodes are sets of JSON values. What no value can satisfy is pruned, so that every prefix
//! of a completion can be finished.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::RegexAst;
use serde_json::Value;

use super::Budget;
use super::automaton::count_bytes;
use super::cases::{Case, Resolver};
use super::scalars::{Scalar, build_string_regex};
use super::subschema::{ANY, CountRange, NEVER, SchemaId, types};

pub(super) type NodeId = usize;
pub(super) const ROOT: NodeId = 0;
/// The steps that the memory of a node, a container or a property is charged as.
const ALLOCATION_STEPS: usize = 12;

/// The union of its fields.
#[derive(Default)]
pub(super) struct Node {
    pub scalars: Vec<Scalar>,
    pub arrays: Vec<Array>,
    pub objects: Vec<Object>,
    /// Its schema is `true`.
    pub is_unconstrained: bool,
}

#[derive(Clone)]
pub(super) struct Array {
    pub prefix: Vec<NodeId>,
    /// For the items after `prefix`.
    pub items: NodeId,
    pub count: CountRange,
}

#[derive(Clone)]
pub(super) struct Object {
    /// In the order in which they are generated.
    pub properties: Vec<Property>,
    /// What may follow `properties`, in any number: disjoint sets of names, each with its value.
    pub additional: Vec<(RegexAst, NodeId)>,
    pub count: CountRange,
}

#[derive(Clone)]
pub(super) struct Property {
    pub name: String,
    pub value: NodeId,
    pub is_required: bool,
}

impl Array {
    pub fn get_item(&self, index: usize) -> NodeId {
        self.prefix.get(index).copied().unwrap_or(self.items)
    }

    /// The counts that remain when each item must be satisfiable.
    fn compute_count(&self, is_satisfiable: &[bool]) -> CountRange {
        let max = (0..=self.prefix.len()).find(|&index| !is_satisfiable[self.get_item(index)]);
        self.count.intersect(CountRange { min: 0, max })
    }

    fn is_satisfiable(&self, is_satisfiable: &[bool]) -> bool {
        self.compute_count(is_satisfiable).contains(self.count.min)
    }
}

impl Object {
    /// Additional names may repeat, so together they count as one towards `minProperties`.
    fn is_satisfiable(&self, is_satisfiable: &[bool]) -> bool {
        let required = || self.properties.iter().filter(|property| property.is_required);
        let available_count = self.properties.iter().filter(|property| is_satisfiable[property.value]).count()
            + usize::from(self.additional.iter().any(|&(_, value)| is_satisfiable[value]));
        required().all(|property| is_satisfiable[property.value])
            && self.count.min <= available_count
            && self.count.is_within_max(required().count().max(self.count.min))
    }
}

pub(super) fn build_graph(resolver: Resolver<'_>, root: SchemaId) -> Result<Vec<Node>, String> {
    let mut builder = GraphBuilder { resolver, conjunctions: Vec::new(), node_ids: HashMap::new() };
    builder.intern_node(vec![root])?;
    let mut nodes = Vec::new();
    while let Some(conjunction) = builder.conjunctions.get(nodes.len()).cloned() {
        nodes.push(builder.build_node(&conjunction)?);
    }

    let is_satisfiable = find_satisfiable_nodes(&nodes, builder.resolver.budget)?;
    if !is_satisfiable[ROOT] {
        let mut properties = nodes[ROOT].objects.iter().flat_map(|object| &object.properties);
        let subject = match properties.find(|property| property.is_required && !is_satisfiable[property.value]) {
            Some(property) => format!("its required property `{:.100}`", property.name),
            None => "it".to_owned(),
        };
        return Err(format!("Unsatisfiable schema: no value that can be generated satisfies {subject}"));
    }
    for node in &mut nodes {
        node.arrays.retain(|array| array.is_satisfiable(&is_satisfiable));
        node.arrays.iter_mut().for_each(|array| array.count = array.compute_count(&is_satisfiable));
        node.objects.retain(|object| object.is_satisfiable(&is_satisfiable));
        for object in &mut node.objects {
            object.properties.retain(|property| is_satisfiable[property.value]);
            object.additional.retain(|&(_, value)| is_satisfiable[value]);
        }
    }
    Ok(nodes)
}

/// The least fixed point, so a recursion without a base case is unsatisfiable.
fn find_satisfiable_nodes(nodes: &[Node], budget: &mut Budget) -> Result<Vec<bool>, String> {
    let mut is_satisfiable = vec![false; nodes.len()];
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        budget.charge_steps(nodes.len() / 16)?;
        for (id, node) in nodes.iter().enumerate().rev() {
            if is_satisfiable[id] {
                continue;
            }
            let sizes = node.objects.iter().map(|object| object.properties.len());
            budget.charge_steps(
                sizes.chain(node.arrays.iter().map(|array| array.prefix.len())).map(|size| size + 1).sum(),
            )?;
            is_satisfiable[id] = !node.scalars.is_empty()
                || node.arrays.iter().any(|array| array.is_satisfiable(&is_satisfiable))
                || node.objects.iter().any(|object| object.is_satisfiable(&is_satisfiable));
            has_changed |= is_satisfiable[id];
        }
    }
    Ok(is_satisfiable)
}

/// A set of property names, and the schemas that their values satisfy.
#[derive(Clone)]
struct NamePartition {
    constraints: Vec<RegexAst>,
    conjunction: Vec<SchemaId>,
    /// The names match a pattern of the subschema that is being applied.
    has_match: bool,
}

struct GraphBuilder<'a> {
    resolver: Resolver<'a>,
    /// The schemas that each node's values satisfy.
    conjunctions: Vec<Vec<SchemaId>>,
    node_ids: HashMap<Vec<SchemaId>, NodeId>,
}

impl<'a> GraphBuilder<'a> {
    fn intern_node(&mut self, mut conjunction: Vec<SchemaId>) -> Result<NodeId, String> {
        self.resolver.budget.charge_steps(ALLOCATION_STEPS + conjunction.len())?;
        let mut seen = HashSet::from([ANY]);
        conjunction.retain(|&id| seen.insert(id));
        if seen.contains(&NEVER) {
            conjunction = vec![NEVER];
        }
        Ok(*self.node_ids.entry(conjunction).or_insert_with_key(|conjunction| {
            self.conjunctions.push(conjunction.clone());
            self.conjunctions.len() - 1
        }))
    }

    fn build_node(&mut self, conjunction: &[SchemaId]) -> Result<Node, String> {
        let mut node = Node { is_unconstrained: conjunction.is_empty(), ..Node::default() };
        for case in self.resolver.resolve(conjunction)? {
            node.scalars.extend(self.resolver.build_scalars(&case, true)?);
            if case.types & types::ARRAY != 0 {
                let length = case.get_prefix_length();
                let mut intern_item = |index| self.intern_node(case.get_item_schemas(index));
                let prefix = (0..length).map(&mut intern_item).collect::<Result<_, _>>()?;
                let count = case.intersect_ranges(|subschema| subschema.item_count);
                node.arrays.push(Array { prefix, items: intern_item(length)?, count });
            }
            if case.types & types::OBJECT != 0 {
                node.objects.push(self.build_object(&case)?);
            }
        }
        Ok(node)
    }

    fn build_object(&mut self, case: &Case<'a>) -> Result<Object, String> {
        let name_schemas: Vec<_> = case.subschemas.iter().map(|subschema| subschema.property_names).collect();
        let name_cases = self.resolver.resolve(&name_schemas)?;
        let required = case.subschemas.iter().flat_map(|subschema| &subschema.required);
        let listed = case.subschemas.iter().flat_map(|subschema| &subschema.property_order);
        let (required_names, mut seen): (HashSet<_>, _) = (required.clone().collect(), HashSet::new());
        let mut properties = Vec::new();
        for name in listed.chain(required).filter(|&name| seen.insert(name)) {
            let mut conjunction = self.resolver.get_property_schemas(case, name)?;
            conjunction.extend((!self.resolver.allows_name(&name_cases, name)?).then_some(NEVER));
            let value = self.intern_node(conjunction)?;
            properties.push(Property { name: name.clone(), value, is_required: required_names.contains(name) });
        }

        let additional = self.build_additional_properties(case, &name_cases, &properties)?;
        let mut count = case.intersect_ranges(|subschema| subschema.property_count);
        if !additional.is_empty() && count.min > properties.len() + 1 {
            let reason = "a grammar cannot keep more than one name outside `properties` distinct";
            self.resolver.unsupported.report("minProperties", reason)?;
            count.min = properties.len() + 1;
        }
        Ok(Object { properties, additional, count })
    }

    /// Partitions the names outside `properties` by the `patternProperties` that they match.
    fn build_additional_properties(
        &mut self,
        case: &Case<'a>,
        name_cases: &[Case<'a>],
        properties: &[Property],
    ) -> Result<Vec<(RegexAst, NodeId)>, String> {
        let mut closed = case.subschemas.iter().filter(|subschema| subschema.additional_properties == NEVER);
        if closed.any(|subschema| subschema.pattern_properties.is_empty()) {
            return Ok(Vec::new());
        }
        let has_name_schema = case.subschemas.iter().any(|subschema| subschema.property_names != ANY);
        let mut constraints = vec![match has_name_schema {
            true => self.build_name_regex(name_cases)?,
            false => build_string_regex(CountRange::default()),
        }];
        if !properties.is_empty() {
            let names = properties.iter().map(|property| RegexAst::Literal(Value::from(&*property.name).to_string()));
            constraints.push(RegexAst::Not(RegexAst::Or(names.collect()).into()));
        }
        if has_name_schema && self.is_empty(&constraints, "propertyNames")? {
            return Ok(Vec::new());
        }

        let mut partitions = vec![NamePartition { constraints, conjunction: Vec::new(), has_match: false }];
        for subschema in &case.subschemas {
            for pattern in &subschema.pattern_properties {
                for mut mismatching in std::mem::take(&mut partitions) {
                    let mut matching = NamePartition { has_match: true, ..mismatching.clone() };
                    matching.constraints.push(pattern.subset.clone());
                    matching.conjunction.push(pattern.id);
                    mismatching.constraints.push(RegexAst::Not(pattern.superset.clone().into()));
                    for partition in [matching, mismatching] {
                        let is_empty = self.is_empty(&partition.constraints, "patternProperties")?;
                        partitions.extend((!is_empty).then_some(partition));
                    }
                }
            }
            partitions.retain_mut(|partition| {
                let is_additional = !std::mem::take(&mut partition.has_match);
                partition.conjunction.extend(is_additional.then_some(subschema.additional_properties));
                !partition.conjunction.contains(&NEVER)
            });
        }
        let mut additional = Vec::new();
        for NamePartition { constraints, conjunction, .. } in partitions {
            additional.push((RegexAst::And(constraints), self.intern_node(conjunction)?));
        }
        Ok(additional)
    }

    fn build_name_regex(&mut self, name_cases: &[Case<'a>]) -> Result<RegexAst, String> {
        let mut regexes = Vec::new();
        for case in name_cases {
            regexes.extend(self.resolver.build_scalars(case, true)?.into_iter().filter_map(|scalar| match scalar {
                Scalar::Constant(name @ Value::String(_)) => Some(RegexAst::Literal(name.to_string())),
                Scalar::Strings { regex, .. } => Some(regex),
                _ => None,
            }));
        }
        Ok(RegexAst::Or(regexes))
    }

    /// If the search fails and `keyword` may be ignored, these names are left out.
    fn is_empty(&mut self, constraints: &[RegexAst], keyword: &str) -> Result<bool, String> {
        self.resolver.budget.charge_steps(constraints.iter().map(count_bytes).sum::<usize>() / 16)?;
        let result = self.resolver.is_empty(&RegexAst::And(constraints.to_vec()));
        result.or_else(|reason| self.resolver.unsupported.report(keyword, &reason).map(|()| true))
    }
}
