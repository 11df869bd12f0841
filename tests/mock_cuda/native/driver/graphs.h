// Graphs. cuda.h leaves their types opaque, and they are defined here. None is ever freed.
#pragma once

#include <vector>

#include "driver/device.h"

// The value that decides a conditional node. A handle to one is its address.
struct Condition {
  u32 value;
  u32 initial;
  bool resets;  // to `initial`, at each launch
};

struct CUgraphNode_st {
  CUgraphNodeType type;
  std::vector<CUgraphNode> dependencies;
  Work work;                       // of a kernel, a copy or a fill
  CUgraph body = nullptr;          // of a child graph or a conditional
  Condition* condition = nullptr;  // of a conditional
  bool loops = false;              // a `while`, not an `if`
};

struct CUgraph_st {
  std::vector<CUgraphNode> nodes;  // each after its dependencies
};

CUgraphNode add_node(CUgraph graph, CUgraphNode_st node);

// What a kernel's call of `cudaGraphSetConditional` does.
void set_condition(u64 handle, u32 value);
