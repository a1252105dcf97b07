//! Options for embeddings, the LM head and norms.

use itertools::iproduct;
use serde_json::json;

use super::assignment::{Assignment, build_name_edit, enumerate_assignments};
use super::layout::Module;
use super::plan::{Edit, Plan, set};
use super::rules::key;
use super::target::SearchTarget;
use crate::reference::proxy_models::Dimension;

pub(super) const OUTER_NORMS: [&str; 2] = ["head.norm", "embedding.norm"];
pub(super) const NORMS: [&str; 6] = [
    "layers.attention.input_norm",
    "layers.feed_forward.input_norm",
    "layers.attention.output_norm",
    "layers.feed_forward.output_norm",
    "layers.attention.sum_norm",
    "layers.feed_forward.sum_norm",
];
pub(super) const QK_NORMS: [&str; 2] = ["attention.qk_norm.query", "attention.qk_norm.key"];
pub(super) const INNER_NORMS: [&str; 2] = ["attention.inner_norm", "feed_forward.inner_norm"];

impl SearchTarget<'_> {
    fn get_vocabulary_size(&self) -> usize {
        self.get_dimension(Dimension::Vocabulary).unwrap_or(0)
    }

    pub(super) fn get_hidden_size(&self) -> usize {
        self.layout.find_embedding_and_head(self.get_vocabulary_size()).0.map_or(0, |table| table.shape[1])
    }

    /// The sizes and tables outside the layers.
    pub(super) fn global_module_options(&self) -> Vec<Edit> {
        let (Some(tokens), head) = self.layout.find_embedding_and_head(self.get_vocabulary_size()) else {
            return Vec::new();
        };
        let class = self.context.class();
        let sized = |slot, count, size| {
            self.find_rules_for_size(count, Some(size)).into_iter().next().map(|rule| set(slot, rule))
        };
        let sizes = [
            sized("sizes.vocabulary", tokens.shape[0], Dimension::Vocabulary),
            sized("sizes.hidden", tokens.shape[1], Dimension::Hidden),
            sized("sizes.layers", self.layout.layers, Dimension::Layers),
        ];
        let Some(mut edit) = sizes.into_iter().collect::<Option<Edit>>() else { return Vec::new() };
        let table = self.layout.outer.iter().find(|module| module.shape.len() == 2 && *module != tokens);
        let positions = self.get_dimension(Dimension::Positions);
        let offset = table.zip(positions).map(|(table, positions)| table.shape[0].saturating_sub(positions));
        edit.extend([
            set("sizes.positions", positions.map(|_| key(class.key(Dimension::Positions)))),
            set("tensors.prefixes", json!([format!("{}.", class.root)])),
            set("layers.prefix", self.layout.layer_prefix.clone()),
            set("embedding.tokens", tokens.name.clone()),
            set("embedding.positions", table.map(|table| table.name.clone())),
            set("embedding.position_offset", offset.filter(|&offset| offset > 0)),
            set("head.output", self.context.head.clone()),
            set("head.tied", self.context.tied.clone().unwrap_or(head.is_none().into())),
            set("head.bias", self.layout.outside_root.iter().any(|head| head.bias.is_some())),
        ]);
        vec![edit]
    }

    /// The norms after the embedding and before the head.
    pub(super) fn outer_norm_options(&self, plan: &Plan) -> Vec<Edit> {
        let norms: Vec<&Module> = self.layout.outer.iter().filter(|module| module.shape.len() == 1).collect();
        let all = [&OUTER_NORMS[..0], &OUTER_NORMS[..1], &OUTER_NORMS[1..], &OUTER_NORMS].into_iter();
        let options =
            all.flat_map(|tables| enumerate_assignments(tables, &norms)).map(|assignment| (assignment, ())).collect();
        let edit = |(assignment, ())| build_weighted_norms(&OUTER_NORMS, &assignment);
        let mut edits: Vec<Edit> = self.rank_assignments(plan, options).into_iter().map(edit).collect();
        if norms.is_empty() {
            let positions = [&OUTER_NORMS[..1], &OUTER_NORMS];
            edits.extend(positions.map(|positions| build_weightless_norms(plan, &OUTER_NORMS, positions)));
        }
        edits
    }

    /// The residual norms inside a layer, and whether its branches run in parallel.
    pub(super) fn branch_norm_options(&self, plan: &Plan) -> Vec<Edit> {
        let norms: Vec<&Module> = self.layout.norms.iter().collect();
        let with = |edit: Edit, parallel: bool| [edit, vec![set("layers.parallel", parallel)]].concat();
        if norms.is_empty() {
            let positions = [(&NORMS[..2], false), (&NORMS[..2], true), (&NORMS[4..], false)];
            return positions
                .map(|(tables, parallel)| with(build_weightless_norms(plan, &NORMS, tables), parallel))
                .into();
        }
        let positions: &[&[usize]] = &[&[0, 1], &[2, 3], &[4, 5], &[0, 1, 2, 3], &[0, 1, 2], &[0, 1, 3]];
        let mut options = Vec::new();
        for positions in positions {
            let tables: Vec<&str> = positions.iter().map(|&index| NORMS[index]).collect();
            options.extend(iproduct!(enumerate_assignments(&tables, &norms), [false, true]));
        }
        if let [shared] = norms[..] {
            options.push((vec![(NORMS[0].into(), shared), (NORMS[1].into(), shared)], true));
        }
        let ranked = self.rank_assignments(plan, options).into_iter();
        ranked.map(|(assignment, parallel)| with(build_weighted_norms(&NORMS, &assignment), parallel)).collect()
    }

    pub(super) fn inner_norm_options(&self) -> Vec<Edit> {
        let found = INNER_NORMS.iter().zip(&self.layout.inner_norms);
        let assignment = found.filter_map(|(&table, norm)| Some((table.into(), norm.as_ref()?))).collect();
        vec![build_name_edit(INNER_NORMS, &assignment)]
    }

    pub(super) fn qk_norm_options(&self, plan: &Plan) -> Vec<Edit> {
        let norms: Vec<&Module> = self.layout.qk_norms.iter().collect();
        let with = |edit: Edit, per_head: bool| {
            [None, Some(true)].map(|after_rotation| {
                let after_rotation = set("attention.qk_norm.after_rotation", after_rotation);
                [&edit[..], &[set("attention.qk_norm.per_head", per_head), after_rotation]].concat()
            })
        };
        if norms.is_empty() {
            let weightless = with(build_weightless_norms(plan, &QK_NORMS, &QK_NORMS), true);
            return [build_name_edit(QK_NORMS, &Vec::new())].into_iter().chain(weightless).collect();
        }
        let options = iproduct!(enumerate_assignments(&QK_NORMS, &norms), [true, false]);
        let ranked = self.rank_assignments(plan, options.collect()).into_iter();
        ranked.flat_map(|(assignment, per_head)| with(build_weighted_norms(&QK_NORMS, &assignment), per_head)).collect()
    }
}

fn build_weighted_norms(tables: &[&str], assignment: &Assignment<'_>) -> Edit {
    let weights = tables.iter().map(|table| set(&format!("{table}.weight"), true));
    build_name_edit(tables, assignment).into_iter().chain(weights).collect()
}

/// Parameter-free norms at `positions`. Existing names are kept, in case a config key enables their weights.
fn build_weightless_norms(plan: &Plan, tables: &[&str], positions: &[&str]) -> Edit {
    let mut edit = build_name_edit(tables, &Vec::new());
    for table in positions {
        let slot = format!("{table}.name");
        edit.extend([set(&slot, plan.get(&slot).as_str().unwrap_or("norm")), set(&format!("{table}.weight"), false)]);
    }
    edit
}
