//! Runs a small model with the real one's head sizes and weight formats on the GPU and on the CPU, so that a faulty
//! driver or kernel costs speed or gives an error, and never gives wrong text.

use std::collections::HashSet;
use std::sync::Arc;

use super::Tensors;
use super::decoder::GpuDecoder;
use super::kernels::Element;
use super::kernels::weights::Encoding;
use super::loader::GpuLoader;
use super::plan::{KernelSelection, Products};
use crate::architecture::DeltaShape;
use crate::decoder::{DeviceSampler, ModelRunner, WeightStore};
use crate::reference::Reference;
use crate::synthetic::{ModelBuilder, create_layer};
use crate::weight_cache::PackedWeightCache;
use crate::{
    Architecture, Attention, AttentionBlock, ComputeError, FeedForward, FeedForwardBlock, GpuOptions, KvCacheShape,
    Result, RowSampling, Segment, WeightFormat,
};

const HIDDEN_SIZE: usize = 128;
/// Enough chunks to go around the longest pipeline of the product.
const INNER_SIZE: usize = 768;
const VOCABULARY_SIZE: usize = 64;
/// A step for cuBLAS, one for each size of the product's row blocks, and a replay of a graph with new inputs. The last
/// ones have enough context for attention to be split.
const STEP_SIZES: [usize; 6] = [70, 33, 17, 9, 1, 1];
const TOKEN_COUNT: usize = 131;

struct Case {
    loader: GpuLoader,
    architecture: Architecture,
    tensors: Tensors,
    expected_logits: Vec<f32>,
}

pub struct SelfCheck {
    cache: KvCacheShape,
    cases: Vec<Case>,
}

/// A layer for each kind of attention in `real`, with few heads.
fn create_architecture(builder: &mut ModelBuilder, real: &Architecture) -> Architecture {
    let (mut blocks, mut kinds) = (Vec::new(), HashSet::new());
    for layer in &real.layers {
        match &layer.attention.block {
            AttentionBlock::Full(block) => {
                let Attention { head_dim, soft_cap, .. } = **block;
                let (group_size, has_window) = (block.heads / block.kv_heads, block.sliding_window.is_some());
                if kinds.insert(format!("{group_size} {head_dim} {soft_cap:?} {has_window}")) {
                    let alibi_slopes = block.alibi_slopes.as_ref().map(|slopes| slopes[..group_size].to_vec());
                    let attention = builder.create_attention(group_size, 1, head_dim);
                    let window = has_window.then_some(TOKEN_COUNT / 2);
                    blocks.push(AttentionBlock::Full(
                        Attention { soft_cap, sliding_window: window, alibi_slopes, ..attention }.into(),
                    ));
                }
            }
            AttentionBlock::Linear(block) => {
                let shape = DeltaShape { key_heads: 1, value_heads: 2, ..block.shape() };
                if kinds.insert(format!("{shape:?}")) {
                    blocks.push(AttentionBlock::Linear(builder.create_delta_rule(shape).into()));
                }
            }
        }
    }
    let mut feed_forwards = real.layers.iter().map(|layer| &layer.feed_forward.block);
    let has_experts = feed_forwards.any(|block| matches!(block, FeedForwardBlock::MixtureOfExperts(_)));
    let layers = blocks.into_iter().enumerate().map(|(index, block)| {
        let dense = builder.create_feed_forward(INNER_SIZE);
        let feed_forward = match &real.layers[0].feed_forward.block {
            // Every expert is used, so that rounding cannot change which ones are.
            _ if has_experts && index == 0 => {
                let mixture = builder.create_mixture(2, 2, HIDDEN_SIZE);
                FeedForwardBlock::MixtureOfExperts(crate::MixtureOfExperts { shared: Some(dense), ..mixture }.into())
            }
            FeedForwardBlock::Dense(real) => {
                let gate = dense.gate.filter(|_| real.gate.is_some());
                FeedForwardBlock::Dense(FeedForward { gate, activation: real.activation, ..dense }.into())
            }
            FeedForwardBlock::MixtureOfExperts(_) => FeedForwardBlock::Dense(dense.into()),
        };
        create_layer(block, feed_forward)
    });
    let layers = layers.collect();
    builder.create_architecture(layers, VOCABULARY_SIZE)
}

fn compute_logits(decoder: &mut dyn ModelRunner, step_sizes: &[usize]) -> Result<Vec<f32>> {
    let tokens: Vec<u32> = (0..TOKEN_COUNT).map(|position| (position * position % 61) as u32).collect();
    let pages: Vec<u32> = (0..decoder.limits().cache.page_count as u32).rev().collect();
    let (mut logits, mut start) = (Vec::new(), 0);
    for &size in step_sizes {
        let segment = Segment::new(&tokens[start..start + size], start, &pages);
        decoder.run(&[segment], &mut |row| logits.extend_from_slice(row.values))?;
        start += size;
    }
    Ok(logits)
}

