//! The CUDA path on the simulator, which executes the generated kernels on the CPU.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use super::{CACHE, TestModel, compute_alone, create_options, models, sampling};
use crate::WeightFormat::{self, Bf16, F16, F32, Int4, Int8};
use crate::synthetic::ModelBuilder;
use crate::{Device, GpuFeature, GpuOptions, PackedWeights, RowSampling, Segment, Tiling, TilingMode};

const GPU: Device = Device::Cuda(0);
const CHILD_VARIABLE: &str = "METAINFER_TEST_IN_SIMULATOR";

/// Runs the calling test again under `scripts/simulate-cuda`, since a process's library path is fixed when it starts.
/// `settings` are the simulator's variables, without their prefix.
fn run_on_simulator(settings: &[(&str, &str)], test: impl FnOnce()) {
    let uses_real_gpu = env::var_os("METAINFER_TEST_GPU").is_some();
    if env::var_os(CHILD_VARIABLE).is_some() || uses_real_gpu && settings.is_empty() {
        return test();
    } else if uses_real_gpu {
        return eprintln!("skipped: it needs the simulator");
    }
    let (executable, directory) = (env::current_exe().unwrap(), tempfile::tempdir().unwrap());
    let mut command = Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../scripts/simulate-cuda"));
    let thread = std::thread::current();
    command.arg(&executable).args(["--exact", "--nocapture", "--include-ignored", thread.name().unwrap()]);
    command.env(CHILD_VARIABLE, "1").env("METAINFER_TEST_KERNEL_CACHE", executable.with_file_name("simulated-kernels"));
    // Enough multiprocessors for tiny products and contexts to be split.
    command.env("CUDA_SIMULATOR_MULTIPROCESSORS", "12").env("CUDA_SIMULATOR_LOG", directory.path().join("log"));
    let output =
        command.envs(settings.iter().map(|(name, value)| (format!("CUDA_SIMULATOR_{name}"), value))).output().unwrap();
    let (stdout, stderr) = (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    println!("{stdout}{stderr}");
    assert!(output.status.success() && stdout.contains("1 passed"), "{}", output.status);
}

/// The driver calls that `work` makes.
fn record_calls(work: impl FnOnce()) -> Vec<String> {
    let read_log = || fs::read_to_string(env::var_os("CUDA_SIMULATOR_LOG").unwrap()).unwrap_or_default();
    let start = read_log().len();
    work();
    read_log()[start..].lines().map(String::from).collect()
}

fn get_tolerance(format: WeightFormat) -> f32 {
    match format {
        F32 => 1e-4,
        F16 => 0.006,
        Bf16 | Int8 | Int4 => 0.04,
    }
}

fn check_model(model: &TestModel, format: WeightFormat, options: GpuOptions, case: &str) {
    model.assert_matches_reference(&mut model.load(GPU, format, options), format, get_tolerance(format), case);
}

/// The server's tests run each kind of model at f32, bf16, int8 and int4.
fn check_f16_and_gptq(create_model: fn(Option<usize>) -> TestModel) {
    check_model(&create_model(None), F16, create_options(), "unquantized");
    check_model(&create_model(Some(4)), Bf16, create_options(), "GPTQ with 4 bits");
}

#[test]
fn a_dense_model_matches_the_reference_in_every_format() {
    run_on_simulator(&[], || {
        for format in [F32, Bf16, F16, Int8, Int4] {
            check_model(&models::create_dense(None), format, create_options(), "unquantized");
        }
        for (bits, format) in [(4, Bf16), (8, Bf16), (4, F16), (8, F16)] {
            check_model(&models::create_dense(Some(bits)), format, create_options(), &format!("GPTQ with {bits} bits"));
        }
    });
}

#[test]
fn a_hybrid_model_matches_the_reference_in_f16_and_gptq() {
    run_on_simulator(&[], || check_f16_and_gptq(models::create_hybrid));
}

#[test]
fn an_expert_model_matches_the_reference_in_f16_and_gptq() {
    run_on_simulator(&[], || check_f16_and_gptq(|gptq_bits| models::create_experts(gptq_bits, false)));
}

#[test]
fn routers_choose_the_experts_that_the_reference_does() {
    run_on_simulator(&[], || check_model(&models::create_experts(None, true), F32, create_options(), "sparse"));
}

#[test]
fn unusual_blocks_and_odd_sizes_match_the_reference() {
    run_on_simulator(&[], || {
        check_model(&models::create_unusual(false), F16, create_options(), "unusual");
        check_model(&models::create_unusual(true), Int8, create_options(), "odd heads");
    });
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn unusual_blocks_match_the_reference_at_f32_and_int4() {
    run_on_simulator(&[], || {
        for format in [F32, Int4] {
            check_model(&models::create_unusual(false), format, create_options(), "unusual");
        }
    });
}

#[test]
fn every_feature_has_a_replacement() {
    run_on_simulator(&[], || {
        use GpuFeature::{Cublas, DependentLaunch, Graphs};
        for disabled_features in [vec![Graphs, DependentLaunch, Cublas], GpuFeature::ALL.to_vec()] {
            let case = format!("without {disabled_features:?}");
            check_model(&models::create_dense(None), Bf16, GpuOptions { disabled_features, ..create_options() }, &case);
        }
    });
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn every_tiling_matches_the_reference() {
    run_on_simulator(&[], || {
        for (tiling, format) in Tiling::CANDIDATES.into_iter().zip([Int4, Bf16].into_iter().cycle()) {
            let options = GpuOptions { tiling: TilingMode::Fixed(tiling), ..create_options() };
            check_model(&models::create_dense(None), format, options, &tiling.to_string());
        }
    });
}

fn check_old_gpu() {
    check_model(&models::create_dense(None), Int4, create_options(), "dense");
    check_model(&models::create_hybrid(None), F16, create_options(), "hybrid");
    check_model(&models::create_experts(None, false), Bf16, create_options(), "experts");
}

#[test]
fn a_t4_matches_the_reference() {
    run_on_simulator(&[("CAPABILITY", "75")], check_old_gpu);
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn a_v100_matches_the_reference() {
    run_on_simulator(&[("CAPABILITY", "70")], check_old_gpu);
}

#[test]
fn sampling_matches_a_direct_implementation() {
    run_on_simulator(&[], || {
        for vocabulary_size in [77, 20_001] {
            sampling::check_sampling(GPU, vocabulary_size);
        }
    });
}

/// The load warns about exactly `expected_words`, one for each warning, and the model is still right.
fn check_fallback(expected_words: &[&str]) {
    let model = models::create_dense(None);
    let mut decoder = model.try_load(GPU, Bf16, create_options()).unwrap();
    let warnings = decoder.warnings();
    let is_expected = warnings.iter().zip(expected_words).all(|(warning, word)| warning.contains(word));
    assert!(is_expected && warnings.len() == expected_words.len(), "{warnings:?}");
    model.assert_matches_reference(&mut decoder, Bf16, get_tolerance(Bf16), "fallback");
}

#[test]
fn a_wrong_fragment_index_disables_both_tensor_core_kernels() {
    run_on_simulator(&[("FAULT", "mma")], || check_fallback(&["`tensor-core-linear`", "`tensor-core-attention`"]));
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn a_wrong_transpose_disables_only_flash_attention() {
    run_on_simulator(&[("FAULT", "ldmatrix")], || check_fallback(&["`tensor-core-attention`"]));
}

#[test]
fn a_graph_with_a_stale_input_disables_graphs() {
    run_on_simulator(&[("FAULT", "graph")], || check_fallback(&["`graphs`"]));
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn a_wrong_gemm_disables_cublas() {
    run_on_simulator(&[("FAULT", "gemm")], || check_fallback(&["`cublas`"]));
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn a_missing_cublas_gives_a_warning() {
    run_on_simulator(&[("CUBLAS", "0"), ("CAPABILITY", "86")], || check_fallback(&["without cuBLAS"]));
}

#[test]
fn a_gpu_that_computes_nothing_fails_the_self_check() {
    run_on_simulator(&[("EXECUTE", "0")], || {
        let error = models::create_dense(None).try_load(GPU, Bf16, create_options()).err().unwrap();
        assert!(error.to_string().contains("failed its self-check"), "{error}");
    });
}

#[test]
fn a_decode_step_is_one_graph_launch_with_nine_launches_a_layer() {
    run_on_simulator(&[("CAPABILITY", "90")], || {
        let count_launches = |layer_count| {
            let mut builder = ModelBuilder::new(128, None);
            let attention = builder.create_attention(7, 1, 128);
            let layer = builder.create_dense_layer(attention, 128);
            let mut decoder = builder.finish(vec![layer; layer_count], 64).load(GPU, Bf16, create_options());
            let calls = record_calls(|| {
                let sampling = RowSampling { temperature: 1.0, top_p: 0.9, ..RowSampling::GREEDY };
                decoder.submit(&[Segment::new(&[1], 0, &[0])], &[sampling]).unwrap();
                decoder.collect(&mut |row| assert!(row.token.is_some())).unwrap();
            });
            let (names, numbers): (Vec<_>, Vec<_>) = calls.iter().map(|call| call.split_once(' ').unwrap()).unzip();
            assert_eq!((&names[..], numbers[2]), (&["copy_to_device", "graph_launch", "copy_to_host"][..], "4"));
            let calls = record_calls(|| drop(compute_alone(&mut decoder, &[1; 100])));
            assert!(!calls.iter().any(|call| call.starts_with("compile") || call.starts_with("allocate")), "{calls:?}");
            numbers[1].parse::<usize>().unwrap()
        };
        assert_eq!(count_launches(2) - count_launches(1), 9);
    });
}

#[test]
fn a_second_load_takes_kernels_tilings_and_quantized_weights_from_the_caches() {
    run_on_simulator(&[("CAPABILITY", "90")], || {
        let mut builder = ModelBuilder::new(128, None);
        let attention = builder.create_attention(1, 1, 64);
        let layer = builder.create_dense_layer(attention, 128);
        // Only the head is large enough to be searched.
        let (model, directory) = (builder.finish(vec![layer], 8000), tempfile::tempdir().unwrap());
        let options = GpuOptions {
            max_step_tokens: 8,
            cache_directory: Some(directory.path().into()),
            keep_packed_weights: true,
            tiling: TilingMode::Search,
            ..GpuOptions::default()
        };
        let load = |packed| {
            let mut weights = model.open(GPU, Int8, options.clone(), packed).unwrap();
            let mut decoder = weights.build_decoder(&model.architecture, CACHE, &mut |_, _| {}).unwrap();
            (compute_alone(&mut decoder, &[1, 2, 3]), weights.get_newly_packed())
        };
        let list_files = |extension: &str| {
            let paths = fs::read_dir(directory.path()).unwrap().map(|entry| entry.unwrap().path());
            paths.filter(|path| path.extension().unwrap() == extension).collect::<Vec<_>>()
        };
        let (expected, packed) = load(PackedWeights::default());
        assert_eq!(list_files("tiling").len(), 1);
        let damaged = list_files("cubin").into_iter().find(|path| path.to_string_lossy().contains("gather_rows"));
        fs::write(damaged.unwrap(), "truncated").unwrap();
        let calls = record_calls(|| {
            let (logits, packed_again) = load(packed.unwrap());
            assert!(logits == expected && packed_again.is_none());
        });
        let compilations: Vec<_> = calls.iter().filter(|call| call.starts_with("compile")).collect();
        assert_eq!(compilations, ["compile gather_rows"]);
    });
}
