//! Steps the worker manually on a model with scripted outputs and failures.

mod device_sampling;
mod fake_device;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;

use metainfer_compute::{ComputeError, KvCacheShape, Logits, Segment};
use metainfer_model::ModelDirectory;
use metainfer_test_support::fixture;

use super::*;
use crate::generation::OutputChannels;
use crate::input_processor::InputProcessor;
use crate::scheduler::SchedulerLimits;
use crate::speculative::{DecodeSequence, DraftModelLimits, DraftModelProposer};
use crate::{FinishReason, Generation, Request};

const VOCABULARY: usize = 288;
const END: u32 = 258;
const ERROR_TOKEN: u32 = 280;
const PANIC_TOKEN: u32 = 281;
const NAN_TOKEN: u32 = 282;
const DRAFT_LIMITS: DraftModelLimits = DraftModelLimits {
    cache: KvCacheShape { page_count: 16, page_tokens: 16, state_slot_count: 2 },
    max_cached_blocks: 0,
    max_sequences: 1,
    max_seq: 64,
    max_batched_tokens: 8,
    prefix_reuse: true,
    vocabulary: VOCABULARY,
};

/// Follows each token with the one after it in `script`, or else with itself.
struct ScriptedModel {
    script: Vec<u32>,
    /// The tokens that each slot of recurrent state has consumed.
    states: HashMap<u32, Vec<u32>>,
    failing_copies: usize,
}

impl ScriptedModel {
    fn new(script: Vec<u32>) -> Self {
        Self { script, states: HashMap::new(), failing_copies: 0 }
    }
}

impl ModelRunner for ScriptedModel {
    fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<(), ComputeError> {
        for (index, segment) in segments.iter().enumerate() {
            let state = self.states.entry(segment.state_slot).or_default();
            if segment.start_position == 0 {
                state.clear();
            }
            assert_eq!(state.len(), segment.start_position, "the slot holds another state");
            state.extend(segment.tokens);
            for (offset, &token) in segment.tokens.iter().enumerate().skip(segment.tokens.len() - segment.logit_count) {
                let next = self.script.windows(2).find(|pair| pair[0] == token).map_or(token, |pair| pair[1]);
                let mut values = [0.0; VOCABULARY];
                values[next as usize] = match token {
                    ERROR_TOKEN => return Err(ComputeError::Invalid("scripted failure".into())),
                    PANIC_TOKEN => panic!("scripted panic"),
                    NAN_TOKEN => f32::NAN,
                    _ => 50.0,
                };
                receive(Logits { segment: index, position: segment.start_position + offset, values: &mut values });
            }
        }
        Ok(())
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<(), ComputeError> {
        if self.failing_copies > 0 {
            self.failing_copies -= 1;
            return Err(ComputeError::Invalid("scripted failure".into()));
        }
        self.states.insert(to, self.states[&from].clone());
        Ok(())
    }
}

struct Harness<M = ScriptedModel> {
    worker: Worker<M>,
    input_processor: InputProcessor,
    channels: OutputChannels,
}

fn create_input_processor() -> InputProcessor {
    let ModelDirectory { tokenizer, template, sampling, .. } = ModelDirectory::open(&fixture("qwen2")).unwrap();
    InputProcessor {
        tokenizer,
        template,
        end_tokens: [END].into(),
        sampling,
        vocabulary: VOCABULARY,
        max_seq: 64,
        prefix_reuse: true,
        grammar_vocabulary: Default::default(),
    }
}

impl Harness {
    /// Runs two requests at once, in steps of 8 tokens. The model generates `script`, then the end token.
    fn new(script: &str) -> Self {
        let input_processor = create_input_processor();
        let script = input_processor.tokenizer.encode(script).unwrap().into_iter().chain([END]).collect();
        let limits = SchedulerLimits { max_batch: 2, max_batched_tokens: 8, max_cached_blocks: 16 };
        let scheduler = Scheduler::new(limits, KvCacheShape { page_count: 16, page_tokens: 16, state_slot_count: 6 });
        let worker = Worker::new(ScriptedModel::new(script), scheduler, Speculator::new(0, None), 1, 100);
        Self { worker, input_processor, channels: OutputChannels::new(4) }
    }

