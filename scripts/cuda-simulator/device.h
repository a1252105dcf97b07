// The CUDA C++ built-ins, for g++. It precedes every kernel, so it includes no standard header.
#include "runtime.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define SIMULATOR_INLINE inline __attribute__((always_inline))

using size_t = decltype(sizeof 0);
using uint3 = simulator::Dim3;
SIMULATOR_INLINE uint3 make_uint3(unsigned x, unsigned y, unsigned z) { return {x, y, z}; }

#define threadIdx simulator::thread_index
#define blockIdx simulator::block_index
#define blockDim simulator::block_size
#define gridDim simulator::grid_size
constexpr int warpSize = 32;

#define __syncthreads() simulator::synchronize_block(__LINE__)
inline void __syncwarp(unsigned mask = ~0u) { simulator::synchronize_warp(mask); }
inline void __threadfence() {}
inline size_t __cvta_generic_to_shared(const void* pointer) { return simulator::get_shared_address(pointer); }

#define SIMULATOR_SHUFFLE(name, mode)                                                                   \
    template <class T>                                                                                  \
    T name(unsigned mask, T value, unsigned operand, unsigned width = 32) {                             \
        static_assert(sizeof value <= 4, "the simulator shuffles values of at most 32 bits");           \
        union {                                                                                         \
            unsigned word;                                                                              \
            T value;                                                                                    \
        } bits = {0};                                                                                   \
        bits.value = value;                                                                             \
        bits.word = simulator::shuffle_word(simulator::Shuffle::mode, mask, bits.word, operand, width); \
        return bits.value;                                                                              \
    }
SIMULATOR_SHUFFLE(__shfl_sync, index)
SIMULATOR_SHUFFLE(__shfl_xor_sync, butterfly)
SIMULATOR_SHUFFLE(__shfl_up_sync, up)
SIMULATOR_SHUFFLE(__shfl_down_sync, down)
inline unsigned __ballot_sync(unsigned mask, bool predicate) { return simulator::collect_ballot(mask, predicate); }
inline int __any_sync(unsigned mask, bool predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, bool predicate) { return __ballot_sync(mask, !predicate) == 0; }

// As in CUDA, mixed signedness compares as unsigned, and a floating-point NaN operand is ignored.
#define SIMULATOR_MIN_MAX(Result, Left, Right) \
    inline Result min(Left a, Right b) {       \
        Result x = a, y = b;                   \
        return x < y || y != y ? x : y;        \
    }                                          \
    inline Result max(Left a, Right b) {       \
        Result x = a, y = b;                   \
        return x > y || y != y ? x : y;        \
    }
SIMULATOR_MIN_MAX(int, int, int)
SIMULATOR_MIN_MAX(unsigned, unsigned, unsigned)
SIMULATOR_MIN_MAX(unsigned, int, unsigned)
SIMULATOR_MIN_MAX(unsigned, unsigned, int)
SIMULATOR_MIN_MAX(long long, long long, long long)
SIMULATOR_MIN_MAX(unsigned long long, unsigned long long, unsigned long long)
SIMULATOR_MIN_MAX(float, float, float)

#define SIMULATOR_MATH(name) \
    inline float name(float value) { return __builtin_##name##f(value); }
SIMULATOR_MATH(exp)
SIMULATOR_MATH(exp2)
SIMULATOR_MATH(expm1)
SIMULATOR_MATH(log)
SIMULATOR_MATH(log2)
SIMULATOR_MATH(log1p)
SIMULATOR_MATH(erf)
SIMULATOR_MATH(sqrt)
SIMULATOR_MATH(sin)
SIMULATOR_MATH(cos)
SIMULATOR_MATH(tan)
SIMULATOR_MATH(tanh)
SIMULATOR_MATH(floor)
SIMULATOR_MATH(ceil)
SIMULATOR_MATH(trunc)
SIMULATOR_MATH(rint)
SIMULATOR_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float powf(float base, float exponent) { return __builtin_powf(base, exponent); }
inline float rsqrt(float value) { return 1 / sqrt(value); }
inline float abs(float value) { return __builtin_fabsf(value); }
inline int abs(int value) { return value < 0 ? -value : value; }
inline bool isnan(float value) { return value != value; }
inline bool isinf(float value) { return __builtin_isinf(value); }

inline float __expf(float value) { return exp(value); }
inline float __logf(float value) { return log(value); }
inline float __sinf(float value) { return sin(value); }
inline float __cosf(float value) { return cos(value); }
inline float __tanhf(float value) { return tanh(value); }
inline float __powf(float base, float exponent) { return powf(base, exponent); }
inline float __fdividef(float dividend, float divisor) { return dividend / divisor; }
inline float __frcp_rn(float value) { return 1 / value; }
inline float __fsqrt_rn(float value) { return sqrt(value); }
inline float __frsqrt_rn(float value) { return rsqrt(value); }

inline int __popc(unsigned word) { return __builtin_popcount(word); }
inline int __clz(unsigned word) { return word ? __builtin_clz(word) : 32; }
inline int __ffs(unsigned word) { return __builtin_ffs(word); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }

// A thread is never preempted, so a plain update is atomic.
#define SIMULATOR_ATOMIC(name, update)          \
    template <class T, class Operand>           \
    T name(T* address, Operand operand) {       \
        T previous = *address, value = operand; \
        *address = update;                      \
        return previous;                        \
    }
SIMULATOR_ATOMIC(atomicAdd, previous + value)
SIMULATOR_ATOMIC(atomicSub, previous - value)
SIMULATOR_ATOMIC(atomicMin, min(previous, value))
SIMULATOR_ATOMIC(atomicMax, max(previous, value))
SIMULATOR_ATOMIC(atomicAnd, previous& value)
SIMULATOR_ATOMIC(atomicOr, previous | value)
SIMULATOR_ATOMIC(atomicExch, value)

namespace simulator {

// Derives the `KernelDescriptor` of `kernel` from its parameter types.
template <auto kernel>
struct KernelAdapter;
template <class... Parameters, void (*kernel)(Parameters...)>
struct KernelAdapter<kernel> {
    template <unsigned... indexes>
    static void invoke(void* const* parameters) {
        kernel(*static_cast<Parameters*>(parameters[indexes])...);
    }
    static constexpr unsigned count = sizeof...(Parameters), sizes[] = {sizeof(Parameters)..., 0};
    static constexpr KernelDescriptor descriptor = {invoke<__integer_pack(count)...>, count, sizes};
};

}  // namespace simulator
