//! The CubeCL kernels, and the description of one launch.
//!
//! A kernel takes input arrays, output arrays, `usize` scalars and one compile-time config. Everything that varies
//! between steps is read from the step buffer (see `step_layout`), so a launch can be replayed in a CUDA graph.
//! 16-bit values travel as pairs in a `u32`, with the lower index in the low half.

// The kernel language has no iterators, and only some of the integer methods.
#![allow(
    clippy::needless_range_loop,
    clippy::manual_div_ceil,
    clippy::manual_is_multiple_of,
    clippy::too_many_arguments,
    clippy::collapsible_if,
    clippy::collapsible_else_if
)]

pub mod attention;
pub mod common;
pub mod delta;
pub mod experts;
pub mod flash_attention;
mod intrinsics;
pub mod linear;
pub mod plain_linear;
pub mod qkv;
pub mod rowwise;
pub mod sampling;
pub mod step_layout;
pub mod weights;

use std::sync::Arc;

use cubecl::prelude::*;

pub type U32x2 = Vector<u32, Const<2>>;
pub type U32x4 = Vector<u32, Const<4>>;
pub type F32x2 = Vector<f32, Const<2>>;
pub type F32x4 = Vector<f32, Const<4>>;

/// The units in a cube, unless a kernel's config says otherwise.
pub const UNIT_COUNT: usize = 128;

/// The text that decides the generated code, for the key of the cubin cache.
#[cfg(feature = "cuda")]
pub const SOURCES: [&str; 15] = [
    INTRINSICS,
    include_str!("attention.rs"),
    include_str!("common.rs"),
    include_str!("delta.rs"),
    include_str!("experts.rs"),
    include_str!("flash_attention.rs"),
    include_str!("intrinsics.rs"),
    include_str!("linear.rs"),
    include_str!("mod.rs"),
    include_str!("plain_linear.rs"),
    include_str!("qkv.rs"),
    include_str!("rowwise.rs"),
    include_str!("sampling.rs"),
    include_str!("step_layout.rs"),
    include_str!("weights.rs"),
];

/// The CUDA definitions of the calls in `intrinsics`.
#[cfg(feature = "cuda")]
pub const INTRINSICS: &str = include_str!("intrinsics.cuh");

/// The type of stored floating-point values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F32,
    Bf16,
    F16,
}

impl Element {
    pub fn get_byte_count(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// What every kernel of a decoder is specialized on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Platform {
    /// Otherwise a kernel uses neither PTX nor plane operations, and assumes no plane size.
    pub is_cuda: bool,
    /// The type of the inputs of products. Sums and the residual stream are always f32.
    pub activation: Element,
}

/// A kernel with its config.
#[derive(Clone)]
pub struct Kernel {
    pub name: &'static str,
    /// Equal for kernels that generate the same code.
    pub key: String,
    pub unit_count: usize,
    pub expand: Arc<dyn Fn(&mut KernelBuilder) -> Scope + Send + Sync>,
}

impl Kernel {
    /// Needs no client, driver or GPU.
    pub fn define(&self) -> KernelDefinition {
        let mut builder = KernelBuilder::default();
        AddressType::U32.register(&mut builder.scope);
        builder.scope = (self.expand)(&mut builder);
        let cube_dim = CubeDim::new_1d(self.unit_count as u32);
        builder.build(KernelSettings::default().cube_dim(cube_dim).kernel_name(self.name))
    }
}

pub fn declare_array<T: CubePrimitive>(builder: &mut KernelBuilder, is_output: bool) -> NativeExpand<Array<T>> {
    let element = T::as_type(&builder.scope);
    if is_output { builder.output_array(element).into() } else { builder.input_array(element).into() }
}

pub fn declare_scalar(builder: &mut KernelBuilder) -> NativeExpand<usize> {
    builder.scalar(AddressType::U32.unsigned_type()).into()
}

/// `launch!(module::kernel(config), grid, unit_count, [inputs], [outputs], [scalars])` gives a `Launch`.
macro_rules! launch {
    (
        $module:ident::$kernel:ident($config:expr), $grid:expr, $unit_count:expr,
        [$($input:expr),*], [$($output:expr),*], [$($scalar:expr),*] $(,)?
    ) => {{
        use $crate::gpu::kernels::{Kernel, declare_array};
        let (config, unit_count) = ($config, $unit_count);
        let expand = move |builder: &mut cubecl::prelude::KernelBuilder| {
            let mut scope = builder.scope.child();
            $crate::gpu::kernels::$module::$kernel::expand(
                &mut scope,
                $({ let _ = stringify!($input); declare_array(builder, false) },)*
                $({ let _ = stringify!($output); declare_array(builder, true) },)*
                $({ let _ = stringify!($scalar); $crate::gpu::kernels::declare_scalar(builder) },)*
                config,
            );
            scope
        };
        let name = stringify!($kernel);
        let key = format!("{name} {unit_count} {config:?}");
        $crate::gpu::executor::Launch {
            kernel: Kernel { name, key, unit_count, expand: std::sync::Arc::new(expand) },
            grid: $grid,
            buffers: vec![$($input.clone(),)* $($output.clone(),)*],
            scalars: vec![$({ let scalar: usize = $scalar; scalar as u32 }),*],
        }
    }};
}
pub(crate) use launch;
