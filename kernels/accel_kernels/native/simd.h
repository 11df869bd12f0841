// Vectors as wide as the processor's, through the extensions that GCC and Clang share.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define INLINED __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

INLINE Floats splat(float x) { return x - Floats{}; }

// a > b ? a : b, which GCC would make two instructions of for a constant.
INLINE Floats max(Floats a, Floats b) {
#if defined(__AVX__) && !defined(__AVX512F__)
  return _mm256_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

// a * b + c. The compiler may not fuse on its own, so a sum rounds alike in every tile shape.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__FMA__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Every second lane of a and then of b, from lane FIRST on.
template <int FIRST, int... I>
INLINE Floats alternate(Floats a, Floats b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (2 * I + FIRST)...);
#else
  return __builtin_shuffle(a, b, Ints{(2 * I + FIRST)...});
#endif
}

template <int FIRST>
INLINE Floats alternate(Floats a, Floats b) {
  return alternate<FIRST>(a, b, std::make_integer_sequence<int, LANES>{});
}

// Lane i of the result is the sum of the lanes of parts[i]. Overwrites `parts`.
template <int COUNT = LANES>
INLINE Floats sum_each(Floats* parts) {
  if constexpr (COUNT == 1) {
    return parts[0];
  } else {
    UNROLL for (int i = 0; i < COUNT / 2; i++) {
      parts[i] = alternate<0>(parts[2 * i], parts[2 * i + 1]) + alternate<1>(parts[2 * i], parts[2 * i + 1]);
    }
    return sum_each<COUNT / 2>(parts);
  }
}

// Transposes a square of LANES vectors, which lie `from_stride` floats apart and then `to_stride`.
INLINE void transpose(const float* from, int from_stride, float* to, int to_stride) {
  Floats rows[LANES], next[LANES];
  UNROLL for (int i = 0; i < LANES; i++) rows[i] = load(from + i * from_stride);
#if defined(__AVX__) && !defined(__AVX512F__)  // a shuffle across the halves of a vector is slow, so that comes once
  UNROLL for (int i = 0; i < LANES; i += 2) {
    next[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]), next[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  UNROLL for (int i = 0; i < LANES; i += 2) {
    const Floats a = next[i / 4 * 4 + i / 2 % 2], b = next[i / 4 * 4 + i / 2 % 2 + 2];
    rows[i] = _mm256_shuffle_ps(a, b, 0x44), rows[i + 1] = _mm256_shuffle_ps(a, b, 0xEE);
  }
  UNROLL for (int i = 0; i < LANES / 2; i++) {
    const Floats a = rows[i], b = rows[i + 4];
    rows[i] = _mm256_permute2f128_ps(a, b, 0x20), rows[i + 4] = _mm256_permute2f128_ps(a, b, 0x31);
  }
#else
  UNROLL for (int n = LANES; n > 1; n /= 2) {
    UNROLL for (int i = 0; i < LANES / 2; i++) {
      next[i] = alternate<0>(rows[2 * i], rows[2 * i + 1]);
      next[LANES / 2 + i] = alternate<1>(rows[2 * i], rows[2 * i + 1]);
    }
    UNROLL for (int i = 0; i < LANES; i++) rows[i] = next[i];
  }
#endif
  UNROLL for (int i = 0; i < LANES; i++) store(to + i * to_stride, rows[i]);
}

INLINE float sum_lanes(Floats x) {
  UNROLL for (int n = LANES; n > 1; n /= 2) x = alternate<0>(x, x) + alternate<1>(x, x);
  return x[0];
}

INLINE float max_lanes(Floats x) {
  UNROLL for (int n = LANES; n > 1; n /= 2) x = max(alternate<0>(x, x), alternate<1>(x, x));
  return x[0];
}

// For x up to 88, within two units in the last place. Exactly 1 at 0, and 0 below -87; NaN stays NaN.
INLINE Floats exp(Floats x) {
  constexpr float ROUNDER = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  constexpr float LN2_HIGH = 0.693145751953125f, LN2_LOW = 1.42860682e-6f;  // n * LN2_HIGH is exact
  Floats shifted = fma(x, splat(1.44269504f), splat(ROUNDER)), n = shifted - ROUNDER;
  Floats r = fma(n, splat(-LN2_LOW), fma(n, splat(-LN2_HIGH), x));
  Floats series = splat(1.0f / 5040);
  UNROLL for (float factorial : {720, 120, 24, 6, 2, 1, 1}) series = fma(series, r, splat(1 / factorial));
  Floats power = bit_cast<Floats>((bit_cast<Words>(shifted) + 127) << 23);
  return x < -87.0f ? Floats{} : series * power;
}

// Each of N vectors x becomes 2^x, for x up to 0, within three units in the last place. Exactly 1 at 0, and 0 below
// -126.5; NaN stays NaN. They go in step, since one alone would wait for each of its own results.
template <int N>
INLINE void exp2_each(Floats (&x)[N]) {
  constexpr float ROUNDER = 12582912.0f + 127;  // adding it leaves the nearest integer's exponent in the low bits
  Floats shifted[N], series[N];
  UNROLL for (int i = 0; i < N; i++) x[i] = max(splat(-127), x[i]), shifted[i] = x[i] + ROUNDER;
  UNROLL for (int i = 0; i < N; i++) x[i] -= shifted[i] - ROUNDER, series[i] = splat(0.00132647387f);
  UNROLL for (float term : {0.00967151667f, 0.0555073375f, 0.24022242f, 0.693146978f, 1.0f}) {
    UNROLL for (int i = 0; i < N; i++) series[i] = fma(series[i], x[i], splat(term));
  }
  UNROLL for (int i = 0; i < N; i++) x[i] = series[i] * bit_cast<Floats>(bit_cast<Words>(shifted[i]) << 23);
}

INLINE Floats sigmoid(Floats x) {
  const Floats decay = exp(-max(-x, x));
  return (x < 0.0f ? decay : splat(1)) / (1.0f + decay);
}

// Lane i of the result is table[codes[i] % 16].
INLINE Floats look_up(const float* table, Ints codes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps(__m512i(codes), load(table));
#elif defined(__AVX2__)
  const Floats low = _mm256_permutevar8x32_ps(load(table), __m256i(codes));
  return codes & 8 ? Floats(_mm256_permutevar8x32_ps(load(table + 8), __m256i(codes))) : low;
#else
  Floats values;
  UNROLL for (int i = 0; i < LANES; i++) values[i] = table[codes[i] & 15];
  return values;
#endif
}

INLINE Floats tanh(Floats x) {
  Floats size = max(-x, x), square = x * x, decay = exp(-2.0f * size);
  Floats series = splat(62.0f / 2835);  // near 0, where 1 - decay cancels
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) series = fma(series, square, splat(term));
  Floats far = (1.0f - decay) / (1.0f + decay);
  return size < 0.25f ? x * series : x < 0.0f ? -far : far;
}

// 1 / sqrt(mean(row^2) + epsilon), for a row that is padded with zeros to whole vectors.
inline float inverse_rms(const float* row, int size, float epsilon) {
  Floats squares{};
  for (int i = 0; i < size; i += LANES) squares = fma(load(row + i), load(row + i), squares);
  return 1 / std::sqrt(sum_lanes(squares) / size + epsilon);
}

// Into the second-level cache, which can wait on more lines than the first. Any address will do.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }
