//! The decoder's forward pass, written on burn tensors and generic over [`Operators`].

pub(crate) mod blocks;
mod build;
mod calibration;
pub(crate) mod layer;
mod routing;

use std::cell::RefCell;
use std::sync::Arc;

use blocks::TokenMixer;
pub(crate) use build::{DecoderFactory, WeightStore};
pub(crate) use calibration::calibrate;
use layer::{DecoderLayer, Linear, Step, apply_norm};

use crate::backend::{
    NormWeights, Operators, RotaryTables, Rows, WeightLoader, create_tensor, scale_and_cap, select_rows,
};
use crate::batch::{Batch, BatchLimits};
use crate::{Logits, Result, Rotary, RowSampling, SampledRow, Segment, SinusoidalEmbedding};

/// The maximum number of rows of logits that exist at once. One can take 1 MB.
const MAX_LOGIT_ROWS: usize = 24;

/// A [`Model`] with its backend type erased.
pub(crate) trait ModelRunner: Send {
    fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<()>;
    fn trace(&mut self, tokens: &[u32], inspect: &mut dyn FnMut(&[Vec<f32>]) -> bool) -> Result<()>;
    fn copy_state(&mut self, from: u32, to: u32) -> Result<()>;
    fn limits(&self) -> BatchLimits;

    /// `None` if tokens are sampled on the host.
    fn get_sampler(&mut self) -> Option<&mut dyn DeviceSampler> {
        None
    }

    fn samples_on_device(&self) -> bool {
        false
    }

    fn get_warnings(&self) -> &[String] {
        &[]
    }
}

/// A decoder that samples on its device. [`crate::Decoder`] documents the methods.
pub(crate) trait DeviceSampler {
    fn submit(&mut self, segments: &[Segment<'_>], rows: &[RowSampling<'_>]) -> Result<()>;
    fn collect(&mut self, receive: &mut dyn FnMut(SampledRow)) -> Result<()>;
    fn discard_pending(&mut self);
}

pub(crate) struct Model<K: WeightLoader> {
    pub kernels: Arc<K>,
    pub limits: BatchLimits,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "only the GPU planner reads it"))]
    pub hidden_size: usize,
    pub embedding: TokenEmbedding<K>,
    /// The distinct rotary embeddings, which layers refer to by index.
    pub rotaries: Vec<Rotary>,
    pub layers: Vec<DecoderLayer<K>>,
    pub final_norm: Option<NormWeights>,
    pub head: OutputHead<K>,
}

pub(crate) struct TokenEmbedding<K: WeightLoader> {
    pub table: Arc<K::Matrix>,
    pub scale: f32,
    /// The learned embedding of each position.
    pub positions: Option<Vec<Vec<f32>>>,
    pub sinusoidal: Option<SinusoidalEmbedding>,
    pub norm: Option<NormWeights>,
}

impl SinusoidalEmbedding {
    /// The embedding of `position`.
    pub(crate) fn compute_row(&self, position: usize) -> impl Iterator<Item = f32> {
        let angles = self.frequencies.iter().map(move |frequency| (position + self.offset) as f32 * frequency);
        angles.clone().map(f32::sin).chain(angles.map(f32::cos))
    }
}

impl Rotary {
    /// The scaled sine and cosine of each pair at `position`, in a sequence whose prompt has `prompt_length` tokens.
    pub(crate) fn compute_row(&self, position: usize, prompt_length: usize) -> impl Iterator<Item = (f32, f32)> {
        let length = prompt_length.max(position + 1);
        let scaled = self.dynamic_scaling.filter(|scaling| length > scaling.trained_length).map(|scaling| {
            let width = scaling.width as f32;
            let growth = scaling.factor * length as f32 / scaling.trained_length as f32 - (scaling.factor - 1.0);
            (scaling.theta * growth.powf(width / (width - 2.0)), width)
        });
        let frequencies = self.frequencies.iter().enumerate().map(move |(pair, &frequency)| {
            scaled.map_or(frequency, |(base, width)| base.powf(2.0 * pair as f32 / width).recip().copysign(frequency))
        });
        // The product is rounded to f32 as in training. At long contexts, more precision would give a different angle.
        let angles = frequencies.map(move |frequency| (position as f32 * frequency).sin_cos());
        angles.map(|(sin, cos)| (sin * self.attention_factor, cos * self.attention_factor))
    }

    /// [`Self::compute_row`] for each row of `batch`.
    pub(crate) fn compute_rows(&self, batch: &Batch<'_>) -> impl Iterator<Item = (f32, f32)> {
        batch.segments().flat_map(move |(_, segment)| {
            let positions = segment.start_position..segment.start_position + segment.tokens.len();
            positions.flat_map(move |position| self.compute_row(position, segment.prompt_length))
        })
    }
}

