//! Device sampling and overlapped steps give the same chunks as host sampling.

use serde_json::json;

use super::fake_device::{BLOCK_SIZE, FakeModel, InjectedFault, Operation};
use super::*;
use crate::speculative::count_max_replayed_tokens;
use crate::{Message, Sampling};

const MAX_SEQ: usize = 128;

#[derive(Clone, Copy, Debug)]
struct Scenario {
    samples_on_device: bool,
    max_batch: usize,
    block_count: usize,
    has_state: bool,
    max_draft_tokens: usize,
    has_draft_model: bool,
    cycle_logit: f32,
}

const PLAIN: Scenario = Scenario {
    samples_on_device: true,
    max_batch: 3,
    block_count: 64,
    has_state: false,
    max_draft_tokens: 0,
    has_draft_model: false,
    cycle_logit: 0.0,
};
const REPETITIVE: Scenario = Scenario { max_draft_tokens: 7, cycle_logit: 7.0, ..PLAIN };

impl Scenario {
    fn create_harness(self) -> Harness<FakeModel> {
        let Self { samples_on_device, max_batch, block_count, has_state, max_draft_tokens, cycle_logit, .. } = self;
        let limits = SchedulerLimits { max_batch, max_batched_tokens: 16, max_cached_blocks: block_count };
        let max_step_tokens =
            limits.count_max_step_tokens(if has_state { count_max_replayed_tokens(max_draft_tokens) } else { 0 });
        let create_model =
            || FakeModel { samples_on_device, has_state, cycle_logit, max_step_tokens, ..FakeModel::default() };
        let state_slot_count = if has_state { max_batch + 5 } else { 0 };
        let cache = KvCacheShape { page_count: block_count, page_tokens: BLOCK_SIZE, state_slot_count };
        let draft_limits =
            DraftModelLimits { cache, max_sequences: 2, max_seq: MAX_SEQ, max_batched_tokens: 16, ..DRAFT_LIMITS };
        let draft = self.has_draft_model.then(|| DraftModelProposer::new(create_model(), draft_limits));
        let mut speculator = Speculator::new(max_draft_tokens, draft);
        speculator.ignores_step_times = true;
        let worker = Worker::new(create_model(), Scheduler::new(limits, cache), speculator, 1, 1);
        let input_processor = InputProcessor { max_seq: MAX_SEQ, ..create_input_processor() };
        Harness { worker, input_processor, channels: OutputChannels::new(256) }
    }

    /// The chunks of each request when it runs alone on the host, without speculation or a cached prefix.
    fn compute_expected(self, requests: &[Request]) -> Vec<Vec<Chunk>> {
        let mut harness = Self { samples_on_device: false, max_batch: 1, max_draft_tokens: 0, ..self }.create_harness();
        harness.input_processor.prefix_reuse = false;
        run_requests(&mut harness, requests)
    }

    /// Runs `requests` together, then continuations of them that reuse their blocks and states.
    fn assert_matches_host(self, requests: &[Request]) -> Harness<FakeModel> {
        let (mut harness, expected) = (self.create_harness(), self.compute_expected(requests));
        assert_eq!(run_requests(&mut harness, requests), expected, "{self:?}");
        let continuations: Vec<Request> = (requests.iter().zip(&expected))
            .map(|(request, chunks)| {
                let mut tokens =
                    harness.input_processor.create_jobs(std::slice::from_ref(request)).unwrap().remove(0).spec.tokens;
                tokens.extend(chunks.iter().flat_map(|chunk| &chunk.tokens).map(|token| token.id).chain([1, 2]));
                Request { max_tokens: Some(3), logprobs: Some(1), ..create_greedy_request(tokens) }
            })
            .collect();
        assert_eq!(run_requests(&mut harness, &continuations), self.compute_expected(&continuations), "{self:?}");
        harness
    }
}

fn run_requests(harness: &mut Harness<FakeModel>, requests: &[Request]) -> Vec<Vec<Chunk>> {
    let generations: Vec<_> = requests.iter().map(|request| harness.submit(request.clone())).collect();
    harness.run_to_completion();
    assert!(harness.worker.model.uncollected_steps.is_empty());
    generations.into_iter().map(read_chunks).collect()
}

/// Without the count of cached tokens, which depends on the other requests.
fn read_chunks(generation: Generation) -> Vec<Chunk> {
    let mut chunks: Vec<Chunk> = generation.map(Result::unwrap).collect();
    chunks.last_mut().unwrap().finish.as_mut().unwrap().usage.cached_tokens = 0;
    chunks
}

