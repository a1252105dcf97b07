//! Module structure inferred from a checkpoint's tensor names and shapes.

use std::collections::BTreeMap;

use super::Mismatch;
use crate::reference::proxy_models::Shapes;

const EACH_EXPERT: &str = "{expert}";

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Module {
    /// Excludes the root and layer prefixes. Experts saved as separate tensors share a name.
    pub(super) name: String,
    pub(super) shape: Vec<usize>,
    /// Length of the bias.
    pub(super) bias: Option<usize>,
    /// A bare parameter: `name` is the full tensor name.
    pub(super) is_raw_tensor: bool,
    /// The layers that have it.
    pub(super) layers: Vec<usize>,
    /// Number of instances per layer.
    pub(super) copies: usize,
}

#[derive(Debug, Default)]
pub(super) struct ModuleLayout {
    /// Such as `layers.{layer}.`.
    pub(super) layer_prefix: String,
    pub(super) layers: usize,
    /// The norms of the residual stream inside a layer.
    pub(super) norms: Vec<Module>,
    pub(super) attention: Vec<Module>,
    pub(super) qk_norms: Vec<Module>,
    /// Norms on the input of the attention output projection, and of the dense block's down projection.
    pub(super) inner_norms: [Option<Module>; 2],
    /// Every module of the block that has a convolution.
    pub(super) linear: Vec<Module>,
    pub(super) dense: Vec<Module>,
    pub(super) moe: Option<MoeLayout>,
    /// The modules under the root, outside the layers.
    pub(super) outer: Vec<Module>,
    /// The modules outside the root, such as the LM head.
    pub(super) outside_root: Vec<Module>,
}

#[derive(Debug)]
pub(super) struct MoeLayout {
    pub(super) count: usize,
    pub(super) experts: Vec<Module>,
    pub(super) router: Module,
    pub(super) choice_bias: Option<Module>,
    pub(super) shared: Vec<Module>,
    pub(super) shared_gate: Option<Module>,
}

type Tensors<'a> = BTreeMap<&'a str, &'a [usize]>;

/// Splits a tensor name at its first numeric component into prefix, index and remainder.
pub(super) fn split_at_layer_index(name: &str) -> Option<(&str, usize, &str)> {
    let mut start = 0;
    for part in name.split_inclusive('.') {
        if let Some(layer) = part.strip_suffix('.').and_then(|number| number.parse().ok()) {
            return Some((&name[..start], layer, &name[start + part.len()..]));
        }
        start += part.len();
    }
    None
}

impl ModuleLayout {
    /// `root` is the prefix of everything but the head.
    pub(super) fn infer(shapes: &Shapes, root: &str) -> Result<Self, Mismatch> {
        let (mut outer, mut outside_root) = (Tensors::new(), Tensors::new());
        let mut layers: BTreeMap<(&str, usize), Tensors<'_>> = BTreeMap::new();
        for (name, shape) in shapes {
            match name.strip_prefix(root).map(|name| (name, split_at_layer_index(name))) {
                Some((_, Some((prefix, layer, name)))) => {
                    layers.entry((prefix, layer)).or_default().insert(name, shape)
                }
                Some((name, None)) => outer.insert(name, shape),
                None => outside_root.insert(name, shape),
            };
        }
        let Some(&(prefix, _)) = layers.keys().next() else {
            return Err(Mismatch::new(None, "layers", "no tensor name contains a layer index"));
        };
        let mut layout = Self {
            layer_prefix: format!("{prefix}{{layer}}."),
            layers: layers.len(),
            outer: collect_modules(&outer, None),
            outside_root: collect_modules(&outside_root, None),
            ..Self::default()
        };
        let mut inner =
            merge_modules(layers.iter().flat_map(|(&(_, layer), tensors)| collect_modules(tensors, Some(layer))))?;
        layout.classify_modules(&mut inner);
        let unsupported =
            layout.outer.iter().chain(&layout.outside_root).filter(|module| !module.is_norm_or_projection());
        match inner.iter().chain(unsupported).next() {
            None => Ok(layout),
            Some(module) => {
                let (tensor, shape) = (module.get_tensor_name(), &module.shape);
                let cause = format!("no block of the decoder takes a tensor like `{tensor}`, of shape {shape:?}");
                Err(Mismatch::new(module.layers.first().copied(), get_block_name(&tensor), cause))
            }
        }
    }

    /// Leaves modules that belong to no block in `rest`.
    fn classify_modules(&mut self, rest: &mut Vec<Module>) {
        if let Some(convolution) = rest.iter().find(|module| matches!(module.shape[..], [_, 1, _])).cloned() {
            self.linear = extract_modules(rest, |module| module.get_block() == convolution.get_block());
        }
        self.moe = MoeLayout::take_from(rest);
        self.norms = extract_modules(rest, |module| module.is_norm_or_projection() && module.is_norm());
        self.dense = extract_modules(rest, Module::is_norm_or_projection);
        let attention_score = |module: &&Module| {
            let siblings = self.dense.iter().filter(|other| other.get_block() == module.get_block());
            (module.get_block().contains("att"), siblings.count())
        };
        let block = self.dense.iter().max_by_key(attention_score).map_or("", Module::get_block).to_owned();
        self.attention = extract_modules(&mut self.dense, |module| module.get_block() == block);
        if self.norms.iter().filter(|norm| norm.get_block() == block).count() == 2 {
            self.qk_norms = extract_modules(&mut self.norms, |norm| norm.get_block() == block);
        }
        // Some layers nest their two residual norms inside their blocks, and then have no others.
        let blocks = [Some(&*block), self.dense.first().map(Module::get_block)];
        if self.norms.iter().filter(|norm| !blocks.contains(&Some(norm.get_block()))).count() >= 2 {
            let is_alone = |block| self.norms.iter().filter(|norm| Some(norm.get_block()) == block).count() == 1;
            let blocks = blocks.map(|block| block.filter(|_| is_alone(block)));
            self.inner_norms =
                blocks.map(|block| extract_modules(&mut self.norms, |norm| Some(norm.get_block()) == block).pop());
        }
        if let Some(moe) = &mut self.moe {
            moe.shared = extract_modules(&mut self.dense, |module| module.layers == moe.router.layers);
        }
    }

