//! Matrix multiplication of activations by a packed matrix. With few rows (GEMV), the weights are read once, as several
//! prefetched streams. With many rows (GEMM), they are processed in cache blocks.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{LazyLock, Mutex};

use super::CpuContext;
use super::format::{Format, GROUP_SIZE, Tile};
use super::matrix::PackedMatrix;
use super::memory::{DisjointSlice, partition_range, prefetch, prefetch_l1};
use super::simd::{LANES, Simd};
use crate::lock;
use crate::region::CACHE_LINE_BYTES;

/// The cache block size along the inputs, in groups, for a task with many rows.
const GROUPS_PER_PASS: usize = 32;
/// The prefetch distance of each weight stream.
const PREFETCH_BYTES: usize = 2048;
/// Below this many multiplications, a matmul is not split for multiple threads.
const MIN_PARALLEL_MULTIPLICATIONS: usize = 1 << 15;

/// AMD cores read fastest from one stream with hardware prefetching, and Intel cores from several streams that are
/// prefetched into the L1 cache.
static IS_AMD: LazyLock<bool> = LazyLock::new(|| {
    #[cfg(target_arch = "x86_64")]
    return std::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    #[cfg(not(target_arch = "x86_64"))]
    false
});

/// The rows that one microkernel call multiplies.
struct RowBlock {
    rows: Range<usize>,
    /// The row count rounded up to one that has a microkernel. The padding rows are zeros.
    height: usize,
}

/// The maximum number of rows whose accumulators fit in the registers.
const fn get_max_height<S: Simd, F: Format>() -> usize {
    match (S::HAS_32_REGISTERS, F::IS_INTEGER) {
        (true, _) => 12,
        (false, false) => 6,
        (false, true) => 4,
    }
}

/// Splits `rows` into row blocks. Only the last may be shorter.
fn split_rows<S: Simd, F: Format>(rows: usize) -> Vec<RowBlock> {
    let max_height = get_max_height::<S, F>();
    let row_block = |start: usize| {
        let count = max_height.min(rows - start);
        let height = [1, 2, 3, 4, 6, 8].into_iter().find(|&height| height >= count).unwrap_or(12);
        RowBlock { rows: start..start + count, height }
    };
    (0..rows).step_by(max_height).map(row_block).collect()
}

/// The operands that all tasks of a matmul share.
struct Matmul<'a, F: Format> {
    matrix: &'a PackedMatrix<F>,
    /// In `[row block, group, row in the block]` order.
    inputs: &'a [F::Input],
    bias: Option<&'a [f32]>,
    out: DisjointSlice<'a, f32>,
}

/// The part of a matmul that one microkernel call computes.
struct WorkItem<'a> {
    row_block: &'a RowBlock,
    panels: Range<usize>,
    groups: Range<usize>,
    /// The weights need software prefetching: no earlier row block or hardware prefetcher loads them.
    needs_prefetch: bool,
    is_single_stream: bool,
}

pub fn multiply<S: Simd, F: Format>(
    simd: S,
    context: &CpuContext,
    matrix: &PackedMatrix<F>,
    input: &[f32],
    bias: Option<&[f32]>,
    out: &mut [f32],
) {
    let (rows, groups) = (input.len() / matrix.inputs, matrix.groups());
    let row_blocks = split_rows::<S, F>(rows);
    let is_single_stream = rows == 1 && F::USES_DOT_PRODUCT && *IS_AMD;
    let passes = if row_blocks.len() == 1 { 1 } else { groups.div_ceil(GROUPS_PER_PASS) };
    let task_bytes = if row_blocks.len() == 1 {
        context.tuning.stream_bytes / if is_single_stream { 4 } else { 1 }
    } else {
        context.tuning.tile_bytes * passes
    };
    // Kernels take two or four panels at a time, so tasks are split between pairs.
    let pairs = matrix.panels().div_ceil(2);
    let threads = if out.len() * matrix.inputs < MIN_PARALLEL_MULTIPLICATIONS { 1 } else { context.pool.threads() };
    let tasks = size_of_val(matrix.blocks()).div_ceil(task_bytes).next_multiple_of(threads).min(pairs);

    let next = context.prefetch_predictor.predict_next(matrix.blocks());
    let next = if row_blocks.len() == 1 { next } else { 0..0 };
    let padded_rows = row_blocks.iter().map(|row_block| row_block.height).sum::<usize>();

    context.buffers.with_buffer(padded_rows * groups, |inputs| {
        prepare_inputs::<S, F>(simd, context, input, matrix, &row_blocks, inputs);
        let matmul = Matmul { matrix, inputs, bias, out: DisjointSlice::new(out) };
        let task = |task| {
            let pair_range = partition_range(pairs, tasks, task);
            let panels = 2 * pair_range.start..matrix.panels().min(2 * pair_range.end);
            for pass in 0..passes {
                for row_block in &row_blocks {
                    let groups = partition_range(groups, passes, pass);
                    let needs_prefetch = row_block.rows.start == 0 && !is_single_stream;
                    let work = WorkItem { row_block, panels: panels.clone(), groups, needs_prefetch, is_single_stream };
                    // SAFETY: each task has its own panels.
                    unsafe { matmul.run(simd, &work) };
                }
            }
        };
        context.pool.run_with_prefetch(tasks, &task, next);
    });
}

