//! Which models a recipe covers, and the errors for those that it does not.

use serde_json::{Value as Json, json};

use super::{Model, assert_contains_all, get_shipped_recipes, load_all_recipes, load_recipe, resolve, with_field};

#[test]
fn unknown_model_type_error_lists_covered_types() {
    Model::from_llama(json!({"model_type": "wombat"})).assert_rejected(&["`wombat`", "llama, ", "qwen2, "]);
}

#[test]
fn per_layer_pin_applies_to_lists_of_any_length() {
    let mut recipe = [load_recipe("llama")];
    recipe[0].config.pinned.insert("kinds[layer]".into(), json!("plain"));
    let resolve = |kinds: Json| Model::from_llama(json!({"kinds": kinds})).resolve(&recipe);
    assert!([json!(null), json!(["plain"]), json!(["plain", "plain"])].into_iter().all(|kinds| resolve(kinds).is_ok()));
    assert_contains_all(&resolve(json!(["plain", "odd"])).unwrap_err().to_string(), &["kinds[layer] = \"odd\""]);
}

#[test]
fn rejects_pin_mismatch_unless_pins_are_ignored() {
    let model = Model::from_llama(json!({"partial_rotary_factor": 0.5}));
    model.assert_rejected(&["not covered", "partial_rotary_factor = 0.5", "1.0", "--ignore-pins"]);
    assert!(resolve(get_shipped_recipes(), &model.config(), &model.shapes, true).is_ok());
}

#[test]
fn irrelevant_keys_do_not_change_the_architecture() {
    let model = Model::from_fixture("llama");
    let tuned =
        model.clone().with_config(json!({"is_llama_config": true, "attention_dropout": 0.1, "sliding_window": 4,
        "partial_rotary_factor": 1, "per_layer_config": null}));
    assert_eq!(tuned.resolve_shipped(), model.resolve_shipped());
}

#[test]
fn falls_back_to_next_recipe_on_pin_mismatch() {
    let mut later = with_field(&load_recipe("llama"), "/name", json!("llama-partial"));
    later.config.pinned.remove("rope_parameters.partial_rotary_factor");
    let (model, recipes) = (Model::from_fixture("llama"), [load_recipe("llama"), later]);
    assert_eq!(model.resolve(&recipes).unwrap().recipe, "llama");
    let partial = model.with_config(json!({"partial_rotary_factor": 0.5}));
    assert_eq!(partial.resolve(&recipes).unwrap().recipe, "llama-partial");
}

#[test]
fn every_tensor_must_be_used_or_ignored() {
    let mut model = Model::from_fixture("llama");
    for name in ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.visual.patch.weight"] {
        model.shapes.insert(name.into(), vec![8]);
    }
    assert!(model.resolve(get_shipped_recipes()).is_ok());
    model.shapes.insert("model.layers.1.self_attn.q_proj.bias".into(), vec![64]);
    model.assert_rejected(&["neither uses nor ignores", "`model.layers.1.self_attn.q_proj.bias`"]);
    Model::from_llama(json!({"num_hidden_layers": 2})).assert_rejected(&["layers.2.", "6 more"]);
}

#[test]
fn tensors_are_found_under_any_listed_prefix_or_none() {
    for prefix in ["", "model.language_model."] {
        let mut model = Model::from_fixture("qwen3");
        model.shapes = model.shapes.into_iter().map(|(name, shape)| (name.replace("model.", prefix), shape)).collect();
        let head = model.resolve_shipped().architecture.head;
        assert_eq!(head.projection.weight.tensor, format!("{prefix}embed_tokens.weight"));
    }
}

#[test]
fn missing_tensor_error_names_the_tensor() {
    let mut model = Model::from_fixture("llama");
    model.shapes.remove("lm_head.weight");
    model.assert_rejected(&["no tensor `lm_head.weight`"]);
}

