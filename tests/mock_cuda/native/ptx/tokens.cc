// Splits PTX into tokens, and reads numbers, types and declarations.
#include "ptx/tokens.h"

#include <cstdio>

namespace {

bool is_word_character(char character) { return isalnum(character) || strchr("_$%.", character); }

// A word may hold `::`, as `shared::cta` does. Any other character is a token by itself.
size_t token_length(std::string_view text) {
  size_t length = 0;
  while (length < text.size()) {
    if (is_word_character(text[length])) {
      length += 1;
    } else if (length > 0 && text.substr(length, 2) == "::") {
      length += 2;
    } else {
      break;
    }
  }
  return std::max<size_t>(length, 1);
}

std::string_view up_to(std::string_view text, std::string_view end) { return text.substr(0, text.find(end)); }

// Reads `.file 1 "/a/b/c.py"`, and keeps "b/c.py".
void add_source_file(const std::string& line, Tokens& tokens) {
  int number = 0;
  char quoted[1024] = "";
  sscanf(line.c_str(), ".file %d \"%1023[^\"]", &number, quoted);
  std::string path = quoted;
  size_t folder_start = path.rfind('/', path.rfind('/') - 1) + 1;
  tokens.source_files[number] = path.substr(folder_start);
}

}  // namespace

Tokens tokenize(std::string_view text) {
  Tokens tokens;
  Location location{.ptx_line = 1};
  while (!text.empty()) {
    std::string_view piece = text.substr(0, token_length(text));
    if (isspace(text[0])) {
      location.ptx_line += text[0] == '\n';
    } else if (text.starts_with("//")) {
      piece = up_to(text, "\n");
    } else if (text.starts_with("/*")) {
      piece = text.substr(0, up_to(text, "*/").size() + 2);
      location.ptx_line += std::ranges::count(piece, '\n');
    } else if (piece == ".file") {
      piece = up_to(text, "\n");
      add_source_file(std::string(piece), tokens);
    } else if (piece == ".loc") {
      piece = up_to(text, "\n");
      sscanf(std::string(piece).c_str(), ".loc %d %d", &location.source_file, &location.source_line);
    } else {
      tokens.list.push_back({piece, location});
    }
    text.remove_prefix(piece.size());
  }
  return tokens;
}

void Cursor::skip_block() {
  skip_past("{");
  for (int depth = 1; depth > 0;) {
    std::string_view token = take();
    if (token == "{") depth++;
    if (token == "}") depth--;
  }
}

bool is_number(std::string_view token) { return !token.empty() && isdigit(token[0]); }

u64 parse_number(std::string_view token) {
  std::string text(token);
  bool is_float = text.size() > 2 && text[0] == '0' && strchr("fFdD", text[1]);
  return is_float ? strtoull(&text[2], nullptr, 16) : strtoull(text.c_str(), nullptr, 0);
}

std::optional<Type> parse_type(std::string_view word) {
  static const auto& named = *new std::map<std::string_view, Type>{
      {"pred", {Type::UNSIGNED, 1}},   {"u16x2", {Type::UNSIGNED, 16, 2}}, {"s16x2", {Type::SIGNED, 16, 2}},
      {"f16x2", {Type::FLOAT, 16, 2}}, {"bf16", {Type::BFLOAT, 16}},       {"bf16x2", {Type::BFLOAT, 16, 2}},
      {"tf32", {Type::TF32, 32}},      {"e4m3x2", {Type::E4M3, 8, 2}},     {"e5m2x2", {Type::E5M2, 8, 2}},
  };
  if (auto found = named.find(word); found != named.end()) return found->second;
  if (word.size() < 2 || word.find_first_not_of("0123456789", 1) != word.npos) return std::nullopt;
  int width = parse_number(word.substr(1));
  if (width > 64) return std::nullopt;
  if (word[0] == 'b' || word[0] == 'u') return Type{Type::UNSIGNED, width};
  if (word[0] == 's') return Type{Type::SIGNED, width};
  if (word[0] == 'f') return Type{Type::FLOAT, width};
  return std::nullopt;
}

Variable parse_variable(Cursor& cursor) {
  Variable variable;
  i64 elements = 1;
  while (cursor.peek().starts_with('.')) {
    std::string_view word = cursor.take();
    if (word.ends_with(".align")) {
      variable.alignment = parse_number(cursor.take());
    } else if (word == ".v2" || word == ".v4") {
      elements = parse_number(word.substr(2));
    } else if (auto type = parse_type(word.substr(1))) {
      variable.element_bytes = std::max(type->bytes(), 1);
    }
  }
  variable.name = cursor.take();
  while (cursor.accept("[")) {
    elements *= is_number(cursor.peek()) ? parse_number(cursor.take()) : 0;
    cursor.skip_past("]");
  }
  variable.alignment = std::max(variable.alignment, variable.element_bytes);
  variable.bytes = elements * variable.element_bytes;
  return variable;
}
