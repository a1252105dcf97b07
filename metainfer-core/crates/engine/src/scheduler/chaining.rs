//! Overlap scheduling: schedules a decode step while its predecessor is still running, before its tokens are known.

use metainfer_compute::Segment;

use super::{ScheduledSlice, Scheduler, TokenAllocation};

impl Scheduler {
    /// The step after the uncommitted `slices`, with one slice for each, in order. `None` unless that step only
    /// decodes: it must not have to admit or preempt a sequence, or follow draft tokens or a copy of a recurrent state.
    pub fn schedule_chained(&mut self, slices: &[ScheduledSlice]) -> Option<Vec<ScheduledSlice>> {
        let can_admit =
            !self.waiting.is_empty() && self.running.len() < self.limits.max_batch && !self.is_admission_blocked;
        if can_admit || slices.len() != self.running.len() {
            return None;
        }
        let mut missing_block_count = 0;
        for slice in slices {
            let sequence = &self.running[slice.index];
            let token_count = sequence.spec.tokens.len();
            let needs_snapshot =
                sequence.saves_state() && token_count.is_multiple_of(self.block_manager.shape().page_tokens);
            if slice.draft_token_count > 0 || sequence.is_prefilling() || !sequence.is_at_last_token() || needs_snapshot
            {
                return None;
            }
            missing_block_count += self.block_manager.count_missing_blocks(&sequence.block_table, token_count + 1);
        }
        if missing_block_count > self.block_manager.available_count() {
            return None;
        }
        let chained_slices = slices.iter().enumerate().map(|(segment_index, slice)| {
            let sequence = &mut self.running[slice.index];
            self.block_manager.allocate_blocks(&mut sequence.block_table, sequence.spec.tokens.len() + 1);
            let allocation = TokenAllocation { count: 1, snapshot_position: None };
            ScheduledSlice { segment_index, allocation, ..*slice }
        });
        Some(chained_slices.collect())
    }

    /// The segment of a chained `slice` whose predecessor is not committed yet.
    pub fn get_chained_segment<'a>(&'a self, slice: &ScheduledSlice, pending_token: &'a u32) -> Segment<'a> {
        let sequence = &self.running[slice.index];
        Segment {
            tokens: std::slice::from_ref(pending_token),
            start_position: sequence.spec.tokens.len(),
            block_table: sequence.block_table.ids(),
            logit_count: 1,
            state_slot: sequence.slot.unwrap_or(0),
            prompt_length: sequence.prompt_tokens,
        }
    }

    /// Drops the slices of removed sequences, and updates the indices of the others.
    pub fn retain_running(&self, slices: &mut Vec<ScheduledSlice>) {
        slices.retain_mut(|slice| {
            let index = self.running.binary_search_by_key(&slice.id, |sequence| sequence.id);
            index.map(|index| slice.index = index).is_ok()
        });
    }
}
