//! Owners of the CUDA driver's objects. cudarc's own wrappers tie each buffer to events, which graphs do not allow.

use std::ffi::{CString, c_void};
use std::sync::{Arc, Mutex, MutexGuard};

use cudarc::driver::{CudaContext, DriverError, result as driver, sys};

use super::compiler::Cubin;
use super::{Buffer, Graph, Launch};
use crate::{ComputeError, Result, lock};

/// Room for a kernel's last parameter: its scalars, then buffer lengths, which unchecked kernels never read.
const INFO_WORDS: usize = 48;
const MAX_BUFFERS: usize = 8;

/// Held during a capture, and during a call that synchronizes the whole device, which would invalidate another
/// engine's capture.
pub fn lock_captures() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    lock(&LOCK)
}

impl From<DriverError> for ComputeError {
    fn from(error: DriverError) -> Self {
        let description = error.error_string().map(|text| text.to_string_lossy()).unwrap_or_default();
        Self::Device(format!("the CUDA driver reported {:?}: {description}", error.0))
    }
}

/// A driver object that `destroy` releases in its context.
struct Owned<T: Copy> {
    raw: T,
    context: Arc<CudaContext>,
    destroy: unsafe fn(T) -> Result<(), DriverError>,
}

// SAFETY: the driver's handles may be used from any thread that has bound their context, also concurrently.
unsafe impl<T: Copy> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T: Copy> Sync for Owned<T> {}

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: `raw` is released once, by the function that matches its creation.
        let _ = self.context.bind_to_thread().and_then(|()| unsafe { (self.destroy)(self.raw) });
    }
}

pub struct Function {
    raw: Owned<(sys::CUmodule, sys::CUfunction)>,
    shared_bytes: usize,
}

impl Function {
    pub fn load(context: &Arc<CudaContext>, name: &str, cubin: &Cubin) -> Result<Self> {
        use sys::CUfunction_attribute as Attribute;
        context.bind_to_thread()?;
        // SAFETY: the image is NVRTC's output, fresh or verified by its checksum, and the module outlives the function.
        unsafe {
            let module = driver::module::load_data(cubin.image.as_ptr().cast())?;
            let destroy = |(module, _)| driver::module::unload(module);
            let mut raw = Owned { raw: (module, std::ptr::null_mut()), context: context.clone(), destroy };
            raw.raw.1 = driver::module::get_function(module, CString::new(name).expect("a name has no NUL"))?;
            let set_attribute =
                |attribute, value| driver::function::set_function_attribute(raw.raw.1, attribute, value);
            set_attribute(Attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, cubin.shared_bytes as i32)?;
            // Kernels can share a multiprocessor only if they divide its memory alike.
            set_attribute(Attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)?;
            Ok(Self { raw, shared_bytes: cubin.shared_bytes })
        }
    }
}

pub struct Stream(Owned<sys::CUstream>);

impl Stream {
    pub fn new(context: &Arc<CudaContext>) -> Result<Arc<Self>> {
        context.bind_to_thread()?;
        let raw = driver::stream::create(driver::stream::StreamKind::NonBlocking)?;
        Ok(Arc::new(Self(Owned { raw, context: context.clone(), destroy: driver::stream::destroy })))
    }

    /// Makes the stream's context the thread's, as every call on the stream needs.
    pub fn bind(&self) -> Result<sys::CUstream> {
        self.0.context.bind_to_thread()?;
        Ok(self.0.raw)
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        Ok(unsafe { driver::stream::synchronize(self.bind()?) }?)
    }

