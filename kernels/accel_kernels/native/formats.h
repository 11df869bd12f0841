// Rows of any element type that a tensor or a pool may have, to float32 and back.
#pragma once

#include "native/simd.h"
#include "xla/ffi/api/c_api.h"

// A float with EXPONENT and FRACTION bits and a sign, from the low bits of each lane. Not its infinities or NaNs.
template <int EXPONENT, int FRACTION>
INLINE Floats widen_finite(Words code) {
  constexpr uint32_t BIAS = (1 << (EXPONENT - 1)) - 1, SIGN = 1 << (EXPONENT + FRACTION);
  Words size = code & (SIGN - 1);
  // Subnormals go through an integer, since XLA's threads read float32 subnormals as zero.
  Floats small = __builtin_convertvector(bit_cast<Ints>(size), Floats) * (1.0f / (1 << (BIAS - 1 + FRACTION)));
  Words normal = (size << (23 - FRACTION)) + ((127 - BIAS) << 23);
  Words bits = size < (1 << FRACTION) ? bit_cast<Words>(small) : normal;
  return bit_cast<Floats>(bits | (code & SIGN) << (31 - EXPONENT - FRACTION));
}

// The reverse: to nearest, ties to even. Sizes whose code would pass `overflow` get it, and NaN gets all ones.
template <int EXPONENT, int FRACTION>
INLINE Words narrow(Floats x, uint32_t overflow) {
  constexpr uint32_t BIAS = (1 << (EXPONENT - 1)) - 1, SIGN = 1 << (EXPONENT + FRACTION), CUT = 23 - FRACTION;
  Words size = bit_cast<Words>(x) & 0x7FFFFFFF;
  Words code = ((size + ((1 << (CUT - 1)) - 1) + (size >> CUT & 1)) >> CUT) - ((127 - BIAS) << FRACTION);
  if constexpr (EXPONENT < 8) {
    Words rounder = Words{} + ((128 - BIAS + CUT) << 23);  // its last place is the subnormals'
    Words small = bit_cast<Words>(bit_cast<Floats>(size) + bit_cast<Floats>(rounder)) - rounder;
    code = size < ((128 - BIAS) << 23) ? small : code;
  }
  code = size > 0x7F800000 ? Words{} + (SIGN - 1) : code > overflow ? Words{} + overflow : code;
  return code | (bit_cast<Words>(x) >> (31 - EXPONENT - FRACTION) & SIGN);
}

INLINE Floats widen_half(const void* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load<__m256i>(from));
#elif defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#elif defined(__aarch64__)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  Words code = __builtin_convertvector(load<Shorts>(from), Words);
  Floats finite = widen_finite<5, 10>(code);
  return (code & 0x7C00) == 0x7C00 ? bit_cast<Floats>(bit_cast<Words>(finite) | 0x7F800000) : finite;
#endif
}

using Bytes = uint8_t __attribute__((vector_size(LANES)));
using SignedBytes = int8_t __attribute__((vector_size(LANES)));

// On a CPU, bfloat16 and fp8 arrive either as themselves or as unsigned integers of their size.
inline int element_bytes(XLA_FFI_DataType type) {
  switch (type) {
    case XLA_FFI_DataType_F16: case XLA_FFI_DataType_BF16: case XLA_FFI_DataType_U16: return 2;
    case XLA_FFI_DataType_S8: case XLA_FFI_DataType_F8E4M3FN: case XLA_FFI_DataType_U8: return 1;
    default: return 4;
  }
}

INLINE Floats load_as(XLA_FFI_DataType type, const void* from) {
  switch (type) {
    case XLA_FFI_DataType_F16:
      return widen_half(from);
    case XLA_FFI_DataType_BF16: case XLA_FFI_DataType_U16:
      return bit_cast<Floats>(__builtin_convertvector(load<Shorts>(from), Words) << 16);
    case XLA_FFI_DataType_S8:
      return __builtin_convertvector(__builtin_convertvector(load<SignedBytes>(from), Ints), Floats);
    case XLA_FFI_DataType_F8E4M3FN: case XLA_FFI_DataType_U8: {
      Words code = __builtin_convertvector(load<Bytes>(from), Words);
      return (code & 0x7F) == 0x7F ? splat(NAN) : widen_finite<4, 3>(code);
    }
    default:
      return load(from);
  }
}

// The 8-bit types saturate.
INLINE void store_as(XLA_FFI_DataType type, void* to, Floats x) {
  switch (type) {
    case XLA_FFI_DataType_F16:
      return store(to, __builtin_convertvector((narrow<5, 10>(x, 0x7C00)), Shorts));
    case XLA_FFI_DataType_BF16: case XLA_FFI_DataType_U16:
      return store(to, __builtin_convertvector((narrow<8, 7>(x, 0x7F80)), Shorts));
    case XLA_FFI_DataType_S8:
      x = x < -128.0f ? splat(-128) : x > 127.0f ? splat(127) : x == x ? x : Floats{};
      return store(to, __builtin_convertvector(bit_cast<Words>(x + 12582912.0f), Bytes));  // rounds, as in `exp`
    case XLA_FFI_DataType_F8E4M3FN: case XLA_FFI_DataType_U8:
      return store(to, __builtin_convertvector((narrow<4, 3>(x, 0x7E)), Bytes));
    default:
      return store(to, x);
  }
}

// Writes whole vectors to `to`, with zeros after the `count` elements.
inline void read_row(XLA_FFI_DataType type, const char* from, int count, float* to) {
  int bytes = element_bytes(type), i = 0;
  for (; i + LANES <= count; i += LANES) store(to + i, load_as(type, from + i * bytes));
  if (i < count) {
    char rest[sizeof(Floats)] = {};
    std::memcpy(rest, from + i * bytes, (count - i) * bytes);
    store(to + i, load_as(type, rest));
  }
}

// Reads whole vectors of `from`.
inline void write_row(XLA_FFI_DataType type, char* to, int count, const float* from) {
  int bytes = element_bytes(type), i = 0;
  for (; i + LANES <= count; i += LANES) store_as(type, to + i * bytes, load(from + i));
  if (i < count) {
    char rest[sizeof(Floats)];
    store_as(type, rest, load(from + i));
    std::memcpy(to + i * bytes, rest, (count - i) * bytes);
  }
}
