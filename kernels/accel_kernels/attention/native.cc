// `paged_attention` on a CPU. Keys and values are read where they lie, a block at a time, under an online softmax.
//
// An item of work is one key/value head of one sequence, and some of its queries. A query is a (token, head) pair.
// - Prefill puts a query in each vector lane. Both products then broadcast elements of the pool, and the softmax needs
//   no sum across lanes. Lanes never meet and blocks start at multiples of their size, so this form is deterministic.
// - A decode token has too few queries to fill the lanes, which hold a head's channels instead.
// - The decode tokens of sequences that share a prefix fill the lanes together. They go through the prefix first, in
//   the prefill form, and leave partial sums from which each then continues over its own keys.
// - When decode tokens are too few to occupy the threads, their keys are cut into pieces that leave partial sums too.

#include <memory>

#include "native/threads.h"

namespace attention {

constexpr int BLOCK = 64;  // keys
constexpr int WIDEST = REGISTERS / 8;  // vectors of queries in a prefill tile
constexpr int TOGETHER = 4;  // keys, or channels of the values, whose sums a tile keeps in registers
constexpr int PIECE = 8 * BLOCK;  // keys of an item that leaves partial sums
constexpr int BUSY_ITEMS = 4;  // for each further thread, with which no keys need to be cut
enum { ROW, COUNT, SEQUENCE, POSITION, LENGTH, ITEMS, KEYS, FIELDS };  // as in ragged.py
constexpr float FLOOR = -1e30f;  // as in options.py

struct Problem {
  Tensor q, k, v, k_scale, v_scale, table, starts, lengths, sinks, bias, query_scale, k_token_scale, v_token_scale;
  Tensor shared_keys, members, groups, out, lse;
  int64_t layer, heads, kv_heads, group, window;
  float scale, softcap;
  bool causal, latent;  // with `latent`, a key is a row of k and then the row of v

  explicit Problem(Call call)
      : q(call.input(0)), k(call.input(1)), v(call.input(2)), k_scale(call.input(3)), v_scale(call.input(4)),
        table(call.input(5)), starts(call.input(6)), lengths(call.input(7)), sinks(call.input(8)), bias(call.input(9)),
        query_scale(call.input(10)), k_token_scale(call.input(12)), v_token_scale(call.input(13)),
        shared_keys(call.input(14)), members(call.input(15)), groups(call.input(16)),
        out(call.output(0)), lse(call.output(1)),
        layer(call.input(11).index_below(k.shape[0])), heads(q.shape[1]), kv_heads(k.shape[2]), group(heads / kv_heads),
        window(call.setting("window")), scale(call.setting<float>("scale")), softcap(call.setting<float>("softcap")),
        causal(call.setting("causal")), latent(call.setting("latent")) {}
};

// Queries `first` to `first + count` of a sequence's new tokens, counted head by head within each token.
struct Item {
  int sequence, kv_head, first, count;
  bool decodes;
  int piece = -1;                    // of the keys that are done first; -1 for the item that finishes its queries
  const int32_t* members = nullptr;  // for a piece of a shared prefix, the rows that stand for the new tokens
};

struct Keys {
  int low = 0, high = 0;

  int pieces() const { return ceil_div(high - low, PIECE); }
  Keys piece(int index) const { return {low + index * PIECE, std::min(low + (index + 1) * PIECE, high)}; }
};

// What the pieces of each row's `early` keys leave for a query: its weighted values, their peak and their total.
class Partials {
 public:
  const std::vector<Keys> early;

  Partials(const Problem& p, std::vector<Keys> keys)
      : early(std::move(keys)), heads_(p.heads), size_(p.v.shape[4] + 2), starts_(early.size() + 1) {
    for (size_t row = 0; row < early.size(); row++) starts_[row + 1] = starts_[row] + early[row].pieces();
    sums_.reset(new float[starts_.back() * heads_ * size_]);
  }

  float* at(int64_t row, int64_t head, int piece) const {
    return sums_.get() + (starts_[row] * heads_ + head * early[row].pieces() + piece) * size_;
  }

