// `packed_attention` on a CPU, under an online softmax in base 2.
//
// An item of work is one head of one sequence, and some tiles of its queries. A tile has a query in each vector lane,
// so both products broadcast elements of the keys and values, and the softmax needs no sum across lanes. The tiles
// share each block of keys and values, which is first copied into the order in which they read it. A row's bits depend
// only on its own sequence.

#include "native/threads.h"

namespace packed {

constexpr int BLOCK = 128;                         // keys
constexpr int TOGETHER = 4;                        // keys, or channels of the values, whose sums stay in registers
constexpr int WIDEST = REGISTERS == 16 ? 3 : 4;    // vectors of queries in a tile
constexpr int SPAN = 384;                          // queries of an item, at most
constexpr int ROWS_AHEAD = 16;                     // of a long sequence, which are prefetched
constexpr int LINE = 64;                           // bytes
constexpr float LOG2_E = 1.44269504f;

struct Problem {
  Tensor qkv, bias, out;
  int64_t heads, head_dim, padded;  // `padded` is the head size in whole vectors
  float scale;

  explicit Problem(Call call)
      : qkv(call.input(0)), bias(call.input(2)), out(call.output(0)), heads(qkv.shape[2]), head_dim(qkv.shape[3]),
        padded(round_up(head_dim, LANES)), scale(call.setting<float>("scale") * LOG2_E) {}
};

// Queries `first` to `first + count` of the sequence that has `length` rows from `start`.
struct Item {
  int start, length, head, first, count;
};

// What a tile of V vectors of queries reads and keeps, for one block of keys.
struct Tile {
  const float *q, *keys, *values;  // [channel][query], [key][channel] and [channel / TOGETHER][key][TOGETHER]
  const float* bias;               // null, or at the distance from the block's first key to the tile's first query
  float *weighted, *peak, *total;  // [channel][query], relative to 2^peak as `total` is
  int count, head_dim, padded;     // `count` is that of the keys
};

// sums[i] += factors[i * apart + n * step] * rows[n] over n.
template <int V>
INLINE void accumulate(
    Floats (&sums)[TOGETHER][V], const float* rows, int count, const float* factors, int64_t apart, int step) {
  _Pragma("GCC unroll 2") for (int n = 0; n < count; n++, rows += V * LANES, factors += step) {
    Floats row[V];
    UNROLL for (int v = 0; v < V; v++) row[v] = load(rows + v * LANES);
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      const Floats factor = splat(factors[i * apart]);
      UNROLL for (int v = 0; v < V; v++) sums[i][v] = fma(factor, row[v], sums[i][v]);
    }
  }
}

template <int V>
__attribute__((noinline)) void add_block(const Tile tile) {
  constexpr int WIDTH = V * LANES;
  const int count = tile.count;
  Floats scores[BLOCK][V];
  for (int j = 0; j < count; j += TOGETHER) {
    Floats sums[TOGETHER][V] = {};
    accumulate(sums, tile.q, tile.head_dim, tile.keys + j * tile.padded, tile.padded, 1);
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      UNROLL for (int v = 0; v < V; v++) scores[j + i][v] = sums[i][v];
    }
  }
  for (int j = 0; tile.bias && j < count; j++) {
    UNROLL for (int v = 0; v < V; v++) scores[j][v] += load(tile.bias + v * LANES - j);
  }

  Floats higher[V], decay[V], sum[V] = {};
  UNROLL for (int v = 0; v < V; v++) higher[v] = load(tile.peak + v * LANES);
  for (int j = 0; j < count; j++) {
    UNROLL for (int v = 0; v < V; v++) higher[v] = max(scores[j][v], higher[v]);
  }
  for (int j = 0; j < count; j++) {
    Floats weights[V];
    UNROLL for (int v = 0; v < V; v++) weights[v] = scores[j][v] - higher[v];
    exp2_each(weights);
    UNROLL for (int v = 0; v < V; v++) sum[v] += scores[j][v] = weights[v];
  }
  UNROLL for (int v = 0; v < V; v++) decay[v] = load(tile.peak + v * LANES) - higher[v];
  exp2_each(decay);
  UNROLL for (int v = 0; v < V; v++) {
    store(tile.peak + v * LANES, higher[v]);
    store(tile.total + v * LANES, fma(load(tile.total + v * LANES), decay[v], sum[v]));
  }

  for (int d = 0; d < tile.head_dim; d += TOGETHER) {
    float* const weighted = tile.weighted + d * WIDTH;
    Floats sums[TOGETHER][V];
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      UNROLL for (int v = 0; v < V; v++) sums[i][v] = load(weighted + i * WIDTH + v * LANES) * decay[v];
    }
    accumulate(sums, reinterpret_cast<const float*>(scores), count, tile.values + d * count, 1, TOGETHER);
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      UNROLL for (int v = 0; v < V; v++) store(weighted + i * WIDTH + v * LANES, sums[i][v]);
    }
  }
}

