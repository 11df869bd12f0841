// Products with a matrix that is held in panels of 64 columns; layout.py describes them.
//
// Every sum is float32 and runs down its column in order, whatever the tile. So a row's bits depend neither on the rest
// of the batch, nor on the threads, nor, with float32 activations, on which exact type the weights are held in.

#include "native/activations.h"
#include "native/routes.h"
#include "native/threads.h"

#if defined(__AVX512BF16__) && defined(__AVX512VL__)
#define BFLOAT16_PRODUCTS 1
#else
#define BFLOAT16_PRODUCTS 0
#endif

namespace panels {

constexpr int COLUMNS = 64;
constexpr int TILE_ROWS = 6;     // of x, whose sums stay in registers
// Rows of a panel that all tiles share at a time. Few tiles wait for memory, and start sooner on a shallow slab. Many
// wait for arithmetic, and a deep one saves them reloading their sums.
constexpr int SHALLOW_SLAB = 128, DEEP_SLAB = 640, FEW_TILES = 8;
constexpr int BLOCK_ROWS = 264;  // of x in one item of work, at most
constexpr int LINE = 64;         // bytes

// A format's `walk` hands rows `from` to `to` of a panel to `use(k, row)`, as V vectors from `column` on.
// STREAMS is how many a lone tile fetches it in, and `add` is one step of a sum.

struct Widened {
  static INLINE Floats add(const float* x, Floats weights, Floats sum) { return fma(splat(*x), weights, sum); }
};

// Rows one after another, of float32 or of float16.
template <int BYTES>
struct Plain : Widened {
  static constexpr int STREAMS = 4;

  template <int V, class Use>
  INLINE void walk(const char* panel, int column, int from, int to, Use use) const {
    for (int64_t k = from; k < to; k++) {
      Floats row[V];
      UNROLL for (int v = 0; v < V; v++) {
        const char* place = panel + BYTES * (k * COLUMNS + column + v * LANES);
        row[v] = BYTES == 4 ? load(place) : widen_half(place);
      }
      use(k, row);
    }
  }
};

using Float32 = Plain<4>;
using Float16 = Plain<2>;

// Two rows share their words, so that each is one instruction from float32.
struct BFloat16 : Widened {
  static constexpr int STREAMS = 4;

  template <int V, class Use>
  INLINE void walk(const char* panel, int column, int from, int to, Use use) const {
    for (int64_t k = from; k < to; k += 2) {
      const char* pairs = panel + 2 * k * COLUMNS + 4 * column;
      Floats row[V];
      UNROLL for (int v = 0; v < V; v++) row[v] = bit_cast<Floats>(load<Words>(pairs + 4 * v * LANES) << 16);
      use(k, row);
      UNROLL for (int v = 0; v < V; v++) row[v] = bit_cast<Floats>(load<Words>(pairs + 4 * v * LANES) & 0xFFFF0000);
      use(k + 1, row);
    }
  }
};

// With TABLE, a code stands for its entry there.
template <bool TABLE>
struct Quantised : Widened {
  static constexpr int STREAMS = 1;
  int bits, block_size, block_rows;  // a block is a row of scales, perhaps one of offsets, and rows of codes
  const float* table;

  template <int V, class Use>
  INLINE void walk(const char* panel, int column, int from, int to, Use use) const {
    const int per_word = 32 / bits, header = block_rows - block_size / per_word;
    const int32_t mask = (1 << bits) - 1;
    for (int64_t k = from; k < to;) {
      const char* block = panel + 4 * (k / block_size * block_rows * COLUMNS + column);
      const char* words = block + 4 * (header + k % block_size / per_word) * COLUMNS;
      Floats scale[V], offset[V], row[V];
      UNROLL for (int v = 0; v < V; v++) {
        scale[v] = load(block + 4 * v * LANES);
        offset[v] = header > 1 ? load(block + 4 * (COLUMNS + v * LANES)) : scale[v] * -float(1 << (bits - 1));
      }
      for (int64_t end = std::min<int64_t>(to, round_up(k + 1, block_size)); k < end; words += 4 * COLUMNS) {
        Ints codes[V];
        UNROLL for (int v = 0; v < V; v++) codes[v] = load<Ints>(words + 4 * v * LANES);
        for (int i = 0; i < per_word; i++, k++) {
          UNROLL for (int v = 0; v < V; v++) {
            if constexpr (TABLE) row[v] = look_up(table, codes[v]) * scale[v];
            else row[v] = fma(__builtin_convertvector(codes[v] & mask, Floats), scale[v], offset[v]);
            codes[v] >>= Ints{} + bits;
          }
          use(k, row);
        }
      }
    }
  }
};

#if BFLOAT16_PRODUCTS
// bfloat16 on both sides. A word holds two steps of a sum, so these are walked as a float32 panel of half the depth.
struct Pairs : Float32 {
  static INLINE Floats add(const float* x, Floats weights, Floats sum) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(weights), bit_cast<__m512bh>(Words{} + load<uint32_t>(x)));
  }
};

