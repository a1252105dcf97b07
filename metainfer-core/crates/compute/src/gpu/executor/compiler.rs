//! From a kernel to a cubin: CubeCL generates CUDA, NVRTC compiles it, and the result is cached on disk.

use std::ffi::{CStr, CString};
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex};

use cubecl::Compiler;
use cubecl::cuda::CudaCompiler;
use cubecl::prelude::AddressType;
use cubecl::server::ExecutionMode;
use cudarc::nvrtc;
use sha2::{Digest, Sha256};

use super::memory::catch_runtime_error;
use crate::gpu::cache_file::{read_cache_file, write_cache_file};
use crate::gpu::kernels::{INTRINSICS, Kernel, SOURCES};
use crate::{Result, lock};

/// Changes with the code of any kernel. The generated text cannot be the key: its order varies between runs.
static SOURCE_DIGEST: LazyLock<Sha256> = LazyLock::new(|| {
    let sources = SOURCES.into_iter().chain([include_str!("compiler.rs"), env!("CARGO_PKG_VERSION")]);
    sources.fold(Sha256::new(), Sha256::chain_update)
});

pub struct Cubin {
    pub image: Vec<u8>,
    pub shared_bytes: usize,
}

pub struct KernelCompiler {
    pub capability: usize,
    pub nvrtc_version: i32,
    pub cache_directory: Option<PathBuf>,
    pub thread_count: usize,
}

/// The CUDA source of `kernel`, and its bytes of shared memory.
fn generate_source(kernel: &Kernel) -> Result<(String, usize), String> {
    // CubeCL's compiler numbers temporaries with a global counter.
    static GENERATOR: Mutex<()> = Mutex::new(());
    let definition = kernel.define();
    let mut options = <CudaCompiler as Compiler>::CompilationOptions::default();
    options.supports_features.grid_constants = true;
    let _lock = lock(&GENERATOR);
    let compiled = CudaCompiler::default()
        .compile(definition, &options, ExecutionMode::Unchecked, AddressType::U32.unsigned_type())
        .map_err(|error| error.to_string())?;
    let mut source = String::from(INTRINSICS);
    for line in compiled.to_string().lines().filter(|line| !line.starts_with("#include")) {
        match line.trim_start().strip_prefix("printf(\"@").and_then(|call| call.split_once('"')) {
            Some((name, arguments)) => source.extend([name, "(", arguments.trim_start_matches(',')]),
            // A load through a restricted pointer could be moved above `wait_for_previous_kernel`.
            None => source.push_str(&line.replace("__restrict__", "")),
        }
        source.push('\n');
    }
    Ok((source, compiled.shared_memory_size()))
}

/// A cubin, unlike PTX, needs no compilation by the driver.
fn compile_source(source: String, capability: usize) -> Result<Vec<u8>, String> {
    let options = [format!("--gpu-architecture=sm_{capability}"), "--use_fast_math".into()];
    let source = CString::new(source).map_err(|error| error.to_string())?;
    let program = nvrtc::result::create_program(&source, None).map_err(|error| error.to_string())?;
    // SAFETY: the program is alive until the last line, and the image has the size that NVRTC reports.
    unsafe {
        let read_image = |()| {
            let mut size = 0;
            nvrtc::sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut image = vec![0u8; size];
            nvrtc::sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()).result().map(|()| image)
        };
        let image = nvrtc::result::compile_program(program, &options).and_then(read_image).map_err(|error| {
            let log = nvrtc::result::get_program_log(program).unwrap_or_default();
            let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log)).unwrap_or_default();
            format!("{error}: {}", log.to_string_lossy())
        });
        let _ = nvrtc::result::destroy_program(program);
        image
    }
}

impl KernelCompiler {
    fn compile(&self, kernel: &Kernel) -> Result<Cubin> {
        let key =
            SOURCE_DIGEST.clone().chain_update(format!("{} {} {}", self.capability, self.nvrtc_version, kernel.key));
        let file_name = format!("{}-{:.32x}.cubin", kernel.name, key.finalize());
        let path = self.cache_directory.as_ref().map(|directory| directory.join(file_name));
        let cached = path.as_deref().and_then(read_cache_file);
        if let Some((image, shared_bytes)) = cached.as_deref().and_then(<[u8]>::split_last_chunk) {
            return Ok(Cubin { image: image.to_vec(), shared_bytes: u32::from_le_bytes(*shared_bytes) as usize });
        }
        let cubin = catch_runtime_error(&format!("compiling kernel `{}`", kernel.name), || {
            let (source, shared_bytes) = generate_source(kernel)?;
            compile_source(source, self.capability).map(|image| Cubin { image, shared_bytes })
        })?;
        if let Some(path) = path {
            write_cache_file(&path, &[&cubin.image[..], &(cubin.shared_bytes as u32).to_le_bytes()].concat());
        }
        Ok(cubin)
    }

    /// Compiles in parallel, and gives each cubin with its kernel.
    pub fn compile_all<'a>(&self, kernels: &[&'a Kernel]) -> Result<Vec<(&'a Kernel, Cubin)>> {
        let next_index = AtomicUsize::new(0);
        let compile_remaining = || {
            let remaining = std::iter::from_fn(|| kernels.get(next_index.fetch_add(1, Ordering::Relaxed)));
            remaining.map(|&kernel| Ok((kernel, self.compile(kernel)?))).collect::<Vec<_>>()
        };
        std::thread::scope(|scope| {
            // If a thread cannot be spawned, the others compile its kernels.
            let spawn = |_| std::thread::Builder::new().stack_size(8 << 20).spawn_scoped(scope, compile_remaining);
            let threads: Vec<_> = (0..self.thread_count.min(kernels.len())).flat_map(spawn).collect();
            let results = threads.into_iter().flat_map(|thread| thread.join().expect("`compile` catches panics"));
            results.collect::<Vec<_>>().into_iter().chain(compile_remaining()).collect()
        })
    }
}
