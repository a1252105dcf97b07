//! Errors from parsing a recipe or resolving it against a model.

use super::format::FORMAT;

/// Errors from parsing a recipe or resolving it against a model.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RecipeError {
    /// The recipe is malformed or inconsistent.
    #[error("the recipe is not valid: {0}")]
    Invalid(String),
    /// The recipe uses this newer format version.
    #[error("the recipe is in format {0}, and this release reads format {FORMAT}: upgrade MetaInfer")]
    NewerFormat(u64),
    /// No recipe lists the config's `model_type`.
    #[error("no recipe covers the model type `{model_type}`; the covered types are {}", covered.join(", "))]
    #[non_exhaustive]
    UnknownModelType {
        /// The config's `model_type`.
        model_type: String,
        /// The types that have a recipe.
        covered: Vec<String>,
    },
    /// A config value differs from the value that the recipe pins.
    #[error(
        "the model is not covered: its config has {key} = {found}, and the `{recipe}` recipe was verified only with \
         {pinned}. With --ignore-pins it runs anyway, and may produce wrong output"
    )]
    #[non_exhaustive]
    Pinned {
        /// The recipe's name.
        recipe: String,
        /// The config key.
        key: String,
        /// The config's value, as JSON.
        found: String,
        /// The verified value, as JSON.
        pinned: String,
    },
    /// A config value is invalid for the decoder.
    #[error("cannot use config.json: {0}")]
    Config(String),
    /// The checkpoint lacks a tensor.
    #[error("the checkpoint has no tensor `{0}`, which its config requires")]
    MissingTensor(String),
    /// A tensor's shape does not match the config.
    #[error("tensor `{tensor}` has shape {found:?}, but config.json implies {expected:?}")]
    #[non_exhaustive]
    Shape {
        /// Its name.
        tensor: String,
        /// Its stored shape.
        found: Vec<usize>,
        /// The shape that follows from the config.
        expected: Vec<usize>,
    },
    /// The recipe neither uses nor ignores these tensors, so the output could be wrong.
    #[error(
        "the model is not covered: with this config, the `{recipe}` recipe neither uses nor ignores {}",
        format_tensor_names(tensors)
    )]
    #[non_exhaustive]
    UnaccountedTensors {
        /// The recipe's name.
        recipe: String,
        /// Their names.
        tensors: Vec<String>,
    },
}

fn format_tensor_names(tensors: &[String]) -> String {
    const MAX_LISTED_NAMES: usize = 3;
    let names = tensors[..tensors.len().min(MAX_LISTED_NAMES)].join("`, `");
    match tensors.len() {
        1 => format!("the tensor `{names}`"),
        ..=MAX_LISTED_NAMES => format!("the tensors `{names}`"),
        count => format!("the tensors `{names}` and {} more", count - MAX_LISTED_NAMES),
    }
}
