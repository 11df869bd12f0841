// PTX text as tokens, and the small pieces of its grammar that occur everywhere.
#pragma once

#include <optional>

#include "ptx/code.h"

struct Token {
  std::string_view text;
  Location location;
};

// Refers to the text, which must outlive it.
struct Tokens {
  std::vector<Token> list;
  std::map<int, std::string> source_files;
};

// Drops comments, and turns `.file` and `.loc` into locations.
Tokens tokenize(std::string_view text);

// A place among tokens. Moving past the last is a Fault.
class Cursor {
 public:
  explicit Cursor(const Tokens& tokens) : next_(tokens.list.data()), end_(next_ + tokens.list.size()) {}

  bool at_end() const { return next_ == end_; }
  Location location() const { return next_->location; }
  std::string_view peek(int ahead = 0) const { return ahead < end_ - next_ ? next_[ahead].text : ""; }

  std::string_view take() {
    if (at_end()) throw Fault{"the PTX ends too soon"};
    return (next_++)->text;
  }

  // Takes the next token if it is `text`.
  bool accept(std::string_view text) {
    bool matches = peek() == text;
    if (matches) next_++;
    return matches;
  }

  void skip_past(std::string_view text) {
    while (take() != text) continue;
  }

  // Skips to the next `{`, and past the `}` that closes it.
  void skip_block();

 private:
  const Token* next_;
  const Token* end_;
};

bool is_number(std::string_view token);

// An integer, or the bits of a float that is written in hexadecimal (0f3F800000).
u64 parse_number(std::string_view token);

std::optional<Type> parse_type(std::string_view word);

struct Variable {
  std::string_view name;
  int alignment = 1;
  int element_bytes = 8;
  i64 bytes = 0;  // 0 for an array of no stated size
};

// Reads a declaration such as `.shared .align 16 .b8 name[64]`.
Variable parse_variable(Cursor& cursor);
