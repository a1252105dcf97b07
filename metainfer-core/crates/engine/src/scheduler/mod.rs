//! The scheduler: continuous batching with chunked prefill and preemption. It decides which tokens of which sequences
//! each step computes. Admission is FIFO, preemption takes the newest sequence first, and the oldest advances in every
//! step, so none starves.

mod chaining;
mod draft_tokens;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use metainfer_compute::{KvCacheShape, Segment};
use sequence::Sequence;

use crate::kv_cache::block_manager::BlockManager;
use crate::kv_cache::recurrent_states::{RetentionPolicy, StateCopy, StateManager};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SequenceId(u64);

/// The scheduler's view of a request. At its maximum length it must fit the KV cache by itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct SequenceSpec {
    /// The prompt, then the completion so far.
    pub tokens: Vec<u32>,
    /// The first position whose logits are still needed. Only earlier positions can come from the prefix cache.
    pub first_logits_position: usize,
    /// Whether it reads from and adds to the prefix cache.
    pub uses_prefix_cache: bool,
    /// For benchmarks: it does not decode while another lockstep sequence prefills, so that the phases can be timed
    /// separately, and it gets no draft tokens.
    pub lockstep: bool,
    /// Positions in the prompt at which later prompts are likely to diverge. The recurrent state is snapshotted at
    /// each.
    pub branch_points: Vec<usize>,
}

/// The tokens of one sequence that a step computes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScheduledSlice {
    pub id: SequenceId,
    /// The sequence's prefix cache hits so far, in tokens.
    pub cached_token_count: usize,
    /// Draft tokens, which are appended to the sequence's tokens until the slice is committed.
    pub draft_token_count: usize,
    /// The index of its segment in the step.
    pub segment_index: usize,
    /// Its index in `Scheduler::running`.
    index: usize,
    allocation: TokenAllocation,
}

