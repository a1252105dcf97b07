//! Runs the scheduler against a simulated KV cache and simulated recurrent states. Each slot records the entire prefix
//! that was computed into it, so reading a slot that another sequence wrote is detected.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;

use super::*;

const BLOCK_SIZE: usize = 4;

struct Expected {
    next_logits: usize,
    final_length: usize,
}

struct Simulation {
    scheduler: Scheduler,
    slots: HashMap<(u32, usize), Vec<u32>>,
    states: HashMap<u32, Vec<u32>>,
    live: HashMap<SequenceId, Expected>,
    /// Each finished sequence's tokens and cached token count.
    finished: HashMap<SequenceId, (Vec<u32>, usize)>,
    tokens_computed: usize,
    /// Generates draft tokens, a quarter of them wrong.
    draft_random: Option<fastrand::Rng>,
    accepted: usize,
    rejected: usize,
}

/// The simulated model.
fn compute_next_token(tokens: &[u32]) -> u32 {
    tokens.iter().sum::<u32>() % 3
}

impl Simulation {
    fn new(max_batch: usize, max_batched_tokens: usize, block_count: usize) -> Self {
        let limits = SchedulerLimits { max_batch, max_batched_tokens, max_cached_blocks: block_count };
        Self::with_limits(limits, block_count, 0)
    }

    /// For a model with linear attention, with ample blocks.
    fn recurrent(max_batch: usize, max_batched_tokens: usize, snapshot_count: usize) -> Self {
        let limits = SchedulerLimits { max_batch, max_batched_tokens, max_cached_blocks: 999 };
        Self::with_limits(limits, 1000, max_batch + snapshot_count)
    }

    fn with_limits(limits: SchedulerLimits, page_count: usize, state_slot_count: usize) -> Self {
        Self {
            scheduler: Scheduler::new(limits, KvCacheShape { page_count, page_tokens: BLOCK_SIZE, state_slot_count }),
            slots: HashMap::new(),
            states: HashMap::new(),
            live: HashMap::new(),
            finished: HashMap::new(),
            tokens_computed: 0,
            draft_random: None,
            accepted: 0,
            rejected: 0,
        }
    }

    fn add(&mut self, spec: SequenceSpec, generate: usize) -> SequenceId {
        let expected = Expected { next_logits: spec.first_logits_position, final_length: spec.tokens.len() + generate };
        let id = self.scheduler.add(spec);
        self.live.insert(id, expected);
        id
    }

    fn cancel(&mut self, id: SequenceId) {
        self.scheduler.remove(id);
        self.live.remove(&id);
    }

    fn add_draft_tokens(&mut self, slices: &mut [ScheduledSlice]) {
        let (Some(random), Some(_)) = (&mut self.draft_random, self.scheduler.count_free_rows(slices)) else { return };
        for slice in slices {
            let mut tokens = self.scheduler.get_tokens(slice).to_vec();
            let token_count = tokens.len();
            for _ in 0..random.usize(..7).min(self.live[&slice.id].final_length.saturating_sub(token_count + 1)) {
                tokens.push(compute_next_token(&tokens) + u32::from(random.u8(..4) == 0));
            }
            self.scheduler.add_draft_tokens(slice, &tokens[token_count..]);
        }
    }

    /// Runs a step, checks it, and returns how many tokens each sequence got.
    fn step(&mut self) -> Vec<(SequenceId, usize)> {
        let mut slices = self.scheduler.schedule();
        self.add_draft_tokens(&mut slices);
        assert!(self.scheduler.running_count() <= self.scheduler.limits.max_batch);
        self.check_blocks(&slices);
        let Ok(()) = self.scheduler.copy_states(|copy| {
            self.states.insert(copy.to, self.states[&copy.from].clone());
            Ok::<_, Infallible>(())
        });
        let mut ended = Vec::new();
        for slice in &slices {
            let (segment, token_count) = (self.scheduler.get_segment(slice), self.scheduler.get_tokens(slice).len());
            let tokens = [self.scheduler.get_tokens(slice), self.scheduler.get_draft_tokens(slice)].concat();
            let end = segment.start_position + segment.tokens.len();
            assert_eq!(segment.tokens, &tokens[segment.start_position..end]);
            for position in 0..end {
                let slot =
                    self.slots.entry((segment.block_table[position / BLOCK_SIZE], position % BLOCK_SIZE)).or_default();
                if position >= segment.start_position {
                    *slot = tokens[..=position].to_vec();
                }
                assert_eq!(slot, &tokens[..=position], "the cache holds another sequence's state");
            }
            if self.scheduler.states.is_enabled() {
                let before = self.states.insert(segment.state_slot, tokens[..end].to_vec());
                let prefix = &tokens[..segment.start_position];
                assert!(prefix.is_empty() || before.unwrap() == prefix, "the slot holds another state");
            }
            self.tokens_computed += segment.tokens.len();

            let accepted = (token_count..end)
                .take_while(|&position| tokens[position] == compute_next_token(&tokens[..position]))
                .count();
            let (new_computed_count, rejected) =
                (end - slice.draft_token_count + accepted, slice.draft_token_count - accepted);
            (self.accepted, self.rejected) = (self.accepted + accepted, self.rejected + rejected);
            let expected = self.live.get_mut(&slice.id).unwrap();
            if segment.logit_count > 0 {
                assert_eq!(end - segment.logit_count, expected.next_logits, "logits must come once each, in order");
                expected.next_logits = new_computed_count;
            }
            assert!(new_computed_count <= expected.next_logits);
            let positions = (token_count..=new_computed_count).filter(|&position| position < expected.final_length);
            let next: Vec<u32> = positions.map(|position| compute_next_token(&tokens[..position])).collect();
            self.scheduler.commit(slice, &next);
            if end == expected.final_length {
                self.finished.insert(slice.id, (tokens, slice.cached_token_count));
                ended.push(slice.id);
            }
        }
        for id in ended {
            self.cancel(id);
        }
        self.check_blocks(&[]);
        slices.iter().map(|slice| (slice.id, slice.allocation.count)).collect()
    }

