// Device memory, which is host memory with a table of the allocations that are live.
#pragma once

#include "driver/device.h"

struct Span {
  u64 begin = 0;
  u64 end = 0;

  bool holds(u64 address, u64 bytes) const { return begin <= address && address < end && bytes <= end - address; }
};

// Empty if no allocation is live there.
Span allocation_at(u64 address);

// Throws a Fault that names `user` unless the bytes lie in one live allocation.
void check_allocated(u64 address, u64 bytes, const char* user);

// Zeroed memory for a variable of a module.
Span allocate_variable(u64 bytes);

// Whether moving this many bytes is over the limit of `skip_over`.
bool too_large_to_move(u64 bytes);
