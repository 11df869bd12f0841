// Linear attention and the causal convolution on a CPU, in float32 and in place.
//
// One head's state stays in the cache while its sequence's tokens go by, so a prompt needs no other form than a decode
// step: in chunks it would only take more arithmetic.

#include "native/threads.h"

namespace recurrent {

// A row of `StateBatch.work`.
struct Sequence {
  int32_t start, count, source, target, copy;
};

// The arguments that both kernels begin with: (states, work, layer, ...) -> (out, states)
struct Batch {
  Tensor out, states;
  int64_t row_size;
  float* layer;
  std::vector<Sequence> sequences;  // those that have tokens

  explicit Batch(Call call) : out(call.output(0)), states(call.output(1)) {
    const Tensor work = call.input(1);
    const int64_t rows = states.shape[1], width = out.size / out.shape[0];
    row_size = states.size / states.shape[0] / rows;
    layer = states.floats() + call.input(2).index_below(states.shape[0]) * rows * row_size;
    int64_t end = 0;  // of the tokens so far; any others get zeros
    for (int64_t index = 0; index < work.shape[0]; index++) {
      const auto s = load<Sequence>(work.data + index * sizeof(Sequence));
      if (s.count < 1 || s.start < end || s.count > out.shape[0] - s.start) continue;
      if (s.target < 0 || std::max({s.source, s.target, s.copy}) >= rows) continue;
      std::fill(out.floats() + end * width, out.floats() + s.start * width, 0.0f);
      sequences.push_back(s), end = s.start + s.count;
    }
    std::fill(out.floats() + end * width, out.floats() + out.size, 0.0f);
  }

