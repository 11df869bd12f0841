// Arithmetic and logic on integers and predicates.
#include "ptx/step.h"

namespace {

template <class T>
constexpr u32 WIDTH = 8 * sizeof(T);

// For u16x2 and s16x2.
template <class Function>
void compute_pairs(const Step& step, Function function) {
  auto of_half = [&](int shift) {
    auto half = [&](u32 pair) -> i32 { return extend(pair >> shift, step.type()); };
    return apply_to_sources(function, [&](int operand) { return each_lane(half, step.read<u32>(operand)); });
  };
  step.write(each_lane([](u16 low, u16 high) { return low | u32{high} << 16; }, of_half(0), of_half(16)));
}

// For an operation whose operands all have the instruction's type.
template <class Function>
void compute(const Step& step, Function function) {
  if (step.type().parts == 2) return compute_pairs(step, function);
  with_integer_type(step.type(), [&]<class T>() {
    step.write(apply_to_sources(function, [&](int operand) { return step.read<T>(operand); }));
  });
}

template <auto FUNCTION>
void compute_with(const Step& step) {
  compute(step, FUNCTION);
}

// For a rare operation, one lane at a time. The function gets up to four operands, of which the first is extended.
template <auto FUNCTION>
void compute_slowly(const Step& step) {
  Lanes<u64> sources[4] = {};
  for (int operand = 1; operand < step.operand_count(); operand++) sources[operand - 1] = step.read<u64>(operand);
  Lanes<u64> results;
  for (int lane : LanesOf{step.mask}) {
    u64 operands[] = {extend(sources[0][lane], step.type()), sources[1][lane], sources[2][lane], sources[3][lane]};
    results[lane] = FUNCTION(step, operands);
  }
  step.write(results);
}

template <bool LEAST>
void extreme(const Step& step) {
  bool relu = step.has("relu");
  compute(step, [relu]<class T>(T a, T b) {
    T result = LEAST ? std::min(a, b) : std::max(a, b);
    return relu ? std::max<T>(result, 0) : result;
  });
}

// `mul`, and `mad`, which has a fourth operand to add. Each keeps the low half of the product, the high half or both.
void multiply(const Step& step) {
  with_integer_type(step.type(), [&]<class T>() {
    using Wide = std::conditional_t<std::is_signed_v<T>, i64, u64>;
    using Widest = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
    auto finish = [&]<class Result>(const Lanes<Result>& product) {
      if (step.operand_count() < 4) return step.write(product);
      step.write(each_lane([](Result a, Result b) -> Result { return a + b; }, product, step.read<Result>(3)));
    };
    Lanes<T> left = step.read<T>(1);
    Lanes<T> right = step.read<T>(2);
    if (step.has("wide")) {
      finish(each_lane([](Wide a, Wide b) { return a * b; }, left, right));
    } else if (step.has("hi")) {
      finish(each_lane([](Widest a, Widest b) -> T { return a * b >> WIDTH<T>; }, left, right));
    } else {
      finish(each_lane([](T a, T b) -> T { return a * b; }, left, right));
    }
  });
}

// The host would trap on a divisor of 0, and on the least integer over -1. A GPU does not.
void divide(const Step& step) {
  compute(step, []<class T>(T a, T b) -> T {
    if (b == 0) return -1;
    if (std::is_signed_v<T> && b == T(-1)) return -a;
    return a / b;
  });
}

void remainder_of(const Step& step) {
  compute(step, []<class T>(T a, T b) -> T {
    if (b == 0) return -1;
    if (std::is_signed_v<T> && b == T(-1)) return 0;
    return a % b;
  });
}

// `lop3`: any function of three bits, given by its truth table.
void logic_of_three(const Step& step) {
  u32 table = step.read_uniform<u32>(4);
  auto look_up = [table](u32 a, u32 b, u32 c) {
    u32 result = 0;
    for (int row = 0; row < 8; row++) {
      u32 matches = (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      result |= table >> row & 1 ? matches : 0;
    }
    return result;
  };
  step.write(each_lane(look_up, step.read<u32>(1), step.read<u32>(2), step.read<u32>(3)));
}

void shift_left(const Step& step) {
  with_integer_type(step.type(), [&]<class T>() {
    auto shift = [](T value, u32 bits) -> T { return bits < WIDTH<T> ? value << bits : 0; };
    step.write(each_lane(shift, step.read<T>(1), step.read<u32>(2)));
  });
}

void shift_right(const Step& step) {
  with_integer_type(step.type(), [&]<class T>() {
    auto shift = [](T value, u32 bits) -> T {
      T sign = value < 0 ? -1 : 0;
      return bits < WIDTH<T> ? value >> bits : sign;
    };
    step.write(each_lane(shift, step.read<T>(1), step.read<u32>(2)));
  });
}

// `shf`: shifts two registers as one.
void funnel_shift(const Step& step) {
  bool left = step.has("l");
  bool clamp = step.has("clamp");
  auto shift = [=](u32 low, u32 high, u32 amount) -> u32 {
    u64 both = u64{high} << 32 | low;
    u32 bits = clamp ? std::min(amount, 32u) : amount % 32;
    return left ? both << bits >> 32 : both >> bits;
  };
  step.write(each_lane(shift, step.read<u32>(1), step.read<u32>(2), step.read<u32>(3)));
}

// `prmt`: each four bits of the selector pick one of eight bytes, or that byte's sign.
void permute_bytes(const Step& step) {
  auto permute = [](u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int place = 0; place < 4; place++) {
      u32 selector = selectors >> 4 * place;
      u32 word = selector & 4 ? high : low;
      u32 byte = word >> 8 * (selector & 3) & 0xff;
      u32 sign = byte & 0x80 ? 0xff : 0;
      result |= (selector & 8 ? sign : byte) << 8 * place;
    }
    return result;
  };
  step.write(each_lane(permute, step.read<u32>(1), step.read<u32>(2), step.read<u32>(3)));
}

u64 extract_field(const Step& step, const u64* operands) {
  u64 value = operands[0];
  int start = static_cast<u8>(operands[1]);
  int length = std::min<int>(static_cast<u8>(operands[2]), 64);
  bool is_signed = step.type().is_signed();
  if (length == 0 || (start > 63 && !is_signed)) return 0;
  u64 shifted = is_signed ? static_cast<i64>(value) >> std::min(start, 63) : value >> start;
  return extend(shifted, {step.type().kind, length});
}

u64 insert_field(const Step&, const u64* operands) {
  u64 field = operands[0];
  u64 base = operands[1];
  int start = static_cast<u8>(operands[2]);
  int length = std::min<int>(static_cast<u8>(operands[3]), 64);
  if (length == 0 || start > 63) return base;
  u64 inside = extend(~u64{0}, {Type::UNSIGNED, length}) << start;
  return (base & ~inside) | (field << start & inside);
}

u64 count_ones(const Step&, const u64* operands) { return std::popcount(operands[0]); }

u64 count_leading_zeros(const Step& step, const u64* operands) {
  return step.type().width - std::bit_width(operands[0]);
}

u64 reverse_bits(const Step& step, const u64* operands) {
  u64 result = 0;
  for (int bit = 0; bit < step.type().width; bit++) result = result << 1 | (operands[0] >> bit & 1);
  return result;
}

// `bfind`: the place of the highest bit that differs from the sign.
u64 find_highest_bit(const Step& step, const u64* operands) {
  bool negative = step.type().is_signed() && static_cast<i64>(operands[0]) < 0;
  int used = std::bit_width(negative ? ~operands[0] : operands[0]);
  if (used == 0) return -1;
  return step.has("shiftamt") ? step.type().width - used : used - 1;
}

constexpr Operation TABLE[] = {
    {"add", compute_with<[](auto a, auto b) { return a + b; }>},
    {"sub", compute_with<[](auto a, auto b) { return a - b; }>},
    {"neg", compute_with<[](auto a) { return -a; }>},
    {"abs", compute_with<[](auto a) { return a < 0 ? -a : a; }>},
    {"min", extreme<true>},
    {"max", extreme<false>},
    {"mul", multiply},
    {"mad", multiply},
    {"div", divide},
    {"rem", remainder_of},
    {"and", compute_with<[](auto a, auto b) { return a & b; }>},
    {"or", compute_with<[](auto a, auto b) { return a | b; }>},
    {"xor", compute_with<[](auto a, auto b) { return a ^ b; }>},
    {"not", compute_with<[](auto a) { return ~a; }>},
    {"lop3", logic_of_three},
    {"shl", shift_left},
    {"shr", shift_right},
    {"shf", funnel_shift},
    {"prmt", permute_bytes},
    {"bfe", compute_slowly<extract_field>},
    {"bfi", compute_slowly<insert_field>},
    {"popc", compute_slowly<count_ones>},
    {"clz", compute_slowly<count_leading_zeros>},
    {"brev", compute_slowly<reverse_bits>},
    {"bfind", compute_slowly<find_highest_bit>},
};

}  // namespace

const Operations INTEGER_OPERATIONS = TABLE;
