//! Packed-weight cache: returns cached matrices in load order, and records every matrix so that the cache file can be
//! written.

use std::collections::{HashSet, VecDeque};
use std::sync::Mutex;

use crate::lock;
use crate::packed::{CachedMatrix, PackedWeights};
use crate::region::SharedRegion;
use crate::source::MatrixSource;

#[derive(Default)]
pub struct PackedWeightCache(Mutex<CacheState>);

#[derive(Default)]
struct CacheState {
    cached: VecDeque<CachedMatrix>,
    recorded: Vec<CachedMatrix>,
    /// The output count, input count and byte count of the cached matrices that were verified against their source.
    verified: HashSet<[usize; 3]>,
    has_misses: bool,
    is_disabled: bool,
}

impl PackedWeightCache {
    pub fn from_cached(weights: PackedWeights) -> Self {
        Self(Mutex::new(CacheState { cached: weights.0.into(), ..CacheState::default() }))
    }

    /// A cache that records nothing.
    pub fn disabled() -> Self {
        Self(Mutex::new(CacheState { is_disabled: true, ..CacheState::default() }))
    }

    pub fn has_cached_matrices(&self) -> bool {
        !lock(&self.0).cached.is_empty()
    }

    /// The next cached matrix, if it was packed from `source` and has `bytes` bytes. Otherwise all remaining ones are
    /// discarded.
    ///
    /// The first matrix of each size must also start with the result of `pack_prefix`. That costs a few rows, and
    /// detects a build whose packing changed without a version increment.
    pub fn take(
        &self,
        source: &MatrixSource,
        bytes: usize,
        pack_prefix: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Option<SharedRegion> {
        let mut state = lock(&self.0);
        let matrix = state.cached.pop_front()?;
        let is_match = matrix.id == source.compute_id()
            && matrix.region.bytes() == bytes
            && (!state.verified.insert([source.outputs, source.inputs, bytes])
                || pack_prefix().is_some_and(|prefix| matrix.region.as_slice::<u8>().starts_with(&prefix)));
        if !is_match {
            state.cached.clear();
            return None;
        }
        state.recorded.push(matrix.clone());
        Some(matrix.region)
    }

    /// Records a newly packed matrix.
    pub fn record(&self, source: &MatrixSource, region: SharedRegion) -> SharedRegion {
        let mut state = lock(&self.0);
        if !state.is_disabled {
            state.recorded.push(CachedMatrix { id: source.compute_id(), region: region.clone() });
            state.has_misses = true;
        }
        region
    }

    /// All matrices so far, or `None` if all were cached.
    pub fn get_newly_packed(&self) -> Option<PackedWeights> {
        let state = lock(&self.0);
        state.has_misses.then(|| PackedWeights(state.recorded.clone()))
    }
}
