//! Loading, queueing, reading and cancelling.

use std::future::Future;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};

use futures_util::TryStreamExt;
use metainfer_core::model::Progress;
use metainfer_core::{Chunk, Generation, Precision};

use super::*;

/// So many tokens take hours, so a request of this length ends only by being cancelled.
const ENDLESS: usize = 1_000_000;

fn load_long_context(max_batch: usize, max_queue: usize) -> Engine {
    let directory = copy_tiny_with_config(json!({"max_position_embeddings": ENDLESS + 16}));
    load_with(directory.path(), |options| {
        (options.max_seq, options.max_batch, options.max_queue) = (Some(ENDLESS + 16), Some(max_batch), max_queue);
        options.prefill_chunk = 32;
    })
}

fn start_endless(engine: &Engine) -> Generation {
    engine.generate(greedy(&[1, 2, 3], ENDLESS)).unwrap()
}

fn wait_until_idle(engine: &Engine) {
    wait_until("the engine is idle", || {
        let stats = engine.stats();
        (stats.running, stats.queued, stats.pages_in_use) == (0, 0, 0)
    });
}

#[test]
fn dropping_a_stream_cancels_it_and_frees_its_pages() {
    let engine = load_long_context(2, 0);
    let mut generation = start_endless(&engine);
    assert_eq!(generation.by_ref().take(40).map(Result::unwrap).count(), 40);
    let stats = engine.stats();
    assert!(stats.running == 1 && stats.pages_in_use >= 3, "{stats:?}");
    drop(generation);
    wait_until_idle(&engine);
}

#[test]
fn stream_dropped_during_prefill_frees_pages_and_leaves_valid_prefix() {
    let (engine, prompt) = (load_long_context(1, 0), random_tokens(0, ENDLESS));
    let generation = engine.generate(greedy(&prompt, 1)).unwrap();
    wait_until("some of the prompt is read", || engine.stats().pages_in_use > 4);
    drop(generation);
    let follow_up = generate(&engine, greedy(&prompt[..70], 8));
    assert_eq!((follow_up.finish.usage.cached_tokens, engine.stats().pages_in_use), (64, 0));
    let expected = generate(&load_model(TINY_MODEL), greedy(&prompt[..70], 8));
    assert_agree(&follow_up.tokens, &expected.tokens, "the follow-up request");
}

#[test]
fn full_queue_rejects_until_a_request_leaves() {
    let engine = load_long_context(1, 2);
    let (running, waiting) = (start_endless(&engine), start_endless(&engine));
    let short = || greedy(&[4], 2);
    assert_eq!(engine.generate_all(vec![short(), short()]).unwrap_err(), RequestError::QueueFull);
    let last = engine.generate(short()).unwrap();
    assert_eq!(engine.generate(short()).unwrap_err(), RequestError::QueueFull);
    wait_until("one runs and two wait", || engine.stats().running == 1 && engine.stats().queued == 2);

    drop(waiting);
    let replacement = engine.generate(short()).unwrap();
    drop(running);
    assert_eq!([last, replacement].map(|generation| generation.wait().unwrap().tokens.len()), [2, 2]);
    wait_until_idle(&engine);
}

#[test]
fn unread_stream_blocks_nothing_and_loses_no_tokens() {
    let engine = load_with(TINY_MODEL, |options| options.max_batch = Some(1));
    let unread = engine.generate(greedy(&[1], 300)).unwrap();
    assert_eq!(generate(&engine, greedy(&[2], 3)).tokens.len(), 3);
    assert_eq!(unread.wait().unwrap().tokens.len(), 300);
}

#[test]
fn generation_outlives_engine_handle() {
    let generation = load_model(TINY_MODEL).generate(greedy(&[1], 50)).unwrap();
    assert_eq!(generation.wait().unwrap().tokens.len(), 50);
}

/// A minimal executor, to show that the engine needs no particular one.
fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (waker, mut future) = (Waker::from(Arc::new(Unpark(thread::current()))), pin!(future));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => thread::park(),
        }
    }
}

#[test]
fn async_and_blocking_readers_agree() {
    let engine = load_model(TINY_MODEL);
    let start = || engine.generate(greedy(&[1, 2], 30)).unwrap();
    let expected = start().wait().unwrap();
    assert_eq!(block_on(start().complete()).unwrap(), expected);
    let chunks: Vec<Chunk> = block_on(start().into_stream().try_collect()).unwrap();
    let streamed_ids: Vec<u32> = chunks.iter().flat_map(|chunk| token_ids(&chunk.tokens)).collect();
    assert_eq!(streamed_ids, token_ids(&expected.tokens));
}

#[tokio::test]
async fn blocking_inside_a_tokio_runtime_does_not_panic() {
    assert_eq!(generate(&load_model(TINY_MODEL), greedy(&[1], 5)).tokens.len(), 5);
}

#[test]
fn loading_reports_progress_and_resolves_defaults() {
    let mut events = Vec::new();
    let engine = Engine::load_with_progress(TINY_MODEL, &EngineOptions::default(), |event| events.push(event));
    assert!(matches!(events.last(), Some(Progress::Weights { done, total, .. }) if done == total), "{events:?}");
    let info = engine.unwrap().info().clone();
    assert_eq!((info.recipe.as_str(), info.precision, info.device), ("llama", Precision::Bf16, Device::Cpu));
    assert_eq!((info.max_batch, info.max_seq, info.vocabulary), (16, 1024, 288));
}

#[test]
fn every_precision_generates_and_lower_precision_uses_less_memory() {
    let bytes = [Precision::F32, Precision::F16, Precision::Bf16, Precision::Int8, Precision::Int4].map(|precision| {
        let engine = load_with(TINY_MODEL, |options| options.precision = precision);
        assert_eq!((engine.info().precision, generate(&engine, greedy(&[1, 2, 3], 20)).tokens.len()), (precision, 20));
        engine.info().weight_bytes
    });
    assert!(bytes[0] > bytes[1] && bytes[1] == bytes[2] && bytes[2] > bytes[3] && bytes[3] > bytes[4], "{bytes:?}");
}

#[test]
fn progress_is_monotonic_across_both_int4_passes() {
    let steps = |precision| {
        let (mut options, mut steps) = (EngineOptions::default(), Vec::new());
        options.precision = precision;
        let record = |event| match event {
            Progress::Weights { done, total, .. } => steps.push((done, total)),
            other => panic!("{other:?}"),
        };
        Engine::load_with_progress(TINY_MODEL, &options, record).unwrap();
        steps
    };
    let (layers, steps) = (steps(Precision::Int8)[0].1, steps(Precision::Int4));
    assert_eq!(steps, (0..=2 * layers).map(|done| (done, 2 * layers)).collect::<Vec<_>>());
}
