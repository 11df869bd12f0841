// Equivalents of the kernels that are compiled into JAX's CUDA plugin.
#include "driver/builtins.h"

#include <algorithm>
#include <numeric>

#include "driver/elements.h"
#include "driver/memory.h"

namespace {

void do_nothing(const Launch&) {}

// Repeats the start of a buffer up to its end.
void repeat_buffer(const Launch& launch) {
  auto* data = launch.argument<u8*>(0);
  auto period = launch.argument<i64>(1);
  auto bytes = launch.argument<i64>(2);
  if (too_large_to_move(bytes)) return;
  for (i64 offset = period; offset < bytes; offset += period) {
    memcpy(data + offset, data, std::min(period, bytes - offset));
  }
}

// One pass of CUB's radix sort of int32 keys with 32-bit values: a stable sort by one digit.
void sort_by_digit(const Launch& launch) {
  auto* sorted_keys = launch.argument<u32*>(4);
  auto* keys = launch.argument<const u32*>(5);
  auto* sorted_values = launch.argument<u32*>(6);
  auto* values = launch.argument<const u32*>(7);
  auto size = launch.argument<u32>(8);
  auto shift = launch.argument<u32>(9);
  u32 radix = 1 << launch.argument<u32>(10);
  auto digit = [&](u32 index) { return ((keys[index] ^ INT32_MIN) >> shift) % radix; };

  std::vector<u32> next_place(radix + 1);
  for (u32 index = 0; index < size; index++) next_place[digit(index) + 1]++;
  std::partial_sum(next_place.begin(), next_place.end(), next_place.begin());
  for (u32 index = 0; index < size; index++) {
    u32 place = next_place[digit(index)]++;
    sorted_keys[place] = keys[index];
    sorted_values[place] = values[index];
  }
}

// XLA's top-k, with a block for each row.
template <cudaDataType TYPE>
void top_k(const Launch& launch) {
  RealArray values{launch.argument<u64>(0), TYPE};
  auto columns = launch.argument<int>(1);
  RealArray top_values{launch.argument<u64>(2), TYPE};
  auto* top_columns = launch.argument<int*>(3);
  auto k = launch.argument<int>(4);

  std::vector<int> order(columns);
  for (i64 row = 0; row < launch.grid.x; row++) {
    auto value = [&](int column) { return values.load(row * columns + column); };
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), value);
    for (int rank = 0; rank < k; rank++) {
      top_values.store(row * k + rank, value(order[rank]));
      top_columns[row * k + rank] = order[rank];
    }
  }
}

struct Builtin {
  std::vector<const char*> name_parts;
  void (*run)(const Launch&);
  std::vector<int> parameter_bytes;
};

// The first whose parts are all in a kernel's name applies.
const Builtin BUILTINS[] = {
    // The autotuner's delay and checks.
    {{"DelayKernel"}, do_nothing},
    {{"RedzoneAllocatorKernel"}, do_nothing},
    {{"_comparison"}, do_nothing},
    {{"RepeatBufferKernel"}, repeat_buffer, {8, 8, 8}},
    // `sort_by_digit` counts the digits itself.
    {{"RadixSortHistogram"}, do_nothing},
    {{"RadixSortExclusiveSum"}, do_nothing},
    {{"RadixSortOnesweep", "SortOrderE0Eij"}, sort_by_digit, {8, 8, 8, 8, 8, 8, 8, 8, 4, 4, 4}},
    {{"RadixSortOnesweep", "SortOrderE0Eii"}, sort_by_digit, {8, 8, 8, 8, 8, 8, 8, 8, 4, 4, 4}},
    {{"3RunIL", "bfloat16"}, top_k<CUDA_R_16BF>, {8, 4, 8, 8, 4}},
    {{"3RunIL"}, top_k<CUDA_R_32F>, {8, 4, 8, 8, 4}},
};

}  // namespace

Kernel builtin_kernel(const std::string& name) {
  Kernel kernel{.name = name};
  auto is_in_name = [&](const char* part) { return name.find(part) != name.npos; };
  for (const Builtin& builtin : BUILTINS) {
    if (!std::ranges::all_of(builtin.name_parts, is_in_name)) continue;
    kernel.builtin = builtin.run;
    for (int bytes : builtin.parameter_bytes) kernel.add_parameter(bytes, bytes);
    break;
  }
  return kernel;
}
