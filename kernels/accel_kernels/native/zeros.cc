// An array of zeros that takes no memory, and no time, until its pages are written.

#include <sys/mman.h>
#include <unistd.h>

#include "native/ffi.h"

namespace memory {

void zeros(Call call) {
  const Tensor out = call.output(0);
  char *start = out.data, *end = out.at(out.size);
#if defined(__linux__)  // where a private page that is given back reads as zeros
  const int64_t page = sysconf(_SC_PAGESIZE), lead = -reinterpret_cast<uintptr_t>(start) % page;
  const int64_t whole = (end - start - lead) / page * page;
  if (whole > 0 && madvise(start + lead, whole, MADV_DONTNEED) == 0) {
    std::fill_n(start, lead, 0);
    start += lead + whole;
  }
#endif
  std::fill(start, end, 0);
}

}  // namespace memory

KERNEL(accel_zeros, memory::zeros)
