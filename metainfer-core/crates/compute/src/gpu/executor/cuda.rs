//! Runs operations on CUDA streams of its own, directly or as graphs. CubeCL 0.10 has no graphs and hides its stream,
//! so burn-cuda's runtime only owns the device and its memory.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use burn_cuda::CudaDevice;
use cubecl::cuda::CudaRuntime;
use cudarc::driver::{CudaContext, result as driver, sys};

use super::compiler::KernelCompiler;
use super::cublas::CublasHandle;
use super::driver::{Event, Function, PinnedBuffer, Stream};
use super::memory::Allocator;
use super::requirements::check_requirements;
use super::{Buffer, Executor, FillBlock, GpuInfo, Graph, MAX_BLOCK_BYTES, Operation, Queue, Work};
use crate::gpu::kernels::Kernel;
use crate::{ComputeError, Result, lock};

pub struct CudaExecutor {
    info: GpuInfo,
    compiler: KernelCompiler,
    /// By kernel key.
    functions: Mutex<HashMap<String, Function>>,
    /// Decoders of one executor run on one thread, so they can share a handle and its workspace.
    cublas: Mutex<Option<CublasHandle>>,
    /// One is filled while the other is copied.
    staging: Mutex<[PinnedBuffer; 2]>,
    upload_stream: Arc<Stream>,
    allocator: Arc<Allocator<CudaRuntime>>,
    context: Arc<CudaContext>,
}

fn create_pinned_pair(stream: &Stream, byte_count: usize) -> Result<[PinnedBuffer; 2]> {
    Ok([PinnedBuffer::new(stream, byte_count)?, PinnedBuffer::new(stream, byte_count)?])
}

impl CudaExecutor {
    pub fn open(index: usize, cache_directory: Option<PathBuf>, thread_count: usize) -> Result<Arc<dyn Executor>> {
        use sys::CUdevice_attribute as Attribute;
        let (context, nvrtc_version) = check_requirements(index).map_err(ComputeError::Device)?;
        let (major, minor) = context.compute_capability()?;
        let get_attribute = |attribute| context.attribute(attribute).map(|value| value as usize);
        let info = GpuInfo {
            is_cuda: true,
            name: context.name()?,
            capability: (10 * major + minor) as usize,
            multiprocessor_count: get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            max_shared_bytes: get_attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
        };
        let upload_stream = Stream::new(&context)?;
        Ok(Arc::new(Self {
            compiler: KernelCompiler { capability: info.capability, nvrtc_version, cache_directory, thread_count },
            info,
            functions: Mutex::default(),
            cublas: Mutex::default(),
            staging: Mutex::new(create_pinned_pair(&upload_stream, MAX_BLOCK_BYTES)?),
            upload_stream,
            allocator: Allocator::open(&CudaDevice::new(index))?,
            context,
        }))
    }
}

impl Drop for CudaExecutor {
    fn drop(&mut self) {
        // The cuBLAS handle is destroyed in the thread's current context.
        let _ = self.context.bind_to_thread();
    }
}

impl Executor for CudaExecutor {
    fn get_info(&self) -> &GpuInfo {
        &self.info
    }

    fn allocate(&self, byte_count: usize, purpose: &str) -> Result<Buffer> {
        let (free_bytes, _) = self.context.mem_get_info()?;
        self.allocator.allocate(
            byte_count,
            Some(free_bytes),
            purpose,
            |client| client.empty(byte_count.next_multiple_of(16)),
            |client, handle| Ok(client.get_resource(handle).map_err(|error| error.to_string())?.resource().ptr),
        )
    }

    fn upload(&self, byte_count: usize, alignment: usize, purpose: &str, fill: FillBlock<'_>) -> Result<Buffer> {
        if alignment > MAX_BLOCK_BYTES {
            return Err(ComputeError::Device(format!("{purpose} have rows that exceed the GPU's upload buffer")));
        }
        let (buffer, mut staging) = (self.allocate(byte_count, purpose)?, lock(&self.staging));
        let block_bytes = MAX_BLOCK_BYTES / alignment * alignment;
        let copied = (0..byte_count).step_by(block_bytes).try_for_each(|offset| {
            let length = block_bytes.min(byte_count - offset);
            staging.swap(0, 1);
            fill(offset, &mut staging[0].get_bytes()?[..length])?;
            staging[0].copy_to_device(&self.upload_stream, &buffer, offset, length)
        });
        self.upload_stream.synchronize().and(copied).map(|()| buffer)
    }

    fn release_unused_memory(&self) {
        self.allocator.release_unused_memory();
    }

    fn compile(&self, kernels: &mut dyn Iterator<Item = &Kernel>) -> Result<()> {
        let mut functions = lock(&self.functions);
        let missing = kernels.filter(|kernel| !functions.contains_key(&kernel.key));
        let distinct: HashMap<&str, &Kernel> = missing.map(|kernel| (kernel.key.as_str(), kernel)).collect();
        for (kernel, cubin) in self.compiler.compile_all(&distinct.into_values().collect::<Vec<_>>())? {
            functions.insert(kernel.key.clone(), Function::load(&self.context, kernel.name, &cubin)?);
        }
        Ok(())
    }

