// A kernel's PTX in the form that the interpreter runs.
#pragma once

#include <algorithm>
#include <map>
#include <string_view>
#include <vector>

#include "common.h"

struct Type {
  enum Kind { UNSIGNED, SIGNED, FLOAT, BFLOAT, TF32, E4M3, E5M2 };  // untyped bits and predicates are UNSIGNED

  Kind kind = UNSIGNED;
  int width = 64;  // of one part, in bits
  int parts = 1;   // 2 for a packed pair, such as f16x2

  bool is_real() const { return kind >= FLOAT; }
  bool is_signed() const { return kind == SIGNED; }
  int bytes() const { return width * parts / 8; }
};

// The words after an opcode that change what it does here.
// clang-format off
constexpr std::string_view MODIFIERS[] = {
    "global", "shared", "local", "param", "to",                                      // state spaces
    "hi", "lo", "wide", "l", "clamp", "shiftamt",                                    // integers
    "ftz", "sat", "relu", "NaN", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi",       // rounding
    "eq", "ne", "lt", "le", "gt", "ge", "ls", "hs",                                  // comparisons
    "equ", "neu", "ltu", "leu", "gtu", "geu", "num", "nan",                          // those that mind NaN
    "and", "or", "xor", "add", "min", "max", "cas", "exch",                          // reductions
    "up", "down", "bfly", "all", "any", "ballot", "trans",                           // across a warp
    "commit_group", "wait_group", "wait_all",                                        // asynchronous copies
};
// clang-format on
static_assert(std::size(MODIFIERS) <= 64);

// 0 for a word that is not in MODIFIERS.
constexpr u64 modifier_bit(std::string_view word) {
  auto found = std::ranges::find(MODIFIERS, word);
  return found == std::end(MODIFIERS) ? 0 : u64{1} << (found - MODIFIERS);
}

// Some modifiers, written as "rz rm rp". The text is read while the mock is compiled, and a wrong word stops that.
struct Modifiers {
  u64 bits = 0;

  consteval Modifiers(const char* text) {
    for (std::string_view rest = text; !rest.empty();) {
      std::string_view word = rest.substr(0, rest.find(' '));
      if (!modifier_bit(word)) throw "not in MODIFIERS";
      bits |= modifier_bit(word);
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
    }
  }
};

// A constant or a register. Registers lie in rows of 32 bits a lane, and a wide one takes two rows.
struct Value {
  enum Kind { CONSTANT, NARROW, WIDE, DYNAMIC_SHARED };  // the last becomes a constant once the kernel is laid out

  Kind kind;
  u64 number;  // the constant, or the register's first row

  static Value constant(u64 number) { return {CONSTANT, number}; }
};

// The first rows of every warp.
constexpr std::string_view SPECIAL_REGISTERS[] = {
    "%tid.x",   "%tid.y",   "%tid.z",    "%ntid.x",   "%ntid.y",   "%ntid.z", "%ctaid.x",
    "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%warpid",
};

// The shared memory of a block starts at this address, as on a GPU that reserves what lies below.
constexpr int SHARED_START = 1024;

struct Operand {
  std::vector<Value> values;  // several for `{a, b}` or `a|b`
  i64 offset = 0;             // of `[a + 4]`
  bool negated = false;       // `!a`
};

struct Step;

// What an opcode does.
struct Operation {
  enum Flow { NEXT, BRANCH, CALL, RETURN, EXIT, BARRIER };
  // The lanes that must all arrive before any goes on.
  enum Members { ANY_LANES, LAST_OPERAND, WHOLE_WARP };

  std::string_view opcode;
  void (*execute)(const Step&) = nullptr;  // if the flow is NEXT
  Members members = ANY_LANES;
  Flow flow = NEXT;
};

struct Location {
  int ptx_line = 0;
  int source_file = 0;  // 0 if unknown
  int source_line = 0;
};

struct Instruction {
  Operation operation;
  u64 modifiers = 0;
  Type type;    // the first that it names
  Type source;  // the second
  std::vector<Operand> operands;
  Operand guard;   // no value if it has none
  int target = 0;  // of a branch or a call
  Location location;
  std::string text;  // the opcode and the words after it

  // Whether it has any of them.
  bool has(Modifiers some) const { return modifiers & some.bits; }
};

struct Code {
  std::vector<Instruction> instructions;
  int register_rows = std::size(SPECIAL_REGISTERS);
  int local_bytes = 0;  // of each thread
  int dynamic_shared_start = 0;
  std::map<int, std::string> source_files;

  // For a message: what the instruction is, and where it came from.
  std::string describe(const Instruction& instruction) const;
};
