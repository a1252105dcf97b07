// Conversions between f32 and the two 16-bit formats. All round to nearest, with ties to even.
#pragma once
#include <bit>
#include <cmath>
#include <cstdint>

namespace simulator {

#ifdef __aarch64__
using NativeF16 = __fp16;
#else
using NativeF16 = _Float16;
#endif

struct F16 {
    static float decode(uint16_t bits) { return std::bit_cast<NativeF16>(bits); }
    static uint16_t encode(float value) { return std::bit_cast<uint16_t>(static_cast<NativeF16>(value)); }
};

struct Bf16 {
    static float decode(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
    static uint16_t encode(float value) {
        uint32_t bits = std::bit_cast<uint32_t>(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// Rounds `value` to f32 with round-to-odd, so that a second rounding to 16 bits equals a single one.
inline float round_to_odd(double value) {
    float rounded = value;
    if (rounded == value || value != value) return rounded;
    uint32_t truncated = std::bit_cast<uint32_t>(rounded) - (std::fabs(rounded) > std::fabs(value));
    return std::bit_cast<float>(truncated | 1);
}

using FloatVector = float __attribute__((vector_size(32)));

}  // namespace simulator
