// The fixtures of `self-test.cpp`. Each test case runs in its own process, since a fault is sticky.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "api.h"

#define EXPECT(condition)                                                                  \
    do {                                                                                   \
        if (!(condition)) printf("line %d: expected %s\n", __LINE__, #condition), exit(1); \
    } while (false)
#define EXPECT_SUCCESS(call) EXPECT(int(call) == 0)

// The start of the source of every test kernel, after the engine's prelude.
constexpr char KERNEL_HEADER[] = R"(
struct __align__(16) uint32_4 { unsigned i_0, i_1, i_2, i_3; };
struct __align__(16) float_4 { float i_0, i_1, i_2, i_3; };
extern "C" __global__ void __launch_bounds__(128, 2) test_kernel(unsigned* words, const __grid_constant__ unsigned value) {
extern __shared__ __align__(16) unsigned char dynamic_shared_mem[];
unsigned thread = threadIdx.x, *shared_words = (unsigned*)dynamic_shared_mem;
uint32_4 *vectors = (uint32_4*)words, *shared = (uint32_4*)dynamic_shared_mem;
)";
constexpr size_t WORD_COUNT = 1024, BUFFER_BYTES = WORD_COUNT * 4;
constexpr unsigned POISON = ~0u;

inline std::string prelude;

// A stream and a device buffer of `WORD_COUNT` words.
struct Fixture {
    Stream* stream;
    unsigned* buffer;

    Fixture() {
        void* context;
        EXPECT_SUCCESS(cuDevicePrimaryCtxRetain(&context, 0));
        EXPECT_SUCCESS(cuCtxSetCurrent(context));
        EXPECT_SUCCESS(cuStreamCreate(&stream, 1));
        EXPECT_SUCCESS(cuMemAlloc_v2(reinterpret_cast<void**>(&buffer), BUFFER_BYTES));
    }

    void write_words(const std::vector<unsigned>& words) {
        EXPECT_SUCCESS(cuMemcpyHtoDAsync_v2(buffer, words.data(), words.size() * 4, stream));
    }

    std::vector<unsigned> read_words() {
        std::vector<unsigned> words(WORD_COUNT);
        EXPECT_SUCCESS(cuMemcpyDtoHAsync_v2(words.data(), buffer, BUFFER_BYTES, stream));
        return words;
    }

    LaunchConfig create_config(unsigned thread_count = 32, unsigned shared_bytes = 1024) {
        return {1, 1, 1, thread_count, 1, 1, shared_bytes, stream, nullptr, 0};
    }

    Status launch_kernel(Function* function, const LaunchConfig& config, unsigned value = 0) {
        void* parameters[] = {&buffer, &value};
        return cuLaunchKernelEx(&config, function, parameters, nullptr);
    }
};

// Returns the cubin, or an empty string after printing the log.
inline std::string compile_kernel(const std::string& body) {
    const char* capability = getenv("CUDA_SIMULATOR_CAPABILITY");
    std::string architecture = std::string("--gpu-architecture=sm_") + (capability ? capability : "90");
    const char* options[] = {architecture.c_str(), "--use_fast_math"};
    Program* program;
    EXPECT_SUCCESS(
        nvrtcCreateProgram(&program, (prelude + KERNEL_HEADER + body + "}").c_str(), "test", 0, nullptr, nullptr));
    size_t size;
    if (nvrtcCompileProgram(program, 2, options)) {
        nvrtcGetProgramLogSize(program, &size);
        std::string log(size, '\0');
        nvrtcGetProgramLog(program, log.data());
        return puts(log.c_str()), "";
    }
    nvrtcGetCUBINSize(program, &size);
    std::string cubin(size, '\0');
    nvrtcGetCUBIN(program, cubin.data());
    return cubin;
}

inline Function* load_kernel(const std::string& body) {
    Module* module;
    Function* function;
    EXPECT_SUCCESS(cuModuleLoadData(&module, compile_kernel(body).data()));
    EXPECT_SUCCESS(cuModuleGetFunction(&function, module, "test_kernel"));
    return function;
}

// Runs one block on a buffer that starts with `input`, and returns the buffer.
inline std::vector<unsigned> run_kernel(const std::string& body, const std::vector<unsigned>& input = {},
                                        unsigned thread_count = 32) {
    Fixture fixture;
    fixture.write_words(input);
    EXPECT_SUCCESS(fixture.launch_kernel(load_kernel(body), fixture.create_config(thread_count)));
    return fixture.read_words();
}

inline void expect_fault(const std::string& body, Status expected) {
    Fixture fixture;
    EXPECT_SUCCESS(fixture.launch_kernel(load_kernel(body), fixture.create_config(64)));
    EXPECT(cuStreamSynchronize(fixture.stream) == expected);
    EXPECT(cuMemsetD8Async(fixture.buffer, 0, 4, fixture.stream) == expected);
}