template <int V = WIDEST>
INLINE void add_block(int vectors, const Tile& tile) {
  if (vectors == V) return add_block<V>(tile);
  if constexpr (V > 1) add_block<V - 1>(vectors, tile);
}

class Work {
 public:
  INLINE Work(const Problem& p, Item item)
      : p(p), item(item), vectors(ceil_div(item.count, LANES)), tiles(ceil_div(vectors, WIDEST)) {
    const int64_t lanes = vectors * LANES;
    q = scratch(2 * (lanes + BLOCK) * p.padded + LANES * p.padded + 3 * lanes + BLOCK);
    weighted = q + lanes * p.padded, keys = weighted + lanes * p.padded, values = keys + BLOCK * p.padded;
    rows = values + BLOCK * p.padded, peak = rows + LANES * p.padded, total = peak + lanes, bias = total + lanes;
    std::fill_n(weighted, lanes * p.padded, 0.0f), std::fill_n(peak, lanes, -INFINITY), std::fill_n(total, lanes, 0.0f);
  }

  // All in one function, so that the compiler knows that no store changes a member.
  INLINE void run() {
    for_vectors([&](int first, int64_t place, int width) INLINED { read_queries(first, q + place, width); });
    for (int key = 0; key < item.length; key += BLOCK) {
      const int count = std::min(BLOCK, item.length - key);
      read_block(key, count);
      for_tiles([&](int first, int size) INLINED {
        const int64_t place = first * p.padded;
        const float* const own_bias = p.bias ? bias + count - 1 + first : nullptr;
        add_block(size, {q + place, keys, values, own_bias, weighted + place, peak + first, total + first, count,
                         int(p.head_dim), int(p.padded)});
      });
    }
    for_vectors([&](int first, int64_t place, int width) INLINED { write_results(first, weighted + place, width); });
  }

 private:
  const Problem p;
  const Item item;
  const int vectors, tiles;
  float *q, *weighted, *keys, *values, *rows, *peak, *total, *bias;

  // Calls body(its first query, its vectors) for each tile.
  template <class Body>
  INLINE void for_tiles(Body body) const {
    for (int tile = 0; tile < tiles; tile++) {
      const int from = vectors * tile / tiles, to = vectors * (tile + 1) / tiles;
      body(from * LANES, to - from);
    }
  }

  // Calls body(its first query, its place in `q` and `weighted`, its tile's width) for each vector of queries.
  template <class Body>
  INLINE void for_vectors(Body body) const {
    for_tiles([&](int first, int size) INLINED {
      for (int v = 0; v < size; v++) body(first + v * LANES, first * p.padded + v * LANES, size * LANES);
    });
  }

