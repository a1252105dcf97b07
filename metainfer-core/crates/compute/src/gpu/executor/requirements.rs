//! Checks all that CUDA needs before the runtime starts, since the runtime panics where it finds something missing.

use std::sync::Arc;

use cudarc::driver::CudaContext;
use cudarc::{driver, nvrtc};

/// As CUDA counts versions: a thousand for each major one, and ten for each minor.
const MIN_VERSION: i32 = 12_000;
const TOOLKIT_HINT: &str = "Install the CUDA toolkit, 12.0 or later and no newer than the driver";

fn format_version(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

/// Opens GPU `index`, and gives NVRTC's version. The error names what is missing.
pub fn check_requirements(index: usize) -> Result<(Arc<CudaContext>, i32), String> {
    // SAFETY: these load NVIDIA's own libraries, whose initialisers ask nothing of the caller.
    let (has_driver, has_compiler) = unsafe { (driver::sys::is_culib_present(), nvrtc::sys::is_culib_present()) };
    if !has_driver {
        return Err("there is no NVIDIA driver (libcuda). Install one, or give the container access to the GPU".into());
    }
    let mut supported = 0;
    // SAFETY: the library is there, and the call writes one integer.
    unsafe { driver::sys::cuDriverGetVersion(&mut supported) };
    let driver_version = format_version(supported);
    if supported < MIN_VERSION {
        return Err(format!("the NVIDIA driver supports CUDA {driver_version}, and 12.0 is needed. Update it"));
    }
    let describe_error = |error| {
        format!("the NVIDIA driver cannot open GPU {index}: {error}. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    };
    let context = CudaContext::new(index).map_err(describe_error)?;
    let (major, minor) = context.compute_capability().map_err(describe_error)?;
    if major < 7 {
        return Err(format!("GPU {index} has compute capability {major}.{minor}, and 7.0 is needed"));
    }

    if !has_compiler {
        return Err(format!(
            "NVRTC (libnvrtc), which compiles the kernels, was not found. {TOOLKIT_HINT}, and put its lib64 in \
             LD_LIBRARY_PATH"
        ));
    }
    let (mut compiler_major, mut compiler_minor) = (0, 0);
    // SAFETY: the library is there, and the call writes two integers.
    unsafe { nvrtc::sys::nvrtcVersion(&mut compiler_major, &mut compiler_minor) };
    let compiler = compiler_major * 1000 + compiler_minor * 10;
    if !(MIN_VERSION..=supported).contains(&compiler) {
        let version = format_version(compiler);
        return Err(format!("NVRTC is {version}, and the driver supports CUDA {driver_version}. {TOOLKIT_HINT}"));
    }
    if compiler >= 13_000 && (major, minor) < (7, 5) {
        return Err(format!("CUDA 13 dropped GPUs of compute capability {major}.{minor}. Install a CUDA 12 toolkit"));
    }
    Ok((context, compiler))
}
