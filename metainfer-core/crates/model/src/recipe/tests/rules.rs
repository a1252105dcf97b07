//! Rule evaluation, observed through the attention windows of a three-layer model.

use serde_json::{Value as Json, json};

use super::{Model, assert_contains_all, load_recipe, with_field};

fn resolve_windows(rule: Json) -> Result<Vec<Option<usize>>, String> {
    let model = Model::from_llama(json!({"nine": 9, "null": null, "some": [0, 2], "each": [5, null, 7]}));
    let mut recipe = with_field(&load_recipe("llama"), "/attention/window", rule);
    recipe.config.defaults.extend([("null".into(), json!(3)), ("absent".into(), json!(4))]);
    model.map_attention(recipe, |attention| attention.sliding_window)
}

fn eval_per_layer(condition: Json) -> Vec<bool> {
    resolve_windows(json!({"if": condition, "then": 1})).unwrap().iter().map(Option::is_some).collect()
}

#[test]
fn absent_key_takes_default_and_null_stays_null() {
    assert_eq!(resolve_windows(json!("$absent")).unwrap(), [Some(4); 3]);
    assert_eq!(resolve_windows(json!("$null")).unwrap(), [None; 3]);
    assert_eq!(resolve_windows(json!({"first": ["$null", "$nine", 2]})).unwrap(), [Some(9); 3]);
}

#[test]
fn arithmetic_floors_sizes_and_propagates_null() {
    for (rule, expected) in [
        (json!({"root": "$nine"}), Some(3)),
        (json!({"quotient": ["$nine", 2]}), Some(4)),
        (json!({"product": [2, "$nine", {"reciprocal": 4}]}), Some(4)),
        (json!({"inverse_root": 0.25}), Some(2)),
        (json!({"product": [2, "$null"]}), None),
    ] {
        assert_eq!(resolve_windows(rule.clone()).unwrap(), [expected; 3], "{rule}");
    }
    assert_contains_all(&resolve_windows(json!({"quotient": ["$nine", 0]})).unwrap_err(), &["nine = 9", "finite"]);
}

#[test]
fn rules_can_depend_on_layer_index() {
    assert_eq!(resolve_windows(json!("$each[layer]")).unwrap(), [Some(5), None, Some(7)]);
    assert_eq!(eval_per_layer(json!({"layers_from": 1})), [false, true, true]);
    assert_eq!(eval_per_layer(json!({"layers_to": 1})), [true, true, false]);
    assert_eq!(eval_per_layer(json!({"layers_every": 2})), [false, true, false]);
    assert_eq!(eval_per_layer(json!({"layers_every": 3, "at": 0})), [true, false, false]);
    assert_eq!(eval_per_layer(json!({"layers_in": "$some"})), [true, false, true]);
    let conjunction = json!({"all": [{"layers_in": "$some"}, {"not": {"layers_from": 2}}]});
    assert_eq!(eval_per_layer(conjunction), [true, false, false]);
}

#[test]
fn rotary_can_be_disabled_per_layer() {
    let pairing = json!({"if": {"not": {"layers_every": 2}}, "then": "halves"});
    let recipe = with_field(&load_recipe("llama"), "/attention/rotary/pairing", pairing);
    let has_rotary = Model::from_fixture("llama").map_attention(recipe, |attention| attention.rotary.is_some());
    assert_eq!(has_rotary.unwrap(), [true, false, true]);
}

#[test]
fn inconsistent_recipe_error_states_the_cause() {
    for (name, field, value, part) in [
        ("llama", "/head/bias", json!({"layers_from": 1}), "outside the layers"),
        ("llama", "/attention/key", Json::Null, "needs a query, a key and a value"),
        ("llama", "/norm/kind", Json::Null, "no `kind`"),
        ("qwen3", "/attention/qk_norm/key", json!("none"), "only one of"),
        ("phi3", "/feed_forward/fused/parts", json!(["up", "up"]), "listed twice"),
        ("phi3", "/feed_forward/fused/parts", json!(["query", "up"]), "another block"),
        ("opt", "/sizes/positions", Json::Null, "`sizes.positions`"),
    ] {
        let error = Model::from_fixture(name).resolve(&[with_field(&load_recipe(name), field, value)]).unwrap_err();
        assert_contains_all(&error.to_string(), &["recipe is not valid", part]);
    }
}
