//! Linear attention options: tensor assignment and size rules.

use itertools::iproduct;
use serde_json::json;

use super::assignment::{
    Assignment, Placement, build_default_parts_edit, build_edits, build_name_edit, enumerate_assignments,
    enumerate_matrix_assignments,
};
use super::layout::Module;
use super::matrices::{Arrangement, build_matrix_slots, tables};
use super::plan::{Edit, Plan, set};
use super::target::SearchTarget;

const BLOCK: &str = "linear_attention";
const FIELDS: [&str; 10] = ["query", "key", "value", "gate", "fused", "strength", "step", "steering", "output", "norm"];
/// These slots hold a tensor's whole name.
const VECTORS: [&str; 2] = ["linear_attention.step_bias", "linear_attention.log_decay"];

impl SearchTarget<'_> {
    pub(super) fn linear_attention_placements(&self, plan: &Plan) -> Vec<Placement> {
        if self.layout.linear.is_empty() {
            return Placement::empty();
        }
        self.find_delta_rule_placements(plan).unwrap_or_default()
    }

    fn find_delta_rule_placements(&self, plan: &Plan) -> Option<Vec<Placement>> {
        let modules = &self.layout.linear;
        let convolution = modules.iter().find(|module| module.shape.len() == 3)?;
        let vectors: Vec<&Module> = modules.iter().filter(|module| module.is_raw_tensor).collect();
        let (norms, matrices): (Vec<_>, Vec<_>) =
            modules.iter().filter(|module| module.is_norm_or_projection()).partition(|module| module.is_norm());
        let [norm] = norms[..] else { return None };
        let (heads, width) = (*vectors.first()?.shape.first()?, *norm.shape.first()?);
        let (channels, values) = (convolution.shape[0], heads * width);
        let keys = channels.checked_sub(values)? / 2;

        let input_arrangements: [Arrangement<'_>; 3] = [
            (&[("fused", channels + values)], &["query", "key", "value", "gate"]),
            (&[("fused", channels), ("gate", values)], &["query", "key", "value"]),
            (&[("query", keys), ("key", keys), ("value", values), ("gate", values)], &[]),
        ];
        let beta_dt_arrangements: [&[(&str, usize)]; 2] =
            [&[("strength", heads), ("step", heads)], &[("steering", 2 * heads)]];
        let mut options = Vec::new();
        for ((inputs, parts), beta_dt) in iproduct!(input_arrangements, beta_dt_arrangements) {
            let slots =
                build_matrix_slots(BLOCK, self.get_hidden_size(), &[inputs, beta_dt].concat(), ("output", values));
            for assignment in enumerate_matrix_assignments(&slots, &matrices, false) {
                let norm = vec![(format!("{BLOCK}.norm"), norm)];
                let complete = |vectors| ([assignment.clone(), norm.clone(), vectors].concat(), parts);
                options.extend(enumerate_assignments(&VECTORS, &vectors).into_iter().map(complete));
            }
        }
        let placement = |(assignment, parts): (Assignment<'_>, &[&str])| {
            let vectors = assignment.iter().filter(|(_, module)| module.is_raw_tensor);
            let vectors = vectors.map(|(slot, vector)| set(slot, vector.get_tensor_name()));
            let names = [
                build_name_edit(tables(BLOCK, &FIELDS), &assignment),
                build_default_parts_edit(plan, "linear_attention.fused", parts),
                build_default_parts_edit(plan, "linear_attention.steering", &["strength", "step"]),
                vectors.chain([set("linear_attention.convolution", convolution.name.clone())]).collect(),
            ];
            let sizes = vec![
                self.key_heads(keys, heads),
                self.build_size_edits("linear_attention.value_heads", heads),
                self.build_size_edits("linear_attention.value_dim", width),
                self.build_size_edits("linear_attention.taps", convolution.shape[2]),
                build_edits("linear_attention.gate_activation", [json!("silu"), json!("sigmoid")]),
                build_edits("linear_attention.norm.weight_offset", [json!(0), json!(1)]),
            ];
            Placement { names: names.concat(), sizes }
        };
        Some(self.rank_assignments(plan, options).into_iter().map(placement).collect())
    }

    /// Splits of the total key width into heads. Those using config keys from known recipes come first.
    fn key_heads(&self, keys: usize, value_heads: usize) -> Vec<Edit> {
        let mut edits = Vec::new();
        for heads in (1..=value_heads).filter(|&count| keys.is_multiple_of(count) && value_heads.is_multiple_of(count))
        {
            for count in self.build_size_edits("linear_attention.key_heads", heads) {
                let widths = self.build_size_edits("linear_attention.key_dim", keys / heads);
                edits.extend(widths.into_iter().map(|width| [count.clone(), width].concat()));
            }
        }
        let is_new = |(slot, rule): &&(String, _)| !self.context.list_known_rules(slot).contains(rule);
        edits.sort_by_cached_key(|edit: &Edit| edit.iter().filter(is_new).count());
        edits
    }
}
