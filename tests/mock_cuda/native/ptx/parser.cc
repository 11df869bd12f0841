// Reads what a PTX module declares at its top level: variables, functions and kernels.
#include "ptx/parser.h"

#include "ptx/compiler.h"

namespace {

std::vector<Variable> parse_parameters(Cursor& cursor) {
  std::vector<Variable> parameters;
  if (!cursor.accept("(")) return parameters;
  while (!cursor.accept(")")) {
    parameters.push_back(parse_variable(cursor));
    cursor.accept(",");
  }
  return parameters;
}

// Reads `128, 1, 1`.
int parse_thread_count(Cursor& cursor) {
  int threads = parse_number(cursor.take());
  while (cursor.accept(",")) threads *= parse_number(cursor.take());
  return threads;
}

// Reads what follows `.entry` or `.func`. The body is only found, and is compiled later.
Routine parse_routine(Cursor& cursor) {
  Routine routine;
  routine.results = parse_parameters(cursor);
  routine.name = cursor.take();
  routine.parameters = parse_parameters(cursor);
  while (cursor.peek() != "{") {
    std::string_view token = cursor.take();
    if (token == ";" || token == ".visible") return routine;  // it was only declared
    if (token == ".reqntid") routine.required_threads = parse_thread_count(cursor);
    if (token == ".maxntid") routine.max_threads = parse_thread_count(cursor);
  }
  routine.body = cursor;
  cursor.skip_block();
  return routine;
}

// Allocates a variable in global or constant memory, and writes its initial values.
void define_variable(Cursor& cursor, Module& module, Declarations& declarations) {
  Variable variable = parse_variable(cursor);
  Span& span = module.variables[std::string(variable.name)];
  if (span.end == span.begin) span = allocate_variable(variable.bytes);  // an earlier file may have declared it
  declarations.addresses[variable.name] = span.begin;

  u64 address = span.begin;
  while (!cursor.accept(";")) {
    bool negative = cursor.accept("-");
    std::string_view token = cursor.take();
    if (!is_number(token)) continue;
    if (!span.holds(address, variable.element_bytes)) throw Fault{"too many values for " + std::string(variable.name)};
    u64 value = negative ? -parse_number(token) : parse_number(token);
    memcpy(pointer_to(address), &value, variable.element_bytes);
    address += variable.element_bytes;
  }
}

}  // namespace

Module parse_module(std::string_view text) {
  Tokens tokens = tokenize(text);
  Module module;
  Declarations declarations{.source_files = tokens.source_files};
  std::vector<Routine> entries;
  for (Cursor cursor(tokens); !cursor.at_end();) {
    if (cursor.accept(".entry")) {
      Routine entry = parse_routine(cursor);
      if (entry.body) entries.push_back(entry);
    } else if (cursor.accept(".func")) {
      Routine function = parse_routine(cursor);
      if (function.body) declarations.functions[function.name] = function;
    } else if (cursor.accept(".shared")) {
      Variable variable = parse_variable(cursor);
      declarations.shared_variables[variable.name] = variable;
    } else if (cursor.accept(".global") || cursor.accept(".const")) {
      define_variable(cursor, module, declarations);
    } else if (cursor.accept(".section")) {
      cursor.skip_block();
    } else {
      cursor.take();
    }
  }

  // Only the Triton package names Python files as its sources. The Triton inside XLA does not.
  bool ours = std::ranges::any_of(tokens.source_files, [](const auto& file) { return file.second.ends_with(".py"); });
  for (const Routine& entry : entries) {
    Kernel kernel = compile_kernel(entry, declarations);
    kernel.ours = ours;
    module.kernels[kernel.name] = kernel;
  }
  return module;
}
