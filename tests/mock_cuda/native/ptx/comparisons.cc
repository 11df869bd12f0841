// Comparisons and selection.
#include "ptx/rounding.h"

namespace {

template <class T>
Mask compare_lanes(const Step& step, const Lanes<T>& left, const Lanes<T>& right) {
  u32 if_less = step.has("lt le ne lo ls ltu leu neu num");
  u32 if_equal = step.has("eq le ge ls hs equ leu geu num");
  u32 if_greater = step.has("gt ge ne hi hs gtu geu neu num");
  u32 if_unordered = step.has("equ neu ltu leu gtu geu nan");
  auto holds = [=](T a, T b) -> u32 {
    u32 less = a < b;
    u32 equal = a == b;
    u32 greater = a > b;
    u32 unordered = ~(less | equal | greater);
    return (less & if_less) | (equal & if_equal) | (greater & if_greater) | (unordered & if_unordered);
  };
  return to_mask(each_lane(holds, left, right));
}

template <class Real>
Mask compare_reals(const Step& step, Type type, int part) {
  auto read = [&](int operand) { return read_reals<Real>(step.warp, step.value(operand), type, part); };
  return compare_lanes(step, read(1), read(2));
}

// The lanes in which one part of the second and third operands stands in the instruction's relation.
Mask compare(const Step& step, Type type, int part) {
  if (type.is_real())
    return type.width == 64 ? compare_reals<double>(step, type, 0) : compare_reals<float>(step, type, part);
  return with_integer_type(type, [&]<class T>() { return compare_lanes(step, step.read<T>(1), step.read<T>(2)); });
}

// Joins an outcome with the predicate that is the fourth operand, if there is one.
Mask join(const Step& step, Mask outcome) {
  if (step.has("and")) return outcome & step.read_predicate(3);
  if (step.has("or")) return outcome | step.read_predicate(3);
  if (step.has("xor")) return outcome ^ step.read_predicate(3);
  return outcome;
}

// `setp`. A second result is the outcome for the high part of a pair, or else the opposite of the first.
void set_predicate(const Step& step) {
  Type type = step.type();
  Mask outcome = compare(step, type, 0);
  Mask first = join(step, outcome);
  if (step.element_count(0) == 2) {
    Mask second = join(step, type.parts == 2 ? compare(step, type, 1) : ~outcome);
    step.write(from_mask(second), 1);
  }
  step.write(from_mask(first));
}

// `set`: each part of the result is 0, or else 1.0 or all ones.
void set_value(const Step& step) {
  Type source = step.instruction.source;
  u32 all_ones = source.parts == 2 ? UINT16_MAX : UINT32_MAX;
  u32 truth = step.type().is_real() ? encode(1, step.type()) : all_ones;
  Lanes<u32> results{};
  for (int part = 0; part < source.parts; part++) {
    for (int lane : LanesOf{join(step, compare(step, source, part))}) results[lane] |= truth << 16 * part;
  }
  step.write(results);
}

template <class Word>
void select_words(const Step& step) {
  auto choose = [](Word chosen, Word other, u32 predicate) { return predicate ? chosen : other; };
  step.write(each_lane(choose, step.read<Word>(1), step.read<Word>(2), from_mask(step.read_predicate(3))));
}

void select_by_predicate(const Step& step) {
  step.type().width == 64 ? select_words<u64>(step) : select_words<u32>(step);
}

constexpr Operation TABLE[] = {
    {"setp", set_predicate},
    {"set", set_value},
    {"selp", select_by_predicate},
};

}  // namespace

const Operations COMPARISON_OPERATIONS = TABLE;
