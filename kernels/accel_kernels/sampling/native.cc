// `sample` on a CPU, a row to a thread, with no sort of the vocabulary.
//
// Each filter keeps a prefix of the tokens ordered by falling logit and rising id. Bisection on the logit narrows down
// where that prefix ends, and only the few tokens near the end are put in order.

#include "native/threads.h"

namespace sampling {

constexpr int GROUP = 256;  // tokens that are summed in float32; the groups' sums are added in float64
constexpr int FEW = 128;
constexpr float LARGEST = 3.40282347e38f;

// Threefry-2x64 with 20 rounds, as in threefry.py.
float uniform(uint64_t seed, uint64_t counter) {
  constexpr int ROTATIONS[] = {16, 42, 12, 31, 16, 32, 24, 21};
  const uint64_t keys[] = {seed, 0, seed ^ 0x1BD11BDAA9FC1A22};
  uint64_t x = counter + seed, y = 0;
  for (int round = 0; round < 20; round++) {
    const int bits = ROTATIONS[round % 8], injection = round / 4 + 1;
    x += y, y = (y << bits | y >> (64 - bits)) ^ x;
    if (round % 4 == 3) x += keys[injection % 3], y += keys[(injection + 1) % 3] + injection;
  }
  return float(x >> 11) * 0x1p-53f;
}

struct Amount {
  double count = 0, weight = 0;
};

// Whole groups. A token that a filter has removed has logit -inf and weight 0.
struct Row {
  float *logits, *weights;
  int size;
  float peak, temperature;

  Amount over(float pivot, int from, int to) const {
    Amount total;
    for (int group = from; group < to; group += GROUP) {
      Floats count{}, weight{};
      for (int i = group; i < group + GROUP; i += LANES) {
        const Ints wanted = load(logits + i) > pivot;
        count += wanted ? splat(1) : Floats{}, weight += wanted ? load(weights + i) : Floats{};
      }
      total.count += sum_lanes(count), total.weight += sum_lanes(weight);
    }
    return total;
  }

  Amount over(float pivot) const { return over(pivot, 0, size); }

  // Keeps tokens until they amount to `target`, in the unit `by`. `all` is what the row amounts to.
  void keep(double Amount::*by, double target, Amount all) {
    float low = -INFINITY, high = peak;  // the last kept logit is in (low, high]
    Amount above;
    for (float stride = temperature; all.count - above.count > FEW && stride < INFINITY; stride *= 2) {
      const float middle = low / 2 + high / 2, pivot = std::max(middle, high - stride);  // most ends are near the top
      if (middle >= high || (middle <= low && low > -INFINITY)) break;  // they are tied
      const Amount found = over(pivot);
      if (found.*by >= target) {
        low = pivot, all = found;
      } else {
        high = pivot, above = found;
      }
    }

    std::vector<uint64_t> near;  // ordered as the tokens are
    for (int i = 0; i < size; i += LANES) {
      const Floats x = load(logits + i);
      store(logits + i, x > low ? x : splat(-INFINITY)), store(weights + i, x > low ? load(weights + i) : Floats{});
      if (max_lanes(x <= high ? x : splat(-INFINITY)) <= low) continue;
      for (int id = i; id < i + LANES; id++) {
        const uint32_t bits = bit_cast<uint32_t>(logits[id] + 0.0f), falling = bits >> 31 ? bits : ~bits & 0x7FFFFFFF;
        if (low < logits[id] && logits[id] <= high) near.push_back(uint64_t(falling) << 32 | id);
      }
    }
    std::sort(near.begin(), near.end());
    for (const uint32_t id : near) {
      if (above.*by >= target) logits[id] = -INFINITY, weights[id] = 0;
      above.count += 1, above.weight += weights[id];
    }
  }

  // The first kept token at which the running weight reaches `goal`, else the last.
  int reach(double goal) const {
    int chosen = 0, token = 0;
    double running = 0, before = 0;
    for (int group = 0; group < size && (running < goal || running == 0); group += GROUP) {
      const double weight = over(-INFINITY, group, group + GROUP).weight;
      if (weight > 0) chosen = group, before = running, running += weight;
    }
    for (int id = chosen; id < chosen + GROUP; id++) {
      if (weights[id] == 0) continue;
      token = id, before += weights[id];
      if (before >= goal) break;
    }
    return token;
  }
};

// (logits, temperature, top_k, top_p, min_p, seed, counter) -> tokens. The filters are in their working ranges.
void run(Call call) {
  const Tensor logits = call.input(0), out = call.output(0);
  const int vocabulary = logits.shape[1], size = round_up(vocabulary, GROUP);
  Team::get().run(out.size, [&](int64_t index) {
    const float temperature = call.input(1).floats()[index], top_p = call.input(3).floats()[index];
    const float min_p = call.input(4).floats()[index];
    const int top_k = call.input(2).ints()[index];
    float* const x = scratch(2 * size);
    logits.read(index * vocabulary, vocabulary, x);
    std::fill(x + vocabulary, x + size, -INFINITY);
    Floats highest = splat(-INFINITY);
    for (int i = 0; i < size; i += LANES) {
      const Floats value = max(load(x + i), splat(-INFINITY));  // NaN is greater than nothing
      store(x + i, value < LARGEST ? value : splat(LARGEST)), highest = max(load(x + i), highest);
    }
    Row row{x, x + size, size, max_lanes(highest), temperature};

    int32_t token = 0;
    if (top_k == 1 || row.peak == -INFINITY) {
      while (max_lanes(load(x + token)) < row.peak) token += LANES;
      while (x[token] < row.peak) token++;
    } else {
      for (int i = 0; i < size; i += LANES) {
        Floats weight = exp((load(x + i) - row.peak) / temperature);
        weight = weight >= min_p ? weight : Floats{};
        store(row.weights + i, weight), store(x + i, weight > 0.0f ? load(x + i) : splat(-INFINITY));
      }
      Amount all = row.over(-INFINITY);  // shares of it are rounded to float32, or 0.8 of five ties would be over four
      if (top_k && top_k < all.count) row.keep(&Amount::count, top_k, all), all = row.over(-INFINITY);
      if (top_p < 1) row.keep(&Amount::weight, top_p * float(all.weight), all), all = row.over(-INFINITY);
      const auto word = [&](int input) { return load<uint64_t>(call.input(input).data + 8 * index); };
      token = row.reach(uniform(word(5), word(6)) * float(all.weight));
    }
    store(out.at(index), token);
  });
}

}  // namespace sampling

KERNEL(accel_sample, sampling::run)
