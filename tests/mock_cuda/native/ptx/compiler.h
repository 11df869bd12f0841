// Turns the body of a kernel, and of each function that it calls, into one list of instructions.
#pragma once

#include "driver/kernels.h"
#include "ptx/tokens.h"

// A kernel or a function.
struct Routine {
  std::string_view name;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  std::optional<Cursor> body;  // at its `{`
  int required_threads = 0;
  int max_threads = MAX_BLOCK_THREADS;
};

// What a body may refer to outside itself.
struct Declarations {
  std::map<int, std::string> source_files;
  std::map<std::string_view, Routine> functions;
  std::map<std::string_view, Variable> shared_variables;
  std::map<std::string_view, u64> addresses;  // of variables in global and constant memory
};

Kernel compile_kernel(const Routine& entry, const Declarations& declarations);