    fn check_blocks(&self, slices: &[ScheduledSlice]) {
        let Scheduler { block_manager, states, running, waiting, .. } = &self.scheduler;
        let latest: Vec<_> = running.iter().filter_map(|sequence| sequence.latest_snapshot).collect();
        let used_slots = running.iter().flat_map(|sequence| [sequence.slot, sequence.backup_slot]).flatten();
        states.assert_consistent(used_slots, &latest);
        let speculating_count = slices.iter().filter(|slice| slice.draft_token_count > 0).count();
        assert_eq!(states.used_count(), if states.is_enabled() { running.len() + speculating_count } else { 0 });
        for Sequence { block_table, spec, .. } in running {
            assert!(block_table.ids().len() <= spec.tokens.len().div_ceil(BLOCK_SIZE));
        }
        block_manager.assert_consistent(running.iter().chain(waiting).map(|sequence| &sequence.block_table));
        for slice in slices {
            let segment = self.scheduler.get_segment(slice);
            let written: HashSet<_> = segment.block_table[segment.start_position / BLOCK_SIZE..].iter().collect();
            let others = running.iter().filter(|sequence| sequence.id != slice.id);
            assert!(others.flat_map(|sequence| sequence.block_table.ids()).all(|block| !written.contains(block)));
        }
    }

    fn run_to_completion(&mut self) {
        while !self.live.is_empty() {
            assert!(!self.step().is_empty());
        }
    }

    /// Runs `spec` to completion, and returns its tokens and cached token count.
    fn finish(&mut self, spec: SequenceSpec, generate: usize) -> (Vec<u32>, usize) {
        let id = self.add(spec, generate);
        while self.live.contains_key(&id) {
            self.step();
        }
        self.finished[&id].clone()
    }
}

fn create_spec(tokens: impl IntoIterator<Item = u32>) -> SequenceSpec {
    let tokens: Vec<u32> = tokens.into_iter().collect();
    let first_logits_position = tokens.len() - 1;
    let branch_points = vec![first_logits_position];
    SequenceSpec { tokens, first_logits_position, uses_prefix_cache: true, lockstep: false, branch_points }
}

#[test]
fn random_workload_never_mixes_sequences_leaks_blocks_or_starves_the_oldest() {
    simulate_random_workload(false, false);
}

#[test]
fn random_workload_never_mixes_recurrent_states_or_leaks_slots() {
    simulate_random_workload(true, false);
}

#[test]
fn rejected_draft_tokens_are_rolled_back_under_random_workloads() {
    simulate_random_workload(false, true);
    simulate_random_workload(true, true);
}

