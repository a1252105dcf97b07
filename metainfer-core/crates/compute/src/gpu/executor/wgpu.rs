//! Runs kernels through CubeCL's wgpu runtime, one launch at a time.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use burn::tensor::Bytes;
use burn_wgpu::WgpuRuntime;
use cubecl::ir::{StorageType, Type};
use cubecl::prelude::*;
use cubecl::server::Handle;

use super::memory::{Allocator, catch_runtime_error};
use super::{Buffer, Executor, FillBlock, GpuInfo, Launch, Operation, Queue, Work};
use crate::gpu::kernels::Kernel;
use crate::{ComputeError, Result};

pub struct WgpuExecutor {
    allocator: Arc<Allocator<WgpuRuntime>>,
    info: GpuInfo,
}

impl WgpuExecutor {
    pub fn open() -> Result<Arc<dyn Executor>> {
        let allocator = Allocator::open(&Default::default()).map_err(|error| {
            ComputeError::Device(format!("{error}. Is a Vulkan, Metal or DirectX 12 driver installed?"))
        })?;
        // wgpu does not tell the size of a GPU, which decides only how finely work is split.
        let info = GpuInfo { name: "wgpu".into(), multiprocessor_count: 16, ..GpuInfo::default() };
        Ok(Arc::new(Self { allocator, info }))
    }

    fn create_buffer(
        &self,
        byte_count: usize,
        purpose: &str,
        create: impl FnOnce(&ComputeClient<WgpuRuntime>) -> Handle,
    ) -> Result<Buffer> {
        self.allocator.allocate(byte_count, None, purpose, create, |client, handle| {
            client.get_resource(handle).map(|_| 0).map_err(|error| error.to_string())
        })
    }
}

impl Executor for WgpuExecutor {
    fn get_info(&self) -> &GpuInfo {
        &self.info
    }

    fn allocate(&self, byte_count: usize, purpose: &str) -> Result<Buffer> {
        self.create_buffer(byte_count, purpose, |client| client.empty(byte_count.next_multiple_of(16)))
    }

    fn upload(&self, byte_count: usize, _: usize, purpose: &str, fill: FillBlock<'_>) -> Result<Buffer> {
        let mut words = vec![0u32; byte_count.next_multiple_of(16) / 4];
        fill(0, &mut bytemuck::cast_slice_mut(&mut words)[..byte_count])?;
        let buffer = self.create_buffer(byte_count, purpose, |client| client.create(Bytes::from_elems(words)))?;
        // The runtime keeps the host's copy until it has been flushed twice.
        let client = &self.allocator.client;
        catch_runtime_error("uploading", || client.flush().and_then(|()| client.flush()))?;
        Ok(buffer)
    }

    fn release_unused_memory(&self) {
        self.allocator.release_unused_memory();
    }

    /// The runtime compiles each kernel at its first launch.
    fn compile(&self, _: &mut dyn Iterator<Item = &Kernel>) -> Result<()> {
        Ok(())
    }

    fn load_cublas(&self) -> Result<(), String> {
        Err("wgpu has no cuBLAS".into())
    }

    fn create_queue(self: Arc<Self>, _: usize, _: bool) -> Result<Box<dyn Queue>> {
        let (buffer_types, reads, last_read) = Default::default();
        Ok(Box::new(WgpuQueue { allocator: self.allocator.clone(), buffer_types, reads, last_read }))
    }
}

impl KernelMetadata for Kernel {
    fn name(&self) -> &'static str {
        self.name
    }

    fn id(&self) -> KernelId {
        KernelId::new::<Self>().cube_dim(CubeDim::new_1d(self.unit_count as u32)).info(self.key.clone())
    }

    fn address_type(&self) -> StorageType {
        AddressType::U32.unsigned_type()
    }
}

impl CubeKernel for Kernel {
    fn define(&self) -> KernelDefinition {
        Kernel::define(self)
    }
}

struct WgpuQueue {
    allocator: Arc<Allocator<WgpuRuntime>>,
    /// By kernel key. The runtime needs them for its bounds checks.
    buffer_types: HashMap<String, Vec<Type>>,
    reads: VecDeque<Vec<u32>>,
    last_read: Vec<u32>,
}

impl WgpuQueue {
    fn launch(&mut self, Launch { kernel, grid, buffers, scalars }: &Launch) {
        let list_types = || kernel.define().buffers.iter().map(|argument| argument.ty).collect();
        let types = self.buffer_types.entry(kernel.key.clone()).or_insert_with(list_types);
        let mut launcher = KernelLauncher::<WgpuRuntime>::new(KernelSettings::default());
        for (buffer, &element_type) in buffers.iter().zip(&*types) {
            let handle = buffer.get_handle();
            let word_count = handle.size_in_used() as usize / 4;
            // SAFETY: the length is the handle's own, and all elements consist of 32-bit words.
            launcher.register_array(unsafe { ArrayArg::from_raw_parts(handle, word_count) }, element_type);
        }
        scalars.iter().for_each(|&scalar| launcher.register_scalar(scalar));
        let [x, y, z] = grid.map(|size| size as u32);
        launcher.launch(CubeCount::Static(x, y, z), kernel.clone(), &self.allocator.client);
    }
}

impl Queue for WgpuQueue {
    /// The runtime cannot write to an existing buffer.
    fn write(&mut self, buffer: &Buffer, words: &[u32]) -> Result<()> {
        buffer.replace_handle(self.allocator.client.create_from_slice(bytemuck::cast_slice(words)));
        Ok(())
    }

    fn run(&mut self, operations: &[Operation]) -> Result<()> {
        catch_runtime_error("computing", || {
            operations.iter().try_for_each(|operation| match &operation.work {
                Work::Launch(launch) => {
                    self.launch(launch);
                    Ok(())
                }
                Work::Gemm(_) => Err("wgpu has no cuBLAS"),
            })
        })
    }

    fn start_read(&mut self, buffer: &Buffer, word_count: usize) -> Result<()> {
        let words = self.read(buffer, word_count)?;
        self.reads.push_back(words);
        Ok(())
    }

    fn finish_read(&mut self) -> Result<&[u32]> {
        self.last_read = self.reads.pop_front().expect("a read was started");
        Ok(&self.last_read)
    }

    fn read(&mut self, buffer: &Buffer, word_count: usize) -> Result<Vec<u32>> {
        let handle = buffer.get_handle();
        let unread_bytes = handle.size_in_used() - 4 * word_count.max(1) as u64;
        let bytes =
            catch_runtime_error("computing", || self.allocator.client.read_one(handle.offset_end(unread_bytes)));
        // A read can succeed even though a kernel before it was not launched.
        self.synchronize()?;
        Ok(bytes?.as_chunks().0[..word_count].iter().map(|word| u32::from_ne_bytes(*word)).collect())
    }

    fn synchronize(&mut self) -> Result<()> {
        self.allocator.synchronize("computing")
    }
}
