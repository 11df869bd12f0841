// Turns PTX text into a module of kernels.
#pragma once

#include <map>
#include <string_view>

#include "driver/kernels.h"
#include "driver/memory.h"

// The type behind CUmodule, which cuda.h leaves opaque.
struct CUmod_st {
  std::map<std::string, Kernel> kernels;
  std::map<std::string, Span> variables;  // in global and constant memory
};

using Module = CUmod_st;

// The text may be several PTX files, one after another. An unknown instruction is a fault only if a thread reaches it.
Module parse_module(std::string_view text);
