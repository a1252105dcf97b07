//! Tracks tensor usage: finds each tensor by name, checks its shape, and reports unused tensors.

use std::collections::{BTreeMap, BTreeSet};

use super::{Recipe, RecipeError, Result};

/// A checkpoint's tensors, and those that a recipe has used so far.
pub(super) struct TensorUsage<'a> {
    recipe: &'a Recipe,
    shapes: &'a BTreeMap<String, Vec<usize>>,
    /// The tensors whose names a trainer's wrapper has changed, by their original names.
    wrapped: BTreeMap<String, &'a str>,
    used: BTreeSet<&'a str>,
}

impl<'a> TensorUsage<'a> {
    pub(super) fn new(recipe: &'a Recipe, shapes: &'a BTreeMap<String, Vec<usize>>) -> Self {
        let wrapped = shapes.keys().filter_map(|name| Some((strip_wrappers(name)?, name.as_str()))).collect();
        Self { recipe, shapes, wrapped, used: BTreeSet::new() }
    }

    /// The full name and the shape of the tensor that a recipe calls `name`.
    pub(super) fn find(&self, name: &str) -> Option<(&'a str, &'a [usize])> {
        let prefixes = self.recipe.tensors.prefixes.iter().map(String::as_str).chain([""]);
        let mut full_names = prefixes.map(|prefix| format!("{prefix}{name}"));
        let exact = full_names.clone().find_map(|name| self.shapes.get_key_value(&name));
        let (name, shape) =
            exact.or_else(|| full_names.find_map(|name| self.shapes.get_key_value(*self.wrapped.get(&name)?)))?;
        Some((name, shape))
    }

    /// Marks a tensor as used and returns its full name.
    pub(super) fn take(&mut self, name: &str, expected: &[usize]) -> Result<String> {
        let (tensor, found) = self.find(name).ok_or_else(|| RecipeError::MissingTensor(name.into()))?;
        if found != expected {
            return Err(RecipeError::Shape { tensor: tensor.into(), found: found.into(), expected: expected.into() });
        }
        self.used.insert(tensor);
        Ok(tensor.into())
    }

    /// Fails unless every tensor is used or ignored.
    pub(super) fn check_all_used(self) -> Result<()> {
        let is_ignored = |name: &str| self.recipe.tensors.ignored.iter().any(|pattern| matches_pattern(pattern, name));
        let unused = self.shapes.keys().filter(|name| !self.used.contains(name.as_str()) && !is_ignored(name));
        let unaccounted = unused.filter(|name| !strip_wrappers(name).is_some_and(|original| is_ignored(&original)));
        let tensors: Vec<String> = unaccounted.cloned().collect();
        if tensors.is_empty() {
            Ok(())
        } else {
            Err(RecipeError::UnaccountedTensors { recipe: self.recipe.name.clone(), tensors })
        }
    }
}

/// `name` without the components that wrapping a model for training adds, if it has any.
fn strip_wrappers(name: &str) -> Option<String> {
    // torch.compile, FSDP and activation checkpointing wrap modules at any depth.
    let inner_wrappers = ["_orig_mod.", "_fsdp_wrapped_module.", "_checkpoint_wrapped_module."];
    let unwrapped = inner_wrappers.iter().fold(name.to_owned(), |name, wrapper| name.replace(wrapper, ""));
    // DistributedDataParallel and PEFT wrap the entire model.
    let rest = unwrapped.trim_start_matches("module.").trim_start_matches("base_model.model.");
    // Some trainers add one of these again at every save.
    let strip_prefix = |name| str::strip_prefix(name, "model.").or(str::strip_prefix(name, "language_model."));
    let bare_name = std::iter::successors(strip_prefix(rest), |&name| strip_prefix(name)).last();
    Some(bare_name.map_or_else(|| rest.to_owned(), |name| format!("model.{name}"))).filter(|original| original != name)
}

/// Whether the entire `name` matches `pattern`, in which `*` matches any text.
fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((start, pattern)) = pattern.split_once('*') else { return pattern == name };
    let (middle, end) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let between = name.strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
    between.and_then(|rest| middle.split('*').try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::matches_pattern;

    #[test]
    fn pattern_must_match_the_entire_name() {
        for (pattern, name) in [("a.b", "a.b"), ("mtp.*", "mtp.0.w"), ("*.inv", "a.b.inv"), ("*a.*.b*", "xa.12.by")] {
            assert!(matches_pattern(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in [("a.b", "a.bc"), ("mtp.*", "x.mtp.w"), ("ab*ba", "aba"), ("*b*a*", "ab")] {
            assert!(!matches_pattern(pattern, name), "{pattern} {name}");
        }
    }
}
