//! Reading and writing recipes.

use serde_json::json;

use super::{Recipe, assert_contains_all, load_all_recipes, load_recipe, with_field};

/// Replaces the first `from` in the Llama recipe with `to`.
#[track_caller]
fn assert_edit_rejected(from: &str, to: &str, parts: &[&str]) {
    let text = load_recipe("llama").to_toml();
    assert!(text.contains(from), "{from} is not in {text}");
    assert_contains_all(&Recipe::parse(&text.replacen(from, to, 1)).unwrap_err().to_string(), parts);
}

#[test]
fn every_recipe_round_trips_through_toml() {
    let odd_name = with_field(&load_recipe("llama"), "/name", json!("\"a\\\n\u{7f}模型"));
    let own_options = with_field(&load_recipe("llama"), "/head/norm", json!({"name": "norm", "epsilon": 1e-12}));
    for recipe in load_all_recipes().into_iter().chain([odd_name, own_options]) {
        assert_eq!(Recipe::parse(&recipe.to_toml()).unwrap(), recipe);
    }
}

#[test]
fn accepts_byte_order_mark_and_crlf() {
    let recipe = load_recipe("qwen2");
    assert_eq!(Recipe::parse(&format!("\u{feff}{}", recipe.to_toml().replace('\n', "\r\n"))).unwrap(), recipe);
}

#[test]
fn newer_format_asks_for_an_upgrade() {
    assert_contains_all(&Recipe::parse("format = 2\n[blocks]\n").unwrap_err().to_string(), &["format 2", "upgrade"]);
    assert_edit_rejected("format = 1", "", &["format"]);
}

#[test]
fn parse_error_includes_line_number() {
    assert_edit_rejected("kv_heads =", "kv_head =", &["line ", "unknown field `kv_head`"]);
    assert_edit_rejected("\"rms\"", "\"batch\"", &["line ", "one of rms, layer"]);
    assert_edit_rejected("\"$hidden_size\"", "-4", &["line ", "whole number"]);
    assert_edit_rejected("\"$hidden_size\"", "{ sum = [1, 2] }", &["line ", "`sum` is not a rule"]);
    assert_edit_rejected("\"$hidden_size\"", "\"$hidden_size * 2\"", &["line ", "not of the form"]);
    assert_edit_rejected("\"$rms_norm_eps\"", "nan", &["line ", "finite"]);
    assert_edit_rejected("\"mlp.up_proj\"", "{ name = \"up\", biased = true }", &["line ", "`biased`"]);
}

#[test]
fn every_config_key_must_be_used_ignored_or_pinned() {
    assert_edit_rejected("$mlp_bias", "$mlp_bais", &["`mlp_bais`", "[config.defaults]"]);
    assert_edit_rejected("\"$mlp_bias\"", "false", &["`mlp_bias`", "not used"]);
    assert_edit_rejected("\"use_cache\"", "\"mlp_bias\"", &["`mlp_bias`", "harmless"]);
}

#[test]
fn rejects_deeply_nested_rules() {
    let inline = format!("{}4{}", "{ root = ".repeat(10_000), " }".repeat(10_000));
    assert_edit_rejected("\"$hidden_size\"", &inline, &["not valid"]);
    assert_edit_rejected("hidden = ", &format!("hidden{} = ", ".root".repeat(10_000)), &["not valid"]);
}