  // Rows lie too far apart for the processor to foresee them. A short sequence's next item wants the next head.
  INLINE void fetch_ahead(Tensor tensor, int64_t place, int parts) const {
    place += item.length <= SPAN ? p.head_dim : ROWS_AHEAD * parts * p.heads * p.head_dim;
    for (const char* at = tensor.at(place); at < tensor.at(place + p.head_dim); at += LINE) prefetch(at);
  }

  // A token's query (part 0), key or value, where it lies or else in `space`.
  INLINE const float* fetch(int token, int part, float* space) const {
    const int64_t row = item.start + token, place = ((row * 3 + part) * p.heads + item.head) * p.head_dim;
    fetch_ahead(p.qkv, place, 3);
    return p.qkv.fetch(place, p.head_dim, space);
  }

  INLINE void read_queries(int first, float* to, int width) const {
    for (int i = 0; i < LANES; i++) {  // spare lanes repeat the last query
      float* const row = rows + i * p.padded;
      const float* const from = fetch(item.first + std::min(first + i, item.count - 1), 0, row);
      for (int d = 0; d < p.padded; d += LANES) store(row + d, load(from + d) * p.scale);
    }
    for (int d = 0; d < p.padded; d += LANES) transpose(rows + d, p.padded, to + d * width, width);
  }

  INLINE void read_block(int key, int count) const {
    for (int j = 0; j < round_up(count, TOGETHER); j++) {  // and spare keys the last key
      const float* const from = fetch(key + std::min(j, count - 1), 1, rows);
      for (int d = 0; d < p.padded; d += LANES) store(keys + j * p.padded + d, load(from + d));
    }
    for (int j = 0; j < count; j++) {
      const float* const from = fetch(key + j, 2, rows);
      float* const to = values + j * TOGETHER;
      for (int d = 0; d < p.head_dim; d += TOGETHER) std::memcpy(to + d * count, from + d, TOGETHER * sizeof(float));
    }
    if (!p.bias) return;
    const int reach = p.bias.shape[1] / 2, nearest = item.first - (key + count - 1);
    const float* const middle = p.bias.floats() + item.head % p.bias.shape[0] * p.bias.shape[1] + reach;
    for (int i = 0; i < vectors * LANES + count - 1; i++) {
      bias[i] = middle[std::clamp(nearest + i, -reach, reach)] * LOG2_E;
    }
  }

  INLINE void write_results(int first, const float* from, int width) const {
    for (int d = 0; d < p.padded; d += LANES) transpose(from + d * width, width, rows + d, p.padded);
    for (int i = 0; i < std::min(LANES, item.count - first); i++) {
      const int64_t place = ((int64_t(item.start) + item.first + first + i) * p.heads + item.head) * p.head_dim;
      float* const row = rows + i * p.padded;
      float* const to = p.out.place(place, p.head_dim, row);
      fetch_ahead(p.out, place, 1);
      const float factor = 1 / total[first + i];
      for (int d = 0; d < p.padded; d += LANES) store(to + d, load(row + d) * factor);
      p.out.commit(place, p.head_dim, to);
    }
  }
};

// (qkv, starts, bias) -> out
void run(Call call) {
  const Problem p(call);
  const Tensor starts = call.input(1);
  std::vector<Item> items;
  int64_t start = 0;
  for (int sequence = 1; sequence < starts.size; sequence++) {
    const int length = std::clamp<int64_t>(starts.ints()[sequence], start, p.qkv.shape[0]) - start;
    const int size = length ? round_up(ceil_div(length, ceil_div(length, SPAN)), WIDEST * LANES) : 1;
    for (int head = 0; head < p.heads; head++) {
      for (int first = 0; first < length; first += size) {
        items.push_back({int(start), length, head, first, std::min(size, length - first)});
      }
    }
    start += length;
  }
  std::fill(p.out.at(start * p.heads * p.head_dim), p.out.at(p.out.size), 0);
  Team::get().run(items.size(), [&](int64_t index) { Work(p, items[index]).run(); });
}

}  // namespace packed

KERNEL(accel_packed_attention, packed::run)
