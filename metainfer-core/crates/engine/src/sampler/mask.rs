//! Bit masks of allowed tokens, in the layout of [`metainfer_compute::RowSampling::mask`].

/// The mask that allows `ids`, which must be below `vocabulary_size`.
pub(crate) fn create_mask(ids: &[u32], vocabulary_size: usize) -> Vec<u32> {
    let mut mask = vec![0; vocabulary_size.div_ceil(32)];
    for &id in ids {
        mask[id as usize / 32] |= 1 << (id % 32);
    }
    mask
}

pub(crate) fn is_allowed(mask: &[u32], id: u32) -> bool {
    mask.get(id as usize / 32).is_some_and(|word| word >> (id % 32) & 1 == 1)
}

/// Makes `masked` a copy of `logits` with minus infinity for each token that `mask` rules out.
pub(crate) fn apply_mask(mask: &[u32], logits: &[f32], masked: &mut Vec<f32>) {
    masked.clear();
    masked.resize(logits.len(), f32::NEG_INFINITY);
    let chunks = masked.chunks_mut(32).zip(logits.chunks(32)).zip(mask);
    for ((targets, sources), word) in chunks.filter(|&(_, &word)| word != 0) {
        for (bit, (target, &source)) in targets.iter_mut().zip(sources).enumerate() {
            *target = if word >> bit & 1 == 1 { source } else { f32::NEG_INFINITY };
        }
    }
}
