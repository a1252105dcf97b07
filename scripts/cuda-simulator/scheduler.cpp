// Runs a grid one block at a time, with each CUDA thread as a fiber, and converts signals in kernels to faults.
//
// The run queue is a stack, so a warp runs up to a block barrier before the next warp starts. The order of warps
// alternates between blocks, which exposes a missing barrier in either direction.
#include <setjmp.h>
#include <signal.h>

#include <cstdarg>

#include "driver.h"

// Saves the callee-saved registers and the stack pointer to `*saved`, and resumes the fiber whose stack pointer is
// `next`.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void** saved, void* next);

#if defined(__x86_64__)
// Six registers, the return address, and a word that aligns the stack as a call would.
constexpr size_t FRAME_WORD_COUNT = 8, RETURN_ADDRESS_INDEX = 6;
asm(R"(.pushsection .text
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
.popsection)");
#elif defined(__aarch64__)
constexpr size_t FRAME_WORD_COUNT = 20, RETURN_ADDRESS_INDEX = 11;
asm(R"(.pushsection .text
.balign 4
switch_fiber:
    sub sp, sp, #160
    stp x19, x20, [sp]; stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32]; stp x25, x26, [sp, #48]
    stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
    stp d8, d9, [sp, #96]; stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
    mov x2, sp; str x2, [x0]; mov sp, x1
    ldp x19, x20, [sp]; ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32]; ldp x25, x26, [sp, #48]
    ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
    ldp d8, d9, [sp, #96]; ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
    add sp, sp, #160
    ret
.popsection)");
#else
#error "The CUDA simulator supports x86-64 and AArch64"
#endif

namespace simulator {

Dim3 thread_index, block_index, block_size, grid_size;
unsigned char* shared_memory;

struct Warp {
    unsigned live_count, arrived_count;
    const char* collective_name;
    Collective collective;
    void* operands[WARP_SIZE];
};

constexpr size_t STACK_BYTES = 512 << 10, SHARED_REGION_BYTES = 256 << 10;
static const Grid* current_grid;
static Warp warps[MAX_THREAD_COUNT / WARP_SIZE];
static char* stacks[MAX_THREAD_COUNT];
// Null for a thread that has not started.
static void* stack_pointers[MAX_THREAD_COUNT];
static void* host_stack_pointer;
static unsigned run_queue[MAX_THREAD_COUNT], runnable_count;
static unsigned live_thread_count, barrier_arrived_count, barrier_line;
static bool is_at_barrier[MAX_THREAD_COUNT], is_warp_order_reversed;

static jmp_buf fault_handler;
static Status fault_status;
static char fault_cause[512];
static std::atomic<pthread_t> executing_thread;
static struct sigaction previous_actions[NSIG];

void raise_fault(Status status, const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault_cause, sizeof fault_cause, format, arguments);
    va_end(arguments);
    fault_status = status;
    _longjmp(fault_handler, 1);
}

static void handle_signal(int number, siginfo_t* info, void* context) {
    if (executing_thread != pthread_self()) {
        const struct sigaction& previous = previous_actions[number];
        if (previous.sa_handler == SIG_DFL || previous.sa_handler == SIG_IGN) {
            sigaction(number, &previous, nullptr);
            raise(number);
        } else if (previous.sa_flags & SA_SIGINFO) {
            previous.sa_sigaction(number, info, context);
        } else {
            previous.sa_handler(number);
        }
        return;
    }
    if (number == SIGFPE) raise_fault(LAUNCH_FAILED, "integer division by zero");
    size_t shared_offset = static_cast<unsigned char*>(info->si_addr) - shared_memory;
    if (shared_offset < 1 << 20)
        raise_fault(ILLEGAL_ADDRESS, "out-of-bounds access at offset %zu of %u bytes of shared memory", shared_offset,
                    current_grid->shared_bytes);
    raise_fault(ILLEGAL_ADDRESS, "out-of-bounds access at address %p", info->si_addr);
}

static void install_signal_handlers() {
    struct sigaction action = {};
    action.sa_sigaction = handle_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (int number : {SIGSEGV, SIGBUS, SIGFPE}) sigaction(number, &action, &previous_actions[number]);
}

// Makes the threads that are at the barrier runnable.
static void release_barrier() {
    unsigned warp_count = (block_size.x + WARP_SIZE - 1) / WARP_SIZE;
    for (unsigned position = 0; position < warp_count; position++) {
        unsigned first = (is_warp_order_reversed ? position : warp_count - 1 - position) * WARP_SIZE;
        for (unsigned thread = std::min(first + WARP_SIZE, block_size.x); thread-- > first;) {
            if (is_at_barrier[thread]) run_queue[runnable_count++] = thread;
            is_at_barrier[thread] = false;
        }
    }
    barrier_arrived_count = 0;
}

[[noreturn]] static void report_deadlock() {
    const Warp* warp = warps;
    while (warp->arrived_count == 0) warp++;
    raise_fault(
        LAUNCH_FAILED,
        "deadlock: %u lanes of warp %td wait in %s, %u have exited or do not exist, and %u wait in __syncthreads",
        warp->arrived_count, warp - warps, warp->collective_name, WARP_SIZE - warp->live_count,
        warp->live_count - warp->arrived_count);
}

// Selects the next thread to run. As on sm_70 and later, threads that have exited count as arrived at a barrier.
static unsigned pop_runnable_thread() {
    if (runnable_count == 0) {
        if (barrier_arrived_count != live_thread_count) report_deadlock();
        release_barrier();
    }
    return thread_index.x = run_queue[--runnable_count];
}

// A thread that has not started reuses the stack of one that has exited, which avoids a switch.
[[noreturn]] static void run_fiber() {
    void* discarded;
    for (;;) {
        discard_pending_copies(thread_index.x);
        current_grid->kernel->invoke(current_grid->parameters);
        warps[thread_index.x / WARP_SIZE].live_count--;
        if (--live_thread_count == 0) switch_fiber(&discarded, host_stack_pointer);
        if (void* next = stack_pointers[pop_runnable_thread()]) switch_fiber(&discarded, next);
    }
}

static void* create_initial_frame(unsigned thread) {
    if (!stacks[thread] && !(stacks[thread] = map_guarded_pages(STACK_BYTES)))
        raise_fault(LAUNCH_FAILED, "cannot map a stack: %m");
    // The offset spreads the stacks over the sets of the CPU's caches.
    void** frame = reinterpret_cast<void**>(stacks[thread] + STACK_BYTES - thread % 64 * 320) - FRAME_WORD_COUNT;
    frame[RETURN_ADDRESS_INDEX] = reinterpret_cast<void*>(run_fiber);
    return frame;
}

static inline void suspend_thread() {
    unsigned current = thread_index.x, next = pop_runnable_thread();
    if (next == current) return;
    switch_fiber(&stack_pointers[current], stack_pointers[next] ? stack_pointers[next] : create_initial_frame(next));
}

void synchronize_block(unsigned source_line) {
    if (barrier_arrived_count++ && source_line != barrier_line)
        raise_fault(LAUNCH_FAILED, "divergent barrier: threads wait in __syncthreads on lines %u and %u", barrier_line,
                    source_line);
    barrier_line = source_line;
    is_at_barrier[thread_index.x] = true;
    suspend_thread();
}

void join_collective(const char* name, Collective collective, void* operands) {
    unsigned thread = thread_index.x, lane = thread % WARP_SIZE;
    Warp& warp = warps[thread / WARP_SIZE];
    if (warp.arrived_count && warp.collective != collective)
        raise_fault(LAUNCH_FAILED, "divergent warp: lanes wait in %s and in %s", warp.collective_name, name);
    warp.collective = collective;
    warp.collective_name = name;
    warp.operands[lane] = operands;
    if (++warp.arrived_count < WARP_SIZE) return suspend_thread();
    collective(warp.operands);
    warp.arrived_count = 0;
    unsigned* queue = run_queue + runnable_count;
    for (unsigned index = 0; index < WARP_SIZE - 1; index++)
        queue[index] = thread - lane + (lane + 31 - index) % WARP_SIZE;
    runnable_count += WARP_SIZE - 1;
}

unsigned get_shared_address(const void* pointer) {
    size_t offset = static_cast<const unsigned char*>(pointer) - shared_memory;
    return std::min<size_t>(offset, 1u << 31);
}

unsigned char* resolve_shared_address(const char* instruction, unsigned address, unsigned size) {
    if (size_t{address} + size > current_grid->shared_bytes)
        raise_fault(ILLEGAL_ADDRESS, "out-of-bounds %s at offset %u of %u bytes of shared memory", instruction, address,
                    current_grid->shared_bytes);
    if (address & (size - 1))
        raise_fault(MISALIGNED_ADDRESS, "misaligned %s at shared-memory offset %u", instruction, address);
    return shared_memory + address;
}

static void run_block() {
    unsigned thread_count = block_size.x;
    memset(shared_memory, 0xff, current_grid->shared_bytes);
    for (unsigned first = 0; first < thread_count; first += WARP_SIZE) {
        warps[first / WARP_SIZE].live_count = std::min(WARP_SIZE, thread_count - first);
        warps[first / WARP_SIZE].arrived_count = 0;
    }
    std::fill_n(stack_pointers, thread_count, nullptr);
    std::fill_n(is_at_barrier, thread_count, true);
    live_thread_count = barrier_arrived_count = thread_count;
    runnable_count = 0;
    is_warp_order_reversed = (block_index.x + block_index.y + block_index.z) % 2;
    switch_fiber(&host_stack_pointer, create_initial_frame(pop_runnable_thread()));
}

Status run_grid(const Grid& grid) {
    static char* const shared_region = (install_signal_handlers(), map_guarded_pages(SHARED_REGION_BYTES));
    if (!shared_region) return report_error(OUT_OF_MEMORY, "cannot map shared memory");
    shared_memory =
        reinterpret_cast<unsigned char*>(shared_region) + SHARED_REGION_BYTES - (grid.shared_bytes + 15) / 16 * 16;
    current_grid = &grid;
    grid_size = grid.size;
    block_size = {grid.thread_count, 1, 1};
    if (_setjmp(fault_handler)) {
        executing_thread = 0;
        return report_error(fault_status, "kernel %s, block (%u, %u, %u), thread %u: %s", grid.kernel_name,
                            block_index.x, block_index.y, block_index.z, thread_index.x, fault_cause);
    }
    executing_thread = pthread_self();
    for (block_index.z = 0; block_index.z < grid_size.z; block_index.z++)
        for (block_index.y = 0; block_index.y < grid_size.y; block_index.y++)
            for (block_index.x = 0; block_index.x < grid_size.x; block_index.x++) run_block();
    executing_thread = 0;
    return SUCCESS;
}

}  // namespace simulator

// The start of the record that -fsanitize=alignment passes to its handler.
struct AlignmentCheck {
    const char* file;
    unsigned line, column;
    const void* type;
    unsigned char log_alignment;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* record, void* address) {
    auto* check = static_cast<const AlignmentCheck*>(record);
    simulator::raise_fault(MISALIGNED_ADDRESS, "misaligned access at address %p on line %u, expected %u-byte alignment",
                           address, check->line, 1u << check->log_alignment);
}
