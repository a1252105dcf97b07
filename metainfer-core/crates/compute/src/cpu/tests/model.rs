//! Complete decoders: paged attention, recurrent state and batch invariance.

use super::*;
use crate::architecture::DeltaShape;
use crate::decoder::{ModelRunner, WeightStore};
use crate::synthetic::{ModelBuilder, create_layer};
use crate::{Attention, AttentionBlock, FeedForwardBlock, KvCacheShape, Layer, Segment};

const HIDDEN: usize = 40;
const VOCABULARY: usize = 50;
/// Longer than two key tiles of the attention kernel.
const LENGTH: usize = 300;
const CACHE: KvCacheShape = KvCacheShape { page_count: 30, page_tokens: 32, state_slot_count: 4 };
const EXPERT_COUNT: usize = 5;
const INNER_SIZE: usize = 70;

/// Linear attention, then MoE with `top_k` routed experts and a shared expert.
fn create_sparse_layer(builder: &mut ModelBuilder, top_k: usize) -> Layer {
    let shape = DeltaShape { key_heads: 2, value_heads: 4, key_dim: 20, value_dim: 24, conv_kernel_size: 4 };
    let mut attention = builder.create_delta_rule(shape);
    attention.norm.epsilon = 0.01;
    // A wider range of time steps than the builder's.
    let (dt_bias, mut values) = (builder.tensors.get_mut(&attention.dt_bias.tensor).unwrap(), [0.0; 4]);
    dt_bias.read(0, &mut values);
    *dt_bias = StoredTensor::from_values(&values.map(|value| 2.0 * value), vec![4]).unwrap();
    let mut moe = builder.create_mixture(EXPERT_COUNT, top_k, INNER_SIZE);
    moe.shared = Some(builder.create_feed_forward(INNER_SIZE));
    moe.shared_gate = Some(builder.create_projection(1, HIDDEN));
    create_layer(AttentionBlock::Linear(attention.into()), FeedForwardBlock::MixtureOfExperts(moe.into()))
}

fn create_attention_layer(builder: &mut ModelBuilder, shape: [usize; 3], modify: impl FnOnce(&mut Attention)) -> Layer {
    let [heads, kv_heads, head_dim] = shape;
    let mut attention = builder.create_attention(heads, kv_heads, head_dim);
    attention.scale = 1.5 / (head_dim as f32).sqrt();
    attention.rotary.as_mut().unwrap().frequencies = (0..head_dim / 2).map(|pair| 0.7f32.powi(pair as i32)).collect();
    modify(&mut attention);
    builder.create_dense_layer(attention, INNER_SIZE)
}

/// A model whose layers cover every option of the attention kernels.
fn create_decoder<K: Operators>(kernels: K, top_k: usize) -> Box<dyn ModelRunner> {
    let mut builder = ModelBuilder { gain: 2.0, rng: Rng::with_seed(5), ..ModelBuilder::new(HIDDEN, None) };
    let table = builder.create_projection(VOCABULARY, HIDDEN);
    let (gate, slopes) = (builder.create_projection(7 * 64, HIDDEN), vec![0.5, 0.05, 0.005]);
    let mut layers = vec![
        create_attention_layer(&mut builder, [7, 1, 64], |attention| attention.gate = Some(gate)),
        create_sparse_layer(&mut builder, top_k),
        create_attention_layer(&mut builder, [4, 2, 10], |attention| attention.sliding_window = Some(37)),
        create_attention_layer(&mut builder, [2, 2, 80], |attention| attention.soft_cap = Some(2.0)),
        create_attention_layer(&mut builder, [3, 1, 16], |attention| attention.alibi_slopes = Some(slopes)),
    ];
    for layer in &mut layers {
        (layer.attention.residual_scale, layer.feed_forward.residual_scale) = (0.4, 0.4);
    }
    let mut architecture = builder.create_architecture(layers, VOCABULARY);
    (architecture.embedding.tokens, architecture.embedding.scale) = (table.weight.clone(), 5.0);
    architecture.head.projection = table;
    Box::new(WeightStore::new(kernels, builder.tensors).build_model(&architecture, CACHE, &mut |_, _| {}).unwrap())
}

/// The logits of one sequence. All experts are selected, so that rounding cannot change the routing.
fn run_with_all_experts<K: Operators>(kernels: K) -> Vec<f32> {
    run_single(&mut *create_decoder(kernels, EXPERT_COUNT), &create_tokens(1))
}

fn create_tokens(seed: u64) -> Vec<u32> {
    let mut rng = Rng::with_seed(seed);
    (0..LENGTH).map(|_| rng.u32(..VOCABULARY as u32)).collect()
}

/// The logits of every position, from one step.
fn run_single(decoder: &mut dyn ModelRunner, tokens: &[u32]) -> Vec<f32> {
    let pages: Vec<u32> = (0..10).collect();
    let mut logits = Vec::new();
    decoder.run(&[Segment::new(tokens, 0, &pages)], &mut |row| logits.extend_from_slice(row.values)).unwrap();
    logits
}

