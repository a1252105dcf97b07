// Checks the simulator's results and its rejections. Usage: self-test PRELUDE [CASE_INDEX]
#include "self-test.h"

#include <unistd.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "float16.h"

using simulator::Bf16, simulator::F16, std::string, std::vector;

static float get_a(unsigned row, unsigned k) { return int((row * 7 + k * k * 3 + row * k) % 17) - 8; }
static float get_b(unsigned k, unsigned column) { return int((k * 5 + column * column + k * column) % 13) - 6; }

static float compute_product(unsigned row, unsigned column, unsigned k_count) {
    float sum = 0;
    for (unsigned k = 0; k < k_count; k++) sum += get_a(row, k) * get_b(k, column);
    return sum;
}

// Multiplies two row-major 16 by 16 matrices through cp.async, ldmatrix and mma, and compares with a plain product.
template <class Format>
static bool is_mma_correct(const string& mma) {
    vector<unsigned> input(256);
    for (unsigned index = 0; index < 256; index++) {
        input[index / 2] |= unsigned{Format::encode(get_a(index / 16, index % 16))} << index % 2 * 16;
        input[128 + index / 2] |= unsigned{Format::encode(get_b(index / 16, index % 16))} << index % 2 * 16;
    }
    vector<unsigned> output = run_kernel("\n#define MMA " + mma + R"(
        copy_async(shared, thread, 0, vectors, thread, 0);
        copy_async(shared, 32 + thread, 0, vectors, 32 + thread, 0);
        commit_copies();
        wait_for_copies(0);
        __syncthreads();
        uint32_4 a, b;
        load_matrices(a, shared, thread % 16 * 2 + thread / 16);
        load_matrices_transposed(b, shared, 32 + thread % 16 * 2 + thread / 16);
        float_4 sums[2] = {{1, 1, 1, 1}, {1, 1, 1, 1}};
        MMA(sums[0], a, b.i_0, b.i_1);
        MMA(sums[1], a, b.i_2, b.i_3);
        for (unsigned half = 0; half < 2; half++) {
            float* result = (float*)words + thread / 4 * 16 + half * 8 + thread % 4 * 2;
            result[0] = sums[half].i_0, result[1] = sums[half].i_1, result[128] = sums[half].i_2, result[129] = sums[half].i_3;
        })",
                                         input);
    for (unsigned index = 0; index < 256; index++)
        if (std::bit_cast<float>(output[index]) != 1 + compute_product(index / 16, index % 16, 16)) return false;
    return true;
}

template <class Format>
static bool is_gemm_correct(DataType input_type, DataType output_type) {
    constexpr unsigned M = 11, N = 3, K = 19, LDA = 20, LDB = 22, LDC = 13, B_OFFSET = 256, C_OFFSET = 512;
    Fixture fixture;
    vector<unsigned> input(C_OFFSET);
    for (unsigned k = 0; k < K; k++) {
        for (unsigned row = 0; row < M; row++)
            input[(row * LDA + k) / 2] |= unsigned{Format::encode(get_a(row, k))} << k % 2 * 16;
        for (unsigned column = 0; column < N; column++)
            input[B_OFFSET + (column * LDB + k) / 2] |= unsigned{Format::encode(get_b(k, column))} << k % 2 * 16;
    }
    fixture.write_words(input);
    Blas* blas;
    EXPECT_SUCCESS(cublasCreate_v2(&blas));
    EXPECT_SUCCESS(cublasSetStream_v2(blas, fixture.stream));
    float alpha = 1, beta = 0;
    if (cublasGemmEx(blas, CUBLAS_OP_T, CUBLAS_OP_N, M, N, K, &alpha, fixture.buffer, input_type, LDA,
                     fixture.buffer + B_OFFSET, input_type, LDB, &beta, fixture.buffer + C_OFFSET, output_type, LDC,
                     CUBLAS_COMPUTE_32F, -1))
        return false;
    vector<unsigned> output = fixture.read_words();
    for (unsigned index = 0; index < M * N; index++) {
        unsigned row = index % M, column = index / M, offset = column * LDC + row;
        float expected = compute_product(row, column, K);
        if (output_type == R_32F
                ? std::bit_cast<float>(output[C_OFFSET + offset]) != expected
                : uint16_t(output[C_OFFSET + offset / 2] >> offset % 2 * 16) != Format::encode(expected))
            return false;
    }
    return true;
}

