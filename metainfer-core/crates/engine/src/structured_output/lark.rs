//! Writes a schema's graph as a nested grammar in llguidance's Lark.

use std::collections::{HashMap, HashSet};

use llguidance::derivre::RegexAst;
use serde_json::{Value, json};

use super::Budget;
use super::graph::{Array, Node, NodeId, Object};
use super::scalars::Scalar;
use super::subschema::CountRange;

/// Bounded, since a model that is denied its next word often writes white space without end.
const WHITE_SPACE: &str = r"[\x20\x0A\x09]{1,40}";
/// An upper estimate of what llguidance spends on one `multipleOf`.
const MULTIPLES_FUEL: u64 = 20_000;

/// Lark writes a string as JSON does, but takes no bare DEL.
pub fn format_literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub(super) fn write_json_grammar(nodes: &[Node], start: NodeId, budget: &mut Budget) -> Result<String, String> {
    let mut writer = Writer::new(nodes, budget);
    let start = writer.reference_node(start);
    while let Some(id) = writer.pending_nodes.pop() {
        writer.write_node(id)?;
    }
    let options = json!({"ignore_once": true});
    Ok(format!("%lark {{\n%llguidance {options}\n%ignore /{WHITE_SPACE}/\nstart: {start}\n{}}}", writer.output))
}

pub(super) fn write_regex_grammar(regex: &RegexAst, budget: &mut Budget) -> Result<String, String> {
    let mut writer = Writer::new(&[], budget);
    let start = writer.write_terminal(regex)?;
    Ok(format!("%lark {{\nstart: {start}\n{}}}", writer.output))
}

struct Writer<'a> {
    nodes: &'a [Node],
    budget: &'a mut Budget,
    output: String,
    referenced_nodes: HashSet<NodeId>,
    pending_nodes: Vec<NodeId>,
    /// By definition.
    terminal_names: HashMap<String, String>,
}

impl<'a> Writer<'a> {
    fn new(nodes: &'a [Node], budget: &'a mut Budget) -> Self {
        let (output, referenced_nodes, pending_nodes, terminal_names) = Default::default();
        Self { nodes, budget, output, referenced_nodes, pending_nodes, terminal_names }
    }

    fn write_rule(&mut self, name: &str, definition: &str) -> Result<(), String> {
        self.budget.charge_rule(name.len() + definition.len())?;
        self.output += &format!("{name}: {definition}\n");
        Ok(())
    }

    fn reference_node(&mut self, id: NodeId) -> String {
        self.pending_nodes.extend(self.referenced_nodes.insert(id).then_some(id));
        format!("value_{id}")
    }

    /// Returns an atom. Each operator gets its own terminal, since Lark limits the nesting of parentheses.
    fn write_terminal(&mut self, regex: &RegexAst) -> Result<String, String> {
        let operands = regex.get_args().iter().map(|operand| self.write_terminal(operand));
        let mut operands = operands.collect::<Result<Vec<_>, _>>()?;
        let definition = match regex {
            RegexAst::Literal(text) => return Ok(format_literal(text)),
            RegexAst::EmptyString => return Ok(format_literal("")),
            RegexAst::Regex(source) => format!("/{source}/"),
            RegexAst::Not(_) => format!("~{}", operands[0]),
            _ if operands.is_empty() => "/[a&&b]/".to_owned(),
            _ if operands.len() == 1 => return Ok(operands.remove(0)),
            RegexAst::And(_) => operands.join(" & "),
            RegexAst::Or(_) => operands.join(" | "),
            _ => operands.join(" "),
        };
        if let Some(name) = self.terminal_names.get(&definition) {
            return Ok(name.clone());
        }
        let name = format!("TERMINAL_{}", self.terminal_names.len());
        self.write_rule(&name, &definition)?;
        self.terminal_names.insert(definition, name.clone());
        Ok(name)
    }

    fn write_node(&mut self, id: NodeId) -> Result<(), String> {
        let node = &self.nodes[id];
        let (mut regexes, mut alternatives) = (Vec::new(), Vec::new());
        for scalar in &node.scalars {
            match scalar {
                Scalar::Constant(value) => regexes.push(RegexAst::Literal(value.to_string())),
                Scalar::Numbers { regex, .. } | Scalar::Strings { regex, .. } => regexes.push(regex.clone()),
                Scalar::Multiples(schema) => {
                    self.budget.charge_regex_fuel(MULTIPLES_FUEL)?;
                    let mut schema = schema.clone();
                    schema["x-guidance"] = json!({"whitespace_pattern": WHITE_SPACE});
                    alternatives.push(format!("%json {schema}"));
                }
            }
        }
        if !regexes.is_empty() {
            alternatives.push(self.write_terminal(&RegexAst::Or(regexes))?);
        }
        for (index, array) in node.arrays.iter().enumerate() {
            alternatives.push(self.write_array(&format!("array_{id}_{index}"), array)?);
        }
        for (index, object) in node.objects.iter().enumerate() {
            alternatives.push(self.write_object(&format!("object_{id}_{index}"), object)?);
        }
        self.write_rule(&format!("value_{id}"), &alternatives.join(" | "))
    }

