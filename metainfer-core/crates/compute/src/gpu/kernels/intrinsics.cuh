// The PTX instructions that `intrinsics.rs` calls. It precedes every generated kernel, which needs no other header.
// The first parameter of each function is its result. `Vector` is a CubeCL vector of four 32-bit lanes.
// Instructions that need the whole warp are volatile, so that the compiler moves none into a divergent branch.
#define INTRINSIC __device__ __forceinline__ void

INTRINSIC and_xor(unsigned& result, unsigned word, unsigned mask, unsigned bits) {
    asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
}

INTRINSIC exp2_approximate(float& result, float exponent) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(exponent));
}

INTRINSIC unpack_f16(float& result, unsigned bits) {
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"((unsigned short)bits));
}

INTRINSIC subtract_f16x2(unsigned& result, unsigned left, unsigned right) {
    asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(left), "r"(right));
}

#if __CUDA_ARCH__ >= 800
INTRINSIC pack_f16x2(unsigned& result, float low, float high) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
}

INTRINSIC pack_bf16x2(unsigned& result, float low, float high) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
}

// `sub.bf16x2` needs sm_90, so this computes `right * -1 + left`.
INTRINSIC subtract_bf16x2(unsigned& result, unsigned left, unsigned right) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(right), "r"(0xbf80bf80u), "r"(left));
}

template <class Sums, class Vector> INTRINSIC mma_bf16(Sums& sums, Vector a, unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.i_0), "+f"(sums.i_1), "+f"(sums.i_2), "+f"(sums.i_3)
        : "r"(a.i_0), "r"(a.i_1), "r"(a.i_2), "r"(a.i_3), "r"(b0), "r"(b1));
}

template <class Sums, class Vector> INTRINSIC mma_f16(Sums& sums, Vector a, unsigned b0, unsigned b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums.i_0), "+f"(sums.i_1), "+f"(sums.i_2), "+f"(sums.i_3)
        : "r"(a.i_0), "r"(a.i_1), "r"(a.i_2), "r"(a.i_3), "r"(b0), "r"(b1));
}

template <class Vector> INTRINSIC copy_vector(Vector* shared, const Vector* global) {
    unsigned address = __cvta_generic_to_shared(shared);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" : : "r"(address), "l"(global) : "memory");
}

INTRINSIC commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

template <int PendingCount> INTRINSIC wait_for_copy_groups() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PendingCount) : "memory");
}
#else
INTRINSIC pack_f16x2(unsigned& result, float low, float high) {
    unsigned short low_bits, high_bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(low_bits) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(high_bits) : "f"(high));
    result = low_bits | (unsigned)high_bits << 16;
}

template <class Sums> INTRINSIC mma_f16_k8(Sums& sums, unsigned a0, unsigned a1, unsigned b) {
    asm volatile(
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(sums.i_0), "+f"(sums.i_1), "+f"(sums.i_2), "+f"(sums.i_3)
        : "r"(a0), "r"(a1), "r"(b));
}

template <class Sums, class Vector> INTRINSIC mma_f16(Sums& sums, Vector a, unsigned b0, unsigned b1) {
    mma_f16_k8(sums, a.i_0, a.i_1, b0);
    mma_f16_k8(sums, a.i_2, a.i_3, b1);
}

template <class Vector> INTRINSIC copy_vector(Vector* shared, const Vector* global) { *shared = *global; }

INTRINSIC commit_copies() {}

template <int PendingCount> INTRINSIC wait_for_copy_groups() {}
#endif

// An offset is added to the pointer and not to the index, whose sum could wrap, so it becomes an immediate operand.
template <class Vector>
INTRINSIC copy_async(Vector* shared, unsigned to, int to_offset, const Vector* global, unsigned from, int from_offset) {
    copy_vector(shared + to + to_offset, global + from + from_offset);
}

template <class Vector> INTRINSIC load_shared(Vector& result, const Vector* shared, unsigned index, int offset) {
    result = (shared + index)[offset];
}

#define wait_for_copies(pending_count) wait_for_copy_groups<pending_count>()

template <class Vector> INTRINSIC load_matrices(Vector& result, const Vector* shared, unsigned index) {
    unsigned address = __cvta_generic_to_shared(shared + index);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.i_0), "=r"(result.i_1), "=r"(result.i_2), "=r"(result.i_3)
                 : "r"(address)
                 : "memory");
}

template <class Vector> INTRINSIC load_matrices_transposed(Vector& result, const Vector* shared, unsigned index) {
    unsigned address = __cvta_generic_to_shared(shared + index);
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.i_0), "=r"(result.i_1), "=r"(result.i_2), "=r"(result.i_3)
                 : "r"(address)
                 : "memory");
}

INTRINSIC wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" : : : "memory");
    asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
#endif
}
