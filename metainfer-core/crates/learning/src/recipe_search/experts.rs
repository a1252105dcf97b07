//! Mixture-of-experts options: tensor assignment, expert selection and routing weights.

use itertools::iproduct;
use serde_json::{Value, json};

use super::assignment::{Assignment, Placement, build_edits, build_name_edit, enumerate_matrix_assignments};
use super::layout::{Module, MoeLayout};
use super::matrices::{FEED_FORWARD, build_matrix_slots, tables};
use super::plan::{Edit, Plan, set};
use super::rules::key;
use super::target::{SearchTarget, deduplicate};

const ACTIVE: &str = "experts.active";

impl SearchTarget<'_> {
    pub(super) fn expert_placements(&self, plan: &Plan) -> Vec<Placement> {
        let Some(moe) = &self.layout.moe else { return Placement::empty() };
        let (experts, hidden): (Vec<&Module>, _) = (moe.experts.iter().collect(), self.get_hidden_size());
        let mut options: Vec<(Assignment<'_>, usize)> = Vec::new();
        for inner in deduplicate(experts.iter().filter_map(|expert| expert.shape.last().copied())) {
            let slots = build_matrix_slots("experts", hidden, &[("gate", inner), ("up", inner)], ("down", inner));
            let separate = enumerate_matrix_assignments(&slots, &experts, false);
            let stack = |table: &str, [rows, columns]: [usize; 2]| {
                let found = experts.iter().find(|expert| expert.shape == [moe.count, rows, columns])?;
                Some((format!("experts.stacked.{table}"), *found))
            };
            let stacks = [stack("gate_up", [2 * inner, hidden]), stack("down", [hidden, inner])];
            let stacked = stacks.into_iter().collect::<Option<Assignment<'_>>>();
            options.extend(separate.into_iter().chain(stacked).map(|assignment| (assignment, inner)));
        }
        let mut routing_modules = vec![("experts.router".to_owned(), &moe.router)];
        routing_modules.extend(moe.shared_gate.iter().map(|gate| ("experts.shared_gate".to_owned(), gate)));
        let placement = |(assignment, inner): (Assignment<'_>, usize)| {
            let mut names = build_name_edit(["experts.router", "experts.shared_gate"], &routing_modules);
            names.push(set("experts.choice_bias", moe.choice_bias.as_ref().map(Module::get_tensor_name)));
            names.extend(assignment.iter().map(|(slot, module)| {
                set(slot, if module.shape.len() == 3 { module.get_tensor_name() } else { module.name.clone() })
            }));
            let current = Some(plan.get(ACTIVE).clone()).filter(|rule| !rule.is_null());
            let active = build_edits(ACTIVE, current.into_iter().chain(self.active_counts(moe)));
            let count = self.build_size_edits("experts.count", moe.count);
            Placement { names, sizes: vec![count, self.build_size_edits("experts.inner", inner), active] }
        };
        self.rank_assignments(plan, options).into_iter().map(placement).collect()
    }

    pub(super) fn shared_expert_placements(&self, plan: &Plan) -> Vec<Placement> {
        const BLOCK: &str = "experts.shared";
        match &self.layout.moe {
            None => Placement::empty(),
            Some(moe) if moe.shared.is_empty() => {
                vec![Placement { names: build_name_edit(tables(BLOCK, &FEED_FORWARD), &Vec::new()), sizes: Vec::new() }]
            }
            Some(moe) => self.feed_forward_placements(plan, BLOCK, &moe.shared),
        }
    }

    /// Config keys whose value could be a number of experts.
    fn find_expert_count_rules(&self, moe: &MoeLayout) -> Vec<Value> {
        let counts = self.list_other_integer_keys().into_iter().filter(|(_, count)| *count <= moe.count);
        counts.map(|(path, _)| key(&path)).collect()
    }

    fn active_counts(&self, moe: &MoeLayout) -> Vec<Value> {
        [self.context.sort_known_first(ACTIVE, self.find_expert_count_rules(moe)), vec![json!(1), json!(2)]].concat()
    }

    /// Top-k and routing weight options. They are combined, because neither is observable until the other is correct.
    pub(super) fn routing_options(&self) -> Vec<Edit> {
        let mut edits = Vec::new();
        for active in self.layout.moe.iter().flat_map(|moe| self.active_counts(moe)) {
            for (normalize, sigmoid) in [(false, false), (true, false), (true, true), (false, true)] {
                let weights = [set("experts.normalize", normalize), set("experts.sigmoid", sigmoid)];
                edits.push([&[set(ACTIVE, active.clone())], &weights[..]].concat());
            }
        }
        edits
    }

    pub(super) fn expert_group_options(&self) -> Vec<Edit> {
        let Some(moe) = &self.layout.moe else { return Vec::new() };
        let counts = self.find_expert_count_rules(moe);
        let pairs = iproduct!(&counts, &counts).filter(|(all, active)| all != active);
        let edit = |(all, some): (&Value, &Value)| {
            vec![set("experts.groups", all.clone()), set("experts.active_groups", some.clone())]
        };
        [(&Value::Null, &Value::Null)].into_iter().chain(pairs).map(edit).collect()
    }
}
