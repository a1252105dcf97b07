//! One sequence's cache resources: its block table and, with linear attention, its slot of recurrent state. Such a
//! model can resume only from a state snapshot, and snapshots are taken at block boundaries.

use super::{SequenceId, SequenceSpec};
use crate::kv_cache::block_manager::{BlockManager, BlockTable, PrefixId};
use crate::kv_cache::recurrent_states::{RetentionPolicy, StateManager};

#[derive(Default)]
pub(super) struct Sequence {
    pub id: SequenceId,
    pub spec: SequenceSpec,
    pub prompt_tokens: usize,
    pub block_table: BlockTable,
    /// Holds the state after `computed_count` tokens, while the sequence runs.
    pub slot: Option<u32>,
    /// A copy of that state during a step with draft tokens, for rollback on rejection.
    pub backup_slot: Option<u32>,
    /// Tokens to recompute, since their state was rolled back with a rejected draft token.
    pub replay_count: usize,
    /// The prefix of its latest state snapshot.
    pub latest_snapshot: Option<PrefixId>,
    /// The length of its match in the prefix cache. It diverges there, so the next prompt may too.
    matched_length: usize,
    /// Tokens whose keys and values are in `block_table`.
    pub computed_count: usize,
    /// The maximum of `computed_count` so far. Recovering those tokens after a preemption does not count as a cache
    /// hit.
    pub max_computed_count: usize,
    pub cached_token_count: usize,
}

impl Sequence {
    pub fn new(id: SequenceId, spec: SequenceSpec) -> Self {
        Self { id, prompt_tokens: spec.tokens.len(), spec, ..Self::default() }
    }

    pub fn remaining_count(&self) -> usize {
        self.spec.tokens.len() - self.computed_count
    }

    /// Whether only its last token is left to run, after any that are replayed.
    pub fn is_at_last_token(&self) -> bool {
        self.remaining_count() <= 1 + self.replay_count
    }

    pub fn is_prefilling(&self) -> bool {
        self.spec.tokens.len() == self.prompt_tokens
    }

    /// Whether its recurrent state is snapshotted for the prefix cache.
    pub fn saves_state(&self) -> bool {
        self.spec.uses_prefix_cache && self.slot.is_some()
    }

    /// Skips the tokens that are in the prefix cache. Returns the slot of the snapshot that must then be restored.
    #[must_use]
    pub fn match_prefix(&mut self, block_manager: &mut BlockManager, states: &mut StateManager) -> Option<u32> {
        if !self.spec.uses_prefix_cache {
            return None;
        }
        let (mut tokens, mut snapshot_slot) = (&self.spec.tokens[..self.spec.first_logits_position], None);
        if states.is_enabled() {
            let cached_prefixes = block_manager.find_cached_prefixes(&self.block_table, tokens);
            self.matched_length = cached_prefixes.last().map_or(0, |&(end, _)| end);
            let (end, slot) =
                cached_prefixes.iter().rev().find_map(|&(end, prefix)| Some((end, states.find(prefix)?)))?;
            (tokens, snapshot_slot) = (&tokens[..end], Some(slot));
        }
        self.computed_count = self.computed_count.max(block_manager.match_prefix(&mut self.block_table, tokens));
        snapshot_slot
    }

    pub fn restore(&self, snapshot_slot: Option<u32>, states: &mut StateManager) {
        if let (Some(snapshot_slot), Some(own_slot)) = (snapshot_slot, self.slot) {
            states.restore(snapshot_slot, own_slot);
        }
    }

    /// Snapshots the state if it is at a block boundary. That block must be in the prefix cache.
    pub fn save(&mut self, block_manager: &BlockManager, states: &mut StateManager, retention: RetentionPolicy) {
        if let Some(slot) = self.slot
            && self.computed_count.is_multiple_of(block_manager.shape().page_tokens)
        {
            let prefix = block_manager.get_prefix_id(&self.block_table);
            if let Some(previous) = self.latest_snapshot.replace(prefix) {
                states.remove_temporary(previous);
            }
            states.save(slot, prefix, retention);
        }
    }

    /// Its latest snapshot is kept, for the next turn of a chat or for resuming after a preemption.
    pub fn release_cache(&mut self, block_manager: &mut BlockManager, states: &mut StateManager) {
        block_manager.release(&mut self.block_table);
        for slot in [self.slot.take(), self.backup_slot.take()].into_iter().flatten() {
            states.release(slot);
        }
        if let Some(prefix) = self.latest_snapshot.take() {
            states.make_persistent(prefix);
        }
        (self.computed_count, self.replay_count) = (0, 0);
    }

    /// The next block boundary at which a state snapshot is likely to serve later prompts.
    pub fn get_next_branch_point(&self, block_size: usize) -> Option<usize> {
        let branch_points = self.spec.branch_points.iter().chain([&self.matched_length]);
        let boundaries = branch_points.map(|position| position - position % block_size);
        boundaries.filter(|&position| position > self.computed_count).min()
    }

    /// The tokens of the next block that it would add to the prefix cache, if they all lie before `end`.
    fn get_next_block(&self, block_size: usize, end: usize) -> Option<&[u32]> {
        let mut blocks = self.spec.tokens[..end].chunks_exact(block_size);
        blocks.nth(self.block_table.shared_ids().len()).filter(|_| self.spec.uses_prefix_cache)
    }

    /// Whether `other` is about to compute the block that this sequence needs next.
    pub fn can_wait_for(&self, other: &Self, block_size: usize) -> bool {
        let next_block = self.get_next_block(block_size, self.spec.first_logits_position);
        // A shared block identifies its entire prefix, so comparing the last one suffices.
        next_block.is_some()
            && self.block_table.shared_ids().last() == other.block_table.shared_ids().last()
            && next_block == other.get_next_block(block_size, other.spec.tokens.len())
    }

    /// The end position of the last block that it has in common with `other`, which it waits for.
    pub fn find_divergence(&self, other: &Self, block_size: usize) -> usize {
        let shared_count = self.block_table.shared_ids().len();
        let own_blocks = self.spec.tokens[..self.spec.first_logits_position].chunks_exact(block_size);
        let pairs = own_blocks.zip(other.spec.tokens.chunks_exact(block_size)).skip(shared_count);
        (shared_count + pairs.take_while(|(left, right)| left == right).count()) * block_size
    }
}
