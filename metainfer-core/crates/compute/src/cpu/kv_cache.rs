//! One layer's paged KV cache, in blocks of 16 positions laid out for the attention kernels.
//!
//! A block stores its keys as `[element, position]`, so that one vector scores 16 positions, then its values as
//! `[position, element]`.

use super::format::Element;
use super::memory::DisjointSlice;
use super::pool::ThreadPool;
use super::simd::{LANES, Simd};
use crate::backend::HeadLayout;
use crate::batch::Batch;
use crate::region::Region;
use crate::{KvCacheShape, Result};

/// Up to this many rows are stored on one thread, which is faster than dispatching tasks.
const MAX_SERIAL_ROWS: usize = 8;

pub struct KvCache {
    /// In `[KV head, block]` order.
    region: Region,
    layout: Layout,
}

#[derive(Clone, Copy)]
struct Layout {
    heads: HeadLayout,
    shape: KvCacheShape,
}

impl Layout {
    /// The number of vectors in a block's keys, and also in its values.
    fn count_key_vectors(self) -> usize {
        self.heads.dim.next_multiple_of(LANES)
    }

    fn count_head_vectors(self) -> usize {
        self.shape.page_count * (self.shape.page_tokens / LANES) * 2 * self.count_key_vectors()
    }

    /// Maps a sequence's logical `block` through its block table to a vector offset within one head.
    #[inline(always)]
    fn get_block_offset(self, block_table: &[u32], block: usize) -> usize {
        let blocks_per_page = self.shape.page_tokens / LANES;
        (block_table[block / blocks_per_page] as usize * blocks_per_page + block % blocks_per_page)
            * 2
            * self.count_key_vectors()
    }
}

/// The keys and values of 16 positions.
#[derive(Clone, Copy)]
pub struct Block<'a, T> {
    /// A vector for each element of the head.
    pub keys: &'a [[T; LANES]],
    /// For each position, the head's elements padded to whole vectors.
    pub values: &'a [[T; LANES]],
}

impl KvCache {
    pub fn bytes_per_token(heads: HeadLayout, element_bytes: usize) -> usize {
        2 * heads.kv * heads.dim.next_multiple_of(LANES) * element_bytes
    }

    pub fn new(heads: HeadLayout, shape: KvCacheShape, element_bytes: usize) -> Result<Self> {
        let token_count = shape.page_count.saturating_mul(shape.page_tokens);
        let bytes = token_count.saturating_mul(Self::bytes_per_token(heads, element_bytes));
        Ok(Self { region: Region::allocate_sparse(bytes)?, layout: Layout { heads, shape } })
    }

    #[inline(always)]
    pub fn block<T: Element>(&self, head: usize, block_table: &[u32], block: usize) -> Block<'_, T> {
        let start = head * self.layout.count_head_vectors() + self.layout.get_block_offset(block_table, block);
        let key_vectors = self.layout.count_key_vectors();
        let (keys, values) = self.region.as_slice()[start..start + 2 * key_vectors].split_at(key_vectors);
        Block { keys, values }
    }

    /// Stores the keys and values in a batch's fused rows.
    pub fn store<S: Simd, T: Element>(&mut self, simd: S, pool: &ThreadPool, fused: &[f32], batch: &Batch<'_>) {
        let layout = self.layout;
        let all_vectors = DisjointSlice::new(self.region.as_mut_slice::<[T; LANES]>());
        let store_head = |head: usize| {
            // SAFETY: each task has its own head.
            let vectors = unsafe {
                all_vectors.slice(head * layout.count_head_vectors()..(head + 1) * layout.count_head_vectors())
            };
            simd.vectorize(
                #[inline(always)]
                || store_head(simd, layout, head, fused, batch, vectors),
            );
        };
        if fused.len() <= MAX_SERIAL_ROWS * layout.heads.fused_width() {
            (0..layout.heads.kv).for_each(store_head);
        } else {
            pool.run(layout.heads.kv, &store_head);
        }
    }
}

#[inline(always)]
fn store_head<S: Simd, T: Element>(
    simd: S,
    layout: Layout,
    head: usize,
    fused: &[f32],
    batch: &Batch<'_>,
    vectors: &mut [[T; LANES]],
) {
    let (heads, key_vectors) = (layout.heads, layout.count_key_vectors());
    for (first_row, segment) in batch.segments() {
        for offset in 0..segment.tokens.len() {
            let key = &fused[(first_row + offset) * heads.fused_width() + heads.query_width() + head * heads.dim..];
            let (key, value) = (&key[..heads.dim], &key[heads.kv_width()..][..heads.dim]);
            let (block, slot) = ((segment.start_position + offset) / LANES, (segment.start_position + offset) % LANES);
            let (keys, values) = vectors[layout.get_block_offset(segment.block_table, block)..][..2 * key_vectors]
                .split_at_mut(key_vectors);
            for (elements, rows) in key.chunks(LANES).zip(keys.chunks_mut(LANES)) {
                for (element, row) in T::narrow(simd, simd.load_partial(elements)).into_iter().zip(rows) {
                    row[slot] = element;
                }
            }
            for (elements, stored) in value.chunks(LANES).zip(&mut values[slot * key_vectors / LANES..]) {
                *stored = T::narrow(simd, simd.load_partial(elements));
            }
        }
    }
}