    /// With `is_dependent`, the kernel may start before its predecessor ends. The stream must be bound.
    pub fn launch(&self, function: &Function, launch: &Launch, is_dependent: bool) -> Result<()> {
        let (mut addresses, mut info) = ([0u64; MAX_BUFFERS], [0u32; INFO_WORDS]);
        info[..launch.scalars.len()].copy_from_slice(&launch.scalars);
        let mut parameters = [info.as_mut_ptr().cast::<c_void>(); MAX_BUFFERS + 1];
        let slots = addresses[..launch.buffers.len()].iter_mut().zip(&mut parameters);
        for ((address, parameter), buffer) in slots.zip(&launch.buffers) {
            *address = buffer.get_address();
            *parameter = std::ptr::from_mut(address).cast();
        }
        let mut attribute = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: launch.grid[0] as u32,
            gridDimY: launch.grid[1] as u32,
            gridDimZ: launch.grid[2] as u32,
            blockDimX: launch.kernel.unit_count as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.shared_bytes as u32,
            hStream: self.0.raw,
            attrs: &raw mut attribute,
            numAttrs: is_dependent.into(),
        };
        // SAFETY: `launch!` declares the kernel's parameters from the same lists as the arguments, and the driver
        // copies them. The planner sizes each buffer for the grid, which the simulator's guard pages test.
        let status = unsafe {
            sys::cuLaunchKernelEx(&config, function.raw.raw.1, parameters.as_mut_ptr(), std::ptr::null_mut())
        };
        Ok(status.result()?)
    }

    /// Records what `launch_all` queues.
    pub fn capture(self: &Arc<Self>, launch_all: impl FnOnce() -> Result<()>) -> Result<CudaGraph> {
        let (stream, context) = (self.bind()?, self.0.context.clone());
        let _lock = lock_captures();
        // SAFETY: the stream is alive, and its capture ends on every path.
        unsafe {
            driver::stream::begin_capture(stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
            let launched = launch_all();
            let raw = driver::stream::end_capture(stream);
            let graph = raw.map(|raw| Owned { raw, context: context.clone(), destroy: driver::graph::destroy });
            launched?;
            let mut raw = std::ptr::null_mut();
            let graph = graph?;
            sys::cuGraphInstantiateWithFlags(&mut raw, graph.raw, 0).result()?;
            let executable = Owned { raw, context, destroy: driver::graph::exec_destroy };
            driver::graph::upload(raw, stream)?;
            Ok(CudaGraph { executable, stream: self.clone() })
        }
    }
}

pub struct CudaGraph {
    executable: Owned<sys::CUgraphExec>,
    stream: Arc<Stream>,
}

impl Graph for CudaGraph {
    fn replay(&self) -> Result<()> {
        // SAFETY: the graph and the stream are alive, and `Queue::capture` requires the same of the buffers.
        Ok(unsafe { driver::graph::launch(self.executable.raw, self.stream.bind()?) }?)
    }
}

pub struct Event(Owned<sys::CUevent>);

impl Event {
    pub fn new(stream: &Stream, flags: sys::CUevent_flags) -> Result<Self> {
        stream.bind()?;
        let context = stream.0.context.clone();
        Ok(Self(Owned { raw: driver::event::create(flags)?, context, destroy: driver::event::destroy }))
    }

    pub fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event and the stream are alive.
        Ok(unsafe { driver::event::record(self.0.raw, stream.bind()?) }?)
    }

    fn synchronize(&self) -> Result<()> {
        self.0.context.bind_to_thread()?;
        // SAFETY: the event is alive.
        Ok(unsafe { driver::event::synchronize(self.0.raw) }?)
    }

    pub fn measure_microseconds_since(&self, start: &Self) -> Result<f32> {
        self.synchronize()?;
        // SAFETY: both events are alive.
        Ok(1000.0 * unsafe { driver::event::elapsed(start.0.raw, self.0.raw) }?)
    }
}

/// Page-locked host memory, which the GPU copies from or to while the host goes on.
pub struct PinnedBuffer {
    memory: Owned<*mut c_void>,
    byte_count: usize,
    /// Follows the latest copy.
    copied: Event,
}

impl PinnedBuffer {
    pub fn new(stream: &Stream, byte_count: usize) -> Result<Self> {
        let copied = Event::new(stream, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        // SAFETY: the context is bound, and the memory is initialized before any slice of it exists.
        let raw = unsafe {
            let raw = driver::malloc_host(byte_count, 0)?;
            raw.write_bytes(0, byte_count);
            raw
        };
        let memory = Owned { raw, context: stream.0.context.clone(), destroy: driver::free_host };
        Ok(Self { memory, byte_count, copied })
    }

    /// Waits for the latest copy.
    pub fn get_bytes(&mut self) -> Result<&mut [u8]> {
        self.copied.synchronize()?;
        // SAFETY: the memory is this buffer's own, and the GPU is done with it.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.memory.raw.cast(), self.byte_count) })
    }

    pub fn copy_to_device(&mut self, stream: &Stream, to: &Buffer, offset: usize, byte_count: usize) -> Result<()> {
        assert!(byte_count <= self.byte_count && offset + byte_count <= to.get_byte_count());
        let address = to.get_address() + offset as u64;
        // SAFETY: both ranges are in bounds, and `get_bytes` and `drop` wait for the copy.
        unsafe { sys::cuMemcpyHtoDAsync_v2(address, self.memory.raw, byte_count, stream.bind()?) }.result()?;
        self.copied.record(stream)
    }

    pub fn copy_from_device(&mut self, stream: &Stream, from: &Buffer, byte_count: usize) -> Result<()> {
        assert!(byte_count <= self.byte_count.min(from.get_byte_count()));
        // SAFETY: as in `copy_to_device`.
        unsafe { sys::cuMemcpyDtoHAsync_v2(self.memory.raw, from.get_address(), byte_count, stream.bind()?) }
            .result()?;
        self.copied.record(stream)
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let _ = self.copied.synchronize();
    }
}
