//! The search space: each choice, with its options ordered from simplest to most complex.

use itertools::iproduct;
use serde_json::{Map, Value, json};

use super::assignment::{self, Placement};
use super::plan::{ACTIVATION, Edit, Plan, set};
use super::rules::{build_conditional, entry, key, or_none};
use super::target::{SearchTarget, deduplicate};
use crate::reference::proxy_models::{Dimension, PROMPT_LENGTH, is_length_key};

/// Epsilons that model implementations hard-code.
const EPSILONS: [f64; 4] = [1e-5, 1e-6, 1e-8, 1e-12];
const ACTIVATIONS: [&str; 6] = ["silu", "gelu", "gelu_pytorch_tanh", "relu", "relu2", "quick_gelu"];
const RESIDUAL_SCALES: [&str; 2] = ["layers.attention.residual_scale", "layers.feed_forward.residual_scale"];
const THETA: &str = "attention.rotary.theta";
const SCALING: &str = "attention.rotary.scaling";

/// The complexity of the rules to try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum SearchDepth {
    /// Rules of one key.
    SingleKey,
    /// Rules of two keys as well.
    TwoKeys,
}

/// A block whose matrices are assigned together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Block {
    Attention,
    LinearAttention,
    FeedForward,
    Experts,
    SharedExpert,
}

impl Block {
    const ALL: [Self; 5] =
        [Self::Attention, Self::LinearAttention, Self::FeedForward, Self::Experts, Self::SharedExpert];

    fn list_placements(self, target: &SearchTarget<'_>, plan: &Plan) -> Vec<Placement> {
        let layout = &target.layout;
        match self {
            Self::Attention if layout.attention.is_empty() && !layout.linear.is_empty() => Placement::empty(),
            Self::Attention => target.attention_placements(plan),
            Self::LinearAttention => target.linear_attention_placements(plan),
            Self::FeedForward if layout.dense.is_empty() && layout.moe.is_some() => Placement::empty(),
            Self::FeedForward => target.feed_forward_placements(plan, "feed_forward", &layout.dense),
            Self::Experts => target.expert_placements(plan),
            Self::SharedExpert => target.shared_expert_placements(plan),
        }
    }
}