 private:
  int64_t heads_, size_;
  std::vector<int64_t> starts_;
  std::unique_ptr<float[]> sums_;
};

// The keys that the token in `row` sees.
Keys visible(const Problem& p, int sequence, int64_t row) {
  const int64_t length = p.lengths.ints()[sequence];
  const int64_t next = length - p.starts.ints()[sequence + 1] + row + 1;  // its position, plus one
  const int64_t high = std::min(p.causal ? next : length, p.bias ? p.bias.shape[2] : length);
  return {int(p.window ? std::max<int64_t>(next - p.window, 0) : 0), int(high)};
}

struct Query {
  int64_t row, head;
  int low, high;  // the first key that it sees, and one past the last
};

// An item's place in the problem, and the steps that both forms share.
struct Work {
  const Problem& p;
  const Partials& partials;
  Item item;
  int head_dim, v_head_dim, k_width, v_width;  // the widths are whole vectors

  Work(const Problem& p, const Partials& partials, Item item)
      : p(p), partials(partials), item(item), head_dim(p.q.shape[2]), v_head_dim(p.v.shape[4]),
        k_width(round_up(head_dim, LANES)), v_width(round_up(v_head_dim, LANES)) {}

  // For a block of rows. A latent row is read in two parts, and the second may end a vector further on.
  int space_size() const { return BLOCK * std::max(k_width, v_width) + LANES; }

  Query query(int index) const {
    const int64_t flat = item.first + index, head = item.kv_head * p.group + flat % p.group;
    const int64_t row = item.members ? item.members[flat / p.group] : p.starts.ints()[item.sequence] + flat / p.group;
    const Keys early = partials.early[row];
    const Keys keys = item.piece < 0 ? visible(p, item.sequence, row) : early.piece(item.piece);
    return {row, head, item.piece < 0 ? std::max(keys.low, early.high) : keys.low, keys.high};
  }

  // With every factor of its scores folded in.
  void read_query(Query query, float* to) const {
    p.q.read((query.row * p.heads + query.head) * head_dim, head_dim, to);
    const float scale = p.query_scale ? p.scale * p.query_scale.floats()[query.row] : p.scale;
    for (int d = 0; d < head_dim; d += LANES) store(to + d, load(to + d) * scale);
    if (p.k_scale) multiply(to, p.k_scale, head_dim);
  }

  void multiply(float* row, Tensor scales, int size) const {
    for (int d = 0; d < size; d++) row[d] *= scales.floats()[(p.layer * p.kv_heads + item.kv_head) * size + d];
  }

  // Where `count` rows of a pool lie. An entry of the table that is no page reads some other page.
  void locate(Tensor pool, int key, int count, const char** rows) const {
    const int64_t page_size = pool.shape[3], bytes = pool.at(pool.shape[4]) - pool.data;
    for (int j = 0, column = key / page_size, slot = key % page_size; j < count; column++, slot = 0) {
      const int64_t entry = p.table.ints()[item.sequence * p.table.shape[1] + column];
      const int64_t page = p.layer * pool.shape[1] + std::clamp<int64_t>(entry, 0, pool.shape[1] - 1);
      const char* base = pool.data + (page * p.kv_heads + item.kv_head) * page_size * bytes;
      for (; slot < page_size && j < count; slot++) rows[j++] = base + slot * bytes;
    }
  }

  // Those rows as float32 in whole vectors, copied to `space` only if they are not that already. The last one repeats
  // to the end of the block, so that no slot is read that the sequence has not written: it may hold NaN.
  void rows_of(Tensor pool, Tensor token_scales, int key, int count, float* space, const float** rows) const {
    const char* stored[BLOCK];
    locate(pool, key, count, stored);
    const int size = pool.shape[4], width = round_up(size, LANES);
    const bool in_place = pool.type == XLA_FFI_DataType_F32 && size == width;
    for (int j = 0; j < count; j++) {
      if (!in_place) read_row(pool.type, stored[j], size, space + j * width);
      if (token_scales) {
        const float scale = token_scales.floats()[(stored[j] - pool.data) / size];  // an element is a byte
        for (float* at = space + j * width; at < space + (j + 1) * width; at += LANES) store(at, load(at) * scale);
      }
      rows[j] = in_place ? reinterpret_cast<const float*>(stored[j]) : space + j * width;
    }
    std::fill(rows + count, rows + BLOCK, rows[count - 1]);
  }

