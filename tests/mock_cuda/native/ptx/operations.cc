// Decodes the text of an instruction.
#include "ptx/operations.h"

#include "ptx/tokens.h"

namespace {

constexpr Operation CONTROL_OPERATIONS[] = {
    {.opcode = "bra", .flow = Operation::BRANCH},
    {.opcode = "call", .flow = Operation::CALL},
    {.opcode = "ret", .flow = Operation::RETURN},
    {.opcode = "exit", .flow = Operation::EXIT},
    {.opcode = "bar", .flow = Operation::BARRIER},
    {.opcode = "barrier", .flow = Operation::BARRIER},
    {.opcode = "trap", .execute = [](const Step&) { throw Fault{"the kernel trapped"}; }},
};

// Warps take turns, and `wgmma` ends when it is issued, so there is nothing for a fence to order.
constexpr std::string_view WITHOUT_EFFECT[] = {
    "fence",     "membar",      "griddepcontrol",     "prefetch",         "createpolicy",
    "nanosleep", "wgmma.fence", "wgmma.commit_group", "wgmma.wait_group",
};

// Words that change nothing here. Any other that is not a type or a modifier makes an instruction unknown.
// clang-format off
constexpr std::string_view IGNORED_WORDS[] = {
    "rn", "rna", "approx", "full", "noftz", "satfinite",                                 // rounding
    "v2", "v4", "v8", "x1", "x2", "x4", "m8n8", "m16n8k4", "m16n8k8", "m16n8k16",        // the operands show the shape
    "cta", "gpu", "sys", "relaxed", "acquire", "release", "acq_rel", "volatile", "weak",  // ordering
    "nc", "ca", "cg", "cs", "wb", "wt", "L1", "L2", "const",                             // caches
    "sync", "aligned", "uni", "idx", "r", "wrap", "row", "col", "async", "mma_async",    // the usual form
};
// clang-format on

bool is_ignored(std::string_view word) { return word.starts_with("m64n") || std::ranges::count(IGNORED_WORDS, word); }

// Removes the first word from `text` and returns it, without a qualifier such as `::cta`.
std::string_view take_word(std::string_view& text) {
  std::string_view word = text.substr(0, text.find('.'));
  text.remove_prefix(std::min(word.size() + 1, text.size()));
  return word.substr(0, word.find("::"));
}

}  // namespace

std::string Code::describe(const Instruction& instruction) const {
  auto [ptx_line, source_file, source_line] = instruction.location;
  auto file = source_files.find(source_file);
  std::string source = file == source_files.end() ? "" : format("%s:%d, ", file->second.c_str(), source_line);
  return format("%s (%sPTX line %d)", instruction.text.c_str(), source.c_str(), ptx_line);
}

Operation unknown_operation() {
  return {.execute = [](const Step&) { throw Fault{"the mock lacks this instruction"}; }};
}

Operation find_operation(std::string_view opcode, Type type) {
  const Operations families[] = {
      type.is_real() ? REAL_OPERATIONS : INTEGER_OPERATIONS,
      CONVERSION_OPERATIONS,
      ACCESS_OPERATIONS,
      COMPARISON_OPERATIONS,
      CONTROL_OPERATIONS,
      COLLECTIVE_OPERATIONS,
      MATRIX_OPERATIONS,
      REDUCTION_OPERATIONS,
  };
  for (Operations family : families) {
    auto found = std::ranges::find(family, opcode, &Operation::opcode);
    if (found != family.end()) return *found;
  }
  return unknown_operation();
}

bool has_no_effect(std::string_view text) {
  return std::ranges::any_of(WITHOUT_EFFECT, [&](std::string_view start) { return text.starts_with(start); });
}

void decode_opcode(Instruction& instruction) {
  std::string_view rest = instruction.text;
  if (rest == "bar.warp.sync") {
    instruction.operation = find_operation(rest, {});
    return;
  }
  std::string_view opcode = take_word(rest);
  int types = 0;
  bool known = true;
  while (!rest.empty()) {
    std::string_view word = take_word(rest);
    if (auto type = parse_type(word)) {
      types++;
      if (types == 1) instruction.type = *type;
      if (types == 2) instruction.source = *type;
    } else if (u64 bit = modifier_bit(word)) {
      instruction.modifiers |= bit;
    } else if (!is_ignored(word)) {
      known = false;
    }
  }
  instruction.operation = known ? find_operation(opcode, instruction.type) : unknown_operation();
}