static void test_arithmetic() {
    vector<unsigned> output = run_kernel(R"(
        float* floats = (float*)words;
        and_xor(words[0], 0x12345678, 0x000f000f, 0x43004301);
        exp2_approximate(floats[1], 3);
        unpack_f16(floats[2], 0x1234c100);
        subtract_f16x2(words[3], 0x42004000, 0x3c004400);
        pack_f16x2(words[4], 1, 2049);
        pack_bf16x2(words[5], 257, 259);
        subtract_bf16x2(words[6], 0x43054300, 0x43004308);
        floats[7] = max(floats[100], 1.f) + min(2.f, floats[100]);
        wait_for_previous_kernel();)",
                                         {}, 1);
    vector<unsigned> expected = {0x43044309, 0x41000000, 0xc0200000, 0x4000c000,
                                 0x68003c00, 0x43824380, 0x40a0c100, 0x40400000};
    EXPECT(std::equal(expected.begin(), expected.end(), output.begin()));
}

static void test_block_reduction() {
    vector<unsigned> output = run_kernel(R"(
        unsigned sum = thread;
        for (unsigned mask = 16; mask; mask /= 2) sum += __shfl_xor_sync(-1, sum, mask);
        words[128 + thread] = __shfl_sync(-1, thread, 5);
        if (thread == 0) shared_words[0] = 0;
        __syncthreads();
        if (thread % 32 == 0) atomicAdd(shared_words, sum);
        __syncthreads();
        words[thread] = shared_words[0];)",
                                         {}, 128);
    for (unsigned thread = 0; thread < 128; thread++)
        EXPECT(output[thread] == 8128 && output[128 + thread] == thread / 32 * 32 + 5);
}

static void test_copy_groups() {
    vector<unsigned> output = run_kernel(R"(
        words[9] = shared_words[100];
        for (unsigned group = 0; group < 2; group++) copy_async(shared, group, 0, vectors, group, 0), commit_copies();
        words[10] = shared[0].i_0;
        wait_for_copies(1);
        words[11] = shared[0].i_0, words[12] = shared[1].i_0;
        wait_for_copies(0);
        words[13] = shared[1].i_0;)",
                                         {1, 0, 0, 0, 2}, 1);
    vector<unsigned> expected = {POISON, POISON, POISON, 1, POISON, 2};
    EXPECT(std::equal(expected.begin(), expected.end(), output.begin() + 8));
}

static void test_launch_limits() {
    Fixture fixture;
    Function* function = load_kernel("");
    EXPECT(fixture.launch_kernel(function, fixture.create_config(129)) == INVALID_VALUE);
    LaunchConfig config = fixture.create_config(128, 99 << 10);
    EXPECT(fixture.launch_kernel(function, config) == INVALID_VALUE);
    EXPECT(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, 100 << 10) == INVALID_VALUE);
    EXPECT_SUCCESS(cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_SIZE_BYTES, 99 << 10));
    EXPECT_SUCCESS(fixture.launch_kernel(function, config));
    for (unsigned grid_y : {0, 65536}) {
        LaunchConfig invalid = config;
        invalid.grid_y = grid_y;
        EXPECT(fixture.launch_kernel(function, invalid) == INVALID_VALUE);
    }
    LaunchAttribute attribute = {PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
    config.attributes = &attribute, config.attribute_count = 1;
    EXPECT(fixture.launch_kernel(function, config) == NOT_SUPPORTED);
}