impl ScheduledSlice {
    pub fn row_count(&self) -> usize {
        self.allocation.count + self.draft_token_count
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct TokenAllocation {
    count: usize,
    /// The position at which the prefill chunk must end, so that the recurrent state can be snapshotted.
    snapshot_position: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SchedulerLimits {
    pub max_batch: usize,
    pub max_batched_tokens: usize,
    /// The number of unreferenced prefix blocks for which the KV cache may commit more memory.
    pub max_cached_blocks: usize,
}

impl SchedulerLimits {
    /// An upper bound on the tokens of a step, if a sequence replays at most `max_replayed_tokens` after a rejected
    /// draft token. Decodes are never truncated, and prefills get half of `max_batched_tokens` in addition. Draft
    /// tokens stay within `max_batched_tokens`, and so do their replays.
    pub fn count_max_step_tokens(self, max_replayed_tokens: usize) -> usize {
        let replayed_tokens = self.max_batch.saturating_mul(max_replayed_tokens).min(self.max_batched_tokens);
        let decode_tokens = self.max_batch.saturating_add(replayed_tokens);
        self.max_batched_tokens.max(decode_tokens.saturating_add(self.max_batched_tokens.div_ceil(2)))
    }
}

pub(crate) struct Scheduler {
    limits: SchedulerLimits,
    block_manager: BlockManager,
    states: StateManager,
    /// Oldest first, and all older than any waiting sequence.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
    /// The first waiting sequence lacked blocks at the last `schedule`, and no sequence has released any since.
    is_admission_blocked: bool,
    /// Longer prompts bypass the prefix cache.
    max_reusable_prompt_length: usize,
    arrival_count: u64,
    preemption_count: u64,
}

impl Scheduler {
    /// If `cache` has state slots, it must have at least `max_batch`.
    pub fn new(limits: SchedulerLimits, cache: KvCacheShape) -> Self {
        let block_manager = BlockManager::new(cache, limits.max_cached_blocks);
        // If cached prefixes may fill all blocks, snapshots may fill all slots too.
        let reserved = if limits.max_cached_blocks < cache.page_count { limits.max_batch } else { 0 };
        let states = StateManager::new(cache.state_slot_count, cache.state_slot_count.saturating_sub(reserved));
        Self {
            limits,
            block_manager,
            states,
            running: Vec::new(),
            waiting: VecDeque::new(),
            is_admission_blocked: false,
            max_reusable_prompt_length: usize::MAX,
            arrival_count: 0,
            preemption_count: 0,
        }
    }

    /// Under dynamic rotary scaling, the keys of a prompt longer than `max_prompt_length` depend on its length.
    pub fn limit_prefix_reuse(&mut self, max_prompt_length: usize) {
        self.max_reusable_prompt_length = max_prompt_length;
    }

    pub fn block_manager(&self) -> &BlockManager {
        &self.block_manager
    }

    pub fn states(&self) -> &StateManager {
        &self.states
    }

    pub fn running_count(&self) -> usize {
        self.running.len()
    }

    pub fn running_ids(&self) -> impl Iterator<Item = SequenceId> {
        self.running.iter().map(|sequence| sequence.id)
    }

    pub fn preemption_count(&self) -> u64 {
        self.preemption_count
    }

    pub fn add(&mut self, mut spec: SequenceSpec) -> SequenceId {
        spec.uses_prefix_cache &= spec.tokens.len() <= self.max_reusable_prompt_length;
        self.arrival_count += 1;
        let id = SequenceId(self.arrival_count);
        self.waiting.push_back(Sequence::new(id, spec));
        id
    }

    /// Ends a sequence. Slices that are not committed yet are invalid until [`Self::retain_running`].
    pub fn remove(&mut self, id: SequenceId) {
        self.is_admission_blocked = false;
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            self.running.remove(index).release_cache(&mut self.block_manager, &mut self.states);
        } else if let Ok(index) = self.waiting.binary_search_by_key(&id, |sequence| sequence.id) {
            self.waiting.remove(index);
        }
    }

    /// Schedules the next step, and allocates the blocks that it will write.
    pub fn schedule(&mut self) -> Vec<ScheduledSlice> {
        for sequence in &mut self.running {
            let snapshot_slot = sequence.match_prefix(&mut self.block_manager, &mut self.states);
            sequence.restore(snapshot_slot, &mut self.states);
        }
        self.admit();
        let mut slices = Vec::new();
        for (index, allocation) in self.allocate_token_budget().into_iter().enumerate() {
            if allocation.count > 0 && self.allocate_or_preempt(index, allocation.count) {
                let sequence = &mut self.running[index];
                sequence.cached_token_count += sequence.computed_count.saturating_sub(sequence.max_computed_count);
                slices.push(ScheduledSlice {
                    id: sequence.id,
                    cached_token_count: sequence.cached_token_count,
                    draft_token_count: 0,
                    segment_index: slices.len(),
                    index,
                    allocation,
                });
            }
        }
        slices
    }

    /// Executes the pending state snapshots and restores with `copy`. It must succeed before a step runs.
    pub fn copy_states<E>(&mut self, copy: impl FnMut(StateCopy) -> Result<(), E>) -> Result<(), E> {
        self.states.flush_copies(copy)
    }

    pub fn get_segment(&self, slice: &ScheduledSlice) -> Segment<'_> {
        let sequence = &self.running[slice.index];
        let (start, end) = (sequence.computed_count, sequence.computed_count + slice.row_count());
        Segment {
            tokens: &sequence.spec.tokens[start..end],
            start_position: start,
            block_table: sequence.block_table.ids(),
            logit_count: end.saturating_sub(sequence.spec.first_logits_position.max(start)),
            state_slot: sequence.slot.unwrap_or(0),
            prompt_length: sequence.prompt_tokens,
        }
    }

    /// The prompt and the completion so far, without draft tokens.
    pub fn get_tokens(&self, slice: &ScheduledSlice) -> &[u32] {
        let tokens = &self.running[slice.index].spec.tokens;
        &tokens[..tokens.len() - slice.draft_token_count]
    }

    /// Records that `slice` has run. If it reached the sequence's end, either `new_tokens` extend the sequence or it
    /// must be removed before the next step. All of `new_tokens` except the last are accepted draft tokens.
    pub fn commit(&mut self, slice: &ScheduledSlice, new_tokens: &[u32]) {
        let sequence = &mut self.running[slice.index];
        let accepted_count = new_tokens.len().saturating_sub(1);
        let new_computed_count = sequence.computed_count + slice.allocation.count + accepted_count;
        sequence.spec.tokens.truncate(sequence.spec.tokens.len() - slice.draft_token_count);
        sequence.spec.tokens.extend(new_tokens);
        sequence.max_computed_count = sequence.max_computed_count.max(new_computed_count);
        sequence.spec.first_logits_position = sequence.spec.first_logits_position.max(new_computed_count);
        // Without draft tokens, a block beyond `new_computed_count` belongs to a chained step.
        if slice.draft_token_count > 0 {
            self.block_manager.truncate(&mut sequence.block_table, new_computed_count);
        }
        if let Some(backup_slot) = sequence.backup_slot.take() {
            if accepted_count < slice.draft_token_count {
                // The KV cache can be truncated at any position, but the recurrent state includes the rejected token.
                self.states.release(sequence.slot.replace(backup_slot).unwrap_or(backup_slot));
                sequence.replay_count = new_computed_count - sequence.computed_count;
                return;
            }
            self.states.release(backup_slot);
        }
        (sequence.computed_count, sequence.replay_count) = (new_computed_count, 0);
        if sequence.spec.uses_prefix_cache {
            self.block_manager
                .cache_full_blocks(&mut sequence.block_table, &sequence.spec.tokens[..sequence.computed_count]);
            let is_branch_point = slice.allocation.snapshot_position == Some(sequence.computed_count);
            let retention = if is_branch_point { RetentionPolicy::Persistent } else { RetentionPolicy::Temporary };
            sequence.save(&self.block_manager, &mut self.states, retention);
        }
    }

    /// Admits a sequence only if every running one can still reach its last token, so that no prefill starts only to be
    /// preempted by the next.
    fn admit(&mut self) {
        self.is_admission_blocked = false;
        let count_missing = |block_manager: &BlockManager, sequence: &Sequence| {
            block_manager.count_missing_blocks(&sequence.block_table, sequence.spec.tokens.len())
        };
        let mut reserved_block_count: usize =
            self.running.iter().map(|sequence| count_missing(&self.block_manager, sequence)).sum();
        while self.running.len() < self.limits.max_batch
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            let snapshot_slot = sequence.match_prefix(&mut self.block_manager, &mut self.states);
            reserved_block_count += count_missing(&self.block_manager, &sequence);
            if reserved_block_count > self.block_manager.available_count() {
                sequence.release_cache(&mut self.block_manager, &mut self.states);
                self.waiting.push_front(sequence);
                self.is_admission_blocked = true;
                return;
            }
            sequence.slot = self.states.allocate_slot();
            sequence.restore(snapshot_slot, &mut self.states);
            self.running.push(sequence);
        }
    }

