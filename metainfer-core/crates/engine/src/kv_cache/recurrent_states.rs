//! Allocates slots of recurrent state, and keeps snapshots of them for prefix caching. Every slot is free, a snapshot
//! or in use. A state is shared by copying it, since a step overwrites it.

use std::collections::{HashMap, VecDeque};

use crate::kv_cache::block_manager::PrefixId;

/// A copy between two slots that the model must make before its next step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StateCopy {
    pub from: u32,
    pub to: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetentionPolicy {
    /// The progress of a running sequence, replaced by its next snapshot.
    Temporary,
    /// Later prompts are likely to resume from it.
    Persistent,
}

struct Snapshot {
    slot: u32,
    retention: RetentionPolicy,
    used_at: u64,
}

pub(crate) struct StateManager {
    slot_count: usize,
    /// At this many snapshots, a new one evicts another instead of committing more memory.
    max_snapshot_count: usize,
    /// The slots that were ever allocated. The rest have no memory committed yet.
    allocated_count: usize,
    free_slots: Vec<u32>,
    snapshots: HashMap<PrefixId, Snapshot>,
    /// The copies that the model has not executed yet, in order.
    pending_copies: VecDeque<StateCopy>,
    clock: u64,
}

impl StateManager {
    pub fn new(slot_count: usize, max_snapshot_count: usize) -> Self {
        let (free_slots, snapshots, pending_copies) = Default::default();
        Self { slot_count, max_snapshot_count, allocated_count: 0, free_slots, snapshots, pending_copies, clock: 0 }
    }

    /// Whether the model has recurrent state at all.
    pub fn is_enabled(&self) -> bool {
        self.slot_count > 0
    }

    pub fn allocated_count(&self) -> usize {
        self.allocated_count
    }

    pub fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    pub fn used_count(&self) -> usize {
        self.allocated_count - self.free_slots.len() - self.snapshots.len()
    }

    /// A slot for a sequence, or `None` if all are in use. Its content is stale.
    pub fn allocate_slot(&mut self) -> Option<u32> {
        self.allocate_or_evict(self.snapshots.len() <= self.max_snapshot_count)
    }

    pub fn release(&mut self, slot: u32) {
        self.free_slots.push(slot);
    }

    /// The slot of the snapshot after `prefix`. Updates its LRU time.
    pub fn find(&mut self, prefix: PrefixId) -> Option<u32> {
        let snapshot = self.snapshots.get_mut(&prefix)?;
        self.clock += 1;
        snapshot.used_at = self.clock;
        Some(snapshot.slot)
    }

    /// `from` equals `to` if allocating `to` evicted that same snapshot.
    pub fn restore(&mut self, from: u32, to: u32) {
        if from != to {
            self.pending_copies.push_back(StateCopy { from, to });
        }
    }

    /// Snapshots slot `from` as the state after `prefix`, if a slot is available.
    pub fn save(&mut self, from: u32, prefix: PrefixId, retention: RetentionPolicy) {
        if self.find(prefix).is_none()
            && let Some(slot) = self.allocate_or_evict(self.snapshots.len() < self.max_snapshot_count)
        {
            self.pending_copies.push_back(StateCopy { from, to: slot });
            self.snapshots.insert(prefix, Snapshot { slot, retention, used_at: 0 });
            self.find(prefix);
        }
        if retention == RetentionPolicy::Persistent {
            self.make_persistent(prefix);
        }
    }

    pub fn make_persistent(&mut self, prefix: PrefixId) {
        if let Some(snapshot) = self.snapshots.get_mut(&prefix) {
            snapshot.retention = RetentionPolicy::Persistent;
        }
    }

    pub fn remove_temporary(&mut self, prefix: PrefixId) {
        if self.snapshots.get(&prefix).is_some_and(|snapshot| snapshot.retention == RetentionPolicy::Temporary) {
            self.free_slots.extend(self.snapshots.remove(&prefix).map(|snapshot| snapshot.slot));
        }
    }

    /// Executes the pending copies with `copy`. A failed copy and all after it stay pending, so no step can run on a
    /// slot whose content differs from this bookkeeping.
    pub fn flush_copies<E>(&mut self, mut copy: impl FnMut(StateCopy) -> Result<(), E>) -> Result<(), E> {
        while let Some(&pending) = self.pending_copies.front() {
            copy(pending)?;
            self.pending_copies.pop_front();
        }
        Ok(())
    }

    fn allocate_or_evict(&mut self, can_grow: bool) -> Option<u32> {
        if self.free_slots.is_empty() && can_grow && self.allocated_count < self.slot_count {
            self.allocated_count += 1;
            return Some((self.allocated_count - 1) as u32);
        }
        self.free_slots.pop().or_else(|| self.evict())
    }

    /// Evicts the least recently used snapshot. Temporary snapshots are renewed constantly, and a full batch of them
    /// would evict every other, so once they are half of all they are evicted first.
    fn evict(&mut self) -> Option<u32> {
        let temporary_count =
            self.snapshots.values().filter(|snapshot| snapshot.retention == RetentionPolicy::Temporary).count();
        let evicts_temporary_first = 2 * temporary_count >= self.snapshots.len();
        let rank = |snapshot: &Snapshot| {
            (evicts_temporary_first && snapshot.retention == RetentionPolicy::Persistent, snapshot.used_at)
        };
        let (&prefix, _) = self.snapshots.iter().min_by_key(|(_, snapshot)| rank(snapshot))?;
        self.snapshots.remove(&prefix).map(|snapshot| snapshot.slot)
    }
}

#[cfg(test)]
impl StateManager {
    /// Checks that each slot is exactly one of free, a snapshot or in `used_slots`, and that every temporary snapshot
    /// is the `latest` one of a running sequence.
    pub fn assert_consistent(&self, used_slots: impl Iterator<Item = u32>, latest: &[PrefixId]) {
        let mut slots: Vec<u32> = used_slots.chain(self.snapshots.values().map(|snapshot| snapshot.slot)).collect();
        slots.extend(&self.free_slots);
        slots.sort_unstable();
        assert!(self.allocated_count <= self.slot_count && slots.into_iter().eq(0..self.allocated_count as u32));
        for (prefix, snapshot) in &self.snapshots {
            assert!(snapshot.retention == RetentionPolicy::Persistent || latest.contains(prefix));
        }
    }
}