fn create_greedy_request(prompt: impl Into<Vec<u32>>) -> Request {
    let sampling = Sampling { temperature: Some(0.0), repetition_penalty: Some(1.0), ..Sampling::default() };
    Request { sampling, max_tokens: Some(60), ignore_eos: true, ..Request::tokens(prompt) }
}

/// Random combinations of all sampling parameters, stop conditions and log-probabilities, with shared prefixes.
fn create_random_requests(seed: u64, count: usize) -> Vec<Request> {
    let mut random = fastrand::Rng::with_seed(seed);
    let create_request = |_| {
        let prompt: Vec<u32> = (0..random.u32(1..40)).chain([random.u32(..4)]).collect();
        let sampling = Sampling {
            temperature: random.choice([0.0, 0.6, 1.0]),
            top_k: random.choice([0, 1, 12, usize::MAX]),
            top_p: random.choice([1.0, 0.8]),
            min_p: random.choice([0.0, 0.2]),
            repetition_penalty: random.choice([1.0, 1.0, 1.2]),
            presence_penalty: random.choice([0.0, 0.0, 0.4]),
            frequency_penalty: random.choice([0.0, 0.0, 0.3]),
            logit_bias: random.bool().then_some((END, 1.0)).into_iter().collect(),
            seed: Some(random.u64(..)),
        };
        Request {
            sampling,
            max_tokens: random.choice([0, 1, 2, 17, 50, 70, 70]),
            stop: random.bool().then(|| random.lowercase().to_string()).into_iter().collect(),
            ignore_eos: random.bool(),
            logprobs: random.choice([None, Some(0), Some(3)]).flatten(),
            prompt_logprobs: random.u32(..5) == 0,
            ..Request::tokens(prompt)
        }
    };
    (0..count).map(create_request).collect()
}

#[test]
fn overlapped_steps_match_the_host_with_stops_penalties_preemption_and_recurrent_state() {
    for has_state in [false, true] {
        for block_count in [64, 9] {
            let mut harness =
                Scenario { has_state, block_count, ..PLAIN }.assert_matches_host(&create_random_requests(1, 40));
            assert_eq!(harness.step().preemptions > 0, block_count == 9);
            let FakeModel { overlapped_step_count, step_count, .. } = harness.worker.model;
            assert!(3 * overlapped_step_count > step_count, "{overlapped_step_count} of {step_count}");
        }
    }
}

#[test]
fn speculation_matches_the_host_and_alternates_with_overlap() {
    for (has_state, has_draft_model) in [(false, false), (true, false), (false, true), (true, true)] {
        let scenario = Scenario { has_state, has_draft_model, block_count: 12, ..REPETITIVE };
        let mut harness = scenario.assert_matches_host(&create_random_requests(2, 30));
        let (draft_count, accepted_count) = harness.count_drafted_and_accepted();
        assert!(0 < accepted_count && accepted_count < draft_count, "{scenario:?}");
        assert!(has_draft_model || harness.worker.model.overlapped_step_count > 0, "{scenario:?}");
    }
}

#[test]
fn every_plain_decode_step_is_overlapped_even_while_a_request_waits_for_a_full_batch() {
    let mut harness = Scenario { max_batch: 1, max_draft_tokens: 7, ..PLAIN }.create_harness();
    run_requests(&mut harness, &[create_greedy_request([1]), create_greedy_request([2])]);
    // Only each request's prefill and first decode are submitted to an idle device.
    assert_eq!((harness.worker.model.step_count, harness.worker.model.overlapped_step_count), (2 * 60, 2 * 58));
}

#[test]
fn ngram_speculation_starts_from_overlapped_steps() {
    let mut harness = REPETITIVE.create_harness();
    run_requests(&mut harness, &[create_greedy_request([1])]);
    assert!(harness.worker.model.overlapped_step_count > 0);
    assert!(harness.count_drafted_and_accepted().1 >= 20);
}

#[test]
fn a_batch_beyond_the_chained_row_limit_is_not_overlapped() {
    let max_batch = metainfer_compute::MAX_CHAINED_ROWS + 1;
    let mut harness = Scenario { max_batch, block_count: 2 * max_batch, ..PLAIN }.create_harness();
    let request = |token| Request { max_tokens: Some(8), ..create_greedy_request([token]) };
    run_requests(&mut harness, &(0..max_batch as u32).map(request).collect::<Vec<_>>());
    assert_eq!((harness.worker.model.step_count, harness.worker.model.overlapped_step_count), (8, 0));
}