#[test]
fn rejects_invalid_config_with_its_cause() {
    let cases: [(Json, &[&str]); 11] = [
        (json!({"intermediate_size": 95}), &["gate_proj.weight", "[96, 64]", "[95, 64]"]),
        (json!({"hidden_size": "64"}), &["hidden_size = \"64\"", "whole number"]),
        (json!({"num_attention_heads": 0}), &["num_attention_heads = 0"]),
        (json!({"num_key_value_heads": 3}), &["4 attention heads", "3 key"]),
        (json!({"num_hidden_layers": 4_000_000_000_u32}), &["4000000000 layers", "4096"]),
        (json!({"rms_norm_eps": null}), &["rms_norm_eps = null"]),
        (json!({"hidden_act": "mish"}), &["hidden_act = \"mish\"", "silu"]),
        (json!({"rope_parameters": {"rope_theta": -1}}), &["rope_theta = -1", "above 0"]),
        (json!({"rope_scaling": {"type": "spiral"}}), &["spiral", "yarn"]),
        (json!({"rope_scaling": {"type": "linear"}}), &["no `factor`"]),
        (json!({"rope_scaling": {"type": "longrope", "short_factor": [1.0]}}), &["`short_factor` of 8"]),
    ];
    for (keys, parts) in cases {
        Model::from_llama(keys).assert_rejected(parts);
    }
}

#[test]
fn rejects_unknown_layer_type() {
    let create_model = |types: Json| Model::from_fixture("qwen3").with_config(json!({"layer_types": types}));
    let model = create_model(json!(["full_attention", "linear_attention", "full_attention"]));
    model.assert_rejected(&["layer_types[1] = \"linear_attention\""]);
    create_model(json!(["full_attention"])).assert_rejected(&["layer_types", "every layer"]);
}

#[test]
fn rejects_key_that_selects_another_transformers_class() {
    let model =
        Model::from_fixture("mistral").with_config(json!({"layer_types": ["full_attention", "sliding_attention"]}));
    model.assert_rejected(&["layer_types"]);
}

#[test]
fn max_positions_includes_rope_scaling() {
    for (scaling, expected) in [
        (Json::Null, 1024),
        (json!({"type": "dynamic", "factor": 4}), 4096),
        (json!({"type": "linear", "factor": 2}), 2048),
        (json!({"type": "yarn", "factor": 4}), 4096),
        (json!({"type": "yarn", "factor": 2, "original_max_position_embeddings": 256}), 1024),
        (json!({"type": "longrope", "short_factor": vec![1; 8], "original_max_position_embeddings": 256}), 256),
    ] {
        let resolved = Model::from_llama(json!({"rope_scaling": scaling})).resolve_shipped();
        assert_eq!(resolved.max_positions, Some(expected), "{scaling}");
    }
    assert_eq!(Model::from_fixture("bloom").resolve(&load_all_recipes()).unwrap().max_positions, None);
}

#[test]
fn max_sequence_length_caps_scaled_context() {
    let model = Model::from_llama(json!({"rope_scaling": {"type": "linear", "factor": 2}}));
    for (max_sequence_length, expected) in [(300, 300), (5000, 2048)] {
        let recipe = with_field(&load_recipe("llama"), "/sizes/longest", json!(max_sequence_length));
        assert_eq!(model.resolve(&[recipe]).unwrap().max_positions, Some(expected));
    }
}

#[test]
fn edge_values_are_rejected_or_give_finite_numbers() {
    let edge_values = json!([null, true, 0, 1, -1, 0.5, 1e-300, 1e300, u32::MAX, u64::MAX, "", "none", [], [0], {}]);
    for recipe in load_all_recipes() {
        let (model, recipes) = (Model::from_fixture(&recipe.name), [recipe]);
        for key in recipes[0].config.defaults.keys().filter(|&key| key != "rope_parameters") {
            for value in edge_values.as_array().unwrap() {
                let Ok(resolved) = model.clone().with_config(json!({key: value})).resolve(&recipes) else { continue };
                let numbers = format!("{:?}", resolved.architecture);
                assert!(!numbers.contains("NaN") && !numbers.contains("inf"), "{key} = {value}");
            }
        }
    }
}
