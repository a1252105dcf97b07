//! [`Operators`] on the CPU: adapts Flex tensors to the slices that the kernels take, and dispatches on the instruction
//! set, so that the decoder is compiled only once.

use std::sync::{Arc, Mutex};

use burn::backend::flex::{FlexTensor, Layout};
use burn::tensor::{DType, Shape, Tensor, TensorPrimitive};
use half::f16;

use super::format::{Bf16, Bf16Dot, Floats};
use super::kv_cache::KvCache;
use super::matmul::PrefetchPredictor;
use super::matrix::{Matrix, encode_matrix};
use super::memory::{BufferPool, DisjointSlice, partition_range};
use super::pool::ThreadPool;
use super::quantized::{Int4, Int8};
use super::simd::{BaseSimd, Simd, with_simd};
use super::{attention, delta, moe, prequantized, rowwise};
use crate::architecture::DeltaShape;
use crate::backend::{
    AttentionParams, DeltaWeights, HeadLayout, MoeWeights, NormWeights, Operators, RotaryTables, Rows, WeightLoader,
};
use crate::batch::Batch;
use crate::region::Arena;
use crate::source::MatrixSource;
use crate::weight_cache::PackedWeightCache;
use crate::{Activation, KvCacheShape, Result, Tuning, WeightFormat, lock};

/// Values per task of a row-wise kernel. Fewer are faster to compute than to dispatch.
const TASK_VALUES: usize = 8192;

/// A [`Simd`] with its type erased.
pub trait DynSimd: Send + Sync {
    fn get_base(&self) -> BaseSimd;

    /// Packs `source`, and binds it to the matmul kernels of this instruction set.
    fn pack(&self, context: &CpuContext, source: &MatrixSource) -> Result<Box<dyn Matrix>>;
}

impl<S: Simd> DynSimd for S {
    fn get_base(&self) -> BaseSimd {
        self.to_base()
    }

    fn pack(&self, context: &CpuContext, source: &MatrixSource) -> Result<Box<dyn Matrix>> {
        if let Some(info) = source.get_quantization_info().filter(|_| context.format != WeightFormat::F32) {
            return prequantized::pack(*self, context, source, info);
        }
        let base = self.to_base();
        match source.select_format(context.format) {
            WeightFormat::F32 => with_simd!(base, |simd| encode_matrix::<_, Floats<f32>>(simd, context, source)),
            WeightFormat::F16 => with_simd!(base, |simd| encode_matrix::<_, Floats<f16>>(simd, context, source)),
            WeightFormat::Bf16 if const { S::DOT_BF16 } => encode_matrix::<S, Bf16Dot>(*self, context, source),
            WeightFormat::Bf16 => with_simd!(base, |simd| encode_matrix::<_, Bf16>(simd, context, source)),
            WeightFormat::Int8 => encode_matrix::<S, Int8>(*self, context, source),
            WeightFormat::Int4 => encode_matrix::<S, Int4>(*self, context, source),
        }
    }
}

/// The state that all CPU kernels share.
pub struct CpuContext {
    simd: Arc<dyn DynSimd>,
    pub base_simd: BaseSimd,
    pub pool: ThreadPool,
    pub buffers: BufferPool,
    pub tuning: Tuning,
    pub prefetch_predictor: PrefetchPredictor,
    pub arena: Arena,
    pub weight_cache: Arc<PackedWeightCache>,
    format: WeightFormat,
    /// The buffer of [`Operators::read_rows`], reused to avoid an allocation of up to 1 MB per token.
    row_buffer: Mutex<Vec<f32>>,
}

/// A tensor's values in row-major order.
pub struct HostValues(FlexTensor);

impl HostValues {
    pub fn new(tensor: Rows) -> Self {
        let tensor = tensor.into_primitive().tensor();
        Self(if tensor.as_slice::<f32>().is_some() { tensor } else { tensor.to_contiguous() })
    }
}

impl std::ops::Deref for HostValues {
    type Target = [f32];

    #[inline]
    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("activations are contiguous f32")
    }
}

impl CpuContext {
    pub fn new(simd: Arc<dyn DynSimd>, format: WeightFormat, threads: usize) -> Result<Self> {
        let (base_simd, pool) = (simd.get_base(), ThreadPool::new(threads)?);
        let (buffers, tuning, prefetch_predictor, arena, weight_cache, row_buffer) = Default::default();
        Ok(Self { simd, base_simd, pool, buffers, tuning, prefetch_predictor, arena, weight_cache, format, row_buffer })
    }

