//! Memory utilities of the CPU kernels: prefetching, pooled activation buffers, and disjoint parallel writes.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use burn::tensor::Bytes;
use bytemuck::Pod;

use crate::lock;

/// Prefetches a cache line into the L2 cache. The address need not be valid.
#[inline(always)]
pub fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast())
    }
}

/// Like [`prefetch`], but into the L1 cache.
#[inline(always)]
pub fn prefetch_l1(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast())
    }
}

/// A pool of activation buffers. A new buffer would cost a page fault per 4 KiB, in every layer.
#[derive(Default)]
pub struct BufferPool(Mutex<Vec<Arc<Bytes>>>);

impl BufferPool {
    /// Takes an unreferenced buffer of at least `words` 32-bit words, or allocates one.
    fn take(&self, words: usize) -> Arc<Bytes> {
        let mut buffers = lock(&self.0);
        let free = || buffers.iter().enumerate().filter(|(_, buffer)| Arc::strong_count(buffer) == 1);
        let fitting = free().filter(|(_, buffer)| buffer.len() >= 4 * words).min_by_key(|(_, buffer)| buffer.len());
        if let Some((index, _)) = fitting {
            return buffers.swap_remove(index);
        }
        // The new buffer replaces one that is too small, so that there are never more than are in use at once.
        if let Some((index, _)) = free().max_by_key(|(_, buffer)| buffer.len()) {
            buffers.swap_remove(index);
        }
        Arc::new(Bytes::from_elems(vec![0u32; words]))
    }

    /// Calls `work` with `count` values of unspecified content, and returns the buffer that starts with them.
    pub fn with_buffer<T: Pod>(&self, count: usize, work: impl FnOnce(&mut [T])) -> Arc<Bytes> {
        let bytes = count * size_of::<T>();
        let mut buffer = self.take(bytes.div_ceil(4));
        work(bytemuck::cast_slice_mut(&mut Arc::get_mut(&mut buffer).expect("the buffer was free")[..bytes]));
        lock(&self.0).push(buffer.clone());
        buffer
    }
}

/// A slice that several threads write to, in disjoint ranges.
pub struct DisjointSlice<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it returns only non-overlapping `&mut [T]`, which are `Send` if `T` is.
unsafe impl<T: Send> Sync for DisjointSlice<'_, T> {}

impl<'a, T> DisjointSlice<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other slice that overlaps `range` is in use while the result is.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is in bounds, and the caller has exclusive access to it.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// Range `index` of `parts` nearly equal ranges that cover `0..total`.
pub fn partition_range(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}
