//! Adds draft tokens to a scheduled step. They use only free rows, blocks and state slots, so they never cause a
//! preemption.

use super::{ScheduledSlice, Scheduler};

impl Scheduler {
    /// The number of rows that draft tokens may add to `slices`, or `None` unless every slice is decoding.
    pub fn count_free_rows(&self, slices: &[ScheduledSlice]) -> Option<usize> {
        let mut sequences = slices.iter().map(|slice| &self.running[slice.index]);
        let row_count = slices.iter().map(ScheduledSlice::row_count).sum();
        (sequences.all(|sequence| sequence.is_at_last_token() && !sequence.is_prefilling() && !sequence.spec.lockstep))
            .then(|| self.limits.max_batched_tokens.saturating_sub(row_count))
    }

    /// The maximum number of draft tokens that `slice` can currently take.
    pub fn count_draft_capacity(&self, slice: &ScheduledSlice) -> usize {
        let (sequence, block_size) = (&self.running[slice.index], self.block_manager.shape().page_tokens);
        let end = sequence.spec.tokens.len();
        let limit = match sequence.slot {
            // One slot beyond a full batch is reserved for rollback. The rest are for snapshots.
            Some(_) if self.states.used_count() > self.limits.max_batch => end,
            // Only a step that ends at a block boundary can snapshot the state for the next turn.
            Some(_) if sequence.spec.uses_prefix_cache => end.next_multiple_of(block_size),
            _ => (sequence.block_table.ids().len() + self.block_manager.available_count()).saturating_mul(block_size),
        };
        limit - end
    }

    /// Appends as many of `draft_tokens` to `slice` as fit.
    pub fn add_draft_tokens(&mut self, slice: &mut ScheduledSlice, draft_tokens: &[u32]) {
        let draft_tokens = &draft_tokens[..draft_tokens.len().min(self.count_draft_capacity(slice))];
        let sequence = &mut self.running[slice.index];
        if draft_tokens.is_empty() {
            return;
        }
        if let Some(own_slot) = sequence.slot {
            let Some(backup_slot) = self.states.allocate_slot() else { return };
            self.states.restore(own_slot, backup_slot);
            sequence.backup_slot = Some(backup_slot);
        }
        let end = sequence.spec.tokens.len() + draft_tokens.len();
        if self.block_manager.allocate_blocks(&mut sequence.block_table, end) {
            sequence.spec.tokens.extend(draft_tokens);
            slice.draft_token_count = draft_tokens.len();
        }
    }

    /// The draft tokens that were added to `slice`.
    pub fn get_draft_tokens(&self, slice: &ScheduledSlice) -> &[u32] {
        let tokens = &self.running[slice.index].spec.tokens;
        &tokens[tokens.len() - slice.draft_token_count..]
    }
}