    /// Chunked prefill: divides the step's token budget among the running sequences. Every decode gets one token.
    /// Prefills share the rest, which is at least half the budget: the oldest gets half of that, then the shortest go
    /// first, so that a short prompt does not wait for a long one.
    fn allocate_token_budget(&self) -> Vec<TokenAllocation> {
        let block_size = self.block_manager.shape().page_tokens;
        let is_decode_paused = self.running.iter().any(|sequence| sequence.spec.lockstep && sequence.is_prefilling());
        let mut allocations = vec![TokenAllocation::default(); self.running.len()];
        let mut prefills = Vec::new();
        for (index, sequence) in self.running.iter().enumerate() {
            let waits_for = |&other: &usize| sequence.can_wait_for(&self.running[other], block_size);
            allocations[index].snapshot_position =
                sequence.get_next_branch_point(block_size).filter(|_| sequence.saves_state());
            if is_decode_paused && sequence.spec.lockstep && !sequence.is_prefilling() {
                continue;
            } else if sequence.is_at_last_token() {
                allocations[index].count = sequence.remaining_count();
            } else if let Some(leader) = prefills.iter().copied().find(waits_for) {
                let divergence_position =
                    sequence.saves_state().then(|| sequence.find_divergence(&self.running[leader], block_size));
                allocations[leader].snapshot_position =
                    allocations[leader].snapshot_position.into_iter().chain(divergence_position).min();
            } else {
                prefills.push(index);
            }
        }

        let Some(&oldest) = prefills.first() else { return allocations };
        let count_max_tokens = |allocation: TokenAllocation, sequence: &Sequence| {
            allocation.snapshot_position.map_or(sequence.remaining_count(), |end| end - sequence.computed_count)
        };
        let max_tokens = self.limits.max_batched_tokens;
        let mut budget = max_tokens
            .saturating_sub(allocations.iter().map(|allocation| allocation.count).sum())
            .max(max_tokens.div_ceil(2));
        allocations[oldest].count =
            count_max_tokens(allocations[oldest], &self.running[oldest]).min(budget.div_ceil(2));
        budget -= allocations[oldest].count;
        prefills.sort_by_key(|&index| self.running[index].remaining_count());
        for index in prefills {
            let (allocation, sequence) = (&mut allocations[index], &self.running[index]);
            let extra_count = budget.min(count_max_tokens(*allocation, sequence) - allocation.count);
            allocation.count += extra_count;
            budget -= extra_count;
            // End the chunk at a block boundary, since waiting sequences can only reuse blocks that have a state
            // snapshot.
            let partial_block_tokens = (sequence.computed_count + allocation.count) % block_size;
            if sequence.saves_state()
                && partial_block_tokens < allocation.count
                && allocation.count < sequence.remaining_count()
            {
                allocation.count -= partial_block_tokens;
            }
        }
        allocations
    }

    /// Allocates blocks for `count` more tokens, with preemption of the newest sequences if necessary. Returns false if
    /// this sequence was preempted.
    fn allocate_or_preempt(&mut self, index: usize, count: usize) -> bool {
        while let Some(sequence) = self.running.get_mut(index) {
            if self.block_manager.allocate_blocks(&mut sequence.block_table, sequence.computed_count + count) {
                return true;
            }
            if let Some(mut newest) = self.running.pop() {
                newest.release_cache(&mut self.block_manager, &mut self.states);
                self.waiting.push_front(newest);
                self.is_admission_blocked = false;
                self.preemption_count += 1;
            }
        }
        false
    }
}