impl<K: Operators> TokenEmbedding<K> {
    fn forward(&self, kernels: &K, batch: &Batch<'_>) -> Rows {
        let mut hidden = kernels.gather_rows(&self.table, &batch.tokens());
        if self.scale != 1.0 {
            hidden = scale_and_cap(hidden, self.scale, None);
        }
        let shape = hidden.dims();
        if let Some(table) = &self.positions {
            let rows: Vec<&[f32]> = batch.positions().map(|position| table[position].as_slice()).collect();
            hidden = kernels.add(hidden, create_tensor(rows.concat(), shape), 1.0);
        }
        if let Some(sinusoidal) = &self.sinusoidal {
            let values = batch.positions().flat_map(|position| sinusoidal.compute_row(position)).collect();
            hidden = kernels.add(hidden, create_tensor(values, shape), 1.0);
        }
        apply_norm(kernels, hidden, &self.norm)
    }
}

pub(crate) struct OutputHead<K: WeightLoader> {
    pub projection: Linear<K>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
}

impl<K: Operators> OutputHead<K> {
    fn forward(&self, step: &Step<'_, K>, hidden: Rows) -> Rows {
        let logits = self.projection.forward(step, hidden);
        if self.scale == 1.0 && self.soft_cap.is_none() {
            return logits;
        }
        scale_and_cap(logits, self.scale, self.soft_cap)
    }
}

fn compute_rotary_tables(rotary: &Rotary, batch: &Batch<'_>) -> RotaryTables {
    let (sin, cos): (Vec<f32>, Vec<f32>) = rotary.compute_rows(batch).unzip();
    let shape = [cos.len() / rotary.frequencies.len(), rotary.frequencies.len()];
    RotaryTables { pairing: rotary.pairing, cos: create_tensor(cos, shape), sin: create_tensor(sin, shape) }
}

impl<'a, K: Operators> Step<'a, K> {
    fn new(kernels: &'a K, rotaries: &[Rotary], batch: &'a Batch<'a>) -> Self {
        let rotary_tables = rotaries.iter().map(|rotary| compute_rotary_tables(rotary, batch)).collect();
        Self { kernels, batch, rotary_tables, trace: None }
    }
}

impl<K: Operators> ModelRunner for Model<K> {
    fn run(&mut self, segments: &[Segment<'_>], receive: &mut dyn FnMut(Logits<'_>)) -> Result<()> {
        let batch = Batch::new(segments, self.limits)?;
        let kernels = &*self.kernels;
        let step = Step::new(kernels, &self.rotaries, &batch);
        let logit_rows = batch.list_logit_rows();
        let rows: Vec<u32> = logit_rows.iter().map(|logit_row| logit_row.row).collect();

        let mut hidden = self.embedding.forward(kernels, &batch);
        let (last, preceding) = self.layers.split_last_mut().expect("`build_model` rejects a model with no layers");
        for layer in preceding {
            hidden = layer.forward(&step, hidden);
        }
        // After the last layer has written its KV cache, only the rows that need logits are computed.
        let attended = last.forward_attention(&step, hidden.clone());
        if rows.is_empty() {
            return Ok(());
        }
        hidden = last.forward_feed_forward(&step, select_rows(hidden, &rows), select_rows(attended, &rows));
        hidden = apply_norm(kernels, hidden, &self.final_norm);

        for (first_row, chunk) in (0..).step_by(MAX_LOGIT_ROWS).zip(logit_rows.chunks(MAX_LOGIT_ROWS)) {
            let rows: Vec<u32> = (first_row..first_row + chunk.len() as u32).collect();
            let is_only_chunk = chunk.len() == logit_rows.len();
            let hidden = if is_only_chunk { hidden.clone() } else { select_rows(hidden.clone(), &rows) };
            let mut chunk = chunk.iter();
            kernels.read_rows(self.head.forward(&step, hidden), &mut |values| {
                if let Some(row) = chunk.next() {
                    receive(Logits { segment: row.segment, position: row.position, values });
                }
            });
        }
        Ok(())
    }

    fn trace(&mut self, tokens: &[u32], inspect: &mut dyn FnMut(&[Vec<f32>]) -> bool) -> Result<()> {
        let block_table: Vec<u32> = (0..tokens.len().div_ceil(self.limits.cache.page_tokens) as u32).collect();
        let segments = [Segment { prompt_length: tokens.len(), ..Segment::new(tokens, 0, &block_table) }];
        let batch = Batch::new(&segments, self.limits)?;
        let kernels = &*self.kernels;
        let step = Step { trace: Some(RefCell::default()), ..Step::new(kernels, &self.rotaries, &batch) };
        let mut inspect_stage = |result: &Rows| {
            step.record_activation(None, result);
            inspect(&step.take_trace().into_iter().map(|(_, values)| values).collect::<Vec<_>>())
        };

        let mut hidden = self.embedding.forward(kernels, &batch);
        for layer in &mut self.layers {
            if !inspect_stage(&hidden) {
                return Ok(());
            }
            hidden = layer.forward(&step, hidden);
        }
        if inspect_stage(&hidden) {
            inspect_stage(&self.head.forward(&step, apply_norm(kernels, hidden, &self.final_norm)));
        }
        Ok(())
    }

    fn copy_state(&mut self, from: u32, to: u32) -> Result<()> {
        self.limits.check_state_slot(from.max(to))?;
        for layer in &mut self.layers {
            if let TokenMixer::Linear(block) = &mut layer.mixer
                && from != to
            {
                self.kernels.copy_state(&mut block.state, from, to);
            }
        }
        Ok(())
    }

    fn limits(&self) -> BatchLimits {
        self.limits
    }
}
