// Rows sorted by the group that each has picked, and cut into blocks of work.
#pragma once

#include <vector>

#include "native/ffi.h"

struct Routes {
  struct Block {
    int64_t group, start, count;  // in `order`
  };

  std::vector<int32_t> order;  // without the rows whose id is out of range
  std::vector<Block> blocks;

  Routes(Tensor ids, int64_t groups, int64_t block_rows) {
    const auto has_group = [&](int64_t row) { return ids.ints()[row] >= 0 && ids.ints()[row] < groups; };
    std::vector<int64_t> next(groups);
    for (int64_t row = 0; row < ids.size; row++) {
      if (has_group(row)) next[ids.ints()[row]]++;
    }
    int64_t start = 0;
    for (int64_t group = 0; group < groups; group++) {
      const int64_t count = std::exchange(next[group], start);
      for (int64_t done = 0; done < count; done += block_rows) {
        blocks.push_back({group, start + done, std::min(block_rows, count - done)});
      }
      start += count;
    }
    order.resize(start);
    for (int64_t row = 0; row < ids.size; row++) {
      if (has_group(row)) order[next[ids.ints()[row]]++] = row;
    }
  }
};
