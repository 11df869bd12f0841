// What the kernels need of the operating system: threads, and memory that is untouched.

#include <sys/mman.h>
#include <unistd.h>

#include "native/threads.h"

EXPORT int accel_start_threads(int threads) { return Team::get().start(threads); }

namespace memory {

// Half a pool, as zeros that take no memory, and no time, until their pages are written.
void zeros(Call call) {
  const Tensor out = call.output(0);
  char *start = out.data, *end = out.at(out.size);
#if defined(__linux__)  // where a private page that is given back reads as zeros
  const int64_t page = sysconf(_SC_PAGESIZE), lead = -reinterpret_cast<uintptr_t>(start) % page;
  const int64_t whole = (end - start - lead) / page * page;
  if (whole > 0 && madvise(start + lead, whole, MADV_DONTNEED) == 0) {
    // Attention jumps between pages, and huge ones spare it TLB misses. Each layer starts with small ones, so that a
    // short job does not wait for hundreds of megabytes to be cleared.
    const int64_t layer = whole / out.shape[0] / page * page, small = 1 << 21;
    for (int64_t index = 0; layer > small && index < out.shape[0]; index++) {
      madvise(start + lead + index * layer + small, layer - small, MADV_HUGEPAGE);
    }
    std::fill_n(start, lead, 0);
    start += lead + whole;
  }
#endif
  std::fill(start, end, 0);
}

}  // namespace memory

KERNEL(accel_zeros, memory::zeros)
