// Products of quantised panels with activations that are rounded to int8, a group of up to 32 at a time.
//
// A group's dot product is exact, and the groups are added in order. So a row's bits depend on no other row or thread.

#include "native/dots.h"
#include "native/threads.h"

namespace integer {

constexpr int COLUMNS = 64, GROUP = 32;
constexpr int TILE_ROWS = 4, VECTORS = REGISTERS / 8;  // whose dot products stay in registers
constexpr int BLOCK_ROWS = 128;                        // of x in one item of work, at most
constexpr int LINE = 64, AHEAD = 4096;                 // bytes

// A byte of a word holds a code from each plane, so a shift and a mask leave four codes of one plane.
constexpr int planes_of(int bits) { return 8 / bits; }

struct Group {
  int8_t codes[GROUP];  // for each word of weights, the four that meet its first plane, then those of the next
  float scale, sum;     // the sum of the rounded activations meets the weights' zero points
  int32_t centring;     // what a dot product lacks if each zero point is the middle code
};

template <int BITS>
void round_row(const float* x, int groups, int size, Group* to) {
  constexpr float ROUNDER = 12582912.0f;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  constexpr int PLANES = planes_of(BITS), PER_WORD = 4 * PLANES;
  for (Group* group = to; group < to + groups; group++, x += size) {
    Floats largest{}, spoiled{}, sum{};
    for (int i = 0; i < size; i += LANES) {
      const Floats values = load(x + i);
      largest = max(max(values, -values), largest), spoiled += values * 0;
    }
    const float peak = max_lanes(largest), inverse = peak > 1e-30f ? 127 / peak : 0;
    int32_t codes[GROUP];
    for (int i = 0; i < size; i += LANES) {
      const Floats shifted = load(x + i) * inverse + ROUNDER;
      store(codes + i, shifted), sum += shifted - ROUNDER;
    }
    for (int word = 0; word < size; word += PER_WORD) {
      UNROLL for (int i = 0; i < PER_WORD; i++) group->codes[word + i] = int8_t(codes[word + i % 4 * PLANES + i / 4]);
    }
    group->scale = peak / 127 + sum_lanes(spoiled);  // NaN if any value is not finite
    const float total = sum_lanes(sum);
    group->sum = group->scale * total, group->centring = total == total ? -int32_t(total) * (1 << (BITS - 1)) : 0;
  }
}

struct Shape {
  int groups, group_size, block_groups;
  int header, block_rows;  // a block is a row of scales, perhaps one of offsets, and rows of codes
};

// Adds a group's share to the sums of R rows, at VECTORS vectors of columns from those of `block` and `words` on.
template <int BITS, int R, bool OFFSETS>
INLINE void add_group(const Shape& shape, const uint32_t* block, const uint32_t* words, const Group* x, float* sums) {
  constexpr int PLANES = planes_of(BITS), NIBBLES = BITS == 8 ? 2 : 1;  // 8-bit codes go a nibble at a time
  constexpr uint32_t MASK = BITS == 2 ? 0x03030303 : 0x0F0F0F0F;
  UNROLL for (int nibble = 0; nibble < NIBBLES; nibble++) {
    Dots dots[R][VECTORS];
    const uint32_t* word = words;
    for (int k = 0; k < shape.group_size; word += COLUMNS) {
      UNROLL for (int plane = 0; plane < PLANES; plane++, k += 4) {
        Words codes[VECTORS];
        const int shift = BITS * plane + 4 * nibble;
        UNROLL for (int v = 0; v < VECTORS; v++) codes[v] = load<Words>(word + v * LANES) >> shift & MASK;
        UNROLL for (int r = 0; r < R; r++) {
          const Ints four = Ints{} + load<int32_t>(x[r * shape.groups].codes + k);
          UNROLL for (int v = 0; v < VECTORS; v++) dots[r][v].add(codes[v], four);
        }
      }
    }
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const Floats scale = load(block + v * LANES), weight = nibble ? 16 * scale : scale;
      UNROLL for (int r = 0; r < R; r++) {
        const Group& group = x[r * shape.groups];
        float* const place = sums + r * COLUMNS + v * LANES;
        Floats before = load(place);
        Ints total = dots[r][v].total();
        if (!nibble && OFFSETS) before = fma(splat(group.sum), load(block + COLUMNS + v * LANES), before);
        if (!nibble && !OFFSETS) total += group.centring;
        store(place, fma(__builtin_convertvector(total, Floats) * group.scale, weight, before));
      }
    }
  }
}

