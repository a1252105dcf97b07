// The subset of the CUDA driver, NVRTC and cuBLAS interfaces that has more than trivial types or that the self-test
// calls. Enumerators and layouts match NVIDIA's headers. Device pointers are host pointers.
#pragma once
#include <cstddef>

enum Status {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    INVALID_DEVICE = 101,
    INVALID_IMAGE = 200,
    INVALID_CONTEXT = 201,
    NO_BINARY_FOR_GPU = 209,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    ILLEGAL_INSTRUCTION = 715,
    MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719,
    NOT_SUPPORTED = 801,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    CAPTURED_EVENT = 907,
    STREAM_CAPTURE_WRONG_THREAD = 908,
};

enum NvrtcStatus { NVRTC_SUCCESS = 0, NVRTC_INVALID_OPTION = 5, NVRTC_COMPILATION = 6 };
enum CublasStatus {
    CUBLAS_SUCCESS = 0,
    CUBLAS_NOT_INITIALIZED = 1,
    CUBLAS_INVALID_VALUE = 7,
    CUBLAS_EXECUTION_FAILED = 13,
    CUBLAS_NOT_SUPPORTED = 15,
};
enum DataType { R_32F = 0, R_16F = 2, R_16BF = 14 };
enum CaptureMode { CAPTURE_GLOBAL, CAPTURE_THREAD_LOCAL, CAPTURE_RELAXED };
constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8, PREFERRED_SHARED_MEMORY_CARVEOUT = 9;
constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;
constexpr int CUBLAS_OP_N = 0, CUBLAS_OP_T = 1, CUBLAS_COMPUTE_32F = 68;

struct Stream;
struct Event;
struct Graph;
struct Module;
struct Function;
struct Program;
struct Blas;

struct LaunchAttribute {
    int id;
    alignas(8) int value[16];
};
struct LaunchConfig {
    unsigned grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes;
    Stream* stream;
    LaunchAttribute* attributes;
    unsigned attribute_count;
};

extern "C" {
void cuda_simulator_set_execution(int is_enabled);

Status cuDevicePrimaryCtxRetain(void** context, int device);
Status cuCtxSetCurrent(void* context);

Status cuMemGetInfo_v2(size_t* free_bytes, size_t* total_bytes);
Status cuMemAlloc_v2(void** pointer, size_t size);
Status cuMemFree_v2(void* pointer);
Status cuMemAllocHost_v2(void** pointer, size_t size);
Status cuMemcpyHtoDAsync_v2(void* destination, const void* source, size_t size, Stream* handle);
Status cuMemcpyDtoHAsync_v2(void* destination, const void* source, size_t size, Stream* handle);
Status cuMemsetD8Async(void* destination, unsigned char value, size_t size, Stream* handle);

Status cuStreamCreate(Stream** handle, unsigned flags);
Status cuStreamSynchronize(Stream* handle);
Status cuEventCreate(Event** event, unsigned flags);
Status cuEventRecord(Event* event, Stream* handle);
Status cuEventSynchronize(Event* event);
Status cuStreamBeginCapture_v2(Stream* handle, CaptureMode mode);
Status cuStreamEndCapture(Stream* handle, Graph** graph);
Status cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long flags);
Status cuGraphLaunch(Graph* executable, Stream* handle);

Status cuModuleLoadData(Module** module, const void* image);
Status cuModuleGetFunction(Function** function, Module* module, const char* name);
Status cuFuncSetAttribute(Function* function, int attribute, int value);
Status cuLaunchKernelEx(const LaunchConfig* config, Function* function, void** parameters, void** extra);

NvrtcStatus nvrtcCreateProgram(Program** program, const char* source, const char* name, int header_count,
                               const char* const* headers, const char* const* header_names);
NvrtcStatus nvrtcCompileProgram(Program* program, int option_count, const char* const* options);
NvrtcStatus nvrtcGetProgramLogSize(Program* program, size_t* size);
NvrtcStatus nvrtcGetProgramLog(Program* program, char* log);
NvrtcStatus nvrtcGetCUBINSize(Program* program, size_t* size);
NvrtcStatus nvrtcGetCUBIN(Program* program, char* cubin);

CublasStatus cublasCreate_v2(Blas** blas);
CublasStatus cublasSetStream_v2(Blas* blas, Stream* handle);
CublasStatus cublasGemmEx(Blas* blas, int a_operation, int b_operation, int m, int n, int k, const float* alpha,
                          const void* a, DataType a_type, int lda, const void* b, DataType b_type, int ldb,
                          const float* beta, void* c, DataType c_type, int ldc, int compute_type, int algorithm);
}
