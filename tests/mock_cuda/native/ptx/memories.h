// The memories that the threads of a launch can address. Each access is checked for bounds and alignment.
#pragma once

#include "driver/kernels.h"
#include "driver/memory.h"
#include "ptx/races.h"
#include "ptx/warp.h"

enum class Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAMETER };

// Where shared and local memory appear among generic addresses. No pointer of the host has these top bits.
constexpr u64 SHARED_WINDOW = u64{0xf1} << 56;
constexpr u64 LOCAL_WINDOW = u64{0xf2} << 56;

class Memories {
 public:
  explicit Memories(const Launch& launch);

  // Sets every bit of shared memory, so that what a block reads before writing it is NaN.
  void begin_block();

  // Where the bytes lie in the host's memory, for the lanes of `mask`. `bytes` is a power of two.
  Lanes<u8*> locate(Space space, const Lanes<u64>& addresses, int bytes, Warp& warp, Mask mask);

  u8* locate_shared(u32 address, int bytes);
  u8* locate_global(u64 address, int bytes);
  u8* locate_local(u32 address, int bytes, Warp& warp, int lane);

 private:
  u8* locate_parameter(u64 offset, int bytes);

  std::vector<u8> arguments_;
  std::vector<u8> shared_;
  u64 granule_bytes_;  // allocations are taken to end at a multiple of this
  Span recent_;        // the allocation of the last global access

 public:
  RaceDetector races;
};
