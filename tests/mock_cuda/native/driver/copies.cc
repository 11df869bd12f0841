// The driver's copies and fills.
#include "driver/copies.h"

#include <sys/mman.h>

#include "driver/memory.h"
#include "driver/streams.h"

namespace {

void record_copy(const std::string& direction, u64 bytes) {
  count("copies_" + direction);
  count("bytes_" + direction, bytes);
  trace(format("copy_%s %lu", direction.c_str(), bytes));
}

Work copy_to_device(u64 to, const void* from, u64 bytes) {
  return [=] {
    record_copy("to_device", bytes);
    check_allocated(to, bytes, "a copy to the device");
    // An input arrives even if the work on it is skipped, unless it is as large as a pool.
    bool skipped = bytes > UINT32_MAX && too_large_to_move(bytes);
    if (!skipped) memcpy(pointer_to(to), from, bytes);
  };
}

Work copy_to_host(void* to, u64 from, u64 bytes) {
  return [=] {
    record_copy("to_host", bytes);
    check_allocated(from, bytes, "a copy to the host");
    if (!too_large_to_move(bytes)) memcpy(to, pointer_to(from), bytes);
  };
}

// Zeroes whole pages by giving them back to the host, so that an empty pool of any size takes no memory.
void zero_lazily(u64 begin, u64 end) {
  const u64 page = 4096;
  u64 inner_begin = round_up(begin, page);
  u64 inner_end = end / page * page;
  memset(pointer_to(begin), 0, inner_begin - begin);
  madvise(pointer_to(inner_begin), inner_end - inner_begin, MADV_DONTNEED);
  memset(pointer_to(inner_end), 0, end - inner_end);
}

}  // namespace

Work copy_on_device(u64 to, u64 from, u64 bytes) {
  return [=] {
    record_copy("on_device", bytes);
    check_allocated(from, bytes, "the source of a copy");
    check_allocated(to, bytes, "the target of a copy");
    if (!too_large_to_move(bytes)) memmove(pointer_to(to), pointer_to(from), bytes);
  };
}

Work fill(u64 to, u32 value, int element_bytes, u64 elements) {
  return [=] {
    u64 bytes = elements * element_bytes;
    count("fills");
    trace(format("fill %lu", bytes));
    check_allocated(to, bytes, "a fill");
    if (value == 0 && bytes > 1 << 20) return zero_lazily(to, to + bytes);
    if (too_large_to_move(elements)) return;
    for (u64 offset = 0; offset < bytes; offset += element_bytes)
      memcpy(pointer_to(to + offset), &value, element_bytes);
  };
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, copy_to_device(to, from, bytes));
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, copy_to_host(to, from, bytes));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMCPY, copy_on_device(to, from, bytes));
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  return cuMemcpyHtoDAsync(to, from, bytes, nullptr);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) { return cuMemcpyDtoHAsync(to, from, bytes, nullptr); }

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t elements, CUstream stream) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMSET, fill(to, value, 1, elements));
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t elements, CUstream stream) {
  return enqueue(stream, CU_GRAPH_NODE_TYPE_MEMSET, fill(to, value, 4, elements));
}

CUresult cuStreamWriteValue64(CUstream, CUdeviceptr to, cuuint64_t value, unsigned) {
  *pointer_to<u64>(to) = value;
  return CUDA_SUCCESS;
}
