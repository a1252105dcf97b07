//! Small models with random weights, for the self-check and for tests.

use std::collections::HashMap;

use fastrand::Rng;
use half::f16;

use crate::architecture::DeltaShape;
use crate::{
    Activation, Architecture, Attention, AttentionBlock, Branch, Embedding, Expert, FeedForward, FeedForwardBlock,
    Layer, LinearAttention, LmHead, MappedFile, MixtureOfExperts, Norm, NormKind, Projection, QuantizedLayout,
    QuantizedTensors, Rotary, RotaryPairing, StoredIntTensor, StoredTensor, WeightRef,
};

const GROUP_SIZE: usize = 32;
const MAPPING_FAILED: &str = "cannot map memory for a synthetic tensor";

pub struct ModelBuilder {
    pub hidden_size: usize,
    /// Stores the layers' matrices as GPTQ with this many bits.
    pub gptq_bits: Option<usize>,
    /// The weights of a projection are uniform within `±gain / √inputs`.
    pub gain: f32,
    pub tensors: HashMap<String, StoredTensor>,
    pub rng: Rng,
}

pub fn create_int_tensor(words: &[u32], shape: Vec<usize>) -> StoredIntTensor {
    let file = MappedFile::from_bytes(bytemuck::cast_slice(words)).expect(MAPPING_FAILED);
    StoredIntTensor::new(file, 0, shape).expect("the words fill the shape")
}

pub fn create_norm() -> Norm {
    Norm { kind: NormKind::Rms, epsilon: 1e-5, weight: None, weight_offset: 0.0, bias: None }
}

pub fn create_layer(attention: AttentionBlock, feed_forward: FeedForwardBlock) -> Layer {
    fn create_branch<Block>(block: Block) -> Branch<Block> {
        Branch { input_norm: Some(create_norm()), block, output_norm: None, residual_scale: 1.0, post_norm: None }
    }
    Layer { attention: create_branch(attention), feed_forward: create_branch(feed_forward), parallel: false }
}

impl ModelBuilder {
    pub fn new(hidden_size: usize, gptq_bits: Option<usize>) -> Self {
        Self { hidden_size, gptq_bits, gain: 1.7, tensors: HashMap::new(), rng: Rng::with_seed(1) }
    }

    fn insert(&mut self, tensor: StoredTensor) -> WeightRef {
        let name = self.tensors.len().to_string();
        self.tensors.insert(name.clone(), tensor);
        WeightRef::from_name(name)
    }

    /// Uniform in `-range..range`.
    pub fn create_tensor(&mut self, shape: &[usize], range: f32) -> WeightRef {
        let values: Vec<f32> = (0..shape.iter().product()).map(|_| (2.0 * self.rng.f32() - 1.0) * range).collect();
        self.insert(StoredTensor::from_values(&values, shape.to_vec()).expect(MAPPING_FAILED))
    }

    fn create_words(&mut self, row_count: usize, column_count: usize) -> StoredIntTensor {
        let words: Vec<u32> = (0..row_count * column_count).map(|_| self.rng.u32(..)).collect();
        create_int_tensor(&words, vec![row_count, column_count])
    }

    /// A projection that is never prequantized.
    pub fn create_dense_projection(&mut self, output_count: usize, input_count: usize) -> Projection {
        let range = self.gain / (input_count as f32).sqrt();
        Projection { weight: self.create_tensor(&[output_count, input_count], range), bias: None }
    }

    pub fn create_projection(&mut self, output_count: usize, input_count: usize) -> Projection {
        let Some(bits) = self.gptq_bits.filter(|_| input_count.is_multiple_of(GROUP_SIZE)) else {
            return self.create_dense_projection(output_count, input_count);
        };
        let (group_count, scale) = (input_count / GROUP_SIZE, 1.6 / (input_count as f32).sqrt() / (1 << bits) as f32);
        let scales = (0..group_count * output_count).map(|_| f16::from_f32(scale * (1.0 + self.rng.f32())).to_f32());
        let scales = StoredTensor::from_values(&scales.collect::<Vec<_>>(), vec![group_count, output_count]);
        let parts = QuantizedTensors {
            layout: QuantizedLayout::GptqV2,
            bits,
            group_size: Some(GROUP_SIZE),
            qweight: self.create_words(input_count * bits / 32, output_count),
            qzeros: self.create_words(group_count, (output_count * bits).div_ceil(32)),
            scales: scales.expect(MAPPING_FAILED),
            g_idx: None,
        };
        Projection { weight: self.insert(StoredTensor::from_quantized(parts).expect("the parts fit")), bias: None }
    }

