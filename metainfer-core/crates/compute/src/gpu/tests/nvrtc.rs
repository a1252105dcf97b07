//! Compiles the kernels of full-size models with the real NVRTC. `scripts/check_kernels.py` inspects the cubins.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::{env, fs};

use super::{TestModel, models};
use crate::WeightFormat::{self, Bf16, F16, F32, Int4, Int8};
use crate::architecture::DeltaShape;
use crate::decoder::WeightStore;
use crate::gpu::executor::compiler::KernelCompiler;
use crate::gpu::executor::{Buffer, Executor, FillBlock, GpuInfo, Operation, Queue};
use crate::gpu::kernels::Kernel;
use crate::gpu::plan::Plans;
use crate::gpu::{create_loader, select_kernels};
use crate::synthetic::{ModelBuilder, create_layer};
use crate::{
    Attention, AttentionBlock, Device, FeedForwardBlock, GpuOptions, InstructionSet, KvCacheShape, Result, Settings,
    Tuning,
};

/// Describes a GPU to the planner, and holds no memory.
struct PlanningExecutor(GpuInfo);

impl Executor for PlanningExecutor {
    fn get_info(&self) -> &GpuInfo {
        &self.0
    }

    fn allocate(&self, _: usize, _: &str) -> Result<Buffer> {
        Ok(Buffer::default())
    }

    fn upload(&self, _: usize, _: usize, _: &str, _: FillBlock<'_>) -> Result<Buffer> {
        Ok(Buffer::default())
    }

    fn release_unused_memory(&self) {}

    fn compile(&self, _: &mut dyn Iterator<Item = &Kernel>) -> Result<()> {
        unreachable!("planning compiles nothing")
    }

    fn load_cublas(&self) -> Result<(), String> {
        Ok(())
    }

    fn create_queue(self: Arc<Self>, _: usize, _: bool) -> Result<Box<dyn Queue>> {
        unreachable!("planning runs nothing")
    }
}

/// The heads of Qwen2.5-7B and of Qwen3.6-27B. A product's kernel does not depend on the matrix's size, so the
/// hidden size matters only to the norm, and the models have tiny feed-forward blocks and vocabularies.
fn create_full_size_models() -> [TestModel; 2] {
    let mut dense = ModelBuilder::new(3584, None);
    let attention = dense.create_attention(28, 4, 128);
    let dense_layers = vec![dense.create_dense_layer(attention, 128)];
    let mut hybrid = ModelBuilder::new(5120, None);
    let attention =
        Attention { gate: Some(hybrid.create_projection(6 * 256, 5120)), ..hybrid.create_attention(6, 1, 256) };
    let shape = DeltaShape { key_heads: 1, value_heads: 3, key_dim: 128, value_dim: 128, conv_kernel_size: 4 };
    let delta_rule = hybrid.create_delta_rule(shape);
    let feed_forward = FeedForwardBlock::Dense(hybrid.create_feed_forward(128).into());
    let blocks = [AttentionBlock::Full(attention.into()), AttentionBlock::Linear(delta_rule.into())];
    let hybrid_layers = blocks.map(|block| create_layer(block, feed_forward.clone()));
    [dense.finish(dense_layers, 64), hybrid.finish(hybrid_layers.into(), 64)]
}

fn list_kernels(info: &GpuInfo, model: &TestModel, format: WeightFormat, step_sizes: &[usize]) -> Vec<Kernel> {
    let kernels = InstructionSet::detect_best();
    let settings = Settings { device: Device::Cuda(0), format, kernels, threads: 2, tuning: Tuning::default() };
    let loader = create_loader(Arc::new(PlanningExecutor(info.clone())), settings, Arc::default()).unwrap();
    let options = GpuOptions::default();
    let (selection, _) = select_kernels(&loader, &model.architecture, &options);
    let cache = KvCacheShape { page_count: 1, page_tokens: 16, state_slot_count: 1 };
    let mut store = WeightStore::new(loader, model.tensors.clone());
    let model = store.build_model(&model.architecture, cache, &mut |_, _| {}).unwrap();
    let mut plans = Plans::new(model, selection, &options).unwrap();
    let mut operations = plans.plan_head(1);
    operations.extend(plans.plan_state_copy(0, 0));
    operations.extend(step_sizes.iter().flat_map(|&row_count| plans.plan_layers(plans.bound_shape(row_count))));
    operations.iter().filter_map(Operation::get_kernel).cloned().collect()
}

#[test]
#[ignore = "scripts/check_kernels.py runs it, with NVRTC on the library path"]
fn every_kernel_compiles() {
    let directory = PathBuf::from(env::var_os("METAINFER_TEST_CUBIN_DIRECTORY").unwrap());
    let capabilities = env::var("METAINFER_TEST_CAPABILITIES").unwrap();
    let [dense, hybrid] = create_full_size_models();
    let (gptq, experts, unusual) =
        (models::create_dense(Some(4)), models::create_experts(None, true), models::create_unusual(false));
    for capability in capabilities.split(',').map(|capability| capability.parse().unwrap()) {
        let max_shared_kib = match capability {
            70 => 96,
            75 => 64,
            80 => 163,
            90 => 227,
            _ => 99,
        };
        let (name, max_shared_bytes) = (String::new(), max_shared_kib << 10);
        let info = GpuInfo { is_cuda: true, name, capability, multiprocessor_count: 100, max_shared_bytes };
        let cases: [(&str, &TestModel, WeightFormat, &[usize]); 8] = [
            ("full", &dense, Bf16, &[1, 32, 64, 512]),
            ("full", &dense, Int8, &[1, 32, 512]),
            ("full", &dense, Int4, &[1, 32, 64, 512]),
            ("full", &hybrid, Bf16, &[1, 512]),
            ("tiny", &gptq, F16, &[1]),
            ("tiny", &experts, Bf16, &[512]),
            ("tiny", &experts, F32, &[1]),
            ("tiny", &unusual, F16, &[1]),
        ];
        let compiler = KernelCompiler { capability, nvrtc_version: 0, cache_directory: None, thread_count: 2 };
        let (mut keys, mut index) = (HashSet::new(), String::new());
        for (size, model, format, step_sizes) in cases {
            let kernels = list_kernels(&info, model, format, step_sizes);
            let new_kernels: Vec<&Kernel> = kernels.iter().filter(|kernel| keys.insert(kernel.key.clone())).collect();
            for (kernel, cubin) in compiler.compile_all(&new_kernels).unwrap() {
                assert!(cubin.shared_bytes <= info.max_shared_bytes, "sm_{capability}: {}", kernel.key);
                let file_name = format!("sm_{capability}-{}.cubin", index.lines().count());
                fs::write(directory.join(&file_name), cubin.image).unwrap();
                index += &format!("{file_name}\t{size}\t{}\n", kernel.key);
            }
        }
        fs::write(directory.join(format!("sm_{capability}.tsv")), index).unwrap();
    }
}
