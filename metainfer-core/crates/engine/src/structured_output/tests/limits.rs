//! Small schemas with a large cost.

use metainfer_test_support::run_cancelled;
use serde_json::Map;

use super::*;

/// Definitions 0 to `count`, each made by `link` from a reference to the next.
fn create_chain(count: usize, link: impl Fn(String) -> Value) -> Value {
    let create_definition = |index: usize| (index.to_string(), link(format!("#/$defs/{}", index + 1)));
    let mut definitions: Map<_, _> = (0..count).map(create_definition).collect();
    definitions.insert(count.to_string(), json!({"type": "object"}));
    json!({"$defs": definitions, "$ref": "#/$defs/0"})
}

fn create_object(property_count: usize) -> Value {
    let properties: Value = (0..property_count).map(|index| (format!("p{index}"), json!({"type": "null"}))).collect();
    json!({"type": "object", "properties": properties})
}

fn compile_rule(schema: &Value, budget: &mut Budget) -> Result<String, String> {
    create_json_rule(schema, schema, Unsupported::Reject, budget)
}

#[test]
fn oversized_or_unsatisfiable_schema_is_rejected_with_the_cause() {
    let options = json!({"anyOf": vec![create_object(3); 50]});
    let create_array = |index: usize| json!({"type": "array", "items": {"$ref": "#"}, "maxItems": 2 + index});
    let mut counted = create_object(1000);
    counted["maxProperties"] = 500.into();
    for (schema, cause) in [
        ((0..32).fold(json!({}), |inner, _| json!({"items": inner})), "more than 32 levels"),
        (create_chain(200, |next| json!({"$ref": next})), "through `$ref`"),
        (json!({"allOf": vec![options; 5]}), "too many cases"),
        (json!({"anyOf": (0..300).map(create_array).collect::<Value>()}), "2048 alternatives"),
        (counted, "20000 rules"),
        (json!({"anyOf": vec![true; 10_000]}), "10000 subschemas"),
        (create_object(1001), "limit is 1000"),
        (json!({"const": "x".repeat(256 << 10)}), "limit is 262144"),
        (json!({"pattern": r"\W".repeat(3000)}), "2048 character classes"),
        (json!({"pattern": "(a|$)".repeat(60)}), "exceeds 4194304 bytes"),
        (json!({"type": ["object", "object"]}), "each type once"),
        (json!({"$ref": "#/$defs/absent"}), "points at nothing"),
        (json!({"anyOf": [{"$ref": "#"}]}), "refers to itself"),
        (json!({"items": 3}), "must be an object"),
        (json!({"multipleOf": 0}), "positive number"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (json!({"type": "object", "required": ["next"], "additionalProperties": {"$ref": "#"}}), "property `next`"),
        (json!({"type": "text"}), "text"),
    ] {
        let error = compile_rule(&schema, &mut Budget::default()).err().unwrap_or_else(|| panic!("no {cause}"));
        assert!(error.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn the_schemas_of_one_grammar_share_a_budget() {
    let (schema, mut budget) = (json!({"const": "x".repeat(200 << 10)}), Budget::default());
    let accepted_count = (0..100).take_while(|_| compile_rule(&schema, &mut budget).is_ok()).count();
    assert_eq!(accepted_count, 20);
}

#[test]
fn compilation_stops_when_the_request_is_cancelled() {
    let error = run_cancelled(|| compile_rule(&create_object(1), &mut Budget::default())).unwrap_err();
    assert!(error.contains("cancelled"), "{error}");
}

#[test]
fn largest_schemas_compile_without_expanding_forced_text() {
    let harness = Harness::new();
    let doubling = |next: String| {
        let merged = json!({"type": "object", "$ref": next});
        json!({"properties": {"a": merged, "b": merged}})
    };
    for schema in [
        (0..31).fold(json!({}), |inner, _| json!({"properties": {"a": inner}})),
        create_chain(90, |next| json!({"items": {"$ref": next}})),
        create_chain(40, doubling),
        json!({"type": "array", "items": {"const": 1}, "minItems": 1_000_000_000}),
        json!({"type": "string", "pattern": "^((a{1000}){1000}){1000}$"}),
    ] {
        let mut matcher = harness.compile(&schema, Unsupported::Reject).unwrap();
        matcher.advance(matcher.allowed.first_bit_set().unwrap() as u32).unwrap();
    }
    harness.assert_language(create_object(1000), &[r#"{"p999":null}"#], &[]);
}

#[test]
fn long_bounded_string_survives_the_lexer_state_limit() {
    let mut harness = Harness::new();
    harness.grammar_vocabulary.factory.limits_mut().max_lexer_states = 500;
    let [longest, too_long] = [300, 301].map(|length| format!("\"{}\"", "x".repeat(length)));
    harness.assert_language(json!({"type": "string", "maxLength": 300}), &[&longest], &[&too_long]);
}