void round_to_pairs(const float* x, int64_t count, float* pairs) {
  for (int64_t k = 0; k < count; k += LANES) {
    const __mmask16 inside = (1 << std::min<int64_t>(LANES, count - k)) - 1;
    const __m256bh rounded = _mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(inside, x + k));
    _mm256_mask_storeu_epi16(pairs + k / 2, inside, bit_cast<__m256i>(rounded));
  }
}
#endif

// The most vectors of a row that leave registers for the sums of R rows of x.
constexpr int vectors_for(int rows) {
  int vectors = COLUMNS / LANES;
  while (rows * vectors + (rows > 1 ? vectors : 0) >= REGISTERS) vectors /= 2;
  return vectors;
}

// Rows of x and of the result, at the panel's columns.
struct Rows {
  const float* x;
  float* out;
  int64_t x_stride, out_stride;

  Rows after(int64_t rows) const { return {x + rows * x_stride, out + rows * out_stride, x_stride, out_stride}; }
};

// The next slab, which is fetched while the arithmetic runs. Memory serves several streams faster than one, but each
// costs an instruction, so only a tile that waits for memory has them.
struct Ahead {
  const char* address;
  int64_t stream_bytes, step;

  Ahead(const char* start, int64_t bytes, int streams, int64_t fetches)
      : address(start), stream_bytes(bytes / streams), step(std::min<int64_t>(ceil_div(stream_bytes, fetches), LINE)) {}

  template <int STREAMS>
  INLINE void fetch() {
    UNROLL for (int i = 0; i < STREAMS; i++) prefetch(address + i * stream_bytes);
    address += step;
  }
};

// out = x[:, from:to] @ panel[from:to] for R rows, added to what `out` holds unless `first`.
// The rows come by reference: a copy in one wide load would wait for the last tile's stores to reach the cache.
template <int R, int STREAMS, class Format>
__attribute__((noinline))
void tile(Format format, const char* panel, int from, int to, const Rows& given, bool first, Ahead& shared) {
  const Rows rows{given.x, given.out, given.x_stride, given.out_stride};
  constexpr int V = vectors_for(R);
  Ahead ahead = shared;  // in registers
  for (int column = 0; column < COLUMNS; column += V * LANES) {
    Floats sums[R][V];
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = first ? Floats{} : load(rows.after(r).out + column + v * LANES);
    }
    format.template walk<V>(panel, column, from, to, [&](int64_t k, const Floats* row) INLINED {
      ahead.fetch<STREAMS>();
      UNROLL for (int r = 0; r < R; r++) {
        UNROLL for (int v = 0; v < V; v++) sums[r][v] = Format::add(rows.after(r).x + k, row[v], sums[r][v]);
      }
    });
    UNROLL for (int r = 0; r < R; r++) {
      UNROLL for (int v = 0; v < V; v++) store(rows.after(r).out + column + v * LANES, sums[r][v]);
    }
  }
  shared = ahead;
}

template <int STREAMS, int R = TILE_ROWS, class... Arguments>
INLINE void tile_of(int count, Arguments&&... arguments) {
  if (count == R) return tile<R, STREAMS>(arguments...);
  if constexpr (R > 1) tile_of<STREAMS, R - 1>(count, arguments...);
}

template <class Format>
void widen(Format format, const char* panel, int from, int to, float* slab) {
  constexpr int V = vectors_for(TILE_ROWS);
  for (int column = 0; column < COLUMNS; column += V * LANES) {
    format.template walk<V>(panel, column, from, to, [&](int64_t k, const Floats* row) INLINED {
      UNROLL for (int v = 0; v < V; v++) store(slab + (k - from) * COLUMNS + column + v * LANES, row[v]);
    });
  }
}

