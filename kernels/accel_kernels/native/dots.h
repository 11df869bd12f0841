// Integer dot products in each lane: four bytes of up to 15, with four signed bytes that all lanes share.
#pragma once

#include "native/simd.h"

// A sum of at most eight of them. Without an instruction for it the sum is held as two 16-bit halves, and eight fit.
class Dots {
 public:
#if defined(__AVX512VNNI__)
  INLINE void add(Words codes, Ints x) { sum_ = Ints(_mm512_dpbusd_epi32(__m512i(sum_), __m512i(codes), __m512i(x))); }
  INLINE Ints total() const { return sum_; }
#elif defined(__AVX512BW__)
  INLINE void add(Words codes, Ints x) { add_halves(Halves(_mm512_maddubs_epi16(__m512i(codes), __m512i(x)))); }
  INLINE Ints total() const { return Ints(_mm512_madd_epi16(__m512i(sum_), _mm512_set1_epi16(1))); }
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  INLINE void add(Words codes, Ints x) {
    sum_ = Ints(_mm256_dpbusd_avx_epi32(__m256i(sum_), __m256i(codes), __m256i(x)));
  }
  INLINE Ints total() const { return sum_; }
#elif defined(__AVX2__) && !defined(__AVX512F__)
  INLINE void add(Words codes, Ints x) { add_halves(Halves(_mm256_maddubs_epi16(__m256i(codes), __m256i(x)))); }
  INLINE Ints total() const { return Ints(_mm256_madd_epi16(__m256i(sum_), _mm256_set1_epi16(1))); }
#elif defined(__ARM_FEATURE_DOTPROD)
  INLINE void add(Words codes, Ints x) { sum_ = vdotq_s32(sum_, int8x16_t(codes), int8x16_t(x)); }
  INLINE Ints total() const { return sum_; }
#else
  INLINE void add(Words codes, Ints x) {
    const Halves even = Halves(Words(x) << 8 & 0xFF00FF00) >> 8, odd = Halves(x) >> 8;
    add_halves((Halves(codes) & 0xFF) * even + (Halves(codes) >> 8) * odd);
  }
  INLINE Ints total() const { return (Ints(Words(sum_) << 16) >> 16) + (sum_ >> 16); }
#endif

 private:
  using Halves = int16_t __attribute__((vector_size(4 * LANES)));
  INLINE void add_halves(Halves halves) {
    sum_ = Ints(Halves(sum_) + halves);
#if defined(__AVX2__)
    asm("" : "+v"(sum_));  // or GCC regroups the additions, and runs out of registers
#endif
  }

  Ints sum_{};
};
