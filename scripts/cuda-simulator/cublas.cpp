// cuBLAS, limited to C = transpose(A) * B with f32 sums. Matrices are column-major.
#include "driver.h"
#include "float16.h"

struct Blas {
    Stream* stream = nullptr;
};

namespace simulator {

// `column_count` columns of `row_count` elements, `stride` elements apart.
struct BlasMatrix {
    const void* data;
    DataType type;
    size_t row_count, column_count, stride;

    size_t get_element_size() const { return type == R_32F ? 4 : 2; }

    Status check_range() const {
        if (reinterpret_cast<uintptr_t>(data) % get_element_size())
            return report_error(INVALID_VALUE, "cublasGemmEx: misaligned matrix at %p", data);
        return check_device_range("cublasGemmEx", data, ((column_count - 1) * stride + row_count) * get_element_size());
    }

    void read_column(size_t column, FloatVector* vectors) const {
        auto* values = reinterpret_cast<float*>(vectors);
        auto* halves = static_cast<const uint16_t*>(data) + column * stride;
        if (type == R_32F)
            memcpy(values, static_cast<const float*>(data) + column * stride, row_count * 4);
        else if (type == R_16F)
            for (size_t row = 0; row < row_count; row++) values[row] = F16::decode(halves[row]);
        else
            for (size_t row = 0; row < row_count; row++) values[row] = Bf16::decode(halves[row]);
    }

    void write_element(size_t row, size_t column, float value) const {
        void* elements = const_cast<void*>(data);
        if (type == R_32F)
            static_cast<float*>(elements)[column * stride + row] = value;
        else
            static_cast<uint16_t*>(elements)[column * stride + row] =
                type == R_16F ? F16::encode(value) : Bf16::encode(value);
    }
};

static Status run_gemm(const BlasMatrix& a, const BlasMatrix& b, const BlasMatrix& c) {
    if (!is_execution_enabled) return SUCCESS;
    if (a.check_range() || b.check_range() || c.check_range()) return ILLEGAL_ADDRESS;
    // Columns are converted to f32 and padded with zeros. Each column of B is multiplied by `TILE` columns of A at
    // once.
    constexpr size_t TILE = 8;
    size_t vector_count = (a.row_count + 7) / 8;
    std::vector<FloatVector> a_tile(TILE * vector_count), b_values(b.column_count * vector_count);
    for (size_t column = 0; column < b.column_count; column++) b.read_column(column, &b_values[column * vector_count]);
    for (size_t first_row = 0; first_row < c.row_count; first_row += TILE) {
        size_t row_count = std::min(TILE, c.row_count - first_row);
        for (size_t row = 0; row < row_count; row++) a.read_column(first_row + row, &a_tile[row * vector_count]);
        for (size_t column = 0; column < c.column_count; column++) {
            FloatVector sums[TILE] = {};
            for (size_t index = 0; index < vector_count; index++) {
#pragma GCC unroll 8
                for (size_t row = 0; row < TILE; row++)
                    sums[row] += a_tile[row * vector_count + index] * b_values[column * vector_count + index];
            }
            for (size_t row = 0; row < row_count; row++) {
                float sum = 0;
                for (unsigned lane = 0; lane < 8; lane++) sum += sums[row][lane];
                bool is_faulty = settings.injected_fault == InjectedFault::gemm && row % 2 == 0;
                c.write_element(first_row + row, column, is_faulty ? -sum : sum);
            }
        }
    }
    return SUCCESS;
}

}  // namespace simulator

using namespace simulator;

extern "C" {

CublasStatus cublasCreate_v2(Blas** blas) {
    std::lock_guard lock(driver_mutex);
    if (prohibit_during_capture(__func__)) return CUBLAS_NOT_INITIALIZED;
    return *blas = new Blas, CUBLAS_SUCCESS;
}

CublasStatus cublasDestroy_v2(Blas* blas) { return delete blas, CUBLAS_SUCCESS; }
CublasStatus cublasSetStream_v2(Blas* blas, Stream* handle) { return blas->stream = handle, CUBLAS_SUCCESS; }
CublasStatus cublasSetWorkspace_v2(Blas*, void*, size_t) { return CUBLAS_SUCCESS; }
CublasStatus cublasSetMathMode(Blas*, int) { return CUBLAS_SUCCESS; }

CublasStatus cublasGemmEx(Blas* blas, int a_operation, int b_operation, int m, int n, int k, const float* alpha,
                          const void* a, DataType a_type, int lda, const void* b, DataType b_type, int ldb,
                          const float* beta, void* c, DataType c_type, int ldc, int compute_type, int) {
    std::lock_guard lock(driver_mutex);
    auto reject = [&](CublasStatus status, const char* cause) {
        report_error(INVALID_VALUE, "cublasGemmEx with m %d, n %d, k %d: %s", m, n, k, cause);
        return status;
    };
    if (!blas) return CUBLAS_NOT_INITIALIZED;
    if (a_operation != CUBLAS_OP_T || b_operation != CUBLAS_OP_N || *alpha != 1 || *beta != 0 ||
        compute_type != CUBLAS_COMPUTE_32F)
        return reject(CUBLAS_NOT_SUPPORTED,
                      "only operations T and N, alpha 1, beta 0 and CUBLAS_COMPUTE_32F are simulated");
    if ((a_type != R_32F && a_type != R_16F && a_type != R_16BF) || b_type != a_type ||
        (c_type != R_32F && c_type != a_type))
        return reject(CUBLAS_NOT_SUPPORTED, "unsupported combination of data types");
    if (a_type == R_16BF && settings.capability < 80) return reject(CUBLAS_NOT_SUPPORTED, "bf16 requires sm_80");
    if (m < 0 || n < 0 || k <= 0 || lda < k || ldb < k || ldc < std::max(m, 1))
        return reject(CUBLAS_INVALID_VALUE, "a size is out of range, or a leading dimension is too small");
    if (m == 0 || n == 0) return CUBLAS_SUCCESS;

    if (is_capturing(blas->stream))
        write_log("capture gemm");
    else
        write_log("gemm %d %d %d", m, n, k);
    BlasMatrix a_matrix = {a, a_type, size_t(k), size_t(m), size_t(lda)};
    BlasMatrix b_matrix = {b, b_type, size_t(k), size_t(n), size_t(ldb)};
    BlasMatrix c_matrix = {c, c_type, size_t(m), size_t(n), size_t(ldc)};
    Operation operation = {[=] { return run_gemm(a_matrix, b_matrix, c_matrix); }, true};
    return sticky_error || submit_operation(blas->stream, std::move(operation)) ? CUBLAS_EXECUTION_FAILED
                                                                                : CUBLAS_SUCCESS;
}

}  // extern "C"
