// One instruction, as some lanes of one warp execute it. Every operation takes a Step.
#pragma once

#include "ptx/memories.h"
#include "ptx/operations.h"
#include "ptx/warp.h"

struct Step {
  const Instruction& instruction;
  Warp& warp;
  Mask mask;
  Memories& memories;

  Type type() const { return instruction.type; }
  bool has(Modifiers some) const { return instruction.has(some); }
  int operand_count() const { return instruction.operands.size(); }
  int element_count(int operand) const { return instruction.operands[operand].values.size(); }
  Value value(int operand, int element = 0) const { return instruction.operands.at(operand).values[element]; }

  template <class T>
  Lanes<T> read(int operand, int element = 0) const {
    return warp.read<T>(value(operand, element));
  }

  // An operand that is the same in every lane.
  template <class T>
  T read_uniform(int operand) const {
    return read<T>(operand)[lowest_lane(mask)];
  }

  Mask read_predicate(int operand) const { return warp.read_predicate(instruction.operands[operand]); }

  // The operand plus its offset.
  Lanes<u64> read_address(int operand) const {
    u64 offset = instruction.operands[operand].offset;
    return each_lane([offset](u64 base) { return base + offset; }, read<u64>(operand));
  }

  // Sets the first operand, which is the result.
  template <class T>
  void write(const Lanes<T>& values, int element = 0) const {
    warp.write(value(0, element), values, mask);
  }

  Space space() const {
    if (has("shared")) return Space::SHARED;
    if (has("global")) return Space::GLOBAL;
    if (has("param")) return Space::PARAMETER;
    return has("local") ? Space::LOCAL : Space::GENERIC;
  }

  // Where the bytes at an address operand lie, for the lanes of `mask`.
  Lanes<u8*> locate(int operand, int bytes) const {
    return memories.locate(space(), read_address(operand), bytes, warp, mask);
  }
};

// An integer of `type` in the low bits, widened to 64 by its sign or by zeros.
inline u64 extend(u64 bits, Type type) {
  int spare = 64 - type.width;
  u64 at_top = bits << spare;
  return type.is_signed() ? static_cast<i64>(at_top) >> spare : at_top >> spare;
}

// Calls `function.operator()<T>()` with the C++ type for an integer type. A predicate is a u32.
template <class Function>
auto with_integer_type(Type type, Function function) {
  if (type.width == 16)
    return type.is_signed() ? function.template operator()<i16>() : function.template operator()<u16>();
  if (type.width == 64)
    return type.is_signed() ? function.template operator()<i64>() : function.template operator()<u64>();
  return type.is_signed() ? function.template operator()<i32>() : function.template operator()<u32>();
}

// Applies `function` in every lane to as many operands as it takes, from the second on. `read` gives an operand's
// lanes.
template <class Function, class Read>
auto apply_to_sources(Function function, Read read) {
  using T = typename decltype(read(1))::value_type;
  if constexpr (std::is_invocable_v<Function, T>) {
    return each_lane(function, read(1));
  } else if constexpr (std::is_invocable_v<Function, T, T>) {
    return each_lane(function, read(1), read(2));
  } else {
    return each_lane(function, read(1), read(2), read(3));
  }
}
