//! The arguments of a tool call in the XML style, where each is a separate element and a string has no quotes.

use llguidance::derivre::RegexAst;
use serde_json::Value;

use super::automaton::Automaton;
use super::graph::{Node, NodeId, ROOT};
use super::lark::{write_json_grammar, write_regex_grammar};
use super::scalars::Scalar;
use super::{Budget, Unsupported, compile_graph};

/// These constrain the arguments together, or give them types that the parser of calls does not see.
const OBJECT_KEYWORDS: [&str; 3] = ["minProperties", "maxProperties", "patternProperties"];

pub struct Parameter {
    pub name: String,
    pub is_required: bool,
    /// The body of a Lark rule for its values that are written as JSON.
    pub json_rule: Option<String>,
    pub strings: UnquotedStrings,
}

pub enum UnquotedStrings {
    Listed(Vec<String>),
    /// The body of a Lark rule for all that follows the opening tag, up to the line end after the closing tag.
    Matching(String),
    /// Any text. One that is JSON of another allowed type is read as that type.
    Any,
    /// Any text that does not start as an array or an object does.
    NotContainers,
}

/// The parameters of each object that `schema` allows, in the order in which they are generated.
pub fn compile_parameters(
    schema: &Value,
    unsupported: Unsupported,
    budget: &mut Budget,
) -> Result<Vec<Vec<Parameter>>, String> {
    let mut nodes = compile_graph(schema, schema, unsupported, budget)?;
    let objects = nodes[ROOT].objects.clone();
    let has_count = objects.iter().any(|object| object.count != Default::default());
    let keyword = OBJECT_KEYWORDS.into_iter().find(|&keyword| schema.get(keyword).is_some());
    let union_keyword = (objects.len() > 1).then(|| if schema.get("oneOf").is_some() { "oneOf" } else { "anyOf" });
    if let Some(keyword) = keyword.or(has_count.then_some("minProperties` or `maxProperties")).or(union_keyword) {
        unsupported.report(keyword, "this model's XML calls write each argument separately")?;
    }
    let mut alternatives = Vec::new();
    for object in objects {
        let mut parameters = Vec::new();
        for property in object.properties {
            let strings = list_strings(&nodes[property.value], unsupported, budget)?;
            let json_rule = match strings {
                UnquotedStrings::Any | UnquotedStrings::Matching(_) => None,
                UnquotedStrings::Listed(_) => write_non_strings(&mut nodes, property.value, true, budget)?,
                UnquotedStrings::NotContainers => write_non_strings(&mut nodes, property.value, false, budget)?,
            };
            parameters.push(Parameter { name: property.name, is_required: property.is_required, json_rule, strings });
        }
        alternatives.push(parameters);
    }
    Ok(alternatives)
}

fn list_strings(node: &Node, unsupported: Unsupported, budget: &mut Budget) -> Result<UnquotedStrings, String> {
    let constants = || {
        node.scalars.iter().filter_map(|scalar| if let Scalar::Constant(value) = scalar { Some(value) } else { None })
    };
    if !node.scalars.iter().any(|scalar| matches!(scalar, Scalar::Strings { .. })) {
        return Ok(UnquotedStrings::Listed(constants().filter_map(Value::as_str).map(str::to_owned).collect()));
    }
    let has_one_boolean = constants().any(|value| *value == true) != constants().any(|value| *value == false);
    let keyword = node.scalars.iter().find_map(|scalar| match scalar {
        Scalar::Strings { keyword, .. } | Scalar::Numbers { keyword, .. } => *keyword,
        Scalar::Multiples(_) => Some("multipleOf"),
        Scalar::Constant(value) => (value.is_number() || value.is_boolean() && has_one_boolean).then_some("enum"),
    });
    if let Some(keyword) = keyword {
        if let Some(regex) = build_value_regex(node)
            && Automaton::new(&regex, budget)?.is_empty(budget) == Ok(false)
        {
            return write_regex_grammar(&regex, budget).map(UnquotedStrings::Matching);
        }
        unsupported.report(keyword, "this model's XML calls write an argument that may be a string without quotes")?;
    }
    let has_constrained_containers = !node.is_unconstrained && node.arrays.len() + node.objects.len() > 0;
    let is_checked = has_constrained_containers && unsupported == Unsupported::Reject;
    Ok(if is_checked { UnquotedStrings::NotContainers } else { UnquotedStrings::Any })
}

/// The regex for [`UnquotedStrings::Matching`], if `node` allows only strings and null. With other types, the parser
/// could read a matching string as a value that the schema forbids.
fn build_value_regex(node: &Node) -> Option<RegexAst> {
    let create_literal = |text: &str| RegexAst::Literal(text.to_owned());
    let options = node.scalars.iter().map(|scalar| match scalar {
        Scalar::Strings { unquoted, .. } => Some(unquoted.clone()),
        Scalar::Constant(Value::String(text)) => Some(create_literal(text)),
        Scalar::Constant(Value::Null) => Some(create_literal("null")),
        _ => None,
    });
    let options = options.collect::<Option<_>>().filter(|_| node.arrays.is_empty() && node.objects.is_empty())?;
    let with_closing_tag = RegexAst::Regex(r"(?s:.*)<\x2Fparameter>(?s:.*)".to_owned());
    let value = RegexAst::And(vec![RegexAst::Or(options), RegexAst::Not(with_closing_tag.into())]);
    Some(RegexAst::Concat(vec![create_literal("\n"), value, create_literal("\n</parameter>\n")]))
}

/// The rule for the arrays and objects of a node, and with `includes_scalars` for all but its strings.
fn write_non_strings(
    nodes: &mut Vec<Node>,
    id: NodeId,
    includes_scalars: bool,
    budget: &mut Budget,
) -> Result<Option<String>, String> {
    let Node { scalars, arrays, objects, .. } = &nodes[id];
    budget.charge_steps(scalars.len())?;
    let is_included = |scalar: &&Scalar| includes_scalars && !matches!(scalar, Scalar::Constant(Value::String(_)));
    let scalars: Vec<_> = scalars.iter().filter(is_included).cloned().collect();
    if scalars.is_empty() && arrays.is_empty() && objects.is_empty() {
        return Ok(None);
    }
    nodes.push(Node { scalars, arrays: arrays.clone(), objects: objects.clone(), is_unconstrained: false });
    let rule = write_json_grammar(nodes, nodes.len() - 1, budget);
    nodes.pop();
    rule.map(Some)
}