/// One decision. Its options depend on the proxy model and the current plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Choice {
    GlobalModules,
    Matrices(Block),
    LinearLayers,
    ExpertLayers,
    OuterNorms,
    BranchNorms,
    InnerNorms,
    QkNorms,
    LayerTypeDefaults,
    BlockSizes,
    Fusions,
    NormKind,
    Epsilon,
    Activation,
    Sinusoidal,
    Rotation,
    RotaryBase,
    RotatedLayers,
    Window,
    Alibi,
    MaxSequenceLength,
    Routing,
    ExpertGroups,
    ExpertScale,
    ResidualScale,
    Scale(&'static str),
    Limit(&'static str),
}

impl Choice {
    /// The choices that assign tensors. One option of each gives a plan that matches a proxy model's shapes.
    pub(super) fn list_structural() -> Vec<Self> {
        use Choice::*;
        let others = [LinearLayers, ExpertLayers, OuterNorms, BranchNorms, InnerNorms, QkNorms];
        [&[GlobalModules][..], &Block::ALL.map(Matrices), &others].concat()
    }

    pub(super) fn all() -> Vec<Self> {
        use Choice::*;
        let blocks = [LayerTypeDefaults, BlockSizes, Fusions, NormKind, Epsilon, Activation, ResidualScale];
        let positions = [Sinusoidal, Rotation, RotaryBase, RotatedLayers, Window, Alibi, MaxSequenceLength];
        let scales = ["embedding.scale", "attention.scale", "head.scale"].map(Scale);
        let limits = ["attention.soft_cap", "attention.clip", "head.soft_cap"].map(Limit);
        [&Self::list_structural()[..], &blocks, &positions, &[Routing, ExpertGroups, ExpertScale], &scales, &limits]
            .concat()
    }

    pub(super) fn list_options(self, target: &SearchTarget<'_>, plan: &Plan, depth: SearchDepth) -> Vec<Edit> {
        let each = |slot: &str, rules: Vec<Value>| {
            assignment::build_edits(slot, deduplicate(rules.into_iter().chain(target.context.list_known_rules(slot))))
        };
        let optional = |rules: Vec<Value>| [vec![Value::Null], rules].concat();
        let layout = &target.layout;
        match self {
            Self::GlobalModules => target.global_module_options(),
            Self::Matrices(block) => {
                block.list_placements(target, plan).into_iter().filter_map(Placement::into_default_edit).collect()
            }
            Self::LinearLayers => target.layer_condition_options(plan, "linear_attention", layout.linear.first()),
            Self::ExpertLayers => {
                target.layer_condition_options(plan, "experts", layout.moe.as_ref().map(|moe| &moe.router))
            }
            Self::OuterNorms => target.outer_norm_options(plan),
            Self::BranchNorms => target.branch_norm_options(plan),
            Self::InnerNorms => target.inner_norm_options(),
            Self::QkNorms => target.qk_norm_options(plan),
            Self::LayerTypeDefaults => target.list_default_options(),
            Self::BlockSizes => {
                let planned =
                    Block::ALL.into_iter().filter_map(|block| block.list_placements(target, plan).into_iter().next());
                planned.flat_map(|placement| placement.sizes).flatten().collect()
            }
            Self::Fusions => target.fusion_options(plan),
            Self::NormKind => {
                let kinds = [("rms", None), ("layer", None), ("rms", Some(1)), ("layer", Some(1))];
                kinds.map(|(kind, offset)| vec![set("norm.kind", kind), set("norm.weight_offset", offset)]).into()
            }
            Self::Epsilon => {
                each("norm.epsilon", [target.find_number_rules(|n| n < 0.1), EPSILONS.map(Value::from).into()].concat())
            }
            Self::Activation => {
                let string_entries =
                    target.list_entries().into_iter().filter(|(path, value)| value.is_string() && !path.contains('.'));
                let rules = string_entries.map(|(path, _)| key(&path)).chain(ACTIVATIONS.map(Value::from));
                each(ACTIVATION, rules.collect())
            }
            Self::Sinusoidal if !plan.get("embedding.positions").is_null() => Vec::new(),
            Self::Sinusoidal => sinusoidal_options(),
            Self::Rotation => target.rotation_options(),
            Self::RotaryBase => target.rotary_base_options(),
            Self::RotatedLayers => {
                let pairings = target.build_per_layer_rules(&[json!("halves"), json!("interleaved")]);
                each("attention.rotary.pairing", pairings)
            }
            Self::Window => {
                let sizes = target.list_other_integer_keys().into_iter().filter(|(_, size)| *size < PROMPT_LENGTH);
                let sizes: Vec<Value> = sizes.map(|(path, _)| key(&path)).collect();
                each("attention.window", optional([sizes.clone(), target.build_per_layer_rules(&sizes)].concat()))
            }
            // Last resort for behaviour that starts at some sequence length: cap the recipe at that length.
            Self::MaxSequenceLength => {
                let lengths =
                    target.list_constants().into_iter().map(|(path, _)| path).filter(|path| is_length_key(path));
                let lengths = lengths.filter(|path| depth == SearchDepth::TwoKeys && target.is_changed_key(path));
                assignment::build_edits("sizes.longest", lengths.map(|path| key(&path)))
            }
            Self::Routing => target.routing_options(),
            Self::ExpertGroups => target.expert_group_options(),
            Self::ExpertScale if layout.moe.is_none() => Vec::new(),
            Self::ExpertScale => each("experts.scale", optional(target.find_number_rules(|scale| scale > 0.1))),
            Self::Alibi => {
                let inverse_root = json!({"inverse_root": target.build_head_dim_rule(plan)});
                each("attention.alibi", optional(vec![json!(1), inverse_root]))
            }
            Self::ResidualScale => {
                let slots: &[&[&str]] = match depth {
                    SearchDepth::SingleKey => &[&RESIDUAL_SCALES],
                    SearchDepth::TwoKeys => &[&RESIDUAL_SCALES, &RESIDUAL_SCALES[..1], &RESIDUAL_SCALES[1..]],
                };
                let rules = optional(target.list_scale_rules(plan, depth));
                let edit = |slots: &[&str], rule: &Value| slots.iter().map(|slot| set(slot, rule.clone())).collect();
                slots.iter().flat_map(|slots| rules.iter().map(|rule| edit(slots, rule))).collect()
            }
            Self::Scale(slot) => each(slot, optional(target.list_scale_rules(plan, depth))),
            Self::Limit(slot) => each(slot, optional(target.find_number_rules(|cap| cap > 0.1))),
        }
    }
}

/// Sinusoidal position embeddings, as model implementations hard-code them.
fn sinusoidal_options() -> Vec<Edit> {
    let edit = |theta: Option<f64>, inclusive: bool, offset: Option<usize>| {
        let shape = [set("embedding.waves.theta", theta), set("embedding.waves.inclusive", inclusive.then_some(true))];
        [&shape[..], &[set("embedding.position_offset", offset)]].concat()
    };
    let variants = iproduct!([false, true], [None, Some(1), Some(2)]);
    let edits = variants.map(|(inclusive, offset)| edit(Some(1e4), inclusive, offset));
    [edit(None, false, None)].into_iter().chain(edits).collect()
}

impl SearchTarget<'_> {
    fn find_number_rules(&self, predicate: impl Fn(f64) -> bool) -> Vec<Value> {
        self.list_constants().into_iter().filter(|(_, number)| predicate(*number)).map(|(path, _)| key(&path)).collect()
    }

    fn build_head_dim_rule(&self, plan: &Plan) -> Value {
        let fraction = json!({"quotient": [or_none(plan.get("sizes.hidden")), or_none(plan.get("attention.heads"))]});
        match plan.get("attention.head_dim") {
            Value::Null => fraction,
            rule => json!({"first": [rule, fraction]}),
        }
    }

    /// Candidate rules for a scale factor.
    fn list_scale_rules(&self, plan: &Plan, depth: SearchDepth) -> Vec<Value> {
        let key_rules =
            self.list_constants().into_iter().filter(|(path, number)| *number > 0.0 && !path.starts_with("rope"));
        let key_rules: Vec<Value> = key_rules.map(|(path, _)| key(&path)).collect();
        let layers = key(self.context.class().key(Dimension::Layers));
        let sizes = [or_none(plan.get("sizes.hidden")), self.build_head_dim_rule(plan), layers];
        let transforms = |rule: &Value| ["reciprocal", "inverse_root", "root"].map(|name| json!({name: rule}));
        let mut rules = key_rules.clone();
        rules.extend(key_rules.iter().flat_map(transforms).chain([json!(1)]));
        rules.extend(sizes[..2].iter().flat_map(transforms));
        if depth == SearchDepth::TwoKeys {
            rules.extend(transforms(&sizes[2]));
            for first in &key_rules {
                for second in sizes.iter().chain(&key_rules).filter(|second| *second != first) {
                    let root = json!({"root": second});
                    rules.extend([json!({"quotient": [first, second]}), json!({"quotient": [second, first]})]);
                    rules.extend([json!({"quotient": [first, root]}), json!({"product": [first, root]})]);
                }
            }
        }
        rules
    }

    /// Each of `rules` restricted to a subset of layers, for every layer condition.
    fn build_per_layer_rules(&self, rules: &[Value]) -> Vec<Value> {
        let conditions = self.partial_conditions();
        iproduct!(rules, &conditions)
            .map(|(rule, condition)| build_conditional(condition, rule, &Value::Null))
            .collect()
    }

    /// RoPE options: the pairing of elements and the rotary dimension.
    fn rotation_options(&self) -> Vec<Edit> {
        let mut fractions = self.find_number_rules(|fraction| fraction > 0.05 && fraction <= 1.0);
        fractions.extend([json!(0.5), json!(0.25)]);
        let mut extents = vec![(Value::Null, Value::Null)];
        extents.extend(self.list_other_integer_keys().into_iter().map(|(path, _)| (key(&path), Value::Null)));
        extents.extend(fractions.into_iter().map(|rule| (Value::Null, rule)));
        let mut edits = vec![vec![set("attention.rotary.pairing", Value::Null)]];
        for (width, fraction) in extents {
            let extent = [set("attention.rotary.width", width), set("attention.rotary.fraction", fraction)];
            for pairing in ["halves", "interleaved"] {
                edits.push([&[set("attention.rotary.pairing", pairing)], &extent[..]].concat());
            }
            edits.push(extent.into());
        }
        edits.extend(assignment::build_edits("attention.rotary.reversed", [Value::Null, json!(true)]));
        edits
    }

    /// RoPE theta and scaling options. Each layer type may have its own.
    fn rotary_base_options(&self) -> Vec<Edit> {
        let tables: Vec<String> =
            self.list_entries().into_iter().filter(|(_, value)| value.is_object()).map(|(path, _)| path).collect();
        let mut edits = Vec::new();
        for table in &tables {
            edits.push(vec![set(THETA, key(&format!("{table}.rope_theta"))), set(SCALING, key(table))]);
            edits.push(vec![set(SCALING, key(table))]);
            let kinds: Vec<&str> = tables.iter().filter_map(|inner| inner.strip_prefix(&format!("{table}."))).collect();
            for (list, _) in self.find_layer_lists().into_iter().filter(|_| !kinds.is_empty()) {
                let by_kind = |ending: &str| {
                    let cases = kinds.iter().map(|kind| (kind.to_string(), key(&format!("{table}.{kind}{ending}"))));
                    json!({"match": entry(list), "cases": cases.collect::<Map<_, _>>()})
                };
                edits.push(vec![set(THETA, by_kind(".rope_theta")), set(SCALING, by_kind(""))]);
            }
        }
        let bases = self.find_number_rules(|base| base > 1.0).into_iter().chain([json!(10000.0)]);
        edits.extend(bases.map(|base| vec![set(THETA, base)]).chain([vec![set(SCALING, Value::Null)]]));
        edits
    }
}