// Returns the result of two replays of a graph that adds 1 and then 10.
static unsigned replay_graph() {
    Fixture fixture;
    Function* function = load_kernel("words[0] += value;");
    fixture.write_words({0});
    Graph *graph, *executable;
    EXPECT_SUCCESS(cuStreamBeginCapture_v2(fixture.stream, CAPTURE_THREAD_LOCAL));
    for (unsigned value : {1, 10}) EXPECT_SUCCESS(fixture.launch_kernel(function, fixture.create_config(1), value));
    std::thread([] { EXPECT(run_kernel("words[0] += value;", {7})[0] == 7); }).join();
    EXPECT_SUCCESS(cuStreamEndCapture(fixture.stream, &graph));
    EXPECT_SUCCESS(cuGraphInstantiateWithFlags(&executable, graph, 0));
    for (int is_enabled : {1, 0, 1}) {
        cuda_simulator_set_execution(is_enabled);
        EXPECT_SUCCESS(cuGraphLaunch(executable, fixture.stream));
    }
    return fixture.read_words()[0];
}

static void test_capture_rejections() {
    Fixture fixture;
    string cubin = compile_kernel("");
    Event* event;
    EXPECT_SUCCESS(cuEventCreate(&event, 0));
    auto expect_invalidation = [&](auto call) {
        Graph* graph;
        EXPECT_SUCCESS(cuStreamBeginCapture_v2(fixture.stream, CAPTURE_THREAD_LOCAL));
        EXPECT(call() == STREAM_CAPTURE_UNSUPPORTED);
        EXPECT(cuMemsetD8Async(fixture.buffer, 0, 4, fixture.stream) == STREAM_CAPTURE_INVALIDATED);
        EXPECT(cuStreamEndCapture(fixture.stream, &graph) == STREAM_CAPTURE_INVALIDATED);
    };
    void* pointer;
    Module* module;
    expect_invalidation([&] { return cuStreamSynchronize(fixture.stream); });
    expect_invalidation([&] { return cuMemAlloc_v2(&pointer, 16); });
    expect_invalidation([&] { return cuModuleLoadData(&module, cubin.data()); });
    expect_invalidation([&] { return cuEventSynchronize(event); });
}

static void test_deferred_copies() {
    Fixture fixture;
    unsigned *pinned, pageable = 1;
    Event* event;
    EXPECT_SUCCESS(cuEventCreate(&event, 0));
    EXPECT_SUCCESS(cuMemAllocHost_v2(reinterpret_cast<void**>(&pinned), 16));
    pinned[0] = 1;
    EXPECT_SUCCESS(cuMemcpyHtoDAsync_v2(fixture.buffer, pinned, 4, fixture.stream));
    EXPECT_SUCCESS(cuMemcpyHtoDAsync_v2(fixture.buffer + 1, &pageable, 4, fixture.stream));
    EXPECT_SUCCESS(cuMemcpyDtoHAsync_v2(pinned + 1, fixture.buffer, 8, fixture.stream));
    EXPECT_SUCCESS(cuEventRecord(event, fixture.stream));
    pinned[0] = pageable = 2;
    EXPECT(pinned[1] == 0);
    EXPECT_SUCCESS(cuEventSynchronize(event));
    EXPECT(pinned[1] == 2 && pinned[2] == 1);
}

static void test_allocations() {
    Fixture fixture;
    size_t free_bytes, total_bytes, size = size_t{6} << 30;
    char *memory, bytes[2];
    EXPECT_SUCCESS(cuMemAlloc_v2(reinterpret_cast<void**>(&memory), size));
    EXPECT_SUCCESS(cuMemGetInfo_v2(&free_bytes, &total_bytes));
    EXPECT(total_bytes - free_bytes == size + BUFFER_BYTES);
    EXPECT_SUCCESS(cuMemsetD8Async(memory + 3, 0, size - 4, fixture.stream));
    EXPECT_SUCCESS(cuMemcpyDtoHAsync_v2(bytes, memory + size - 2, 2, fixture.stream));
    EXPECT(!memcmp(bytes, "\0\xff", 2));
    EXPECT(cuMemcpyDtoHAsync_v2(bytes, memory + size - 1, 2, fixture.stream) == INVALID_VALUE);
    EXPECT_SUCCESS(cuMemFree_v2(memory));
    EXPECT(cuMemAlloc_v2(reinterpret_cast<void**>(&memory), total_bytes) == OUT_OF_MEMORY);
    std::thread([&] { EXPECT(cuMemGetInfo_v2(&free_bytes, &total_bytes) == INVALID_CONTEXT); }).join();
}

