//! Puts a model's matrices, caches and states on the device.

use std::sync::Arc;

use super::executor::{Buffer, Executor};
use super::kernels::weights::{CHUNK_SIZE, Encoding, PANEL_ROWS};
use super::kernels::{Element, Platform};
use super::packing::Packer;
use crate::architecture::DeltaShape;
use crate::backend::{HeadLayout, WeightLoader};
use crate::cpu::ThreadPool;
use crate::region::Region;
use crate::source::MatrixSource;
use crate::weight_cache::PackedWeightCache;
use crate::{KvCacheShape, Result, WeightFormat};

#[derive(Clone)]
pub struct GpuLoader {
    pub executor: Arc<dyn Executor>,
    pub platform: Platform,
    pub format: WeightFormat,
    pub has_f32_cache: bool,
    /// Packs weights.
    pub pool: Arc<ThreadPool>,
    pub weight_cache: Arc<PackedWeightCache>,
}

/// One matrix, or a stack of matrices of one shape, in the layout of `kernels::weights`.
#[derive(Clone)]
pub struct Matrix {
    pub encoding: Encoding,
    pub output_count: usize,
    pub input_count: usize,
    pub stack_size: usize,
    pub weights: Buffer,
    /// The input that each packed column takes, if act-order quantization permuted them.
    pub column_order: Option<Buffer>,
}

impl Matrix {
    pub fn count_chunks(&self) -> usize {
        self.input_count.div_ceil(CHUNK_SIZE)
    }

    pub fn count_panels(&self) -> usize {
        self.output_count.div_ceil(PANEL_ROWS)
    }
}

pub struct KvCache {
    pub buffer: Buffer,
    pub element: Element,
}

impl GpuLoader {
    fn get_cache_element(&self, heads: HeadLayout) -> Element {
        if self.has_f32_cache || heads.dim % 2 == 1 { Element::F32 } else { Element::F16 }
    }

    fn load_stack(&self, stack: &[&MatrixSource]) -> Result<Matrix> {
        let get_prequantized_layout =
            |source: &MatrixSource| source.get_quantization_info().filter(|_| self.format != WeightFormat::F32);
        let prequantized = get_prequantized_layout(stack[0]);
        // Experts with different column orders cannot share a layout, so they are stored as floats.
        let is_mixed = stack.iter().any(|source| get_prequantized_layout(source) != prequantized);
        let (format, prequantized) =
            if is_mixed { (WeightFormat::F16, None) } else { (stack[0].select_format(self.format), prequantized) };
        let encoding = match (&prequantized, format) {
            (Some(prequantized), _) => Encoding::Quantized { bits: prequantized.bits.into(), has_zero_points: true },
            (_, WeightFormat::Int8) => Encoding::Quantized { bits: 8, has_zero_points: false },
            (_, WeightFormat::Int4) => Encoding::Quantized { bits: 4, has_zero_points: false },
            (_, WeightFormat::F32) => Encoding::Dense(Element::F32),
            // Tensor cores need weights of the activations' type.
            (_, WeightFormat::F16) if self.platform.activation != Element::Bf16 => Encoding::Dense(Element::F16),
            _ => Encoding::Dense(Element::Bf16),
        };
        let packer = Packer { encoding, stack, pool: &self.pool };
        let (byte_count, purpose) = (packer.count_bytes(), "the weights");
        let weights = if encoding.is_quantized() {
            let region = match self.weight_cache.take(stack[0], byte_count, || packer.pack_first_panel()) {
                Some(region) => region,
                None => {
                    let mut region = Region::allocate_dense(byte_count)?;
                    packer.pack(0, region.as_mut_slice())?;
                    self.weight_cache.record(stack[0], region.into())
                }
            };
            self.executor.upload_slice(region.as_slice::<u8>(), purpose)?
        } else {
            let panel_bytes = packer.count_panel_bytes();
            self.executor.upload(byte_count, panel_bytes, purpose, &mut |offset, block| packer.pack(offset, block))?
        };
        stack.iter().for_each(|source| source.release(0..source.outputs));
        let order = prequantized.and_then(|prequantized| prequantized.column_order);
        Ok(Matrix {
            encoding,
            output_count: stack[0].outputs,
            input_count: stack[0].inputs,
            stack_size: stack.len(),
            weights,
            column_order: order.map(|order| self.executor.upload_slice(&order, purpose)).transpose()?,
        })
    }
}

impl WeightLoader for GpuLoader {
    type Matrix = Matrix;
    type Cache = KvCache;
    type State = Buffer;
    type Experts = Matrix;

    fn pack(&self, source: &MatrixSource) -> Result<Matrix> {
        self.load_stack(&[source])
    }

    fn matrix_bytes(&self, matrix: &Matrix) -> usize {
        matrix.weights.get_byte_count()
    }

    fn pack_experts(&self, experts: &[MatrixSource]) -> Result<Matrix> {
        self.load_stack(&experts.iter().collect::<Vec<_>>())
    }

    fn experts_bytes(&self, experts: &Matrix) -> usize {
        self.matrix_bytes(experts)
    }

    fn allocate_kv_cache(&self, heads: HeadLayout, shape: KvCacheShape) -> Result<KvCache> {
        let byte_count =
            shape.page_count.saturating_mul(shape.page_tokens).saturating_mul(self.cache_bytes_per_token(heads));
        Ok(KvCache { buffer: self.executor.allocate(byte_count, "the cache")?, element: self.get_cache_element(heads) })
    }

    fn cache_bytes_per_token(&self, heads: HeadLayout) -> usize {
        2 * heads.kv_width() * self.get_cache_element(heads).get_byte_count()
    }

    fn allocate_state(&self, shape: DeltaShape, slot_count: usize) -> Result<Buffer> {
        self.executor.allocate(slot_count.saturating_mul(4 * shape.get_slot_pitch()), "the recurrent states")
    }
}
