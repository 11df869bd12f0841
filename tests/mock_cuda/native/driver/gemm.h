// The matrix product behind cuBLAS and cuBLASLt.
#pragma once

#include "driver/device.h"
#include "driver/elements.h"

// Strides are in elements.
struct Matrix {
  RealArray elements;
  i64 row_stride;
  i64 column_stride;
  i64 batch_stride;

  i64 index(i64 batch, i64 row, i64 column) const {
    return batch * batch_stride + row * row_stride + column * column_stride;
  }

  Matrix transposed() const { return {elements, column_stride, row_stride, batch_stride}; }
};

// d = activation(alpha * a @ b + beta * c + bias), where a is m by k and b is k by n. Sums are float32.
struct Gemm {
  Matrix a, b, c, d;
  i64 m, n, k;
  i64 batches;
  float alpha;
  float beta;
  bool allow_tf32;
  u64 bias = 0;  // if not 0, the address of one value of d's type for each row
  bool relu = false;
  bool gelu = false;
};

Work gemm_work(const Gemm& gemm);
