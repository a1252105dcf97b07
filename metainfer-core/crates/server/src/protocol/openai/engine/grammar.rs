//! The grammar that enforces a `response_format` or tool calls, in llguidance's Lark.

use metainfer_engine::{
    Budget, Grammar, Parameter, UnquotedStrings, Unsupported, compile_parameters, create_json_rule, format_literal,
};
use serde_json::Value;

use super::tools::{Choice, Tool, Tools};
use crate::protocol::error::{ApiError, create_excerpt};
use crate::tool_parser::Syntax;

const MAX_PARAMETERS: usize = 1000;
const PARAMETER_END: &str = "</parameter>";
/// The rules for unquoted strings, each with its closing tag.
const STRING_RULES: &str = r"any_string[lazy]: /(?s:.*)<\/parameter>/
non_container_string[lazy]: /\s*([^\s\[{](?s:.*))?<\/parameter>/";

/// `None` if the output is unconstrained. With `schema` and `tool_choice` auto, the grammar allows JSON or calls.
/// `schema` comes with the name of its request field.
pub(super) fn create_schema_grammar(
    schema: Option<(&'static str, &Value)>,
    tools: Option<(&Tools, Syntax)>,
) -> Result<Option<Grammar>, ApiError> {
    let is_required = tools.is_some_and(|(tools, _)| tools.choice != Choice::Auto);
    let (mut alternatives, mut rules, budget) = (Vec::new(), String::new(), &mut Budget::default());
    if let Some((field, schema)) = schema.filter(|_| !is_required) {
        let rule = create_json_rule(schema, schema, Unsupported::Reject, budget)
            .map_err(|reason| ApiError::invalid_field(field, &reason))?;
        alternatives.push(rule);
    } else if !is_required {
        return Ok(None);
    }
    if let Some((tools, syntax)) = tools {
        let is_single = !tools.parallel || matches!(tools.choice, Choice::Named(_));
        alternatives.push(if is_single { "call" } else { r#"call ("\n" call)*"# }.to_owned());
        rules = format!("call: {} call_body\n", format_literal("<tool_call>\n"));
        rules += &create_call_rules(tools, syntax, false, budget)?;
    }
    let field = schema.filter(|_| !is_required).map_or("tools", |(field, _)| field);
    let rules = format!("completion: {}\n{rules}", alternatives.join(" | ")).into();
    Ok(Some(Grammar { field, rules, allows_stops: false }))
}

/// Free text in which each call follows its tool's schema, if the model may choose and one of `tools` is strict.
/// Such a request may need no call at all, so a schema that cannot be enforced does not fail it.
pub(super) fn create_optional_call_grammar(tools: &Tools, syntax: Syntax) -> Option<Grammar> {
    tools.list.iter().find(|tool| tool.strict)?;
    let rules = create_call_rules(tools, syntax, true, &mut Budget::default()).ok()?;
    let root = if tools.parallel { "(preamble call_body)* TEXT?" } else { "preamble call_body | TEXT?" };
    // Without the newline, the tag is plain text.
    let rules = format!("completion: {root}\npreamble[lazy]: /(?s:.*)<tool_call>\\n/\nTEXT: /(?s:.+)/\n{rules}");
    Some(Grammar { field: "tools", rules: rules.into(), allows_stops: true })
}

/// The rule `call_body`, for what follows the line of the opening tag. With `may_relax`, `strict` is only a preference.
fn create_call_rules(tools: &Tools, syntax: Syntax, may_relax: bool, budget: &mut Budget) -> Result<String, ApiError> {
    let (mut names, mut rules) = (Vec::new(), String::new());
    for (index, tool) in tools.list.iter().enumerate() {
        if matches!(tools.choice, Choice::Named(named) if named != index) {
            continue;
        }
        let mut create_rule = |unsupported| match syntax {
            Syntax::Json => create_json_call_rule(tool, unsupported, budget),
            Syntax::Xml => create_xml_call_rule(tool, unsupported, budget),
        };
        let body = match create_rule(if tool.strict { Unsupported::Reject } else { Unsupported::Ignore }) {
            Err(_) if tool.strict && may_relax => create_rule(Unsupported::Ignore),
            body => body,
        };
        let body =
            body.map_err(|reason| ApiError::invalid_field(&format!("tools[{index}].function.parameters"), &reason))?;
        rules += &format!("tool_{index}: {body}\n");
        names.push(format!("tool_{index}"));
    }
    let close = format_literal("\n</tool_call>");
    Ok(format!("call_body: ({}) {close}\n{STRING_RULES}\n{rules}", names.join(" | ")))
}

fn create_json_call_rule(tool: &Tool, unsupported: Unsupported, budget: &mut Budget) -> Result<String, String> {
    let start = format!(r#"{{"name": {}, "arguments": "#, Value::from(&*tool.name));
    let arguments = create_json_rule(&tool.parameters, &tool.parameters, unsupported, budget)?;
    Ok(format!(r#"{} {arguments} "}}""#, format_literal(&start)))
}

/// The arguments come in the order of their schema, as the properties of a JSON object do.
fn create_xml_call_rule(tool: &Tool, unsupported: Unsupported, budget: &mut Budget) -> Result<String, String> {
    let mut alternatives = Vec::new();
    for parameters in compile_parameters(&tool.parameters, unsupported, budget)? {
        if parameters.len() > MAX_PARAMETERS {
            return Err(format!("there are more than {MAX_PARAMETERS} arguments"));
        }
        let mut sequence = String::new();
        for parameter in &parameters {
            let element = create_parameter_rule(parameter)?;
            budget.charge_text(element.len() - parameter.json_rule.as_ref().map_or(0, String::len))?;
            sequence += &element;
        }
        alternatives.push(sequence + r#""</function>""#);
    }
    Ok(format!("{} ({})", format_literal(&format!("<function={}>\n", tool.name)), alternatives.join(" | ")))
}

/// A string is written without quotes, and anything else as JSON.
fn create_parameter_rule(parameter: &Parameter) -> Result<String, String> {
    let Parameter { name, is_required, json_rule, strings } = parameter;
    if name.is_empty() || name != name.trim() || name.contains(['<', '>', '\n']) {
        return Err(format!("this model's calls cannot hold an argument named {:?}", create_excerpt(name)));
    }
    let close = format!("\n{PARAMETER_END}\n");
    let quantifier = if *is_required { "" } else { "?" };
    let mut values = match strings {
        UnquotedStrings::Matching(rule) => {
            return Ok(format!("({} {rule}){quantifier} ", format_literal(&format!("<parameter={name}>"))));
        }
        UnquotedStrings::Any => vec![r#"any_string "\n""#.to_owned()],
        UnquotedStrings::NotContainers => vec![r#"non_container_string "\n""#.to_owned()],
        UnquotedStrings::Listed(texts) if texts.is_empty() => Vec::new(),
        UnquotedStrings::Listed(texts) if texts.iter().any(|text| text.contains(PARAMETER_END)) => {
            return Err(format!("this model's calls cannot hold an `enum` or `const` with `{PARAMETER_END}`"));
        }
        // One lexeme, however long the list is.
        UnquotedStrings::Listed(texts) => {
            let literals: Vec<_> = texts.iter().map(|text| format_literal(&format!("{text}{close}"))).collect();
            vec![format!("%lark {{\nstart: LISTED\nLISTED: {}\n}}", literals.join(" | "))]
        }
    };
    values.extend(json_rule.iter().map(|rule| format!("{rule} {}", format_literal(&close))));
    let open = format_literal(&format!("<parameter={name}>\n"));
    Ok(format!("({open} ({})){quantifier} ", values.join(" | ")))
}