/// The L2 norm of the difference, relative to that of `expected`.
pub fn compute_relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let squared_error: f32 = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).powi(2)).sum();
    (squared_error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

/// Samples with settings whose result follows from the order of the logits.
fn check_sampler(decoder: &mut GpuDecoder) -> Result<()> {
    let segment = Segment::new(&[1, 2, 3], 0, &[0]);
    let mut rankings = Vec::new();
    decoder.run(&[segment], &mut |row| {
        let mut ids: Vec<u32> = (0..row.values.len() as u32).collect();
        ids.sort_by(|&left, &right| row.values[right as usize].total_cmp(&row.values[left as usize]));
        rankings.push(ids);
    })?;
    let last_of_flat = RowSampling { temperature: 100.0, uniform: 0.999, ..RowSampling::GREEDY };
    let samplings = [
        RowSampling { logit_bias: &[(rankings[0][0], -100.0)], ..RowSampling::GREEDY },
        RowSampling { top_k: 3, ..last_of_flat },
        RowSampling { top_p: 1.5 / VOCABULARY_SIZE as f32, ..last_of_flat },
    ];
    let expected = [&rankings[0][1..2], &rankings[1][..3], &rankings[2][..2]].map(|ids| ids.iter().copied().max());
    let mut actual = Vec::new();
    decoder.submit(&[segment], &samplings)?;
    decoder.collect(&mut |row| actual.push(row.token))?;
    if actual != expected {
        return Err(ComputeError::Device(format!("a small model sampled tokens {actual:?} instead of {expected:?}")));
    }
    Ok(())
}

impl SelfCheck {
    /// Has a case for each encoding among `products`.
    pub fn new(loader: &GpuLoader, real: &Architecture, page_tokens: usize, products: &Products) -> Result<Self> {
        let cache = KvCacheShape { page_count: TOKEN_COUNT.div_ceil(page_tokens), page_tokens, state_slot_count: 1 };
        let encodings: HashSet<Encoding> = products.keys().map(|key| key.encoding).collect();
        let create_case = |encoding: Encoding| {
            let format = match encoding {
                Encoding::Dense(Element::F32) => WeightFormat::F32,
                Encoding::Dense(Element::Bf16) => WeightFormat::Bf16,
                Encoding::Dense(Element::F16) => WeightFormat::F16,
                Encoding::Quantized { has_zero_points: true, .. } => loader.format,
                Encoding::Quantized { bits: 8, .. } => WeightFormat::Int8,
                Encoding::Quantized { .. } => WeightFormat::Int4,
            };
            let mut builder = ModelBuilder::new(HIDDEN_SIZE, encoding.has_zero_points().then(|| encoding.get_bits()));
            let architecture = create_architecture(&mut builder, real);
            let mut store = WeightStore::new(Reference(format), builder.tensors.clone());
            let mut reference = store.build_model(&architecture, cache, &mut |_, _| {})?;
            Ok(Case {
                loader: GpuLoader { format, weight_cache: Arc::new(PackedWeightCache::disabled()), ..loader.clone() },
                expected_logits: compute_logits(&mut reference, &[TOKEN_COUNT])?,
                architecture,
                tensors: builder.tensors,
            })
        };
        Ok(Self { cache, cases: encodings.into_iter().map(create_case).collect::<Result<_>>()? })
    }

    pub fn run(&self, selection: &KernelSelection) -> Result<()> {
        let options = GpuOptions { max_step_tokens: STEP_SIZES[0], max_segments: 1, ..GpuOptions::default() };
        for case in &self.cases {
            let mut store = WeightStore::new(case.loader.clone(), case.tensors.clone());
            let model = store.build_model(&case.architecture, self.cache, &mut |_, _| {})?;
            let selection = KernelSelection { max_quantized_rows: 0, ..selection.clone() };
            let mut decoder = GpuDecoder::new(model, selection, &options, Vec::new())?;
            let logits = compute_logits(&mut decoder, &STEP_SIZES)?;
            // Rounding activations to bf16 gives about 0.01, and a broken kernel about 1.
            let tolerance = if case.loader.format == WeightFormat::F32 { 1e-3 } else { 0.08 };
            let rows = logits.chunks(VOCABULARY_SIZE).zip(case.expected_logits.chunks(VOCABULARY_SIZE));
            for (position, (actual, expected)) in rows.enumerate() {
                let error = compute_relative_error(actual, expected);
                if error.is_nan() || error > tolerance {
                    return Err(ComputeError::Device(format!(
                        "a small model's logits at position {position} have a relative error of {error:.3}"
                    )));
                }
            }
            check_sampler(&mut decoder)?;
        }
        Ok(())
    }

    /// Returns a warning for each feature that it removes from `selection`.
    pub fn remove_faulty_features(&self, selection: &mut KernelSelection) -> Result<Vec<String>> {
        let Err(first_error) = self.run(selection) else { return Ok(Vec::new()) };
        let features = std::mem::take(&mut selection.features);
        // After a kernel's memory fault the driver rejects all further work, so the first error is the cause.
        self.run(selection).map_err(|_| {
            ComputeError::Device(format!(
                "the GPU failed its self-check: {first_error}. Update the driver, turn features off with \
                 METAINFER_GPU_DISABLE, or try another GPU"
            ))
        })?;
        let mut warnings = Vec::new();
        for feature in features {
            selection.features.push(feature);
            if let Err(error) = self.run(selection) {
                selection.features.pop();
                let name = feature.name();
                warnings
                    .push(format!("GPU feature `{name}` failed the self-check, so a slower path replaces it: {error}"));
            }
        }
        Ok(warnings)
    }
}
