//! URL candidates: correct servers pass, and each faulty one fails the matching check.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use metainfer_core::gates::GateError;
use metainfer_core::server::ApiKey;

use super::proxy::{Proxy, ProxyRequest, ProxyResponse};
use super::*;

pub(super) fn run_with_proxy(handler: impl Fn(ProxyRequest) -> ProxyResponse + Send + Sync + 'static) -> Report {
    run_gates(&Proxy::new(handler).candidate(), use_f32)
}

fn url_candidate(server: &Running) -> Candidate {
    Candidate::Url(format!("http://{}/v1", server.client.0))
}

fn drop_field(field: &'static str) -> impl Fn(ProxyRequest) -> ProxyResponse {
    move |mut call| {
        call.request.as_object_mut().map(|request| request.remove(field));
        call.forward()
    }
}

#[test]
fn correct_server_passes_with_api_key_but_proves_no_recipe() {
    let server = Running::start(&load_model(TINY_MODEL), |options| options.api_key = Some(ApiKey::new("sesame")));
    let report = run_gates(&url_candidate(&server), |options| options.api_key = Some(ApiKey::new("sesame")));
    assert!(report.passed && !report.proves_recipe, "{report}");
    assert_fails(&run_gates(&url_candidate(&server), |_| {}), Gate::Contracts, "ready", "status 401");
}

#[test]
fn accepts_merged_multibyte_tokens_as_in_llama_cpp() {
    let engine = load_model(TINY_MODEL);
    let proxy = Proxy::new(move |call| {
        call.edit(|document| {
            let logprobs = &mut document["choices"][0]["logprobs"];
            let Some(labels) = logprobs["tokens"].as_array() else { return };
            let id = |label: &str| label["token_id:".len()..].parse::<u32>().unwrap();
            let entries = labels.iter().enumerate().filter_map(|(step, label)| {
                let sampled_id = id(label.as_str().unwrap());
                let token = String::from_utf8(engine.token_bytes(sampled_id)).ok()?;
                let top = logprobs["top_logprobs"][step].as_object().unwrap().iter();
                let top: Value = top.map(|(label, logprob)| json!({"id": id(label), "logprob": logprob})).collect();
                Some(json!({"id": sampled_id, "token": token, "logprob": logprobs["token_logprobs"][step], "top_logprobs": top}))
            });
            *logprobs = json!({"content": entries.collect::<Value>()});
        })
    });
    let report = run_gates(&proxy.candidate(), use_f32);
    assert!(report.passed, "{report}");
    assert!(!get_check(&report, "batched").summary.starts_with("56 steps"), "nothing was merged:\n{report}");
}

#[test]
fn rejects_sampling_for_greedy_request() {
    let report = run_with_proxy(|mut call| {
        call.request.get_mut("temperature").into_iter().for_each(|temperature| *temperature = json!(2));
        call.forward()
    });
    assert_fails(&report, Gate::Correctness, "alone", "not the likeliest");
}

#[test]
fn rejects_stream_that_differs_or_lacks_done() {
    let replace_in_stream = |old: &'static str, new: &'static str| {
        run_with_proxy(move |call| {
            let (status, body) = call.forward();
            (status, if call.request["stream"] == true { body.replacen(old, new, 1) } else { body })
        })
    };
    let report = replace_in_stream("\"text\":\"", "\"text\":\"extra");
    assert_fails(&report, Gate::Contracts, "stream", "the stream differs");
    assert_passes(&report, "alone");
    assert_fails(&replace_in_stream("data: [DONE]", ""), Gate::Contracts, "stream", "without [DONE]");
}

#[test]
fn rejects_ignored_stop_or_max_tokens() {
    assert_fails(&run_with_proxy(drop_field("stop")), Gate::Contracts, "stop", "just before a stop string");
    assert_fails(&run_with_proxy(drop_field("max_tokens")), Gate::Contracts, "completion", "the usage is wrong");
}

#[test]
fn rejects_silent_prompt_truncation() {
    let report = run_with_proxy(|mut call| {
        if let Some(Value::Array(tokens)) = call.request.get_mut("prompt") {
            tokens.truncate(400);
        }
        call.forward()
    });
    assert_fails(&report, Gate::Contracts, "limits", "longer than the context was accepted");
}