// One tile of rows widens the weights in its registers. Several share a widened slab.
template <class Format>
void multiply(Format format, const char* panel, int64_t panel_bytes, int depth, Rows rows, int count) {
  using Slab = std::conditional_t<std::is_base_of_v<Float32, Format>, Format, Float32>;
  const int tiles = ceil_div(count, TILE_ROWS);
  const int size = round_up(ceil_div(depth, ceil_div(depth, tiles > FEW_TILES ? DEEP_SLAB : SHALLOW_SLAB)), 16);
  for (int from = 0; from < depth; from += size) {
    const int to = std::min(from + size, depth);
    const int strips = COLUMNS / (vectors_for(ceil_div(count, tiles)) * LANES);
    const int streams = tiles > 1 ? 1 : Format::STREAMS;
    Ahead ahead(panel + panel_bytes * to / depth, panel_bytes * size / depth, streams, size * tiles * strips);
    if (tiles == 1) {
      tile_of<Format::STREAMS>(count, format, panel, from, to, rows, from == 0, ahead);
      continue;
    }
    const char* slab = panel + 4 * int64_t(from) * COLUMNS;
    if constexpr (!std::is_same_v<Format, Slab>) {
      float* wide = scratch(size * COLUMNS);
      widen(format, panel, from, to, wide);
      slab = reinterpret_cast<const char*>(wide);
    }
    for (int index = 0; index < tiles; index++) {
      const int start = count * index / tiles, end = count * (index + 1) / tiles;
      Rows part = rows.after(start);
      part.x += from;
      tile_of<1>(end - start, Slab{}, slab, 0, to - from, part, from == 0, ahead);
    }
  }
}

template <class Body>
void with_format(Call call, Tensor matrix, Body body) {
  const int bits = call.setting("bits"), block_size = call.setting("block_size");
  switch (matrix.type) {
    case XLA_FFI_DataType_F32: return body(Float32{});
    case XLA_FFI_DataType_F16: return body(Float16{});
    case XLA_FFI_DataType_U16: return body(BFloat16{});
    default: return body(Quantised<false>{{}, bits, block_size, int(matrix.shape[2]), nullptr});
  }
}

// What follows the sums, while they are still in the cache.
struct Finish {
  Tensor bias;         // as wide as the panels
  int64_t activation;  // or -1

  void operator()(int64_t panel, Rows rows, int count) const {
    if (!bias && activation < 0) return;
    Floats added[COLUMNS / LANES] = {};
    if (bias) std::memcpy(added, bias.floats() + panel * COLUMNS, sizeof added);
    const auto apply = [=](auto function) INLINED {
      for (float* out = rows.out; out < rows.after(count).out; out += rows.out_stride) {
        UNROLL for (int first = 0; first < COLUMNS / LANES; first += 4) {
          Floats x[4];
          UNROLL for (int v = 0; v < 4; v++) x[v] = load(out + (first + v) * LANES) + added[first + v];
          function(x);
          UNROLL for (int v = 0; v < 4; v++) store(out + (first + v) * LANES, x[v]);
        }
      }
    };
    if (activation < 0) return apply([](auto&) {});
    if (activation == GELU) return apply([](auto& x) INLINED { gelu_each(x); });
    apply([kind = activation](auto& x) INLINED {
      for (Floats& each : x) each = activate(kind, each);
    });
  }
};

// `x` has `live` rows of `depth` words.
template <class Format>
void multiply_all(
    Format format, const float* x, int64_t live, int64_t depth, Tensor matrix, Tensor out, Finish finish) {
  const int64_t panels = matrix.shape[0], panel_bytes = (matrix.at(matrix.size) - matrix.data) / panels;

  // Few panels are also cut across, so that the threads finish together.
  const int64_t tiles = ceil_div(live, TILE_ROWS);
  const int64_t wanted = std::min(ceil_div(8 * Team::get().size(), panels), tiles / 4);
  const int64_t blocks = std::max(ceil_div(live, BLOCK_ROWS), wanted);
  Team::get().run(panels * blocks, [&](int64_t item) {
    const int64_t block = item / panels, panel = item % panels;
    const int64_t start = tiles * block / blocks * TILE_ROWS, end = tiles * (block + 1) / blocks * TILE_ROWS;
    const Rows rows{x, out.floats() + panel * COLUMNS, depth, panels * COLUMNS};
    const char* weights = matrix.data + panel * panel_bytes;
    multiply(format, weights, panel_bytes, depth, rows.after(start), std::min(end, live) - start);
    finish(panel, rows.after(start), std::min(end, live) - start);
  });
}