  void keys_of(int key, int count, float* space, const float** rows) const {
    if (!p.latent) return rows_of(p.k, p.k_token_scale, key, count, space, rows);
    const char *rotary[BLOCK], *latents[BLOCK];
    locate(p.k, key, count, rotary), locate(p.v, key, count, latents);
    for (int j = 0; j < count; j++) {
      float* const row = space + j * k_width;
      store(row + k_width - LANES, Floats{});
      read_row(p.k.type, rotary[j], p.k.shape[4], row), read_row(p.v.type, latents[j], v_head_dim, row + p.k.shape[4]);
      rows[j] = row;
    }
    std::fill(rows + count, rows + BLOCK, rows[count - 1]);
  }

  Floats capped(Floats scores) const { return p.softcap ? p.softcap * tanh(scores / p.softcap) : scores; }

  // Adds to one query's scores, which lie `stride` apart.
  void add_bias(Query query, int key, int count, float* scores, int stride) const {
    const int64_t* shape = p.bias.shape;
    const float* bias = p.bias.floats() + (query.row % shape[0] * shape[1] + query.head % shape[1]) * shape[2] + key;
    for (int j = 0; j < count; j++) {
      scores[j * stride] = bias[j] == -INFINITY ? -INFINITY : scores[j * stride] + bias[j];
    }
  }