    /// The modules of a layer that most architectures have.
    pub(super) fn list_common_modules(&self) -> impl Iterator<Item = &Module> {
        let router = self.moe.iter().map(|moe| &moe.router);
        [&self.norms, &self.attention, &self.qk_norms, &self.linear, &self.dense].into_iter().flatten().chain(router)
    }

    /// The token embedding and, if it was saved, the LM head. Both have `vocabulary` rows.
    pub(super) fn find_embedding_and_head(&self, vocabulary: usize) -> (Option<&Module>, Option<&Module>) {
        let is_table = |module: &&Module| matches!(module.shape[..], [rows, _] if rows == vocabulary);
        (self.outer.iter().find(is_table), self.outside_root.iter().find(is_table))
    }
}

impl MoeLayout {
    fn take_from(rest: &mut Vec<Module>) -> Option<Self> {
        let is_expert = |module: &Module| module.name.contains(EACH_EXPERT) || module.shape.len() == 3;
        let first = rest.iter().find(|module| is_expert(module))?;
        let count = if first.shape.len() == 3 { first.shape[0] } else { first.copies };
        let scores = |module: &&Module| !is_expert(module) && matches!(module.shape[..], [rows, _] if rows == count);
        let siblings = rest.iter().filter(|module| module.get_block() == first.get_block() && !module.is_raw_tensor);
        let router = siblings.filter(scores).min_by_key(|module| module.name.len())?.clone();
        rest.retain(|module| *module != router);
        let is_choice_bias = |module: &Module| module.is_raw_tensor && module.shape.iter().product::<usize>() == count;
        let is_shared_gate = |module: &Module| module.is_norm_or_projection() && matches!(module.shape[..], [1, _]);
        let experts = extract_modules(rest, is_expert);
        let choice_bias = extract_modules(rest, is_choice_bias).pop();
        let shared_gate = extract_modules(rest, is_shared_gate).pop();
        Some(Self { count, experts, router, choice_bias, shared: Vec::new(), shared_gate })
    }
}

impl Module {
    /// Norms are one-dimensional, except for those with a row of weights per head.
    pub(super) fn is_norm(&self) -> bool {
        self.shape.len() == 1 || self.name.contains("norm")
    }

    pub(super) fn is_norm_or_projection(&self) -> bool {
        !self.is_raw_tensor && self.shape.len() <= 2 && !self.name.contains(EACH_EXPERT)
    }

    pub(super) fn get_block(&self) -> &str {
        get_block_name(&self.name)
    }

    /// The full name of its weight tensor.
    pub(super) fn get_tensor_name(&self) -> String {
        if self.is_raw_tensor { self.name.clone() } else { format!("{}.weight", self.name) }
    }
}

/// The first part of a name, such as `mlp`.
fn get_block_name(name: &str) -> &str {
    name.split_once('.').map_or(name, |(block, _)| block)
}

fn extract_modules(modules: &mut Vec<Module>, predicate: impl Fn(&Module) -> bool) -> Vec<Module> {
    modules.extract_if(.., |module| predicate(module)).collect()
}

fn collect_modules(tensors: &Tensors<'_>, layer: Option<usize>) -> Vec<Module> {
    let module = |name: &str, shape: &[usize], is_raw_tensor| Module {
        name: match split_at_layer_index(name) {
            Some((list, _, part)) if layer.is_some() => format!("{list}{EACH_EXPERT}.{part}"),
            _ => name.into(),
        },
        shape: shape.to_vec(),
        bias: tensors.get(format!("{name}.bias").as_str()).map(|shape| shape.iter().product()),
        is_raw_tensor,
        layers: layer.into_iter().collect(),
        copies: 1,
    };
    let named = tensors.iter().filter_map(|(tensor, shape)| match tensor.rsplit_once('.') {
        Some((name, "weight")) => Some(module(name, shape, false)),
        Some((name, "bias")) if tensors.contains_key(format!("{name}.weight").as_str()) => None,
        // A tied head keeps its own bias.
        Some((name, "bias")) if layer.is_none() => Some(module(name, &[], false)),
        _ => Some(module(tensor, shape, true)),
    });
    named.collect()
}

/// Merges modules with the same name. `modules` must be in layer order.
fn merge_modules(modules: impl Iterator<Item = Module>) -> Result<Vec<Module>, Mismatch> {
    let mut by_name: BTreeMap<String, Module> = BTreeMap::new();
    for module in modules {
        let Some(known) = by_name.get_mut(&module.name) else {
            by_name.insert(module.name.clone(), module);
            continue;
        };
        if (&known.shape, known.bias) != (&module.shape, module.bias) {
            let cause = format!("`{}` has different tensor shapes in different layers", module.name);
            return Err(Mismatch::new(module.layers.first().copied(), module.get_block(), cause));
        }
        known.copies += usize::from(known.layers == module.layers);
        known.layers.extend(module.layers);
        known.layers.dedup();
    }
    Ok(by_name.into_values().collect())
}
