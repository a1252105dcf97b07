//! The buffers that launches share: scratch memory by role, constants, and tables by position.

use std::collections::HashMap;

use super::get_pitch;
use crate::Result;
use crate::decoder::Model;
use crate::gpu::executor::Buffer;
use crate::gpu::loader::GpuLoader;

#[derive(Default)]
struct Scratch {
    byte_count: usize,
    buffer: Buffer,
}

/// Until `allocate`, every buffer is a placeholder, and requests only record their sizes.
#[derive(Default)]
pub struct Resources {
    pub step: Buffer,
    pub results: Buffer,
    pub constants: Buffer,
    /// Learned plus sinusoidal position embeddings.
    pub positions: Buffer,
    /// `[position, pair]` of (sine, cosine), for each of the model's rotations. With dynamic scaling it is
    /// `[row, pair]`, and is written for each step.
    pub angles: Vec<Buffer>,
    /// By role, and by width if the rows have padding.
    scratch: HashMap<(&'static str, Option<usize>), Scratch>,
    constant_values: Vec<f32>,
    constant_offsets: HashMap<(usize, [&'static str; 2]), usize>,
    is_allocated: bool,
}

impl Resources {
    pub fn new(model: &Model<GpuLoader>) -> Self {
        let angles = vec![Buffer::default(); model.rotaries.len()];
        Self { angles, constant_values: vec![0.0; get_pitch(model.hidden_size)], ..Self::default() }
    }

    fn request(&mut self, key: (&'static str, Option<usize>), byte_count: usize) -> Buffer {
        let scratch = self.scratch.entry(key).or_default();
        assert!(!self.is_allocated || byte_count <= scratch.byte_count, "scratch buffer {key:?} is too small");
        scratch.byte_count = scratch.byte_count.max(byte_count);
        scratch.buffer.clone()
    }

    pub fn get_scratch(&mut self, role: &'static str, byte_count: usize) -> Buffer {
        self.request((role, None), byte_count)
    }

    /// Each width with padding has a zeroed buffer of its own, so no kernel needs to write the padding.
    pub fn get_padded_scratch(&mut self, role: &'static str, width: usize, byte_count: usize) -> Buffer {
        self.request((role, Some(width).filter(|&width| get_pitch(width) != width)), byte_count)
    }

    pub fn find_scratch(&self, role: &'static str) -> Buffer {
        self.scratch[&(role, None)].buffer.clone()
    }

    /// Each vector is padded with zeros to a whole chunk.
    pub fn get_constant(
        &mut self,
        layer_index: usize,
        name: [&'static str; 2],
        create: impl FnOnce() -> Vec<f32>,
    ) -> usize {
        *self.constant_offsets.entry((layer_index, name)).or_insert_with(|| {
            assert!(!self.is_allocated, "constant {name:?} was not uploaded");
            let offset = self.constant_values.len();
            self.constant_values.extend(create());
            self.constant_values.resize(get_pitch(self.constant_values.len()), 0.0);
            offset
        })
    }

    pub fn allocate(
        &mut self,
        model: &Model<GpuLoader>,
        position_count: usize,
        max_row_count: usize,
        [step_words, result_words]: [usize; 2],
    ) -> Result<()> {
        let (executor, purpose) = (&model.kernels.executor, "the activations");
        for ((_, padded_width), scratch) in &mut self.scratch {
            scratch.buffer = match padded_width {
                Some(_) => executor.allocate_zeroed(scratch.byte_count, purpose)?,
                None => executor.allocate(scratch.byte_count, purpose)?,
            };
        }
        self.step = executor.allocate(4 * step_words, purpose)?;
        self.results = executor.allocate(4 * result_words, purpose)?;
        self.constants = executor.upload_slice(&std::mem::take(&mut self.constant_values), "the norms and biases")?;
        self.positions = match compute_positions(model, position_count) {
            Some(values) => executor.upload_slice(&values, "the position embeddings")?,
            None => self.constants.clone(),
        };
        // The host computes the angles, since a GPU's sine loses precision at long contexts.
        for (rotary, buffer) in model.rotaries.iter().zip(&mut self.angles) {
            let row_count = if rotary.dynamic_scaling.is_some() { max_row_count } else { position_count };
            let angles = (0..row_count).flat_map(|position| rotary.compute_row(position, 0));
            *buffer = executor.upload_slice(&angles.map(<[f32; 2]>::from).collect::<Vec<_>>(), "the rotary angles")?;
        }
        self.is_allocated = true;
        Ok(())
    }
}

fn compute_positions(model: &Model<GpuLoader>, position_count: usize) -> Option<Vec<f32>> {
    let (embedding, width) = (&model.embedding, model.hidden_size);
    if embedding.positions.is_none() && embedding.sinusoidal.is_none() {
        return None;
    }
    let mut values = vec![0.0; position_count * get_pitch(width)];
    for (position, row) in values.chunks_mut(get_pitch(width)).enumerate() {
        if let Some(table) = &embedding.positions {
            row[..width].copy_from_slice(&table[position]);
        }
        let sinusoidal = embedding.sinusoidal.iter().flat_map(|sinusoidal| sinusoidal.compute_row(position));
        row.iter_mut().zip(sinusoidal).for_each(|(value, term)| *value += term);
    }
    Some(values)
}
