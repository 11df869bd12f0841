// Between the bits of PTX's floating-point types and the host's numbers.
//
// Most instructions are computed in float. Those that name f64, or that round in a chosen direction, are computed in
// double.
#pragma once

#include "formats.h"
#include "ptx/step.h"

// The number in the low bits. The type has at most 32.
inline float decode(u32 bits, Type type) {
  switch (type.kind) {
    case Type::BFLOAT:
      return from_bfloat(bits);
    case Type::TF32:
      return std::bit_cast<float>(bits & TF32_BITS);
    case Type::E4M3:
      return E4M3.decode(bits);
    case Type::E5M2:
      return E5M2.decode(bits);
    default:
      return type.width == 16 ? from_half(bits) : std::bit_cast<float>(bits);
  }
}

// The bits of the nearest number. The type has at most 32.
inline u32 encode(float value, Type type) {
  switch (type.kind) {
    case Type::BFLOAT:
      return to_bfloat(value);
    case Type::TF32:
      return std::bit_cast<u32>(to_tf32(value));
    case Type::E4M3:
      return E4M3.encode(value);
    case Type::E5M2:
      return E5M2.encode(value);
    default:
      return type.width == 16 ? to_half(value) : std::bit_cast<u32>(value);
  }
}

inline bool needs_double(const Step& step, Type type) { return type.width == 64 || step.has("rz rm rp"); }

// One part of a register of a real type. Real is float or double.
template <class Real>
Lanes<Real> read_reals(const Warp& warp, Value value, Type type, int part = 0);
template <>
Lanes<float> read_reals(const Warp& warp, Value value, Type type, int part);
template <>
Lanes<double> read_reals(const Warp& warp, Value value, Type type, int part);

// The bits of the instruction's type, rounded and clamped as its modifiers say.
Lanes<u32> round_to_type(const Step& step, const Lanes<float>& values);
Lanes<u64> round_to_type(const Step& step, const Lanes<double>& values);

// Sets the result. `compute(part)` gives the lanes of one of its parts, as floats or doubles.
template <class Compute>
void write_reals(const Step& step, Compute compute) {
  auto low_part = round_to_type(step, compute(0));
  if (step.type().parts == 1) return step.write(low_part);
  auto high_part = round_to_type(step, compute(1));
  int width = step.type().width;
  step.write(each_lane([width](u32 low, u32 high) { return low | high << width; }, low_part, high_part));
}

// As `min` and `max`: -0 is under +0, and a NaN loses to a number unless it is to be kept.
template <bool LEAST, class Real>
Real extreme_of(Real a, Real b, bool keep_nan) {
  bool a_is_less = (a < b) | ((a == b) & (std::copysign(Real{1}, a) < 0));
  Real result = a_is_less == LEAST ? a : b;
  Real number = std::isnan(a) ? b : a;
  Real despite_nan = keep_nan ? Real{NAN} : number;
  return std::isnan(a) | std::isnan(b) ? despite_nan : result;
}
