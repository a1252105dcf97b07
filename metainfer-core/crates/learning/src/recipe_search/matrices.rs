//! Matrix assignment for attention and feed-forward blocks, and the splitting of fused matrices.

use itertools::{Itertools, iproduct};
use serde_json::{Value, json};

use super::assignment::{
    MatrixSlot, Placement, build_default_parts_edit, build_edits, build_name_edit, enumerate_matrix_assignments,
};
use super::layout::Module;
use super::plan::{Edit, Plan, set};
use super::rules::key;
use super::target::{SearchTarget, deduplicate};
use crate::reference::proxy_models::Dimension;

pub(super) const ATTENTION: [&str; 6] = ["query", "key", "value", "gate", "fused", "output"];
pub(super) const FEED_FORWARD: [&str; 4] = ["gate", "up", "fused", "down"];
/// Shard counts that model implementations hard-code.
const SHARDS: [usize; 3] = [2, 4, 8];

/// Projections with their outputs, and the parts of the one that is fused.
pub(super) type Arrangement<'a> = (&'a [(&'a str, usize)], &'a [&'a str]);

/// The tables of a block's `fields`.
pub(super) fn tables(block: &str, fields: &[&str]) -> Vec<String> {
    fields.iter().map(|field| format!("{block}.{field}")).collect()
}

/// Slots for the projections from the residual stream (`inputs`), followed by the projection back to it (`output`).
pub(super) fn build_matrix_slots(
    block: &str,
    hidden: usize,
    inputs: &[(&str, usize)],
    output: (&str, usize),
) -> Vec<MatrixSlot> {
    let inputs = inputs.iter().map(|&(field, outputs)| (field, [outputs, hidden]));
    inputs.chain([(output.0, [hidden, output.1])]).map(|(field, shape)| (format!("{block}.{field}"), shape)).collect()
}

/// The distinct dimensions of `matrices`.
fn list_dimensions(matrices: &[&Module]) -> Vec<usize> {
    deduplicate(matrices.iter().flat_map(|matrix| matrix.shape.iter().copied()))
}

impl SearchTarget<'_> {
    pub(super) fn attention_placements(&self, plan: &Plan) -> Vec<Placement> {
        let matrices: Vec<&Module> = self.layout.attention.iter().collect();
        let dimensions = list_dimensions(&matrices);
        let mut options = Vec::new();
        for &queries in &dimensions {
            let widths = dimensions.iter().flat_map(|&dimension| [dimension, dimension.saturating_sub(queries) / 2]);
            for keys in deduplicate(widths).into_iter().filter(|&keys| keys > 0 && queries.is_multiple_of(keys)) {
                let arrangements: [Arrangement<'_>; 4] = [
                    (&[("query", queries), ("key", keys), ("value", keys)], &[]),
                    (&[("fused", queries + 2 * keys)], &["query", "key", "value"]),
                    (&[("fused", 2 * queries), ("key", keys), ("value", keys)], &["query", "gate"]),
                    (&[("query", queries), ("key", keys), ("value", keys), ("gate", queries)], &[]),
                ];
                for (inputs, parts) in arrangements {
                    let slots = build_matrix_slots("attention", self.get_hidden_size(), inputs, ("output", queries));
                    for transposed in [false, true] {
                        let found = enumerate_matrix_assignments(&slots, &matrices, transposed).into_iter();
                        let parts = build_default_parts_edit(plan, "attention.fused", parts);
                        options
                            .extend(found.map(|assignment| (assignment, (transposed, parts.clone(), queries, keys))));
                    }
                }
            }
        }
        let placement = |(assignment, (transposed, parts, queries, keys))| {
            let mut names = [build_name_edit(tables("attention", &ATTENTION), &assignment), parts].concat();
            names.push(set("attention.transposed", transposed));
            Placement { names, sizes: vec![self.list_head_options(queries, keys)] }
        };
        self.rank_assignments(plan, options).into_iter().map(placement).collect()
    }

    /// `block` is the table of a dense layer's block, or of a shared expert.
    pub(super) fn feed_forward_placements(&self, plan: &Plan, block: &str, matrices: &[Module]) -> Vec<Placement> {
        let matrices: Vec<&Module> = matrices.iter().collect();
        let mut options = Vec::new();
        for inner in list_dimensions(&matrices) {
            let arrangements: [&[(&str, usize)]; 3] =
                [&[("gate", inner), ("up", inner)], &[("up", inner)], &[("fused", 2 * inner)]];
            for inputs in arrangements {
                let slots = build_matrix_slots(block, self.get_hidden_size(), inputs, ("down", inner));
                for transposed in [false, true] {
                    let found = enumerate_matrix_assignments(&slots, &matrices, transposed).into_iter();
                    options.extend(found.map(|assignment| (assignment, (transposed, inner))));
                }
            }
        }
        let placement = |(assignment, (transposed, inner))| {
            let mut names = build_name_edit(tables(block, &FEED_FORWARD), &assignment);
            names.extend(build_default_parts_edit(plan, &format!("{block}.fused"), &["gate", "up"]));
            names.push(set(&format!("{block}.transposed"), transposed));
            Placement { names, sizes: vec![self.build_size_edits(&format!("{block}.inner"), inner)] }
        };
        self.rank_assignments(plan, options).into_iter().map(placement).collect()
    }

    /// Edits that set `slot` to a rule evaluating to `expected`. Rules from known recipes come first.
    pub(super) fn build_size_edits(&self, slot: &str, expected: usize) -> Vec<Edit> {
        build_edits(slot, self.context.sort_known_first(slot, self.find_rules_for_size(expected, None)))
    }

    /// Splits of the total query and key widths into heads.
    fn list_head_options(&self, queries: usize, keys: usize) -> Vec<Edit> {
        let mut counts = self.list_integer_keys();
        counts.sort_by_key(|(path, _)| self.context.class().find_dimension(path) != Some(Dimension::Heads));
        let mut edits = Vec::new();
        for (path, heads) in counts.into_iter().filter(|(_, heads)| queries.is_multiple_of(*heads)) {
            let width = queries / heads;
            if !keys.is_multiple_of(width) {
                continue;
            }
            let others = |rules: Vec<Value>| rules.into_iter().filter(|rule| *rule != key(&path)).collect::<Vec<_>>();
            let mut kv_rules = others(self.find_rules_for_size(keys / width, Some(Dimension::KvHeads)));
            kv_rules
                .extend((keys == queries).then_some(Value::Null).into_iter().chain((keys == width).then(|| json!(1))));
            let mut width_rules = others(self.find_rules_for_size(width, Some(Dimension::HeadDim)));
            if queries == self.get_hidden_size() {
                let is_named = width_rules.first() == Some(&key(self.context.class().key(Dimension::HeadDim)));
                width_rules.insert(usize::from(is_named), Value::Null);
            }
            for (kv, width) in iproduct!(&kv_rules, &width_rules) {
                let sizes = [set("attention.kv_heads", kv.clone()), set("attention.head_dim", width.clone())];
                edits.push([&[set("attention.heads", key(&path))], &sizes[..]].concat());
            }
        }
        edits
    }

    /// Layouts of fused matrices: the order of their parts, contiguous or interleaved by head.
    pub(super) fn fusion_options(&self, plan: &Plan) -> Vec<Edit> {
        let rules = |slots: &[&str]| -> Vec<Value> { slots.iter().map(|slot| plan.get(slot).clone()).collect() };
        let (heads, kv_heads) = (plan.get("attention.heads"), plan.get("attention.kv_heads"));
        let by_kv_head = if kv_heads.is_null() { heads.clone() } else { json!({"first": [kv_heads, heads]}) };
        let by_head = [by_kv_head, heads.clone()].into_iter().chain(SHARDS.map(Value::from)).collect();
        let by_linear_head = rules(&["linear_attention.key_heads", "linear_attention.value_heads"]);
        let fusions = [
            ("attention.fused", by_head),
            ("feed_forward.fused", rules(&["feed_forward.inner"])),
            ("experts.shared.fused", rules(&["experts.shared.inner"])),
            ("linear_attention.fused", by_linear_head.clone()),
            ("linear_attention.steering", by_linear_head),
        ];
        let mut edits = Vec::new();
        for (table, groups) in fusions.into_iter().filter(|(table, _)| !plan.get(&format!("{table}.name")).is_null()) {
            let (parts_slot, groups_slot) = (format!("{table}.parts"), format!("{table}.groups"));
            let parts = plan.get(&parts_slot).as_array().map_or(&[][..], Vec::as_slice);
            let groups = deduplicate([&Value::Null].into_iter().chain(&groups));
            for (order, &groups) in iproduct!(parts.iter().permutations(parts.len()), &groups) {
                edits.push(vec![set(&parts_slot, json!(order)), set(&groups_slot, groups.clone())]);
            }
        }
        edits
    }
}