static void test_invalid_cubins() {
    Fixture fixture;
    Module* module;
    string cubin = compile_kernel("");
    cubin.back() ^= 1;
    EXPECT(cuModuleLoadData(&module, cubin.data()) == INVALID_IMAGE);
    EXPECT(cuModuleLoadData(&module, "\177ELF") == INVALID_IMAGE);
}

// The kernel runs until its module is recompiled with optimization.
static void test_recompilation() {
    Fixture fixture;
    Function* function =
        load_kernel("for (unsigned step = 0; step < 4096; step++) words[thread] += __shfl_xor_sync(-1, 1, 1);");
    fixture.write_words({0});
    unsigned launch_count = 0;
    for (time_t start = time(nullptr); time(nullptr) < start + 3;) {
        EXPECT_SUCCESS(fixture.launch_kernel(function, fixture.create_config()));
        EXPECT(fixture.read_words()[0] == ++launch_count * 4096);
    }
}

struct TestCase {
    const char *name, *environment, *expected_output;
    void (*run)();
};
#define CAPABILITY(value) "CUDA_SIMULATOR_CAPABILITY=" #value
#define FAULT(name) "CUDA_SIMULATOR_FAULT=" #name
#define FAULT_CASE(name, body, status, output) {name, "", output, [] { expect_fault(body, status); }}

static const TestCase TEST_CASES[] = {
    {"mma bf16", "", "", [] { EXPECT(is_mma_correct<Bf16>("mma_bf16")); }},
    {"mma f16", "", "", [] { EXPECT(is_mma_correct<F16>("mma_f16")); }},
    {"mma f16 on sm_75", CAPABILITY(75), "", [] { EXPECT(is_mma_correct<F16>("mma_f16")); }},
    {"gemm bf16", "", "",
     [] { EXPECT(is_gemm_correct<Bf16>(R_16BF, R_32F) && is_gemm_correct<Bf16>(R_16BF, R_16BF)); }},
    {"gemm f16", "", "", [] { EXPECT(is_gemm_correct<F16>(R_16F, R_32F) && is_gemm_correct<F16>(R_16F, R_16F)); }},
    {"gemm bf16 on sm_75", CAPABILITY(75), "requires sm_80", [] { EXPECT(!is_gemm_correct<Bf16>(R_16BF, R_32F)); }},
    {"arithmetic", "", "", test_arithmetic},
    {"block reduction", "", "", test_block_reduction},
    {"copy groups", "", "", test_copy_groups},
    {"graph replay", "", "", [] { EXPECT(replay_graph() == 22); }},
    {"deferred copies", "", "", test_deferred_copies},
    {"allocations", "", "", test_allocations},
    {"recompilation", "", "", test_recompilation},
    {"launch limits", CAPABILITY(86), "", test_launch_limits},
    {"capture rejections", "", "", test_capture_rejections},
    {"invalid cubins", "", "", test_invalid_cubins},
    {"no execution", "CUDA_SIMULATOR_EXECUTE=0", "", [] { EXPECT(run_kernel("words[0] = 1;")[0] == 0); }},
    {"log", "CUDA_SIMULATOR_LOG=/dev/stdout", "compile test_kernel\nlaunch test_kernel\ncopy_to_host 4096\n",
     [] { run_kernel(""); }},
    {"unused instructions on sm_70", CAPABILITY(70), "", [] { run_kernel(""); }},
    {"ldmatrix on sm_70", CAPABILITY(70), "requires sm_75",
     [] { EXPECT(compile_kernel("load_matrices(*vectors, shared, 0);").empty()); }},
    {"unknown opcode", "", "unknown PTX opcode brkpt", [] { EXPECT(compile_kernel("asm(\"brkpt;\");").empty()); }},
    {"injected mma fault", FAULT(mma), "", [] { EXPECT(!is_mma_correct<Bf16>("mma_bf16")); }},
    {"injected ldmatrix fault", FAULT(ldmatrix), "", [] { EXPECT(!is_mma_correct<Bf16>("mma_bf16")); }},
    {"injected gemm fault", FAULT(gemm), "", [] { EXPECT(!is_gemm_correct<Bf16>(R_16BF, R_32F)); }},
    {"injected graph fault", FAULT(graph), "", [] { EXPECT(replay_graph() == 20); }},
    FAULT_CASE("global overrun", "words[1024] = 0;", ILLEGAL_ADDRESS,
               "kernel test_kernel, block (0, 0, 0), thread 0: out-of-bounds"),
    FAULT_CASE("shared overrun", "shared_words[256] = 0;", ILLEGAL_ADDRESS, "offset 1024 of 1024 bytes"),
    FAULT_CASE("ldmatrix overrun", "load_matrices(*vectors, shared, 64);", ILLEGAL_ADDRESS, "out-of-bounds ldmatrix"),
    FAULT_CASE("cp.async overrun", "copy_async(shared, 64, 0, vectors, 0, 0);", ILLEGAL_ADDRESS,
               "out-of-bounds cp.async"),
    FAULT_CASE("misaligned load", "uint32_4 loaded = ((uint32_4*)(words + 1))[thread]; *shared = loaded;",
               MISALIGNED_ADDRESS, "16-byte"),
    FAULT_CASE("misaligned store", "((uint32_4*)(shared_words + 2))[thread] = *vectors;", MISALIGNED_ADDRESS,
               "16-byte"),
    FAULT_CASE("misaligned ldmatrix", "load_matrices(*vectors, (uint32_4*)(shared_words + 1), 0);", MISALIGNED_ADDRESS,
               "ldmatrix"),
    FAULT_CASE("misaligned cp.async", "copy_async(shared, 0, 0, (uint32_4*)(words + 1), 0, 0);", MISALIGNED_ADDRESS,
               "cp.async"),
    FAULT_CASE("exited lane", "if (thread != 40) __shfl_xor_sync(-1, 1, 1);", LAUNCH_FAILED, "1 have exited"),
    FAULT_CASE("deadlock", "if (thread != 3) __shfl_xor_sync(-1, 1, 1); __syncthreads();", LAUNCH_FAILED,
               "1 wait in __syncthreads"),
    FAULT_CASE("divergent barrier", "if (thread < 32) __syncthreads();\nelse __syncthreads();", LAUNCH_FAILED,
               "divergent barrier"),
    FAULT_CASE("division by zero", "words[0] = thread / value;", LAUNCH_FAILED, "division by zero"),
};

