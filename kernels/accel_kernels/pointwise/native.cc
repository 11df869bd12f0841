// The norms and the gated activation on a CPU, in float32. They use the same threads as the products on either side.

#include "native/activations.h"
#include "native/threads.h"

namespace pointwise {

// Calls body(row, space) for each row. `space` holds two rows of whole vectors.
template <class Body>
void for_rows(int64_t rows, int64_t width, Body body) {
  const int64_t together = ceil_div(8192, width);  // enough work to be worth handing out
  Team::get().run(ceil_div(rows, together), [&](int64_t item) {
    float* const space = scratch(2 * round_up(width, LANES));
    for (int64_t row = item * together; row < std::min(rows, (item + 1) * together); row++) body(row, space);
  });
}

// (x, residual, weight) -> (normed, total)
void add_rms_norm(Call call) {
  const Tensor x = call.input(0), residual = call.input(1), weight = call.input(2);
  const Tensor normed = call.output(0), total = call.output(1);
  const int64_t width = weight.size, padded = round_up(width, LANES);
  const float epsilon = call.setting<float>("eps");
  for_rows(x.size / width, width, [&](int64_t row, float* space) {
    const int64_t start = row * width;
    const float *a = x.fetch(start, width, space), *b = residual.fetch(start, width, space + padded);
    float* out = total.place(start, width, space);
    for (int i = 0; i < width; i += LANES) store(out + i, load(a + i) + load(b + i));
    total.commit(start, width, out);

    a = total.fetch(start, width, space), b = weight.fetch(0, width, space + padded);  // the sum as it was rounded
    out = normed.place(start, width, space);
    const float factor = inverse_rms(a, width, epsilon);
    for (int i = 0; i < width; i += LANES) store(out + i, load(a + i) * factor * load(b + i));
    normed.commit(start, width, out);
  });
}

// (x, residual, weight, bias, live rows) -> (normed, total). `residual`, `bias` and `total` may be absent.
void add_layer_norm(Call call) {
  const Tensor x = call.input(0), residual = call.input(1), weight = call.input(2), bias = call.input(3);
  const Tensor normed = call.output(0), total = call.output(1);
  const int64_t width = weight.size, padded = round_up(width, LANES);
  const int64_t live = call.input(4).index_below(x.size / width + 1);
  const float epsilon = call.setting<float>("eps");
  const bool centers = call.setting("center");
  std::fill(normed.at(live * width), normed.at(normed.size), 0);
  if (total) std::fill(total.at(live * width), total.at(total.size), 0);
  for_rows(live, width, [&](int64_t row, float* space) {
    const int64_t start = row * width;
    const float* a = x.fetch(start, width, space);
    if (residual) {
      const float* const b = residual.fetch(start, width, space + padded);
      for (int i = 0; i < width; i += LANES) store(space + i, load(a + i) + load(b + i));
      a = space;
    }
    if (total) total.write(start, width, a);
    if (centers) {
      Floats sums{};
      for (int i = 0; i < width; i += LANES) sums += load(a + i);
      const float mean = sum_lanes(sums) / width;
      for (int i = 0; i < width; i += LANES) store(space + i, load(a + i) - mean);
      std::fill(space + width, space + padded, 0.0f);
      a = space;
    }
    const float factor = inverse_rms(a, width, epsilon);
    float* const out = normed.place(start, width, space);
    const float* b = weight.fetch(0, width, space + padded);
    for (int i = 0; i < width; i += LANES) store(out + i, load(a + i) * factor * load(b + i));
    if (bias) {
      b = bias.fetch(0, width, space + padded);
      for (int i = 0; i < width; i += LANES) store(out + i, load(out + i) + load(b + i));
    }
    normed.commit(start, width, out);
  });
}

// (gate, up) -> out. Without `up`, a row of `gate` holds both.
void gated_activation(Call call) {
  const Tensor gate = call.input(0), up = call.input(1), out = call.output(0);
  const int64_t width = out.shape[1], activation = call.setting("activation");
  for_rows(out.shape[0], width, [&](int64_t row, float* space) {
    float* const second = space + round_up(width, LANES);
    const float* const a = gate.fetch(row * gate.shape[1], width, space);
    const float* const b = up ? up.fetch(row * width, width, second) : gate.fetch((2 * row + 1) * width, width, second);
    float* const gated = out.place(row * width, width, space);
    const auto apply = [=](Activation kind) INLINED {
      for (int i = 0; i < width; i += LANES) store(gated + i, activate(kind, load(a + i)) * load(b + i));
    };
    activation == SILU ? apply(SILU) : apply(Activation(activation));  // the usual one has a loop with no switch
    out.commit(row * width, width, gated);
  });
}

}  // namespace pointwise

KERNEL(accel_add_rms_norm, pointwise::add_rms_norm)
KERNEL(accel_add_layer_norm, pointwise::add_layer_norm)
KERNEL(accel_gated_activation, pointwise::gated_activation)