/// Converts the activations, in the order in which the kernels read them.
fn prepare_inputs<S: Simd, F: Format>(
    simd: S,
    context: &CpuContext,
    input: &[f32],
    matrix: &PackedMatrix<F>,
    row_blocks: &[RowBlock],
    prepared: &mut [F::Input],
) {
    let (width, groups) = (matrix.inputs, matrix.groups());
    let prepared = DisjointSlice::new(prepared);
    context.pool.run(row_blocks.len(), &|row_block| {
        let RowBlock { rows, height } = &row_blocks[row_block];
        // SAFETY: each task has its own row block.
        let prepared = unsafe { prepared.slice(rows.start * groups..(rows.start + height) * groups) };
        if rows.len() < *height {
            bytemuck::fill_zeroes(prepared);
        }
        simd.vectorize(
            #[inline(always)]
            || {
                let mut reordered = Vec::new();
                for (row, mut values) in input[rows.start * width..rows.end * width].chunks(width).enumerate() {
                    if let Some(order) = &matrix.column_order {
                        reordered.clear();
                        reordered.extend(order.iter().map(|&input| values[input as usize]));
                        values = &reordered;
                    }
                    let (full_groups, remainder) = values.as_chunks();
                    let mut last = [0.0; GROUP_SIZE];
                    last[..remainder.len()].copy_from_slice(remainder);
                    for group in 0..groups {
                        prepared[group * height + row] = F::prepare(simd, full_groups.get(group).unwrap_or(&last));
                    }
                }
            },
        );
    });
}