fn simulate_random_workload(recurrent: bool, speculates: bool) {
    let (mut preemption_count, mut cached_token_count, mut accepted, mut rejected) = (0, 0, 0, 0);
    let seed_divisor = if speculates { 3 } else { 1 };
    for seed in 0..if recurrent { 400 } else { 120 } / seed_divisor {
        let mut random = fastrand::Rng::with_seed(seed);
        let (max_batched_tokens, block_count) = (random.usize(1..24), random.usize(4..14));
        let (max_batch, max_cached_blocks) = (random.usize(1..7), random.usize(..=block_count));
        let limits = SchedulerLimits { max_batch, max_batched_tokens, max_cached_blocks };
        let states = if recurrent { limits.max_batch + random.usize(..6) } else { 0 };
        let mut simulation = Simulation::with_limits(limits, block_count, states);
        simulation.draft_random = speculates.then(|| random.fork());
        let mut earlier = vec![Vec::new()];
        for _ in 0..80 {
            while random.u8(..4) == 0 {
                let total = random.usize(1..=block_count * BLOCK_SIZE);
                let mut prompt: Vec<u32> = earlier[random.usize(..earlier.len())].clone();
                prompt.resize_with(random.usize(1..=total), || random.u32(..3));
                earlier.push(prompt.clone());
                let mut spec = SequenceSpec { uses_prefix_cache: random.u8(..6) > 0, ..create_spec(prompt) };
                if random.u8(..6) == 0 {
                    spec.first_logits_position = random.usize(..spec.tokens.len());
                }
                spec.branch_points.push(random.usize(..spec.tokens.len()));
                let generate = total - spec.tokens.len();
                simulation.add(spec, generate);
            }
            let mut live: Vec<SequenceId> = simulation.live.keys().copied().collect();
            live.sort_by_key(|id| id.0);
            if !live.is_empty() && random.u8(..12) == 0 {
                simulation.cancel(live.remove(random.usize(..live.len())));
            }
            let step = simulation.step();
            assert_eq!(step.first().map(|&(id, _)| id), live.first().copied(), "seed {seed}");
            let tokens: usize = step.iter().map(|&(_, count)| count).sum();
            // A replay counts as a decode, and the simulated draft tokens ignore the token budget.
            assert!(speculates || tokens <= max_batched_tokens.max(step.len() + max_batched_tokens / 2), "seed {seed}");
        }
        simulation.run_to_completion();
        assert_eq!(simulation.scheduler.block_manager().used_count(), 0, "seed {seed}");
        (accepted, rejected) = (accepted + simulation.accepted, rejected + simulation.rejected);
        preemption_count += simulation.scheduler.preemption_count();
        cached_token_count +=
            simulation.finished.values().map(|(_, cached_token_count)| cached_token_count).sum::<usize>();
    }
    assert!(
        preemption_count > 100 / seed_divisor && cached_token_count > 1000 / seed_divisor as usize,
        "the workload causes too few preemptions or cache hits: {preemption_count}, {cached_token_count}"
    );
    assert!(!speculates || accepted.min(rejected) > 100, "{accepted}, {rejected}");
}

#[test]
fn draft_tokens_use_only_free_blocks_and_slots() {
    for (block_count, states, max_batch, expected) in
        [(4, 0, 2, [1, 1]), (5, 0, 2, [5, 1]), (9, 2, 2, [0, 0]), (9, 9, 2, [1, 0]), (9, 4, 3, [1, 1])]
    {
        let limits = SchedulerLimits { max_batch, max_batched_tokens: 64, max_cached_blocks: 0 };
        let mut simulation = Simulation::with_limits(limits, block_count, states);
        let _ = [0, 20].map(|first| {
            simulation.add(SequenceSpec { branch_points: Vec::new(), ..create_spec(first..first + 6) }, 1)
        });
        simulation.step();
        let mut slices = simulation.scheduler.schedule();
        slices.iter_mut().for_each(|slice| simulation.scheduler.add_draft_tokens(slice, &[0; 6]));
        let draft_counts = [slices[0].draft_token_count, slices[1].draft_token_count];
        assert_eq!(draft_counts, expected, "{block_count} blocks, {states} slots");
        assert_eq!((simulation.scheduler.running_count(), simulation.scheduler.preemption_count()), (2, 0));
    }
}

#[test]
fn draft_tokens_do_not_skip_the_snapshot_at_a_block_boundary() {
    for seed in 0..20 {
        let mut simulation = Simulation::recurrent(1, 64, 7);
        simulation.draft_random = Some(fastrand::Rng::with_seed(seed));
        let (turn, _) = simulation.finish(create_spec(0..6), 21);
        assert_eq!(simulation.finish(create_spec(turn.into_iter().chain(50..55)), 1).1, 24);
    }
}

#[test]
fn decodes_continue_during_chunked_prefill() {
    let mut simulation = Simulation::new(4, 8, 100);
    let decoding = simulation.add(create_spec([1, 2]), 50);
    simulation.step();
    let prefilling = simulation.add(create_spec(100..120), 5);
    for count in [7, 7, 6, 1] {
        assert_eq!(simulation.step(), [(decoding, 1), (prefilling, count)]);
    }
}

#[test]
fn short_prompt_does_not_wait_for_a_long_prefill() {
    let mut simulation = Simulation::new(4, 16, 100);
    let long = simulation.add(create_spec(0..200), 1);
    let short = simulation.add(create_spec(500..505), 1);
    assert_eq!(simulation.step(), [(long, 11), (short, 5)]);
}

