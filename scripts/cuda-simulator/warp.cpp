// Warp collectives and asynchronous copies, with the fragment layouts of the PTX manual.
#include "driver.h"
#include "float16.h"

namespace simulator {

static void check_full_mask(const char* name, unsigned mask) {
    if (mask != ~0u) raise_fault(ILLEGAL_INSTRUCTION, "%s has mask %#x, and only full masks are simulated", name, mask);
}

void synchronize_warp(unsigned mask) {
    check_full_mask("__syncwarp", mask);
    join_collective("__syncwarp", [](void* const*) {}, nullptr);
}

unsigned shuffle_word(Shuffle mode, unsigned mask, unsigned word, unsigned operand, unsigned width) {
    struct Operands {
        unsigned word, source_lane, result;
    };
    check_full_mask("a shuffle", mask);
    unsigned lane = thread_index.x % WARP_SIZE, first = lane & ~(width - 1), source_lane = lane;
    operand %= WARP_SIZE;
    if (mode == Shuffle::index) source_lane = first + (operand & (width - 1));
    if (mode == Shuffle::butterfly && (lane ^ operand) < first + width) source_lane = lane ^ operand;
    if (mode == Shuffle::up && lane >= first + operand) source_lane = lane - operand;
    if (mode == Shuffle::down && lane + operand < first + width) source_lane = lane + operand;
    Operands operands = {word, source_lane % WARP_SIZE, 0};
    join_collective(
        "a shuffle",
        [](void* const* lanes) {
            for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
                auto* operands = static_cast<Operands*>(lanes[lane]);
                operands->result = static_cast<Operands*>(lanes[operands->source_lane])->word;
            }
        },
        &operands);
    return operands.result;
}

unsigned collect_ballot(unsigned mask, bool predicate) {
    check_full_mask("a vote", mask);
    unsigned word = predicate;
    join_collective(
        "a vote",
        [](void* const* lanes) {
            unsigned ballot = 0;
            for (unsigned lane = 0; lane < WARP_SIZE; lane++) ballot |= *static_cast<unsigned*>(lanes[lane]) << lane;
            for (unsigned lane = 0; lane < WARP_SIZE; lane++) *static_cast<unsigned*>(lanes[lane]) = ballot;
        },
        &word);
    return word;
}

struct MmaOperands {
    unsigned a[4], b[2];
    float sums[4];
};

// With group = lane / 4 and pair = lane % 4 * 2, each register holds two consecutive values along k or n:
//   a[i]    is row group + i % 2 * 8, from k = pair + i / 2 * 8
//   b[i]    is column group, from k = pair + i * 8
//   sums[i] is row group + i / 2 * 8, column pair + i % 2
template <class Format, unsigned K>
static void compute_mma(void* const* lanes) {
    float a[16][K];
    FloatVector b[K], sums[16];
    auto* b_values = reinterpret_cast<float (*)[8]>(b);
    auto* sum_values = reinterpret_cast<float (*)[8]>(sums);
    bool is_faulty = settings.injected_fault == InjectedFault::mma;
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        auto& operands = *static_cast<MmaOperands*>(lanes[lane]);
        unsigned group = lane / 4, pair = lane % 4 * 2;
        if (is_faulty) std::swap(operands.a[1], operands.a[K == 16 ? 2 : 0]);
#pragma GCC unroll 4
        for (unsigned index = 0; index < K / 4; index++) {
            float* values = &a[group + index % 2 * 8][pair + index / 2 * 8];
            values[0] = Format::decode(operands.a[index]);
            values[1] = Format::decode(operands.a[index] >> 16);
        }
#pragma GCC unroll 2
        for (unsigned index = 0; index < K / 8; index++) {
            b_values[pair + index * 8][group] = Format::decode(operands.b[index]);
            b_values[pair + index * 8 + 1][group] = Format::decode(operands.b[index] >> 16);
        }
        memcpy(&sum_values[group][pair], operands.sums, 8);
        memcpy(&sum_values[group + 8][pair], operands.sums + 2, 8);
    }
    for (unsigned row = 0; row < 16; row++) {
        FloatVector sum = sums[row];
#pragma GCC unroll 16
        for (unsigned k = 0; k < K; k++) sum += a[row][k] * b[k];
        sums[row] = sum;
    }
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        float* results = static_cast<MmaOperands*>(lanes[lane])->sums;
        memcpy(results, &sum_values[lane / 4][lane % 4 * 2], 8);
        memcpy(results + 2, &sum_values[lane / 4 + 8][lane % 4 * 2], 8);
    }
}

template <class Format, unsigned K>
static void run_mma(float& d0, float& d1, float& d2, float& d3, MmaOperands&& operands) {
    join_collective("mma", compute_mma<Format, K>, &operands);
    d0 = operands.sums[0], d1 = operands.sums[1], d2 = operands.sums[2], d3 = operands.sums[3];
}

