// Declarations that the library's source files share.
//
// Global containers are allocated with `new` and never destroyed, since other threads may call the driver during exit.
#pragma once
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "api.h"
#include "runtime.h"

#define RETURN_IF_FAILED(expression)                       \
    do {                                                   \
        if (Status failure = (expression)) return failure; \
    } while (false)

// Starts a driver call that needs a current context: takes the driver lock, and returns the error of an earlier fault.
#define ENTER_CONTEXT()                            \
    std::lock_guard lock(simulator::driver_mutex); \
    RETURN_IF_FAILED(simulator::check_context(__func__))

namespace simulator {

// context.cpp

enum class InjectedFault { none, mma, ldmatrix, gemm, graph };
struct Settings {
    int capability, driver_version, multiprocessor_count;
    size_t memory_bytes;
    bool compiles_kernels;
    InjectedFault injected_fault;
    int log_descriptor;
    const char* execution_file;
};
extern const Settings settings;
// Guards all driver state, and is held while stream work runs. Compilation by NVRTC does not take it.
extern std::mutex driver_mutex;
extern bool is_execution_enabled;
// The error of the first fault. As on a GPU, every later call returns it.
extern Status sticky_error;

int get_shared_memory_limit();
Status check_context(const char* caller);
void write_log(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Prints the message to standard error, and returns `status`.
Status report_error(Status status, const char* format, ...) __attribute__((format(printf, 2, 3)));

// memory.cpp

size_t get_free_memory();
// Reports an error unless `size` bytes at `pointer` lie within one device allocation.
Status check_device_range(const char* caller, const void* pointer, size_t size);
// Maps `size` bytes between inaccessible regions. Returns null on failure.
char* map_guarded_pages(size_t size);

// stream.cpp

struct Operation {
    std::function<Status()> run;
    bool is_kernel = false;
};
Stream& resolve_stream(Stream* handle);
bool is_capturing(Stream* handle);
// Appends `operation` to the stream's queue, or to its graph during capture.
Status submit_operation(Stream* handle, Operation operation);
Status drain_stream(Stream* handle);
Status drain_all_streams();
// Invalidates the captures that prohibit a call from this thread or on the stream `handle`, and fails if there are any.
Status prohibit_during_capture(const char* caller, Stream* handle = nullptr);

// translator.cpp

struct KernelSignature {
    std::string name;
    unsigned max_thread_count;
};
std::vector<KernelSignature> find_kernels(const std::string& source);
std::string translate_source(const std::string& source, int capability);

// nvrtc.cpp

struct Cubin {
    int capability;
    std::string source;
};
bool parse_cubin(const void* image, Cubin& cubin);
// Returns the path of the shared object for `cubin`, or an empty string with the compiler's output in `log`.
std::string compile_shared_object(const Cubin& cubin, bool is_optimized, std::string& log);

// scheduler.cpp

struct Grid {
    const char* kernel_name;
    const KernelDescriptor* kernel;
    void* const* parameters;
    Dim3 size;
    unsigned thread_count, shared_bytes;
};
constexpr unsigned WARP_SIZE = 32, MAX_THREAD_COUNT = 1024;
// Computes a warp collective from the operands of all 32 lanes, and stores the results there.
using Collective = void (*)(void* const* lane_operands);

Status run_grid(const Grid& grid);
// Blocks until every lane of the warp has arrived and `collective` has run.
void join_collective(const char* name, Collective collective, void* operands);
// Returns the pointer for a shared-memory `address`, after checking its bounds and its alignment to `size`.
unsigned char* resolve_shared_address(const char* instruction, unsigned address, unsigned size);
// Prints the kernel's name and the message, and makes `run_grid` return `status`.
[[noreturn]] void raise_fault(Status status, const char* format, ...) __attribute__((format(printf, 2, 3)));

// warp.cpp

void discard_pending_copies(unsigned thread);

}  // namespace simulator
