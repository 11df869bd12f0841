// A value for each lane of a warp. Arithmetic is done for all 32 at once, in loops that the compiler vectorises.
#pragma once

#include <array>

#include "common.h"

constexpr int WARP_SIZE = 32;

template <class T>
using Lanes = std::array<T, WARP_SIZE>;

using Mask = u32;  // a bit for each lane

constexpr Mask ALL_LANES = ~Mask{0};

inline Mask first_lanes(int count) { return count >= WARP_SIZE ? ALL_LANES : (Mask{1} << count) - 1; }

inline int lowest_lane(Mask mask) { return std::countr_zero(mask); }

// For `for (int lane : LanesOf{mask})`.
struct LanesOf {
  Mask rest;

  LanesOf begin() const { return *this; }
  LanesOf end() const { return {0}; }
  int operator*() const { return lowest_lane(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator==(const LanesOf&) const = default;
};

// Applies `function` in every lane. An idle lane holds anything, so the function must not trap on any input.
template <class Function, class... T>
auto each_lane(Function function, const Lanes<T>&... inputs) {
  Lanes<decltype(function(inputs[0]...))> results;
  for (int lane = 0; lane < WARP_SIZE; lane++) results[lane] = function(inputs[lane]...);
  return results;
}

template <class To, class From>
Lanes<To> cast_lanes(const Lanes<From>& values) {
  return each_lane([](From value) { return static_cast<To>(value); }, values);
}

template <class T>
Lanes<T> broadcast(T value) {
  return each_lane([value] { return value; });
}

// The lanes whose lowest bit is set.
inline Mask to_mask(const Lanes<u32>& predicates) {
  Mask mask = 0;
  for (int lane = 0; lane < WARP_SIZE; lane++) mask |= (predicates[lane] & 1) << lane;
  return mask;
}

inline Lanes<u32> from_mask(Mask mask) {
  Lanes<u32> predicates;
  for (int lane = 0; lane < WARP_SIZE; lane++) predicates[lane] = mask >> lane & 1;
  return predicates;
}