struct LoadOperands {
    const uint16_t* row;
    unsigned results[4];
};

// Lanes 8m to 8m + 7 supply the rows of matrix m. A lane receives row lane / 4, from column lane % 4 * 2.
template <bool is_transposed>
static void compute_load(void* const* lanes) {
    const uint16_t* rows[WARP_SIZE];
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) rows[lane] = static_cast<LoadOperands*>(lanes[lane])->row;
    bool transposes = is_transposed != (settings.injected_fault == InjectedFault::ldmatrix);
    for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
        unsigned* results = static_cast<LoadOperands*>(lanes[lane])->results;
        unsigned group = lane / 4, pair = lane % 4 * 2;
#pragma GCC unroll 4
        for (unsigned matrix = 0; matrix < 4; matrix++) {
            const uint16_t* const* matrix_rows = rows + matrix * 8;
            if (transposes)
                results[matrix] = matrix_rows[pair][group] | unsigned{matrix_rows[pair + 1][group]} << 16;
            else
                memcpy(&results[matrix], matrix_rows[group] + pair, 4);
        }
    }
}

template <bool is_transposed>
static void run_load(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3, unsigned address) {
    LoadOperands operands = {reinterpret_cast<uint16_t*>(resolve_shared_address("ldmatrix", address, 16)), {}};
    join_collective(is_transposed ? "ldmatrix.trans" : "ldmatrix", compute_load<is_transposed>, &operands);
    d0 = operands.results[0], d1 = operands.results[1], d2 = operands.results[2], d3 = operands.results[3];
}

struct PendingCopy {
    unsigned char bytes[16], *destination;
    unsigned size, group;
};
struct CopyQueue {
    std::vector<PendingCopy> copies;
    unsigned committed_count;
};
static CopyQueue* const copy_queues = new CopyQueue[MAX_THREAD_COUNT]();

void discard_pending_copies(unsigned thread) {
    copy_queues[thread].copies.clear();
    copy_queues[thread].committed_count = 0;
}

// The destination is undefined until the matching wait, so it holds NaN: both an early read and an early overwrite
// show.
static void start_copy(unsigned address, const void* source, unsigned size, unsigned source_size) {
    if (source_size == ~0u) source_size = size;
    if (source_size > size)
        raise_fault(ILLEGAL_INSTRUCTION, "cp.async has source size %u above size %u", source_size, size);
    if (reinterpret_cast<uintptr_t>(source) & (size - 1))
        raise_fault(MISALIGNED_ADDRESS, "misaligned cp.async source %p", source);
    CopyQueue& queue = copy_queues[thread_index.x];
    PendingCopy copy = {{}, resolve_shared_address("cp.async", address, size), size, queue.committed_count};
    memcpy(copy.bytes, source, source_size);
    memset(copy.destination, 0xff, size);
    queue.copies.push_back(copy);
}

namespace ptx {

#define DEFINE_MMA(type, Format)                                                                                     \
    void mma_sync_aligned_m16n8k16_row_col_f32_##type##_##type##_f32(                                                \
        float& d0, float& d1, float& d2, float& d3, unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, \
        unsigned b1, float c0, float c1, float c2, float c3) {                                                       \
        run_mma<Format, 16>(d0, d1, d2, d3, {{a0, a1, a2, a3}, {b0, b1}, {c0, c1, c2, c3}});                         \
    }                                                                                                                \
    void mma_sync_aligned_m16n8k8_row_col_f32_##type##_##type##_f32(float& d0, float& d1, float& d2, float& d3,      \
                                                                    unsigned a0, unsigned a1, unsigned b0, float c0, \
                                                                    float c1, float c2, float c3) {                  \
        run_mma<Format, 8>(d0, d1, d2, d3, {{a0, a1}, {b0}, {c0, c1, c2, c3}});                                      \
    }
DEFINE_MMA(f16, F16)
DEFINE_MMA(bf16, Bf16)

void ldmatrix_sync_aligned_m8n8_x4_shared_b16(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3,
                                              unsigned address) {
    run_load<false>(d0, d1, d2, d3, address);
}

void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3,
                                                    unsigned address) {
    run_load<true>(d0, d1, d2, d3, address);
}

void cp_async_cg_shared_global(unsigned address, const void* source, unsigned size, unsigned source_size) {
    if (size != 16) raise_fault(ILLEGAL_INSTRUCTION, "cp.async.cg has size %u, expected 16", size);
    start_copy(address, source, size, source_size);
}

void cp_async_commit_group() { copy_queues[thread_index.x].committed_count++; }

void cp_async_wait_group(unsigned pending_count) {
    auto& [copies, committed_count] = copy_queues[thread_index.x];
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group + pending_count < committed_count; ++copy)
        memcpy(copy->destination, copy->bytes, copy->size);
    copies.erase(copies.begin(), copy);
}

}  // namespace ptx
}  // namespace simulator