// Only the `first` tile of a panel finds it out of the cache.
template <int BITS, int R = TILE_ROWS>
void tile(Shape shape, const uint32_t* block, const Group* x, int rows, bool first, float* out, int64_t out_stride) {
  if constexpr (R > 1) {
    if (rows < R) return tile<BITS, R - 1>(shape, block, x, rows, first, out, out_stride);
  }
  alignas(LINE) float sums[R * COLUMNS] = {};
  const int group_rows = shape.group_size * BITS / 32;
  for (const Group* const end = x + shape.groups; x < end; block += shape.block_rows * COLUMNS) {
    for (int offset = 0; first && offset < 4 * shape.block_rows * COLUMNS; offset += LINE) {
      prefetch(reinterpret_cast<const char*>(block) + AHEAD + offset);
    }
    for (int part = 0; part < shape.block_groups; part++, x++) {
      const uint32_t* const words = block + (shape.header + part * group_rows) * COLUMNS;
      for (int column = 0; column < COLUMNS; column += VECTORS * LANES) {
        if (shape.header > 1) add_group<BITS, R, true>(shape, block + column, words + column, x, sums + column);
        else add_group<BITS, R, false>(shape, block + column, words + column, x, sums + column);
      }
    }
  }
  for (int r = 0; r < R; r++) std::copy_n(sums + r * COLUMNS, COLUMNS, out + r * out_stride);
}

template <int BITS>
void multiply(Tensor x, int64_t live, Tensor matrix, int block_size, Tensor out) {
  const int64_t depth = x.shape[1], panels = matrix.shape[0], width = panels * COLUMNS;
  const int size = std::min(block_size, GROUP), block_rows = matrix.shape[2];
  const Shape shape{int(depth / size), size, block_size / size, block_rows - block_size * BITS / 32, block_rows};

  Group* const groups = reinterpret_cast<Group*>(scratch(live * shape.groups * sizeof(Group) / sizeof(float)));
  const int64_t tiles = ceil_div(live, TILE_ROWS);
  Team::get().run(tiles, [&](int64_t index) {
    for (int64_t row = index * TILE_ROWS; row < std::min(live, (index + 1) * TILE_ROWS); row++) {
      round_row<BITS>(x.floats() + row * depth, shape.groups, size, groups + row * shape.groups);
    }
  });

  // Few panels are also cut across, so that the threads finish together.
  const int64_t wanted = std::min(ceil_div(8 * Team::get().size(), panels), tiles / 4);
  const int64_t blocks = std::max(ceil_div(live, BLOCK_ROWS), wanted);
  Team::get().run(panels * blocks, [&](int64_t item) {
    const int64_t panel = item / blocks, block = item % blocks;
    const auto* const weights = reinterpret_cast<const uint32_t*>(matrix.at(matrix.size / panels * panel));
    for (int64_t first = tiles * block / blocks, index = first; index < tiles * (block + 1) / blocks; index++) {
      const int64_t row = index * TILE_ROWS;
      float* const corner = out.floats() + row * width + panel * COLUMNS;
      tile<BITS>(shape, weights, groups + row * shape.groups, live - row, index == first, corner, width);
    }
  });
}

// Takes the arguments of `panels::matmul`.
void matmul(Call call) {
  const Tensor x = call.input(0), matrix = call.chosen(4), out = call.output(0);
  const int64_t live = call.input(1).index_below(x.shape[0] + 1), bits = call.setting("bits");
  std::fill(out.floats() + live * out.shape[1], out.floats() + out.size, 0.0f);
  (bits == 2 ? multiply<2> : bits == 4 ? multiply<4> : multiply<8>)(x, live, matrix, call.setting("block_size"), out);
}

}  // namespace integer

KERNEL(accel_panel_matmul_int8, integer::matmul)
