// The PTX instructions that involve a single thread's registers.
#include "float16.h"
#include "runtime.h"

namespace simulator::ptx {

static float flush_subnormal(float value) { return std::fabs(value) < 0x1p-126f ? std::copysign(0.f, value) : value; }

// Computes `a * b + c` on both halves, with a single rounding.
template <class Format>
static unsigned multiply_add_pairs(unsigned a, unsigned b, unsigned c) {
    auto compute_half = [&](unsigned shift) -> unsigned {
        double product = double{Format::decode(a >> shift)} * Format::decode(b >> shift);
        return Format::encode(round_to_odd(product + Format::decode(c >> shift)));
    };
    return compute_half(0) | compute_half(16) << 16;
}

constexpr unsigned F16_ONES = 0x3c003c00, SIGN_BITS = 0x80008000;

void ex2_approx_ftz_f32(float& d, float a) { d = flush_subnormal(std::exp2(a)); }

void cvt_f32_f16(float& d, unsigned short a) { d = F16::decode(a); }
void cvt_rn_f16_f32(unsigned short& d, float a) { d = F16::encode(a); }
void cvt_rn_f16x2_f32(unsigned& d, float high, float low) { d = unsigned{F16::encode(high)} << 16 | F16::encode(low); }
void cvt_rn_bf16x2_f32(unsigned& d, float high, float low) {
    d = unsigned{Bf16::encode(high)} << 16 | Bf16::encode(low);
}

void sub_f16x2(unsigned& d, unsigned a, unsigned b) { d = multiply_add_pairs<F16>(a, F16_ONES, b ^ SIGN_BITS); }
void fma_rn_bf16x2(unsigned& d, unsigned a, unsigned b, unsigned c) { d = multiply_add_pairs<Bf16>(a, b, c); }

}  // namespace simulator::ptx