int main(int argument_count, char** arguments) {
    EXPECT(argument_count >= 2 && std::getline(std::ifstream(arguments[1]), prelude, '\0'));
    if (argument_count == 3) return TEST_CASES[atoi(arguments[2])].run(), 0;

    for (const char* name : {"CAPABILITY", "MEMORY_MIB", "EXECUTE", "LOG", "FAULT"})
        unsetenv((string("CUDA_SIMULATOR_") + name).c_str());
    setenv("SELF_TEST_EXECUTABLE", arguments[0], 1);
    setenv("SELF_TEST_PRELUDE", arguments[1], 1);
    int failure_count = 0;
    for (const TestCase& test : TEST_CASES) {
#ifdef __aarch64__
        if (!strcmp(test.name, "division by zero")) continue;  // AArch64 does not trap on it.
#endif
        string command = string(test.environment) + R"( "$SELF_TEST_EXECUTABLE" "$SELF_TEST_PRELUDE" )" +
                         std::to_string(&test - TEST_CASES);
        FILE* process = popen((command + " 2>&1").c_str(), "r");
        EXPECT(process);
        string output;
        for (int character; (character = fgetc(process)) != EOF;) output += character;
        if (pclose(process) == 0 && output.find(test.expected_output) != string::npos) continue;
        printf("FAILED: %s, with expected output `%s`\n%s\n", test.name, test.expected_output, output.c_str());
        failure_count++;
    }
    printf("%zu test cases, %d failed\n", std::size(TEST_CASES), failure_count);
    return failure_count != 0;
}
