//! The calibration pass, which collects [`CalibrationStats`]. Each layer is packed, run and dropped, so the model need
//! not fit in memory.

use std::cell::RefCell;

use super::WeightStore;
use super::build::check_not_empty;
use super::layer::{Step, apply_norm};
use crate::backend::Operators;
use crate::batch::{Batch, BatchLimits};
use crate::calibration::{CalibrationStats, compute_channel_stats};
use crate::{Architecture, KvCacheShape, Result, Segment};

/// Runs `tokens` through the model. `progress` receives the completed and total layer counts.
pub(crate) fn calibrate<K: Operators>(
    mut store: WeightStore<K>,
    architecture: &Architecture,
    tokens: &[u32],
    progress: &mut dyn FnMut(usize, usize),
) -> Result<CalibrationStats> {
    check_not_empty(architecture)?;
    let (kernels, hidden_size) = (&*store.kernels.clone(), architecture.hidden_size);
    let vocabulary_size = store.tensors.count_outputs(&architecture.embedding.tokens)?;
    let embedding = store.build_embedding(&architecture.embedding, vocabulary_size, hidden_size)?;
    let position_count = embedding.positions.as_ref().map(Vec::len);
    let valid_tokens = tokens.iter().copied().filter(|&token| (token as usize) < vocabulary_size);
    let tokens: Vec<u32> = valid_tokens.take(position_count.unwrap_or(usize::MAX)).collect();
    let mut stats = CalibrationStats::default();
    if tokens.is_empty() {
        return Ok(stats);
    }

    let cache = KvCacheShape {
        page_count: 1,
        page_tokens: tokens.len().next_multiple_of(KvCacheShape::PAGE_UNIT),
        state_slot_count: 1,
    };
    let segments = [Segment::new(&tokens, 0, &[0])];
    let batch = Batch::new(&segments, BatchLimits { vocabulary_size, position_count, cache })?;
    let mut hidden = embedding.forward(kernels, &batch);
    drop(embedding);
    let mut record_stats = |step: &Step<'_, K>| {
        for (matrix_id, values) in step.take_trace() {
            stats.extend(matrix_id.map(|id| (id, compute_channel_stats(&values, tokens.len()))));
        }
    };
    let create_traced_step =
        |rotaries: &[_]| Step { trace: Some(RefCell::default()), ..Step::new(kernels, rotaries, &batch) };
    for (index, layer) in architecture.layers.iter().enumerate() {
        progress(index, architecture.layers.len());
        store.clear_packed();
        let mut rotaries = Vec::new();
        let mut layer = store.build_layer(layer, hidden_size, cache, &mut rotaries)?;
        let step = create_traced_step(&rotaries);
        hidden = layer.forward(&step, hidden);
        record_stats(&step);
    }
    let head = store.tensors.open_matrix(&[(&architecture.head.projection.weight, vocabulary_size)], hidden_size)?;
    let step = create_traced_step(&[]);
    let final_norm = store.build_norm(&architecture.final_norm, hidden_size)?;
    step.record_activation(Some(head.compute_id()), &apply_norm(kernels, hidden, &final_norm));
    record_stats(&step);
    Ok(stats)
}