#[test]
fn identical_prompts_compute_full_blocks_once() {
    let both = |max_batched_tokens| {
        [Simulation::new(8, max_batched_tokens, 100), Simulation::recurrent(8, max_batched_tokens, 2)]
    };
    for mut simulation in [3, 7, 16, 256].into_iter().flat_map(both) {
        let ids = [(); 5].map(|()| simulation.add(create_spec(0..42), 0));
        simulation.run_to_completion();
        assert_eq!(simulation.tokens_computed, 40 + 5 * 2);
        assert_eq!(ids.map(|id| simulation.finished[&id].1), [0, 40, 40, 40, 40]);
    }
}

#[test]
fn waiting_duplicate_resumes_when_its_leader_is_cancelled() {
    for mut simulation in [Simulation::new(8, 8, 100), Simulation::recurrent(8, 8, 2)] {
        let [first, second] = [(); 2].map(|()| simulation.add(create_spec(0..42), 0));
        assert_eq!(simulation.step(), [(first, 8)]);
        simulation.cancel(first);
        simulation.run_to_completion();
        assert_eq!((simulation.tokens_computed, simulation.finished[&second].1), (42, 8));
    }
}

#[test]
fn prefix_cache_is_reused_across_turns() {
    for mut simulation in [Simulation::new(1, 64, 100), Simulation::recurrent(1, 64, 6)] {
        let (turn, _) = simulation.finish(create_spec(0..6), 11);
        assert_eq!(simulation.finish(create_spec(turn.into_iter().chain(50..55)), 1).1, 16);
        assert_eq!(simulation.finish(create_spec((0..6).chain(60..70)), 1).1, 4);
    }
}

#[test]
fn concurrent_prompts_get_snapshots_where_they_diverge() {
    for max_batched_tokens in [3, 7, 256] {
        let mut simulation = Simulation::recurrent(4, max_batched_tokens, 6);
        let ids = [40, 9, 30, 22].map(|common| simulation.add(create_spec((0..common).chain([100 + common; 9])), 0));
        simulation.run_to_completion();
        assert_eq!(ids.map(|id| simulation.finished[&id].1), [0, 8, 28, 20]);
    }
}

#[test]
fn unpredicted_branch_point_is_snapshotted_on_first_divergence() {
    let mut simulation = Simulation::recurrent(1, 64, 6);
    assert_eq!([50, 60, 70].map(|token| simulation.finish(create_spec((0..21).chain([token; 9])), 1).1), [0, 0, 20]);
}

#[test]
fn long_completions_do_not_evict_the_system_prompt_snapshot() {
    let mut simulation = Simulation::recurrent(8, 64, 4);
    simulation.finish(create_spec(0..22), 0);
    for token in 100..107 {
        simulation.add(create_spec([token]), 80);
    }
    for _ in 0..50 {
        simulation.step();
    }
    assert_eq!(simulation.finish(create_spec(0..23), 0).1, 20);
}

#[test]
fn two_alternating_conversations_fit_six_snapshots() {
    let mut simulation = Simulation::recurrent(1, 64, 6);
    let mut chats = [vec![10; 9], vec![20; 9]];
    for turn in 0..5 {
        for chat in &mut chats {
            assert_eq!(simulation.finish(create_spec(chat.clone()), 20).1, 8 * turn);
            // The template rewrites the completion, so only the snapshot after the prompt is reusable.
            chat.extend([30; 8]);
        }
    }
}

#[test]
fn distinct_prompts_allocate_at_most_running_plus_snapshot_slots() {
    let mut simulation = Simulation::recurrent(16, 64, 6);
    for token in 10..60 {
        simulation.finish(create_spec([token; 10]), 10);
    }
    assert_eq!(simulation.scheduler.states().allocated_count(), 1 + 6);
}

#[test]
fn preempted_sequence_finishes_without_counting_its_own_blocks_as_cache_hits() {
    let mut simulation = Simulation::new(2, 64, 8);
    simulation.add(create_spec(0..9), 10);
    let younger = simulation.add(create_spec(20..29), 20);
    simulation.run_to_completion();
    assert_eq!(simulation.scheduler.preemption_count(), 1);
    let (tokens, cached_token_count) = &simulation.finished[&younger];
    assert_eq!((tokens.len(), *cached_token_count), (29, 0));
}

#[test]
fn lockstep_sequences_decode_only_after_all_prefills() {
    let mut simulation = Simulation::new(4, 8, 100);
    let [a, b] =
        [0, 100].map(|first| simulation.add(SequenceSpec { lockstep: true, ..create_spec(first..first + 12) }, 3));
    assert_eq!(simulation.step(), [(a, 8)]);
    assert_eq!(simulation.step(), [(a, 4), (b, 4)]);
    assert_eq!(simulation.step(), [(b, 8)]);
    assert_eq!(simulation.step(), [(a, 1), (b, 1)]);
}