/// Like `run_single`, for several sequences batched in uneven chunks, with shuffled block tables.
fn run_batched(decoder: &mut dyn ModelRunner, sequences: &[Vec<u32>]) -> Vec<Vec<f32>> {
    let mut rng = Rng::with_seed(6);
    let mut pages: Vec<u32> = (0..CACHE.page_count as u32).collect();
    rng.shuffle(&mut pages);
    let mut logits = vec![Vec::new(); sequences.len()];
    loop {
        let (mut owners, mut segments) = (Vec::new(), Vec::new());
        for (index, (tokens, pages)) in sequences.iter().zip(pages.chunks(10)).enumerate() {
            let start = logits[index].len() / VOCABULARY;
            let count = if rng.bool() { rng.usize(1..4) } else { rng.usize(4..50) }.min(LENGTH - start);
            if count > 0 {
                owners.push(index);
                let segment = Segment::new(&tokens[start..start + count], start, pages);
                segments.push(Segment { state_slot: index as u32, ..segment });
            }
        }
        if segments.is_empty() {
            return logits;
        }
        decoder.run(&segments, &mut |row| logits[owners[row.segment]].extend_from_slice(row.values)).unwrap();
    }
}

#[test]
fn decoder_matches_reference() {
    for format in FORMATS {
        let expected = run_with_all_experts(Reference(format));
        for (isa, context) in create_contexts(format) {
            // The reference rounds only weights. The remaining error is from the f16 KV cache and rounded activations.
            let tolerance = match format {
                WeightFormat::F32 => 2e-5,
                WeightFormat::Bf16 if isa.ends_with("bf16") => 0.03,
                WeightFormat::Bf16 | WeightFormat::F16 => 2e-3,
                WeightFormat::Int8 | WeightFormat::Int4 => 0.06,
            };
            assert_close(&run_with_all_experts(context), &expected, tolerance, &format!("{isa} {format:?}"));
        }
    }
}

#[test]
fn exact_cache_rounds_only_weights() {
    let mut context = create_portable_context(WeightFormat::F16);
    context.tuning.exact_cache = true;
    let expected = run_with_all_experts(Reference(WeightFormat::F16));
    assert_close(&run_with_all_experts(context), &expected, 2e-5, "f16 weights");
}

#[test]
fn logits_are_bitwise_invariant_to_batch_block_table_tiling_and_threads() {
    let sequences = [create_tokens(1), create_tokens(2), create_tokens(3)];
    for (isa, simd) in list_instruction_sets() {
        for format in FORMATS {
            let mut single_threaded = create_decoder(CpuContext::new(simd.clone(), format, 1).unwrap(), 2);
            let mut context = CpuContext::new(simd.clone(), format, 3).unwrap();
            (context.tuning.tile_bytes, context.tuning.stream_bytes) = (1 << 10, 1 << 10);
            let mut shared = create_decoder(context, 2);
            // Fills the KV cache with stale keys of another sequence.
            run_single(&mut *shared, &create_tokens(4));
            for (actual, tokens) in run_batched(&mut *shared, &sequences).iter().zip(&sequences) {
                assert!(*actual == run_single(&mut *single_threaded, tokens), "{isa} {format:?}");
            }
        }
    }
}

#[test]
fn reference_keeps_kv_cache_and_state_between_steps() {
    let sequences = [create_tokens(1), create_tokens(2)];
    let mut decoder = create_decoder(Reference(WeightFormat::F32), 2);
    for (actual, tokens) in run_batched(&mut *decoder, &sequences).iter().zip(&sequences) {
        assert_close(actual, &run_single(&mut *decoder, tokens), 2e-5, "reference");
    }
}

#[test]
fn rejects_invalid_batch() {
    let mut decoder = create_decoder(create_portable_context(WeightFormat::F32), 2);
    let valid = Segment { logit_count: 1, ..Segment::new(&[1, 2], 30, &[0]) };
    let cases = [
        (Segment { tokens: &[1, 50], ..valid }, "outside the vocabulary"),
        (Segment { start_position: 31, ..valid }, "block table"),
        (Segment { block_table: &[30], ..valid }, "block table"),
        (Segment { state_slot: 4, ..valid }, "slot 4"),
        (Segment { logit_count: 3, ..valid }, "more logits"),
    ];
    for (segment, expected) in cases {
        let error = decoder.run(&[segment], &mut |_| {}).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    let duplicate_slot = decoder.run(&[valid, Segment { block_table: &[1], ..valid }], &mut |_| {});
    assert!(duplicate_slot.unwrap_err().to_string().contains("used twice"));
    assert!(decoder.copy_state(0, 4).unwrap_err().to_string().contains("slot 4"));
    decoder.run(&[valid], &mut |_| {}).unwrap();
}

#[test]
fn copied_state_gives_same_logits_as_source() {
    let tokens = create_tokens(1);
    for mut decoder in
        [create_decoder(Reference(WeightFormat::F32), 2), create_decoder(create_portable_context(WeightFormat::F32), 2)]
    {
        let prefix = Segment { logit_count: 0, state_slot: 1, ..Segment::new(&tokens[..32], 0, &[0, 1]) };
        decoder.run(&[prefix], &mut |_| {}).unwrap();
        decoder.copy_state(1, 3).unwrap();
        let [source, copy, untouched] = [1, 3, 2].map(|state_slot| {
            let suffix = Segment { state_slot, ..Segment::new(&tokens[32..40], 32, &[0, 1]) };
            let mut logits = Vec::new();
            decoder.run(&[suffix], &mut |row| logits.extend_from_slice(row.values)).unwrap();
            logits
        });
        assert!(source == copy && source != untouched);
    }
}

#[test]
fn trace_ends_with_same_logits_as_run() {
    let (mut decoder, tokens) =
        (create_decoder(create_portable_context(WeightFormat::F32), 2), &create_tokens(1)[..20]);
    let (expected, mut last) = (run_single(&mut *decoder, tokens), None);
    let mut record_last = |stage: &[Vec<f32>]| {
        last = stage.last().cloned();
        true
    };
    decoder.trace(tokens, &mut record_last).unwrap();
    assert!(last == Some(expected));
}
