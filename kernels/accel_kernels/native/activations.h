// The activations of pointwise/reference.py.
#pragma once

#include "native/simd.h"

enum Activation { SILU, GELU, GELU_TANH, RELU };  // in the order of reference.py

// Each of N vectors becomes its GELU, in step.
// The normal distribution's tail beyond |x| is 2 to the power of a polynomial. The fit moves a result by under 3e-8.
template <int N>
INLINE void gelu_each(Floats (&x)[N]) {
  constexpr float TERMS[] = {
      2.67618267e-5f, -1.30390535e-4f, -2.60311158e-4f, 7.20751859e-3f, -0.0525822351f, -0.459185039f, -1.1511072f, -1};
  Floats size[N], tail[N];
  UNROLL for (int i = 0; i < N; i++) size[i] = max(-x[i], x[i]), tail[i] = splat(-1.71653005e-6f);
  UNROLL for (float term : TERMS) {
    UNROLL for (int i = 0; i < N; i++) tail[i] = fma(tail[i], size[i], splat(term));
  }
  exp2_each(tail);
  UNROLL for (int i = 0; i < N; i++) x[i] = fma(-max(-x[i], x[i]), tail[i], max(Floats{}, x[i]));
}

INLINE Floats activate(int64_t activation, Floats x) {
  switch (activation) {
    case SILU: return x * sigmoid(x);
    case GELU_TANH: return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));  // (1 + tanh(z)) / 2 is sigmoid(2z)
    case RELU: return x < 0.0f ? Floats{} : x;
  }
  Floats one[] = {x};
  gelu_each(one);
  return one[0];
}
