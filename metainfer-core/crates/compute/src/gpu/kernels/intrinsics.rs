//! PTX instructions for CUDA kernels, defined in `intrinsics.cuh`.
//!
//! CubeCL 0.10 has no inline assembly, and its own wrappers need the toolkit's headers, which take NVRTC seconds to
//! parse. So a call is emitted as `printf("@name", arguments)`, and the compiler rewrites it to `name(arguments)`.
//!
//! In a warp of 32 lanes, `group = lane / 4` and `member = lane % 4`.

// A result is assigned by the callee, through a C++ reference.
#![allow(unused_mut)]

use cubecl::prelude::*;

use super::{Element, F32x4, U32x4};

/// `(word & mask) ^ bits` in one instruction.
#[cube]
pub fn and_xor(word: u32, mask: u32, bits: u32) -> u32 {
    let mut result = 0u32;
    debug_print!("@and_xor", result, word, mask, bits);
    result
}

#[cube]
pub fn exp2_approximate(exponent: f32) -> f32 {
    let mut result = 0.0f32;
    debug_print!("@exp2_approximate", result, exponent);
    result
}

/// Converts the low half of `bits`.
#[cube]
pub fn unpack_f16(bits: u32) -> f32 {
    let mut result = 0.0f32;
    debug_print!("@unpack_f16", result, bits);
    result
}

#[cube]
pub fn pack_halves(low: f32, high: f32, #[comptime] element: Element) -> u32 {
    let mut result = 0u32;
    if comptime![element == Element::Bf16] {
        debug_print!("@pack_bf16x2", result, low, high);
    } else {
        debug_print!("@pack_f16x2", result, low, high);
    }
    result
}

#[cube]
pub fn subtract_pairs(left: u32, right: u32, #[comptime] element: Element) -> u32 {
    let mut result = 0u32;
    if comptime![element == Element::Bf16] {
        debug_print!("@subtract_bf16x2", result, left, right);
    } else {
        debug_print!("@subtract_f16x2", result, left, right);
    }
    result
}

/// `mma.m16n8k16`: `sums + a * b`, with 16-bit inputs and f32 sums.
///
/// `a[0]`, `a[1]`: rows `group` and `group + 8` at `k = 2 * member`; `a[2]`, `a[3]`: the same rows at `k + 8`.
/// `b0`, `b1`: column `group` at `k` and `k + 8`.
/// `sums`: columns `2 * member` and the next, in row `group`, then in row `group + 8`.
#[cube]
pub fn multiply_accumulate(a: U32x4, b0: u32, b1: u32, sums: F32x4, #[comptime] element: Element) -> F32x4 {
    let mut result = sums;
    if comptime![element == Element::Bf16] {
        debug_print!("@mma_bf16", result, a, b0, b1);
    } else {
        debug_print!("@mma_f16", result, a, b0, b1);
    }
    result
}

/// `ldmatrix.x4`: lane `8 * m + r` gives the `index` of row `r` of matrix `m`. A lane receives, of each matrix, the
/// pair at row `group` and column `2 * member`, or that of the transposed matrix.
#[cube]
pub fn load_matrices(shared: &SharedMemory<U32x4>, index: usize, #[comptime] is_transposed: bool) -> U32x4 {
    let mut result = U32x4::empty();
    if is_transposed {
        debug_print!("@load_matrices_transposed", result, shared, index);
    } else {
        debug_print!("@load_matrices", result, shared, index);
    }
    result
}

/// Starts `shared[to + to_offset] = global[from + from_offset]`. Constant offsets cost no instruction. The copy is
/// synchronous before sm_80.
#[cube]
pub fn copy_async(
    shared: &mut SharedMemory<U32x4>,
    to: usize,
    to_offset: usize,
    global: &Array<U32x4>,
    from: usize,
    from_offset: usize,
) {
    debug_print!("@copy_async", shared, to, to_offset, global, from, from_offset);
}

/// `shared[index + offset]`, where a constant `offset` costs no instruction.
#[cube]
pub fn load_shared(shared: &SharedMemory<U32x4>, index: usize, offset: usize) -> U32x4 {
    let mut result = U32x4::empty();
    debug_print!("@load_shared", result, shared, index, offset);
    result
}

/// Ends a group of copies.
#[cube]
pub fn commit_copies() {
    intrinsic!(|scope| cubecl::frontend::printf_expand(scope, "@commit_copies", Vec::new()))
}

/// Waits until at most `pending_count` of this unit's groups of copies are incomplete.
#[cube]
pub fn wait_for_copies(pending_count: u32) {
    debug_print!("@wait_for_copies", pending_count);
}

#[cube]
pub fn wait_for_previous_kernel() {
    intrinsic!(|scope| cubecl::frontend::printf_expand(scope, "@wait_for_previous_kernel", Vec::new()))
}
