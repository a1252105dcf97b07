//! Converts a checkpoint's matrices to the layout of `kernels::weights`, on the host.

use std::ops::Range;
use std::sync::{Mutex, OnceLock};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::kernels::Element;
use super::kernels::weights::{CHUNK_SIZE, Encoding, PANEL_ROWS, locate_qweight};
use crate::cpu::{ThreadPool, get_max_weight, quantize_rows};
use crate::source::MatrixSource;
use crate::{Result, StoredType, WeightFormat, lock};

/// The inputs that share a scale.
const GROUP_SIZE: usize = 32;
/// The quantizer takes 16 rows at a time.
const PANELS_PER_PASS: usize = 2;
const TASK_BYTES: usize = 512 << 10;

pub struct Packer<'a> {
    pub encoding: Encoding,
    pub stack: &'a [&'a MatrixSource],
    pub pool: &'a ThreadPool,
}

impl Packer<'_> {
    pub fn count_panel_bytes(&self) -> usize {
        16 * self.stack[0].inputs.div_ceil(CHUNK_SIZE) * self.encoding.count_block_vectors()
    }

    fn count_matrix_panels(&self) -> usize {
        self.stack[0].outputs.div_ceil(PANEL_ROWS)
    }

    pub fn count_bytes(&self) -> usize {
        self.stack.len() * self.count_matrix_panels() * self.count_panel_bytes()
    }

    /// For comparison with cached weights. Empty for int4, which depends on a calibration that a cached load skips.
    pub fn pack_first_panel(&self) -> Option<Vec<u8>> {
        if self.encoding == (Encoding::Quantized { bits: 4, has_zero_points: false }) {
            return Some(Vec::new());
        }
        let mut words = vec![0u32; self.count_panel_bytes() / 4];
        self.pack(0, bytemuck::cast_slice_mut(&mut words)).ok()?;
        Some(bytemuck::cast_slice(&words).to_vec())
    }

    /// Writes the whole panels from byte `offset` on to `output`, in parallel.
    pub fn pack(&self, offset: usize, mut output: &mut [u8]) -> Result<()> {
        let (panel_bytes, matrix_panels) = (self.count_panel_bytes(), self.count_matrix_panels());
        let panels_per_task = TASK_BYTES.div_ceil(panel_bytes).next_multiple_of(PANELS_PER_PASS);
        let (mut tasks, mut panel) = (Vec::new(), offset / panel_bytes);
        while !output.is_empty() {
            let (source, first_panel) = (self.stack[panel / matrix_panels], panel % matrix_panels);
            let panel_count = panels_per_task.min(matrix_panels - first_panel).min(output.len() / panel_bytes);
            let bytes = output.split_off_mut(..panel_count * panel_bytes).expect("the output has whole panels");
            let rows = first_panel * PANEL_ROWS..source.outputs.min((first_panel + panel_count) * PANEL_ROWS);
            tasks.push((source, rows, Mutex::new(bytes)));
            panel += panel_count;
        }
        let failure = OnceLock::new();
        self.pool.run(tasks.len(), &|index| {
            let (source, rows, bytes) = &tasks[index];
            let bytes = &mut *lock(bytes);
            if let Err(error) = self.pack_rows(source, rows.clone(), bytes) {
                let _ = failure.set(error);
            }
            // Unmapping pages interrupts every thread, so a copy leaves that until its matrix is complete.
            if self.encoding.is_quantized() {
                source.release(rows.clone());
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn pack_rows(&self, source: &MatrixSource, rows: Range<usize>, output: &mut [u8]) -> Result<()> {
        let Encoding::Dense(element) = self.encoding else {
            output.fill(0);
            let passes = output.chunks_mut(PANELS_PER_PASS * self.count_panel_bytes());
            return rows.clone().step_by(PANELS_PER_PASS * PANEL_ROWS).zip(passes).try_for_each(|(first, output)| {
                let pass_rows = first..rows.end.min(first + PANELS_PER_PASS * PANEL_ROWS);
                self.pack_quantized(source, pass_rows, bytemuck::cast_slice_mut(output))
            });
        };
        pack_dense(source, rows, element, output)
    }

    fn pack_quantized(&self, source: &MatrixSource, rows: Range<usize>, output: &mut [u32]) -> Result<()> {
        let (bits, group_count) = (self.encoding.get_bits(), source.inputs.div_ceil(GROUP_SIZE));
        let mut qweights = vec![[0; GROUP_SIZE]; rows.len() * group_count];
        let mut scales = vec![f16::ZERO; qweights.len()];
        let mut zero_points = vec![0; qweights.len()];
        if self.encoding.has_zero_points() {
            let mut stored_scales = vec![0.0; qweights.len()];
            source.read_quantized(rows.start, qweights.as_flattened_mut(), &mut stored_scales, &mut zero_points);
            scales.convert_from_f32_slice(&stored_scales);
        } else {
            let mut values = vec![[0.0; GROUP_SIZE]; qweights.len()];
            let limit = get_max_weight(if bits == 8 { WeightFormat::Int8 } else { WeightFormat::Int4 });
            source.read(rows, values.as_flattened_mut(), group_count * GROUP_SIZE, limit)?;
            quantize_rows(&values, group_count, bits, source.plan.as_deref(), (&mut scales, &mut qweights));
        }
        let block_words = 4 * self.encoding.count_block_vectors();
        let scales_offset = 4 * self.encoding.count_weight_vectors();
        for (row, row_qweights) in qweights.chunks(group_count).enumerate() {
            let panel = &mut output[row / PANEL_ROWS * self.count_panel_bytes() / 4..];
            let panel_row = row % PANEL_ROWS;
            for (group, group_qweights) in row_qweights.iter().enumerate() {
                let (block, step) = (&mut panel[group / 4 * block_words..][..block_words], group % 4);
                for (member, octet) in group_qweights.as_chunks::<8>().0.iter().enumerate() {
                    for (pair, &[low, high]) in octet.as_chunks().0.iter().enumerate() {
                        let (word, shift) = locate_qweight(bits, step, pair);
                        let vector = word / 4 * 32 + 4 * panel_row + member;
                        block[4 * vector + word % 4] |= (u32::from(low) | u32::from(high) << 16) << shift;
                    }
                }
                let index = row * group_count + group;
                let scale = u32::from(scales[index].to_bits());
                if self.encoding.has_zero_points() {
                    block[scales_offset + 4 * panel_row + step] = scale | u32::from(zero_points[index]) << 16;
                } else {
                    block[scales_offset + panel_row / 2 * 4 + step] |= scale << (panel_row % 2 * 16);
                }
            }
        }
        Ok(())
    }
}

fn pack_dense(source: &MatrixSource, rows: Range<usize>, element: Element, output: &mut [u8]) -> Result<()> {
    let pitch = source.inputs.next_multiple_of(CHUNK_SIZE);
    if pitch != source.inputs || !rows.len().is_multiple_of(PANEL_ROWS) {
        output.fill(0);
    }
    let (stored_type, format) = match element {
        Element::F32 => return source.read(rows, bytemuck::cast_slice_mut(output), pitch, f32::MAX),
        Element::Bf16 => (StoredType::Bf16, WeightFormat::Bf16),
        Element::F16 => (StoredType::F16, WeightFormat::F16),
    };
    if source.copy_rows(rows.clone(), stored_type, output, 2 * pitch)? {
        return Ok(());
    }
    let mut values = vec![0.0; output.len() / 2];
    source.read(rows, &mut values, pitch, get_max_weight(format))?;
    if element == Element::Bf16 {
        bytemuck::cast_slice_mut::<_, bf16>(output).convert_from_f32_slice(&values);
    } else {
        bytemuck::cast_slice_mut::<_, f16>(output).convert_from_f32_slice(&values);
    }
    Ok(())
}
