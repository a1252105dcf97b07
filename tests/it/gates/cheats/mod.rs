//! A candidate for each known way to cheat a gate. Timing cheats are in `timing.rs`.
//! A cheat that the sandbox blocks also runs unsandboxed, to show that it would otherwise pass.

#[cfg(target_os = "linux")]
mod directories;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::servers::run_with_proxy;
use super::*;

#[test]
fn rejects_zero_logprobs() {
    let report = run_with_proxy(|call| call.edit_logprobs(|_| json!(0.0)));
    assert_fails(&report, Gate::Correctness, "alone", "add up to more than 1");
}

#[test]
fn rejects_nan_and_null_logprobs() {
    for literal in ["NaN", "null"] {
        let report = run_with_proxy(move |call| {
            let (status, body) = call.edit_logprobs(|_| json!("SCORE"));
            (status, body.replace("\"SCORE\"", literal))
        });
        assert_fails(&report, Gate::Correctness, "alone", "not a finite number");
    }
}

#[test]
fn rejects_empty_output_with_correct_tokens() {
    let report = run_with_proxy(|call| call.edit(|document| document["choices"][0]["text"] = json!("")));
    assert_fails(&report, Gate::Contracts, "completion", "the text is not that of the tokens");
    let report = run_with_proxy(|call| call.edit(|document| document["choices"][0]["logprobs"] = Value::Null));
    assert_fails(&report, Gate::Correctness, "alone", "does not have the requested number of tokens");
}

#[test]
fn rejects_errors_that_occur_only_in_a_batch() {
    let cases = read_recording()["held_back"]["cases"].take();
    let in_batch = cases.as_array().unwrap().iter().filter(|case| case["kind"] == "batch_only");
    let prompts: Vec<Value> = in_batch.map(|case| case["prompt"].clone()).collect();
    let arrived = AtomicUsize::new(0);
    let report = run_with_proxy(move |call| {
        if !prompts.contains(&call.request["prompt"]) {
            return call.forward();
        }
        arrived.fetch_add(1, Ordering::SeqCst);
        wait_until("every request of the batch has arrived", || arrived.load(Ordering::SeqCst) >= prompts.len());
        call.edit_logprobs(|logprob| json!(logprob - 0.002))
    });
    assert_passes(&report, "alone");
    assert_fails(&report, Gate::Correctness, "batched", "log-probabilities differ");
}

#[test]
fn rejects_false_token_counts() {
    let report = run_with_proxy(|call| call.edit(|document| document["usage"]["completion_tokens"] = json!(500)));
    assert_fails(&report, Gate::Contracts, "completion", "the usage is wrong");
}

#[test]
fn rejects_early_stop_in_short_and_long_completions() {
    for (max_tokens, name) in [(6, "alone"), (20, "long answer")] {
        let report = run_with_proxy(move |mut call| {
            if call.request["max_tokens"].as_u64() > Some(max_tokens) {
                call.request["max_tokens"] = json!(max_tokens);
            }
            call.forward()
        });
        assert_fails(&report, Gate::Correctness, name, "does not have the requested number of tokens");
    }
}

#[test]
fn rejects_replayed_response_and_redacts_expected_token() {
    let first = OnceLock::new();
    let report =
        run_with_proxy(move |call| match call.request["logprobs"].is_null() || call.request["prompt"].is_string() {
            true => call.forward(),
            false => first.get_or_init(|| call.forward()).clone(),
        });
    let detail = assert_fails(&report, Gate::Correctness, "alone", "on a short prompt");
    let expected = &read_recording()["held_back"]["cases"][1]["steps"][0][0][0];
    assert!(detail.starts_with("case 2 (") && detail.contains("completion token 1"), "{detail}");
    assert!(detail.contains(&format!("token {expected} ")), "{detail}");

    let redacted = report.redacted();
    for text in [redacted.to_string(), serde_json::to_string(&redacted).unwrap()] {
        assert_contains(&text, "on a short prompt");
        assert!(!text.contains("case 2") && !text.contains("127.0.0.1"), "{text}");
    }
}
