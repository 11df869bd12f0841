// Floating-point arithmetic. An approximate instruction is as exact here as the host's library.
#include "ptx/rounding.h"

namespace {

template <class Real, class Function>
void compute_in(const Step& step, Function function) {
  write_reals(step, [&](int part) {
    auto read = [&](int operand) { return read_reals<Real>(step.warp, step.value(operand), step.type(), part); };
    return apply_to_sources(function, read);
  });
}

template <class Function>
void compute(const Step& step, Function function) {
  if (needs_double(step, step.type())) return compute_in<double>(step, function);
  compute_in<float>(step, function);
}

template <auto FUNCTION>
void compute_with(const Step& step) {
  compute(step, FUNCTION);
}

template <bool LEAST>
void extreme(const Step& step) {
  if (step.operand_count() > 3) throw Fault{"the mock lacks this instruction"};
  bool keep_nan = step.has("NaN");
  compute(step, [keep_nan](auto a, auto b) { return extreme_of<LEAST>(a, b, keep_nan); });
}

constexpr Operation TABLE[] = {
    {"add", compute_with<[](auto a, auto b) { return a + b; }>},
    {"sub", compute_with<[](auto a, auto b) { return a - b; }>},
    {"mul", compute_with<[](auto a, auto b) { return a * b; }>},
    {"div", compute_with<[](auto a, auto b) { return a / b; }>},
    {"fma", compute_with<[](auto a, auto b, auto c) { return std::fma(a, b, c); }>},
    {"mad", compute_with<[](auto a, auto b, auto c) { return std::fma(a, b, c); }>},
    {"neg", compute_with<[](auto a) { return -a; }>},
    {"abs", compute_with<[](auto a) { return std::abs(a); }>},
    {"copysign", compute_with<[](auto sign, auto a) { return std::copysign(a, sign); }>},
    {"rcp", compute_with<[](auto a) { return 1 / a; }>},
    {"sqrt", compute_with<[](auto a) { return std::sqrt(a); }>},
    {"rsqrt", compute_with<[](auto a) { return 1 / std::sqrt(a); }>},
    {"ex2", compute_with<[](auto a) { return std::exp2(a); }>},
    {"lg2", compute_with<[](auto a) { return std::log2(a); }>},
    {"sin", compute_with<[](auto a) { return std::sin(a); }>},
    {"cos", compute_with<[](auto a) { return std::cos(a); }>},
    {"tanh", compute_with<[](auto a) { return std::tanh(a); }>},
    {"min", extreme<true>},
    {"max", extreme<false>},
};

}  // namespace

const Operations REAL_OPERATIONS = TABLE;