  // `weighted` and `total` are relative to exp(peak).
  void finish(Query query, float* weighted, float peak, float total) const {
    if (item.piece >= 0) {
      float* const end = std::copy_n(weighted, v_head_dim, partials.at(query.row, query.head, item.piece));
      end[0] = peak, end[1] = total;
      return;
    }
    for (int piece = 0; piece < partials.early[query.row].pieces(); piece++) {
      const float* const sums = partials.at(query.row, query.head, piece);
      const float higher = std::max(peak, sums[v_head_dim]);
      const float own = std::exp(peak - higher), other = std::exp(sums[v_head_dim] - higher);
      for (int d = 0; d < v_head_dim; d++) weighted[d] = weighted[d] * own + sums[d] * other;
      peak = higher, total = total * own + sums[v_head_dim + 1] * other;
    }
    float factor = 1;
    if (p.sinks) {
      const float sink = p.sinks.floats()[query.head], higher = std::max(peak, sink);
      factor = std::exp(peak - higher), total = total * factor + std::exp(sink - higher), peak = higher;
    }
    factor = total == 0 ? 0 : factor / total;
    for (int d = 0; d < v_head_dim; d += LANES) store(weighted + d, load(weighted + d) * factor);
    if (p.v_scale) multiply(weighted, p.v_scale, v_head_dim);
    p.out.write((query.row * p.heads + query.head) * v_head_dim, v_head_dim, weighted);
    if (p.lse) p.lse.floats()[query.row * p.heads + query.head] = peak + std::log(total);
  }
};

// Calls step(key, count) for the keys from `low` to `high`, cut at multiples of BLOCK.
template <class Step>
INLINE void for_blocks(int low, int high, Step step) {
  for (int key = low; key < high;) {
    const int end = std::min<int>(round_up(key + 1, BLOCK), high);
    step(key, end - key);
    key = end;
  }
}

// sums[i] += factor(i, n) * rows[n] over n, for TOGETHER values of i. A row is V vectors.
template <int V, class Factor>
INLINE void accumulate(Floats (&sums)[TOGETHER][V], const Floats (*rows)[V], int count, Factor factor) {
  for (int n = 0; n < count; n++) {
    UNROLL for (int i = 0; i < TOGETHER; i++) {
      const Floats x = splat(factor(i, n));
      UNROLL for (int v = 0; v < V; v++) sums[i][v] = fma(x, rows[n][v], sums[i][v]);
    }
  }
}

INLINE float& lane(Floats* vectors, int index) { return reinterpret_cast<float*>(vectors)[index]; }

template <int V>
void prefill(const Work& work) {
  if constexpr (V > 1) {
    if (work.item.count <= (V - 1) * LANES) return prefill<V - 1>(work);
  }
  using Row = Floats[V];  // a number for each query
  constexpr int WIDTH = V * LANES;
  const Problem& p = work.p;
  float* space = scratch((work.k_width + work.v_width) * WIDTH + work.space_size());
  Row* const q = reinterpret_cast<Row*>(space);
  Row* const weighted = q + work.k_width;
  space += (work.k_width + work.v_width) * WIDTH;

  Row scores[BLOCK], peak, total = {}, decay;
  Query queries[WIDTH];
  int32_t lows[WIDTH], highs[WIDTH];
  for (int i = 0; i < WIDTH; i++) {  // spare lanes repeat the last query
    queries[i] = i < work.item.count ? work.query(i) : queries[i - 1];
    lows[i] = queries[i].low, highs[i] = queries[i].high;
  }
  for (int v = 0; v < V; v++) {
    for (int i = 0; i < LANES; i++) work.read_query(queries[v * LANES + i], space + i * work.k_width);
    for (int d = 0; d < work.k_width; d += LANES) transpose(space + d, work.k_width, &lane(q[d], v * LANES), WIDTH);
  }
  std::memset(weighted, 0, work.v_width * sizeof(Row));
  std::fill_n(peak, V, splat(FLOOR));

  for_blocks(lows[0], highs[WIDTH - 1], [&](int key, int count) {
    const float* rows[BLOCK];
    work.keys_of(key, count, space, rows);
    for (int j = 0; j < count; j += TOGETHER) {
      Floats sums[TOGETHER][V] = {};
      accumulate(sums, q, work.head_dim, [&](int i, int d) INLINED { return rows[j + i][d]; });
      UNROLL for (int i = 0; i < TOGETHER; i++) {
        UNROLL for (int v = 0; v < V; v++) scores[j + i][v] = sums[i][v];
      }
    }
    for (int j = 0; p.softcap && j < count; j++) {
      for (Floats& part : scores[j]) part = work.capped(part);
    }
    for (int i = 0; p.bias && i < work.item.count; i++) {
      work.add_bias(queries[i], key, count, &lane(scores[0], i), WIDTH);
    }

    for (int v = 0; v < V; v++) {
      const Ints low = load<Ints>(lows + v * LANES) - key, high = load<Ints>(highs + v * LANES) - key;
      Floats higher = peak[v], sum{};
      for (int j = 0; j < count; j++) {
        scores[j][v] = low <= j ? (j < high ? scores[j][v] : splat(-INFINITY)) : splat(-INFINITY);
        higher = max(scores[j][v], higher);
      }
      for (int j = 0; j < count; j++) sum += scores[j][v] = exp(scores[j][v] - higher);
      decay[v] = exp(peak[v] - higher), peak[v] = higher, total[v] = fma(total[v], decay[v], sum);
    }

    work.rows_of(p.v, p.v_token_scale, key, count, space, rows);
    for (int d = 0; d < work.v_head_dim; d += TOGETHER) {
      Floats sums[TOGETHER][V] = {};
      accumulate(sums, scores, count, [&](int i, int j) INLINED { return rows[j][d + i]; });
      UNROLL for (int i = 0; i < TOGETHER; i++) {
        UNROLL for (int v = 0; v < V; v++) weighted[d + i][v] = fma(weighted[d + i][v], decay[v], sums[i][v]);
      }
    }
  });

  for (int first = 0; first < work.item.count; first += LANES) {
    for (int d = 0; d < work.v_width; d += LANES) transpose(&lane(weighted[d], first), WIDTH, space + d, work.v_width);
    for (int i = first; i < std::min(first + LANES, work.item.count); i++) {
      work.finish(queries[i], space + (i - first) * work.v_width, lane(peak, i), lane(total, i));
    }
  }
}

// The block that a thread needs next, fetched a little at a time while it works on the present one. Memory serves
// several streams faster than one, so these are four: both halves of the keys, and of the values.
class Ahead {
 public:
  Ahead(const Work& work, int key, int high) : count_(std::clamp<int>(high - key, 0, BLOCK - key % BLOCK)) {
    work.locate(work.p.k, key, count_, keys_), work.locate(work.p.v, key, count_, values_);
    key_bytes_ = work.p.k.shape[4] * element_bytes(work.p.k.type);
    value_bytes_ = work.v_head_dim * element_bytes(work.p.v.type);
  }

