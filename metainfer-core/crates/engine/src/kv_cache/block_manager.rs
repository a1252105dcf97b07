//! The block manager: allocates reference-counted KV cache blocks to block tables, and implements prefix caching. Every
//! block is free, cached (unreferenced, evicted in LRU order) or in use.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use metainfer_compute::KvCacheShape;

/// The block table of one sequence: its block ids in order of position.
#[derive(Debug, Default)]
pub(crate) struct BlockTable {
    ids: Vec<u32>,
    /// This many leading blocks are full, immutable and in the prefix cache.
    shared_count: usize,
}

impl BlockTable {
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }

    pub fn shared_ids(&self) -> &[u32] {
        &self.ids[..self.shared_count]
    }
}

/// Identifies all tokens up to the end of a shared block. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PrefixId(u64);

/// The prefix cache key. Keys are compared in full, so a hash collision cannot confuse two prefixes.
#[derive(Clone, PartialEq, Eq, Hash)]
struct BlockKey {
    /// The serial of the preceding block, or 0. Unlike a block id, a serial is never reused.
    parent_serial: u64,
    tokens: Arc<[u32]>,
}

#[derive(Default)]
struct Block {
    ref_count: usize,
    key: Option<BlockKey>,
    serial: u64,
    released_at: u64,
}

pub(crate) struct BlockManager {
    shape: KvCacheShape,
    /// While more blocks than this are cached, they are evicted before new memory is committed.
    max_cached_blocks: usize,
    /// The blocks that were ever allocated. The rest have no memory committed yet.
    blocks: Vec<Block>,
    free_ids: Vec<u32>,
    /// Cached blocks by release time, so the first is the least recently used.
    evictable_ids: BTreeMap<u64, u32>,
    ids_by_key: HashMap<BlockKey, u32>,
    clock: u64,
}

impl BlockManager {
    pub fn new(shape: KvCacheShape, max_cached_blocks: usize) -> Self {
        let (blocks, free_ids, evictable_ids, ids_by_key) = Default::default();
        Self { shape, max_cached_blocks, blocks, free_ids, evictable_ids, ids_by_key, clock: 0 }
    }

    pub fn shape(&self) -> KvCacheShape {
        self.shape
    }

    pub fn allocated_count(&self) -> usize {
        self.blocks.len()
    }

    pub fn cached_count(&self) -> usize {
        self.evictable_ids.len()
    }

    pub fn used_count(&self) -> usize {
        self.blocks.len() - self.free_ids.len() - self.evictable_ids.len()
    }

    /// The number of blocks that can be allocated, with eviction if necessary.
    pub fn available_count(&self) -> usize {
        self.shape.page_count - self.used_count()
    }

    /// The number of additional blocks that `table` needs to hold `positions` tokens.
    pub fn count_missing_blocks(&self, table: &BlockTable, positions: usize) -> usize {
        positions.div_ceil(self.shape.page_tokens).saturating_sub(table.ids.len())
    }

    /// Extends `table` to hold `positions` tokens, or changes nothing and returns false.
    pub fn allocate_blocks(&mut self, table: &mut BlockTable, positions: usize) -> bool {
        let missing_count = self.count_missing_blocks(table, positions);
        let fits = missing_count <= self.available_count();
        if fits {
            table.ids.extend((0..missing_count).filter_map(|_| self.allocate_block()));
        }
        fits
    }

    /// Releases the blocks of `table` beyond `positions` tokens. They must not be shared.
    pub fn truncate(&mut self, table: &mut BlockTable, positions: usize) {
        for id in table.ids.split_off(positions.div_ceil(self.shape.page_tokens)) {
            self.release_block(id);
        }
    }

    /// Prefix cache lookup: extends `table` with the cached blocks that match `tokens`, the start of its sequence.
    /// Returns the number of tokens in its shared blocks.
    pub fn match_prefix(&mut self, table: &mut BlockTable, tokens: &[u32]) -> usize {
        while let Some(&cached_id) = self.get_next_key(table, tokens).and_then(|key| self.ids_by_key.get(&key)) {
            self.attach_cached_block(table, cached_id);
        }
        table.shared_count * self.shape.page_tokens
    }

    /// The end position and prefix id of each block that [`Self::match_prefix`] would attach.
    pub fn find_cached_prefixes(&self, table: &BlockTable, tokens: &[u32]) -> Vec<(usize, PrefixId)> {
        let (block_size, PrefixId(mut parent_serial)) = (self.shape.page_tokens, self.get_prefix_id(table));
        let chunks = tokens.chunks_exact(block_size).enumerate().skip(table.shared_count);
        let matches = chunks.map_while(|(index, tokens)| {
            parent_serial =
                self.blocks[*self.ids_by_key.get(&BlockKey { parent_serial, tokens: tokens.into() })? as usize].serial;
            Some(((index + 1) * block_size, PrefixId(parent_serial)))
        });
        matches.collect()
    }

