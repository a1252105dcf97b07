//! Anonymous memory mappings for packed weights, the KV cache and recurrent state.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

use crate::{ComputeError, Result, lock};

/// Bytes in a cache line.
pub const CACHE_LINE_BYTES: usize = 64;

/// A zeroed, page-aligned anonymous mapping, committed on first write.
pub struct Region(MmapRaw);

impl Region {
    /// Uses huge pages, which reduce TLB misses when weights are streamed.
    pub fn allocate_dense(bytes: usize) -> Result<Self> {
        let region = Self::new(MmapOptions::new().len(bytes), bytes, "weights")?;
        #[cfg(target_os = "linux")]
        let _ = region.0.advise(memmap2::Advice::HugePage);
        Ok(region)
    }

    /// Avoids huge pages, which would commit far more than is written. Most of a KV cache may never be used.
    pub fn allocate_sparse(bytes: usize) -> Result<Self> {
        let region = Self::new(MmapOptions::new().len(bytes).no_reserve_swap(), bytes, "the KV cache")?;
        #[cfg(target_os = "linux")]
        let _ = region.0.advise(memmap2::Advice::NoHugePage);
        Ok(region)
    }

    fn new(options: &MmapOptions, bytes: usize, purpose: &str) -> Result<Self> {
        let map_error =
            |cause| ComputeError::Resources { resource: format!("{} MiB for {purpose}", bytes >> 20), cause };
        options.map_anon().map(|map| Self(map.into())).map_err(map_error)
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the region owns the mapping. An arena writes through a shared reference, but never exposes its whole
        // region.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.0.as_ptr(), self.0.len()) })
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: the region owns the mapping.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr(), self.0.len()) })
    }
}

/// An immutable slice of a [`Region`], which keeps the region alive.
#[derive(Clone)]
pub struct SharedRegion {
    region: Arc<Region>,
    range: Range<usize>,
}

impl From<Region> for SharedRegion {
    fn from(region: Region) -> Self {
        Self { range: 0..region.bytes(), region: Arc::new(region) }
    }
}

impl SharedRegion {
    /// `None` if the range is out of bounds.
    pub fn slice(&self, start: usize, bytes: usize) -> Option<Self> {
        let end = start.checked_add(bytes).filter(|&end| end <= self.bytes())?;
        Some(Self { region: self.region.clone(), range: self.range.start + start..self.range.start + end })
    }

    pub fn bytes(&self) -> usize {
        self.range.len()
    }

    #[inline]
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is within the region, and is no longer written.
        let bytes = unsafe { std::slice::from_raw_parts(self.region.0.as_ptr().add(self.range.start), self.bytes()) };
        bytemuck::cast_slice(bytes)
    }
}

/// A bump allocator for small matrices, none of which would fill a huge page in a separate region.
#[derive(Default)]
pub struct Arena(Mutex<Option<SharedRegion>>);

impl Arena {
    const CHUNK_BYTES: usize = 64 << 20;

    /// Allocates `bytes` zeroed bytes, and initializes them with `write`.
    pub fn allocate_with(&self, bytes: usize, write: impl FnOnce(&mut [u8])) -> Result<SharedRegion> {
        let part =
            if bytes > Self::CHUNK_BYTES / 4 { Region::allocate_dense(bytes)?.into() } else { self.take(bytes)? };
        let SharedRegion { region, range } = &part;
        // SAFETY: the range is within the region, and no other allocation overlaps it.
        write(unsafe { std::slice::from_raw_parts_mut(region.0.as_mut_ptr().add(range.start), bytes) });
        Ok(part)
    }

    fn take(&self, bytes: usize) -> Result<SharedRegion> {
        let mut unused = lock(&self.0);
        let SharedRegion { region, range } = match unused.take().filter(|unused| unused.bytes() >= bytes) {
            Some(unused) => unused,
            None => Region::allocate_dense(Self::CHUNK_BYTES)?.into(),
        };
        let end = range.start + bytes;
        *unused =
            Some(SharedRegion { region: region.clone(), range: end.next_multiple_of(CACHE_LINE_BYTES)..range.end });
        Ok(SharedRegion { region, range: range.start..end })
    }
}