    /// Creates a tensor in a pooled buffer. `fill` must write every value.
    fn create_output(&self, [rows, width]: [usize; 2], fill: impl FnOnce(&mut [f32])) -> Rows {
        let buffer = self.buffers.with_buffer(rows * width, fill);
        let layout = Layout::contiguous(Shape::new([rows, width]));
        Tensor::from_primitive(TensorPrimitive::Float(FlexTensor::from_arc(buffer, layout, DType::F32)))
    }

    /// Creates a tensor in parallel, by calling `fill` with each row's index and values.
    pub fn create_by_rows(&self, shape: [usize; 2], fill: impl Fn(usize, &mut [f32]) + Sync) -> Rows {
        with_simd!(self.base_simd, |simd| self.create_with_simd(simd, shape, fill))
    }

    /// Like [`Self::create_by_rows`], for a `fill` that uses `simd`.
    fn create_with_simd(&self, simd: impl Simd, shape: [usize; 2], fill: impl Fn(usize, &mut [f32]) + Sync) -> Rows {
        let [rows, width] = shape;
        self.create_output(shape, |out| {
            let out = DisjointSlice::new(out);
            let tasks = (rows * width).div_ceil(TASK_VALUES).min(rows).min(4 * self.pool.threads());
            self.pool.run(tasks, &|task| {
                simd.vectorize(
                    #[inline(always)]
                    || {
                        for row in partition_range(rows, tasks, task) {
                            // SAFETY: each task has its own rows.
                            fill(row, unsafe { out.slice(row * width..(row + 1) * width) });
                        }
                    },
                );
            });
        })
    }

    fn cache_element_bytes(&self) -> usize {
        if self.tuning.has_f32_cache(self.format) { size_of::<f32>() } else { size_of::<f16>() }
    }
}

impl WeightLoader for CpuContext {
    type Matrix = Box<dyn Matrix>;
    type Cache = KvCache;
    type State = delta::State;
    type Experts = Vec<Self::Matrix>;

    fn pack(&self, source: &MatrixSource) -> Result<Self::Matrix> {
        self.simd.pack(self, source)
    }

    fn matrix_bytes(&self, matrix: &Self::Matrix) -> usize {
        matrix.bytes()
    }

    fn allocate_kv_cache(&self, heads: HeadLayout, shape: KvCacheShape) -> Result<KvCache> {
        KvCache::new(heads, shape, self.cache_element_bytes())
    }

    fn cache_bytes_per_token(&self, heads: HeadLayout) -> usize {
        KvCache::bytes_per_token(heads, self.cache_element_bytes())
    }

    fn pack_experts(&self, experts: &[MatrixSource]) -> Result<Self::Experts> {
        experts.iter().map(|source| self.pack(source)).collect()
    }

    fn experts_bytes(&self, experts: &Self::Experts) -> usize {
        experts.iter().map(|matrix| matrix.bytes()).sum()
    }

    fn allocate_state(&self, shape: DeltaShape, slot_count: usize) -> Result<Self::State> {
        delta::State::new(shape, slot_count)
    }
}

impl Operators for CpuContext {
    fn copy_state(&self, state: &mut Self::State, from: u32, to: u32) {
        state.copy(from, to);
    }

    fn gather_rows(&self, table: &Self::Matrix, rows: &[u32]) -> Rows {
        self.create_by_rows([rows.len(), table.shape()[1]], |row, out| table.read_row(rows[row] as usize, out))
    }

    fn linear(&self, input: Rows, matrix: &Self::Matrix, bias: Option<&[f32]>) -> Rows {
        let shape = [input.dims()[0], matrix.shape()[0]];
        let input = HostValues::new(input);
        self.create_output(shape, |out| matrix.multiply(self, &input, bias, out))
    }

    fn normalize(&self, input: Rows, norm: &NormWeights) -> Rows {
        let (shape, input) = (input.dims(), HostValues::new(input));
        let (weight, bias) = (norm.weight.as_slice(), norm.bias.as_deref().unwrap_or_default());
        with_simd!(self.base_simd, |simd| self.create_with_simd(
            simd,
            shape,
            #[inline(always)]
            |row, out| {
                out.copy_from_slice(&input[row * out.len()..][..out.len()]);
                let out = &mut out[norm.columns.clone()];
                for (values, weight) in out.chunks_mut(norm.width).zip(weight.chunks(norm.width)) {
                    rowwise::normalize(simd, values, norm.kind, norm.epsilon, weight);
                }
                for (value, bias) in out.iter_mut().zip(bias) {
                    *value += bias;
                }
            },
        ))
    }

