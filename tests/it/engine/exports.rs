//! Checkpoints as trainers export them.

use metainfer_core::FinishReason;

use super::*;

#[test]
fn wrapped_tensor_names_and_a_stale_quantization_config_do_not_change_the_output() {
    let request = greedy(&[1, 2, 3], 2);
    let expected = generate(&load_model(TINY_MODEL), request.clone()).tokens;
    let renamings: [fn(&str) -> String; 5] = [
        |name| name.replacen("model.", &format!("model.{}", "language_model.".repeat(3)), 1),
        |name| format!("language_model.{name}"),
        |name| format!("base_model.model.{name}"),
        |name| format!("module._orig_mod.model.{name}"),
        |name| name.replace("self_attn", "_checkpoint_wrapped_module.self_attn"),
    ];
    let stale_config = json!({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": true}});
    let renamed = renamings.map(|rename| copy_tiny_with_tensor_names(|name| vec![rename(name)]));
    for (index, model) in renamed.into_iter().chain([copy_tiny_with_config(stale_config)]).enumerate() {
        let actual = generate(&load_model(&model), request.clone()).tokens;
        assert_agree(&actual, &expected, &format!("export {index}"));
    }
}

#[test]
fn rejects_duplicate_weights_under_different_wrappers() {
    let model = copy_tiny_with_tensor_names(|name| vec![format!("module.{name}"), format!("_orig_mod.{name}")]);
    assert_contains(try_load(&model, |_| {}).unwrap_err(), "_orig_mod.");
}

#[test]
fn fine_tuned_base_model_stops_at_end_of_turn() {
    let model = copy_tiny_with_config(json!({"eos_token_id": 256}));
    write_file(model.path().join("generation_config.json"), r#"{"eos_token_id": 256}"#);
    write_file(model.path().join("tokenizer_config.json"), r#"{"eos_token": "<|endoftext|>"}"#);
    let mut request = restrict_tokens(Request::chat([Message::user("Hello")]), &[EOS_ID]);
    request.max_tokens = Some(4);
    let finish = generate(&load_model(&model), request).finish;
    assert_ne!(finish.reason, FinishReason::Length);
    assert_eq!(finish.usage.completion_tokens, 1);
}

#[cfg(unix)]
#[test]
fn serve_logs_sampling_default_without_do_sample_and_health_reports_bf16() {
    let (mut process, client) = Process::serve(metainfer("serve", TINY_MODEL).args(["--device", "cpu"]));
    assert_eq!(client.get("/v1/health").json()["tier"]["quantization"], "bf16");
    process.signal("TERM");
    assert_contains(read_all(process.0.stderr.take().unwrap()), "sampled at temperature 1, as in vLLM");
}
