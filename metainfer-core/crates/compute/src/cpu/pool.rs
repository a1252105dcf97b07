//! A persistent work-stealing thread pool for the hundreds of short parallel loops in one step.
//!
//! Each thread is assigned a contiguous range of tasks, so that it reads memory sequentially and reuses its own cached
//! results. An idle thread steals the last tasks of the others. The caller waits for tasks, never for a thread, so a
//! parked or descheduled worker delays nothing.

use std::any::Any;
use std::cell::UnsafeCell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, fence};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::memory::{partition_range, prefetch};
use crate::region::CACHE_LINE_BYTES;
use crate::{ComputeError, Result, lock};

/// Spin iterations before a waiting thread yields.
const SPIN_COUNT: usize = 200;
/// How long an idle worker spins before it parks: enough to cover the sampling between two steps.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1);

/// The maximum that a waiting thread prefetches: well within the L2 cache.
const MAX_PREFETCH_BYTES: usize = 256 << 10;
/// Cache lines prefetched between two polls for work.
const PREFETCH_BATCH_LINES: usize = 8;

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Keeps a counter on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Counter(AtomicUsize);

/// One thread's tasks, on a single cache line, since each line takes half a microsecond between sockets.
#[derive(Default)]
#[repr(align(128))]
struct WorkerQueue {
    /// The first unclaimed task in the low half, and their end in the high half.
    unclaimed: AtomicU64,
    /// Written only while no task is unfinished.
    task: UnsafeCell<Option<Task<'static>>>,
    /// The addresses that the thread will probably read next. They are only ever prefetched.
    prefetch_range: [AtomicUsize; 2],
}

// SAFETY: `task` is read only by a thread that holds an unfinished task, and written only when there is none.
unsafe impl Sync for WorkerQueue {}

impl WorkerQueue {
    fn has_tasks(&self) -> bool {
        let packed_range = self.unclaimed.load(Relaxed);
        u64::from(packed_range as u32) < packed_range >> 32
    }

    /// The owner takes the first task, and other threads steal the last.
    fn claim(&self, is_owner: bool) -> Option<usize> {
        let shrink_range = |packed_range: u64| {
            (u64::from(packed_range as u32) < packed_range >> 32)
                .then(|| if is_owner { packed_range + 1 } else { packed_range - (1 << 32) })
        };
        let packed_range = self.unclaimed.fetch_update(AcqRel, Acquire, shrink_range).ok()?;
        Some(if is_owner { packed_range as u32 as usize } else { (packed_range >> 32) as usize - 1 })
    }

    /// Prefetches `prefetch_range`, and stops early when `ready` returns true.
    fn prefetch_until(&self, ready: impl Fn() -> bool) {
        let [start, end] = self.prefetch_range.each_ref().map(|address| address.load(Relaxed));
        for batch_start in (start..end).step_by(PREFETCH_BATCH_LINES * CACHE_LINE_BYTES).take_while(|_| !ready()) {
            (0..PREFETCH_BATCH_LINES)
                .for_each(|line| prefetch(std::ptr::without_provenance(batch_start + line * CACHE_LINE_BYTES)));
        }
    }
}

struct Shared {
    /// Index 0 belongs to the calling thread.
    queues: Box<[WorkerQueue]>,
    unfinished: Counter,
    parked_count: Counter,
    is_shutting_down: AtomicBool,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Shared {
    /// Runs tasks until none is left to claim.
    fn drain(&self, worker_index: usize) {
        let mut finished = 0;
        for queue_index in (worker_index..self.queues.len()).chain(0..worker_index) {
            let queue = &self.queues[queue_index];
            while let Some(index) = queue.claim(queue_index == worker_index) {
                // SAFETY: the claimed task is unfinished, so `ThreadPool::run` has neither returned nor reassigned.
                let task = unsafe { *queue.task.get() }.expect("a queue's task is set before its range is published");
                if let Err(payload) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                    *lock(&self.panic) = Some(payload);
                }
                finished += 1;
            }
        }
        if finished > 0 {
            self.unfinished.0.fetch_sub(finished, Release);
        }
    }

    fn run_worker(&self, worker_index: usize) {
        let queue = &self.queues[worker_index];
        while !self.is_shutting_down.load(Acquire) {
            self.drain(worker_index);
            queue.prefetch_until(|| queue.has_tasks());
            let idle_since = Instant::now();
            while !spin_until(|| queue.has_tasks()) && !self.is_shutting_down.load(Acquire) {
                if idle_since.elapsed() > IDLE_TIMEOUT {
                    self.sleep(queue);
                    break;
                }
            }
        }
    }

    fn sleep(&self, queue: &WorkerQueue) {
        self.parked_count.0.fetch_add(1, Relaxed);
        // With the fence in `run_with_prefetch`, either this thread sees its tasks or the caller sees it parked.
        fence(SeqCst);
        if !queue.has_tasks() {
            thread::park();
        }
        self.parked_count.0.fetch_sub(1, Relaxed);
    }
}

