//! Runs the recipes of different architectures on the decoder and compares the logits with transformers.

use metainfer_compute::{Device, InstructionSet, Settings, WeightFormat, Weights};
use serde_json::json;

use super::recorded_logits::*;
use super::recording::{Recording, TINY_TOLERANCE};
use super::{
    Checkpoint, Model, Recipe, edit_tensors, fixture, load_all_recipes, load_recipe, load_transposed_recipe, with_field,
};

macro_rules! recorded_logits_tests {
    ($($test:ident: $model:literal,)*) => {$(
        #[test]
        fn $test() {
            assert_eq!(check_recorded_logits($model, &load_all_recipes(), &InstructionSet::detect_supported()), [""; 0]);
        }
    )*};
}

recorded_logits_tests! {
    bloom_logits_match_transformers: "bloom",
    cohere_logits_match_transformers: "cohere",
    falcon_logits_match_transformers: "falcon",
    gemma_logits_match_transformers: "gemma",
    gemma2_logits_match_transformers: "gemma2",
    gemma3_text_logits_match_transformers: "gemma3_text",
    glm4_logits_match_transformers: "glm4",
    gpt_neox_logits_match_transformers: "gpt_neox",
    gptj_logits_match_transformers: "gptj",
    granite_logits_match_transformers: "granite",
    mistral_logits_match_transformers: "mistral",
    mixtral_logits_match_transformers: "mixtral",
    olmo2_logits_match_transformers: "olmo2",
    opt_logits_match_transformers: "opt",
    phi_logits_match_transformers: "phi",
    phi3_logits_match_transformers: "phi3",
    qwen2_moe_logits_match_transformers: "qwen2_moe",
    qwen3_next_logits_match_transformers: "qwen3_next",
    smollm3_logits_match_transformers: "smollm3",
    stablelm_logits_match_transformers: "stablelm",
    starcoder2_logits_match_transformers: "starcoder2",
    falcon_with_grouped_heads_logits_match_transformers: "falcon-grouped",
    grouped_sigmoid_routing_matches_transformers: "glm4_moe",
    qkv_clipping_matches_transformers: "olmo",
    sinusoidal_embedding_matches_transformers: "xglm",
    inner_norm_matches_transformers: "bitnet",
    qk_norm_after_rotary_matches_transformers: "hunyuan_v1_dense",
    reversed_rotary_matches_transformers: "nanochat",
    qwen3_moe_logits_match_transformers: "qwen3_moe",
    qwen3_5_logits_match_transformers: "qwen3_5",
    qwen3_5_text_logits_match_transformers: "qwen3_5_text",
    qwen3_5_moe_logits_match_transformers: "qwen3_5_moe",
    qwen3_5_moe_text_logits_match_transformers: "qwen3_5_moe_text",
}

#[test]
fn non_qwen_blocks_match_transformers_on_gpu_kernels() {
    let (device, format, kernels) = (Device::Wgpu, WeightFormat::F32, InstructionSet::detect_best());
    for name in ["bitnet", "bloom", "gemma2", "glm4_moe", "nanochat", "olmo", "xglm"] {
        let tensors = Checkpoint::open(&fixture("models").join(name)).unwrap().into_tensors();
        let settings = Settings { device, format, kernels, threads: 1, tuning: Default::default() };
        let mut weights = match Weights::new(tensors, settings) {
            Ok(weights) => weights,
            Err(reason) => return metainfer_test_support::needs::skip(reason),
        };
        let (recording, resolved) =
            (Recording::read(name), Model::from_fixture(name).resolve(&load_all_recipes()).unwrap());
        let error =
            measure_max_error(&mut weights, &resolved.architecture, &recording.prompts[..3], &recording.cases[0]);
        assert!(error <= TINY_TOLERANCE, "{name} is off by {error}");
    }
}

#[test]
fn transposed_fused_checkpoint_gives_same_logits() {
    let recording = Recording::read("gpt_neox");
    let (case, directory) = (&recording.cases[0], recording.build_directory(&recording.cases[0]));
    edit_tensors(directory.path(), |tensors| {
        for tensor in tensors.iter_mut().filter(|tensor| tensor.name.contains(".layers.")) {
            let [rows, columns] = tensor.shape[..] else { continue };
            let (elements, _) = tensor.bytes.as_chunks::<2>();
            let bytes = (0..rows * columns).flat_map(|index| elements[index % rows * columns + index / rows]);
            (tensor.shape, tensor.bytes) = (vec![columns, rows], bytes.collect());
        }
    });

    let recipe = load_transposed_recipe("gpt_neox");
    let architecture = Model::open(directory.path()).resolve(&[recipe]).unwrap().architecture;
    for kernels in InstructionSet::detect_supported() {
        let error =
            measure_max_error(&mut load_weights(directory.path(), kernels), &architecture, &recording.prompts, case);
        assert!(error <= TINY_TOLERANCE, "{} is off by {error}", kernels.name());
    }
}

#[test]
fn search_over_serialized_recipes_finds_only_the_correct_one() {
    let choices = [
        ("/norm/kind", vec![json!("rms"), json!("layer")]),
        ("/feed_forward/activation", vec![json!("gelu"), json!("gelu_new"), json!("silu")]),
        ("/attention/rotary/pairing", vec![json!("halves"), json!("interleaved")]),
        ("/attention/fused/groups", vec![json!(1), json!("$num_attention_heads")]),
    ];
    let mut start = load_recipe("gpt_neox");
    start.config.ignored.push("hidden_act".into());
    let candidates = choices.iter().fold(vec![start], |recipes, (field, values)| {
        let vary = |recipe| values.iter().map(move |value| with_field(recipe, field, value.clone()));
        recipes.iter().flat_map(vary).collect()
    });

    let (recording, model) = (Recording::read("gpt_neox"), Model::from_fixture("gpt_neox"));
    let mut weights = load_weights(&fixture("models/gpt_neox"), InstructionSet::detect_best());
    let passing: Vec<_> = candidates
        .iter()
        .map(|candidate| model.resolve(&[Recipe::parse(&candidate.to_toml()).unwrap()]).unwrap())
        .filter(|resolved| {
            measure_max_error(&mut weights, &resolved.architecture, &recording.prompts, &recording.cases[0])
                <= TINY_TOLERANCE
        })
        .collect();
    assert_eq!(passing, [model.resolve(&load_all_recipes()).unwrap()]);
}