    /// With the n-gram proposer, and with a draft model if `draft` has a script for one.
    fn with_speculation(script: &str, draft: Option<Vec<u32>>) -> Self {
        let mut harness = Self::new(script);
        let draft = draft.map(|script| DraftModelProposer::new(ScriptedModel::new(script), DRAFT_LIMITS));
        harness.worker.speculator = Speculator::new(7, draft);
        harness
    }
}

impl<M: ModelRunner> Harness<M> {
    fn tokenize(&self, text: &str) -> Vec<u32> {
        self.input_processor.tokenizer.encode(text).unwrap()
    }

    fn count_drafted_and_accepted(&mut self) -> (u64, u64) {
        let stats = self.step();
        (stats.guessed_tokens, stats.accepted_tokens)
    }

    fn submit(&mut self, request: Request) -> Generation {
        let job = self.input_processor.create_jobs(&[request]).unwrap().remove(0);
        let (sender, generation) = self.channels.open(vec![job.spec.tokens.clone()]).unwrap().remove(0);
        self.worker.accept(vec![(job, sender)]);
        generation
    }

    fn step(&mut self) -> EngineStats {
        self.worker.step();
        *self.worker.stats.lock().unwrap()
    }

    fn run_to_completion(&mut self) {
        while !self.worker.requests.is_empty() {
            self.step();
        }
        let stats = self.step();
        assert_eq!((stats.pages_in_use, stats.states_in_use, self.channels.open_count()), (0, 0, 0));
    }

    fn run_request(&mut self, request: Request) -> Generation {
        let generation = self.submit(request);
        self.run_to_completion();
        generation
    }

