//! At f32, output is invariant to batching, chunking, prefix caching and preemption.

use super::*;

const FAMILIES: [&str; 4] = ["llama", "qwen2", "qwen3", "qwen3_5_text"];

fn mixed_length_requests() -> Vec<Request> {
    let lengths = [(1, 40), (15, 3), (16, 20), (17, 1), (150, 12), (2, 9), (64, 33), (33, 16)];
    (0..).zip(lengths).map(|(seed, (prompt, count))| greedy(&random_tokens(seed, prompt), count)).collect()
}

#[test]
fn output_is_independent_of_batching() {
    let requests = mixed_length_requests();
    for family in FAMILIES {
        let expected = generate_batch(&load_baseline(family), &requests);
        // With `max_batch` = 3, requests join a batch that is already decoding.
        for (max_batch, threads) in [(3, 1), (8, 2)] {
            let engine = load_with(fixture(family), |options| {
                (options.max_batch, options.threads) = (Some(max_batch), Some(threads))
            });
            assert_all_agree(&generate_batch(&engine, &requests), &expected, &format!("{family} by {max_batch}"));
        }
    }
}

#[test]
fn output_is_independent_of_prefill_chunk_and_page_size() {
    let requests = mixed_length_requests();
    for family in FAMILIES {
        let expected = generate_batch(&load_baseline(family), &requests);
        for sizes in [(1, 16), (7, 48), (32, 32)] {
            let engine = load_with(fixture(family), |options| (options.prefill_chunk, options.page_size) = sizes);
            assert_all_agree(&generate_batch(&engine, &requests), &expected, &format!("{family} with {sizes:?}"));
        }
    }
}

#[test]
fn prefix_cache_hit_is_counted_and_preserves_output() {
    let first = random_tokens(1, 70);
    for family in ["llama", "qwen2", "qwen3"] {
        let (baseline, engine) = (load_baseline(family), load_model(fixture(family)));
        let reply = generate_ids(&engine, greedy(&first, 30));
        for (case, prompt, cached) in [
            ("the same prompt", first.clone(), 64),
            ("full pages, whose last token must be run again", first[..64].to_vec(), 48),
            ("a fork inside a page", [&first[..40], &random_tokens(2, 20)].concat(), 32),
            ("the next turn", [&first[..], &reply, &[1, 2, 3]].concat(), 96),
            ("the same pages after another start", [&random_tokens(3, 16), &first[16..]].concat(), 0),
            ("the same pages at other positions", first[16..].to_vec(), 0),
        ] {
            let [actual, expected] = [&engine, &baseline].map(|engine| generate(engine, greedy(&prompt, 8)));
            assert_eq!((actual.finish.usage.cached_tokens, expected.finish.usage.cached_tokens), (cached, 0), "{case}");
            assert_agree(&actual.tokens, &expected.tokens, &format!("{family}, {case}"));
        }
    }
}

#[test]
fn batched_requests_compute_shared_prefix_once() {
    let prefix = random_tokens(0, 100);
    let requests = [1, 2, 3].map(|seed| greedy(&[&prefix[..], &random_tokens(seed, 5)].concat(), 10));
    let actual = generate_batch(&load_model(TINY_MODEL), &requests);
    assert_eq!(actual.iter().map(|output| output.finish.usage.cached_tokens).collect::<Vec<_>>(), [0, 96, 96]);
    assert_all_agree(&actual, &generate_batch(&load_baseline("llama"), &requests), "a shared prefix");
}

#[test]
fn preemption_preserves_output() {
    for family in FAMILIES {
        let load_small_cache = |reuse| {
            load_with(fixture(family), |options| {
                (options.cache_mib, options.max_seq, options.max_batch) = (Some(1), Some(128), Some(64));
                options.prefix_reuse = reuse;
            })
        };
        let engines = [load_small_cache(true), load_small_cache(false)];
        // Each prompt takes five pages and they fill the cache, but each completion takes two more.
        let count = engines[0].stats().pages_total as u64 / 5;
        let requests: Vec<Request> = (0..count).map(|seed| sampled_if_odd(seed, 75, 30)).collect();
        let expected = generate_batch(&load_baseline(family), &requests);
        for engine in engines {
            assert_all_agree(&generate_batch(&engine, &requests), &expected, family);
            let stats = engine.stats();
            assert!(stats.preemptions > 0 && stats.pages_in_use == 0 && stats.states_in_use == 0, "{stats:?}");
            assert!(stats.states_total > 0 || stats.peak_cache_bytes <= 1 << 20, "{stats:?}");
        }
    }
}

/// A small `top_k` makes it unlikely that rounding error changes the sampled token.
fn sampled_if_odd(seed: u64, prompt: usize, count: usize) -> Request {
    set_sampling(greedy(&random_tokens(seed, prompt), count), (seed % 2) as f32, Some(3), Some(seed))
}

#[test]
fn threads_sharing_an_engine_get_their_own_outputs() {
    let requests: Vec<Request> = (0..6).map(|seed| sampled_if_odd(seed, 20, 20)).collect();
    let engine = load_with(TINY_MODEL, |options| options.max_batch = Some(4));
    let threads: Vec<_> = (requests.iter())
        .map(|request| (engine.clone(), request.clone()))
        .map(|(engine, request)| std::thread::spawn(move || generate(&engine, request)))
        .collect();
    let actual: Vec<Completion> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    assert_all_agree(&actual, &generate_batch(&load_baseline("llama"), &requests), "threads");
}

#[test]
fn prompt_logprobs_match_decode_logprobs() {
    let prompt = random_tokens(4, 20);
    for family in FAMILIES {
        let engine = load_with(fixture(family), |options| options.prefill_chunk = 11);
        let decoded = generate(&engine, greedy(&prompt, 30)).tokens;
        let sequence = [prompt.clone(), token_ids(&decoded)].concat();
        let scored = generate(&engine, configure(greedy(&sequence, 0), |request| request.prompt_logprobs = true));
        assert_eq!((token_ids(&scored.prompt_logprobs), scored.prompt_logprobs[0].logprob), (sequence, None));
        assert_eq!((scored.tokens.len(), scored.finish.usage.cached_tokens), (0, 0));
        assert_agree(&scored.prompt_logprobs[prompt.len()..], &decoded, family);
    }
}
