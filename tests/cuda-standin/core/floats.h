// bf16 and TF32.
#pragma once
#include <cmath>
#include <cstdint>

namespace standin {

// Keeps `bits` bits of the mantissa, rounding to nearest even.
inline float round_mantissa(float value, int bits) {
    if (value != value) return NAN;
    uint32_t word = __builtin_bit_cast(uint32_t, value), dropped = 23 - bits;
    word += (1u << (dropped - 1)) - 1 + (word >> dropped & 1);
    return __builtin_bit_cast(float, word >> dropped << dropped);
}

struct Bf16 {
    uint16_t bits;

    Bf16(float value) : bits(__builtin_bit_cast(uint32_t, round_mantissa(value, 7)) >> 16) {}
    operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

}  // namespace standin
