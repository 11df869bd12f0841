// The state of a warp.
#pragma once

#include <deque>

#include "ptx/code.h"
#include "ptx/lanes.h"

struct alignas(64) RegisterRow {
  Lanes<u32> lanes;
};

// A copy of `cp.async` that has been read and not yet written.
struct PendingCopy {
  u8* to;
  int bytes;
  u8 data[16];
};

struct Warp {
  int index;
  RegisterRow* registers;
  std::vector<u8> local;  // each lane's local memory in turn
  Lanes<int> next;        // the instruction that each lane is at
  Mask alive;
  Mask at_barrier;
  std::deque<std::vector<PendingCopy>> copy_groups;  // oldest first; the last is not committed yet

  // T is an integer type of 16 bits or more. A register may hold anything above the width of its last result, so a
  // reader must cut it to the width that it means.
  template <class T>
  Lanes<T> read(Value value) const;

  template <class T>
  void write(Value target, const Lanes<T>& values, Mask mask);

  Mask read_predicate(const Operand& operand) const {
    Mask mask = to_mask(read<u32>(operand.values[0]));
    return operand.negated ? ~mask : mask;
  }
};
