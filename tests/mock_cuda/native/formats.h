// Floating-point formats narrower than float. All round to nearest, and all but TF32 break ties to even.
#pragma once

#include <cmath>

#include "common.h"

inline float from_half(u16 bits) { return std::bit_cast<_Float16>(bits); }

inline u16 to_half(float value) { return std::bit_cast<u16>(static_cast<_Float16>(value)); }

inline float from_bfloat(u16 bits) { return std::bit_cast<float>(u32{bits} << 16); }

inline u16 to_bfloat(float value) {
  u32 bits = std::bit_cast<u32>(value);
  u32 odd = bits >> 16 & 1;
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + odd) >> 16;
}

// TF32 is a float whose last 13 bits are ignored.
constexpr u32 TF32_BITS = 0xffffe000;

inline float to_tf32(float value) {
  u32 rounded = (std::bit_cast<u32>(value) + 0x1000) & TF32_BITS;
  return std::isnan(value) ? value : std::bit_cast<float>(rounded);
}

// An eight-bit format. Encoding saturates, since PTX has no other way.
struct Float8 {
  int mantissa_bits;
  int bias;
  int largest_code;
  bool has_infinity;  // as the code after the largest

  float decode(u8 code) const {
    float sign = code & 0x80 ? -1 : 1;
    int magnitude = code & 0x7f;
    if (magnitude > largest_code) return has_infinity && magnitude == largest_code + 1 ? sign * INFINITY : NAN;
    int exponent = magnitude >> mantissa_bits;
    int mantissa = magnitude % (1 << mantissa_bits);
    if (exponent == 0) return sign * ldexpf(mantissa, 1 - bias - mantissa_bits);
    return sign * ldexpf(mantissa + (1 << mantissa_bits), exponent - bias - mantissa_bits);
  }

  u8 encode(float value) const {
    if (std::isnan(value)) return 0x7f;
    float size = fminf(fabsf(value), decode(largest_code));
    float smallest_normal = ldexpf(1, 1 - bias);
    int exponent = ilogbf(fmaxf(size, smallest_normal));
    int steps = nearbyintf(ldexpf(size, mantissa_bits - exponent));  // its leading 1 carries into the exponent
    int magnitude = ((exponent + bias - 1) << mantissa_bits) + steps;
    return std::signbit(value) ? magnitude | 0x80 : magnitude;
  }
};

constexpr Float8 E4M3{.mantissa_bits = 3, .bias = 7, .largest_code = 0x7e, .has_infinity = false};
constexpr Float8 E5M2{.mantissa_bits = 2, .bias = 15, .largest_code = 0x7b, .has_infinity = true};