    pub fn create_attention(&mut self, heads: usize, kv_heads: usize, head_dim: usize) -> Attention {
        let (hidden_size, frequencies) = (self.hidden_size, (0..head_dim / 2).map(|pair| 0.8f32.powi(pair as i32)));
        let rotary = Rotary {
            pairing: RotaryPairing::Halves,
            frequencies: frequencies.collect(),
            attention_factor: 1.0,
            dynamic_scaling: None,
        };
        Attention {
            heads,
            kv_heads,
            head_dim,
            query: self.create_projection(heads * head_dim, hidden_size),
            key: self.create_projection(kv_heads * head_dim, hidden_size),
            value: self.create_projection(kv_heads * head_dim, hidden_size),
            gate: None,
            inner_norm: None,
            output: self.create_projection(hidden_size, heads * head_dim),
            qk_norm: None,
            clip: None,
            rotary: (head_dim > 1).then_some(rotary),
            scale: 2.0 / (head_dim as f32).sqrt(),
            soft_cap: None,
            sliding_window: None,
            alibi_slopes: None,
        }
    }

    pub fn create_delta_rule(&mut self, shape: DeltaShape) -> LinearAttention {
        let (DeltaShape { key_heads, value_heads, key_dim, value_dim, conv_kernel_size }, hidden_size) =
            (shape, self.hidden_size);
        LinearAttention {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            conv_kernel_size,
            query: self.create_projection(shape.key_width(), hidden_size),
            key: self.create_projection(shape.key_width(), hidden_size),
            value: self.create_projection(shape.value_width(), hidden_size),
            convolution: self.create_tensor(&[shape.channels(), conv_kernel_size], 1.0),
            beta: self.create_dense_projection(value_heads, hidden_size),
            dt: self.create_dense_projection(value_heads, hidden_size),
            dt_bias: self.create_tensor(&[value_heads], 1.0),
            log_decay: self.create_tensor(&[value_heads], 2.0),
            // A large epsilon keeps the norm from magnifying the rounding errors of a head that is nearly 0.
            norm: Norm { epsilon: 1e-3, ..create_norm() },
            gate: self.create_projection(shape.value_width(), hidden_size),
            gate_activation: Activation::Silu,
            output: self.create_projection(hidden_size, shape.value_width()),
        }
    }

    pub fn create_feed_forward(&mut self, inner_size: usize) -> FeedForward {
        FeedForward {
            gate: Some(self.create_projection(inner_size, self.hidden_size)),
            up: self.create_projection(inner_size, self.hidden_size),
            inner_norm: None,
            down: self.create_projection(self.hidden_size, inner_size),
            activation: Activation::Silu,
        }
    }

    /// A layer of `attention` and a gated MLP.
    #[cfg(test)]
    pub fn create_dense_layer(&mut self, attention: Attention, inner_size: usize) -> Layer {
        let feed_forward = self.create_feed_forward(inner_size);
        create_layer(AttentionBlock::Full(attention.into()), FeedForwardBlock::Dense(feed_forward.into()))
    }

    pub fn create_mixture(&mut self, expert_count: usize, top_k: usize, inner_size: usize) -> MixtureOfExperts {
        let blocks = (0..expert_count).map(|_| self.create_feed_forward(inner_size));
        let experts = blocks.map(|block| Expert {
            gate: block.gate.expect("the block is gated").weight,
            up: block.up.weight,
            down: block.down.weight,
        });
        MixtureOfExperts {
            experts: experts.collect(),
            router: self.create_dense_projection(expert_count, self.hidden_size),
            top_k,
            normalize: true,
            routing: None,
            activation: Activation::Silu,
            shared: None,
            shared_gate: None,
        }
    }

    pub fn create_architecture(&mut self, layers: Vec<Layer>, vocabulary_size: usize) -> Architecture {
        let tokens = self.create_tensor(&[vocabulary_size, self.hidden_size], 1.0);
        let projection = self.create_dense_projection(vocabulary_size, self.hidden_size);
        Architecture {
            hidden_size: self.hidden_size,
            embedding: Embedding { tokens, scale: 1.0, positions: None, sinusoidal: None, norm: None },
            layers,
            final_norm: Some(create_norm()),
            head: LmHead { projection, scale: 1.0, soft_cap: None },
        }
    }
}
