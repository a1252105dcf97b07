//! Prefix reuse for a model with linear attention, which can resume only from a state snapshot.

use metainfer_core::Prompt;

use super::*;

/// An engine with the defaults, and a baseline without caching or speculation.
struct EnginePair {
    engine: Engine,
    baseline: Engine,
}

impl EnginePair {
    fn new() -> Self {
        Self { engine: load_model(fixture("qwen3_5_text")), baseline: load_baseline("qwen3_5_text") }
    }

    /// Checks the completions against the baseline's.
    #[track_caller]
    fn generate_checked(&self, requests: &[Request]) -> Vec<Completion> {
        let actual = generate_batch(&self.engine, requests);
        assert_all_agree(&actual, &generate_batch(&self.baseline, requests), "with saved states");
        actual
    }

    #[track_caller]
    fn count_cached(&self, requests: &[Request]) -> Vec<usize> {
        self.generate_checked(requests).iter().map(|output| output.finish.usage.cached_tokens).collect()
    }
}

fn chat(messages: &[Message]) -> Request {
    configure(greedy(&[], 8), |request| request.prompt = Prompt::Chat(messages.to_vec()))
}

fn extend_prompt(start: &[u32], seed: u64, count: usize) -> Request {
    greedy(&[start, &random_tokens(seed, count)].concat(), 8)
}

#[test]
fn prefill_resumes_from_last_state_snapshot_in_prefix() {
    let (pair, first) = (EnginePair::new(), random_tokens(1, 70));
    let reply = token_ids(&pair.generate_checked(&[greedy(&first, 30)])[0].tokens);
    for (case, request, cached) in [
        ("the same prompt", greedy(&first, 8), 64),
        ("the next turn", extend_prompt(&[&first[..], &reply].concat(), 2, 3), 96),
        ("a fork without a snapshot", extend_prompt(&first[..40], 3, 20), 0),
        ("that fork again", extend_prompt(&first[..40], 4, 20), 32),
        ("full pages, whose last token must be run again", greedy(&first[..64], 8), 32),
        ("the same pages after another start", greedy(&[&random_tokens(5, 16), &first[16..]].concat(), 8), 0),
    ] {
        assert_eq!(pair.count_cached(&[request]), [cached], "{case}");
    }
}

#[test]
fn system_prompt_is_computed_once() {
    let (pair, system) = (EnginePair::new(), Message::system("Be brief. ".repeat(10)));
    let ask = |question: &str| pair.count_cached(&[chat(&[system.clone(), Message::user(question.repeat(10))])])[0];
    // The second saves a state where it diverges from the first: after the user message's header.
    assert_eq!(["Why? ", "How? ", "Who? "].map(ask), [0, 96, 112]);
}

#[test]
fn next_turn_reuses_messages_before_rewritten_reply() {
    let pair = EnginePair::new();
    let mut messages = vec![Message::user("?".repeat(56))];
    for expected in [0, 48, 96] {
        assert_eq!(pair.count_cached(&[chat(&messages)]), [expected]);
        messages.extend([Message::assistant("Something else."), Message::user("And then?")]);
    }
}

#[test]
fn second_question_reuses_part_of_long_document() {
    let (pair, text) = (EnginePair::new(), random_tokens(0, 400));
    assert_eq!([1, 2].map(|seed| pair.count_cached(&[extend_prompt(&text, seed, 40)])[0]), [0, 176]);
}

#[test]
fn batched_choices_and_prompts_compute_shared_prefix_once() {
    let prefix = random_tokens(0, 100);
    let choice = |seed| set_sampling(greedy(&prefix, 20), 1.0, Some(3), Some(seed));
    assert_eq!(EnginePair::new().count_cached(&[1, 2, 3].map(choice)), [0, 96, 96]);
    assert_eq!(EnginePair::new().count_cached(&[1, 2, 3].map(|seed| extend_prompt(&prefix, seed, 40))), [0, 96, 96]);
}

#[test]
fn cancelled_request_frees_and_resets_its_state_slot() {
    let (pair, prompt) = (EnginePair::new(), random_tokens(0, 40));
    let mut cancelled = pair.engine.generate(greedy(&prompt, 900)).unwrap();
    cancelled.next().unwrap().unwrap();
    drop(cancelled);
    wait_until("the slot is free", || pair.engine.stats().states_in_use == 0);
    assert_eq!(pair.count_cached(&[extend_prompt(&[], 1, 5), greedy(&prompt, 8)]), [0, 32]);
}

#[test]
fn state_snapshots_are_counted_and_evicted_at_capacity() {
    let pair = EnginePair::new();
    let requests: Vec<Request> = (0..100).map(|seed| greedy(&random_tokens(seed, 17), 1)).collect();
    for request in &requests {
        generate(&pair.engine, request.clone());
    }
    let stats = pair.engine.stats();
    assert_eq!((stats.states_in_use, stats.states_saved, stats.states_total), (0, 16 + 64, 16 + 1 + 64));
    // Three layers, each with a state of 10 by 18 for six heads.
    assert!(stats.peak_cache_bytes > stats.states_total * 3 * 6 * 10 * 18 * size_of::<f32>(), "{stats:?}");
    assert_eq!(pair.count_cached(&[requests[99].clone(), requests[0].clone()]), [16, 0]);
    assert_eq!((pair.baseline.stats().states_saved, pair.baseline.stats().states_total), (0, 1));
}