    fn apply_rotary(&self, fused: Rows, heads: HeadLayout, angles: &RotaryTables) -> Rows {
        let (shape, pairs) = (fused.dims(), angles.cos.dims()[1]);
        let [fused, cos, sin] = [fused, angles.cos.clone(), angles.sin.clone()].map(HostValues::new);
        self.create_by_rows(
            shape,
            #[inline(always)]
            |row, out| {
                out.copy_from_slice(&fused[row * out.len()..][..out.len()]);
                let (cos, sin) = (&cos[row * pairs..][..pairs], &sin[row * pairs..][..pairs]);
                for head in out.chunks_mut(heads.dim).take(heads.query + heads.kv) {
                    rowwise::apply_rotary(head, angles.pairing, cos, sin);
                }
            },
        )
    }

    fn paged_attention(&self, fused: Rows, params: &AttentionParams, cache: &mut KvCache, batch: &Batch<'_>) -> Rows {
        let shape = [fused.dims()[0], params.heads.query_width()];
        let fused = HostValues::new(fused);
        self.create_output(shape, |out| {
            with_simd!(self.base_simd, |simd| match self.tuning.has_f32_cache(self.format) {
                true => attention::paged_attention::<_, f32>(simd, &self.pool, &fused, params, cache, batch, out),
                false => attention::paged_attention::<_, f16>(simd, &self.pool, &fused, params, cache, batch, out),
            })
        })
    }

    fn activate(&self, input: Rows, activation: Activation, gated: bool) -> Rows {
        let [rows, width] = input.dims();
        let input = HostValues::new(input);
        with_simd!(self.base_simd, |simd| self.create_with_simd(
            simd,
            [rows, width / (1 + usize::from(gated))],
            #[inline(always)]
            |row, out| rowwise::activate(simd, &input[row * width..][..width], activation, out),
        ))
    }

    fn apply_delta_rule(&self, fused: Rows, rule: &DeltaWeights, state: &mut Self::State, batch: &Batch<'_>) -> Rows {
        let (shape, fused) = ([fused.dims()[0], rule.shape.value_width()], HostValues::new(fused));
        self.create_output(shape, |out| {
            with_simd!(self.base_simd, |simd| delta::apply_delta_rule(simd, self, &fused, rule, state, batch, out))
        })
    }

    fn apply_gate(&self, values: Rows, gate: Rows, activation: Activation) -> Rows {
        let ([rows, width], gate_width) = (values.dims(), gate.dims()[1]);
        let [values, gate] = [values, gate].map(HostValues::new);
        with_simd!(self.base_simd, |simd| self.create_with_simd(
            simd,
            [rows, width],
            #[inline(always)]
            |row, out| {
                let (values, gate) = (&values[row * width..][..width], &gate[row * gate_width..][..gate_width]);
                rowwise::apply_gate(simd, values, gate, activation, out);
            },
        ))
    }

    fn apply_moe(&self, input: Rows, scores: Rows, moe: &MoeWeights<Self>) -> Rows {
        let shape = input.dims();
        let [input, scores] = [input, scores].map(HostValues::new);
        self.create_output(shape, |out| moe::apply_moe(self, &input, &scores, moe, out))
    }

    fn concat_columns(&self, left: Rows, right: Rows) -> Rows {
        let ([rows, left_width], right_width) = (left.dims(), right.dims()[1]);
        let [left, right] = [left, right].map(HostValues::new);
        self.create_by_rows([rows, left_width + right_width], |row, out| {
            out[..left_width].copy_from_slice(&left[row * left_width..][..left_width]);
            out[left_width..].copy_from_slice(&right[row * right_width..][..right_width]);
        })
    }

    fn add(&self, residual: Rows, branch: Rows, scale: f32) -> Rows {
        let shape = residual.dims();
        let [residual, branch] = [residual, branch].map(HostValues::new);
        self.create_by_rows(
            shape,
            #[inline(always)]
            |row, out| {
                let start = row * out.len();
                for (out, (residual, branch)) in out.iter_mut().zip(residual[start..].iter().zip(&branch[start..])) {
                    *out = residual + branch * scale;
                }
            },
        )
    }

    fn read_rows(&self, rows: Rows, receive: &mut dyn FnMut(&mut [f32])) {
        let width = rows.dims()[1];
        let mut buffer = lock(&self.row_buffer);
        for row in HostValues::new(rows).chunks(width) {
            row.clone_into(&mut buffer);
            receive(&mut buffer);
        }
    }
}
