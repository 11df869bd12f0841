// `rope_append` on a CPU, a token at a time.

#include "native/threads.h"

namespace append {

constexpr int MAX_HEAD_DIM = 512;
constexpr int TOKENS_AN_ITEM = 8;
constexpr float SMALLEST_SCALE = 1e-30f;  // as in pool.py

struct Rotation {
  float cos[MAX_HEAD_DIM / 2], sin[MAX_HEAD_DIM / 2];
  int pairs;
  bool interleaved;

  void apply(float* head) const {
    auto turn = [&](int i, float& a, float& b) INLINED {
      const float first = a * cos[i] - b * sin[i];
      b = a * sin[i] + b * cos[i], a = first;
    };
    if (interleaved) {
      for (int i = 0; i < pairs; i++) turn(i, head[2 * i], head[2 * i + 1]);
    } else {
      int i = 0;
      for (; i + LANES <= pairs; i += LANES) {
        const Floats a = load(head + i), b = load(head + pairs + i), cosines = load(cos + i), sines = load(sin + i);
        store(head + i, a * cosines - b * sines), store(head + pairs + i, a * sines + b * cosines);
      }
      for (; i < pairs; i++) turn(i, head[i], head[pairs + i]);
    }
  }
};

// `head` is padded with zeros to whole vectors.
void normalise(float* head, int size, Tensor weight, float epsilon) {
  float weights[MAX_HEAD_DIM];
  weight.read(0, size, weights);
  const float factor = inverse_rms(head, size, epsilon);
  for (int i = 0; i < size; i++) head[i] *= factor * weights[i];
}

// Divides a head by the scale at which its largest magnitude becomes 127, and returns that.
// int8 has no NaN, so a head that is not finite has one for its scale.
float rescale(float* head, int size) {
  float largest = 0, spoiled = 0;
  for (int i = 0; i < size; i++) largest = std::max(largest, std::abs(head[i])), spoiled += head[i] * 0;
  const float scale = std::max(largest * (1.0f / 127), SMALLEST_SCALE) + spoiled;
  for (int i = 0; i < size; i++) head[i] /= scale;
  return scale;
}

// Q, K and V are rows of three arrays, which may be one array: `k_offset` and `v_offset` say where in a row they start.
void run(Call call) {
  const Tensor q = call.input(0), k = call.input(1), v = call.input(2), pages = call.input(4), slots = call.input(5);
  const Tensor cos = call.input(6), sin = call.input(7), positions = call.input(8);
  const Tensor q_norm = call.input(9), k_norm = call.input(10), out = call.output(0);
  const int64_t tokens = out.shape[0], heads = out.shape[1], head_dim = out.shape[2];
  const int64_t k_offset = call.setting("k_offset"), v_offset = call.setting("v_offset");
  const float epsilon = call.setting<float>("norm_eps");
  const bool interleaved = call.setting("interleaved"), scales_each_token = call.setting("scales_each_token");

  Team::get().run(ceil_div(tokens, TOKENS_AN_ITEM), [&](int64_t item) {
    Rotation rotation;
    rotation.pairs = cos ? cos.shape[1] : 0, rotation.interleaved = interleaved;
    float head[MAX_HEAD_DIM];
    for (int64_t token = item * TOKENS_AN_ITEM; token < std::min(tokens, (item + 1) * TOKENS_AN_ITEM); token++) {
      if (cos) {
        const int64_t row = std::clamp<int64_t>(positions.ints()[token], 0, cos.shape[0] - 1);
        cos.read(row * rotation.pairs, rotation.pairs, rotation.cos);
        sin.read(row * rotation.pairs, rotation.pairs, rotation.sin);
      }
      auto read_turned = [&](Tensor from, int64_t offset, Tensor norm) {
        from.read(token * (from.size / tokens) + offset, head_dim, head);
        if (norm) normalise(head, head_dim, norm, epsilon);
        rotation.apply(head);
      };
      for (int n = 0; n < heads; n++) {
        read_turned(q, n * head_dim, q_norm);
        out.write((token * heads + n) * head_dim, head_dim, head);
      }
      if (!k) continue;

      // The pools are updated in place: these results are the inputs from 13 on.
      const Tensor keys = call.output(1), values = call.output(2);
      const int64_t layer = call.input(3).index_below(keys.shape[0]), page = pages.ints()[token];
      const int64_t kv_heads = keys.shape[2], page_size = keys.shape[3], slot = slots.ints()[token] % page_size;
      if (page < 0 || page >= keys.shape[1] || slot < 0) continue;
      auto write = [&](int half, int n) {  // 0 for keys, 1 for values
        const Tensor pool = call.output(1 + half), scale = call.input(11 + half);
        const int64_t size = pool.shape[4], row = ((layer * pool.shape[1] + page) * kv_heads + n) * page_size + slot;
        for (int i = 0; scale && i < size; i++) head[i] /= scale.floats()[(layer * kv_heads + n) * size + i];
        if (scales_each_token) call.output(3 + half).floats()[row] = rescale(head, size);
        pool.write(row * size, size, head);
      };
      for (int n = 0; n < kv_heads; n++) {
        read_turned(k, k_offset + n * head_dim, k_norm);
        write(0, n);
        v.read(token * (v.size / tokens) + v_offset + n * values.shape[4], values.shape[4], head);
        write(1, n);
      }
    }
  });
}

}  // namespace append

KERNEL(accel_rope_append, append::run)
