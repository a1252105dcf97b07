//! cuBLAS, loaded at run time. cudarc's loader panics if the library is missing, and does not know version 13's name.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use cudarc::driver::sys::CUstream;
use libloading::Library;

use super::Gemm;
use super::driver::{Stream, lock_captures};
use crate::gpu::kernels::Element;
use crate::{ComputeError, Result};

const LIBRARY_NAMES: [&str; 3] = ["libcublas.so", "libcublas.so.13", "libcublas.so.12"];
const OPERATION_NONE: c_int = 0;
const OPERATION_TRANSPOSE: c_int = 1;
const COMPUTE_32F: c_int = 68;
const DEFAULT_ALGORITHM: c_int = -1;

type RawHandle = *mut c_void;
#[rustfmt::skip]
type GemmFunction = unsafe extern "C" fn(
    RawHandle, c_int, c_int, c_int, c_int, c_int,
    *const f32, u64, c_int, c_int, u64, c_int, c_int,
    *const f32, u64, c_int, c_int, c_int, c_int,
) -> c_int;

pub struct Cublas {
    create: unsafe extern "C" fn(*mut RawHandle) -> c_int,
    destroy: unsafe extern "C" fn(RawHandle) -> c_int,
    set_stream: unsafe extern "C" fn(RawHandle, CUstream) -> c_int,
    gemm: GemmFunction,
    _library: Library,
}

impl Cublas {
    fn open(name: &str) -> Result<Self, libloading::Error> {
        // SAFETY: this is NVIDIA's library, and the signatures are those of `cublas_api.h`.
        unsafe {
            let library = Library::new(name)?;
            Ok(Self {
                create: *library.get(c"cublasCreate_v2")?,
                destroy: *library.get(c"cublasDestroy_v2")?,
                set_stream: *library.get(c"cublasSetStream_v2")?,
                gemm: *library.get(c"cublasGemmEx")?,
                _library: library,
            })
        }
    }
}

fn check_status(function: &str, status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(ComputeError::Device(format!("{function} failed with status {status}"))) }
}

/// `cudaDataType`.
fn get_data_type(element: Element) -> c_int {
    match element {
        Element::F32 => 0,
        Element::F16 => 2,
        Element::Bf16 => 14,
    }
}

pub struct CublasHandle {
    library: &'static Cublas,
    raw: RawHandle,
}

// SAFETY: a handle may move between threads, and `multiply` takes it exclusively.
unsafe impl Send for CublasHandle {}

impl CublasHandle {
    /// Uses the thread's current context, and the first library that works with the driver.
    pub fn new() -> Result<Self> {
        static LIBRARIES: [OnceLock<Option<Cublas>>; LIBRARY_NAMES.len()] = [const { OnceLock::new() }; _];
        let mut error = ComputeError::Device("libcublas was not found in LD_LIBRARY_PATH".into());
        for (name, library) in LIBRARY_NAMES.into_iter().zip(&LIBRARIES) {
            let Some(library) = library.get_or_init(|| Cublas::open(name).ok()) else { continue };
            let mut raw = std::ptr::null_mut();
            // SAFETY: the call writes one pointer.
            match check_status("cublasCreate", unsafe { (library.create)(&mut raw) }) {
                Ok(()) => return Ok(Self { library, raw }),
                Err(cause) => error = cause,
            }
        }
        Err(error)
    }

    pub fn multiply(&mut self, stream: &Stream, gemm: &Gemm) -> Result<()> {
        // SAFETY: the handle and the stream are alive.
        check_status("cublasSetStream", unsafe { (self.library.set_stream)(self.raw, stream.bind()?) })?;
        let sizes = [gemm.column_count, gemm.row_count, gemm.input_pitch, gemm.output_stride];
        let [column_count, row_count, pitch, stride] = sizes.map(|size| size as c_int);
        let (input_type, output_type) = (get_data_type(gemm.input_element), get_data_type(gemm.output_element));
        let output = gemm.output.get_address() + (gemm.output_offset * gemm.output_element.get_byte_count()) as u64;
        #[rustfmt::skip]
        // SAFETY: the planner sizes the buffers for these dimensions. Being column-major, cuBLAS
        // computes the transpose.
        let status = unsafe {
            (self.library.gemm)(
                self.raw, OPERATION_TRANSPOSE, OPERATION_NONE, column_count, row_count, pitch,
                &1.0, gemm.weights.get_address(), input_type, pitch, gemm.input.get_address(), input_type, pitch,
                &0.0, output, output_type, stride, COMPUTE_32F, DEFAULT_ALGORITHM,
            )
        };
        check_status("cublasGemmEx", status)
    }
}

impl Drop for CublasHandle {
    fn drop(&mut self) {
        let _lock = lock_captures();
        // SAFETY: the handle is destroyed once.
        unsafe { (self.library.destroy)(self.raw) };
    }
}
