// The card that the mock presents, and its one context.
#pragma once

#include <cuda.h>

constexpr int CUDA_13 = 13000;
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;  // what a block may have without asking
constexpr int MAX_BLOCK_THREADS = 1024;
constexpr int MAX_GRID_YZ = 65535;

struct Card {
  int arch;
  const char* name;
  int multiprocessors;
  int shared_bytes;  // the most for one block
  int resident_threads;
  int l2_mib;
  int clock_mhz;
  int memory_clock_mhz;
  int memory_bus_bits;
};

const Card& card();

// An attribute that is not listed is 0, which says that a feature is absent.
int device_attribute(CUdevice_attribute attribute);

CUcontext the_context();