  INLINE void fetch_share(int part, int whole) {
    for (const int half = ceil_div(count_, 2); done_ * whole < half * part; done_++) {
      const int other = std::min(half + done_, count_ - 1);
      for (int offset = 0; offset < std::max(key_bytes_, value_bytes_); offset += 64) {
        if (offset < key_bytes_) prefetch(keys_[done_] + offset), prefetch(keys_[other] + offset);
        if (offset < value_bytes_) prefetch(values_[done_] + offset), prefetch(values_[other] + offset);
      }
    }
  }

 private:
  const char *keys_[BLOCK], *values_[BLOCK];
  int count_, key_bytes_, value_bytes_, done_ = 0;
};

// weighted = weighted * decay + weights @ rows, for the channels from `d` on, V vectors at a time.
template <int V = 8>
INLINE void mix(float* weighted, float decay, const float* weights, const float** rows, int count, int d, int width) {
  for (; d + V * LANES <= width; d += V * LANES) {
    Floats sums[V] = {};
    for (int j = 0; j < count; j++) {
      UNROLL for (int v = 0; v < V; v++) sums[v] = fma(splat(weights[j]), load(rows[j] + d + v * LANES), sums[v]);
    }
    UNROLL for (int v = 0; v < V; v++) {
      store(weighted + d + v * LANES, fma(load(weighted + d + v * LANES), splat(decay), sums[v]));
    }
  }
  if constexpr (V > 1) mix<V / 2>(weighted, decay, weights, rows, count, d, width);
}

// `next` is the item that this thread will probably take after it.
void decode(const Work& work, const Work& next) {
  const Problem& p = work.p;
  const int group = work.item.count, k_width = work.k_width, v_width = work.v_width;
  float* const q = scratch(group * (k_width + v_width + BLOCK + 3) + work.space_size());
  float *const weighted = q + group * k_width, *const weights = weighted + group * v_width;
  float *const space = weights + group * BLOCK, *const peak = space + work.space_size();
  float *const total = peak + group, *const decay = total + group;
  for (int g = 0; g < group; g++) work.read_query(work.query(g), q + g * k_width), peak[g] = FLOOR, total[g] = 0;
  std::fill_n(weighted, group * v_width, 0.0f);

  const Query first = work.query(0), later = next.query(0);
  for_blocks(first.low, first.high, [&](int key, int count) {
    const float* rows[BLOCK];
    work.keys_of(key, count, space, rows);
    Ahead ahead = key + count < first.high ? Ahead(work, key + count, first.high) : Ahead(next, later.low, later.high);
    const int steps = (ceil_div(count, LANES) + 2) * group;
    int step = 0;
    for (int j = 0; j < count; j += LANES) {
      for (int g = 0; g < group; g++) {
        ahead.fetch_share(++step, steps);
        Floats sums[LANES] = {};
        for (int d = 0; d < k_width; d += LANES) {
          const Floats channels = load(q + g * k_width + d);
          UNROLL for (int i = 0; i < LANES; i++) sums[i] = fma(channels, load(rows[j + i] + d), sums[i]);
        }
        store(weights + g * BLOCK + j, work.capped(sum_each(sums)));
      }
    }

    for (int g = 0; g < group; g++) {
      ahead.fetch_share(++step, steps);
      float* const scores = weights + g * BLOCK;
      if (p.bias) work.add_bias(work.query(g), key, count, scores, 1);
      std::fill(scores + count, scores + round_up(count, LANES), -INFINITY);
      Floats highest = splat(peak[g]), sum{};
      for (int j = 0; j < count; j += LANES) highest = max(load(scores + j), highest);
      const float higher = max_lanes(highest);
      for (int j = 0; j < count; j += LANES) {
        const Floats weight = exp(load(scores + j) - higher);
        store(scores + j, weight), sum += weight;
      }
      decay[g] = exp(splat(peak[g] - higher))[0], peak[g] = higher, total[g] = total[g] * decay[g] + sum_lanes(sum);
    }

    work.rows_of(p.v, p.v_token_scale, key, count, space, rows);
    for (int g = 0; g < group; g++) {
      ahead.fetch_share(++step, steps);
      mix(weighted + g * v_width, decay[g], weights + g * BLOCK, rows, count, 0, v_width);
    }
  });
  for (int g = 0; g < group; g++) work.finish(work.query(g), weighted + g * v_width, peak[g], total[g]);
}

std::vector<Item> shared_items(const Problem& p) {
  std::vector<Item> items;
  for (int index = 0; p.groups && index < p.groups.ints()[ITEMS]; index++) {
    const int32_t* const group = p.groups.ints() + index * FIELDS;
    const int queries = group[COUNT] * p.group, size = WIDEST * LANES;
    for (int kv_head = 0; kv_head < p.kv_heads; kv_head++) {
      for (int piece = 0; piece * PIECE < group[LENGTH]; piece++) {
        for (int first = 0; first < queries; first += size) {
          const int count = std::min(size, queries - first);
          items.push_back({group[SEQUENCE], kv_head, first, count, false, piece, p.members.ints() + group[ROW]});
        }
      }
    }
  }
  return items;
}

// The pieces of each long decode item, whose keys all become `early` ones.
std::vector<Item> split_items(const Problem& p, const std::vector<Item>& items, std::vector<Keys>& early) {
  std::vector<Item> pieces;
  for (Item item : items) {
    const int64_t row = p.starts.ints()[item.sequence];
    const Keys keys = visible(p, item.sequence, row);
    if (!item.decodes || keys.pieces() < 2) continue;
    early[row] = keys;
    for (item.piece = 0; item.piece < keys.pieces(); item.piece++) pieces.push_back(item);
  }
  return pieces;
}

void run(Call call) {
  const Problem p(call);
  const bool deterministic = call.setting("deterministic");
  std::fill(p.out.data, p.out.at(p.out.size), 0);
  std::fill_n(p.lse.floats(), p.lse.size, -INFINITY);

  // Head by head, so that sequences which share pages find them in cache.
  std::vector<Item> items;
  for (int kv_head = 0; kv_head < p.kv_heads; kv_head++) {
    for (int sequence = 0; sequence < p.lengths.size; sequence++) {
      const int64_t start = p.starts.ints()[sequence], end = p.starts.ints()[sequence + 1];
      const int64_t length = p.lengths.ints()[sequence], queries = (end - start) * p.group;
      const int64_t fewest = p.causal ? end - start : 1;  // cross attention may have more queries than keys
      if (start < 0 || end > p.q.shape[0] || length < fewest || length > p.table.shape[1] * p.k.shape[3]) continue;
      const bool decodes = end - start == 1 && !deterministic;
      const int64_t size = decodes ? queries : WIDEST * LANES;
      for (int first = 0; first < queries; first += size) {
        items.push_back({sequence, kv_head, first, int(std::min(size, queries - first)), decodes});
      }
    }
  }

  std::vector<Keys> early(p.q.shape[0]);
  for (int row = 0; row < p.shared_keys.size; row++) early[row].high = p.shared_keys.ints()[row];
  std::vector<Item> pieces = shared_items(p);
  const bool has_idle_threads = int(items.size()) < BUSY_ITEMS * (Team::get().size() - 1);
  if (pieces.empty() && has_idle_threads) pieces = split_items(p, items, early);

  const Partials partials(p, std::move(early));
  const auto run_all = [&](const std::vector<Item>& list) {
    Team::get().run(list.size(), [&](int64_t index) {
      const Work work(p, partials, list[index]), next(p, partials, list[(index + 1) % list.size()]);
      work.item.decodes ? decode(work, next) : prefill<WIDEST>(work);
    });
  };
  run_all(pieces);
  run_all(items);
}

}  // namespace attention

KERNEL(accel_paged_attention, attention::run)