  float* row(int64_t index) const { return layer + index * row_size; }
};

// The first `count` lanes, for a vector that may reach past the end of its row.
INLINE Floats load_some(const float* from, int count) {
  if (count >= LANES) return load(from);
  Floats value{};
  std::memcpy(&value, from, count * sizeof(float));
  return value;
}

INLINE void store_some(float* to, int count, Floats value) {
  count >= LANES ? store(to, value) : void(std::memcpy(to, &value, count * sizeof(float)));
}

// One token of one head.
struct Token {
  const float *q, *k, *v, *kept, *beta;  // `kept` is exp(decay), for each key channel
  float* out;
  int queries, key_dim, value_dim;
  float scale;
};

// Updates V vectors of the state's columns, from `column` on. `count` is less than LANES only for the last few.
template <int V>
INLINE void update_strip(const Token& t, float* state, int column, int count) {
  state += column;
  Floats change[V], sums[V] = {};
  UNROLL for (int v = 0; v < V; v++) change[v] = load_some(t.v + column + v * LANES, count);
  const auto for_rows = [&](auto body) INLINED {
    for (int i = 0; i < t.key_dim; i++) {
      UNROLL for (int v = 0; v < V; v++) body(i, v, state + i * t.value_dim + v * LANES);
    }
  };
  const auto add = [&](int v, float factor, Floats row) INLINED { sums[v] = fma(splat(factor), row, sums[v]); };
  if (t.beta) {
    for_rows([&](int i, int v, float* place) INLINED { add(v, t.k[i] * t.kept[i], load_some(place, count)); });
    UNROLL for (int v = 0; v < V; v++) change[v] = *t.beta * (change[v] - std::exchange(sums[v], Floats{}));
  }
  for_rows([&](int i, int v, float* place) INLINED {
    const Floats row = fma(splat(t.k[i]), change[v], load_some(place, count) * t.kept[i]);
    add(v, t.q[i], row), store_some(place, count, row);
  });
  for (int query = 0; query < t.queries; query++) {
    const float* const q = t.q + query * t.key_dim;
    if (query) for_rows([&](int i, int v, float* place) INLINED { add(v, q[i], load_some(place, count)); });
    float* const out = t.out + query * t.value_dim + column;
    UNROLL for (int v = 0; v < V; v++) store_some(out + v * LANES, count, std::exchange(sums[v], Floats{}) * t.scale);
  }
}

template <int V = REGISTERS / 4>
void update(const Token t, float* __restrict state, int column = 0) {
  for (; column + V * LANES <= t.value_dim; column += V * LANES) update_strip<V>(t, state, column, LANES);
  if (column == t.value_dim) return;
  if constexpr (V > 1) update<V / 2>(t, state, column);
  else update_strip<1>(t, state, column, t.value_dim - column);
}

// (..., q, k, v, decay, beta)
void linear_attention(Call call) {
  const Batch batch(call);
  const Tensor q = call.input(3), k = call.input(4), v = call.input(5), decay = call.input(6), beta = call.input(7);
  const int heads = v.shape[1], key_dim = k.shape[2], value_dim = v.shape[2], size = key_dim * value_dim;
  const int queries = batch.out.shape[1] / heads;
  const float scale = call.setting<float>("scale");
  Team::get().run(batch.sequences.size() * heads, [&](int64_t item) {
    const Sequence s = batch.sequences[item / heads];
    const int64_t head = item % heads;
    float *const state = batch.row(s.target) + head * size, *const kept = scratch(key_dim);
    if (s.source < 0) std::fill_n(state, size, 0.0f);
    else if (s.source != s.target) std::copy_n(batch.row(s.source) + head * size, size, state);
    std::fill_n(kept, key_dim, 1.0f);

    for (int64_t token = s.start; token < s.start + s.count; token++) {
      const auto own = [&](Tensor x) {  // this head's part of an array that may have another number of heads
        return x.floats() + (token * x.shape[1] + head * x.shape[1] / heads) * (x.size / x.shape[0] / x.shape[1]);
      };
      if (decay && decay.shape[2] == 1) std::fill_n(kept, key_dim, std::exp(*own(decay)));
      else if (decay) std::transform(own(decay), own(decay) + key_dim, kept, [](float x) { return std::exp(x); });
      const float* const rate = beta ? own(beta) : nullptr;
      update({own(q), own(k), own(v), kept, rate, own(batch.out), queries, key_dim, value_dim, scale}, state);
    }
    if (s.copy >= 0) std::memmove(batch.row(s.copy) + head * size, state, size * sizeof(float));
  });
}

// (..., x, weight, bias). An item of work is a band of the channels, of all sequences.
void causal_conv(Call call) {
  constexpr int BAND = 256;
  const Batch batch(call);
  const Tensor x = call.input(3), weight = call.input(4), bias = call.input(5);
  const int64_t channels = weight.shape[0], taps = weight.shape[1], width = batch.states.shape[2];
  const int64_t dilation = call.setting("dilation"), silu = call.setting("silu");
  Team::get().run(ceil_div(channels, BAND), [&](int64_t item) {
    const int64_t first = item * BAND, count = std::min<int64_t>(BAND, channels - first);
    float *const factors = scratch((taps + 2) * BAND), *const zeros = factors + taps * BAND, *const sums = zeros + BAND;
    std::fill_n(factors, (taps + 1) * BAND, 0.0f);
    for (int c = 0; c < count; c++) {
      for (int tap = 0; tap < taps; tap++) factors[tap * BAND + c] = weight.floats()[(first + c) * taps + tap];
    }

    for (const Sequence s : batch.sequences) {
      const auto input = [&](int64_t place) -> const float* {  // a negative place is in the state
        if (place >= 0) return x.floats() + (s.start + place) * channels + first;
        return s.source < 0 ? zeros : batch.row(s.source) + (width + place) * channels + first;
      };
      for (int64_t place = 0; place < s.count; place++) {
        for (int tap = 0; tap < taps; tap++) {
          const float *const values = input(place - width + tap * dilation), *const own = factors + tap * BAND;
          const float* const before = tap ? sums : bias ? bias.floats() + first : zeros;
          for (int c = 0; c < count; c += LANES) {
            store(sums + c, fma(load(own + c), load_some(values + c, count - c), load_some(before + c, count - c)));
          }
        }
        float* const out = batch.out.floats() + (s.start + place) * channels + first;
        for (int c = 0; c < count; c += LANES) {
          store_some(out + c, count - c, silu ? load(sums + c) * sigmoid(load(sums + c)) : load(sums + c));
        }
      }
      for (int64_t place = 0; place < width; place++) {  // the oldest first, so that none is overwritten too soon
        float* const kept = batch.row(s.target) + place * channels + first;
        std::copy_n(input(s.count - width + place), count, kept);
        if (s.copy >= 0) std::memmove(batch.row(s.copy) + place * channels + first, kept, count * sizeof(float));
      }
    }
  });
}

}  // namespace recurrent

KERNEL(accel_linear_attention, recurrent::linear_attention)
KERNEL(accel_causal_conv, recurrent::causal_conv)
