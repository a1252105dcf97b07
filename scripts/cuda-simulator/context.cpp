// Settings, diagnostics, and the driver calls that describe the device and its primary context.
#include <fcntl.h>
#include <unistd.h>

#include <cstdarg>

#include "driver.h"

namespace simulator {

static long read_setting(const char* name, long default_value) {
    const char* text = getenv(name);
    if (!text || !*text) return default_value;
    char* end;
    long value = strtol(text, &end, 10);
    if (*end || value < 0) exit(report_error(INVALID_VALUE, "%s is `%s`, expected a non-negative integer", name, text));
    return value;
}

static InjectedFault read_injected_fault() {
    const char* text = getenv("CUDA_SIMULATOR_FAULT");
    if (!text || !*text) return InjectedFault::none;
    if (!strcmp(text, "mma")) return InjectedFault::mma;
    if (!strcmp(text, "ldmatrix")) return InjectedFault::ldmatrix;
    if (!strcmp(text, "gemm")) return InjectedFault::gemm;
    if (!strcmp(text, "graph")) return InjectedFault::graph;
    exit(report_error(INVALID_VALUE, "CUDA_SIMULATOR_FAULT is `%s`, expected mma, ldmatrix, gemm or graph", text));
}

static int open_log() {
    const char* path = getenv("CUDA_SIMULATOR_LOG");
    if (!path || !*path) return -1;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (descriptor < 0) exit(report_error(INVALID_VALUE, "cannot open CUDA_SIMULATOR_LOG `%s`: %m", path));
    return descriptor;
}

const Settings settings = {
    .capability = int(read_setting("CUDA_SIMULATOR_CAPABILITY", 90)),
    .driver_version = int(read_setting("CUDA_SIMULATOR_DRIVER_VERSION", 12990)),
    .multiprocessor_count = int(read_setting("CUDA_SIMULATOR_MULTIPROCESSORS", 4)),
    .memory_bytes = size_t(read_setting("CUDA_SIMULATOR_MEMORY_MIB", 24000)) << 20,
    .compiles_kernels = read_setting("CUDA_SIMULATOR_EXECUTE", 1) != 0,
    .injected_fault = read_injected_fault(),
    .log_descriptor = open_log(),
    .execution_file = getenv("CUDA_SIMULATOR_EXECUTE_WHILE"),
};
std::mutex driver_mutex;
bool is_execution_enabled = settings.compiles_kernels;
Status sticky_error;

static char primary_context;
static thread_local void* current_context;

void write_log(const char* format, ...) {
    if (settings.log_descriptor < 0) return;
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    size_t length = std::min<size_t>(vsnprintf(line, sizeof line, format, arguments), sizeof line - 1);
    va_end(arguments);
    line[length] = '\n';
    if (write(settings.log_descriptor, line, length + 1) < 0) perror("CUDA simulator: cannot write the log");
}

Status report_error(Status status, const char* format, ...) {
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fprintf(stderr, "CUDA simulator: %s\n", message);
    return status;
}

Status check_context(const char* caller) {
    return current_context ? sticky_error
                           : report_error(INVALID_CONTEXT, "%s: the thread has no current context", caller);
}

int get_shared_memory_limit() {
    switch (settings.capability) {
    case 70:
    case 72: return 96 << 10;
    case 75: return 64 << 10;
    case 80:
    case 87: return 163 << 10;
    case 90:
    case 100:
    case 103: return 227 << 10;
    default: return settings.capability < 70 ? 48 << 10 : 99 << 10;
    }
}

static int get_threads_per_multiprocessor() {
    if (settings.capability == 75) return 1024;
    return get_shared_memory_limit() == 99 << 10 ? 1536 : 2048;
}

struct ErrorText {
    Status status;
    const char *name, *description;
};
#define ERROR_TEXT(status, description) {status, "CUDA_ERROR_" #status, description}
static const ErrorText ERROR_TEXTS[] = {
    {SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR_TEXT(INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(OUT_OF_MEMORY, "out of memory"),
    ERROR_TEXT(INVALID_DEVICE, "invalid device ordinal"),
    ERROR_TEXT(INVALID_IMAGE, "device kernel image is invalid"),
    ERROR_TEXT(INVALID_CONTEXT, "invalid device context"),
    ERROR_TEXT(NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR_TEXT(INVALID_HANDLE, "invalid resource handle"),
    ERROR_TEXT(ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    ERROR_TEXT(NOT_FOUND, "named symbol not found"),
    ERROR_TEXT(NOT_READY, "device not ready"),
    ERROR_TEXT(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR_TEXT(ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    ERROR_TEXT(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR_TEXT(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR_TEXT(NOT_SUPPORTED, "operation not supported"),
    ERROR_TEXT(STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR_TEXT(STREAM_CAPTURE_INVALIDATED, "operation failed due to a previous error during capture"),
    ERROR_TEXT(CAPTURED_EVENT, "operation not permitted on an event last recorded in a capturing stream"),
    ERROR_TEXT(STREAM_CAPTURE_WRONG_THREAD, "attempt to terminate a thread-local capture sequence from another thread"),
};

static Status get_error_text(Status status, const char* ErrorText::* field, const char** text) {
    *text = nullptr;
    for (const ErrorText& entry : ERROR_TEXTS)
        if (entry.status == status) *text = entry.*field;
    return *text ? SUCCESS : INVALID_VALUE;
}

}  // namespace simulator

using namespace simulator;

extern "C" {

void cuda_simulator_set_execution(int is_enabled) {
    std::lock_guard lock(driver_mutex);
    drain_all_streams();
    is_execution_enabled = is_enabled;
}

Status cuInit(unsigned) { return SUCCESS; }
Status cuDriverGetVersion(int* version) { return *version = settings.driver_version, SUCCESS; }
Status cuGetErrorName(Status status, const char** text) { return get_error_text(status, &ErrorText::name, text); }
Status cuGetErrorString(Status status, const char** text) {
    return get_error_text(status, &ErrorText::description, text);
}

Status cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
Status cuDeviceGet(int* device, int index) { return *device = 0, index == 0 ? SUCCESS : INVALID_DEVICE; }
Status cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "CUDA Simulator"), SUCCESS; }
Status cuDeviceGetUuid(char* uuid, int) { return memset(uuid, 0x51, 16), SUCCESS; }
Status cuDeviceGetUuid_v2(char* uuid, int device) { return cuDeviceGetUuid(uuid, device); }
Status cuDeviceTotalMem_v2(size_t* size, int) { return *size = settings.memory_bytes, SUCCESS; }

Status cuDeviceGetAttribute(int* value, int attribute, int) {
    int reserved_shared_bytes = settings.capability >= 80 ? 1024 : 0;
    switch (attribute) {
    case 1:
    case 2:
    case 3: *value = MAX_THREAD_COUNT; break;  // MAX_THREADS_PER_BLOCK, MAX_BLOCK_DIM_X and Y
    case 4: *value = 64; break;                // MAX_BLOCK_DIM_Z
    case 5:
    case 11: *value = INT32_MAX; break;  // MAX_GRID_DIM_X, MAX_PITCH
    case 6:
    case 7: *value = 65535; break;       // MAX_GRID_DIM_Y and Z
    case 8: *value = 48 << 10; break;    // MAX_SHARED_MEMORY_PER_BLOCK
    case 10: *value = WARP_SIZE; break;  // WARP_SIZE
    case 12:
    case 82: *value = 65536; break;  // MAX_REGISTERS_PER_BLOCK and _MULTIPROCESSOR
    case 13:
    case 36: *value = 1'500'000; break;                      // CLOCK_RATE, MEMORY_CLOCK_RATE
    case 16: *value = settings.multiprocessor_count; break;  // MULTIPROCESSOR_COUNT
    case 19:
    case 41:
    case 115: *value = 1; break;                                // host mapping, unified addressing, memory pools
    case 37: *value = 384; break;                               // GLOBAL_MEMORY_BUS_WIDTH
    case 38: *value = 4 << 20; break;                           // L2_CACHE_SIZE
    case 39: *value = get_threads_per_multiprocessor(); break;  // MAX_THREADS_PER_MULTIPROCESSOR
    case 75: *value = settings.capability / 10; break;          // COMPUTE_CAPABILITY_MAJOR
    case 76: *value = settings.capability % 10; break;          // COMPUTE_CAPABILITY_MINOR
    case 81: *value = get_shared_memory_limit() + reserved_shared_bytes; break;  // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
    case 97: *value = get_shared_memory_limit(); break;                          // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    case 106: *value = 16; break;                                                // MAX_BLOCKS_PER_MULTIPROCESSOR
    case 111: *value = reserved_shared_bytes; break;                             // RESERVED_SHARED_MEMORY_PER_BLOCK
    default: *value = 0;
    }
    return SUCCESS;
}

Status cuDevicePrimaryCtxRetain(void** context, int) { return *context = &primary_context, SUCCESS; }
Status cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
Status cuDevicePrimaryCtxSetFlags_v2(int, unsigned) { return SUCCESS; }
Status cuCtxGetCurrent(void** context) { return *context = current_context, SUCCESS; }
Status cuCtxSetCurrent(void* context) { return current_context = context, SUCCESS; }
Status cuCtxGetDevice(int* device) { return *device = 0, current_context ? SUCCESS : INVALID_CONTEXT; }

}  // extern "C"
