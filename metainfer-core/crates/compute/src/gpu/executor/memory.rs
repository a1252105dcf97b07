//! Device memory, from the runtime that burn uses.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use cubecl::prelude::{ComputeClient, Runtime};
use cubecl::server::Handle;
use cubecl::stream_id::StreamId;

use crate::{ComputeError, Result, lock};

/// Left free for the driver's and cuBLAS's own allocations.
const HEADROOM_BYTES: usize = 256 << 20;
const OUT_OF_MEMORY_HINT: &str =
    "Close what else uses it, or choose a lower precision, a shorter context or a smaller batch";

/// Memory on the device. The default is a placeholder that no launch may use.
#[derive(Clone, Default)]
pub struct Buffer(Arc<Allocation>);

#[derive(Default)]
#[cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code))]
struct Allocation {
    handle: Mutex<Option<Handle>>,
    /// The CUDA device pointer.
    address: u64,
    byte_count: usize,
    /// Dropped after `handle`, so that the last buffer makes the allocator return its memory.
    _allocator: Option<Arc<dyn Send + Sync>>,
}

#[cfg_attr(not(all(feature = "cuda", feature = "wgpu")), allow(dead_code))]
impl Buffer {
    pub fn get_byte_count(&self) -> usize {
        self.0.byte_count
    }

    pub(super) fn get_address(&self) -> u64 {
        self.0.address
    }

    pub(super) fn get_handle(&self) -> Handle {
        lock(&self.0.handle).clone().expect("the buffer is no placeholder")
    }

    pub(super) fn replace_handle(&self, handle: Handle) {
        *lock(&self.0.handle) = Some(handle);
    }
}

/// The runtime reports some failures by a panic, which must not take the host program down.
pub fn catch_runtime_error<T, E: ToString>(activity: &str, work: impl FnOnce() -> Result<T, E>) -> Result<T> {
    let outcome =
        catch_unwind(AssertUnwindSafe(|| work().map_err(|error| error.to_string()))).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            Err(text.unwrap_or("the runtime panicked").to_owned())
        });
    outcome.map_err(|message| {
        // A compiler's error comes with the kernel's whole source.
        let summary = message.split_whitespace().take(80).collect::<Vec<_>>().join(" ");
        ComputeError::Device(format!("the GPU failed while {activity}: {summary}"))
    })
}

pub struct Allocator<R: Runtime> {
    pub client: ComputeClient<R>,
}

impl<R: Runtime> Allocator<R> {
    pub fn open(device: &R::Device) -> Result<Arc<Self>> {
        let mut client = catch_runtime_error("starting", || Ok::<_, String>(R::client(device)))?;
        // SAFETY: a stream is otherwise tied to a thread. A model is loaded on one and run on another, never at
        // once, and one stream keeps all its work in order.
        unsafe { client.set_stream(StreamId::current()) };
        Ok(Arc::new(Self { client }))
    }

    pub fn synchronize(&self, activity: &str) -> Result<()> {
        catch_runtime_error(activity, || cubecl::future::block_on(self.client.sync()))
    }

    /// Memory of exactly `byte_count`, where the runtime's pools would round up to gigabytes. `create` makes the
    /// handle, and `get_address` reads the device pointer from its resource.
    pub fn allocate(
        self: &Arc<Self>,
        byte_count: usize,
        free_bytes: Option<usize>,
        purpose: &str,
        create: impl FnOnce(&ComputeClient<R>) -> Handle,
        get_address: impl FnOnce(&ComputeClient<R>, Handle) -> Result<u64, String>,
    ) -> Result<Buffer> {
        // Kernels count elements of two bytes or more in 32 bits.
        let max_bytes = (self.client.properties().memory.max_page_size as usize).min(2 * u32::MAX as usize);
        let required_bytes = byte_count.saturating_add(HEADROOM_BYTES);
        // A failed allocation makes the runtime print a panic, so free memory is checked first.
        if let Some(free_bytes) = free_bytes.filter(|&free_bytes| free_bytes < required_bytes) {
            return Err(ComputeError::Device(format!(
                "the GPU has too little memory: {} MiB are free, and {purpose} need {} MiB more. {OUT_OF_MEMORY_HINT}",
                free_bytes >> 20,
                required_bytes >> 20
            )));
        }
        if byte_count > max_bytes {
            let (required_mib, max_mib) = (byte_count >> 20, max_bytes >> 20);
            let message = format!("{purpose} need {required_mib} MiB in one buffer, and this GPU's limit is {max_mib}");
            return Err(ComputeError::Device(message));
        }
        // SAFETY: the mode decides only which pool an allocation comes from.
        let set_mode = |mode| unsafe { self.client.allocation_mode(mode) };
        set_mode(cubecl::MemoryAllocationMode::Persistent);
        let handle = create(&self.client);
        set_mode(cubecl::MemoryAllocationMode::Auto);
        // The runtime reports a failed allocation only when the handle is used.
        let activity = format!("allocating {purpose}");
        let address = catch_runtime_error(&activity, || get_address(&self.client, handle.clone())).map_err(|_| {
            ComputeError::Device(format!("the GPU ran out of memory while {activity}. {OUT_OF_MEMORY_HINT}"))
        })?;
        self.synchronize(&activity)?;
        let handle = Mutex::new(Some(handle));
        Ok(Buffer(Arc::new(Allocation { handle, address, byte_count, _allocator: Some(self.clone()) })))
    }

    pub fn release_unused_memory(&self) {
        let _ = catch_runtime_error("freeing memory", || {
            self.client.memory_cleanup();
            self.client.flush()
        });
        let _ = self.synchronize("freeing memory");
    }
}

impl<R: Runtime> Drop for Allocator<R> {
    fn drop(&mut self) {
        self.release_unused_memory();
    }
}