    /// The prefix id of the shared blocks of `table`.
    pub fn get_prefix_id(&self, table: &BlockTable) -> PrefixId {
        PrefixId(table.shared_ids().last().map_or(0, |&id| self.blocks[id as usize].serial))
    }

    /// Adds the blocks that the `computed` tokens fill to the prefix cache. A duplicate of a cached block is replaced
    /// by that block.
    pub fn cache_full_blocks(&mut self, table: &mut BlockTable, computed: &[u32]) {
        while let Some(key) = self.get_next_key(table, computed) {
            if let Some(&cached_id) = self.ids_by_key.get(&key) {
                self.attach_cached_block(table, cached_id);
            } else {
                let id = table.ids[table.shared_count];
                let serial = self.advance_clock();
                self.ids_by_key.insert(key.clone(), id);
                self.blocks[id as usize] = Block { ref_count: 1, key: Some(key), serial, released_at: 0 };
                table.shared_count += 1;
            }
        }
    }

    /// Empties `table`. The last block is released first, so that eviction shortens a prefix from its end.
    pub fn release(&mut self, table: &mut BlockTable) {
        for id in std::mem::take(table).ids.into_iter().rev() {
            self.release_block(id);
        }
    }

    fn get_next_key(&self, table: &BlockTable, tokens: &[u32]) -> Option<BlockKey> {
        let tokens = tokens.chunks_exact(self.shape.page_tokens).nth(table.shared_count)?;
        Some(BlockKey { parent_serial: self.get_prefix_id(table).0, tokens: tokens.into() })
    }

    /// Makes `cached_id` the next shared block of `table`, replacing any private block at that index.
    fn attach_cached_block(&mut self, table: &mut BlockTable, cached_id: u32) {
        let block = &mut self.blocks[cached_id as usize];
        if block.ref_count == 0 {
            self.evictable_ids.remove(&block.released_at);
        }
        block.ref_count += 1;
        match table.ids.get_mut(table.shared_count) {
            Some(private_id) => self.release_block(std::mem::replace(private_id, cached_id)),
            None => table.ids.push(cached_id),
        }
        table.shared_count += 1;
    }

    /// Prefers a free block, whose memory is already committed. Committed memory is never returned, so more is
    /// committed only to keep the last `max_cached_blocks` cached blocks.
    fn allocate_block(&mut self) -> Option<u32> {
        let id = if let Some(id) = self.free_ids.pop() {
            id
        } else if self.blocks.len() < self.shape.page_count && self.evictable_ids.len() <= self.max_cached_blocks {
            self.blocks.push(Block::default());
            (self.blocks.len() - 1) as u32
        } else {
            self.evictable_ids.pop_first()?.1
        };
        let old = std::mem::replace(&mut self.blocks[id as usize], Block { ref_count: 1, ..Block::default() });
        if let Some(key) = old.key {
            self.ids_by_key.remove(&key);
        }
        Some(id)
    }

    fn release_block(&mut self, id: u32) {
        let now = self.advance_clock();
        let block = &mut self.blocks[id as usize];
        block.ref_count -= 1;
        if block.ref_count > 0 {
            return;
        }
        if block.key.is_some() {
            block.released_at = now;
            self.evictable_ids.insert(now, id);
        } else {
            self.free_ids.push(id);
        }
    }

