//! Invalid options and requests return one error that names the cause, and leave the engine unchanged.

use metainfer_core::LoadError;

use super::*;

#[test]
fn context_length_error_reports_lengths_and_limit() {
    let engine = load_with(TINY_MODEL, |options| options.max_seq = Some(32));
    let request = |prompt, count| configure(greedy(&random_tokens(0, prompt), 0), |request| request.max_tokens = count);
    for (prompt, max_tokens, suffix) in [
        (33, None, "33".into()),
        (32, None, "32, which leaves no room for a completion".into()),
        (30, Some(3), "30 and the completion may take 3 more".into()),
        (1, Some(usize::MAX), format!("1 and the completion may take {} more", usize::MAX)),
    ] {
        let error = engine.generate(request(prompt, max_tokens)).unwrap_err();
        assert!(matches!(error, RequestError::ContextLength { limit: 32, exact: true, .. }));
        assert_eq!(error.to_string(), format!("the context holds 32 tokens, but the prompt has {suffix}"));
    }
    for (prompt, count) in [(30, 2), (32, 0)] {
        assert_eq!(generate(&engine, request(prompt, Some(count))).tokens.len(), count);
    }
}

#[test]
fn rejects_huge_text_without_tokenizing_all_of_it() {
    let (engine, text) = (load_model(TINY_MODEL), "中文 ".repeat(1 << 20));
    for request in [Request::text(&text), Request::chat([Message::user(&text)])] {
        let error = engine.generate(request).unwrap_err();
        assert!(matches!(error, RequestError::ContextLength { prompt: 1025..100_000, exact: false, .. }), "{error}");
    }
}

#[test]
fn chat_length_is_measured_after_templating() {
    let directory = copy_tiny_with_file("chat_template.jinja", "{{ messages[-1].name }}");
    let (engine, text) = (load_model(&directory), "word ".repeat(1 << 16));
    let chat = |name: &str, content: &str| {
        let mut message = Message::user(content);
        message.extra.insert("name".into(), name.into());
        engine.generate(Request::chat([message]))
    };
    assert_eq!(chat("Ann", &text).unwrap().prompt_tokens().len(), 3);
    let error = chat(&text, "Hi").unwrap_err();
    assert!(matches!(error, RequestError::ContextLength { exact: false, .. }), "{error}");
}

#[test]
fn invalid_field_is_rejected_by_name() {
    let engine = load_model(TINY_MODEL);
    let with = |modify: fn(&mut Request)| configure(greedy(&[1], 1), modify);
    for (name, request) in [
        ("prompt", Request::text("")),
        ("prompt", Request::tokens([1, 288])),
        ("messages", Request::chat([])),
        ("stop", with(|request| request.stop = vec![String::new()])),
        ("logprobs", with(|request| request.logprobs = Some(21))),
        ("temperature", with(|request| request.sampling.temperature = Some(f32::NAN))),
        ("logit_bias", with(|request| request.sampling.logit_bias = [(288, 1.0)].into())),
    ] {
        let error = engine.generate(request).unwrap_err();
        assert!(matches!(error, RequestError::Invalid { field, .. } if field == name), "{error}");
    }
    assert!(engine.detokenize(&[u32::MAX]).unwrap_err().to_string().contains("outside the vocabulary"));
    assert_eq!(generate(&engine, with(|_| {})).tokens.len(), 1);
}

#[test]
fn invalid_or_oversized_batch_starts_no_request() {
    let engine = load_with(TINY_MODEL, |options| (options.max_batch, options.max_queue) = (Some(1), 1));
    let valid = greedy(&random_tokens(0, 40), 1);
    for (name, group) in [("prompt", vec![valid.clone(), Request::text("")]), ("requests", vec![valid.clone(); 3])] {
        let error = engine.generate_all(group).unwrap_err();
        assert!(matches!(error, RequestError::Invalid { field, .. } if field == name), "{error}");
    }
    assert_eq!(generate(&engine, valid).finish.usage.cached_tokens, 0);
}

#[test]
fn base_model_completes_text_and_reports_missing_chat_template() {
    let directory = copy_tiny_without_template();
    let engine = load_model(&directory);
    assert_contains(engine.generate(Request::chat([Message::user("Hi")])).unwrap_err(), "chat template");
    let request = configure(Request::text("Hi"), |request| request.max_tokens = Some(1));
    assert_eq!(generate(&engine, request).tokens.len(), 1);
}

#[test]
fn reports_tokenizer_id_outside_model_vocabulary() {
    let directory = copy_tiny_with_json("tokenizer.json", |tokenizer| tokenizer["model"]["vocab"]["z"] = 4000.into());
    let engine = load_model(&directory);
    let error = engine.generate(Request::text("z")).unwrap_err();
    assert_contains(error, "the tokenizer gives it token 4000, but the weights have only 288");
    assert!(engine.generate(Request::text("y")).is_ok());
}

#[test]
fn invalid_option_is_rejected_by_name_before_loading() {
    let empty = tempfile::tempdir().unwrap();
    let load_error = |modify: fn(&mut EngineOptions)| try_load(empty.path(), modify).unwrap_err();
    for (name, error) in [
        ("threads", load_error(|options| options.threads = Some(0))),
        ("threads", load_error(|options| options.threads = Some(usize::MAX))),
        ("max_batch", load_error(|options| options.max_batch = Some(0))),
        ("speculate", load_error(|options| options.speculate = 65)),
        ("max_seq", load_error(|options| options.max_seq = Some(1))),
        ("page_size", load_error(|options| options.page_size = 24)),
        ("cache_mib", load_error(|options| options.cache_mib = Some(0))),
        ("kernels", load_error(|options| options.kernels = Some("mmx".into()))),
    ] {
        assert!(matches!(error, LoadError::InvalidOption { option, .. } if option == name), "{error}");
    }
    assert!(matches!(load_error(|options| options.device = Device::Cuda(99)), LoadError::Device { .. }));
    assert!(matches!(load_error(|_| {}), LoadError::Model(_)));
}

#[test]
fn accepts_maximum_limit_values() {
    let engine = load_with(TINY_MODEL, |options| {
        (options.max_batch, options.max_seq) = (Some(usize::MAX), Some(usize::MAX));
        (options.max_queue, options.prefill_chunk) = (usize::MAX, usize::MAX);
    });
    let request = set_sampling(greedy(&random_tokens(0, 40), 3), 100.0, Some(usize::MAX), None);
    assert_eq!((engine.info().max_seq, generate(&engine, request).tokens.len()), (1024, 3));
}