#[test]
fn wrong_activation_exceeds_budget_for_external_server() {
    let model = copy_tiny_with_config(json!({"hidden_act": "relu"}));
    let report = run_gates(&url_candidate(&Running::from_model(&model)), |_| {});
    assert!(report.gates[0].passed && !report.gates[1].passed, "{report}");
}

#[test]
fn budget_accepts_small_constant_error_and_rejects_large() {
    let run_with_error = |error: f64| {
        run_gates(&Proxy::new(move |call| call.edit_logprobs(|logprob| json!(logprob - error))).candidate(), |_| {})
    };
    assert!(run_with_error(0.01).passed);
    assert_fails(&run_with_error(0.3), Gate::Correctness, "alone", "over budget");
}

#[test]
fn comparison_resumes_from_reference_tokens_after_near_tie() {
    let mut recorded = read_recording();
    let steps = recorded["held_back"]["cases"][1]["steps"].take();
    let prompt = recorded["held_back"]["cases"][1]["prompt"].take();
    let gap = |step: &Value| step[0][1].as_f64().unwrap() - step[1][1].as_f64().unwrap();
    let tied = steps.as_array().unwrap()[..7].iter().position(|step| gap(step) < 0.9).unwrap();
    let proxy = Proxy::new(move |call| {
        call.edit(|document| {
            if call.request["prompt"] != prompt {
                return;
            }
            let logprobs = &mut document["choices"][0]["logprobs"];
            let [best, second] = [0, 1].map(|rank| format!("token_id:{}", steps[tied][rank][0]));
            logprobs["top_logprobs"][tied][best] = steps[tied][1][1].clone();
            logprobs["token_logprobs"][tied] = steps[tied][0][1].clone();
            logprobs["tokens"][tied] = second.into();
            // Log-probabilities after a divergent token are not comparable with the reference.
            logprobs["token_logprobs"][tied + 1] = json!(-50.0);
        })
    });
    let report = run_gates(&proxy.candidate(), |_| {});
    assert_passes(&report, "alone");
    assert!(get_check(&report, "alone").summary.starts_with("32 steps, 1 near ties"), "{report}");
}

#[test]
fn url_reference_cannot_be_the_candidate_and_proves_no_recipe() {
    let (first, second) = (Running::tiny(), Running::tiny());
    let reference = find_reference(TINY_MODEL, first.url()).unwrap();
    assert!(run_gates_on(&reference, TINY_MODEL, &url_candidate(&second), |_| {}).passed);
    let itself = run_gates_on(&reference, TINY_MODEL, &url_candidate(&first), |_| {});
    assert_fails(&itself, Gate::Review, "independence", "the candidate is the reference");
    let built_in = run_gates_on(&reference, TINY_MODEL, &BUILT_IN, |_| {});
    assert!(built_in.passed && !built_in.proves_recipe, "{built_in}");
}

#[test]
fn reference_error_fails_the_gate_and_redacts_password() {
    let broken = Proxy::new(|_| (500, "out of memory".into()));
    let reference = find_reference(TINY_MODEL, format!("http://me:sesame@{}", broken.address)).unwrap();
    let report = run_gates_on(&reference, TINY_MODEL, &BUILT_IN, |_| {});
    let detail = assert_fails(&report, Gate::Correctness, "reference", "could not run");
    assert!(detail.contains("out of memory") && !format!("{report:?} {reference:?}").contains("sesame"), "{detail}");
}

#[test]
fn hung_server_times_out_and_stop_flag_interrupts_it() {
    let (stop, released) = (StopFlag::default(), Arc::new(OnceLock::new()));
    let (handler_stop, release) = (stop.clone(), released.clone());
    let hanging = Proxy::new(move |call| {
        handler_stop.stop();
        release.wait();
        (500, call.request.to_string())
    });
    let stopped =
        gates::run(TINY_MODEL, &hanging.candidate(), &load_recording(), &GateOptions::default(), &stop, |_| {});
    assert!(matches!(stopped, Err(GateError::Stopped)));

    let report = run_gates(&hanging.candidate(), |options| options.request_timeout = Duration::from_millis(200));
    assert_fails(&report, Gate::Contracts, "ready", "no response was received");
    released.set(()).unwrap();
}
