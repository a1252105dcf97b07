//! A weight matrix packed in a [`Format`]: packing, and reading rows back.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::OnceLock;

use super::format::{Encode, Format, GROUP_SIZE};
use super::memory::DisjointSlice;
use super::simd::{LANES, Simd};
use super::{CpuContext, matmul};
use crate::Result;
use crate::region::SharedRegion;
use crate::source::MatrixSource;

/// Panels packed between two releases of the checkpoint's pages.
const PANELS_PER_TASK: usize = 16;

/// A packed matrix of any format, with the kernels of any instruction set.
pub trait Matrix: Send + Sync {
    /// `[outputs, inputs]`.
    fn shape(&self) -> [usize; 2];
    fn bytes(&self) -> usize;
    /// Fills `out` with the weights of one output.
    fn read_row(&self, row: usize, out: &mut [f32]);
    /// `[rows, inputs]` to `[rows, outputs]`.
    fn multiply(&self, context: &CpuContext, input: &[f32], bias: Option<&[f32]>, out: &mut [f32]);
}

/// Blocks in `[panel, group]` order, zero-padded to whole blocks.
pub struct PackedMatrix<F> {
    region: SharedRegion,
    pub outputs: usize,
    pub inputs: usize,
    /// Packed column `i` is input `column_order[i]`. If present, `inputs` is a multiple of the group size.
    pub column_order: Option<Vec<u32>>,
    format: PhantomData<fn() -> F>,
}

/// Writes the blocks of a row range that starts at a panel boundary.
type Fill<'a, Block> = dyn Fn(Range<usize>, &mut [Block]) -> Result<()> + Sync + 'a;

/// Packs floating-point weights in the format `F`.
pub fn encode_matrix<S: Simd, F: Encode>(
    simd: S,
    context: &CpuContext,
    source: &MatrixSource,
) -> Result<Box<dyn Matrix>> {
    let packed = PackedMatrix::<F>::pack_with(context, source, None, &|rows, blocks| {
        simd.vectorize(
            #[inline(always)]
            || encode_rows::<S, F>(simd, source, rows, blocks),
        )
    })?;
    Ok(Box::new(SimdMatrix { simd, packed }))
}

#[inline(always)]
fn encode_rows<S: Simd, F: Encode>(
    simd: S,
    source: &MatrixSource,
    rows: Range<usize>,
    blocks: &mut [F::Block],
) -> Result<()> {
    let groups = source.inputs.div_ceil(GROUP_SIZE);
    let mut values = vec![[0.0; GROUP_SIZE]; LANES * groups];
    for (first_row, panel) in rows.clone().step_by(LANES).zip(blocks.chunks_mut(groups)) {
        let lanes = LANES.min(rows.end - first_row);
        source.read(first_row..first_row + lanes, values.as_flattened_mut(), groups * GROUP_SIZE, F::MAX_WEIGHT)?;
        values[lanes * groups..].fill([0.0; GROUP_SIZE]);
        F::encode(simd, &values, source.plan.as_deref(), panel);
    }
    Ok(())
}

impl<F: Format> PackedMatrix<F> {
    pub fn pack_with(
        context: &CpuContext,
        source: &MatrixSource,
        column_order: Option<Vec<u32>>,
        fill: &Fill<'_, F::Block>,
    ) -> Result<Self> {
        let MatrixSource { outputs, inputs, .. } = *source;
        let (panels, groups) = (outputs.div_ceil(LANES), inputs.div_ceil(GROUP_SIZE));
        let bytes = panels * groups * size_of::<F::Block>();
        let matrix = |region| Self { region, outputs, inputs, column_order, format: PhantomData };
        let pack_first_panel = || {
            if F::USES_CALIBRATION {
                return Some(Vec::new());
            }
            let mut blocks: Vec<F::Block> = vec![bytemuck::Zeroable::zeroed(); groups];
            fill(0..LANES.min(outputs), &mut blocks).ok().map(|()| bytemuck::cast_slice(&blocks).to_vec())
        };
        if let Some(region) = context.weight_cache.take(source, bytes, pack_first_panel) {
            return Ok(matrix(region));
        }
        let first_error = OnceLock::new();
        let region = context.arena.allocate_with(bytes, |bytes| {
            let blocks = DisjointSlice::new(bytemuck::cast_slice_mut(bytes));
            context.pool.run(panels.div_ceil(PANELS_PER_TASK), &|task| {
                let panel_range = task * PANELS_PER_TASK..panels.min((task + 1) * PANELS_PER_TASK);
                let rows = panel_range.start * LANES..outputs.min(panel_range.end * LANES);
                // SAFETY: each task has its own panels.
                let blocks = unsafe { blocks.slice(panel_range.start * groups..panel_range.end * groups) };
                if let Err(error) = fill(rows.clone(), blocks) {
                    let _ = first_error.set(error);
                }
                source.release(rows);
            });
        })?;
        source.release(0..outputs);
        match first_error.into_inner() {
            Some(error) => Err(error),
            None => Ok(matrix(context.weight_cache.record(source, region))),
        }
    }

    pub fn panels(&self) -> usize {
        self.outputs.div_ceil(LANES)
    }

    pub fn groups(&self) -> usize {
        self.inputs.div_ceil(GROUP_SIZE)
    }

    pub fn blocks(&self) -> &[F::Block] {
        self.region.as_slice()
    }
}

/// A packed matrix, with the instruction set that multiplies it.
pub struct SimdMatrix<S, F> {
    pub simd: S,
    pub packed: PackedMatrix<F>,
}

impl<S: Simd, F: Format> Matrix for SimdMatrix<S, F> {
    fn shape(&self) -> [usize; 2] {
        [self.packed.outputs, self.packed.inputs]
    }

    fn bytes(&self) -> usize {
        self.packed.region.bytes() + self.packed.column_order.as_deref().map_or(0, size_of_val)
    }

    fn read_row(&self, row: usize, out: &mut [f32]) {
        let panel = &self.packed.blocks()[row / LANES * self.packed.groups()..];
        if let Some(column_order) = &self.packed.column_order {
            let weights = panel.iter().flat_map(|block| F::decode(block, row % LANES));
            return column_order.iter().zip(weights).for_each(|(&input, weight)| out[input as usize] = weight);
        }
        for (out, block) in out.chunks_mut(GROUP_SIZE).zip(panel) {
            out.copy_from_slice(&F::decode(block, row % LANES)[..out.len()]);
        }
    }

    fn multiply(&self, context: &CpuContext, input: &[f32], bias: Option<&[f32]>, out: &mut [f32]) {
        matmul::multiply(self.simd, context, &self.packed, input, bias, out);
    }
}