// (x, live rows, table, bias, which matrix, matrices...) -> (rows, panels * 64)
void matmul(Call call) {
  const Tensor x = call.input(0), table = call.input(2), matrix = call.chosen(4);
  const Finish finish{call.input(3), call.setting("activation")};
  const Tensor out = call.output(0);
  const int64_t live = call.input(1).index_below(x.shape[0] + 1), depth = x.shape[1];
  std::fill(out.floats() + live * out.shape[1], out.floats() + out.size, 0.0f);
#if BFLOAT16_PRODUCTS
  if (call.setting("bfloat16_activations")) {
    float* const pairs = scratch(live * depth / 2);
    const int64_t size = live * depth, piece = 1 << 14;
    Team::get().run(ceil_div(size, piece), [&](int64_t item) {
      round_to_pairs(x.floats() + item * piece, std::min(piece, size - item * piece), pairs + item * piece / 2);
    });
    return multiply_all(Pairs{}, pairs, live, depth / 2, matrix, out, finish);
  }
#endif
  const auto run = [&](auto format) { multiply_all(format, x.floats(), live, depth, matrix, out, finish); };
  if (!table) return with_format(call, matrix, run);
  run(Quantised<true>{{}, 4, int(call.setting("block_size")), int(matrix.shape[2]), table.floats()});
}

// (x, groups, which matrix, matrices...) -> (pairs, panels * 64). A matrix is a stack, with one for each group.
void grouped_matmul(Call call) {
  const Tensor x = call.input(0), ids = call.input(1), out = call.output(0);
  Tensor matrix = call.chosen(2);
  const int64_t groups = *matrix.shape++, panels = matrix.shape[0], depth = x.shape[1], width = out.shape[1];
  const int64_t panel_bytes = (matrix.at(matrix.size) - matrix.data) / groups / panels, sharing = ids.size / x.shape[0];
  const Routes routes(ids, groups, BLOCK_ROWS);
  for (int64_t pair = 0; pair < ids.size; pair++) {
    if (ids.ints()[pair] < 0 || ids.ints()[pair] >= groups) std::fill_n(out.floats() + pair * width, width, 0.0f);
  }

  thread_local std::vector<float> space;  // `multiply` has the scratch
  space.resize(std::max(space.size(), routes.order.size() * depth));
  float* const sorted = space.data();
  Team::get().run(routes.blocks.size(), [&](int64_t item) {
    const Routes::Block block = routes.blocks[item];
    for (int64_t row = block.start; row < block.start + block.count; row++) {
      std::copy_n(x.floats() + routes.order[row] / sharing * depth, depth, sorted + row * depth);
    }
  });
  with_format(call, matrix, [&](auto format) {
    Team::get().run(routes.blocks.size() * panels, [&](int64_t item) {
      const Routes::Block block = routes.blocks[item / panels];
      const int64_t panel = item % panels;
      alignas(LINE) float sums[BLOCK_ROWS * COLUMNS];
      const Rows rows{sorted + block.start * depth, sums, depth, COLUMNS};
      multiply(format, matrix.data + (block.group * panels + panel) * panel_bytes, panel_bytes, depth, rows, block.count);
      for (int64_t row = 0; row < block.count; row++) {
        float* const place = out.floats() + routes.order[block.start + row] * width + panel * COLUMNS;
        std::copy_n(sums + row * COLUMNS, COLUMNS, place);
      }
    });
  });
}

// (column numbers, matrix) -> (count, depth)
void columns(Call call) {
  const Tensor ids = call.input(0), matrix = call.input(1), out = call.output(0);
  const int64_t depth = out.shape[1], panels = matrix.shape[0];
  const int64_t panel_bytes = (matrix.at(matrix.size) - matrix.data) / panels;
  with_format(call, matrix, [&](auto format) {
    Team::get().run(ids.size, [&](int64_t item) {
      const int64_t id = std::clamp<int64_t>(ids.ints()[item], 0, panels * COLUMNS - 1), lane = id % LANES;
      format.template walk<1>(
          matrix.data + id / COLUMNS * panel_bytes, id % COLUMNS - lane, 0, depth,
          [&](int64_t k, const Floats* row) INLINED { out.floats()[item * depth + k] = row[0][lane]; });
    });
  });
}

}  // namespace panels

EXPORT int accel_has_bfloat16_products() { return BFLOAT16_PRODUCTS; }

KERNEL(accel_panel_matmul, panels::matmul)
KERNEL(accel_panel_grouped_matmul, panels::grouped_matmul)
KERNEL(accel_panel_columns, panels::columns)
