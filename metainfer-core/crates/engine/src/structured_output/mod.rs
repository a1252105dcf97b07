//! Structured output: constrains a completion to a grammar, with llguidance. A grammar is compiled before its request
//! is queued, and the worker thread only computes token masks.
//!
//! A JSON schema becomes Lark here, since llguidance's own compiler rounds numbers to doubles and leaves dead ends:
//! `parser` reads it, `cases` and `graph` normalize it, `ambiguity` bounds its cost per token, and `lark` writes it.

mod ambiguity;
mod automaton;
mod budget;
mod cases;
mod decimal;
mod dialect;
mod formats;
mod graph;
mod lark;
mod matcher;
mod number;
mod parameters;
mod parser;
mod pattern;
mod scalars;
mod subschema;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use serde_json::Value;

pub use self::budget::Budget;
pub use self::lark::format_literal;
pub(crate) use self::matcher::{GrammarMatcher, GrammarVocabulary};
pub use self::parameters::{Parameter, UnquotedStrings, compile_parameters};

/// The grammar that a completion must match, after any reasoning.
#[derive(Clone, Debug, PartialEq)]
pub struct Grammar {
    /// The request field that errors are reported for.
    pub field: &'static str,
    /// Rules in llguidance's Lark, of which one is `completion`.
    pub rules: Arc<str>,
    /// Whether stop strings and stop tokens end the completion. They would leave JSON or a required call invalid.
    pub allows_stops: bool,
}

/// What to do about a keyword that cannot be enforced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    Reject,
    Ignore,
}

impl Unsupported {
    /// Succeeds if the caller is to ignore `keyword`.
    fn report(self, keyword: &str, reason: &str) -> Result<(), String> {
        match self {
            Self::Reject => Err(format!("`{keyword}` cannot be enforced: {reason}")),
            Self::Ignore => Ok(()),
        }
    }
}

/// The body of a Lark rule that matches the JSON of `schema`, whose references point into `root`.
pub fn create_json_rule(
    schema: &Value,
    root: &Value,
    unsupported: Unsupported,
    budget: &mut Budget,
) -> Result<String, String> {
    lark::write_json_grammar(&compile_graph(schema, root, unsupported, budget)?, graph::ROOT, budget)
}

/// The body of a Lark rule for the texts that `regex` matches in full.
pub fn create_regex_rule(regex: &str, budget: &mut Budget) -> Result<String, String> {
    lark::write_regex_grammar(&pattern::compile_regex(regex, budget)?, budget)
}

fn compile_graph(
    schema: &Value,
    root: &Value,
    unsupported: Unsupported,
    budget: &mut Budget,
) -> Result<Vec<graph::Node>, String> {
    let (subschemas, id) = parser::parse_schema(schema, root, unsupported, budget)?;
    let nodes = graph::build_graph(cases::Resolver::new(&subschemas, unsupported, budget), id)?;
    ambiguity::check_ambiguity(&nodes, budget)?;
    Ok(nodes)
}
