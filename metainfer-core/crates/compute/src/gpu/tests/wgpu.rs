//! On whatever adapter wgpu finds: in CI, a software Vulkan driver.

use std::sync::Mutex;

use super::{TestModel, create_options, models, sampling};
use crate::gpu::executor::wgpu::WgpuExecutor;
use crate::{Device, WeightFormat, lock};

/// Runs `test`, unless there is no adapter outside CI.
fn run_on_wgpu(test: impl FnOnce()) {
    // A software driver takes every core for each test.
    static LOCK: Mutex<()> = Mutex::new(());
    let _lock = lock(&LOCK);
    match WgpuExecutor::open() {
        Err(error) if std::env::var_os("CI").is_none() => eprintln!("skipped: {error}"),
        _ => test(),
    }
}

fn check_model(model: &TestModel, format: WeightFormat, case: &str) {
    // Only the cache is rounded.
    let tolerance = if format == WeightFormat::F32 { 1e-4 } else { 0.005 };
    model.assert_matches_reference(&mut model.load(Device::Wgpu, format, create_options()), format, tolerance, case);
}

#[test]
fn dense_models_match_the_reference_in_each_format() {
    run_on_wgpu(|| {
        for format in [WeightFormat::Bf16, WeightFormat::F16, WeightFormat::Int8, WeightFormat::Int4] {
            check_model(&models::create_dense(None), format, "dense");
        }
        check_model(&models::create_dense(Some(4)), WeightFormat::Bf16, "GPTQ");
    });
}

#[test]
#[ignore = "slow: .ci/extended runs it"]
fn every_block_matches_the_reference() {
    run_on_wgpu(|| {
        check_model(&models::create_hybrid(None), WeightFormat::F32, "hybrid");
        check_model(&models::create_experts(None, true), WeightFormat::F32, "experts");
        check_model(&models::create_unusual(true), WeightFormat::F32, "unusual");
    });
}

#[test]
fn sampling_matches_a_direct_implementation() {
    run_on_wgpu(|| sampling::check_sampling(Device::Wgpu, 1001));
}
