// The functions and variables that the simulator's library exports to compiled kernels.
// Every kernel includes this file, so it includes no standard header.
#pragma once

namespace simulator {

struct Dim3 {
    unsigned x, y, z;
};

// The state of the CUDA thread that is running. One thread runs at a time in a process.
extern Dim3 thread_index, block_index, block_size, grid_size;
extern unsigned char* shared_memory;

// Exported by a compiled kernel as `simulator_kernel_NAME`.
struct KernelDescriptor {
    void (*invoke)(void* const* parameters);
    unsigned parameter_count;
    const unsigned* parameter_sizes;
};

enum class Shuffle { index, butterfly, up, down };

void synchronize_block(unsigned source_line);
void synchronize_warp(unsigned mask);
unsigned shuffle_word(Shuffle mode, unsigned mask, unsigned word, unsigned operand, unsigned width);
unsigned collect_ballot(unsigned mask, bool predicate);
unsigned get_shared_address(const void* pointer);

// One function for each PTX opcode, with `_` for `.` and the operands in PTX order. `translator.cpp` lists the opcodes.
namespace ptx {

inline __attribute__((always_inline)) void lop3_b32(unsigned& d, unsigned a, unsigned b, unsigned c, unsigned table) {
    d = (table & 0x80 ? a & b & c : 0) | (table & 0x40 ? a & b & ~c : 0) | (table & 0x20 ? a & ~b & c : 0) |
        (table & 0x10 ? a & ~b & ~c : 0) | (table & 0x08 ? ~a & b & c : 0) | (table & 0x04 ? ~a & b & ~c : 0) |
        (table & 0x02 ? ~a & ~b & c : 0) | (table & 0x01 ? ~a & ~b & ~c : 0);
}

void ex2_approx_ftz_f32(float& d, float a);

void cvt_f32_f16(float& d, unsigned short a);
void cvt_rn_f16_f32(unsigned short& d, float a);
void cvt_rn_f16x2_f32(unsigned& d, float high, float low);
void cvt_rn_bf16x2_f32(unsigned& d, float high, float low);

void sub_f16x2(unsigned& d, unsigned a, unsigned b);
void fma_rn_bf16x2(unsigned& d, unsigned a, unsigned b, unsigned c);

using MmaK16 = void(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3,
                    unsigned b0, unsigned b1, float c0, float c1, float c2, float c3);
using MmaK8 = void(float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned b0, float c0,
                   float c1, float c2, float c3);
MmaK16 mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32, mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32;
MmaK8 mma_sync_aligned_m16n8k8_row_col_f32_bf16_bf16_f32, mma_sync_aligned_m16n8k8_row_col_f32_f16_f16_f32;

using LoadMatrices = void(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3, unsigned address);
LoadMatrices ldmatrix_sync_aligned_m8n8_x4_shared_b16, ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16;

// `source_size` bytes are read, and the remainder of `size` is filled with zeros.
void cp_async_cg_shared_global(unsigned address, const void* source, unsigned size, unsigned source_size = ~0u);
void cp_async_commit_group();
void cp_async_wait_group(unsigned pending_count);

// Kernels never overlap.
inline void griddepcontrol_wait() {}
inline void griddepcontrol_launch_dependents() {}

}  // namespace ptx
}  // namespace simulator