    fn advance_clock(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}

#[cfg(test)]
impl BlockManager {
    /// Checks the invariants against `tables`, which must be all block tables.
    pub fn assert_consistent<'a>(&self, tables: impl Iterator<Item = &'a BlockTable>) {
        let mut ref_counts = vec![0; self.blocks.len()];
        for table in tables {
            for (index, &id) in table.ids.iter().enumerate() {
                ref_counts[id as usize] += 1;
                assert_eq!(self.blocks[id as usize].key.is_some(), index < table.shared_count);
            }
        }
        for (id, block) in (0..).zip(&self.blocks) {
            assert_eq!(block.ref_count, ref_counts[id as usize]);
            let (is_unreferenced, is_evictable) =
                (block.ref_count == 0, self.evictable_ids.get(&block.released_at) == Some(&id));
            assert_eq!(self.free_ids.contains(&id), is_unreferenced && block.key.is_none());
            assert_eq!(is_evictable, is_unreferenced && block.key.is_some());
            match &block.key {
                Some(key) => assert_eq!(self.ids_by_key.get(key), Some(&id)),
                None => assert!(block.ref_count <= 1),
            }
        }
        let free_count = self.free_ids.len() + self.shape.page_count - self.blocks.len();
        let used_count = ref_counts.iter().filter(|&&count| count > 0).count();
        assert_eq!(free_count + self.evictable_ids.len() + used_count, self.shape.page_count);
        assert_eq!(self.ids_by_key.len(), self.blocks.iter().filter(|block| block.key.is_some()).count());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_manager(block_count: usize) -> BlockManager {
        BlockManager::new(KvCacheShape { page_count: block_count, page_tokens: 2, state_slot_count: 0 }, block_count)
    }

    fn prefill(manager: &mut BlockManager, tokens: &[u32]) -> BlockTable {
        let mut table = BlockTable::default();
        assert!(manager.allocate_blocks(&mut table, tokens.len()));
        manager.cache_full_blocks(&mut table, tokens);
        table
    }

    fn prefill_and_release(manager: &mut BlockManager, tokens: &[u32]) {
        let mut table = prefill(manager, tokens);
        manager.release(&mut table);
    }

    fn count_cached_tokens(manager: &mut BlockManager, tokens: &[u32]) -> usize {
        let mut table = BlockTable::default();
        let positions = manager.match_prefix(&mut table, tokens);
        manager.release(&mut table);
        positions
    }

    #[test]
    fn only_full_blocks_with_the_same_prefix_are_reused() {
        let mut manager = create_manager(8);
        prefill_and_release(&mut manager, &[1, 2, 3, 4, 5]);
        prefill_and_release(&mut manager, &[7, 7]);
        assert_eq!(count_cached_tokens(&mut manager, &[1, 2, 3, 4, 5]), 4);
        assert_eq!(count_cached_tokens(&mut manager, &[1, 2, 3, 9]), 2);
        assert_eq!(count_cached_tokens(&mut manager, &[7, 7, 3, 4]), 2);
        assert_eq!(count_cached_tokens(&mut manager, &[3, 4]), 0);
    }

    #[test]
    fn eviction_starts_at_the_end_of_the_least_recently_used_prefix() {
        let mut manager = create_manager(4);
        prefill_and_release(&mut manager, &[1, 2, 3, 4]);
        prefill_and_release(&mut manager, &[5, 6, 7, 8]);
        count_cached_tokens(&mut manager, &[1, 2, 3, 4]);
        prefill_and_release(&mut manager, &[9, 9]);
        assert_eq!(count_cached_tokens(&mut manager, &[1, 2, 3, 4]), 4);
        assert_eq!(count_cached_tokens(&mut manager, &[5, 6, 7, 8]), 2);
    }

    #[test]
    fn duplicate_blocks_are_deduplicated() {
        let mut manager = create_manager(8);
        let tables = [prefill(&mut manager, &[1, 2, 3]), prefill(&mut manager, &[1, 2, 4])];
        assert_eq!(tables[0].shared_ids(), tables[1].shared_ids());
        assert_eq!(manager.used_count(), 3);
        manager.assert_consistent(tables.iter());
    }

    #[test]
    fn free_blocks_are_reused_before_new_allocations() {
        let mut manager = create_manager(100);
        for token in 0..10 {
            prefill_and_release(&mut manager, &[token]);
        }
        assert_eq!(manager.allocated_count(), 1);
    }

    #[test]
    fn distinct_prompts_allocate_at_most_the_longest_plus_max_cached_blocks() {
        let mut manager = BlockManager::new(KvCacheShape { page_count: 1000, page_tokens: 2, state_slot_count: 0 }, 4);
        for token in 0..100 {
            prefill_and_release(&mut manager, &[token; 6]);
        }
        assert_eq!(manager.allocated_count(), 3 + 4);
        assert_eq!([99, 98, 96].map(|token| count_cached_tokens(&mut manager, &[token; 6])), [6, 6, 0]);
    }

    #[test]
    fn prefix_longer_than_max_cached_blocks_is_fully_reused() {
        let mut manager = BlockManager::new(KvCacheShape { page_count: 1000, page_tokens: 2, state_slot_count: 0 }, 4);
        prefill_and_release(&mut manager, &[1; 100]);
        assert_eq!(count_cached_tokens(&mut manager, &[1; 120]), 100);
    }

    #[test]
    fn failed_allocation_evicts_nothing() {
        let mut manager = create_manager(2);
        prefill_and_release(&mut manager, &[1, 2]);
        assert!(!manager.allocate_blocks(&mut BlockTable::default(), 5));
        assert_eq!((manager.cached_count(), manager.used_count()), (1, 0));
    }
}