    fn load_cublas(&self) -> Result<(), String> {
        let mut cublas = lock(&self.cublas);
        if cublas.is_none() {
            let handle = self.upload_stream.bind().and_then(|_| CublasHandle::new());
            *cublas = Some(handle.map_err(|error| format!("prompts will be slower without cuBLAS: {error}"))?);
        }
        Ok(())
    }

    fn create_queue(self: Arc<Self>, max_words: usize, uses_dependent_launch: bool) -> Result<Box<dyn Queue>> {
        let stream = Stream::new(&self.context)?;
        Ok(Box::new(CudaQueue {
            write_buffers: create_pinned_pair(&stream, 4 * max_words)?,
            read_buffers: create_pinned_pair(&stream, 4 * max_words)?,
            next_read_index: 0,
            unfinished_reads: VecDeque::new(),
            uses_dependent_launch,
            stream,
            executor: self,
        }))
    }
}

struct CudaQueue {
    write_buffers: [PinnedBuffer; 2],
    read_buffers: [PinnedBuffer; 2],
    next_read_index: usize,
    /// The index among `read_buffers` and the word count of each.
    unfinished_reads: VecDeque<(usize, usize)>,
    uses_dependent_launch: bool,
    stream: Arc<Stream>,
    executor: Arc<CudaExecutor>,
}

impl Queue for CudaQueue {
    fn run(&mut self, operations: &[Operation]) -> Result<()> {
        self.stream.bind()?;
        let functions = lock(&self.executor.functions);
        // Only this project's kernels are known to wait for their own predecessors.
        let mut follows_kernel = false;
        for operation in operations {
            match &operation.work {
                Work::Launch(launch) => {
                    let function = functions.get(&launch.kernel.key).expect("every kernel is compiled at load");
                    self.stream.launch(function, launch, self.uses_dependent_launch && follows_kernel)?;
                }
                Work::Gemm(gemm) => {
                    lock(&self.executor.cublas).as_mut().expect("cuBLAS is loaded").multiply(&self.stream, gemm)?;
                }
            }
            follows_kernel = operation.get_kernel().is_some();
        }
        Ok(())
    }

    fn write(&mut self, buffer: &Buffer, words: &[u32]) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(words);
        self.write_buffers.swap(0, 1);
        self.write_buffers[0].get_bytes()?[..bytes.len()].copy_from_slice(bytes);
        self.write_buffers[0].copy_to_device(&self.stream, buffer, 0, bytes.len())
    }

    fn profile(&mut self, operations: &[Operation]) -> Result<Vec<f32>> {
        let create_event = |_| Event::new(&self.stream, sys::CUevent_flags::CU_EVENT_DEFAULT);
        let events: Vec<Event> = (0..=operations.len()).map(create_event).collect::<Result<_>>()?;
        events[0].record(&self.stream)?;
        for (operation, end) in operations.chunks(1).zip(&events[1..]) {
            self.run(operation)?;
            end.record(&self.stream)?;
        }
        events.windows(2).map(|pair| pair[1].measure_microseconds_since(&pair[0])).collect()
    }

    fn capture(&mut self, operations: &[Operation]) -> Result<Box<dyn Graph>> {
        Ok(Box::new(self.stream.clone().capture(|| self.run(operations))?))
    }

    fn start_read(&mut self, buffer: &Buffer, word_count: usize) -> Result<()> {
        assert!(self.unfinished_reads.len() < self.read_buffers.len());
        self.read_buffers[self.next_read_index].copy_from_device(&self.stream, buffer, 4 * word_count.max(1))?;
        self.unfinished_reads.push_back((self.next_read_index, word_count));
        self.next_read_index ^= 1;
        Ok(())
    }

    fn finish_read(&mut self) -> Result<&[u32]> {
        let (index, word_count) = self.unfinished_reads.pop_front().expect("a read was started");
        Ok(bytemuck::cast_slice(&self.read_buffers[index].get_bytes()?[..4 * word_count]))
    }

    fn read(&mut self, buffer: &Buffer, word_count: usize) -> Result<Vec<u32>> {
        assert!(4 * word_count <= buffer.get_byte_count());
        let mut words = vec![0; word_count];
        // SAFETY: the range is in bounds, and `words` is not used until the stream is idle.
        let copied = unsafe { driver::memcpy_dtoh_async(&mut words, buffer.get_address(), self.stream.bind()?) };
        self.stream.synchronize()?;
        copied?;
        Ok(words)
    }

    fn synchronize(&mut self) -> Result<()> {
        self.stream.synchronize()
    }
}

impl Drop for CudaQueue {
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}
