// Atomics, and reductions over a warp. The race detector does not see atomics.
#include "ptx/rounding.h"

namespace {

template <class Real>
Real combine_reals(const Step& step, Real a, Real b) {
  if (step.has("min")) return extreme_of<true>(a, b, step.has("NaN"));
  if (step.has("max")) return extreme_of<false>(a, b, step.has("NaN"));
  return a + b;
}

u64 combine_integers(const Step& step, u64 a, u64 b) {
  if (step.has("add")) return a + b;
  if (step.has("and")) return a & b;
  if (step.has("or")) return a | b;
  if (step.has("xor")) return a ^ b;
  bool a_is_less = step.type().is_signed() ? static_cast<i64>(a) < static_cast<i64>(b) : a < b;
  return a_is_less == step.has("min") ? a : b;
}

// Combines the bits of two values of the instruction's type.
u64 combine(const Step& step, u64 a, u64 b) {
  Type type = step.type();
  if (step.has("exch")) return b;
  if (!type.is_real()) return combine_integers(step, extend(a, type), extend(b, type));
  if (type.width == 64)
    return std::bit_cast<u64>(combine_reals(step, std::bit_cast<double>(a), std::bit_cast<double>(b)));
  u64 result = 0;
  for (int shift = 0; shift < type.width * type.parts; shift += type.width) {
    float part = combine_reals(step, decode(a >> shift, type), decode(b >> shift, type));
    result |= u64{encode(part, type)} << shift;
  }
  return result;
}

// `atom`, whose first operand gets the old value, and `red`, which has no such operand.
template <bool RETURNS_OLD>
void update_atomically(const Step& step) {
  const int address_operand = RETURNS_OLD ? 1 : 0;
  const int value_operand = address_operand + 1;
  int bytes = step.type().bytes();
  int elements = step.element_count(value_operand);
  Lanes<u8*> places = step.locate(address_operand, bytes * elements);
  for (int element = 0; element < elements; element++) {
    Lanes<u64> given = step.read<u64>(value_operand, element);
    Lanes<u64> old{};
    for (int lane : LanesOf{step.mask}) {
      u8* place = places[lane] + element * bytes;
      memcpy(&old[lane], place, bytes);
      u64 updated = old[lane];
      if (!step.has("cas")) {
        updated = combine(step, old[lane], given[lane]);
      } else if (memcmp(place, &given[lane], bytes) == 0) {
        updated = step.read<u64>(value_operand + 1)[lane];
      }
      memcpy(place, &updated, bytes);
    }
    if (RETURNS_OLD) step.write(old, element);
  }
}

void reduce_warp(const Step& step) {
  Lanes<u32> values = step.read<u32>(1);
  int first = lowest_lane(step.mask);
  u32 total = values[first];
  for (int lane : LanesOf{step.mask}) {
    if (lane != first) total = combine(step, total, values[lane]);
  }
  step.write(broadcast(total));
}

constexpr Operation TABLE[] = {
    {"atom", update_atomically<true>},
    {"red", update_atomically<false>},
    {"redux", reduce_warp, Operation::LAST_OPERAND},
};

}  // namespace

const Operations REDUCTION_OPERATIONS = TABLE;
