//! Runs lists of operations on a device. CubeCL generates the kernels, and its runtime owns the memory.

#[cfg(feature = "cuda")]
pub mod compiler;
#[cfg(feature = "cuda")]
mod cublas;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(feature = "cuda")]
mod driver;
mod memory;
#[cfg(feature = "cuda")]
mod requirements;
#[cfg(feature = "wgpu")]
pub mod wgpu;

use std::sync::Arc;

pub use memory::Buffer;

use super::kernels::{Element, Kernel};
use crate::{ComputeError, Result};

#[derive(Clone, Debug, Default)]
pub struct GpuInfo {
    pub is_cuda: bool,
    pub name: String,
    /// Such as 86 for sm_86.
    pub capability: usize,
    pub multiprocessor_count: usize,
    /// The shared memory that one cube can have.
    pub max_shared_bytes: usize,
}

pub struct Launch {
    pub kernel: Kernel,
    pub grid: [usize; 3],
    pub buffers: Vec<Buffer>,
    pub scalars: Vec<u32>,
}

/// `output[output_offset + row * output_stride + column] = input[row, :] . weights[column, :]`, by cuBLAS.
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub struct Gemm {
    pub input: Buffer,
    pub weights: Buffer,
    pub output: Buffer,
    pub row_count: usize,
    pub column_count: usize,
    /// The padded length of a row of `input` and of `weights`.
    pub input_pitch: usize,
    pub output_offset: usize,
    pub output_stride: usize,
    pub input_element: Element,
    pub output_element: Element,
}

pub enum Work {
    Launch(Launch),
    Gemm(#[cfg_attr(not(feature = "cuda"), allow(dead_code))] Gemm),
}

pub struct Operation {
    /// The operation's role in a layer, for profiles.
    pub role: &'static str,
    pub work: Work,
}

impl From<Launch> for Operation {
    fn from(launch: Launch) -> Self {
        Self { role: "", work: Work::Launch(launch) }
    }
}

impl Operation {
    pub fn get_kernel(&self) -> Option<&Kernel> {
        if let Work::Launch(launch) = &self.work { Some(&launch.kernel) } else { None }
    }
}

/// Writes all of a block of a new buffer, given the block's offset in bytes.
pub type FillBlock<'a> = &'a mut dyn FnMut(usize, &mut [u8]) -> Result<()>;

/// The most bytes that `Executor::upload` asks for at once.
pub const MAX_BLOCK_BYTES: usize = 32 << 20;

pub trait Executor: Send + Sync {
    fn get_info(&self) -> &GpuInfo;

    /// Uninitialized memory. `purpose` names it in errors.
    fn allocate(&self, byte_count: usize, purpose: &str) -> Result<Buffer>;

    /// A buffer that `fill` writes in order, in blocks that are multiples of `alignment` bytes.
    fn upload(&self, byte_count: usize, alignment: usize, purpose: &str, fill: FillBlock<'_>) -> Result<Buffer>;

    /// Returns the memory of dropped buffers to the driver.
    fn release_unused_memory(&self);

    /// Must precede the first launch of each kernel.
    fn compile(&self, kernels: &mut dyn Iterator<Item = &Kernel>) -> Result<()>;

    /// The error is a message for the user.
    fn load_cublas(&self) -> Result<(), String>;

    /// `max_words` bounds both `Queue::write` and `Queue::start_read`.
    fn create_queue(self: Arc<Self>, max_words: usize, uses_dependent_launch: bool) -> Result<Box<dyn Queue>>;
}

impl dyn Executor {
    pub fn upload_slice<T: bytemuck::Pod>(&self, values: &[T], purpose: &str) -> Result<Buffer> {
        let bytes: &[u8] = bytemuck::cast_slice(values);
        self.upload(bytes.len(), 4, purpose, &mut |offset, block| {
            block.copy_from_slice(&bytes[offset..][..block.len()]);
            Ok(())
        })
    }

    pub fn allocate_zeroed(&self, byte_count: usize, purpose: &str) -> Result<Buffer> {
        self.upload(byte_count, 4, purpose, &mut |_, block| {
            block.fill(0);
            Ok(())
        })
    }
}

/// Work that runs in order. Dropping a queue waits for it.
pub trait Queue: Send {
    /// Overwrites the start of `buffer`, and leaves the rest undefined.
    fn write(&mut self, buffer: &Buffer, words: &[u32]) -> Result<()>;

    fn run(&mut self, operations: &[Operation]) -> Result<()>;

    /// Runs `operations`, and returns the microseconds that each took.
    fn profile(&mut self, _operations: &[Operation]) -> Result<Vec<f32>> {
        Err(ComputeError::Invalid("profiles need a CUDA device".into()))
    }

    /// Records launches for replay. Their buffers must outlive the graph.
    fn capture(&mut self, _operations: &[Operation]) -> Result<Box<dyn Graph>> {
        Err(ComputeError::Invalid("graphs need a CUDA device".into()))
    }

    /// Starts copying the start of `buffer` to the host. At most two reads may be unfinished.
    fn start_read(&mut self, buffer: &Buffer, word_count: usize) -> Result<()>;

    /// Waits for the oldest unfinished read.
    fn finish_read(&mut self) -> Result<&[u32]>;

    /// Waits for all work, and gives the start of `buffer`.
    fn read(&mut self, buffer: &Buffer, word_count: usize) -> Result<Vec<u32>>;

    fn synchronize(&mut self) -> Result<()>;
}

pub trait Graph: Send {
    /// Queues the recorded launches on the queue that captured them.
    fn replay(&self) -> Result<()>;
}
