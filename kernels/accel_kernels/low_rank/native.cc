// `add_low_rank` on a CPU, in float32. A few rows of one adapter go through both factors together.

#include "native/routes.h"
#include "native/threads.h"

namespace low_rank {

constexpr int ROWS = 4, RANKS = 4;  // whose sums stay in registers

// narrow[r][j] = x[r] . down[j], for `ranks` values of j.
void shrink(const float* const* x, const float* down, int ranks, int depth, float* narrow) {
  for (int first = 0; first < ranks; first += RANKS) {
    const float* factors[RANKS];
    for (int j = 0; j < RANKS; j++) factors[j] = down + int64_t(std::min(first + j, ranks - 1)) * depth;
    Floats sums[ROWS * RANKS] = {};
    int k = 0;
    for (; k + LANES <= depth; k += LANES) {
      UNROLL for (int j = 0; j < RANKS; j++) prefetch(factors[j] + RANKS * depth + k);
      UNROLL for (int i = 0; i < ROWS * RANKS; i++) {
        sums[i] = fma(load(x[i / RANKS] + k), load(factors[i % RANKS] + k), sums[i]);
      }
    }
    float totals[ROWS * RANKS];
    UNROLL for (int i = 0; i < ROWS * RANKS; i += LANES) store(totals + i, sum_each(sums + i));
    for (int i = 0; i < ROWS * RANKS; i++) {
      for (int rest = k; rest < depth; rest++) totals[i] += x[i / RANKS][rest] * factors[i % RANKS][rest];
      narrow[i / RANKS * ranks + std::min(first + i % RANKS, ranks - 1)] = totals[i];
    }
  }
}

struct Part {
  const float *narrow, *up;  // at this part's ranks, and at column 0
  int rank, ranks, columns;
};

// y[r][n] += narrow[r] . up[:, n] for the first `count` rows and the columns from `n` to `end`, V vectors at a time.
template <int V = REGISTERS / 8>
void expand(Part part, float* const* y, int count, int n, int end) {
  for (; n + V * LANES <= end; n += V * LANES) {
    Floats sums[ROWS][V] = {};
    for (int j = 0; j < part.rank; j++) {
      UNROLL for (int v = 0; v < V; v++) {
        const float* const factors = part.up + int64_t(j) * part.columns + n + v * LANES;
        prefetch(factors + 2 * V * LANES);
        UNROLL for (int r = 0; r < ROWS; r++) {
          sums[r][v] = fma(splat(part.narrow[r * part.ranks + j]), load(factors), sums[r][v]);
        }
      }
    }
    UNROLL for (int r = 0; r < ROWS; r++) {
      UNROLL for (int v = 0; v < V; v++) {
        if (r < count) store(y[r] + n + v * LANES, load(y[r] + n + v * LANES) + sums[r][v]);
      }
    }
  }
  if constexpr (V > 1) return expand<1>(part, y, count, n, end);
  for (; n < end; n++) {
    for (int r = 0; r < count; r++) {
      float sum = 0;
      for (int j = 0; j < part.rank; j++) sum += part.narrow[r * part.ranks + j] * part.up[j * part.columns + n];
      y[r][n] += sum;
    }
  }
}

// (y, x, down, up, adapters, layer, widths) -> y, in place
void run(Call call) {
  const Tensor x = call.input(1), down = call.input(2), up = call.input(3), widths = call.input(6), y = call.output(0);
  const int64_t adapters = up.shape[1], rank = up.shape[2], columns = up.shape[3], ranks = down.shape[2];
  const int64_t depth = x.shape[1], layer = call.input(5).index_below(up.shape[0]);
  const Routes routes(call.input(4), adapters, ROWS);
  Team::get().run(routes.blocks.size(), [&](int64_t item) {
    const Routes::Block block = routes.blocks[item];
    const float* inputs[ROWS];
    float* outputs[ROWS];
    for (int r = 0; r < ROWS; r++) {  // spare rows repeat the last
      const int64_t row = routes.order[block.start + std::min<int64_t>(r, block.count - 1)];
      inputs[r] = x.floats() + row * depth, outputs[r] = y.floats() + row * columns;
    }
    const int64_t adapter = layer * adapters + block.group;
    float* const narrow = scratch(ROWS * ranks);
    shrink(inputs, down.floats() + adapter * ranks * depth, ranks, depth, narrow);
    for (int index = 0, start = 0; index < widths.size; start += widths.ints()[index++]) {
      const Part part{narrow + index * rank, up.floats() + adapter * rank * columns, int(rank), int(ranks), int(columns)};
      expand(part, outputs, block.count, start, start + widths.ints()[index]);
    }
  });
}

}  // namespace low_rank

KERNEL(accel_add_low_rank, low_rank::run)
