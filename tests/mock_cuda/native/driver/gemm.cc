// Computes a matrix product, with checks of its operands' bounds.
#include "driver/gemm.h"

#include <vector>

#include "driver/memory.h"
#include "driver/streams.h"

namespace {

void check_operand(const Matrix& matrix, i64 batches, i64 rows, i64 columns) {
  const RealArray& elements = matrix.elements;
  if (!elements.is_supported()) throw Fault{format("the mock lacks products of data type %d", elements.type)};
  i64 last = matrix.index(batches - 1, rows - 1, columns - 1);
  check_allocated(elements.address, (last + 1) * elements.element_bytes(), "a matrix product");
}

bool is_too_large(const Gemm& gemm) {
  const u64 multiplications_a_thread = 4096;
  u64 outputs = gemm.m * gemm.n * gemm.batches;
  u64 multiplications = gemm.m * gemm.n * gemm.k;
  return std::max(outputs, multiplications / multiplications_a_thread) > settings().skip_over;
}

void load_row(const Matrix& matrix, i64 batch, i64 row, i64 size, bool tf32, float* values) {
  for (i64 column = 0; column < size; column++) values[column] = matrix.elements.load(matrix.index(batch, row, column));
  if (!tf32) return;
  for (i64 column = 0; column < size; column++) values[column] = to_tf32(values[column]);
}

float dot(const float* left, const float* right, i64 size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(32)
  for (i64 index = 0; index < size; index++) sum += left[index] * right[index];
  return sum;
}

float gelu(float x) { return 0.5f * x * (1 + tanhf(0.7978845608f * (x + 0.044715f * x * x * x))); }

void store_result(const Gemm& gemm, i64 batch, i64 row, i64 column, float product) {
  float result = gemm.alpha * product;
  if (gemm.beta != 0) result += gemm.beta * gemm.c.elements.load(gemm.c.index(batch, row, column));
  if (gemm.bias) result += RealArray{gemm.bias, gemm.d.elements.type}.load(row);
  if (gemm.relu) result = std::max(result, 0.f);
  if (gemm.gelu) result = gelu(result);
  gemm.d.elements.store(gemm.d.index(batch, row, column), result);
}

// XLA passes the weight as `a`, so that is the operand of which only a row at a time is widened.
void multiply(const Gemm& gemm, i64 batch, bool tf32) {
  std::vector<float> b_columns(gemm.n * gemm.k);
  for (i64 column = 0; column < gemm.n; column++) {
    load_row(gemm.b.transposed(), batch, column, gemm.k, tf32, &b_columns[column * gemm.k]);
  }
  std::vector<float> a_row(gemm.k);
  for (i64 row = 0; row < gemm.m; row++) {
    load_row(gemm.a, batch, row, gemm.k, tf32, a_row.data());
    for (i64 column = 0; column < gemm.n; column++) {
      store_result(gemm, batch, row, column, dot(a_row.data(), &b_columns[column * gemm.k], gemm.k));
    }
  }
}

}  // namespace

Work gemm_work(const Gemm& gemm) {
  return [gemm] {
    bool tf32 = gemm.allow_tf32 && gemm.a.elements.type == CUDA_R_32F;
    count("gemms");
    if (tf32) count("tf32_gemms");
    trace(format("gemm %ldx%ldx%ld batch %ld type %d>%d%s", gemm.m, gemm.n, gemm.k, gemm.batches, gemm.a.elements.type,
                 gemm.d.elements.type, tf32 ? " tf32" : ""));
    spend_time(1);
    check_operand(gemm.a, gemm.batches, gemm.m, gemm.k);
    check_operand(gemm.b, gemm.batches, gemm.k, gemm.n);
    check_operand(gemm.d, gemm.batches, gemm.m, gemm.n);
    if (is_too_large(gemm)) return count("skipped");
    for (i64 batch = 0; batch < gemm.batches; batch++) multiply(gemm, batch, tf32);
  };
}
