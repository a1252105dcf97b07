use serde_json::json;

use super::shrink::{ConfigValues, TRAINING_SIZES, shrink};
use super::*;

fn object(value: Value) -> ConfigValues {
    value.as_object().unwrap().clone()
}

#[test]
fn shrink_preserves_constants_and_layer_types() {
    let kinds: Vec<&str> = (0..36).map(|layer| if layer % 6 == 5 { "full" } else { "sliding" }).collect();
    let config = object(json!({
        "model_type": "m", "n_embd": 4096, "num_attention_heads": 32, "num_hidden_layers": 36, "inner": 11008,
        "window": 4096, "rotary_dim": 64, "period": 6, "multiplier": 12, "eos_token_id": [7, 9], "kinds": kinds,
        "a_trainers_own": 5000,
    }));
    let mut defaults: ConfigValues = config.keys().skip(1).take(10).map(|key| (key.clone(), Value::Null)).collect();
    defaults.extend(object(json!({"multiplier": 1.0, "epsilon": 1e-6})));
    let aliases = [("hidden_size".to_owned(), "n_embd".to_owned())].into();
    let class = ConfigClass { defaults, aliases, ..Default::default() };

    let small = shrink(&class, &config, std::slice::from_ref(&config), TRAINING_SIZES);
    let expected = json!({
        "model_type": "m", "n_embd": 96, "num_attention_heads": 6, "num_hidden_layers": 7, "inner": 28,
        "window": 14, "rotary_dim": 8, "period": 6, "multiplier": 12.0, "eos_token_id": 1, "kinds": kinds[..7],
        "epsilon": 1e-6,
    });
    assert_eq!(small, object(expected));
}

#[test]
fn digest_round_trips_and_separates_errors_from_rounding() {
    let values: Vec<f32> = (0..PROMPT_LENGTH * 50).map(|index| (index as f32).sin()).collect();
    let digest: ActivationDigest = serde_json::from_value(json!(ActivationDigest::from_activations(&values))).unwrap();
    let changed = |by: f32| {
        let mut values = values.clone();
        values[PROMPT_LENGTH * 50 - 7] += by;
        digest.distance(&ActivationDigest::from_activations(&values))
    };
    assert_eq!(changed(1e-6), 0.0);
    assert!(0.0 < changed(1e-3) && changed(1e-3) < changed(0.1) && changed(0.1) < changed(f32::NAN));
}

#[test]
fn rejects_oversized_proxy_model() {
    let proxy_model =
        ProxyModel { config: ConfigValues::new(), seed: 0, shapes: [("w".to_owned(), vec![usize::MAX, 9])].into() };
    assert!(proxy_model.write_temporary_checkpoint().unwrap_err().to_string().contains("more than"));
}
