// Kernels and their launches.
#pragma once

#include <memory>
#include <vector>

#include "driver/card.h"
#include "driver/device.h"

struct Code;
struct Launch;

struct Parameter {
  int offset;
  int bytes;
};

// The type behind CUfunction, which cuda.h leaves opaque.
struct CUfunc_st {
  std::string name;
  std::vector<Parameter> parameters;
  int static_shared_bytes = 0;
  int max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES;
  int required_threads = 0;  // 0 for any number
  int max_threads = MAX_BLOCK_THREADS;
  bool ours = false;                         // compiled by the Triton package, and so not by XLA
  std::shared_ptr<const Code> code;          // if it came as PTX
  void (*builtin)(const Launch&) = nullptr;  // if it came as machine code and the mock has an equivalent

  int argument_bytes() const { return parameters.empty() ? 0 : parameters.back().offset + parameters.back().bytes; }

  // Returns where the parameter lies among the arguments.
  int add_parameter(int bytes, int alignment) {
    int offset = round_up(argument_bytes(), alignment);
    parameters.push_back({offset, bytes});
    return offset;
  }
};

using Kernel = CUfunc_st;

struct Extent {
  u32 x;
  u32 y;
  u32 z;

  u64 volume() const { return u64{x} * y * z; }
};

struct Launch {
  const Kernel* kernel;
  Extent grid;
  Extent block;
  u32 dynamic_shared_bytes;
  std::vector<u8> arguments;

  template <class T>
  T argument(int index) const {
    T value;
    memcpy(&value, &arguments[kernel->parameters[index].offset], sizeof value);
    return value;
  }
};

// The launch, with a copy of its arguments. If a GPU would refuse it, reports a fault and returns nothing.
Work kernel_work(const CUDA_KERNEL_NODE_PARAMS& parameters);