impl<F: Format> Matmul<'_, F> {
    /// # Safety
    /// No other thread accesses the panels of `work`.
    unsafe fn run<S: Simd>(&self, simd: S, work: &WorkItem) {
        // The constant conditions prevent compiling kernels that an instruction set never uses.
        macro_rules! dispatch_kernel {
            ($($rows:literal rows: $wide:literal or $narrow:literal panels),+) => {$(
                if const { $rows <= get_max_height::<S, F>() } && work.row_block.height == $rows {
                    return simd.vectorize(
                        #[inline(always)]
                        // SAFETY: guaranteed by the caller.
                        || unsafe {
                            if const { S::HAS_32_REGISTERS } {
                                self.run_microkernel::<S, $rows, $wide>(simd, work)
                            } else {
                                self.run_microkernel::<S, $rows, $narrow>(simd, work)
                            }
                        },
                    );
                }
            )+};
        }
        if const { F::USES_DOT_PRODUCT } && work.is_single_stream {
            dispatch_kernel!(1 rows: 1 or 1 panels);
        }
        if const { F::IS_INTEGER } {
            dispatch_kernel!(8 rows: 1 or 1 panels, 12 rows: 1 or 1 panels);
        } else {
            dispatch_kernel!(8 rows: 2 or 1 panels, 12 rows: 2 or 1 panels);
        }
        dispatch_kernel!(1 rows: 4 or 2 panels, 2 rows: 2 or 2 panels, 3 rows: 2 or 1 panels);
        dispatch_kernel!(4 rows: 2 or 1 panels, 6 rows: 2 or 1 panels);
        unreachable!("every row block has one of the heights above");
    }

    /// # Safety
    /// As for [`Self::run`].
    #[inline(always)]
    unsafe fn run_microkernel<S: Simd, const ROWS: usize, const PANELS: usize>(&self, simd: S, work: &WorkItem) {
        let (blocks, groups, outputs) = (self.matrix.blocks(), self.matrix.groups(), self.matrix.outputs);
        let rows = &work.row_block.rows;
        let row_block = &self.inputs[rows.start * groups..][..ROWS * groups];
        let inputs = &row_block.as_chunks::<ROWS>().0[work.groups.clone()];
        // Each panel of the tile iterates over its own contiguous range of `work.panels`, so each is one long stream.
        // An exhausted stream rereads the last panel, with an empty column range.
        let stream_length = work.panels.len().div_ceil(PANELS);
        let prefetches_to_l1 = !*IS_AMD;
        for step in 0..stream_length {
            let mut streams = [blocks; PANELS];
            let mut columns = [(0, 0); PANELS];
            let mut tile: Tile<S, ROWS, PANELS> = [[simd.splat(0.0); PANELS]; ROWS];
            for stream in 0..PANELS {
                let unclamped_panel = work.panels.start + stream * stream_length + step;
                let panel = unclamped_panel.min(work.panels.end - 1);
                streams[stream] = &blocks[panel * groups + work.groups.start..][..inputs.len()];
                if panel == unclamped_panel {
                    columns[stream] = (panel * LANES, outputs.min((panel + 1) * LANES));
                }
            }
            for row in 0..ROWS {
                for (stream, &(first, end)) in columns.iter().enumerate().filter(|_| row < rows.len()) {
                    let offset = (rows.start + row) * outputs;
                    // SAFETY: these columns belong to the panels of `work`.
                    let out = unsafe { self.out.slice(offset + first..offset + end) };
                    // Accumulation continues from the previous pass, or starts from the bias.
                    if work.groups.start > 0 {
                        tile[row][stream] = simd.load_partial(out);
                    } else {
                        // Another core may own the cache line, so it is prefetched before the store needs it.
                        prefetch(out.as_ptr().cast());
                        if let Some(bias) = self.bias {
                            tile[row][stream] = simd.load_partial(&bias[first..end]);
                        }
                    }
                }
            }
            for (group, inputs) in inputs.iter().enumerate() {
                let mut current = [&blocks[0]; PANELS];
                for stream in 0..PANELS {
                    current[stream] = &streams[stream][group];
                }
                if work.needs_prefetch {
                    for block in current {
                        let prefetch_start = std::ptr::from_ref(block).cast::<u8>().wrapping_add(PREFETCH_BYTES);
                        for line in 0..size_of::<F::Block>().div_ceil(CACHE_LINE_BYTES) {
                            let line = prefetch_start.wrapping_add(CACHE_LINE_BYTES * line);
                            if prefetches_to_l1 { prefetch_l1(line) } else { prefetch(line) }
                        }
                    }
                }
                F::accumulate(simd, &mut tile, current, inputs);
            }
            for row in 0..ROWS {
                for (stream, &(first, end)) in columns.iter().enumerate().filter(|_| row < rows.len()) {
                    let offset = (rows.start + row) * outputs;
                    // SAFETY: these columns belong to the panels of `work`.
                    simd.store_partial(tile[row][stream], unsafe { self.out.slice(offset + first..offset + end) });
                }
            }
        }
    }
}

/// Predicts the next matrix to prefetch. Every step uses the matrices in the same order.
#[derive(Default)]
pub struct PrefetchPredictor(Mutex<(usize, HashMap<usize, Range<usize>>)>);

impl PrefetchPredictor {
    /// Records an access to `blocks`, and returns the address range of the matrix that last followed it.
    fn predict_next<T>(&self, blocks: &[T]) -> Range<usize> {
        let (last, successors) = &mut *lock(&self.0);
        let start = blocks.as_ptr().addr();
        successors.insert(std::mem::replace(last, start), start..start + size_of_val(blocks));
        successors.get(&start).cloned().unwrap_or(0..0)
    }
}