/// Spins until `ready` returns true. After `SPIN_COUNT` iterations, yields and returns false.
fn spin_until(ready: impl Fn() -> bool) -> bool {
    for _ in 0..SPIN_COUNT {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

pub struct ThreadPool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    /// Held while a loop runs, since decoders on several threads may share the pool.
    run_lock: Mutex<()>,
}

impl ThreadPool {
    /// A pool of `threads` threads, including the calling thread.
    pub fn new(threads: usize) -> Result<Self> {
        let queues = (0..threads.max(1)).map(|_| WorkerQueue::default()).collect();
        let (unfinished, parked_count, is_shutting_down, panic) = Default::default();
        let shared = Arc::new(Shared { queues, unfinished, parked_count, is_shutting_down, panic });
        let mut pool = Self { shared, workers: Vec::new(), run_lock: Mutex::new(()) };
        for worker_index in 1..threads {
            let shared = pool.shared.clone();
            let worker =
                thread::Builder::new().name("metainfer-cpu".into()).spawn(move || shared.run_worker(worker_index));
            pool.workers.push(
                worker.map_err(|cause| ComputeError::Resources { resource: format!("{threads} threads"), cause })?,
            );
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `task` once with each index below `count`. A task must not use the pool.
    pub fn run(&self, count: usize, task: Task<'_>) {
        self.run_with_prefetch(count, task, 0..0);
    }

    /// Like [`Self::run`], where the next loop will probably stream the addresses in `next`. Until it starts, each
    /// thread prefetches the beginning of its partition.
    pub fn run_with_prefetch(&self, count: usize, task: Task<'_>, next: Range<usize>) {
        if count <= 1 || self.workers.is_empty() {
            return (0..count).for_each(task);
        }
        assert!(u32::try_from(count).is_ok());
        let shared = &*self.shared;
        let _guard = lock(&self.run_lock);
        shared.unfinished.0.store(count, Relaxed);
        let active_threads = count.min(self.threads());
        for (index, queue) in shared.queues[..active_threads].iter().enumerate() {
            // SAFETY: no task is unfinished when `run_lock` is acquired, so no thread reads this. The borrow lasts long
            // enough because this function neither returns nor unwinds until every task has finished.
            unsafe { *queue.task.get() = Some(std::mem::transmute::<Task<'_>, Task<'static>>(task)) };
            if !next.is_empty() {
                let range = partition_range(next.len(), self.threads(), index);
                queue.prefetch_range[0].store(next.start + range.start, Relaxed);
                queue.prefetch_range[1].store(next.start + range.end.min(range.start + MAX_PREFETCH_BYTES), Relaxed);
            }
            let range = partition_range(count, active_threads, index);
            queue.unclaimed.store((range.end as u64) << 32 | range.start as u64, Release);
        }
        fence(SeqCst);
        if shared.parked_count.0.load(Relaxed) > 0 {
            self.workers[..active_threads - 1].iter().for_each(|worker| worker.thread().unpark());
        }
        shared.drain(0);
        let is_done = || shared.unfinished.0.load(Acquire) == 0;
        shared.queues[0].prefetch_until(is_done);
        while !spin_until(is_done) {}
        let panic = lock(&shared.panic).take();
        if let Some(payload) = panic {
            resume_unwind(payload);
        }
    }
}

impl Drop for ThreadPool {
    fn drop(&mut self) {
        self.shared.is_shutting_down.store(true, Release);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            let _ = worker.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_each_task_once_with_concurrent_callers_and_parked_workers() {
        let pool = ThreadPool::new(4).unwrap();
        let caller = || {
            for count in (0..40).cycle().take(2000) {
                let runs: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                pool.run(count, &|index| _ = runs[index].fetch_add(1, Relaxed));
                assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
            }
        };
        thread::scope(|scope| _ = [scope.spawn(caller), scope.spawn(caller)]);
        while pool.shared.parked_count.0.load(SeqCst) < 3 {
            thread::sleep(IDLE_TIMEOUT);
        }
        // The barrier opens only if all three workers wake up.
        let barrier = std::sync::Barrier::new(4);
        pool.run(4, &|_| _ = barrier.wait());
    }

    #[test]
    fn propagates_task_panic_and_stays_usable() {
        let pool = ThreadPool::new(3).unwrap();
        assert!(catch_unwind(AssertUnwindSafe(|| pool.run(8, &|index| assert_ne!(index, 5)))).is_err());
        let sum = AtomicUsize::new(0);
        pool.run(8, &|index| _ = sum.fetch_add(index, Relaxed));
        assert_eq!(sum.into_inner(), 28);
    }
}