    /// The text of each chunk, and the finish reason.
    fn generate(&mut self, request: Request) -> (Vec<String>, FinishReason) {
        let chunks: Vec<Chunk> = self.run_request(request).map(Result::unwrap).collect();
        let reason = chunks.last().unwrap().finish.clone().unwrap().reason;
        (chunks.into_iter().map(|chunk| chunk.text).collect(), reason)
    }
}

fn create_stop_request(stop: &str) -> Request {
    Request { stop: vec![stop.into()], ..Request::text(">") }
}

#[test]
fn partial_characters_and_the_end_token_are_not_emitted() {
    let (texts, reason) = Harness::new(">a中b").generate(Request::text(">"));
    assert_eq!(texts, ["a", "", "", "中", "b", ""]);
    assert_eq!(reason, FinishReason::EndToken);
}

#[test]
fn no_part_of_a_stop_string_is_emitted() {
    let (texts, reason) = Harness::new(">abéde").generate(create_stop_request("béd"));
    assert_eq!(texts, ["a", "", "", "", ""]);
    assert_eq!(reason, FinishReason::StopString("béd".into()));
}

#[test]
fn buffered_text_is_flushed_on_other_finish_reasons() {
    let mut harness = Harness::new(">abc");
    assert_eq!(harness.generate(create_stop_request("bcd")).0, ["a", "", "", "bc"]);
    let (texts, reason) = harness.generate(Request { max_tokens: Some(2), ..create_stop_request("bc") });
    assert_eq!((texts.concat(), reason), ("ab".into(), FinishReason::Length));
}

#[test]
fn stop_string_on_the_last_token_overrides_the_length_limit() {
    let (texts, reason) = Harness::new(">abc").generate(Request { max_tokens: Some(3), ..create_stop_request("bc") });
    assert_eq!((texts.concat(), reason), ("a".into(), FinishReason::StopString("bc".into())));
}

#[test]
fn ignore_eos_generates_until_the_context_is_full() {
    let (texts, reason) = Harness::new(">a").generate(Request { ignore_eos: true, ..Request::text(">") });
    assert_eq!((texts.len(), texts.concat(), reason), (63, "a".into(), FinishReason::Length));
}

#[test]
fn failed_or_panicking_step_ends_only_its_own_requests() {
    for (token, message) in [(ERROR_TOKEN, "scripted failure"), (PANIC_TOKEN, "scripted panic")] {
        let mut harness = Harness::new(">ok");
        let [other, mut failing, queued] =
            [Request::text(">"), Request::tokens([token]), Request::text(">")].map(|request| harness.submit(request));
        harness.run_to_completion();
        assert!(failing.next().unwrap().unwrap_err().to_string().contains(message));
        assert_eq!(failing.next(), None);
        assert!(matches!(other.wait(), Err(GenerationError::Step(_))));
        assert_eq!(queued.wait().unwrap().text, "ok");
    }
}

#[test]
fn failed_state_copy_ends_its_step_and_is_retried() {
    let mut harness = Harness::new("");
    let request = || Request { max_tokens: Some(1), ..Request::tokens([1; 20]) };
    harness.worker.model.failing_copies = 1;
    let [first, second] = [(); 2].map(|()| harness.run_request(request()).wait());
    assert!(matches!(first, Err(GenerationError::Step(_))));
    assert_eq!(second.unwrap().finish.usage.cached_tokens, 16);
    let stats = harness.step();
    assert_eq!((stats.states_saved, stats.states_total, stats.peak_cache_bytes), (1, 6, 2 + 2 * 100));
}

#[test]
fn nan_logits_end_only_the_affected_request() {
    let mut harness = Harness::new(">ok");
    let [failing, other] = [Request::tokens([NAN_TOKEN]), Request::text(">")].map(|request| harness.submit(request));
    harness.run_to_completion();
    assert_eq!(failing.wait(), Err(GenerationError::NotFinite));
    assert_eq!(other.wait().unwrap().text, "ok");
}

#[test]
fn dropped_request_is_removed_by_the_next_step_in_every_phase() {
    let mut harness = Harness::new("");
    let [decoding, in_prefill, queued, successor] =
        [1, 60, 1, 1].map(|length| harness.submit(Request::tokens(vec![length as u32; length])));
    let load = |stats: EngineStats| (stats.running, stats.queued, stats.pages_in_use);
    assert_eq!(load(harness.step()), (2, 2, 2));
    assert!(harness.channels.open(vec![Vec::new()]).is_none());

    drop(queued);
    assert_eq!(harness.channels.open_count(), 3);
    assert_eq!(load(harness.step()), (2, 1, 2));
    drop(in_prefill);
    assert_eq!(load(harness.step()), (2, 0, 2));
    drop((decoding, successor));
    assert_eq!(load(harness.step()), (0, 0, 0));
}

#[test]
fn worker_drains_requests_and_exits_when_senders_are_dropped() {
    let mut harness = Harness::new(">ok");
    let generation = harness.submit(Request::text(">"));
    let (_, receiver) = mpsc::channel();
    harness.worker.serve(receiver);
    assert_eq!(generation.wait().unwrap().text, "ok");
}

#[test]
fn stop_conditions_apply_within_accepted_draft_tokens() {
    // The n-gram match is already long, so the first decode step has the maximum number of draft tokens.
    let request = || Request::text("0123456789ABCDEFGHIJKLMNOPQRSTUV>abcdefg 0123456789ABCDEFGHIJKLMNOPQRSTUV>");
    for (script, request) in [
        (">abcd", request()),
        (">abcdefg", Request { stop: vec!["cd".into()], ..request() }),
        (">abcdefg", Request { max_tokens: Some(4), logprobs: Some(1), ..request() }),
    ] {
        let mut harnesses = [Harness::new(script), Harness::with_speculation(script, None)];
        let [expected, actual] = harnesses.each_mut().map(|harness| {
            harness.input_processor.max_seq = 128;
            harness.run_request(request.clone()).collect::<Vec<_>>()
        });
        assert_eq!(actual, expected);
        assert!(harnesses[1].count_drafted_and_accepted().1 >= 2, "{script}");
    }
}

#[test]
fn draft_model_recovers_after_a_rejection() {
    let draft = Harness::new("").tokenize(">abXcdefghijk");
    let mut harness = Harness::with_speculation(">abcdefghijk", Some(draft));
    assert_eq!(harness.generate(Request::text("long prompt>")).0.concat(), "abcdefghijk");
    let (draft_token_count, accepted) = harness.count_drafted_and_accepted();
    assert!(accepted >= 2 && draft_token_count > accepted, "{accepted} of {draft_token_count}");
}

#[test]
fn draft_model_failure_does_not_fail_requests() {
    for token in [ERROR_TOKEN, PANIC_TOKEN] {
        let draft = [Harness::new("").tokenize("a"), vec![token]].concat();
        let mut harness = Harness::with_speculation(">abcdef", Some(draft));
        assert_eq!(harness.generate(Request::text(">")).0.concat(), "abcdef");
        assert_eq!(harness.count_drafted_and_accepted(), (0, 0));
    }
}

#[test]
fn always_rejected_draft_model_backs_off() {
    let mut harness = Harness::with_speculation("", Some(Vec::new()));
    harness.worker.model.script = (0..64).collect();
    assert_eq!(harness.generate(Request::tokens([0])).0.len(), 63);
    let (draft_token_count, accepted) = harness.count_drafted_and_accepted();
    assert!(accepted == 0 && (3..50).contains(&draft_token_count), "{accepted} of {draft_token_count}");
}

#[test]
fn draft_model_prefills_in_chunks_and_defers_costly_probes() {
    /// Counts its input tokens.
    struct CountingModel(Arc<AtomicUsize>);
    impl ModelRunner for CountingModel {
        fn run(&mut self, segments: &[Segment<'_>], _: &mut dyn FnMut(Logits<'_>)) -> Result<(), ComputeError> {
            self.0.fetch_add(segments.iter().map(|segment| segment.tokens.len()).sum(), Ordering::SeqCst);
            Ok(())
        }
        fn copy_state(&mut self, _: u32, _: u32) -> Result<(), ComputeError> {
            Ok(())
        }
    }
    let tokens: Vec<u32> = (0..1000).collect();
    let id = SequenceId::default();
    // With this many other rows no draft token is profitable, so only probes run.
    let count_prefilled_tokens = |steps: usize, others: usize| {
        let token_count = Arc::<AtomicUsize>::default();
        let cache = KvCacheShape { page_count: 100, page_tokens: 16, state_slot_count: 0 };
        let limits =
            DraftModelLimits { cache, max_seq: 1600, max_batched_tokens: 256, vocabulary: 1000, ..DRAFT_LIMITS };
        let mut speculator =
            Speculator::new(7, Some(DraftModelProposer::new(CountingModel(token_count.clone()), limits)));
        let sequence =
            DecodeSequence { id, tokens: &tokens, row_count: 1, max_draft_count: 0, replays_on_rejection: false };
        let mut sequences = vec![sequence; 1 + others];
        sequences[0].max_draft_count = 7;
        (0..steps).for_each(|_| _ = speculator.propose(&sequences, 100));
        token_count.load(Ordering::SeqCst)
    };
    assert_eq!([count_prefilled_tokens(3, 0), count_prefilled_tokens(700, 100)], [3 * 32, 0]);
    assert!(count_prefilled_tokens(810, 100) > 0);
}

#[test]
fn generation_fails_when_the_worker_is_dropped() {
    let generation = Harness::new(">ok").submit(Request::text(">"));
    assert_eq!(generation.wait(), Err(GenerationError::Stopped));
}
