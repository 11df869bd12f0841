// Moves between registers, and conversions between types.
#include "ptx/rounding.h"

namespace {

// `mov {a, b}, c`
void unpack(const Step& step) {
  int pieces = step.element_count(0);
  int width = step.type().width / pieces;
  Lanes<u64> whole = step.read<u64>(1);
  for (int piece = 0; piece < pieces; piece++) {
    step.write(each_lane([=](u64 bits) { return bits >> piece * width; }, whole), piece);
  }
}

// `mov c, {a, b}`
void pack(const Step& step) {
  int pieces = step.element_count(1);
  Type piece_type{Type::UNSIGNED, step.type().width / pieces};
  Lanes<u64> whole{};
  for (int piece = 0; piece < pieces; piece++) {
    auto insert = [=](u64 rest, u64 bits) { return rest | extend(bits, piece_type) << piece * piece_type.width; };
    whole = each_lane(insert, whole, step.read<u64>(1, piece));
  }
  step.write(whole);
}

void move(const Step& step) {
  if (step.element_count(0) > 1) return unpack(step);
  if (step.element_count(1) > 1) return pack(step);
  if (step.type().width == 64 || step.instruction.operands[1].offset) return step.write(step.read_address(1));
  step.write(step.read<u32>(1));
}

// `cvta`: to or from a generic address.
void convert_address(const Step& step) {
  u64 window = 0;
  if (step.has("shared")) window = SHARED_WINDOW;
  if (step.has("local")) window = LOCAL_WINDOW;
  u64 shift = step.has("to") ? -window : window;
  step.write(each_lane([shift](u64 address) { return address + shift; }, step.read_address(1)));
}

u64 largest_of(Type type) { return ~u64{0} >> (64 - type.width + type.is_signed()); }

i64 least_of(Type type) { return type.is_signed() ? ~largest_of(type) : 0; }

Lanes<u64> read_integers(const Step& step) {
  Type source = step.instruction.source;
  return each_lane([source](u64 bits) { return extend(bits, source); }, step.read<u64>(1));
}

void integer_to_integer(const Step& step) {
  Type type = step.type();
  Lanes<u64> values = read_integers(step);
  if (step.has("sat")) {
    bool from_signed = step.instruction.source.is_signed();
    auto saturate = [=](u64 value) -> u64 {
      bool negative = from_signed && static_cast<i64>(value) < 0;
      return negative ? std::max<i64>(value, least_of(type)) : std::min(value, largest_of(type));
    };
    values = each_lane(saturate, values);
  }
  step.write(each_lane([type](u64 value) { return extend(value, type); }, values));
}

void integer_to_real(const Step& step) {
  Lanes<u64> integers = read_integers(step);
  bool from_signed = step.instruction.source.is_signed();
  Lanes<double> values = from_signed ? cast_lanes<double>(cast_lanes<i64>(integers)) : cast_lanes<double>(integers);
  step.write(round_to_type(step, values));
}

// Rounds to a whole number, if the instruction asks for that.
template <class Real>
Lanes<Real> round_to_whole(const Step& step, const Lanes<Real>& values) {
  if (step.has("rni")) return each_lane([](Real value) { return std::nearbyint(value); }, values);
  if (step.has("rzi")) return each_lane([](Real value) { return std::trunc(value); }, values);
  if (step.has("rmi")) return each_lane([](Real value) { return std::floor(value); }, values);
  if (step.has("rpi")) return each_lane([](Real value) { return std::ceil(value); }, values);
  return values;
}

// It saturates, and NaN becomes 0.
void real_to_integer(const Step& step) {
  Type type = step.type();
  auto saturate = [type](double value) -> u64 {
    if (std::isnan(value)) return 0;
    if (value >= static_cast<double>(largest_of(type))) return largest_of(type);
    if (value <= static_cast<double>(least_of(type))) return least_of(type);
    return value < 0 ? static_cast<i64>(value) : static_cast<u64>(value);
  };
  Lanes<double> values = read_reals<double>(step.warp, step.value(1), step.instruction.source);
  step.write(each_lane(saturate, round_to_whole(step, values)));
}

// A packed result comes from a packed source, or from two sources of which the first gives the high part.
template <class Real>
void real_to_real(const Step& step) {
  Type source = step.instruction.source;
  bool has_two_sources = step.type().parts > source.parts;
  write_reals(step, [&](int part) {
    if (has_two_sources) return read_reals<Real>(step.warp, step.value(2 - part), source);
    return round_to_whole(step, read_reals<Real>(step.warp, step.value(1), source, part));
  });
}

void convert(const Step& step) {
  Type source = step.instruction.source;
  if (!source.is_real()) return step.type().is_real() ? integer_to_real(step) : integer_to_integer(step);
  if (!step.type().is_real()) return real_to_integer(step);
  if (needs_double(step, source) || needs_double(step, step.type())) return real_to_real<double>(step);
  real_to_real<float>(step);
}

constexpr Operation TABLE[] = {
    {"mov", move},
    {"cvt", convert},
    {"cvta", convert_address},
};

}  // namespace

const Operations CONVERSION_OPERATIONS = TABLE;
