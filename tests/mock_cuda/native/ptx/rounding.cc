// Decodes and rounds the lanes of a warp. The common types have loops of their own, which vectorise.
#include "ptx/rounding.h"

#include <cfloat>

namespace {

bool is_float32(Type type) { return type.kind == Type::FLOAT && type.width == 32; }

Lanes<float> decode_lanes(const Lanes<u32>& bits, Type type) {
  if (is_float32(type)) return std::bit_cast<Lanes<float>>(bits);
  if (type.kind == Type::BFLOAT) return each_lane([](u32 low) { return from_bfloat(low); }, bits);
  return each_lane([type](u32 low) { return decode(low, type); }, bits);
}

Lanes<u32> encode_lanes(const Lanes<float>& values, Type type) {
  if (is_float32(type)) return std::bit_cast<Lanes<u32>>(values);
  if (type.kind == Type::BFLOAT) return each_lane([](float value) -> u32 { return to_bfloat(value); }, values);
  return each_lane([type](float value) { return encode(value, type); }, values);
}

template <class Real>
Lanes<Real> clamp(const Step& step, Lanes<Real> values) {
  if (step.has("sat")) values = each_lane([](Real x) { return x > 0 ? std::min<Real>(x, 1) : 0; }, values);
  if (step.has("relu")) values = each_lane([](Real x) { return x < 0 ? 0 : x; }, values);
  if (step.has("ftz") && is_float32(step.type())) {
    values = each_lane([](Real x) { return std::abs(x) < FLT_MIN ? std::copysign(Real{0}, x) : x; }, values);
  }
  return values;
}

// Moves to the neighbouring number if the nearest lies on the wrong side of the exact value.
u64 direct_rounding(const Step& step, double exact, u32 nearest_bits) {
  double nearest = decode(nearest_bits, step.type());
  bool too_large = std::abs(nearest) > std::abs(exact);
  bool wrong =
      (step.has("rz") && too_large) || (step.has("rm") && nearest > exact) || (step.has("rp") && nearest < exact);
  if (!wrong) return nearest_bits;
  return too_large ? nearest_bits - 1 : nearest_bits + 1;
}

}  // namespace

template <>
Lanes<float> read_reals(const Warp& warp, Value value, Type type, int part) {
  if (part == 0) return decode_lanes(warp.read<u32>(value), type);
  return decode_lanes(each_lane([type](u32 pair) { return pair >> type.width; }, warp.read<u32>(value)), type);
}

template <>
Lanes<double> read_reals(const Warp& warp, Value value, Type type, int part) {
  if (type.width == 64) return std::bit_cast<Lanes<double>>(warp.read<u64>(value));
  return cast_lanes<double>(read_reals<float>(warp, value, type, part));
}

Lanes<u32> round_to_type(const Step& step, const Lanes<float>& values) {
  if (!step.has("sat relu ftz")) return encode_lanes(values, step.type());
  return encode_lanes(clamp(step, values), step.type());
}

Lanes<u64> round_to_type(const Step& step, const Lanes<double>& values) {
  Lanes<double> exact = clamp(step, values);
  if (step.type().width == 64) return std::bit_cast<Lanes<u64>>(exact);  // always to nearest
  Lanes<u32> nearest = encode_lanes(cast_lanes<float>(exact), step.type());
  if (!step.has("rz rm rp")) return cast_lanes<u64>(nearest);
  return each_lane([&](double value, u32 bits) { return direct_rounding(step, value, bits); }, exact, nearest);
}