#[test]
fn grammar_masks_apply_to_draft_rows() {
    let schema = json!({"type": "object", "properties": {"a": {"type": "string", "maxLength": 40}}, "required": ["a"],
        "additionalProperties": false});
    let requests: Vec<Request> = (create_random_requests(3, 12).into_iter())
        .map(|request| Request { json_schema: Some(schema.clone()), ignore_eos: false, ..request })
        .collect();
    for has_draft_model in [false, true] {
        let mut harness = Scenario { has_draft_model, max_batch: 2, ..REPETITIVE }.assert_matches_host(&requests);
        assert!(harness.count_drafted_and_accepted().1 > 0);
    }
}

#[test]
fn min_tokens_allowed_tokens_and_thinking_budgets_match_the_host_with_overlap_and_drafts() {
    let requests = (0..9).map(|index| {
        let mut request = Request { ignore_eos: false, max_tokens: Some(30), ..create_greedy_request([index as u32]) };
        match index % 3 {
            0 => {
                request.min_tokens = 11 + index;
                request.sampling.logit_bias = [(END, 100.0)].into();
            }
            1 => request.allowed_token_ids = Some((1..20).collect()),
            _ => {
                request.prompt = crate::Prompt::Chat(vec![Message::system(""), Message::assistant("<think>")]);
                (request.continue_final_message, request.ignore_eos) = (true, true);
                request.thinking_token_budget = Some(7 + index);
            }
        }
        request
    });
    let requests: Vec<Request> = requests.collect();
    let tokenizer = create_input_processor().tokenizer;
    for (request, chunks) in requests.iter().zip(REPETITIVE.compute_expected(&requests)) {
        let ids: Vec<u32> = chunks.iter().map(|chunk| chunk.tokens[0].id).collect();
        match (request.thinking_token_budget, &request.allowed_token_ids) {
            (Some(budget), _) => assert!(tokenizer.decode(&ids[budget..]).unwrap().starts_with("</think>"), "{ids:?}"),
            (_, Some(allowed)) => assert!(ids.len() == 30 && ids.iter().all(|id| allowed.contains(id)), "{ids:?}"),
            _ => assert_eq!(ids.iter().position(|&id| id == END), Some(request.min_tokens)),
        }
    }
    let overlapping = Scenario { max_draft_tokens: 0, ..REPETITIVE }.assert_matches_host(&requests);
    assert!(overlapping.worker.model.overlapped_step_count > 0);
    let mut drafting = Scenario { has_draft_model: true, ..REPETITIVE }.assert_matches_host(&requests);
    assert!(drafting.count_drafted_and_accepted().1 > 0);
}

#[test]
fn a_cancellation_or_an_arrival_during_an_overlapped_step_changes_no_other_output() {
    let requests = [1, 2, 3, 4].map(|token| create_greedy_request([token; 5]));
    for has_state in [false, true] {
        let scenario = Scenario { has_state, ..PLAIN };
        let expected = scenario.compute_expected(&requests);
        for step_count in 3..20 {
            let mut harness = scenario.create_harness();
            let [cancelled, second, third] = [0, 1, 2].map(|index| harness.submit(requests[index].clone()));
            (0..step_count).for_each(|_| _ = harness.step());
            assert!(has_state || harness.worker.chained_step.is_some());
            drop(cancelled);
            (0..2).for_each(|_| _ = harness.step());
            let late = harness.submit(requests[3].clone());
            harness.step();
            assert_eq!(harness.step().running, 3);
            harness.run_to_completion();
            assert_eq!([second, third, late].map(read_chunks), expected[1..]);
            assert_eq!(run_requests(&mut harness, &requests[..1]), expected[..1]);
        }
    }
}

#[test]
fn a_failed_submit_or_collect_ends_only_the_requests_in_flight() {
    let scenario = Scenario { max_batch: 1, has_state: true, ..PLAIN };
    let request = create_greedy_request([1; 10]);
    let expected = scenario.compute_expected(std::slice::from_ref(&request));
    for operation in [Operation::Submit, Operation::Collect] {
        for (successful_call_count, is_panic) in (0..10).flat_map(|count| [(count, false), (count, true)]) {
            let mut harness = scenario.create_harness();
            harness.worker.model.fault = Some(InjectedFault { operation, successful_call_count, is_panic });
            let [in_flight, queued] = [(); 2].map(|()| harness.submit(request.clone()));
            harness.run_to_completion();
            assert!(matches!(in_flight.wait(), Err(GenerationError::Step(message)) if message.contains("injected")));
            assert_eq!(read_chunks(queued), expected[0]);
        }
    }
}