    /// The rule `NAME_INDEX` matches the item at that index and the remainder of the array.
    fn write_array(&mut self, name: &str, array: &Array) -> Result<String, String> {
        let format_remainder = |index: usize| {
            let next_item = array.count.is_within_max(index + 1).then(|| format!("{name}_{index}"));
            format_choice(next_item, index > 0, (index >= array.count.min).then_some("]"))
        };
        for index in (0..=array.prefix.len()).take_while(|index| array.count.is_within_max(index + 1)) {
            let item = self.reference_node(array.get_item(index));
            let definition = if index < array.prefix.len() {
                format!("{item} {}", format_remainder(index + 1))
            } else {
                format!(r#"{} "]""#, format_repetition(&item, array.count, index))
            };
            self.write_rule(&format!("{name}_{index}"), &definition)?;
        }
        Ok(format!(r#""[" {}"#, format_remainder(0)))
    }

    /// The rule `NAME_INDEX_COUNT` matches a property from that index on and the remainder of the object, when that
    /// many properties precede it.
    fn write_object(&mut self, name: &str, object: &Object) -> Result<String, String> {
        let (properties, additional, mut range) = (&object.properties, &object.additional, object.count);
        let mut required_counts = vec![0; properties.len() + 1];
        for (index, property) in properties.iter().enumerate().rev() {
            required_counts[index] = required_counts[index + 1] + usize::from(property.is_required);
        }
        // Counting multiplies the rules, so a bound that always holds is dropped.
        range.min = if range.min <= required_counts[0] { 0 } else { range.min };
        range.max = range.max.filter(|&max| max < properties.len() || !additional.is_empty());
        let count_available = |index: usize| properties.len() - index + usize::from(!additional.is_empty());
        let is_feasible = |index: usize, count: usize| {
            range.is_within_max(count + required_counts[index]) && count + count_available(index) >= range.min
        };

        let (mut pending, mut visited) = (Vec::new(), HashSet::new());
        let mut reference_rule = |index: usize, count: usize, pending: &mut Vec<_>| {
            let count = count.min(range.max.unwrap_or(range.min));
            let has_next = is_feasible(index, count) && count_available(index) > 0 && range.is_within_max(count + 1);
            pending.extend((has_next && visited.insert((index, count))).then_some((index, count)));
            has_next.then(|| format!("{name}_{index}_{count}"))
        };
        let get_closer =
            |index: usize, count: usize| (required_counts[index] == 0 && count >= range.min).then_some("}");
        let start = format_choice(reference_rule(0, 0, &mut pending), false, get_closer(0, 0));
        while let Some((index, count)) = pending.pop() {
            let mut alternatives = Vec::new();
            if let Some(property) = properties.get(index) {
                if is_feasible(index + 1, count + 1) {
                    let key = format_literal(&Value::from(&*property.name).to_string());
                    let next = reference_rule(index + 1, count + 1, &mut pending);
                    let remainder = format_choice(next, true, get_closer(index + 1, count + 1));
                    alternatives.push(format!(r#"{key} ":" {} {remainder}"#, self.reference_node(property.value)));
                }
                if !property.is_required {
                    alternatives.extend(reference_rule(index + 1, count, &mut pending));
                }
            } else {
                alternatives.push(format_repetition(&format!("{name}_additional"), range, count) + r#" "}""#);
            }
            self.write_rule(&format!("{name}_{index}_{count}"), &alternatives.join(" | "))?;
        }
        if !additional.is_empty() {
            let mut members = Vec::new();
            for (key, value) in additional {
                members.push(format!(r#"{} ":" {}"#, self.write_terminal(key)?, self.reference_node(*value)));
            }
            self.write_rule(&format!("{name}_additional"), &members.join(" | "))?;
        }
        Ok(format!(r#""{{" {start}"#))
    }
}

/// What follows in an array or an object: the rule of its next member, or its closing bracket.
fn format_choice(next_member: Option<String>, needs_comma: bool, closer: Option<&str>) -> String {
    let next_member = next_member.map(|rule| if needs_comma { format!(r#""," {rule}"#) } else { rule });
    format!("({})", next_member.into_iter().chain(closer.map(format_literal)).collect::<Vec<_>>().join(" | "))
}

/// One `member` or more, when `count` of those in `range` precede them.
fn format_repetition(member: &str, range: CountRange, count: usize) -> String {
    match range.is_within_max(count + 2) {
        true => format!(r#"{member} ("," {member}){}"#, range.format_remainder(count + 1)),
        false => member.to_owned(),
    }
}
